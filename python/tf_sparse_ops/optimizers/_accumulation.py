"""Gradient accumulation that visits only the rows which were touched."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tf_sparse_ops._backends import id_ops
from tf_sparse_ops._backends.updates import Gradient, Rows, write_all
from tf_sparse_ops._backends.views import widen
from tf_sparse_ops._private import keras_names, trackables, xla_names
from tf_sparse_ops._variables import replicas


class _Total(keras.Variable):
    """A variable that tells when a checkpoint has given it a value."""

    after_restore: Callable[[], None]

    def _restore_from_tensors(self, restored_tensors: Any) -> Any:
        result = super()._restore_from_tensors(restored_tensors)
        self.after_restore()
        return result

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        state = {name: value for name, value in vars(self).items() if name != "after_restore"}
        return object.__new__, (keras_names.KerasVariable,), state


class Accumulator:
    """Sums gradients in `total`, and lists the touched rows. All of its state is saved.

    A row is marked as listed only while it is in the list. Writes come in an order that keeps this
    true after each of them, so that an interrupt cannot leave a row that is never updated again.
    """

    def __init__(self, total: keras.Variable, axis: int, add_variable: Callable[..., Any]) -> None:
        self._total, self._axis = total, axis
        self._size = max(total.shape[axis], 1) if total.ndim else 1
        with replicas.beside(total):
            # The list is float64, which holds any id exactly, so that the slice ops can work on it.
            self._ids = add_variable([self._size], dtype="float64", name=f"{total.name}_ids")
            self._listed = add_variable([self._size], dtype="float32", name=f"{total.name}_listed")
            self._count = add_variable([], dtype="int64", name=f"{total.name}_count")
        total.__class__, total.after_restore = _Total, self._after_restore
        self._after_restore()

    def _after_restore(self) -> None:
        if trackables.restored_without(self._total, self._count):
            self.relist()

    def relist(self) -> None:
        """Lists the rows whose sum is not zero, for a sum that came from a stock optimizer."""
        total = replicas.read(self._total)
        others = [axis for axis in range(total.shape.rank) if axis != self._axis]
        touched = tf.reshape(tf.reduce_any(tf.not_equal(total, 0), others), [-1])
        ids = tf.cast(tf.where(touched)[:, 0], tf.float64)
        self._ids.assign(tf.pad(ids, [[0, self._size - tf.size(ids)]]))
        self._count.assign(tf.size(ids, tf.int64))
        self._listed.assign(
            tf.pad(tf.cast(touched, tf.float32), [[0, self._size - tf.size(touched)]])
        )

    def add(self, gradient: Gradient) -> None:
        """Adds one step's gradient."""
        total, ids, listed = map(replicas.view, (self._total, self._ids, self._listed))
        count = replicas.local(self._count)
        if not isinstance(gradient, Rows):
            listed.write(tf.zeros([self._size]))
            ids.write(tf.range(self._size, dtype=tf.float64))
            count.assign(self._size)
            listed.write(tf.ones([self._size]))
            total.write(widen(gradient), "add")
            return
        marks = listed.take(gradient.ids, padded=gradient.padded)
        new = id_ops.is_first(gradient.ids) & tf.equal(marks.read(), 0) & (marks.region.keys() >= 0)
        places = count + tf.cumsum(tf.cast(new, tf.int64), exclusive=True)
        new &= places < self._size  # After an interrupt, a row may have been listed twice.
        ids.take(tf.where(new, places, -1), padded=True).write(gradient.ids, settled=True)
        count.assign_add(tf.reduce_sum(tf.cast(new, tf.int64)))
        marks = listed.take(tf.where(new, gradient.ids, -1), padded=True)
        marks.write(tf.ones_like(places, tf.float32), settled=True)
        gradient.within(total).write(widen(gradient.values), "add")

    def fold(
        self, like: Gradient, steps: int, visit: Callable[[Gradient], Any], *, clear: bool
    ) -> tf.Tensor:
        """Calls `visit` on parts of the mean gradient that share no row, and sums what it returns.

        `like` is this step's gradient. XLA needs a fixed size, so there a part is as large as
        `steps` of those, and a loop takes care of any more.
        """
        total, count = replicas.view(self._total), replicas.read(self._count)

        def part(start: Any, size: Any, result: tf.Tensor) -> tf.Tensor:
            places = start + tf.range(size, dtype=tf.int64)
            ids = replicas.view(self._ids).take(places, padded=True).read()
            ids = tf.where(places < count, tf.cast(ids, tf.int64), -1)
            rows = total.take(ids, self._axis, padded=True)
            values = rows.read()
            result += visit(Rows(values / steps, ids, self._axis, padded=True))
            if clear:
                write_all([rows], [tf.zeros_like(values)])
                listed = replicas.view(self._listed).take(ids, padded=True)
                listed.write(tf.zeros_like(ids, tf.float32), settled=True)
            return result

        result = tf.zeros((), tf.float64)
        if not isinstance(like, Rows):
            result += visit(total.read() / steps)
            if clear:
                self.clear()
            return result
        if xla_names.in_xla():
            size = tf.maximum(tf.size(like.ids, tf.int64) * steps, 1)
            # The size is passed by closure, since a loop variable is no constant to XLA.
            _, result = tf.while_loop(
                lambda start, _: start < count,
                lambda start, result: (start + size, part(start, size, result)),
                (tf.zeros((), tf.int64), result),
            )
        else:
            result = part(0, count, result)
        if clear:
            replicas.local(self._count).assign(0)
        return result

    def clear(self) -> None:
        """Forgets everything that was added."""
        for variable in map(replicas.local, (self._total, self._listed, self._count)):
            variable.assign(tf.zeros(variable.shape, variable.dtype))
