"""Teaches distilgpt2 three special tokens by training only their rows. Run by new_tokens.sh.

Each token opens a line of its own style. The table is tied: it is also the output layer.
"""

from __future__ import annotations

import argparse
import statistics
import time
from typing import Any

import keras
import keras_hub
import numpy as np
import tensorflow as tf
import tqdm

import tf_sparse_ops as tso

PRESET, LENGTH = "hf://distilbert/distilgpt2", 10
LINES = {
    "<recipe>": [
        "Add the butter and sugar, then stir until smooth and creamy.",
        "Add the onions to the pan and cook until they are soft.",
    ],
    "<weather>": [
        "Rain is expected in the north on Friday, with strong winds.",
        "Rain and snow will move east tonight, and skies will clear.",
    ],
    "<sport>": [
        "The home team won the match with a goal in extra time.",
        "The coach praised his players after their third win in a row.",
    ],
}


class MaskedAdamW(keras.optimizers.AdamW):
    """The usual way: the gradient of every old row is multiplied by zero."""

    def __init__(self, mask: Any, **options: Any) -> None:
        super().__init__(**options)
        self.mask = tf.constant(mask)

    def apply(self, grads: Any, trainable_variables: Any = None) -> None:
        super().apply([tf.convert_to_tensor(grads[0]) * self.mask], trainable_variables)


def extended_model() -> keras.Model:
    """distilgpt2 with a row for each new token. Only the table is trainable."""
    old = keras_hub.models.GPT2Backbone.from_preset(PRESET)
    config = old.get_config() | {"vocabulary_size": old.vocabulary_size + len(LINES), "dropout": 0}
    backbone = keras_hub.models.GPT2Backbone.from_config(config)
    for weight, source in zip(backbone.weights, old.weights, strict=True):
        values = source.numpy()
        if weight is backbone.token_embedding.embeddings:
            values = np.concatenate([values, np.tile(values.mean(axis=0), (len(LINES), 1))])
        weight.assign(values)
    for layer in backbone.layers:
        layer.trainable = layer is backbone.token_embedding
    return keras_hub.models.GPT2CausalLM(backbone, preprocessor=None)


def train(
    model: keras.Model, optimizer: Any, tokens: Any, steps: int, name: str
) -> tuple[str, int]:
    """Returns a line of figures, and how many weights outside the new rows changed."""
    table, before = model.backbone.token_embedding.embeddings, model.get_weights()
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer, loss, weighted_metrics=None, jit_compile=False)
    inputs = {"token_ids": tokens[:, :-1], "padding_mask": np.ones_like(tokens[:, :-1])}
    losses, times = [], []
    for _ in tqdm.trange(steps, desc=name):
        model.reset_metrics()
        start = time.perf_counter()
        losses.append(model.train_on_batch(inputs, tokens[:, 1:], return_dict=True)["loss"])
        times.append(time.perf_counter() - start)
    changed = 0
    for weight, old in zip(model.weights, before, strict=True):
        differs = weight.numpy().view(np.uint32) != old.view(np.uint32)
        changed += int(differs[: -len(LINES) if weight is table else None].sum())
    model.set_weights(before)
    megabytes = sum(variable.numpy().nbytes for variable in optimizer.variables) / 1e6
    figures = f"{losses[0]:12.3f}{losses[-1]:11.3f}{statistics.median(times[1:]) * 1e3:13.0f}"
    return f"{name:14}{figures}{megabytes:10.2f}{changed:23,}", changed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30)
    steps = parser.parse_args().steps
    if steps < 2:
        parser.error("--steps must be at least 2.")

    model, tokenizer = extended_model(), keras_hub.models.GPT2Tokenizer.from_preset(PRESET)
    table = model.backbone.token_embedding.embeddings
    first = table.shape[0] - len(LINES)
    tokens = np.array(
        [
            [first + number, *np.asarray(tokenizer(line))[:LENGTH]]
            for number, lines in enumerate(LINES.values())
            for line in lines
        ]
    )

    new_rows = tso.SliceVariable(table, np.s_[first:])
    sliced = tso.optimizers.SliceOptimizer(tso.optimizers.AdamW(0.02), [new_rows])
    ours, changed = train(model, sliced, tokens, steps, "Slice")
    mask = (np.arange(table.shape[0]) >= first).astype(np.float32)[:, None]
    stock, _ = train(model, MaskedAdamW(mask, learning_rate=0.02), tokens, steps, "Gradient mask")

    print(f"{'':14}  first loss  last loss  ms per step  state MB  other weights changed")
    print(ours, stock, sep="\n")
    if changed:
        raise SystemExit("The slice changed weights outside its rows.")


if __name__ == "__main__":
    main()
