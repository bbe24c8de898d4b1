"""Fits an optimizer's state in a Keras file to tables of another capacity, or in other shards."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence

import numpy as np

from tf_sparse_ops._private.aliases import AnyVariable
from tf_sparse_ops._private.keras_names import Store
from tf_sparse_ops._tables import resharding
from tf_sparse_ops._tables.resizing import CapacityChange
from tf_sparse_ops._tables.table import keys_of
from tf_sparse_ops._variables.pairing import Weight, pair
from tf_sparse_ops.optimizers._saving.manifest import REMADE, Label, Manifest, Part, describe

Values = list[Callable[[], np.ndarray]]
Change = CapacityChange | resharding.Resharding


def resized(
    manifest: Manifest, values: Values, store: Store, weights: Sequence[AnyVariable]
) -> tuple[Manifest, Values]:
    """What `store` would hold, had its tables been like the `weights` that have just loaded them.

    The state that an optimizer can make anew is then left out, so a chain of deltas starts anew.
    """
    changes: list[Change] = list(resharding.OF_FILE.get(store, ()))
    for weight in weights:
        if (keys := keys_of(weight)) and (resizing := keys.fitter.resizing):
            shape = (resizing.old.capacity, *weight.shape[1:])
            saved = dataclasses.replace(describe(weight, with_values=True), shape=shape)
            changes.append(CapacityChange([saved], [weight], resizing))
    for change in changes:
        changed = {id(weight) for one in changes for weight in one.live}
        others = [describe(w, with_values=True) for w in weights if id(w) not in changed]
        others += [weight for one in changes if one is not change for weight in one.saved]
        found = {
            now: then for then, now in pair(manifest.weights, [*change.saved, *others]).items()
        }
        parts = [(found.get(i, -1), "") for i in range(len(change.saved))]
        if set(parts) <= set(manifest.parts):  # Otherwise they were not all trained, or not whole.
            manifest, values = _changed(manifest, values, change, parts)
    return manifest, values


def _changed(
    old: Manifest, values: Values, change: Change, parts: list[Part]
) -> tuple[Manifest, Values]:
    """The live weights take the place of the first of `parts`, and the others go."""
    weights: list[Weight] = []
    moved: dict[int, list[int]] = {}
    for position, weight in enumerate(old.weights):
        new = [] if (position, "") in parts else [weight]
        new += [describe(w, with_values=True) for w in change.live if position == parts[0][0]]
        moved[position] = list(range(len(weights), len(weights) + len(new)))
        weights += new
    by_label = dict(zip(old.labels, values, strict=True))
    entries: list[tuple[Label, tuple[int, ...], Callable[[], np.ndarray]]] = []
    for place, ((part, role, count), value) in enumerate(by_label.items()):
        shape = old.shapes[place] if old.shapes else value().shape
        if f"_{role}".endswith(REMADE):
            continue
        if part is None or part not in parts:
            entries.append(((part and (moved[part[0]][0], part[1]), role, count), shape, value))
        else:
            arrays = [by_label[one, role, count] for one in parts]
            for shard, position in enumerate(moved[part[0]]):
                rows = functools.partial(change.rows, arrays, shard)
                entries.append(
                    (((position, ""), role, count), (weights[position].shape[0], *shape[1:]), rows)
                )
    labels, shapes, values = map(list, zip(*entries, strict=True))
    new_parts = [(position, digest) for then, digest in old.parts for position in moved[then]]
    return Manifest(weights, new_parts, labels, shapes), values
