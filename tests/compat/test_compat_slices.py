"""`compat.SliceOptimizer`, against stock optimizers on stand-alone variables."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from support import assert_close, assert_same_bits, assert_untouched_outside, dense, random

import tf_sparse_ops as tso

X, Y = np.array([[1], [4], [1], [2]]), random((4, 1, 2))
KEYS = [np.s_[[4, 1]], np.s_[:, 1]]
INNER = {
    "new": lambda: tf_keras.optimizers.AdamW(0.1, weight_decay=0.1, global_clipnorm=0.5),
    "legacy": lambda: tf_keras.optimizers.legacy.Adam(0.1),
}


class Recommender(tf_keras.Sequential):
    """Trains as the models of TensorFlow Recommenders do."""

    def compute_loss(self, inputs, training=False):
        return tf.reduce_mean((self(inputs[0]) - inputs[1]) ** 2)

    def train_step(self, inputs):
        with tf.GradientTape() as tape:
            loss = self.compute_loss(inputs, training=True)
        gradients = tape.gradient(loss, self.trainable_variables)
        self.optimizer.apply_gradients(zip(gradients, self.trainable_variables, strict=True))
        return {"loss": loss}


def build(cls=tf_keras.Sequential):
    model = cls([tf_keras.layers.Embedding(5, 3, input_length=1), tf_keras.layers.Dense(2)])
    model.set_weights([random(w.shape, i) for i, w in enumerate(model.weights)])
    return model


def compiled(inner="new", cls=tf_keras.Sequential, keys=KEYS, others="freeze", **options):
    model = build(cls)
    slices = tso.select(model, dict(zip(["embeddings", "kernel"], keys, strict=True)))
    model.compile(
        tso.compat.SliceOptimizer(INNER[inner](), slices, others=others), "mse", **options
    )
    return model


def train(model, steps):
    for _ in range(steps):
        model.train_on_batch(X, Y)
    return model


def reference(inner, keys, steps):
    model, optimizer = build(), INNER[inner]()
    values = model.get_weights()
    parts = [tf.Variable(value[key]) for value, key in zip(values, keys, strict=False)]
    for _ in range(steps):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(X) - Y) ** 2)
        whole = tape.gradient(loss, model.weights)
        cut = [tf.constant(dense(grad)[key]) for grad, key in zip(whole, keys, strict=False)]
        optimizer.apply_gradients(zip(cut, parts, strict=True))
        for value, key, part in zip(values, keys, parts, strict=False):
            value[key] = part.numpy()
        model.set_weights(values)
    return values


def assert_trained(model, inner, steps, keys=KEYS):
    for actual, expected in zip(model.get_weights(), reference(inner, keys, steps), strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize(
    ("inner", "cls", "others", "options"),
    [
        ("new", tf_keras.Sequential, "freeze", {"jit_compile": True}),
        ("new", Recommender, "train", {}),
        ("legacy", Recommender, "freeze", {}),
    ],
)
def test_fit_trains_the_slices_alone(inner, cls, others, options):
    model = compiled(inner, cls, others=others, **options)
    before = model.get_weights()
    model.fit(X, Y, epochs=3, shuffle=False, verbose=0)
    assert_trained(model, inner, 3, KEYS + [...] * (others == "train"))
    for after, old, key in zip(model.get_weights(), before, KEYS, strict=False):
        assert_untouched_outside(after, old, key)
    assert model.optimizer.iterations.numpy() == 3


def test_mirrored_replicas_with_loss_scaling(mirrored):
    with mirrored.scope():
        model = compiled()
        model.compile(tf_keras.mixed_precision.LossScaleOptimizer(model.optimizer), "mse")
    model.fit(X, Y, epochs=2, verbose=0)
    assert_trained(model, "new", 2)


def test_mixed_precision_trains_and_saves_float32_slices(tmp_path):
    tf_keras.mixed_precision.set_global_policy("mixed_float16")
    try:
        model, base = compiled(run_eagerly=True), build()
    finally:
        tf_keras.mixed_precision.set_global_policy("float32")
    (rows,) = tso.select_by_gradient(model, X, Y, weights="embeddings", axis=0, fraction=0.6)
    assert_same_bits(rows.numpy(), random((5, 3))[[1, 2, 4]])
    tso.save_delta(train(model, 5), tmp_path / "task.h5")
    tso.load_delta(base, tmp_path / "task.h5")
    assert (base.get_weights()[1] != random((3, 2), 1)).sum(0).tolist() == [0, 3]
    for actual, expected in zip(base.get_weights(), model.get_weights(), strict=True):
        assert_same_bits(actual, expected)


def test_a_callback_sets_the_inner_rate():
    model = compiled(run_eagerly=True)
    model.fit(X, Y, verbose=0, callbacks=[tf_keras.callbacks.LearningRateScheduler(lambda _: 0.0)])
    assert_trained(model, "new", 0)


def test_a_recommender_s_own_loss_chooses_slices():
    data, options = [(X, Y)], {"weights": "embeddings", "axis": 0, "fraction": 0.6}
    (rows,) = tso.select_by_gradient(build(Recommender), iter(data), **options)
    assert_same_bits(rows.numpy(), random((5, 3))[[1, 2, 4]])


@pytest.mark.parametrize("inner", INNER)
@pytest.mark.parametrize(
    ("name", "built"), [("checkpoint", False), ("checkpoint", True), ("m.weights.h5", True)]
)
def test_training_resumes_with_the_same_slices_only(tmp_path, inner, name, built):
    def resumed(keys, others="freeze"):
        model = compiled(inner, keys=keys, others=others, run_eagerly=True)
        if built:
            model.optimizer.build(model.trainable_variables)
        status = model.load_weights(str(tmp_path / name))
        if status is not None:
            status.expect_partial()
        return train(model, 2)

    train(compiled(inner, run_eagerly=True), 2).save_weights(str(tmp_path / name))
    assert_trained(resumed(KEYS), inner, 4)
    with pytest.raises(ValueError, match=r"other slices|another region"):
        resumed([np.s_[[4, 2]], KEYS[1]])
    with pytest.raises(ValueError, match="other trainable weights"):
        resumed(KEYS, "train")


def test_a_refused_restore_stays_refused(tmp_path):
    saved = train(compiled(run_eagerly=True), 1)
    path = tf.train.Checkpoint(model=saved, optimizer=saved.optimizer).save(tmp_path / "c")
    model = compiled(others="train", run_eagerly=True)
    tf.train.Checkpoint(model=model, optimizer=model.optimizer).restore(path).expect_partial()
    for _ in range(2):
        with pytest.raises(ValueError, match="other slices"):
            train(model, 1)


@pytest.mark.parametrize("name", ["model.keras", "exported"])
def test_a_whole_model_loads_only_without_its_optimizer(tmp_path, name):
    train(compiled(), 1).save(str(tmp_path / name))
    assert_trained(tf_keras.models.load_model(str(tmp_path / name), compile=False), "new", 1)
    with pytest.raises(ValueError, match="compile=False"):
        tf_keras.models.load_model(str(tmp_path / name))


def test_bad_arguments_are_explained():
    model, make = build(), tso.compat.SliceOptimizer
    slices = tso.select(model, {"kernel": 0})
    with pytest.raises(TypeError, match="must be a tf_keras optimizer"):
        make(keras.optimizers.Adam(), slices)
    with pytest.raises(ValueError, match="around the SliceOptimizer"):
        make(tf_keras.mixed_precision.LossScaleOptimizer(INNER["new"]()), slices)
    with pytest.raises(ValueError, match="overlap"):
        make("sgd", slices * 2)
    with pytest.raises(ValueError, match="others = 'skip'"):
        make("sgd", slices, others="skip")
    with pytest.raises(TypeError, match=r"slices\[0\] must be"):
        make("sgd", model.weights)
    with pytest.raises(ValueError, match="which the model does not train"):
        make("sgd", slices).build(model.weights[:1])
