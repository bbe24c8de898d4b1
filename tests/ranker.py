"""A small model with every kind of feature, for the tests on several workers."""

import keras
import numpy as np
import tensorflow as tf

import tf_sparse_ops as tso

ROWS, WIDTH = 4099, 16  # Just large enough to be divided, and not evenly.
EXAMPLES, BATCH = 9, 8  # The last batch has one example, so some workers get none.


def data(seed=0, count=EXAMPLES):
    rng = np.random.default_rng(seed)
    pool = np.concatenate([[0, ROWS - 1], rng.integers(0, ROWS, 14)])

    def ragged():
        lengths = rng.integers(0, 5, count)
        return tf.RaggedTensor.from_row_lengths(rng.choice(pool, lengths.sum()), lengths)

    features = {
        "bag": rng.choice(pool, (count, 3)),
        "history": ragged(),
        "user": rng.choice([f"user {i}" for i in pool], count).astype(object),
        "tags": ragged(),
        "small": rng.integers(0, 9, (count, 2)),
    }
    return features, rng.standard_normal((count, 1)).astype("float32")


def dataset(seed=0):
    return tf.data.Dataset.from_tensor_slices(data(seed)).batch(BATCH)


def build(optimizer=None, capacity=ROWS, dropout=0.0):
    keras.utils.set_random_seed(3)
    items = tso.layers.EmbeddingBag(ROWS, WIDTH, mask_zero=True, name="items")
    tables = {
        "bag": items,
        "history": items,
        "user": tso.layers.DynamicEmbedding(capacity, WIDTH, min_count=2, name="users"),
        "tags": tso.layers.DynamicEmbedding(capacity, WIDTH, combiner="mean", name="tag_table"),
        "small": tso.layers.EmbeddingBag(9, 4, name="small_table"),
    }
    inputs = {
        "bag": keras.Input([3], dtype="int64", name="bag"),
        "history": keras.Input([None], dtype="int64", ragged=True, name="history"),
        "user": keras.Input([], dtype="string", name="user"),
        "tags": keras.Input([None], dtype="int64", ragged=True, name="tags"),
        "small": keras.Input([2], dtype="int64", name="small"),
    }
    rows = tso.layers.EmbeddingCollection(tables, sharding="auto", name="tables")(inputs)
    joined = keras.layers.Dropout(dropout)(keras.layers.Concatenate()(list(rows.values())))
    model = keras.Model(inputs, keras.layers.Dense(1, name="head")(joined), name="ranker")
    if optimizer is not None:
        model.compile(optimizer, "mse", metrics=["mae"], jit_compile=False)
    return model


def optimizer():
    tables = tso.optimizers.Adam(0.05, epsilon=0.01, track_changes=True)
    return tso.optimizers.SplitOptimizer(tables, tso.optimizers.SGD(0.1), global_clipnorm=0.3)


def contents(model, rank=0, workers=1):
    """Each row that this process has, of weights and slots, by the name of its id or key."""
    found, layers = {}, model.get_layer("tables").features
    slots = model.optimizer.variables if getattr(model, "optimizer", None) else []
    for layer in [*dict.fromkeys(layers.values()), model.get_layer("head")]:
        weight = layer.weights[0]
        is_divided = layer.name in ("items", "users", "tag_table")
        rows = np.arange(weight.shape[0])
        names = rows * workers + rank if is_divided else rows
        if isinstance(layer, tso.layers.DynamicEmbedding):
            names = layer.items()[0]
            rows = layer.rows_of(names).numpy()
        own = [s for s in slots if s.name.endswith(("momentum", "velocity"))]
        own = [s for s in own if s.name.startswith(weight.path.replace("/", "_"))]
        values = np.concatenate([one.numpy()[rows] for one in (weight, *own)], 1)
        found |= {(layer.name, int(name)): row for name, row in zip(names, values, strict=True)}
    return found
