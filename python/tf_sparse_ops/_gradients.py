"""The gradient of a read, and how a slice's gradient is cut out of its parent's.

The gradient that flows to a variable has the variable's shape. To keep that from costing what the
parent costs, it carries a `Piece` that says which region it came from. Cutting uses the pieces, and
the full-sized tensor is then pruned from the graph or, in eager mode, never computed.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any

import numpy as np
import tensorflow as tf

from tf_sparse_ops import _ids, _internals, _library, _linear, _padding, _xla
from tf_sparse_ops._apply import Rows
from tf_sparse_ops._ops import View, widen
from tf_sparse_ops._region import GATHERED, Region, as_shape, ranges_from_bounds, reshape, sizes_of


@dataclasses.dataclass(frozen=True)
class Piece:
    """An array that is zero but for `values`, added at `region`."""

    region: Region
    values: tf.Tensor


def gather(tensor: tf.Tensor, region: Region) -> tf.Tensor:
    """The values of `region` in `tensor`."""
    if not _internals.in_xla():
        return _library.load().tensor_slice_read(tensor, *region.inputs(), **region.attrs)
    return with_read_gradient(tensor, region, lambda parent: _xla.gather(parent, region))


def with_read_gradient(parent: tf.Tensor, region: Region, compute: Any) -> tf.Tensor:
    """`compute(parent)`, differentiated as a read of `region`. For graphs that XLA compiles."""
    return _linear.apply(compute, parent, *_read_derivatives(region))


def _read_derivatives(region: Region) -> tuple[_linear.Map, _linear.Map]:
    return lambda tangent: gather(tangent, region), lambda grad: _spread(Piece(region, grad))


def _densify(piece: Piece) -> tf.Tensor:
    region = piece.region
    if not _internals.in_xla():
        return _library.load().tensor_slice_scatter(
            piece.values, as_shape(region.parent_shape), *region.inputs(), **region.attrs
        )

    def scatter(values: tf.Tensor) -> tf.Tensor:
        values, filled = _padding.refill(values, region)
        sums = tf.cast(_xla.settle_repeats(widen(values), filled, add=True), values.dtype)
        return _xla.scatter(tf.zeros(region.parent_shape, values.dtype), filled, sums)

    return _linear.apply(
        scatter,
        piece.values,
        lambda tangent: _densify(Piece(region, tangent)),
        lambda grad: gather(grad, region),
    )


def _dense_shape(region: Region) -> tf.Tensor:
    """int32 where that fits, as for stock gradients: the branches of a `tf.cond` must agree."""
    return tf.constant(
        region.parent_shape, tf.int32 if max(region.parent_shape) < 2**31 else tf.int64
    )


class _Deferred(tf.IndexedSlices):
    """An eager gradient with every row, which is computed only if someone looks at it."""

    def __init__(self, piece: Piece) -> None:
        self.piece = piece
        self._dense_shape = _dense_shape(piece.region)

    @functools.cached_property
    def _values(self) -> tf.Tensor:
        with tf.init_scope():
            return _densify(self.piece)

    @functools.cached_property
    def _indices(self) -> tf.Tensor:
        with tf.init_scope():
            return tf.range(self._dense_shape[0])


def _spread(piece: Piece) -> Any:
    """`piece` as a gradient for the parent."""
    region = piece.region
    if region.is_whole:
        return reshape(piece.values, region.parent_shape)
    padding = region.padding
    one_row_per_id = padding is None or padding.shape == (None, *region.parent_shape[1:])
    if region.is_rows and not region.padded and one_row_per_id:
        values, ids = region.to_box(piece.values), _ids.as_vector(region.coordinates(0))
        if padding is not None:
            values, ids = padding.trim(values), ids[: padding.count]
        elif tf.is_symbolic_tensor(ids):  # A backward function cannot return a forward tensor.
            ids = tf.identity(ids)
        gradient = tf.IndexedSlices(values, ids, _dense_shape(region))
    elif tf.executing_eagerly() and region.parent_shape and not _internals.could_possibly_record():
        return _Deferred(piece)  # Under an outer tape, the work must happen while that records.
    else:
        gradient = _densify(piece)
    gradient.piece = piece
    return gradient


def read(view: View, token: tf.Tensor | None = None) -> tf.Tensor:
    """The values of `view`, with a gradient for its variable.

    An eager tape adds up the gradients of several reads, which would make them full-sized. So reads
    that share a `token` are recorded as copies of it, and the token alone as a read of the region.
    """
    if _internals.in_xla():
        return gather(view.read_parent(), view.region)
    return as_read(view, view.read, token)


def as_read(view: View, compute: Any, token: tf.Tensor | None = None) -> tf.Tensor:
    """`compute()`, recorded as a read of `view`, since forward mode cannot trace our ops."""
    if not _internals.could_possibly_record():
        return compute()
    with _internals.stop_recording():
        values = compute()
    if token is None or not tf.executing_eagerly():
        _linear.record(values, view.handle, *_read_derivatives(view.region))
        return values
    _linear.record(token, view.handle, *_read_derivatives(view.region))
    # The default argument keeps the token alive: a tape forgets a tensor that is deleted.
    _internals.record_operation(
        "SliceCopy", [values], [token], lambda grad, _=token: [grad], lambda tangent: [tangent]
    )
    return values


def _pieces(gradient: Any, shape: tuple[int, ...]) -> list[Any]:
    """Pieces and tensors whose sum is `gradient`."""
    if isinstance(getattr(gradient, "piece", None), Piece):
        return [gradient.piece]
    if isinstance(gradient, tf.IndexedSlices):
        rows = Rows.of(gradient, shape)
        return [Piece(_ids.take(Region.whole(shape), rows.ids, padded=rows.padded), rows.values)]
    op = gradient.op if tf.is_symbolic_tensor(gradient) else None
    if op is not None and op.type in ("AddN", "Identity"):
        return [part for term in op.inputs for part in _pieces(term, shape)]
    if op is not None and op.type == "UnsortedSegmentSum" and op.inputs[1].shape.rank == 1:
        return _pieces(tf.IndexedSlices(op.inputs[0], op.inputs[1]), shape)
    return [gradient]


def _offsets(region: Region) -> tf.Tensor:
    """The flat offset in the parent of each element, or a negative number for a bad id."""
    pitches = [math.prod(region.parent_shape[axis + 1 :]) for axis in range(len(region.ranges))]
    terms = [_ids.as_vector(region.ranges[axis]) * pitches[axis] for axis in region.strided_axes]
    if region.indices is not None:
        points = tf.reshape(tf.cast(region.indices, tf.int64), [-1, len(region.index_axes)])
        starts = tf.reduce_sum(points * [pitches[axis] for axis in region.index_axes], axis=1)
        terms.insert(region.position, tf.where(region.keys() < 0, -(2**62), starts))
    offsets = sum(_ids.along(term, i, len(terms)) for i, term in enumerate(terms))
    return tf.reshape(tf.cast(offsets, tf.int64), [-1])


def _disjoint(first: Any, second: Any) -> bool:
    """Whether two lists of coordinates are known to share none."""
    if tf.is_tensor(first) or tf.is_tensor(second):
        return False
    ends = [(x[0], x[-1]) if isinstance(x, range) else (x.min(), x.max()) for x in (first, second)]
    return bool(max(ends[0]) < min(ends[1]) or max(ends[1]) < min(ends[0]))


def _transfer(piece: Piece, target: Region) -> tf.Tensor | None:
    """What `piece` holds in `target`, or None if that is known to be nothing."""
    source = piece.region
    if source.is_empty or target.is_empty:
        return None
    if source.same_as(target) and not target.may_repeat:
        return reshape(piece.values, target.shape)
    if not (source.is_box and target.is_box):
        offsets = _offsets(target)
        places = _ids.locate(offsets, _offsets(source))
        flat = _ids.segment_sum(tf.reshape(piece.values, [-1]), places, sizes_of(offsets)[0], 0)
        return reshape(flat, target.shape)

    moves = []
    for axis in range(len(target.ranges)):
        have, want = source.coordinates(axis), target.coordinates(axis)
        if _disjoint(have, want):
            return None
        if not (isinstance(have, range) and isinstance(want, range) and have == want):
            sizes = [len(x) if isinstance(x, range) else x.shape[0] for x in (have, want)]
            moves.append((1 if None in sizes else sizes[1] / sizes[0], axis, have, want))
    values = source.to_box(piece.values)
    # Axes that shrink go first, so that nothing in between outgrows both regions.
    for _, axis, have, want in sorted(moves, key=lambda move: move[:2]):
        count = len(want) if isinstance(want, range) else sizes_of(tf.convert_to_tensor(want))[0]
        values = _ids.segment_sum(values, _ids.locate(want, _ids.as_vector(have)), count, axis)
    return target.from_box(values)


def overlap(first: Region, second: Region) -> bool:
    """Whether two static regions share an element. This must run eagerly."""
    if first.is_empty or second.is_empty:
        return False
    lists = (
        [(_offsets(first), _offsets(second))]
        if not (first.is_box and second.is_box)
        else [
            (first.coordinates(axis), second.coordinates(axis)) for axis in range(len(first.ranges))
        ]
    )
    if any(_disjoint(*pair) for pair in lists):
        return False
    return all(tf.reduce_any(_ids.locate(a, _ids.as_vector(b)) >= 0) for a, b in lists)


def _first_copies(values: tf.Tensor, region: Region) -> tf.Tensor:
    """Zeroes all but the first copy of a repeated id, so that the copies sum to the gradient."""
    if not region.may_repeat or region.is_empty:
        return values
    flat = reshape(values, region.op_shape())
    keep = _ids.along(_ids.is_first(region.keys()), region.position, flat.shape.rank)
    return reshape(tf.where(keep, flat, tf.zeros((), flat.dtype)), region.shape)


def cut(gradient: Any, region: Region) -> tf.Tensor:
    """The part of a parent's gradient, dense or sparse, that lies in `region`."""
    parts = _pieces(gradient, region.parent_shape)
    terms = [
        _transfer(part, region)
        if isinstance(part, Piece)
        else _first_copies(gather(part, region), region)
        for part in parts
    ]
    terms = [term for term in terms if term is not None]
    if not terms:
        dtype = (parts[0].values if isinstance(parts[0], Piece) else parts[0]).dtype
        terms = [reshape(tf.zeros(as_shape(region.op_shape()), dtype), region.shape)]
    return _padding.trim(terms[0] if len(terms) == 1 else tf.add_n(terms), region)


def _region_attrs(op: tf.Operation) -> dict[str, Any]:
    def attr(name: str) -> Any:  # An eager op holds None for an attribute left at its default.
        value = op.get_attr(name)
        return value.decode() if isinstance(value, bytes) else value

    names = ("index_axes", "index_position", "region_shape", "bad_indices_policy")
    attrs = {name: attr(name) for name in names}
    return attrs | {"region_shape": tf.TensorShape(attrs["region_shape"])}


def _region_of(op: tf.Operation, parent: tf.TensorShape, grad: tf.Tensor) -> Region | None:
    """The region that `op` read, or None if a Region cannot describe it."""
    *bounds, indices = op.inputs[-4:]
    bounds = [tf.get_static_value(bound) for bound in bounds]
    attrs = _region_attrs(op)
    axes = tuple(attrs["index_axes"])
    if not parent.is_fully_defined() or grad.shape.rank is None or any(b is None for b in bounds):
        return None
    shape, sizes = tuple(parent), tuple(grad.shape)
    region = Region(shape, ranges_from_bounds(shape, *bounds), sizes, (GATHERED,) * len(sizes))
    if sizes.count(None) > 1 or indices.shape.rank != (2 if len(axes) > 1 else 1):
        return None
    if not axes:
        return region
    if any(region.ranges[axis] != range(shape[axis]) for axis in axes):
        return None
    position = attrs["index_position"]
    if position < 0:
        position = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
    known = tf.get_static_value(indices) if tf.is_symbolic_tensor(indices) else None
    if known is not None and not ((known >= 0) & (known < np.take(shape, axes))).all():
        known = None
    return dataclasses.replace(
        region,
        index_axes=axes,
        indices=indices if known is None else known.astype(np.int64),
        position=position,
        may_repeat=True,
        padded=attrs["bad_indices_policy"] == "IGNORE",
    )


def _scatter_like(op: tf.Operation, grad: Any, shape: tf.Tensor) -> tf.Tensor:
    return _library.load().tensor_slice_scatter(grad, shape, *op.inputs[-4:], **_region_attrs(op))


def _resource_read_gradient(op: tf.Operation, grad: Any) -> list[Any]:
    handle, grad = op.inputs[0], tf.convert_to_tensor(grad)
    region = _region_of(op, _internals.handle_shape(handle), grad)
    if region is None:
        result = _scatter_like(op, grad, tf.raw_ops.VariableShape(input=handle, out_type=tf.int64))
    else:
        result = _spread(Piece(region, grad))
    return [result] + [None] * (len(op.inputs) - 1)


def _tensor_read_gradient(op: tf.Operation, grad: Any) -> list[Any]:
    return [_scatter_like(op, grad, tf.shape(op.inputs[0], tf.int64))] + [None] * 4


def _scatter_gradient(op: tf.Operation, grad: Any) -> list[Any]:
    region = _region_of(op, op.outputs[0].shape, op.inputs[0])
    if region is not None and region.indices is None:
        return [cut(grad, region)] + [None] * 5
    values = _library.load().tensor_slice_read(grad, *op.inputs[-4:], **_region_attrs(op))
    return [values] + [None] * 5


def _register() -> None:
    reads = ("ResourceSliceRead", "ResourceSliceReadAdamCatchUp")
    for name in reads:
        tf.RegisterGradient(name)(_resource_read_gradient)
        _internals.register_read_only_resource_op(name)
    tf.RegisterGradient("TensorSliceRead")(_tensor_read_gradient)
    tf.RegisterGradient("TensorSliceScatter")(_scatter_gradient)
    for name in dir(_library.load()):
        if name.startswith(("ResourceSlice", "CheckSlice")) and name not in reads:
            tf.no_gradient(name)


_register()
