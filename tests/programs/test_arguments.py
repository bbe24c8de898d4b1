"""Arguments work as users really write them, and the advice in an error can be followed."""

import json

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_ops as tso

needs_multi_optimizer = pytest.mark.skipif(
    not hasattr(keras.optimizers, "MultiOptimizer"), reason="an older Keras"
)


def dense_model():
    return keras.Sequential([keras.Input([4]), keras.layers.Dense(4, name="body")])


@pytest.mark.parametrize(
    "make",
    [
        lambda n: tso.layers.Embedding(n, n),
        lambda n: tso.layers.EmbeddingBag(n, n, shards=n),
        lambda n: tso.layers.DynamicEmbedding(n, n, min_count=n),
        lambda n: tso.optimizers.SGD(
            seed=n, gradient_accumulation_steps=n, use_ema=True, ema_overwrite_frequency=n
        ),
    ],
)
def test_numpy_integers_work_as_sizes(make):
    configs = [make(n).get_config() | {"name": ""} for n in (np.int64(2), 2)]
    assert json.dumps(configs[0]) == json.dumps(configs[1])


@pytest.mark.parametrize(
    "use",
    [
        lambda _: tso.layers.Embedding(2, 2),
        lambda _: tso.layers.EmbeddingBag(2, 2),
        lambda _: tso.layers.DynamicEmbedding(2, 2),
        lambda _: tso.optimizers.Adam(),
        lambda model: tso.select(model, {"kernel": 0}),
        lambda model: tso.SliceVariable(model.weights[0], 0),
    ],
)
def test_another_back_end_of_keras_gets_one_error(monkeypatch, use):
    model = dense_model()
    monkeypatch.setattr(keras.backend, "backend", lambda: "jax")
    with pytest.raises(RuntimeError, match="KERAS_BACKEND=tensorflow"):
        use(model)


def test_a_quantized_kernel_is_not_told_to_become_trainable():
    model = dense_model()
    model.quantize("int8")
    with pytest.raises(ValueError, match=r"dtype int8.*then call quantize"):
        tso.select(model, {"kernel$": 0})


@needs_multi_optimizer
def test_a_rate_callback_reaches_both_rates():
    model, stock = dense_model(), keras.optimizers
    inner = stock.MultiOptimizer(
        stock.OptimizerMap(stock.Adam(1e-4), {".*bias.*": stock.Adam(1e-2)})
    )
    model.compile(tso.optimizers.SliceOptimizer(inner, tso.select(model, {"kernel": 0})), "mse")
    plateau = keras.callbacks.ReduceLROnPlateau("loss", patience=1, min_delta=9e9)
    model.fit(np.ones((4, 4)), np.ones((4, 4)), epochs=3, verbose=0, callbacks=[plateau])
    rates = sorted(float(one.learning_rate) for one in inner.optimizers)
    assert rates == pytest.approx([1e-6, 1e-4])


def test_a_shared_layer_with_keys_does_not_depend_on_the_order_of_its_calls():
    for order in ([True, None], [None, True]):
        layer = tso.layers.DynamicEmbedding(8, 2)
        layer.build()
        with tf.GradientTape() as tape:
            loss = sum(tf.reduce_sum(layer(tf.constant([5]), training=mode)) for mode in order)
        with pytest.raises(ValueError, match="was not told that this is training"):
            tso.optimizers.SGD().apply([tape.gradient(loss, layer.embeddings)], [layer.embeddings])
