"""Measures the work of a traced function, by running a copy of it and watching every op."""

import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.ops.resource_variable_ops import get_eager_safe_handle_data

v1 = tf.compat.v1

# These pass a buffer on without touching it.
FREE = {"ReadVariableOp", "Identity", "IdentityN", "Switch", "Merge", "Enter", "Exit", "_Recv"}


def largest_output(function, *args):
    """The most elements that any op computes in a call of a `tf.function`."""
    return largest_in(function.get_concrete_function(*args).graph, args, skip=FREE)


def largest_after_optimization(function, *args):
    """The most elements that any op gives, a read too, in the graph that TensorFlow really runs."""
    return max(size for _, size in outputs_after_optimization(function, *args))


def outputs_after_optimization(function, *args):
    """The type of each op in that graph, with the size of each output."""
    concrete = function.get_concrete_function(*args)
    context.enable_graph_collection()
    try:
        concrete(*args)
        graphs = context.export_run_metadata().function_graphs
    finally:
        context.disable_graph_collection()
    kept = {
        node.name
        for one in graphs
        for part in one.partition_graphs
        for node in part.node
        if node.op != "NoOp"
    }
    ops = [op for op in concrete.graph.get_operations() if op.name in kept]
    return [(op.type, output.shape.num_elements() or 0) for op in ops for output in op.outputs]


def largest_in(graph, args, skip=()):
    """The same for a function's graph. Its variables are copied, and stay as they are."""
    return max(size for op, size in outputs_of(graph, args) if op not in skip)


def cpu_of(device):
    """Replicas must stay apart, or their collective ops would wait for each other for ever."""
    return device and f"/CPU:{int(device.endswith('CPU:1'))}"


def outputs_of(graph, args):
    """The type of each op that runs, in branches and loops too, with the size of each output."""
    definition = graph.as_graph_def()
    for nodes in [definition.node, *(f.node_def for f in definition.library.function)]:
        for node in nodes:
            node.device = cpu_of(node.device)
    values = [(value, None, "") for value in args]
    deferred = tf.nest.flatten([get() for get in graph.deferred_external_captures])
    for outside, inside in [
        *graph.captures,
        *zip(deferred, graph.deferred_internal_captures, strict=True),
    ]:
        if outside.dtype != tf.resource:
            values.append((outside, None, ""))
            continue
        dtype = tf.as_dtype(get_eager_safe_handle_data(inside).shape_and_type[0].dtype)
        with tf.device(outside.device):
            value = tf.raw_ops.ReadVariableOp(resource=outside, dtype=dtype)
        values.append((value, dtype, cpu_of(outside.device)))
    values = [(value.numpy(), *rest) for value, *rest in values]

    config, metadata = v1.ConfigProto(device_count={"CPU": 2, "GPU": 0}), v1.RunMetadata()
    config.allow_soft_placement, config.operation_timeout_in_ms = True, 30_000
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    config.graph_options.optimizer_options.opt_level = v1.OptimizerOptions.L0
    with tf.Graph().as_default(), v1.Session(config=config) as session:
        inputs = []
        for value, dtype, device in values:
            with tf.device(device):
                anything = tf.TensorShape(None)
                inputs.append(tf.Variable(value, shape=anything) if dtype else tf.constant(value))
        session.run(v1.global_variables_initializer())
        tensors = [getattr(x, "handle", x) for x in inputs]
        ends = tf.graph_util.import_graph_def(
            definition,
            {
                name: tensor
                for x, tensor in zip(graph.inputs, tensors, strict=True)
                for name in (x.name, *[f"^{x.op.name}"] * bool(x.op._control_outputs))
            },
            [op.name for op in [*graph.control_outputs, *(x.op for x in graph.outputs)]],
            name="copy",
        )
        options = v1.RunOptions(trace_level=v1.RunOptions.SOFTWARE_TRACE)
        session.run(ends, options=options, run_metadata=metadata)
    for node in (n for device in metadata.step_stats.dev_stats for n in device.node_stats):
        if "copy/" in node.node_name:
            op = node.timeline_label.split(" = ")[1].partition("(")[0]
            for output in node.output:
                yield op, tf.TensorShape(output.tensor_description.shape).num_elements()
