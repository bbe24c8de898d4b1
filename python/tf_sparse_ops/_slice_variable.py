"""`SliceVariable`: a variable that is a view of another."""

from __future__ import annotations

import copy
import dataclasses
import math
import re
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_sparse_ops import _gradients, _ids, _internals, _keys, _padding, _stock_ops
from tf_sparse_ops._apply import Rows
from tf_sparse_ops._ops import FLOAT_TYPES, View, bad_input
from tf_sparse_ops._protocols import ActsAsResourceVariable, DeferredVariable, SavesNothing
from tf_sparse_ops._region import Region, reshape

_plain_python = tf.autograph.experimental.do_not_convert


@dataclasses.dataclass(frozen=True)
class Moving:
    """An index set whose ids, a tensor or a variable, may change between steps."""

    source: Any
    axis: int

    def ids(self, size: int) -> tf.Tensor:
        """The present ids, for an axis of `size`."""
        return _ids.from_end(_ids.as_ids(self.source), size)


def root_of(parent: Any) -> Any:
    """The TensorFlow variable that stores the values of `parent`."""
    variable = _internals.stored(parent)
    if isinstance(parent, keras.Variable) and variable is None:
        raise ValueError(f"{parent.path} has no value yet. Build its layer first.")
    if isinstance(variable, _internals.AggregatingVariable):
        variable = variable.get()
    if not isinstance(variable, tf.Variable | _internals.ShardedVariable):
        raise TypeError(f"parent must be a variable, but is of type {type(parent).__name__}.")
    if isinstance(variable, tf.Variable) and not _internals.is_resource_variable(variable):
        raise TypeError(
            f"{variable.name} is a ref variable, but a slice needs a resource variable. Make it "
            "with use_resource=True, or call tf.compat.v1.enable_resource_variables() first."
        )
    if variable.dtype not in FLOAT_TYPES:
        raise TypeError(
            f"{variable.name} has dtype {variable.dtype.name}, but a slice needs float16, "
            "bfloat16, float32 or float64."
        )
    return variable


def choose(parent: Any, key: Any, indices: Any, axis: int) -> tuple[Region, Moving | None]:
    """What the arguments of `SliceVariable` select. A moving set comes with the region it is in."""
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
    if isinstance(key, Region):  # From a saved optimizer, or for one shard or replica.
        return key, None

    rank, labels = len(base.shape), None
    if indices is None:
        if axis != 0:
            raise ValueError("axis goes with indices. In a key, write np.s_[:, ids].")
        entries = _keys.as_entries(key)
    elif key is not None:
        raise ValueError("Give either key or indices, not both.")
    elif not -rank <= axis < rank:
        raise _keys.BadKeyError(f"axis = {axis} is out of range for shape {base.shape}.")
    else:
        entries = [slice(None)] * (axis % rank) + [_keys.static_value(indices)]
        labels = ["indices"] * len(entries)

    tensors = [i for i, entry in enumerate(entries) if tf.is_tensor(entry)]
    if not tensors:
        return _keys.distinct(_keys.select(base, entries, labels), "indices"), None
    given = entries if indices is not None else list(key if isinstance(key, tuple) else [key])
    source = indices if indices is not None else given[tensors[0]]
    others = [entry for i, entry in enumerate(entries) if i != tensors[0]]
    if (
        len(entries) > rank
        or not tf.is_tensor(source)
        or not all(isinstance(entry, slice) and entry == slice(None) for entry in others)
    ):
        raise ValueError(
            "A key whose value is known only at run time must be one tensor of ids on one axis. "
            "Take the fixed part first: SliceVariable(SliceVariable(parent, key), indices=ids)."
        )
    if not tf.as_dtype(source.dtype).is_integer:
        raise TypeError(
            f"indices must be integers, but has dtype {tf.as_dtype(source.dtype).name}."
        )
    return base, Moving(source, tensors[0])


class SliceVariable(SavesNothing, ActsAsResourceVariable):
    """A `tf.Variable` that is a view of `parent` and stores nothing.

    Reads, writes and gradients touch the region alone, and optimizers give it state of its size.

    >>> parent = tf.Variable(tf.ones([4, 2]))
    >>> rows = SliceVariable(parent, np.s_[1::2])
    >>> _ = rows.assign_add([[1.0, 1.0], [2.0, 2.0]])
    >>> parent.numpy()[:, 0].tolist()
    [1.0, 2.0, 1.0, 3.0]

    Args:
        parent: A floating-point resource variable: a `tf.Variable`, a `keras.Variable`, a
            distributed variable or another `SliceVariable`.
        key: Any NumPy key that selects no element twice. None selects everything.
        indices: In place of `key`, the ids to take along `axis`. A variable, or a tensor that is
            computed in a graph, makes a moving index set, which follows its value.
        axis: The axis for `indices`.
        name: The slice's name. By default it is derived from the parent's.
    """

    _kinds: Any  # Makes the slice of a distributed parent. Set by `_distributed.py`.
    _mirrored_origin: Any = None  # For one replica's copy, the `_origin` of the mirrored slice.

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
        key = ... if key is None and indices is None else key
        self._parent = parent
        self._region, self._moving = choose(parent, key, indices, axis)
        self._name = name or default_name(parent.name)
        if not re.fullmatch(r"[A-Za-z0-9.][\w.\-/]*", self._name):
            raise ValueError(f"name = {name!r} is not a valid name for a variable.")
        shape = self._region.shape
        if self._moving is not None:
            before, after = shape[: self._moving.axis], shape[self._moving.axis + 1 :]
            shape = tf.TensorShape(before).concatenate(self._moving.source.shape).concatenate(after)
        self._shape = tf.TensorShape(shape)
        self._token: tf.Tensor | None = None
        path = name or default_name(
            parent.path if isinstance(parent, keras.Variable) else parent.name
        )
        self._start(root._root if isinstance(root, SliceVariable) else root, path)
        if self._moving is None:
            self._link_from_parent()
        _stock_ops.install()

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

    def _view(self) -> View:
        view = View(self._root.handle, self.dtype, self._region)
        if self._moving is not None:
            axis = self._moving.axis
            view = view.take(self._moving.ids(self._region.shape[axis]), axis)
        origin = self._origin if self._mirrored_origin is None else self._mirrored_origin
        if isinstance(origin, DeferredVariable):
            origin.catch_up_region(view.region)
        return view

    def _read(self, view: View, token: tf.Tensor | None = None) -> tf.Tensor:
        _internals.variable_accessed(self._root)
        return _padding.trim(_gradients.read(view, token), view.region)

    @_plain_python
    def read_value(self) -> tf.Tensor:
        """A snapshot of the slice's values."""
        if self._token is None and self._moving is None and tf.executing_eagerly():
            self._token = tf.identity(tf.zeros((), self.dtype))
        return self._read(self._view(), self._token)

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
        return (session or tf.compat.v1.get_default_session()).run(self)

    def load(self, value: Any, session: Any = None) -> None:
        """Assigns `value`, through `session` in a v1 graph."""
        op = self.assign(value, read_value=False)
        if not tf.executing_eagerly():
            (session or tf.compat.v1.get_default_session()).run(op)

    @_plain_python
    def sparse_read(self, indices: Any, name: str | None = None) -> tf.Tensor:
        """The given rows of the slice. This is what `tf.gather` calls."""
        ids = _ids.as_ids(indices)
        if self._moving is not None or ids.shape.rank is None or list(ids.shape).count(None) > 1:
            return tf.gather(self.read_value(), ids)
        return self._read(self._view().take(ids))

    def gather_nd(self, indices: Any, name: str | None = None) -> tf.Tensor:
        """The same as `tf.gather_nd`."""
        return tf.gather_nd(self.read_value(), indices, name=name)

    @_plain_python
    def __getitem__(self, key: Any) -> tf.Tensor:
        entries = _keys.as_entries(key)
        if self._moving is not None or any(map(tf.is_tensor, entries)):
            return super().__getitem__(key)
        view = dataclasses.replace(self._view(), region=_keys.select(self._region, entries))
        values = self._read(view)
        values.assign = lambda value, name=None: self._write(view, value, "set")
        return values

    def _write(self, view: View, value: Any, mode: str, read_value: bool = True) -> Any:
        value = tf.convert_to_tensor(value, self.dtype)
        if not value.shape.is_compatible_with(view.region.shape):
            raise ValueError(
                f"The value has shape {value.shape}, but what it is assigned to in {self.name} has "
                f"shape {view.region.shape}."
            )
        if _internals.in_xla():
            value = tf.ensure_shape(value, view.region.shape)
            value, region = _padding.pad(value, view.region)
            view = dataclasses.replace(view, region=region)
        op = view.write(value, mode)
        return _Written.of(self, op) if read_value else op

    @_plain_python
    def assign(
        self, value: Any, use_locking: Any = None, name: Any = None, read_value: bool = True
    ) -> Any:
        """Sets the slice's elements of the parent."""
        return self._write(self._view(), value, "set", read_value)

    @_plain_python
    def assign_add(
        self, delta: Any, use_locking: Any = None, name: Any = None, read_value: bool = True
    ) -> Any:
        """Adds to the slice's elements of the parent."""
        return self._write(self._view(), delta, "add", read_value)

    @_plain_python
    def assign_sub(
        self, delta: Any, use_locking: Any = None, name: Any = None, read_value: bool = True
    ) -> Any:
        """Subtracts from the slice's elements of the parent."""
        return self._write(self._view(), delta, "sub", read_value)

    def _places(self) -> tf.Tensor:
        """The flat position of each element of the slice."""
        region = self._view().region if self._moving else self._region
        places = reshape(tf.range(math.prod(region.op_shape()), dtype=tf.int64), region.shape)
        return _padding.trim(places, region)

    def _places_at(self, ids: tf.Tensor, batch_dims: int = 0) -> tf.Tensor:
        """`tf.gather` of `_places`. Where that does not raise, a bad id gives -1."""
        places = self._places()
        inside = (ids >= 0) & (ids < tf.shape(places, ids.dtype)[batch_dims])
        return _or_nothing(tf.gather(places, ids, batch_dims=batch_dims), inside)

    def _write_at(self, places: tf.Tensor, value: Any, mode: str) -> Any:
        """Writes the elements at flat positions `places`, and no others."""
        value = tf.convert_to_tensor(value, self.dtype)
        if value.shape.rank == 0:
            value = tf.fill(tf.shape(places), value)
        if not value.shape.is_compatible_with(places.shape):
            raise bad_input(f"The value has shape {value.shape}, but {places.shape} is needed.")
        view = self._view()
        points = _ids.points(view.region, tf.reshape(places, [-1]))
        return self._write(dataclasses.replace(view, region=points), tf.reshape(value, [-1]), mode)

    @_plain_python
    def _scatter(self, delta: tf.IndexedSlices, mode: str) -> Any:
        if not isinstance(delta, tf.IndexedSlices):
            raise TypeError(f"sparse_delta must be a tf.IndexedSlices, but is {delta!r}.")
        ids, values = _ids.as_ids(delta.indices), tf.convert_to_tensor(delta.values, self.dtype)
        if self._moving is not None:
            return self._write_at(self._places_at(ids), values, mode)
        if values.shape.rank == 0:
            rest = tf.constant(self._region.shape[1:], tf.int64)
            values = tf.fill(tf.concat([tf.shape(ids, tf.int64), rest], 0), values)
        rows = Rows.of(tf.IndexedSlices(values, ids), self._region.shape)
        return self._write(rows.within(self._view()), rows.values, mode)

    @_plain_python
    def _combine(self, delta: tf.IndexedSlices, combine: Any, reduce: Any) -> Any:
        """Sets rows to `combine(row, value)`, where `reduce` merges the values of a repeated id."""
        ids = tf.reshape(_ids.as_ids(delta.indices), [-1])
        values = tf.convert_to_tensor(delta.values, self.dtype)
        if _padding.is_needed(ids) and (values.shape.rank == 0 or None not in self.shape[1:]):
            padding = _padding.Padding.of(ids, (None, *self.shape[1:]))
            ids = padding.ids
            if values.shape.rank != 0:
                ids, values = padding.guard(ids, values), padding.pad(values)
        rows = self.sparse_read(ids)
        if values.shape.rank == 0:
            values = tf.fill(tf.shape(rows), values)
        firsts = _ids.first_positions(ids)
        merged = tf.gather(reduce(tf.reshape(values, tf.shape(rows)), firsts, tf.size(ids)), firsts)
        return self._scatter(tf.IndexedSlices(combine(rows, merged), ids), "set")

    def scatter_update(self, sparse_delta: Any, use_locking: Any = None, name: Any = None) -> Any:
        """Sets rows of the slice. Of a repeated id the last value stays."""
        return self._scatter(sparse_delta, "set")

    def scatter_add(self, sparse_delta: Any, use_locking: Any = None, name: Any = None) -> Any:
        """Adds to rows of the slice."""
        return self._scatter(sparse_delta, "add")

    def scatter_sub(self, sparse_delta: Any, use_locking: Any = None, name: Any = None) -> Any:
        """Subtracts from rows of the slice."""
        return self._scatter(sparse_delta, "sub")

    def scatter_mul(self, sparse_delta: Any, use_locking: Any = None, name: Any = None) -> Any:
        """Multiplies rows of the slice."""
        return self._combine(sparse_delta, tf.multiply, tf.math.unsorted_segment_prod)

    def scatter_div(self, sparse_delta: Any, use_locking: Any = None, name: Any = None) -> Any:
        """Divides rows of the slice."""
        return self._combine(sparse_delta, tf.divide, tf.math.unsorted_segment_prod)

    def scatter_min(self, sparse_delta: Any, use_locking: Any = None, name: Any = None) -> Any:
        """Lowers rows of the slice to at most the given values."""
        return self._combine(sparse_delta, tf.minimum, tf.math.unsorted_segment_min)

    def scatter_max(self, sparse_delta: Any, use_locking: Any = None, name: Any = None) -> Any:
        """Raises rows of the slice to at least the given values."""
        return self._combine(sparse_delta, tf.maximum, tf.math.unsorted_segment_max)

    @_plain_python
    def batch_scatter_update(
        self, sparse_delta: Any, use_locking: Any = None, name: Any = None
    ) -> Any:
        """Sets elements along the last axis of the indices, for each of their leading positions."""
        ids = _ids.as_ids(sparse_delta.indices)
        return self._write_at(self._places_at(ids, ids.shape.rank - 1), sparse_delta.values, "set")

    @_plain_python
    def _scatter_nd(self, indices: Any, updates: Any, mode: str) -> Any:
        places, points = self._places(), _ids.as_ids(indices)
        sizes = tf.shape(places, points.dtype)[: tf.shape(points)[-1]]
        inside = tf.reduce_all((points >= 0) & (points < sizes), axis=-1)
        return self._write_at(_or_nothing(tf.gather_nd(places, points), inside), updates, mode)

    def scatter_nd_update(self, indices: Any, updates: Any, name: Any = None) -> Any:
        """Sets the elements at the given coordinates of the slice."""
        return self._scatter_nd(indices, updates, "set")

    def scatter_nd_add(self, indices: Any, updates: Any, name: Any = None) -> Any:
        """Adds to the elements at the given coordinates of the slice."""
        return self._scatter_nd(indices, updates, "add")

    def scatter_nd_sub(self, indices: Any, updates: Any, name: Any = None) -> Any:
        """Subtracts from the elements at the given coordinates of the slice."""
        return self._scatter_nd(indices, updates, "sub")

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.asarray(self.numpy(), dtype)

    def __float__(self) -> float:
        return float(self.read_value())

    def __int__(self) -> int:
        return int(self.read_value())

    def __bool__(self) -> bool:
        return bool(self.read_value())

    def __deepcopy__(self, memo: dict[int, Any]) -> SliceVariable:
        parent = copy.deepcopy(self.parent, memo)
        if self._moving is None:
            return SliceVariable(parent, self._region, name=self._name)
        ids = copy.deepcopy(self._moving.source, memo)
        return SliceVariable(parent, indices=ids, axis=self._moving.axis, name=self._name)

    def __repr__(self) -> str:
        moving = "" if self._moving is None else f" at moving indices on axis {self._moving.axis}"
        return (
            f"<SliceVariable {self.name!r} shape={self.shape} dtype={self.dtype.name}, "
            f"{self._root.name!r}{self._region}{moving}>"
        )


class _Written(SliceVariable):
    """What a write returns: the slice, read only after that write."""

    _write_op: Any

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

    def read_value(self) -> tf.Tensor:
        with tf.control_dependencies([] if self._write_op is None else [self._write_op]):
            return super().read_value()


def _or_nothing(places: tf.Tensor, inside: tf.Tensor) -> tf.Tensor:
    """Sets to -1 what was gathered for a bad id: XLA takes the nearest entry, and a GPU zero."""
    ones = tf.ones([tf.rank(places) - tf.rank(inside)], tf.int32)
    masked = tf.where(tf.reshape(inside, tf.concat([tf.shape(inside), ones], 0)), places, -1)
    masked.set_shape(places.shape)
    return masked


def default_name(parent_name: str) -> str:
    """The name of a slice that was given none."""
    return re.sub(r"[^\w.\-/]", "_", parent_name.partition(":")[0]).lstrip("_-/") + "_slice"
