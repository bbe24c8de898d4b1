"""What XLA's GPU compiler makes of our steps. `run.sh` builds that compiler, and runs this file."""

import ctypes
import functools
import os
import re

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_ops as tso
from tf_sparse_ops._backends import stablehlo, xla_setting
from tf_sparse_ops._private import library, xla_names

ROWS = 50021  # A size that only the large variables have.
IDS = tf.constant(np.random.default_rng(0).integers(0, ROWS, (32, 5)))
# Ops that give an array without writing all of it. The body of a fusion or call is listed too.
FREE = {"parameter", "get-tuple-element", "bitcast", "scatter", "dynamic-update-slice"}
FREE |= {"fusion", "call", "custom-call"}


@functools.cache
def compiler():
    optimize = ctypes.CDLL(os.environ["TSO_GPU_COMPILER"]).optimize
    optimize.argtypes, optimize.restype = [ctypes.c_char_p], ctypes.c_char_p
    return optimize


@pytest.fixture(autouse=True)
def _as_on_a_gpu(monkeypatch, cpu):
    """Traces what a GPU would get. The CPU then turns that into HLO, which is the same for both."""
    call_module = xla_names.gen_xla_ops.xla_call_module

    def for_the_cpu(*args, platforms, **kwargs):
        assert platforms == ["CUDA"]
        return call_module(*args, platforms=["CPU"], **kwargs)

    monkeypatch.setattr(xla_names.gen_xla_ops, "xla_call_module", for_the_cpu)
    monkeypatch.setattr(xla_setting, "_device_type", lambda _: "GPU")
    monkeypatch.setattr(library, "has_cuda", lambda: True)
    monkeypatch.setattr(tso._backends.id_ops, "has_gpu", lambda: True)
    monkeypatch.delenv("TSO_XLA_KERNELS", raising=False)


def sliced(layer, inputs, key, dtype="float32"):
    """A slice of each kernel of a stock layer."""
    inputs = [tf.ones(shape, dtype) for shape in inputs]
    layer(*inputs)
    kernels = [weight for weight in layer.weights if weight.name == "kernel"]
    slices = [tso.SliceVariable(kernel, key) for kernel in kernels]
    optimizer = tso.optimizers.SliceOptimizer(tso.optimizers.Adam(), slices, others="freeze")
    return layer, inputs, optimizer


def two_layers():
    """The second kernel is also read for the gradient of the first."""
    return keras.Sequential([keras.layers.Dense(64, "tanh"), keras.layers.Dense(ROWS)])


def table(kind=tso.layers.EmbeddingBag, dtype="float32", **options):
    return kind(ROWS, 64, dtype=dtype), [IDS], tso.optimizers.AdamW(**options)


def collection():
    bags = tso.layers.EmbeddingBag(ROWS, 64, mask_zero=True)
    features = {"a": bags, "b": bags, "c": tso.layers.Embedding(ROWS, 16)}
    optimizer = tso.optimizers.RowwiseAdagrad(global_clipnorm=1.0)
    return tso.layers.EmbeddingCollection(features), [dict.fromkeys(features, IDS)], optimizer


STEPS = {
    "dense_rows": lambda: sliced(keras.layers.Dense(64), [(32, ROWS)], np.s_[[5, 900, 7]]),
    "dense_columns": lambda: sliced(keras.layers.Dense(ROWS), [(32, 64)], np.s_[:, 8:24]),
    "two_layers": lambda: sliced(two_layers(), [(32, 64)], np.s_[[5, 9, 7]]),
    "dense_bfloat16": lambda: sliced(
        keras.layers.Dense(64, dtype="bfloat16"), [(32, ROWS)], np.s_[:8], "bfloat16"
    ),
    "attention": lambda: sliced(
        keras.layers.MultiHeadAttention(4, 16), [(2, 8, ROWS)] * 2, np.s_[:2]
    ),
    "convolution": lambda: sliced(keras.layers.Conv2D(64, 3), [(8, 16, 16, 32)], np.s_[..., :16]),
    "bags": table,
    "bags_float16": lambda: table(dtype="float16"),
    "bags_bfloat16": lambda: table(dtype="bfloat16"),
    "exact": lambda: table(tso.layers.Embedding, sparse_mode="exact"),
    "exact_bags": lambda: table(sparse_mode="exact"),
    "collection": collection,
}


def compiled(name, after=lambda layer: 0.0):
    """The optimized HLO of a step, and its layer."""
    layer, inputs, optimizer = STEPS[name]()
    layer(*inputs)
    optimizer.build(layer.trainable_weights)

    @tf.function(jit_compile=True)
    def step(inputs):
        old = after(layer)
        with tf.GradientTape() as tape:
            results = tf.nest.flatten(layer(*inputs))
            loss = sum(tf.reduce_sum(tf.cast(one, tf.float32) ** 2) for one in results)
        optimizer.apply(tape.gradient(loss, layer.trainable_weights), layer.trainable_weights)
        return loss, old

    program = compiler()(step.experimental_get_compiler_ir(inputs)("hlo").encode()).decode()
    assert program.startswith("HloModule"), program[:2000]
    return program, layer


def our_calls(program):
    return [line for line in program.splitlines() if 'custom_call_target="tf_sparse_ops"' in line]


def out_of_order(program):
    """The operands and results of our calls that are not row-major."""
    arrays = [
        array
        for line in our_calls(program)
        for array in re.findall(r"\w+\[[\d,]+\]\{([\d,]+)", line.partition("custom_call_target")[0])
    ]
    assert arrays
    orders = [list(map(int, array.split(","))) for array in arrays]
    return [order for order in orders if order != sorted(order, reverse=True)]


def large_work(program):
    """The ops that write a whole array of the large variables' size."""
    kinds = re.findall(rf"= \w+\[(?:\d+,)*{ROWS}[,\]]\S* ([\w-]+)\(", program)
    assert "parameter" in kinds
    return [kind for kind in kinds if kind not in FREE]


def copies_of(program, weight):
    sizes = ",".join(map(str, weight.shape))
    return re.findall(rf"= \w+\[{sizes}\]\S* copy\(", program)


def aliased_shapes(program):
    """The shapes of the arguments whose memory a result takes over."""
    header = program.partition("\n")[0]
    arguments = re.findall(r"\w+\[([\d,]*)\]", header.split("entry_computation_layout=")[1])
    return [arguments[int(i)] for i in re.findall(r"\((\d+), \{\}, \w+-alias\)", header)]


@pytest.mark.parametrize("setting", [None, "all"])
@pytest.mark.parametrize("name", STEPS)
def test_variables_are_updated_in_place_and_our_calls_get_row_major_arrays(
    monkeypatch, name, setting
):
    if setting:
        monkeypatch.setenv("TSO_XLA_KERNELS", setting)
    program, layer = compiled(name)
    large = [weight for weight in layer.weights if weight.name in ("kernel", "embeddings")]
    for weight in large:
        assert ",".join(map(str, weight.shape)) in aliased_shapes(program)
        assert copies_of(program, weight) == []
    if large[0].name == "embeddings":  # A kernel is read whole.
        assert large_work(program) == []
    updates = [line for line in our_calls(program) if 'action = "update"' in line]
    assert bool(updates) == bool(our_calls(program)) == (setting == "all")
    if setting:
        assert out_of_order(program) == []
        assert all("output_to_operand_aliasing={" in line for line in updates)


def test_without_the_layouts_a_gradient_comes_in_another_order(monkeypatch):
    monkeypatch.setenv("TSO_XLA_KERNELS", "all")
    call_module = xla_names.gen_xla_ops.xla_call_module

    def without_layouts(*args, module, **kwargs):
        module, count = re.subn(rb", (operand|result)_layouts = \[.*?xindex>\]", b"", module)
        assert count == 2
        return call_module(*args, module=module, **kwargs)

    monkeypatch.setattr(stablehlo.gen_xla_ops, "xla_call_module", without_layouts)
    assert out_of_order(compiled("convolution")[0]) != []


def test_a_planted_copy_is_seen(monkeypatch):
    monkeypatch.setenv("TSO_XLA_KERNELS", "all")
    program, layer = compiled("bags", after=lambda layer: tf.identity(layer.embeddings))
    assert copies_of(program, layer.embeddings) != [] != large_work(program)
