"""Every private TensorFlow or Keras name that this package imports, calls or reads.

`tests/test_internals.py` fails, naming the culprit, when a release moves one. The private methods
that our subclasses implement for TensorFlow are in `_protocols.py`.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.common.stateless_scope import in_stateless_scope
from tensorflow.compiler.tf2xla.ops import gen_xla_ops
from tensorflow.compiler.xla import xla_data_pb2
from tensorflow.core.framework import versions_pb2
from tensorflow.core.protobuf import saved_object_graph_pb2
from tensorflow.python.distribute import distribute_lib
from tensorflow.python.distribute.ps_values import AggregatingVariable
from tensorflow.python.distribute.sharded_variable import ShardedVariable
from tensorflow.python.distribute.values import DistributedVariable, MirroredVariable
from tensorflow.python.eager.context import eager_mode
from tensorflow.python.eager.record import could_possibly_record, record_operation, stop_recording
from tensorflow.python.framework import op_def_registry
from tensorflow.python.framework.auto_control_deps_utils import register_read_only_resource_op
from tensorflow.python.framework.composite_tensor_gradient import CompositeTensorGradient
from tensorflow.python.ops import gen_training_ops, resource_variable_ops
from tensorflow.python.saved_model.save_context import in_save_context
from tensorflow.python.trackable.base import WeakTrackableReference

__all__ = [
    "AggregatingVariable",
    "CompositeTensorGradient",
    "DistributedVariable",
    "MirroredVariable",
    "ShardedVariable",
    "could_possibly_record",
    "eager_mode",
    "gen_training_ops",
    "gen_xla_ops",
    "in_save_context",
    "in_stateless_scope",
    "op_def_registry",
    "record_operation",
    "register_read_only_resource_op",
    "resource_variable_ops",
    "stop_recording",
    "xla_data_pb2",
]

AutoTrackable = tf.__internal__.tracking.AutoTrackable
CompositeTensor = tf.__internal__.CompositeTensor
TensorLike = tf.__internal__.types.Tensor
is_resource_variable = resource_variable_ops.is_resource_variable
variable_accessed = resource_variable_ops.variable_accessed


def in_xla() -> bool:
    """Whether the ops being traced will be compiled by XLA."""
    return not tf.executing_eagerly() and tf.__internal__.get_enclosing_xla_context() is not None


def xla_misfolds_transposes() -> bool:
    """Whether the ops being traced must do without transposes, even those inside XLA's gather.

    The XLA of TensorFlow 2.20 folds a unary op on a transposed constant into the wrong order, and
    even a variable is a constant once a shape depends on it.
    """
    return tf.__version__.startswith("2.20.") and in_xla()


def tensor_id(tensor: tf.Tensor) -> int:
    """The number by which a gradient tape knows `tensor`."""
    return int(tensor._id)


def handle_shape(handle: tf.Tensor) -> tf.TensorShape:
    """The static shape of the variable behind `handle`."""
    data = resource_variable_ops.get_eager_safe_handle_data(handle)
    known = data is not None and data.is_set and data.shape_and_type
    return tf.TensorShape(data.shape_and_type[0].shape if known else None)


def stored(variable: Any) -> Any:
    """The TensorFlow variable inside a Keras variable, neither cast nor brought up to date."""
    return variable._value if isinstance(variable, keras.Variable) else variable


def replace_stored(variable: keras.Variable, value: tf.Variable) -> None:
    """Makes a Keras variable wrap another TensorFlow variable of the same shape."""
    variable._value = value


def asked_for_a_key() -> bool:
    """Whether the caller's caller is a stock optimizer that wants only a variable's identity."""
    return sys._getframe(2).f_code.co_name == "_var_key"


def show_averages(wrapper: Any, inner: Any) -> None:
    """Lets SwapEMAWeights, which unwraps one optimizer only, find the averages of `inner`."""
    if hasattr(inner, "_model_variables_moving_average"):
        for name in ("_trainable_variables", "_model_variables_moving_average"):
            vars(wrapper)[name] = tuple(getattr(inner, name))


def unique_id(variable: Any) -> str:
    """The key under which Keras keeps state for `variable`; the same for each of its replicas."""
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


def strategy_of(variable: Any) -> tf.distribute.Strategy | None:
    """The strategy in whose scope `variable` was made."""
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


def link_weakly(owner: Any, name: str, dependency: Any) -> None:
    """Makes checkpoints of `owner` reach `dependency`, without keeping that alive."""
    owner._maybe_initialize_trackable()
    owner._unconditional_checkpoint_dependencies.append(WeakTrackableReference(name, dependency))
    owner._handle_deferred_dependencies(name, dependency)


def linked_names(owner: Any) -> set[str]:
    """The names of the checkpoint dependencies of `owner`."""
    owner._maybe_initialize_trackable()
    return {link.name for link in owner._unconditional_checkpoint_dependencies}


def unlink(owner: Any, name: str) -> None:
    """Undoes `link_weakly`."""
    links = owner._unconditional_checkpoint_dependencies
    links[:] = [link for link in links if link.name != name]


def absent_dependencies(owner: Any, present: Any) -> Iterator[tuple[str, bool, list[str]]]:
    """Describes each saved dependency that `owner` lacks, in restores that did not reach `present`.

    Yields its name, whether a restored v1 or legacy optimizer has slots for it, and the saved names
    of all variables that were restored.
    """
    for name, positions in owner._deferred_dependencies.items():
        for saved in positions:
            matched = saved.checkpoint.object_by_proto_id
            if any(found is present for found in matched.values()):
                continue
            nodes = [saved.checkpoint.object_graph_proto.nodes[number] for number in matched]
            owners = {slot.original_variable_node_id for n in nodes for slot in n.slot_variables}
            yield name, saved.proto_id in owners, [a.full_name for n in nodes for a in n.attributes]


def write_plain_object(proto: Any) -> None:
    """Describes a SavedModel node as an object with no behaviour, which any process can load."""
    version = versions_pb2.VersionDef(producer=1, min_consumer=1)
    proto.user_object.CopyFrom(
        saved_object_graph_pb2.SavedUserObject(identifier="_generic_user_object", version=version)
    )


def enclosing_graphs() -> Iterator[tf.Graph]:
    """The function graphs being traced, innermost first."""
    graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
    while graph is not None and graph.building_function:
        yield graph
        graph = getattr(graph, "outer_graph", None)


class OptimizerState:
    """The private state of a Keras optimizer, under stable names."""

    def __init__(self, optimizer: keras.optimizers.Optimizer) -> None:
        self._optimizer = optimizer

    @property
    def calls(self) -> keras.Variable:
        """How often `apply` has run. With gradient accumulation this is more than `iterations`."""
        return self._optimizer._iterations

    def decays(self, variable: Any) -> bool:
        """Whether weight decay applies to `variable`."""
        return self._optimizer.weight_decay is not None and bool(
            self._optimizer._use_weight_decay(variable)
        )

    def inherit_exclusion(self, variable: Any, source: Any) -> None:
        """Excludes `variable` from weight decay if `source` was."""
        excluded: set[str] = getattr(self._optimizer, "_exclude_from_weight_decay", set())
        pattern = getattr(self._optimizer, "_exclude_from_weight_decay_pattern", None)
        if unique_id(source) in excluded or (pattern is not None and pattern.search(source.name)):
            excluded.add(unique_id(variable))

    def overwrite_with_gradients(self, grads: Any, variables: Any) -> tuple[Any, Any]:
        """Handles the scale variables of float8 layers, and returns the other pairs."""
        return self._optimizer._overwrite_variables_directly_with_gradients(grads, variables)


def claim(variable: Any) -> None:
    """Lets Keras's LossScaleOptimizer key a moving slice that one of our optimizers trains."""
    for copy in variable.values if isinstance(variable, DistributedVariable) else [variable]:
        copy._claimed = True
