"""Private names of TensorFlow: variables, graphs, tapes and strategies."""

from __future__ import annotations

import collections
import contextlib
import inspect
import sys
import traceback
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import CodeType
from typing import Any, TypeAlias, TypeVar

import keras
import tensorflow as tf
from tensorflow.core.framework import variable_pb2
from tensorflow.python.distribute import distribute_lib
from tensorflow.python.distribute.ps_values import AggregatingVariable
from tensorflow.python.distribute.sharded_variable import ShardedVariable
from tensorflow.python.distribute.values import DistributedVariable, MirroredVariable
from tensorflow.python.eager.backprop_util import FlattenNestedIndexedSlices as flatten_rows
from tensorflow.python.eager.context import eager_mode
from tensorflow.python.eager.record import (
    could_possibly_record,
    record_operation,
    should_record_backprop,
    stop_recording,
)
from tensorflow.python.framework import op_def_registry
from tensorflow.python.framework.auto_control_deps_utils import register_read_only_resource_op
from tensorflow.python.framework.composite_tensor_gradient import CompositeTensorGradient
from tensorflow.python.framework.ops import (
    _gradient_registry,
    add_exit_callback_to_default_func_graph,
)
from tensorflow.python.ops import (
    resource_variable_ops,
)
from tensorflow.python.ops.parallel_for import control_flow_ops, pfor
from tensorflow.python.types.internal import IndexedSlices as AnyIndexedSlices

from tf_sparse_ops._private.aliases import AnyVariable, Op

__all__ = [
    "AggregatingVariable",
    "AnyIndexedSlices",
    "CompositeTensorGradient",
    "DistributedVariable",
    "MirroredVariable",
    "ShardedVariable",
    "could_possibly_record",
    "eager_mode",
    "flatten_rows",
    "op_def_registry",
    "pfor",
    "record_operation",
    "register_read_only_resource_op",
    "should_record_backprop",
    "stop_recording",
    "variable_pb2",
]

Computed = TypeVar("Computed", tf.Tensor, list[tf.Tensor])
Vectorized: TypeAlias = pfor.WrappedTensor
VectorizedCall: TypeAlias = pfor._PforInput
CompositeTensor = tf.__internal__.CompositeTensor
TensorLike = tf.__internal__.types.Tensor
is_resource_variable = resource_variable_ops.is_resource_variable
variable_accessed = resource_variable_ops.variable_accessed


def tensor_id(tensor: tf.Tensor) -> int:
    """The number by which a gradient tape knows `tensor`."""
    return int(tensor._id)


def handle_shape(handle: tf.Tensor) -> tf.TensorShape:
    """The static shape of the variable behind `handle`."""
    data = resource_variable_ops.get_eager_safe_handle_data(handle)
    known = data is not None and data.is_set and data.shape_and_type
    return tf.TensorShape(data.shape_and_type[0].shape if known else None)


def handle_dtype(handle: tf.Tensor) -> tf.DType:
    """Its dtype, which is known where its shape is."""
    data = resource_variable_ops.get_eager_safe_handle_data(handle)
    return tf.as_dtype(data.shape_and_type[0].dtype)


def stored(variable: AnyVariable) -> tf.Variable:
    """The TensorFlow variable inside a Keras variable, neither cast nor brought up to date."""
    return variable._value if isinstance(variable, keras.Variable) else variable


def copies_of(variable: AnyVariable) -> tuple[tf.Variable, ...]:
    """The plain variables or slices that hold the values of `variable`: one for each replica."""
    variable = stored(variable)
    if isinstance(variable, DistributedVariable):
        return tuple(variable.values)
    return (variable.get() if isinstance(variable, AggregatingVariable) else variable,)


def scratch_variable(value: tf.Tensor) -> tf.Variable:
    """An eager variable that no strategy, checkpoint or tape gets to know."""
    return resource_variable_ops.ResourceVariable(value, trainable=False)


def undistributed_variables(**attributes: object) -> contextlib.AbstractContextManager[None]:
    """A scope in which no strategy gets to make a new variable. Each is given `attributes`."""

    def create(_: object, **arguments: Any) -> tf.Variable:
        names = ("initial_value", "trainable", "name", "dtype", "shape")
        variable = resource_variable_ops.ResourceVariable(**{x: arguments[x] for x in names})
        vars(variable).update(attributes)
        return variable

    return tf.variable_creator_scope(create)


def worker_count(strategy: tf.distribute.experimental.ParameterServerStrategy) -> int:
    """How many workers take steps."""
    return int(strategy._cluster_resolver.cluster_spec().num_tasks("worker"))


def unique_id(variable: AnyVariable) -> str:
    """The name under which Keras keeps state for `variable`. All its replicas have the same."""
    variable = stored(variable)
    if isinstance(variable, DistributedVariable):
        variable = variable.values[0]
    else:
        for holder in (variable, getattr(variable, "handle", variable)):
            if hasattr(holder, "_distributed_container"):
                variable = holder._distributed_container().values[0]
                break
    return str(variable._unique_id)


def is_graph_variable(variable: tf.Variable) -> bool:
    """Whether `variable` belongs to a v1 graph."""
    return bool(variable._in_graph_mode)


def write_op(variable: tf.Variable) -> Op:
    """The op that reads of `variable` follow, if a write in a graph returned it."""
    return getattr(variable, "_parent_op", None)


def strategy_of(variable: AnyVariable) -> tf.distribute.Strategy:
    """The strategy in whose scope `variable` was made, or None."""
    return getattr(stored(variable), "_distribute_strategy", None)


def update_policy(variable: DistributedVariable) -> Any:
    """What a distributed variable does with a write."""
    return variable._policy


def replica_id() -> int | None:
    """The local number of the running replica, or None outside `Strategy.run`."""
    context = tf.distribute.get_replica_context() if tf.distribute.has_strategy() else None
    if context is None:
        return None
    return tf.get_static_value(context._replica_id) or 0


@contextlib.contextmanager
def creation_scope() -> Iterator[None]:
    """Leaves any function being traced, and any one replica.

    In a replica, a deferred restore or an assignment would reach only that replica's copy.
    """
    with tf.init_scope(), contextlib.ExitStack() as stack:
        if replica_id() is not None:
            mode = distribute_lib._CrossReplicaThreadMode(tf.distribute.get_strategy())
            distribute_lib._push_per_thread_mode(mode)
            stack.callback(distribute_lib._pop_per_thread_mode)
        yield


def present_scope() -> Callable[[], contextlib.AbstractContextManager[object]]:
    """Makes scopes whose ops go where they would go now: to eager mode, or to this function."""
    if tf.executing_eagerly():
        return tf.init_scope
    graph = tf.compat.v1.get_default_graph()
    return lambda: (
        contextlib.nullcontext() if next(enclosing_graphs(), None) is graph else graph.as_default()
    )


def named_under(path: str) -> contextlib.AbstractContextManager[object]:
    """A scope in which the names of new variables start with `path`, whatever is around it."""
    return tf.compat.v1.name_scope(path and f"{path}/")


def recording(tape: tf.GradientTape) -> contextlib.AbstractContextManager[None]:
    """A scope in which `tape` records, whether or not it did before."""
    return tape._ensure_recording()


def updated_replica() -> int | None:
    """The copy of a variable on which a strategy is running a function, as it will on each."""
    return distribute_lib.get_update_replica_id()


def enclosing_graphs() -> Iterator[tf.Graph]:
    """The function graphs being traced, innermost first."""
    graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
    while graph is not None and graph.building_function:
        yield graph
        graph = getattr(graph, "outer_graph", None)


def calls_of(function: Callable[..., object] | CodeType) -> Iterator[dict[str, Any]]:
    """The local variables of each call of `function` that is under way, innermost first."""
    code = getattr(function, "__code__", function)
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return (frame.f_locals for frame in frames if frame.f_code is code)


def in_vectorized_map() -> bool:
    """Whether `tf.vectorized_map` is tracing its function."""
    return next(calls_of(control_flow_ops._pfor_impl), None) is not None


def kept_by_graph(name: str, graph: tf.Graph | None = None) -> dict[Any, Any]:
    """A dict that lives as long as `graph`, or as the one that is being built."""
    graph = graph or tf.compat.v1.get_default_graph()
    if not hasattr(graph, "_tso_kept"):
        graph._tso_kept = collections.defaultdict(dict)
    return graph._tso_kept[name]


def replace_input(op: tf.Operation, position: int, tensor: tf.Tensor) -> None:
    """Changes an input of an op in a graph that is being traced."""
    op._update_input(position, tensor)


def run_before(first: tf.Operation, others: Sequence[tf.Operation]) -> None:
    """Makes earlier ops of the function that is being traced wait for `first` in the end."""

    def add_edges() -> None:
        for op in others:
            op._add_control_input(first)

    add_exit_callback_to_default_func_graph(add_edges)


def keep_with_graph(value: object) -> None:
    """Keeps `value` alive for as long as the function or graph that is being built."""
    innermost = [] if tf.executing_eagerly() else [tf.compat.v1.get_default_graph()]
    for graph in list(enclosing_graphs()) or innermost:
        kept_by_graph("alive", graph)[id(value)] = value


def with_gradient(function: Callable[..., tuple[Computed, object]], *inputs: tf.Tensor) -> Computed:
    """`tf.custom_gradient(function)(*inputs)`.

    In a graph TensorFlow would register the gradient for good, and with it keep the graph and all
    its variables. Here that entry goes when the graph does.
    """
    result = tf.custom_gradient(function)(*inputs)
    if tf.executing_eagerly():
        return result
    op = tf.nest.flatten(result)[0].op
    name, registry = op.get_attr("_gradient_op_type").decode(), _gradient_registry._registry
    gradient = registry[name]["type"]
    keep_with_graph(gradient)
    reference = weakref.ref(gradient, lambda _: registry.pop(name))
    registry[name]["type"] = lambda *args: reference()(*args)  # type: ignore[misc]
    return result


def before_remat(gradient: tf.Tensor) -> tf.Tensor:
    """`gradient` as it was before `tf.recompute_grad`, which `keras.remat` is, passed it on.

    That op only refuses a second derivative. Any other custom gradient must stay in the path.
    """
    op = gradient.op
    if op.type != "IdentityN" or "_gradient_op_type" not in op.node_def.attr:
        return gradient
    function = _gradient_registry.lookup(op.get_attr("_gradient_op_type").decode())
    for name in ("tape_grad_fn", "grad_fn"):
        is_closure = inspect.isfunction(function)
        function = inspect.getclosurevars(function).nonlocals.get(name) if is_closure else None
    is_remat = getattr(function, "__qualname__", "").startswith("recompute_grad.")
    return before_remat(op.inputs[gradient.value_index]) if is_remat else gradient


def is_captured_from_a_graph(placeholder: tf.Tensor) -> bool:
    """Whether `placeholder` stands for a tensor that the graph around its own computes."""
    captures = getattr(placeholder.graph, "captures", ())
    return any(inner is placeholder and tf.is_symbolic_tensor(outer) for outer, inner in captures)


def before_capture(tensor: tf.Tensor) -> tf.Tensor:
    """The tensor of an outer graph that `tensor` stands for, or else itself."""
    captures = getattr(tensor.graph, "captures", ()) if tf.is_symbolic_tensor(tensor) else ()
    return next((before_capture(outer) for outer, inner in captures if inner is tensor), tensor)


def placeholders_for(handle: tf.Tensor) -> Iterator[tf.Tensor]:
    """The placeholder of `handle` in each function that is being traced and has used it."""
    for graph in reversed(list(enclosing_graphs())):
        handle = next((inner for outer, inner in graph.captures if outer is handle), None)
        if handle is not None:
            yield handle
