"""Applies a NumPy key to a region. A key without arrays takes constant time."""

from __future__ import annotations

import dataclasses
import math
import operator
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from tf_sparse_ops._geometry.region import GATHERED, NEW_AXIS, Region

Key: TypeAlias = Any  # Whatever can index a NumPy array, with tensors in place of arrays.


class BadKeyError(IndexError, ValueError):
    """A key that does not fit. NumPy raises IndexError for these, and TensorFlow ValueError."""


def static_value(entry: Key) -> Any:
    """`entry` without TensorFlow types; a tensor or variable if it is known only at run time."""
    if isinstance(entry, slice):
        parts = [static_value(part) for part in (entry.start, entry.stop, entry.step)]
        return next(filter(tf.is_tensor, parts), slice(*parts))
    if isinstance(entry, list):
        parts = [static_value(part) for part in entry] if any(map(tf.is_tensor, entry)) else entry
        return next(filter(tf.is_tensor, parts), parts)
    if isinstance(entry, tf.Tensor):
        value = tf.get_static_value(entry)
        return entry if value is None else value
    return entry


def as_entries(key: Key) -> list[Any]:
    """The entries of `key`, as static as they can be."""
    return [static_value(entry) for entry in (key if isinstance(key, tuple) else (key,))]


def _as_array(entry: Key, label: str) -> Any:
    """None, an ellipsis, a slice, a Python integer, or an array of integers or booleans."""
    if entry is None or entry is Ellipsis or isinstance(entry, slice):
        return entry
    if isinstance(entry, int | np.integer) and not isinstance(entry, bool):
        return operator.index(entry)
    array = np.asarray(entry)
    if array.size == 0 and not isinstance(entry, np.ndarray):
        array = array.astype(np.int64)
    if array.dtype.kind not in "iub":
        raise BadKeyError(
            f"{label} = {entry!r} cannot index. Use integers, slices, ..., None, or arrays of "
            "integers or booleans."
        )
    return int(array) if array.ndim == 0 and array.dtype != bool else array


def _axes_used(entry: Key) -> int:
    if entry is None or entry is Ellipsis:
        return 0
    return entry.ndim if isinstance(entry, np.ndarray) and entry.dtype == bool else 1


def _in_range(entry: Key, axis: int, size: int, label: str) -> Any:
    """Checks integers against an axis, and makes negative ones count from its end."""
    array = np.asarray(entry)
    bad = np.asarray((array >= size) | (array < -size))
    if bad.any():
        place = np.unravel_index(bad.argmax(), bad.shape)
        where = f"[{', '.join(map(str, place))}]" if place else ""
        raise BadKeyError(
            f"{label}{where} = {array[place]} is out of range for axis {axis} of size {size}."
        )
    if isinstance(entry, int):
        return entry % size
    array = array.astype(np.int64)
    return np.where(array < 0, array + size, array)


@dataclasses.dataclass
class _Parsed:
    """A key as one pick per axis (an integer, a range or an array), and its result."""

    picks: list[Any] = dataclasses.field(default_factory=list)
    shape: list[int] = dataclasses.field(default_factory=list)
    sources: list[int] = dataclasses.field(default_factory=list)  # As in `Region.axes`.


def _parse(shape: tuple[int, ...], key: list[Key], labels: list[str]) -> _Parsed:
    entries = [_as_array(entry, label) for entry, label in zip(key, labels, strict=True)]
    if sum(entry is Ellipsis for entry in entries) > 1:
        raise BadKeyError("A key can hold only one ellipsis.")
    spare = len(shape) - sum(map(_axes_used, entries))
    if spare < 0:
        raise BadKeyError(f"The key indexes {len(shape) - spare} axes, but the shape is {shape}.")
    if not any(entry is Ellipsis for entry in entries):
        entries.append(Ellipsis)

    parsed = _Parsed()
    array_shapes, advanced = [], []  # `advanced` holds (place in the key, place in the result).
    for number, entry in enumerate(entries):
        axis = len(parsed.picks)
        if entry is None:
            parsed.shape.append(1)
            parsed.sources.append(NEW_AXIS)
        elif entry is Ellipsis or isinstance(entry, slice):
            for part in [slice(None)] * spare if entry is Ellipsis else [entry]:
                parsed.sources.append(len(parsed.picks))
                parsed.picks.append(range(shape[len(parsed.picks)])[part])
                parsed.shape.append(len(parsed.picks[-1]))
        else:
            advanced.append((number, len(parsed.shape)))
            if isinstance(entry, np.ndarray) and entry.dtype == bool:
                if entry.shape != shape[axis : axis + entry.ndim]:
                    raise BadKeyError(
                        f"{labels[number]} is a mask of shape {entry.shape}, but it covers axes of "
                        f"shape {shape[axis : axis + entry.ndim]}."
                    )
                parsed.picks += entry.nonzero() if entry.ndim else []
                array_shapes.append((int(entry.sum()),))
            else:
                parsed.picks.append(_in_range(entry, axis, shape[axis], labels[number]))
                array_shapes += [entry.shape] if isinstance(entry, np.ndarray) else []

    if array_shapes:
        try:
            block = np.broadcast_shapes(*array_shapes)
        except ValueError:
            raise BadKeyError(f"Index arrays of shapes {array_shapes} do not broadcast.") from None
        # NumPy puts the arrays' axes first unless their entries, and integers, stand together.
        together = advanced[-1][0] - advanced[0][0] == len(advanced) - 1
        place = advanced[0][1] if together else 0
        parsed.shape[place:place] = block
        parsed.sources[place:place] = [GATHERED] * len(block)
    return parsed


def _compose(region: Region, parsed: _Parsed, block: range) -> Region:
    """Follows `region` by a key. The axes `block` of the result become the gathered ones."""
    shape = tuple(parsed.shape)
    if (region.indices is not None and 0 in shape) or any(
        shape[place] == 0 and (source < 0 or region.axes[source] < 0)
        for place, source in enumerate(parsed.sources)
    ):
        nothing = np.zeros((0, 0), np.int64)
        whole = Region.whole(region.parent_shape)
        return dataclasses.replace(
            whole, shape=shape, axes=(GATHERED,) * len(shape), indices=nothing
        )

    def over_block(axis: int) -> Any:
        """The pick of `axis`, as an array that broadcasts over the block."""
        pick = parsed.picks[axis]
        if isinstance(pick, int):
            return pick
        if isinstance(pick, range):
            last, pick = parsed.sources.index(axis), np.arange(pick.start, pick.stop, pick.step)
        else:
            last = max(i for i, source in enumerate(parsed.sources) if source == GATHERED)
        return pick.reshape(pick.shape + (1,) * (block.stop - 1 - last))

    ranges, columns = list(region.ranges), {}
    for axis, (parent_axis, pick) in enumerate(zip(region.axes, parsed.picks, strict=True)):
        if parent_axis < 0:
            continue
        taken = ranges[parent_axis]
        if isinstance(pick, int):
            ranges[parent_axis] = taken[pick : pick + 1]
        elif isinstance(pick, range) and parsed.sources.index(axis) not in block:
            ranges[parent_axis] = taken[pick.start : None : pick.step][: len(pick)]
        else:
            columns[parent_axis] = taken.start + (len(taken) > 1 and taken.step) * over_block(axis)
    if region.indices is not None:
        old = [axis for axis, kind in enumerate(region.axes) if kind == GATHERED]
        points = region.indices.reshape(*(region.shape[a] for a in old), len(region.index_axes))
        points = points[tuple(map(over_block, old))]
        columns.update({axis: points[..., i] for i, axis in enumerate(region.index_axes)})

    axes = tuple(
        GATHERED if place in block else NEW_AXIS if source < 0 else region.axes[source]
        for place, source in enumerate(parsed.sources)
    )
    if not block:
        for axis, column in columns.items():
            ranges[axis] = range(int(column), int(column) + 1)
        return Region(region.parent_shape, tuple(ranges), shape, axes)

    index_axes = tuple(sorted(columns))
    block_shape = shape[block.start : block.stop]
    indices = np.empty((*block_shape, len(index_axes)), np.int64)
    for i, axis in enumerate(index_axes):
        indices[..., i] = columns[axis]
        ranges[axis] = range(region.parent_shape[axis])
    count = math.prod(block_shape)
    indices = indices.reshape(count if len(index_axes) == 1 else (count, len(index_axes)))
    # Axes of size 1 leave some choice of position. Stay as near as can be to the first index axis.
    strided = [axis for axis in range(len(ranges)) if axis not in columns]
    low = max((strided.index(a) + 1 for a in axes[: block.start] if a >= 0), default=0)
    high = min((strided.index(a) for a in axes[block.stop :] if a >= 0), default=len(strided))
    position = min(max(index_axes[0] if index_axes else 0, low), high)
    return Region(
        region.parent_shape, tuple(ranges), shape, axes, index_axes, indices, position, True
    )


def select(region: Region, key: list[Key], labels: list[str] | None = None) -> Region:
    """The part of a static `region` that `key` selects. It may repeat elements."""
    labels = labels or (["key"] if len(key) == 1 else [f"key[{i}]" for i in range(len(key))])
    parsed = _parse(region.shape, key, labels)
    gathered = [
        place
        for place, source in enumerate(parsed.sources)
        if source == GATHERED or (source >= 0 and region.axes[source] == GATHERED)
    ]
    # There is one gathered axis, so it takes in the strided ones between two sets of arrays.
    return _compose(region, parsed, range(gathered[0], gathered[-1] + 1) if gathered else range(0))


def gather_axes(region: Region, axes: range) -> Region:
    """The same elements, with `axes`, which must include the gathered ones, listed one by one."""
    if region.index_axes and all(region.axes[axis] == GATHERED for axis in axes):
        return region
    if axes not in region.cache:
        region.cache[axes] = _compose(region, _parse(region.shape, [], []), axes)
    gathered: Region = region.cache[axes]
    return gathered


def distinct(region: Region, label: str) -> Region:
    """`region`, known to hold no element twice."""
    if not region.may_repeat or region.is_empty:
        return dataclasses.replace(region, may_repeat=False)
    points = region.indices.reshape(len(region.indices), -1)
    sizes = [region.parent_shape[axis] for axis in region.index_axes]
    keys = np.ravel_multi_index(tuple(points.T), sizes) if sizes else np.zeros(len(points), int)
    ordered = np.sort(keys)
    if (ordered[1:] == ordered[:-1]).any():
        _, firsts, groups = np.unique(keys, return_index=True, return_inverse=True)
        again = int((firsts[groups] != np.arange(len(keys))).argmax())
        value = points[again].tolist()
        raise BadKeyError(
            f"{label}[{again}] = {value[0] if len(value) == 1 else tuple(value)} repeats "
            f"{label}[{firsts[groups[again]]}]; a slice cannot hold an element twice. "
            "Use np.unique."
        )
    return dataclasses.replace(region, may_repeat=False)
