"""`EmbeddingBag` equals a lookup and a sum in stock ops, and makes no row for each id."""

import costs
import keras
import numpy as np
import pytest
import support
import tensorflow as tf
from processes import run_python
from support import assert_close, assert_same_bits, random

import tf_sparse_ops as tso
from tf_sparse_ops.layers import EmbeddingBag

TABLE = random((11, 70))
LISTS = [[3, 0, 3, 10], [], [7], [0, 0], [1, 2, 5]]
RAGGED = tf.ragged.constant(LISTS)
WEIGHTS = RAGGED.with_values(np.abs(random(10, 1)) + 0.5)


def by_formula(table, ids, weights, combiner, mask_zero=False):
    """For ragged ids and weights, as a matrix of shares times the table."""
    in_bag = tf.one_hot(ids.value_rowids(), len(LISTS), axis=0)
    weights = in_bag * weights.values * (tf.cast(ids.values != 0, tf.float32) if mask_zero else 1)
    sums = weights @ tf.one_hot(ids.values, len(TABLE)) @ table
    power = {"sum": None, "mean": 1, "sqrtn": 2}[combiner]
    if power is None:
        return sums
    totals = tf.reduce_sum(weights**power, 1, keepdims=True)
    return sums / tf.where(totals == 0, 1.0, totals) ** (1 / power)


@pytest.mark.parametrize(
    ("combiner", "options"),
    [
        ("sum", {}),
        ("mean", {}),
        ("mean", {"mask_zero": True}),
        ("sqrtn", {"mask_zero": True, "shards": 3}),
    ],
    ids=str,
)
def test_values_and_gradients(device, run, combiner, options):
    layer, table = (
        EmbeddingBag(*TABLE.shape, combiner, weights=TABLE, **options),
        tf.constant(TABLE),
    )

    def results(look_up, sources, ids, flat):
        with tf.GradientTape() as tape:
            tape.watch([flat, *sources])
            plain, weighted = look_up(ids, None), look_up(ids, ids.with_values(flat))
            loss = tf.reduce_sum(tf.sin(plain) + tf.cos(weighted))
        for_flat, *for_table = tape.gradient(loss, [flat, *sources])
        return plain, weighted, for_flat, tf.concat(list(map(tf.convert_to_tensor, for_table)), 0)

    def formula(ids, weights):
        weights = tf.ones_like(ids, tf.float32) if weights is None else weights
        return by_formula(table, ids, weights, combiner, "mask_zero" in options)

    variables = [tso._private.tf_names.stored(weight) for weight in layer.weights]
    actual = run(lambda *x: results(layer, variables, *x))(RAGGED, WEIGHTS.values)
    for ours, expected in zip(
        actual, results(formula, [table], RAGGED, WEIGHTS.values), strict=True
    ):
        assert_close(ours, expected, 1e-4)


@pytest.mark.parametrize("dtype", support.FLOATS, ids=lambda dtype: dtype.name)
@pytest.mark.parametrize("shape", [(4,), (2, 3), (2, 1, 5), (0, 3), (2, 0)], ids=str)
def test_dense_ids_of_any_shape_and_every_dtype(device, dtype, shape):
    table, ids = random((11, 70), 0, dtype), np.random.default_rng(0).integers(0, 11, shape)
    layer, weights = EmbeddingBag(11, 70, "sum", weights=table, dtype=dtype.name), random(shape)
    rows = table.astype(np.float64)[ids] * weights[..., None]
    assert_close(
        layer(ids, weights), rows.sum(-2) if len(shape) > 1 else rows, support.TOLERANCE[dtype]
    )


def test_sparse_ids_in_any_order():
    layer, ids, weights = (
        EmbeddingBag(*TABLE.shape, weights=TABLE),
        RAGGED.to_sparse(),
        WEIGHTS.to_sparse(),
    )
    ids = tf.SparseTensor(ids.indices[::-1], ids.values[::-1], ids.dense_shape)
    assert_close(layer(ids, weights), by_formula(TABLE, RAGGED, WEIGHTS, "mean"))


def test_second_derivatives_and_forward_mode():
    layer, table = EmbeddingBag(*TABLE.shape, "sum", weights=TABLE), tf.Variable(TABLE)

    def derivatives(look_up, variable):
        flat = WEIGHTS.values
        with tf.autodiff.ForwardAccumulator(flat, tf.ones_like(flat)) as forward:
            sums = look_up(RAGGED.with_values(flat))
        with tf.GradientTape() as outer:
            outer.watch(flat)
            with tf.GradientTape() as inner:
                inner.watch(flat)
                loss = tf.reduce_sum(tf.sin(look_up(RAGGED.with_values(flat))))
            norm = sum(
                tf.reduce_sum(tf.convert_to_tensor(g) ** 2)
                for g in inner.gradient(loss, [flat, variable])
            )
        return forward.jvp(sums), *map(support.dense, outer.gradient(norm, [flat, variable]))

    actual = derivatives(lambda weights: layer(RAGGED, weights), layer.embeddings)
    expected = derivatives(lambda weights: by_formula(table, RAGGED, weights, "sum"), table)
    for ours, theirs in zip(actual, expected, strict=True):
        assert_close(ours, theirs, 2e-3)


@pytest.mark.parametrize(
    "op", ["TensorSumBags", "ResourceSumBags", "TensorSumBagsV2", "ResourceSumBagsV2"]
)
def test_the_raw_ops_have_registered_gradients(op):
    table, flat = tf.Variable(TABLE), WEIGHTS.values

    def ours(**changes):
        first = {"table": table.handle, "T": tf.float32} if "Resource" in op else {"table": table}
        inputs = {"indices": RAGGED.values, "splits": RAGGED.row_splits, "weights": flat}
        return getattr(tso.raw_ops, op)(**first | inputs | changes)

    def gradients(look_up):
        with tf.GradientTape() as tape:
            tape.watch([table, flat])
            loss = tf.reduce_sum(tf.sin(look_up()))
        return [loss, *map(support.dense, tape.gradient(loss, [table, flat]))]

    expected = gradients(lambda: by_formula(table, RAGGED, RAGGED.with_values(flat), "sum"))
    for actual, theirs in zip(gradients(ours), expected, strict=True):
        assert_close(actual, theirs, 1e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        *(
            ({"splits": splits}, "splits")
            for splits in (
                *([0, 3], [1, 10], [0, 7, 4, 10], [0, -1, 10], [0, 11], [0], [[0, 10]]),
                np.array([0, 2**63 - 1, -(2**63), 10]),
            )
        ),
        ({"T": tf.float64}, "table has dtype float, but double is needed"),
        ({"table": tf.Variable([1.0]).handle}, "a matrix and a vector are needed"),
    ],
)
def test_the_raw_op_names_bad_input(cpu, changes, message):
    table = tf.Variable(TABLE)
    inputs = {"table": table.handle, "T": tf.float32, "indices": RAGGED.values, "weights": []}
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        tso.raw_ops.ResourceSumBags(**inputs | {"splits": RAGGED.row_splits} | changes)


@pytest.mark.parametrize(
    ("tape_is", "run"),
    [
        *((where, run) for where in ("inside", "outside") for run in ("eager", "function", "xla")),
        ("outside_a_map", "function"),
    ],
    indirect=["run"],
)
def test_the_gradient_of_the_weights_is_for_the_table_that_was_read(run, tape_is):
    layer, ids = EmbeddingBag(*TABLE.shape, "sum", weights=TABLE), tf.constant([[1, 7]])

    def look_up(weights):
        if tape_is == "outside_a_map":
            return tf.vectorized_map(lambda pair: layer(*pair), (ids[None], weights[None]))
        return layer(ids, weights)

    def gradient(weights):
        with tf.GradientTape() as tape:
            tape.watch(weights)
            sums = (look_up if tape_is == "inside" else run(look_up))(weights)
        layer.embeddings.assign(0 * TABLE)
        return tape.gradient(sums, weights)

    actual = (run(gradient) if tape_is == "inside" else gradient)(tf.ones([1, 2]))
    assert_close(actual, TABLE[None, [1, 7]].sum(-1), 1e-4)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (([[1, 11]],), tf.errors.InvalidArgumentError, r"indices\[1\] = 11 is not in \[0, 11\)"),
        (([[-1, 1]],), tf.errors.InvalidArgumentError, r"indices\[0\] = -1"),
        (([[1, 2]], [[1.0], [1.0]]), ValueError, r"weights has shape \(2, 1\)"),
        ((RAGGED, WEIGHTS[::-1]), tf.errors.InvalidArgumentError, "at the places where ids"),
        ((RAGGED, WEIGHTS.to_tensor()), TypeError, "weights must be one"),
    ],
)
@pytest.mark.parametrize("options", [{}, {"mask_zero": True}], ids=str)
def test_bad_input_is_named(cpu, options, arguments, error, message):
    given = [tf.constant(x) if isinstance(x, list) else x for x in arguments]
    with pytest.raises(error, match=message):
        EmbeddingBag(*TABLE.shape, **options)(*given)


def two_features(pooled, constraint=None):
    """A model in which two features, one of them weighted, share a table."""
    ids, weights = keras.Input([3], dtype="int32"), keras.Input([3])
    options = {"weights": [random((30, 8))], "embeddings_constraint": constraint}
    if pooled:
        layer = EmbeddingBag(30, 8, "sum", **options)
        return keras.Model([ids, weights], layer(ids, weights) * layer(ids[:, :2] + 5))
    layer = tso.layers.Embedding(30, 8, **options)
    first = keras.ops.sum(layer(ids) * weights[..., None], 1)
    return keras.Model([ids, weights], first * keras.ops.sum(layer(ids[:, :2] + 5), 1))


def fitted(model, optimizer, mode="function"):
    model.compile(optimizer, "mse", run_eagerly=mode == "eager", jit_compile=mode == "xla")
    x = [np.random.default_rng(0).integers(0, 20, (14, 3)), random((14, 3))]
    model.fit(x, random((14, 8)), batch_size=4, shuffle=False, verbose=0)
    return model.get_weights()[0]


O = tso.optimizers  # noqa: E741
OPTIMIZERS = {
    "rowwise": lambda _: O.RowwiseAdagrad(0.1),
    "partial": lambda _: O.PartialRowwiseAdam(0.1, global_clipnorm=0.1),
    "exact": lambda _: O.AdamW(0.1, 0.5, sparse_mode="exact"),
    "options": lambda _: O.Nadam(
        0.1, use_ema=True, gradient_accumulation_steps=2, loss_scale_factor=4
    ),
    "scaled": lambda _: O.LossScaleOptimizer(O.Adam(0.1, bias_correction="per_row")),
    "stock": lambda _: keras.optimizers.SGD(0.1),
    "sliced": lambda w: O.SliceOptimizer(
        O.Adam(0.1), [tso.SliceVariable(w, np.s_[4:], sparse_gradient=True)]
    ),
}


@pytest.mark.parametrize(
    ("name", "mode"),
    [(name, "function") for name in OPTIMIZERS]
    + [("rowwise", "eager"), ("exact", "xla"), ("stock", "xla")],
)
def test_training_equals_that_of_a_lookup_and_a_sum(device, name, mode):
    models = [two_features(pooled) for pooled in (True, False)]
    actual, expected = (
        fitted(model, OPTIMIZERS[name](model.weights[0]), how)
        for model, how in zip(models, (mode, "eager"), strict=True)
    )
    assert_close(actual, expected, 1e-4)


def test_both_xla_back_ends_train_alike(cpu, xla_backend):
    compiled, plain = (fitted(two_features(True), O.Adam(0.1), mode) for mode in ("xla", "eager"))
    assert_close(compiled, plain, 1e-4)


@pytest.mark.parametrize(("pooled", "largest"), [(True, 2 * 8 * 64), (False, 8 * 20 * 64)])
def test_no_tensor_has_a_row_per_id(pooled, largest):
    layer, optimizer = (EmbeddingBag if pooled else keras.layers.Embedding)(5000, 64), O.Adam()
    layer.build()
    optimizer.build(layer.weights)

    @tf.function
    def step(ids, weights):
        with tf.GradientTape() as tape:
            tape.watch(weights)
            rows = (
                layer(ids, weights) * layer(ids + 1) if pooled else layer(ids) * weights[..., None]
            )
            loss = tf.reduce_sum(rows**2)
        gradient, for_weights = tape.gradient(loss, [layer.embeddings, weights])
        optimizer.apply([gradient], layer.weights)
        return for_weights

    assert costs.largest_output(step, tf.ones([8, 20], tf.int64), tf.ones([8, 20])) == largest


@pytest.mark.parametrize("weighted", [None, "fixed", "trained"])
@pytest.mark.parametrize("wrap", [lambda step: step, tf.function], ids=["eager", "function"])
def test_a_step_does_not_copy_the_table(cpu, wrap, weighted):
    layer, optimizer = EmbeddingBag(5000, 64, "sum"), O.SGD()
    layer.build()
    ids, weights = tf.ones([512, 40], tf.int64), tf.ones([512, 40]) if weighted else None

    @wrap
    def step():
        watched = [weights] * (weighted == "trained")
        with tf.GradientTape(persistent=not watched) as tape:
            tape.watch(watched)
            sums = layer(ids, weights) + layer(ids + 1, weights)
        # The gradient needs no sum, so nothing but the table orders the lookups and the update.
        gradient, *others = tape.gradient(sums, [layer.embeddings, *watched])
        optimizer.apply([gradient], layer.weights)
        return sums, others

    def address():
        return np.from_dlpack(tf.convert_to_tensor(layer.embeddings)).ctypes.data

    step()
    first = address()
    for _ in range(10):
        step()
        assert address() == first


def test_a_lookup_without_weights_never_reads_the_whole_table(cpu):
    """After a stock optimizer's scatter, such a read would copy it."""
    layer = EmbeddingBag(5000, 64, "sum")

    @tf.function
    def gradient(ids):
        with tf.GradientTape() as tape:
            sums = layer(ids)
        return sums, tape.gradient(sums, layer.embeddings)

    assert costs.largest_after_optimization(gradient, tf.ones([2, 3], tf.int64)) == 2 * 3 * 64


def test_a_lookup_lifted_out_of_a_function():
    layer = EmbeddingBag(*TABLE.shape, weights=TABLE)

    @tf.function
    def lifted():
        with tf.init_scope():
            return layer(tf.constant([[3]]))

    assert_close(lifted(), TABLE[3:4])


def test_an_eager_gradient_stays_in_bags_unless_it_is_changed():
    def trained(change):
        layer = EmbeddingBag(*TABLE.shape, "sum", weights=0 * TABLE)
        with tf.GradientTape() as tape:
            sums = layer(tf.constant([[1, 2]]))
        gradient = tape.gradient(sums, layer.embeddings)
        change(gradient)
        O.SGD(1.0).apply([gradient], layer.weights)
        return "_values" in vars(gradient), layer.get_weights()[0][:3, 0].tolist()

    assert trained(lambda gradient: None) == (False, [0, -1, -1])
    assert trained(lambda g: setattr(g, "_values", g.values * [[2], [3]])) == (True, [0, -2, -3])


def test_saving_and_serving_without_the_package(tmp_path):
    ids = keras.Input([3], dtype="int32")
    layers = [EmbeddingBag(30, 8, "sqrtn", mask_zero=True, shards=2), EmbeddingBag(30, 8)]
    model, x = (
        keras.Model(ids, layers[0](ids) + layers[1](ids)),
        np.array([[0, 29, 3], [0, 0, 0]], np.int32),
    )
    model.compile(O.AdamW(0.1, 0.5, sparse_mode="exact"), "mse", jit_compile=False)
    for batch in (x, x // 2):
        model.train_on_batch(batch, np.ones((2, 8)))
    assert [weight.gradient for weight in tso.explain(model, x, np.ones((2, 8)))] == ["bags"] * 3
    model.save(tmp_path / "m.keras")
    assert_same_bits(keras.models.load_model(tmp_path / "m.keras")(x), model(x))
    model.export(tmp_path / "exported", verbose=False)
    code = """
import sys, numpy as np, tensorflow as tf
loaded = tf.saved_model.load(sys.argv[1] + "/exported")
np.save(sys.argv[1] + "/y", loaded.serve([[0, 29, 3], [0, 0, 0]]))
assert "tf_sparse_ops" not in sys.modules
"""
    run_python(code, tmp_path)
    assert_close(np.load(tmp_path / "y.npy"), model(x))


@pytest.mark.parametrize(
    "change", [lambda layer: layer.enable_lora(2), lambda layer: layer.quantize("int8")]
)
def test_lora_and_quantization_use_the_stock_lookup(change):
    layer = EmbeddingBag(*TABLE.shape, weights=TABLE)
    change(layer)
    assert_close(layer(RAGGED, WEIGHTS), by_formula(TABLE, RAGGED, WEIGHTS, "mean"), 2e-2)


@pytest.mark.parametrize("shards", [1, 2])
def test_initial_weights_with_other_rows_are_refused(shards):
    with pytest.raises(ValueError, match="weights has 6 rows, but input_dim is 4"):
        tso.layers.EmbeddingBag(4, 1, shards=shards, weights=np.ones((6, 1)))


def test_shards_refuse_what_needs_one_table():
    layer = tso.layers.EmbeddingBag(4, 1, shards=2, weights=np.ones((4, 1)))
    with pytest.raises(ValueError, match="cannot have a LoRA"):
        layer.enable_lora(2)
    with pytest.raises(AttributeError, match="several shards"):
        _ = layer.embeddings


def test_a_checkpoint_waits_for_shards_that_are_not_built(tmp_path):
    old, new = (
        EmbeddingBag(*TABLE.shape, shards=2, weights=TABLE),
        EmbeddingBag(*TABLE.shape, shards=2),
    )
    status = tf.train.Checkpoint(new).read(tf.train.Checkpoint(old).write(tmp_path / "checkpoint"))
    assert_close(new(np.arange(len(TABLE))), TABLE, 0)
    status.assert_consumed()


@pytest.mark.parametrize(
    "make",
    [
        lambda: tso.optimizers.SGD(global_clipnorm=0.1),
        lambda: tso.optimizers.SGD(clipvalue=0.1),
        lambda: tso.optimizers.LossScaleOptimizer(tso.optimizers.SGD(clipnorm=0.1)),
        lambda: tso.optimizers.SplitOptimizer(tso.optimizers.SGD(), "sgd", global_clipnorm=0.1),
    ],
)
def test_clipping_and_loss_scaling_make_no_row_for_each_id(cpu, make):
    layer, optimizer = EmbeddingBag(*TABLE.shape, mask_zero=True, weights=TABLE), make()
    ids = tf.reshape(tf.range(200) % len(TABLE), [2, 100])

    @tf.function
    def step(ids):
        with tf.GradientTape() as tape:
            loss = optimizer.scale_loss(tf.reduce_sum(layer(ids) ** 2))
        optimizer.apply(tape.gradient(loss, layer.weights), layer.weights)

    assert costs.largest_output(step, ids) < 200 * TABLE.shape[1] / 10
