"""Describes the model that a delta is for, and checks another model against that description."""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from tf_sparse_ops._geometry.region import Region
from tf_sparse_ops._private import tf_names
from tf_sparse_ops._private.aliases import AnyVariable
from tf_sparse_ops._private.paths import path_of
from tf_sparse_ops._tables.keys import Keys
from tf_sparse_ops._tables.snapshots import Snapshot, with_zeros_in
from tf_sparse_ops._tables.table import keys_of
from tf_sparse_ops._tuning import delta_file
from tf_sparse_ops._tuning.delta_file import BaseWeight, Entry
from tf_sparse_ops._tuning.served import is_converted

Reader = Callable[[AnyVariable], tf.Tensor]


def keys_by_map(weights: Sequence[AnyVariable]) -> dict[str, Keys]:
    """The keys of each table among `weights`, by the id of their map."""
    return {tf_names.unique_id(keys.words): keys for w in weights if (keys := keys_of(w))}


def describe(weight: AnyVariable, checksum: int | None) -> BaseWeight:
    """What a delta records of a weight."""
    return BaseWeight(
        path_of(weight), tuple(weight.shape), tf.as_dtype(weight.dtype).name, checksum
    )


def checksum_outside(
    values: tf.Tensor, regions: Sequence[Region], keys: Keys | None = None
) -> int | None:
    """The checksum of `values` with zeros in `regions`, which loading a delta does not change.

    If the values are the map of `keys`, only the keys in it count.
    """
    if any(region.is_whole for region in regions):
        return None
    array: np.ndarray = with_zeros_in(values, regions)
    if keys is not None:
        array = array[keys.layout.table.keys : keys.layout.table.scores]
    return delta_file.checksum(array)


def values_of(weight: AnyVariable) -> tf.Tensor:
    """The present values of a weight, without a copy."""
    return Snapshot(weight).values


def checksums(
    weights: Sequence[AnyVariable], entries: Sequence[Entry], read: Reader = values_of
) -> list[int | None]:
    """`checksum_outside` for each weight, on the values that `read` gives for it."""
    regions, maps = collections.defaultdict(list), keys_by_map(weights)
    for entry in entries:
        regions[entry.weight].append(entry.region)
    return [
        checksum_outside(read(weight), regions[i], maps.get(tf_names.unique_id(weight)))
        for i, weight in enumerate(weights)
    ]


def check_layouts(saved: Sequence[BaseWeight], weights: Sequence[AnyVariable]) -> None:
    """Raises unless each of `weights` has the shape and the dtype of its saved one."""
    for then, weight in zip(saved, weights, strict=True):
        now = describe(weight, None)
        for name in ("shape",) if is_converted(weight, then.dtype) else ("shape", "dtype"):
            if getattr(now, name) != getattr(then, name):
                raise ValueError(
                    f"{now.path} has {name} {getattr(now, name)}, but was {getattr(then, name)}."
                )


def check_values(delta: delta_file.Delta, weights: Sequence[AnyVariable], read: Reader) -> None:
    """Raises unless `weights` have the saved values wherever `delta` does not replace them."""
    saved, entries = delta.weights, delta.entries
    if all(weight.checksum is None for weight in saved):
        return
    for then, weight, found in zip(saved, weights, checksums(weights, entries, read), strict=True):
        if then.checksum not in (None, found) and not is_converted(weight, then.dtype):
            raise ValueError(
                f"{path_of(weight)} has other values where the delta does not replace them. Load "
                "the weights that training started from, with no other delta applied."
            )
