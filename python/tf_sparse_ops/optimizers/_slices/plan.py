"""Which slices of which weights a `SliceOptimizer` trains, for Keras 3 and tf_keras alike."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_sparse_ops._backends.dtypes import is_trainable
from tf_sparse_ops._geometry.overlaps import RegionIndex
from tf_sparse_ops._geometry.region import Region
from tf_sparse_ops._gradients import stand_ins, terms
from tf_sparse_ops._private import tf_names
from tf_sparse_ops._private.aliases import AnyVariable, TapeGradient
from tf_sparse_ops._private.keras_names import label
from tf_sparse_ops._tables.table import keys_of
from tf_sparse_ops._variables.core import moving_of, weight_of
from tf_sparse_ops._variables.pairing import Weight, pair
from tf_sparse_ops._variables.selections import Selection
from tf_sparse_ops._variables.sharded import ShardedSlice
from tf_sparse_ops._variables.slice_variable import SliceVariable
from tf_sparse_ops.optimizers._features import table_costs
from tf_sparse_ops.optimizers._slices.float32 import Copies, MakeVariable, needs_copy

QUANTIZE_LAST = (
    "Train a model that is not quantized. To serve it, load the delta into the float or bfloat16 "
    "base, and then call quantize. Only the tables of our layers take a delta in int8. See "
    '"Quantized models" in docs/fine-tuning.md.'
)
# The gradients of what is trained, what that is, and ops that raise for a bad gradient.
Cut = tuple[list[TapeGradient | None], list[AnyVariable], list[tf.Tensor]]

# Each live weight that a plan has been built to train slices of, by its `id`.
_SLICED: weakref.WeakValueDictionary[int, AnyVariable] = weakref.WeakValueDictionary()


def was_sliced(weight: AnyVariable) -> bool:
    """Whether a `SliceOptimizer`, which may be gone by now, was built for slices of `weight`."""
    return id(weight) in _SLICED


@dataclasses.dataclass
class Plan:
    """What is trained. Neither Keras nor TensorFlow tracks what is in here.

    Attributes:
        slices: Until `build`, those that came from a config are still dicts.
        others: Whether to "train" or "freeze" the weights that have no slice.
        saved_weights: The weights that such a config lists.
        weights: What `build` was given.
        trained: The slices and whole weights that are trained.
        copies: The float32 copies of some of those.
        by_weight: The slices of each weight, by the weight's `unique_id`.
    """

    slices: list[Any]
    others: str
    saved_weights: list[Weight] = dataclasses.field(default_factory=list)
    weights: list[AnyVariable] = dataclasses.field(default_factory=list)
    trained: list[AnyVariable] = dataclasses.field(default_factory=list)
    copies: Copies = dataclasses.field(default_factory=Copies)
    by_weight: dict[str, list[SliceVariable]] = dataclasses.field(default_factory=dict)

    @staticmethod
    def of(slices: Sequence[Any], others: str) -> Plan:
        """Checks the arguments of a `SliceOptimizer`."""
        if others not in ("train", "freeze"):
            raise ValueError(f'others = {others!r}, but it must be "train" or "freeze".')
        given = [slices] if isinstance(slices, SliceVariable | ShardedSlice) else slices
        parts = [p for s in given for p in (s.variables if isinstance(s, ShardedSlice) else [s])]
        if others == "freeze" and not parts:
            raise ValueError('slices is empty, so with others="freeze" nothing would be trained.')
        for i, part in enumerate(parts):
            if not isinstance(part, SliceVariable | dict):
                raise TypeError(f"slices[{i}] must be a SliceVariable, but is {part!r}.")
        plan = Plan(parts, others)
        if not any(isinstance(part, dict) for part in parts):
            plan._group()
        return plan

    def _group(self) -> None:
        groups: dict[str, list[SliceVariable]] = {}
        for part in self.slices:
            groups.setdefault(tf_names.unique_id(weight_of(part)), []).append(part)
        for group in groups.values():
            if shared := overlap(group):
                raise ValueError(
                    f"{group[shared[0]]!r} and {group[shared[1]]!r} overlap, or may as they move, "
                    "so some elements would be updated twice. Use slices that share no element."
                )
        self.by_weight = groups

    def parts(self, weight: AnyVariable) -> list[Any]:
        """What is trained of `weight`: its slices, itself, or nothing."""
        whole = self.others == "train" or isinstance(weight, SliceVariable)
        return self.by_weight.get(tf_names.unique_id(weight), [weight] * whole)

    def revived(self, weights: Sequence[AnyVariable]) -> Plan:
        """Makes the slices that came from a config, among the trainable `weights`."""
        if any(isinstance(part, dict) for part in self.slices):
            self.slices = _revive(self.slices, self.saved_weights, list(weights))
            self._group()
        return self

    def for_weights(self, weights: Sequence[AnyVariable]) -> Plan:
        """The plan once the trainable `weights` are known."""
        plan = dataclasses.replace(self.revived(weights), weights=list(weights))
        known = set(map(tf_names.unique_id, weights))
        for uid, (part, *_) in plan.by_weight.items():
            if uid not in known:
                raise ValueError(
                    f"{part.name} is a slice of {label(weight_of(part))}, which the model does not "
                    f"train. {how_to_train(weight_of(part))}"
                )
        for weight in weights:
            if keys_of(weight) is not None and not plan.parts(weight):
                raise ValueError(
                    f"{label(weight)} would get no update, but its layer would go on admitting and "
                    "evicting keys. Set that layer's trainable to False."
                )
        plan.trained = [part for weight in weights for part in plan.parts(weight)]
        _SLICED.update({id(w): w for w in weights if tf_names.unique_id(w) in plan.by_weight})
        return plan

    def make_copies(self, make: MakeVariable, is_ours: Callable[[AnyVariable], bool]) -> None:
        """Makes `copies`. `is_ours` tells whether one of our optimizers trains a part."""
        needed = [p for p in self.trained if needs_copy(p, rounds_stochastically=is_ours(p))]
        self.copies = Copies(needed, make)

    @property
    def shown(self) -> list[AnyVariable]:
        """What the inner optimizer is built for."""
        return list(map(self.copies.of, self.trained))

    def cut(self, grads: Sequence[TapeGradient | None], weights: Sequence[AnyVariable]) -> Cut:
        """Takes gradients for whole weights."""
        parts: list[TapeGradient | None] = []
        variables: list[AnyVariable] = []
        checks: list[tf.Tensor] = []
        for given, weight in zip(grads, weights, strict=True):
            own = self.parts(weight)
            variables += own
            if given is None or not own or own[0] is weight:
                parts += [given] * len(own)
                continue
            grad = _checked(given, weight, own[0].device, checks)
            table_costs.check(weight, grad, is_sliced=True)
            parts += [part._cut(grad, len(own)) for part in own]
        # A stock optimizer would apply its weight decay even if computing a gradient raises.
        checks += [part for part in parts if isinstance(part, tf.Tensor)]
        return parts, variables, checks


def how_to_train(weight: AnyVariable) -> str:
    """What a user must do so that a model comes to train `weight`."""
    if not is_trainable(weight.dtype):
        dtype = tf.as_dtype(weight.dtype).name
        return f"It has dtype {dtype}, which no optimizer can train. {QUANTIZE_LAST}"
    if not tf_names.stored(weight).trainable:
        return "Its layer made it as not trainable, so it gets no gradient. Leave it out."
    return "Set `trainable` to True on that weight and on its layer; only the slice will change."


def overlap(group: list[SliceVariable]) -> tuple[int, int] | None:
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
    live = [Weight(label(weight), weight.shape) for weight in weights]
    now_at = pair(saved, live)

    def revive(config: dict[str, Any]) -> SliceVariable:
        region, position = Region.from_config(config["region"]), config["position"]
        if saved and position is not None:
            found = now_at.get(position)
        else:  # It was saved before its first step, or in format 1, which goes by position last.
            found = pair([Weight(config["path"], region.parent_shape)], live).get(0, position)
        if found is None or found >= len(live) or live[found].shape != region.parent_shape:
            raise ValueError(
                f"The saved optimizer trains a slice of {config['path']}, of shape "
                f"{region.parent_shape}, which is not among the trainable weights. Load with "
                "compile=False and compile anew."
            )
        selection = Selection(region, sparse_gradient=config.get("sparse_gradient", False))
        return SliceVariable(weights[found], selection, name=config["name"])

    return [revive(config) if isinstance(config, dict) else config for config in configs]


def _checked(
    grad: TapeGradient, weight: AnyVariable, device: str, checks: list[tf.Tensor]
) -> TapeGradient:
    """`grad`, for a whole weight. Adds to `checks` the ops that raise if it does not fit."""
    shape = tuple(weight.shape)
    if isinstance(grad, tf.IndexedSlices):
        if terms.is_dense(grad):
            return grad
        checks += stand_ins.sparse_form(grad, shape).checks(shape, device)
        return grad
    grad = tf.convert_to_tensor(grad, dtype_hint=tf.as_dtype(weight.dtype))
    if not grad.shape.is_compatible_with(shape):
        raise ValueError(f"The gradient has shape {grad.shape}, but {label(weight)} has {shape}.")
    return grad
