"""Moves an optimizer's state to another that trains other slices, or weights of other sizes.

Each slot is laid out in an array of its weight's shape. That array is changed as the weight was,
and the new optimizer's slots are cut out of it.
"""

from __future__ import annotations

import collections
import dataclasses
import itertools
import warnings
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from tf_sparse_ops import _backends
from tf_sparse_ops._backends.dtypes import to_reals
from tf_sparse_ops._backends.views import View
from tf_sparse_ops._private import model_names, tf_names, versions
from tf_sparse_ops._private.aliases import AnyVariable, Optimizer
from tf_sparse_ops._private.keras_names import label
from tf_sparse_ops._variables import access
from tf_sparse_ops._variables.core import original_of, weight_of
from tf_sparse_ops.optimizers._nesting import nested, plan_of
from tf_sparse_ops.optimizers._saving.manifest import OPTIONAL, Manifest
from tf_sparse_ops.optimizers._slices.float32 import COPY
from tf_sparse_ops.optimizers._step.trained import Slot, Trained

# An old weight, the new one in its place, and optionally the old position of each new row.
Replacement: TypeAlias = (
    tuple[AnyVariable, AnyVariable] | tuple[AnyVariable, AnyVariable, ArrayLike]
)


class Side:
    """The state of an optimizer, ours or stock, as it is when this object is made.

    Attributes:
        optimizer: The innermost optimizer.
        features: Its features. A stock one has none.
        counters: Its variables that belong to no weight, and then those of a loss scale.
        by_weight: Each slice or whole weight with its slots, by the id of the weight.
    """

    def __init__(self, outer: Optimizer) -> None:
        *wrappers, optimizer = nested(outer)
        if any(map(versions.is_multi_optimizer, wrappers)):
            raise TypeError("Call carry_over on each optimizer of a MultiOptimizer.")
        state = vars(optimizer).get("_state")
        self.optimizer, self.features = optimizer, state.features if state else []
        targets = model_names.built_for(optimizer)
        manifest = Manifest.of(optimizer.variables, targets, with_values=False)
        self.trained = list(state.trained.values() if state else map(Trained, targets))
        parts = dict(zip(manifest.parts, self.trained, strict=True))
        self.counters: list[keras.Variable] = []
        for (part, role, _), variable in zip(manifest.labels, optimizer.variables, strict=True):
            if part is None and role != "learning_rate" and not variable.name.endswith(OPTIONAL):
                self.counters.append(variable)
            elif part is not None and not state:  # A new stock optimizer's slots are still fresh.
                parts[part].slots[role] = Slot(variable, None if role == "average" else variable)
        for one in wrappers:
            if hasattr(one, "dynamic_scale"):
                self.counters += [one.dynamic_scale, one.step_counter]
        copies = next((plan.copies.storage for plan in map(plan_of, wrappers) if plan), {})
        self.by_weight: dict[str, list[Trained]] = collections.defaultdict(list)
        for one in self.trained:
            original = original_of(one.variable)
            copy = copies.get(tf_names.unique_id(original))
            slots = one.slots | ({} if copy is None else {COPY: Slot(copy, None)})
            self.by_weight[_weight_id(one)].append(Trained(original, slots=slots))

    @property
    def kind(self) -> tuple[object, ...]:
        """What must agree for the state to mean the same."""
        rule = next(
            cls.__name__.replace("AdamW", "Adam")
            for cls in type(self.optimizer).__mro__
            if cls.__module__.startswith(("keras.", "tf_sparse_ops."))
        )
        by_row = next(iter(self.optimizer._row_slots()), None) if self.features else None
        return rule, by_row, self.optimizer.gradient_accumulation_steps


def _weight_id(one: Trained) -> str:
    return tf_names.unique_id(weight_of(one.variable))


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
        self, olds: Sequence[Trained], values: Sequence[tf.Tensor], news: Sequence[Trained]
    ) -> list[tf.Tensor]:
        """From a tensor for each old part, one for each new part. It is zero where none covers."""
        whole = tf_names.scratch_variable(tf.zeros(self.old.shape, values[0].dtype))
        for one, value in zip(olds, values, strict=True):
            region = access.place_of(one.variable).region
            _backends.write(View(whole.handle, whole.dtype, region), value)
        array, backend = self.apply(whole.read_value()), _backends.backend_for()
        return [backend.gather(array, access.place_of(one.variable).region) for one in news]


_Move: TypeAlias = tuple[_Change, list[Trained], list[Trained]]


def carry_over(new: Side, old: Side, replaced: Sequence[Replacement] = (), axis: int = 0) -> None:
    """See `Continues.carry_over`."""
    if new.kind != old.kind:
        raise ValueError(
            f"The state of {old.optimizer.name} would mean something else to {new.optimizer.name}. "
            f"Their rule, slot by row and accumulation steps are {old.kind} and {new.kind}."
        )
    changes = {tf_names.unique_id(one[1]): _Change.of(one, axis) for one in replaced}
    moves: dict[str, _Move] = {}
    for uid, news in new.by_weight.items():
        weight = weight_of(news[0].variable)
        change = changes.get(uid, _Change(weight, tuple(weight.shape)))
        if olds := old.by_weight.get(tf_names.unique_id(change.old)):
            moves[uid] = change, olds, news
    _check(moves, new, old)

    # The deferred work of a weight that both train is left to the new optimizer's next step.
    for side, other in [(new, old), (old, new)]:
        for one, feature in itertools.product(side.trained, side.features):
            if _weight_id(one) not in other.by_weight:
                feature.finish(one, ends_training=False)
    values = [pair for move in moves.values() for pair in _new_slots(*move)]
    values += zip(new.counters, map(tf.convert_to_tensor, old.counters), strict=False)
    for one in (one for uid, news in new.by_weight.items() if uid not in moves for one in news):
        values += [(s.variable, _fresh(one, s)) for s in one.slots.values() if s.initial is None]
    for variable, value in values:
        variable.assign(value)
    is_rebuilt = new.optimizer is old.optimizer
    for i, feature in enumerate(new.features):
        feature.restored(old.features[i] if is_rebuilt else None)


def _check(moves: dict[str, _Move], ours: Side, theirs: Side) -> None:
    new, old = ours.optimizer.name, theirs.optimizer.name
    if not moves:
        raise ValueError(
            f"{new} and {old} train no weight in common. Say which new weight replaces which old "
            "one, as in replaced=zip(old_model.weights, new_model.weights)."
        )
    if not ours.features and ours.counters[0].numpy():
        raise ValueError(f"{new} is a stock optimizer that has taken steps. Use a new one.")
    for _, olds, news in moves.values():
        needed = {name for name, slot in news[0].slots.items() if slot.initial is not None}
        if absent := sorted(needed - olds[0].slots.keys()):
            raise ValueError(f"{new} needs the slots {absent}, which {old} does not have.")
        for one in (*olds, *news):
            shape = tuple(one.variable.shape)
            for slot in one.slots.values():
                if not slot.by_row and tuple(slot.variable.shape)[: len(shape)] != shape:
                    raise ValueError(
                        f"{slot.variable.path} is not shaped like {label(one.variable)}."
                    )
    moved = {id(parts) for move in moves.values() for parts in move[1:]}
    left, fresh = (
        {
            (weight := weight_of(parts[0].variable)).name: label(weight)
            for parts in side.by_weight.values()
            if id(parts) not in moved
        }
        for side in (theirs, ours)
    )
    for name in left.keys() & fresh.keys():
        warnings.warn(
            f"The new {fresh[name]} starts afresh, and the state of the old {left[name]} is "
            "dropped. If one replaces the other, list them in `replaced`.",
            stacklevel=4,
        )


def _fresh(one: Trained, slot: Slot) -> tf.Tensor:
    weights = tf.convert_to_tensor(one.variable)
    return slot.fresh(weights if weights.shape == slot.variable.shape else to_reals(weights))


def _new_slots(
    change: _Change, olds: list[Trained], news: list[Trained]
) -> Iterator[tuple[keras.Variable, tf.Tensor]]:
    """Each slot of `news`, with its value."""
    known = change.move(olds, [tf.ones(one.variable.shape, tf.bool) for one in olds], news)
    for name in news[0].slots:
        if name not in olds[0].slots:
            yield from ((one.slot(name), _fresh(one, one.slots[name])) for one in news)
            continue
        given = [_per_element(one, one.slots[name]) for one in olds]
        for one, covered, moved in zip(news, known, change.move(olds, given, news), strict=True):
            slot, mask, value = one.slots[name], covered, moved
            if slot.by_row:  # Of old rows that meet in a new one, the largest number stays.
                across = list(range(1, covered.shape.rank))
                mask = tf.reduce_any(covered, across)
                value = tf.reduce_max(tf.where(covered, moved, moved.dtype.min), across)
            elif moved.shape != slot.variable.shape:
                mask, value = covered[..., None], to_reals(moved)
            fresh = _fresh(one, slot)
            yield slot.variable, tf.where(mask, tf.cast(value, fresh.dtype), fresh)


def _per_element(one: Trained, slot: Slot) -> tf.Tensor:
    """A slot, in the shape of its variable."""
    values, shape = tf.convert_to_tensor(slot.variable), tuple(one.variable.shape)
    if slot.by_row:
        return tf.broadcast_to(tf.reshape(values, [*shape[:1], *[1] * len(shape[1:])]), shape)
    return values if tuple(values.shape) == shape else tf.complex(values[..., 0], values[..., 1])
