"""The part of a step that writes: accumulation, the update, constraints and averages.

Keras's own step cannot be reused. Its weight decay, clipping, accumulation, averaging and
constraints all work on whole variables, and it squares repeated ids before it sums them.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence

import tensorflow as tf

from tf_sparse_ops import _backends
from tf_sparse_ops._backends import backend_for
from tf_sparse_ops._backends.dtypes import float64
from tf_sparse_ops._backends.rounding import Rounding
from tf_sparse_ops._backends.updates import Rule, Update
from tf_sparse_ops._backends.views import Ids
from tf_sparse_ops._gradients.forms import Gradient
from tf_sparse_ops._private.aliases import Op, Optimizer, Transform
from tf_sparse_ops._private.keras_names import OptimizerState
from tf_sparse_ops._variables import access, replicas
from tf_sparse_ops._variables.core import SliceCore
from tf_sparse_ops._variables.pending import Owners
from tf_sparse_ops.optimizers import _constraints, _preparation
from tf_sparse_ops.optimizers._averages import Clock
from tf_sparse_ops.optimizers._state import State, Trained

Gradients = Sequence[tuple[Trained, Gradient]]


@dataclasses.dataclass
class Step:
    """One call of `apply`, on gradients that have been checked and summed over replicas.

    Attributes:
        options: The optimizer, for its options and counters.
        state: Its state.
        slot_names: The slots that its rule takes, in order.
        make_rule: Gives the rule for a learning rate and the number of an update, from 1.
    """

    options: Optimizer
    state: State
    slot_names: Sequence[str]
    make_rule: Callable[[tf.Tensor, tf.Tensor], Rule]

    def run(self, gradients: Gradients) -> None:
        """Updates the variables, or with accumulation adds to their sums and updates when due."""
        steps = self.options.gradient_accumulation_steps
        calls = replicas.read(OptimizerState(self.options).calls)
        iterations = calls // steps if steps else calls
        if steps:
            for one, gradient in gradients:
                assert one.accumulator is not None
                one.accumulator.add(gradient)
            update = functools.partial(self._update_accumulated, gradients, iterations)
            backend_for().run_if(tf.equal((calls + 1) % steps, 0), update)
        else:
            rule = self._rule(iterations)
            self._update(gradients, rule)
            self._end_update(gradients, rule)
        if self.state.clock is not None and self.options.use_ema:
            self._advance_averages(self.state.clock, gradients, iterations)

    def _rule(self, iterations: tf.Tensor) -> Rule:
        rule = self.make_rule(float64(self.options.learning_rate), float64(iterations) + 1)
        decay = self.options.weight_decay
        self._iterations = iterations
        self._decay = None if decay is None else float64(decay)
        return rule

    def _decay_of(self, one: Trained) -> tf.Tensor | None:
        decays = self._decay is not None and OptimizerState(self.options).decays(one.variable)
        return self._decay if decays else None

    def _update(self, gradients: Gradients, rule: Rule) -> None:
        """Decays, updates and constrains what the gradients are for."""
        updates: list[Update] = []
        caught_up: list[Op] = []
        for one, gradient in gradients:
            # In exact mode every row changes, although most do so only later.
            changed = _changed_ids(one, gradient) if one.table is None else None
            own = self._owners(one)
            view = access.for_writing(one.variable, changed, by=own).as_reals()
            slots = [
                access.for_writing(one.slots[name], changed, by=own) for name in self.slot_names
            ]
            update = gradient.to_update(rule, view, slots, self._decay_of(one))
            if one.rounding_seed is not None:
                rounding = Rounding(self._iterations, one.rounding_seed)
                update = dataclasses.replace(update, rounding=rounding)
            updates.append(update if one.table is None else one.table.before_update(update))
            if (average := one.average) is not None:
                caught_up.append(
                    average.catch_up_if_behind() if changed is None else average.catch_up(changed)
                )
        with tf.control_dependencies(caught_up):
            _backends.update(updates)
        for one, gradient in gradients:
            if one.variable.constraint is not None:
                _constraints.apply(one.variable, _changed_ids(one, gradient), self._owners(one))

    def _owners(self, one: Trained) -> Owners:
        """The step itself catches up the rows of its exact tables, and its averages."""
        return [one.table, self.state.clock]

    def _end_update(self, gradients: Gradients, rule: Rule) -> None:
        for one, _ in gradients:
            if one.table is not None:
                view = access.place_of(one.variable)
                one.table.after_update(Update(rule, view, weight_decay=self._decay_of(one)))

    def _update_accumulated(self, gradients: Gradients, iterations: tf.Tensor) -> None:
        steps = self.options.gradient_accumulation_steps
        folds = [
            functools.partial(one.accumulator.fold, gradient, steps)
            for one, gradient in gradients
            if one.accumulator is not None
        ]
        norms = [functools.partial(fold, Gradient.squared_norm, clear=False) for fold in folds]
        clippers = _preparation.clippers(self.options, norms)
        rule = self._rule(iterations)

        def update(one: Trained, clipper: Transform, part: Gradient) -> float:
            self._update([(one, part.map(clipper))], rule)
            return 0.0

        for (one, _), fold, clipper in zip(gradients, folds, clippers, strict=True):
            fold(functools.partial(update, one, clipper), clear=True)
        self._end_update(gradients, rule)
        updated = {one.accumulator for one, _ in gradients}
        for other in self.state.accumulators:
            if other not in updated:
                other.clear()

    def _advance_averages(self, clock: Clock, gradients: Gradients, iterations: tf.Tensor) -> None:
        options = self.options
        updated = backend_for().after_writes(
            [access.place_of(one.variable) for one, _ in gradients]
        )
        with tf.control_dependencies([updated]):
            clock.tick(tf.equal(iterations, 0), options.ema_momentum)
        dense = {one.average for one, gradient in gradients if gradient.ids is None}
        for average in self.state.averages:
            if average in dense or tf.is_tensor(
                options.ema_momentum
            ):  # A tensor may change unseen.
                average.catch_up()
            else:
                average.guard_weights()

        def overwrite() -> None:
            for average in self.state.averages:
                average.overwrite_variable()

        if options.ema_overwrite_frequency:
            due = tf.equal((iterations + 1) % options.ema_overwrite_frequency, 0)
            backend_for().run_if(due, overwrite)


def _changed_ids(one: Trained, gradient: Gradient) -> Ids | None:
    """The part that an update and its constraint change together, or None for all.

    A fixed slice is constrained whole, and so is a variable whose rows the constraint ties.
    """
    ids, variable = gradient.ids, one.variable
    if ids is None or variable.constraint is None or one.moves:
        return ids
    tied = _constraints.spans(variable.constraint, ids.axis, len(variable.shape))
    return None if tied or isinstance(variable, SliceCore) else ids
