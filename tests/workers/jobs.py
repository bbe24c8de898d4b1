"""What each worker of `test_workers.py` runs. Its arguments are a folder, and names of jobs."""

import os
import pathlib
import pickle
import sys
import time

sys.path += [str(pathlib.Path(__file__).parent), str(pathlib.Path(__file__).parents[1])]

import cluster
import keras
import numpy as np
import pytest
import ranker
import tensorflow as tf
import worker_programs
from support import assert_close, assert_same_bits

import tf_sparse_ops as tso

FOLDER = pathlib.Path(sys.argv[1])
strategy = tso.distribute.MultiWorkerStrategy()
RANK, WORKERS = strategy.cluster_resolver.task_id, strategy.num_replicas_in_sync


def report(name, value):
    (FOLDER / f"{name}-{RANK}.pickle").write_bytes(pickle.dumps(value))


def built(checkpoint=None, **options):
    with strategy.scope():
        model = ranker.build(ranker.optimizer(), **options)
    if checkpoint:
        tso.distribute.load_checkpoint(model, FOLDER / checkpoint)
    return model


def fit():
    model = built("start")
    callbacks = [
        tso.callbacks.ModelCheckpoint(FOLDER / "epoch {epoch}"),
        tso.callbacks.DeltaCheckpoint(FOLDER / "delta {epoch}.h5"),
    ]
    history = model.fit(ranker.dataset(), epochs=2, callbacks=callbacks, verbose=0).history
    report("fit", (ranker.contents(model, RANK, WORKERS), history))


def load():
    report("load", ranker.contents(built("epoch 2"), RANK, WORKERS))


def survive(dies=False):
    def stall(batch, logs):
        if dies and RANK == 1 and model.optimizer.iterations.numpy() == 3:
            (FOLDER / "stalled").touch()
            time.sleep(600)

    model = built("start")
    callbacks = [
        tso.callbacks.BackupAndRestore(FOLDER / "backup"),
        keras.callbacks.LambdaCallback(on_train_batch_end=stall),
    ]
    epochs = model.fit(ranker.dataset(), epochs=2, callbacks=callbacks, verbose=0).epoch
    results = [use(ranker.dataset(1), verbose=0) for use in (model.evaluate, model.predict)]
    report("survive", (ranker.contents(model, RANK, WORKERS), epochs, results))


def die():
    survive(dies=True)


def slices():
    """Arrays, stock callbacks with a path for each worker, and no divided table."""
    with strategy.scope():
        model = cluster.build("slices")
        model.compile(model.optimizer, "mse", jit_compile=False)
    ids, targets = map(np.concatenate, zip(*map(cluster.batch, range(3)), strict=True))
    own = keras.callbacks.ModelCheckpoint(FOLDER / f"{RANK}.weights.h5", save_weights_only=True)
    model.fit(ids[:-3], targets[:-3], 8, shuffle=False, callbacks=[own], verbose=0)
    assert (FOLDER / f"{RANK}.weights.h5").exists()
    report("slices", (model.get_weights(), model.evaluate(ids[:1], targets[:1], verbose=0)))
    for shared in (
        keras.callbacks.ModelCheckpoint(FOLDER / "all.keras"),
        keras.callbacks.BackupAndRestore(FOLDER / "all"),
    ):
        with pytest.raises(ValueError, match=r"several workers write.*tso\.callbacks"):
            model.fit(ids, targets, callbacks=[shared], verbose=0)
    with strategy.scope():
        model = cluster.build("lazy")
        model.compile(model.optimizer, "mse", jit_compile=False)
    model.steps_per_execution = 2
    with pytest.raises(ValueError, match="steps_per_execution=2"):
        model.fit(ids, targets, verbose=0)
    model.steps_per_execution = 1
    model.optimizer.iterations.assign(RANK)
    with pytest.raises(ValueError, match="different checkpoints"):
        model.fit(ids, targets, verbose=0)


def variants():
    """Models that leave the usual path, against whole tables in this process."""

    def build(kind):
        keras.utils.set_random_seed(0)
        first = keras.initializers.Constant(np.arange(ranker.ROWS * 16).reshape(-1, 16) % 7 / 8)
        options = {"embeddings_initializer": first}
        options |= {"dtype": kind} if "float" in kind else {}
        tables = {name: tso.layers.EmbeddingBag(ranker.ROWS, 16, **options) for name in "ab"}
        tables["b"].trainable = "frozen" not in kind
        tables["a"].trainable = kind != "all frozen"
        ids = keras.Input([2, 3], dtype="int64")
        rows = tso.layers.EmbeddingCollection(tables, sharding="auto")({"a": ids, "b": ids})
        rows = rows["a"] if kind == "unused" else rows["a"] + rows["b"]
        model = keras.Model(ids, keras.layers.Dense(1, kernel_initializer="ones")(rows))
        optimizer = tso.optimizers.SGD(0.01, 0.5, weight_decay=1.0, rounding="nearest")
        if kind == "mixed_float16":
            optimizer = tso.optimizers.LossScaleOptimizer(optimizer, 8.0)
        if kind == "sliced":
            part = tso.SliceVariable(model.layers[-1].kernel, np.s_[:3])
            optimizer = tso.optimizers.SliceOptimizer(optimizer, [part], others="train")
        model.compile(optimizer, "mse", jit_compile=False)
        return model

    ids = np.random.default_rng(0).choice([0, 1, 2, 5, ranker.ROWS - 1], (7, 2, 3))
    for kind in ("frozen", "all frozen", "unused", "sliced", "bfloat16", "mixed_float16"):
        print(kind, flush=True)
        whole = build(kind)
        with strategy.scope():
            model = build(kind)
        for one in (whole, model):
            one.fit(ids, np.ones((7, 2, 1)), 4, shuffle=False, verbose=0)
        for actual, rows in zip(model.get_weights(), whole.get_weights(), strict=True):
            expected = rows[RANK::WORKERS] if len(rows) == ranker.ROWS else rows
            tolerance = 2e-2 if "float" in kind else 1e-5
            assert_close(actual.astype("float32"), expected.astype("float32"), tolerance)


def shuffles_alike():
    report("order", list(tf.data.Dataset.range(50).shuffle(50).as_numpy_iterator()))


def programs():
    for seed in worker_programs.seeds(WORKERS):
        print("Program", seed, flush=True)
        worker_programs.run(seed, strategy, FOLDER)


def bad_ids():
    with strategy.scope():
        tables = {
            "large": tso.layers.EmbeddingBag(ranker.ROWS, 16),
            "small": tso.layers.EmbeddingBag(5, 2),
            "keys": tso.layers.DynamicEmbedding(ranker.ROWS, 16),
            "few keys": tso.layers.DynamicEmbedding(8, 2),
        }
        layer, optimizer = (
            tso.layers.EmbeddingCollection(tables, sharding="auto"),
            tso.optimizers.SGD(),
        )
        layer.build()
        optimizer.build(layer.trainable_weights)

    def train(ids):
        with tf.GradientTape() as tape:
            loss = sum(map(tf.reduce_sum, layer(ids, training=True).values()))
        optimizer.apply(tape.gradient(loss, layer.trainable_weights), layer.trainable_weights)

    step, good = tf.function(lambda ids: strategy.run(train, (ids,))), tf.constant([1, 2], tf.int64)
    before = [one.numpy() for one in (*layer.weights, *optimizer.variables)]
    for name, bad in [("large", ranker.ROWS), ("large", -1), ("small", 5)]:
        ids = dict.fromkeys(tables, good) | {name: good * 0 + (bad if RANK == 1 else 0)}
        with pytest.raises(
            tf.errors.InvalidArgumentError, match=f"Worker 1 .* {bad} for the feature {name}"
        ):
            step(ids)
        for one, old in zip((*layer.weights, *optimizer.variables), before, strict=True):
            assert_same_bits(one.numpy(), old)
    step(dict.fromkeys(tables, good))
    assert optimizer.iterations.numpy() == 1


def divided(layer):
    with strategy.scope():
        collection = tso.layers.EmbeddingCollection({"x": layer}, sharding="auto")
        collection.build()
    return collection


def refusals():
    size = ranker.ROWS, 16
    for message, options in {
        "several shards": {"shards": 2},
        "LoRA": {"lora_rank": 2},
        "regularizer": {"embeddings_regularizer": "l2"},
        "ties rows": {"embeddings_constraint": "unit_norm"},
        "initializer": {"embeddings_initializer": "orthogonal"},
    }.items():
        with pytest.raises(ValueError, match=f"cannot be divided.*{message}"):
            divided(tso.layers.EmbeddingBag(*size, **options))
    with pytest.raises(ValueError, match="evict=None"):
        divided(tso.layers.DynamicEmbedding(*size, evict=None))

    model = built()
    table = model.get_layer("tables").features["bag"]
    for action in (
        lambda: model.save_weights(FOLDER / f"{RANK} refused.weights.h5"),
        lambda: model.save(FOLDER / f"{RANK} refused.keras"),
        lambda: tf.train.Checkpoint(model).write(FOLDER / f"{RANK} refused"),
        lambda: model.export(FOLDER / f"{RANK} export", verbose=False),
        lambda: tso.load_delta(model, FOLDER / "any.h5"),
        lambda: table.quantize("int8"),
    ):
        with pytest.raises(ValueError, match=r"divided among the workers.*save_checkpoint"):
            action()
    with pytest.raises(ValueError, match="a slice would be other rows"):
        tso.SliceVariable(table.embeddings, np.s_[:2])
    with pytest.raises(ValueError, match="stock optimizer"), strategy.scope():
        keras.optimizers.SGD().build(table.weights)
    with pytest.raises(ValueError, match="only one worker's rows"):
        model.fit(ranker.dataset(), callbacks=[keras.callbacks.BackupAndRestore(f"{RANK}")])
    with pytest.raises(ValueError, match="XLA cannot compile"):
        tf.function(table, jit_compile=True)(tf.constant([[1]]))
    with strategy.scope():
        optimizer = tso.optimizers.SGD()
    with pytest.raises(ValueError, match="dense gradient"):
        strategy.run(lambda: optimizer.apply([tf.ones(table.embeddings.shape)], table.weights))


def first_values():
    whole = np.arange(ranker.ROWS * 16, dtype="float32").reshape(-1, 16)
    with strategy.scope():
        given = tso.layers.EmbeddingBag(*whole.shape, weights=whole)
    constant = tso.layers.Embedding(
        *whole.shape, embeddings_initializer=keras.initializers.Constant(whole)
    )
    for layer in (given, constant):
        assert_same_bits(divided(layer).get_weights()[0], whole[RANK::WORKERS])
    assert_same_bits(constant(tf.constant([-1, RANK])), whole[[-1, RANK]])
    drawn = tso.layers.EmbeddingBag(40_000, 16, embeddings_initializer="he_normal")
    (rows,) = divided(drawn).get_weights()
    assert_close(rows.std() / np.sqrt(2 / 40_000), 1, 0.01)
    report("first values", rows)


def failed_save():
    """One worker cannot write, and then one cannot read."""
    model = built("start")
    tso.distribute.save_checkpoint(model, FOLDER / "kept")
    before, index = ranker.contents(model), (FOLDER / "kept/checkpoint.json").read_text()
    with pytest.raises(OSError, match="Cannot write"):
        tso.distribute.save_checkpoint(model, FOLDER / "kept" / ("checkpoint.json" * RANK))
    with pytest.raises(OSError, match="file system that they share"):
        tso.distribute.save_checkpoint(model, FOLDER / "kept" / ("elsewhere" * RANK))
    assert (FOLDER / "kept/checkpoint.json").read_text() == index
    other = built()
    untouched = ranker.contents(other)
    tso.distribute.load_checkpoint(model, FOLDER / "kept")
    assert all(
        np.array_equal(before[name], row[: len(before[name])])
        for name, row in ranker.contents(model).items()
    )
    if RANK == 1:
        for path in (FOLDER / "kept").glob("*-1.bin"):
            path.write_bytes(path.read_bytes()[:-1] + b"?")
    with pytest.raises(ValueError, match="truncated or corrupt"):
        tso.distribute.load_checkpoint(other, FOLDER / "kept")
    assert all(np.array_equal(untouched[name], row) for name, row in ranker.contents(other).items())


def collectives():
    """Those that a step runs, for few tables and for more."""

    def count(each):
        with strategy.scope():
            tables = {}
            for i in range(each):
                tables[f"large {i}"] = tso.layers.EmbeddingBag(ranker.ROWS, 16 + i)
                tables[f"small {i}"] = tso.layers.EmbeddingBag(5, 2 + i)
                tables[f"keys {i}"] = tso.layers.DynamicEmbedding(ranker.ROWS, 16, combiner="mean")
                tables[f"few keys {i}"] = tso.layers.DynamicEmbedding(8, 2, combiner="sum")
            layer = tso.layers.EmbeddingCollection(tables, sharding="auto")
            layer.build()
            optimizer, weights = tso.optimizers.SGD(clipnorm=1.0), layer.trainable_weights
            optimizer.build(weights)

        def train(ids):
            with tf.GradientTape() as tape:
                loss = sum(
                    map(tf.reduce_sum, layer(dict.fromkeys(tables, ids), training=True).values())
                )
            optimizer.apply(tape.gradient(loss, weights), weights)

        step = tf.function(lambda ids: strategy.run(train, (ids,)))
        graph = step.get_concrete_function(tf.TensorSpec([None, 2], tf.int64)).graph.as_graph_def()
        nodes = [*graph.node, *(node for one in graph.library.function for node in one.node_def)]
        return sum(node.op.startswith("Collective") for node in nodes)

    assert 0 < count(1) == count(2)


def many():
    """Each worker asks for a row of every other, and trains it."""
    whole = np.arange(2**16, dtype="float32").reshape(-1, 4)
    constant = keras.initializers.Constant(whole)
    layer = divided(tso.layers.Embedding(*whole.shape, embeddings_initializer=constant))
    with strategy.scope():
        optimizer = tso.optimizers.SGD(1.0)
    ids = np.arange(WORKERS) + RANK * WORKERS

    def train():
        with tf.GradientTape() as tape:
            rows = layer({"x": ids})["x"]
        optimizer.apply(tape.gradient(rows, layer.weights, 2 * rows), layer.weights)
        return rows

    assert_same_bits(strategy.experimental_local_results(strategy.run(train))[0], whole[ids])
    whole[: WORKERS**2] *= -1
    assert_close(layer.get_weights()[0], whole[strategy._workers.rank :: WORKERS], 0)
    own = strategy.run(lambda: tf.fill([RANK % 3], RANK))  # As `predict` joins its results.
    assert strategy.gather(own, 0).numpy().tolist() == [
        *np.repeat(range(WORKERS), np.arange(WORKERS) % 3)
    ]


for job in sys.argv[2:]:
    print("Job", job, flush=True)
    globals()[job]()
strategy.reduce(
    "SUM", strategy.run(lambda: tf.ones([])), None
)  # None leaves before the others end.
sys.stdout.flush()
os._exit(0)  # A cluster's threads can outlive the interpreter.
