"""Work on ids that are known only at run time. Shapes stay static, as XLA needs."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable

import tensorflow as tf

from tf_sparse_ops._backends import id_checks, id_padding
from tf_sparse_ops._backends.arrays import gather_along, move_axis
from tf_sparse_ops._backends.dtypes import widen
from tf_sparse_ops._geometry import numpy_keys
from tf_sparse_ops._geometry.region import GATHERED, Region
from tf_sparse_ops._geometry.sizes import (
    along,
    as_int64,
    as_shape,
    count_up,
    for_the_host,
    reshape,
    sizes_of,
)
from tf_sparse_ops._private import library, xla_names
from tf_sparse_ops._private.aliases import Value

_SHORT_VECTOR = 2048


def as_ids(ids: Value, name: str = "indices") -> tf.Tensor:
    """`ids` as an int32 or int64 tensor."""
    ids = tf.convert_to_tensor(ids, dtype_hint=None if hasattr(ids, "dtype") else tf.int64)
    if not ids.dtype.is_integer:
        raise TypeError(f"{name} must be integers, but has dtype {ids.dtype.name}.")
    return ids if ids.dtype in (tf.int32, tf.int64) else tf.cast(ids, tf.int64)


def as_vector(coordinates: range | Value) -> tf.Tensor:
    """A range, an array or a tensor, as a tensor."""
    if isinstance(coordinates, range):
        step = coordinates.step if len(coordinates) > 1 else 1
        return count_up(len(coordinates)) * step + coordinates.start
    return tf.convert_to_tensor(coordinates)


def from_end(ids: tf.Tensor, size: int) -> tf.Tensor:
    """Makes negative ids count from the end. Those out of range keep their value, for the error."""
    if size >= 2**31 or has_gpu():  # Most ops would fetch int32 ids back from a GPU.
        ids = tf.cast(ids, tf.int64)
    return tf.where((ids < 0) & (ids >= -size), ids + size, ids)


def checked(ids: tf.Tensor, size: int, device: str = "") -> tf.Tensor:
    """`ids`, after an error for one out of range if the ops would raise it on `device`."""
    if xla_names.in_xla():
        return id_checks.under_xla(ids, size, device)
    ids = tf.cast(ids, tf.int64) if has_gpu() else ids
    if tf.DeviceSpec.from_string(device).device_type == "GPU":
        return ids  # There the op checks nothing, and a step's checks would still run in turn.
    with tf.device(device) if device else contextlib.nullcontext():
        return library.load().check_slice_indices(ids, limit=size)


@functools.cache
def has_gpu() -> bool:
    """Whether ops may be placed on a GPU, where it pays to do more work than to wait."""
    return bool(tf.config.get_visible_devices("GPU"))


def multiples(size: int | tf.Tensor, count: int | tf.Tensor) -> tf.Tensor:
    """`count_up(count) * size`, with no copy to a GPU of a size that is known only at run time."""
    if isinstance(size, int) or xla_names.in_xla():  # There a range's step must be a constant.
        return count_up(count) * as_int64(size)
    with tf.device("/CPU:0"):
        size = as_int64(size)
        stop, step = (as_int64(count) - 1) * size + 1, tf.maximum(size, 1)
    return tf.broadcast_to(count_up(stop, step), as_shape([count]))  # Of size 0 there is only one.


def running_sum(counts: tf.Tensor) -> tf.Tensor:
    """`tf.cumsum` of a vector of booleans or integers, in int64.

    On a GPU that op gives each vector one block of threads, so there this makes many short ones.
    """
    counts = tf.cast(counts, tf.int64)
    if xla_names.in_xla() or not has_gpu():
        return tf.cumsum(counts)
    (size,) = sizes_of(counts)
    with for_the_host():
        missing = as_shape([-size % _SHORT_VECTOR])
    parts = reshape(tf.concat([counts, tf.zeros(missing, tf.int64)], 0), [None, _SHORT_VECTOR])
    before = tf.cumsum(tf.reduce_sum(parts, 1, keepdims=True), exclusive=True)
    return reshape(tf.cumsum(parts, 1) + before, [None])[:size]


def splits_of(lengths: tf.Tensor) -> tf.Tensor:
    """0, and then the running sum. On a GPU, `tf.pad` takes no int64."""
    return tf.concat([tf.zeros([1], tf.int64), running_sum(lengths)], 0)


def first_positions(ids: tf.Tensor) -> tf.Tensor:
    """For each entry of a vector, the position of the first entry that equals it.

    The result is int64, since TensorFlow would fetch int32 tensors from a GPU for any arithmetic.
    Its segment ops are the exception: on a GPU, int32 is their only integer type.
    """
    count = tf.size(ids)
    # The size of tf.unique's output would have to be awaited.
    if xla_names.in_xla() or has_gpu():
        ordered, order = tf.math.top_k(tf.cast(ids, tf.int64), count)
        changes = tf.not_equal(ordered, tf.concat([ordered[:1], ordered[:-1]], 0))
        groups = tf.math.unsorted_segment_sum(tf.cast(running_sum(changes), tf.int32), order, count)
    else:
        groups = tf.unique(ids).idx
    firsts = tf.math.unsorted_segment_min(tf.cast(_positions(ids), tf.int32), groups, count)
    return tf.cast(tf.gather(firsts, groups), tf.int64)


def _positions(vector: tf.Tensor) -> tf.Tensor:
    return count_up(vector.shape.num_elements() or tf.size(vector, tf.int64))


def is_first(ids: tf.Tensor) -> tf.Tensor:
    """Which entries of a vector are the first of their value."""
    return tf.equal(first_positions(ids), _positions(ids))


def locate(listed: range | tf.Tensor, wanted: tf.Tensor) -> tf.Tensor:
    """The first position of each of `wanted` in `listed`, a range or a vector; else -1."""
    wanted = tf.cast(wanted, tf.int64)
    if isinstance(listed, range):
        step = listed.step if len(listed) > 1 else 1
        places = (wanted - listed.start) // step
        found = (
            tf.equal(places * step + listed.start, wanted) & (places >= 0) & (places < len(listed))
        )
        return tf.where(found, places, -1)
    count = tf.size(listed)
    places = first_positions(tf.concat([tf.cast(listed, tf.int64), wanted], 0))[count:]
    return tf.where(places < tf.cast(count, tf.int64), places, -1)


def segment_sum(values: tf.Tensor, ids: tf.Tensor, count: int | tf.Tensor, axis: int) -> tf.Tensor:
    """Sums `values` along `axis` into `count` places, dropping ids that are out of range."""
    if xla_names.in_xla():
        sums = tf.math.unsorted_segment_sum(move_axis(widen(values), axis, 0), ids, count)
        return move_axis(tf.cast(sums, values.dtype), 0, axis)
    sizes = sizes_of(values)
    sizes[axis] = count
    with tf.device("/CPU:0"):
        whole, shape = tf.constant([], tf.int64), as_shape(sizes, tf.int64)
    return library.load().tensor_slice_scatter(
        values,
        shape,
        whole,
        whole,
        whole,
        ids,
        index_axes=[axis],
        bad_indices_policy="IGNORE",
    )


def sum_repeats(values: tf.Tensor, ids: tf.Tensor, axis: int, *, to_all: bool) -> tf.Tensor:
    """Puts each id's sum at its first position. The others get zeros, or the sum if `to_all`."""
    firsts = first_positions(ids)
    sums = segment_sum(values, firsts, sizes_of(values)[axis], axis)
    return gather_along(sums, firsts, axis) if to_all else sums


def rows_of(region: Region) -> tf.Tensor:
    """The positions on the parent's first axis that `region` touches. They may repeat."""
    if region.index_axes == (0,) and (ids := region.ids()).shape.rank == 1:
        return ids
    if 0 in region.index_axes:
        return tf.reshape(region.ids(), [-1, len(region.index_axes)])[:, 0]
    return as_vector(region.ranges[0])


def take(
    region: Region, ids: tf.Tensor, axis: int = 0, *, skips_bad_ids: bool = False, device: str = ""
) -> Region:
    """The part of a static `region` that `tf.gather(..., ids, axis=axis)` would give.

    With `skips_bad_ids`, ids out of range stand for nothing, and XLA must know their number.
    `device` is that of the variable, if the region is of one.
    """
    if ids.shape.rank is None or ids.shape.as_list().count(None) > 1:
        raise ValueError(
            f"indices has shape {ids.shape}, but its rank and all but one of its sizes must be "
            "known. Flatten it with tf.reshape(indices, [-1])."
        )
    size, parent_axis, hull = region.shape[axis], region.axes[axis], region
    shape = (*region.shape[:axis], *ids.shape, *region.shape[axis + 1 :])
    ids = ids if ids.shape.rank == 1 else tf.reshape(ids, [-1])
    padding = None
    if not skips_bad_ids:
        # The read does not wait for the check, since XLA could not then compute a shape from it.
        id_checks.under_xla(ids, size, device)
    if id_padding.is_needed(ids) and not skips_bad_ids and 0 not in shape:
        padding = id_padding.pad_ids(ids, (*region.shape[:axis], None, *region.shape[axis + 1 :]))
        ids = padding.ids
    elif not skips_bad_ids:
        ids = id_padding.with_known_size(ids)

    def mapped(to_points: Callable[[tf.Tensor, tf.Tensor], tf.Tensor]) -> tf.Tensor:
        wide = tf.cast(ids if skips_bad_ids or xla_names.in_xla() else checked(ids, size), tf.int64)
        inside = (wide >= 0) & (wide < size)
        return to_points(tf.where(inside, wide, 0), inside)

    if region.indices is None and parent_axis >= 0:
        taken, ranges = region.ranges[parent_axis], list(region.ranges)
        ranges[parent_axis] = range(region.parent_shape[parent_axis])
        step = taken.step if size > 1 else 1
        points = ids
        if taken != ranges[parent_axis]:
            points = mapped(lambda i, inside: tf.where(inside, taken.start + step * i, -1))
        region = dataclasses.replace(
            region, ranges=tuple(ranges), index_axes=(parent_axis,), position=parent_axis
        )
    else:
        places = [axis, *(i for i, kind in enumerate(region.axes) if kind == GATHERED)]
        block = range(min(places), max(places) + 1)
        region = numpy_keys.gather_axes(
            region, block if region.index_axes else range(len(region.shape))
        )
        block = range(
            region.axes.index(GATHERED), len(region.axes) - region.axes[::-1].index(GATHERED)
        )
        count, within = len(region.index_axes), axis - block.start
        if region.is_empty:
            return dataclasses.replace(region, shape=shape, axes=(GATHERED,) * len(shape))
        table = tf.reshape(region.ids(), [*region.shape[block.start : block.stop], count])
        points = mapped(
            lambda i, inside: tf.where(
                along(inside, within, table.shape.rank), gather_along(table, i, within), -1
            )
        )
        total = -1 if count else math.prod(sizes_of(points)[:-1])
        points = tf.reshape(points, as_shape([total] if count == 1 else [total, count]))
    return dataclasses.replace(
        region,
        shape=shape,
        axes=(GATHERED,) * len(shape),
        indices=points,
        may_repeat=True,
        skips_bad_ids=skips_bad_ids,
        padding=padding,
        within=hull,
    )


def points(region: Region, places: tf.Tensor) -> Region:
    """The elements of `region` at the flat positions `places`, where -1 stands for nothing."""
    padding = id_padding.pad_ids(places) if id_padding.is_needed(places) else None
    places = places if padding is None else padding.ids
    present = places >= 0
    columns: dict[int, tf.Tensor] = {}
    for axis, size in zip(region.op_axes[::-1], region.op_shape()[::-1], strict=True):
        divisor = tf.maximum(tf.cast(size, tf.int64), 1)
        places, index = places // divisor, places % divisor
        if axis is None:
            ids = tf.gather(tf.cast(region.ids(), tf.int64), index)
            ids = [ids] if len(region.index_axes) == 1 else tf.unstack(ids, axis=1)
            columns.update(zip(region.index_axes, ids, strict=True))
        else:
            taken = region.ranges[axis]
            columns[axis] = taken.start + (taken.step if size > 1 else 1) * index
    axes = tuple(range(len(region.ranges)))
    indices = tf.zeros([tf.size(places), 0], tf.int64)
    if axes and not region.is_empty:
        columns = {axis: tf.where(present, column, -1) for axis, column in columns.items()}
        indices = columns[0] if len(axes) == 1 else tf.stack([columns[a] for a in axes], axis=1)
    return dataclasses.replace(
        Region.whole(region.parent_shape),
        shape=(places.shape[0],),
        axes=(GATHERED,),
        index_axes=() if region.is_empty else axes,
        indices=indices,
        may_repeat=True,
        padding=padding,
        within=region.hull,
    )


def offsets_of(region: Region) -> tf.Tensor:
    """The flat offset in the parent of each element, or a negative number for a bad id."""
    pitches = [math.prod(region.parent_shape[axis + 1 :]) for axis in range(len(region.ranges))]
    terms = [as_vector(region.ranges[axis]) * pitches[axis] for axis in region.strided_axes]
    if region.indices is not None:
        points = tf.reshape(tf.cast(region.ids(), tf.int64), [-1, len(region.index_axes)])
        starts = tf.reduce_sum(points * [pitches[axis] for axis in region.index_axes], axis=1)
        terms.insert(region.position, tf.where(region.keys() < 0, -(2**62), starts))
    offsets = sum(along(term, i, len(terms)) for i, term in enumerate(terms))
    return tf.reshape(tf.cast(offsets, tf.int64), [-1])
