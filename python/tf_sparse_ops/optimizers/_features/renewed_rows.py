"""Gives fresh state to each row of a `DynamicEmbedding` that has got a new key."""

from __future__ import annotations

import functools
from collections.abc import Iterable

import tensorflow as tf

from tf_sparse_ops._private.aliases import AnyVariable, Value
from tf_sparse_ops._private.keras_names import label
from tf_sparse_ops._tables.keys import Keys
from tf_sparse_ops._tables.late_gradients import Guard
from tf_sparse_ops._tables.table import keys_of
from tf_sparse_ops._variables.core import weight_of
from tf_sparse_ops._variables.pending import Work
from tf_sparse_ops.optimizers._step.step import Feature, Step
from tf_sparse_ops.optimizers._step.trained import Trained


class RenewedRows(Feature):
    """A lookup lists those rows, and the next step resets them before it does anything else."""

    def start(self) -> None:
        self._keys = {one: keys for one in self.trained if (keys := _keys_for(one.variable))}
        self._works: list[Work] = []
        for one, keys in self._keys.items():
            keys.ownership.pass_to(self.optimizer)
            one.owners.append(keys)
            reset = functools.partial(self._reset, [keys])
            on_use, on_write = Work(reset, owner=keys), Work(before_write=reset, owner=keys)
            self._works += [on_use, on_write]
            for slot in one.slots.values():
                if slot.initial is None:  # An average starts from its row's first values.
                    on_use.attach(slot.variable)
                    on_write.attach(keys.table)

    def _reset(self, tables: Iterable[Keys], _: object = None, *, release: Value = False) -> None:
        for keys in tables:
            keys.reset_renewed(self.optimizer, release=release)

    def prepare(self, step: Step) -> None:
        for one in step.inputs:
            if keys := _keys_for(one.variable):
                if keys.was_not_told_of_training:
                    raise ValueError(
                        f"The lookup in {label(keys.table)} was not told that this is training, so "
                        "no key can get a row. Pass training=True, and give a subclassed model's "
                        "call a `training` argument. With training=False, only the known keys are "
                        "trained."
                    )
                step.checks += keys.ownership.check(self.optimizer)
        step.first_writes.append(lambda: self._reset(self._keys.values(), release=step.is_update))

    def after_sum(self, step: Step) -> None:
        self._locks: list[tuple[Guard, tf.Tensor]] = []
        inputs = {one.trained: one for one in step.inputs if tf.inside_function()}
        ready = [one.gradient.values for one in step.inputs]
        for trained, keys in self._keys.items():  # All workers lock the tables in this order.
            if keys.guard is not None and (one := inputs.get(trained)):
                with tf.control_dependencies(ready):
                    ready = [keys.guard.lock()]
                with tf.control_dependencies(ready):
                    one.gradient = keys.guard.without_late_rows(one.gradient, keys.find)
                self._locks.append((keys.guard, ready[0]))
                step.checks += ready

    def after_step(self, step: Step) -> None:
        while self._locks:
            guard, lock = self._locks.pop()
            guard.unlock(lock)

    def finish(self, one: Trained, *, ends_training: bool) -> None:
        if one in self._keys:
            self._keys[one].reset_renewed(self.optimizer)


def _keys_for(variable: AnyVariable) -> Keys | None:
    """The keys of the table that `variable` is. Raises if it is a slice of such a table."""
    keys = keys_of(weight_of(variable))
    if keys is not None and variable is not keys.table:
        raise ValueError(
            f"{variable.name} is a slice of {label(keys.table)}, whose rows pass from key to key. "
            "Train the whole table."
        )
    return keys
