"""Work on a variable that was put off, and the paths that make up for it before they touch it."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from tf_sparse_ops._geometry.region import Region
from tf_sparse_ops._private import keras_names, patches, tf_names, trackables
from tf_sparse_ops._private.aliases import AnyVariable

TABLE = "_tso_table"  # The attribute that holds what a layer and an optimizer share.
_WORK = "_tso_pending_work"
# A checkpoint may be about to write, or only to read. Work with this owner is left undone for it.
CHECKPOINT = object()


@dataclasses.dataclass(frozen=True, eq=False)
class Work:
    """Something that must be done before a variable is used.

    Attributes:
        finish: Does it for a region of the variable, or for all of it if given None.
        on_reads: Whether a read needs it, or only a write.
        owner: Who finishes it unasked, before reads or writes of their own.
        before_assign: Is shown the value that is about to replace that of a whole Keras variable.
    """

    finish: Callable[[Region | None], None] = lambda _: None
    on_reads: bool = True
    owner: object = None
    before_assign: Callable[[tf.Tensor], None] = lambda _: None

    def attach(self, variable: AnyVariable) -> None:
        """Makes `variable` and its slices wait for this work, for as long as that is alive."""
        for copy in tf_names.copies_of(variable):
            vars(copy).setdefault(_WORK, []).append(weakref.ref(self))
        watch(variable)


def watch(variable: AnyVariable) -> None:
    """Makes a Keras variable a `DeferredVariable`."""
    if isinstance(variable, keras.Variable) and type(variable) is keras_names.KerasVariable:
        patches.give_class(variable, DeferredVariable)
        patches.key_without_reading(DeferredVariable)


def _work_on(variable: AnyVariable) -> Iterator[Work]:
    for reference in vars(tf_names.copies_of(variable)[0]).get(_WORK, ()):
        if (work := reference()) is not None:
            yield work


def has_work(variable: AnyVariable) -> bool:
    """Whether any work may be waiting on `variable`."""
    return any(_work_on(variable))


def before_read(variable: AnyVariable, region: Region | None = None, reader: object = None) -> None:
    """Makes the values of `region` in `variable` current."""
    for work in _work_on(variable):
        if work.on_reads and (reader is None or work.owner is not reader):
            work.finish(region)


def before_write(
    variable: AnyVariable, region: Region | None = None, writer: object = None
) -> None:
    """Finishes the work that needs the old values of `region`. Call `before_read` first."""
    for work in _work_on(variable):
        if not work.on_reads and (writer is None or work.owner is not writer):
            work.finish(region)


class DeferredVariable(keras.Variable):
    """A Keras variable that finishes its pending work before it is read, written or saved."""

    def _make_current(self) -> None:
        if trackables.in_save_context():  # What is exported must hold values, and none of our ops.
            with tf_names.eager_mode():
                before_read(self)
        else:
            before_read(self)

    @property
    def value(self) -> tf.Variable:
        """The TensorFlow variable, brought up to date."""
        self._make_current()
        return super().value

    @property
    def handle(self) -> tf.Tensor:
        """The handle alone, as a gradient tape asks for it on each step."""
        return self._value.handle

    def shown_to(self, optimizer: keras.optimizers.Optimizer) -> tf.Variable:
        """What a stock optimizer identifies this variable by, unless its table refuses that."""
        if (table := vars(self).get(TABLE)) is not None:
            table.check_stock_optimizer(optimizer)
        return self._value

    def _direct_assign(self, value: tf.Tensor) -> None:
        self._make_current()
        if not trackables.in_save_context():
            before_write(self)
            for work in _work_on(self):
                work.before_assign(value)
        super()._direct_assign(value)

    def _trackable_children(self, *args: Any, **kwargs: Any) -> Any:
        # A checkpoint walks all objects before it reads or restores any, so they agree.
        with tf_names.eager_mode():
            before_read(self)
            before_write(self, writer=CHECKPOINT)
        return super()._trackable_children(*args, **kwargs)

    def __copy__(self) -> DeferredVariable:
        twin: DeferredVariable = object.__new__(type(self))
        twin.__dict__.update(vars(self))
        return twin

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # A pickle or a deep copy is a stock variable with the present values.
        self._make_current()
        state = {name: value for name, value in vars(self).items() if name != TABLE}
        return object.__new__, (keras_names.KerasVariable,), state
