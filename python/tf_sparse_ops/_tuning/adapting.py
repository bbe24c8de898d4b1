"""Fits a delta to a model that is not its exact base, for `load_delta(strict=False)`."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tf_sparse_ops._geometry.region import Region
from tf_sparse_ops._private.aliases import AnyVariable
from tf_sparse_ops._private.paths import path_of
from tf_sparse_ops._private.tf_names import unique_id
from tf_sparse_ops._tuning import bases
from tf_sparse_ops._tuning.delta_file import BaseWeight, Delta, Entry
from tf_sparse_ops._tuning.served import Served, is_converted
from tf_sparse_ops._variables.pairing import Weight, pair


def entries_for(delta: Delta, model: Served) -> list[Entry]:
    """The entries of `delta`, with the positions, shapes and dtypes of the weights of `model`."""
    live = model.weights
    places, maps = _places(delta.weights, model), bases.keys_by_map(live)
    with_keys = {*maps, *(unique_id(keys.table) for keys in maps.values())}
    entries = []
    for entry in delta.entries:
        saved = delta.weights[entry.weight]
        if entry.weight not in places:
            raise ValueError(
                f"it writes {saved.path}, which this model lacks, or cannot tell from similar "
                "weights. If it is there, name its layer, and give it the same name in both models."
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


def _places(saved: Sequence[BaseWeight], model: Served) -> dict[int, int]:
    """Pairs weights by their paths. Where one model has more that are alike, shapes decide."""
    classes, live, places = model.classes, model.weights, dict[int, int]()
    for by_shape, outer in itertools.product((False, True), ("", f"{model.name}/")):
        then = [Weight(one.path, one.shape * by_shape) for one in saved]
        now = [Weight(path_of(w).removeprefix(outer), tuple(w.shape) * by_shape) for w in live]
        taken = set(places.values())
        places = {i: j for i, j in pair(then, now, classes).items() if j not in taken} | places
    return places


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
    if source == target or is_converted(weight, values.dtype):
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
