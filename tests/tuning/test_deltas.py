"""`save_delta` and `load_delta`."""

import keras
import numpy as np
import pytest
import saved_deltas
import tensorflow as tf
import tf_keras
from saved_deltas import SAVED
from support import KEYS, SHAPE, assert_close, assert_same_bits, random

import tf_sparse_ops as tso
from tf_sparse_ops._tuning import delta_file

X, Y = random((8, 3)), random((8, 2), 1)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "task.h5"


def build(lib=keras, width=3, dtype=None, extra=0):
    """The same values each time, in layers that Keras numbers anew."""
    layers = [lib.layers.Dense(3), lib.layers.BatchNormalization()]
    layers += [lib.layers.Dense(width, dtype=dtype) for _ in range(1 + extra)]
    model = lib.Sequential([lib.Input([3]), *layers, lib.layers.Dense(2, name="head")])
    model.set_weights([abs(random(w.shape, i)) for i, w in enumerate(model.weights)])
    return model


def tuned(lib=keras, others="freeze", wrap=lambda optimizer: optimizer):
    model = build(lib)
    cls = (tso.optimizers if lib is keras else tso.compat).SliceOptimizer
    slices = tso.select(model, {"dense.*/kernel": np.s_[:, [2, 0]], "head/bias": ...})
    model.compile(wrap(cls("adam", slices, others=others)), "mse", run_eagerly=True)
    return model


def assert_same_weights(model, weights):
    for actual, expected in zip(model.get_weights(), weights, strict=True):
        assert_same_bits(actual, expected)


def assert_refused(model, path, message):
    before = model.get_weights()
    with pytest.raises(ValueError, match=message):
        tso.load_delta(model, path)
    assert_same_weights(model, before)


def count(path):
    return sum(entry.values.size for entry in delta_file.read(path).entries)


@pytest.mark.parametrize(("others", "numbers"), [("freeze", 12 + 2 + 6), ("train", 44 - 6)])
@pytest.mark.parametrize(
    ("lib", "wrap"),
    [
        (keras, lambda optimizer: optimizer),
        (keras, keras.optimizers.LossScaleOptimizer),
        (tf_keras, lambda optimizer: optimizer),
        (tf_keras, tf_keras.mixed_precision.LossScaleOptimizer),
    ],
)
def test_a_frozen_renumbered_base_gets_the_same_bits_twice(path, lib, wrap, others, numbers):
    model, base = tuned(lib, others, wrap), build(lib)
    tso.save_delta(model, path)
    assert count(path) == numbers
    model.train_on_batch(X, Y)
    tso.save_delta(model, path)
    assert count(path) == numbers
    assert (saved_deltas.flat(base) != saved_deltas.flat(model)).sum() >= 12
    base.trainable = False
    for _ in range(2):
        tso.load_delta(base, path)
        base.trainable = True
        assert_same_weights(base, model.get_weights())


@pytest.mark.parametrize("key", KEYS.values(), ids=KEYS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
def test_the_checksum_covers_exactly_what_the_key_leaves_out(path, key, dtype):
    model = keras.Model()
    weight, values = model.add_weight(shape=SHAPE, dtype=dtype, name="w"), random(SHAPE)
    weight.assign(values)
    model.compile(tso.optimizers.SliceOptimizer("sgd", tso.select(model, {"w": key})))
    tso.save_delta(model, path)
    expected, inside = model.get_weights(), np.zeros(SHAPE, bool)
    inside[key] = True
    weight.assign(np.where(inside, np.nan, values))
    tso.load_delta(model, path)
    assert_same_weights(model, expected)
    values.flat[np.flatnonzero(~inside)[-1]] += 1
    weight.assign(values)
    assert_refused(model, path, "/w has other values")


def test_a_plain_optimizer_saves_loras_factors_and_statistics_but_no_frozen_kernel(path):
    model = build()
    for layer in model.layers[1:]:
        layer.trainable = False
    model.layers[0].enable_lora(1)
    model.compile("sgd", "mse")
    tso.save_delta(model, path)
    assert count(path) == 3 + 3 + 3 + 6


def test_a_model_that_was_loaded_before_its_first_step(path, tmp_path):
    tuned().save(tmp_path / "model.keras")
    model = keras.models.load_model(tmp_path / "model.keras")
    tso.save_delta(model, path)
    assert count(path) == 20


def test_an_exact_table_is_saved_up_to_date(path):
    def table(layer):
        model = keras.Sequential([keras.Input([1], dtype="int32"), layer(4, 2)])
        model.set_weights([random((4, 2))])
        return model

    model, base = table(tso.layers.Embedding), table(tso.layers.Embedding)
    model.compile(tso.optimizers.Adam(0.1, sparse_mode="exact"), "mse", run_eagerly=True)
    stock = table(keras.layers.Embedding)
    stock.compile(keras.optimizers.Adam(0.1), "mse", run_eagerly=True)
    for row in range(3):
        for each in (model, stock):
            each.train_on_batch(np.array([[row]]), np.ones((1, 1, 2)))
    tso.save_delta(model, path)
    tso.load_delta(base, path)
    assert_close(base.get_weights()[0], stock.get_weights()[0])


def test_every_replica_gets_the_values(mirrored, path):
    with mirrored.scope():
        model, base = build(), build()
        (part,) = tso.select_by_gradient(
            model, X, Y, weights="head/kernel", axis=0, fraction=0.3, loss="mse"
        )
        model.compile(tso.optimizers.SliceOptimizer("sgd", [part], others="freeze"))
    part.assign([[7.0, 8.0]])
    tso.save_delta(model, path)
    tso.load_delta(base, path)
    for copy in base.layers[-1].kernel.value.values:
        assert_same_bits(copy.numpy(), model.layers[-1].kernel.numpy())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"width": 4}, r"dense_\d+/kernel has shape \(3, 4\), but was \(3, 3\)"),
        ({"dtype": "float64"}, r"dense_\d+/kernel has dtype float64, but was float32"),
        ({"extra": -1}, "like .*/kernel, this model has 1 and the saved one 2"),
        ({"extra": 1}, "like .*/kernel, this model has 3 and the saved one 2"),
    ],
)
def test_another_architecture_is_refused(path, options, message):
    tso.save_delta(tuned(), path)
    assert_refused(build(**options), path, message)


def test_other_frozen_values_are_refused(path):
    model, base = tuned(), build()
    model.train_on_batch(X, Y)
    tso.save_delta(model, path)
    base.layers[-1].kernel.value[2, 1].assign(5.0)
    assert_refused(base, path, "another base model: .*head/kernel has other values")


def test_statistics_that_were_frozen_since_are_saved(path):
    model, base = tuned(), build()
    model.train_on_batch(X, Y)
    model.layers[1].trainable = False
    tso.save_delta(model, path)
    tso.load_delta(base, path)
    assert_same_bits(base(X), model(X))


class Tower(keras.Layer):
    def __init__(self, name):
        super().__init__(name=name)
        self.proj = keras.layers.Dense(2, use_bias=False, kernel_initializer="ones", name="proj")

    def call(self, x):
        return self.proj(x)


class Towers(keras.Model):
    """`names` has the name of the layer for each of the attributes `user` and `item`."""

    def __init__(self, name, **names):
        super().__init__(name=name)
        for attribute, given in names.items():
            setattr(self, attribute, Tower(given))
        self(np.ones((1, 2), "float32"))

    def call(self, x):
        return self.user(x) + 3 * self.item(x)


@pytest.mark.parametrize(("user", "item"), [("user", "item"), ("tower_1", "tower_2")])
def test_weights_pair_by_their_whole_path(path, user, item):
    model, x = Towers("trainer", user=user, item=item), np.ones((1, 2), "float32")
    slices = tso.select(model, {f"{user}/": np.s_[:1]})
    model.compile(tso.optimizers.SliceOptimizer("sgd", slices, others="freeze"), "mse")
    model.train_on_batch(x, 0 * x)
    tso.save_delta(model, path)
    tso.load_delta(served := Towers("served", item=item, user=user), path)
    assert_same_bits(served(x), model(x))
    assert_refused(Towers("trainer", user="query", item="candidate"), path, "not clear whether")


def test_layers_that_were_built_outside_their_model_pair(path):
    model, layers = tuned(), [type(one).from_config(one.get_config()) for one in build().layers]
    for layer in layers:
        layer.build((None, 3))
    base = keras.Sequential([keras.Input([3]), *layers], name="served")
    base.set_weights(model.get_weights())
    model.train_on_batch(X, Y)
    tso.save_delta(model, path)
    tso.load_delta(base, path)
    assert_same_weights(base, model.get_weights())


def test_what_cannot_be_saved_is_explained(path):
    model = build()
    with pytest.raises(ValueError, match="no optimizer"):
        tso.save_delta(model, path)
    moving = tso.SliceVariable(model.layers[-1].kernel, indices=tf.Variable([0]))
    model.compile(tso.optimizers.SliceOptimizer("sgd", [moving]))
    with pytest.raises(ValueError, match="head/kernel is a moving index set"):
        tso.save_delta(model, path)
    assert not path.exists()


@pytest.mark.parametrize("dtype", saved_deltas.DTYPES)
def test_a_delta_of_an_earlier_release_loads(dtype):
    model, folder = saved_deltas.base(dtype), SAVED / "2" / "delta"
    expected = np.load(folder / f"{dtype}.npy")
    assert (saved_deltas.flat(model) != expected).sum() > 10
    tso.load_delta(model, folder / f"{dtype}.h5")
    assert_same_bits(saved_deltas.flat(model), expected)


def test_given_slices_need_no_optimizer_and_start_no_chain(path):
    model, base = build(), build()
    slices = [*tso.select(model, {"head/kernel": [2]}), model.layers[-1].bias]
    for part in slices:
        part.assign(np.full(part.shape, 7.0, np.float32))
    tso.save_delta(model, path, slices=slices)
    model.compile(tso.optimizers.SGD(track_changes=True), "mse")
    tso.save_delta(model, path, slices=slices)
    assert (count(path), delta_file.read(path).attributes) == (2 + 2 + 6, {})
    tso.load_delta(base, path)
    assert_same_weights(base, model.get_weights())


@pytest.mark.parametrize(
    ("slices", "message"),
    [
        (lambda _: [], "slices is empty"),
        (lambda _: ["head/bias"], r"slices\[0\] must be a SliceVariable"),
        (lambda _: build().weights[:1], "not a weight of"),
        (lambda m: [m.weights[0], tso.SliceVariable(m.weights[0], 1)], "overlap"),
    ],
)
def test_bad_slices_are_refused(path, slices, message):
    model = build()
    with pytest.raises((TypeError, ValueError), match=message):
        tso.save_delta(model, path, slices=slices(model))
    assert not path.exists()


@pytest.mark.parametrize("lib", [keras, tf_keras])
def test_compiling_again_does_not_make_a_delta_of_the_whole_model(path, lib):
    model = tuned(lib)
    model.train_on_batch(X, Y)
    model.compile("adam", "mse", run_eagerly=True)
    with pytest.raises(ValueError, match=r"compiled again .* slices=slices"):
        tso.save_delta(model, path)
    model.train_on_batch(X, Y)
    tso.save_delta(model, path)
    assert count(path) == saved_deltas.flat(model).size


@pytest.mark.parametrize(
    "key", [*KEYS.values(), ..., np.s_[1, :, [3, 1]], np.s_[:, [1, 0], [2, 2]]], ids=str
)
def test_the_entries_of_read_delta_assign_in_numpy_what_a_load_does(path, key):
    model = keras.Model(name="model")
    weight, values = model.add_weight(shape=SHAPE, name="w"), random(SHAPE)
    weight.assign(values)
    tso.save_delta(model, path, slices=tso.select(model, {"w": key}))
    (entry,) = entries = tso.read_delta(path)
    actual, expected = np.zeros_like(values), np.zeros_like(values)
    actual[entry.key], expected[key] = entry.values, values[key]
    assert_same_bits(actual, expected)
    assert_same_bits(entry.values, values[entry.key])
    line = str(entries).splitlines()[1].split()
    assert (line[0], line[-1]) == ("model/w", str(values[key].size))


def test_a_quantized_model_takes_its_delta_before_it_is_quantized(path):
    model, served, early = tuned(), build(), build()
    model.optimizer.learning_rate = 0.5
    model.train_on_batch(X, Y)
    tso.save_delta(model, path)
    tso.load_delta(served, path)
    for one in (served, early):
        one.quantize("int8")
    assert abs(served(X) - model(X)).numpy().max() < abs(early(X) - model(X)).numpy().max() / 10
    for attempt in [
        lambda: tso.load_delta(early, path),
        lambda: tso.load_delta(early, path, strict=False),
        lambda: tso.DeltaSwitch(early).add("task", path),
        lambda: tso.select(early, {"kernel$": 0}),
        lambda: tso.select_by_rank(early, whole="head/bias"),
    ]:
        with pytest.raises(ValueError, match="then call quantize"):
            attempt()
