"""Gradient accumulation that visits only the rows which were touched."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial

import tensorflow as tf

from tf_sparse_ops import _backends
from tf_sparse_ops._backends import backend_for, id_padding
from tf_sparse_ops._backends.dtypes import widen
from tf_sparse_ops._backends.updates import Rule, Update
from tf_sparse_ops._backends.views import Ids
from tf_sparse_ops._geometry.sizes import count_up
from tf_sparse_ops._gradients.forms import Dense, Gradient, Rows, RowsOfWhole
from tf_sparse_ops._private import trackables
from tf_sparse_ops._private.aliases import Optimizer, Transform
from tf_sparse_ops._private.keras_names import label
from tf_sparse_ops._variables import access, pending, replicas
from tf_sparse_ops.optimizers._features.clipping import clippers
from tf_sparse_ops.optimizers._step import inputs
from tf_sparse_ops.optimizers._step.step import Feature, Step
from tf_sparse_ops.optimizers._step.trained import Trained

_SLOT = "gradient_accumulator"
ROW_LIST = f"_{_SLOT}_ids"
_MOST_PLACES = 2**24  # A float32 mark can tell so many apart.


class Accumulation(Feature):
    """`gradient_accumulation_steps`. Keras has made the slots that hold the sums."""

    optional = (ROW_LIST, f"_{_SLOT}_listed", f"_{_SLOT}_count")

    def __init__(self, optimizer: Optimizer, trained: Sequence[Trained]) -> None:
        super().__init__(optimizer, trained)
        self._sums = {one: _Sum(one, optimizer) for one in trained if _SLOT in one.slots}

    def prepare(self, step: Step) -> None:
        for one in step.inputs if self.optimizer.gradient_accumulation_steps else ():
            one.trained.slot(_SLOT)
            inputs.check_axis(one, "gradient accumulation")
        for one in inputs.repeated(step.inputs) if self._sums else ():
            raise ValueError(
                f"{label(one.variable)} is passed twice, but gradient accumulation keeps one sum "
                "for it. Add the two gradients."
            )

    def take_over(self, step: Step) -> bool:
        if not self.optimizer.gradient_accumulation_steps:
            return False
        _backends.update([self._sums[one.trained].add(one.gradient) for one in step.inputs])
        backend_for().run_if(step.is_update, lambda: self._update(step))
        return True

    def _update(self, step: Step) -> None:
        count, unused = self.optimizer.gradient_accumulation_steps, dict(self._sums)
        folds = [partial(unused.pop(one.trained).fold, one.gradient, count) for one in step.inputs]

        def norms() -> list[tf.Tensor]:
            return [fold(lambda part: part.squared_norm(), clear=False) for fold in folds]

        clips = clippers(self.optimizer, norms, [one.trained.variable for one in step.inputs])
        with step.updating() as write:

            def write_part(one: inputs.Input, clip: Transform | None, part: Gradient) -> float:
                write([dataclasses.replace(one, gradient=part.map(clip) if clip else part)])
                return 0.0

            for one, fold, clip in zip(step.inputs, folds, clips, strict=True):
                fold(partial(write_part, one, clip), clear=True, in_place=clip is None)
        for total in unused.values():
            total.clear()

    def reset(self, one: Trained, rows: Ids) -> None:
        if one in self._sums and one.axis == 0:
            self._sums[one].forget(rows)

    def restored(self, before: Feature | None = None) -> None:
        for total in self._sums.values():
            total.relist()


class _Sum:
    """Sums the gradients of one variable, and lists the touched rows. All of its state is saved.

    Each step appends its ids to the list, and marks each row with one of its places `p` there, as
    `-1 - p`. The other places of that row then do not count. A row that is listed only once may
    have the mark 1. If the list overflows, an update looks at all marks, which are then no more
    than the ids were. A row is listed before it is marked, and marked before its sum changes, so
    an interrupt loses no row.
    """

    def __init__(self, one: Trained, optimizer: Optimizer) -> None:
        total, add_variable = one.slot(_SLOT), optimizer.add_variable
        self._variable, self._total, self._axis = one.variable, total, one.axis
        self._size = max(total.shape[one.axis], 1) if total.ndim else 1
        with replicas.beside(total):
            # The list is float64, which holds any id exactly, so that the slice ops can work on it.
            self._ids = add_variable([self._size], dtype="float64", name=f"{total.name}_ids")
            self._listed = add_variable([self._size], dtype="float32", name=f"{total.name}_listed")
            self._count = add_variable([], dtype="int64", name=f"{total.name}_count")
        self._work = pending.Work(after_restore=self._after_restore)
        self._work.attach(total)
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

    def add(self, gradient: Gradient) -> Update:
        """Lists the rows of one step's gradient, and returns the update that adds it."""
        total, ids, listed = map(access.for_writing, (self._total, self._ids, self._listed))
        count = replicas.local(self._count)
        if gradient.ids is None:
            _backends.write(listed, tf.zeros([self._size]))
            _backends.write(ids, tf.range(self._size, dtype=tf.float64))
            count.assign(self._size)
            _backends.write(listed, tf.ones([self._size]))
        else:
            given = gradient.ids.values
            places = count + count_up(number := tf.size(given, tf.int64))
            _backends.write(ids.at(_some(places)), given, repeats_agree=True)
            count.assign_add(number)
            _backends.write(listed.at(_some(given)), _mark(places), repeats_agree=True)
        return gradient.map(widen).to_update(Rule("Add", {}), total, [])

    def forget(self, ids: Ids) -> None:
        """Leaves some rows out of the next update, unless they get another gradient."""
        for replica in replicas.each(self._listed):
            marks = access.for_writing(self._listed, replica=replica).at(ids)
            _backends.write(marks, tf.zeros_like(_backends.read(marks)), repeats_agree=True)

    def fold(
        self,
        like: Gradient,
        steps: int,
        visit: Callable[[Gradient], tf.Tensor],
        *,
        clear: bool,
        in_place: bool = False,
    ) -> tf.Tensor:
        """Calls `visit` on parts of the mean gradient that share no row, and sums what it returns.

        `like` is this step's gradient, which tells the form and the usual number of rows.
        `in_place` promises that `visit` runs an update on the very part, which may then clear it.
        """
        total, count = access.for_writing(self._total), replicas.read(self._count)
        backend = backend_for(total)

        overflowed = count > min(self._size, _MOST_PLACES)
        count = tf.where(overflowed, tf.constant(self._size, tf.int64), count)
        listed, variable = access.for_writing(self._listed), access.place_of(self._variable)

        def part(start: tf.Tensor | int, size: tf.Tensor, result: tf.Tensor) -> tf.Tensor:
            places = start + count_up(size)
            ids = backend.read(access.for_writing(self._ids).at(_some(places)))
            ids = tf.where(overflowed, places, tf.cast(ids, tf.int64))
            marks = backend.read(listed.at(_some(ids)))
            counts = tf.equal(marks, 1) | tf.equal(marks, _mark(places)) | overflowed & (marks < 0)
            rows = _some(id_padding.fewer(ids, counts & (places < count)), self._axis)
            is_taken = in_place and self._axis == 0 and backend.takes_whole_gradient(variable)
            if is_taken:
                result += visit(RowsOfWhole(total, rows, 1 / steps))
            else:
                result += visit(Rows(backend.read(total.at(rows)) / steps, rows))
            if clear:
                # A row loses its mark only once its sum is gone.
                with tf.control_dependencies([backend.after_writes([variable])]):
                    if not is_taken:
                        backend.update([Update(Rule("Zero", {}), total, ids=rows)])
                    zeros = tf.zeros_like(rows.values, tf.float32)
                    _backends.write(listed.at(_some(rows.values)), zeros, repeats_agree=True)
            return result

        if like.ids is None:
            result = tf.zeros((), tf.float64) + visit(Dense(backend.read(total) / steps))
            if clear:
                self.clear()
            return result
        result = backend.in_parts(count, tf.size(like.ids.values, tf.int64) * steps, part)
        if clear:
            replicas.local(self._count).assign(0)
        return result

    def clear(self) -> None:
        """Forgets everything that was added."""
        for variable in (self._total, self._listed):
            access.write(variable, tf.zeros(variable.shape, variable.dtype))
        replicas.local(self._count).assign(0)


def _some(ids: tf.Tensor, axis: int = 0) -> Ids:
    """Ids among which -1 stands for nothing."""
    return Ids(ids, axis, skips_bad_ids=True)


def _mark(places: tf.Tensor) -> tf.Tensor:
    return -1 - tf.cast(places, tf.float32)
