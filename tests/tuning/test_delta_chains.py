"""Deltas of an optimizer with `track_changes`, against the trainer's own bits."""

import os
import threading

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import assert_same_bits, random

import tf_sparse_ops as tso
from tf_sparse_ops._tuning import delta_file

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
    """Those of the first weight."""
    regions = [entry.region for entry in delta_file.read(path).entries if entry.weight == 0]
    return [row for region in regions for row in region.indices.tolist()]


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


@pytest.mark.parametrize("failing", ["fsync", "rename"])
def test_a_save_that_fails_loses_no_change_and_leaves_no_file(tmp_path, monkeypatch, failing):
    def fail(*_, **__):
        raise KeyboardInterrupt

    trainer, path = make(), tmp_path / "delta.h5"
    train(trainer, [1, 2])
    with monkeypatch.context() as patch:
        patch.setattr(os if failing == "fsync" else tf.io.gfile, failing, fail)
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


def ship(trainer, copy, folder):
    tso.save_delta(trainer, folder / "delta.h5")
    tso.load_delta(copy, folder / "delta.h5")
    assert_serves_as(copy, trainer)
    return sum(entry.values.size for entry in delta_file.read(folder / "delta.h5").entries)


def restore_the_table_alone(model, folder):
    other = make()
    other.weights[0].value[7].assign(tf.ones(4))
    path = tf.train.Checkpoint(table=other.weights[0]).write(folder / "table")
    tf.train.Checkpoint(table=model.weights[0]).read(path)


def write_to_a_frozen_layer(model, _):
    model.layers[2].trainable = False
    model.layers[2].kernel.assign(np.ones((4, 1)))


def train_and_freeze(model, _):
    train(model, [7, 11])
    model.trainable = False


def step_lazy_adam(model, _):
    gradient = tf.IndexedSlices(tf.ones([1, 4]), tf.constant([7]))
    tso.compat.LazyAdam(0.1).apply_gradients([(gradient, model.weights[0].value)])


def write_to_the_plain_variable(model, _):
    model.weights[0].value.scatter_add(tf.IndexedSlices(tf.ones([1, 4]), [7]))


@pytest.mark.parametrize(
    "write",
    [
        restore_the_table_alone,
        write_to_a_frozen_layer,
        train_and_freeze,
        step_lazy_adam,
        write_to_the_plain_variable,
    ],
)
def test_every_kind_of_write_reaches_the_copy(tmp_path, write):
    trainer, copy = make(), make()
    train(trainer, [1, 2])
    ship(trainer, copy, tmp_path)
    write(trainer, tmp_path)
    assert 0 < ship(trainer, copy, tmp_path) < 50


@pytest.mark.parametrize("width", [4, 256], ids=["small", "large"])
def test_a_weight_that_was_never_trainable_is_shipped_only_when_it_changes(tmp_path, width):
    def build():
        table = keras.layers.Embedding(ROWS, width, "ones", trainable=False)
        head = keras.layers.Dense(1, kernel_initializer="ones")
        model = keras.Sequential([keras.Input([], dtype="int64"), table, head])
        model.compile(tso.optimizers.SGD(0.1, track_changes=True), "mse")
        return model

    def restarted():
        trainer.save_weights(tmp_path / "m.weights.h5")
        (model := build()).load_weights(tmp_path / "m.weights.h5")
        return model

    trainer, copy, whole = build(), build(), ROWS * width * (width == 4)
    assert ship(trainer, copy, tmp_path) == whole
    trainer.weights[0].value[7, 0].assign(5.0)
    assert ship(trainer, copy, tmp_path) == width
    assert ship(restarted(), copy, tmp_path) == whole
    trainer.weights[0].value[7, 0].assign(6.0)
    assert ship(restarted(), copy, tmp_path) == ROWS * width


def test_a_slice_of_columns_is_shipped_alone_until_the_rest_changes(tmp_path):
    trainer, copy = make(), make()
    slices = [tso.SliceVariable(trainer.weights[0], np.s_[:, 1])]
    trainer.compile(
        tso.optimizers.SliceOptimizer(trainer.optimizer, slices, others="freeze"), "mse"
    )
    ship(trainer, copy, tmp_path)
    train(trainer, [1, 2])
    assert ship(trainer, copy, tmp_path) == ROWS + 8  # And the statistics.
    trainer.weights[0].value[7, 0].assign(5.0)
    assert ship(trainer, copy, tmp_path) == ROWS + 4


@pytest.mark.parametrize(
    ("layer", "options"),
    [
        ({}, {"sparse_mode": "exact"}),
        ({}, {"use_ema": True, "ema_overwrite_frequency": 1}),
        ({"embeddings_regularizer": "l2"}, {}),
        ({"embeddings_constraint": keras.constraints.MaxNorm(0.1, axis=0)}, {}),
    ],
    ids=",".join,
)
def test_options_under_which_every_row_changes(tmp_path, monkeypatch, layer, options):
    monkeypatch.setitem(LAYERS, "ours", lambda: tso.layers.Embedding(ROWS, 4, **layer))
    trainer, copy = make("ours", **options), make("ours")
    for ids in ([1, 2], [3, 7]):
        train(trainer, ids)
        ship(trainer, copy, tmp_path)


def test_a_dense_weight_may_be_called_embeddings(tmp_path):
    class Positions(keras.Layer):
        def build(self, shape):
            self.embeddings = self.add_weight(shape[1:], "ones", name="embeddings")

        def call(self, x):
            return x + self.embeddings

    model = keras.Sequential([keras.Input([3], dtype="int32"), LAYERS["stock"](), Positions()])
    model.compile(tso.optimizers.SGD(0.1, track_changes=True), "mse")
    model.train_on_batch(np.ones((1, 3), "int32"), np.zeros((1, 3, 4)))
    assert (model.get_weights()[1] < 1).all()


def test_slices_at_eager_ids_train_alike_with_track_changes():
    def run(tracks):
        table = tf.Variable(tf.ones([6, 1]))
        optimizer = tso.optimizers.SGD(0.1, momentum=0.5, track_changes=tracks)
        for batch in ([0, 1], [1, 2], [3, 4]):
            part = tso.SliceVariable(table, indices=tf.constant(batch))
            optimizer.apply([tf.ones([2, 1])], [part])
        return table.numpy()

    assert_same_bits(run(True), run(False))


def keyed(capacity, width=4, **options):
    layer = tso.layers.DynamicEmbedding(capacity, width, embeddings_initializer="zeros")
    model = keras.Sequential([keras.Input([], dtype="int64"), layer])
    model.compile(tso.optimizers.SGD(**options), "mse", run_eagerly=True)
    return model, layer


def test_keys_that_come_and_go_without_a_change_of_value_are_shipped(tmp_path):
    (trainer, table), (copy, served) = keyed(3, track_changes=True), keyed(3)
    empty = trainer.get_weights()
    ship(trainer, copy, tmp_path)
    table.insert([0], np.zeros((1, 4)))
    ship(trainer, copy, tmp_path)
    assert served.rows_of([0]).numpy().tolist() == [0]
    trainer.set_weights(empty)
    ship(trainer, copy, tmp_path)
    assert (served.size, served.rows_of([0]).numpy().tolist()) == (0, [-1])


@pytest.mark.parametrize("tracks", [False, True])
def test_a_row_that_gets_another_key_from_a_delta_gets_fresh_state(tmp_path, tracks):
    source, table = keyed(1, 1, track_changes=tracks)
    source.optimizer.build(source.trainable_weights)
    table.insert([8], [[5.0]])
    tso.save_delta(source, tmp_path / "delta.h5")
    model, _ = keyed(1, 1, learning_rate=0.1, momentum=0.9)
    model.train_on_batch(np.array([7]), np.full((1, 1), 100.0))
    tso.load_delta(model, tmp_path / "delta.h5")
    model.train_on_batch(np.array([8]), np.full((1, 1), 5.0))
    assert model(np.array([8])).numpy().item() == 5


@pytest.mark.parametrize(
    ("mode", "tracks"),
    [("eager", True), ("function", True), ("function", False), ("xla", True), ("mirrored", True)],
)
def test_a_request_during_a_load_gets_each_keys_own_value(cpu, mirrored, tmp_path, mode, tracks):
    trainer, table = keyed(256, track_changes=tracks)
    trainer.optimizer.build(trainer.trainable_weights)
    with (mirrored if mode == "mirrored" else tf.distribute.get_strategy()).scope():
        served, _ = keyed(256)
    paths, always = [tmp_path / f"{number}.h5" for number in range(40)], 256 * 40 + 1
    for number, path in enumerate(paths):  # Each key's row holds the key.
        keys = np.arange(256) + 256 * number + 1
        table.insert(keys, np.repeat(keys[:, None], 4, 1))
        table.insert(
            [0] * (number % 2) + [always], np.outer([0] * (number % 2) + [always], [1] * 4)
        )
        tso.save_delta(trainer, path)
    tso.load_delta(served, paths[0])
    asked, stop, answers = tf.range(1, always + 1, dtype=tf.int64), threading.Event(), []
    serve = lambda: served(asked)[:, 0]
    serve = serve if mode == "eager" else tf.function(serve, jit_compile=mode == "xla")
    serve()

    def requests():
        while not stop.is_set():
            got = serve().numpy()
            answers.append(((got == 0) | (got == asked.numpy())).all() and got[-1] == always)

    (thread := threading.Thread(target=requests)).start()
    try:
        for path in paths[1:]:
            tso.load_delta(served, path)
    finally:
        stop.set()
        thread.join()
    assert (len(answers) > 10, answers.count(False)) == (True, 0)


def test_deltas_that_are_saved_while_another_thread_trains_make_a_chain(tmp_path):
    trainer, copy, stop = make(), make(), threading.Event()
    train(trainer, [1, 2])

    def steps():
        while not stop.is_set():
            train(trainer, np.random.randint(0, ROWS, 2))

    (thread := threading.Thread(target=steps)).start()
    try:
        for _ in range(10):
            tso.save_delta(trainer, tmp_path / "delta.h5")
            tso.load_delta(copy, tmp_path / "delta.h5")
    finally:
        stop.set()
        thread.join()
    ship(trainer, copy, tmp_path)


@pytest.mark.parametrize("dtype", ["bool", "int8", "float16", "float32", "int64", "complex128"])
@pytest.mark.parametrize("shape", [(), (40,), (70, 33), (2, 3, 1100), (3, 0)], ids=str)
def test_the_hashes_follow_their_formula(dtype, shape):
    def mix(x):
        x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
        x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
        return x ^ x >> np.uint64(31)

    values = np.array(100 * random(shape)).astype(dtype)
    rows = values.reshape(*shape[:1] or [1], -1 if values.size else 0)
    words = rows.view(f"u{min(values.itemsize, 4)}").astype(np.uint64)
    expected = words @ (mix(np.arange(1, words.shape[1] + 1, dtype=np.uint64)) | np.uint64(1))
    places = mix(np.arange(len(rows), dtype=np.uint64) + np.uint64(5 << 40))
    hashes, digest = tso.raw_ops.TensorHashRows(input=values, salt=5 << 40)
    assert_same_bits(hashes.numpy().view(np.uint64), expected)
    assert digest.numpy().view(np.uint64) == (mix(expected + places).sum() if values.size else 0)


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
