"""Gives rows the state of rows that were never trained."""

from __future__ import annotations

import functools

import tensorflow as tf

from tf_sparse_ops import _backends
from tf_sparse_ops._backends import id_ops, id_padding
from tf_sparse_ops._backends.dtypes import widen
from tf_sparse_ops._backends.views import Ids
from tf_sparse_ops._private.aliases import AnyVariable, Optimizer, Value
from tf_sparse_ops._private.keras_names import label
from tf_sparse_ops._variables import access, replicas
from tf_sparse_ops._variables.core import moving_of
from tf_sparse_ops.optimizers._state import Trained


def rows_of(variable: AnyVariable, given: Value) -> Ids:
    """Checks a user's positions along the first axis, and finds them in the optimizer's state."""
    if not variable.shape:
        raise ValueError(f"{label(variable)} is a scalar, so it has no rows.")
    ids, moving = tf.reshape(id_ops.as_ids(given, "ids"), [-1]), moving_of(variable)
    if moving is None:
        return Ids(id_ops.checked(ids, variable.shape[0]))
    if moving.axis != 0:
        raise ValueError(
            f"{variable.name} has moving indices on axis {moving.axis}, so a row of it is only a "
            "part of a row of its parent. To reset whole rows, pass its parent."
        )
    size = variable.parent.shape[0]
    return Ids(id_ops.checked(tf.reshape(tf.gather(moving.ids(size), ids), [-1]), size))


def reset_renewed(one: Trained, optimizer: Optimizer, *, release: Value = False) -> None:
    """Resets the rows that have got a new key, if the variable has keys that `optimizer` owns."""
    if one.keys is not None and one.keys.ownership.owner() is optimizer:
        one.keys.take_renewed(functools.partial(reset, one), release=release)


def reset(one: Trained, ids: Ids) -> None:
    """Resets some rows. Ids that are out of range stand for nothing."""
    values = id_padding.pad_ids(ids.values).ids if id_padding.is_needed(ids.values) else ids.values
    ids, own = Ids(values, skips_bad_ids=True), [one.average and one.average.clock]
    for replica in replicas.each(one.variable):
        weights = access.for_reading(one.variable, ids, replica=replica).as_reals().at(ids)
        for name, slot in one.slots.items():
            if name == "average":  # The average of a row that never moved is the row itself.
                fresh = widen(_backends.read(weights))
            else:
                shape = [tf.size(values), *slot.shape[1:]]
                fresh = tf.fill(shape, tf.constant(one.initial[name], slot.dtype))
            access.write(slot, fresh, ids, replica=replica, by=[*own, one.table])
        if one.accumulator is not None and one.axis == 0:
            one.accumulator.forget(ids, replica)
