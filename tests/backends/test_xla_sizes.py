"""XLA gives what the kernels give where a size varies at run time, or a variable is a constant."""

import keras
import numpy as np
import pytest
import support
import tensorflow as tf
from support import KEYS, SHAPE, assert_close, random

import tf_sparse_ops as tso

BATCHES = [[3, 0, 2, 3, 0, 1], [0, 0, 0, 2, 0, 0], [0] * 6, [1, 2, 3, 3, 2, 1]]
# Each turns a batch into ids whose number the graph does not know.
SOURCES = {
    "masked": lambda batch: tf.boolean_mask(batch, batch > 0),
    "unique_constant": lambda _: tf.unique(tf.constant([3, 1, 3, 3])).y,
    "any_batch_size": lambda batch: batch,
}


def for_sources(name, cases):
    """Runs every case on masked ids, and the first on the other sources too."""
    pairs = [(source, cases[0]) for source in SOURCES] + [("masked", case) for case in cases[1:]]
    return pytest.mark.parametrize(("source", name), pairs, ids=str)


def weights_for(ids, rank, axis=0):
    """Values that differ from one id and position to the next."""
    values = tf.cast(ids, tf.float32) + tf.cast(tf.range(tf.size(ids)), tf.float32)
    return values[(None,) * axis + (slice(None),) + (None,) * (rank - axis - 1)]


def assert_compiled_matches(make, source):
    """`make()` gives a step that takes ids, and a function that returns the final state."""
    results = []
    for compiled in (True, False):
        step, state = make()
        function = tf.function(
            lambda batch, step=step: step(SOURCES[source](batch)),
            input_signature=[tf.TensorSpec([None], tf.int64)],
            jit_compile=compiled,
            autograph=False,
        )
        results.append(tf.nest.flatten([[function(batch) for batch in BATCHES], state()]))
    for actual, expected in zip(*results, strict=True):
        if expected is not None:
            assert_close(actual, expected)


@for_sources(
    "case",
    [
        (..., 1),
        (..., 0),
        (np.s_[::-1, 1:], 0),
        (np.s_[:4, [4, 0, 2]], 0),
        (np.s_[[[5, 0], [1, 2], [4, 3], [7, 6]]], 0),
        (np.s_[[[5, 0, 1, 2], [4, 3, 7, 6]]], 1),
    ],
)
def test_a_moving_set_is_read_differentiated_and_written(device, source, case):
    key, axis = case

    def make():
        parent = tf.Variable(random((8, 5)))
        base = tso.SliceVariable(parent, key)

        def step(ids):
            view = tso.SliceVariable(base, indices=ids, axis=axis)
            weights = weights_for(ids, view.shape.rank, axis)
            with tf.GradientTape() as outer:
                with tf.GradientTape() as inner:
                    read = view.read_value()
                    loss = tf.reduce_sum(tf.sin(read) * read)
                first, whole = inner.gradient(loss, [view, parent])
                total = tf.reduce_sum(first * first)
            second = outer.gradient(total, view)
            view.assign_add(0.01 * first)
            view.assign(view * 0.9 + 0.1 * weights)
            return read, first, second, tf.convert_to_tensor(whole)

        return step, parent.numpy

    assert_compiled_matches(make, source)


@for_sources("kind", ["strided", "gathered", "moving"])
def test_scatters(device, source, kind):
    def make():
        parent = tf.Variable(random((8, 5)))
        key = {
            "strided": np.s_[7::-2, 1:4],
            "gathered": np.s_[:4, [4, 0, 2]],
            "moving": (slice(None), tf.Variable([4, 0, 2], dtype=tf.int64)),
        }[kind]
        view = tso.SliceVariable(parent, key)

        def step(ids):
            weights = weights_for(ids, 2)
            rows = tf.IndexedSlices(weights * [0.1, 0.2, 0.3], ids)
            read = tf.gather(view, ids)
            view.scatter_update(rows)
            view.scatter_add(rows)
            view.scatter_mul(rows)
            view.scatter_max(tf.IndexedSlices(0.4, ids))
            view.scatter_nd_sub(tf.stack([ids, ids % 3], 1), weights[:, 0])
            return read

        return step, parent.numpy

    assert_compiled_matches(make, source)


@for_sources("shape", [(2, -1), (-1, 2)])
def test_ids_of_two_dimensions(device, source, shape):
    def make():
        parent, optimizer = tf.Variable(random((8, 3))), tso.optimizers.Adam(0.1)

        def step(ids):
            view = tso.SliceVariable(parent, indices=tf.stack([ids, ids + 4], shape.index(2)))
            with tf.GradientTape() as tape:
                read = view.read_value()
                loss = tf.reduce_sum(tf.sin(read))
            optimizer.apply([tape.gradient(loss, view)], [view])
            return read

        return step, parent.numpy

    assert_compiled_matches(make, source)


@support.in_turns(
    options=[
        {},
        {"use_ema": True, "ema_momentum": 0.7},
        {"gradient_accumulation_steps": 3},
        {"global_clipnorm": 0.5},
        {},
        {},
    ],
    source=["masked", "masked", "masked", "masked", "unique_constant", "any_batch_size"],
    xla_backend=["portable", "kernels"],
)
def test_our_optimizers(device, xla_backend, source, options):
    def make():
        tables = [tf.Variable(random((8, 3))) for _ in range(3)]
        fixed = tso.SliceVariable(tables[1], np.s_[[3, 0, 2], 1:])
        optimizer = tso.optimizers.Adam(0.1, **options)

        def step(ids):
            moving = tso.SliceVariable(tables[2], indices=ids)
            with tf.GradientTape() as tape:
                reads = [tf.gather(tables[0], ids), tf.gather(tables[1], ids), moving]
                loss = sum(tf.reduce_sum(tf.sin(read)) for read in reads)
            variables = [tables[0], fixed, moving]
            optimizer.apply(tape.gradient(loss, variables), variables)

        def state():
            optimizer.finalize_variable_values()
            return tf.stack(tables)

        return step, state

    assert_compiled_matches(make, source)


@for_sources("case", [(0, None), (1, None), (0, 2)])
def test_a_constraint_sees_only_the_touched_rows(device, source, case):
    axis, steps = case

    def make():
        def constraint(values):
            return tf.nn.softmax(values - tf.reduce_mean(values, axis, keepdims=True), axis)

        table = tf.Variable(random((8, 5)), constraint=constraint)
        optimizer = tso.optimizers.SGD(0.1, gradient_accumulation_steps=steps)

        def step(ids):
            view = tso.SliceVariable(table, indices=ids, axis=axis) if axis else table
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(tf.sin(view if axis else tf.gather(table, ids)))
            optimizer.apply([tape.gradient(loss, view)], [view])

        return step, table.numpy

    assert_compiled_matches(make, source)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_gradient_through_a_condition(device, axis):
    def make():
        parent = tf.Variable(random((8, 5)))
        base = tso.SliceVariable(parent, np.s_[1:, 1:])

        def step(ids):
            def branch(function):
                return lambda: tf.reduce_sum(function(tf.gather(base, ids, axis=axis)))

            with tf.GradientTape() as tape:
                loss = tf.cond(tf.reduce_sum(ids) > 5, branch(tf.sin), branch(tf.cos))
            return tf.convert_to_tensor(tape.gradient(loss, parent))

        return step, parent.numpy

    assert_compiled_matches(make, "any_batch_size")


@support.in_turns(
    kind=["exact", "exact", "stock", "sliced"],
    source=["masked", "masked", "masked", "masked", "unique_constant", "any_batch_size"],
    xla_backend=["portable", "kernels"],
)
def test_our_embedding(device, xla_backend, source, kind):
    def make():
        layer = tso.layers.Embedding(8, 3)
        layer.build()
        layer.set_weights([random((8, 3))])
        optimizer = {
            "exact": lambda: tso.optimizers.AdamW(0.1, sparse_mode="exact"),
            "stock": lambda: keras.optimizers.SGD(0.1),
            "sliced": lambda: tso.optimizers.SliceOptimizer(
                tso.optimizers.Adam(0.1), [tso.SliceVariable(layer.embeddings, np.s_[2:])]
            ),
        }[kind]()
        optimizer.build(layer.weights)

        def step(ids):
            with tf.GradientTape() as tape:
                read = layer(ids)
                loss = tf.reduce_sum(tf.sin(read))
            optimizer.apply(tape.gradient(loss, layer.weights), layer.weights)
            return read

        return step, layer.get_weights

    assert_compiled_matches(make, source)


@pytest.mark.parametrize("reader", ["slice", "layer"])
def test_a_size_may_depend_on_the_values_read(device, reader):
    table, ids = random((8, 3)), [5, 1, 2]
    layer = tso.layers.Embedding(8, 3)
    layer.build()
    layer.set_weights([table])

    @tf.function(jit_compile=True)
    def positives(ids):
        rows = layer(ids) if reader == "layer" else tso.SliceVariable(layer.embeddings, indices=ids)
        kept = tf.boolean_mask(tf.reshape(rows, [-1]), tf.reshape(rows > 0, [-1]))
        return kept + tf.ones(tf.shape(kept))

    assert_close(positives(tf.constant(ids)), table[ids][table[ids] > 0] + 1)


def test_values_and_ids_of_different_lengths_are_refused(device):
    table, optimizer = tf.Variable(tf.ones([4, 2])), tso.optimizers.SGD()
    step = tf.function(
        lambda values, ids: optimizer.apply([tf.IndexedSlices(values, ids)], [table]),
        input_signature=[tf.TensorSpec([None, 2]), tf.TensorSpec([None], tf.int64)],
        jit_compile=True,
    )
    for length in (1, 3):
        with pytest.raises(tf.errors.InvalidArgumentError, match="differ_in_length"):
            step(tf.ones([length, 2]), [0, 1])
    assert (table.numpy() == 1).all()


@support.in_turns(
    write=["assign", "scatter_update", "scatter_mul", "optimizer", "optimizer"],
    xla_backend=["kernels", "portable", "portable", "kernels", "portable"],
)
def test_lengths_that_differ_only_at_run_time_write_nothing(device, xla_backend, write):
    table, optimizer = tf.Variable(tf.ones([4, 2])), tso.optimizers.SGD(1.0)

    @tf.function(jit_compile=True)
    def step(batch, values, kept):
        ids = tf.unique(batch).y
        values = values if kept is None else tf.boolean_mask(values, kept)
        if write == "assign":
            tso.SliceVariable(table, indices=ids).assign(values)
        elif write == "optimizer":
            optimizer.apply([tf.IndexedSlices(values, ids)], [table])
        else:
            getattr(tso.SliceVariable(table), write)(tf.IndexedSlices(values, ids))

    batch, values = tf.constant([3, 0, 3]), tf.fill([3, 2], 5.0)
    with pytest.raises(tf.errors.InvalidArgumentError, match="differ_in_length"):
        step(batch, tf.ones([4, 2]), None)
    for wrong in [(values[:1], None), (values, None), (values, tf.constant([True, False, False]))]:
        if (device, xla_backend) == ("CPU", "kernels"):
            with pytest.raises(tf.errors.InvalidArgumentError, match="differ in length"):
                step(batch, *wrong)
        else:  # XLA's own ops cannot raise.
            step(batch, *wrong)
    assert (table.numpy() == 1).all()
    step(batch, values, tf.constant([True, False, True]))
    assert (table.numpy() != 1).all(axis=1).tolist() == [True, False, False, True]


@pytest.mark.parametrize(
    "key",
    [*KEYS.values(), np.s_[:, ::2, 3:9], np.s_[1:, [3, 1]], np.s_[2, :, [3, 1]], "moving"],
    ids=str,
)
def test_a_parent_that_xla_folds_as_a_constant(device, key):
    before = random(SHAPE)
    parent, moving = tf.Variable(before), isinstance(key, str)
    key = np.s_[:, [3, 1, 3]] if moving else key
    ids = tf.Variable([3, 1, 3], dtype=tf.int64)
    view = tso.SliceVariable(parent, np.s_[:, ids] if moving else key)

    @tf.function(jit_compile=True)
    def step():
        # A shape that depends on a variable makes XLA compile for that variable's value.
        size = tf.cast(parent[0, 0, 0] * 0, tf.int64) + ids[1]
        values = tf.cos(view) + tf.reduce_sum(tf.zeros([size]))
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.sin(tso.SliceVariable(parent, np.s_[::-1]).read_value()))
        slopes = tf.sin(tape.gradient(loss, view))
        positives = tf.ones([tf.reduce_sum(tf.cast(view > 0, tf.int32))])
        view.assign(values)
        view.assign_add(tf.abs(view))
        return values, slopes, positives

    values, slopes, positives = step()
    assert_close(values, np.cos(before[key]))
    expected = np.sin(np.cos(before[key]))
    if moving:
        expected[:, 2] = 0
    assert_close(slopes, expected)
    assert len(positives) == np.count_nonzero(before[key] > 0)
    expected = before.copy()
    expected[key] = np.cos(before[key])
    np.add.at(expected, key, np.abs(expected[key]))
    assert_close(parent, expected)
