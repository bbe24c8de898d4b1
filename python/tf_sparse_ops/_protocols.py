"""The private protocols through which TensorFlow and Keras come to treat a slice as a variable."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tf_sparse_ops import _gradients, _internals
from tf_sparse_ops._ops import View
from tf_sparse_ops._region import Region

MOVING_MESSAGE = (
    "{name} is a moving index set: its indices are a tensor or a variable. A stock optimizer would "
    "attach its state to positions and not to ids. Use one of tf_sparse_ops.optimizers."
)


class _SliceGradient(_internals.CompositeTensorGradient):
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
        return _gradients.cut(gradient, value.slice._view().region)


class SliceHandle(_internals.CompositeTensor):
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
        return _internals.tensor_id(self.slice._root.handle)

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
        return self.slice._view()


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
        taken = _internals.linked_names(self.parent)
        names = (f"{self._LINK}{self._digest}_{i}" for i in itertools.count())
        name = next(name for name in names if name not in taken)
        _internals.link_weakly(self.parent, name, self)
        parent = weakref.ref(self.parent)

        def unlink() -> None:
            if (owner := parent()) is not None:
                _internals.unlink(owner, name)

        weakref.finalize(self, unlink)

    def _trackable_children(self, save_type: Any = None, **kwargs: Any) -> dict[str, Any]:
        return {"parent": self.parent, self._EDGE + self._digest: self._empty_node}

    @functools.cached_property
    def _empty_node(self) -> Any:
        return _internals.AutoTrackable()

    def _other_region(self) -> ValueError:
        return ValueError(
            f"The checkpoint was saved for another region than that of {self.name}, so its "
            "optimizer state does not fit. Make the same slice, or restore the parent alone."
        )

    def _refuse_state_of_other_regions(self) -> None:
        """Raises before a step if a restore brought the slots of a slice that this one replaces.

        The restore itself cannot notice where no edge leads from the optimizer to the slice.
        """
        if self._moving is not None:
            return
        for name, has_slots, restored in _internals.absent_dependencies(self.parent, self):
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
        _internals.write_plain_object(proto)

    def __tf_tracing_type__(self, context: Any) -> Any:
        return _SliceTraceType(self)


class ActsAsResourceVariable(tf.Variable, _internals.TensorLike):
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
        self._in_graph_mode = _internals.is_graph_variable(root)
        self._distribute_strategy = _internals.strategy_of(root)
        # v1 names slots after this, so a Saver finds no state that was saved for another region.
        self._slot_prefix = f"{name}_{self._digest}"
        if self._in_graph_mode:
            # v1 optimizers know a resource variable by an op of this type. It is never run.
            with root.graph.as_default(), tf.init_scope(), tf.compat.v1.name_scope(None):
                self._op = tf.raw_ops.VarHandleOp(
                    dtype=self.dtype, shape=self.shape, name=self._slot_prefix
                ).op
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

    def _strided_slice_assign(
        self, begin: Any, end: Any, strides: Any, value: Any, **masks: Any
    ) -> Any:
        """What `s[key].assign(value)` calls, where `key` holds tensors."""
        masks.pop("name", None)
        places = tf.strided_slice(self._places(), begin, end, strides, **masks)
        return self._write_at(places, value, "set")


def _to_tensor(value: Any, dtype: Any = None, name: Any = None, as_ref: bool = False) -> tf.Tensor:
    if as_ref:  # Only colocation asks for this, and must not cost a read.
        return tf.convert_to_tensor(value._root.handle)
    if dtype is not None and not dtype.is_compatible_with(value.dtype):
        raise ValueError(f"{value.name} has dtype {value.dtype.name}, but {dtype.name} is needed.")
    return value.read_value()


tf.register_tensor_conversion_function(ActsAsResourceVariable, _to_tensor, priority=50)


class DeferredVariable(keras.Variable):
    """A Keras variable with updates that wait until it is read, written or saved."""

    catch_up: Callable[[], None]
    catch_up_region: Callable[[Region], None]

    @classmethod
    def adopt(
        cls,
        variable: keras.Variable,
        catch_up: Callable[[], None],
        catch_up_region: Callable[[Region], None] | None = None,
    ) -> None:
        """Makes `variable` call `catch_up` before any access. Keras has no hook for its class."""
        variable.__class__ = cls
        variable.catch_up = catch_up
        variable.catch_up_region = catch_up_region or (lambda _: catch_up())

    def _make_current(self) -> None:
        if self._value is None:
            return
        if _internals.in_save_context():  # What is exported must hold values, and none of our ops.
            with _internals.eager_mode():
                self.catch_up()
        else:
            self.catch_up()

    @property
    def value(self) -> Any:
        """The TensorFlow variable, brought up to date."""
        if not _internals.asked_for_a_key():
            self._make_current()
        return super().value

    @property
    def handle(self) -> tf.Tensor:
        """The handle alone, as a gradient tape asks for it on each step."""
        return self._value.handle

    def _direct_assign(self, value: Any) -> None:
        self._make_current()
        super()._direct_assign(value)

    def _trackable_children(self, *args: Any, **kwargs: Any) -> Any:
        # A checkpoint walks all objects before it reads or restores any, so they agree.
        self._make_current()
        return super()._trackable_children(*args, **kwargs)
