"""The public methods of `tf.Variable`, on a slice."""

from __future__ import annotations

import dataclasses

import numpy as np
import tensorflow as tf
from numpy.typing import DTypeLike

from tf_sparse_ops._backends import id_checks, id_ops
from tf_sparse_ops._backends.arrays import from_box, to_box
from tf_sparse_ops._backends.views import Ids, View
from tf_sparse_ops._geometry import numpy_keys
from tf_sparse_ops._geometry.numpy_keys import Key
from tf_sparse_ops._private.aliases import Op, Transform, Value
from tf_sparse_ops._variables import scatters
from tf_sparse_ops._variables.core import SliceCore, makes_ops, weight_of


class VariableMethods(SliceCore):
    """Each takes the arguments of the stock method, and works on the slice's elements alone."""

    @property
    def constraint(self) -> Transform | None:
        """The parent's constraint, applied to the slice's values with the parent's axes."""
        if (original := self._selection.original) is not None:
            return original.constraint
        constraint, region = weight_of(self).constraint, self._region
        if constraint is None or not region.is_box or self._moving is not None:
            return constraint
        return lambda values: from_box(
            constraint(to_box(tf.convert_to_tensor(values), region)), region
        )

    def is_initialized(self, name: str | None = None) -> tf.Tensor:
        """Whether the parent is initialized."""
        return self._storage.is_initialized(name)

    def set_shape(self, shape: tf.TensorShape) -> None:
        """Checks the slice's shape, and adds what is not known of a moving set's."""
        self._shape = self._shape.merge_with(shape)

    @property
    @makes_ops
    def initial_value(self) -> tf.Tensor:
        """The slice's part of the parent's initial value, in a v1 graph."""
        return self._part_of(self._storage.initial_value)

    @makes_ops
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

    def value(self) -> tf.Tensor:
        """The same as `read_value`."""
        return self.read_value()

    def numpy(self) -> np.ndarray:
        """The slice's values as a NumPy array."""
        if not tf.executing_eagerly():
            raise NotImplementedError("numpy() is only available when eager execution is enabled.")
        return self.read_value().numpy()

    def eval(self, session: tf.compat.v1.Session | None = None) -> np.ndarray:
        """The slice's values, fetched by a v1 session."""
        if not self._in_graph_mode:
            raise RuntimeError(f"{self.name} is not in a v1 graph, so it has no eval. Use numpy().")
        return _session(session).run(self)

    def load(self, value: Value, session: tf.compat.v1.Session | None = None) -> None:
        """Assigns `value`, through `session` in a v1 graph."""
        op = self.assign(value, read_value=False)
        if self._in_graph_mode:
            _session(session).run(op)

    @makes_ops
    def sparse_read(self, indices: Value, name: str | None = None) -> tf.Tensor:
        """The given rows of the slice. This is what `tf.gather` calls."""
        ids = id_ops.as_ids(indices)
        if self._moving is not None or ids.shape.rank is None or list(ids.shape).count(None) > 1:
            values = self.read_value()
            return tf.gather(values, id_checks.under_xla(ids, tf.shape(values)[0], self.device))
        return self._read(self._elements().at(Ids(ids)))

    @makes_ops
    def gather_nd(self, indices: Value, name: str | None = None) -> tf.Tensor:
        """The same as `tf.gather_nd`."""
        values = self.read_value()
        points = id_checks.points_under_xla(id_ops.as_ids(indices), tf.shape(values), self.device)
        return tf.gather_nd(values, points, name=name)

    @makes_ops
    def __getitem__(self, key: Key) -> tf.Tensor:
        entries = numpy_keys.as_entries(key)
        if self._moving is not None or any(map(tf.is_tensor, entries)):
            return super().__getitem__(key)
        view = dataclasses.replace(
            self._elements(), region=numpy_keys.select(self._region, entries)
        )
        values = self._read(view)
        values.assign = lambda value, name=None: self._assign_part(view, value)
        return values

    @makes_ops
    def _assign_part(self, view: View, value: Value) -> SliceCore | Op:
        return self._write(view, value, "set")

    @makes_ops
    def assign(
        self,
        value: Value,
        use_locking: bool | None = None,
        name: str | None = None,
        read_value: bool = True,
    ) -> SliceCore | Op:
        """Sets the slice's elements of the parent."""
        return self._write(self._elements(), value, "set", read_value)

    @makes_ops
    def assign_add(
        self,
        delta: Value,
        use_locking: bool | None = None,
        name: str | None = None,
        read_value: bool = True,
    ) -> SliceCore | Op:
        """Adds to the slice's elements of the parent."""
        return self._write(self._elements(), delta, "add", read_value)

    @makes_ops
    def assign_sub(
        self,
        delta: Value,
        use_locking: bool | None = None,
        name: str | None = None,
        read_value: bool = True,
    ) -> SliceCore | Op:
        """Subtracts from the slice's elements of the parent."""
        return self._write(self._elements(), delta, "sub", read_value)

    def scatter_update(
        self,
        sparse_delta: tf.IndexedSlices,
        use_locking: bool | None = None,
        name: str | None = None,
    ) -> SliceCore | Op:
        """Sets rows of the slice. Of a repeated id the last value stays."""
        return self._scatter("set", scatters.at_rows, sparse_delta)

    def scatter_add(
        self,
        sparse_delta: tf.IndexedSlices,
        use_locking: bool | None = None,
        name: str | None = None,
    ) -> SliceCore | Op:
        """Adds to rows of the slice."""
        return self._scatter("add", scatters.at_rows, sparse_delta)

    def scatter_sub(
        self,
        sparse_delta: tf.IndexedSlices,
        use_locking: bool | None = None,
        name: str | None = None,
    ) -> SliceCore | Op:
        """Subtracts from rows of the slice."""
        return self._scatter("sub", scatters.at_rows, sparse_delta)

    def scatter_mul(
        self,
        sparse_delta: tf.IndexedSlices,
        use_locking: bool | None = None,
        name: str | None = None,
    ) -> SliceCore | Op:
        """Multiplies rows of the slice."""
        return self._scatter("mul", scatters.at_rows, sparse_delta)

    def scatter_div(
        self,
        sparse_delta: tf.IndexedSlices,
        use_locking: bool | None = None,
        name: str | None = None,
    ) -> SliceCore | Op:
        """Divides rows of the slice."""
        return self._scatter("div", scatters.at_rows, sparse_delta)

    def scatter_min(
        self,
        sparse_delta: tf.IndexedSlices,
        use_locking: bool | None = None,
        name: str | None = None,
    ) -> SliceCore | Op:
        """Lowers rows of the slice to at most the given values."""
        return self._scatter("min", scatters.at_rows, sparse_delta)

    def scatter_max(
        self,
        sparse_delta: tf.IndexedSlices,
        use_locking: bool | None = None,
        name: str | None = None,
    ) -> SliceCore | Op:
        """Raises rows of the slice to at least the given values."""
        return self._scatter("max", scatters.at_rows, sparse_delta)

    def batch_scatter_update(
        self,
        sparse_delta: tf.IndexedSlices,
        use_locking: bool | None = None,
        name: str | None = None,
    ) -> SliceCore | Op:
        """Sets elements along the last axis of the indices, for each of their leading positions."""
        return self._scatter("set", scatters.in_batches, sparse_delta)

    def scatter_nd_update(
        self, indices: Value, updates: Value, name: str | None = None
    ) -> SliceCore | Op:
        """Sets the elements at the given coordinates of the slice."""
        return self._scatter("set", scatters.at_points, indices, updates)

    def scatter_nd_add(
        self, indices: Value, updates: Value, name: str | None = None
    ) -> SliceCore | Op:
        """Adds to the elements at the given coordinates of the slice."""
        return self._scatter("add", scatters.at_points, indices, updates)

    def scatter_nd_sub(
        self, indices: Value, updates: Value, name: str | None = None
    ) -> SliceCore | Op:
        """Subtracts from the elements at the given coordinates of the slice."""
        return self._scatter("sub", scatters.at_points, indices, updates)

    def scatter_nd_min(
        self, indices: Value, updates: Value, name: str | None = None
    ) -> SliceCore | Op:
        """Lowers the elements at the given coordinates to at most the given values."""
        return self._scatter("min", scatters.at_points, indices, updates)

    def scatter_nd_max(
        self, indices: Value, updates: Value, name: str | None = None
    ) -> SliceCore | Op:
        """Raises the elements at the given coordinates to at least the given values."""
        return self._scatter("max", scatters.at_points, indices, updates)

    def _strided_slice_assign(
        self,
        begin: Value,
        end: Value,
        strides: Value,
        value: Value,
        name: str | None = None,
        **masks: int,
    ) -> SliceCore | Op:
        """What `s[key].assign(value)` calls, where `key` holds tensors."""

        def locate(view: View) -> scatters.Write:
            places = tf.strided_slice(scatters.places_of(view), begin, end, strides, **masks)
            return scatters.at_places(view, places, value)

        return self._scatter("set", locate)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.numpy(), dtype)

    def __float__(self) -> float:
        return float(self.read_value())

    def __int__(self) -> int:
        return int(self.read_value())

    def __bool__(self) -> bool:
        return bool(self.read_value())

    def __complex__(self) -> complex:
        return complex(self.numpy())


def _session(session: tf.compat.v1.Session | None) -> tf.compat.v1.Session:
    session = session or tf.compat.v1.get_default_session()
    if session is None:
        raise ValueError(
            "A slice in a v1 graph needs a session. Pass one, or make one the default."
        )
    return session
