"""Stock tapes and tf.gradients give slice-shaped gradients, at the cost of the slice."""

import costs
import keras
import numpy as np
import pytest
import support
import tensorflow as tf
from support import KEYS, SHAPE, assert_close, dense, random

import tf_sparse_ops as tso

LOSSES = {
    "slice": lambda part, parent: tf.reduce_sum(tf.sin(part) * part),
    "parent": lambda part, parent: tf.reduce_sum(tf.sin(parent) ** 2),
    "gather": lambda part, parent: tf.reduce_sum(tf.gather(parent, [4, 2, 4, 5]) ** 3),
    "all": lambda *args: sum(LOSSES[name](*args) for name in ("slice", "parent", "gather")),
}


def numerical(function, view, step=1e-5):
    """The derivative of `function()` in a random direction, and that direction."""
    start, direction = view.numpy(), random(view.shape, 3, np.float64)
    values = []
    for sign in (1, -1):
        view.assign(start + sign * step * direction)
        values.append(dense(function()))
    view.assign(start)
    return (values[0] - values[1]) / (2 * step), direction


@pytest.mark.parametrize(
    ("key", "loss", "run"),
    [
        (key, loss, support.MODES[(i + j) % 3])
        for i, key in enumerate(["rows", "reversed", "column_set", "coordinates"])
        for j, loss in enumerate(LOSSES)
    ]
    + [("reversed", "all", "eager")],
    indirect=["run"],
)
def test_first_and_second_order_match_finite_differences(device, run, key, loss):
    parent = tf.Variable(random(SHAPE, dtype=np.float64))
    view = tso.SliceVariable(parent, KEYS[key])
    direction = random(view.shape, 3, np.float64)

    @run
    def derivatives():
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                value = LOSSES[loss](view, parent)
            first = inner.gradient(value, view)
            along = tf.reduce_sum(first * direction)
        return value, first, outer.gradient(along, view)

    _, first, second = derivatives()
    assert first.shape == second.shape == view.shape
    assert_close(np.sum(first * direction), numerical(lambda: derivatives()[0], view)[0], 1e-6)
    assert_close(second, numerical(lambda: derivatives()[1], view)[0], 1e-6)


def test_v1_gradients_of_an_outer_product():
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        big = tf.Variable([9.0, -1.0, 9.0, 2.0])
        s = tso.SliceVariable(big, np.s_[1::2])
        c = tf.compat.v1.placeholder(tf.float32, [2])
        loss = tf.reduce_sum(c * tf.reduce_sum(tf.tensordot(s, s, 0), axis=0))
        (first,) = tf.gradients(loss, [s])
        (second,) = tf.gradients(first[0], [s])
        session.run(big.initializer)
        assert [x.tolist() for x in session.run([first, second], {c: [1, 3]})] == [[6, 8], [2, 4]]


@pytest.mark.parametrize("key", ["rows", "columns", "row_set"])
def test_gradients_through_control_flow_and_functions(device, run, key):
    before = random(SHAPE)
    view = tso.SliceVariable(tf.Variable(before), KEYS[key])
    inner = tf.function(lambda: tf.reduce_sum(view))

    def step(flag):
        with tf.GradientTape() as tape:
            loss = tf.cond(flag, lambda: tf.reduce_sum(view * view), lambda: 0.0) + inner()
            loss += tf.while_loop(
                lambda i, _: i < 3,
                lambda i, x: (i + 1, x + tf.reduce_sum(view)),
                (0, 0.0),
                maximum_iterations=3,
            )[1]
        return tape.gradient(loss, view)

    assert_close(run(step)(tf.constant(True)), 2 * before[KEYS[key]] + 4)


def test_unconnected_and_unwatched(device, run):
    parent, frozen = tf.Variable(tf.ones([4, 3])), tf.Variable(tf.ones([4, 3]), trainable=False)
    views = [tso.SliceVariable(v, np.s_[:, 1:]) for v in (parent, frozen)]

    def step():
        with tf.GradientTape(persistent=True) as tape:
            loss = tf.reduce_sum(views[1])
        assert tape.gradient(loss, views) == [None, None]
        with tf.GradientTape() as watching:
            watching.watch(views[1])
            watched = tf.reduce_sum(views[1])
        zeros = tape.gradient(loss, views[0], unconnected_gradients="zero")
        return zeros, watching.gradient(watched, views[1])

    zeros, ones = run(step)()
    assert_close(zeros, np.zeros((4, 2)))
    assert_close(ones, np.ones((4, 2)))


def test_a_dropped_slice_still_passes_its_gradient_on(device):
    parent = tf.Variable(tf.ones([2, 3]))
    with tf.GradientTape() as tape:
        view = tso.SliceVariable(parent, np.s_[:, 1])
        loss = tf.reduce_sum(view * 2)
        view.read_value()
        del view
    assert dense(tape.gradient(loss, parent)).tolist() == [[0, 2, 0]] * 2


def reader(kind):
    """A function that looks up rows of a 4 x 3 table, the table, and the columns that it gives."""
    layer = tso.layers.Embedding(4, 3)
    layer.build()
    if kind == "layer":
        return layer, layer.embeddings.value, np.s_[:]
    columns = np.s_[:] if kind == "rows" else np.s_[1:]
    view = tso.SliceVariable(layer.embeddings, np.s_[:, columns])
    return lambda ids: tf.gather(view, ids), layer.embeddings.value, columns


@pytest.mark.parametrize("kind", ["rows", "columns", "layer"])
def test_forward_mode_through_a_lookup(device, run, kind):
    (read, table, columns), tangent, ids = reader(kind), random((4, 3), 1), [2, 0, 2]

    @run
    def derivative():
        with tf.autodiff.ForwardAccumulator(table, tf.constant(tangent)) as forward:
            value = tf.square(read(tf.constant(ids)))
        return forward.jvp(value)

    assert_close(derivative(), (2 * table.numpy() * tangent)[ids, columns])


@pytest.mark.parametrize("kind", ["rows", "columns", "layer"])
def test_a_tape_outside_a_function_that_looks_up_rows(device, run, kind):
    read, table, columns = reader(kind)
    with tf.GradientTape() as tape:
        loss = run(lambda ids: tf.reduce_sum(read(ids)))(tf.constant([2, 0, 2], tf.int64))
    expected = np.zeros((4, 3))
    expected[:, columns] = [[1], [0], [2], [0]]
    assert_close(tf.convert_to_tensor(tape.gradient(loss, table)), expected)


def test_forward_mode_and_jacobians(device):
    parent = tf.Variable(random((3, 4)))
    view, tangent = tso.SliceVariable(parent, np.s_[:, ::2]), random((3, 4), 1)
    with tf.autodiff.ForwardAccumulator(parent, tf.constant(tangent)) as forward:
        value = view * view
    assert_close(forward.jvp(value), 2 * view.numpy() * tangent[:, ::2])
    with tf.GradientTape(persistent=True) as tape:
        value = tf.reduce_sum(view * view, axis=1)
    jacobian = tape.jacobian(value, view, experimental_use_pfor=False)
    assert_close(jacobian, np.eye(3)[:, :, None] * 2 * view.numpy())


@pytest.mark.parametrize("loss", ["slice", "parent", "gather"])
def test_copies_of_a_moving_id_sum_to_its_gradient(device, run, loss):
    parent = tf.Variable(random(SHAPE))
    ids = [4, 1, 4, 4]

    def step(ids):
        view = tso.SliceVariable(parent, indices=ids)
        with tf.GradientTape() as tape:
            value = LOSSES[loss](view, parent)
        return list(map(tf.convert_to_tensor, tape.gradient(value, [view, parent])))

    of_view, of_parent = run(
        lambda source: step(source if tf.is_symbolic_tensor(source) else tf.Variable(source))
    )(tf.constant(ids, tf.int64))
    assert_close(of_view, of_parent.numpy()[ids] * np.array([1, 1, 0, 0])[:, None, None], 1e-4)


@pytest.mark.parametrize(
    "keys",
    [
        [np.s_[:, 10:14]],
        [np.s_[3:7]],
        [np.s_[[9, 4]]],
        [np.s_[:, [9, 4]], np.s_[:, 2:6], np.s_[5:7]],
        [np.s_[[1, 2], [3, 4]], np.s_[:, 3]],
    ],
    ids=str,
)
def test_a_graph_step_holds_nothing_the_size_of_the_parent(keys):
    parent = tf.Variable(tf.ones([300, 200]))
    views, optimizer = (
        [tso.SliceVariable(parent, key) for key in keys],
        tso.optimizers.AdamW(clipnorm=1.0),
    )
    optimizer.build(views)

    @tf.function
    def step():
        with tf.GradientTape() as tape:
            loss = sum(tf.reduce_sum(view * view) for view in views)
        optimizer.apply(tape.gradient(loss, views), views)

    assert costs.largest_output(step) <= 2 * max(np.prod(view.shape) for view in views)


def test_the_guard_sees_a_gradient_that_is_spread_before_it_is_cut():
    parent = tf.Variable(tf.ones([300, 200]))
    view = tso.SliceVariable(parent, np.s_[:, 10:14])

    @tf.function
    def planted():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(view * view)
        return tape.gradient(loss, parent)[:, 10:14]

    assert costs.largest_output(planted) == 60000


def test_an_eager_step_never_spreads_a_column_gradient(monkeypatch):
    view = tso.SliceVariable(tf.Variable(tf.ones([30, 20])), np.s_[:, 3:5])
    monkeypatch.delattr(tso._gradients.recording, "_densify")
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(view * view + view)
    assert_close(tape.gradient(loss, view), np.full((30, 2), 3))


@pytest.mark.parametrize("compiled", [False, True])
def test_raw_read_gradient_with_run_time_bounds(device, compiled):
    parent = tf.Variable(random((5, 4)))

    def step(begin):
        with tf.GradientTape() as tape:
            tape.watch(parent)
            read = tso.raw_ops.ResourceSliceRead(
                var=parent.handle,
                begin=begin,
                end=[5],
                strides=[1],
                indices=[1, 1],
                index_axes=[0],
                dtype=tf.float32,
            )
        return tf.convert_to_tensor(tape.gradient(read, parent))

    result = (tf.function(step) if compiled else step)(tf.constant([2], tf.int64))
    assert result.numpy()[:, 0].tolist() == [0, 0, 0, 2, 0]


def straight_through(variable, parent):
    return tf.reduce_sum(3 * variable + tf.stop_gradient(tf.round(variable) - variable))


def logged(variable, parent):
    loss = tf.reduce_sum(3 * variable) + tf.reduce_sum(parent)
    tf.debugging.assert_all_finite(tf.reduce_sum(variable * variable), "A norm for the log.")
    return loss


@pytest.mark.parametrize(("loss", "expected"), [(straight_through, 3), (logged, 4)])
@pytest.mark.parametrize("key", [np.s_[:2], np.s_[:, :2]], ids=str)
def test_a_read_that_is_discarded_takes_no_gradient_with_it(run, key, loss, expected):
    parent = tf.Variable(random((3, 4)))
    view = tso.SliceVariable(parent, key)

    def gradient():
        with tf.GradientTape() as tape:
            value = loss(view, parent)
        return tape.gradient(value, view)

    assert_close(run(gradient)(), np.full(view.shape, expected))


def test_a_read_of_columns_gives_a_stock_optimizer_no_repeated_ids(run):
    parent, optimizer = tf.Variable(tf.ones([3, 4])), keras.optimizers.Adam(0.1)
    columns = tso.SliceVariable(parent, np.s_[:, :2])

    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.gather(parent, [0])) - 0.9 * tf.reduce_sum(columns)
        optimizer.apply([tape.gradient(loss, parent)], [parent])

    run(step)()
    assert_close(parent[0], [0.9] * 4, 1e-3)


@pytest.mark.parametrize("key", [np.s_[1:], np.s_[:, 1:]], ids=str)
def test_a_gradient_that_was_edited_is_used_as_edited(run, key):
    parent = tf.Variable(tf.ones([3, 2]))
    view = tso.SliceVariable(parent, key)
    optimizer = tso.optimizers.SliceOptimizer(keras.optimizers.SGD(1.0), [view])

    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(view)
        gradient = tape.gradient(loss, parent)
        if isinstance(gradient, tf.IndexedSlices):
            gradient._values = gradient.values * 0.25
        else:
            gradient *= 0.25
        optimizer.apply([gradient], [parent])

    run(step)()
    assert_close(view, np.full(view.shape, 0.75))
