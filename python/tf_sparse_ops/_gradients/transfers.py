"""Moves values from one region of a parent to another, without an array of the parent's size."""

from __future__ import annotations

import tensorflow as tf

from tf_sparse_ops._backends import id_ops
from tf_sparse_ops._backends.arrays import from_box, to_box
from tf_sparse_ops._geometry.region import Region
from tf_sparse_ops._geometry.sizes import along, reshape, sizes_of


def transfer(values: tf.Tensor, source: Region, target: Region) -> tf.Tensor:
    """What `target` holds of an array that is zero but for `values`, added at `source`."""
    if source.same_as(target) and not target.may_repeat:
        return reshape(values, target.shape)
    if not (source.is_box and target.is_box):
        offsets = id_ops.offsets_of(target)
        places = id_ops.locate(offsets, id_ops.offsets_of(source))
        flat = id_ops.segment_sum(tf.reshape(values, [-1]), places, sizes_of(offsets)[0], 0)
        return reshape(flat, target.shape)
    return from_box(_move_box(values, source, target, range(len(target.ranges))), target)


def transfer_rows(values: tf.Tensor, source: Region, target: Region) -> tf.Tensor:
    """The same between two boxes, on all axes but the first, which stays that of `source`."""
    return _move_box(values, source, target, range(1, len(target.ranges)))


def _move_box(values: tf.Tensor, source: Region, target: Region, axes: range) -> tf.Tensor:
    moves = []
    for axis in axes:
        have, want = source.coordinates(axis), target.coordinates(axis)
        if not (isinstance(have, range) and isinstance(want, range) and have == want):
            sizes = [len(x) if isinstance(x, range) else x.shape[0] for x in (have, want)]
            moves.append((1 if None in sizes else sizes[1] / sizes[0], axis, have, want))
    values = to_box(values, source)
    # Axes that shrink go first, so that nothing in between outgrows both regions.
    for _, axis, have, want in sorted(moves, key=lambda move: move[:2]):
        count = len(want) if isinstance(want, range) else sizes_of(want)[0]
        values = id_ops.segment_sum(
            values, id_ops.locate(want, id_ops.as_vector(have)), count, axis
        )
    return values


def first_copies(values: tf.Tensor, region: Region) -> tf.Tensor:
    """Zeroes all but the first copy of a repeated id, so that the copies sum to the gradient."""
    if not region.may_repeat or region.is_empty:
        return values
    flat = reshape(values, region.op_shape())
    keep = along(id_ops.is_first(region.keys()), region.position, flat.shape.rank)
    return reshape(tf.where(keep, flat, tf.zeros((), flat.dtype)), region.shape)
