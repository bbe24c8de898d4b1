"""Trains parts of a stock model's weights under `fit`."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_sparse_ops._backends import id_ops
from tf_sparse_ops._geometry.overlaps import RegionIndex
from tf_sparse_ops._geometry.region import Region
from tf_sparse_ops._gradients import terms
from tf_sparse_ops._gradients.forms import Rows
from tf_sparse_ops._private import keras_names, tf_names
from tf_sparse_ops._private.aliases import AnyVariable, Optimizer, TapeGradient
from tf_sparse_ops._private.keras_names import label
from tf_sparse_ops._variables.core import moving_of, weight_of
from tf_sparse_ops._variables.selections import Selection
from tf_sparse_ops._variables.sharded import ShardedSlice
from tf_sparse_ops._variables.slice_variable import SliceVariable
from tf_sparse_ops.optimizers import _identity, _refusals, _table_costs
from tf_sparse_ops.optimizers._base import inherit_exclusions, register
from tf_sparse_ops.optimizers._checkpoints import KeepsState
from tf_sparse_ops.optimizers._identity import Weight
from tf_sparse_ops.optimizers._preparation import target_of
from tf_sparse_ops.optimizers._wrapper import Wrapper


@dataclasses.dataclass
class _Plan:
    """What is trained. Neither Keras nor TensorFlow tracks what is in here.

    Attributes:
        slices: Until `build`, those that came from a config are still dicts.
        others: Whether to "train" or "freeze" the weights that have no slice.
        saved_weights: The weights that such a config lists.
        weights: What `build` was given.
        trained: What the inner optimizer was built for.
        by_weight: The slices of each weight, by its key.
    """

    slices: list[Any]
    others: str
    saved_weights: list[Weight] = dataclasses.field(default_factory=list)
    weights: list[AnyVariable] = dataclasses.field(default_factory=list)
    trained: list[AnyVariable] = dataclasses.field(default_factory=list)
    by_weight: dict[str, list[SliceVariable]] = dataclasses.field(default_factory=dict)


def _overlap(group: list[SliceVariable]) -> tuple[int, int] | None:
    """The positions of two slices of one weight that share an element, or may as they move."""
    if len(group) == 1:
        return None
    for i, part in enumerate(group):
        if moving_of(part):
            return (0, i) if i else (0, 1)
    return RegionIndex([part._region for part in group]).first_overlap()


def _revive(
    configs: list[Any], saved: list[Weight], weights: list[AnyVariable]
) -> list[SliceVariable]:
    """Makes the slices that `configs` describe. `saved` lists the weights trained then."""
    live = [Weight.of(weight, with_values=False) for weight in weights]
    now_at = {then: now for now, then in _identity.pair(saved, live).items()}

    def revive(config: dict[str, Any]) -> SliceVariable:
        region, position = Region.from_config(config["region"]), config["position"]
        found = [i for i, weight in enumerate(live) if weight.shape == region.parent_shape]
        if saved and position is not None:
            found = [now_at[position]] if position in now_at else []
        elif position is not None:  # Format 1 has no list, so a name that is kept goes first.
            named = [
                i for i in found if live[i].path.split("/")[-2:] == config["path"].split("/")[-2:]
            ]
            found = named if len(named) == 1 else [i for i in found if i == position]
        parts = config["path"].split("/")
        for count in range(1, len(parts) + 1):  # Saved before its first step: go by the path's end.
            if len(found) > 1:
                found = [i for i in found if live[i].path.split("/")[-count:] == parts[-count:]]
        if len(found) != 1:
            raise ValueError(
                f"The saved optimizer trains a slice of {config['path']}, of shape "
                f"{region.parent_shape}, which is not among the trainable weights. Load with "
                "compile=False and compile anew."
            )
        selection = Selection(region, sparse_gradient=config.get("sparse_gradient", False))
        return SliceVariable(weights[found[0]], selection, name=config["name"])

    return [revive(config) if isinstance(config, dict) else config for config in configs]


@register
class SliceOptimizer(Wrapper, KeepsState):
    """Trains only `slices` of the weights that they view.

    The model stays stock, so it can be loaded and served without this package.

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
        if others not in ("train", "freeze"):
            raise ValueError(f'others = {others!r}, but it must be "train" or "freeze".')
        if (
            others == "freeze"
            and not isinstance(slices, SliceVariable | ShardedSlice)
            and not slices
        ):
            raise ValueError('slices is empty, so with others="freeze" nothing would be trained.')
        inner = keras.optimizers.get(inner)
        if isinstance(inner, keras.optimizers.LossScaleOptimizer):
            raise ValueError("Put the LossScaleOptimizer around the SliceOptimizer, not inside it.")
        if isinstance(slices, SliceVariable | ShardedSlice):
            slices = [slices]
        slices = [p for s in slices for p in (s.variables if isinstance(s, ShardedSlice) else [s])]
        for i, part in enumerate(slices):
            if not isinstance(part, SliceVariable | dict):
                raise TypeError(f"slices[{i}] must be a SliceVariable, but is {part!r}.")
        super().__init__(learning_rate=0.0, name=name)
        self.inner_optimizer = inner
        self._plan = _Plan(slices, others)
        if not any(isinstance(part, dict) for part in slices):
            self._group()

    def _group(self) -> None:
        groups: dict[str, list[SliceVariable]] = {}
        for part in self._plan.slices:
            groups.setdefault(tf_names.unique_id(weight_of(part)), []).append(part)
        for group in groups.values():
            if shared := _overlap(group):
                raise ValueError(
                    f"{group[shared[0]]!r} and {group[shared[1]]!r} overlap, or may as they move, "
                    "so some elements would be updated twice. Use slices that share no element."
                )
        self._plan.by_weight = groups

    def _var_key(self, variable: AnyVariable) -> str:
        return tf_names.unique_id(variable)

    def _parts(self, weight: AnyVariable) -> list[Any]:
        """What is trained of `weight`: its slices, itself, or nothing."""
        whole = self._plan.others == "train" or isinstance(weight, SliceVariable)
        return self._plan.by_weight.get(self._var_key(weight), [weight] * whole)

    def build(self, variables: Sequence[AnyVariable]) -> None:
        """Builds `inner` for the slices, and for the `variables` that have none."""
        if self.built:
            return
        plan, weights = self._plan, list(variables)
        if any(isinstance(part, dict) for part in plan.slices):
            plan.slices = _revive(plan.slices, plan.saved_weights, weights)
            self._group()
        known = set(map(self._var_key, weights))
        for key, (part, *_) in plan.by_weight.items():
            if key not in known:
                raise ValueError(
                    f"{part.name} is a slice of {label(weight_of(part))}, which the model does not "
                    "train. Make that weight's layer trainable; only the slice will change."
                )
        plan.weights = weights
        plan.trained = [part for weight in weights for part in self._parts(weight)]
        inherit_exclusions(self.inner_optimizer, [v for v in plan.trained if not moving_of(v)])
        targets = list(map(target_of, plan.trained))
        with self._making_state(weights, targets), tf_names.creation_scope(), self._without_state():
            self.inner_optimizer.build(plan.trained)
            super().build(weights)
            keras_names.show_averages(self, self.inner_optimizer)
        self._load_waiting_state()

    def _complete_stock_state(self) -> None:
        if isinstance(self.inner_optimizer, KeepsState):
            self.inner_optimizer._complete_stock_state()

    @tf.autograph.experimental.do_not_convert
    def apply(
        self,
        grads: Sequence[TapeGradient | None],
        trainable_variables: Sequence[AnyVariable] | None = None,
    ) -> None:
        """Takes gradients for whole weights, and passes on the parts that are trained."""
        parts, variables, checks = self._cut(grads, trainable_variables)
        with tf.control_dependencies([tf.group(checks)]):
            self.inner_optimizer.apply(parts, variables)

    def _cut(
        self, grads: Sequence[TapeGradient | None], weights: Sequence[AnyVariable] | None
    ) -> tuple[list[TapeGradient | None], list[AnyVariable], list[tf.Tensor]]:
        """The gradients of what is trained, what that is, and ops that raise for a bad gradient."""
        weights = self._plan.weights if weights is None else list(weights)
        if len(grads) != len(weights):
            raise ValueError(f"Got {len(grads)} gradients for {len(weights)} variables.")
        _refusals.check_overrides(self)
        self.build(weights)
        parts: list[TapeGradient | None] = []
        variables: list[AnyVariable] = []
        checks: list[tf.Tensor] = []
        for given, weight in zip(grads, weights, strict=True):
            own = self._parts(weight)
            variables += own
            if given is None or not own or own[0] is weight:
                parts += [given] * len(own)
                continue
            grad = _checked(given, weight, own[0].device, checks)
            _table_costs.check(weight, grad, is_sliced=True)
            cuts = [part._cut(grad, len(own)) for part in own]
            parts += cuts
            if not isinstance(grad, tf.IndexedSlices) and not grad.shape.is_fully_defined():
                checks += [cut for cut in cuts if isinstance(cut, tf.Tensor)]  # They check it.
        return parts, variables, checks

    def apply_gradients(self, grads_and_vars: Any) -> Any:
        """`apply` for pairs of gradient and weight. Returns the number of steps taken."""
        super().apply_gradients(grads_and_vars)
        return self.iterations

    @property
    def variables(self) -> list[keras.Variable]:
        """The state, all of which is the inner optimizer's."""
        return list(self.inner_optimizer.variables)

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
        self.inner_optimizer.exclude_from_weight_decay(var_list, var_names)

    def finalize_variable_values(self, var_list: Any = None) -> None:
        """Ends training, as `fit` does."""
        self.inner_optimizer.finalize_variable_values(self._plan.trained)

    def set_weights(self, weights: Sequence[np.ndarray]) -> None:
        """Sets `variables`."""
        self.inner_optimizer.set_weights(weights)

    def __dir__(self) -> list[str]:
        # Keras saves what it finds here. The inner state goes through `save_own_variables` alone,
        # where its regions are checked before any of it is loaded.
        return [name for name in super().__dir__() if name != "inner_optimizer"]

    def get_config(self) -> dict[str, Any]:
        """The inner optimizer, the weights, and each slice's region and place among them."""
        positions = {self._var_key(weight): i for i, weight in enumerate(self._plan.weights)}

        known = [Weight.of(weight, with_values=False) for weight in self._plan.weights]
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
        optimizer._plan.saved_weights = list(map(Weight.from_json, config.get("weights", [])))
        return optimizer


def _checked(
    grad: TapeGradient, weight: AnyVariable, device: str, checks: list[tf.Tensor]
) -> TapeGradient:
    """`grad`, for a whole weight. Adds to `checks` the ops that raise if it does not fit."""
    shape = tuple(weight.shape)
    if isinstance(grad, tf.IndexedSlices):
        if terms.is_dense(grad):
            return grad
        rows = Rows.of(grad, shape)
        checks += [rows.values, id_ops.checked(rows.ids.values, shape[0], device)]
        return grad
    grad = tf.convert_to_tensor(grad, dtype_hint=tf.as_dtype(weight.dtype))
    if not grad.shape.is_compatible_with(shape):
        raise ValueError(f"The gradient has shape {grad.shape}, but {label(weight)} has {shape}.")
    return grad
