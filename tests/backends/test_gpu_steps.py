"""Whole steps fit a GPU. Most of this reads TensorFlow's table of kernels, and needs no GPU."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import assert_close, random
from tensorflow.python.framework import kernels
from tensorflow.python.ops import control_flow_util_v2

import tf_sparse_ops as tso
from tf_sparse_ops._backends import id_ops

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


def layer_step(layer, inputs=lambda ids: [ids], cls=tso.optimizers.AdamW, **options):
    layer.build()
    for weight in layer.weights:
        if weight.dtype == "float32":
            weight.assign(random(weight.shape))
    table = layer.trainable_weights[0]
    optimizer = cls(0.1, **options)
    return step_for(
        lambda ids: layer(*inputs(ids), training=True), optimizer, layer.trainable_weights
    ), table


def bag_step(inputs=lambda ids: [ids[None]], layer=None, **options):
    return layer_step(tso.layers.EmbeddingBag(10, 4, **layer or {}), inputs, **options)


def weighted(ids):
    return ids[None], tf.ones_like(ids[None], tf.float32)


def ragged(ids):
    splits = tf.stack([0, 2, tf.size(ids, tf.int64)])
    return [tf.RaggedTensor.from_row_splits(ids, splits, validate=False)]


def dense_step(key):
    kernel = tf.Variable(random((10, 4)))
    optimizer = tso.optimizers.Adam(0.1)
    inputs = tf.constant(random((2, 10)))
    return step_for(lambda _: inputs @ kernel, optimizer, [tso.SliceVariable(kernel, key)]), kernel


def collection_step():
    bags, rows = tso.layers.EmbeddingBag(10, 4, mask_zero=True), tso.layers.Embedding(10, 4)
    layer = tso.layers.EmbeddingCollection({"bags": bags, "rows": rows})
    layer.build()
    layer.set_weights([random((10, 4))] * 2)
    parts = tso.optimizers.RowwiseAdagrad(0.1), tso.optimizers.Adam()
    optimizer = tso.optimizers.SplitOptimizer(*parts, global_clipnorm=1.0)

    def read(ids):
        found = layer({"bags": ids[None], "rows": ids})
        return found["bags"] + found["rows"]

    return step_for(read, optimizer, layer.trainable_weights), bags.embeddings


def reset_step():
    table, optimizer = tf.Variable(random((10, 4))), tso.optimizers.Adam(0.1)
    optimizer.build([table])
    return lambda ids: optimizer.reset_rows(table, ids), table


STEPS = {
    "sparse": table_step,
    "bfloat16": lambda: table_step(dtype=tf.bfloat16),
    "stochastic": lambda: table_step(dtype=tf.bfloat16, rounding="stochastic"),
    "nadam": lambda: table_step(cls=tso.optimizers.Nadam),
    "rowwise": lambda: table_step(cls=tso.optimizers.RowwiseAdagrad),
    "partial_rowwise": lambda: table_step(cls=tso.optimizers.PartialRowwiseAdam),
    "per_row": lambda: table_step(bias_correction="per_row"),
    "clipped": lambda: table_step(global_clipnorm=1.0),
    "averaged": lambda: table_step(use_ema=True),
    "tracked": lambda: table_step(track_changes=True),
    "reset": reset_step,
    "rows_of_a_lookup": lambda: table_step(np.s_[5:]),
    "row_set_of_a_lookup": lambda: table_step([9, 7]),
    "coordinates_of_a_lookup": lambda: table_step(np.s_[[7, 1], [0, 3]]),
    "columns": lambda: slice_step(np.s_[:, 1:3]),
    "moving": lambda: slice_step(None),
    "columns_of_a_product": lambda: dense_step(np.s_[:, [3, 1]]),
    "rows_of_a_product": lambda: dense_step(np.s_[2:5]),
    "entries_of_a_product": lambda: dense_step(np.s_[[7, 1], [0, 3]]),
    "lazy_layer": lambda: layer_step(tso.layers.Embedding(10, 4)),
    "exact_layer": lambda: layer_step(tso.layers.Embedding(10, 4), sparse_mode="exact"),
    "bags": bag_step,
    "weighted_bags": lambda: bag_step(weighted, {"combiner": "sqrtn"}),
    "masked_bags": lambda: bag_step(layer={"mask_zero": True, "combiner": "mean"}),
    "ragged_bags": lambda: bag_step(ragged),
    "exact_bags": lambda: bag_step(sparse_mode="exact"),
    "clipped_bags": lambda: bag_step(clipnorm=1.0),
    "sharded_bags": lambda: bag_step(layer={"shards": 2}),
    "value_clipped_bags": lambda: bag_step(clipvalue=0.1),
    "collection": collection_step,
    # The rest must wait. docs/gpu.md says why.
    "accumulated": lambda: table_step(gradient_accumulation_steps=2),
    "overwritten": lambda: table_step(use_ema=True, ema_overwrite_frequency=2),
    "scaled_masked_bags": lambda: bag_step(
        layer={"mask_zero": True},
        cls=lambda rate: tso.optimizers.LossScaleOptimizer(tso.optimizers.Adam(rate)),
    ),
    "keys": lambda: layer_step(tso.layers.DynamicEmbedding(10, 4)),
}
WAITING = {"accumulated", "overwritten", "scaled_masked_bags", "keys"}
IDS_SPECS = [tf.TensorSpec([len(IDS)], tf.int64)] + [
    tf.TensorSpec([None], dtype) for dtype in (tf.int32, tf.int64)
]
# The size of their result depends on values, so their kernels wait without a word in the table.
WAIT_INSIDE = ("Where", "Unique", "DynamicPartition", "SparseSegment", "Segment", "Ragged")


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


def is_left_to_the_cpu(op):
    # A key map is on the CPU, which here cannot be told from the device of its table.
    return "CPU:0" in op.device or op.type.startswith("KeyMap")


def is_on_the_host(op, arguments, position):
    """Whether the GPU kernel of `op` keeps one of its inputs or outputs in host memory."""
    if is_left_to_the_cpu(op):
        return True
    names = []
    for argument in arguments:
        count = op.get_attr(argument.number_attr) if argument.number_attr else 1
        count = len(op.get_attr(argument.type_list_attr)) if argument.type_list_attr else count
        names += [argument.name] * count
    # A condition is lowered to Switch ops, which read it on the host.
    return names[position] in (*kernel_of(op).host_memory_arg, "cond")


def ops_with_branches(graph):
    for op in graph.get_operations():
        yield op
        for name in {"then_branch", "else_branch"} & set(op.node_def.attr):
            shapes = [tensor.shape for tensor in op.inputs[1:]]
            yield from ops_with_branches(
                control_flow_util_v2.get_func_graph(op, shapes, op.get_attr(name).name)
            )


def is_made_on_the_host(tensor):
    if tensor.op.type == "Placeholder":  # A function's argument.
        return tensor.dtype in (tf.int32, tf.resource, tf.string)
    return is_on_the_host(tensor.op, tensor.op.op_def.output_arg, tensor.value_index)


def unused(graph):
    """The ops that TensorFlow prunes, such as those of a gradient's form for stock optimizers."""
    ops = set(graph.get_operations())
    waiting = [*(x.op for x in graph.outputs), *(op for op in ops if op.op_def.is_stateful)]
    while waiting:
        if (op := waiting.pop()) in ops:
            ops.remove(op)
            waiting += [*(x.op for x in op.inputs), *op.control_inputs]
    return ops


def waits(graph):
    """Each tensor that an op needs on the host but finds on the GPU, and each op that waits."""
    pruned = unused(graph)
    ops = [op for op in ops_with_branches(graph) if op.type != "Placeholder" and op not in pruned]
    inside = [op.name for op in ops if op.type.startswith(WAIT_INSIDE) and "CPU:0" not in op.device]
    return inside + [
        f"{tensor.name} for {op.name}"
        for op in ops
        for position, tensor in enumerate(op.inputs)
        if tensor.dtype != tf.resource
        and is_on_the_host(op, op.op_def.input_arg, position)
        and not is_made_on_the_host(tensor)
    ]


def uploads(graph):
    """Each tensor that an op needs on the GPU but finds on the host. Constants go only once."""
    pruned = unused(graph)
    return [
        f"{tensor.name} for {op.name}"
        for op in graph.get_operations()
        if op not in pruned
        for position, tensor in enumerate(op.inputs)
        if tensor.dtype != tf.resource
        and tf.get_static_value(tensor) is None
        and is_made_on_the_host(tensor)
        and not is_on_the_host(op, op.op_def.input_arg, position)
    ]


@pytest.fixture
def as_on_a_gpu_host(monkeypatch):
    return lambda: monkeypatch.setattr(tso._backends.id_ops, "has_gpu", lambda: True)


@needs_gpu_kernels
@pytest.mark.parametrize("name", STEPS)
def test_every_op_has_a_gpu_kernel_and_none_waits_for_the_gpu(as_on_a_gpu_host, name):
    as_on_a_gpu_host()
    with tf.device("/CPU:1"):  # Stands for the GPU.
        step = tf.function(STEPS[name]()[0], autograph=False)
    for spec in IDS_SPECS:
        graph = step.get_concrete_function(spec).graph
        placed = [op for op in ops_with_branches(graph) if not is_left_to_the_cpu(op)]
        assert [op.name for op in placed if op.type != "Placeholder" and not kernel_of(op)] == []
        assert bool(waits(graph)) == (name in WAITING), (spec, waits(graph))


@needs_gpu_kernels
def test_every_op_that_joins_the_replicas_has_a_gpu_kernel(as_on_a_gpu_host, mirrored):
    as_on_a_gpu_host()
    with mirrored.scope():
        train, _ = collection_step()
    step = tf.function(lambda ids: mirrored.run(train, [ids]), autograph=False)
    ops = step.get_concrete_function(IDS_SPECS[2]).graph.get_operations()
    placed = [op for op in ops if "CPU:1" in op.device and op.type != "Placeholder"]
    assert "SplitV" in [op.type for op in placed]
    assert [op.name for op in placed if not kernel_of(op)] == []


@needs_gpu_kernels
@pytest.mark.parametrize(
    "step",
    [lambda x: tf.reshape(x, tf.constant([1, -1], tf.int64)), lambda x: tf.where(x > 0)],
    ids=["constant", "inside"],
)
def test_a_planted_wait_is_seen(step):
    graph = tf.function(step, autograph=False).get_concrete_function(IDS_SPECS[0]).graph
    assert len(waits(graph)) == 1


def test_a_variable_on_an_old_card_is_refused_before_any_launch(monkeypatch):
    monkeypatch.setattr(tso._backends.choice, "_old_cards", lambda: ["CPU:1"])
    with tf.device("/CPU:0"):
        assert tso.SliceVariable(tf.Variable([1.0, 2.0]), 1).numpy() == 2
    with tf.device("/CPU:1"), pytest.raises(RuntimeError, match="compute capability is below"):
        tso.SliceVariable(tf.Variable([1.0, 2.0]), 1).numpy()


def train(name, wrap=lambda step: step):
    step, table = STEPS[name]()
    step = wrap(step)
    for _ in range(2):
        step(tf.constant(IDS, tf.int64))
    return table.numpy()


@pytest.mark.parametrize("name", STEPS)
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
    assert_close(actual, expected, 2e-2 if name in ("bfloat16", "stochastic") else 1e-4)


def test_eager_bounds_stay_on_the_host():
    with tf.device("/GPU:0" if tf.config.get_visible_devices("GPU") else "/CPU:1"):
        view = tso.SliceVariable(tf.Variable(tf.ones([4, 3])), np.s_[1:, :2])
        *bounds, _ = view._elements().region.inputs()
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


def test_ids_of_a_table_on_a_gpu_get_no_op_that_would_check_nothing():
    @tf.function
    def checked(device):
        return id_ops.checked(tf.constant([1]), 4, device)

    for device, count in [("/job:worker/device:GPU:1", 0), ("/device:CPU:0", 1)]:
        ops = checked.get_concrete_function(device).graph.get_operations()
        assert [op.type for op in ops].count("CheckSliceIndices") == count


@pytest.mark.parametrize("size", [0, 1, 2047, 2048, 2049, 10_000])
def test_a_running_sum_for_a_gpu_is_made_of_short_ones(as_on_a_gpu_host, size):
    as_on_a_gpu_host()
    counts = np.random.default_rng(size).integers(0, 2**40, size)
    add_up = tf.function(id_ops.running_sum, autograph=False)
    for shape in ([size], [None]):
        traced = add_up.get_concrete_function(tf.TensorSpec(shape, tf.int64))
        assert traced(counts).numpy().tolist() == counts.cumsum().tolist()
        sums = [op.inputs[0] for op in traced.graph.get_operations() if op.type == "Cumsum"]
        assert [one.shape[1:] for one in sums] == [[1], [2048]]


@needs_gpu_kernels
def test_bags_of_a_shape_known_only_at_run_time_upload_nothing(as_on_a_gpu_host):
    as_on_a_gpu_host()
    with tf.device("/CPU:1"):
        step = tf.function(bag_step(lambda ids: [ids])[0], autograph=False)
    graph = step.get_concrete_function(tf.TensorSpec([None, None], tf.int64)).graph
    assert uploads(graph) == []
    planted = tf.function(lambda ids: ids * tf.shape(ids, tf.int64)[0], autograph=False)
    assert len(uploads(planted.get_concrete_function(IDS_SPECS[2]).graph)) == 1


@pytest.mark.parametrize("shape", [(3, 2), (3, 0), (0, 2), (1, 1)])
def test_bags_of_any_such_shape_are_right(shape):
    layer, ids = tso.layers.EmbeddingBag(10, 4, combiner="sum"), np.ones(shape, np.int64)
    step, table = layer_step(layer, cls=tso.optimizers.SGD)
    expected = table.numpy()
    expected[1] *= 1 - 0.1 * 2 * shape[0] * shape[1] ** 2
    tf.function(step, input_signature=[tf.TensorSpec([None, None], tf.int64)])(ids)
    assert_close(table, expected)


def test_under_xla_the_length_of_bags_may_depend_on_values(cpu, xla_backend):
    layer = tso.layers.EmbeddingBag(10, 4, combiner="sum")
    ids, kept = np.array([[1, 2, 3], [4, 5, 6]]), np.array([True, False, True])
    look_up = tf.function(lambda x, y: layer(tf.boolean_mask(x, y, axis=1)), jit_compile=True)
    assert_close(look_up(ids, kept), layer.embeddings.numpy()[ids[:, kept]].sum(1))


def test_keras_leaves_xla_off_for_keys_beside_a_hidden_gpu(monkeypatch):
    """Keras asks for physical devices, and XLA takes no strings."""
    card = tf.config.PhysicalDevice("/physical_device:GPU:0", "GPU")
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda kind=None: [card])
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind=None: [])
    layer = tso.layers.DynamicEmbedding(10, 4)
    model = keras.Sequential([keras.Input([], dtype="string"), layer])
    model.compile(tso.optimizers.SGD(), "mse")
    assert not model.jit_compile
    model.train_on_batch(tf.constant(["a", "b"]), tf.ones([2, 4]))
