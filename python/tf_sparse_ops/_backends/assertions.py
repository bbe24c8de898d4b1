"""Raises at run time, also under XLA wherever that may call our CPU kernels.

XLA drops assertions, ignores control dependencies and writes in place. So a check is a call of ours
that gives a False, and the writes that must not follow a failed check take that as an operand.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import tensorflow as tf

from tf_sparse_ops._backends import stablehlo, xla_setting
from tf_sparse_ops._private import tf_names
from tf_sparse_ops._private.aliases import Op
from tf_sparse_ops._private.xla_names import in_xla


def are_compiled(device: str = "") -> bool:
    """Whether this is XLA, and it can raise for what a variable on `device` is given."""
    return in_xla() and xla_setting.kernel_device([device]) == "CPU"


def require(condition: tf.Tensor, message: str) -> Op:
    """An op that raises `message` unless the scalar `condition` holds."""
    if are_compiled():
        return ids_are_below(tf.cast(~condition, tf.int64)[None], tf.ones([2], tf.int64), message)
    with tf.device("/CPU:0"):  # A GPU cannot hold the message.
        return tf.group(tf.raw_ops.Assert(condition=condition, data=[message]) or [])


def ids_are_below(ids: tf.Tensor, count_and_size: tf.Tensor, message: str = "") -> tf.Tensor:
    """Under XLA, a False, after an error if one of the first `count` ids is not below `size`."""
    (zero,) = stablehlo.call(
        "check_ids",
        message,
        [],
        [ids, count_and_size],
        platform="CPU",
        writes=False,
        outputs=[(tf.int64, [1])],
        always_runs=True,
    )
    wait_for(failed := tf.not_equal(zero[0], 0))
    return failed


def wait_for(false: tf.Tensor) -> None:
    """Makes our later writes in the graph that is being traced follow a scalar False."""
    kept = tf_names.kept_by_graph("checks")
    kept["false"] = functools.reduce(tf.logical_or, kept.values(), false)


def so_far() -> Sequence[tf.Tensor]:
    """A False that follows all checks in the graph that is being traced. Empty if there is none."""
    return list(tf_names.kept_by_graph("checks").values())
