"""Deltas of an optimizer with `track_changes`, against the trainer's own bits."""

import os
import pathlib

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import assert_same_bits, random

import tf_sparse_ops as tso
from tf_sparse_ops._tuning import chains, delta_file

ROWS = 5000
LAYERS = {
    "stock": lambda: keras.layers.Embedding(ROWS, 4),
    "bags": lambda: tso.layers.EmbeddingBag(ROWS, 4, dtype="bfloat16"),
    "keys": lambda: tso.layers.DynamicEmbedding(5, 4),
}


def make(kind="stock", *, xla=False, **options):
    """Each model has the same first weights, but for a sample of its own."""
    layers = [LAYERS[kind](), keras.layers.BatchNormalization(), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input([], dtype="int64"), *layers])
    for weight in model.trainable_weights:
        if kind != "keys" or weight.name != "embeddings":
            weight.assign(random(weight.shape))
    optimizer = tso.optimizers.AdamW(0.1, track_changes=True, **options)
    model.compile(optimizer, "mse", jit_compile=xla)
    return model


def train(model, *batches):
    for ids in batches:
        model.train_on_batch(np.array(ids), random((len(ids), 1)))


def rows_in(path):
    return delta_file.read(path).entries[0].region.indices.tolist()


def assert_serves_as(copy, trainer):
    for actual, expected in zip(copy.weights, trainer.weights, strict=True):
        if expected.name != "key_map":
            assert_same_bits(actual.numpy(), expected.numpy())
    probes = np.array([1, 2, 3, 7, 64, 4999, 4000, 11, 12])
    assert_same_bits(copy(probes), trainer(probes))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("stock", {}),
        ("bags", {"gradient_accumulation_steps": 2}),
        ("keys", {"use_ema": True}),
        ("keys", {"xla": True}),
    ],
    ids=str,
)
def test_the_deltas_in_order_give_the_trainers_bits(cpu, tmp_path, kind, options):
    trainer, copy, path = make(kind, **options), make(kind), tmp_path / "delta.h5"
    rounds = [[[1, 2], [3, 1]], [[4999, 64], [64, 2]], [], [[7, 4000], [11, 12]]]
    for batches in rounds:
        train(trainer, *batches)
        tso.save_delta(trainer, path)
        if kind != "keys":
            assert rows_in(path) == np.unique(batches).tolist()
        tso.load_delta(copy, path)
        assert_serves_as(copy, trainer)
    trainer.optimizer.finalize_variable_values()
    tso.save_delta(trainer, path)
    tso.load_delta(copy, path)
    assert_serves_as(copy, trainer)


def test_one_out_of_order_is_refused_even_if_it_has_the_same_rows(tmp_path):
    trainer, copy = make(), make()
    paths = [tmp_path / f"{number}.h5" for number in range(3)]
    for path in paths:
        train(trainer, [1, 2])
        tso.save_delta(trainer, path)
    for due, wrong in enumerate([[1, 2], [0, 2], [0, 1]]):
        before = copy.get_weights()
        for number in wrong:
            with pytest.raises(ValueError, match="is out of order"):
                tso.load_delta(copy, paths[number])
        for actual, expected in zip(copy.get_weights(), before, strict=True):
            assert_same_bits(actual, expected)
        tso.load_delta(copy, paths[due])
    assert_serves_as(copy, trainer)


@pytest.mark.parametrize("failing", ["fsync", "replace"])
def test_a_save_that_fails_loses_no_change_and_leaves_no_file(tmp_path, monkeypatch, failing):
    def fail(*_):
        raise KeyboardInterrupt

    trainer, path = make(), tmp_path / "delta.h5"
    train(trainer, [1, 2])
    with monkeypatch.context() as patch:
        patch.setattr(os if failing == "fsync" else pathlib.Path, failing, fail)
        with pytest.raises(KeyboardInterrupt):
            tso.save_delta(trainer, path)
    assert list(tmp_path.iterdir()) == []
    train(trainer, [3, 3])
    tso.save_delta(trainer, path)
    assert rows_in(path) == [1, 2, 3]


@pytest.mark.parametrize("route", ["keras", "weights", "checkpoint"])
def test_a_chain_goes_on_after_the_trainer_is_restarted(tmp_path, route):
    trainer, copy, path = make(), make(), tmp_path / "delta.h5"
    train(trainer, [1, 2])
    tso.save_delta(trainer, path)
    tso.load_delta(copy, path)
    train(trainer, [3, 7])
    resumed = make()
    if route == "keras":
        trainer.save(tmp_path / "m.keras")
        resumed = keras.models.load_model(tmp_path / "m.keras")
    elif route == "weights":
        trainer.save_weights(tmp_path / "m.weights.h5")
        resumed.load_weights(tmp_path / "m.weights.h5")
    else:
        tf.train.Checkpoint(resumed).read(tf.train.Checkpoint(trainer).write(tmp_path / "c"))
    for model in (trainer, resumed):
        train(model, [64, 64])
        tso.save_delta(model, path)
        assert rows_in(path) == [3, 7, 64]
    tso.load_delta(copy, path)
    assert_serves_as(copy, trainer)


def test_writes_by_hand_and_through_a_moving_set_are_tracked(tmp_path):
    model, path, ids = make(), tmp_path / "delta.h5", tf.Variable([0, 0], dtype=tf.int64)
    table = model.weights[0]
    moving = tso.SliceVariable(table, indices=ids)
    model.compile(tso.optimizers.SliceOptimizer(model.optimizer, [moving]), "mse")
    ids.assign([9, 5])
    train(model, [9, 1])
    tso.SliceVariable(table, np.s_[70:72, 1]).assign([0.0, 0.0])
    tso.save_delta(model, path)
    assert rows_in(path) == [5, 9, 70, 71]


def test_a_later_save_reads_only_what_changed(tmp_path, monkeypatch):
    trainer, read = make(), []
    tso.save_delta(trainer, tmp_path / "first.h5")
    train(trainer, [1, 4000])
    stock = chains.read_rows
    monkeypatch.setattr(
        chains, "read_rows", lambda w, rows: read.append(len(rows)) or stock(w, rows)
    )
    monkeypatch.setattr(
        type(trainer.weights[0]), "numpy", lambda w: read.append(w.shape[0]) or w.value.numpy()
    )
    tso.save_delta(trainer, tmp_path / "second.h5")
    assert 0 < max(read) <= 4
    trainer.optimizer._state.changes.cache = None  # As in a new process, which reads all rows.
    tso.save_delta(trainer, tmp_path / "third.h5")
    assert max(read) == ROWS


def test_it_is_refused_where_every_row_changes():
    with pytest.raises(ValueError, match="every row changes on every step"):
        tso.optimizers.Adam(sparse_mode="exact", track_changes=True)
    for options, cause in [
        ({"embeddings_regularizer": "l2"}, "its gradient is dense"),
        ({"embeddings_constraint": keras.constraints.MaxNorm(axis=0)}, "ties its rows"),
    ]:
        model = keras.Sequential([keras.Input([]), keras.layers.Embedding(9, 1, **options)])
        model.compile(tso.optimizers.SGD(track_changes=True), "mse")
        with pytest.raises(ValueError, match=cause):
            train(model, [1, 2])


def test_the_first_delta_goes_by_the_values_of_the_model(tmp_path):
    trainer, copy = make("keys"), make("keys")
    base = copy.get_weights()
    for number in (1, 2):
        train(trainer, [1, 2])
        tso.save_delta(trainer, tmp_path / f"{number}.h5")
    for _ in range(2):
        copy.set_weights(base)
        for number in (1, 2):
            tso.load_delta(copy, tmp_path / f"{number}.h5")
    reloaded = make("keys")
    reloaded.set_weights(copy.get_weights())
    with pytest.raises(ValueError, match="out of order"):
        tso.load_delta(reloaded, tmp_path / "1.h5")
    assert_serves_as(reloaded, trainer)
