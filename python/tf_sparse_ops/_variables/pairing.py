"""Tells which weight of a model is which weight of a saved one. Deltas and optimizers use this.

Weights are paired by their whole paths. Three things may differ between two copies of a model, and
so do not count: the model's own name, the numbers that Keras gives to unnamed layers, and the outer
levels of a path, which a layer lacks if it was built before it was put into its model.

An optimizer's file lists only the weights that were trained, so there the numbers cannot be counted
off. But that file has just given the weights their values, and a checksum of those tells.
"""

from __future__ import annotations

import collections
import dataclasses
import re
import zlib
from collections.abc import Callable, Collection, Hashable, Sequence

import tensorflow as tf

_SAMPLE = 4096  # How many values of a weight its checksum covers.
Path = tuple[tuple[str, int], ...]  # The name and the number of each level, as in `dense_2`.


@dataclasses.dataclass(frozen=True)
class Weight:
    """What is known of a weight, as a file lists it. Only its path is sure to be known."""

    path: str
    shape: tuple[int, ...] = ()
    checksum: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", tuple(self.shape))  # JSON gives a list.


def checksum_of(values: tf.Tensor) -> int:
    """That of a `Weight`."""
    flat = tf.reshape(values, [-1])
    return zlib.crc32(flat[:: len(flat) // _SAMPLE + 1].numpy().tobytes())


def pair(
    saved: Sequence[Weight], live: Sequence[Weight], classes: Collection[str] | None = None
) -> dict[int, int]:
    """For each position in `saved`, that of the same weight in `live`, unless it is in doubt.

    Give `classes`, the names of the classes of the model's layers, where nothing will check the
    result. Then only a name that Keras made from one of those may differ, and only in its number.
    """
    stems = None if classes is None else {name.lower() for name in classes}
    then, now = ([_parse(weight.path, stems) for weight in weights] for weights in (saved, live))
    paths = (then, now) if stems else (_without_model(then, now), _without_model(now, then))
    weights = (saved, live)
    pairs: dict[int, int] = {}

    def join(detail: Callable[[int, int], Hashable], *, alone: bool = False) -> None:
        """Pairs the weights that are left, where as many on each side agree in names and detail.

        `detail` takes a side, 0 for `saved`, and a position. With `alone`, one must be on each.
        """
        for depth in range(max(map(len, [*then, *now]), default=0), 0, -1):
            groups: dict[Hashable, list[list[int]]] = collections.defaultdict(lambda: [[], []])
            for side, taken in enumerate([set(pairs), set(pairs.values())]):
                for i, path in enumerate(paths[side]):
                    if i not in taken and len(path) >= depth:
                        names = tuple(name for name, _ in path[-depth:])
                        groups[names, weights[side][i].shape, detail(side, i)][side].append(i)
            for group in groups.values():
                found = [{i: paths[side][i] for i in group[side]} for side in (0, 1)]
                is_whole = any(all(len(path) == depth for path in one.values()) for one in found)
                if len(group[0]) == len(group[1]) and is_whole and not (alone and group[0][1:]):
                    pairs.update(zip(*_in_order(*found), strict=True))

    def layer(side: int, i: int) -> tuple[str, int]:
        return (("", 0), *paths[side][i])[-2]

    if all(weight.checksum is not None for weight in (*saved, *live)):
        join(lambda side, i: weights[side][i].checksum, alone=True)
    # How far Keras has shifted the numbers of each kind of layer, where those pairs show it.
    shifts = {layer(0, i)[0]: layer(1, j)[1] - layer(0, i)[1] for i, j in pairs.items()}

    def number(side: int, i: int) -> int:
        name, own = layer(side, i)
        return own - side * shifts.get(name, 0)

    join(
        lambda side, i: (weights[side][i].checksum, layer(side, i)[0] in shifts and number(side, i))
    )
    if saved and saved[0].checksum is not None:
        join(lambda side, i: layer(side, i)[0] in shifts and number(side, i))
    if not stems:
        join(number)
    return pairs


def pair_all(saved: Sequence[str], live: Sequence[str]) -> list[int]:
    """`pair` for the paths of two whole models. Raises unless each weight has its partner."""
    pairs = pair(list(map(Weight, saved)), list(map(Weight, live)))
    if len(pairs) == len(saved) == len(live):
        return [pairs[i] for i in range(len(saved))]
    paired = set(pairs.values())
    then = [path for i, path in enumerate(saved) if i not in pairs]
    now = [path for i, path in enumerate(live) if i not in paired]
    path = next((p for p in [*then, *now] if (p in then) != (p in now)), [*then, *now][0])

    def like(paths: Sequence[str]) -> list[str]:
        ends = [[name for name, _ in _parse(one)[-2:]] for one in (path, *paths)]
        return [other for other, end in zip(paths, ends[1:], strict=True) if end == ends[0]]

    if len(like(saved)) == len(like(live)):
        other = like(now if path in then else then)[0]
        raise ValueError(f"it is not clear whether {path} and {other} are the same weight.")
    raise ValueError(
        f"of weights like {path}, this model has {len(like(live))} and the saved one "
        f"{len(like(saved))}."
    )


def _parse(path: str, stems: Collection[str] | None = None) -> Path:
    """With `stems`, a number counts as one only after one of those, written without `_`."""
    levels = []
    for name in path.split("/"):
        match = re.fullmatch(r"(.*)_(\d+)", name, re.DOTALL)
        is_numbered = match and (stems is None or match[1].replace("_", "") in stems)
        levels.append((match[1], int(match[2])) if match and is_numbered else (name, 0))
    return tuple(levels)


def _without_model(paths: list[Path], others: list[Path]) -> list[Path]:
    """Drops the level around the layers if it is the only name there that `others` lack."""
    known = {name for path in others for name, _ in path}
    unknown = {path[0][0] for path in paths if len(path) > 2} - known
    if len(unknown) != 1:
        return paths
    return [path[1:] if len(path) > 2 and path[0][0] in unknown else path for path in paths]


def _in_order(*groups: dict[int, Path]) -> list[list[int]]:
    """Sorts two groups by the levels at which both have the same numbers, and else by position."""
    depth = min(len(path) for group in groups for path in group.values())
    levels = [
        level
        for level in range(-depth, 0)
        if len({tuple(sorted(path[level] for path in group.values())) for group in groups}) == 1
    ]
    return [
        [i for _, i in sorted(([path[level] for level in levels], i) for i, path in group.items())]
        for group in groups
    ]
