"""The sparse update that both compatibility classes make."""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf

from tf_sparse_ops import _backends
from tf_sparse_ops._backends.dtypes import float64
from tf_sparse_ops._backends.updates import Rule
from tf_sparse_ops._gradients.forms import Rows
from tf_sparse_ops._private import tf_names
from tf_sparse_ops._private.aliases import Op, Value
from tf_sparse_ops._variables import access
from tf_sparse_ops._variables.protocols import SliceHandle


def lazy_adam(
    var: tf.Variable,
    slots: Sequence[tf.Variable],
    grad: tf.Tensor,
    indices: tf.Tensor,
    **hyperparameters: Value,
) -> Op:
    """Adam, or with a third slot AMSGrad, on the rows `indices`. Returns the op in a graph."""
    replica, handle = tf_names.updated_replica(), var.handle
    rows = Rows.of(tf.IndexedSlices(grad, indices), tuple(var.shape))
    if isinstance(handle, SliceHandle):
        view = handle.fixed_view()
    else:
        view = access.for_writing(var, rows.ids, replica=replica)
    rule = Rule(
        "Adam" if len(slots) == 2 else "AdamWithAmsgrad",
        {name: float64(value) for name, value in hyperparameters.items()},
    )
    moments = [access.for_writing(slot, rows.ids, replica=replica) for slot in slots]
    return tf.group(_backends.update([rows.to_update(rule, view, moments)]))
