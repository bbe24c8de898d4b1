"""Training steps on part of a layer, beside LoRA and beside a step with no weight gradient."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import tf_sparse_ops as tso
from benchmarks.harness import Contender
from benchmarks.workloads import LEARNING_RATE, normal

Slices = Callable[[keras.Model], list[tso.SliceVariable]]


def _stepping(model: keras.Model, batch: tuple[Any, Any]) -> Contender:
    """One step of `fit` on `batch`."""
    x, y = map(tf.constant, batch)
    model.optimizer.build(model.trainable_weights)
    step = tf.function(lambda x, y: model.train_step((x, y)), jit_compile=model.jit_compile)
    return Contender(step, lambda _: (x, y))


def _on_slices(model: keras.Model, slices: Slices) -> keras.optimizers.Optimizer:
    inner = tso.optimizers.Adam(LEARNING_RATE)
    return tso.optimizers.SliceOptimizer(inner, slices(model), others="freeze")


def first_bias(model: keras.Model) -> list[tso.SliceVariable]:
    """The floor: gradients flow back to the first layer, but none is computed for a kernel."""
    return [tso.SliceVariable(next(w for w in model.weights if w.name == "bias"))]


def of_each_kernel(key: Any) -> Slices:
    return lambda model: [tso.SliceVariable(layer.kernel, key) for layer in model.layers]


def dense_layers(width: int, slices: Slices | None, *, xla: bool) -> Contender:
    """Four Dense layers at batch 256, with Adam on `slices`, or else on a LoRA of rank 8."""
    layers = [keras.layers.Dense(width, "relu") for _ in range(4)]
    model = keras.Sequential([keras.Input([width]), *layers])
    for layer in layers if slices is None else []:
        layer.enable_lora(8)
        layer.bias.trainable = False
    optimizer = (
        keras.optimizers.Adam(LEARNING_RATE) if slices is None else _on_slices(model, slices)
    )
    model.compile(optimizer, "mse", jit_compile=xla)
    return _stepping(model, (normal((256, width), 0), normal((256, width), 1)))


class Tied(keras.Model):
    """A table that is also the output layer, with a bias between its two uses."""

    def __init__(self, rows: int, width: int) -> None:
        super().__init__()
        self.table = keras.layers.Embedding(rows, width)
        self.table.build()
        self.bias = self.add_weight([width], "zeros", name="bias")

    def call(self, ids: tf.Tensor) -> tf.Tensor:
        return tf.matmul(
            tf.tanh(self.table(ids) + self.bias), self.table.embeddings, transpose_b=True
        )


def last_rows(model: Tied) -> list[tso.SliceVariable]:
    return [tso.SliceVariable(model.table.embeddings, np.s_[-8:])]


def tied_table(rows: int, slices: Slices) -> Contender:
    """Predicting 128 tokens from themselves, at width 768."""
    model, ids = Tied(rows, 768), np.random.default_rng(0).integers(0, rows, (1, 128))
    model(ids)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(_on_slices(model, slices), loss, jit_compile=False)
    return _stepping(model, (ids, ids))


def per_example(width: int, *, sliced: bool) -> Contender:
    """The gradients of 64 examples for 8 columns of a square kernel, or for all of it."""
    kernel, x = tf.Variable(normal((width, width), 0) / 32), tf.constant(normal((64, 1, width), 1))
    source = tso.SliceVariable(kernel, np.s_[:, :8]) if sliced else kernel

    def gradient(example: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            loss = tf.nn.l2_loss(tf.tanh(example @ kernel))
        return tape.gradient(loss, source)

    each = tf.function(lambda x: tf.vectorized_map(gradient, x))
    return Contender(each, lambda _: (x,), lambda: each(x).numpy()[..., :8])
