"""Work grows about linearly with the number of slices, and a mask's ids are stored once."""

import sys
import zipfile

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_close, keys, random, shapes

import tf_sparse_ops as tso


def python_calls(action):
    """A measure of work that does not depend on the machine."""
    calls = [0]
    sys.setprofile(lambda *_: calls.__setitem__(0, calls[0] + 1))
    try:
        action()
    finally:
        sys.setprofile(None)
    return calls[0]


@pytest.mark.parametrize("mode", ["make", "eager", "trace"])
@pytest.mark.parametrize("axis", [0, 1])
def test_six_times_the_slices_take_about_six_times_the_work(axis, mode):
    def work(count):
        parent = tf.Variable(tf.ones([count * 4, count * 4]))
        ids = np.random.default_rng(0).permutation(count * 4).reshape(count, 4)
        views = [tso.SliceVariable(parent, indices=part, axis=axis) for part in ids]
        optimizer = tso.optimizers.SliceOptimizer(tso.optimizers.Adam(), views)
        optimizer.build([parent])

        def step():
            with tf.GradientTape() as tape:
                loss = tf.add_n([tf.reduce_sum(view**2) for view in views])
            optimizer.apply([tape.gradient(loss, parent)], [parent])

        if mode != "make":
            (
                step
                if mode == "eager"
                else tf.function(step, autograph=False).get_concrete_function
            )()

    work(2)
    assert python_calls(lambda: work(48)) < 7 * python_calls(lambda: work(8))


@settings(max_examples=150)
@given(st.data())
def test_slices_are_refused_exactly_if_they_overlap(data):
    shape = data.draw(shapes)
    parent, counts, views = tf.Variable(tf.zeros(shape)), np.zeros(shape), []
    for key in data.draw(st.lists(keys(shape), min_size=2, max_size=4)):
        places = np.arange(counts.size).reshape(shape)[key]
        if np.unique(places).size == np.size(places):
            views.append(tso.SliceVariable(parent, key))
            counts[key] += 1
    if (counts > 1).any():
        with pytest.raises(ValueError, match="overlap"):
            tso.optimizers.SliceOptimizer("sgd", views)
    else:
        tso.optimizers.SliceOptimizer(tso.optimizers.SGD(1.0), views).apply(
            [tf.ones(shape)], [parent]
        )
        assert_close(parent, -counts if views else -np.ones(shape))


@pytest.mark.parametrize("module", [tso.optimizers, keras.optimizers])
def test_a_mask_is_stored_once_and_in_binary(tmp_path, module):
    mask = random((300, 300)) < 0
    model = keras.Sequential([keras.Input([300]), keras.layers.Dense(300, use_bias=False)])
    optimizer = tso.optimizers.SliceOptimizer(
        module.AdamW(), [tso.SliceVariable(model.weights[0], mask)]
    )
    optimizer.build(model.weights)
    step = tf.function(lambda gradient: optimizer.apply([gradient], model.weights))
    graph = step.get_concrete_function(tf.TensorSpec([300, 300])).graph
    assert graph.as_graph_def().ByteSize() < 2 * mask.sum()
    model.compile(optimizer, "mse")
    model.save(tmp_path / "m.keras")
    assert zipfile.ZipFile(tmp_path / "m.keras").getinfo("config.json").file_size < 2 * mask.sum()
    loaded = keras.models.load_model(tmp_path / "m.keras")
    loaded.optimizer.apply([tf.ones([300, 300])], loaded.weights)
    assert ((loaded.get_weights()[0] != model.get_weights()[0]) == mask).all()
