"""What all of our fused optimizers share: building their state, and the start of a step."""

from __future__ import annotations

import inspect
import warnings
import weakref
import zlib
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_sparse_ops import _backends
from tf_sparse_ops._backends.dtypes import arithmetic_type, real_shape, widen
from tf_sparse_ops._backends.updates import Rule
from tf_sparse_ops._backends.views import Ids
from tf_sparse_ops._geometry.sizes import plain_int
from tf_sparse_ops._gradients import forms
from tf_sparse_ops._gradients.forms import Gradient
from tf_sparse_ops._private import tf_names
from tf_sparse_ops._private.aliases import AnyVariable, Optimizer, TapeGradient
from tf_sparse_ops._private.keras_names import OptimizerState, label
from tf_sparse_ops._tables.keys import keys_of
from tf_sparse_ops._variables import access, pending, replicas
from tf_sparse_ops._variables.core import SliceCore, moving_of, original_of
from tf_sparse_ops.optimizers import _eager_ids, _preparation, _refusals, _resetting, _table_costs
from tf_sparse_ops.optimizers._accumulation import Accumulator
from tf_sparse_ops.optimizers._averages import Average, Clock
from tf_sparse_ops.optimizers._changes import Changes
from tf_sparse_ops.optimizers._checkpoints import KeepsState
from tf_sparse_ops.optimizers._continuing import Continues
from tf_sparse_ops.optimizers._manifest import slot_prefix
from tf_sparse_ops.optimizers._preparation import key_of, target_of
from tf_sparse_ops.optimizers._state import State, Trained
from tf_sparse_ops.optimizers._step import Step

register = keras.saving.register_keras_serializable(package="tf_sparse_ops")
_OWN_DEFAULTS = {"rounding": "stochastic", "seed": None, "track_changes": False}


def inherit_exclusions(optimizer: Optimizer, variables: Sequence[AnyVariable]) -> None:
    """Excludes from weight decay the slices of a variable that was excluded."""
    for variable in variables:
        ancestor = original_of(variable)
        OptimizerState(optimizer).inherit_exclusion(variable, ancestor)
        while isinstance(ancestor, SliceCore):
            ancestor = ancestor.parent
            OptimizerState(optimizer).inherit_exclusion(variable, ancestor)


class FusedOptimizer(KeepsState, Continues):
    """Goes before a stock Keras optimizer in the bases, which keeps its arguments and its slots.

    A subclass names the slots of its rule and binds the rule. `_step.Step` runs it.
    """

    def __init_subclass__(cls) -> None:
        """Shows the stock class's arguments, and our keywords, to `help` and `inspect`."""
        super().__init_subclass__()
        cls.__signature__ = None
        if cls.__module__.startswith(__package__):
            stock = next(base for base in cls.__mro__ if not issubclass(base, KeepsState))
            *named, keywords = inspect.signature(stock).parameters.values()
            own = [
                parameter.replace(annotation=parameter.empty)
                for base in cls.__mro__
                if issubclass(base, FusedOptimizer) and "__init__" in vars(base)
                for parameter in inspect.signature(vars(base)["__init__"]).parameters.values()
                if parameter.kind is parameter.KEYWORD_ONLY
            ]
            cls.__signature__ = inspect.Signature([*named, *own, keywords])

    def __init__(
        self,
        *args: Any,
        rounding: str = "stochastic",
        seed: int | None = None,
        track_changes: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **{name: plain_int(value) for name, value in kwargs.items()})
        self._state = State(first_slot=len(self.variables))
        self.rounding, self.seed, self.track_changes = rounding, seed, track_changes

    def get_config(self) -> dict[str, Any]:
        """The arguments that make this optimizer, but for ours that have their default."""
        own = {name: getattr(self, name) for name in _OWN_DEFAULTS}
        return super().get_config() | {k: v for k, v in own.items() if v != _OWN_DEFAULTS[k]}

    def __setattr__(self, name: str, value: object) -> None:
        value = plain_int(value)
        if name == "rounding" and value not in ("nearest", "stochastic"):
            raise ValueError(f'rounding = {value!r}, but it must be "nearest" or "stochastic".')
        if name == "seed" and not isinstance(value, int | None):
            raise TypeError(f"seed = {value!r}, but it must be an integer or None.")
        if name in (*_OWN_DEFAULTS, "use_ema", "gradient_accumulation_steps") and "_state" in vars(
            self
        ):
            self._unload()
        if name in _OWN_DEFAULTS and self.built:
            raise ValueError(f"{name} cannot change once the optimizer is built. Make a new one.")
        if name == "ema_momentum" and "_state" in vars(self):  # Waiting rows need the old one.
            with tf_names.creation_scope():
                for average in self._state.averages:
                    average.catch_up_if_behind()
        super().__setattr__(name, value)

    def _slot_names(self) -> Sequence[str]:
        """What Keras calls the rule's slots, in the order of the op."""
        raise NotImplementedError

    def _rule(self, lr: tf.Tensor, step: tf.Tensor) -> Rule:
        """The rule for the update numbered `step`, from 1. Called once per update."""
        raise NotImplementedError

    def _build_slots(self, variables: list[AnyVariable]) -> None:
        super(KeepsState, self).build(variables)

    def _row_slot(self) -> tuple[str, str | None] | None:
        """The slot that has one number per row, if any, and its dtype if that is fixed."""
        return None

    def _var_key(self, variable: AnyVariable) -> str:
        return key_of(variable)

    @property
    def _targets(self) -> Sequence[AnyVariable]:
        return self._state.targets

    def _listed(self, variables: Sequence[AnyVariable]) -> Sequence[AnyVariable]:
        return list({key_of(variable): target_of(variable) for variable in variables}.values())

    def _unbuild(self) -> None:
        OptimizerState(self).unbuild(self._state.first_slot)
        self._state.trained, self._state.clock, self._state.changes = {}, None, None

    def _rebuild(self, variables: list[AnyVariable]) -> None:
        self._unbuild()
        self._build_and_load(variables)

    def _build(self, variables: list[AnyVariable]) -> None:
        state = self._state
        _refusals.check_whole_tables(variables)
        state.listed, state.trained = variables, {}
        for variable in variables:
            moving = moving_of(variable)
            for replica in tf_names.copies_of(variable) if moving else ():
                replica._has_state_by_id = True
            trained = Trained(target_of(variable), moving.axis if moving else 0, bool(moving))
            if self.rounding == "stochastic" and tf.as_dtype(variable.dtype).size == 2:
                # Workers must agree, so no seed is drawn. Each variable gets bits of its own.
                trained.rounding_seed = zlib.crc32(
                    f"{self.seed or 0} {len(state.trained)}".encode()
                )
            state.trained.setdefault(key_of(variable), trained)
        inherit_exclusions(self, state.targets)
        with tf_names.creation_scope():
            self._build_slots(state.targets)
            for trained in state.trained.values():
                if "average" in trained.slots:
                    state.clock = state.clock or Clock(OptimizerState(self).calls)
                    average = trained.slots["average"]
                    trained.average = Average(trained.variable, average, trained.axis, state.clock)
                if "gradient_accumulator" in trained.slots:
                    total = trained.slots["gradient_accumulator"]
                    trained.accumulator = Accumulator(total, trained.axis, self.add_variable)
            if self.track_changes:
                calls = OptimizerState(self).calls
                state.changes = Changes(state.targets, calls, self.add_variable)

    def _after_build(self) -> None:
        with tf_names.creation_scope():
            for trained in self._state.trained.values():
                self._adopt_keys(trained)

    def _adopt_keys(self, trained: Trained) -> None:
        trained.keys = keys_of(trained.variable)
        if trained.keys is None:
            return
        trained.keys.ownership.pass_to(self)
        if trained.average is not None:
            owner = weakref.ref(self)
            trained.renewal = pending.Work(
                lambda _: _resetting.reset_renewed(trained, owner()), owner=trained.average.clock
            )
            trained.renewal.attach(trained.slots["average"])

    def add_variable_from_reference(
        self,
        reference_variable: AnyVariable,
        name: str | None = None,
        initializer: str | keras.Initializer = "zeros",
    ) -> keras.Variable:
        """Adds a slot beside `reference_variable`. That of a 16-bit variable is float32."""
        name, shape = name or "var", real_shape(reference_variable)
        dtype = arithmetic_type(reference_variable.dtype).name
        if (row_slot := self._row_slot()) and row_slot[0] == name:
            shape, dtype = tuple(reference_variable.shape)[:1], row_slot[1] or dtype
        with replicas.beside(reference_variable):
            slot = self.add_variable(
                shape, initializer, dtype, name=f"{slot_prefix(reference_variable)}_{name}"
            )
        if trained := self._state.trained.get(self._var_key(reference_variable)):
            trained.slots[name] = slot
            with tf.init_scope():
                first = keras.initializers.get(initializer)((), dtype=dtype)
            trained.initial[name] = float(tf.get_static_value(first) or 0)
        return slot

    @tf.autograph.experimental.do_not_convert
    def apply(
        self,
        grads: Sequence[TapeGradient | None],
        trainable_variables: Sequence[AnyVariable] | None = None,
    ) -> None:
        """Updates the variables.

        Args:
            grads: For each variable, a tensor, a `tf.IndexedSlices` or None.
            trainable_variables: Variables or slices. By default, those that `build` was given.
        """
        if len(grads) == 0:
            return
        _refusals.check_overrides(self)
        pairs = self._pair(grads, trainable_variables)
        # The scale variables of float8 layers are set to their gradient, and take no update.
        scales = [(_preparation.checked_dense(g, v), v) for g, v in pairs if _is_scale(v)]
        pairs = [(g, v) for g, v in pairs if not _is_scale(v)]
        variables = [_eager_ids.known_form(v, self, self._state, self._rebuild) for _, v in pairs]
        trained = list(map(self._find, variables))
        gradients = list(map(self._prepare, [g for g, _ in pairs], variables))
        checks = self._check(trained, gradients, variables)
        for given, variable in pairs:
            _table_costs.check(variable, given)
        self._state.was_traced |= not tf.executing_eagerly()

        if self.loss_scale_factor is not None:
            gradients = [g.map(lambda x: widen(x) / self.loss_scale_factor) for g in gradients]
        if trained and not self.gradient_accumulation_steps:
            gradients = _preparation.clip(self, gradients)
        gradients = forms.all_reduce(gradients, [real_shape(one.variable) for one in trained])

        # A kernel checks its own input, but no other write may start before that check either.
        checks += [gradient for gradient, _ in scales]
        for one, gradient, (given, _) in zip(trained, gradients, pairs, strict=True):
            is_known = isinstance(given, tf.Tensor) and given.shape.is_fully_defined()
            if gradient.ids is not None or not is_known:
                checks += gradient.checks(one.variable.shape, replicas.local(one.variable).device)
        calls = OptimizerState(self).calls
        with _backends.after_checks(checks, [access.place_of(calls)]):
            if keyed := [one for one in self._state.trained.values() if one.keys is not None]:
                steps = self.gradient_accumulation_steps
                is_due = tf.equal((replicas.read(calls) + 1) % steps, 0) if steps else True
                for one in keyed:
                    _resetting.reset_renewed(one, self, release=is_due)
            if scales:
                OptimizerState(self).overwrite_with_gradients(*zip(*scales, strict=True))
            if tf_names.replica_id() and not replicas.is_mirrored(calls):
                return  # The replicas share one copy, which the first has updated.
            if trained:
                step = Step(self, self._state, self._slot_names(), self._rule)
                step.run(list(zip(trained, gradients, strict=True)))
            replicas.local(calls).assign_add(1, read_value=False)

    def _pair(
        self, grads: Sequence[TapeGradient | None], variables: Sequence[AnyVariable] | None
    ) -> list[tuple[TapeGradient, AnyVariable]]:
        """Builds if need be, and returns each gradient that is not None with its variable."""
        if variables is None:
            if not self.built:
                raise ValueError("Call build(variables) first, or pass the variables to apply.")
            variables = self._state.listed
        variables = list(variables)
        if len(grads) != len(variables):
            raise ValueError(f"Got {len(grads)} gradients for {len(variables)} variables.")
        _refusals.check_placement(self, variables)
        if self._records.is_guess:
            variables = [_eager_ids.moving_if_known(v, self._state) for v in variables]
        if self._records.is_guess or not self.built:
            with keras.name_scope(self.name, caller=self):
                self.build(variables)
        pairs = list(zip(grads, variables, strict=True))
        missing = [label(v) for g, v in pairs if g is None]
        if len(missing) == len(pairs):
            raise ValueError(f"No gradients provided for any variable: {missing}.")
        if missing:
            warnings.warn(f"Gradients do not exist for variables {missing}.", stacklevel=2)
        return [(g, v) for g, v in pairs if g is not None]

    def _prepare(self, given: TapeGradient, variable: AnyVariable) -> Gradient:
        return _preparation.normalize(given, variable)

    def _find(self, variable: AnyVariable) -> Trained:
        trained = self._state.trained.get(self._var_key(variable))
        if trained is None:
            raise ValueError(
                f"Unknown variable: {variable.name}. This optimizer keeps state only for the "
                "variables that it was built with, by build, apply or carry_over, so call build "
                "first with all of them. For other ids on each step, make one SliceVariable whose "
                "indices are a tf.Variable, and assign to that."
            )
        return trained

    def _reset(self, variable: AnyVariable, rows: Ids) -> None:
        if self.built:  # Before that, no row has been trained.
            _resetting.reset(self._find(variable), rows)

    def _check(
        self, trained: list[Trained], gradients: list[Gradient], variables: list[AnyVariable]
    ) -> list[tf.Operation]:
        """Raises for what cannot be done, before anything is. Returns ops that check the rest."""
        needed = [*self._slot_names(), *["average"] * bool(self.use_ema)]
        needed += ["gradient_accumulator"] * bool(self.gradient_accumulation_steps)
        _refusals.check_slots(trained, needed)
        _refusals.check_gradients(trained, gradients, variables)
        _refusals.check_lookups_said_their_mode(trained)
        if self._row_slot():
            _refusals.check_ids_are_rows(self, gradients, variables)
        return [op for one in trained for op in _refusals.check_owner(self, one)]

    def finalize_variable_values(self, var_list: Sequence[AnyVariable] | None = None) -> None:
        """Ends training, as `fit` does. Training may go on afterwards.

        It brings exact tables up to date, and with `use_ema` sets variables to their averages.

        Args:
            var_list: The variables to set to their averages. By default, all.
        """
        if var_list is not None and self._is_waiting:
            self.build(var_list)
        self._check_loaded("finalize")
        keys = self._state.trained if var_list is None else set(map(key_of, var_list))
        for key, trained in self._state.trained.items():
            _resetting.reset_renewed(trained, self)
            if trained.table is not None:
                trained.table.flush()
            if self.use_ema and trained.average is not None and key in keys:
                trained.average.overwrite_variable()

    def _complete_stock_state(self) -> None:
        for accumulator in self._state.accumulators:
            accumulator.relist()

    def set_weights(self, weights: Sequence[np.ndarray]) -> None:
        """Sets `variables`, all or none. The values may come from the stock optimizer."""
        for variable, value in zip(self.variables, weights, strict=False):
            if tuple(variable.shape) != tuple(value.shape):
                raise ValueError(
                    f"{variable.path} has shape {variable.shape}, but its value has {value.shape}."
                )
        super().set_weights(weights)
        if len(weights) < len(self.variables):
            self._complete_stock_state()

    def update_step(self, gradient: object, variable: object, learning_rate: object) -> None:
        """Raises: the fused step does not go through this method."""
        raise NotImplementedError("Call apply or apply_gradients.")


def _is_scale(variable: AnyVariable) -> bool:
    return getattr(variable, "overwrite_with_gradient", False)
