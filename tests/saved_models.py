"""The models of the saving tests. Run as a script, writes the files of a new format version.

Files in `saved/` are never regenerated: every later release must open them.
"""

import pathlib
import sys

import keras
import numpy as np
import tensorflow as tf
from support import random

import tf_sparse_ops as tso

SAVED = pathlib.Path(__file__).parent / "saved"
KINDS = ["slices", "stock", "lazy", "options", "exact", "bfloat16"]


def build(kind, rows=(7, 2, 5), scale=1):
    embedding = (tso.layers if kind == "exact" else keras.layers).Embedding(40, 3)
    head = keras.layers.Dense(2, dtype="bfloat16" if kind == "bfloat16" else None)
    model = keras.Sequential([keras.Input([2], dtype="int32"), embedding, head])
    model.set_weights([scale * random(weight.shape, 7) for weight in model.weights])
    if kind in ("slices", "stock", "bfloat16"):
        slices = [
            tso.SliceVariable(model.weights[0], list(rows)),
            tso.SliceVariable(model.weights[1], np.s_[::-2]),
        ]
        inner = (tso.optimizers if kind == "slices" else keras.optimizers).AdamW(0.1)
        optimizer = tso.optimizers.SliceOptimizer(inner, slices)
    elif kind == "options":
        optimizer = tso.optimizers.Nadam(
            0.1, use_ema=True, ema_momentum=0.5, gradient_accumulation_steps=2
        )
    else:
        optimizer = tso.optimizers.AdamW(
            keras.optimizers.schedules.CosineDecay(0.1, 9), sparse_mode=kind
        )
    model.compile(optimizer, "mse", jit_compile=False)
    return model


def train(model, steps):
    for step in steps:
        model.train_on_batch(
            (np.arange(8).reshape(4, 2) * (step + 1)) % 11, random((4, 2, 2), step)
        )
    return model


def save(model, folder, route):
    if route == "keras":
        model.save(folder / "model.keras")
    elif route == "weights":
        model.save_weights(folder / "model.weights.h5")
    else:
        tf.train.Checkpoint(model=model, optimizer=model.optimizer).write(folder / "checkpoint")


def load(kind, folder, route, **options):
    if route == "keras":
        return keras.models.load_model(folder / "model.keras")
    model = build(kind, scale=0, **options)
    if route == "checkpoint":
        model.optimizer.build(model.trainable_weights)
    if route == "weights":
        model.load_weights(folder / "model.weights.h5")
    else:
        tf.train.Checkpoint(model=model, optimizer=model.optimizer).read(
            folder / "checkpoint"
        ).expect_partial()
    return model


def save_graph(folder):
    module = tf.Module()
    module.table, module.optimizer = tf.Variable(tf.ones([3, 3])), tso.optimizers.Adam(0.1)
    view = tso.SliceVariable(module.table, np.s_[[2, 0], 1:])
    module.optimizer.build([view])
    module.step = tf.function(
        lambda: module.optimizer.apply([view * 2], [view]), input_signature=[]
    )
    tf.saved_model.save(module, folder)


if __name__ == "__main__":
    root = SAVED / sys.argv[1]
    root.mkdir(parents=True)
    save_graph(root / "graph")
    for kind in ("slices", "options", "exact", "bfloat16"):
        (root / kind).mkdir()
        model = train(build(kind), range(3))
        for route in ("keras", "weights", "checkpoint"):
            save(model, root / kind, route)
        np.save(root / kind / "after_six.npy", train(model, range(3, 6)).get_weights()[0])
