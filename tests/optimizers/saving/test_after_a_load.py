"""Every route saves all weights and all state, and the first call after a load finds them."""

import copy
import pickle
import tracemalloc

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import assert_close, assert_same_bits, transfer

import tf_sparse_ops as tso


def keyed_model(optimizer, capacity=3, **options):
    layer = tso.layers.DynamicEmbedding(capacity, 2, **options)
    model = keras.Sequential([keras.Input([], dtype="int64"), layer])
    model.compile(optimizer, "mse", run_eagerly=True)
    return model


def train(model, *batches):
    for keys in batches:
        model.train_on_batch(np.array(keys), np.ones((len(keys), 2)))
    return model


def reset_a_row(model):
    model.optimizer.reset_rows(model.layers[0].embeddings, [0])
    train(model, [1, 2, 3])


def insert_a_key(model):
    model.layers[0].insert([2], [[5.0, 5.0]])
    train(model, [1, 2, 3])


FIRST_CALLS = {
    "reset_rows": reset_a_row,
    "eviction": lambda model: train(model, [4, 2]),
    "insert": insert_a_key,
    "finalize": lambda model: model.optimizer.finalize_variable_values(),
}


@pytest.mark.parametrize("route", ["weights", "checkpoint"])
@pytest.mark.parametrize("call", FIRST_CALLS)
def test_the_first_call_acts_as_it_would_have_before_the_save(tmp_path, call, route):
    old, new = (keyed_model(tso.optimizers.Adam(0.1, use_ema=True)) for _ in range(2))
    transfer(train(old, [1, 2, 3], [1, 2, 3]), new, route, tmp_path)
    for model in (old, new):
        FIRST_CALLS[call](model)
    assert_close(new.get_weights()[0], old.get_weights()[0], 1e-6)


@pytest.mark.parametrize("routes", [("weights", "checkpoint"), ("checkpoint", "weights")])
def test_a_second_save_loses_nothing(tmp_path, routes):
    models = [
        keyed_model(tso.optimizers.LossScaleOptimizer(tso.optimizers.Adam(0.1), 4.0, 2))
        for _ in range(3)
    ]
    train(models[0], [1, 2], [2, 3], [1])
    for i, route in enumerate(routes):
        transfer(models[i], models[i + 1], route, tmp_path)
    first, last = (train(model, [1, 2, 3]) for model in models[::2])
    assert_same_bits(last.get_weights()[0], first.get_weights()[0])
    assert last.optimizer.dynamic_scale.numpy() == 16


def test_options_can_still_be_set_after_a_load(tmp_path):
    old, new = (keyed_model(tso.optimizers.AdamW(0.1, 0.5)) for _ in range(2))
    old.optimizer.exclude_from_weight_decay(var_names=["embeddings"])
    transfer(train(old, [1, 2]), new, "weights", tmp_path)
    new.optimizer.exclude_from_weight_decay(var_names=["embeddings"])
    assert_same_bits(train(new, [1, 2]).get_weights()[0], train(old, [1, 2]).get_weights()[0])


def test_a_checkpoint_holds_a_sharded_table(tmp_path):
    old, new = (tso.layers.EmbeddingBag(100, 4, shards=2) for _ in range(2))
    old.build(), new.build()
    path = tf.train.Checkpoint(layer=old).write(tmp_path / "layer")
    tf.train.Checkpoint(layer=new).read(path).assert_consumed()
    assert_same_bits(new(np.array([[3, 99]])), old(np.array([[3, 99]])))


def test_quantized_sharded_bags_reload(tmp_path):
    layer = tso.layers.EmbeddingBag(10, 4, shards=2)
    model, ids = keras.Sequential([keras.Input([2], dtype="int32"), layer]), np.array([[1, 9]])
    model.quantize("int8")
    model.save(tmp_path / "model.keras")
    assert_same_bits(keras.saving.load_model(tmp_path / "model.keras")(ids), model(ids))


def test_weights_of_another_eviction_rule_go_on_under_the_new_one(tmp_path):
    old, new = (keyed_model(tso.optimizers.Adam(), 4, evict=rule) for rule in ("lru", "lfu"))
    transfer(train(old, *[range(4)] * 10, [0, 1, 2], [3]), new, "weights", tmp_path)
    train(new, [3], *([key] for key in range(10, 20)))
    assert sorted(new.layers[0].items()[0]) == [1, 2, 3, 19]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda one: pickle.loads(pickle.dumps(one))])
def test_a_pickled_optimizer_goes_on_once_it_is_given_its_variables(clone):
    def step(optimizer, table):
        optimizer.apply([tf.IndexedSlices(table[:1] ** 2, tf.constant([1]))], [table])
        return table.numpy()

    optimizer, table = tso.optimizers.AdamW(0.05), keras.Variable(np.ones((3, 2)), name="table")
    other = keras.Variable(step(optimizer, table), name="table")
    cloned = clone(optimizer)
    assert abs(cloned.learning_rate.numpy() - 0.05) < 1e-8
    with pytest.raises(ValueError, match="Call its build"):
        cloned.reset_rows(other, [0])
    assert_same_bits(step(cloned, other), step(optimizer, table))


def test_a_slice_optimizer_resumes_from_a_legacy_h5_file(tmp_path):
    model, x = keras.Sequential([keras.Input([3]), keras.layers.Dense(2)]), np.ones((1, 3))
    optimizer = tso.optimizers.SliceOptimizer("adam", tso.select(model, {"kernel": np.s_[:2]}))
    model.compile(optimizer, keras.losses.MeanSquaredError())
    model.train_on_batch(x, np.ones((1, 2)))
    model.save(tmp_path / "model.h5")
    loaded = keras.saving.load_model(tmp_path / "model.h5")
    for one in (model, loaded):
        one.train_on_batch(x, np.zeros((1, 2)))
    assert_same_bits(loaded.get_weights()[0], model.get_weights()[0])


def test_saving_and_loading_hold_one_array_at_a_time(tmp_path, monkeypatch):
    def make():
        ids = keras.Input([], dtype="int32")
        tables = [keras.layers.Embedding(25_000, 16)(ids) for _ in range(10)]
        model = keras.Model(ids, keras.layers.Add()(tables))
        model.compile(tso.optimizers.Adam(), "mse")
        return model

    old, new = make(), make()
    old.optimizer.build(old.trainable_weights)
    # A variable takes over an array that happens to be aligned, which would then still be counted.
    assign = keras.Variable.assign
    monkeypatch.setattr(keras.Variable, "assign", lambda self, x: assign(self, tf.add(x, 0)))
    tracemalloc.start()
    try:
        transfer(old, new, "weights", tmp_path)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert new.optimizer.built
    assert peak < 4 * 25_000 * 16 * 4  # The slots are twenty such arrays.


def test_a_loss_scale_around_a_stock_optimizer_resumes_from_weights(tmp_path):
    def build():
        model = keras.Sequential([keras.Input([2]), keras.layers.Dense(2)])
        optimizer = tso.optimizers.LossScaleOptimizer(keras.optimizers.Adam(0.1), 4.0, 2)
        model.compile(optimizer, "mse", run_eagerly=True)
        return model

    old, new = train(build(), *[[[1.0, 2.0]]] * 3), build()
    transfer(old, new, "weights", tmp_path)
    for model in (old, new):
        train(model, [[3.0, 1.0]])
    assert_same_bits(new.get_weights()[0], old.get_weights()[0])
    assert new.optimizer.dynamic_scale.numpy() == 16
