"""The moving average of a variable, at the cost of the rows that change.

While a row of the variable stands still, its average closes in on it geometrically. So the average
is advanced only just before the row changes, and for all rows before it is read or saved.

A reader on another thread may do that at any moment. It reads the count of steps before the
weights, while a step catches rows up, then changes them, and counts itself last. So a reader that
sees changed weights finds their rows caught up already, and leaves them alone.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import tensorflow as tf

from tf_sparse_ops import _backends
from tf_sparse_ops._backends import backend_for, id_ops
from tf_sparse_ops._backends.dtypes import float64, widen
from tf_sparse_ops._backends.updates import Rule, Update
from tf_sparse_ops._backends.views import Ids
from tf_sparse_ops._geometry.region import Region
from tf_sparse_ops._geometry.sizes import count_up
from tf_sparse_ops._private import tf_names
from tf_sparse_ops._private.aliases import Op, Optimizer
from tf_sparse_ops._private.keras_names import OptimizerState
from tf_sparse_ops._variables import access, pending, replicas
from tf_sparse_ops._variables.core import SliceCore, weight_of
from tf_sparse_ops.optimizers._step.inputs import Input, check_axis
from tf_sparse_ops.optimizers._step.step import Feature, Step
from tf_sparse_ops.optimizers._step.trained import Trained


class Averages(Feature):
    """`use_ema`. Keras has made the slots, and this keeps them current."""

    def __init__(self, optimizer: Optimizer, trained: Sequence[Trained]) -> None:
        super().__init__(optimizer, trained)
        self._averages: dict[Trained, _Average] = {}
        self._last_momentum = optimizer.ema_momentum
        if averaged := [one for one in trained if "average" in one.slots]:
            # The number of steps, the step before which an average counts for nothing, and the
            # momentum. They are not saved, since a saved average is current.
            with replicas.beside(OptimizerState(optimizer).calls):
                self._steps = tf.Variable([0.0, 0.0, 0.0], dtype=tf.float64, trainable=False)
            self._averages = {one: _Average(one, self._steps, self) for one in averaged}

    def prepare(self, step: Step) -> None:
        for one in step.inputs:
            if self.optimizer.use_ema or one.trained in self._averages:
                one.trained.slot("average")
                check_axis(one, "use_ema")
        step.counters += [self._steps] if self._averages else []
        if self.optimizer.ema_momentum is not self._last_momentum:
            # Rows whose average is behind must catch up with the old momentum before it changes.
            with tf_names.creation_scope():
                for average in self._averages.values():
                    average.catch_up_if_behind()
            self._last_momentum = self.optimizer.ema_momentum

    def before_write(self, step: Step, one: Input, update: Update) -> Update:
        if (average := self._averages.get(one.trained)) and update.ids is not None:
            average.guard_weights()
            step.before_writing.append(average.catch_up(update.ids))
        elif average:
            step.before_writing.append(average.catch_up_if_behind())
        return update

    def after_step(self, step: Step) -> None:
        optimizer = self.optimizer
        if not (self._averages and optimizer.use_ema):
            return
        written = [access.place_of(one.trained.variable) for one in step.inputs]
        with tf.control_dependencies([backend_for().after_writes(written)]):
            now, restart, _ = tf.unstack(replicas.read(self._steps))
            # After its first step, Keras sets the average to the variable.
            restart = tf.where(tf.equal(step.iterations, 0), now + 1, restart)
            steps = tf.stack([now + 1, restart, float64(optimizer.ema_momentum)])
            replicas.local(self._steps).assign(steps)
        dense = {one.trained for one in step.inputs if one.gradient.ids is None}
        for one, average in self._averages.items():
            # A momentum that is a tensor may change unseen, so no row may stay behind.
            if one in dense or tf.is_tensor(optimizer.ema_momentum):
                average.catch_up()
            else:
                average.guard_weights()
        if optimizer.ema_overwrite_frequency:
            is_due = tf.equal((step.iterations + 1) % optimizer.ema_overwrite_frequency, 0)
            backend_for().run_if(is_due, self._overwrite)

    def _overwrite(self) -> None:
        for average in self._averages.values():
            average.overwrite()

    def finish(self, one: Trained, *, ends_training: bool) -> None:
        if ends_training and self.optimizer.use_ema and one in self._averages:
            self._averages[one].overwrite()


class _Average:
    """The average of one variable, with the step up to which each of its rows is current."""

    def __init__(self, one: Trained, steps: tf.Variable, owner: Averages) -> None:
        self._variable, self._average, self._axis = one.variable, one.slot("average"), one.axis
        self._steps, self._owners = steps, one.owners
        one.owners.append(owner)
        one.slots["average"].initial = None  # The average of a row that never moved is the row.
        # A row is one position on each axis up to that of the ids.
        self._rows = tuple(one.variable.shape)[: one.axis + 1]
        with replicas.beside(self._average):
            zeros = tf.zeros([math.prod(self._rows)], tf.float64)
            self._row_steps = tf.Variable(zeros, trainable=False)
        self._before_reads = pending.Work(lambda _: self.catch_up_if_behind(), owner=owner)
        self._before_reads.attach(self._average)
        self._before_writes = pending.Work(before_write=self._catch_up_region, owner=owner)

    def guard_weights(self) -> None:
        """From now on, rows catch up before anyone but this optimizer writes their weights."""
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

        behind = tf.reduce_any(replicas.read(self._row_steps) < replicas.read(self._steps)[0])
        return tf.cond(behind, advance, lambda: tf.constant(False))

    def _advance(self, rows: Ids | None, replica: int) -> Op:
        if 0 in self._average.shape:
            return tf.no_op()
        average, row_steps = (
            access.for_writing(v, replica=replica, by=self._owners)
            for v in (self._average, self._row_steps)
        )
        steps = tf.unstack(replicas.read(self._steps, replica))
        with tf.control_dependencies(steps):
            variable = access.for_reading(self._variable, rows, replica=replica)
            weights = widen(_backends.read(variable.as_reals().at(rows)))
        width = math.prod(self._average.shape[len(self._rows) :])
        rule = Rule(
            "AverageCatchUp", dict(zip(("step", "restart", "momentum"), steps, strict=True))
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

    def overwrite(self) -> None:
        """Sets the variable to its average."""
        for replica in replicas.each(self._average):
            self._advance(None, replica)
            view = access.for_writing(self._variable, replica=replica, by=self._owners)
            values = access.read(self._average, replica=replica, by=self._owners)
            _backends.write(view.as_reals(), values)
