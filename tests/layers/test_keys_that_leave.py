"""Keys that are removed, expire or fade, padding keys, and loading into another capacity."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import assert_close, assert_same_bits, transfer

import tf_sparse_ops as tso
from tf_sparse_ops.layers import DynamicEmbedding

SECRET = 0x1234_5678_9ABC_DEF0


def model_of(capacity, optimizer=None, **options):
    layer = DynamicEmbedding(capacity, 2, embeddings_initializer="ones", name="table", **options)
    model = keras.Sequential([keras.Input([], dtype="int64"), layer])
    model.compile(optimizer or tso.optimizers.Adam(0.1), "mse", run_eagerly=True)
    return model, layer


def train(model, *batches):
    for keys in batches:
        model.train_on_batch(np.array(keys), np.outer(np.array(keys) % 7, [1.0, -1.0]))


def held(layer):
    return {key: row.tolist() for key, row in zip(*layer.items(), strict=True)}


@pytest.mark.parametrize(
    "options",
    [{"use_ema": True}, {"sparse_mode": "exact"}, {"gradient_accumulation_steps": 2}],
    ids=str,
)
def test_nothing_of_a_removed_key_is_left(options):
    model, layer = model_of(4, tso.optimizers.Adam(0.1, **options), min_count=2)
    train(model, [5, 5, SECRET, SECRET, 6, 6], [SECRET, SECRET + 1], [5, SECRET])
    others = {key: row for key, row in held(layer).items() if key != SECRET}
    layer.remove([[SECRET, SECRET + 1], [SECRET, 99]])
    assert (held(layer), layer.size) == (others, 2)
    assert not np.isin([SECRET, SECRET + 1], layer.key_map.numpy()).any()
    train(model, [5], [6])
    for array in (layer.embeddings, *(v for v in model.optimizer.variables if v.ndim == 2)):
        assert not array.numpy()[1].any(), array.path


@pytest.mark.parametrize("evict", ["lfu", "lru", None])
def test_a_freed_row_is_used_before_any_key_is_evicted(evict):
    model, layer = model_of(3, evict=evict)
    train(model, [1, 2, 3])
    layer.remove([2])
    train(model, [4])
    assert (layer.items()[0].tolist(), layer.evictions) == ([1, 4, 3], 0)


def test_a_gradient_on_its_way_does_not_reach_the_next_key_of_a_removed_row():
    _, layer = model_of(2, evict="lru")
    layer.insert([1, 2], np.ones((2, 2)))
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(layer([1], training=True))
        layer.remove([1])
        loss += 0 * tf.reduce_sum(layer([3], training=True))
    tso.optimizers.SGD(1.0).apply(tape.gradient(loss, [layer.embeddings]), [layer.embeddings])
    assert held(layer) == {3: [1, 1]}


@pytest.mark.parametrize("evict", ["lfu", "lru"])
def test_keys_expire_when_so_many_lookups_have_not_seen_them(evict):
    model, layer = model_of(8, evict=evict)
    train(model, [1, 1, 1, 2], [3], [2, 4], [5])
    assert [layer.expire(n) for n in (9, 4, 3, 3, 2)] == [0, 0, 1, 0, 1]
    assert sorted(held(layer)) == [2, 4, 5]
    assert (layer.expire(0), layer.size) == (3, 0)
    with pytest.raises(ValueError, match="unseen_for = -1"):
        layer.expire(-1)
    with pytest.raises(RuntimeError, match="eagerly"):
        tf.function(lambda: layer.remove([1]))()


@pytest.mark.parametrize("keys", [[[7, 0], [0, 0]], [["cat", ""], ["", ""]]], ids=str)
def test_padding_gets_no_row_and_does_not_count(cpu, keys):
    layer = DynamicEmbedding(1, 1, combiner="mean", mask_zero=True, embeddings_initializer="ones")
    for training in (True, False):
        assert layer(tf.constant(keys), training=training).numpy().tolist() == [[1], [0]]
    with pytest.raises(ValueError, match="padding"):
        layer.insert(keys[1][:1], [[1.0]])


@pytest.mark.parametrize("drifts", [False, True])
def test_the_default_keeps_more_of_a_zipf_stream_than_lru(drifts):
    def hits(**options):
        layer, generator, found = DynamicEmbedding(200, 1, **options), np.random.default_rng(0), []
        shares = np.arange(1, 5001) ** -0.8
        for step in range(240):
            keys = (
                generator.choice(5000, 64, p=shares / shares.sum()) + 5000 * (step // 120) * drifts
            )
            found.append(np.mean(layer.rows_of(keys) >= 0))
            layer(keys, training=True)
        return np.mean(found[120:]), np.mean(layer.items()[0] < 5000 * drifts)

    (share, dead), (of_lru, _) = hits(), hits(evict="lru")
    assert share > of_lru
    assert dead < 0.1


@pytest.mark.parametrize(
    ("route", "built", "capacity", "options"),
    [
        ("weights", False, 9, {"use_ema": True}),
        ("weights", True, 4, {"gradient_accumulation_steps": 2, "track_changes": True}),
        ("checkpoint", False, 4, {"sparse_mode": "exact", "track_changes": True}),
        ("checkpoint", False, 9, {"gradient_accumulation_steps": 2}),
        ("checkpoint", True, 5, {"use_ema": True}),
    ],
    ids=str,
)
def test_training_goes_on_in_another_capacity(route, built, capacity, options, tmp_path):
    def make(capacity, **changes):
        return model_of(capacity, tso.optimizers.Adam(0.1, **options), min_count=2, **changes)

    (old, layer), (new, resized) = make(6), make(capacity, evict="lru")
    train(old, [1, 2, 3, 4, 5, 6] * 2, [5, 6])
    layer.remove([1, 3, 4])
    train(old, [6, 2, 8])
    if built:
        new.optimizer.build(new.trainable_weights)
    transfer(old, new, route, tmp_path)
    for model in (old, new):
        train(model, [8, 5], [6, 2], [8])  # Key 8 was waiting, and is due now.
        model.optimizer.finalize_variable_values(model.trainable_weights)
    assert sorted(held(resized)) == [2, 5, 6, 8]
    assert_close(resized([2, 5, 6, 8]), layer([2, 5, 6, 8]), 1e-6)


def test_a_sum_of_gradients_counts_once_in_another_capacity(tmp_path):
    (old, layer), (new, resized) = (
        model_of(capacity, tso.optimizers.SGD(0.1, gradient_accumulation_steps=2))
        for capacity in (6, 9)
    )
    train(old, [1, 2, 2])  # The saved list has more ids than rows.
    new.optimizer.build(new.trainable_weights)
    transfer(old, new, "checkpoint", tmp_path)
    for model in (old, new):
        train(model, [3])
    assert_close(resized([1, 2, 3]), layer([1, 2, 3]), 1e-6)


@pytest.mark.parametrize("route", ["weights", "checkpoint"])
def test_too_small_a_capacity_is_refused(route, tmp_path):
    (old, _), (new, layer) = model_of(6), model_of(2)
    train(old, [1, 2, 3])
    train(new, [7])
    before = layer.get_weights()
    with pytest.raises(ValueError, match="capacity of 2, but the saved table has 3 keys"):
        transfer(old, new, route, tmp_path)
    for actual, expected in zip(layer.get_weights(), before, strict=True):
        assert_same_bits(actual, expected)


class Keyed(keras.Model):
    def __init__(self, capacity):
        super().__init__()
        self.head, self.keyed = keras.layers.Dense(1), DynamicEmbedding(capacity, 2)
        self.head.build([None, 2])
        self.compile(tso.optimizers.Adam(0.1), "mse", run_eagerly=True)

    def call(self, ids, training=None):
        return self.head(self.keyed(ids, training=training))


class KeyedLater(keras.Model):
    def __init__(self, capacity):
        super().__init__()
        self.capacity = capacity
        self.compile(tso.optimizers.Adam(0.1), "mse", run_eagerly=True)

    def build(self, shape):
        self.keyed = DynamicEmbedding(self.capacity, 1)

    def call(self, ids, training=None):
        return self.keyed(ids, training=training)


@pytest.mark.parametrize("make", [Keyed, KeyedLater])
@pytest.mark.parametrize("capacity", [4, 9])
def test_a_checkpoint_fits_another_capacity_in_a_model_that_is_not_built(make, capacity, tmp_path):
    old, new, batch = make(6), make(capacity), (np.array([1, 8, 5]), np.ones(3))
    old.train_on_batch(*batch)
    transfer(old, new, "checkpoint", tmp_path)
    for model in (old, new):
        model.train_on_batch(batch[0], -batch[1])
    assert_close(new(batch[0]), old(batch[0]), 1e-6)


def test_too_small_a_capacity_leaves_the_whole_model_alone(tmp_path):
    old, new = Keyed(6), Keyed(2)
    old.train_on_batch(np.array([1, 8, 5]), np.ones(3))
    new.train_on_batch(np.array([1]), np.ones(1))
    before = new.get_weights()
    path = tf.train.Checkpoint(head=old.head, keyed=old.keyed).write(tmp_path / "checkpoint")
    with pytest.raises(ValueError, match="capacity of 2, but the saved table has 3 keys"):
        tf.train.Checkpoint(head=new.head, keyed=new.keyed).read(path)
    for actual, expected in zip(new.get_weights(), before, strict=True):
        assert_same_bits(actual, expected)


@pytest.mark.parametrize("capacity", [2, 9])
def test_an_int8_checkpoint_fits_another_capacity(capacity, tmp_path):
    old, new = DynamicEmbedding(5, 2), DynamicEmbedding(capacity, 2)
    old.insert([1, 2, 3], [[1.0, 2.0], [30.0, 4.0], [0.5, -0.5]])
    old.remove([1])
    new.build()
    for layer in (old, new):
        layer.quantize("int8")
    transfer(old, new, "checkpoint", tmp_path)
    assert_close(new([1, 2, 3]), [[0, 0], [30, 4], [0.5, -0.5]], 0.1)
