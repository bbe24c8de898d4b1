"""Sparse gradients that are ordinary `tf.IndexedSlices` to others, and a cheaper form to us.

The ordinary values are computed only if something uses them. The cheaper form holds only while
they are unchanged, so a gradient that a user has changed is never mistaken for it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import tensorflow as tf

from tf_sparse_ops._geometry.sizes import as_shape
from tf_sparse_ops._gradients import terms
from tf_sparse_ops._gradients.forms import Bagged, Gradient, Rows
from tf_sparse_ops._private import tf_names

Listing = Callable[[], tuple[tf.Tensor, tf.Tensor]]  # Gives the ordinary values and indices.


class _Lazy(tf.IndexedSlices):
    """The eager stand-in. A graph needs none, since it drops what is not used."""

    def __init__(self, form: Gradient, listing: Listing, shape: Sequence[int]) -> None:
        self._form, self._sizes = form, tuple(shape)
        self._listing, self._dense_shape = functools.cache(listing), as_shape(shape)

    @functools.cached_property
    def _values(self) -> tf.Tensor:
        with tf.init_scope():
            return self._listing()[0]

    @functools.cached_property
    def _indices(self) -> tf.Tensor:
        with tf.init_scope():
            return self._listing()[1]


def standing_for(form: Gradient, listing: Listing, shape: Sequence[int]) -> tf.IndexedSlices:
    """The gradient that `listing` gives for a variable of `shape`, and that `form` equals."""
    if tf.executing_eagerly() and not tf_names.could_possibly_record():
        return _Lazy(form, listing, shape)
    values, ids = listing()
    ids = tf.identity(ids)  # The note needs ids of its own.
    ids._tso_form = (values, form, tuple(shape))
    return tf.IndexedSlices(values, ids, as_shape(shape))


def form_behind(gradient: tf.IndexedSlices, shape: Sequence[int] | None = None) -> Gradient | None:
    """The cheaper form, if `gradient` stands for one, and is for a variable of `shape` if given."""
    if isinstance(gradient, _Lazy) and not {"_values", "_indices"} & vars(gradient).keys():
        return gradient._form if shape is None or gradient._sizes == tuple(shape) else None
    values, form, sizes = getattr(gradient.indices, "_tso_form", (None, None, None))
    if values is gradient.values:
        return form if shape is None or sizes == tuple(shape) else None
    # As when several features share a table.
    parts = [form_behind(part, shape) for part in terms.joined_parts(gradient)]
    bagged = [part for part in parts if isinstance(part, Bagged)]
    return Bagged.joined(bagged) if bagged and len(bagged) == len(parts) else None


def sparse_form(gradient: tf.IndexedSlices, shape: Sequence[int]) -> Gradient:
    """The cheapest form of the checked gradient for a variable of `shape`."""
    return form_behind(gradient, shape) or Rows.of(gradient, shape)
