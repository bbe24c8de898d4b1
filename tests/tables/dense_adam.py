"""A table, batches for it, and what dense Adam makes of them."""

import keras
import numpy as np
import tensorflow as tf

import tf_sparse_ops as tso


def embedding(values, layer=tso.layers.Embedding, **options):
    made = layer(*values.shape, dtype=values.dtype.name, **options)
    made.build()
    made.embeddings.assign(values)
    return made


def stepper(layer, optimizer, dense=False):
    """A step that pulls each row towards a target, so that stale reads change the gradient."""

    def step(ids, targets):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum((layer(ids) - targets) ** 2) / 2
        gradient = tape.gradient(loss, layer.embeddings)
        optimizer.apply([tf.convert_to_tensor(gradient) if dense else gradient], [layer.embeddings])

    return step


def batches(steps, rows, width, count=8, dtype=np.float32):
    rng = np.random.default_rng(0)
    ids = (rng.zipf(1.1, (steps, count)) - 1) % rows
    return list(zip(ids, rng.standard_normal((steps, count, width)).astype(dtype), strict=True))


def dense_adamw(table, data, rates, beta_1=0.9, beta_2=0.999, epsilon=1e-7, weight_decay=0.0):
    table = table.astype(np.float64)
    m, v = np.zeros_like(table), np.zeros_like(table)
    for t, ((ids, targets), lr) in enumerate(zip(data, rates, strict=True), 1):
        gradient = np.zeros_like(table)
        np.add.at(gradient, ids, table[ids] - targets)
        m, v = beta_1 * m + (1 - beta_1) * gradient, beta_2 * v + (1 - beta_2) * gradient**2
        table = table * (1 - lr * weight_decay)
        table -= lr * np.sqrt(1 - beta_2**t) / (1 - beta_1**t) * m / (np.sqrt(v) + epsilon)
    return table


def distance(actual, expected):
    return np.linalg.norm(np.asarray(actual, np.float64) - expected) / np.linalg.norm(expected)


def train(step, data):
    for batch in data:
        step(*map(tf.constant, batch))


class DenseAdamW(keras.optimizers.AdamW):
    def apply(self, grads, variables):
        super().apply(list(map(tf.convert_to_tensor, grads)), variables)
