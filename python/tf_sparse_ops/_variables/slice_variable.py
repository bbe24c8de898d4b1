"""`SliceVariable`: a variable that is a view of another."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import re
from collections.abc import Callable
from typing import Any, TypeVar, cast

import keras
import numpy as np
import tensorflow as tf

from tf_sparse_ops._backends import id_ops, id_padding, shape_checks
from tf_sparse_ops._backends.views import View, is_trainable
from tf_sparse_ops._geometry import numpy_keys
from tf_sparse_ops._geometry.region import Region
from tf_sparse_ops._gradients import recording
from tf_sparse_ops._private import tf_names, xla_names
from tf_sparse_ops._variables import pending, scatters, selections, stock_ops
from tf_sparse_ops._variables.protocols import ActsAsResourceVariable, SavesNothing
from tf_sparse_ops._variables.selections import Selection

Method = TypeVar("Method", bound=Callable[..., Any])

_plain_python = tf.autograph.experimental.do_not_convert


def _makes_ops(method: Method) -> Method:
    """Puts a method's ops in the parent's v1 graph, and after the write that gave this slice."""

    @functools.wraps(method)
    def wrapper(self: SliceVariable, *args: Any, **kwargs: Any) -> Any:
        if self._write_op is None and not self._in_graph_mode:
            return method(self, *args, **kwargs)
        with contextlib.ExitStack() as stack:
            if self._in_graph_mode and not tf.inside_function():
                stack.enter_context(self.graph.as_default())
            if self._write_op is not None:
                stack.enter_context(tf.control_dependencies([self._write_op]))
            return method(self, *args, **kwargs)

    return cast(Method, _plain_python(wrapper))


def root_of(parent: Any) -> Any:
    """The TensorFlow variable that stores the values of `parent`."""
    variable = tf_names.stored(parent)
    if isinstance(parent, keras.Variable) and variable is None:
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


def choose(parent: Any, key: Any, indices: Any, axis: int) -> Selection:
    """What the arguments of `SliceVariable` select."""
    if isinstance(parent, SliceVariable):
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
    return selections.select(base, key, indices, axis)


class SliceVariable(SavesNothing, ActsAsResourceVariable):
    """A `tf.Variable` that is a view of `parent` and stores nothing.

    Reads, writes and gradients touch the region alone, and optimizers give it state of its size.

    >>> parent = tf.Variable(tf.ones([4, 2]))
    >>> rows = SliceVariable(parent, np.s_[1::2])
    >>> _ = rows.assign_add([[1.0, 1.0], [2.0, 2.0]])
    >>> parent.numpy()[:, 0].tolist()
    [1.0, 2.0, 1.0, 3.0]

    Args:
        parent: A resource variable of numbers or booleans: a `tf.Variable`, a `keras.Variable`, a
            distributed variable or another `SliceVariable`.
        key: Any NumPy key that selects no element twice. None selects everything.
        indices: In place of `key`, the ids to take along `axis`. A variable, or a tensor that is
            computed in a graph, makes a moving index set, which follows its value.
        axis: The axis for `indices`.
        name: The slice's name. By default it is derived from the parent's.
    """

    _kinds: Any  # Makes the slice of a distributed parent. Set by `distributed.py`.
    _write_op: Any = None  # What its reads and writes follow, if a write returned it.

    @classmethod
    def _variable_call(cls, parent: Any = None, *args: Any, **kwargs: Any) -> Any:
        return cls._kinds(parent, *args, **kwargs) if cls is SliceVariable else None

    @_plain_python
    def __init__(
        self,
        parent: Any,
        key: Any = None,
        *,
        indices: Any = None,
        axis: int = 0,
        name: str | None = None,
    ) -> None:
        root = root_of(parent)
        self._parent, self._selection = parent, choose(parent, key, indices, axis)
        self._region, self._moving = self._selection.region, self._selection.moving
        self._name = name or default_name(parent.name)
        if not re.fullmatch(r"[A-Za-z0-9.][\w.\-/]*", self._name):
            raise ValueError(f"name = {name!r} is not a valid name for a variable.")
        shape = self._region.shape
        self._shape = self._moving.shape_in(shape) if self._moving else tf.TensorShape(shape)
        self._write_op = (
            root._write_op if isinstance(root, SliceVariable) else tf_names.write_op(root)
        )
        path = name or default_name(
            parent.path if isinstance(parent, keras.Variable) else parent.name
        )
        self._start(root._root if isinstance(root, SliceVariable) else root, path)
        if self._moving is None:
            self._link_from_parent()
        stock_ops.install()

    @property
    def parent(self) -> Any:
        """The variable that this one views."""
        return self._parent

    @property
    def _origin(self) -> Any:
        """The first ancestor that is not a slice."""
        return self.parent._origin if isinstance(self.parent, SliceVariable) else self.parent

    @property
    def _digest(self) -> str:
        return self._region.digest if self._moving is None else "moving"

    @property
    def name(self) -> str:
        """The slice's name, with the `:0` that TensorFlow's variables have."""
        return f"{self._name}:0"

    @property
    def shape(self) -> tf.TensorShape:
        """The shape that NumPy gives for the key."""
        return self._shape

    @property
    def constraint(self) -> Any:
        """The parent's constraint, applied to the slice's values with the parent's axes."""
        constraint, region = self._origin.constraint, self._region
        if constraint is None or not region.is_box or self._moving is not None:
            return constraint
        return lambda values: region.from_box(
            constraint(region.to_box(tf.convert_to_tensor(values)))
        )

    dtype = property(lambda self: self._root.dtype)
    device = property(lambda self: self._root.device)
    graph = property(lambda self: self._root.graph)
    initializer = property(lambda self: self._root.initializer)
    synchronization = property(lambda self: self._root.synchronization)
    aggregation = property(lambda self: self._root.aggregation)
    trainable = property(lambda self: self._origin.trainable)

    def is_initialized(self, name: str | None = None) -> tf.Tensor:
        """Whether the parent is initialized."""
        return self._root.is_initialized(name)

    def set_shape(self, shape: Any) -> None:
        """Checks the slice's shape, and adds what is not known of a moving set's."""
        self._shape = self._shape.merge_with(shape)

    @property
    @_makes_ops
    def initial_value(self) -> tf.Tensor:
        """The slice's part of the parent's initial value, in a v1 graph."""
        return self._part_of(self._root.initial_value)

    @_makes_ops
    def initialized_value(self) -> tf.Tensor:
        """The slice's values if the parent is initialized, and otherwise its initial ones."""
        if not self._in_graph_mode:
            return self.read_value()
        return tf.cond(self.is_initialized(), self.read_value, lambda: self.initial_value)

    def count_up_to(self, limit: int) -> tf.Tensor:
        """Raises: TensorFlow's counter op works on whole variables."""
        raise TypeError(
            f"{self.name} is a SliceVariable, which has no count_up_to. Use assign_add."
        )

    def _elements(self) -> View:
        view = View(self._root.handle, self.dtype, self._region)
        if self._moving is None:
            return view
        axis = self._moving.axis
        return view.take(self._moving.ids(self._region.shape[axis]), axis)

    def _part_of(self, tensor: tf.Tensor) -> tf.Tensor:
        """What the slice selects of a tensor that is shaped like the root."""
        region = self._elements().region
        return id_padding.trim(recording.gather(tensor, region), region)

    def _view(self) -> View:
        """The slice's elements, brought up to date."""
        view = self._elements()
        pending.before_read(self._root, view.region)
        return view

    def _read(self, view: View) -> tf.Tensor:
        tf_names.variable_accessed(self._root)
        return id_padding.trim(recording.read(view), view.region)

    @_makes_ops
    def read_value(self) -> tf.Tensor:
        """A snapshot of the slice's values."""
        return self._read(self._view())

    def value(self) -> tf.Tensor:
        """The same as `read_value`."""
        return self.read_value()

    def numpy(self) -> Any:
        """The slice's values as a NumPy array."""
        if not tf.executing_eagerly():
            raise NotImplementedError("numpy() is only available when eager execution is enabled.")
        return self.read_value().numpy()

    def eval(self, session: Any = None) -> Any:
        """The slice's values, fetched by a v1 session."""
        if not self._in_graph_mode:
            raise RuntimeError(f"{self.name} is not in a v1 graph, so it has no eval. Use numpy().")
        return _session(session).run(self)

    def load(self, value: Any, session: Any = None) -> None:
        """Assigns `value`, through `session` in a v1 graph."""
        op = self.assign(value, read_value=False)
        if self._in_graph_mode:
            _session(session).run(op)

    @_makes_ops
    def sparse_read(self, indices: Any, name: str | None = None) -> tf.Tensor:
        """The given rows of the slice. This is what `tf.gather` calls."""
        ids = id_ops.as_ids(indices)
        if self._moving is not None or ids.shape.rank is None or list(ids.shape).count(None) > 1:
            return tf.gather(self.read_value(), ids)
        view = self._elements().take(ids)
        pending.before_read(self._root, view.region)
        return self._read(view)

    @_makes_ops
    def gather_nd(self, indices: Any, name: str | None = None) -> tf.Tensor:
        """The same as `tf.gather_nd`."""
        return tf.gather_nd(self.read_value(), indices, name=name)

    @_makes_ops
    def __getitem__(self, key: Any) -> tf.Tensor:
        entries = numpy_keys.as_entries(key)
        if self._moving is not None or any(map(tf.is_tensor, entries)):
            return super().__getitem__(key)
        view = dataclasses.replace(
            self._elements(), region=numpy_keys.select(self._region, entries)
        )
        pending.before_read(self._root, view.region)
        values = self._read(view)
        values.assign = lambda value, name=None: self._assign_part(view, value)
        return values

    @_makes_ops
    def _assign_part(self, view: View, value: Any) -> Any:
        pending.before_read(self._root, view.region)
        return self._write(view, value, "set")

    def _write(self, view: View, value: Any, mode: str, read_value: bool = True) -> Any:
        """Every write ends here. `mode` is "set", "add", "sub" or one of the combinations."""
        if mode != "set" and self.dtype.is_bool:
            raise TypeError(f"{self.name} is boolean, so it can be assigned but takes no {mode}.")
        value = tf.convert_to_tensor(value, self.dtype)
        if not value.shape.is_compatible_with(view.region.shape):
            raise ValueError(
                f"The value has shape {value.shape}, but what it is assigned to in {self.name} has "
                f"shape {view.region.shape}."
            )
        if xla_names.in_xla():
            value, region = id_padding.pad(
                shape_checks.ensure(value, view.region.shape), view.region
            )
            view = dataclasses.replace(view, region=region)
        pending.before_write(self._root, view.region)
        if mode in scatters.COMBINATIONS:
            value, mode = scatters.COMBINATIONS[mode].new_values(view, value), "set"
        op = view.write(value, mode)
        return self._lazy_read(op) if read_value else op

    def _lazy_read(self, op: Any) -> SliceVariable:
        return _Written.of(self, op)

    @_makes_ops
    def assign(
        self, value: Any, use_locking: Any = None, name: Any = None, read_value: bool = True
    ) -> Any:
        """Sets the slice's elements of the parent."""
        return self._write(self._view(), value, "set", read_value)

    @_makes_ops
    def assign_add(
        self, delta: Any, use_locking: Any = None, name: Any = None, read_value: bool = True
    ) -> Any:
        """Adds to the slice's elements of the parent."""
        return self._write(self._view(), delta, "add", read_value)

    @_makes_ops
    def assign_sub(
        self, delta: Any, use_locking: Any = None, name: Any = None, read_value: bool = True
    ) -> Any:
        """Subtracts from the slice's elements of the parent."""
        return self._write(self._view(), delta, "sub", read_value)

    @_makes_ops
    def _scatter(
        self,
        mode: str,
        locate: Callable[..., scatters.Write],
        *where: Any,
        read_value: bool = True,
    ) -> Any:
        view, values = locate(self._elements(), *where)
        pending.before_read(self._root, view.region)
        return self._write(view, values, mode, read_value)

    def scatter_update(self, sparse_delta: Any, use_locking: Any = None, name: Any = None) -> Any:
        """Sets rows of the slice. Of a repeated id the last value stays."""
        return self._scatter("set", scatters.at_rows, sparse_delta)

    def scatter_add(self, sparse_delta: Any, use_locking: Any = None, name: Any = None) -> Any:
        """Adds to rows of the slice."""
        return self._scatter("add", scatters.at_rows, sparse_delta)

    def scatter_sub(self, sparse_delta: Any, use_locking: Any = None, name: Any = None) -> Any:
        """Subtracts from rows of the slice."""
        return self._scatter("sub", scatters.at_rows, sparse_delta)

    def scatter_mul(self, sparse_delta: Any, use_locking: Any = None, name: Any = None) -> Any:
        """Multiplies rows of the slice."""
        return self._scatter("mul", scatters.at_rows, sparse_delta)

    def scatter_div(self, sparse_delta: Any, use_locking: Any = None, name: Any = None) -> Any:
        """Divides rows of the slice."""
        return self._scatter("div", scatters.at_rows, sparse_delta)

    def scatter_min(self, sparse_delta: Any, use_locking: Any = None, name: Any = None) -> Any:
        """Lowers rows of the slice to at most the given values."""
        return self._scatter("min", scatters.at_rows, sparse_delta)

    def scatter_max(self, sparse_delta: Any, use_locking: Any = None, name: Any = None) -> Any:
        """Raises rows of the slice to at least the given values."""
        return self._scatter("max", scatters.at_rows, sparse_delta)

    def batch_scatter_update(
        self, sparse_delta: Any, use_locking: Any = None, name: Any = None
    ) -> Any:
        """Sets elements along the last axis of the indices, for each of their leading positions."""
        return self._scatter("set", scatters.in_batches, sparse_delta)

    def scatter_nd_update(self, indices: Any, updates: Any, name: Any = None) -> Any:
        """Sets the elements at the given coordinates of the slice."""
        return self._scatter("set", scatters.at_points, indices, updates)

    def scatter_nd_add(self, indices: Any, updates: Any, name: Any = None) -> Any:
        """Adds to the elements at the given coordinates of the slice."""
        return self._scatter("add", scatters.at_points, indices, updates)

    def scatter_nd_sub(self, indices: Any, updates: Any, name: Any = None) -> Any:
        """Subtracts from the elements at the given coordinates of the slice."""
        return self._scatter("sub", scatters.at_points, indices, updates)

    def scatter_nd_min(self, indices: Any, updates: Any, name: Any = None) -> Any:
        """Lowers the elements at the given coordinates to at most the given values."""
        return self._scatter("min", scatters.at_points, indices, updates)

    def scatter_nd_max(self, indices: Any, updates: Any, name: Any = None) -> Any:
        """Raises the elements at the given coordinates to at least the given values."""
        return self._scatter("max", scatters.at_points, indices, updates)

    def _strided_slice_assign(
        self, begin: Any, end: Any, strides: Any, value: Any, name: Any = None, **masks: Any
    ) -> Any:
        """What `s[key].assign(value)` calls, where `key` holds tensors."""

        def locate(view: View) -> scatters.Write:
            places = tf.strided_slice(scatters.places_of(view), begin, end, strides, **masks)
            return scatters.at_places(view, places, value)

        return self._scatter("set", locate)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.asarray(self.numpy(), dtype)

    def __float__(self) -> float:
        return float(self.read_value())

    def __int__(self) -> int:
        return int(self.read_value())

    def __bool__(self) -> bool:
        return bool(self.read_value())

    def __complex__(self) -> complex:
        return complex(self.numpy())

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(SliceVariable, name=self._name), (self.parent, self._selection)

    def __copy__(self) -> SliceVariable:
        return self  # As for any `tf.Variable`.

    def __deepcopy__(self, memo: dict[int, Any]) -> SliceVariable:
        selection = dataclasses.replace(self._selection, moving=copy.deepcopy(self._moving, memo))
        return SliceVariable(copy.deepcopy(self.parent, memo), selection, name=self._name)

    def __repr__(self) -> str:
        moving = "" if self._moving is None else f" at moving indices on axis {self._moving.axis}"
        return (
            f"<SliceVariable {self.name!r} shape={self.shape} dtype={self.dtype.name}, "
            f"{self._root.name!r}{self._region}{moving}>"
        )


class _Written(SliceVariable):
    """What a write returns: the slice, which is read or written again only after that write."""

    @classmethod
    def of(cls, variable: SliceVariable, op: Any) -> _Written:
        written: _Written = object.__new__(cls)
        object.__setattr__(written, "__dict__", {**vars(variable), "_write_op": op})
        if written._in_graph_mode:
            written._fetched = written.read_value()
        return written

    @property
    def op(self) -> Any:
        return self._write_op


def _session(session: Any) -> Any:
    session = session or tf.compat.v1.get_default_session()
    if session is None:
        raise ValueError(
            "A slice in a v1 graph needs a session. Pass one, or make one the default."
        )
    return session


def default_name(parent_name: str) -> str:
    """The name of a slice that was given none."""
    return re.sub(r"[^\w.\-/]", "_", parent_name.partition(":")[0]).lstrip("_-/") + "_slice"
