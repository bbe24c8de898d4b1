"""Slices, lazy and exact updates under tf.distribute, against a run in one process."""

import contextlib
import itertools
import signal

import cluster
import costs
import keras
import numpy as np
import processes
import pytest
import tensorflow as tf
from support import assert_close, assert_same_bits, assert_untouched_outside, random

import tf_sparse_ops as tso


@pytest.mark.parametrize("compiled", [False, True])
def test_two_replicas_make_one_update_with_the_sum(mirrored, compiled):
    with mirrored.scope():
        table, optimizer = tf.Variable(tf.ones([3, 1])), tso.optimizers.Adagrad(1.0, 9.0)

    def step(value):
        optimizer.apply([tf.IndexedSlices(value, tf.constant([1]))], [table])

    values = mirrored.experimental_distribute_values_from_function(
        lambda context: tf.constant([[1.0 + 2 * context.replica_id_in_sync_group]])
    )
    (tf.function if compiled else lambda f: f)(lambda: mirrored.run(step, [values]))()
    assert_close(table.values[0], [[1], [1 - 4 / 5], [1]])
    assert_same_bits(*table.values)
    assert [int(copy) for copy in optimizer.iterations.value.values] == [1, 1]


@pytest.mark.parametrize("kind", [*cluster.KINDS, "options", "moving"])
def test_mirrored_fit_equals_one_device(mirrored, kind):
    def fit(strategy):
        with strategy.scope():
            model = cluster.build(kind)
            model.compile(model.optimizer, "mse", jit_compile=False)
        ids, targets = map(np.concatenate, zip(*map(cluster.batch, range(6)), strict=True))
        model.fit(ids, targets, cluster.BATCH, shuffle=False, verbose=0)
        return model

    model = fit(mirrored)
    for weight, expected in zip(
        model.weights, fit(tf.distribute.get_strategy()).weights, strict=True
    ):
        assert_close(weight.numpy(), expected.numpy(), 1e-4)
        if weight.name != "key_map":  # The replicas share one.
            assert_same_bits(*weight.value.values)


@pytest.mark.parametrize(
    "cls", [tso.optimizers.Adam, keras.optimizers.Adam, tf.compat.v1.train.AdamOptimizer]
)
def test_a_mirrored_slice_trains_and_resumes(mirrored, tmp_path, cls):
    def make(strategy, scale):
        with strategy.scope():
            parent, optimizer = tf.Variable(random((4, 3))), cls(0.1, epsilon=1.0)
            view = tso.SliceVariable(parent, np.s_[::2, [2, 0]])
            if cls is keras.optimizers.Adam:  # Keras 3.12 cannot build inside a traced replica.
                optimizer.build([view])

        def step():
            with tf.GradientTape() as tape:
                loss = scale * tf.reduce_sum(view**3)
            optimizer.apply_gradients([(tape.gradient(loss, view), view)])

        return (
            parent,
            tf.function(lambda: strategy.run(step)),
            tf.train.Checkpoint(p=parent, o=optimizer, s=view),
        )

    expected, step, _ = make(tf.distribute.get_strategy(), 2.0)
    step(), step()
    _, step, checkpoint = make(mirrored, 1.0)
    step()
    parent, step, fresh = make(mirrored, 1.0)
    if cls is not tso.optimizers.Adam:  # These defer a restore to the first replica only.
        step()
    fresh.read(checkpoint.write(tmp_path / "c"))
    step()
    assert_close(parent, expected)
    assert_same_bits(*parent.values)
    assert_untouched_outside(parent.values[0], random((4, 3)), np.s_[::2, [2, 0]])


def test_exact_mode_built_inside_a_replica(mirrored):
    with mirrored.scope():
        layer = tso.layers.Embedding(200, 1, embeddings_initializer="ones")
        layer.build()
        optimizer = tso.optimizers.AdamW(0.1, 0.5, sparse_mode="exact")

    def step():
        with tf.GradientTape() as tape:
            loss = layer(tf.constant([0]))
        optimizer.apply(tape.gradient(loss, layer.weights), layer.weights)

    compiled = tf.function(lambda: mirrored.run(step))
    for _ in range(3):
        compiled()
    rows = tso.SliceVariable(layer.embeddings, np.s_[150:152])
    assert_close(rows.numpy(), [[0.857375]] * 2, 1e-6)
    tso.SliceVariable(layer.embeddings, 160).assign([0.857375])
    optimizer.finalize_variable_values()
    for copy in layer.embeddings.value.values:
        assert_close(copy[1:], np.full((199, 1), 0.857375), 1e-6)


def test_26_tables_and_200_take_as_many_collectives(mirrored):
    def count(number):
        kinds = itertools.cycle([tso.layers.EmbeddingBag, tso.layers.Embedding])
        with mirrored.scope():
            tables = {f"t{i}": next(kinds)(100, 4 + i % 3) for i in range(number)}
            layer, optimizer = tso.layers.EmbeddingCollection(tables), tso.optimizers.SGD()
            layer.build()
            optimizer.build(weights := layer.trainable_weights)

        def train(ids):
            with tf.GradientTape() as tape:
                results = layer(dict.fromkeys(tables, ids))
            optimizer.apply(tape.gradient(results, weights), weights)

        step = tf.function(lambda ids: mirrored.run(train, [ids]), autograph=False)
        graph = step.get_concrete_function(tf.TensorSpec([8, 2], tf.int64)).graph.as_graph_def()
        nodes = [*graph.node, *(node for one in graph.library.function for node in one.node_def)]
        ops = [node.op for node in nodes]
        return sum(op.startswith("Collective") for op in ops), sum(op.endswith("If") for op in ops)

    few = count(26)
    assert few == count(200)
    assert few[0] > 0


def test_sparse_gradients_stay_sparse_between_replicas(mirrored):
    with mirrored.scope():
        table, optimizer = tf.Variable(tf.ones([5000, 2])), tso.optimizers.Adam(clipnorm=1.0)
        optimizer.build([table])
    gradient = tf.IndexedSlices(tf.ones([3, 2]), tf.constant([1, 2, 1]), tf.constant([5000, 2]))
    step = tf.function(lambda: mirrored.run(lambda: optimizer.apply([gradient], [table])))
    assert costs.largest_output(step) <= 12
    dense = lambda: optimizer.apply([tf.convert_to_tensor(gradient)], [table])
    assert costs.largest_output(tf.function(lambda: mirrored.run(dense))) == 10000


@pytest.mark.parametrize("sliced", [False, True])
@pytest.mark.parametrize("inside", list(itertools.product([False, True], repeat=3)), ids=str)
def test_any_mix_of_scopes_gives_one_update_on_every_copy_or_raises(mirrored, inside, sliced):
    variable_in, optimizer_in, call_in = inside
    with mirrored.scope() if variable_in else contextlib.nullcontext():
        parent = tf.Variable([1.0])
        variable = tso.SliceVariable(parent, np.s_[:1]) if sliced else parent
    with mirrored.scope() if optimizer_in else contextlib.nullcontext():
        optimizer = tso.optimizers.SGD(0.1)
    step = lambda: optimizer.apply([tf.ones([1])], [variable])
    call = tf.function(lambda: mirrored.run(step) if call_in else step())
    if variable_in == optimizer_in and (call_in or not variable_in):
        call()
        expected = 0.8 if call_in else 0.9
    else:
        with pytest.raises((ValueError, RuntimeError), match=r"scope|inside its run"):
            call()
        expected = 1
    for copy in mirrored.experimental_local_results(parent):
        assert_close(copy, [expected])


def test_a_gradient_that_overflows_on_one_replica_skips_the_step_on_all(mirrored):
    with mirrored.scope():
        variable = tf.Variable([1.0])
        optimizer = tso.optimizers.LossScaleOptimizer(tso.optimizers.SGD(0.1), 4.0)
        optimizer.build([variable])
    replica = lambda: tf.distribute.get_replica_context().replica_id_in_sync_group
    step = lambda gradients: optimizer.apply([gradients[replica()]], [variable])
    call = tf.function(lambda gradients: mirrored.run(step, [gradients]))
    for second, expected in [(np.inf, 1), (2.0, 0.8)]:
        call(tf.constant([[2.0], [second]]))
        assert_close(variable.values, [[expected]] * 2)


@pytest.mark.parametrize(
    "write",
    [
        lambda view: view.scatter_nd_add([[0]], [4.0]),
        lambda view: view[:1].assign([5.0]),
        lambda view: view[tf.constant(0)].assign(5.0),
        lambda view: view.batch_scatter_update(
            tf.IndexedSlices(tf.constant([5.0]), tf.constant([0]))
        ),
        lambda view: view.load([5.0, 1.0]),
    ],
)
def test_every_write_to_a_mirrored_slice_reaches_every_copy(mirrored, write):
    with mirrored.scope():
        parent = tf.Variable(tf.ones([3]))
    write(tso.SliceVariable(parent, np.s_[1:]))
    assert_close(parent.values, [[1, 5, 1]] * 2)


def assert_equals_one_process(folder, kinds, name):
    for kind in kinds:
        model = cluster.build(kind)
        for step in range(cluster.STEPS):
            cluster.train_step(model, *cluster.batch(step))
        assert kind != "keys" or model.layers[0].evictions > 0
        with np.load(folder / f"{kind}-{name}.npz") as saved:
            for actual, expected in zip(saved.values(), model.get_weights(), strict=True):
                assert_close(actual, expected, 1e-4)


def test_two_workers_resume_after_one_is_killed(tmp_path):
    with processes.Cluster(cluster.__file__, tmp_path, worker=2) as first:
        workers = [first.start("worker", i, "multi_worker", "stall") for i in range(2)]
        first.wait((tmp_path / "stalled").exists)
        workers[1].kill()
        workers[1].join()
        assert workers[1].exitcode == -signal.SIGKILL
    with processes.Cluster(cluster.__file__, tmp_path, worker=2) as second:
        workers = [second.start("worker", i, "multi_worker") for i in range(2)]
        second.wait(lambda: all(worker.exitcode == 0 for worker in workers))
        assert "Resuming at step 3" in second.logs()
    for worker in range(2):
        assert_equals_one_process(tmp_path, cluster.KINDS, f"worker{worker}")


def test_a_table_sharded_over_two_parameter_servers(tmp_path):
    with processes.Cluster(cluster.__file__, tmp_path, chief=1, worker=1, ps=2) as running:
        for job, index in [("ps", 0), ("ps", 1), ("worker", 0)]:
            running.start(job, index, "serve")
        chief = running.start("chief", 0, "coordinate")
        running.wait(lambda: chief.exitcode == 0)
    with np.load(tmp_path / "sharded.npz") as saved:
        for name, expected in cluster.ShardedProblem().run_alone().items():
            assert_close(saved[name], expected, 1e-4)
        assert [device.split("/device")[0] for device in saved["update_devices"]] == [
            f"/job:ps/replica:0/task:{task}" for task in range(2)
        ]
        assert saved["largest_sent"] <= cluster.BATCH * 4 < saved["largest_planted"]
    assert_equals_one_process(tmp_path, cluster.ON_SERVERS, "chief")
