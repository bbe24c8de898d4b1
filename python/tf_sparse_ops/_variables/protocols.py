"""The private protocols through which TensorFlow and Keras come to treat a slice as a variable."""

from __future__ import annotations

import weakref
from typing import Any

import tensorflow as tf

from tf_sparse_ops._backends.views import View
from tf_sparse_ops._private import keras_names, tf_names
from tf_sparse_ops._private.aliases import AnyVariable, Op, TapeGradient
from tf_sparse_ops._variables import pending
from tf_sparse_ops._variables.checkpointing import SavesNothing
from tf_sparse_ops._variables.core import SliceCore, default_name
from tf_sparse_ops._variables.selections import Selection

MOVING_MESSAGE = (
    "{name} is a moving index set: its indices are a tensor or a variable. A stock optimizer would "
    "attach its state to positions and not to ids. Use one of tf_sparse_ops.optimizers."
)


class _SliceGradient(tf_names.CompositeTensorGradient):
    # There must be exactly one component: a second one breaks the gradient of while_loop.
    def get_gradient_components(self, value: SliceHandle) -> tf.Tensor:
        return value.slice._storage.handle

    def replace_gradient_components(self, value: SliceHandle, gradient: TapeGradient) -> tf.Tensor:
        # With unconnected_gradients="zero", a tape gives zeros that have the slice's shape already.
        if isinstance(gradient, tf.Tensor) and (
            not gradient.shape.is_compatible_with(value.slice._storage.shape)
            or (
                tf.is_symbolic_tensor(gradient)
                and gradient.op.type == "ZerosLike"
                and gradient.shape.as_list() == value.slice.shape.as_list()
            )
        ):
            return gradient
        return value.slice._cut(gradient)


class SliceHandle(tf_names.CompositeTensor):
    """What a slice gives as its `handle`.

    With the parent's own handle, a raw op would read or write the wrong elements. This cannot
    become a tensor, so such an op raises, while tapes still follow it to the parent's gradient.
    """

    __composite_gradient__ = _SliceGradient()
    dtype = tf.resource

    def __init__(self, owner: ActsAsResourceVariable) -> None:
        self.slice = owner

    @property
    def _id(self) -> int:
        return tf_names.tensor_id(self.slice._storage.handle)

    @property
    def _type_spec(self) -> Any:
        return self.__tf_tensor__()

    def __tf_tensor__(self, dtype: tf.DType | None = None, name: str | None = None) -> tf.Tensor:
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
        return pending.for_writing(self.slice._storage, self.slice._elements())


class _SliceTraceType(tf.types.experimental.TraceType):
    """A `tf.function` is traced once for each slice that is passed to it."""

    def __init__(self, owner: ActsAsResourceVariable) -> None:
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


class ActsAsResourceVariable(SavesNothing):
    """What tapes, `tf.function` and the four families of stock optimizers ask of a variable."""

    _should_act_as_resource_variable = True
    _save_slice_info = None
    # Set on a moving set that one of our optimizers trains. Keras's LossScaleOptimizer may wrap
    # that optimizer, and then asks for the slice's `_unique_id`, which is otherwise refused.
    _has_state_by_id = False

    def __init__(self, parent: AnyVariable, selection: Selection, name: str | None) -> None:
        super().__init__(parent, selection, name)
        path = name or default_name(keras_names.label(parent))
        # v1 names slots after this, so a Saver finds no state that was saved for another region.
        self._slot_prefix = f"{path}_{self._digest}"
        if (original := selection.original) is not None:
            self._slot_prefix = getattr(original, "path", None) or default_name(original.name)
        if self._in_graph_mode:
            # v1 optimizers know a resource variable by an op of this type. It is never run.
            with self.graph.as_default(), tf.init_scope(), tf.compat.v1.name_scope(None):
                self._dummy = self._make_dummy()
                self._op = self._dummy[0].op
                self._slot_prefix = self._op.name
                self._fetched = self.read_value()
        self._link_from_parent()

    def __tf_tracing_type__(self, context: object) -> _SliceTraceType:
        return _SliceTraceType(self)

    def _refuse_if_moving(self) -> None:
        if self._moving is not None:
            raise ValueError(MOVING_MESSAGE.format(name=self.name))

    @property
    def handle(self) -> SliceHandle:
        """Lets tapes and optimizers find the slice. It is not a tensor."""
        return SliceHandle(self)

    @property
    def op(self) -> Op:
        """The op that stands for the slice in a v1 graph, or the write that returned it."""
        if self._is_result_of_write:
            return self._write_op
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
        if not self._has_state_by_id:
            self._refuse_if_moving()
        self._refuse_state_of_other_regions()
        return f"{self._slot_prefix}_{self._number}"

    def _as_graph_element(self) -> tf.Tensor | None:
        return self._fetched if self._in_graph_mode else None

    def to_proto(self, export_scope: str | None = None) -> Any:
        """Describes the slice in a collection of a meta graph, so that the collection is kept.

        TensorFlow can import only whole variables. So it makes a dummy variable of this, which
        raises if it is run.
        """
        if not self._in_graph_mode:
            raise RuntimeError(f"{self.name} is not in a v1 graph, so it has no to_proto.")
        if export_scope is not None and not self._op.name.startswith(export_scope):
            return None
        handle, read = self._dummy
        names = {"variable": handle, "snapshot": read, "initializer": self._storage.initializer}
        prefix = "" if export_scope is None else export_scope.rstrip("/") + "/"
        return tf_names.variable_pb2.VariableDef(
            **{f"{role}_name": x.name.removeprefix(prefix) for role, x in names.items()},
            is_resource=True,
            trainable=self.trainable,
        )

    def _make_dummy(self) -> tuple[tf.Tensor, tf.Tensor]:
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


def _to_tensor(
    value: SliceCore, dtype: tf.DType | None = None, name: str | None = None, as_ref: bool = False
) -> tf.Tensor:
    if as_ref:  # Only colocation asks for a reference, and it must not cost a read.
        return tf.convert_to_tensor(value._storage.handle)
    if dtype is not None and not dtype.is_compatible_with(value.dtype):
        raise ValueError(f"{value.name} has dtype {value.dtype.name}, but {dtype.name} is needed.")
    return value.read_value()


tf.register_tensor_conversion_function(ActsAsResourceVariable, _to_tensor, priority=50)
