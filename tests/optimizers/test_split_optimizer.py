"""`SplitOptimizer` gives tables and other weights an optimizer each, and acts as one."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from processes import run_python
from support import assert_close, assert_same_bits, random, transfer

import tf_sparse_ops as tso
from tf_sparse_ops.optimizers import SGD, Adam, RowwiseAdagrad, SplitOptimizer

IDS, TARGETS = np.array([[1, 1], [4, 2], [1, 0], [3, 3]]), random((4, 1))


def make(optimizer=None, **options):
    keras.utils.set_random_seed(0)
    ids = keras.Input([2], dtype="int64")
    stock = keras.layers.Flatten()(keras.layers.Embedding(5, 2, name="stock")(ids))
    rows = tso.layers.EmbeddingBag(5, 4, "sum", name="ours")(ids) + stock
    model = keras.Model(ids, keras.layers.Dense(1, name="head")(rows))
    optimizer = optimizer or SplitOptimizer(RowwiseAdagrad(0.5), Adam(0.01), global_clipnorm=0.5)
    model.compile(optimizer, "mse", **{"run_eagerly": True, **options})
    return model


def gradients(model, ids=IDS):
    with tf.GradientTape() as tape:
        loss = model.optimizer.scale_loss(tf.reduce_sum((model(ids) - TARGETS) ** 2))
    return tape.gradient(loss, model.trainable_weights)


@pytest.mark.parametrize("kind", ["ours", "stock", "loss scale"])
def test_each_weight_gets_its_rate_under_one_norm(run, kind):
    others = (keras.optimizers.SGD if kind == "stock" else SGD)(0.25)
    optimizer = SplitOptimizer(SGD(2.0), others, global_clipnorm=0.1)
    model = make(
        tso.optimizers.LossScaleOptimizer(optimizer) if kind == "loss scale" else optimizer
    )
    dense = [tf.convert_to_tensor(grad).numpy() for grad in gradients(make(SGD()))]
    factor, before = 0.1 / np.sqrt(sum(np.sum(grad**2) for grad in dense)), model.get_weights()
    run(lambda: model.optimizer.apply(gradients(model), model.trainable_weights))()
    for weight, old, grad in zip(model.trainable_weights, before, dense, strict=True):
        assert_close(weight.numpy(), old - (0.25 if "head" in weight.path else 2) * factor * grad)
    assert int(model.optimizer.iterations) == 1


@pytest.mark.parametrize("others", [SGD, keras.optimizers.SGD])
def test_after_a_bad_id_neither_optimizer_has_stepped(cpu, run, others):
    model = make(SplitOptimizer(SGD(), others(weight_decay=0.5)))
    weights, before = model.trainable_weights, model.get_weights()

    def step(ids):
        rows = [tf.IndexedSlices(tf.ones([1, w.shape[1]]), ids) for w in weights[:2]]
        model.optimizer.apply(rows + [tf.ones(w.shape) for w in weights[2:]], weights)

    with pytest.raises(tf.errors.OpError, match="= 5 is not in"):
        run(step)(tf.constant([5]))
    for actual, expected in zip(model.get_weights(), before, strict=True):
        assert_same_bits(actual, expected)
    assert int(model.optimizer.iterations) == 0


@pytest.mark.parametrize("route", ["keras", "weights", "checkpoint", "carry_over", "set_weights"])
def test_training_resumes(route, tmp_path):
    model, loaded = make(), make()
    model.train_on_batch(IDS, TARGETS)
    if route in ("carry_over", "set_weights"):
        loaded.set_weights(model.get_weights())
        loaded.optimizer.build(loaded.trainable_weights)
    if route == "carry_over":
        loaded.optimizer.carry_over(
            model.optimizer, zip(model.weights, loaded.weights, strict=True)
        )
    elif route == "set_weights":
        loaded.optimizer.set_weights([variable.numpy() for variable in model.optimizer.variables])
    else:
        loaded = transfer(model, loaded, route, tmp_path)
    for one in (model, loaded):
        one.train_on_batch(IDS[::-1], TARGETS)
    assert int(loaded.optimizer.iterations) == 2
    for actual, expected in zip(loaded.get_weights(), model.get_weights(), strict=True):
        assert_same_bits(actual, expected)


@pytest.mark.parametrize("route", ["keras", "weights", "checkpoint"])
def test_a_callback_changes_both_rates_by_one_factor_even_from_a_saved_zero(route, tmp_path):
    model, schedule = make(), keras.callbacks.LearningRateScheduler(lambda epoch: 0.002 * epoch)
    model.fit(IDS, TARGETS, callbacks=[schedule], verbose=0)
    model = transfer(model, make(), route, tmp_path)
    model.fit(IDS, TARGETS, initial_epoch=1, epochs=2, callbacks=[schedule], verbose=0)
    assert_close(
        [model.optimizer.tables.learning_rate, model.optimizer.learning_rate], [0.1, 0.002]
    )


def test_slices_explain_and_reset_rows_see_through_it():
    model = make()
    (part,) = tso.select(model, {"head/kernel": np.s_[:2]})
    model.compile(tso.optimizers.SliceOptimizer(model.optimizer, [part]), "mse", run_eagerly=True)
    before, table = model.get_layer("head").kernel.numpy(), model.get_layer("ours").embeddings
    model.train_on_batch(IDS, TARGETS)
    assert (model.get_layer("head").kernel.numpy() != before)[:, 0].tolist() == [1, 1, 0, 0]
    assert "ours/embeddings" in str(tso.explain(model, IDS, TARGETS))
    model.optimizer.reset_rows(table, [1])
    (sums,) = (v.numpy() for v in model.optimizer.variables if v.name.startswith("ours"))
    assert sums[1] == sums.min() < sums[4]


def test_replicas_equal_one_process(mirrored):
    def trained(model):
        model.fit(IDS, TARGETS, epochs=2, shuffle=False, verbose=0)
        return model.get_weights()

    with mirrored.scope():
        model = make(SplitOptimizer(RowwiseAdagrad(0.5), Adam(0.01)), run_eagerly=False)
    alone = make(SplitOptimizer(RowwiseAdagrad(0.5), Adam(0.01)))
    alone.set_weights(model.get_weights())
    for actual, expected in zip(trained(model), trained(alone), strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: SplitOptimizer(one := SGD(), one), "two different"),
        (
            lambda: SplitOptimizer(SGD(), tso.optimizers.LossScaleOptimizer(SGD())),
            "around the Split",
        ),
        (lambda: SplitOptimizer(SGD(loss_scale_factor=2.0), SGD()), "same loss_scale_factor"),
        (lambda: SplitOptimizer(SGD(), SGD(), global_clipnorm=0), "above 0"),
        (lambda: setattr(SplitOptimizer(SGD(), SGD(0.0)), "learning_rate", 0.1), "rate of 0"),
        (
            lambda: SplitOptimizer(
                *(SGD(gradient_accumulation_steps=2) for _ in "ab"), global_clipnorm=1
            ),
            "no common norm",
        ),
    ],
)
def test_what_cannot_work_is_refused(misuse, message):
    with pytest.raises(ValueError, match=message):
        misuse()


@pytest.mark.parametrize("averaged", [("stock", "ours"), ("stock", "ours", "head")])
def test_keras_swaps_the_averages_of_either_optimizer(averaged, tmp_path):
    def split():
        tables = SGD(0.1, use_ema=True, ema_momentum=0.5)
        return SplitOptimizer(tables, SGD(0.1, use_ema="head" in averaged, ema_momentum=0.5))

    model, swap = make(split()), keras.callbacks.SwapEMAWeights()
    model.train_on_batch(IDS, TARGETS)
    first = model.get_weights()
    model = transfer(model, make(split()), "checkpoint", tmp_path)
    model.train_on_batch(IDS, TARGETS)
    second = model.get_weights()
    swap.set_model(model)
    swap.on_test_begin()
    for weight, one, other in zip(model.weights, first, second, strict=True):
        is_averaged = weight.path.startswith(averaged)
        assert_close(weight.numpy(), (one + other) / 2 if is_averaged else other)
    swap.on_test_end()
    for weight, other in zip(model.weights, second, strict=True):
        assert_close(weight.numpy(), other)


def test_a_stock_table_is_found_after_the_collector_is_frozen():
    code = """
import gc, keras, tf_sparse_ops as tso
layer = keras.layers.Embedding(5, 2)
layer.build()
gc.freeze()
optimizer = tso.optimizers.SplitOptimizer("sgd", "adam")
optimizer.build(layer.weights)
print(optimizer.tables.built, optimizer.others.built)
"""
    assert run_python(code).split() == ["True", "False"]
