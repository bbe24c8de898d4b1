"""Applies a variable's constraint to the rows that a sparse step touched."""

from __future__ import annotations

from typing import Any

import keras
import tensorflow as tf

from tf_sparse_ops import _ids, _internals, _padding
from tf_sparse_ops._apply import Rows
from tf_sparse_ops._ops import View

_IGNORE_ROWS_OF_ZEROS = (
    keras.constraints.MaxNorm,
    keras.constraints.MinMaxNorm,
    keras.constraints.NonNeg,
    keras.constraints.UnitNorm,
)


def spans(constraint: Any, rows: Rows) -> bool:
    """Whether a Keras norm constraint ties the touched rows to the others."""
    axes = tf.nest.flatten(getattr(constraint, "axis", []))
    return any(axis is None or axis % rows.values.shape.rank == rows.axis for axis in axes)


def apply_to_rows(constraint: Any, view: View, rows: Rows) -> None:
    """Constrains `view`, which is the part of a variable that `rows` are for."""

    def constrain(values: tf.Tensor) -> tf.Tensor:
        if _internals.in_xla() and rows.padded and type(constraint) not in _IGNORE_ROWS_OF_ZEROS:
            return _without_padding(constraint, values, view.region.keys() >= 0, rows.axis)
        return constraint(values)

    values = view.read()
    if spans(constraint, rows):  # A repeated row must count once towards a norm.
        first = _ids.along(_ids.is_first(rows.ids), rows.axis, values.shape.rank)
        values = constrain(tf.where(first, values, tf.zeros_like(values)))
        values = _ids.gather_along(values, _ids.first_positions(rows.ids), rows.axis)
    else:
        values = constrain(values)
    view.write(values, settled=True)


def _without_padding(constraint: Any, values: tf.Tensor, real: tf.Tensor, axis: int) -> tf.Tensor:
    """Shows `constraint` only the `real` entries of `axis`. The others come back arbitrary."""
    room, ones = tf.size(real), tf.cast(real, tf.int32)
    places = tf.cumsum(ones, exclusive=True)
    order = tf.math.unsorted_segment_sum(tf.range(room) * ones, places, room)
    packed = _ids.gather_along(values, order, axis)
    packed = _padding.on_first(tf.reduce_sum(ones), constraint, packed, axis)
    return _ids.gather_along(packed, places, axis)
