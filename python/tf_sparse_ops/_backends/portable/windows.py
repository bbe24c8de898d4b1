"""Reads and writes of a region as XLA's own gather and scatter, which it runs in place.

A strided assign would copy the whole array, and takes no step but 1 and -1.
"""

from __future__ import annotations

import functools

import tensorflow as tf

from tf_sparse_ops._backends import id_ops
from tf_sparse_ops._backends.arrays import avoids_transposes, gather_along
from tf_sparse_ops._geometry.region import Region
from tf_sparse_ops._geometry.sizes import along, reshape
from tf_sparse_ops._private.xla_names import gen_xla_ops, xla_data_pb2


class _Windows:
    """A region as a list of places at which one contiguous window starts."""

    def __init__(self, region: Region, *, split: bool = False) -> None:
        dims = region.op_axes
        ranges = [r[::-1] if r.step < 0 else r for r in region.ranges]
        listed = [a for a in dims if a is None or (ranges[a].step > 1 and len(ranges[a]) > 1)]
        if split and not listed:
            listed = [a for a in dims if len(ranges[a]) > 1][:1]
        if listed and avoids_transposes():  # XLA would transpose the windows to the end.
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
                starts.append(along(column, listed.index(None), len(listed)))
            elif axis in listed:
                column = tf.range(taken.start, taken.stop, taken.step, tf.int64)
                starts.append(along(column, listed.index(axis), len(listed)))
            else:
                starts.append(tf.constant(taken.start, tf.int64))
        zeros = functools.reduce(tf.add, map(tf.zeros_like, starts))  # To broadcast.
        if None in listed and not region.index_axes:  # The axis that a key of True adds.
            zeros += along(region.keys(), listed.index(None), len(listed))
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
        inside = along(region.keys() >= 0, region.position, values.shape.rank)
        values = tf.where(inside, values, tf.zeros((), values.dtype))
    return reshape(values, region.shape)


@functools.cache
def _second(dtype: tf.DType) -> tf.types.experimental.ConcreteFunction:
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
        flat = gather_along(flat, lasts, region.position)
    return reshape(flat, region.shape)
