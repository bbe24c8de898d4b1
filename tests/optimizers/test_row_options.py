"""Stochastic rounding, and bias correction by row."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import assert_close, assert_same_bits, random

import tf_sparse_ops as tso


def rows(ids, values):
    return tf.IndexedSlices(tf.constant(values), tf.constant(ids))


@pytest.mark.parametrize("dtype", [tf.bfloat16, tf.float16], ids=lambda dtype: dtype.name)
@pytest.mark.parametrize(("rounding", "mean"), [("stochastic", 0.905), ("nearest", 1)])
def test_small_steps_add_up_only_under_stochastic_rounding(device, dtype, rounding, mean):
    weights = tf.Variable(tf.ones([10_000], dtype))
    optimizer = tso.optimizers.AdamW(1e-3, 0.1, rounding=rounding)
    optimizer.build([weights])

    @tf.function
    def train():
        for _ in tf.range(1000):
            optimizer.apply([tf.zeros([10_000], dtype)], [weights])

    train()
    assert abs(weights.numpy().astype(float).mean() - mean) < 1e-3


@pytest.mark.parametrize("dtype", [tf.bfloat16, tf.float16], ids=lambda dtype: dtype.name)
@pytest.mark.parametrize("value", [1.003, -1.003, 0.9999, 3.3e-6, -1e-8, 0.0, 2.0, np.inf, np.nan])
def test_a_value_goes_to_a_neighbour_with_the_right_mean(device, dtype, value):
    weights = tf.Variable(tf.zeros([40_000], dtype))
    tso.optimizers.SGD(1.0, rounding="stochastic").apply([tf.fill([40_000], -value)], [weights])
    found = np.unique(weights.numpy().astype(float))
    if len(found) == 1:
        np.testing.assert_equal(found[0], value)
        return
    patterns = found.astype(dtype.as_numpy_dtype).view(np.uint16).astype(int) & 0x7FFF
    assert (len(found), abs(patterns[0] - patterns[1])) == (2, 1)
    assert abs(weights.numpy().astype(float).mean() - value) < np.ptp(found) / 100


@pytest.mark.parametrize("dtype", [tf.bfloat16, tf.float16], ids=lambda dtype: dtype.name)
def test_the_random_bits_depend_only_on_seed_step_variable_and_element(dtype, xla_backend):
    gradient = random((6, 24)) / 1024

    def trained(keys=(...,), seed=1, sparse=False, wrap=lambda step: step):
        tables = [tf.Variable(tf.ones([6, 24], dtype)) for _ in range(2)]
        optimizers = [tso.optimizers.SGD(1.0, rounding="stochastic", seed=seed) for _ in keys]
        for key, optimizer in zip(keys, optimizers, strict=True):
            views = [tso.SliceVariable(table, key) for table in tables]
            given = rows(range(5, -1, -1), gradient[key][::-1]) if sparse else gradient[key]
            optimizer.build(views)
            step = wrap(lambda o=optimizer, g=given, v=views: o.apply([g] * 2, v))
            step(), step()
        return np.stack([table.numpy() for table in tables])

    expected = trained()
    assert_same_bits(trained([np.s_[:, 8:], np.s_[:, :8:2], np.s_[:, [7, 1, 5, 3]]]), expected)
    assert_same_bits(trained(sparse=True), expected)
    assert_same_bits(trained(wrap=lambda step: tf.function(step, jit_compile=True)), expected)
    assert (expected[0] != expected[1]).any()
    assert (trained(seed=2) != expected).any()


def test_an_exact_16_bit_table_decays_under_stochastic_rounding():
    layer = tso.layers.Embedding(400, 16, embeddings_initializer="ones", dtype="bfloat16")
    model = keras.Sequential([keras.Input([1], dtype="int32"), layer])
    optimizer = tso.optimizers.AdamW(1e-3, 0.02, sparse_mode="exact", rounding="stochastic")
    model.compile(optimizer, "mse", jit_compile=False, steps_per_execution=100)
    model.fit(np.zeros((1000, 1)), np.ones((1000, 1, 16)), batch_size=1, verbose=0)
    assert abs(model.get_weights()[0][1:].astype(float).mean() - np.exp(-0.02)) < 1e-3


def test_explain_points_to_stochastic_rounding_and_a_file_keeps_it(tmp_path):
    def compiled(**options):
        model = keras.Sequential([keras.Input([2]), keras.layers.Dense(2, dtype="bfloat16")])
        model.compile(tso.optimizers.Adam(**options), "mse")
        return model

    x = np.ones((1, 2), np.float32)
    assert 'rounding="stochastic"' in str(tso.explain(compiled(rounding="nearest"), x, x))
    model = compiled(rounding="stochastic", seed=5, bias_correction="per_row")
    assert "rounding" not in str(tso.explain(model, x, x))
    model.train_on_batch(x, x)
    model.save(tmp_path / "m.keras")
    loaded = keras.models.load_model(tmp_path / "m.keras")
    for one in (model, loaded):
        one.fit(np.ones((20, 2)), np.ones((20, 2)), batch_size=1, verbose=0)
    assert_same_bits(loaded.get_weights()[0], model.get_weights()[0])


@pytest.mark.parametrize(("correction", "moved"), [("per_row", 0.1), ("global", 0.316)])
def test_a_row_that_is_first_seen_late(device, run, correction, moved):
    table, optimizer = (
        tf.Variable(tf.zeros([2, 1])),
        tso.optimizers.Adam(0.1, bias_correction=correction),
    )
    optimizer.build([table])
    optimizer.iterations.assign(10_000)
    run(lambda: optimizer.apply([rows([1], [[1.0]])], [table]))()
    assert_close(table, [[0], [-moved]], 1e-3)


def test_each_row_trains_as_under_an_adam_of_its_own(xla_backend):
    before, batches = random((3, 9)), [[0], [0, 2, 0], [2, 1], [0, 1]]
    table, optimizer = (
        tf.Variable(before),
        tso.optimizers.AdamW(0.1, 0.5, bias_correction="per_row"),
    )
    own = [(tf.Variable(row), keras.optimizers.AdamW(0.1, 0.5)) for row in before]
    optimizer.build([table])
    step = tf.function(lambda gradient: optimizer.apply([gradient], [table]), jit_compile=True)
    for seed, ids in enumerate(batches):
        values = random((len(ids), 9), seed)
        step(rows(ids, values))
        for i in set(ids):
            own[i][1].apply([tf.constant(values[np.equal(ids, i)].sum(0))], [own[i][0]])
    assert_close(table, [row for row, _ in own], 1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rounding": "up"}, "rounding = 'up'"),
        ({"bias_correction": "row"}, "bias_correction = 'row'"),
        ({"bias_correction": "per_row", "sparse_mode": "exact"}, "needs sparse_mode"),
        ({"bias_correction": "per_row", "amsgrad": True}, "no amsgrad"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        tso.optimizers.Adam(**options)
