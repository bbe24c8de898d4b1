"""Applies a variable's constraint to the rows that a sparse step touched."""

from __future__ import annotations

from typing import Any

import keras
import tensorflow as tf

from tf_sparse_ops._backends import id_ops, id_padding
from tf_sparse_ops._backends.updates import Rows
from tf_sparse_ops._backends.views import View
from tf_sparse_ops._geometry.region import NEW_AXIS, move_axis, reshape, sizes_of
from tf_sparse_ops._private import xla_names

_IGNORE_ROWS_OF_ZEROS = (
    keras.constraints.MaxNorm,
    keras.constraints.MinMaxNorm,
    keras.constraints.NonNeg,
    keras.constraints.UnitNorm,
)


def spans(constraint: Any, axis: int, rank: int) -> bool:
    """Whether a Keras norm constraint ties together the positions along `axis`."""
    axes = tf.nest.flatten(getattr(constraint, "axis", []))
    return any(other is None or other % rank == axis for other in axes)


def apply_to_rows(constraint: Any, target: View, rows: Rows) -> None:
    """Constrains the part of `target` that `rows` are for, shown with the parent's axes."""
    view, region = rows.within(target), target.region
    values, axis = view.read(), rows.axis
    kind = region.axes[axis]
    has_parents_axes = (
        region.is_box and (kind >= 0 or region.axes.count(kind) == 1) and kind != NEW_AXIS
    )
    if has_parents_axes:
        axis = kind if kind >= 0 else region.index_axes[0]
        sizes = region.op_shape()
        sizes[region.op_axes.index(kind if kind >= 0 else None)] = sizes_of(rows.ids)[0]
        moves = (region.position, region.index_axes[0]) if region.index_axes else (0, 0)
        values = move_axis(reshape(values, sizes), *moves)

    def constrain(values: tf.Tensor) -> tf.Tensor:
        if xla_names.in_xla() and rows.padded and type(constraint) not in _IGNORE_ROWS_OF_ZEROS:
            inside = (rows.ids >= 0) & (rows.ids < region.shape[rows.axis])
            return _without_padding(constraint, values, inside, axis)
        return constraint(values)

    if spans(constraint, axis, values.shape.rank):  # A repeated row must count once towards a norm.
        first = id_ops.along(id_ops.is_first(rows.ids), axis, values.shape.rank)
        values = constrain(tf.where(first, values, tf.zeros_like(values)))
        values = id_ops.gather_along(values, id_ops.first_positions(rows.ids), axis)
    else:
        values = constrain(values)
    if has_parents_axes:
        values = reshape(move_axis(values, *moves[::-1]), view.shape)
    view.write(values, settled=True)


def _without_padding(constraint: Any, values: tf.Tensor, real: tf.Tensor, axis: int) -> tf.Tensor:
    """Shows `constraint` only the `real` entries of `axis`. The others come back arbitrary."""
    room, ones = tf.size(real), tf.cast(real, tf.int32)
    places = tf.cumsum(ones, exclusive=True)
    order = tf.math.unsorted_segment_sum(tf.range(room) * ones, places, room)
    packed = id_ops.gather_along(values, order, axis)
    packed = id_padding.on_first(tf.reduce_sum(ones), constraint, packed, axis)
    return id_ops.gather_along(packed, places, axis)
