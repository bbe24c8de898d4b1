"""Saved state finds its weights however `trainable` has changed, and loads whole or not at all."""

import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import assert_close, assert_same_bits, random, transfer

import tf_sparse_ops as tso

X = random((8, 4))
OPTIMIZERS = {
    "plain": lambda weight: tso.optimizers.Adam(0.1),
    "ours": lambda weight: sliced(tso.optimizers.Adam(0.1), weight),
    "stock": lambda weight: sliced(keras.optimizers.Adam(0.1), weight),
    "stateless": lambda weight: sliced(keras.optimizers.SGD(0.1), weight),
}


def sliced(inner, weight):
    return tso.optimizers.SliceOptimizer(inner, [tso.SliceVariable(weight, np.s_[:1])])


class Stack(keras.Model):
    """Its layers get new names each time that it is made or loaded."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.stack = [keras.layers.Dense(4, use_bias=False) for _ in range(3)]

    def call(self, x):
        for layer in self.stack:
            x = layer(x)
        return x


def make(optimizer, frozen=(), subclassed=False):
    model = Stack() if subclassed else keras.Sequential(Stack().stack)
    model(X)
    for i in frozen:
        model.layers[i].trainable = False
    model.compile(optimizer(model.layers[1].kernel), "mse", run_eagerly=True)
    return model


def train(model, steps=2):
    for _ in range(steps):
        model.train_on_batch(X, X)
    return model


def assert_resumes(loaded, model):
    for actual, expected in zip(
        train(loaded).get_weights(), train(model).get_weights(), strict=True
    ):
        assert_same_bits(actual, expected)


@pytest.mark.filterwarnings("ignore:The saved state")
@pytest.mark.parametrize("route", ["keras", "weights", "built"])
@pytest.mark.parametrize("frozen", [0, 2])
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_a_layer_frozen_after_training(tmp_path, kind, frozen, route):
    model = train(make(OPTIMIZERS[kind]))
    model.layers[frozen].trainable = False
    model.compile(model.optimizer, "mse", run_eagerly=True)
    if route == "keras":
        model.save(tmp_path / "m.keras")
        loaded = keras.models.load_model(tmp_path / "m.keras")
    else:
        model.save_weights(tmp_path / "m.weights.h5")
        loaded = make(OPTIMIZERS[kind], [frozen])
        if route == "built":
            train(loaded)
        loaded.load_weights(tmp_path / "m.weights.h5")
    assert_resumes(loaded, model)


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_a_subclassed_model_whose_layers_are_renamed_on_loading(tmp_path, kind):
    model = train(make(OPTIMIZERS[kind], subclassed=True))
    model.save(tmp_path / "m.keras")
    assert_resumes(keras.models.load_model(tmp_path / "m.keras", {"Stack": Stack}), model)


@pytest.mark.parametrize("kind", ["ours", "stateless"])
def test_a_frozen_weight_which_keras_forgets_is_refused(tmp_path, kind):
    model = make(OPTIMIZERS[kind])
    model.layers[0].kernel.trainable = False
    train(model).save(tmp_path / "m.keras")
    with pytest.raises(ValueError, match="kernel, which was not trained then"):
        keras.models.load_model(tmp_path / "m.keras")


@pytest.mark.parametrize("built", [False, True])
@pytest.mark.parametrize("route", ["weights", "checkpoint"])
@pytest.mark.parametrize("kind", ["plain", "ours", "stock"])
def test_state_is_not_given_to_another_layer_of_the_same_shape(tmp_path, kind, route, built):
    model, other = train(make(OPTIMIZERS[kind], [0])), make(OPTIMIZERS[kind], [2])
    if built:
        other.optimizer.build(other.trainable_weights)

    def resume():
        transfer(model, other, route, tmp_path)
        train(other)

    with pytest.raises(ValueError, match=r"not trained then|other weights were trainable"):
        resume()
    assert not any(variable.numpy().any() for variable in other.optimizer.variables[2:])


@pytest.mark.parametrize("kind", ["plain", "ours"])
def test_a_file_from_before_the_first_step_leaves_a_trained_optimizer_whole(tmp_path, kind):
    model = make(OPTIMIZERS[kind])
    model.save_weights(tmp_path / "m.weights.h5")
    before = [variable.numpy() for variable in train(model).optimizer.variables]
    with pytest.warns(UserWarning, match="None of it is loaded"):
        model.load_weights(tmp_path / "m.weights.h5")
    for variable, value in zip(model.optimizer.variables, before, strict=True):
        assert_same_bits(variable.numpy(), value)


def test_state_that_does_not_fit_takes_its_counter_and_rate_back(tmp_path):
    train(make(lambda _: tso.optimizers.Adam(0.5))).save_weights(tmp_path / "m.weights.h5")
    model = make(lambda _: tso.optimizers.SGD(0.125, 0.5))
    model.load_weights(tmp_path / "m.weights.h5")
    with pytest.warns(UserWarning, match="starts afresh"):
        model.optimizer.build(model.trainable_weights)
    assert [variable.numpy() for variable in model.optimizer.variables[:2]] == [0, 0.125]


@pytest.mark.skipif(not hasattr(keras.optimizers, "MultiOptimizer"), reason="an older Keras")
def test_a_multi_optimizer_inside_resumes_from_a_weights_file(tmp_path):
    def optimizer(weight):
        choices = keras.optimizers.OptimizerMap(tso.optimizers.Nadam(0.1))
        choices[".*_slice.*"] = keras.optimizers.Adam(0.05)
        return sliced(keras.optimizers.MultiOptimizer(choices), weight)

    model, loaded = train(make(optimizer)), make(optimizer)
    model.save_weights(tmp_path / "m.weights.h5")
    loaded.load_weights(tmp_path / "m.weights.h5")
    assert_resumes(loaded, model)


def test_a_loss_scale_waits_with_the_rest_of_the_state(tmp_path):
    def optimizer(_):
        return tso.optimizers.LossScaleOptimizer(tso.optimizers.Adam(0.1), 4.0, 2)

    model, loaded = train(make(optimizer), 3), make(optimizer)
    model.save_weights(tmp_path / "m.weights.h5")
    loaded.load_weights(tmp_path / "m.weights.h5")
    assert_resumes(loaded, model)
    assert loaded.optimizer.dynamic_scale.numpy() == 16


def table_model(module):
    model = keras.Sequential([keras.Input([1], dtype="int32"), keras.layers.Embedding(6, 2)])
    model.set_weights([random((6, 2))])
    model.compile(module.SGD(0.5, gradient_accumulation_steps=2), "mse", run_eagerly=True)
    return model


@pytest.mark.parametrize("route", ["weights", "deferred", "set_weights", "checkpoint"])
def test_a_half_accumulated_gradient_of_a_stock_optimizer_resumes(tmp_path, route):
    stock, ours, ones = (
        table_model(keras.optimizers),
        table_model(tso.optimizers),
        np.ones((1, 1, 2)),
    )
    stock.train_on_batch(np.array([[1]]), ones)
    if route != "deferred":
        ours.optimizer.build(ours.weights)
    if route == "set_weights":
        ours.optimizer.set_weights([variable.numpy() for variable in stock.optimizer.variables])
    elif route == "checkpoint":
        path = tf.train.Checkpoint(model=stock).write(tmp_path / "c")
        tf.train.Checkpoint(model=ours).read(path).expect_partial()
    else:
        stock.save_weights(tmp_path / "m.weights.h5")
        ours.load_weights(tmp_path / "m.weights.h5")
    for model in (stock, ours):
        model.train_on_batch(np.array([[4]]), ones)
    assert (ours.get_weights()[0] != random((6, 2))).any(axis=1).sum() == 2
    assert_close(ours.get_weights()[0], stock.get_weights()[0])


@pytest.mark.parametrize("built", [False, True])
@pytest.mark.parametrize(
    ("saved", "loaded"),
    [
        (("Adam", {"use_ema": True}), ("Adam", {})),
        (("Adam", {}), ("Adam", {"use_ema": True})),
        (("Adam", {}), ("Adagrad", {})),
        (("Adam", {"learning_rate": keras.optimizers.schedules.CosineDecay(0.1, 9)}), ("Adam", {})),
        (("Adagrad", {"gradient_accumulation_steps": 2}), ("Adagrad", {})),
    ],
)
def test_a_checkpoint_gives_no_slot_the_values_of_another(tmp_path, saved, loaded, built):
    old, new = (keras.Sequential([keras.Input([4]), *Stack().stack]) for _ in range(2))
    for model, (name, options) in ((old, saved), (new, loaded)):
        model.compile(getattr(tso.optimizers, name)(**options), "mse", run_eagerly=True)
    for model in [old, new][: 1 + built]:
        model.train_on_batch(X, X)
    with pytest.raises(ValueError, match="in the place of"):
        transfer(old, new, "checkpoint", tmp_path).train_on_batch(X, X)


def test_a_stock_optimizer_loads_our_file(tmp_path):
    model, stock = (
        train(make(OPTIMIZERS["plain"])),
        train(make(lambda _: keras.optimizers.Adam(0.1)), 1),
    )
    model.save_weights(tmp_path / "m.weights.h5")
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        stock.load_weights(tmp_path / "m.weights.h5")
    assert_close(train(stock).get_weights(), train(model).get_weights(), 1e-4)
