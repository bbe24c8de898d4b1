"""`model.fit` with SliceOptimizer and with our optimizers."""

import copy
import inspect

import keras
import numpy as np
import pytest
import support
import tensorflow as tf
from support import assert_close, assert_same_bits, assert_untouched_outside, random

import tf_sparse_ops as tso
from tf_sparse_ops.optimizers import SliceOptimizer

TOKENS = np.random.default_rng(0).integers(0, 10, (32, 3))
FIT = {"batch_size": 8, "epochs": 2, "shuffle": False, "verbose": 0}
MODES = {
    "eager": {"run_eagerly": True, "jit_compile": False},
    "function": {"jit_compile": False},
    "xla": {"jit_compile": True},
}


class Bank(keras.layers.Layer):
    def build(self, input_shape):
        self.bank = self.add_weight(shape=(3, 2, 2), initializer="ones")

    def call(self, inputs):
        return inputs @ self.bank[1]


class Tied(keras.Model):
    """Its input and output share one table, given whole or as the rows that are joined."""

    def __init__(self, table, cuts=(), trained=(0,)):
        super().__init__()
        self.parts = [
            self.add_weight(
                shape=part.shape,
                initializer=keras.initializers.Constant(part),
                trainable=i in trained,
            )
            for i, part in enumerate(np.split(table, cuts))
        ]
        self.mix = keras.layers.Dense(
            4, kernel_initializer=keras.initializers.Constant(random((4, 4), 1))
        )
        self(TOKENS)

    def table(self):
        return self.parts[0] if len(self.parts) == 1 else keras.ops.concatenate(self.parts)

    def call(self, tokens):
        table = self.table()
        hidden = self.mix(keras.ops.mean(keras.ops.take(table, tokens, axis=0), axis=1))
        return keras.ops.matmul(hidden, keras.ops.transpose(table))


def fit_tied(model, optimizer, callbacks=(), **options):
    model.compile(
        optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True), **options
    )
    model.fit(TOKENS, TOKENS[:, 0], callbacks=list(map(copy.copy, callbacks)), **FIT)
    return np.asarray(model.table())


def compare_tied(make_inner, make_stock, tolerance=1e-4, callbacks=(), wrap=lambda x: x, **options):
    """Two slices of a tied table, against a model in which they are weights of their own."""
    before = random((10, 4))
    model, split = Tied(before), Tied(before, [2, 4, 7], trained=(1, 3))
    slices = [tso.SliceVariable(model.parts[0], key) for key in (np.s_[2:4], [7, 8, 9])]
    after = fit_tied(model, wrap(SliceOptimizer(make_inner(), slices)), callbacks, **options)
    expected = fit_tied(split, make_stock(), callbacks, jit_compile=False)
    assert np.abs(expected - before).max() > 0.01
    assert_close(after, expected, tolerance)
    assert_close(model.mix.kernel.numpy(), split.mix.kernel.numpy(), tolerance)
    assert_untouched_outside(after, before, [2, 3, 7, 8, 9])
    return model


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("module", [tso.optimizers, keras.optimizers], ids=["ours", "keras"])
def test_one_member_of_a_weight_bank(device, module, mode):
    model = keras.Sequential([keras.Input([2]), Bank()])
    bank = model.layers[0].bank
    model.compile(
        SliceOptimizer(module.AdamW(0.1), [tso.SliceVariable(bank, 1)]), "mse", **MODES[mode]
    )
    model.fit(random((32, 2)), random((32, 2), 1), **FIT)
    assert (bank.numpy()[1] != 1).all()
    assert_untouched_outside(bank.numpy(), np.ones((3, 2, 2), np.float32), 1)
    assert [tuple(v.shape) for v in model.optimizer.variables if v.ndim] == [(2, 2)] * 2
    assert int(model.optimizer.iterations.numpy()) == 8


@support.in_turns(module=[tso.optimizers, keras.optimizers], mode=["eager", "function", "xla"])
def test_slices_of_a_tied_table_train_as_weights_of_their_own(device, module, mode):
    options = {"learning_rate": 0.05, "weight_decay": 0.1, "global_clipnorm": 0.5}
    compare_tied(
        lambda: module.AdamW(**options), lambda: keras.optimizers.AdamW(**options), **MODES[mode]
    )


@pytest.mark.parametrize("module", [tso.optimizers, keras.optimizers], ids=["ours", "keras"])
@pytest.mark.parametrize(
    "options", [{"use_ema": True}, {"gradient_accumulation_steps": 2}], ids=str
)
def test_options_of_the_inner_optimizer(module, options):
    compare_tied(
        lambda: module.Adam(0.5, **options),
        lambda: keras.optimizers.Adam(0.5, **options),
        1e-3,
        steps_per_execution=2,
    )


def test_learning_rate_callbacks():
    callbacks = [keras.callbacks.LearningRateScheduler(lambda epoch, lr: lr / 4)]
    model = compare_tied(
        lambda: tso.optimizers.Adam(0.4), lambda: keras.optimizers.Adam(0.4), callbacks=callbacks
    )
    assert_close(model.optimizer.inner_optimizer.learning_rate.numpy(), 0.025)


@support.in_turns(policy=["mixed_float16", "mixed_bfloat16"], jit_compile=[True, False, False])
def test_mixed_precision(device, policy, jit_compile):
    keras.config.set_dtype_policy(policy)
    try:
        model = compare_tied(
            lambda: tso.optimizers.SGD(0.05),
            lambda: keras.optimizers.SGD(0.05),
            2e-2,
            jit_compile=jit_compile,
        )
    finally:
        keras.config.set_dtype_policy("float32")
    assert isinstance(model.optimizer, keras.optimizers.LossScaleOptimizer) == (
        policy == "mixed_float16"
    )


@support.in_turns(
    key=[np.s_[3:], np.s_[:, 1::2], None, np.s_[[9, 2]]], mode=["xla", "function", "xla", "eager"]
)
def test_a_stock_embedding_with_sparse_gradients(device, key, mode):
    """Under Adagrad a zero gradient moves nothing, so a mask gives the right answer."""

    def fit(make_optimizer):
        layer = keras.layers.Embedding(
            12, 4, embeddings_initializer=keras.initializers.Constant(before)
        )
        model = keras.Sequential([keras.Input([3], dtype="int32"), layer])
        model.compile(make_optimizer(layer.embeddings), "mse", **MODES[mode])
        model.fit(TOKENS, np.ones((32, 3, 4)), **FIT)
        return layer.embeddings.numpy()

    class Masked(keras.optimizers.Adagrad):
        def apply(self, grads, variables):
            super().apply([tf.convert_to_tensor(grads[0]) * mask], variables)

    def ours(table):
        inner = tso.optimizers.Adagrad(0.5)
        return inner if key is None else SliceOptimizer(inner, [tso.SliceVariable(table, key)])

    before, mask = random((12, 4)), np.zeros((12, 4), np.float32)
    mask[key] = 1
    assert_close(fit(ours), fit(lambda _: Masked(0.5)))


@pytest.mark.parametrize(
    "keys",
    [(np.s_[1:3], np.s_[:, 0]), ([4, 1], np.s_[1::2]), (([1, 2], [0, 1]), np.s_[2, 1:])],
    ids=str,
)
def test_overlapping_slices_are_refused(keys):
    weight = keras.Variable(np.zeros((5, 3), "f"))
    with pytest.raises(ValueError, match="overlap"):
        SliceOptimizer("adam", [tso.SliceVariable(weight, key) for key in keys])


def test_interleaved_slices_are_accepted():
    weight = keras.Variable(np.zeros((4, 2), "f"))
    keys = (np.s_[::2], ([1, 3], [0, 1]), np.s_[1, 1])
    SliceOptimizer(keras.optimizers.SGD(1.0), [tso.SliceVariable(weight, k) for k in keys]).apply(
        [tf.ones([4, 2])], [weight]
    )
    assert (-weight.numpy()).tolist() == [[1, 1], [1, 1], [1, 1], [0, 1]]


@pytest.mark.parametrize("case", ["frozen", "foreign"])
def test_a_slice_of_a_weight_that_is_not_trained_is_refused(case):
    model = keras.Sequential([keras.Input([2]), Bank(), keras.layers.Dense(2)])
    model.layers[0].trainable = case != "frozen"
    parent = model.layers[0].bank if case == "frozen" else keras.Variable(np.ones((3, 2), "f"))
    before = model.get_weights()
    model.compile(SliceOptimizer("adam", [tso.SliceVariable(parent, 1)]), "mse")
    with pytest.raises(ValueError, match="does not train"):
        model.fit(random((8, 2)), random((8, 2)), **FIT)
    for now, then in zip(model.get_weights(), before, strict=True):
        assert_same_bits(now, then)


def test_options_set_on_the_wrapper_reach_the_inner_optimizer():
    weight = keras.Variable([1.0, 1.0])
    optimizer = SliceOptimizer(tso.optimizers.SGD(1.0), [tso.SliceVariable(weight, 0)])
    optimizer.weight_decay, optimizer.clipvalue = 0.5, 0.25
    optimizer.apply([tf.ones([2])], [weight])
    assert weight.numpy().tolist() == [0.25, 1]


@pytest.mark.skipif(
    "optimizer._trainable_variables" not in inspect.getsource(keras.callbacks.SwapEMAWeights),
    reason="this Keras pairs the averages with the model's weights",
)
def test_swapping_averages_through_a_loss_scale():
    compare_tied(
        lambda: tso.optimizers.SGD(0.1, use_ema=True, ema_momentum=0.5),
        lambda: keras.optimizers.SGD(0.1, use_ema=True, ema_momentum=0.5),
        callbacks=[keras.callbacks.SwapEMAWeights(swap_on_epoch=True)],
        wrap=keras.optimizers.LossScaleOptimizer,
    )
