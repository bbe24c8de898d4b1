"""Fits a delta to a model that is not its exact base, for `load_delta(strict=False)`."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tf_sparse_ops._geometry.region import Region
from tf_sparse_ops._private.aliases import AnyVariable
from tf_sparse_ops._private.tf_names import unique_id
from tf_sparse_ops._tuning import bases
from tf_sparse_ops._tuning.delta_file import BaseWeight, Delta, Entry
from tf_sparse_ops._tuning.weights import path_of
from tf_sparse_ops._variables.pairing import Weight, pair


def entries_for(delta: Delta, live: Sequence[AnyVariable]) -> list[Entry]:
    """The entries of `delta`, with positions in `live`, and with its shapes and dtypes."""
    places, maps = _places(delta.weights, live), bases.keys_by_map(live)
    with_keys = {*maps, *(unique_id(keys.table) for keys in maps.values())}
    entries = []
    for entry in delta.entries:
        saved = delta.weights[entry.weight]
        if entry.weight not in places:
            raise ValueError(
                f"it writes {saved.path}, which this model lacks, or cannot tell from similar "
                "weights. If it is there, give the layers of both models the same names."
            )
        weight = live[places[entry.weight]]
        region = _region_in(tuple(weight.shape), entry.region)
        if region is None or (unique_id(weight) in with_keys and weight.shape != saved.shape):
            raise ValueError(
                f"it writes {entry.region} of {saved.path}, which had shape {saved.shape}. That "
                f"does not fit {path_of(weight)}, of shape {tuple(weight.shape)}."
            )
        entries.append(Entry(places[entry.weight], region, _cast(entry.values, weight)))
    return entries


def _places(saved: Sequence[BaseWeight], live: Sequence[AnyVariable]) -> dict[int, int]:
    """Pairs weights by their paths. Where one model has more that are alike, shapes decide."""
    then = [Weight(weight.path, weight.shape) for weight in saved]
    now = [Weight(path_of(weight), weight.shape) for weight in live]
    by_path = pair(*([Weight(one.path) for one in side] for side in (then, now)), by_number=False)
    taken = set(by_path.values())
    return {i: j for i, j in pair(then, now, by_number=False).items() if j not in taken} | by_path


def _region_in(shape: tuple[int, ...], region: Region) -> Region | None:
    """The same coordinates in an array of `shape`, if it has them all."""
    if len(shape) != len(region.parent_shape):
        return None
    ranges = list(region.ranges)
    for axis, size in enumerate(shape):
        if axis in region.index_axes:
            ids = region.indices.reshape(-1, len(region.index_axes))
            last, ranges[axis] = ids[:, region.index_axes.index(axis)].max(), range(size)
        else:
            last = max(ranges[axis][0], ranges[axis][-1])
        if last >= size:
            return None
    return dataclasses.replace(region, parent_shape=shape, ranges=tuple(ranges))


def _cast(values: np.ndarray, weight: AnyVariable) -> np.ndarray:
    source, target = tf.as_dtype(values.dtype), tf.as_dtype(weight.dtype)
    if source == target:
        return values
    if not (source.is_floating and target.is_floating):
        raise ValueError(
            f"{path_of(weight)} has dtype {target.name}, but was {source.name}. Only floats are "
            "cast."
        )
    with np.errstate(over="ignore"):
        cast = values.astype(target.as_numpy_dtype)
    if (np.isfinite(values) != np.isfinite(cast)).any():
        raise ValueError(f"some values for {path_of(weight)} are too large for {target.name}.")
    return cast
