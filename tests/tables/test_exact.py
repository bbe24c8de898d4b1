"""Exact sparse Adam against dense Adam."""

import costs
import keras
import numpy as np
import pytest
import support
import tensorflow as tf
from dense_adam import DenseAdamW, batches, dense_adamw, distance, embedding, stepper, train
from processes import run_python
from support import assert_close, assert_same_bits, random

import tf_sparse_ops as tso
from tf_sparse_ops._tables.history_basis import basis
from tf_sparse_ops._tables.table import table_of


@pytest.mark.parametrize("xla", [False, True])
def test_2000_steps_with_a_schedule_and_decay(device, xla):
    before, data = random((3000, 8)), batches(2000, 3000, 8, 32)
    schedule = keras.optimizers.schedules.CosineDecay(0.01, 2000)
    layer, optimizer = embedding(before), tso.optimizers.AdamW(schedule, 0.05, sparse_mode="exact")
    train(tf.function(stepper(layer, optimizer), jit_compile=xla), data)
    rates = 0.005 * (1 + np.cos(np.pi * np.arange(2000) / 2000))
    assert (
        distance(layer.get_weights()[0], dense_adamw(before, data, rates, weight_decay=0.05)) < 1e-5
    )


@pytest.mark.parametrize(
    "options",
    [
        *(
            {"beta_1": a, "beta_2": b}
            for a, b in [(0.9, 0.95), (0.9, 0.98), (0.99, 0.999), (0.95, 0.9), (0.0, 0.5)]
        ),
        {"beta_1": 0.5, "beta_2": 0.0, "epsilon": 1.0},
        {"epsilon": 0.1},
        {"epsilon": 1e-12},
    ],
    ids=str,
)
def test_any_betas_and_epsilon(device, options):
    before, data = random((2000, 3), dtype=np.float64), batches(400, 2000, 3, dtype=np.float64)
    layer = embedding(before)
    optimizer = tso.optimizers.AdamW(2**-7, 0.25, sparse_mode="exact", **options)
    train(tf.function(stepper(layer, optimizer)), data)
    expected = dense_adamw(before, data, [2**-7] * 400, weight_decay=0.25, **options)
    assert distance(layer.embeddings.numpy(), expected) < 1e-6


@pytest.mark.parametrize(("mode", "expected"), [("lazy", 1), ("exact", 0.857375)])
def test_a_row_that_no_batch_names(device, run, mode, expected):
    layer = embedding(np.ones((200, 1), np.float32))
    step = run(stepper(layer, tso.optimizers.AdamW(0.1, 0.5, sparse_mode=mode)))
    train(step, [([0], [[0.0]])] * 3)
    assert_close(run(layer)(tf.constant([150])), [[expected]], 1e-6)
    assert_close(layer.get_weights()[0][1:], np.full((199, 1), expected), 1e-6)


@support.in_turns(
    options=[{"global_clipnorm": 1.0}, {"clipvalue": 0.5}, {"gradient_accumulation_steps": 3}],
    run=["function", "eager", "xla"],
)
def test_options_match_keras_on_the_densified_gradient(device, run, options):
    before, data = random((200, 3)), batches(14, 200, 3)
    layer, stock = embedding(before), embedding(before, keras.layers.Embedding)
    train(run(stepper(layer, tso.optimizers.AdamW(0.1, 0.1, sparse_mode="exact", **options))), data)
    train(stepper(stock, keras.optimizers.AdamW(0.1, 0.1, **options), dense=True), data)
    assert_close(layer.embeddings.numpy(), stock.embeddings.numpy(), 1e-4)


IDS = np.random.default_rng(0).integers(0, 300, (48, 2))
EVERY_ID = np.arange(300).reshape(-1, 2)


def models(**options):
    """An exact model, and the same under dense Adam."""
    pairs = [
        (tso.layers.Embedding, tso.optimizers.AdamW(0.1, 0.1, sparse_mode="exact")),
        (keras.layers.Embedding, DenseAdamW(0.1, 0.1)),
    ]
    for layer, optimizer in pairs:
        head = keras.layers.Dense(1, kernel_initializer="ones")
        model = keras.Sequential(
            [keras.Input([2], dtype="int32"), embedding(random((300, 3)), layer), head]
        )
        model.compile(optimizer, "mse", **options)
        yield model


def through_file(model, path):
    if path.suffix == ".keras":
        model.save(path)
        return keras.models.load_model(path, compile=False).get_weights()[0]
    fresh = next(models())
    if path.suffix == ".h5":
        model.save_weights(path)
        fresh.load_weights(path)
    else:
        tf.train.Checkpoint(model=fresh).read(
            tf.train.Checkpoint(model=model).write(path)
        ).expect_partial()
    return fresh.get_weights()[0]


READERS = {
    "get_weights": lambda model, _: model.get_weights()[0],
    "tensor": lambda model, _: tf.convert_to_tensor(model.weights[0]),
    "function": lambda model, _: tf.function(lambda: model.weights[0] * 1)(),
    "xla": lambda model, _: tf.function(lambda: model.weights[0] * 1, jit_compile=True)(),
    "gather": lambda model, _: tf.gather(model.weights[0], EVERY_ID),
    "lookup": lambda model, _: tf.nn.embedding_lookup(model.weights[0], EVERY_ID),
    "slice": lambda model, _: tso.SliceVariable(model.weights[0], np.s_[::2]).numpy(),
    "predict": lambda model, _: model.predict(EVERY_ID, verbose=0),
    "evaluate": lambda model, _: model.evaluate(EVERY_ID, np.ones((150, 2, 1)), verbose=0),
    "slot": lambda model, _: model.optimizer.variables[2].numpy(),
    "keras": lambda model, folder: through_file(model, folder / "m.keras"),
    "h5": lambda model, folder: through_file(model, folder / "m.weights.h5"),
    "checkpoint": lambda model, folder: through_file(model, folder / "c"),
}


def trained(model):
    model.predict(IDS, verbose=0)  # This is traced before the optimizer is built.
    for batch in np.split(IDS, 6):
        model.train_on_batch(batch, np.ones((8, 2, 1)))
    return model


@pytest.fixture(scope="module")
def dense():
    _, model = models(jit_compile=False)
    return trained(model)


@pytest.mark.filterwarnings("ignore:Skipping variable loading")
@pytest.mark.parametrize("reader", READERS)
def test_nobody_sees_stale_rows(tmp_path, dense, reader):
    exact = trained(next(models(jit_compile=False)))
    expected = (
        dense.get_weights()[0]
        if reader in ("keras", "h5", "checkpoint")
        else READERS[reader](dense, None)
    )
    assert_close(READERS[reader](exact, tmp_path), expected, 1e-4)


@pytest.mark.parametrize("route", ["export", "saved_model"])
def test_an_export_is_current_and_needs_no_package(tmp_path, route):
    exact, dense = models(jit_compile=False)
    for model in (exact, dense):
        for batch in np.split(IDS, 6):
            model.train_on_batch(batch, np.ones((8, 2, 1)))
    if route == "export":
        exact.export(tmp_path / "m", verbose=False)
    else:
        module = tf.Module()
        module.model = exact
        module.serve = tf.function(exact, input_signature=[tf.TensorSpec([None, 2], tf.int32)])
        tf.saved_model.save(module, tmp_path / "m")
    run_python(
        "import sys, numpy as np, tensorflow as tf;"
        "loaded = tf.saved_model.load(sys.argv[1] + '/m');"
        "np.save(sys.argv[1] + '/y', loaded.serve(np.arange(300, dtype='int32').reshape(-1, 2)))",
        tmp_path,
    )
    assert_close(np.load(tmp_path / "y.npy"), dense(EVERY_ID), 1e-4)


@pytest.mark.parametrize("jit_compile", [False, True])
def test_fit_with_a_callback_that_changes_the_learning_rate(device, jit_compile):
    exact, dense = models(jit_compile=jit_compile)
    for model in (exact, dense):
        callbacks = [
            keras.callbacks.LearningRateScheduler(lambda epoch, _: [0.1, 0.0, 0.03][epoch])
        ]
        model.fit(IDS, np.ones((48, 2, 1)), 8, 3, verbose=0, shuffle=False, callbacks=callbacks)
    assert_close(tso._private.tf_names.stored(exact.weights[0]), dense.get_weights()[0], 1e-4)


def test_a_function_traced_before_the_optimizer_reads_current_rows(run):
    layer = embedding(np.ones((200, 1), np.float32))
    read = run(lambda: tf.reduce_max(layer.embeddings))
    assert_close(read(), 1)
    train(stepper(layer, tso.optimizers.AdamW(0.1, 0.5, sparse_mode="exact")), [([0], [[0.0]])] * 3)
    assert_close(read(), 0.857375, 1e-6)


def test_a_lazy_step_on_bags_traced_before_the_optimizer_starts_from_current_rows(run):
    layer, lazy = (
        tso.layers.EmbeddingBag(200, 1, weights=np.ones((200, 1))),
        tso.optimizers.SGD(0.5),
    )

    @run
    def step(ids):
        with tf.GradientTape() as tape:
            sums = layer(ids)
        lazy.apply(tape.gradient(sums, layer.weights), layer.weights)
        return sums

    step(tf.constant([[1]]))
    exact = tso.optimizers.AdamW(0.1, 0.5, sparse_mode="exact")
    train(stepper(layer, exact), [([[0]], [[0.0]])] * 3)
    assert_close(step(tf.constant([[199]])), [[0.95**3]], 1e-6)
    assert_close(layer.get_weights()[0][198:], [[0.95**3], [0.95**3 - 0.5]], 1e-6)


@pytest.mark.parametrize("layer", [tso.layers.Embedding, tso.layers.EmbeddingBag])
def test_every_example_of_a_vectorized_map_reads_current_rows(run, layer):
    layer = layer(2000, 1, weights=np.ones((2000, 1)))
    exact = tso.optimizers.AdamW(0.1, 0.5, sparse_mode="exact")
    train(stepper(layer, exact), [([0], [[0.0]])] * 3)
    rows = run(lambda ids: tf.vectorized_map(layer, ids))(tf.constant([[1500], [1600], [1700]]))
    assert_close(rows, np.full((3, 1, 1), 0.95**3), 1e-6)


@pytest.mark.parametrize("betas", [(0.9, 0.999), (0.9, 0.95), (0.99, 0.999)], ids=str)
def test_the_few_terms_stand_for_the_long_gaps_of_a_large_table(betas):
    fitted, roots = basis(*betas, 4000), np.logspace(-12, 3, 101)
    steps = np.arange(1, 4001)[:, None]
    expected = np.cumsum(betas[0] ** steps / (roots * betas[1] ** (steps / 2) + 1e-7), 0)
    actual = np.cumsum(fitted.weights @ (1 / (roots * fitted.ratios[:, None] + 1e-7)), 0)
    assert_close(actual / expected, np.ones((4000, 101)), 1e-7)


def test_assigning_the_table_discards_no_state_and_replays_none():
    before, data = random((200, 3)), batches(8, 200, 3)
    layer, stock = embedding(before), embedding(before, keras.layers.Embedding)
    for table, optimizer in [
        (layer, tso.optimizers.Adam(0.1, sparse_mode="exact")),
        (stock, DenseAdamW(0.1, 0.0)),
    ]:
        train(stepper(table, optimizer), data[:4])
        table.set_weights([random((200, 3), 5)])
        train(stepper(table, optimizer), data[4:])
    assert_close(layer.embeddings.numpy(), stock.embeddings.numpy(), 1e-4)


@support.in_turns(second=["exact", "lazy", "stock", "sliced"], run=support.MODES)
def test_another_optimizer_takes_over_from_the_present(run, second):
    def make(table, exact):
        if second == "sliced":
            return tso.optimizers.SliceOptimizer(
                tso.optimizers.SGD(0.1), [tso.SliceVariable(table, np.s_[:150])]
            )
        if second == "exact":
            return (
                tso.optimizers.AdamW(0.2, 0.5, sparse_mode="exact")
                if exact
                else DenseAdamW(0.2, 0.5)
            )
        return (tso.optimizers if second == "lazy" else keras.optimizers).SGD(0.1, weight_decay=0.5)

    before, data = random((200, 3)), batches(8, 200, 3)
    layer, stock = embedding(before), embedding(before, keras.layers.Embedding)
    for table, first in [
        (layer, tso.optimizers.AdamW(0.1, 0.5, sparse_mode="exact")),
        (stock, DenseAdamW(0.1, 0.5)),
    ]:
        train(stepper(table, first), data[:4])
        train(run(stepper(table, make(table.embeddings, table is layer))), data[4:])
    assert_close(layer.embeddings.numpy(), stock.embeddings.numpy(), 1e-4)


def test_a_step_holds_nothing_the_size_of_the_table_and_state_stays_bounded():
    layer, optimizer = embedding(random((40000, 4))), tso.optimizers.AdamW(sparse_mode="exact")
    step, data = tf.function(stepper(layer, optimizer)), batches(300, 40000, 4)
    train(step, data[:1])
    history = table_of(layer.embeddings).exact._clock.numpy().shape
    train(step, data)
    assert table_of(layer.embeddings).exact._clock.numpy().shape == history
    assert costs.largest_output(step, *map(tf.constant, data[0])) < 10000


def test_the_guard_sees_a_catch_up_of_the_whole_table_in_each_step():
    layer, optimizer = embedding(random((40000, 4))), tso.optimizers.AdamW(sparse_mode="exact")
    step, data = stepper(layer, optimizer), batches(2, 40000, 4)
    planted = tf.function(lambda *batch: (step(*batch), optimizer.finalize_variable_values()))
    train(planted, data)
    assert costs.largest_output(planted, *map(tf.constant, data[0])) >= 20000


@pytest.mark.parametrize("dtype", ["float32", "mixed_float16", "bfloat16"])
def test_the_layer_is_a_drop_in(device, run, dtype):
    ours, stock = (
        cls(7, 3, mask_zero=True, dtype=dtype, name="e")
        for cls in (tso.layers.Embedding, keras.layers.Embedding)
    )
    stock.build()
    ours.build()
    ours.set_weights(stock.get_weights())
    assert ours.get_config() == stock.get_config()
    for ids in ([[0, 6], [-1, 2]], 3, [1.0, 2.0], np.zeros((0, 2), int)):
        assert_same_bits(run(ours)(tf.constant(ids)), stock(tf.constant(ids)))
    assert ours(tf.constant([[0, 6]]))._keras_mask.numpy().tolist() == [[False, True]]
    assert (
        ours(tf.ragged.constant([[1], [2, 3]])).to_list()
        == stock(tf.ragged.constant([[1], [2, 3]])).to_list()
    )


@pytest.mark.parametrize("option", ["amsgrad", "use_ema"])
def test_options_that_cannot_stay_exact_are_refused(option):
    with pytest.raises(ValueError, match=rf"{option}.*lazy"):
        tso.optimizers.Adam(sparse_mode="exact", **{option: True})


@pytest.mark.parametrize(
    ("layer", "options", "message"),
    [
        (keras.layers.Embedding, {}, r"tf_sparse_ops\.layers\.Embedding"),
        (tso.layers.Embedding, {"embeddings_constraint": "non_neg"}, "constraint"),
        (tso.layers.Embedding, {"embeddings_regularizer": "l2"}, "regularizer"),
    ],
)
@pytest.mark.parametrize("eager", [False, True])
def test_tables_that_cannot_catch_up_are_refused(layer, options, message, eager):
    before = random((5, 2))
    model = keras.Sequential([embedding(before, layer, **options)])
    model.compile(tso.optimizers.Adam(sparse_mode="exact"), "mse", run_eagerly=eager)
    with pytest.raises(ValueError, match=message):
        model.fit(np.array([[1], [2]]), np.ones((2, 1, 2)), verbose=0)
    assert_same_bits(model.get_weights()[0], before)


@pytest.mark.parametrize("xla", [False, True])
def test_a_traced_step_is_refused_once_another_exact_optimizer_took_over(device, xla):
    layer, data = embedding(random((50, 2))), batches(2, 50, 2)
    first, second = (
        tf.function(stepper(layer, tso.optimizers.Adam(sparse_mode="exact")), jit_compile=xla)
        for _ in range(2)
    )
    train(first, data)
    train(second, data)
    before = layer.embeddings.numpy()
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"nother.exact.optimizer"):
        train(first, data)
    assert_same_bits(layer.embeddings.numpy(), before)


@pytest.mark.skipif(not hasattr(keras.optimizers, "MultiOptimizer"), reason="an older Keras")
def test_a_stock_wrapper_does_not_catch_up_the_whole_table():
    layer = embedding(np.ones((40000, 1), np.float32))
    optimizer = keras.optimizers.MultiOptimizer(
        keras.optimizers.OptimizerMap(tso.optimizers.AdamW(0.1, 0.5, sparse_mode="exact"))
    )
    train(tf.function(stepper(layer, optimizer)), [([0], [[0.0]])] * 3)
    assert float(tso._private.tf_names.stored(layer.embeddings)[-1, 0]) == 1
    assert_close(layer.embeddings.numpy()[-1], [0.857375], 1e-6)


def test_quantizing_takes_the_present_rows():
    layer = embedding(np.ones((200, 2), np.float32))
    train(stepper(layer, tso.optimizers.AdamW(0.1, 0.5, sparse_mode="exact")), [([0], [[0.0]])] * 3)
    layer.quantize("int8")
    assert_close(layer(tf.constant([150])), [[0.857375] * 2], 1e-4)


@pytest.mark.parametrize("kind", [tso.layers.Embedding, tso.layers.EmbeddingBag])
def test_a_table_that_keras_builds_while_it_infers_shapes(kind):
    class Towers(keras.Model):
        def __init__(self):
            super().__init__()
            self.table = kind(5, 1, embeddings_initializer="ones")

        def call(self, ids):
            return tf.reshape(self.table(ids), [-1])

    model = Towers()
    model.compile(tso.optimizers.AdamW(0.1, 0.5, sparse_mode="exact"), "mse", run_eagerly=True)
    model(np.array([[0]]))
    model.train_on_batch(np.array([[0]]), np.zeros(1))
    assert_close(model.get_weights()[0][4], [0.95], 1e-6)
