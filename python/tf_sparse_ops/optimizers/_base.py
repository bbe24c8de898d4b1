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

from tf_sparse_ops._backends import id_ops
from tf_sparse_ops._backends.portable import windows
from tf_sparse_ops._backends.updates import Gradient, Rows, Rule
from tf_sparse_ops._backends.views import arithmetic_type, float64, real_shape, widen
from tf_sparse_ops._geometry.region import Region
from tf_sparse_ops._private import tf_names, xla_names
from tf_sparse_ops._private.keras_names import OptimizerState
from tf_sparse_ops._variables import pending, replicas
from tf_sparse_ops._variables.selections import Selection
from tf_sparse_ops._variables.slice_variable import SliceVariable
from tf_sparse_ops.optimizers import _constraints, _preparation, _refusals
from tf_sparse_ops.optimizers._accumulation import Accumulator
from tf_sparse_ops.optimizers._averages import Average, Clock
from tf_sparse_ops.optimizers._checkpoints import ChecksRestores
from tf_sparse_ops.optimizers._manifest import origin_of, slot_prefix
from tf_sparse_ops.optimizers._preparation import label, map_values, moving_of, target_of
from tf_sparse_ops.optimizers._saving import SavedState
from tf_sparse_ops.optimizers._trained import Trained

register = keras.saving.register_keras_serializable(package="tf_sparse_ops")


@dataclasses.dataclass
class _Book:
    """Holds what neither Keras nor TensorFlow should track a second time."""

    trained: dict[str, Trained] = dataclasses.field(default_factory=dict)
    listed: list[Any] = dataclasses.field(default_factory=list)  # What `build` was given.
    clock: Clock | None = None
    first_slot: int = 0  # How many variables the optimizer had before it was built.
    was_traced: bool = False
    saved: SavedState = dataclasses.field(default_factory=SavedState)


def inherit_exclusions(optimizer: Any, variables: Sequence[Any]) -> None:
    """Excludes from weight decay the slices of a variable that was excluded."""
    for variable in variables:
        ancestor = variable
        while isinstance(ancestor, SliceVariable):
            ancestor = ancestor.parent
            OptimizerState(optimizer).inherit_exclusion(variable, ancestor)


def _tensor_ids(variable: Any) -> Any:
    return variable._selection.tensor_ids if isinstance(variable, SliceVariable) else None


def _as_moving(fixed: SliceVariable) -> SliceVariable:
    """The moving set that the arguments of `fixed` would have made in a `tf.function`."""
    parent = fixed.parent
    base = (
        parent._region if isinstance(parent, SliceVariable) else Region.whole(tuple(parent.shape))
    )
    return SliceVariable(parent, Selection(base, _tensor_ids(fixed)), name=fixed._name)


class FusedOptimizer(ChecksRestores):
    """Goes before a stock Keras optimizer in the bases, which keeps its arguments and its slots.

    Keras's own step cannot be reused: its weight decay, clipping, accumulation, averaging and
    constraints all work on whole variables, and it squares repeated ids before it sums them.
    """

    _own_arguments: ClassVar[dict[str, Any]] = {}  # Keywords beyond Keras's, with their defaults.

    def __init_subclass__(cls) -> None:
        """Shows the stock class's arguments to `help` and `inspect`."""
        super().__init_subclass__()
        cls.__signature__ = None
        stock = next(base for base in cls.__mro__ if not issubclass(base, ChecksRestores))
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

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "ema_momentum" and "_book" in vars(self):  # Waiting rows need the old one.
            with tf_names.creation_scope():
                for average in self._averages():
                    average.catch_up_if_behind()
        super().__setattr__(name, value)

    def _averages(self) -> list[Average]:
        return [one.average for one in self._book.trained.values() if one.average is not None]

    def _slot_names(self) -> Sequence[str]:
        """What Keras calls the rule's slots, in the order of the op."""
        raise NotImplementedError

    def _rule(self, lr: tf.Tensor, step: tf.Tensor) -> Rule:
        """The rule for the update numbered `step`, from 1. Called once per update."""
        raise NotImplementedError

    def _build_slots(self, variables: list[Any]) -> None:
        super().build(variables)

    def _slot_shape(self, variable: Any, name: str) -> Sequence[int]:
        return real_shape(variable)

    def _var_key(self, variable: Any) -> str:
        return tf_names.unique_id(target_of(variable))

    def build(self, variables: Sequence[Any]) -> None:
        """Creates the state for `variables`."""
        if self.built:
            return
        book = self._book
        book.first_slot = len(self.variables)
        try:
            self._build(list(variables))
            with tf_names.creation_scope():
                book.saved.finish(self, self._targets())
        except BaseException:  # Such as an interrupt. Half of the state would be of no use.
            self._unbuild()
            raise

    def _unbuild(self) -> None:
        OptimizerState(self).unbuild(self._book.first_slot)
        self._book.trained, self._book.clock = {}, None

    def _build(self, variables: list[Any]) -> None:
        book = self._book
        book.listed, book.trained = variables, {}
        for variable in variables:
            moving = moving_of(variable)
            if moving is not None:
                tf_names.claim(variable)
            trained = Trained(target_of(variable), moving.axis if moving else 0, bool(moving))
            book.trained.setdefault(self._var_key(variable), trained)
        targets = self._targets()
        inherit_exclusions(self, targets)
        fewer_than_restored = self._check_awaited_restore(targets)
        with tf_names.creation_scope():
            self._build_slots(targets)
            for trained in book.trained.values():
                if "average" in trained.slots:
                    book.clock = book.clock or Clock(OptimizerState(self).calls)
                    average = trained.slots["average"]
                    trained.average = Average(trained.variable, average, trained.axis, book.clock)
                if "gradient_accumulator" in trained.slots:
                    total = trained.slots["gradient_accumulator"]
                    trained.accumulator = Accumulator(total, trained.axis, self.add_variable)
        if fewer_than_restored:
            self._check_fewer_weights()

    def add_variable_from_reference(
        self, reference_variable: Any, name: str | None = None, initializer: Any = "zeros"
    ) -> keras.Variable:
        """Adds a slot beside `reference_variable`. That of a 16-bit variable is float32."""
        name = name or "var"
        with replicas.beside(reference_variable):
            slot = self.add_variable(
                self._slot_shape(reference_variable, name),
                initializer,
                arithmetic_type(reference_variable.dtype).name,
                name=f"{slot_prefix(reference_variable)}_{name}",
            )
        if trained := self._book.trained.get(self._var_key(reference_variable)):
            trained.slots[name] = slot
        return slot

    @tf.autograph.experimental.do_not_convert
    def apply(self, grads: Sequence[Any], trainable_variables: Any = None) -> None:
        """Updates the variables. A gradient may be a tensor, a `tf.IndexedSlices` or None."""
        if len(grads) == 0:
            return
        _refusals.check_overrides(self)
        pairs = self._pair(grads, trainable_variables)
        # The scale variables of float8 layers are set to their gradient, and take no update.
        scales = [
            (_preparation.checked_dense(g, v), v)
            for g, v in pairs
            if getattr(v, "overwrite_with_gradient", False)
        ]
        pairs = [(g, v) for g, v in pairs if not getattr(v, "overwrite_with_gradient", False)]
        variables = self._known_forms([variable for _, variable in pairs])
        trained = [self._find(variable) for variable in variables]
        gradients = [
            _preparation.normalize(g, v) for (g, _), v in zip(pairs, variables, strict=True)
        ]
        checks = self._check(trained, gradients, variables)
        self._book.was_traced |= not tf.executing_eagerly()

        if self.loss_scale_factor is not None:
            gradients = [
                map_values(g, lambda x: widen(x) / self.loss_scale_factor) for g in gradients
            ]
        if trained and not self.gradient_accumulation_steps:
            gradients = _preparation.clip(self, gradients)
        if trained:
            gradients = _preparation.all_reduce(gradients, [t.variable for t in trained])

        # A kernel checks its own input, but no other write may start before that check either.
        checks += [gradient for gradient, _ in scales]
        for one, gradient, (given, _) in zip(trained, gradients, pairs, strict=True):
            if isinstance(gradient, Rows):
                size, device = (
                    one.variable.shape[gradient.axis],
                    replicas.local(one.variable).device,
                )
                checks += [id_ops.checked(gradient.ids, size, device), gradient.values]
            elif not (isinstance(given, tf.Tensor) and given.shape.is_fully_defined()):
                checks.append(gradient)
        calls = OptimizerState(self).calls
        with tf.control_dependencies([tf.group(checks)]):
            if scales:
                OptimizerState(self).overwrite_with_gradients(*zip(*scales, strict=True))
            if tf_names.replica_id() and not replicas.is_mirrored(calls):
                return  # The replicas share one copy, which the first has updated.
            if trained:
                self._step(trained, gradients)
            replicas.local(calls).assign_add(1, read_value=False)

    def _pair(self, grads: Sequence[Any], variables: Any) -> list[tuple[Any, Any]]:
        """Builds if need be, and returns each gradient that is not None with its variable."""
        if variables is None:
            if not self.built:
                raise ValueError("Call build(variables) first, or pass the variables to apply.")
            variables = self._book.listed
        variables = list(variables)
        if len(grads) != len(variables):
            raise ValueError(f"Got {len(grads)} gradients for {len(variables)} variables.")
        _refusals.check_placement(self, variables)
        if not self.built:
            with keras.name_scope(self.name, caller=self):
                self.build(variables)
        pairs = list(zip(grads, variables, strict=True))
        missing = [label(v) for g, v in pairs if g is None]
        if len(missing) == len(pairs):
            raise ValueError(f"No gradients provided for any variable: {missing}.")
        if missing:
            warnings.warn(f"Gradients do not exist for variables {missing}.", stacklevel=2)
        return [(g, v) for g, v in pairs if g is not None]

    def _known_forms(self, variables: list[Any]) -> list[Any]:
        """`variables`, with each new slice at an eager tensor of ids as a moving index set.

        A step that makes its slice from a batch gets a moving set in a `tf.function`. Run eagerly,
        it gets a fixed slice, and only the second batch shows that the ids move.
        """
        known, forms = self._book.trained, []
        for variable in variables:
            form = variable
            if (_tensor_ids(variable) or moving_of(variable)) and self._var_key(
                variable
            ) not in known:
                earlier = [
                    one.variable
                    for one in known.values()
                    if _tensor_ids(one.variable) and one.variable.parent is variable.parent
                ]
                form = next((other for other in earlier if other._digest == variable._digest), None)
                if form is None:
                    if len(earlier) == 1 and not self._book.was_traced:
                        self._let_move(earlier[0])
                        known = self._book.trained
                    form = variable if moving_of(variable) else _as_moving(variable)
            forms.append(form)
        return forms

    def _let_move(self, fixed: SliceVariable) -> None:
        """Builds anew with state for the parent of `fixed`, and carries all state over."""
        book, moving = self._book, _as_moving(fixed)
        old_slots = self._find(fixed).slots
        with tf_names.creation_scope():
            values = [tf.convert_to_tensor(v) for v in self.variables[book.first_slot :]]
            self._unbuild()
            self._build([moving if variable is fixed else variable for variable in book.listed])
            trained = self._find(moving)
            own = {id(slot) for slot in trained.slots.values()}
            for variable, value in zip(self.variables[book.first_slot :], values, strict=True):
                if id(variable) not in own and variable.shape == value.shape:
                    variable.assign(value)
            if "average" in trained.slots:  # That of a row which never moved is the row.
                trained.slots["average"].assign(replicas.view(trained.variable).as_reals().read())
            for name, slot in trained.slots.items():
                ids = moving._moving
                SliceVariable(slot, indices=ids.source, axis=ids.axis).assign(old_slots[name])
            if trained.accumulator is not None:
                trained.accumulator.relist()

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
        needed = [*self._slot_names(), *["average"] * bool(self.use_ema)]
        needed += ["gradient_accumulator"] * bool(self.gradient_accumulation_steps)
        _refusals.check_slots(trained, needed)
        _refusals.check_gradients(trained, gradients, variables)
        return []

    def _step(self, trained: list[Trained], gradients: list[Gradient]) -> None:
        steps, calls = self.gradient_accumulation_steps, replicas.read(OptimizerState(self).calls)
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
            windows.run_if(tf.equal((calls + 1) % steps, 0), update)
        if self._book.clock is not None and self.use_ema:
            self._advance_averages(self._book.clock, trained, gradients, iterations)

    def _advance_averages(
        self, clock: Clock, trained: list[Trained], gradients: list[Gradient], iterations: tf.Tensor
    ) -> None:
        # A graph runs ops on one variable in order, so each of these follows that one's update.
        handles = [] if xla_names.in_xla() else [replicas.view(t.variable).handle for t in trained]
        updated = [tf.raw_ops.VarIsInitializedOp(resource=handle) for handle in handles]
        with tf.control_dependencies([tf.group(updated)]):
            clock.tick(tf.equal(iterations, 0), self.ema_momentum)
        dense = {one for one, g in zip(trained, gradients, strict=True) if not isinstance(g, Rows)}
        for one in self._book.trained.values():
            if one.average is None:
                continue
            if one in dense or tf.is_tensor(self.ema_momentum):  # A tensor may change unseen.
                one.average.catch_up()
            else:
                one.average.guard_weights()
        if self.ema_overwrite_frequency:
            due = tf.equal((iterations + 1) % self.ema_overwrite_frequency, 0)
            windows.run_if(due, self._overwrite_with_averages)

    def _begin_update(
        self, trained: list[Trained], iterations: tf.Tensor
    ) -> tuple[Rule, list[Any]]:
        """The rule, and the weight decay of each variable."""
        rule = self._rule(float64(self.learning_rate), float64(iterations) + 1)
        if self.weight_decay is None:
            return rule, [float64(0)] * len(trained)
        none, some, state = float64(0), float64(self.weight_decay), OptimizerState(self)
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
        updated = set(trained)
        for other in self._book.trained.values():
            if other.accumulator is not None and other not in updated:
                other.accumulator.clear()

    def _update(self, trained: Trained, gradient: Gradient, rule: Rule, decay: tf.Tensor) -> None:
        """Decays, updates and constrains what `gradient` is for."""
        view, constraint = replicas.view(trained.variable), trained.variable.constraint
        rows = gradient if isinstance(gradient, Rows) else None
        # A fixed slice is constrained whole, and so is a variable whose rows are tied together.
        if (
            rows is not None
            and constraint is not None
            and not trained.moves
            and (
                isinstance(trained.variable, SliceVariable)
                or _constraints.spans(constraint, rows.axis, len(view.shape))
            )
        ):
            rows = None
        self._before_update(trained, gradient, rows)
        caught_up = []
        if trained.average is not None:
            average = trained.average
            caught_up = [average.catch_up_if_behind() if rows is None else average.catch_up(rows)]
        slots = [replicas.view(trained.slots[name]) for name in self._slot_names()]
        with tf.control_dependencies(caught_up):
            rule.apply(view.as_reals(), slots, gradient, decay)
        if constraint is not None and rows is None:
            view.write(constraint(view.read()), settled=True)
        elif constraint is not None and rows is not None:
            _constraints.apply_to_rows(origin_of(trained.variable).constraint, view, rows)

    def _before_update(self, trained: Trained, gradient: Gradient, changed: Rows | None) -> None:
        """Finishes what other optimizers have deferred on the rows that will change, or on all."""
        origin = origin_of(trained.variable)
        if pending.has_work(origin):
            view = replicas.view(trained.variable)
            region = (view if changed is None else changed.within(view)).region
            pending.before_read(origin, region)
            pending.before_write(origin, region, writer=self._book.clock)

    def _end_update(self, trained: Trained, rule: Rule, decay: tf.Tensor) -> None:
        """Called once per update for each variable, after `_update` has covered its gradient."""

    def _overwrite_with_averages(self, variables: Any = None) -> None:
        keys = self._book.trained if variables is None else set(map(self._var_key, variables))
        for key, trained in self._book.trained.items():
            if trained.average is not None and key in keys:
                trained.average.overwrite_variable()

    def finalize_variable_values(self, var_list: Any = None) -> None:
        """Ends training, as `fit` does: with `use_ema`, sets each variable to its average."""
        if self.use_ema:
            self._overwrite_with_averages(var_list)

    def _list_accumulated_rows(self) -> None:
        for trained in self._book.trained.values():
            if trained.accumulator is not None:
                trained.accumulator.relist()

    def set_weights(self, weights: Sequence[Any]) -> None:
        """Sets `variables`, all or none. The values may come from the stock optimizer."""
        for variable, value in zip(self.variables, weights, strict=False):
            if tuple(variable.shape) != tuple(value.shape):
                raise ValueError(
                    f"{variable.path} has shape {variable.shape}, but its value has {value.shape}."
                )
        super().set_weights(weights)
        if len(weights) < len(self.variables):
            self._list_accumulated_rows()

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
