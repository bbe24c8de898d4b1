"""Tells which weight of a model is which weight of a saved one.

Positions change when a layer is frozen. Paths change when a model is made again, since Keras
numbers the layers that have no name. But a file holds the weights as well as the optimizer's state,
so once they are loaded, their values tell.
"""

from __future__ import annotations

import collections
import dataclasses
import re
import zlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import tensorflow as tf

from tf_sparse_ops._private.aliases import AnyVariable
from tf_sparse_ops._private.keras_names import label
from tf_sparse_ops._tables.keys import keys_of
from tf_sparse_ops._variables import access

_SAMPLE = 4096  # How many values of a weight its checksum covers.


@dataclasses.dataclass(frozen=True)
class Weight:
    """What is known of a weight. `checksum` is None where its values would say nothing."""

    path: str
    shape: tuple[int, ...]
    checksum: int | None = None

    @staticmethod
    def of(variable: AnyVariable, *, with_values: bool) -> Weight:
        """Describes a live variable."""
        return Weight(
            label(variable), tuple(variable.shape), _checksum(variable) if with_values else None
        )

    @staticmethod
    def from_json(fields: Sequence[Any]) -> Weight:
        """Undoes `dataclasses.astuple`."""
        return Weight(fields[0], tuple(fields[1]), fields[2])

    @property
    def name(self) -> str:
        """The last part of the path, without a number."""
        return _split(self.path.split("/")[-1])[0]

    @property
    def layer(self) -> tuple[str, int]:
        """The name and number of its layer, as in `dense_2`. The path before that can change."""
        return _split(["", *self.path.split("/")][-2])


def _split(name: str) -> tuple[str, int]:
    match = re.fullmatch(r"(.*)_(\d+)", name)
    return (match[1], int(match[2])) if match else (name, 0)


def _checksum(variable: AnyVariable) -> int:
    if (keys := keys_of(variable)) is not None:  # A lookup changes the table before the first step.
        variable = keys.sample
    values = tf.reshape(access.for_reading(variable).read_parent(), [-1])
    return zlib.crc32(values[:: len(values) // _SAMPLE + 1].numpy().tobytes())


def pair(saved: Sequence[Weight], live: Sequence[Weight]) -> dict[int, int]:
    """For each position in `live` that has one, the position of the same weight in `saved`."""
    pairs: dict[int, int] = {}

    def join(key: Callable[[Weight, bool], Hashable], *, in_order: bool = False) -> None:
        """Pairs those left with equal keys: if they are alone, or `in_order` if equally many."""
        groups: dict[Hashable, tuple[list[int], list[int]]] = collections.defaultdict(
            lambda: ([], [])
        )
        for side, (weights, taken) in enumerate([(live, set(pairs)), (saved, set(pairs.values()))]):
            for i, weight in enumerate(weights):
                if i not in taken:
                    groups[weight.shape, key(weight, bool(side))][side].append(i)
        for ours, theirs in groups.values():
            if len(ours) == len(theirs) and (in_order or len(ours) == 1):
                pairs.update(zip(ours, theirs, strict=True))

    by_value = all(weight.checksum is not None for weight in (*saved, *live))
    if by_value:
        # Weights that are all zeros or all ones look alike, so those go by their names first.
        join(lambda weight, _: (weight.checksum, weight.name))
    elif _only_renumbered(saved, live):
        return {i: i for i in range(len(live))}
    offsets = {
        saved[j].layer[0]: live[i].layer[1] - saved[j].layer[1]
        for i, j in sorted(pairs.items(), key=lambda pair: len(live[pair[0]].shape))
    }

    def renumbered(weight: Weight, is_saved: bool) -> Hashable:
        stem, number = weight.layer
        return stem, number + is_saved * offsets.get(stem, 0), weight.name

    join(lambda weight, is_saved: (weight.checksum, renumbered(weight, is_saved)), in_order=True)
    if by_value:
        join(lambda weight, _: weight.checksum, in_order=True)
    join(lambda weight, _: weight.path if not any(offsets.values()) else id(weight))
    join(renumbered, in_order=True)
    return pairs


def _only_renumbered(saved: Sequence[Weight], live: Sequence[Weight]) -> bool:
    """Whether both list the same weights, once the numbers of each kind of layer are shifted."""
    offsets: dict[str, int] = {}
    return len(saved) == len(live) and all(
        (a.shape, a.name, a.layer[0]) == (b.shape, b.name, b.layer[0])
        and offsets.setdefault(a.layer[0], b.layer[1] - a.layer[1]) == b.layer[1] - a.layer[1]
        for a, b in zip(saved, live, strict=True)
    )
