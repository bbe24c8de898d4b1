"""Moves the axes of tensors, in ways that every version of XLA gets right."""

from __future__ import annotations

import tensorflow as tf

from tf_sparse_ops._geometry.region import Region
from tf_sparse_ops._geometry.sizes import reshape, sizes_of
from tf_sparse_ops._private import versions
from tf_sparse_ops._private.xla_names import in_xla


def avoids_transposes() -> bool:
    """Whether the ops being traced must do without transposes, even those inside XLA's gather."""
    return versions.XLA_MISFOLDS_TRANSPOSES and in_xla()


def move_axis(tensor: tf.Tensor, source: int, destination: int) -> tf.Tensor:
    """`np.moveaxis` for one axis."""
    if source == destination:
        return tensor
    order = [axis for axis in range(tensor.shape.rank) if axis != source]
    order.insert(destination, source)
    return transpose(tensor, order)


def transpose(tensor: tf.Tensor, order: list[int]) -> tf.Tensor:
    """`tf.transpose`, skipped where it would change nothing."""
    if order == sorted(order):
        return tensor
    if not avoids_transposes():
        return tf.transpose(tensor, order)
    sizes, places = sizes_of(tensor), 0
    for axis, size in enumerate(sizes):
        shape = [size if other == axis else 1 for other in order]
        count = tf.cast(size, tf.int64)
        places = places * count + reshape(tf.range(count), shape)
    return tf.gather(tf.reshape(tensor, [-1]), places)


def gather_along(values: tf.Tensor, ids: tf.Tensor, axis: int) -> tf.Tensor:
    """`tf.gather` with a vector of ids."""
    if avoids_transposes():
        return move_axis(tf.gather(move_axis(tf.convert_to_tensor(values), axis, 0), ids), 0, axis)
    return tf.gather(values, ids, axis=axis)


def to_box(values: tf.Tensor, region: Region) -> tf.Tensor:
    """Gives the values of a region that `is_box` the parent's rank and order of axes."""
    values = reshape(values, region.op_shape())
    return move_axis(values, region.position, region.index_axes[0]) if region.index_axes else values


def from_box(values: tf.Tensor, region: Region) -> tf.Tensor:
    """Undoes `to_box`."""
    if region.index_axes:
        values = move_axis(values, region.index_axes[0], region.position)
    return reshape(values, region.shape)
