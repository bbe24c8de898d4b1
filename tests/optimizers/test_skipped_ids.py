"""Padding, another shard's ids, rows outside a slice and keys without a row count for nothing."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import assert_close

import tf_sparse_ops as tso


def step(optimizer, layer, ids, slope=1.0):
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(layer(ids) * slope)
    optimizer.apply(tape.gradient(loss, layer.trainable_weights), layer.trainable_weights)


@pytest.mark.parametrize("option", ["clipnorm", "global_clipnorm"])
def test_padding_does_not_count_in_a_norm(run, option):
    layer = tso.layers.EmbeddingBag(6, 1, "sum", mask_zero=True, embeddings_initializer="zeros")
    layer.build()
    optimizer = tso.optimizers.SGD(1.0, **{option: 0.5})
    run(lambda: step(optimizer, layer, tf.constant([[0, 0, 0, 1, 4]])))()
    assert_close(layer.get_weights()[0][:, 0], np.array([0, -1, 0, 0, -1, 0]) * 0.5 / 2**0.5, 1e-6)


def test_the_ids_of_another_shard_do_not_count_in_a_norm(run):
    layer = tso.layers.EmbeddingBag(4, 1, "sum", shards=2, embeddings_initializer="zeros")
    layer.build()
    optimizer = tso.optimizers.SGD(1.0, global_clipnorm=1.0)
    run(lambda: step(optimizer, layer, tf.constant([[0, 3, 3]])))()
    assert_close(np.concatenate(layer.get_weights())[:, 0], np.array([-1, 0, 0, -2]) / 5**0.5)


def test_rows_outside_a_slice_do_not_count_in_a_norm_or_as_an_overflow(run):
    layer = tso.layers.Embedding(4, 1, embeddings_initializer="zeros")
    layer.build()
    part = tso.SliceVariable(layer.embeddings, np.s_[2:], sparse_gradient=True)
    sliced = tso.optimizers.SliceOptimizer(tso.optimizers.SGD(1.0, clipnorm=0.5), [part])
    optimizer = tso.optimizers.LossScaleOptimizer(sliced, initial_scale=1.0)
    run(lambda: step(optimizer, layer, tf.constant([0, 3]), tf.constant([[np.inf], [2.0]])))()
    assert_close(layer.get_weights()[0][:, 0], [0, 0, 0, -0.5])


def test_loss_scaling_moves_no_row_outside_the_batch():
    layer = tso.layers.EmbeddingBag(8, 2, "sum", shards=2)
    model = keras.Sequential([keras.Input([2], dtype="int64"), layer])
    model.compile(tso.optimizers.LossScaleOptimizer(tso.optimizers.Adam(0.1), 2.0), "mse")
    model.train_on_batch(np.array([[4, 5]]), np.ones((1, 2)))
    before = np.concatenate(model.get_weights())
    model.train_on_batch(np.array([[1, 2]]), np.ones((1, 2)))
    assert np.flatnonzero((np.concatenate(model.get_weights()) != before).any(1)).tolist() == [1, 2]


def test_a_key_without_a_row_does_not_count_in_a_mean():
    layer = tso.layers.DynamicEmbedding(4, 1, combiner="mean")
    layer.insert([7, 8], [[2.0], [4.0]])
    assert layer(np.array([[7, 8, 9], [9, 9, 9]])).numpy().tolist() == [[3], [0]]


@pytest.mark.parametrize("ids", [[[0, 0]], np.zeros((0, 2))], ids=["padding", "empty"])
def test_a_batch_without_an_id_that_counts_decays_no_row_of_a_slice(run, ids):
    layer = tso.layers.EmbeddingBag(4, 1, mask_zero=True, embeddings_initializer="ones")
    layer.build()
    part = tso.SliceVariable(layer.embeddings, np.s_[1:], sparse_gradient=True)
    optimizer = tso.optimizers.SliceOptimizer(tso.optimizers.AdamW(0.5, 0.5), [part])

    def scaled_step():  # The product makes it an ordinary `tf.IndexedSlices`, with no rows.
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(layer(tf.constant(ids, tf.int64)))
        rows = tape.gradient(loss, layer.embeddings)
        optimizer.apply([tf.IndexedSlices(rows.values * 2, rows.indices)], [layer.embeddings])

    run(scaled_step)()
    assert (layer.get_weights()[0] == 1).all()
