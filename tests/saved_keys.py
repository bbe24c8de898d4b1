"""The keyed models in tests/saved. `python tests/saved_keys.py FORMAT keys|freed` writes one."""

import sys

import keras
import numpy as np
import saved_models
import tensorflow as tf
from saved_models import SAVED

import tf_sparse_ops as tso

KEYS = np.array([-(2**63), 2**63 - 1, 0, 7, 10**12, -5, 3])
# The table is full after the second batch, and key 5 is on the waiting list when it is saved.
BATCHES = [[0, 0, 1, 1], [2, 2, 3, 3], [5, 0, 4, 4], [5, 0, 4, 6], [6, 1, 1, 5]]


def build():
    first = keras.initializers.Constant(0.5)
    layer = tso.layers.DynamicEmbedding(
        4, 2, min_count=2, evict="lfu", embeddings_initializer=first
    )
    model = keras.Sequential([keras.Input([], dtype="int64"), layer])
    model.compile(tso.optimizers.Adam(0.1, track_changes=True), "mse", jit_compile=False)
    model.optimizer.build(model.trainable_weights)
    return model


def train(model, batches):
    for batch in batches:
        model.train_on_batch(KEYS[batch], np.arange(8.0).reshape(4, 2))
    return model


def write_freed(folder):
    """A table whose second row was freed while keys were held, and the same in int8."""
    model = build()
    (layer,) = model.layers
    layer.insert(KEYS[:4], np.arange(8.0).reshape(4, 2))
    with tf.GradientTape():
        layer(KEYS[:1], training=True)
    layer.remove(KEYS[1:2])
    model.save(folder / "model.keras")
    layer.quantize("int8")
    keras.Sequential([keras.Input([], dtype="int64"), layer]).save(folder / "int8.keras")


def write_keys(folder):
    model = build()
    for number, batches in enumerate([BATCHES[:2], BATCHES[2:3]]):
        tso.save_delta(train(model, batches), folder / f"delta{number}.h5")
    for route in ("keras", "weights", "checkpoint"):
        saved_models.save(model, folder, route)
    np.save(folder / "served.npy", [model(KEYS), train(model, BATCHES[3:])(KEYS)])


if __name__ == "__main__":
    folder = SAVED / sys.argv[1] / sys.argv[2]
    folder.mkdir(parents=True)
    {"keys": write_keys, "freed": write_freed}[folder.name](folder)
