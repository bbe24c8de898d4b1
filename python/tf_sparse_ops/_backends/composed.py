"""Runs an update without a kernel: as reads, the rule's twin, and writes."""

from __future__ import annotations

import tensorflow as tf

from tf_sparse_ops._backends import id_ops, twins
from tf_sparse_ops._backends.dtypes import float64, widen
from tf_sparse_ops._backends.interface import Backend
from tf_sparse_ops._backends.updates import Update
from tf_sparse_ops._backends.views import View
from tf_sparse_ops._private.aliases import Op


def run(update: Update, backend: Backend) -> Op:
    """Computes the new values, and writes them."""
    return backend.write_together(*new_values(update, backend))


def new_values(update: Update, backend: Backend) -> tuple[list[View], tuple[tf.Tensor, ...]]:
    """The parts of the variable and of its slots that `update` changes, and their new values."""
    kind, ids, decay = update.rule.kind, update.ids, update.weight_decay
    arguments = kind.flags | {
        name: value if name in kind.flags else float64(value)
        for name, value in update.rule.arguments.items()
    }
    views = [view.at(ids) for view in (update.variable, *update.slots)]
    weights, *others = [widen(backend.read(view)) for view in views]
    if update.gradient is not None:
        gradient = widen(update.gradient)
        if ids is not None and update.bags is not None:
            gradient = update.bags.to_rows(gradient, ids.values)
        if ids is not None and kind.sums_repeats:
            gradient = id_ops.sum_repeats(gradient, ids.values, ids.axis, to_all=True)
        if update.clip_value is not None:
            gradient = tf.clip_by_value(gradient, -update.clip_value, update.clip_value)
        others.append(tf.ensure_shape(gradient, views[0].shape))  # It must not be broadcast.
    if decay is not None and kind.rate is not None:
        share = tf.cast(float64(decay) * arguments[kind.rate], weights.dtype)
        # A decay of 0 must not turn inf into NaN.
        weights -= tf.math.multiply_no_nan(weights, share)
    weights, *slots = twins.TWINS[update.rule.name](weights, *others, **arguments)
    if update.rounding is not None:
        offsets = tf.reshape(id_ops.offsets_of(views[0].region), tf.shape(weights))
        weights = update.rounding.apply(weights, update.variable.dtype, offsets)
    return views, (weights, *slots)
