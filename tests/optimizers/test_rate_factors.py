"""`rate_factors`, against one optimizer for each rate."""

import pickle

import keras
import numpy as np
import pytest
import support
import tensorflow as tf
from support import assert_close, assert_same_bits, random

import tf_sparse_ops as tso

WRAPPERS = {"SliceOptimizer", "SplitOptimizer", "LossScaleOptimizer"}
OPTIONS = {"Ftrl": {"beta": 0.5}, "SGD": {"momentum": 0.5}}
X, Y = random((8, 3)), random((8, 2), 1)


@pytest.mark.parametrize("name", sorted(set(tso.optimizers.__all__) - WRAPPERS))
def test_each_rule_moves_a_weight_as_at_that_multiple_of_its_rate(name):
    options = {"weight_decay": 0.5, **OPTIONS.get(name, {})}
    ours = getattr(tso.optimizers, name)(0.125, rate_factors={"head": 4}, **options)
    kind = getattr(keras.optimizers, name, None) or getattr(tso.optimizers, name)
    alone = [kind(rate, **options) for rate in (0.125, 0.5)]
    actual, expected = (
        [keras.Variable(random((3, 2)), name=name) for name in ("body", "head")] for _ in range(2)
    )
    for step in range(3):
        gradient = tf.constant(random((3, 2), step + 1))
        ours.apply([gradient] * 2, actual)
        for optimizer, variable in zip(alone, expected, strict=True):
            optimizer.apply([gradient], [variable])
    assert_close([v.numpy() for v in actual], [v.numpy() for v in expected], 1e-4)


def test_an_exact_table_catches_up_at_its_own_rate():
    layer = tso.layers.Embedding(4, 2, weights=random((4, 2)), name="table")
    ours = tso.optimizers.Adam(0.125, sparse_mode="exact", rate_factors={"table/": 4})
    table, stock = keras.Variable(random((4, 2))), keras.optimizers.Adam(0.5)
    for row in range(4):
        gradient = tf.IndexedSlices(tf.ones([1, 2]), tf.constant([row]), tf.constant([4, 2]))
        ours.apply([gradient], layer.weights)
        stock.apply([tf.convert_to_tensor(gradient)], [table])
    assert_close(layer.get_weights()[0], table.numpy(), 1e-4)


def build(rate=0.125, mode="eager", dtype="float32", factors=None):
    layers = [keras.layers.Dense(2, use_bias=False, name=x, dtype=dtype) for x in ("body", "head")]
    model = keras.Sequential([keras.Input([3]), *layers])
    model.set_weights([random(w.shape, i) for i, w in enumerate(model.weights)])
    inner = tso.optimizers.SGD(rate, rate_factors=factors or {"head/": 0.25})
    optimizer = tso.optimizers.SliceOptimizer(inner, tso.select(model, {"kernel": np.s_[:1]}))
    model.compile(optimizer, "mse", run_eagerly=mode == "eager", jit_compile=mode == "xla")
    return model


def after_steps_at(rates):
    body, head = (random(shape, i).astype(np.float64) for i, shape in enumerate([(3, 2), (2, 2)]))
    for rate in rates:
        slope = 2 * (X @ body @ head - Y) / Y.size
        for_body, for_head = X.T @ slope @ head.T, (X @ body).T @ slope
        body[0] -= rate * for_body[0]
        head[0] -= rate * for_head[0] / 4
    return np.concatenate([body, head])


@support.in_turns(
    source=["schedule", "callback", "callback", "callback"],
    mode=["xla", "function", "xla", "eager"],
    dtype=["float32", "float32", "float32", "float16"],
)
def test_a_factor_follows_the_rate_and_is_saved(tmp_path, source, mode, dtype):
    schedule = keras.optimizers.schedules.ExponentialDecay(0.25, 1, 0.5)
    model = build(schedule if source == "schedule" else 9.0, mode, dtype)
    callbacks = [keras.callbacks.LearningRateScheduler(lambda epoch: float(schedule(epoch)))]
    options = {"callbacks": callbacks * (source == "callback"), "verbose": 0}
    model.fit(X, Y, epochs=2, **options)
    model.save(tmp_path / "model.keras")
    model = keras.models.load_model(tmp_path / "model.keras")
    model.fit(X, Y, initial_epoch=2, epochs=3, **options)
    expected = after_steps_at([0.25, 0.125, 0.0625])
    assert_close(
        np.concatenate(model.get_weights()), expected, support.TOLERANCE[tf.as_dtype(dtype)]
    )


@keras.saving.register_keras_serializable("tests")
class Unnamed(keras.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.body, self.head = (keras.layers.Dense(2, use_bias=False) for _ in range(2))

    def build(self, shape):
        self.call(tf.zeros([1, 3]))

    def call(self, x):
        return self.head(self.body(x))


def test_a_factor_stays_with_a_layer_that_a_load_numbers_anew(tmp_path):
    model = Unnamed()
    model(X)
    model.set_weights([random(w.shape, i) for i, w in enumerate(model.weights)])
    inner = tso.optimizers.SGD(0.125, rate_factors={f"{model.head.name}/": 0.25})
    model.compile(tso.optimizers.SliceOptimizer(inner, tso.select(model, {"kernel": [0]})), "mse")
    for _ in range(3):
        model.train_on_batch(X, Y)
        model.save(tmp_path / "model.keras")
        model = keras.models.load_model(tmp_path / "model.keras")
    assert_close(np.concatenate(model.get_weights()), after_steps_at([0.125] * 3))


def test_it_reaches_every_replica(mirrored):
    with mirrored.scope():
        model = build(mode="function")
    model.fit(X, Y, verbose=0)
    for replica in range(2):
        weights = [weight.value.values[replica] for weight in model.weights]
        assert_close(np.concatenate(weights), after_steps_at([0.125]))


def test_it_is_an_option_of_the_wrapper_too_and_pickles():
    optimizer = build().optimizer
    optimizer.rate_factors = {"body/": np.float32(2)}
    assert pickle.loads(pickle.dumps(optimizer.inner_optimizer)).rate_factors == {"body/": 2}


@pytest.mark.parametrize(
    ("factors", "message"),
    [
        (10, "must be a dict"),
        ({"(": 2}, "not a regular expression"),
        ({"head/": 0}, "above 0"),
        ({"head/": "2"}, "above 0"),
        ({"haed/": 2}, "'haed/' in rate_factors matches no weight .*head/kernel"),
        ({"head/": 2, "kernel": 3}, "head/kernel matches .* only one"),
    ],
)
def test_bad_factors_are_refused_before_a_step(factors, message):
    models = []

    def attempt():
        models.append(build(factors=factors))
        models[0].train_on_batch(X, Y)

    with pytest.raises((TypeError, ValueError), match=message):
        attempt()
    for model in models:
        assert_same_bits(model.get_weights()[0], random((3, 2)))
