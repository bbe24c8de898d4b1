"""Parts of sums. A sum over the batch axes of a product is folded into that product."""

from __future__ import annotations

import functools
from collections.abc import Collection

import tensorflow as tf

from tf_sparse_ops._backends import id_ops
from tf_sparse_ops._backends.arrays import gather_along
from tf_sparse_ops._geometry.sizes import reshape, sizes_of
from tf_sparse_ops._gradients.parts import picks, products
from tf_sparse_ops._gradients.parts.picks import Pick, Request, Solve


def part_of_sum(op: tf.Operation, request: Request, solve: Solve) -> tf.Tensor | None:
    """The rule for `Sum`."""
    source, axes = op.inputs[0], tf.get_static_value(op.inputs[1])
    if axes is None or not source.shape.rank:
        return None
    summed = {int(axis) % source.shape.rank for axis in axes.ravel()}
    kept = [axis for axis in range(source.shape.rank) if axis not in summed]
    places = kept if op.get_attr("keep_dims") else range(len(kept))
    return _summed(source, summed, dict(zip(places, kept, strict=True)), request, solve)


def _first_broadcast_axis(op: tf.Operation) -> int | None:
    """For a reshape that ends a gradient's sum over broadcast axes, where those may start."""
    total = op.inputs[0].op
    if (op.type, total.type) != ("Reshape", "Sum") or total.control_inputs:
        return None
    axes, start = total.inputs[1], 0
    if axes.op.type == "AddV2":  # In einsum, they start at the ellipsis.
        start, axes = tf.get_static_value(axes.op.inputs[0]), axes.op.inputs[1]
    return start if axes.op.type == "BroadcastGradientArgs" else None


def undoes_broadcast(op: tf.Operation) -> bool:
    """Whether `op` is such a reshape."""
    return _first_broadcast_axis(op) is not None


def part_of_unbroadcast(op: tf.Operation, request: Request, solve: Solve) -> tf.Tensor | None:
    """The rule for such a reshape, whose shape tells the axes that are summed."""
    source = op.inputs[0].op.inputs[0]
    if source.shape.rank is None or tuple(op.outputs[0].shape) != request.shape:
        return None
    extra = source.shape.rank - len(request.shape)
    if extra < 0 or None in request.shape:
        return None
    start = int(_first_broadcast_axis(op) or 0)
    names = {a: a + extra * (a >= start) for a, size in enumerate(request.shape) if size != 1}
    summed = set(range(source.shape.rank)) - set(names.values())
    return _summed(source, summed, names, request, solve)


def _summed(
    source: tf.Tensor,
    summed: Collection[int],
    names: dict[int, int],
    request: Request,
    solve: Solve,
) -> tf.Tensor | None:
    """`names` maps each axis of the result to that of `source`, but for summed ones of size 1."""
    own = [pick.renamed(names) for pick in request.picks]
    if any(
        part is None and not pick.is_whole for part, pick in zip(own, request.picks, strict=True)
    ):
        return None
    wanted, shape = tuple(filter(None, own)), source.shape.as_list()
    for axis, place in names.items():
        shape[place] = request.shape[axis]
    is_plain = source.op.type in products.OPS and not source.op.control_inputs
    product = products.Product.of(source.op) if is_plain else None
    if product is not None:
        order = {place: i for i, place in enumerate(sorted(names.values()))}
        moved = tuple(filter(None, (pick.renamed(order) for pick in wanted)))
        part = product.summed(summed).part(Request(tuple(shape[place] for place in order), moved))
        if part is None:
            return None
    else:
        whole = tuple(Pick((axis,)) for axis in sorted(summed))
        part = solve(source, Request(tuple(shape), (*whole, *wanted), not summed))
        part = tf.reduce_sum(part, list(range(len(whole))))
    sizes = iter(sizes_of(part))
    return reshape(part, [1 if pick is None else next(sizes) for pick in own])


def part_of_segment_sum(op: tf.Operation, request: Request, solve: Solve) -> tf.Tensor | None:
    """The rule for `UnsortedSegmentSum`, which is how a sparse gradient is made dense."""
    values, ids, count = op.inputs
    if ids.shape.rank != 1 or tf.get_static_value(count) not in (None, request.shape[0]):
        return None
    return picks.through_box(request, functools.partial(_segments, values, ids))


def _segments(values: tf.Tensor, ids: tf.Tensor, box: Request) -> tf.Tensor:
    values = picks.take(values, Request((None, *box.shape[1:]), (Pick((0,)), *box.picks[1:])))
    rows = id_ops.as_vector(box.vectors(box.picks[0])[0])
    sums = tf.math.unsorted_segment_sum(values, id_ops.locate(rows, ids), box.count(box.picks[0]))
    return gather_along(sums, id_ops.first_positions(rows), 0)  # A row may be asked for twice.
