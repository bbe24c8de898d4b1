"""The gradient of a read, and how a slice's gradient is cut out of its parent's.

The gradient that flows to a variable has the variable's shape. To keep that from costing what the
parent costs, it carries a note of the `Piece`s whose sum it is. Cutting uses the pieces, and the
full-sized tensor is then pruned from the graph or, in eager mode, never computed.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Union

import numpy as np
import tensorflow as tf

from tf_sparse_ops._backends import id_ops, id_padding, linear
from tf_sparse_ops._backends.portable import windows
from tf_sparse_ops._backends.updates import Rows
from tf_sparse_ops._backends.views import View, widen
from tf_sparse_ops._geometry.overlaps import RegionIndex
from tf_sparse_ops._geometry.region import (
    GATHERED,
    Region,
    as_shape,
    ranges_from_bounds,
    region_attrs,
    reshape,
)
from tf_sparse_ops._gradients import transfers
from tf_sparse_ops._private import library, tf_names, xla_names


@dataclasses.dataclass(frozen=True)
class Piece:
    """An array that is zero but for `values`, added at `region`."""

    region: Region
    values: tf.Tensor


class Terms:
    """A parent's gradient as a sum of pieces, tensors and `tf.IndexedSlices`."""

    def __init__(self, terms: Sequence[Any]) -> None:
        self.all = list(terms)
        self._others = [term for term in terms if not isinstance(term, Piece)]
        by_hull: dict[Region, list[Piece]] = {}
        for term in terms:
            if isinstance(term, Piece) and not term.region.is_empty:
                by_hull.setdefault(term.region.hull, []).append(term)
        self._hulls, self._pieces = list(by_hull), list(by_hull.values())

    @functools.cached_property
    def _index(self) -> RegionIndex:
        return RegionIndex(self._hulls)

    def meeting(self, region: Region) -> list[Any]:
        """The terms that may hold something in `region`."""
        if region.is_empty:
            return []
        alone = self._hulls in ([], [region.hull])
        found = range(len(self._hulls)) if alone else self._index.meeting(region.hull)
        return [*(piece for i in found for piece in self._pieces[i]), *self._others]


def _note(gradient: Any, terms: Sequence[Any]) -> Any:
    """Records that `gradient` is the sum of `terms`, and returns it.

    Tensors never change, but the fields of a `tf.IndexedSlices` can be replaced. So its note is
    kept on its indices, which must be its own, and holds only beside the same values.
    """
    if isinstance(gradient, tf.IndexedSlices):
        gradient.indices._tso_note = (gradient.values, Terms(terms))
    else:
        gradient._tso_note = (None, Terms(terms))
    return gradient


def _noted(tensor: Any, values: tf.Tensor | None = None) -> Terms | None:
    beside, terms = getattr(tensor, "_tso_note", (None, None))
    return terms if beside is values else None


def gather(tensor: tf.Tensor, region: Region) -> tf.Tensor:
    """The values of `region` in `tensor`."""
    if not xla_names.in_xla():
        return library.load().tensor_slice_read(tensor, *region.inputs(), **region.attrs)
    return with_read_gradient(tensor, region, lambda parent: windows.gather(parent, region))


def with_read_gradient(parent: tf.Tensor, region: Region, compute: Any) -> tf.Tensor:
    """`compute(parent)`, differentiated as a read of `region`. For graphs that XLA compiles."""
    return linear.apply(compute, parent, *_read_derivatives(region))


def _read_derivatives(region: Region) -> tuple[linear.Map, linear.Map]:
    return lambda tangent: gather(tangent, region), lambda grad: _spread(Piece(region, grad))


def _densify(piece: Piece) -> tf.Tensor:
    region = piece.region
    if not xla_names.in_xla():
        return library.load().tensor_slice_scatter(
            piece.values, as_shape(region.parent_shape), *region.inputs(), **region.attrs
        )

    def scatter(values: tf.Tensor) -> tf.Tensor:
        values, filled = id_padding.refill(values, region)
        sums = tf.cast(windows.settle_repeats(widen(values), filled, add=True), values.dtype)
        return windows.scatter(tf.zeros(region.parent_shape, values.dtype), filled, sums)

    return linear.apply(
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


def _sum_eagerly(pieces: Sequence[Piece]) -> tf.Tensor:
    """The sum of `pieces`, added in place into one array."""
    first = _densify(pieces[0])
    if len(pieces) == 1:
        return first
    total = tf_names.scratch_variable(first)
    del first
    for piece in pieces[1:]:
        View(total.handle, total.dtype, piece.region).write(piece.values, "add")
    return total.read_value()


class _Deferred(tf.IndexedSlices):
    """An eager gradient with every row, which is computed only if someone looks at it."""

    def __init__(self, pieces: Sequence[Piece]) -> None:
        self._terms = Terms(pieces)
        self._dense_shape = _dense_shape(pieces[0].region)

    @functools.cached_property
    def _values(self) -> tf.Tensor:
        with tf.init_scope():
            return _sum_eagerly(self._terms.all)

    @functools.cached_property
    def _indices(self) -> tf.Tensor:
        with tf.init_scope():
            return tf.range(self._dense_shape[0])

    @property
    def terms(self) -> Terms | None:
        """Its terms, as long as nobody can have changed it."""
        return None if {"_values", "_indices"} & vars(self).keys() else self._terms


def _stays_sparse(region: Region) -> bool:
    """Whether the gradient of a read of `region` is a list of the parent's rows."""
    padding = region.padding
    one_row_per_id = padding is None or padding.shape == (None, *region.parent_shape[1:])
    return region.is_rows and not region.is_whole and not region.padded and one_row_per_id


def _spread(piece: Piece) -> Any:
    """`piece` as a gradient for the parent."""
    region = piece.region
    if region.is_whole:
        return reshape(piece.values, region.parent_shape)
    if not _stays_sparse(region):
        return _note(_densify(piece), [piece])
    values, ids = region.to_box(piece.values), id_ops.as_vector(region.coordinates(0))
    if region.padding is not None:
        values, ids = region.padding.trim(values), ids[: region.padding.count]
    # The note needs ids of its own, and a backward function cannot return a forward tensor.
    return _note(tf.IndexedSlices(values, tf.identity(ids), _dense_shape(region)), [piece])


class _Unsummed(tf.IndexedSlices):
    """A piece on its way through an eager tape. It never leaves the tape."""

    def __init__(self, piece: Piece, mark: tf.Tensor) -> None:
        super().__init__(piece.values, None)
        self.piece, self.mark = piece, mark


def _eager_gradients(piece: Piece) -> list[Any]:
    """The gradient of a read for the two times that the read names its variable as an input.

    An eager tape would join the gradients of several reads at the parent's size, and with repeated
    ids. But if one of them is a tensor, it hands them all to `tf.add_n`, and that to `_sum`.
    """
    if not tf.executing_eagerly() or tf_names.could_possibly_record():
        return [_spread(piece), None]  # Under an outer tape, the work must happen while it records.
    mark = tf.constant(0.0)
    return [mark, _Unsummed(piece, mark)]


@tf.experimental.dispatch_for_api(
    tf.add_n,
    {"inputs": list[Union[_Unsummed, tf.Tensor, tf_names.AnyIndexedSlices]]},  # noqa: UP007
)
def _sum(inputs: Any, name: Any = None) -> Any:
    """The gradient that an eager tape gives for a variable whose slices were read."""
    unsummed = [term for term in inputs if isinstance(term, _Unsummed)]
    ours = {id(x) for term in unsummed for x in (term, term.mark)}
    pieces, others = [term.piece for term in unsummed], [x for x in inputs if id(x) not in ours]
    if not all(_stays_sparse(piece.region) for piece in pieces):
        if not others:
            return _Deferred(pieces)
    elif not others and len(pieces) == 1:
        return _spread(pieces[0])
    elif all(isinstance(other, tf.IndexedSlices) for other in others):
        rows = [_spread(piece) for piece in pieces] + list(map(tf_names.flatten_rows, others))
        values = tf.concat([part.values for part in rows], 0)
        ids = tf.concat([tf.cast(part.indices, tf.int64) for part in rows], 0)
        return _note(tf.IndexedSlices(values, ids, rows[0].dense_shape), pieces + others)
    return tf.add_n([_sum_eagerly(pieces), *map(tf.convert_to_tensor, others)])


def read(view: View) -> tf.Tensor:
    """The values of `view`, with a gradient for its variable."""
    if xla_names.in_xla():
        return gather(view.read_parent(), view.region)
    return as_read(view, view.read)


def as_read(view: View, compute: Callable[[], tf.Tensor]) -> tf.Tensor:
    """`compute()`, recorded as a read of `view`, since forward mode cannot trace our ops."""
    region = view.region
    with tf_names.stop_recording():
        values = compute()
    if not tf.executing_eagerly():
        values._tso_region = region  # For `tf.gradients`, which asks the op.
    if not tf_names.could_possibly_record():
        return values
    if region.is_whole or not region.parent_shape or not tf.executing_eagerly():
        linear.record(values, view.handle, *_read_derivatives(region))
    else:
        tf_names.record_operation(
            "SliceRead",
            [values],
            [view.handle] * 2,
            lambda grad: _eager_gradients(Piece(region, tf.convert_to_tensor(grad))),
            lambda tangent, _: [gather(tangent, region)],
        )
    return values


def spread(values: tf.Tensor, region: Region) -> tf.Tensor:
    """An array of the parent's shape that is zero but for a user's `values` at `region`."""
    values, region = id_padding.pad(values, region)
    return _densify(Piece(region, values))


def is_dense(gradient: Any) -> bool:
    """Whether `gradient` is a tensor, or an eager stand-in for one."""
    if isinstance(gradient, _Deferred):
        return gradient.terms is not None
    return not isinstance(gradient, tf.IndexedSlices)


def terms_of(gradient: Any) -> Terms:
    """`gradient` as a sum, as far as notes and the ops that made it tell."""
    if isinstance(gradient, _Deferred) and gradient.terms is not None:
        return gradient.terms
    if isinstance(gradient, tf.IndexedSlices):
        return _noted(gradient.indices, gradient.values) or _joined_rows(gradient)
    if (terms := _noted(gradient)) is not None:
        return terms
    op = gradient.op if tf.is_symbolic_tensor(gradient) else None
    if op is None or op.control_inputs:  # Such as an assertion, which must not be passed by.
        return Terms([gradient])
    if op.type in ("AddN", "Identity"):
        return _noted(_note(gradient, [x for term in op.inputs for x in terms_of(term).all]))
    if op.type == "UnsortedSegmentSum" and op.inputs[1].shape.rank == 1:
        return terms_of(tf.IndexedSlices(op.inputs[0], op.inputs[1]))
    return Terms([gradient])


def _joined_rows(gradient: tf.IndexedSlices) -> Terms:
    """Undoes the concatenation by which TensorFlow sums sparse gradients, if some are ours."""
    ops = [x.op for x in (gradient.values, gradient.indices) if tf.is_symbolic_tensor(x)]
    joined = [op for op in ops if op.type == "ConcatV2" and tf.get_static_value(op.inputs[-1]) == 0]
    if len(joined) == 2 and len(ops[0].inputs) == len(ops[1].inputs):
        pairs = [
            (values, ids.op.inputs[0] if ids.op.type == "Cast" and ids.dtype == tf.int64 else ids)
            for values, ids in zip(ops[0].inputs[:-1], ops[1].inputs[:-1], strict=True)
        ]
        if any(_noted(ids, values) for values, ids in pairs):
            terms = [x for pair in pairs for x in terms_of(tf.IndexedSlices(*pair)).all]
            return _noted(_note(gradient, terms).indices, gradient.values)
    return Terms([gradient])


def cut(gradient: Any, region: Region) -> tf.Tensor:
    """The part of a parent's gradient, dense or sparse, that lies in `region`."""

    def part_of(term: Any) -> tf.Tensor:
        if isinstance(term, tf.IndexedSlices):
            rows, whole = Rows.of(term, region.parent_shape), Region.whole(region.parent_shape)
            term = Piece(id_ops.take(whole, rows.ids, padded=rows.padded), rows.values)
        if not isinstance(term, Piece):
            return transfers.first_copies(gather(term, region), region)
        if term.region.is_empty:
            return zeros()
        return transfers.transfer(term.values, term.region, region)

    def zeros() -> tf.Tensor:
        first = terms.all[0]
        dtype = (first.values if isinstance(first, Piece) else first).dtype
        return reshape(tf.zeros(as_shape(region.op_shape()), dtype), region.shape)

    terms = terms_of(gradient)
    parts = [part_of(term) for term in terms.meeting(region)] or [zeros()]
    return id_padding.trim(parts[0] if len(parts) == 1 else tf.add_n(parts), region)


def _region_of(op: tf.Operation, parent: tf.TensorShape, grad: tf.Tensor) -> Region | None:
    """The region that `op` read, or None if a Region cannot describe it."""
    *bounds, indices = op.inputs[-4:]
    bounds = [tf.get_static_value(bound) for bound in bounds]
    attrs = region_attrs(op)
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
    return library.load().tensor_slice_scatter(grad, shape, *op.inputs[-4:], **region_attrs(op))


def _resource_read_gradient(op: tf.Operation, grad: Any) -> list[Any]:
    handle, grad = op.inputs[0], tf.convert_to_tensor(grad)
    region = getattr(op.outputs[0], "_tso_region", None) if op.outputs else None
    if region is None or not (region.is_static or region.indices is op.inputs[-1]):
        region = _region_of(op, tf_names.handle_shape(handle), grad)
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
    values = library.load().tensor_slice_read(grad, *op.inputs[-4:], **region_attrs(op))
    return [values] + [None] * 5


def _register() -> None:
    reads = ("ResourceSliceRead", "ResourceSliceReadAdamCatchUp")
    for name in reads:
        tf.RegisterGradient(name)(_resource_read_gradient)
        tf_names.register_read_only_resource_op(name)
    tf.RegisterGradient("TensorSliceRead")(_tensor_read_gradient)
    tf.RegisterGradient("TensorSliceScatter")(_scatter_gradient)
    for name in dir(library.load()):
        if name.startswith(("ResourceSlice", "CheckSlice")) and name not in reads:
            tf.no_gradient(name)


_register()
