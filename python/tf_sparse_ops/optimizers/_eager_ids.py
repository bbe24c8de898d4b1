"""Lets a step that makes its slice from each batch train eagerly as it would in a `tf.function`.

There, `SliceVariable(table, indices=batch)` is a moving index set. Eagerly the ids are known, so it
is a fixed slice, and only the second batch shows that they move.
"""

from __future__ import annotations

from collections.abc import Callable

import tensorflow as tf

from tf_sparse_ops import _backends
from tf_sparse_ops._geometry.region import Region
from tf_sparse_ops._private import tf_names
from tf_sparse_ops._private.aliases import AnyVariable, Optimizer
from tf_sparse_ops._variables import access
from tf_sparse_ops._variables.core import SliceCore, moving_of
from tf_sparse_ops._variables.selections import Moving, Selection
from tf_sparse_ops._variables.slice_variable import SliceVariable
from tf_sparse_ops.optimizers._preparation import key_of
from tf_sparse_ops.optimizers._state import State

Rebuild = Callable[[list[AnyVariable]], None]


def known_form(
    variable: AnyVariable, optimizer: Optimizer, state: State, rebuild: Rebuild
) -> AnyVariable:
    """`variable`, or for a new slice at an eager tensor of ids, one that `state` is kept for."""
    if not (_tensor_ids(variable) or moving_of(variable)) or key_of(variable) in state.trained:
        return variable
    earlier = [v for v in state.targets if _tensor_ids(v) and v.parent is variable.parent]
    for other in earlier:
        if other._digest == variable._digest:
            return other
    if len(earlier) == 1 and not state.was_traced:
        _let_move(earlier[0], optimizer, state, rebuild)
    return variable if moving_of(variable) else _as_moving(variable)


def moving_if_known(variable: AnyVariable, state: State) -> AnyVariable:
    """For the first step after a load, whose state tells that the ids of `variable` move."""
    is_new = _tensor_ids(variable) and key_of(variable) not in state.trained
    return _as_moving(variable) if is_new and key_of(variable.parent) in state.trained else variable


def _tensor_ids(variable: AnyVariable) -> Moving | None:
    return variable._selection.tensor_ids if isinstance(variable, SliceCore) else None


def _as_moving(fixed: SliceCore) -> SliceVariable:
    """The moving set that the arguments of `fixed` would have made in a `tf.function`."""
    parent = fixed.parent
    base = parent._region if isinstance(parent, SliceCore) else Region.whole(tuple(parent.shape))
    return SliceVariable(parent, Selection(base, _tensor_ids(fixed)), name=fixed._name)


def _let_move(fixed: SliceCore, optimizer: Optimizer, state: State, rebuild: Rebuild) -> None:
    """Builds anew with state for the parent of `fixed`, and carries all state over."""
    moving, ids, old_slots = (
        _as_moving(fixed),
        _tensor_ids(fixed),
        state.trained[key_of(fixed)].slots,
    )
    assert ids is not None
    with tf_names.creation_scope():
        values = [tf.convert_to_tensor(v) for v in optimizer.variables[state.first_slot :]]
        rebuild([moving if variable is fixed else variable for variable in state.listed])
        trained = state.trained[key_of(moving)]
        own = {id(slot) for slot in trained.slots.values()}
        for variable, value in zip(optimizer.variables[state.first_slot :], values, strict=True):
            if id(variable) not in own and variable.shape == value.shape:
                variable.assign(value)
        if "average" in trained.slots:  # That of a row which never moved is the row.
            weights = _backends.read(access.for_reading(trained.variable).as_reals())
            trained.slots["average"].assign(weights)
        for name, slot in trained.slots.items():
            SliceVariable(slot, indices=ids.source, axis=ids.axis).assign(old_slots[name])
        if trained.accumulator is not None:
            trained.accumulator.relist()
