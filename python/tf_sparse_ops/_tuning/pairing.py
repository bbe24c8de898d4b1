"""Tells which weight of a model is which weight of a saved one, by their whole paths."""

from __future__ import annotations

import collections
import re
from collections.abc import Sequence

Path = tuple[tuple[str, int], ...]  # The name and the number of each level, as in `dense_2`.


def pair(saved: Sequence[str], live: Sequence[str]) -> list[int]:
    """For each saved path, the position of the same weight in `live`. Raises unless all have one.

    Three things may differ between two copies of a model, and so do not count: the model's own
    name, the numbers that Keras gives to unnamed layers, and the outer levels of a path, which a
    layer lacks if it was built before it was put into its model.
    """
    then, now = ([_parse(path) for path in paths] for paths in (saved, live))
    then, now = _without_model(then, now), _without_model(now, then)
    pairs: dict[int, int] = {}
    for depth in range(max(map(len, [*then, *now]), default=0), 0, -1):
        ours = _group(now, depth, set(pairs.values()))
        for names, theirs in _group(then, depth, set(pairs)).items():
            found = ours.get(names, [])
            is_whole_path = any(
                all(len(paths[i]) <= depth for i in group)
                for paths, group in [(then, theirs), (now, found)]
            )
            if len(found) == len(theirs) and is_whole_path:
                pairs.update(zip(*_in_order(then, theirs, now, found), strict=True))
    if len(pairs) < max(len(saved), len(live)):
        raise _mismatch(saved, live, pairs)
    return [pairs[i] for i in range(len(saved))]


def _parse(path: str) -> Path:
    matches = (re.fullmatch(r"(.*?)(?:_(\d+))?", name, re.DOTALL) for name in path.split("/"))
    return tuple((match[1], int(match[2] or 0)) for match in matches if match)


def _without_model(paths: list[Path], others: list[Path]) -> list[Path]:
    """Drops the level around the layers if it is the only name there that `others` lack."""
    known = {name for path in others for name, _ in path}
    unknown = {path[0][0] for path in paths if len(path) > 2} - known
    if len(unknown) != 1:
        return paths
    return [path[1:] if len(path) > 2 and path[0][0] in unknown else path for path in paths]


def _group(paths: list[Path], depth: int, taken: set[int]) -> dict[tuple[str, ...], list[int]]:
    """The positions that are not `taken`, by the names of their last `depth` levels."""
    groups = collections.defaultdict(list)
    for position, path in enumerate(paths):
        if position not in taken and len(path) >= depth:
            groups[tuple(name for name, _ in path[-depth:])].append(position)
    return groups


def _in_order(
    then: list[Path], theirs: list[int], now: list[Path], ours: list[int]
) -> tuple[list[int], list[int]]:
    """Sorts two groups by the levels at which both have the same numbers, and else by position."""
    depth = min(*(len(then[i]) for i in theirs), *(len(now[i]) for i in ours))
    levels = [
        level
        for level in range(-depth, 0)
        if sorted(then[i][level] for i in theirs) == sorted(now[i][level] for i in ours)
    ]
    return (
        sorted(theirs, key=lambda i: [then[i][level] for level in levels]),
        sorted(ours, key=lambda i: [now[i][level] for level in levels]),
    )


def _mismatch(saved: Sequence[str], live: Sequence[str], pairs: dict[int, int]) -> ValueError:
    paired = set(pairs.values())
    then = [path for i, path in enumerate(saved) if i not in pairs]
    now = [path for i, path in enumerate(live) if i not in paired]
    path = next(
        (path for path in [*then, *now] if (path in then) != (path in now)), [*then, *now][0]
    )

    def count(paths: list[str]) -> int:
        return sum(names(other) == names(path) for other in paths)

    def names(path: str) -> list[str]:
        return [name for name, _ in _parse(path)[-2:]]

    if count(then) == count(now):
        other = next(
            other for other in (now if path in then else then) if names(other) == names(path)
        )
        return ValueError(f"it is not clear whether {path} and {other} are the same weight.")
    return ValueError(
        f"of weights like {path}, this model has {count(now)} and the saved one {count(then)}."
    )
