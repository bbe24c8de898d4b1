"""Knowledge-graph embeddings of WordNet's nouns, under dense, lazy and exact Adam.

WordNet is the work of Princeton University. Debian's package `wordnet-base` installs it in
/usr/share/wordnet.
"""

from __future__ import annotations

import argparse
import pathlib
import time
from typing import Any

import keras
import matplotlib.figure
import numpy as np
import tensorflow as tf
import tqdm

import tf_sparse_ops as tso

# Kind of, instance of, member of, part of, substance of.
RELATIONS = ["@", "@i", "#m", "#p", "#s"]
WIDTH, BATCH, NEGATIVES, CANDIDATES, LEARNING_RATE = 64, 1024, 256, 1000, 0.03


def read_nouns(folder: pathlib.Path) -> tuple[list[str], Any]:
    """The name of each entity, and the triples (head, relation, tail)."""
    with (folder / "data.noun").open(encoding="latin-1") as file:
        entries = [line.partition("|")[0].split() for line in file if not line.startswith(" ")]
    numbers = {fields[0]: number for number, fields in enumerate(entries)}
    triples = []
    for head, fields in enumerate(entries):
        pointers = fields[5 + 2 * int(fields[3], 16) :]
        for symbol, target in zip(pointers[::4], pointers[1::4], strict=True):
            if symbol in RELATIONS:
                triples.append((head, RELATIONS.index(symbol), numbers[target]))
    return [fields[4] for fields in entries], np.array(triples)


def split(triples: Any, count: int) -> tuple[Any, Any]:
    """Training triples, and held-out ones whose entities both occur in training."""
    triples = np.random.default_rng(0).permutation(triples)
    degrees, held = np.bincount(triples[:, ::2].ravel()), []
    for number, (head, _, tail) in enumerate(triples):
        if len(held) < count and min(degrees[head], degrees[tail]) > 1:
            degrees[[head, tail]] -= 1
            held.append(number)
    return np.delete(triples, held, axis=0), triples[held]


class TransE(keras.Model):
    """Scores a triple by how near head + relation lies to tail."""

    def __init__(self, entities: int, layer: Any) -> None:
        super().__init__()
        start = keras.initializers.RandomNormal(stddev=0.1, seed=0)
        self.entities = layer(entities, WIDTH, embeddings_initializer=start)
        self.relations = layer(len(RELATIONS), WIDTH, embeddings_initializer="zeros")
        self(np.zeros((1, 3), int), np.zeros(1, int))

    def call(self, triples: Any, rivals: Any) -> tf.Tensor:
        """For each triple, the score of its tail and then of each of `rivals` in its place."""
        count = tf.shape(triples)[0]
        rows = self.entities(tf.concat([triples[:, 0], triples[:, 2], rivals], 0))
        heads, tails, others = tf.split(rows, [count, count, -1])
        aims = heads + self.relations(triples[:, 1])
        true = tf.reduce_sum(aims * tails - tails**2 / 2, 1, keepdims=True)
        false = tf.matmul(aims, others, transpose_b=True) - tf.reduce_sum(others**2, 1) / 2
        return tf.concat([true, false], 1)

    def loss_of(self, triples: Any, rivals: Any) -> tf.Tensor:
        return -tf.reduce_mean(tf.nn.log_softmax(self(triples, rivals))[:, 0])


def train(mode: str, entities: int, data: tuple[Any, Any], steps: int) -> tuple[TransE, Any]:
    """The model, and its (step, seconds of training, mean reciprocal rank) along the way."""
    training, held_out = data
    model = TransE(entities, (tso.layers if mode == "exact" else keras.layers).Embedding)
    if mode == "dense":
        optimizer = keras.optimizers.Adam(LEARNING_RATE)
    else:
        optimizer = tso.optimizers.Adam(LEARNING_RATE, sparse_mode=mode)
    optimizer.build(model.trainable_weights)

    @tf.function
    def step(triples: tf.Tensor, rivals: tf.Tensor) -> None:
        with tf.GradientTape() as tape:
            loss = model.loss_of(triples, rivals)
        gradients = tape.gradient(loss, model.trainable_weights)
        if mode == "dense":  # Keras is wrong for repeated ids unless the gradient is dense.
            gradients = list(map(tf.convert_to_tensor, gradients))
        optimizer.apply(gradients, model.trainable_weights)

    rng = np.random.default_rng(1)
    candidates, curve, seconds = rng.choice(entities, CANDIDATES, replace=False), [], 0.0
    for number in tqdm.trange(1, steps + 1, desc=mode):
        batch = (
            training[rng.integers(0, len(training), BATCH)],
            rng.integers(0, entities, NEGATIVES),
        )
        start = time.perf_counter()
        step(*map(tf.constant, batch))
        seconds += (time.perf_counter() - start) * (number > 1)  # The first step traces.
        if number % max(steps // 40, 1) == 0:
            scores = model(held_out, candidates).numpy()
            ranks = 1 + ((scores[:, 1:] > scores[:, :1]) & (candidates != held_out[:, 2:])).sum(1)
            curve.append((number, seconds, np.mean(1 / ranks)))
    optimizer.finalize_variable_values(model.trainable_weights)
    return model, np.array(curve)


def plot(curves: dict[str, Any], path: pathlib.Path) -> None:
    figure = matplotlib.figure.Figure(figsize=(8, 3.2), layout="constrained")
    by_time, by_step = figure.subplots(1, 2, sharey=True)
    labels = {"dense": "Stock Keras Adam", "lazy": "Ours, lazy", "exact": "Ours, exact"}
    for mode, curve in curves.items():
        style = "--" if mode == "exact" else "-"
        by_time.plot(curve[:, 1], curve[:, 2], style, label=labels[mode])
        by_step.plot(curve[:, 0], curve[:, 2], style)
    by_time.set(xlabel="Seconds of training", xscale="log", ylabel="Held-out mean reciprocal rank")
    by_step.set(xlabel="Steps")
    by_step.legend(*by_time.get_legend_handles_labels())
    figure.savefig(path, dpi=100)


def explain(model: TransE, names: list[str], triples: Any) -> None:
    """Prints the gradient of single triples for only their own entities."""
    ids = tf.Variable([0, 0], dtype=tf.int64, trainable=False)
    own = tso.SliceVariable(model.entities.embeddings, indices=ids)

    @tf.function
    def gradient_of(triple: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            loss = model.loss_of(triple[None], tf.range(NEGATIVES, dtype=tf.int64))
        return tape.gradient(loss, own)

    for triple in triples:
        ids.assign(triple[::2])
        gradient = gradient_of(tf.constant(triple))
        print(
            f"{names[triple[0]]} {RELATIONS[triple[1]]} {names[triple[2]]}: gradient of shape "
            f"{gradient.shape}, with row norms {np.linalg.norm(gradient, axis=1)}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=pathlib.Path, help="the folder that holds data.noun")
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--plot", type=pathlib.Path, default="wordnet.png", metavar="FILE")
    options = parser.parse_args()
    if not (options.folder / "data.noun").is_file():
        parser.error(f"{options.folder} has no data.noun. Install Debian's wordnet-base.")
    if options.steps < 1:
        parser.error("--steps must be at least 1.")

    names, triples = read_nouns(options.folder)
    data, curves = split(triples, 2000), {}
    print(f"{len(names):,} entities; {len(data[0]):,} triples to train, {len(data[1]):,} held out")
    for mode in ("dense", "lazy", "exact"):
        model, curves[mode] = train(mode, len(names), data, options.steps)
        _, seconds, quality = curves[mode][-1]
        print(f"{mode}: mean reciprocal rank {quality:.3f} after {seconds:.1f} s")
    plot(curves, options.plot)
    explain(model, names, data[0][:3])


if __name__ == "__main__":
    main()
