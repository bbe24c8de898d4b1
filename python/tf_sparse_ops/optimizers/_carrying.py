"""Moves an optimizer's state to another that trains other slices, or weights of other sizes.

Each slot is laid out in an array of its weight's shape. That array is changed as the weight was,
and the new optimizer's slots are cut out of it.
"""

from __future__ import annotations

import collections
import dataclasses
import warnings
from collections.abc import Sequence
from typing import TypeAlias

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from tf_sparse_ops import _backends
from tf_sparse_ops._backends.dtypes import to_reals, widen
from tf_sparse_ops._backends.views import View
from tf_sparse_ops._geometry.region import Region
from tf_sparse_ops._private import model_names, tf_names, versions
from tf_sparse_ops._private.aliases import AnyVariable, Optimizer
from tf_sparse_ops._private.keras_names import label
from tf_sparse_ops._variables import access
from tf_sparse_ops._variables.core import original_of, weight_of
from tf_sparse_ops.optimizers import _resetting
from tf_sparse_ops.optimizers._manifest import COPY, OPTIONAL, Manifest
from tf_sparse_ops.optimizers._nesting import nested
from tf_sparse_ops.optimizers._state import State

# An old weight, the new one in its place, and optionally the old position of each new row.
Replacement: TypeAlias = (
    tuple[AnyVariable, AnyVariable] | tuple[AnyVariable, AnyVariable, ArrayLike]
)


@dataclasses.dataclass
class _Part:
    """A weight or slice, with its slots and the value that each starts from, by their roles."""

    variable: AnyVariable
    slots: dict[str, keras.Variable]
    initial: dict[str, float]

    @property
    def region(self) -> Region:
        return access.place_of(original_of(self.variable)).region


class _Side:
    """The state of the innermost of some optimizers, ours or stock."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.scale: list[keras.Variable] = []
        copies: dict[str, AnyVariable] = {}
        for one in nested(optimizer):
            if "_plan" in vars(one):
                copies = one._plan.copies.storage
            if hasattr(one, "dynamic_scale"):
                self.scale = [one.dynamic_scale, one.step_counter]
            if versions.is_multi_optimizer(one):
                raise TypeError("Call carry_over on each optimizer of a MultiOptimizer.")
        self.optimizer = optimizer = nested(optimizer)[-1]
        self.state: State | None = vars(optimizer).get("_state")
        self.row_role = ((self.state and optimizer._row_slot()) or [None])[0]
        targets = self.state.targets if self.state else model_names.built_for(optimizer)
        initial = [one.initial for one in self.state.trained.values()] if self.state else []
        manifest = Manifest.of(optimizer.variables, targets, with_values=False)
        parts = {
            key: _Part(target, {}, initial[i] if initial else {})
            for i, (key, target) in enumerate(zip(manifest.parts, targets, strict=True))
        }
        self.counters: list[keras.Variable] = []
        for (key, role, _), variable in zip(manifest.keys, optimizer.variables, strict=True):
            if role == "learning_rate" or variable.name.endswith(OPTIONAL):
                continue
            if key is None:
                self.counters.append(variable)
            else:
                parts[key].slots[role] = variable
        self.by_weight: dict[str, list[_Part]] = collections.defaultdict(list)
        for part in parts.values():
            if (stored := copies.get(tf_names.unique_id(original_of(part.variable)))) is not None:
                part.slots[COPY] = stored
            self.by_weight[tf_names.unique_id(weight_of(part.variable))].append(part)

    @property
    def kind(self) -> tuple[object, ...]:
        """What must agree for the state to mean the same."""
        rule = next(
            cls.__name__.replace("AdamW", "Adam")
            for cls in type(self.optimizer).__mro__
            if cls.__module__.startswith(("keras.", "tf_sparse_ops."))
        )
        return rule, self.row_role, self.optimizer.gradient_accumulation_steps


@dataclasses.dataclass(frozen=True)
class _Change:
    """How the weight `old` became one of `shape`. `sources` lists old positions along `axis`."""

    old: AnyVariable
    shape: tuple[int, ...]
    sources: np.ndarray | None = None
    axis: int = 0

    @staticmethod
    def of(replacement: Replacement, axis: int) -> _Change:
        old, new, *rest = replacement
        rank = len(old.shape)
        if (
            len(new.shape) != rank
            or tf.as_dtype(old.dtype).is_complex != tf.as_dtype(new.dtype).is_complex
        ):
            raise ValueError(
                f"{label(new)} cannot replace {label(old)}: their shapes are {new.shape} and "
                f"{old.shape}, and their dtypes {new.dtype} and {old.dtype}."
            )
        if not rest:
            return _Change(old, tuple(new.shape))
        sources = np.asarray(rest[0])
        if not -rank <= axis < rank:
            raise ValueError(f"axis = {axis}, but {label(new)} has shape {new.shape}.")
        if (
            sources.shape != (new.shape[axis],)
            or sources.dtype.kind not in "iu"
            or np.any((sources < -1) | (sources >= old.shape[axis]))
        ):
            raise ValueError(
                f"The sources for {label(new)} must be {new.shape[axis]} integers from -1 to "
                f"{old.shape[axis] - 1}, but are {np.array2string(sources, threshold=8)}."
            )
        return _Change(old, tuple(new.shape), sources.astype(np.int64), axis % rank)

    def apply(self, array: tf.Tensor) -> tf.Tensor:
        """An array like the old weight, in the new shape. What is new holds zeros."""
        if self.sources is not None:
            widths = [[int(axis == self.axis), 0] for axis in range(len(self.shape))]
            array = tf.gather(tf.pad(array, widths), self.sources + 1, axis=self.axis)
        if tuple(array.shape) == self.shape:
            return array
        array = array[tuple(map(slice, self.shape))]
        return tf.pad(array, [[0, a - b] for a, b in zip(self.shape, array.shape, strict=True)])

    def move(
        self, olds: Sequence[_Part], values: Sequence[tf.Tensor], news: Sequence[_Part]
    ) -> list[tf.Tensor]:
        """From a tensor for each old part, one for each new part. It is zero where none covers."""
        whole = tf_names.scratch_variable(tf.zeros(self.old.shape, values[0].dtype))
        for part, value in zip(olds, values, strict=True):
            _backends.write(View(whole.handle, whole.dtype, part.region), value)
        array = self.apply(whole.read_value())
        return [_backends.backend_for().gather(array, part.region) for part in news]


def carry_over(new: Optimizer, old: Optimizer, replaced: Sequence[Replacement], axis: int) -> None:
    """See `Continues.carry_over`. `new` is built."""
    ours, theirs = _Side(new), _Side(old)
    if ours.kind != theirs.kind:
        raise ValueError(
            f"The state of {old.name} would mean something else to {new.name}. Their rule, slot "
            f"by row and accumulation steps are {theirs.kind} and {ours.kind}."
        )
    changes = {tf_names.unique_id(one[1]): _Change.of(one, axis) for one in replaced}
    for key, (part, *_) in ours.by_weight.items():
        weight = weight_of(part.variable)
        changes.setdefault(key, _Change(weight, tuple(weight.shape)))
    moves = [
        (change, theirs.by_weight[tf_names.unique_id(change.old)], ours.by_weight[key])
        for key, change in changes.items()
        if key in ours.by_weight and tf_names.unique_id(change.old) in theirs.by_weight
    ]
    _check(moves, ours, theirs)

    _reset_renewed(ours, theirs)
    values = [pair for move in moves for pair in _new_slots(*move, ours.row_role)]
    values += zip(ours.counters, map(tf.convert_to_tensor, theirs.counters), strict=True)
    values += zip(ours.scale, theirs.scale, strict=False)
    continued = {id(part) for _, _, news in moves for part in news}
    for part in (part for parts in ours.by_weight.values() for part in parts):
        if id(part) not in continued and "average" in part.slots:
            values.append((part.slots["average"], _fresh(part, "average")))
    for variable, value in values:
        variable.assign(value)
    for accumulator in ours.state.accumulators if ours.state else ():
        accumulator.relist()


_Move: TypeAlias = tuple[_Change, list[_Part], list[_Part]]


def _check(moves: Sequence[_Move], ours: _Side, theirs: _Side) -> None:
    new, old = ours.optimizer.name, theirs.optimizer.name
    if not moves:
        raise ValueError(
            f"{new} and {old} train no weight in common. Say which new weight replaces which old "
            "one, as in replaced=zip(old_model.weights, new_model.weights)."
        )
    if ours.state is None and ours.counters[0].numpy():
        raise ValueError(f"{new} is a stock optimizer that has taken steps. Use a new one.")
    for _, olds, news in moves:
        if absent := sorted(news[0].slots.keys() - olds[0].slots.keys() - {"average", COPY}):
            raise ValueError(f"{new} needs the slots {absent}, which {old} does not have.")
        for part in (*olds, *news):
            for role, slot in part.slots.items():
                fits = tuple(slot.shape)[: len(part.variable.shape)] == tuple(part.variable.shape)
                if not fits and role != ours.row_role:
                    raise ValueError(f"{slot.path} is not shaped like {label(part.variable)}.")
    moved = {id(part) for _, olds, news in moves for part in (*olds, *news)}
    left, fresh = (
        {
            (weight := weight_of(part.variable)).name: label(weight)
            for part, *_ in side.by_weight.values()
            if id(part) not in moved
        }
        for side in (theirs, ours)
    )
    for name in left.keys() & fresh.keys():
        warnings.warn(
            f"{fresh[name]} starts afresh, and the state of {left[name]} is dropped. If one "
            "replaces the other, list them in `replaced`.",
            stacklevel=4,
        )


def _reset_renewed(ours: _Side, theirs: _Side) -> None:
    """A table that both train keeps its list of renewed rows, for the new optimizer's next step."""
    for side, other in [(ours, theirs), (theirs, ours)]:
        shared = [one.keys for one in other.state.trained.values()] if other.state else []
        for one in side.state.trained.values() if side.state else ():
            if one.keys not in shared:
                _resetting.reset_renewed(one, side.optimizer)


def _fresh(part: _Part, role: str) -> tf.Tensor:
    slot = part.slots[role]
    if role in ("average", COPY):  # That of an element which never moved is the element.
        weights = tf.convert_to_tensor(original_of(part.variable))
        weights = weights if tuple(weights.shape) == tuple(slot.shape) else to_reals(weights)
        return tf.cast(widen(weights), slot.dtype)
    if role in part.initial:
        return tf.fill(slot.shape, tf.constant(part.initial[role], slot.dtype))
    return tf.convert_to_tensor(slot)


def _new_slots(
    change: _Change, olds: list[_Part], news: list[_Part], row_role: str | None
) -> list[tuple[keras.Variable, tf.Tensor]]:
    """Each slot of `news`, with its value."""
    known = change.move(olds, [tf.ones(part.variable.shape, tf.bool) for part in olds], news)
    results = []
    for role in news[0].slots:
        if role not in olds[0].slots:
            results += [(part.slots[role], _fresh(part, role)) for part in news]
            continue
        given = [_per_element(part, role, by_row=role == row_role) for part in olds]
        for part, covered, moved in zip(news, known, change.move(olds, given, news), strict=True):
            slot, mask, value = part.slots[role], covered, moved
            if role == row_role:  # Its numbers are never negative.
                across = list(range(1, covered.shape.rank))
                mask, value = tf.reduce_any(covered, across), tf.reduce_max(moved, across)
            elif moved.shape != slot.shape:
                mask, value = covered[..., None], to_reals(moved)
            results.append((slot, tf.where(mask, tf.cast(value, slot.dtype), _fresh(part, role))))
    return results


def _per_element(part: _Part, role: str, *, by_row: bool) -> tf.Tensor:
    """A slot, in the shape of its part."""
    slot, shape = tf.convert_to_tensor(part.slots[role]), tuple(part.variable.shape)
    if by_row:
        return tf.broadcast_to(tf.reshape(slot, [*shape[:1], *[1] * len(shape[1:])]), shape)
    return slot if tuple(slot.shape) == shape else tf.complex(slot[..., 0], slot[..., 1])
