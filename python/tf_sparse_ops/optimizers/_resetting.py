"""Gives rows the state of rows that were never trained."""

from __future__ import annotations

import functools

import tensorflow as tf

from tf_sparse_ops import _backends
from tf_sparse_ops._backends import id_ops, id_padding
from tf_sparse_ops._backends.dtypes import widen
from tf_sparse_ops._backends.views import Ids
from tf_sparse_ops._private.aliases import Optimizer, Value
from tf_sparse_ops._private.keras_names import label
from tf_sparse_ops._variables import pending, replicas
from tf_sparse_ops.optimizers._state import Trained


def reset_rows(one: Trained, given: Value) -> None:
    """Checks a user's ids, and resets those rows."""
    if not one.variable.shape:
        raise ValueError(f"{label(one.variable)} is a scalar, so it has no rows.")
    ids = tf.reshape(id_ops.as_ids(given, "ids"), [-1])
    ids = id_ops.checked(ids, one.variable.shape[0])
    ids = id_padding.pad_ids(ids).ids if id_padding.is_needed(ids) else ids
    _reset(one, Ids(ids, skips_bad_ids=True))


def reset_renewed(one: Trained, optimizer: Optimizer, *, release: Value = False) -> None:
    """Resets the rows that have got a new key, if the variable has keys that `optimizer` owns."""
    if one.keys is not None and one.keys.ownership.owner() is optimizer:
        one.keys.take_renewed(functools.partial(_renew, one), release=release)


def _renew(one: Trained, ids: Ids) -> None:
    # The lookup that wrote them may have been traced before anyone listened.
    pending.before_write(one.variable, replicas.view(one.variable).at(ids).region)
    _reset(one, ids)


def _reset(one: Trained, ids: Ids) -> None:
    if one.table is not None:
        one.table.make_current(ids)
    for replica in replicas.each(one.variable):
        for name, slot in one.slots.items():
            if name == "average":  # That of a row which never moved is the row.
                rows = replicas.view(one.variable, replica).as_reals().at(ids)
                values = widen(_backends.read(rows))
            else:
                shape = [tf.size(ids.values), *slot.shape[1:]]
                values = tf.fill(shape, tf.constant(one.initial[name], slot.dtype))
            _backends.write(replicas.view(slot, replica).at(ids), values, repeats_agree=True)
        if one.accumulator is not None and one.axis == 0:
            one.accumulator.forget(ids, replica)
