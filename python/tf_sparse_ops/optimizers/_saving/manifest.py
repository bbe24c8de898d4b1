"""Says which weight, and which region of it, each variable of an optimizer is for."""

from __future__ import annotations

import collections
import dataclasses
import json
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from tf_sparse_ops._private import tf_names
from tf_sparse_ops._private.aliases import AnyVariable
from tf_sparse_ops._private.keras_names import label
from tf_sparse_ops._tables.table import keys_of
from tf_sparse_ops._variables import access
from tf_sparse_ops._variables.core import weight_of
from tf_sparse_ops._variables.pairing import Weight, checksum_of, pair
from tf_sparse_ops.optimizers._features import FEATURES
from tf_sparse_ops.optimizers._slices.float32 import COPY
from tf_sparse_ops.optimizers._step.trained import slot_prefix

FORMAT = 3
# How the names end of the variables that features can make anew, and of all that a file may lack.
REMADE = tuple(name for feature in FEATURES for name in feature.optional)
OPTIONAL = (COPY, *REMADE)

Part = tuple[int, str]  # The position of a weight, and the digest of a region or "" for all of it.
# The part that a variable is for, its role, and how many such came before. A counter has no part.
Label = tuple[Part | None, str, int]


def describe(weight: AnyVariable, *, with_values: bool) -> Weight:
    """What a file records of a weight, to find it again."""
    # A lookup changes a table with keys even before the first step, but never its sample.
    source, checksum = keys.sample if (keys := keys_of(weight)) else weight, None
    if with_values:
        checksum = checksum_of(access.for_reading(source).read_parent())
    return Weight(label(weight), weight.shape, checksum)


@dataclasses.dataclass(frozen=True)
class Manifest:
    """The weights that an optimizer trains, the parts of them, and a label for each variable.

    Format 2 has no `shapes`, which are those of the variables.
    """

    weights: list[Weight]
    parts: list[Part]
    labels: list[Label]
    shapes: list[tuple[int, ...]]

    @staticmethod
    def of(
        variables: Sequence[AnyVariable], trained: Sequence[AnyVariable], *, with_values: bool
    ) -> Manifest:
        """Describes the `variables` of an optimizer that keeps state for `trained`."""
        positions: dict[str, int] = {}
        weights: list[Weight] = []
        parts: list[Part] = []
        by_prefix = collections.defaultdict(list)
        for target in trained:
            origin = weight_of(target)
            position = positions.setdefault(tf_names.unique_id(origin), len(weights))
            if position == len(weights):
                weights.append(describe(origin, with_values=with_values))
            parts.append((position, "" if origin is target else target._digest))
            by_prefix[slot_prefix(target)].append(parts[-1])

        # Keras ties a slot to its variable by nothing but the start of its name.
        labels: list[Label] = []
        seen: collections.Counter[Any] = collections.Counter()
        for variable in variables:
            name = variable.name
            ends = [match.start() for match in re.finditer("_", name)]
            end = next((end for end in reversed(ends) if name[:end] in by_prefix), None)
            if end is None:
                is_named = name in ("iteration", "learning_rate", *OPTIONAL)
                part, role = None, name if is_named else "other"
            else:
                owners, role = by_prefix[name[:end]], name[end + 1 :]
                part = owners[seen[name] % len(owners)]
                seen[name] += 1
            labels.append((part, role, seen[part, role]))
            seen[part, role] += 1
        return Manifest(weights, parts, labels, [tuple(v.shape) for v in variables])

    def in_terms_of(self, saved: Manifest) -> Manifest:
        """This, with the positions that its weights have in `saved`; negative for new ones."""
        pairs = {now: then for then, now in pair(saved.weights, self.weights).items()}

        def moved(part: Part) -> Part:
            return pairs.get(part[0], -1 - part[0]), part[1]

        labels = [(part and moved(part), role, count) for part, role, count in self.labels]
        return dataclasses.replace(self, parts=list(map(moved, self.parts)), labels=labels)

    def places_in(self, saved: Manifest) -> dict[int, int]:
        """For each variable that `saved` has too, its place there, by its place here."""
        places = {one: place for place, one in enumerate(saved.labels)}
        return {i: places[one] for i, one in enumerate(self.labels) if one in places}

    def to_array(self) -> np.ndarray:
        """As JSON, in bytes that a Keras file can hold."""
        weights = list(map(dataclasses.astuple, self.weights))
        fields = {"format": FORMAT, "weights": weights, "parts": self.parts}
        fields |= {"keys": self.labels, "shapes": self.shapes}
        return np.frombuffer(json.dumps(fields).encode(), np.uint8)

    @staticmethod
    def from_array(array: np.ndarray) -> Manifest:
        """Undoes `to_array`."""
        fields = json.loads(array.tobytes())
        if fields["format"] > FORMAT:
            raise ValueError(
                f"The optimizer was saved in format {fields['format']}, but this release of "
                f"tf_sparse_ops reads formats up to {FORMAT}. Install a newer one."
            )
        return Manifest(
            [Weight(*one) for one in fields["weights"]],
            list(map(tuple, fields["parts"])),
            [(part and tuple(part), role, count) for part, role, count in fields["keys"]],
            list(map(tuple, fields.get("shapes", []))),
        )
