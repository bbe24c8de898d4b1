"""The moving average of a variable, at the cost of the rows that change.

While a row of the variable stands still, its average closes in on it geometrically. So the average
is advanced only just before the row changes, and for all rows before it is read or saved.

A reader on another thread may do that at any moment. It reads the clock before the weights, while a
step catches rows up, then changes them, and advances the clock last. So a reader that sees changed
weights finds their rows caught up already, and leaves them alone.
"""

from __future__ import annotations

import math

import keras
import tensorflow as tf

from tf_sparse_ops import _backends
from tf_sparse_ops._backends import id_ops
from tf_sparse_ops._backends.dtypes import float64, widen
from tf_sparse_ops._backends.updates import Rule, Update
from tf_sparse_ops._backends.views import Ids
from tf_sparse_ops._geometry.region import Region
from tf_sparse_ops._geometry.sizes import count_up
from tf_sparse_ops._private.aliases import AnyVariable, Op, Value
from tf_sparse_ops._variables import access, pending, replicas
from tf_sparse_ops._variables.core import SliceCore, weight_of
from tf_sparse_ops._variables.pending import Work


class Clock:
    """Counts the steps of an optimizer's averages. It is not saved: a saved average is current.

    It holds the step, the step before which an average counts for nothing, and the momentum.
    """

    def __init__(self, beside: AnyVariable) -> None:
        with replicas.beside(beside):
            self._state = tf.Variable([0.0, 0.0, 0.0], dtype=tf.float64, trainable=False)

    def read(self, replica: int | None = None) -> list[tf.Tensor]:
        """The three numbers."""
        return tf.unstack(replicas.read(self._state, replica))

    def tick(self, is_first_step: tf.Tensor, momentum: Value) -> None:
        """Ends a step. After its first, Keras sets the average to the variable."""
        now, restart, _ = self.read()
        state = [now + 1, tf.where(is_first_step, now + 1, restart), float64(momentum)]
        replicas.local(self._state).assign(tf.stack(state))


class Average:
    """Keeps `average` the moving average of `variable`, whose sparse updates are along `axis`."""

    def __init__(
        self, variable: AnyVariable, average: keras.Variable, axis: int, clock: Clock
    ) -> None:
        self._variable, self._average, self._axis, self.clock = variable, average, axis, clock
        # A row is one position on each axis up to `axis`.
        self._rows = tuple(variable.shape)[: axis + 1]
        with replicas.beside(average):
            self._row_steps = tf.Variable(
                tf.zeros([math.prod(self._rows)], tf.float64), trainable=False
            )
        self._before_reads = Work(lambda _: self.catch_up_if_behind(), owner=clock)
        self._before_reads.attach(average)
        self._before_writes: Work | None = None

    def guard_weights(self) -> None:
        """From now on, rows catch up before anyone but this optimizer writes their weights."""
        if self._before_writes is None:
            self._before_writes = Work(before_write=self._catch_up_region, owner=self.clock)
            self._before_writes.attach(weight_of(self._variable))
            pending.watch_writes(weight_of(self._variable))

    def _catch_up_region(self, region: Region | None) -> None:
        if region is None or self._axis or not self._rows or isinstance(self._variable, SliceCore):
            self.catch_up_if_behind()
        elif not region.is_empty:
            self.catch_up(Ids(id_ops.rows_of(region), skips_bad_ids=True))

    def catch_up(self, rows: Ids | None = None) -> Op:
        """Brings `rows`, or all rows, up to the present. Returns the op in a graph."""
        return tf.group([self._advance(rows, replica) for replica in replicas.each(self._average)])

    def catch_up_if_behind(self) -> tf.Tensor:
        """`catch_up` for all rows, skipped where every update so far was dense."""

        def advance() -> tf.Tensor:
            with tf.control_dependencies([self.catch_up()]):
                return tf.constant(True)

        behind = tf.reduce_any(replicas.read(self._row_steps) < self.clock.read()[0])
        return tf.cond(behind, advance, lambda: tf.constant(False))

    def _advance(self, rows: Ids | None, replica: int) -> Op:
        if 0 in self._average.shape:
            return tf.no_op()
        average, row_steps = (
            access.for_writing(v, replica=replica, by=[self.clock])
            for v in (self._average, self._row_steps)
        )
        clock = self.clock.read(replica)
        with tf.control_dependencies(clock):
            variable = access.for_reading(self._variable, rows, replica=replica)
            weights = widen(_backends.read(variable.as_reals().at(rows)))
        width = math.prod(self._average.shape[len(self._rows) :])
        rule = Rule(
            "AverageCatchUp", dict(zip(("step", "restart", "momentum"), clock, strict=True))
        )
        matrix = average.reshaped((math.prod(self._rows), width))
        ids = None if rows is None else self._flat(rows)
        weights = tf.reshape(weights, [-1, width])
        return _backends.update([Update(rule, matrix, [row_steps], weights, ids)])

    def _flat(self, rows: Ids) -> Ids:
        """The numbers of all rows at some positions along `axis`."""
        *outer, size = self._rows
        if not outer:
            return Ids(rows.values, skips_bad_ids=True)
        ids = tf.cast(rows.values, tf.int64)
        starts = count_up(math.prod(outer))[:, None] * size
        flat = tf.where((ids >= 0) & (ids < size), starts + ids, -1)
        return Ids(tf.reshape(flat, [-1]), skips_bad_ids=True)

    def overwrite_variable(self) -> None:
        """Sets the variable to its average."""
        for replica in replicas.each(self._average):
            self._advance(None, replica)
            view = access.for_writing(self._variable, replica=replica, by=[self.clock])
            _backends.write(
                view.as_reals(), access.read(self._average, replica=replica, by=[self.clock])
            )
