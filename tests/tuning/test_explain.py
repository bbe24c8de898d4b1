"""`explain` and `CostWarning` name hidden work, and `sparse_gradient` and freezing avoid some."""

import warnings

import costs
import keras
import numpy as np
import pytest
import tensorflow as tf
from support import assert_close, assert_same_bits, random

import tf_sparse_ops as tso
from tf_sparse_ops.optimizers import SliceOptimizer

IDS, ROWS = np.array([[1, 2]]), 2**18
TARGETS = np.ones((1, 2, 4), np.float32)


def table_model(cls=keras.layers.Embedding, optimizer=tso.optimizers.Adam, **options):
    model = keras.Sequential([keras.Input([2], dtype="int32"), cls(ROWS, 4, **options)])
    model.compile(optimizer(), "mse", jit_compile=False)
    return model


def looked_up(model):
    tf.nn.embedding_lookup(model.weights[0].value, [0])
    return model


def with_slice(model, key, **options):
    view = tso.SliceVariable(model.weights[0], key, **options)
    model.compile(SliceOptimizer(tso.optimizers.Adam(), [view]), "mse", jit_compile=False)
    return model


COSTLY = {
    "regularizer": lambda: table_model(embeddings_regularizer="l2"),
    "Mixed precision": lambda: table_model(dtype="mixed_bfloat16"),
    "embedding_lookup": lambda: looked_up(table_model()),
    "sparse_gradient=True": lambda: with_slice(table_model(), ...),
}
CHEAP = {
    "stock": table_model,
    "cast": lambda: table_model(tso.layers.Embedding, dtype="mixed_bfloat16"),
    "looked_up": lambda: looked_up(table_model(tso.layers.Embedding)),
    "small_slice": lambda: with_slice(table_model(embeddings_regularizer="l2"), np.s_[:4]),
    "sparse_slice": lambda: with_slice(table_model(), ..., sparse_gradient=True),
}


def cost_warnings(model, x=IDS, y=TARGETS):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            model.train_on_batch(x, y)
            model.make_train_function(force=True)
    return [str(w.message) for w in caught if w.category is tso.CostWarning]


@pytest.mark.parametrize("cause", COSTLY)
def test_hidden_work_is_explained_and_warned_of_once(cause):
    model = COSTLY[cause]()
    (report,) = tso.explain(model, IDS, TARGETS)
    (warning,) = cost_warnings(model)
    assert [cause in text for text in (*report.notes, warning)] == [True, True]
    assert f"{ROWS} x 4 elements of {model.weights[0].path}" in warning


@pytest.mark.parametrize("name", CHEAP)
def test_a_cheap_step_gets_neither(name):
    model = CHEAP[name]()
    assert (tso.explain(model, IDS, TARGETS).weights[0].notes, cost_warnings(model)) == ((), [])


@pytest.mark.parametrize(
    ("cause", "wrap", "eager"),
    [("eager tape", lambda x: x, True), ("LossScale", keras.optimizers.LossScaleOptimizer, False)],
)
def test_a_whole_gradient_for_a_small_slice_is_warned_of(cause, wrap, eager):
    model = keras.Sequential([keras.Input([1024]), keras.layers.Dense(1024)])
    optimizer = SliceOptimizer(tso.optimizers.SGD(), [tso.SliceVariable(model.weights[0], 3)])
    model.compile(wrap(optimizer), "mse", run_eagerly=eager, jit_compile=False)
    (warning,) = cost_warnings(model, *[np.ones((1, 1024), np.float32)] * 2)
    assert cause in warning


def test_the_report_is_right_and_changes_nothing():
    layers = [keras.layers.Embedding(9, 4), keras.layers.BatchNormalization(), keras.layers.LSTM(3)]
    model = keras.Sequential([keras.Input([2], dtype="int32"), *layers, keras.layers.Dense(5)])
    table, recurrent, kernel = layers[0].embeddings, layers[2].weights[1], model.weights[-2]
    slices = [tso.SliceVariable(table, np.s_[1:], sparse_gradient=True)]
    slices += [tso.SliceVariable(weight, np.s_[:, :1]) for weight in (recurrent, kernel)]
    model.compile(SliceOptimizer(tso.optimizers.Adam(), slices, others="freeze"), "mse")
    before = model.get_weights()
    report = tso.explain(model, tf.data.Dataset.from_tensors((IDS, np.ones((1, 5), np.float32))))
    assert not model.optimizer.built
    for actual, expected in zip(model.get_weights(), before, strict=True):
        assert_same_bits(actual, expected)
    assert [(w.trained, w.gradient, w.update) for w in report if w.trained] == [
        (32, "rows", "fused, lazy"),
        (3, "dense", "fused"),
        (3, "part", "fused"),
    ]
    assert "loop" in report[recurrent.path].notes[0]
    assert f"{recurrent.path}: Its gradient is summed in a loop" in str(report)
    model.optimizer.build(model.trainable_weights)
    slots = model.optimizer.variables[2:]
    assert sum(w.state_bytes for w in report) == sum(slot.numpy().nbytes for slot in slots)


def test_explain_needs_a_compiled_model():
    with pytest.raises(ValueError, match="built and compiled"):
        tso.explain(keras.Sequential([keras.Input([1]), keras.layers.Dense(1)]), np.ones((1, 1)))


def test_frozen_weights_stay_and_the_choice_survives_saving(tmp_path):
    model = keras.Sequential([keras.Input([3]), keras.layers.Dense(3), keras.layers.Dense(3)])
    view, x = tso.SliceVariable(model.weights[2], np.s_[1:], sparse_gradient=True), random((4, 3))
    model.compile(SliceOptimizer(tso.optimizers.AdamW(0.1, 0.5), [view], others="freeze"), "mse")
    before = model.get_weights()
    model.train_on_batch(x, x)
    model.save(tmp_path / "m.keras")
    loaded = keras.models.load_model(tmp_path / "m.keras")
    loaded.train_on_batch(x, x)
    changed = [(a != b).sum() for a, b in zip(loaded.get_weights(), before, strict=True)]
    assert (changed, len(loaded.optimizer.variables)) == ([0, 0, 6, 0], 4)
    assert loaded.optimizer.get_config()["slices"][0]["sparse_gradient"]
    with pytest.raises(ValueError, match="others = 'frozen'"):
        SliceOptimizer("adam", [view], others="frozen")


def mean_square_step(table, view, optimizer, through_slice=False):
    def step(ids):
        with tf.GradientTape() as tape:
            rows = tf.gather(view, ids[1:] - 1) if through_slice else tf.gather(table, ids)
            loss = tf.reduce_mean(rows**2)
        optimizer.apply([tape.gradient(loss, view)], [view])

    optimizer.build([view])
    return step


@pytest.mark.parametrize("through_slice", [False, True])
@pytest.mark.parametrize("key", [np.s_[1:], [1, 2, 4]], ids=str)
def test_a_sparse_gradient_stays_lazy_on_a_slice(run, key, through_slice):
    table = tf.Variable(tf.ones([5, 2]))
    view = tso.SliceVariable(table, key, sparse_gradient=True)
    step = run(mean_square_step(table, view, tso.optimizers.Adam(0.1), through_slice))
    step(tf.constant([0, 1])), step(tf.constant([0, 2]))
    assert_close(table[:2], [[1, 1], [0.9, 0.9]], 1e-4)
    assert table[2, 0] < 1


@pytest.mark.parametrize(
    "key", [np.s_[::-2, 1:], np.s_[[4, 0, 2], ::2], np.s_[1:, [2, 0]]], ids=str
)
def test_a_sparse_gradient_equals_the_dense_one(run, key):
    table, ids = tf.Variable(random((5, 3))), tf.constant([4, 1, 4, 2])
    views = [tso.SliceVariable(table, key, sparse_gradient=sparse) for sparse in (True, False)]

    def gradients():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.gather(table, ids) ** 3)
        sparse, dense = tape.gradient(loss, views)
        assert isinstance(sparse, tf.IndexedSlices)
        return tf.convert_to_tensor(sparse), dense

    assert_close(*run(gradients)())


def test_in_exact_mode_a_sparse_slice_trains_as_under_dense_adam():
    def trained(sparse, optimizer):
        table = tf.Variable(tf.ones([5, 2]))
        step = mean_square_step(
            table, tso.SliceVariable(table, np.s_[1:], sparse_gradient=sparse), optimizer
        )
        step(tf.constant([0, 1])), step(tf.constant([0, 2]))
        return table

    exact = tso.optimizers.Adam(0.1, sparse_mode="exact")
    assert_close(trained(True, exact), trained(False, keras.optimizers.Adam(0.1)))


@pytest.mark.parametrize(("sparse", "largest"), [(True, 4), (False, 9998)])
def test_a_sparse_step_on_a_slice_costs_its_rows(sparse, largest):
    table = tf.Variable(tf.ones([5000, 2]))
    view = tso.SliceVariable(table, np.s_[1:], sparse_gradient=sparse)
    step = tf.function(mean_square_step(table, view, tso.optimizers.Adam()))
    assert costs.largest_output(step, tf.constant([0, 1])) == largest


@pytest.mark.parametrize(
    "key", [3, np.s_[[0, 1], [1, 0]], np.s_[None, :], np.s_[[[0], [1]]]], ids=str
)
def test_a_sparse_gradient_needs_rows(key):
    with pytest.raises(ValueError, match="first axis is rows"):
        tso.SliceVariable(tf.Variable(tf.ones([5, 2])), key, sparse_gradient=True)


def test_the_report_counts_all_state():
    model = keras.Sequential([keras.Input([], dtype="int32"), tso.layers.Embedding(100_000, 2)])
    model.compile(tso.optimizers.SGD(0.1, track_changes=True), "mse")
    report = tso.explain(model, np.array([1]), np.ones((1, 2)))
    model.train_on_batch(np.array([1]), np.ones((1, 2)))
    held = sum(np.asarray(variable).nbytes for variable in model.optimizer.variables)
    assert 0.99 * held < report[model.weights[0].path].state_bytes <= held


@pytest.mark.skipif(not hasattr(keras.optimizers, "MultiOptimizer"), reason="an older Keras")
def test_a_multi_optimizer_is_explained_weight_by_weight():
    layers = [tso.layers.Embedding(8, 2), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input([], dtype="int32"), *layers])
    part = tso.optimizers.SliceOptimizer("sgd", [tso.SliceVariable(model.weights[0], np.s_[4:])])
    rest = tso.optimizers.Adam()
    choose = lambda weight: part if "embeddings" in weight.path else rest
    model.compile(keras.optimizers.MultiOptimizer(choose), "mse")
    model.train_on_batch(np.array([5]), np.ones((1, 1)))
    report = tso.explain(model, np.array([5]), np.ones((1, 1)))
    lines = [(one.trained, one.update) for one in report]
    assert lines == [(8, "stock ops"), (2, "fused"), (1, "fused")]
