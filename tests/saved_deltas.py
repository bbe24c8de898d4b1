"""The model of the deltas in tests/saved. `python tests/saved_deltas.py FORMAT` writes them."""

import pathlib
import sys

import keras
import numpy as np

import tf_sparse_ops as tso

SAVED = pathlib.Path(__file__).parent / "saved"
DTYPES = ["float32", "bfloat16"]
RULES = {
    "embeddings": [5, 1],
    "body/kernel": ([0, 2, 1], [3, 0, 0]),
    "body/bias": np.s_[::-2],
    "head/": ...,
}


def base(dtype):
    """A model whose values do not depend on any release's random numbers."""
    model = keras.Sequential(
        [
            keras.Input([2], dtype="int32"),
            keras.layers.Embedding(6, 3, dtype=dtype),
            keras.layers.Dense(4, name="body", dtype=dtype),
            keras.layers.BatchNormalization(),
            keras.layers.Dense(1, name="head", dtype=dtype),
        ]
    )
    model.set_weights(
        [(np.arange(w.size).reshape(w.shape) % 7 + 1) / 8 for w in model.get_weights()]
    )
    return model


def flat(model):
    return np.concatenate([w.astype(np.float32).ravel() for w in model.get_weights()])


if __name__ == "__main__":
    folder = SAVED / sys.argv[1] / "delta"
    folder.mkdir(parents=True)
    for dtype in DTYPES:
        model = base(dtype)
        slices = tso.select(model, RULES)
        inner = tso.optimizers.Adam(0.1)
        model.compile(tso.optimizers.SliceOptimizer(inner, slices, others="freeze"), loss="mse")
        model.train_on_batch(np.array([[5, 1], [0, 1]]), np.arange(4.0).reshape(2, 2, 1))
        tso.save_delta(model, folder / f"{dtype}.h5")
        np.save(folder / f"{dtype}.npy", flat(model))
