"""Every stock optimizer, unmodified, trains a slice as it would a stand-alone variable."""

import inspect

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from support import KERAS_3_12, assert_close, assert_untouched_outside, random

import tf_sparse_ops as tso

v1 = tf.compat.v1
FAMILIES = {
    "keras": (keras.optimizers, keras.optimizers.Optimizer),
    "tf_keras": (tf_keras.optimizers.experimental, tf_keras.optimizers.Optimizer),
    "tf_keras_top": (tf_keras.optimizers, tf_keras.optimizers.Optimizer),
    "legacy": (tf_keras.optimizers.legacy, tf_keras.optimizers.legacy.Optimizer),
    "v1": (v1.train, v1.train.Optimizer),
}
# This one averages over the workers of a cluster, and cannot run without one.
NEEDS_A_CLUSTER = {"SyncReplicasOptimizer"}
CLASSES = {
    cls: f"{family.removesuffix('_top')}.{name}"
    for family, (module, base) in FAMILIES.items()
    for name, cls in inspect.getmembers(module, inspect.isclass)
    if issubclass(cls, base) and name != "Optimizer" and name not in NEEDS_A_CLUSTER
}
KEYS = [np.s_[5:0:-2, 1:4], np.s_[:3, [4, 0, 2]]]
IDS = [2, 0, 2]


def make(cls):
    name, parameters = cls.__name__, inspect.signature(cls).parameters
    if name == "LossScaleOptimizer":
        return cls(keras.optimizers.Adam(0.1))
    if name == "MultiOptimizer":
        return cls(keras.optimizers.OptimizerMap(keras.optimizers.Adam(0.1)))
    options = {"learning_rate": 0.1}
    if "momentum" in parameters:
        options["momentum"] = 0.5
    if "global_step" in parameters:
        options["global_step"] = tf.Variable(1, dtype=tf.int64, trainable=False)
    return cls(**options)


def loss_of(variable):
    return tf.reduce_sum(tf.sin(variable) * random((3, 3), 1))


def step(optimizer, variable, how):
    if how == "minimize":
        return optimizer.minimize(lambda: loss_of(variable), var_list=[variable])
    with tf.GradientTape() as tape:
        loss = loss_of(variable)
    gradient = tape.gradient(loss, variable)
    if how == "sparse":
        gradient = tf.IndexedSlices(gradient, tf.constant(IDS), tf.constant([3, 3]))
    return optimizer.apply_gradients([(gradient, variable)])


def train(cls, mode, how, key, sliced):
    """The parent after two steps. Unless `sliced`, a stand-alone variable is the slice."""
    before = random((6, 5))
    parent = tf.Variable(before if sliced else before[key])
    variable, optimizer = tso.SliceVariable(parent, key) if sliced else parent, make(cls)
    if not sliced:
        parent.path = "alone"  # Some Keras optimizers ask for one.
    if cls.__name__ == "ScheduleFreeAdamW" or (cls is keras.optimizers.Adafactor and KERAS_3_12):
        # For any tf.Variable these must be built eagerly. The first copies the variable, and the
        # second reuses its name, whose ":0" a graph refuses.
        optimizer.build([variable])
    if mode == "session":
        op = step(optimizer, variable, how)
        with v1.Session() as session:
            session.run(v1.global_variables_initializer())
            session.run(op)
            session.run(op)
            return session.run(parent)

    def once():
        step(optimizer, variable, how)

    if mode != "eager":
        once = tf.function(once, jit_compile=mode == "xla", autograph=False)
    once()
    once()
    state = (
        optimizer.variables()
        if isinstance(optimizer, v1.train.Optimizer) or "legacy" in cls.__module__
        else optimizer.variables
    )
    assert all(np.prod(v.shape) <= 9 for v in state)
    return parent.numpy()


def cases():
    for number, (cls, name) in enumerate(CLASSES.items()):
        in_session = name.startswith(("v1", "legacy"))
        # What a class does to a slice depends on its gradient, and hardly on how it is traced.
        traced = ["function", "xla", *["session"] * in_session]
        for i, how in enumerate(["dense", "sparse", *["minimize"] * hasattr(cls, "minimize")]):
            mode, key = traced[(number + i) % len(traced)], KEYS[(number // 2 + i) % 2]
            for one in ["eager", mode][: 1 if (mode, how) == ("xla", "minimize") else 2]:
                yield pytest.param(cls, one, how, key, id=f"{name}-{one}-{how}")


@pytest.mark.parametrize(("cls", "mode", "how", "key"), list(cases()))
def test_stock_optimizer_trains_a_slice(device, cls, mode, how, key):
    def run(mode, sliced):
        if mode != "session":
            return train(cls, mode, how, key, sliced)
        with tf.Graph().as_default():
            return train(cls, mode, how, key, sliced)

    if CLASSES[cls] == "tf_keras.Nadam" and mode != "eager":
        pytest.skip("The Nadam of tf_keras gives NaN in tf.function even on a plain variable.")
    with tf.device("/CPU:0"):  # Not every stock op has a GPU or XLA kernel.
        expected = run("session" if mode == "session" else "eager", sliced=False)
    after = run(mode, sliced=True)
    assert_close(after[key], expected, 1e-4)
    assert_untouched_outside(after, random((6, 5)), key)


def test_the_listing_finds_all_four_families():
    assert {"keras.Lamb", "tf_keras.AdamW", "legacy.Adamax", "v1.AdagradDAOptimizer"} <= set(
        CLASSES.values()
    )


def test_v1_adam_on_a_scalar_slice_reaches_the_fused_op():
    with tf.Graph().as_default() as graph, v1.Session() as session:
        big = tf.Variable([2.0, 3.0, 4.0])
        x, optimizer = tso.SliceVariable(big, 0), v1.train.AdamOptimizer()
        op = optimizer.apply_gradients(zip(tf.gradients(10 - x * x, [x]), [x], strict=True))
        session.run(v1.global_variables_initializer())
        session.run(op)
        assert_close(session.run(big), [2.001, 3, 4], 1e-6)
        assert [optimizer.get_slot(x, name).shape for name in ("m", "v")] == [(), ()]
        assert "ResourceSliceUpdateMany" in {op.type for op in graph.get_operations()}


@pytest.mark.parametrize("graph_mode", [False, True])
@pytest.mark.parametrize(
    "cls",
    [
        v1.train.AdamOptimizer,
        tf_keras.optimizers.legacy.Adam,
        tf_keras.optimizers.Adam,
        keras.optimizers.Adam,
        tso.optimizers.Adam,
    ],
)
def test_equal_names_get_separate_slots(cls, graph_mode):
    def train():
        parents = [tf.Variable([1.0, 1.0], name="same") for _ in range(2)]
        views, optimizer = [tso.SliceVariable(p, i) for p in parents for i in range(2)], cls(0.1)
        pairs = list(zip(map(tf.constant, [1.0, 2.0, -3.0, 4.0]), views, strict=True))
        state = lambda: (
            optimizer.variables if isinstance(optimizer.variables, list) else optimizer.variables()
        )
        return lambda: optimizer.apply_gradients(pairs), state

    if not graph_mode:
        step, state = train()
        step()
        values = [float(v.numpy()) for v in state()]
    elif cls in (v1.train.AdamOptimizer, tf_keras.optimizers.legacy.Adam):
        with tf.Graph().as_default(), v1.Session() as session:
            step, state = train()
            op = step()
            session.run(v1.global_variables_initializer())
            session.run(op)
            values = session.run(state())
    else:
        step, state = train()
        tf.function(lambda: (step(), None)[1])()
        values = [float(v.numpy()) for v in state()]
    for first_moment in (0.1, 0.2, -0.3, 0.4):
        assert np.isclose(values, first_moment).any()


@pytest.mark.parametrize(
    "cls",
    [
        keras.optimizers.SGD,
        tf_keras.optimizers.Adam,
        tf_keras.optimizers.legacy.Adam,
        v1.train.GradientDescentOptimizer,
        v1.train.AdamOptimizer,
    ],
)
def test_stock_optimizers_refuse_a_moving_index_set(cls):
    parent = tf.Variable(tf.ones([3, 2]))
    view = tso.SliceVariable(parent, indices=tf.Variable([0, 1]))
    with pytest.raises(ValueError, match=r"tf_sparse_ops\.optimizers"):
        cls(0.1).apply_gradients([(tf.ones([2, 2]), view)])
    assert (parent.numpy() == 1).all()


@pytest.mark.parametrize(
    "cls", [keras.optimizers.SGD, v1.train.GradientDescentOptimizer, tso.optimizers.SGD]
)
def test_a_constraint_sees_the_slice_with_the_parents_axes(cls):
    before = random((3, 4, 2))
    parent = tf.Variable(before, constraint=keras.constraints.UnitNorm(axis=1))
    view = tso.SliceVariable(parent, 1)
    cls(0.1).apply_gradients([(tf.zeros([4, 2]), view)])
    assert_close(view, before[1] / np.linalg.norm(before[1], axis=0))
    assert_untouched_outside(parent, before, 1)
