"""Whatever takes a variable takes a slice, or refuses it in our own words."""

import contextlib
import copy
import inspect
import pickle
import re

import keras
import numpy as np
import pytest
import support
import tensorflow as tf
from support import assert_close, assert_same_bits, assert_untouched_outside, random

import tf_sparse_ops as tso

v1 = tf.compat.v1
KEY, BEFORE = np.s_[1:4, ::2], random((5, 4))
VALUE, IDS, POINTS = random((3, 2), 1), [2, 0], [[0, 1], [2, 0]]


def rows():
    return tf.IndexedSlices(tf.constant(VALUE[:2]), tf.constant(IDS))


def arguments(name):
    """What to call the method or function `name` with, after the variable."""
    if name == "batch_scatter_update":
        return [[[1], [0], [1]], VALUE[:, :1]]
    if name.startswith("scatter_nd"):
        return [POINTS, VALUE[0]]
    if name.startswith("scatter"):
        return [IDS, VALUE[:2]]
    if name.startswith("assign") or name == "load":
        return [VALUE]
    others = {
        "sparse_read": [IDS],
        "gather_nd": [POINTS],
        "set_shape": [[3, None]],
        "count_up_to": [3],
    }
    return others.get(name, [])


def call_method(name, variable):
    member = getattr(variable, name)
    if isinstance(inspect.getattr_static(tf.Variable, name, None), property):
        return member
    given = arguments(name)
    if re.match("(batch_)?scatter_(?!nd)", name):
        given = [tf.IndexedSlices(tf.constant(given[1]), tf.constant(given[0]))]
    return member(*[None] * (name == "from_proto"), *given)


def call_function(name, variable):
    return getattr(v1, name)(variable, *arguments(name))


METHODS = [name for name in dir(tf.Variable) if name[0].islower()]
METHODS += ["numpy", "is_initialized", "scatter_nd_min", "scatter_nd_max"]
FUNCTIONS = [
    name
    for name, function in inspect.getmembers(v1, inspect.isfunction)
    if next(iter(inspect.signature(function).parameters), None) in ("ref", "variable")
]
REFUSED = {"count_up_to", "from_proto"}
# What these return tells one variable from another.
OWN = {"name", "op", "initializer", "ref", "experimental_ref", "to_proto"}


def outcome(call, name, sliced, graph, written):
    """What the call returns, and the variable's values after it."""
    with contextlib.ExitStack() as stack:
        session = stack.enter_context(v1.Session(graph=tf.Graph())) if graph else None
        parent = tf.Variable(BEFORE if sliced else BEFORE[KEY])
        variable = tso.SliceVariable(parent, KEY) if sliced else parent
        if graph:
            session.run(parent.initializer)
        if written and not sliced:  # The stock result of a write does not order all of its methods.
            doubled = parent.assign(2 * BEFORE[KEY])
            _ = session.run(doubled) if graph else doubled
        result = call(name, variable.assign(2 * BEFORE[KEY]) if written and sliced else variable)
        if isinstance(result, tf.Tensor | tf.Variable):
            result = session.run(result) if graph else result.numpy()
        after = session.run(parent) if graph else parent.numpy()
        if sliced:
            assert_untouched_outside(after, BEFORE, KEY)
        return result, after[KEY] if sliced else after


@pytest.mark.parametrize("written", [False, True])
@pytest.mark.parametrize("graph", [False, True])
@pytest.mark.parametrize("call", [call_method, call_function])
def test_every_method_and_v1_function_acts_as_on_a_variable(call, graph, written):
    names = METHODS if call is call_method else FUNCTIONS
    assert {"assign_sub", "scatter_nd_add", "count_up_to"} <= set(names)
    for name in names:
        if name == "initialized_value":  # A resource variable lacks it.
            assert_close(outcome(call, name, True, graph, written)[0], (1 + written) * BEFORE[KEY])
            continue
        if name == "op" and written and not graph:  # As for a stock write, there is none.
            assert outcome(call, name, True, graph, written)[0] is None
            continue
        if name in REFUSED:
            with pytest.raises(TypeError, match="SliceVariable"):
                outcome(call, name, True, graph, written)
            continue
        try:
            expected = outcome(call, name, False, graph, written)
        except (AttributeError, NotImplementedError, RuntimeError):  # It needs the other mode.
            with pytest.raises((AttributeError, NotImplementedError, RuntimeError), match=r"\w"):
                outcome(call, name, True, graph, written)
            continue
        actual = outcome(call, name, True, graph, written)
        if isinstance(expected[0], np.ndarray | np.generic):
            assert_close(actual[0], expected[0]), name
        elif name not in OWN | {"graph"}:
            assert actual[0] == expected[0], name
        if not (graph and written) or arguments(name)[1:] or name.startswith(("assign", "load")):
            assert_close(actual[1], expected[1]), name


def test_a_write_to_the_result_of_a_write_follows_it():
    with v1.Session(graph=tf.Graph()) as session:
        parent = tf.Variable(tf.zeros([3]))
        view = tso.SliceVariable(parent, np.s_[:2])
        session.run(parent.initializer)
        assert session.run(view.assign([10, 10]).assign_add([1, 1])).tolist() == [11, 11]
        assert session.run(tso.SliceVariable(view.assign([3, 4]), 1)) == 4
        assert session.run(tso.SliceVariable(parent.assign([5, 6, 7]), 1)) == 6


def test_an_exponential_moving_average_in_a_v1_graph():
    with v1.Session(graph=tf.Graph()) as session:
        view = tso.SliceVariable(tf.Variable([1.0, 2, 3, 4]), np.s_[1:])
        averages = tf.train.ExponentialMovingAverage(0.5)
        update = averages.apply([view])
        session.run(v1.global_variables_initializer())
        session.run(view.assign_add([2, 2, 2]))
        session.run(update)
        assert session.run(averages.average(view)).tolist() == [3, 4, 5]


def test_a_meta_graph_keeps_a_collection_that_holds_a_slice():
    with tf.Graph().as_default():
        view = tso.SliceVariable(tf.Variable([1.0, 2, 3], name="parent"), np.s_[1:])
        v1.add_to_collection(v1.GraphKeys.TRAINABLE_VARIABLES, view)
        exported = v1.train.export_meta_graph()
    with v1.Session(graph=tf.Graph()) as session:
        v1.train.import_meta_graph(exported)
        parent, stand_in = v1.trainable_variables()
        session.run(parent.initializer)
        assert session.run(parent).tolist() == [1, 2, 3]
        with pytest.raises(tf.errors.InvalidArgumentError, match="Make the slice again"):
            session.run(stand_in)


def test_a_slice_of_a_v1_graph_is_used_outside_it():
    with tf.Graph().as_default() as graph:
        parent = tf.Variable([1.0, 2, 3])
        view = tso.SliceVariable(parent, np.s_[1:])
    write, session = view.assign([8, 9]), v1.Session(graph=graph)
    session.run(parent.initializer)
    assert session.run(write).tolist() == [8, 9]


@pytest.mark.parametrize("op", ["Update", "Add", "Sub", "Mul", "Div", "Min", "Max"])
def test_a_scalar_update_to_a_raw_scatter(run, op):
    parent, plain = tf.Variable(BEFORE), tf.Variable(BEFORE[KEY])
    view = tso.SliceVariable(parent, KEY)

    def scatter(variable):
        getattr(tf.raw_ops, "ResourceScatter" + op)(
            resource=variable.handle, indices=[2, 0, 2], updates=0.5
        )

    run(lambda: scatter(view))()
    scatter(plain)
    assert_close(view, plain)


def test_forward_mode_from_a_slice(run):
    parent = tf.Variable(BEFORE)
    view = tso.SliceVariable(parent, KEY)

    def tangents():
        with tf.autodiff.ForwardAccumulator(view, tf.constant(VALUE)) as accumulator:
            results = [view**2, tf.reduce_sum(parent), view]
        return accumulator.jvp(results)

    for actual, expected in zip(
        run(tangents)(), [2 * BEFORE[KEY] * VALUE, VALUE.sum(), VALUE], strict=True
    ):
        assert_close(actual, expected)


def test_the_gradient_of_a_slice_itself(run):
    parent = tf.Variable(BEFORE)
    view, expected = tso.SliceVariable(parent, KEY), np.zeros_like(BEFORE)
    expected[KEY] = VALUE

    def gradients():
        with tf.GradientTape(persistent=True) as tape:
            pass
        weighted = tape.gradient(view, parent, tf.constant(VALUE))
        return tape.gradient(view, view), tf.convert_to_tensor(weighted)

    ones, spread = run(gradients)()
    assert_close(ones, np.ones((3, 2)))
    assert_close(spread, expected)


@pytest.mark.parametrize(
    "key", [KEY, np.s_[[3, 1]], np.s_[:, [3, 1]], np.s_[[0, 4], [1, 2]]], ids=str
)
def test_vectorized_map_needs_no_fallback(key):
    view, scales = tso.SliceVariable(tf.Variable(BEFORE), key), np.float32([1, 2, 3])

    def per_example(scale):
        with tf.GradientTape() as tape:
            loss = scale * tf.reduce_sum(view**2)
        whole = tf.convert_to_tensor(tape.gradient(loss, view.parent))
        return scale * view, whole, tf.gather(view, tf.cast(scale > 1, tf.int32))

    values, gradients, picked = tf.vectorized_map(per_example, scales, fallback_to_while_loop=False)
    spread = np.zeros_like(BEFORE)
    spread[key] = 2 * BEFORE[key]
    assert_close(values, np.multiply.outer(scales, BEFORE[key]))
    assert_close(gradients, np.multiply.outer(scales, spread))
    assert_close(picked, BEFORE[key][[0, 1, 1]])


@support.in_turns(
    dtype=["complex64", "complex128", "int8", "uint8", "int16", "int32", "int64", "uint64", "bool"],
    key=[KEY, np.s_[[4, 0], 1:]],
    run=support.MODES,
)
def test_other_dtypes_are_read_and_written(cpu, run, dtype, key):
    def values(shape, seed):
        real, imaginary = np.random.default_rng(seed).integers(
            0, 2 if dtype == "bool" else 40, (2, *shape)
        )
        return (real + 1j * imaginary if "complex" in dtype else real).astype(dtype)

    expected = values((5, 4), 0)
    parent = tf.Variable(expected)
    view, new = tso.SliceVariable(parent, key), values(expected[key].shape, 1)
    assert_same_bits(run(view.read_value)(), expected[key])
    run(lambda: view.assign(new))()
    expected[key] = new
    if dtype == "bool":
        with pytest.raises(TypeError, match="boolean"):
            view.assign_add(new)
    else:
        run(lambda: view.assign_add(new).assign_add(new).assign_sub(new))()
        expected[key] += new
    assert_same_bits(parent, expected)


@pytest.mark.parametrize(
    "cls", [tso.optimizers.SGD, keras.optimizers.SGD, v1.train.GradientDescentOptimizer]
)
def test_a_complex_slice_trains(run, cls):
    parent = tf.Variable([1 + 1j, 2 + 2j], dtype=tf.complex64)
    view, optimizer = tso.SliceVariable(parent, 1), cls(0.25)

    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.abs(parent) ** 2)
        optimizer.apply_gradients([(tape.gradient(loss, view), view)])

    run(step)()
    np.testing.assert_allclose(parent.numpy(), [1 + 1j, 1 + 1j], 1e-6)


@support.in_turns(
    sparse=[False, True],
    options=[{}, {"clipnorm": 1.0, "use_ema": True}, {"gradient_accumulation_steps": 2}],
    run=support.MODES,
)
def test_our_optimizers_train_complex_numbers_as_pairs_of_reals(run, sparse, options):
    def as_complex(pairs):
        return pairs[..., 0] + 1j * pairs[..., 1]

    pairs, variable = tf.Variable(random((3, 2, 2))), tf.Variable(as_complex(random((3, 2, 2))))
    ours, stock = tso.optimizers.AdamW(0.1, **options), keras.optimizers.AdamW(0.1, **options)
    step = run(
        lambda g: ours.apply([tf.IndexedSlices(g, tf.range(3)) if sparse else g], [variable])
    )
    for seed in range(1, 5):
        step(tf.constant(as_complex(random((3, 2, 2), seed))))
        stock.apply([tf.constant(random((3, 2, 2), seed))], [pairs])
    ours.finalize_variable_values([variable])
    stock.finalize_variable_values([pairs])
    np.testing.assert_allclose(variable.numpy(), as_complex(pairs.numpy()), atol=1e-5)


def test_a_boolean_variable_is_a_moving_set_of_its_true_rows(run):
    parent, mask = tf.Variable(tf.ones([4, 2])), tf.Variable([True, False, True, False])
    view, optimizer = tso.SliceVariable(parent, mask), tso.optimizers.SGD(0.25)

    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(view**2)
        optimizer.apply([tape.gradient(loss, view)], [view])

    step = run(step)
    step()
    mask.assign([True, True, False, False])
    step()
    assert parent.numpy()[:, 0].tolist() == [0.25, 0.5, 0.5, 1]


def through_pickle(value):
    return pickle.loads(pickle.dumps(value))


@pytest.mark.parametrize("duplicate", [through_pickle, copy.deepcopy])
@pytest.mark.parametrize("moving", [False, True])
def test_a_copy_of_a_slice_has_a_parent_of_its_own(duplicate, moving):
    view = tso.SliceVariable(
        tf.Variable(tf.zeros([3])), tf.Variable([0, 1]) if moving else np.s_[:2]
    )
    other, bump = duplicate(view), tf.function(lambda x: x.assign_add(tf.ones([2])))
    bump(view), bump(other), bump(other)
    assert (view.numpy().tolist(), other.numpy().tolist()) == ([1, 1], [2, 2])


@pytest.mark.parametrize("duplicate", [through_pickle, copy.deepcopy])
def test_a_copy_of_a_weight_with_its_slices_keeps_them_together(duplicate):
    weight = keras.Variable(np.zeros(3, np.float32))
    other, view = duplicate([weight, tso.SliceVariable(weight, 1)])
    view.assign(5)
    assert (weight.numpy().tolist(), other.numpy().tolist()) == ([0, 0, 0], [0, 5, 0])
