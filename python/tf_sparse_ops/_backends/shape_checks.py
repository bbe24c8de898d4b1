"""Checks the shapes that are known only at run time. A reshape alone would hide a wrong one."""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf

from tf_sparse_ops._private import xla_names


def bad_input(message: str) -> tf.errors.InvalidArgumentError:
    """The error that a kernel would raise, for what can be seen before it runs."""
    return tf.errors.InvalidArgumentError(None, None, message)


def ensure(values: tf.Tensor, shape: tf.TensorShape | Sequence[int | None]) -> tf.Tensor:
    """`tf.ensure_shape`, skipped where it could not fail."""
    known = values.shape.is_subtype_of(tf.TensorShape(shape))
    return values if known else tf.ensure_shape(values, shape)


def one_per_id(
    values: tf.Tensor, ids: tf.Tensor, before: Sequence[int] = (), after: Sequence[int] = ()
) -> tf.Tensor:
    """`values`, once they are known to have the shape `before + ids.shape + after`."""
    wanted = tf.TensorShape(before).concatenate(ids.shape).concatenate(after)
    if not values.shape.is_compatible_with(wanted):
        raise bad_input(
            f"The values have shape {values.shape}, but indices of shape {ids.shape} need values "
            f"of shape {wanted}."
        )
    if xla_names.in_xla():
        return _when_compiled(values, ids, before, after)
    if wanted.is_fully_defined():
        return ensure(values, wanted)
    # The sizes are int32, which stays on the host, so that this does not wait for a GPU.
    shape = tf.shape(values)
    needed = tf.concat([tf.constant(before, tf.int32), tf.shape(ids), list(after)], 0)
    with tf.device("/CPU:0"):
        equal = tf.equal(*(tf.pad(x, [[1, 0]], constant_values=-1) for x in (shape, needed)))
        message = ["The values have shape", shape, "but their indices need shape", needed]
        check = tf.raw_ops.Assert(condition=tf.reduce_all(equal), data=message, summarize=32)
    with tf.control_dependencies([check]):
        values = tf.identity(values)
    values.set_shape(wanted)
    return values


def _when_compiled(
    values: tf.Tensor, ids: tf.Tensor, before: Sequence[int], after: Sequence[int]
) -> tf.Tensor:
    """XLA drops assertions, but compares shapes while it compiles."""
    if ids.shape.rank == 1:  # Its length may vary at run time, which `_padding` deals with.
        return ensure(values, [*before, None, *after])
    values = ensure(values, tf.TensorShape(before).concatenate(ids.shape).concatenate(after))
    if ids.shape.rank is not None and ids.shape.as_list().count(None) < 2:
        return values  # The number of elements settles one unknown size.
    rank = tf.rank(values)
    others = tf.concat([tf.range(len(before)), tf.range(rank - len(after), rank)], 0)
    per_id = tf.reduce_sum(tf.zeros_like(values, tf.int32), others)
    with tf.control_dependencies([same_shape(per_id, ids)]):
        return tf.identity(values)


def same_shape(first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
    """An op that XLA refuses to compile unless two integer tensors have one shape.

    It is a sum that is never computed. Two more entries on each axis keep a single one from being
    broadcast.
    """
    padded = [
        tf.pad(tf.cast(x, tf.int32), tf.tile([[0, 2]], [tf.rank(x), 1])) for x in (first, second)
    ]
    return tf.add(*padded, "values_and_indices_differ_in_length")
