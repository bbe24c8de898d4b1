"""Random programs on tables that are divided among workers, against whole tables in one process.

Every worker draws the same program, runs both, and compares its own part.
"""

import os
import random

import keras
import numpy as np
import tensorflow as tf
from support import assert_close

import tf_sparse_ops as tso

RULES = [name for name in tso.optimizers.__all__ if not name.endswith("Optimizer")]
OPTIONS = [
    {},
    {"clipnorm": 0.5},
    {"global_clipnorm": 0.5, "gradient_accumulation_steps": 2},
    {"clipvalue": 0.2, "weight_decay": 0.1},
    {"use_ema": True, "ema_momentum": 0.5},
]
ROWS, WIDTH, BATCH = 2**13 + 3, 8, 7


def seeds(workers):
    """By default each option runs once. `TSO_PROGRAMS=12` runs every rule on 2, 3 and 4 workers."""
    if "TSO_PROGRAMS" in os.environ:
        first = int(os.environ.get("TSO_SEED", "0"))
        return range(first, first + int(os.environ["TSO_PROGRAMS"]))
    return {2: [2, 3, 4], 3: [11], 4: [0]}[workers]


def _table(draw, kind, rows):
    combiner, masks = draw.choice(["sum", "mean", "sqrtn"]), draw.random() < 0.5
    if kind == "plain":
        return tso.layers.Embedding(rows, WIDTH)
    if kind == "bag":
        return tso.layers.EmbeddingBag(rows, WIDTH, combiner, mask_zero=masks)
    options = {"combiner": draw.choice([None, combiner]), "min_count": draw.choice([1, 3])}
    return tso.layers.DynamicEmbedding(rows, WIDTH, mask_zero=masks, **options)


def _model(seed):
    draw, rule = random.Random(seed), RULES[seed % len(RULES)]
    keras.utils.set_random_seed(seed)
    kinds = draw.sample(["plain", "bag", "keyed"], 3)
    tables = [_table(draw, kind, rows) for kind, rows in zip(kinds, [ROWS, ROWS, 64], strict=True)]
    model = keras.Model()
    features = dict(zip("abcd", [*tables, tables[0]], strict=True))
    model.tables = tso.layers.EmbeddingCollection(features, sharding="auto")
    model.tables.build()
    options = dict(OPTIONS[seed % len(OPTIONS)])
    if rule in ("Adam", "AdamW") and options.keys() <= {"clipnorm", "clipvalue", "weight_decay"}:
        options["sparse_mode"] = draw.choice(["exact", "exact", "lazy"])
    if "epsilon" in getattr(tso.optimizers, rule)().get_config():
        options["epsilon"] = 0.01  # So that rounding in a gradient near zero does not show.
    model.optimizer = getattr(tso.optimizers, rule)(0.1, **options)
    model.optimizer.build(model.trainable_weights)
    return model


def _feature(rng, layer, form):
    """The ids of a batch, and any weights."""
    pool = [0, 1, 2, 3, 4, 5, 63] + [ROWS - 1, 1000] * (layer.weights[0].shape[0] > 64)
    ids = tf.constant(rng.choice(pool, (BATCH, 3)), tf.int64)
    if form == "single":
        ids = ids[:, 0]
    elif form == "ragged":
        ids = tf.RaggedTensor.from_tensor(ids, rng.integers(0, 4, BATCH))
    is_weighted = getattr(layer, "combiner", None) and rng.random() < 0.4
    return ids, tf.cast(ids % 3, tf.float32) + 0.5 if is_weighted else None


def _step(model, ids, weights, targets):
    with tf.GradientTape() as tape:
        tape.watch(watched := tf.nest.flatten(weights, expand_composites=True)[:1])
        rows = model.tables(ids, weights, training=True)
        each = {k: x if x.shape.rank == 2 else tf.reduce_sum(x, 1) for k, x in rows.items()}
        loss = tf.add_n([tf.reduce_sum(tf.square(x - targets)) for x in each.values()])
    grads, for_weights = tape.gradient(loss, (model.trainable_weights, watched))
    model.optimizer.apply(grads, model.trainable_weights)
    return each, [tf.reduce_sum(tf.convert_to_tensor(one)) for one in for_weights]


def run(seed, strategy, folder):
    rank, workers = strategy.cluster_resolver.task_id, strategy.num_replicas_in_sync
    whole, rng = _model(seed), np.random.default_rng(seed)
    with strategy.scope():
        divided = _model(seed)
    assert sum(w.shape[0] < ROWS for w in divided.trainable_weights) == 3
    tso.distribute.save_checkpoint(whole, folder / f"whole {rank}")
    strategy.reduce("SUM", strategy.run(lambda: tf.ones([])), None)
    tso.distribute.load_checkpoint(divided, folder / "whole 0")
    layers = whole.tables.features
    forms = {name: rng.choice(["single", "matrix", "ragged"]) for name in layers}
    for number in range(5):
        drawn = {name: _feature(rng, layers[name], forms[name]) for name in layers}
        ids = {name: one for name, (one, _) in drawn.items()}
        weights = {name: one for name, (_, one) in drawn.items() if one is not None}
        batch = ids, weights, tf.constant(rng.standard_normal((BATCH, WIDTH)), tf.float32)
        own = slice(*np.sort([0, *rng.integers(0, BATCH + 1, workers - 1), BATCH])[rank:][:2])
        expected, for_weights = _step(whole, *batch)
        part = tf.nest.map_structure(lambda x, own=own: x[own], batch)
        results = strategy.run(_step, (divided, *part))
        for name, rows in strategy.experimental_local_results(results[0])[0].items():
            assert_close(rows, expected[name][own], 1e-4)
        assert_close(strategy.reduce("SUM", results[1], None), for_weights, 1e-3)
        if number == 2 and rng.random() < 0.5:  # In the middle of an accumulation.
            tso.distribute.save_checkpoint(divided, folder / "divided")
            with strategy.scope():
                divided = _model(seed)
            tso.distribute.load_checkpoint(divided, folder / "divided")
        for model in (whole, divided) if number == 1 else ():
            for layer in model.tables.features.values():
                if isinstance(layer, tso.layers.DynamicEmbedding):
                    layer.remove([1, 2])
                    layer.insert([5, 7], np.ones((2, WIDTH)))
    for model in (whole, divided):
        model.optimizer.finalize_variable_values()
    tso.distribute.save_checkpoint(divided, folder / "divided")
    joined = _model(seed)
    tso.distribute.load_checkpoint(joined, folder / "divided")
    for name, layer in layers.items():
        ids = tf.range(min(layer.weights[0].shape[0], ROWS), dtype=tf.int64)
        assert_close(joined.tables.features[name](ids), layer(ids), 1e-4)
