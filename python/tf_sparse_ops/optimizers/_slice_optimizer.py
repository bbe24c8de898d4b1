"""Trains parts of a stock model's weights under `fit`."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_sparse_ops._backends.views import Ids
from tf_sparse_ops._private import keras_names, tf_names, trackables, versions
from tf_sparse_ops._private.aliases import AnyVariable, Optimizer, TapeGradient
from tf_sparse_ops._private.keras_names import label
from tf_sparse_ops._variables.core import moving_of, weight_of
from tf_sparse_ops._variables.pairing import Weight
from tf_sparse_ops.optimizers._base import FusedOptimizer, inherit_exclusions, register
from tf_sparse_ops.optimizers._delegating import Delegating, Gradients, apply_unless_failed
from tf_sparse_ops.optimizers._nesting import innermost
from tf_sparse_ops.optimizers._saving.continuing import keeper_of
from tf_sparse_ops.optimizers._saving.keeping import KeepsState
from tf_sparse_ops.optimizers._slices.float32 import Copies
from tf_sparse_ops.optimizers._slices.plan import Cut, Plan
from tf_sparse_ops.optimizers._step import refusals
from tf_sparse_ops.optimizers._step.step import after_checks
from tf_sparse_ops.optimizers._step.trained import target_of
from tf_sparse_ops.optimizers._wrapper import Wrapper


@register
class SliceOptimizer(Wrapper, Delegating):
    """Trains only `slices` of the weights that they view.

    The model stays stock, so it can be loaded and served without this package. A float16 or
    bfloat16 slice is trained through a float32 copy, so that small steps add up.

    >>> model = keras.Sequential([keras.Input([3]), keras.layers.Dense(2, use_bias=False)])
    >>> row = tso.SliceVariable(model.layers[0].kernel, 0)
    >>> model.compile(tso.optimizers.SliceOptimizer(keras.optimizers.Adam(), [row]), loss="mse")

    Args:
        inner: Any Keras optimizer. Its options, clipping included, see the slices as variables.
        slices: `SliceVariable`s of trainable weights. They must not overlap.
        name: The optimizer's name.
        others: With "train", every trainable weight that has no slice is trained whole. With
            "freeze", those get no update and no state, and a graph computes no gradient for them.
    """

    def __init__(
        self,
        inner: Optimizer | str,
        slices: Sequence[Any],
        name: str | None = None,
        *,
        others: str = "train",
    ) -> None:
        plan = Plan.of(slices, others)
        inner = keras.optimizers.get(inner)
        if isinstance(inner, keras.optimizers.LossScaleOptimizer):
            raise ValueError("Put the LossScaleOptimizer around the SliceOptimizer, not inside it.")
        super().__init__(learning_rate=0.0, name=name)
        self.inner_optimizer = inner
        self._plan = plan
        self._track_choices()

    def _var_key(self, variable: AnyVariable) -> str:
        return tf_names.unique_id(variable)

    @property
    def _targets(self) -> Sequence[AnyVariable]:
        return list(map(target_of, self._plan.shown))

    def _listed(self, variables: Sequence[AnyVariable]) -> Sequence[AnyVariable]:
        return variables

    def _weights_for(
        self, saved: list[AnyVariable], trainable: list[AnyVariable]
    ) -> list[AnyVariable]:
        is_enough = self._plan.others == "freeze" and set(map(id, saved)) <= set(map(id, trainable))
        return trainable if is_enough else saved

    def _build_inner(self, variables: list[AnyVariable]) -> None:
        inner = self.inner_optimizer
        plan = self._plan = self._plan.for_weights(variables)
        plan.make_copies(
            lambda values, name: self.add_variable(
                values.shape, lambda *_, **__: values, "float32", name=name
            ),
            lambda part: isinstance(innermost(self, part)[0], FusedOptimizer),
        )
        for one in innermost(self):
            inherit_exclusions(one, [v for v in plan.shown if not moving_of(v)])
        with tf_names.creation_scope(), self._without_state():
            inner.build(plan.shown)
            super(KeepsState, self).build(variables)
            keras_names.show_averages(self, inner)
        self._track_choices()

    def _track_choices(self) -> None:
        """A checkpoint does not follow a `MultiOptimizer` to the optimizers in it."""
        if versions.is_multi_optimizer(self.inner_optimizer):
            for number, one in enumerate(keras_names.choices_of(self.inner_optimizer)):
                trackables.track(self, f"inner_{number}", one)

    def _unbuild(self) -> None:
        super()._unbuild()
        self._plan = dataclasses.replace(self._plan, weights=[], trained=[], copies=Copies())

    def _reset(self, variable: AnyVariable, rows: Ids) -> None:
        inner = keeper_of(self.inner_optimizer, variable)
        self._plan.copies.reset(variable, rows)
        inner._reset(self._plan.copies.of(variable), rows)

    @tf.autograph.experimental.do_not_convert
    def apply(
        self,
        grads: Sequence[TapeGradient | None],
        trainable_variables: Sequence[AnyVariable] | None = None,
    ) -> None:
        """Takes gradients for whole weights, and passes on the parts that are trained."""
        parts, variables, checks = self._cut(grads, trainable_variables)
        copies = self._plan.copies

        def update(parts: Gradients, variables: Sequence[AnyVariable]) -> None:
            with copies.updating():
                self.inner_optimizer.apply(*copies.widened(parts, variables))

        with after_checks(self, checks, variables):
            apply_unless_failed(self.inner_optimizer, update, parts, variables)

    def _cut(
        self, grads: Sequence[TapeGradient | None], weights: Sequence[AnyVariable] | None
    ) -> Cut:
        weights = self._plan.weights if weights is None else list(weights)
        if len(grads) != len(weights):
            raise ValueError(f"Got {len(grads)} gradients for {len(weights)} variables.")
        refusals.check_overrides(self)
        self.build(weights)
        return self._plan.cut(grads, weights)

    def apply_gradients(self, grads_and_vars: Any) -> Any:
        """`apply` for pairs of gradient and weight. Returns the number of steps taken."""
        super().apply_gradients(grads_and_vars)
        return self.iterations

    @property
    def variables(self) -> list[keras.Variable]:
        """The inner optimizer's state, and then the float32 copies of 16-bit slices."""
        return [*self.inner_optimizer.variables, *self._plan.copies.variables]

    @property
    def iterations(self) -> Any:
        """The number of updates so far."""
        return self.inner_optimizer.iterations

    @property
    def learning_rate(self) -> Any:
        """The inner optimizer's learning rate, which callbacks may set."""
        return self.inner_optimizer.learning_rate

    @learning_rate.setter
    def learning_rate(self, value: Any) -> None:
        self.inner_optimizer.learning_rate = value

    def exclude_from_weight_decay(self, var_list: Any = None, var_names: Any = None) -> None:
        """Excludes variables, with their slices, from the inner optimizer's weight decay."""
        self._unload()
        self.inner_optimizer.exclude_from_weight_decay(var_list, var_names)

    def finalize_variable_values(self, var_list: Any = None) -> None:
        """Ends training, as `fit` does."""
        self._check_loaded("finalize", var_list)
        if self.built:
            with self._plan.copies.updating():
                self.inner_optimizer.finalize_variable_values(self._plan.shown)

    def set_weights(self, weights: Sequence[np.ndarray]) -> None:
        """Sets `variables`."""
        count = len(self.inner_optimizer.variables)
        self.inner_optimizer.set_weights(weights[:count])
        for variable, value in zip(self._plan.copies.variables, weights[count:], strict=False):
            variable.assign(value)

    def __dir__(self) -> list[str]:
        # Keras saves what it finds here. The inner state goes through `save_own_variables` alone,
        # where its regions are checked before any of it is loaded.
        return [name for name in super().__dir__() if name != "inner_optimizer"]

    def get_config(self) -> dict[str, Any]:
        """The inner optimizer, the weights, and each slice's region and place among them."""
        positions = {self._var_key(weight): i for i, weight in enumerate(self._plan.weights)}

        known = [Weight(label(weight), weight.shape) for weight in self._plan.weights]
        known = known or self._plan.saved_weights

        def describe(part: Any) -> dict[str, Any]:
            if isinstance(part, dict):
                return part
            if part._moving is not None:
                raise ValueError(
                    f"{part.name} is a moving index set, which a .keras file cannot describe. Use "
                    "save_weights or tf.train.Checkpoint."
                )
            return {
                "name": part._name,
                "path": label(weight_of(part)),
                "position": positions.get(self._var_key(weight_of(part))),
                "region": part._region.to_config(),
                "sparse_gradient": part._selection.sparse_gradient,
            }

        return {
            "name": self.name,
            "inner": keras.optimizers.serialize(self.inner_optimizer),
            "slices": [describe(part) for part in self._plan.slices],
            "others": self._plan.others,
            "weights": list(map(dataclasses.astuple, known)),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> SliceOptimizer:
        """Undoes `get_config`. The slices are made when the optimizer is built."""
        inner = keras.optimizers.deserialize(config["inner"], custom_objects)
        optimizer = cls(
            inner, config["slices"], config["name"], others=config.get("others", "train")
        )
        optimizer._plan.saved_weights = [Weight(*fields) for fields in config.get("weights", [])]
        return optimizer
