"""What cannot work raises before the first write, and nothing that a user sets is ignored."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import assert_close, assert_same_bits, random

import tf_sparse_ops as tso

ERRORS = (ValueError, tf.errors.InvalidArgumentError)
WRITES = {
    "scatter_add": lambda view, ids, values: view.scatter_add(tf.IndexedSlices(values, ids)),
    "scatter_mul": lambda view, ids, values: view.scatter_mul(tf.IndexedSlices(values, ids)),
    "scatter_nd": lambda view, ids, values: view.scatter_nd_update(ids[:, None], values),
    "ours": lambda view, ids, values: tso.optimizers.SGD().apply(
        [tf.IndexedSlices(values, ids)], [view]
    ),
    "whole": lambda view, ids, values: tso.optimizers.SGD().apply(
        [tf.IndexedSlices(values, ids)], [view.parent]
    ),
    "moving": lambda view, ids, values: tso.SliceVariable(view, indices=ids).assign(values),
}


@pytest.mark.parametrize("xla", [False, True])
@pytest.mark.parametrize("shape", [None, [None, None]], ids=str)
@pytest.mark.parametrize("write", WRITES)
def test_values_of_another_shape_are_not_reshaped_into_place(monkeypatch, write, shape, xla):
    parent, optimizer = tf.Variable(random((4, 3))), tso.optimizers.SGD()
    view = tso.SliceVariable(parent, np.s_[::-1])
    monkeypatch.setattr(tso.optimizers, "SGD", lambda: optimizer)
    signature = [tf.TensorSpec([None], tf.int32), tf.TensorSpec(shape)]
    step = tf.function(lambda *x: WRITES[write](view, *x), signature, jit_compile=xla)
    with pytest.raises(ERRORS):
        step([0, 2], tf.ones([3, 2]))
    assert_same_bits(parent, random((4, 3)))
    step([0, 2], tf.fill([2, 3], 2.0))
    assert (parent.numpy() != random((4, 3))).sum() == 6


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize("bad", ["shape", "id", "rows"])
def test_a_bad_last_gradient_leaves_the_first_variable_alone(cpu, bad, wrapped):
    first, scale, last = (
        tf.Variable(tf.ones([2])),
        keras.Variable(1.0),
        tf.Variable(tf.ones([4, 3])),
    )
    scale.overwrite_with_gradient = True
    optimizer = tso.optimizers.Nadam(0.1)
    if wrapped:
        optimizer = tso.optimizers.SliceOptimizer(
            keras.optimizers.Nadam(0.1), [tso.SliceVariable(last, 0)]
        )
    optimizer.build([first, scale, last])
    before = [variable.numpy() for variable in (first, scale, last, *optimizer.variables)]

    @tf.function(input_signature=[tf.TensorSpec(None), tf.TensorSpec([None], tf.int32)])
    def step(values, ids):
        gradient = values if bad == "shape" else tf.IndexedSlices(values, ids)
        optimizer.apply([tf.ones([2]), tf.constant(5.0), gradient], [first, scale, last])

    with pytest.raises(ERRORS):
        step(tf.ones([2, 3] if bad == "id" else [3, 4]), [0, 4 if bad == "id" else 1])
    for variable, value in zip((first, scale, last, *optimizer.variables), before, strict=True):
        assert_same_bits(variable.numpy(), value)


def test_rowwise_adagrad_refuses_ids_on_another_axis_before_it_writes(run):
    first, parent = tf.Variable(tf.ones([2, 2])), tf.Variable(tf.ones([2, 3]))
    columns = tso.SliceVariable(parent, indices=tf.Variable([0, 2]), axis=1)
    optimizer = tso.optimizers.RowwiseAdagrad(0.1)
    with pytest.raises(ValueError, match="only along axis 0"):
        run(lambda: optimizer.apply([tf.ones([2, 2])] * 2, [first, columns]))()
    assert (first.numpy() == 1).all()


@pytest.mark.parametrize("name", ["update_step", "_clip_gradients", "assign_sub"])
def test_an_override_that_would_be_ignored_raises(name):
    variable, cls = tf.Variable(1.0), type("Mine", (tso.optimizers.SGD,), {name: lambda *_: None})
    with pytest.raises(TypeError, match=f"Mine overrides {name}"):
        cls(0.1).apply([tf.constant(1.0)], [variable])
    assert variable.numpy() == 1


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize(
    "options",
    [{"use_ema": True, "ema_momentum": 0.5}, {"gradient_accumulation_steps": 2}, {"beta_1": 0.5}],
    ids=str,
)
def test_an_option_set_on_a_wrapper_takes_effect(options, scaled):
    parent, plain = tf.Variable(tf.ones([2])), tf.Variable(1.0)
    ours = tso.optimizers.SliceOptimizer(tso.optimizers.Adam(0.1), [tso.SliceVariable(parent, 0)])
    ours = tso.optimizers.LossScaleOptimizer(ours, 1.0) if scaled else ours
    stock = keras.optimizers.Adam(0.1, **options)
    for name, value in options.items():
        setattr(ours, name, value)
        assert getattr(ours, name) == value
    for gradient in (1.0, -2.0, 3.0, 1.0):
        ours.apply([tf.fill([2], gradient)], [parent])
        stock.apply([tf.constant(gradient)], [plain])
    ours.finalize_variable_values([parent])
    stock.finalize_variable_values([plain])
    assert_close(parent, [plain.numpy(), 1])


@pytest.mark.parametrize(
    "option", [("momentum", 0.5), ("use_ema", True), ("gradient_accumulation_steps", 2)], ids=str
)
def test_an_option_that_needs_state_cannot_be_turned_on_later(option):
    variable, optimizer = tf.Variable(1.0), tso.optimizers.SGD(0.1)
    optimizer.build([variable])
    setattr(optimizer, *option)
    with pytest.raises(ValueError, match="did not when it was built"):
        optimizer.apply([tf.constant(1.0)], [variable])


def test_only_scale_variables_under_global_clipping(run):
    scale, optimizer = keras.Variable(1.0), tso.optimizers.SGD(0.1, global_clipnorm=1.0)
    scale.overwrite_with_gradient = True
    run(lambda: optimizer.apply([tf.constant(5.0)], [scale]))()
    assert (scale.numpy(), optimizer.iterations.numpy()) == (5, 1)


@pytest.mark.parametrize("key", [1, np.s_[[2, 0]]], ids=str)
def test_a_moving_set_is_constrained_with_the_parents_axes(run, key):
    parent = tf.Variable(random((3, 4, 2)), constraint=keras.constraints.UnitNorm(axis=1))
    fixed = tso.SliceVariable(parent, key)
    view = tso.SliceVariable(fixed, indices=tf.Variable([3, 0, 1, 2]), axis=fixed.shape.rank - 2)
    optimizer = tso.optimizers.SGD(0.1)
    run(lambda: optimizer.apply([tf.ones(view.shape)], [view]))()
    moved = random((3, 4, 2)) - 0.1
    assert_close(fixed, (moved / np.linalg.norm(moved, axis=1, keepdims=True))[key])


@pytest.mark.parametrize(
    "options",
    [{}, {"use_ema": True, "ema_momentum": 0.5}, {"gradient_accumulation_steps": 2}],
    ids=str,
)
def test_a_slice_made_from_each_batch_trains_eagerly_as_in_a_function(options):
    def trained(wrap):
        table, bias = tf.Variable(random((6, 2))), tf.Variable(1.0)
        optimizer = tso.optimizers.Nadam(0.1, **options)

        @wrap
        def step(ids):
            view = tso.SliceVariable(table, indices=ids)
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum((view + bias) ** 2)
            optimizer.apply(tape.gradient(loss, [view, bias]), [view, bias])

        for ids in ([1, 4], [1, 4], [1, 4], [4, 2], [3, 3], [0, 1]):
            step(tf.constant(ids))
        optimizer.finalize_variable_values()
        return table + bias

    assert_close(trained(lambda step: step), trained(tf.function))


@pytest.mark.parametrize(
    "option", [{"sparse_mode": "exact"}, {"rounding": "nearest"}, {"track_changes": True}], ids=str
)
def test_an_option_of_ours_cannot_change_once_the_optimizer_is_built(option):
    optimizer, ((name, value),) = tso.optimizers.Adam(), option.items()
    optimizer.build([tf.Variable([1.0])])
    with pytest.raises(ValueError, match=f"{name} cannot change"):
        setattr(optimizer, name, value)
    assert getattr(optimizer, name) == getattr(tso.optimizers.Adam(), name)
