"""Turns each kind of scatter into a view and the values to write to it."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable

import tensorflow as tf

from tf_sparse_ops import _backends
from tf_sparse_ops._backends import id_checks, id_ops, id_padding, shape_checks
from tf_sparse_ops._backends.arrays import move_axis
from tf_sparse_ops._backends.views import View
from tf_sparse_ops._geometry.sizes import count_up, reshape
from tf_sparse_ops._gradients.forms import Rows
from tf_sparse_ops._private.aliases import Value

Write = tuple[View, tf.Tensor]


def places_of(view: View) -> tf.Tensor:
    """The flat position of each element of `view`."""
    region = view.region
    places = reshape(count_up(math.prod(region.op_shape())), region.shape)
    return id_padding.trim(places, region)


def at_places(view: View, places: tf.Tensor, values: Value) -> Write:
    """For the elements at the flat positions `places`. A scalar goes to all of them."""
    values = tf.convert_to_tensor(values, view.dtype)
    if values.shape.rank == 0:
        values = tf.fill(tf.shape(places), values)
    values = shape_checks.one_per_id(values, places)
    points = id_ops.points(view.region, tf.reshape(places, [-1]))
    return dataclasses.replace(view, region=points), tf.reshape(values, [-1])


def at_rows(view: View, delta: tf.IndexedSlices) -> Write:
    """For the rows of `delta`."""
    ids, values = _parts(view, delta)
    if not view.region.is_static:
        return at_places(view, _places_at(view, ids), values)
    if values.shape.rank == 0:
        rest = tf.constant(view.region.shape[1:], tf.int64)
        values = tf.fill(tf.concat([tf.shape(ids, tf.int64), rest], 0), values)
    rows = Rows.of(tf.IndexedSlices(values, ids), view.region.shape)
    return view.at(rows.ids), rows.values


def in_batches(view: View, delta: tf.IndexedSlices) -> Write:
    """For elements along the last axis of the indices, at each of their leading positions."""
    ids, values = _parts(view, delta)
    return at_places(view, _places_at(view, ids, ids.shape.rank - 1), values)


def at_points(view: View, indices: Value, values: Value) -> Write:
    """For the elements at the coordinates `indices`."""
    places, points = places_of(view), id_ops.as_ids(indices)
    points = id_checks.points_under_xla(points, tf.shape(places), view.handle.device)
    sizes = tf.shape(places, points.dtype)[: tf.shape(points)[-1]]
    inside = tf.reduce_all((points >= 0) & (points < sizes), axis=-1)
    return at_places(view, _or_nothing(tf.gather_nd(places, points), inside), values)


@dataclasses.dataclass(frozen=True)
class Combination:
    """A write of `combine(old, value)`. `merge` joins the values of a repeated id."""

    combine: Callable[[tf.Tensor, tf.Tensor], tf.Tensor]
    merge: Callable[[tf.Tensor, tf.Tensor, tf.Tensor], tf.Tensor]

    def new_values(self, view: View, values: tf.Tensor) -> tf.Tensor:
        """What to set `view` to. `values` is laid out as the view is, with its padding."""
        region = view.region
        if region.is_empty:
            return values
        firsts, flat = id_ops.first_positions(region.keys()), reshape(values, region.op_shape())
        merged = self.merge(move_axis(flat, region.position, 0), firsts, tf.size(firsts))
        merged = move_axis(tf.gather(merged, firsts), 0, region.position)
        return self.combine(_backends.read(view), reshape(merged, region.shape))


def _divide(old: tf.Tensor, value: tf.Tensor) -> tf.Tensor:
    return tf.truncatediv(old, value) if old.dtype.is_integer else old / value


COMBINATIONS = {
    "mul": Combination(tf.multiply, tf.math.unsorted_segment_prod),
    "div": Combination(_divide, tf.math.unsorted_segment_prod),
    "min": Combination(tf.minimum, tf.math.unsorted_segment_min),
    "max": Combination(tf.maximum, tf.math.unsorted_segment_max),
}


def _parts(view: View, delta: tf.IndexedSlices) -> tuple[tf.Tensor, tf.Tensor]:
    if not isinstance(delta, tf.IndexedSlices):
        raise TypeError(f"sparse_delta must be a tf.IndexedSlices, but is {delta!r}.")
    return id_ops.as_ids(delta.indices), tf.convert_to_tensor(delta.values, view.dtype)


def _places_at(view: View, ids: tf.Tensor, batch_dims: int = 0) -> tf.Tensor:
    """`tf.gather` of `places_of`. Where that does not raise, a bad id gives -1."""
    places = places_of(view)
    ids = id_checks.under_xla(ids, tf.shape(places)[batch_dims], view.handle.device)
    inside = (ids >= 0) & (ids < tf.shape(places, ids.dtype)[batch_dims])
    return _or_nothing(tf.gather(places, ids, batch_dims=batch_dims), inside)


def _or_nothing(places: tf.Tensor, inside: tf.Tensor) -> tf.Tensor:
    """Sets to -1 what was gathered for a bad id: XLA takes the nearest entry, and a GPU zero."""
    ones = tf.ones([tf.rank(places) - tf.rank(inside)], tf.int32)
    masked = tf.where(tf.reshape(inside, tf.concat([tf.shape(inside), ones], 0)), places, -1)
    masked.set_shape(places.shape)
    return masked
