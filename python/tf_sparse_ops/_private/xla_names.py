"""Private names of XLA. Only the back ends may import this module."""

from __future__ import annotations

import inspect

import tensorflow as tf
from tensorflow.compiler.tf2xla.ops import gen_xla_ops
from tensorflow.compiler.xla import xla_data_pb2
from tensorflow.python.eager.polymorphic_function.polymorphic_function import Function

from tf_sparse_ops._private.tf_names import calls_of

__all__ = ["gen_xla_ops", "xla_data_pb2"]

# The code that runs the body of a `tf.function` while that is traced.
(_TRACES,) = filter(inspect.iscode, Function._generate_scoped_tracing_options.__code__.co_consts)


def in_xla() -> bool:
    """Whether the ops being traced will be compiled by XLA."""
    return not tf.executing_eagerly() and tf.__internal__.get_enclosing_xla_context() is not None


def is_argument(tensor: tf.Tensor) -> bool:
    """Whether `tensor` is an argument of the outermost function that XLA will compile."""
    if not tf.is_symbolic_tensor(tensor) or tensor.op.type != "Placeholder":
        return False
    compiled = [call["default_graph"] for call in calls_of(_TRACES) if call["compile_with_xla"]]
    return bool(compiled) and compiled[-1] is tensor.graph
