"""Cuts a slice's gradient out of its parent's."""

from __future__ import annotations

import tensorflow as tf

from tf_sparse_ops._backends import id_ops, id_padding
from tf_sparse_ops._geometry.region import Region
from tf_sparse_ops._geometry.sizes import as_shape, reshape
from tf_sparse_ops._gradients import recording, transfers
from tf_sparse_ops._gradients.forms import Rows
from tf_sparse_ops._gradients.terms import Piece, Term, terms_of
from tf_sparse_ops._private.aliases import TapeGradient


def cut(gradient: TapeGradient, region: Region) -> tf.Tensor:
    """The part of a parent's gradient, dense or sparse, that lies in `region`."""
    terms = terms_of(gradient)
    parts = [_part_of(term, region) for term in terms.meeting(region)]
    parts = parts or [_zeros(terms.all[0], region)]
    return id_padding.trim(parts[0] if len(parts) == 1 else tf.add_n(parts), region)


def _part_of(term: Term, region: Region) -> tf.Tensor:
    if isinstance(term, tf.IndexedSlices):
        rows, whole = Rows.of(term, region.parent_shape), Region.whole(region.parent_shape)
        taken = id_ops.take(whole, rows.ids.values, skips_bad_ids=rows.ids.skips_bad_ids)
        term = Piece(taken, rows.values)
    if not isinstance(term, Piece):
        return transfers.first_copies(recording.gather(term, region), region)
    if term.region.is_empty:
        return _zeros(term, region)
    return transfers.transfer(term.values, term.region, region)


def _zeros(like: Term, region: Region) -> tf.Tensor:
    dtype = (like.values if isinstance(like, Piece) else like).dtype
    return reshape(tf.zeros(as_shape(region.op_shape()), dtype), region.shape)
