"""Sparse gradients that are ordinary `tf.IndexedSlices` to others, and a cheaper form to us.

The ordinary values are computed only if something uses them. The cheaper form holds only while
they are unchanged, so a gradient that a user has changed is never mistaken for it.

The ordinary values leave out the ids that the form skips. So whatever adds, scales or checks them,
and any optimizer that applies them, meets only real rows.
"""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf

from tf_sparse_ops._backends import id_padding
from tf_sparse_ops._geometry.sizes import as_shape
from tf_sparse_ops._gradients import terms
from tf_sparse_ops._gradients.forms import Bagged, Rows
from tf_sparse_ops._private import tf_names
from tf_sparse_ops._private.aliases import TapeGradient, Transform


def _listing(form: Rows | Bagged, size: int, dtype: tf.DType) -> tuple[tf.Tensor, tf.Tensor]:
    """The ordinary values and indices. To leave out skipped ids makes a GPU wait."""
    rows = form.to_rows()
    values, ids = tf.cast(rows.values, dtype), rows.ids.values
    if not rows.ids.skips_bad_ids:
        return values, ids
    inside = (ids >= 0) & (ids < size)
    return id_padding.only(values, inside), id_padding.only(ids, inside)


def standing_for(form: Rows | Bagged, shape: Sequence[int], dtype: tf.DType) -> tf.IndexedSlices:
    """The gradient that equals `form`, for a variable of `shape` and `dtype`."""

    def listing() -> tuple[tf.Tensor, tf.Tensor]:
        values, ids = _listing(form, shape[0], dtype)
        ids = tf.identity(ids)  # The note is attached to this tensor, so it must not be shared.
        ids._tso_form = (values, form, tuple(shape))
        return values, ids

    is_v1_graph = not tf.executing_eagerly() and not tf.inside_function()
    if is_v1_graph or tf_names.could_possibly_record():
        return tf.IndexedSlices(*listing(), as_shape(shape))
    return terms.Unevaluated(form, shape, dtype, listing)


def form_behind(
    gradient: tf.IndexedSlices, shape: Sequence[int] | None = None
) -> Rows | Bagged | None:
    """The cheaper form, if `gradient` stands for one, and is for a variable of `shape` if given."""
    if isinstance(meaning := terms.meaning_of(gradient), Rows | Bagged):
        return meaning if shape is None or gradient.sizes == tuple(shape) else None
    values, form, sizes = getattr(gradient.indices, "_tso_form", (None, None, None))
    if values is gradient.values:
        return form if shape is None or sizes == tuple(shape) else None
    # As when several features share a table.
    parts = [form_behind(part, shape) for part in terms.joined_parts(gradient)]
    bagged = [part for part in parts if isinstance(part, Bagged)]
    return Bagged.joined(bagged) if bagged and len(bagged) == len(parts) else None


def sparse_form(gradient: tf.IndexedSlices, shape: Sequence[int]) -> Rows | Bagged:
    """The cheapest form of the checked gradient for a variable of `shape`."""
    return form_behind(gradient, shape) or Rows.of(gradient, shape)


def scaled(gradient: TapeGradient, scale: Transform) -> TapeGradient:
    """`gradient` in the same form and dtype. `scale` multiplies a tensor by some number."""
    if terms.is_dense(gradient):
        dense = tf.convert_to_tensor(gradient)
        return tf.cast(scale(dense), dense.dtype)
    if isinstance(form := form_behind(gradient), Bagged):
        return standing_for(form.map(scale), (form.size, form.values.shape[1]), gradient.dtype)
    rows = tf_names.flatten_rows(gradient)
    return tf.IndexedSlices(tf.cast(scale(rows.values), rows.dtype), rows.indices, rows.dense_shape)
