"""Gives a linear map our own derivatives, for tapes, graphs and forward mode alike."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_sparse_ops._private import tf_names

Map = Callable[[tf.Tensor], Any]


def record(result: tf.Tensor, source: tf.Tensor, forward: Map, backward: Map) -> None:
    """Tells tapes and forward accumulators that `result` is `forward(source)`."""
    if tf.is_symbolic_tensor(result) and result.graph.building_function:
        source = result.graph.capture(source)  # An accumulator knows it by its capture.
    tf_names.record_operation(
        "SliceLinearMap",
        [result],
        [source],
        lambda grad: [backward(tf.convert_to_tensor(grad))],
        lambda tangent: [forward(tangent)],
    )


def apply(compute: Map, source: tf.Tensor, forward: Map, backward: Map) -> tf.Tensor:
    """`compute(source)` in a graph, differentiated as `forward`, whose transpose is `backward`."""

    @tf.custom_gradient
    def mapped(tensor: tf.Tensor) -> tuple[tf.Tensor, Map]:
        return compute(tensor), lambda grad: backward(tf.convert_to_tensor(grad))

    # Forward mode would not follow the custom gradient, and would take the tangent for zero.
    with tf_names.stop_recording():
        result = mapped(source)
    record(result, source, forward, backward)
    return result


def pair(forward: Map, backward: Map, source: tf.Tensor) -> tf.Tensor:
    """`forward(source)`, whose gradient is `backward`, and so on in turn."""
    return apply(
        forward,
        source,
        lambda tangent: pair(forward, backward, tangent),
        lambda grad: pair(backward, forward, grad),
    )
