"""Every private TensorFlow or Keras name that this package imports, calls or reads.

`tests/test_internals.py` fails, naming the culprit, when a release moves one. The private methods
that our subclasses implement for TensorFlow are in `_protocols.py`.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend import Variable as KerasVariable
from keras.src.backend.common.stateless_scope import in_stateless_scope
from keras.src.saving.keras_saveable import KerasSaveable
from keras.src.utils import tracking
from tensorflow.compiler.tf2xla.ops import gen_xla_ops
from tensorflow.compiler.xla import xla_data_pb2
from tensorflow.core.framework import variable_pb2, versions_pb2
from tensorflow.core.protobuf import saved_object_graph_pb2
from tensorflow.python.distribute import distribute_lib
from tensorflow.python.distribute.ps_values import AggregatingVariable
from tensorflow.python.distribute.sharded_variable import ShardedVariable
from tensorflow.python.distribute.values import DistributedVariable, MirroredVariable
from tensorflow.python.eager.backprop_util import FlattenNestedIndexedSlices as flatten_rows
from tensorflow.python.eager.context import eager_mode
from tensorflow.python.eager.record import could_possibly_record, record_operation, stop_recording
from tensorflow.python.framework import op_def_registry
from tensorflow.python.framework.auto_control_deps_utils import register_read_only_resource_op
from tensorflow.python.framework.composite_tensor_gradient import CompositeTensorGradient
from tensorflow.python.ops import (
    gen_resource_variable_ops,
    gen_state_ops,
    gen_training_ops,
    resource_variable_ops,
)
from tensorflow.python.ops.parallel_for import pfor
from tensorflow.python.saved_model.save_context import in_save_context
from tensorflow.python.trackable.base import WeakTrackableReference
from tensorflow.python.types.internal import IndexedSlices as AnyIndexedSlices

__all__ = [
    "AggregatingVariable",
    "AnyIndexedSlices",
    "CompositeTensorGradient",
    "DistributedVariable",
    "KerasSaveable",
    "KerasVariable",
    "MirroredVariable",
    "ShardedVariable",
    "could_possibly_record",
    "eager_mode",
    "flatten_rows",
    "gen_resource_variable_ops",
    "gen_state_ops",
    "gen_training_ops",
    "gen_xla_ops",
    "in_save_context",
    "in_stateless_scope",
    "op_def_registry",
    "pfor",
    "record_operation",
    "register_read_only_resource_op",
    "resource_variable_ops",
    "stop_recording",
    "variable_pb2",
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


def copies_of(variable: Any) -> tuple[tf.Variable, ...]:
    """The plain variables or slices that hold the values of `variable`: one for each replica."""
    variable = stored(variable)
    if isinstance(variable, DistributedVariable):
        return tuple(variable.values)
    return (variable.get() if isinstance(variable, AggregatingVariable) else variable,)


def scratch_variable(value: tf.Tensor) -> tf.Variable:
    """An eager variable that no strategy, checkpoint or tape gets to know."""
    return resource_variable_ops.ResourceVariable(value, trainable=False)


def table_weight(layer: keras.layers.Embedding) -> keras.Variable:
    """The weight that holds the table. With LoRA, `layer.embeddings` is a sum and not a weight."""
    return layer._embeddings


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


def write_op(variable: tf.Variable) -> Any:
    """The op that reads of `variable` follow, if a write in a graph returned it."""
    return getattr(variable, "_parent_op", None)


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


class _Dependencies(list[Any]):
    """The checkpoint dependencies of a variable that has slices."""

    def __init__(self, links: list[Any]) -> None:
        super().__init__(links)
        self.names = {link.name for link in links}

    def __reduce__(self) -> tuple[Any, ...]:
        # A Keras variable pickles this list, and a copy of it has no slices.
        return list, ([link for link in self if not isinstance(link, WeakTrackableReference)],)


def _dependencies(owner: Any) -> _Dependencies:
    owner._maybe_initialize_trackable()
    links = owner._unconditional_checkpoint_dependencies
    if not isinstance(links, _Dependencies):
        links = _Dependencies(links)
        object.__setattr__(owner, "_self_unconditional_checkpoint_dependencies", links)
    return links


def link_weakly(owner: Any, prefix: str, dependency: Any) -> None:
    """Makes checkpoints of `owner` reach `dependency` while it lives, as `prefix` and a number."""
    links = _dependencies(owner)
    name = next(name for i in itertools.count() if (name := f"{prefix}{i}") not in links.names)
    links.append(WeakTrackableReference(name, dependency))
    links.names.add(name)
    weakref.finalize(dependency, _unlink, weakref.ref(links), name).atexit = False
    owner._handle_deferred_dependencies(name, dependency)


def _unlink(reference: weakref.ref[_Dependencies], name: str) -> None:
    if (links := reference()) is not None:
        links.names.discard(name)
        del links[next(i for i, link in enumerate(links) if link.name == name)]


def has_absent_dependencies(owner: Any) -> bool:
    """Whether a restore has found dependencies in its file that `owner` lacks."""
    return bool(owner._deferred_dependencies)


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


class SavedObject:
    """An object in a checkpoint that is being restored."""

    def __init__(self, restore: Any, number: int) -> None:
        self._restore, self.number = restore, number

    @functools.cached_property
    def children(self) -> dict[str, SavedObject]:
        """The objects that its edges lead to, by the names of the edges."""
        edges = self._restore.object_graph_proto.nodes[self.number].children
        return {edge.local_name: SavedObject(self._restore, edge.node_id) for edge in edges}

    def matches_so_far(self) -> dict[int, Any]:
        """The live object that the restore has found for each saved one, by its number."""
        return dict(self._restore.object_by_proto_id)

    def matches_outside_optimizers(self) -> dict[int, Any]:
        """The same for a restore that is under way, along paths that pass no Keras optimizer."""
        view = self._restore.graph_view
        found, queue = {0: view.root}, collections.deque([SavedObject(self._restore, 0)])
        while queue:
            saved = queue.popleft()
            if isinstance(found[saved.number], keras.optimizers.Optimizer) or not saved.children:
                continue
            for name, child in view.list_children(found[saved.number]):
                if name in saved.children and saved.children[name].number not in found:
                    found[saved.children[name].number] = child
                    queue.append(saved.children[name])
        return found


def on_unmatched_edge(owner: Any, name: str, notify: Callable[[SavedObject], None]) -> None:
    """Calls `notify` when a restore finds that `owner` lacks the edge `name`, before any write."""

    class Listener(list[Any]):
        def append(self, position: Any) -> None:
            del owner._deferred_dependencies[name]
            notify(SavedObject(position.checkpoint, position.proto_id))

    owner._deferred_dependencies[name] = Listener()


def restored_without(restored: Any, other: Any) -> bool:
    """Whether the last checkpoint that gave `restored` a value had none for `other`."""
    for variable in (restored, other):
        variable._maybe_initialize_trackable()
    return bool(restored._update_uid > other._update_uid)


def entry_path(store: Any) -> str | None:
    """Where in a Keras file `store` reads or writes at present. None for a plain dict."""
    return getattr(store, "_h5_entry_path", None)


def recording(tape: tf.GradientTape) -> contextlib.AbstractContextManager[None]:
    """A scope in which `tape` records, whether or not it did before."""
    return tape._ensure_recording()


def in_update() -> bool:
    """Whether a strategy is running a function on one copy of a variable, as it will on each."""
    return distribute_lib.get_update_replica_id() is not None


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


def keep_with_graph(value: object) -> None:
    """Keeps `value` alive for as long as the function that is being traced."""
    for graph in enclosing_graphs():
        graph._tso_kept = {**getattr(graph, "_tso_kept", {}), id(value): value}


class OptimizerState:
    """The private state of a Keras optimizer, under stable names."""

    def __init__(self, optimizer: keras.optimizers.Optimizer) -> None:
        self._optimizer = optimizer

    @property
    def calls(self) -> keras.Variable:
        """How often `apply` has run. With gradient accumulation this is more than `iterations`."""
        return self._optimizer._iterations

    @property
    def weights(self) -> list[Any]:
        """What `build` was given."""
        return list(self._optimizer._trainable_variables)

    def decays(self, variable: Any) -> bool:
        """Whether weight decay, if there is any, applies to `variable`."""
        return bool(self._optimizer._use_weight_decay(variable))

    def unbuild(self, kept: int) -> None:
        """Undoes `build`, before which the optimizer had `kept` variables."""
        optimizer = self._optimizer
        with tracking.DotNotTrackScope():
            optimizer._variables = list(optimizer._variables)[:kept]
            optimizer._trainable_variables, optimizer._trainable_variables_indices = [], {}
            is_variable, _ = optimizer._tracker.config["variables"]
            optimizer._tracker = tracking.Tracker(
                {"variables": (is_variable, optimizer._variables)}
            )
        optimizer.built = False

    def inherit_exclusion(self, variable: Any, source: Any) -> None:
        """Excludes `variable` from weight decay if `source` was."""
        excluded: set[str] = getattr(self._optimizer, "_exclude_from_weight_decay", set())
        pattern = getattr(self._optimizer, "_exclude_from_weight_decay_pattern", None)
        if unique_id(source) in excluded or (pattern is not None and pattern.search(source.name)):
            excluded.add(unique_id(variable))

    def overwrite_with_gradients(self, grads: Any, variables: Any) -> None:
        """Sets the scale variables of float8 layers, which take no update."""
        self._optimizer._overwrite_variables_directly_with_gradients(grads, variables)


def is_multi_optimizer(optimizer: keras.optimizers.Optimizer) -> bool:
    """Whether `optimizer` is a `MultiOptimizer`, which Keras 3.12 lacks."""
    return isinstance(optimizer, getattr(keras.optimizers, "MultiOptimizer", ()))


def claim(variable: Any) -> None:
    """Lets Keras's LossScaleOptimizer key a moving slice that one of our optimizers trains."""
    for copy in copies_of(variable):
        copy._claimed = True
