"""Gives a linear map our own derivatives, for tapes, graphs and forward mode alike."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import tensorflow as tf

from tf_sparse_ops._private import tf_names
from tf_sparse_ops._private.aliases import TapeGradient, Transform


@dataclasses.dataclass(frozen=True)
class Derivatives:
    """A linear map, for tangents, and its transpose, for gradients."""

    forward: Transform
    backward: Callable[[tf.Tensor], TapeGradient]


def record(result: tf.Tensor, source: tf.Tensor, derivatives: Derivatives) -> None:
    """Tells tapes and forward accumulators that `result` is that map of `source`."""
    if tf.is_symbolic_tensor(result) and result.graph.building_function:
        source = result.graph.capture(source)  # Forward mode looks for the captured tensor.
    tf_names.record_operation(
        "SliceLinearMap",
        [result],
        [source],
        lambda grad: [derivatives.backward(tf.convert_to_tensor(grad))],
        lambda tangent: [derivatives.forward(tangent)],
    )


def apply(compute: Transform, source: tf.Tensor, derivatives: Derivatives) -> tf.Tensor:
    """`compute(source)` in a graph, differentiated by `derivatives` and not by its own ops."""

    def mapped(tensor: tf.Tensor) -> tuple[tf.Tensor, Transform]:
        return compute(tensor), lambda grad: derivatives.backward(tf.convert_to_tensor(grad))

    # Forward mode would not follow the custom gradient, and would take the tangent for zero.
    with tf_names.stop_recording():
        result = tf_names.with_gradient(mapped, source)
    record(result, source, derivatives)
    return result


def pair(forward: Transform, backward: Transform, source: tf.Tensor) -> tf.Tensor:
    """`forward(source)`, whose gradient is `backward`, and so on in turn."""
    derivatives = Derivatives(
        lambda tangent: pair(forward, backward, tangent), lambda grad: pair(backward, forward, grad)
    )
    return apply(forward, source, derivatives)
