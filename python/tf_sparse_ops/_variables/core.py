"""What a slice is made of, and the one path by which it reads and the one by which it writes."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import re
from collections.abc import Callable
from typing import Any, TypeVar, cast

import keras
import tensorflow as tf

from tf_sparse_ops import _backends
from tf_sparse_ops._backends import id_padding
from tf_sparse_ops._backends.dtypes import is_trainable
from tf_sparse_ops._backends.views import Ids, View
from tf_sparse_ops._geometry.numpy_keys import Key
from tf_sparse_ops._geometry.region import Region
from tf_sparse_ops._gradients import cutting, recording
from tf_sparse_ops._private import keras_names, tf_names
from tf_sparse_ops._private.aliases import AnyVariable, Op, TapeGradient, Value
from tf_sparse_ops._variables import pending, scatters, selections
from tf_sparse_ops._variables.selections import Moving, Selection

Method = TypeVar("Method", bound=Callable[..., Any])


def makes_ops(method: Method) -> Method:
    """Puts a method's ops in the parent's v1 graph, and after the write that gave this slice."""

    @functools.wraps(method)
    def wrapper(self: SliceCore, *args: Any, **kwargs: Any) -> Any:
        if self._write_op is None and not self._in_graph_mode:
            return method(self, *args, **kwargs)
        with contextlib.ExitStack() as stack:
            if self._in_graph_mode and not tf.inside_function():
                stack.enter_context(self.graph.as_default())
            if self._write_op is not None:
                stack.enter_context(tf.control_dependencies([self._write_op]))
            return method(self, *args, **kwargs)

    return cast(Method, tf.autograph.experimental.do_not_convert(wrapper))


def storage_of(parent: AnyVariable) -> tf.Variable:
    """The TensorFlow variable that stores the values of `parent`."""
    variable = tf_names.stored(parent)
    if isinstance(parent, keras.Variable):
        keras_names.check_backend()
        if variable is None:
            raise ValueError(f"{parent.path} has no value yet. Build its layer first.")
    if isinstance(variable, tf_names.AggregatingVariable):
        variable = variable.get()
    if not isinstance(variable, tf.Variable | tf_names.ShardedVariable):
        raise TypeError(f"parent must be a variable, but is of type {type(parent).__name__}.")
    if isinstance(variable, tf.Variable) and not tf_names.is_resource_variable(variable):
        raise TypeError(
            f"{variable.name} is a ref variable, but a slice needs a resource variable. Make it "
            "with use_resource=True, or call tf.compat.v1.enable_resource_variables() first."
        )
    dtype = variable.dtype
    if not (dtype.is_integer or dtype.is_bool or is_trainable(dtype)) or dtype.name.endswith(
        "int4"
    ):
        raise TypeError(
            f"{variable.name} has dtype {dtype.name}, but a slice needs booleans, integers, "
            "complex numbers, or floats of 16 bits or more."
        )
    return variable


def choose(
    parent: AnyVariable, key: Key, indices: Value | None, axis: int, sparse_gradient: bool
) -> Selection:
    """What the arguments of `SliceVariable` select."""
    if isinstance(parent, SliceCore):
        if parent._moving is not None:
            raise ValueError(
                f"{parent.name} is a moving index set and cannot be sliced. Slice its parent "
                "first, and give the indices to a slice of that."
            )
        base = parent._region
    elif tf.TensorShape(parent.shape).is_fully_defined():
        base = Region.whole(tuple(parent.shape))
    else:
        raise ValueError(f"{parent.name} has shape {parent.shape}, but a slice needs it all known.")
    selection = selections.select(base, key, indices, axis)
    return selection.with_sparse_gradient() if sparse_gradient else selection


def default_name(parent_name: str) -> str:
    """The name of a slice that was given none."""
    return re.sub(r"[^\w.\-/]", "_", parent_name.partition(":")[0]).lstrip("_-/") + "_slice"


def weight_of(variable: AnyVariable) -> AnyVariable:
    """The whole weight that `variable` is, or is a slice of."""
    while isinstance(variable, SliceCore):
        variable = variable.parent
    return variable


def original_of(variable: AnyVariable) -> AnyVariable:
    """The slice or weight that `variable` is, or is a float32 copy of."""
    original = variable._selection.original if isinstance(variable, SliceCore) else None
    return variable if original is None else original


def moving_of(variable: AnyVariable) -> Moving | None:
    """The index set of a moving slice."""
    return variable._moving if isinstance(variable, SliceCore) else None


class SliceCore(tf.Variable, tf_names.TensorLike):
    """A variable that views part of another.

    This does not derive from ResourceVariable, since TensorFlow's C++ reads those by their handle.

    A float32 copy of a 16-bit slice or weight is a slice too. It views a variable of its own, but
    has the name, the parent and the digest of its original, so its state is saved as that one's.

    Attributes:
        _storage: The plain TensorFlow variable that holds the values.
        _region: The elements in `_storage`. For a moving set, those among which it moves.
        _moving: The moving set, if it is one.
        _number: Tells it from every other slice.
        _write_op: What its reads and writes follow in a graph, if a write returned it.
    """

    _numbers = itertools.count()
    _storage: tf.Variable
    _write_op: Op = None
    _is_result_of_write = False

    def __init__(self, parent: AnyVariable, selection: Selection, name: str | None) -> None:
        storage = storage_of(parent)
        self._parent, self._selection = selection.parent_for(parent), selection
        self._region, self._moving = selection.region, selection.moving
        self._name = name or default_name(parent.name)
        if not re.fullmatch(r"[A-Za-z0-9.][\w.\-/]*", self._name):
            raise ValueError(f"name = {name!r} is not a valid name for a variable.")
        shape = self._region.shape
        self._shape = self._moving.shape_in(shape) if self._moving else tf.TensorShape(shape)
        if isinstance(storage, SliceCore):
            self._storage, self._write_op = storage._storage, storage._write_op
        else:
            self._storage, self._write_op = storage, tf_names.write_op(storage)
        self._number = next(self._numbers)
        self._in_graph_mode = tf_names.is_graph_variable(self._storage)
        self._distribute_strategy = tf_names.strategy_of(self._storage)

    @property
    def parent(self) -> AnyVariable:
        """The variable that this one views."""
        return self._parent

    @property
    def _digest(self) -> str:
        if (original := self._selection.original) is not None:
            return original._digest if isinstance(original, SliceCore) else ""
        return self._region.digest if self._moving is None else "moving"

    @property
    def name(self) -> str:
        """The slice's name, with the `:0` that TensorFlow's variables have."""
        return f"{self._name}:0"

    @property
    def shape(self) -> tf.TensorShape:
        """The shape that NumPy gives for the key."""
        return self._shape

    dtype = property(lambda self: self._storage.dtype)
    device = property(lambda self: self._storage.device)
    graph = property(lambda self: self._storage.graph)
    initializer = property(lambda self: self._storage.initializer)
    synchronization = property(lambda self: self._storage.synchronization)
    aggregation = property(lambda self: self._storage.aggregation)
    trainable = property(lambda self: weight_of(self).trainable)

    def _elements(self) -> View:
        view = View(self._storage.handle, self.dtype, self._region)
        if self._moving is None:
            return view
        axis = self._moving.axis
        return view.at(Ids(self._moving.ids(self._region.shape[axis]), axis))

    def _part_of(self, tensor: tf.Tensor) -> tf.Tensor:
        """What the slice selects of a tensor that is shaped like the root."""
        region = self._elements().region
        return id_padding.trim(recording.gather(tensor, region), region)

    def _cut(self, gradient: TapeGradient, parts: int = 1) -> TapeGradient:
        """The slice's gradient, from that of the whole weight, of which it is one of `parts`."""
        region, sparse = self._elements().region, self._selection.sparse_gradient
        return cutting.cut(gradient, region, weight_of(self), sparse=sparse, parts=parts)

    def _read(self, view: View) -> tf.Tensor:
        """Every read ends here."""
        pending.for_reading(self._storage, view)
        tf_names.variable_accessed(self._storage)
        return id_padding.trim(recording.read(view), view.region)

    @makes_ops
    def read_value(self) -> tf.Tensor:
        """A snapshot of the slice's values."""
        return self._read(self._elements())

    def _write(
        self, view: View, value: Value, mode: str, read_value: bool = True
    ) -> SliceCore | Op:
        """Every write ends here. `mode` is "set", "add", "sub" or one of the combinations."""
        if mode != "set" and self.dtype.is_bool:
            raise TypeError(f"{self.name} is boolean, so it can be assigned but takes no {mode}.")
        value = tf.convert_to_tensor(value, self.dtype)
        if not value.shape.is_compatible_with(view.region.shape):
            raise ValueError(
                f"The value has shape {value.shape}, but what it is assigned to in {self.name} has "
                f"shape {view.region.shape}."
            )
        value, region = id_padding.pad(value, view.region)
        view = pending.for_writing(self._storage, dataclasses.replace(view, region=region))
        if mode in scatters.COMBINATIONS:
            value, mode = scatters.COMBINATIONS[mode].new_values(view, value), "set"
        op = _backends.write(view, value, cast(_backends.WriteMode, mode))
        pending.after_write(self._storage)
        return self._lazy_read(op) if read_value else op

    @makes_ops
    def _scatter(
        self,
        mode: str,
        locate: Callable[..., scatters.Write],
        *where: object,
        read_value: bool = True,
    ) -> SliceCore | Op:
        view, values = locate(self._elements(), *where)
        return self._write(view, values, mode, read_value)

    def _lazy_read(self, op: Op) -> SliceCore:
        """What a write returns: the slice, which is read or written again only after `op`."""
        result: SliceCore = object.__new__(type(self))
        state = {**vars(self), "_write_op": op, "_is_result_of_write": True}
        object.__setattr__(result, "__dict__", state)
        if result._in_graph_mode:
            result._fetched = result.read_value()
        return result
