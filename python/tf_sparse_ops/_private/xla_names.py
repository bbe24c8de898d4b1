"""Private names of XLA. Only the back ends may import this module."""

from __future__ import annotations

import tensorflow as tf
from tensorflow.compiler.tf2xla.ops import gen_xla_ops
from tensorflow.compiler.xla import xla_data_pb2

__all__ = ["gen_xla_ops", "xla_data_pb2"]


def in_xla() -> bool:
    """Whether the ops being traced will be compiled by XLA."""
    return not tf.executing_eagerly() and tf.__internal__.get_enclosing_xla_context() is not None


def xla_misfolds_transposes() -> bool:
    """Whether the ops being traced must do without transposes, even those inside XLA's gather.

    The XLA of TensorFlow 2.20 folds a unary op on a transposed constant into the wrong order, and
    even a variable is a constant once a shape depends on it.
    """
    return tf.__version__.startswith("2.20.") and in_xla()
