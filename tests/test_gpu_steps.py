"""Whole steps fit a GPU. Most of this reads TensorFlow's table of kernels, and needs no GPU."""

import functools

import numpy as np
import pytest
import tensorflow as tf
from support import assert_close, random
from tensorflow.python.framework import kernels
from tensorflow.python.ops import control_flow_util_v2

import tf_sparse_ops as tso

IDS = [7, 3, 7, 1, 9]


def step_for(read, optimizer, variables):
    optimizer.build(variables)

    def step(ids):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.square(read(ids)))
        optimizer.apply(tape.gradient(loss, variables), variables)

    return step


def table_step(key=None, dtype=tf.float32, cls=tso.optimizers.Adam, **options):
    table = tf.Variable(random((10, 4), dtype=dtype))
    trained = table if key is None else tso.SliceVariable(table, key)
    return step_for(lambda ids: tf.gather(table, ids), cls(0.1, **options), [trained]), table


def slice_step(key):
    table = tf.Variable(random((10, 4)))
    view = tso.SliceVariable(table, tf.Variable(IDS, dtype=tf.int64) if key is None else key)
    return step_for(lambda _: view, tso.optimizers.AdamW(0.1), [view]), table


def layer_step(mode):
    layer = tso.layers.Embedding(10, 4)
    layer.build()
    layer.set_weights([random((10, 4))])
    optimizer = tso.optimizers.AdamW(0.1, sparse_mode=mode)
    return step_for(layer, optimizer, layer.weights), layer.embeddings


STEPS = {
    "sparse": table_step,
    "bfloat16": lambda: table_step(dtype=tf.bfloat16),
    "nadam": lambda: table_step(cls=tso.optimizers.Nadam),
    "rowwise": lambda: table_step(cls=tso.optimizers.RowwiseAdagrad),
    "clipped": lambda: table_step(global_clipnorm=1.0),
    "averaged": lambda: table_step(use_ema=True),
    "rows_of_a_lookup": lambda: table_step(np.s_[5:]),
    "row_set_of_a_lookup": lambda: table_step([9, 7]),
    "coordinates_of_a_lookup": lambda: table_step(np.s_[[7, 1], [0, 3]]),
    "columns": lambda: slice_step(np.s_[:, 1:3]),
    "moving": lambda: slice_step(None),
    "lazy_layer": lambda: layer_step("lazy"),
    "exact_layer": lambda: layer_step("exact"),
}
# These decide on the host whether a step updates.
WAITING = {
    "accumulated": lambda: table_step(gradient_accumulation_steps=2),
    "overwritten": lambda: table_step(use_ema=True, ema_overwrite_frequency=2),
}


@functools.cache
def gpu_kernels(op_type):
    found = kernels.get_registered_kernels_for_op(op_type).kernel
    usable = [k for k in found if k.device_type in ("GPU", "DEFAULT") and not k.label]
    return sorted(usable, key=lambda k: (k.device_type != "GPU", -k.priority))


needs_gpu_kernels = pytest.mark.skipif(
    not (tf.test.is_built_with_cuda() and gpu_kernels("ResourceSliceRead")),
    reason="TensorFlow or this package was built without CUDA",
)


def kernel_of(op):
    for kernel in gpu_kernels(op.type):
        allowed = {c.name: c.allowed_values.list.type for c in kernel.constraint}
        if all(op.node_def.attr[name].type in types for name, types in allowed.items()):
            return kernel
    return None


def is_on_the_host(op, arguments, position):
    """Whether the GPU kernel of `op` keeps one of its inputs or outputs in host memory."""
    if "CPU:0" in op.device:
        return True
    names = []
    for argument in arguments:
        count = op.get_attr(argument.number_attr) if argument.number_attr else 1
        count = len(op.get_attr(argument.type_list_attr)) if argument.type_list_attr else count
        names += [argument.name] * count
    # A condition is lowered to Switch ops, which read it on the host.
    return names[position] in (*kernel_of(op).host_memory_arg, "cond")


def is_folded(tensor):
    op = tensor.op
    return op.type == "Const" or (
        op.type != "Placeholder" and not op.op_def.is_stateful and all(map(is_folded, op.inputs))
    )


def ops_with_branches(graph):
    for op in graph.get_operations():
        yield op
        for name in {"then_branch", "else_branch"} & set(op.node_def.attr):
            shapes = [tensor.shape for tensor in op.inputs[1:]]
            yield from ops_with_branches(
                control_flow_util_v2.get_func_graph(op, shapes, op.get_attr(name).name)
            )


def fetches(graph):
    """The tensors that an op needs on the host but another leaves on the GPU."""
    return [
        f"{tensor.name} for {op.name}"
        for op in graph.get_operations()
        for position, tensor in enumerate(op.inputs)
        if tensor.dtype != tf.resource
        and tensor.op.type != "Placeholder"
        and is_on_the_host(op, op.op_def.input_arg, position)
        and not is_on_the_host(tensor.op, tensor.op.op_def.output_arg, tensor.value_index)
        and not is_folded(tensor)
    ]


@pytest.fixture
def as_on_a_gpu_host(monkeypatch):
    return lambda: monkeypatch.setattr(tso._backends.id_ops, "_has_gpu", lambda: True)


def graph_of(name):
    with tf.device("/CPU:1"):  # Stands for the GPU.
        step = tf.function((STEPS | WAITING)[name]()[0], autograph=False)
    return step.get_concrete_function(tf.TensorSpec([len(IDS)], tf.int64)).graph


@needs_gpu_kernels
@pytest.mark.parametrize("name", [*STEPS, *WAITING])
def test_every_op_has_a_gpu_kernel_and_none_waits_for_the_gpu(as_on_a_gpu_host, name):
    as_on_a_gpu_host()
    graph = graph_of(name)
    placed = [op for op in ops_with_branches(graph) if "CPU:0" not in op.device]
    assert [op.name for op in placed if op.type != "Placeholder" and not kernel_of(op)] == []
    assert bool(fetches(graph)) == (name in WAITING), fetches(graph)


def train(name, wrap=lambda step: step):
    step, table = (STEPS | WAITING)[name]()
    step = wrap(step)
    for _ in range(2):
        step(tf.constant(IDS, tf.int64))
    return table.numpy()


@pytest.mark.parametrize("name", [*STEPS, *WAITING])
def test_steps_run_with_soft_placement_off(device, as_on_a_gpu_host, name):
    with tf.device("/CPU:0"):
        expected = train(name)
    as_on_a_gpu_host()
    before = tf.config.get_soft_device_placement()
    tf.config.set_soft_device_placement(False)
    try:
        actual = train(name, functools.partial(tf.function, autograph=False))
    finally:
        tf.config.set_soft_device_placement(before)
    assert_close(actual, expected, 2e-2 if name == "bfloat16" else 1e-4)


def test_eager_bounds_stay_on_the_host():
    with tf.device("/GPU:0" if tf.config.get_visible_devices("GPU") else "/CPU:1"):
        view = tso.SliceVariable(tf.Variable(tf.ones([4, 3])), np.s_[1:, :2])
        *bounds, _ = view._view().region.inputs()
    assert {bound.device[-5:] for bound in bounds} == {"CPU:0"}


def test_ids_are_checked_on_the_device_of_their_table():
    with tf.device("/CPU:1"):
        table, optimizer = tf.Variable(tf.ones([4, 3])), tso.optimizers.SGD()

    @tf.function
    def step(ids):
        optimizer.apply([tf.IndexedSlices(tf.ones([1, 3]), ids)], [table])

    graph = step.get_concrete_function(tf.TensorSpec([1], tf.int64)).graph
    checks = [op for op in graph.get_operations() if op.type == "CheckSliceIndices"]
    assert [op.device for op in checks] == [table.device]
