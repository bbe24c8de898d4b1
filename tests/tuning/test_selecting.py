"""`select` and `select_by_gradient`."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from support import assert_same_bits, dense, random

import tf_sparse_ops as tso

IDS, Y = np.array([[1, 1, 7], [3, 7, 7], [1, 0, 8], [2, 3, 1]]), random((4, 3, 2))
both = pytest.mark.parametrize("lib", [keras, tf_keras], ids=["keras", "tf_keras"])


def build(lib=keras, embedding=None):
    return lib.Sequential(
        [
            lib.Input([3], dtype="int32"),
            (embedding or lib.layers.Embedding)(10, 4, name="table"),
            lib.layers.Dense(6, name="body"),
            lib.layers.BatchNormalization(name="norm"),
            lib.layers.Dropout(0.5),
            lib.layers.Dense(2, name="head"),
        ]
    )


def squared_gradient(model, weight, x, y, sample_weight=1.0):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((model(x, training=False) - y) ** 2 * sample_weight)
    return dense(tape.gradient(loss, weight)).astype(np.float64) ** 2


def largest(weight, squares, axis, count):
    if axis is None:
        return weight.numpy().ravel()[np.sort(np.argsort(-squares.ravel())[:count])]
    scores = squares.sum(1 - axis % 2)
    return np.take(weight.numpy(), np.sort(np.argsort(-scores)[:count]), axis)


@both
def test_rules_give_what_numpy_gives_and_pass_over_statistics(lib):
    model = build(lib)
    rules = {"body/kernel$": np.s_[:, [4, 1]], "kernel": lambda w: np.s_[: w.shape[0] // 2, 0]}
    slices = tso.select(model, rules | {"norm/": ...})
    _, body, _, gamma, beta, _, _, head, _ = model.get_weights()
    expected = [body[:, [4, 1]], body[:2, 0], head[:3, 0], gamma, beta]
    for part, values in zip(slices, expected, strict=True):
        assert_same_bits(part.numpy(), values)


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"haed/kernel": 0}, r"matches no weight. The nearest paths are \S*head/kernel,"),
        ({"moving_mean": 0}, "not trainable, such as .*norm/moving_mean"),
        ({"kernel": 0, "head/k": np.s_[:, 1]}, "'kernel' and 'head/k' overlap in .*head/kernel"),
        ({"kernel": np.s_[:, 5]}, r"does not fit .*head/kernel, of shape \(6, 2\)"),
        ({"head": np.s_[:, 0]}, "does not fit .*head/bias"),
        ({"kernel": np.s_[5:]}, "body/kernel.*selects no element"),
        ({"kernel": lambda weight: None}, "key is None"),
        ({"kernel(": 0}, "not a regular expression"),
        ({}, "rules is empty"),
        (["kernel"], "must be a dict"),
    ],
)
def test_a_bad_rule_is_explained(rules, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tso.select(build(), rules)


@both
def test_slices_of_nested_layers_come_in_order(lib):
    inner = lib.Sequential([lib.layers.Dense(width) for width in (2, 3)])
    model = lib.Sequential([lib.Input([1]), inner, lib.layers.Dense(4)])
    assert [part.shape[0] for part in tso.select(model, {"bias": ...})] == [2, 3, 4]


def test_a_model_without_weights_is_explained():
    with pytest.raises(ValueError, match="no weights yet"):
        tso.select(keras.Sequential([keras.layers.Dense(2)]), {"kernel": 0})


@pytest.mark.parametrize("axis", [0, -1, None])
@pytest.mark.parametrize(
    "options", [{}, {"lib": tf_keras}, {"embedding": tso.layers.Embedding}], ids=str
)
def test_the_largest_squares_of_sparse_and_dense_gradients_are_kept(options, axis):
    model = build(**options)
    slices = tso.select_by_gradient(
        model, IDS, Y, weights=["table", "body/kernel"], axis=axis, fraction=0.3, loss="mse"
    )
    for part, weight in zip(slices, model.weights[:2], strict=True):
        squares = squared_gradient(model, weight, IDS, Y)
        count = round(0.3 * (squares.size if axis is None else squares.shape[axis]))
        assert_same_bits(part.numpy(), largest(weight, squares, axis, count))


@pytest.mark.parametrize("loss", [None, "mse", keras.losses.MeanSquaredError()])
def test_the_squares_of_a_dataset_s_weighted_batches_are_added(loss):
    model, scale = build(), np.float32([[9, 0, 1], [0, 1, 0], [0, 0, 5], [1, 1, 1]])
    model.compile(loss="mse")
    data = tf.data.Dataset.from_tensor_slices((IDS, Y, scale)).batch(2)
    (part,) = tso.select_by_gradient(
        model, data, weights="body/kernel", axis=None, fraction=0.5, loss=loss
    )
    squares = sum(squared_gradient(model, part.parent, x, y, w[..., None]) for x, y, w in data)
    assert_same_bits(part.numpy(), largest(part.parent, squares, None, 12))


@both
@pytest.mark.parametrize("used", [False, True])
def test_choosing_changes_no_weight_seed_or_metric(lib, used):
    inputs = lib.Input([3])
    hidden = lib.layers.BatchNormalization()(lib.layers.Dense(4, name="body")(inputs))
    hidden = lib.layers.Dropout(0.5)(hidden)
    model = lib.Model(inputs, [lib.layers.Dense(1)(hidden), lib.layers.Dense(1)(hidden)])
    model.compile("sgd", ["mse", "mae"], run_eagerly=True)
    x, y = random((4, 3)), [random((4, 1), 1), random((4, 1), 2)]
    if used:
        model.train_on_batch(x, y)
    variables = [*model.variables, *(v for metric in model.metrics for v in metric.variables)]
    before = [variable.numpy() for variable in variables]
    tso.select_by_gradient(model, x, y, weights="body/kernel", axis=1, fraction=0.5)
    for variable, value in zip(variables, before, strict=True):
        assert_same_bits(variable.numpy(), value)
    assert used or not any(v.numpy().any() for metric in model.metrics for v in metric.variables)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": None}, "has no loss"),
        ({"y": None}, "needs targets"),
        ({"y": Y * np.nan}, "body/kernel is not finite"),
        ({"loss": lambda y, predicted: predicted * 0}, "body/kernel is zero"),
        ({"fraction": 0}, "fraction = 0"),
        ({"axis": 2}, "axis = 2 is out of range for .*body/kernel"),
        ({"x": iter([(IDS, Y)])}, "Leave out y"),
        ({"x": iter([]), "y": None}, "no batch"),
    ],
)
def test_a_bad_argument_is_explained(options, message):
    good = {"x": IDS, "y": Y, "weights": "body/kernel", "axis": 0, "fraction": 0.5, "loss": "mse"}
    with pytest.raises(ValueError, match=message):
        tso.select_by_gradient(build(), **good | options)


def test_an_endless_dataset_is_refused():
    data = tf.data.Dataset.from_tensors((IDS, Y)).repeat()
    with pytest.raises(ValueError, match="repeats forever"):
        tso.select_by_gradient(build(), data, weights="kernel", axis=0, fraction=1, loss="mse")
