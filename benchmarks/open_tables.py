"""A whole Adam step on keys, beside the same on a fixed table."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import tf_sparse_ops as tso
from benchmarks.harness import CHECKED_STEPS, Contender
from benchmarks.workloads import LEARNING_RATE, Keyed


def _contender(work: Keyed, layer: keras.Layer, to_input: Callable[[Any], Any]) -> Contender:
    optimizer, targets = tso.optimizers.Adam(LEARNING_RATE), tf.constant(work.targets)
    optimizer.build(layer.trainable_weights)

    @tf.function
    def step(inputs: tf.Tensor) -> None:
        with tf.GradientTape() as tape:
            loss = tf.nn.l2_loss(layer(inputs, training=True) - targets)
        optimizer.apply(tape.gradient(loss, layer.trainable_weights), layer.trainable_weights)

    watched = to_input(work.ids(0))
    start = layer(watched).numpy()
    return Contender(
        step,
        lambda number: (tf.constant(to_input(work.ids(number))),),
        lambda: layer(watched).numpy() - start,
        agrees_for=0 if work.new else CHECKED_STEPS,
    )


def fixed(work: Keyed) -> Contender:
    """The stock layer, on the ids themselves."""
    layer = keras.layers.Embedding(work.known, work.width, weights=work.table())
    return _contender(work, layer, lambda ids: ids)


def keyed(work: Keyed, evict: str = "lru") -> Contender:
    layer = tso.layers.DynamicEmbedding(work.capacity, work.width, evict=evict)
    layer.insert(work.keys(np.arange(work.known)), work.table())
    return _contender(work, layer, work.keys)
