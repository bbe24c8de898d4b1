"""Under XLA a step neither copies nor computes anything the size of the table."""

import functools
import re

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_ops as tso

pytestmark = pytest.mark.usefixtures("xla_backend")

ROWS = 50021
FREE = {"parameter", "get-tuple-element", "bitcast", "scatter", "dynamic-update-slice"}


def table_sized_work(read, optimizer, variables, start="", sizes=ROWS, but_for="$^"):
    optimizer.build(variables)

    @tf.function(jit_compile=True)
    def step(ids):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(read(ids) ** 2)
        optimizer.apply(tape.gradient(loss, variables), variables)
        return loss

    program = step.experimental_get_compiler_ir(tf.constant([1, 5, 5, 9]))("optimized_hlo")
    program = re.sub(but_for, "", program[program.index(start) :], flags=re.DOTALL)
    kinds = re.findall(rf"= \w+\[{sizes}[,\]]\S* ([\w-]+)\(", program)
    assert "parameter" in kinds
    return [
        kind for kind in kinds if kind not in {*FREE, "fusion", "call", "custom-call"}
    ]  # A fusion's body is listed too.


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_ema": True},
        {"gradient_accumulation_steps": 2},
        {"gradient_accumulation_steps": 2, "global_clipnorm": 1.0},
    ],
    ids=str,
)
def test_lazy_options(cpu, options):
    layer = keras.layers.Embedding(ROWS, 8)
    layer.build()
    assert table_sized_work(layer, tso.optimizers.AdamW(**options), layer.weights) == []


def test_overwriting_with_averages_copies_only_on_the_steps_that_are_due(cpu):
    layer = keras.layers.Embedding(ROWS, 8)
    layer.build()
    optimizer = tso.optimizers.AdamW(use_ema=True, ema_overwrite_frequency=100)
    assert table_sized_work(layer, optimizer, layer.weights, start="ENTRY") == []


@pytest.mark.parametrize(
    "kind", ["exact", "exact_accumulated", "lazy", "stock_sgd", "sliced", "after_exact"]
)
def test_our_embedding(cpu, kind):
    layer = tso.layers.Embedding(ROWS, 8)
    layer.build()
    if kind == "after_exact":
        tso.optimizers.Adam(sparse_mode="exact").build(layer.weights)
    optimizer = {
        "exact": lambda: tso.optimizers.AdamW(sparse_mode="exact"),
        "exact_accumulated": lambda: tso.optimizers.AdamW(
            sparse_mode="exact", gradient_accumulation_steps=2
        ),
        "lazy": tso.optimizers.AdamW,
        "after_exact": tso.optimizers.AdamW,
        "stock_sgd": keras.optimizers.SGD,
        "sliced": lambda: tso.optimizers.SliceOptimizer(
            "adam", [tso.SliceVariable(layer.embeddings, np.s_[:7])]
        ),
    }[kind]()
    assert table_sized_work(layer, optimizer, layer.weights) == []


@pytest.mark.parametrize("mode", ["lazy", "exact"])
def test_two_lookups_in_one_step(cpu, mode):
    layer = tso.layers.Embedding(ROWS, 8)
    layer.build()
    optimizer = tso.optimizers.AdamW(sparse_mode=mode)
    assert table_sized_work(lambda ids: layer(ids) * layer(ids + 1), optimizer, layer.weights) == []


def test_two_bag_lookups_that_were_traced_before_an_exact_optimizer(cpu):
    layer, ids = tso.layers.EmbeddingBag(ROWS, 8), tf.constant([[1, 5]])
    look_up = tf.function(lambda ids: layer(ids) + layer(ids + 1), jit_compile=True)
    look_up(ids)
    optimizer = tso.optimizers.Adam(sparse_mode="exact")
    optimizer.build(layer.weights)
    program = look_up.experimental_get_compiler_ir(ids)("optimized_hlo")
    kinds = re.findall(rf"= f32\[{ROWS},8\]\S* ([\w-]+)\(", program)
    assert "parameter" in kinds
    assert "copy" not in kinds


@pytest.mark.parametrize("key", [np.s_[5:9], 7, np.s_[5:90:3, 2:4], [7, 3], "moving"], ids=str)
def test_slices(cpu, key):
    view = tso.SliceVariable(
        tf.Variable(tf.ones([ROWS, 8])), tf.Variable([1, 2]) if key == "moving" else key
    )
    assert table_sized_work(lambda _: view, tso.optimizers.Adam(), [view]) == []


def test_a_step_inside_a_condition(cpu, xla_backend):
    layer = keras.layers.Embedding(ROWS, 8)
    layer.build()
    optimizer = tso.optimizers.LossScaleOptimizer(tso.optimizers.Adam())
    is_old = tf.__version__.startswith(("2.20.", "2.21."))
    # There XLA copies the variables in a branch that leaves them alone, whatever the other does.
    skipped = r"\n%cond_false.*?\n}" if is_old and xla_backend == "kernels" else "$^"
    work = table_sized_work(layer, optimizer, layer.weights, but_for=skipped)
    assert bool(work) == (is_old and xla_backend == "portable")


@pytest.mark.parametrize("mode", ["lazy", "exact"])
def test_a_shared_table_with_keys(cpu, xla_backend, mode):
    layer = tso.layers.DynamicEmbedding(ROWS, 8)
    layer.build()
    work = functools.partial(
        table_sized_work,
        lambda keys: layer(keys, training=True) + layer(keys + 1, training=True),
        tso.optimizers.AdamW(sparse_mode=mode, track_changes=mode == "lazy"),
        layer.trainable_weights,
        sizes=f"(?:{ROWS}|{layer.key_map.shape[0]})",
    )
    if xla_backend == "kernels":
        assert work() == []
    else:
        with pytest.raises(NotImplementedError, match="needs our CPU kernels"):
            work()
