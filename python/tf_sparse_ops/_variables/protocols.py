"""The private protocols through which TensorFlow and Keras come to treat a slice as a variable."""

from __future__ import annotations

import functools
import itertools
import weakref
from typing import Any

import tensorflow as tf

from tf_sparse_ops._backends.views import View
from tf_sparse_ops._gradients import recording
from tf_sparse_ops._private import tf_names, trackables
from tf_sparse_ops._variables import pending

MOVING_MESSAGE = (
    "{name} is a moving index set: its indices are a tensor or a variable. A stock optimizer would "
    "attach its state to positions and not to ids. Use one of tf_sparse_ops.optimizers."
)


class _SliceGradient(tf_names.CompositeTensorGradient):
    # There must be exactly one component: a second one breaks the gradient of while_loop.
    def get_gradient_components(self, value: SliceHandle) -> tf.Tensor:
        return value.slice._root.handle

    def replace_gradient_components(self, value: SliceHandle, gradient: Any) -> tf.Tensor:
        # With unconnected_gradients="zero", a tape gives zeros that have the slice's shape already.
        if isinstance(gradient, tf.Tensor) and (
            not gradient.shape.is_compatible_with(value.slice._root.shape)
            or (
                tf.is_symbolic_tensor(gradient)
                and gradient.op.type == "ZerosLike"
                and gradient.shape.as_list() == value.slice.shape.as_list()
            )
        ):
            return gradient
        return recording.cut(gradient, value.slice._elements().region)


class SliceHandle(tf_names.CompositeTensor):
    """What a slice gives as its `handle`.

    With the parent's own handle, a raw op would read or write the wrong elements. This cannot
    become a tensor, so such an op raises, while tapes still follow it to the parent's gradient.
    """

    __composite_gradient__ = _SliceGradient()
    dtype = tf.resource

    def __init__(self, owner: Any) -> None:
        self.slice = owner

    @property
    def _id(self) -> int:
        return tf_names.tensor_id(self.slice._root.handle)

    @property
    def _type_spec(self) -> Any:
        return self.__tf_tensor__()

    def __tf_tensor__(self, dtype: Any = None, name: Any = None) -> Any:
        raise TypeError(
            f"{self.slice.name} is a SliceVariable and has no resource of its own, so this op "
            "cannot take its handle. Use its methods, or pass its parent's handle to "
            "tf_sparse_ops.raw_ops."
        )

    def __repr__(self) -> str:
        return f"<handle of the SliceVariable {self.slice.name}, which raw ops cannot take>"

    def fixed_view(self) -> View:
        """The slice's elements, for a stock optimizer."""
        self.slice._refuse_if_moving()
        view: View = self.slice._view()
        pending.before_write(self.slice._root, view.region)
        return view


class _SliceTraceType(tf.types.experimental.TraceType):
    """A `tf.function` is traced once for each slice that is passed to it."""

    def __init__(self, owner: Any) -> None:
        self._owner = weakref.ref(owner)
        self._number = owner._number

    def is_subtype_of(self, other: Any) -> bool:
        return bool(self == other)

    def most_specific_common_supertype(self, others: Any) -> Any:
        return self if all(self == other for other in others) else None

    def placeholder_value(self, placeholder_context: Any) -> Any:
        return self._owner()

    def to_tensors(self, value: Any) -> list[tf.Tensor]:
        return []

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _SliceTraceType) and self._number == other._number

    def __hash__(self) -> int:
        return hash(self._number)


class SavesNothing:
    """Makes a slice a node of checkpoints and SavedModels that holds no value.

    One edge leads to the parent. The other leads to an empty node and is named after the region.
    Restoring asks for the saved name before any tensor is written, which is where another region's
    state is refused.
    """

    _EDGE = "region_"
    _LINK = "slice_"
    parent: Any
    name: Any
    _digest: Any
    _moving: Any

    def _link_from_parent(self) -> None:
        """Without this, v1 and legacy optimizers drop the slots of a slice that nothing tracks."""
        trackables.link_weakly(self.parent, f"{self._LINK}{self._digest}_", self)

    def _trackable_children(self, save_type: Any = None, **kwargs: Any) -> dict[str, Any]:
        return {"parent": self.parent, self._EDGE + self._digest: self._empty_node}

    @functools.cached_property
    def _empty_node(self) -> Any:
        return trackables.AutoTrackable()

    def _other_region(self) -> ValueError:
        return ValueError(
            f"The checkpoint was saved for another region than that of {self.name}, so its "
            "optimizer state does not fit. Make the same slice, or restore the parent alone."
        )

    def _refuse_state_of_other_regions(self) -> None:
        """Raises before a step if a restore brought the slots of a slice that this one replaces.

        The restore itself cannot notice where no edge leads from the optimizer to the slice.
        """
        if self._moving is not None or not trackables.has_absent_dependencies(self.parent):
            return
        for name, has_slots, restored in trackables.absent_dependencies(self.parent, self):
            if name.startswith(self._LINK):
                digest = name.split("_")[1]  # The names of Keras's slots contain it.
                if has_slots or any(digest in variable for variable in restored):
                    raise self._other_region()

    def _lookup_dependency(self, name: str, cached_dependencies: Any = None) -> Any:
        if name.startswith(self._EDGE) and name != self._EDGE + self._digest:
            raise self._other_region()
        return self._trackable_children().get(name)

    def _gather_saveables_for_checkpoint(self) -> dict[str, Any]:
        return {}

    def _export_to_saved_model_graph(self, *args: Any, **kwargs: Any) -> list[Any]:
        return []

    def _write_object_proto(self, proto: Any, options: Any) -> None:
        trackables.write_plain_object(proto)

    def __tf_tracing_type__(self, context: Any) -> Any:
        return _SliceTraceType(self)


class ActsAsResourceVariable(tf.Variable, tf_names.TensorLike):
    """What the four families of stock optimizers ask of a variable.

    This does not derive from ResourceVariable, since TensorFlow's C++ reads those by their handle.
    """

    _should_act_as_resource_variable = True
    _save_slice_info = None
    _numbers = itertools.count()
    _claimed = False  # By one of our optimizers, which Keras's LossScaleOptimizer may then wrap.

    def _start(self, root: tf.Variable, name: str) -> None:
        self._root = root
        self._number = next(self._numbers)
        self._in_graph_mode = tf_names.is_graph_variable(root)
        self._distribute_strategy = tf_names.strategy_of(root)
        # v1 names slots after this, so a Saver finds no state that was saved for another region.
        self._slot_prefix = f"{name}_{self._digest}"
        if self._in_graph_mode:
            # v1 optimizers know a resource variable by an op of this type. It is never run.
            with root.graph.as_default(), tf.init_scope(), tf.compat.v1.name_scope(None):
                self._stand_in = self._make_stand_in()
                self._op = self._stand_in[0].op
                self._slot_prefix = self._op.name
                self._fetched = self.read_value()

    def _refuse_if_moving(self) -> None:
        if self._moving is not None:
            raise ValueError(MOVING_MESSAGE.format(name=self.name))

    @property
    def handle(self) -> SliceHandle:
        """Lets tapes and optimizers find the slice. It is not a tensor."""
        return SliceHandle(self)

    @property
    def op(self) -> tf.Operation:
        """The op that stands for the slice in a v1 graph."""
        if not self._in_graph_mode:
            raise AttributeError("SliceVariable.op exists only in a v1 graph.")
        return self._op

    @property
    def path(self) -> str:
        """What Keras names the slice's slots after."""
        return self._shared_name

    @property
    def _shared_name(self) -> str:
        self._refuse_if_moving()
        return self._slot_prefix

    @property
    def _unique_id(self) -> str:
        if not self._claimed:
            self._refuse_if_moving()
        self._refuse_state_of_other_regions()
        return f"{self._slot_prefix}_{self._number}"

    def _as_graph_element(self) -> tf.Tensor | None:
        return self._fetched if self._in_graph_mode else None

    def to_proto(self, export_scope: str | None = None) -> Any:
        """Describes the slice in a collection of a meta graph, so that the collection is kept.

        TensorFlow can import only whole variables. The one that it makes of this stands in for the
        slice, and raises if it is run.
        """
        if not self._in_graph_mode:
            raise RuntimeError(f"{self.name} is not in a v1 graph, so it has no to_proto.")
        if export_scope is not None and not self._op.name.startswith(export_scope):
            return None
        handle, read = self._stand_in
        names = {"variable": handle, "snapshot": read, "initializer": self._root.initializer}
        prefix = "" if export_scope is None else export_scope.rstrip("/") + "/"
        return tf_names.variable_pb2.VariableDef(
            **{f"{role}_name": x.name.removeprefix(prefix) for role, x in names.items()},
            is_resource=True,
            trainable=self.trainable,
        )

    def _make_stand_in(self) -> tuple[tf.Tensor, tf.Tensor]:
        message = (
            f"{self.name} is a SliceVariable, which has no resource of its own and cannot be "
            "imported from a meta graph. Make the slice again from its parent."
        )
        with tf.device("/CPU:0"):
            refusal = tf.raw_ops.Assert(condition=False, data=[message])
        with tf.control_dependencies([refusal]):
            handle = tf.raw_ops.VarHandleOp(
                dtype=self.dtype, shape=self.shape, name=self._slot_prefix
            )
        return handle, tf.raw_ops.ReadVariableOp(resource=handle, dtype=self.dtype)

    @staticmethod
    def from_proto(variable_def: Any, import_scope: str | None = None) -> Any:
        """Raises: a `VariableDef` cannot describe a slice."""
        raise TypeError("A SliceVariable cannot come from a proto. Slice the imported parent.")


def _to_tensor(value: Any, dtype: Any = None, name: Any = None, as_ref: bool = False) -> tf.Tensor:
    if as_ref:  # Only colocation asks for this, and must not cost a read.
        return tf.convert_to_tensor(value._root.handle)
    if dtype is not None and not dtype.is_compatible_with(value.dtype):
        raise ValueError(f"{value.name} has dtype {value.dtype.name}, but {dtype.name} is needed.")
    return value.read_value()


tf.register_tensor_conversion_function(ActsAsResourceVariable, _to_tensor, priority=50)
