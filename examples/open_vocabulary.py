"""Tells a noun's category from the words and word pairs of its gloss, with no fixed vocabulary.

An open vocabulary, which gives each key a row, is compared with hashing into the same memory.

WordNet is the work of Princeton University, and Debian's package `wordnet-base` installs it in
/usr/share/wordnet.
"""

from __future__ import annotations

import argparse
import itertools
import math
import pathlib
import re
import statistics
import tempfile
import time

import keras
import numpy as np
import tensorflow as tf
import tqdm

import tf_sparse_ops as tso

FIRST_CATEGORY, CATEGORIES = 3, 26  # Nouns are in the lexicographer files 3 to 28.
BATCH, WIDTH, RATE, STEPS_PER_DELTA = 128, 32, 0.01, 10

Batch = tuple[tf.RaggedTensor, tf.Tensor]


def read_batches(folder: pathlib.Path) -> list[Batch]:
    """Shuffled glosses as bags of strings, with their categories."""
    with (folder / "data.noun").open(encoding="latin-1") as file:
        lines = [line for line in file if not line.startswith(" ")]
    np.random.default_rng(0).shuffle(lines)
    glosses = [re.findall(r"\w+", line.partition("|")[2].lower()) for line in lines]
    bags = [[*words, *map(" ".join, itertools.pairwise(words))] for words in glosses]
    keys = tf.RaggedTensor.from_row_lengths(
        list(itertools.chain.from_iterable(bags)), list(map(len, bags))
    )
    labels = tf.constant([int(line.split()[1]) - FIRST_CATEGORY for line in lines])
    return [(keys[i : i + BATCH], labels[i : i + BATCH]) for i in range(0, len(lines), BATCH)]


class Classifier(keras.Model):
    """A linear layer on the rows of a bag. An `EmbeddingBag` gets hashed keys."""

    def __init__(self, table: keras.Layer) -> None:
        super().__init__()
        self.table, self.head = table, keras.layers.Dense(CATEGORIES)
        self(tf.ragged.constant([["a"]]))
        self.compile(
            tso.optimizers.Adam(RATE, track_changes=True),
            keras.losses.SparseCategoricalCrossentropy(from_logits=True),
            metrics=["accuracy"],
            jit_compile=False,
        )
        self.optimizer.build(self.trainable_weights)

    def call(self, keys: tf.RaggedTensor, training: bool = False) -> tf.Tensor:
        if isinstance(self.table, tso.layers.EmbeddingBag):
            return self.head(self.table(tf.strings.to_hash_bucket_fast(keys, self.table.input_dim)))
        return self.head(self.table(keys, training=training))

    def size_in_bytes(self) -> int:
        """Weights, the key map and the optimizer's state."""
        variables = [*self.weights, *self.optimizer.variables]
        return sum(math.prod(v.shape) * tf.as_dtype(v.dtype).size for v in variables)


def run(name: str, model: Classifier, training: list[Batch], held_out: list[Batch]) -> str:
    """Trains, and returns a line of the table. The delta is that of the last steps."""
    signature = (tf.RaggedTensorSpec([None, None], tf.string), tf.TensorSpec([None], tf.int32))
    step, times = tf.function(lambda x, y: model.train_step((x, y)), signature), []
    with tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder, "delta.h5")
        for number, batch in enumerate(tqdm.tqdm(training, desc=name)):
            if number == max(len(training) - STEPS_PER_DELTA, 0):
                tso.save_delta(model, path)
            start = time.perf_counter()
            step(*batch)
            times.append(time.perf_counter() - start)
        tso.save_delta(model, path)
        delta = path.stat().st_size
    hits = np.concatenate([np.argmax(model(x), 1) == y.numpy() for x, y in held_out])
    return (
        f"{name:28}{model.size_in_bytes() / 1e6:10.1f}{hits.mean():10.3f}"
        f"{statistics.median(times) * 1e3:13.1f}{delta / 1e6:10.2f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("folder", type=pathlib.Path, nargs="?", default="/usr/share/wordnet", help="has data.noun")
    add("--capacity", type=int, default=30_000, help="rows of the open vocabulary")
    add("--steps", type=int, default=1200, help="steps of training; 600 are one epoch")
    options = parser.parse_args()
    if not (options.folder / "data.noun").is_file():
        parser.error(f"{options.folder} has no data.noun. Install Debian's wordnet-base.")
    if options.steps < 1 or options.capacity < 8192:
        parser.error("--steps must be at least 1, and --capacity 8192, so that a batch fits.")

    batches = read_batches(options.folder)
    held_out = batches[600:]
    training = list(itertools.islice(itertools.cycle(batches[:600]), options.steps))
    keras.utils.set_random_seed(0)
    models = {
        f"Open, {evict}, min_count={min_count}": Classifier(
            tso.layers.DynamicEmbedding(
                options.capacity, WIDTH, combiner="sqrtn", min_count=min_count, evict=evict
            )
        )
        for evict, min_count in [("lru", 1), ("lfu", 1), ("lfu", 2)]
    }
    # A hashed row costs its values, two moments and the stamp that tracks its changes.
    rows = max(model.size_in_bytes() for model in models.values()) // (4 * (3 * WIDTH + 1))
    models[f"Hashed into {rows:,} rows"] = Classifier(tso.layers.EmbeddingBag(rows, WIDTH, "sqrtn"))
    lines = [run(name, model, training, held_out) for name, model in models.items()]
    print(f"{'':28} memory MB  accuracy  ms per step  delta MB", *lines, sep="\n")


if __name__ == "__main__":
    main()
