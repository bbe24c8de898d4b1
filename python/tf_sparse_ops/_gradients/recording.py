"""Reads of a region that have a gradient, for tapes, graphs and forward mode."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Union

import tensorflow as tf

from tf_sparse_ops import _backends
from tf_sparse_ops._backends import backend_for, id_ops, id_padding
from tf_sparse_ops._backends.arrays import to_box
from tf_sparse_ops._backends.linear import Derivatives
from tf_sparse_ops._backends.views import View
from tf_sparse_ops._geometry.region import Region
from tf_sparse_ops._geometry.sizes import reshape
from tf_sparse_ops._gradients.terms import Piece, Terms, Unevaluated, note
from tf_sparse_ops._private import tf_names
from tf_sparse_ops._private.aliases import TapeGradient


def read(view: View) -> tf.Tensor:
    """The values of `view`, with a gradient for its variable."""
    return as_read(view, lambda: _backends.read(view))


def as_read(view: View, compute: Callable[[], tf.Tensor]) -> tf.Tensor:
    """`compute()`, differentiated as a read of `view`."""
    region = view.region
    if region.is_whole or not region.parent_shape or not tf.executing_eagerly():
        return backend_for(view).differentiable_read(compute, view, _read_derivatives(region))
    with tf_names.stop_recording():
        values = compute()
    if tf_names.could_possibly_record():
        tf_names.record_operation(
            "SliceRead",
            [values],
            [view.handle] * 2,
            lambda grad: _eager_gradients(Piece(region, tf.convert_to_tensor(grad))),
            lambda tangent, _: [gather(tangent, region)],
        )
    return values


def gather(tensor: tf.Tensor, region: Region) -> tf.Tensor:
    """The values of `region` in `tensor`."""
    backend = backend_for()
    compute = functools.partial(backend.gather, region=region)
    return backend.differentiable(compute, tensor, _read_derivatives(region))


def spread(values: tf.Tensor, region: Region) -> tf.Tensor:
    """An array of the parent's shape that is zero but for a user's `values` at `region`."""
    values, region = id_padding.pad(values, region)
    return _densify(Piece(region, values))


def as_gradient(piece: Piece) -> TapeGradient:
    """`piece` as a gradient for the parent."""
    region = piece.region
    if region.is_whole:
        return reshape(piece.values, region.parent_shape)
    if _stays_sparse(region):
        values, ids = to_box(piece.values, region), id_ops.as_vector(region.coordinates(0))
        if region.padding is not None:
            values = id_padding.trim_values(values, region.padding)
            ids = ids[: region.padding.count]
        # The ids are copied, because the gradient's note is attached to that tensor, and because
        # a backward function cannot return a tensor of the forward pass.
        gradient = tf.IndexedSlices(values, tf.identity(ids), _dense_shape(region))
    else:
        gradient = _densify(piece)
    note(gradient, [piece])
    return gradient


def _read_derivatives(region: Region) -> Derivatives:
    return Derivatives(
        lambda tangent: gather(tangent, region), lambda grad: as_gradient(Piece(region, grad))
    )


def _densify(piece: Piece) -> tf.Tensor:
    region, backend = piece.region, backend_for()
    derivatives = Derivatives(
        lambda tangent: _densify(Piece(region, tangent)), lambda grad: gather(grad, region)
    )
    compute = functools.partial(backend.scatter, region=region)
    return backend.differentiable(compute, piece.values, derivatives)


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
        _backends.write(View(total.handle, total.dtype, piece.region), piece.values, "add")
    return total.read_value()


def _stays_sparse(region: Region) -> bool:
    """Whether the gradient of a read of `region` is a list of the parent's rows."""
    padding = region.padding
    one_row_per_id = padding is None or padding.shape == (None, *region.parent_shape[1:])
    return region.is_rows and not region.is_whole and not region.skips_bad_ids and one_row_per_id


class _Unsummed(tf.IndexedSlices):
    """A piece on its way through an eager tape. It never leaves the tape."""

    def __init__(self, piece: Piece, mark: tf.Tensor) -> None:
        super().__init__(piece.values, None)
        self.piece, self.mark = piece, mark


def _eager_gradients(piece: Piece) -> list[TapeGradient | None]:
    """The gradient of a read for the two times that the read names its variable as an input.

    An eager tape would join the gradients of several reads at the parent's size, and with repeated
    ids. But if one of them is a tensor, it hands them all to `tf.add_n`, and that to `_sum`.
    """
    if not tf.executing_eagerly() or tf_names.could_possibly_record():
        # Under an outer tape, the work must happen while it records.
        return [as_gradient(piece), None]
    mark = tf.constant(0.0)
    return [mark, _Unsummed(piece, mark)]


@tf.experimental.dispatch_for_api(
    tf.add_n,
    {"inputs": list[Union[_Unsummed, tf.Tensor, tf_names.AnyIndexedSlices]]},  # noqa: UP007
)
def _sum(inputs: Sequence[TapeGradient], name: str | None = None) -> TapeGradient:
    """The gradient that an eager tape gives for a variable whose slices were read."""
    unsummed = [term for term in inputs if isinstance(term, _Unsummed)]
    ours = {id(x) for term in unsummed for x in (term, term.mark)}
    pieces, others = [term.piece for term in unsummed], [x for x in inputs if id(x) not in ours]
    if not all(_stays_sparse(piece.region) for piece in pieces):
        if not others:
            shape, dtype = pieces[0].region.parent_shape, pieces[0].values.dtype
            return Unevaluated(
                Terms(pieces), shape, dtype, lambda: (_sum_eagerly(pieces), tf.range(shape[0]))
            )
    elif not others and len(pieces) == 1:
        return as_gradient(pieces[0])
    elif all(isinstance(other, tf.IndexedSlices) for other in others):
        rows = [as_gradient(piece) for piece in pieces] + list(map(tf_names.flatten_rows, others))
        values = tf.concat([part.values for part in rows], 0)
        ids = tf.concat([tf.cast(part.indices, tf.int64) for part in rows], 0)
        total = tf.IndexedSlices(values, ids, rows[0].dense_shape)
        note(total, pieces + others)
        return total
    return tf.add_n([_sum_eagerly(pieces), *map(tf.convert_to_tensor, others)])
