"""Private names of XLA. Only the back ends may import this module."""

from __future__ import annotations

import tensorflow as tf
from tensorflow.compiler.tf2xla.ops import gen_xla_ops
from tensorflow.compiler.xla import xla_data_pb2

__all__ = ["gen_xla_ops", "xla_data_pb2"]


def in_xla() -> bool:
    """Whether the ops being traced will be compiled by XLA."""
    return not tf.executing_eagerly() and tf.__internal__.get_enclosing_xla_context() is not None
