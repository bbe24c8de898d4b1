"""Work on a variable that was deferred, and is finished just before the variable is used.

Slices and Keras variables finish it here. All other code does so through `access`.
"""

from __future__ import annotations

import dataclasses
import functools
import re
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import keras
import tensorflow as tf

from tf_sparse_ops._backends.views import Ids, View
from tf_sparse_ops._geometry.region import Region
from tf_sparse_ops._private import keras_names, patches, tf_names, trackables, versions
from tf_sparse_ops._private.aliases import AnyVariable, Optimizer
from tf_sparse_ops._variables.shares import not_whole, share_of

TABLE = "_tso_table"  # The attribute that holds what a layer and an optimizer share.
_WORK = "_tso_pending_work"

Owners: TypeAlias = Sequence[object]
# Is given the region of the variable that is about to be used, or None for all of it.
Finish: TypeAlias = Callable[[Region | None], object]


@dataclasses.dataclass(frozen=True, eq=False)
class Work:
    """What must be done when a variable is used.

    Attributes:
        before_read: Brings values up to date. It runs before a write too.
        before_write: Does what needs the values that are about to be replaced.
        after_write: Runs when a method of a slice has written to the variable.
        is_due: Tells whether there may be anything to do. Finding the region adds ops to a graph.
        owner: The object that does the first two itself, so its own reads and writes skip them.
        before_replace: Is shown the value that an assignment or a checkpoint is about to give a
            whole Keras variable, and is told whether it comes from a checkpoint.
        restore: Is given the value that a checkpoint has for a Keras variable, and the function
            that writes it. It calls that function itself, perhaps later and with another value.
        after_restore: Runs when a checkpoint has given a Keras variable its value.
        check_stock_optimizer: Is shown a stock optimizer that is about to build or step for a Keras
            variable. It may raise.
    """

    before_read: Finish | None = None
    before_write: Finish | None = None
    after_write: Callable[[], object] = lambda: None
    is_due: Callable[[], bool] = lambda: True
    owner: object = None
    before_replace: Callable[[tf.Tensor, bool], object] = lambda *_: None
    restore: Callable[[tf.Tensor, Callable[[tf.Tensor], object]], object] | None = None
    after_restore: Callable[[], object] = lambda: None
    check_stock_optimizer: Callable[[Optimizer], object] = lambda _: None

    def attach(self, variable: AnyVariable) -> None:
        """Makes `variable` and its slices wait for this work, for as long as that is alive."""
        for copy in tf_names.copies_of(variable):
            alive = [one for one in vars(copy).get(_WORK, ()) if one() not in (None, self)]
            vars(copy)[_WORK] = [*alive, weakref.ref(self)]
        watch(variable)


def watch(variable: AnyVariable) -> None:
    """Makes a Keras variable a `DeferredVariable`."""
    if isinstance(variable, keras.Variable) and type(variable) is keras_names.KerasVariable:
        patches.give_class(variable, DeferredVariable)
        patches.key_without_reading(DeferredVariable)


def watch_writes(variable: AnyVariable) -> None:
    """Makes the methods that write the `tf.Variable` behind `variable` finish its work first."""
    for copy in tf_names.copies_of(variable):
        if not isinstance(copy, _WatchesWrites):
            patches.give_class(copy, _watching_writes(copy.__class__))


class _WatchesWrites:
    """Marks the classes that `_watching_writes` makes."""


@functools.cache
def _watching_writes(stock: type) -> type:
    def watched(name: str) -> Callable[..., object]:
        def method(self: tf.Variable, *args: object, **kwargs: object) -> object:
            if name.startswith("scatter") and args and isinstance(args[0], tf.IndexedSlices):
                rows = Ids(tf.reshape(args[0].indices, [-1]), skips_bad_ids=True)
                for_writing(self, View.of(self), rows)
            elif not trackables.in_save_context():
                _finish(self, writes=True)
            return getattr(stock, name)(self, *args, **kwargs)

        return tf.autograph.experimental.do_not_convert(method)

    names = [name for name in dir(stock) if re.search("assign(_add|_sub)?$|scatter_", name)]
    return type(stock)(stock.__name__, (stock, _WatchesWrites), {n: watched(n) for n in names})


def for_reading(
    variable: AnyVariable, view: View, ids: Ids | Callable[[], Ids] | None = None, by: Owners = ()
) -> View:
    """Returns `view`, which is of `variable`, once its part at `ids` is up to date."""
    _finish(variable, lambda: view.at(ids() if callable(ids) else ids).region, by, writes=False)
    return view


def for_writing(variable: AnyVariable, view: View, ids: Ids | None = None, by: Owners = ()) -> View:
    """The same, once nothing needs the present values of that part any more."""
    _finish(variable, lambda: view.at(ids).region, by, writes=True)
    return view


def after_write(variable: AnyVariable) -> None:
    """Tells the work on `variable` that a method of a slice has written to it."""
    for work in _work_on(variable):
        work.after_write()


def _work_on(variable: AnyVariable) -> list[Work]:
    references = vars(tf_names.copies_of(variable)[0]).get(_WORK, ())
    return [work for reference in references if (work := reference()) is not None]


def _finish(
    variable: AnyVariable,
    find_region: Callable[[], Region | None] = lambda: None,
    by: Owners = (),
    *,
    writes: bool,
) -> None:
    own = {id(owner) for owner in by if owner is not None}
    works = [work for work in _work_on(variable) if id(work.owner) not in own and work.is_due()]
    due = [work.before_read for work in works] + [work.before_write for work in works] * writes
    if actions := list(filter(None, due)):
        region = find_region()
        for action in actions:
            action(region)


class DeferredVariable(keras.Variable):
    """A Keras variable that finishes its pending work before it is read, written or saved."""

    def _make_current(self) -> None:
        if trackables.in_save_context():  # What is exported must hold values, and none of our ops.
            with tf_names.eager_mode():
                _finish(self, writes=False)
        else:
            _finish(self, writes=False)

    @property
    def value(self) -> tf.Variable:
        """The TensorFlow variable, brought up to date."""
        self._make_current()
        return super().value

    @property
    def handle(self) -> tf.Tensor:
        """The handle alone, as a gradient tape asks for it on each step."""
        return self._value.handle

    def identity_for(self, optimizer: Optimizer) -> tf.Variable:
        """What a stock optimizer identifies this variable by, which it asks before each step."""
        if not (hasattr(optimizer, "inner_optimizer") or versions.is_multi_optimizer(optimizer)):
            for work in _work_on(self):
                work.check_stock_optimizer(optimizer)
        return self._value

    def _direct_assign(self, value: tf.Tensor) -> None:
        if trackables.in_save_context():
            self._make_current()
        else:
            _finish(self, writes=True)
            for work in _work_on(self):
                work.before_replace(value, False)
        super()._direct_assign(value)

    def _trackable_children(self, save_type: str = "checkpoint", **kwargs: Any) -> Any:
        if share_of(self):
            raise not_whole(self.path, "be in a tf.train.Checkpoint or a SavedModel")
        # A checkpoint calls this on every object before it reads or restores any. So catching
        # up here makes a table and its slots agree in the file.
        with tf_names.eager_mode():
            _finish(self, writes=True)
        return super()._trackable_children(save_type, **kwargs)

    def _restore_from_tensors(self, restored_tensors: dict[str, tf.Tensor]) -> Any:
        ((name, value),) = restored_tensors.items()
        works, stock = _work_on(self), super()._restore_from_tensors

        def write(value: tf.Tensor) -> object:
            for work in works:
                work.before_replace(value, True)
            result = stock({name: value})
            for work in works:
                work.after_restore()
            return result

        # The latest counts. One of an earlier table or restore may not have been collected yet.
        restore = next((work.restore for work in reversed(works) if work.restore), None)
        return write(value) if restore is None else restore(value, write)

    def __copy__(self) -> DeferredVariable:
        copy: DeferredVariable = object.__new__(type(self))
        copy.__dict__.update(vars(self))
        return copy

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # A pickle or a deep copy is a stock variable with the present values.
        self._make_current()
        state = {name: value for name, value in vars(self).items() if name != TABLE}
        return object.__new__, (keras_names.KerasVariable,), state
