"""Weights of 16 bits learn with the default settings, and their sums are made in float32."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import assert_close

import tf_sparse_ops as tso


def mean(weights):
    return np.asarray(weights).astype(np.float64).mean()


def sliced_model(inner):
    layer = keras.layers.Dense(512, use_bias=False, kernel_initializer="ones", dtype="bfloat16")
    model = keras.Sequential([keras.Input([2]), layer])
    slices = tso.select(model, {"kernel": np.s_[:1]})
    model.compile(tso.optimizers.SliceOptimizer(inner, slices), "mae")
    return model


def fit(model, steps, **options):
    """With this loss, each step of Adam takes its learning rate off the first row."""
    model.fit(np.ones((steps, 2)), np.zeros((steps, 512)), batch_size=1, verbose=0, **options)
    return mean(model.get_weights()[0][0])


@pytest.mark.parametrize("family", [keras.optimizers, tso.optimizers])
def test_a_slice_learns_with_any_inner_optimizer(family):
    model = sliced_model(family.Adam(1e-3))
    assert abs(fit(model, 100) - 0.9) < 0.003
    assert (model.get_weights()[0][1] == 1).all()


def test_a_table_learns():
    layer = tso.layers.Embedding(2, 512, embeddings_initializer="ones", dtype="bfloat16")
    model = keras.Sequential([keras.Input([], dtype="int32"), layer])
    model.compile(tso.optimizers.Adam(1e-3), "mae")
    model.fit(np.zeros(100, "int32"), np.zeros((100, 512)), batch_size=1, verbose=0)
    assert abs(mean(model.get_weights()[0][0]) - 0.9) < 0.01


def test_the_float32_copy_sees_a_write_to_the_weight():
    model = sliced_model("adam")
    fit(model, 3)
    model.weights[0].value[0].assign(tf.fill([512], tf.constant(0.5, tf.bfloat16)))
    assert abs(fit(model, 50) - 0.45) < 0.002


def test_swapping_in_the_averages_reaches_the_weights_and_loses_no_step():
    if keras.__version__.startswith("3.12."):
        pytest.skip("This release pairs the averages with whole weights.")
    seen = []
    look = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: seen.append(fit_so_far()))
    model = sliced_model(keras.optimizers.Adam(0.01, use_ema=True, ema_momentum=0.9))
    fit_so_far = lambda: mean(model.get_weights()[0][0])
    fit(model, 10, epochs=2, callbacks=[keras.callbacks.SwapEMAWeights(swap_on_epoch=True), look])
    averages = [0.99]
    for step in range(2, 21):
        averages.append(0.9 * averages[-1] + 0.1 * (1 - 0.01 * step))
    assert_close(seen, [averages[9], averages[19]], 0.003)


def test_each_replica_trains_a_copy(mirrored):
    with mirrored.scope():
        weight = tf.Variable(tf.ones([2, 4], tf.bfloat16))
        optimizer = tso.optimizers.SliceOptimizer(
            keras.optimizers.SGD(1e-3), [tso.SliceVariable(weight, 0)]
        )
        optimizer.build([weight])
    step = tf.function(lambda: mirrored.run(lambda: optimizer.apply([weight * 0 + 1], [weight])))
    for _ in range(50):
        step()
    for copy in weight.values:
        assert_close(copy, [[0.9] * 4, [1] * 4], 0.002)


def test_the_optimizer_for_tf_keras_trains_a_copy_too():
    weight = tf.Variable(tf.ones([2, 4], tf.bfloat16))
    optimizer = tso.compat.SliceOptimizer("adam", [tso.SliceVariable(weight, 0)])
    step = tf.function(lambda: optimizer.apply_gradients([(tf.ones_like(weight), weight)]))
    for _ in range(100):
        step()
    assert_close(weight, [[0.9] * 4, [1] * 4], 0.002)


@pytest.mark.parametrize("shards", [1, 2])
def test_a_float16_mean_does_not_overflow(run, shards):
    table = np.full((4, 1), 100)
    layer = tso.layers.EmbeddingBag(4, 1, "mean", shards=shards, dtype="float16", weights=table)
    assert run(layer.call)(tf.ones([1, 700], tf.int32)).numpy().item() == 100


def test_a_row_that_is_reset_forgets_what_its_copy_had_gathered():
    weight = keras.Variable(np.ones((3, 1)), dtype="bfloat16")
    rows = tso.SliceVariable(weight, np.s_[:2])
    optimizer = tso.optimizers.SliceOptimizer(tso.optimizers.SGD(0.0015), [rows])
    optimizer.apply([tf.ones([3, 1], tf.bfloat16)], [weight])
    optimizer.reset_rows(rows, [0])
    optimizer.apply([tf.ones([3, 1], tf.bfloat16)], [weight])
    assert weight.numpy().ravel().tolist() == [1, 1 - 2**-8, 1]  # Only two steps pass the midpoint.
