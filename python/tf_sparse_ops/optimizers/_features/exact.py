"""`sparse_mode="exact"`: tables take dense Adam's steps, each row when it is next needed."""

from __future__ import annotations

import math

import tensorflow as tf

from tf_sparse_ops._backends.updates import Update
from tf_sparse_ops._private import costs
from tf_sparse_ops._private.keras_names import label
from tf_sparse_ops._tables.exact import ExactRows, Settings
from tf_sparse_ops._tables.table import table_of
from tf_sparse_ops._variables import access
from tf_sparse_ops._variables.core import SliceCore, moving_of, weight_of
from tf_sparse_ops.optimizers._step import inputs
from tf_sparse_ops.optimizers._step.inputs import Input
from tf_sparse_ops.optimizers._step.step import Feature, Step
from tf_sparse_ops.optimizers._step.trained import Trained

USE_LAZY = 'or use sparse_mode="lazy".'
_DENSE_SLICE = costs.Cost(
    "In exact mode a slice takes a dense step.", f"Train the whole table, {USE_LAZY}"
)


class ExactMode(Feature):
    """Makes the refusals, and hands each update of a table to its `ExactRows`."""

    def start(self) -> None:
        self._is_on = getattr(self.optimizer, "sparse_mode", None) == "exact"
        self._rows: dict[Trained, ExactRows] = {}
        for one in self.trained if self._is_on else ():
            if (table := table_of(one.variable)) is not None and table.exact is not None:
                self._rows[one] = table.exact
                one.owners.append(table.exact)
        for one, settings in [(one, self._settings(one)) for one in self._rows]:
            moments = [one.slot("momentum"), one.slot("velocity")]
            self._rows[one].attach(self.optimizer, moments, settings, one.rounding_seed)

    def _settings(self, one: Trained) -> Settings:
        if one.variable.constraint is not None:
            raise ValueError(
                f"{label(one.variable)} has a constraint, which dense Adam applies to every row on "
                f"every step. Remove it, {USE_LAZY}"
            )
        settings = (self.optimizer.beta_1, self.optimizer.beta_2, self.optimizer.epsilon)
        if any(tf.is_tensor(x) or callable(x) for x in settings):
            raise ValueError(
                f"Exact mode needs plain numbers for the betas and epsilon, {USE_LAZY}"
            )
        return settings

    def prepare(self, step: Step) -> None:
        if any(one.trained in self._rows for one in inputs.repeated(step.inputs)):
            raise ValueError("In exact mode a table takes one gradient in a step, but got two.")
        for one in step.inputs if self._is_on else ():
            variable, is_sparse = one.variable, one.gradient.ids is not None
            is_table = one.trained in self._rows and not moving_of(variable)
            if is_table and is_sparse:
                settings = self._settings(one.trained)
                step.checks += self._rows[one.trained].check_owner(self.optimizer, settings)
                step.counters += self._rows[one.trained].counters
            elif is_table:
                raise ValueError(
                    f"{label(variable)} has a dense gradient, so something other than its layer "
                    "reads the whole table, such as a tied output head or a regularizer. Every row "
                    'is updated then, and sparse_mode="lazy" already equals dense Adam: use that.'
                )
            elif (
                is_sparse
                and isinstance(variable, SliceCore)
                and variable._selection.sparse_gradient
            ):
                if math.prod(variable.shape) >= costs.LARGE:
                    costs.report(weight_of(variable), _DENSE_SLICE)
                one.gradient = inputs.form_of(tf.convert_to_tensor(one.given), variable)
            elif is_sparse:
                raise ValueError(
                    f"{label(variable)} has a sparse gradient, but whatever reads it cannot bring "
                    "its rows up to date. Look them up with tf_sparse_ops.layers.Embedding, "
                    + USE_LAZY
                )

    def before_write(self, step: Step, one: Input, update: Update) -> Update:
        if one.trained not in self._rows:
            return update
        # Every row changes with this update, although most are written only later.
        access.for_writing(one.variable, by=one.trained.owners)
        return self._rows[one.trained].with_catch_up(update)

    def after_update(self, step: Step) -> None:
        for one in step.inputs:
            if one.trained in self._rows:
                rule, decay = step.rule_of(one.trained), step.decay_of(one.trained)
                self._rows[one.trained].record(rule, decay)

    def finish(self, one: Trained, *, ends_training: bool) -> None:
        if one in self._rows:
            self._rows[one].catch_up()
