"""Deltas reach a SavedModel and an int8 copy, also while those answer requests."""

import concurrent.futures

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import assert_close, assert_same_bits, random

import tf_sparse_ops as tso
from tf_sparse_ops.layers import DynamicEmbedding, Embedding, EmbeddingBag, EmbeddingCollection

TABLE = random((9, 20))
IDS = np.array([[1, 8], [3, 0]])


def make():
    keras.utils.set_random_seed(0)
    features = {
        "bag": EmbeddingBag(9, 4, shards=2),
        "key": DynamicEmbedding(3, 4, combiner="mean", mask_zero=True),
        "one": Embedding(9, 4),
    }
    inputs = {
        name: keras.Input([] if name == "one" else [2], dtype="int64", name=name)
        for name in features
    }
    rows = EmbeddingCollection(features, name="tables")(inputs)
    joined = keras.layers.Dropout(0.1)(keras.layers.Concatenate()([rows[name] for name in inputs]))
    model = keras.Model(inputs, keras.layers.Dense(1, name="head")(joined))
    optimizer = tso.optimizers.RowwiseAdagrad(0.5, track_changes=True)
    model.compile(
        tso.optimizers.SplitOptimizer(optimizer, tso.optimizers.Adam(0.1)), "mse", run_eagerly=True
    )
    return model


def batch(number):
    return {"bag": (IDS + number) % 9, "key": IDS * (IDS != 3) + number * (IDS > 3), "one": IDS[0]}


def exported(model, path):
    model.export(str(path), verbose=False)
    return tf.saved_model.load(str(path))


@pytest.mark.parametrize(("is_exported", "is_int8"), [(True, False), (False, True), (True, True)])
def test_a_copy_follows_a_chain_of_deltas(is_exported, is_int8, tmp_path):
    trainer, copy = make(), make()
    if is_int8:
        copy.get_layer("tables").quantize("int8")
    copy = exported(copy, tmp_path / "export") if is_exported else copy
    for number in range(4):
        trainer.train_on_batch(batch(number), np.array([3.0, -3.0]))
        if number == 2:
            trainer.get_layer("tables").features["key"].remove([1])
        tso.save_delta(trainer, path := tmp_path / f"{number}.h5")
        tso.load_delta(copy, path)
        for x in map(batch, range(number + 1)):
            assert_close(
                (copy.serve if is_exported else copy)(x), trainer(x), 0.02 if is_int8 else 1e-6
            )
    with pytest.raises(ValueError, match="out of order"):
        tso.load_delta(copy, tmp_path / "2.h5")


def test_a_request_to_an_export_never_gets_another_keys_row(tmp_path):
    layer = DynamicEmbedding(2000, 8)
    trainer = keras.Sequential([keras.Input([], dtype="int64"), layer])
    trainer.compile(tso.optimizers.SGD(track_changes=True))
    served, keys = exported(trainer, tmp_path / "export"), np.arange(1, 4001)
    for number in range(20):
        layer.expire(0)
        own = np.random.default_rng(number).permutation(keys)[:2000]
        layer.insert(own, np.repeat(own[:, None], 8, 1).astype("float32"))
        tso.save_delta(trainer, tmp_path / f"{number}.h5")
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        loads = pool.submit(
            lambda: [tso.load_delta(served, tmp_path / f"{n}.h5") for n in range(20)]
        )
        while not loads.done():
            rows = served.serve(keys).numpy()[:, 0]
            assert ((rows == keys) | (rows == 0)).all()
        loads.result()
    assert np.count_nonzero(served.serve(keys).numpy()[:, 0]) == 2000


def int8_layers():
    keyed = DynamicEmbedding(9, 20, combiner="sum")
    keyed.insert(np.arange(9), TABLE)
    layers = {"bag": EmbeddingBag(9, 20, "sum", shards=2, weights=TABLE), "key": keyed}
    return EmbeddingCollection(layers | {"one": Embedding(9, 20, weights=TABLE)})


def test_int8_lookups_and_the_gradient_of_their_weights(cpu, run, xla_backend):
    layer, scales = int8_layers(), 127 / np.abs(TABLE).max(1, keepdims=True)
    layer.build()
    layer.quantize("int8")
    rounded, given = (np.round(TABLE * scales) / scales)[IDS], tf.constant(random(IDS.shape))

    def results(ids, weights):
        with tf.GradientTape() as tape:
            tape.watch(weights)
            rows = layer(dict.fromkeys(layer.features, ids), {"bag": weights})
        return rows, tape.gradient(rows["bag"], weights), layer.features["key"](ids)

    rows, gradient, alone = run(results)(tf.constant(IDS), given)
    assert_close(rows["one"], rounded)
    assert_close(rows["bag"], (rounded * given.numpy()[..., None]).sum(1))
    assert_close(gradient, rounded.sum(-1))
    for keyed in (rows["key"], alone):
        assert_close(keyed, rounded.sum(1))


@pytest.mark.filterwarnings("ignore:`model.quantize")
def test_a_quantized_model_saves_and_loads(tmp_path):
    inputs = {name: keras.Input([2], dtype="int64") for name in ("bag", "key", "one")}
    model = keras.Model(inputs, int8_layers()(inputs))
    model.quantize("int8")
    model.save(tmp_path / "int8.keras")
    loaded, x = keras.models.load_model(tmp_path / "int8.keras"), dict.fromkeys(inputs, IDS)
    assert sum(weight.dtype == "int8" for weight in loaded.weights) == 4
    for name, rows in loaded(x).items():
        assert_same_bits(rows, model(x)[name])
    graph = tf.function(loaded).get_concrete_function(x).graph
    assert [op.type for op in graph.get_operations()].count("ResourceLookUpMany") == 1


def test_an_int8_table_refuses_a_part_of_a_row(tmp_path):
    trainer, copy = (
        keras.Sequential([keras.Input([], dtype="int64"), Embedding(9, 20)]) for _ in "ab"
    )
    copy.layers[0].quantize("int8")
    tso.save_delta(
        trainer, tmp_path / "a.h5", slices=tso.select(trainer, {"embeddings": np.s_[:, :2]})
    )
    with pytest.raises(ValueError, match="a part of each row"):
        tso.load_delta(copy, tmp_path / "a.h5")


def test_a_table_that_cannot_be_quantized_stays_as_it_is():
    layer = DynamicEmbedding(4, 2, dtype="float16")
    layer.insert([1], [[1.0, 2.0]])
    for mode in ("int8", "int4"):
        with pytest.raises((ValueError, NotImplementedError), match=f"int8.* (float16|'{mode}')"):
            layer.quantize(mode)
    assert layer([1]).numpy().tolist() == [[1, 2]]


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.table, self.second, self.first = (
            DynamicEmbedding(5, 2),
            *map(keras.layers.Dense, (2, 2)),
        )

    def call(self, keys, training=False):
        return self.second(self.first(self.table(keys, training=training)))


@pytest.mark.parametrize("kind", ["subclassed", "with its optimizer"])
def test_the_export_of_a_model_that_has_trained_takes_deltas(kind, tmp_path):
    model, spec, keys = Subclassed(), tf.TensorSpec([None], tf.int64), np.array([3, 4])
    if kind != "subclassed":
        model = keras.Sequential([keras.Input([], dtype="int64"), *model.layers])
    model.compile(tso.optimizers.Adam(0.1, track_changes=True), "mse")
    model.train_on_batch(keys, np.ones((2, 2)))
    if kind == "subclassed":
        model.export(str(tmp_path / "export"), input_signature=[spec], verbose=False)
    else:
        model.serve = tf.function(lambda keys: model(keys), input_signature=[spec])
        tf.saved_model.save(model, str(tmp_path / "export"), model.serve)
    served = tf.saved_model.load(str(tmp_path / "export"))
    model.train_on_batch(keys + 1, np.ones((2, 2)))
    tso.save_delta(model, tmp_path / "1.h5")
    tso.load_delta(served, tmp_path / "1.h5")
    assert_close(served.serve(keys + 1), model(keys + 1))


def test_a_removed_key_leaves_an_int8_copy_and_an_old_delta_does_not_bring_it_back(tmp_path):
    def copy_of(model):
        copy = keras.models.clone_model(model)
        copy.set_weights(model.get_weights())
        copy.layers[0].quantize("int8")
        return copy

    layer = DynamicEmbedding(4, 2)
    model = keras.Sequential([keras.Input([], dtype="int64"), layer])
    model.compile(tso.optimizers.SGD(track_changes=True))
    layer.insert([1, 2], np.ones((2, 2)))
    early = copy_of(model)
    layer.remove([1])  # Before the optimizer is built.
    tso.save_delta(model, tmp_path / "1.h5")
    tso.load_delta(early, tmp_path / "1.h5")
    assert early.layers[0].items()[0].tolist() == [2]
    layer.insert([2], np.ones((1, 2)))
    layer.remove([2])
    with pytest.raises(ValueError, match="keys are newer"):
        tso.load_delta(copy_of(model), tmp_path / "1.h5")
