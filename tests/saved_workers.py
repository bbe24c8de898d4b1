"""The workers' checkpoint in tests/saved. `examples/start_workers.py 2 THIS FORMAT` writes one."""

import sys

import keras
import numpy as np
from saved_models import SAVED

import tf_sparse_ops as tso

IDS = np.array([0, 1, 4098, 7])
INPUTS = {"id": IDS, "key": IDS * 10**12 - 1}
TARGETS = np.arange(1.0, 5.0)[:, None] * np.ones(32)


def build(shards=None):
    tables = {
        "id": tso.layers.Embedding(4099, 16, embeddings_initializer="zeros"),
        "key": tso.layers.DynamicEmbedding(4099, 16, embeddings_initializer="zeros"),
    }
    if shards:
        tables["id"] = tso.layers.EmbeddingBag(4099, 16, shards=shards, name="embedding")
    inputs = {name: keras.Input([], dtype="int64", name=name) for name in tables}
    rows = tso.layers.EmbeddingCollection(tables, sharding="auto")(inputs)
    model = keras.Model(inputs, keras.layers.Concatenate()(list(rows.values())))
    model.compile(tso.optimizers.RowwiseAdagrad(0.5, 0.01, epsilon=0), "mse", jit_compile=False)
    return model


def train(model):
    model.fit(INPUTS, TARGETS, shuffle=False, verbose=0)
    return model


if __name__ == "__main__":
    with tso.distribute.MultiWorkerStrategy().scope():
        model = build()
    tso.distribute.save_checkpoint(train(model), SAVED / sys.argv[1] / "workers")
