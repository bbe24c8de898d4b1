"""What all of our fused optimizers share: building their state, and the start of a step."""

from __future__ import annotations

import dataclasses
import inspect
import warnings
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import keras
import numpy as np
import tensorflow as tf

from tf_sparse_ops._backends import assertions, id_padding
from tf_sparse_ops._backends.updates import Rule
from tf_sparse_ops._backends.views import Ids
from tf_sparse_ops._geometry.sizes import plain_int
from tf_sparse_ops._private import keras_names, tf_names
from tf_sparse_ops._private.aliases import AnyVariable, Optimizer, TapeGradient
from tf_sparse_ops._private.keras_names import OptimizerState, label
from tf_sparse_ops._variables.core import SliceCore, moving_of, original_of
from tf_sparse_ops.optimizers._features import FEATURES
from tf_sparse_ops.optimizers._saving import carrying
from tf_sparse_ops.optimizers._saving.continuing import Continues
from tf_sparse_ops.optimizers._saving.keeping import KeepsState
from tf_sparse_ops.optimizers._step import eager_ids, refusals
from tf_sparse_ops.optimizers._step.inputs import Input, form_of
from tf_sparse_ops.optimizers._step.step import Feature, Step
from tf_sparse_ops.optimizers._step.trained import Trained, target_id, target_of

register = keras.saving.register_keras_serializable(package="tf_sparse_ops")


def inherit_exclusions(optimizer: Optimizer, variables: Sequence[AnyVariable]) -> None:
    """Excludes from weight decay the slices of a variable that was excluded."""
    for variable in variables:
        ancestor = original_of(variable)
        OptimizerState(optimizer).inherit_exclusion(variable, ancestor)
        while isinstance(ancestor, SliceCore):
            ancestor = ancestor.parent
            OptimizerState(optimizer).inherit_exclusion(variable, ancestor)


@dataclasses.dataclass
class _State:
    """What an optimizer keeps where neither Keras nor TensorFlow tracks it.

    Attributes:
        first_slot: How many variables the optimizer had before it was built.
        trained: The state of each variable, by its `target_id`.
        features: One object of each class in `FEATURES`.
        was_traced: Whether a step has been traced, after which its slots cannot be replaced.
        has_saved_options: Whether the options come from a config, whose state is yet to be loaded.
    """

    first_slot: int
    trained: dict[str, Trained] = dataclasses.field(default_factory=dict)
    features: list[Feature] = dataclasses.field(default_factory=list)
    was_traced: bool = False
    has_saved_options: bool = False


class FusedOptimizer(KeepsState, Continues):
    """Goes before a stock Keras optimizer in the bases, which keeps its arguments and its slots.

    A subclass names the slots of its rule and binds the rule. `Step` runs it.
    """

    # The keyword arguments that the stock class lacks, with their defaults.
    _OPTIONS: ClassVar[Mapping[str, object]] = {"rounding": "stochastic", "seed": None} | {
        name: default for feature in FEATURES for name, default in feature.options.items()
    }

    def __init_subclass__(cls) -> None:
        """Shows the stock class's arguments, and our keywords, to `help` and `inspect`."""
        super().__init_subclass__()
        cls.__signature__ = None
        if cls.__module__.startswith(__package__):
            stock = next(base for base in cls.__mro__ if not issubclass(base, KeepsState))
            *named, keywords = inspect.signature(stock).parameters.values()
            kind = inspect.Parameter.KEYWORD_ONLY
            own = [inspect.Parameter(name, kind, default=x) for name, x in cls._OPTIONS.items()]
            cls.__signature__ = inspect.Signature([*named, *own, keywords])

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        own = {name: kwargs.pop(name, default) for name, default in self._OPTIONS.items()}
        super().__init__(*args, **{name: plain_int(value) for name, value in kwargs.items()})
        self._state = _State(first_slot=len(self.variables))
        for name, value in own.items():
            setattr(self, name, value)

    def get_config(self) -> dict[str, Any]:
        """The arguments that make this optimizer, but for ours that have their default."""
        changed = [name for name, x in self._OPTIONS.items() if getattr(self, name) != x]
        return super().get_config() | {name: getattr(self, name) for name in changed}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> FusedOptimizer:
        """Undoes `get_config`."""
        optimizer = super().from_config(config, custom_objects)
        optimizer._state.has_saved_options = True
        return optimizer

    def __setattr__(self, name: str, value: object) -> None:
        value = plain_int(value)
        if name == "rounding" and value not in ("nearest", "stochastic"):
            raise ValueError(f'rounding = {value!r}, but it must be "nearest" or "stochastic".')
        if name == "seed" and not isinstance(value, int | None):
            raise TypeError(f"seed = {value!r}, but it must be an integer or None.")
        for feature in FEATURES:
            value = feature.accepted(value) if name in feature.options else value
        if "_state" in vars(self) and name in (*self._OPTIONS, *keras_names.OPTIONS_WITH_SLOTS):
            self._unload()
        if name in self._OPTIONS and self.built and value != getattr(self, name):
            raise ValueError(f"{name} cannot change once the optimizer is built. Make a new one.")
        if name in self._OPTIONS:  # Keras and TensorFlow would each wrap a dict, to track it.
            self.__dict__.update({name: value})
        else:
            super().__setattr__(name, value)

    def _slot_names(self) -> Sequence[str]:
        """What Keras calls the rule's slots, in the order of the op."""
        raise NotImplementedError

    def _rule(self, lr: tf.Tensor, step: tf.Tensor) -> Rule:
        """The rule for the update numbered `step`, from 1. Called once per update."""
        raise NotImplementedError

    def _at_factor(self, rule: Rule, factor: float) -> Rule:
        """`rule` with `factor` times its learning rate."""
        rate = rule.kind.rate
        assert rate is not None
        return Rule(rule.name, rule.arguments | {rate: rule.arguments[rate] * factor})

    def _build_slots(self, variables: list[AnyVariable]) -> None:
        super(KeepsState, self).build(variables)

    def _row_slots(self) -> Mapping[str, str | None]:
        """The rule's slots that have one number per row, each with its dtype if that is fixed."""
        return {}

    def _var_key(self, variable: AnyVariable) -> str:
        return target_id(variable)

    @property
    def _targets(self) -> list[AnyVariable]:
        return [one.variable for one in self._state.trained.values()]

    def _listed(self, variables: Sequence[AnyVariable]) -> Sequence[AnyVariable]:
        return list({target_id(variable): target_of(variable) for variable in variables}.values())

    def _build(self, variables: list[AnyVariable]) -> None:
        state = self._state
        for variable in variables:
            moving = moving_of(variable)
            for replica in tf_names.copies_of(variable) if moving else ():
                replica._has_state_by_id = True
            one = Trained(target_of(variable), moving.axis if moving else 0)
            if self.rounding == "stochastic" and tf.as_dtype(variable.dtype).size == 2:
                # Workers must agree, so no seed is drawn. Each variable gets bits of its own.
                one.rounding_seed = zlib.crc32(f"{self.seed or 0} {len(state.trained)}".encode())
            state.trained.setdefault(target_id(variable), one)
        inherit_exclusions(self, self._targets)
        with tf_names.creation_scope():
            self._build_slots(self._targets)
            state.features = [feature(self, list(state.trained.values())) for feature in FEATURES]

    def _start(self) -> None:
        for feature in self._state.features:
            feature.start()

    def _unbuild(self) -> None:
        OptimizerState(self).unbuild(self._state.first_slot)
        self._state.trained.clear()
        self._state.features = []

    def _restored(self) -> None:
        for feature in self._state.features:
            feature.restored()

    def _renamed(self, saved_paths: Mapping[str, str]) -> None:
        if self._state.has_saved_options and saved_paths:
            self._state.has_saved_options = False
            for feature in self._state.features:
                feature.renamed(saved_paths)

    def add_variable_from_reference(
        self,
        reference_variable: AnyVariable,
        name: str | None = None,
        initializer: str | keras.Initializer = "zeros",
    ) -> keras.Variable:
        """Adds a slot beside `reference_variable`. That of a 16-bit variable is float32."""
        one = self._state.trained.get(target_id(reference_variable), Trained(reference_variable))
        name, rows = name or "var", self._row_slots()
        return one.add_slot(self, name, initializer, by_row=name in rows, dtype=rows.get(name))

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
        refusals.check_overrides(self)
        pairs = self._pair(grads, trainable_variables)
        self._state.was_traced |= not tf.executing_eagerly()
        with assertions.collecting():
            inputs = [Input(v, given, self._find(v), form_of(given, v)) for given, v in pairs]
            Step(self, self._state.features, inputs).run()

    def _pair(
        self, grads: Sequence[TapeGradient | None], variables: Sequence[AnyVariable] | None
    ) -> list[tuple[TapeGradient, AnyVariable]]:
        """Builds if need be, and returns each gradient that is not None with its variable."""
        if variables is None and not self.built:
            raise ValueError("Call build(variables) first, or pass the variables to apply.")
        variables = list(self._records.weights if variables is None else variables)
        if len(grads) != len(variables):
            raise ValueError(f"Got {len(grads)} gradients for {len(variables)} variables.")
        refusals.check_placement(self, variables)
        variables = [eager_ids.known_form(v, self._state.trained, self._replace) for v in variables]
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

    def _replace(self, old: AnyVariable, new: AnyVariable) -> None:
        """Builds again with `new` in place of `old`, and carries all state over."""
        if not self._state.was_traced:
            with tf_names.creation_scope():
                before = carrying.Side(self)
                self._unbuild()
                self._build_and_load([new if one is old else one for one in self._records.weights])
                carrying.carry_over(carrying.Side(self), before)

    def _find(self, variable: AnyVariable) -> Trained:
        trained = self._state.trained.get(target_id(variable))
        if trained is None:
            raise ValueError(
                f"Unknown variable: {label(variable)}. This optimizer keeps state only for the "
                "variables that it was built with. Call build first with all of them, or if "
                "carry_over built it, list every new weight in `replaced`. For other ids on each "
                "step, make one SliceVariable whose indices are a tf.Variable, and assign to that."
            )
        return trained

    def _reset(self, variable: AnyVariable, rows: Ids) -> None:
        if self.built:  # Before that, no row has been trained.
            ids, one = rows.values, self._find(variable)
            ids = id_padding.pad_ids(ids).ids if id_padding.is_needed(ids) else ids
            one.reset(rows := Ids(ids, skips_bad_ids=True))
            for feature in self._state.features:
                feature.reset(one, rows)

    def finalize_variable_values(self, var_list: Sequence[AnyVariable] | None = None) -> None:
        """Ends training, as `fit` does. Training may go on afterwards.

        It brings exact tables up to date, and with `use_ema` sets variables to their averages.

        Args:
            var_list: The variables to set to their averages. By default, all.
        """
        self._check_loaded("finalize", var_list)
        chosen = self._state.trained if var_list is None else set(map(target_id, var_list))
        for uid, one in self._state.trained.items():
            for feature in self._state.features:
                feature.finish(one, ends_training=uid in chosen)

    def set_weights(self, weights: Sequence[np.ndarray]) -> None:
        """Sets `variables`, all or none. The values may come from the stock optimizer."""
        for variable, value in zip(self.variables, weights, strict=False):
            if tuple(variable.shape) != tuple(value.shape):
                raise ValueError(
                    f"{variable.path} has shape {variable.shape}, but its value has {value.shape}."
                )
        super().set_weights(weights)
        if len(weights) < len(self.variables):
            self._restored()

    def update_step(self, gradient: object, variable: object, learning_rate: object) -> None:
        """Raises: the fused step does not go through this method."""
        raise NotImplementedError("Call apply or apply_gradients.")
