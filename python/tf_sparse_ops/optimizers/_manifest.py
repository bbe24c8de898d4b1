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
from tf_sparse_ops._variables.core import weight_of
from tf_sparse_ops.optimizers import _identity
from tf_sparse_ops.optimizers._identity import Weight

FORMAT = 3
CHAIN, COPY, ROW_LIST = "_delta_chain", "_float32_copy", "_gradient_accumulator_ids"
STAMPS = "_change_stamps"  # What format 2 has in place of row hashes.
# How the names end of the variables that a stock optimizer lacks, and that can be made anew: those
# that list the rows of an accumulated gradient, those of `track_changes`, and float32 copies.
OPTIONAL = (
    *(f"_gradient_accumulator_{name}" for name in ("ids", "listed", "count")),
    *(CHAIN, "_row_hashes", STAMPS, COPY),
)

Part = tuple[int, str]  # The position of a weight, and the digest of a region or "" for all of it.
# The part that a variable is for, its role, and how many such came before. A counter has no part.
Key = tuple[Part | None, str, int]


@dataclasses.dataclass(frozen=True)
class Manifest:
    """The weights that an optimizer trains, the parts of them, and a key for each variable.

    Format 2 has no `shapes`, which are those of the variables.
    """

    weights: list[Weight]
    parts: list[Part]
    keys: list[Key]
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
                weights.append(Weight.of(origin, with_values=with_values))
            parts.append((position, "" if origin is target else target._digest))
            by_prefix[slot_prefix(target)].append(parts[-1])

        # Keras ties a slot to its variable by nothing but the start of its name.
        keys: list[Key] = []
        seen: collections.Counter[Any] = collections.Counter()
        for variable in variables:
            name = variable.name
            ends = [match.start() for match in re.finditer("_", name)]
            end = next((end for end in reversed(ends) if name[:end] in by_prefix), None)
            if end is None:
                part, role = (
                    None,
                    name if name in ("iteration", "learning_rate", CHAIN) else "other",
                )
            else:
                owners, role = by_prefix[name[:end]], name[end + 1 :]
                part = owners[seen[name] % len(owners)]
                seen[name] += 1
            keys.append((part, role, seen[part, role]))
            seen[part, role] += 1
        return Manifest(weights, parts, keys, [tuple(v.shape) for v in variables])

    def in_terms_of(self, saved: Manifest) -> Manifest:
        """This, with the positions that its weights have in `saved`; negative for new ones."""
        pairs = _identity.pair(saved.weights, self.weights)

        def moved(part: Part) -> Part:
            return pairs.get(part[0], -1 - part[0]), part[1]

        keys = [(part and moved(part), role, count) for part, role, count in self.keys]
        return dataclasses.replace(self, parts=list(map(moved, self.parts)), keys=keys)

    def to_array(self) -> np.ndarray:
        """As JSON, in bytes that a Keras file can hold."""
        weights = list(map(dataclasses.astuple, self.weights))
        fields = {"format": FORMAT, **vars(self), "weights": weights}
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
            list(map(Weight.from_json, fields["weights"])),
            list(map(tuple, fields["parts"])),
            [(part and tuple(part), role, count) for part, role, count in fields["keys"]],
            list(map(tuple, fields.get("shapes", []))),
        )


def slot_prefix(variable: AnyVariable) -> str:
    """What the names of the slots of `variable` start with."""
    return re.sub("[/:]", "_", getattr(variable, "path", None) or variable.name)
