"""Makes an id that is out of range an error under XLA, wherever XLA may call our CPU kernels.

XLA's gather and scatter never raise, so a call of ours checks the ids before they get any padding.
"""

from __future__ import annotations

import tensorflow as tf

from tf_sparse_ops._backends import assertions, id_padding
from tf_sparse_ops._private import tf_names
from tf_sparse_ops._private.xla_names import in_xla


def under_xla(ids: tf.Tensor, size: int | tf.Tensor, device: str = "") -> tf.Tensor:
    """`ids`, after an error for one that is not below `size`. Outside XLA this does nothing.

    `device` is that of the variable which the ids select from.
    """
    if not assertions.are_compiled(device):
        return ids
    done = tf_names.kept_by_graph("checked ids")
    limit = size.ref() if isinstance(size, tf.Tensor) else size
    if limit not in done.get(ids.ref(), {}):
        zero = _check(ids if ids.shape.rank == 1 else tf.reshape(ids, [-1]), size)
        passed = ids if zero is None else ids + tf.cast(zero, ids.dtype)
        for one in (ids, passed):
            done.setdefault(one.ref(), {})[limit] = passed
    return done[ids.ref()][limit]


def were_checked_here(ids: tf.Tensor) -> bool:
    """Whether `under_xla` has checked `ids` in the graph that is being traced."""
    return ids.ref() in tf_names.kept_by_graph("checked ids")


def points_under_xla(points: tf.Tensor, sizes: tf.Tensor, device: str = "") -> tf.Tensor:
    """The same for coordinates along the last axis, into an array whose shape is `sizes`."""
    if not in_xla() or not points.shape.rank or not points.shape[-1]:
        return points
    columns = enumerate(tf.unstack(points, axis=-1))
    return tf.stack([under_xla(column, sizes[axis], device) for axis, column in columns], -1)


def _check(ids: tf.Tensor, size: int | tf.Tensor) -> tf.Tensor | None:
    if not id_padding.is_needed(ids) and isinstance(size, int):
        return assertions.ids_are_below(
            id_padding.with_known_size(ids), tf.constant([ids.shape[0], size], tf.int64)
        )
    fixed, count = id_padding.with_count(ids)
    numbers = tf.concat([count, tf.cast(tf.convert_to_tensor([size]), tf.int64)], 0)
    return assertions.ids_are_below(fixed, numbers)
