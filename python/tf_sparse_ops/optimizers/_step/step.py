"""One call of `apply`, and the hooks by which features take part in it.

Keras's own step cannot be reused. Its weight decay, clipping, accumulation, averaging and
constraints all work on whole variables, and it squares repeated ids before it sums them.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import ClassVar

import tensorflow as tf

from tf_sparse_ops import _backends
from tf_sparse_ops._backends.dtypes import float64
from tf_sparse_ops._backends.rounding import Rounding
from tf_sparse_ops._backends.updates import Rule, Update
from tf_sparse_ops._backends.views import Ids
from tf_sparse_ops._private import tf_names
from tf_sparse_ops._private.aliases import AnyVariable, Op, Optimizer
from tf_sparse_ops._private.keras_names import OptimizerState
from tf_sparse_ops._variables import access, replicas
from tf_sparse_ops._variables.core import weight_of
from tf_sparse_ops.optimizers._step.inputs import Input, check_inputs, summed_over_replicas
from tf_sparse_ops.optimizers._step.trained import Trained


class Feature:
    """A part of the step beyond its rule. A subclass overrides the hooks that it needs.

    `build` makes one object of each class in `_features.FEATURES`. It makes its variables in its
    constructor, and looks at the optimizer's options to see whether it has anything to do.

    Attributes:
        options: The keyword arguments that it adds to every optimizer, with their defaults.
        optional: How the names end of those of its variables that `restored` can make anew.
        optimizer: The optimizer.
        trained: All that the optimizer was built for.
    """

    options: ClassVar[Mapping[str, object]] = {}
    optional: ClassVar[tuple[str, ...]] = ()

    def __init__(self, optimizer: Optimizer, trained: Sequence[Trained]) -> None:
        self.optimizer, self.trained = optimizer, trained

    @staticmethod
    def accepted(value: object) -> object:
        """What the optimizer keeps when one of `options` is set to `value`. It may raise."""
        return value

    def start(self) -> None:
        """Ends `build`. By now any saved state that waited for it has been loaded."""

    def prepare(self, step: Step) -> None:
        """Raises for what cannot work, and may change the fields of `step`. It writes nothing."""

    def after_sum(self, step: Step) -> None:
        """The same, once the gradients have been summed over the replicas."""

    def take_over(self, step: Step) -> bool:
        """Returns True if it has called `step.updating` itself, or has put the update off."""
        return False

    def before_write(self, step: Step, one: Input, update: Update) -> Update:
        """Returns what to run in place of `update`. An update's rows may come in several parts."""
        return update

    def after_write(self, step: Step, one: Input) -> None:
        """Is called when such a part has been written."""

    def after_update(self, step: Step) -> None:
        """Is called when all parts have been written."""

    def after_step(self, step: Step) -> None:
        """Ends a call of `apply`, whether or not that made an update."""

    def reset(self, one: Trained, rows: Ids) -> None:
        """Forgets what it knows of some rows, whose slots have just been reset."""

    def restored(self, before: Feature | None = None) -> None:
        """Makes its `optional` variables fit slots that came from elsewhere.

        `before` is its predecessor, if the same optimizer has been built again.
        """

    def renamed(self, saved_paths: Mapping[str, str]) -> None:
        """Is told what a Keras file called each weight, if the options came from that file too."""

    def finish(self, one: Trained, *, ends_training: bool) -> None:
        """Completes the work that it has deferred."""


def after_checks(
    optimizer: Optimizer,
    checks: Sequence[Op],
    weights: Sequence[AnyVariable],
    counters: Sequence[AnyVariable] = (),
) -> contextlib.AbstractContextManager[object]:
    """`Backend.after_checks`, for a scope that writes `weights` and the state of `optimizer`."""
    if tf.executing_eagerly():  # The checks have run.
        return contextlib.nullcontext()
    state, calls = optimizer.variables, OptimizerState(optimizer).calls
    return _backends.backend_for(access.place_of(calls)).after_checks(
        checks,
        map(replicas.local, itertools.chain((v for v in state if v.ndim == 0), counters)),
        map(replicas.local, itertools.chain(state, map(weight_of, weights))),
    )


@dataclasses.dataclass
class Step:
    """Checks the gradients, sums them over the replicas, and runs the rule on them.

    Attributes:
        optimizer: The optimizer, for its options, its counter and its rule.
        features: Its features.
        inputs: Each variable with its gradient.
        checks: Ops that must pass before anything is written.
        counters: The small variables that a feature writes by `assign`, besides the optimizer's
            scalars. Under XLA they get their old values back if a check fails.
        rate_factors: What the learning rate of some variables is multiplied by.
        first_writes: Functions that run once the checks have passed, before the update.
        before_writing: Ops that must finish before the next part of the update is written.
        iterations: The number of updates before this step. It is set once the checks have passed.
        is_update: Whether this step makes an update, as Keras counts them. It is set then too.
    """

    optimizer: Optimizer
    features: Sequence[Feature]
    inputs: list[Input]
    checks: list[Op] = dataclasses.field(default_factory=list)
    counters: list[AnyVariable] = dataclasses.field(default_factory=list)
    rate_factors: dict[Trained, float] = dataclasses.field(default_factory=dict)
    first_writes: list[Callable[[], object]] = dataclasses.field(default_factory=list)
    before_writing: list[Op] = dataclasses.field(default_factory=list)

    def run(self) -> None:
        """Takes the step."""
        for feature in self.features:
            feature.prepare(self)
        check_inputs(self.inputs, self.optimizer)
        variables = [one.variable for one in self.inputs]
        sums = summed_over_replicas([one.gradient for one in self.inputs], variables)
        for one, total in zip(self.inputs, sums, strict=True):
            one.gradient = total
        for feature in self.features:
            feature.after_sum(self)
        for one in self.inputs:
            self.checks += one.checks()  # A kernel checks too, but other writes may come before it.

        counter = OptimizerState(self.optimizer).calls
        with after_checks(self.optimizer, self.checks, variables, self.counters):
            calls, per_update = replicas.read(counter), self.optimizer.gradient_accumulation_steps
            self.iterations = calls // per_update if per_update else calls
            self.is_update = tf.equal((calls + 1) % per_update, 0) if per_update else True
            for first_write in self.first_writes:
                first_write()
            if tf_names.replica_id() and not replicas.is_mirrored(counter):
                return  # The replicas share one copy, which the first of them updates.
            if self.inputs:
                if not any(feature.take_over(self) for feature in self.features):
                    with self.updating() as write:
                        write(self.inputs)
                for feature in self.features:
                    feature.after_step(self)
            replicas.local(counter).assign_add(1, read_value=False)

    @contextlib.contextmanager
    def updating(self) -> Iterator[Callable[[Sequence[Input]], None]]:
        """The scope of one update. It gives a function that runs the rule on some gradients."""
        optimizer = self.optimizer
        rule = optimizer._rule(float64(optimizer.learning_rate), float64(self.iterations) + 1)
        self._rules = {x: optimizer._at_factor(rule, x) for x in self.rate_factors.values()}
        self._rules[1.0] = rule
        self._decay = None if optimizer.weight_decay is None else float64(optimizer.weight_decay)
        yield self._write
        for feature in self.features:
            feature.after_update(self)

    def rule_of(self, one: Trained) -> Rule:
        """The rule of a variable in the present update."""
        return self._rules[self.rate_factors.get(one, 1.0)]

    def decay_of(self, one: Trained) -> tf.Tensor | None:
        """The weight decay of a variable in the present update, if it has any."""
        decays = self._decay is not None and OptimizerState(self.optimizer).decays(one.variable)
        return self._decay if decays else None

    def _write(self, inputs: Sequence[Input]) -> None:
        updates, self.before_writing = [], []
        for one in inputs:
            trained = one.trained
            view, *slots = (
                access.for_writing(variable, one.gradient.ids, by=trained.owners)
                for variable in (trained.variable, *map(trained.slot, self.optimizer._slot_names()))
            )
            rule, decay = self.rule_of(trained), self.decay_of(trained)
            update = one.gradient.to_update(rule, view.as_reals(), slots, decay)
            if trained.rounding_seed is not None:
                rounding = Rounding(self.iterations, trained.rounding_seed)
                update = dataclasses.replace(update, rounding=rounding)
            for feature in self.features:
                update = feature.before_write(self, one, update)
            updates.append(update)
        with tf.control_dependencies(self.before_writing):
            _backends.update(updates)
        for one in inputs:
            for feature in self.features:
                feature.after_write(self, one)
