"""The moving average of a variable, at the cost of the rows that change.

While a row of the variable stands still, its average closes in on it geometrically. So the average
is advanced only just before the row changes, and for all rows before it is read or saved.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tf_sparse_ops import _ids, _replicas
from tf_sparse_ops._apply import Rows, write_all
from tf_sparse_ops._ops import float64, widen
from tf_sparse_ops._protocols import DeferredVariable


class Clock:
    """Counts the steps of an average. It is not saved, since a saved average is current."""

    def __init__(self, beside: Any) -> None:
        with _replicas.beside(beside):
            self.now = tf.Variable(0.0, dtype=tf.float64, trainable=False)
            # An average from before this step counts for nothing.
            self.restart = tf.Variable(0.0, dtype=tf.float64, trainable=False)

    def tick(self, is_first_step: tf.Tensor) -> None:
        """Ends a step. After its first, Keras sets the average to the variable."""
        now, restart = _replicas.read(self.now) + 1, _replicas.read(self.restart)
        _replicas.local(self.now).assign(now)
        _replicas.local(self.restart).assign(tf.where(is_first_step, now, restart))


class Average:
    """Keeps `average` the moving average of `variable`, whose sparse updates are along `axis`."""

    def __init__(
        self,
        variable: Any,
        average: keras.Variable,
        axis: int,
        clock: Clock,
        momentum: Callable[[], float],
    ) -> None:
        self._variable, self._average, self._axis = variable, average, axis
        self._clock, self._momentum = clock, momentum
        with _replicas.beside(average):
            steps = tf.zeros(average.shape[axis : axis + 1], tf.float64)
            self._row_steps = tf.Variable(steps, trainable=False)
        DeferredVariable.adopt(average, self.catch_up)

    def catch_up(self, rows: Rows | None = None) -> None:
        """Brings `rows`, or all rows, up to the present."""
        for replica in _replicas.each(self._average):
            self._advance(rows, replica)

    def catch_up_if_behind(self) -> None:
        """`catch_up` for all rows, skipped where every update so far was dense."""
        behind = tf.reduce_any(_replicas.read(self._row_steps) < _replicas.read(self._clock.now))
        tf.cond(behind, self.catch_up, lambda: None)

    def _advance(self, rows: Rows | None, replica: int) -> None:
        variable, average, row_steps = (
            _replicas.view(v, replica) for v in (self._variable, self._average, self._row_steps)
        )
        if rows is not None:
            variable, average = rows.within(variable), rows.within(average)
            row_steps = row_steps.take(rows.ids, padded=rows.padded)
        now, since = _replicas.read(self._clock.now, replica), row_steps.read()
        kept = float64(self._momentum()) ** (now - since)
        kept = tf.where(since < _replicas.read(self._clock.restart, replica), float64(0), kept)
        weights, old = widen(variable.read()), average.read()
        if weights.shape.rank:
            kept = _ids.along(kept, self._axis, weights.shape.rank)
        new = tf.cast(kept, old.dtype) * old + tf.cast(1 - kept, old.dtype) * weights
        # Rows that never moved must keep their bits when the average is written back.
        new = tf.where(tf.equal(kept, 0) | tf.equal(old, weights), weights, new)
        new = tf.where(tf.equal(kept, 1), old, new)
        write_all([average, row_steps], [new, tf.fill(tf.shape(since), now)])

    def overwrite_variable(self) -> None:
        """Sets the variable to its average."""
        for replica in _replicas.each(self._average):
            self._advance(None, replica)
            _replicas.view(self._variable, replica).write(_replicas.read(self._average, replica))
