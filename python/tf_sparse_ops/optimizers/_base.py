"""The step that all of our optimizers share."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import warnings
from collections.abc import Sequence
from typing import Any, ClassVar

import keras
import tensorflow as tf

from tf_sparse_ops import _ids, _internals, _replicas, _xla
from tf_sparse_ops._apply import Gradient, Rows, Rule
from tf_sparse_ops._exact_table import table_of
from tf_sparse_ops._internals import OptimizerState
from tf_sparse_ops._ops import arithmetic_type, float64, widen
from tf_sparse_ops._slice_variable import SliceVariable
from tf_sparse_ops.optimizers import _constraints, _preparation
from tf_sparse_ops.optimizers._accumulation import Accumulator
from tf_sparse_ops.optimizers._averages import Average, Clock
from tf_sparse_ops.optimizers._preparation import map_values, moving_of, target_of
from tf_sparse_ops.optimizers._saving import SavedState

register = keras.saving.register_keras_serializable(package="tf_sparse_ops")


@dataclasses.dataclass(eq=False)
class Trained:
    """A variable or fixed slice, with everything that is kept for it."""

    variable: Any
    axis: int = 0  # Along which sparse gradients come.
    moves: bool = False  # Whether it is trained through a moving index set.
    slots: dict[str, keras.Variable] = dataclasses.field(default_factory=dict)
    average: Average | None = None
    accumulator: Accumulator | None = None


@dataclasses.dataclass
class _Book:
    """Holds what neither Keras nor TensorFlow should track a second time."""

    trained: dict[str, Trained] = dataclasses.field(default_factory=dict)
    listed: list[Any] = dataclasses.field(default_factory=list)  # What `build` was given.
    clock: Clock | None = None
    saved: SavedState = dataclasses.field(default_factory=SavedState)


def inherit_exclusions(optimizer: Any, variables: Sequence[Any]) -> None:
    """Excludes from weight decay the slices of a variable that was excluded."""
    for variable in variables:
        ancestor = variable
        while isinstance(ancestor, SliceVariable):
            ancestor = ancestor.parent
            OptimizerState(optimizer).inherit_exclusion(variable, ancestor)


class FusedOptimizer(keras.optimizers.Optimizer):
    """Goes before a stock Keras optimizer in the bases, which keeps its arguments and its slots.

    Keras's own step cannot be reused: its weight decay, clipping, accumulation, averaging and
    constraints all work on whole variables, and it squares repeated ids before it sums them.
    """

    _own_arguments: ClassVar[dict[str, Any]] = {}  # Keywords beyond Keras's, with their defaults.

    def __init_subclass__(cls) -> None:
        """Shows the stock class's arguments to `help` and `inspect`."""
        super().__init_subclass__()
        cls.__signature__ = None
        stock = next(base for base in cls.__mro__ if not issubclass(base, FusedOptimizer))
        if cls.__module__.startswith(__package__):
            *named, keywords = inspect.signature(stock).parameters.values()
            own = [
                inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default)
                for name, default in cls._own_arguments.items()
            ]
            cls.__signature__ = inspect.Signature([*named, *own, keywords])

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._book = _Book()

    def _slot_names(self) -> Sequence[str]:
        """What Keras calls the rule's slots, in the order of the op."""
        raise NotImplementedError

    def _rule(self, lr: tf.Tensor, step: tf.Tensor) -> Rule:
        """The rule for the update numbered `step`, from 1. Called once per update."""
        raise NotImplementedError

    def _build_slots(self, variables: list[Any]) -> None:
        super().build(variables)

    def _slot_shape(self, variable: Any, name: str) -> Sequence[int]:
        return tuple(variable.shape)

    def _var_key(self, variable: Any) -> str:
        return _internals.unique_id(target_of(variable))

    def build(self, variables: Sequence[Any]) -> None:
        """Creates the state for `variables`."""
        if self.built:
            return
        book = self._book
        book.listed, book.trained = list(variables), {}
        for variable in variables:
            moving = moving_of(variable)
            if moving is not None:
                _internals.claim(variable)
            trained = Trained(target_of(variable), moving.axis if moving else 0, bool(moving))
            book.trained.setdefault(self._var_key(variable), trained)
        targets = [trained.variable for trained in book.trained.values()]
        inherit_exclusions(self, targets)
        with _internals.creation_scope():
            self._build_slots(targets)
            for trained in book.trained.values():
                if "average" in trained.slots:
                    book.clock = book.clock or Clock(OptimizerState(self).calls)
                    trained.average = Average(
                        trained.variable,
                        trained.slots["average"],
                        trained.axis,
                        book.clock,
                        lambda: self.ema_momentum,
                    )
                if "gradient_accumulator" in trained.slots:
                    total = trained.slots["gradient_accumulator"]
                    trained.accumulator = Accumulator(total, trained.axis, self.add_variable)
            book.saved.finish(self, targets)

    def add_variable_from_reference(
        self, reference_variable: Any, name: str | None = None, initializer: Any = "zeros"
    ) -> keras.Variable:
        """Adds a slot beside `reference_variable`. That of a 16-bit variable is float32."""
        name = name or "var"
        prefix = getattr(reference_variable, "path", None) or reference_variable.name
        with _replicas.beside(reference_variable):
            slot = self.add_variable(
                self._slot_shape(reference_variable, name),
                initializer,
                arithmetic_type(reference_variable.dtype).name,
                name=f"{prefix}_{name}".replace("/", "_").replace(":", "_"),
            )
        if trained := self._book.trained.get(self._var_key(reference_variable)):
            trained.slots[name] = slot
        return slot

    @tf.autograph.experimental.do_not_convert
    def apply(self, grads: Sequence[Any], trainable_variables: Any = None) -> None:
        """Updates the variables. A gradient may be a tensor, a `tf.IndexedSlices` or None."""
        if len(grads) == 0:
            return
        if tf.distribute.has_strategy() and tf.distribute.in_cross_replica_context():
            raise RuntimeError("Call apply_gradients inside Strategy.run, not across replicas.")
        grads, variables = self._pair(grads, trainable_variables)
        trained = [self._find(variable) for variable in variables]
        gradients = list(map(_preparation.normalize, grads, variables))
        checks = self._check(trained, gradients, variables)

        if self.loss_scale_factor is not None:
            gradients = [
                map_values(g, lambda x: widen(x) / self.loss_scale_factor) for g in gradients
            ]
        if not self.gradient_accumulation_steps:
            gradients = _preparation.clip(self, gradients)
        gradients = _preparation.all_reduce(gradients, [t.variable for t in trained])
        calls = OptimizerState(self).calls
        if _internals.replica_id() and not _replicas.is_mirrored(calls):
            return  # The replicas share one copy, which the first has updated.

        # A kernel checks its own ids, but no other write may start before that check either.
        checks += [
            _ids.checked(g.ids, t.variable.shape[g.axis], _replicas.local(t.variable).device)
            for t, g in zip(trained, gradients, strict=True)
            if isinstance(g, Rows)
        ]
        with tf.control_dependencies(checks):
            self._step(trained, gradients)
            _replicas.local(calls).assign_add(1, read_value=False)

    def _pair(self, grads: Sequence[Any], variables: Any) -> tuple[list[Any], list[Any]]:
        """Builds if need be, and drops the pairs that take no update."""
        if variables is None:
            if not self.built:
                raise ValueError("Call build(variables) first, or pass the variables to apply.")
            variables = self._book.listed
        variables = list(variables)
        if len(grads) != len(variables):
            raise ValueError(f"Got {len(grads)} gradients for {len(variables)} variables.")
        if not self.built:
            with keras.name_scope(self.name, caller=self):
                self.build(variables)
        pairs = list(zip(grads, variables, strict=True))
        missing = [getattr(v, "_path", v.name) for g, v in pairs if g is None]
        if len(missing) == len(pairs):
            raise ValueError(f"No gradients provided for any variable: {missing}.")
        if missing:
            warnings.warn(f"Gradients do not exist for variables {missing}.", stacklevel=2)
        present = zip(*((g, v) for g, v in pairs if g is not None), strict=True)
        grads, variables = OptimizerState(self).overwrite_with_gradients(*present)
        return list(grads), list(variables)

    def _find(self, variable: Any) -> Trained:
        trained = self._book.trained.get(self._var_key(variable))
        if trained is None:
            raise ValueError(
                f"Unknown variable: {variable.name}. This optimizer keeps state only for the "
                "variables that it was built with. For other ids on each step, make one "
                "SliceVariable whose indices are a tf.Variable, and assign to that."
            )
        return trained

    def _check(
        self, trained: list[Trained], gradients: list[Gradient], variables: list[Any]
    ) -> list[Any]:
        """Raises for what cannot be done, before anything is. Returns ops that check the rest."""
        for one, gradient, variable in zip(trained, gradients, variables, strict=True):
            if moving_of(variable) and trained.count(one) > 1:
                raise ValueError(
                    f"{variable.name} is a moving index set, so no other may train the same parent "
                    "in one step: rows in both would count twice. Join their indices."
                )
            keeps_rows = one.average is not None or one.accumulator is not None
            if keeps_rows and isinstance(gradient, Rows) and gradient.axis != one.axis:
                raise ValueError(
                    f"With use_ema or gradient accumulation, {variable.name} takes ids only along "
                    f"axis {one.axis}, which the optimizer was built for."
                )
        return []

    def _step(self, trained: list[Trained], gradients: list[Gradient]) -> None:
        steps, calls = self.gradient_accumulation_steps, _replicas.read(OptimizerState(self).calls)
        iterations = calls // steps if steps else calls
        if not steps:
            rule, decays = self._begin_update(trained, iterations)
            for one, gradient, decay in zip(trained, gradients, decays, strict=True):
                self._update(one, gradient, rule, decay)
                self._end_update(one, rule, decay)
        else:
            for one, gradient in zip(trained, gradients, strict=True):
                one.accumulator.add(gradient)  # type: ignore[union-attr]
            update = functools.partial(self._update_accumulated, trained, gradients, iterations)
            _xla.run_if(tf.equal((calls + 1) % steps, 0), update)

        if self._book.clock is not None:
            self._book.clock.tick(tf.equal(iterations, 0))
            for one, gradient in zip(trained, gradients, strict=True):
                if one.average is not None and not isinstance(gradient, Rows):
                    one.average.catch_up()
            if self.ema_overwrite_frequency:
                due = tf.equal((iterations + 1) % self.ema_overwrite_frequency, 0)
                _xla.run_if(due, self._overwrite_with_averages)

    def _begin_update(
        self, trained: list[Trained], iterations: tf.Tensor
    ) -> tuple[Rule, list[Any]]:
        """The rule, and the weight decay of each variable."""
        rule = self._rule(float64(self.learning_rate), float64(iterations) + 1)
        none, some = float64(0), float64(0 if self.weight_decay is None else self.weight_decay)
        state = OptimizerState(self)
        return rule, [some if state.decays(one.variable) else none for one in trained]

    def _update_accumulated(
        self, trained: list[Trained], gradients: list[Gradient], iterations: tf.Tensor
    ) -> None:
        steps = self.gradient_accumulation_steps
        folds = [
            functools.partial(one.accumulator.fold, gradient, steps)  # type: ignore[union-attr]
            for one, gradient in zip(trained, gradients, strict=True)
        ]
        norms = [functools.partial(fold, _preparation.squared_norm, clear=False) for fold in folds]
        clippers = _preparation.clippers(self, norms)
        rule, decays = self._begin_update(trained, iterations)

        def update(one: Trained, clipper: Any, decay: tf.Tensor, part: Gradient) -> float:
            self._update(one, map_values(part, clipper), rule, decay)
            return 0.0

        for one, fold, clipper, decay in zip(trained, folds, clippers, decays, strict=True):
            fold(functools.partial(update, one, clipper, decay), clear=True)
            self._end_update(one, rule, decay)
        for other in self._book.trained.values():
            if other.accumulator is not None and other not in trained:
                other.accumulator.clear()

    def _update(self, trained: Trained, gradient: Gradient, rule: Rule, decay: tf.Tensor) -> None:
        """Decays, updates and constrains what `gradient` is for."""
        self._before_update(trained, gradient)
        view, constraint = _replicas.view(trained.variable), trained.variable.constraint
        rows = gradient if isinstance(gradient, Rows) else None
        # A fixed slice is constrained whole, and so is a variable whose rows are tied together.
        is_slice = isinstance(trained.variable, SliceVariable)
        whole = rows is None or (
            constraint is not None
            and not trained.moves
            and (is_slice or _constraints.spans(constraint, rows))
        )
        changed = None if whole else rows
        if trained.average is not None:
            if changed is None:
                trained.average.catch_up_if_behind()
            else:
                trained.average.catch_up(changed)
        slots = [_replicas.view(trained.slots[name]) for name in self._slot_names()]
        rule.apply(view, slots, gradient, decay)
        if constraint is not None and changed is None:
            view.write(constraint(view.read()), settled=True)
        elif constraint is not None and changed is not None:
            origin = getattr(trained.variable, "_origin", trained.variable)
            _constraints.apply_to_rows(origin.constraint, changed.within(view), changed)

    def _before_update(self, trained: Trained, gradient: Gradient) -> None:
        """An exact optimizer that trained this table may have left steps pending."""
        if table := table_of(getattr(trained.variable, "_origin", trained.variable)):
            view = _replicas.view(trained.variable)
            table.catch_up_region(
                (gradient.within(view) if isinstance(gradient, Rows) else view).region
            )

    def _end_update(self, trained: Trained, rule: Rule, decay: tf.Tensor) -> None:
        """Called once per update for each variable, after `_update` has covered its gradient."""

    def _overwrite_with_averages(self, variables: Any = None) -> None:
        keys = self._book.trained if variables is None else set(map(self._var_key, variables))
        for key, trained in self._book.trained.items():
            if trained.average is not None and key in keys:
                trained.average.overwrite_variable()

    def finalize_variable_values(self, var_list: Any = None) -> None:
        """Ends training, as `fit` does: with `use_ema`, sets each variable to its average."""
        self._overwrite_with_averages(var_list)

    def _targets(self) -> list[Any]:
        return [trained.variable for trained in self._book.trained.values()]

    def save_own_variables(self, store: Any) -> None:
        """Writes the optimizer's state to a Keras file."""
        self._book.saved.save(self, self._targets(), store)

    def load_own_variables(self, store: Any) -> None:
        """Reads the optimizer's state from a Keras file, or raises if it does not fit."""
        self._book.saved.load(self, self._targets(), store)

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        """Raises: the fused step does not go through this method."""
        raise NotImplementedError("Call apply or apply_gradients.")
