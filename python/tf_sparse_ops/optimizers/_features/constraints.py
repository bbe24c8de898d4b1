"""Applies a variable's constraint to all of it, or to the rows that a sparse step touched."""

from __future__ import annotations

import keras
import tensorflow as tf

from tf_sparse_ops import _backends
from tf_sparse_ops._backends import id_ops, id_padding
from tf_sparse_ops._backends.arrays import gather_along, move_axis
from tf_sparse_ops._backends.views import Ids, View
from tf_sparse_ops._geometry.region import NEW_AXIS
from tf_sparse_ops._geometry.sizes import along, reshape, sizes_of
from tf_sparse_ops._private.aliases import Transform
from tf_sparse_ops._variables import access
from tf_sparse_ops._variables.core import SliceCore, moving_of, weight_of
from tf_sparse_ops.optimizers._step.inputs import Input
from tf_sparse_ops.optimizers._step.step import Feature, Step

_IGNORE_ROWS_OF_ZEROS = (
    keras.constraints.MaxNorm,
    keras.constraints.MinMaxNorm,
    keras.constraints.NonNeg,
    keras.constraints.UnitNorm,
)


class Constraints(Feature):
    """A fixed slice is constrained whole, and so is a variable whose rows the constraint ties."""

    def after_write(self, step: Step, one: Input) -> None:
        variable, ids, by = one.trained.variable, one.gradient.ids, one.trained.owners
        if variable.constraint is None:
            return
        if ids is not None and not moving_of(one.variable):
            is_tied = _spans(variable.constraint, ids.axis, len(variable.shape))
            if is_tied or isinstance(variable, SliceCore):
                ids, by = None, []  # The step has not done the deferred work of the other rows.
        view = access.for_writing(variable, ids, by=by)
        if ids is None:
            _backends.write(view, variable.constraint(_backends.read(view)), repeats_agree=True)
        else:
            _apply_at(ids, weight_of(variable).constraint, view)


def _spans(constraint: Transform, axis: int, rank: int) -> bool:
    """Whether a Keras norm constraint ties together the positions along `axis`."""
    axes = tf.nest.flatten(getattr(constraint, "axis", []))
    return any(other is None or other % rank == axis for other in axes)


def _apply_at(ids: Ids, constraint: Transform, target: View) -> None:
    """The constraint is shown the values with the parent's axes."""
    view, region = target.at(ids), target.region
    values, axis = _backends.read(view), ids.axis
    kind = region.axes[axis]
    has_parents_axes = (
        region.is_box and (kind >= 0 or region.axes.count(kind) == 1) and kind != NEW_AXIS
    )
    if has_parents_axes:
        axis = kind if kind >= 0 else region.index_axes[0]
        sizes = region.op_shape()
        sizes[region.op_axes.index(kind if kind >= 0 else None)] = sizes_of(ids.values)[0]
        moves = (region.position, region.index_axes[0]) if region.index_axes else (0, 0)
        values = move_axis(reshape(values, sizes), *moves)

    def constrain(values: tf.Tensor) -> tf.Tensor:
        if ids.skips_bad_ids and type(constraint) not in _IGNORE_ROWS_OF_ZEROS:
            inside = (ids.values >= 0) & (ids.values < region.shape[ids.axis])
            return id_padding.without_padding(constraint, values, inside, axis)
        return constraint(values)

    if _spans(
        constraint, axis, values.shape.rank
    ):  # A repeated row must count once towards a norm.
        first = along(id_ops.is_first(ids.values), axis, values.shape.rank)
        values = constrain(tf.where(first, values, tf.zeros_like(values)))
        values = gather_along(values, id_ops.first_positions(ids.values), axis)
    else:
        values = constrain(values)
    if has_parents_axes:
        values = reshape(move_axis(values, *moves[::-1]), view.shape)
    _backends.write(view, values, repeats_agree=True)
