"""The moving average of a variable, at the cost of the rows that change.

While a row of the variable stands still, its average closes in on it geometrically. So the average
is advanced only just before the row changes, and for all rows before it is read or saved.

A reader on another thread may do that at any moment. It reads the clock before the weights, while a
step catches rows up, then changes them, and advances the clock last. So a reader that sees changed
weights finds their rows caught up already, and leaves them alone.
"""

from __future__ import annotations

import math
from typing import Any

import keras
import tensorflow as tf

from tf_sparse_ops._backends import id_ops
from tf_sparse_ops._backends.portable import twins
from tf_sparse_ops._backends.updates import Rows, write_all
from tf_sparse_ops._backends.views import View, float64, widen
from tf_sparse_ops._geometry.region import Region, reshape
from tf_sparse_ops._private import library, xla_names
from tf_sparse_ops._variables import replicas
from tf_sparse_ops._variables.pending import Work
from tf_sparse_ops._variables.slice_variable import SliceVariable


class Clock:
    """Counts the steps of an optimizer's averages. It is not saved: a saved average is current.

    It holds the step, the step before which an average counts for nothing, and the momentum.
    """

    def __init__(self, beside: Any) -> None:
        with replicas.beside(beside):
            self._state = tf.Variable([0.0, 0.0, 0.0], dtype=tf.float64, trainable=False)

    def read(self, replica: int | None = None) -> list[tf.Tensor]:
        """The three numbers."""
        return tf.unstack(replicas.read(self._state, replica))

    def tick(self, is_first_step: tf.Tensor, momentum: Any) -> None:
        """Ends a step. After its first, Keras sets the average to the variable."""
        now, restart, _ = self.read()
        state = [now + 1, tf.where(is_first_step, now + 1, restart), float64(momentum)]
        replicas.local(self._state).assign(tf.stack(state))


class Average:
    """Keeps `average` the moving average of `variable`, whose sparse updates are along `axis`."""

    def __init__(self, variable: Any, average: keras.Variable, axis: int, clock: Clock) -> None:
        self._variable, self._average, self._axis, self._clock = variable, average, axis, clock
        # A row is one position on each axis up to `axis`.
        self._rows = tuple(variable.shape)[: axis + 1]
        with replicas.beside(average):
            self._row_steps = tf.Variable(
                tf.zeros([math.prod(self._rows)], tf.float64), trainable=False
            )
        self._before_reads = Work(lambda _: self.catch_up_if_behind())
        self._before_reads.attach(average)
        self._before_writes: Work | None = None

    def guard_weights(self) -> None:
        """From now on, rows catch up before anyone but this optimizer writes their weights."""
        if self._before_writes is None:
            self._before_writes = Work(self._catch_up_region, on_reads=False, owner=self._clock)
            self._before_writes.attach(getattr(self._variable, "_origin", self._variable))

    def _catch_up_region(self, region: Region | None) -> None:
        if (
            region is None
            or self._axis
            or not self._rows
            or isinstance(self._variable, SliceVariable)
        ):
            self.catch_up_if_behind()
        elif not region.is_empty:
            ids = id_ops.rows_of(region)
            self.catch_up(Rows(ids, ids, padded=True))

    def catch_up(self, rows: Rows | None = None) -> Any:
        """Brings `rows`, or all rows, up to the present. Returns the op in a graph."""
        return tf.group([self._advance(rows, replica) for replica in replicas.each(self._average)])

    def catch_up_if_behind(self) -> Any:
        """`catch_up` for all rows, skipped where every update so far was dense."""

        def advance() -> tf.Tensor:
            with tf.control_dependencies([self.catch_up()]):
                return tf.constant(True)

        behind = tf.reduce_any(replicas.read(self._row_steps) < self._clock.read()[0])
        return tf.cond(behind, advance, lambda: tf.constant(False))

    def _advance(self, rows: Rows | None, replica: int) -> Any:
        if 0 in self._average.shape:
            return tf.no_op()
        variable, average, row_steps = (
            replicas.view(v, replica) for v in (self._variable, self._average, self._row_steps)
        )
        clock, variable = self._clock.read(replica), variable.as_reals()
        with tf.control_dependencies(clock):
            weights = widen((variable if rows is None else rows.within(variable)).read())
        width = math.prod(self._average.shape[len(self._rows) :])
        weights = tf.reshape(weights, [-1, width])
        matrix = View(average.handle, average.dtype, Region.whole((math.prod(self._rows), width)))
        if rows is not None:
            ids = self._distinct_rows(rows.ids)
            matrix, row_steps = (view.take(ids, padded=True) for view in (matrix, row_steps))
        if xla_names.in_xla():
            average = average if rows is None else rows.within(average)
            since, old = row_steps.read(), average.read()
            new = twins.average_catch_up(tf.reshape(old, [-1, width]), weights, since, *clock)
            values = [tf.reshape(new, tf.shape(old)), tf.maximum(since, clock[0])]
            return write_all([average, row_steps], values)
        return library.load().resource_slice_average_catch_up(
            matrix.handle,
            row_steps.handle,
            *clock,
            reshape(weights, matrix.shape),
            *matrix.region_inputs(),
            **matrix.region.attrs,
        )

    def _distinct_rows(self, ids: tf.Tensor) -> tf.Tensor:
        """The flat numbers of the rows at `ids`, with -1 for a repeat or an id out of range."""
        *outer, size = self._rows
        ids = tf.cast(ids, tf.int64)
        wanted = (xla_names.in_xla() or id_ops.is_first(ids)) & (ids >= 0) & (ids < size)
        starts = tf.range(math.prod(outer), dtype=tf.int64)[:, None] * size
        return tf.reshape(tf.where(wanted, starts + ids, -1), [-1])

    def overwrite_variable(self) -> None:
        """Sets the variable to its average."""
        for replica in replicas.each(self._average):
            self._advance(None, replica)
            view = replicas.view(self._variable, replica).as_reals()
            view.write(replicas.read(self._average, replica))
