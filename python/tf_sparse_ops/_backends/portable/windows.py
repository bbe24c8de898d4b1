"""Reads and writes of a region as XLA's own gather and scatter, which it runs in place.

A strided assign would copy the whole array, and takes no step but 1 and -1.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_sparse_ops._backends import id_ops
from tf_sparse_ops._geometry.region import Region, reshape
from tf_sparse_ops._private.xla_names import (
    gen_xla_ops,
    in_xla,
    xla_data_pb2,
    xla_misfolds_transposes,
)


class _Windows:
    """A region as a list of places at which one contiguous window starts."""

    def __init__(self, region: Region, *, split: bool = False) -> None:
        dims = region.op_axes
        ranges = [r[::-1] if r.step < 0 else r for r in region.ranges]
        listed = [a for a in dims if a is None or (ranges[a].step > 1 and len(ranges[a]) > 1)]
        if split and not listed:
            listed = [a for a in dims if len(ranges[a]) > 1][:1]
        if listed and xla_misfolds_transposes():  # XLA would transpose the windows to the end.
            listed = dims[: dims.index(listed[-1]) + 1]

        self.window_dims = [i for i, axis in enumerate(dims) if axis not in listed]
        self.reversed_dims = [
            i for i, axis in enumerate(dims) if axis is not None and region.ranges[axis].step < 0
        ]
        self.listed_axes = [a for a in range(len(ranges)) if a in listed or a in region.index_axes]
        self.sizes = [1 if a in self.listed_axes else len(r) for a, r in enumerate(ranges)]

        starts = []
        for axis, taken in enumerate(ranges):
            if axis in region.index_axes:
                column = tf.cast(region.ids(), tf.int64)
                if len(region.index_axes) > 1:
                    column = column[:, region.index_axes.index(axis)]
                starts.append(id_ops.along(column, listed.index(None), len(listed)))
            elif axis in listed:
                column = tf.range(taken.start, taken.stop, taken.step, tf.int64)
                starts.append(id_ops.along(column, listed.index(axis), len(listed)))
            else:
                starts.append(tf.constant(taken.start, tf.int64))
        zeros = functools.reduce(tf.add, map(tf.zeros_like, starts))  # To broadcast.
        if None in listed and not region.index_axes:  # The axis that a key of True adds.
            zeros += id_ops.along(region.keys(), listed.index(None), len(listed))
        self.starts = tf.stack([start + zeros for start in starts], axis=-1)

    def orient(self, values: tf.Tensor) -> tf.Tensor:
        """Turns the axes with a negative step around."""
        return tf.reverse(values, self.reversed_dims) if self.reversed_dims else values


def gather(tensor: tf.Tensor, region: Region) -> tf.Tensor:
    """The values of `region`. Ids out of range give zeros."""
    if region.is_empty:
        return reshape(tf.zeros([0], tensor.dtype), [size or 0 for size in region.shape])
    if region.is_whole or not region.parent_shape:
        return reshape(tensor, region.shape)
    # XLA turns a gather of one window into a slice and fuses that into each of its users. It then
    # cannot order the read before a write, and copies the array.
    windows = _Windows(region, split=True)
    numbers = xla_data_pb2.GatherDimensionNumbers(
        offset_dims=windows.window_dims,
        collapsed_slice_dims=windows.listed_axes,
        start_index_map=range(len(windows.sizes)),
        index_vector_dim=windows.starts.shape.rank - 1,
    )
    values = gen_xla_ops.xla_gather(
        tensor,
        windows.starts,
        tf.constant(windows.sizes, tf.int64),
        numbers.SerializeToString(),
        False,
    )
    values = windows.orient(reshape(values, region.op_shape()))
    if not region.is_static:  # XLA clamps an id to the nearest row.
        inside = id_ops.along(region.keys() >= 0, region.position, values.shape.rank)
        values = tf.where(inside, values, tf.zeros((), values.dtype))
    return reshape(values, region.shape)


@functools.cache
def _second(dtype: tf.DType) -> Any:
    spec = tf.TensorSpec([], dtype)
    return tf.function(lambda old, new: new, autograph=False).get_concrete_function(spec, spec)


def scatter(tensor: tf.Tensor, region: Region, values: tf.Tensor) -> tf.Tensor:
    """`tensor` with `region` set. Repeats of an id must bring equal values."""
    if region.is_empty:
        return tensor
    if region.is_whole or not region.parent_shape:
        return reshape(values, region.parent_shape)
    windows = _Windows(region)
    numbers = xla_data_pb2.ScatterDimensionNumbers(
        update_window_dims=windows.window_dims,
        inserted_window_dims=windows.listed_axes,
        scatter_dims_to_operand_dims=range(len(windows.sizes)),
        index_vector_dim=windows.starts.shape.rank - 1,
    )
    values = windows.orient(reshape(values, region.op_shape()))
    return gen_xla_ops.xla_scatter(
        tensor, windows.starts, values, _second(tensor.dtype), numbers.SerializeToString(), False
    )


def settle_repeats(values: tf.Tensor, region: Region, *, add: bool) -> tf.Tensor:
    """Gives every position of an id one value: the sum if `add`, else the last."""
    if not region.may_repeat or region.is_empty:
        return values
    keys, flat = region.keys(), reshape(values, region.op_shape())
    if add:
        flat = id_ops.sum_repeats(flat, keys, region.position, to_all=True)
    else:
        lasts = tf.size(keys, tf.int64) - 1 - id_ops.first_positions(keys[::-1])[::-1]
        flat = id_ops.gather_along(flat, lasts, region.position)
    return reshape(flat, region.shape)


def never(read: tf.Tensor) -> tf.Tensor:
    """False for each element, which XLA does not see. A write that uses this follows the read.

    XLA writes in place only if every read of the array must come first, and otherwise copies it.
    """
    read = tf.math.real(read)
    return (read < 0) & (read > 1)


def after_reads(reads: Sequence[Callable[[], tf.Tensor]], values: Sequence[tf.Tensor]) -> Any:
    """`values`, made to follow the reads of all that they replace.

    A barrier is the cheaper way, but the CPU drops it too early before TensorFlow 2.22. It also
    does nothing for a single value, which need not depend on its read.
    """
    if len(values) > 1 and not tf.__version__.startswith(("2.20.", "2.21.")):
        return gen_xla_ops.xla_optimization_barrier(list(values))
    pairs = zip((read() for read in reads), values, strict=True)
    return [tf.where(never(old), old, tf.cast(new, old.dtype)) for old, new in pairs]


def run_if(condition: tf.Tensor, action: Callable[[], Any]) -> None:
    """`tf.cond` for an action that writes variables, in any mode.

    Under XLA it is a loop of at most one turn, since before TensorFlow 2.22 the branch that does
    nothing would copy every array that the other writes.
    """
    if not in_xla():
        tf.cond(condition, action, lambda: None)
        return

    def once(_: tf.Tensor) -> list[tf.Tensor]:
        action()
        return [tf.constant(False)]

    tf.while_loop(lambda pending: pending, once, [condition])
