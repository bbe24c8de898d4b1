"""What the processes of the distributed tests run, and the problems that they solve."""

import os
import pathlib
import sys
import time

import keras
import numpy as np
import pytest
import tensorflow as tf
from costs import largest_in
from support import random

import tf_sparse_ops as tso

KINDS = ["slices", "stock", "lazy", "exact", "bags", "keys"]
ON_SERVERS = ["slices", "lazy", "bags", "keys"]
BATCH, STEPS, ROWS = 8, 6, 100


def batch(step):
    return np.random.default_rng(step).integers(0, 12, (BATCH, 1)) * 8, random((BATCH, 1, 2), step)


def build(kind):
    layers = [(tso.layers if kind == "exact" else keras.layers).Embedding(ROWS, 4)]
    if kind == "bags":
        layers = [tso.layers.EmbeddingBag(ROWS, 4, shards=2), keras.layers.Reshape([1, 4])]
    elif kind == "keys":
        layers = [tso.layers.DynamicEmbedding(BATCH, 4, min_count=2)]
    model = keras.Sequential([keras.Input([1], dtype="int32"), *layers, keras.layers.Dense(2)])
    for weight in model.weights:
        if weight.dtype == "float32":
            weight.assign(random(weight.shape, 7))
    table, *_, kernel, _ = model.weights
    if kind in ("slices", "stock"):
        inner = (tso.optimizers if kind == "slices" else keras.optimizers).AdamW(0.1, epsilon=0.1)
        slices = [tso.SliceVariable(table, np.s_[8:60:8]), tso.SliceVariable(kernel, np.s_[:, 1])]
        model.optimizer = tso.optimizers.SliceOptimizer(inner, slices)
    elif kind == "moving":
        rows = tso.SliceVariable(
            table, indices=tf.Variable([8, 16, 80], dtype=tf.int64, trainable=False)
        )
        model.optimizer = tso.optimizers.SliceOptimizer(
            tso.optimizers.Adam(0.1, epsilon=0.1), [rows]
        )
    elif kind == "options":
        model.optimizer = tso.optimizers.Nadam(
            0.1, epsilon=0.1, use_ema=True, gradient_accumulation_steps=2, clipnorm=0.1
        )
    else:
        mode = "exact" if kind == "exact" else "lazy"
        model.optimizer = tso.optimizers.AdamW(0.1, 0.1, epsilon=0.1, sparse_mode=mode)
    model.optimizer.build(model.trainable_weights)
    return model


def train_step(model, ids, targets):
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum((model(ids, training=True) - targets) ** 2) / BATCH
    model.optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)


def multi_worker(folder, stall=False):
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    index = strategy.cluster_resolver.task_id
    with strategy.scope():
        models = {kind: build(kind) for kind in KINDS}
    checkpoint = tf.train.Checkpoint(
        **models, **{f"{k}_optimizer": m.optimizer for k, m in models.items()}
    )
    if (folder / "worker0.index").exists():
        checkpoint.read(folder / "worker0").assert_existing_objects_matched()
    start = int(models["lazy"].optimizer.iterations.numpy())
    print("Resuming at step", start)

    @tf.function
    def step(ids, targets):
        for model in models.values():
            strategy.run(train_step, (model, ids, targets))

    for number in range(start, STEPS):
        step(*(tf.constant(np.split(array, 2)[index]) for array in batch(number)))
        if number == 2:
            checkpoint.write(folder / f"worker{index}")
        if stall and number == 3 and index == 1:  # The checkpoint lacks this step.
            (folder / "stalled").touch()
            time.sleep(600)
    for kind, model in models.items():
        np.savez(folder / f"{kind}-worker{index}", *model.get_weights())


class ShardedProblem:
    """Lazy updates of one table and a slice of another. Both are sharded under a partitioner."""

    def __init__(self):
        self.lazy, self.sliced = (tf.Variable(random((ROWS, 4), seed)) for seed in range(2))
        self.part = tso.SliceVariable(self.sliced, np.s_[[88, 8, 48, 56], 1:])
        self.variables = [
            v for whole in (self.lazy, self.part) for v in getattr(whole, "variables", [whole])
        ]
        self.optimizer = tso.optimizers.AdamW(0.1, 0.1, epsilon=0.1)
        self.optimizer.build(self.variables)

    def step(self, ids):
        with tf.GradientTape() as tape:
            rows = tf.nn.embedding_lookup(self.lazy, ids)
            loss = tf.reduce_sum(rows**3) + tf.reduce_sum(
                tf.convert_to_tensor(self.part) * rows[:4, 1:]
            )
        self.optimizer.apply(tape.gradient(loss, self.variables), self.variables)

    def values(self):
        return {
            name: tf.convert_to_tensor(getattr(self, name)).numpy()
            for name in ("lazy", "sliced", "part")
        }

    def run_alone(self):
        for number in range(STEPS):
            self.step(batch(number)[0][:, 0])
        return self.values()


def serve(folder):
    resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
    tf.distribute.Server(
        resolver.cluster_spec(), resolver.task_type, resolver.task_id, "grpc"
    ).join()


def late_gradient(strategy, coordinator):
    """Under a partitioner. Between a lookup and its step, two of its three keys are evicted."""
    with strategy.scope():
        layer = tso.layers.DynamicEmbedding(3, 2, evict="lru", embeddings_initializer="ones")
        bags, optimizer = tso.layers.EmbeddingBag(6, 2), tso.optimizers.SGD(1.0)
        layer.build(), bags.build()
        optimizer.build(layer.trainable_weights)
    assert isinstance(bags.embeddings.value.get(), tf.Variable)

    def step(dense, call=layer):
        with tf.GradientTape() as tape:
            rows = call(tf.constant([1, 2, 3], tf.int64), training=True)
        (gradient,) = tape.gradient(rows, layer.trainable_weights)
        with tf.control_dependencies([rows]):  # What other workers might do meanwhile.
            layer._keys.reset_renewed(optimizer, release=True)
            layer._keys.admit(tf.constant([3, 8, 9], tf.int64), None, hold=False)
        gradient = tf.convert_to_tensor(gradient) if dense else gradient
        optimizer.apply([gradient], layer.trainable_weights)

    for dense, expected in [(False, 0), (True, -1)]:
        coordinator.schedule(tf.function(lambda dense=dense: strategy.run(step, (dense,))))
        coordinator.join()
        assert layer(tf.constant([3, 8, 9, 1]))[:, 0].numpy().tolist() == [expected, 1, 1, 0]
    layer.remove([8])
    layer.insert([4], [[5.0, 5.0]])
    assert sorted(layer.items()[0]) == [3, 4, 9]
    with pytest.raises(ValueError, match="must see the keys of its lookups"):
        tf.function(lambda: strategy.run(step, (False, tf.function(layer)))).get_concrete_function()


def coordinate(folder):
    resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
    halves = tf.distribute.experimental.partitioners.FixedShardsPartitioner(2)
    strategy = tf.distribute.ParameterServerStrategy(resolver, halves)
    coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)

    def run(step, batches):
        compiled = tf.function(lambda *arrays: strategy.run(step, arrays))
        for arrays in batches:
            coordinator.schedule(compiled, tuple(map(tf.constant, arrays)))
            coordinator.join()
        return compiled.get_concrete_function(*map(tf.constant, arrays)).graph

    with strategy.scope():
        problem = ShardedProblem()
    graph = run(problem.step, [(batch(number)[0][:, 0],) for number in range(STEPS)])
    updates = [op for op in graph.get_operations() if op.type == "ResourceSliceUpdateMany"]
    homes = {id(inside): outside.device for outside, inside in graph.captures}
    devices = [{homes[id(handle)] for handle in op.inputs[: op.get_attr("N")]} for op in updates]
    assert all(len(found) == 1 for found in devices), devices
    ids = tf.constant(batch(0)[0][:, 0])
    sent = largest_in(graph, [ids])
    wasteful = tf.function(lambda: [tf.reduce_sum(shard) for shard in problem.lazy.variables])
    planted = largest_in(wasteful.get_concrete_function().graph, [])
    np.savez(
        folder / "sharded",
        **problem.values(),
        update_devices=sorted(set.union(*devices)),
        largest_sent=sent,
        largest_planted=planted,
    )

    late_gradient(strategy, coordinator)
    strategy.extended._variable_partitioner = None  # Keras 3 cannot shard a layer's weights.
    for kind in ON_SERVERS:
        with strategy.scope():
            model = build(kind)
        run(
            lambda ids, targets, model=model: train_step(model, ids, targets),
            map(batch, range(STEPS)),
        )
        tables = [w.value.device for w in model.weights if w.name == "embeddings"]
        assert len(set(tables)) == len(tables), tables
        np.savez(folder / f"{kind}-chief", *model.get_weights())


if __name__ == "__main__":
    globals()[sys.argv[2]](pathlib.Path(sys.argv[1]), *sys.argv[3:])
    sys.stdout.flush()
    os._exit(0)  # A cluster's threads can outlive the interpreter.
