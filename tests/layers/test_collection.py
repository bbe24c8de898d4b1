"""`EmbeddingCollection` gives each feature what NumPy gives, with one lookup call for all."""

import types

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import assert_close, assert_same_bits, random, transfer

import tf_sparse_ops as tso
from tf_sparse_ops.layers import DynamicEmbedding, Embedding, EmbeddingBag, EmbeddingCollection

TABLE = random((7, 3))
IDS = {
    "single": np.array([[1, -1], [0, 3]]),
    "padded": np.array([[2, 0, 6], [0, 0, 0]], np.int32),
    "shared": np.array([5, 2]),
    "ragged": tf.ragged.constant([[4, 4, 1], [6]]),
    "keyed": np.array([[10**15, 0], [-3, 10**15]]),
}
WEIGHTS = {"ragged": tf.ragged.constant([[1.0, 2.0, 2.0], [-0.5]])}
# What each table's rows count for in each result. The keys get their rows as they come.
SHARES = {
    "single": np.eye(7)[IDS["single"]],
    "padded": np.array([[0, 0, 0.5, 0, 0, 0, 0.5], [0] * 7]),
    "shared": np.eye(7)[IDS["shared"]],
    "ragged": np.array([[0, 2 / 3, 0, 0, 1, 0, 0], [0, 0, 0, 0, 0, 0, -1]]),
    "keyed": np.array([[1, 0, 0, 0, 0, 0, 0], [0.5, 0.5, 0, 0, 0, 0, 0]]),
}


def collection(order=1):
    padded = EmbeddingBag(7, 3, "mean", mask_zero=True, shards=2, weights=TABLE)
    keyed = DynamicEmbedding(7, 3, combiner="mean", mask_zero=True)
    keyed.insert([10**15, -3], TABLE[:2])
    features = {
        "single": Embedding(7, 3, weights=TABLE),
        "padded": padded,
        "shared": padded,
        "ragged": EmbeddingBag(7, 3, "sqrtn", weights=TABLE),
        "keyed": keyed,
    }
    return EmbeddingCollection(dict(list(features.items())[::order]), name="tables")


def table_of(layer):
    return np.concatenate([weight.numpy() for weight in layer.trainable_weights])


def stepper(layer, optimizer, look_up=None):
    def step(ids, weights=None):
        with tf.GradientTape() as tape:
            rows = (look_up or layer)(ids, weights, training=True)
            loss = tf.add_n([tf.reduce_sum(x**2) / 2 for x in rows.values()])
        optimizer.apply(tape.gradient(loss, layer.trainable_weights), layer.trainable_weights)
        return rows

    layer.build()
    return step


@pytest.mark.parametrize("mode", ["eager", "function", "xla", "a tape around a function"])
def test_results_and_a_step_equal_numpys(cpu, mode):
    layer = collection()
    before = {name: table_of(table) for name, table in layer.features.items()}
    inner = tf.function(layer) if mode.startswith("a tape") else None
    step = stepper(layer, tso.optimizers.SGD(1.0), inner)
    if mode in ("function", "xla"):
        step = tf.function(step, jit_compile=mode == "xla")
    rows = step(IDS, WEIGHTS)
    after = {table: before[name].astype(np.float64) for name, table in layer.features.items()}
    for name, shares in SHARES.items():
        assert_close(rows[name], expected := shares @ before[name])
        after[layer.features[name]] -= shares.reshape(-1, 7).T @ expected.reshape(-1, 3)
    for table, expected in after.items():
        assert_close(table_of(table), expected)


def test_without_our_kernels_xla_gives_the_same(monkeypatch):
    monkeypatch.setenv("TSO_XLA_KERNELS", "none")
    layer = collection()
    rows = tf.function(layer, jit_compile=True)(IDS, WEIGHTS)
    for name, shares in SHARES.items():
        assert_close(rows[name], shares @ table_of(layer.features[name]))


@pytest.mark.parametrize("xla", [False, True])
def test_all_tables_share_one_call_and_each_adds_few_ops(xla):
    def ops(count):
        layer = EmbeddingCollection(
            {str(i): EmbeddingBag(9, 4, mask_zero=True) for i in range(count)}
        )
        optimizer = tso.optimizers.RowwiseAdagrad()
        layer.build()
        optimizer.build(layer.trainable_weights)

        def step(ids, upstream):
            with tf.GradientTape() as tape:
                rows = list(layer(ids).values())
            weights = layer.trainable_weights
            optimizer.apply(tape.gradient(rows, weights, [upstream] * count), weights)

        ids = dict.fromkeys(layer.features, tf.TensorSpec([None, 5], tf.int64))
        traced = tf.function(step, jit_compile=xla).get_concrete_function(
            ids, tf.TensorSpec([None, 4])
        )
        return [
            op.type
            for op in traced.graph.get_operations()
            if op.type not in ("Const", "Placeholder")
        ]

    few, many = ops(2), ops(12)
    call = "XlaCallModule" if xla else "ResourceLookUpMany"
    assert 0 < few.count(call) == many.count(call)
    assert len(many) - len(few) <= 10 * (14 if xla else 1)  # Under XLA, variables are read and set.


def test_features_that_share_a_full_table_do_not_evict_each_others_keys(cpu, run):
    table = DynamicEmbedding(3, 1, evict="lru", embeddings_initializer="ones")
    layer = EmbeddingCollection({"a": table, "b": table})
    for key in (1, 2, 3):
        table.insert([key], [[10.0 * key]])
    rows = run(stepper(layer, tso.optimizers.SGD(0.0)))(
        {"a": tf.constant([4]), "b": tf.constant([[1]])}
    )
    assert (rows["a"].numpy().tolist(), rows["b"].numpy().tolist()) == ([[1]], [[[10]]])
    assert sorted(table.items()[0]) == [1, 3, 4]


def test_a_bad_id_names_its_feature_and_nothing_is_written(cpu, run):
    layer = EmbeddingCollection(
        {"good": Embedding(7, 3, weights=TABLE), "my bad": EmbeddingBag(5, 3)}
    )
    step = run(stepper(layer, optimizer := tso.optimizers.Adam()))
    with pytest.raises(tf.errors.OpError, match=r"\[1\] = 5 is not in \[0, 5\).*for my_bad"):
        step({"good": tf.constant([1]), "my bad": tf.constant([[0, 5]])})
    assert_same_bits(table_of(layer.features["good"]), TABLE)
    assert int(optimizer.iterations) == 0


def test_a_feature_that_the_loss_does_not_use_has_no_gradient():
    layer = EmbeddingCollection({name: EmbeddingBag(7, 3) for name in "ab"})
    with tf.GradientTape() as tape:
        loss = layer({"a": [[1]], "b": [[2]]})["a"]
    assert [grad is None for grad in tape.gradient(loss, layer.trainable_weights)] == [False, True]


def model_of(layer, **options):
    inputs = {
        name: keras.Input(IDS[name].shape[1:], dtype="int64")
        for name in ("keyed", "padded", "shared")
    }
    rows = layer(inputs)
    model = keras.Model(inputs, keras.layers.Add()([rows[name] for name in inputs]))
    model.compile(tso.optimizers.Adam(0.1), "mse", **options)
    return model


def fit(model):
    x = {name: np.concatenate([IDS[name], IDS[name][:1]]) for name in model.input}
    model.fit(x, random((3, 3)), batch_size=2, shuffle=False, verbose=0)
    return model.predict(x, verbose=0)


def test_fit_under_xla_with_a_shorter_last_batch(cpu):
    assert_close(*(fit(model_of(collection(), jit_compile=xla)) for xla in (True, False)))


@pytest.mark.parametrize("route", ["keras", "weights", "checkpoint"])
def test_training_resumes_whatever_the_order_of_the_features(route, tmp_path):
    model = model_of(collection(), run_eagerly=True)
    fit(model)
    loaded = transfer(model, model_of(collection(order=-1), run_eagerly=True), route, tmp_path)
    features = loaded.get_layer("tables").features
    assert features["padded"] is features["shared"]
    assert_same_bits(fit(loaded), fit(model))


def test_a_mask_reaches_the_next_layer():
    features = {"a": Embedding(7, 3, mask_zero=True), "b": DynamicEmbedding(7, 3, mask_zero=True)}
    inputs = {name: keras.Input([2], dtype="int64") for name in "abc"}
    rows = EmbeddingCollection(features | {"c": EmbeddingBag(7, 3)})(inputs)
    features["a"].set_weights([TABLE]), features["b"].insert([4], TABLE[4:5])
    model = keras.Model(
        inputs, [keras.layers.GlobalAveragePooling1D()(rows[name]) for name in "ab"]
    )
    for mean in model(dict.fromkeys("abc", np.array([[4, 0]]))):
        assert_close(mean, TABLE[4:5])


def test_ragged_inputs_turn_off_xla_which_would_compile_for_each_batch():
    ids = keras.Input([None], dtype="int64", ragged=True)
    model = keras.Model(ids, EmbeddingCollection({"a": EmbeddingBag(7, 3)})({"a": ids}))
    with pytest.warns(UserWarning, match="jit_compile=False"):
        model.compile(jit_compile=True)
    assert model.jit_compile is False


class Pooling(keras.Model):
    """Notes for each trace whether it is for XLA. With `pads`, it takes ids that end in zeros."""

    def __init__(self, pads=False):
        super().__init__()
        self.tables, self.pads = EmbeddingCollection({"a": EmbeddingBag(7, 3, weights=TABLE)}), pads
        self.compile(tso.optimizers.SGD(0.5), "mse", jit_compile=True)
        vars(self)["traces"] = []

    def call(self, ids):
        self.traces.append(tf.__internal__.get_enclosing_xla_context() is not None)
        bags = tf.RaggedTensor.from_tensor(ids, padding=0) if self.pads else ids
        return self.tables({"a": bags})["a"]


@pytest.mark.parametrize("method", ["fit", "predict"])
def test_a_subclassed_model_leaves_xla_after_its_first_ragged_batch(cpu, method):
    ids, targets = tf.ragged.constant([[1], [2, 3], [4, 5, 6], [1, 1, 2, 2]]), np.ones((4, 3))
    batches = tf.data.Dataset.from_tensor_slices((ids, targets)).batch(1)
    model, eager = Pooling(), Pooling()
    eager.compile(tso.optimizers.SGD(0.5), "mse", run_eagerly=True)
    with pytest.warns(UserWarning, match="jit_compile=False"):
        getattr(model, method)(batches, verbose=0)
    assert model.traces[-1] is False
    getattr(eager, method)(batches, verbose=0)
    assert_close(model.predict(batches, verbose=0), eager(ids))


def test_bags_that_become_ragged_inside_the_step_stay_under_xla(cpu):
    model = Pooling(pads=True)
    model.fit(np.array([[1, 0], [2, 3]]), np.ones((2, 3)), verbose=0)
    assert model.jit_compile


def test_the_configs_of_keras_rs_make_the_same_tables():
    def table(name):
        fields = {"vocabulary_size": 7, "embedding_dim": 3, "combiner": "sum"}
        return types.SimpleNamespace(
            name=name, initializer=keras.initializers.Constant(TABLE), **fields
        )

    def feature(table, given, result):
        return types.SimpleNamespace(table=table, input_shape=given, output_shape=result)

    items, words = table("items"), table("words")
    configs = {
        "item": feature(items, (1,), (1, 3)),
        "history": feature(items, (1, 2), (1, 3)),
        "title": feature(words, (1, 2), (1, 2, 3)),
    }
    layer = EmbeddingCollection.from_feature_configs(configs)
    rows = layer({"item": [1], "history": [[1, 2]], "title": [[3, 4]]})
    assert [weight.path.split("/")[-2] for weight in layer.weights] == ["items", "words"]
    assert_close(rows["item"], TABLE[[1]])
    assert_close(rows["history"], TABLE[[1]] + TABLE[[2]])
    assert_close(rows["title"], TABLE[None, [3, 4]])
    with pytest.raises(ValueError, match="pooled and others that are not"):
        EmbeddingCollection.from_feature_configs(
            configs | {"title": feature(items, (1, 2), (1, 2, 3))}
        )


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: EmbeddingCollection({}), "at least one layer"),
        (lambda: EmbeddingCollection({1: Embedding(2, 2)}), "must be a string"),
        (
            lambda: EmbeddingCollection({"a": keras.layers.Embedding(2, 2)}),
            "'a' needs an Embedding",
        ),
        (
            lambda: EmbeddingCollection({"a": Embedding(2, 2, activity_regularizer="l2")}),
            "by itself",
        ),
        (lambda: collection()([1]), "takes dicts"),
        (lambda: collection()({"typo": [1]}), "no feature 'typo'"),
        (lambda: collection()({"shared": [1]}, WEIGHTS), "weights for 'ragged', but no ids"),
        (lambda: collection()({"single": [1]}, {"single": [1.0]}), "'single': Weights .* combiner"),
        (lambda: collection()({"shared": ["cat"]}), "'shared': Ids must be numbers"),
    ],
)
def test_what_cannot_work_is_refused(misuse, message):
    with pytest.raises((TypeError, ValueError), match=message):
        misuse()


def test_a_model_of_tf_keras_is_refused():
    tf_keras = pytest.importorskip("tf_keras")

    class Tower(tf_keras.Model):
        def call(self, ids):
            return EmbeddingBag(7, 3)(ids)

    for misuse in (
        lambda: Tower()(tf.constant([[1]])),
        lambda: Embedding(7, 3)(tf_keras.Input([1])),
    ):
        with pytest.raises(TypeError, match="layer of Keras 3"):
            misuse()


@pytest.mark.parametrize("route", ["weights", "checkpoint"])
def test_a_new_feature_does_not_make_tables_change_places(route, tmp_path):
    def make(**more):
        features = {"b": EmbeddingBag(7, 3), "c": EmbeddingBag(7, 3)}
        layer = EmbeddingCollection(
            features | {name: features[like] for name, like in more.items()}
        )
        inputs = {name: keras.Input([], dtype="int64") for name in features}
        return keras.Model(inputs, layer(inputs)), features

    (old, saved), (new, loaded) = make(), make(a="c")
    if route == "weights":
        with pytest.raises(ValueError, match="would go to other features"):
            transfer(old, new, route, tmp_path)
        new, loaded = make(d="b")
    transfer(old, new, route, tmp_path)
    for name in "bc":
        assert_same_bits(table_of(loaded[name]), table_of(saved[name]))


@pytest.mark.parametrize("second", ["in another collection", "alone"])
def test_a_layer_with_two_uses_is_still_one_after_a_load(second, tmp_path):
    layer, ids = EmbeddingBag(7, 3, "sum", weights=TABLE), keras.Input([2], dtype="int64")

    def collected(name):
        return EmbeddingCollection({name: layer})({name: ids})[name]

    model = keras.Model(ids, [collected("a"), layer(ids) if second == "alone" else collected("b")])
    loaded = transfer(model, None, "keras", tmp_path)
    assert len(loaded.weights) == 1
    for rows in loaded(np.array([[1, 4]])):
        assert_close(rows, [TABLE[1] + TABLE[4]])
