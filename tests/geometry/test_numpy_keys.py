"""Keys mean what they mean in NumPy."""

import hypothesis
import numpy as np
import pytest
import support
import tensorflow as tf
from hypothesis import strategies as st
from support import assert_close, assert_same_bits, dense, random

import tf_sparse_ops as tso


def draw_slice(data, depth):
    """A parent, a slice of a slice of it, and the flat places that NumPy selects."""
    shape = data.draw(support.shapes)
    parent = view = tf.Variable(random(shape))
    places = np.arange(int(np.prod(shape))).reshape(shape)
    for _ in range(depth):
        key = data.draw(support.keys(places.shape))
        places = np.asarray(places[key])
        if len(np.unique(places)) < places.size:
            with pytest.raises(ValueError, match="repeats"):
                tso.SliceVariable(view, key)
            hypothesis.reject()
        view = tso.SliceVariable(view, key)
    return parent, view, places


def check_against_numpy(run, parent, view, places):
    before, new = parent.numpy(), random(places.shape, 1)

    def step():
        with tf.GradientTape() as tape:
            values = view.read_value()
            loss = tf.reduce_sum(values * new) + tf.reduce_sum(parent * parent)
        gradients = tape.gradient(loss, [view, parent])
        view.assign(new)
        return values, *map(tf.convert_to_tensor, gradients)

    values, of_view, of_parent = run(step)()
    assert view.shape == places.shape
    assert_same_bits(values, before.ravel()[places])
    expected = 2 * before.ravel()
    expected[places] += new
    assert_close(of_view, expected[places])
    assert_close(of_parent, expected.reshape(before.shape))
    expected = before.ravel().copy()
    expected[places] = new
    assert_same_bits(parent, expected.reshape(before.shape))


@pytest.mark.parametrize("depth", [1, 2])
@hypothesis.settings(max_examples=400)
@hypothesis.given(st.data())
def test_random_keys_read_write_and_differentiate_as_numpy(device, depth, data):
    check_against_numpy(lambda step: step, *draw_slice(data, depth))


@pytest.mark.parametrize("xla", [False, True])
@hypothesis.settings(max_examples=60)
@hypothesis.given(st.data())
def test_random_keys_in_compiled_functions(device, xla, data):
    run = tf.function(jit_compile=xla, autograph=False)
    check_against_numpy(run, *draw_slice(data, data.draw(st.integers(1, 2))))


@pytest.mark.parametrize("key", [(True,), (True, ..., -3), (slice(0, 4, 2), True)], ids=str)
def test_a_key_of_true_adds_an_axis(device, run, key):
    parent = tf.Variable(random((5, 3)))
    places = np.arange(15).reshape(5, 3)[key]
    check_against_numpy(run, parent, tso.SliceVariable(parent, key), places)


@hypothesis.settings(max_examples=300)
@hypothesis.given(st.data())
def test_gradient_of_one_slice_from_reads_of_another(device, data):
    parent, view, places = draw_slice(data, 1)
    key = data.draw(support.keys(tuple(parent.shape)))
    others = np.asarray(np.arange(int(np.prod(parent.shape))).reshape(parent.shape)[key])
    weights = random(others.shape)
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(tso.SliceVariable(parent)[key] * weights)
    expected = np.zeros(int(np.prod(parent.shape)))
    np.add.at(expected, others, weights)
    assert_close(tape.gradient(loss, view), expected[places])


@hypothesis.settings(max_examples=300)
@hypothesis.given(st.data())
def test_run_time_ids_into_any_slice(device, data):
    parent, view, places = draw_slice(data, 1)
    hypothesis.assume(places.ndim and places.size)
    axis = data.draw(st.integers(0, places.ndim - 1))
    size = places.shape[axis]
    ids = data.draw(st.lists(st.integers(-size, size - 1), max_size=4))
    moving = tso.SliceVariable(view, indices=tf.Variable(ids, dtype=tf.int64), axis=axis)
    places, before = np.take(places, np.array(ids, int), axis), parent.numpy()
    assert_same_bits(moving.numpy(), before.ravel()[places])
    moving.assign_add(np.ones(places.shape, np.float32))
    expected = before.ravel().copy()
    np.add.at(expected, places, 1)
    assert_close(parent, expected.reshape(before.shape))


@pytest.mark.parametrize(
    "key",
    [
        range(1, 4),
        [],
        np.array([3, 1], np.uint64),
        [True, False, True, False],
        [[0], [2]],
        np.int8(2),
    ],
    ids=str,
)
def test_kinds_of_index_array(key):
    values = random((4, 3))
    expected = values[list(key) if isinstance(key, range) else key]
    assert_same_bits(tso.SliceVariable(tf.Variable(values), key).numpy(), expected)


def test_constant_tensors_are_fixed_keys():
    values = random((4, 3))
    view = tso.SliceVariable(tf.Variable(values), np.s_[tf.constant([2, 0]), tf.constant(1) :])
    assert_same_bits(dense(view), values[[2, 0], 1:])
    assert_same_bits(tso.SliceVariable(view, indices=[1], axis=-1).numpy(), values[[2, 0], 2:])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"indices": [3, 1, -1]}, r"indices\[2\] = 3 repeats indices\[0\]"),
        ({"key": ([0, 1, 0], [2, 2, 2])}, r"\(0, 2\) repeats"),
        ({"indices": [0, 4]}, r"indices\[1\] = 4 is out of range for axis 0 of size 4"),
        ({"key": np.s_[0, -4]}, r"key\[1\] = -4 is out of range"),
        ({"key": np.array([2**63], np.uint64)}, "9223372036854775808 is out of range"),
        ({"key": 10**30}, "out of range"),
        ({"key": np.s_[0, 0, 0]}, "indexes 3 axes"),
        ({"key": np.s_[..., ...]}, "one ellipsis"),
        ({"key": [0.5]}, "cannot index"),
        ({"key": np.s_[::0]}, "zero"),
        ({"key": [True, False]}, "mask of shape"),
        ({"key": ([0, 1], [0, 1, 2])}, "do not broadcast"),
        ({"key": 0, "indices": [0]}, "not both"),
        ({"indices": [0], "axis": 2}, "axis = 2"),
        ({"key": [0], "axis": 1}, "axis goes with indices"),
        ({"key": 0, "name": "a b"}, "valid name"),
    ],
    ids=str,
)
def test_bad_keys_are_refused_by_name(arguments, message):
    with pytest.raises(ValueError, match=message):
        tso.SliceVariable(tf.Variable(tf.zeros([4, 3])), **arguments)


def test_basic_slices_of_a_huge_parent_make_no_array():
    with tf.Graph().as_default():  # The parent is never given memory.
        parent = tf.compat.v1.get_variable(
            "huge", [2**40, 2**10], initializer=tf.zeros_initializer()
        )
        view = tso.SliceVariable(tso.SliceVariable(parent, np.s_[::-3, 5:]), np.s_[1::2, None, 7])
        assert view.shape == (len(range(2**40)[::-3][1::2]), 1)
        assert tso.SliceVariable(parent, [2**39, 3]).shape == (2, 2**10)
