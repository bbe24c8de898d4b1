"""The sparse update that both compatibility classes make."""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf

from tf_sparse_ops import _backends
from tf_sparse_ops._backends.dtypes import float64
from tf_sparse_ops._backends.updates import Rule
from tf_sparse_ops._backends.views import View
from tf_sparse_ops._gradients.forms import Rows
from tf_sparse_ops._private.aliases import Op, Value
from tf_sparse_ops._variables import pending
from tf_sparse_ops._variables.protocols import SliceHandle


def lazy_adam(
    var: tf.Variable,
    slots: Sequence[tf.Variable],
    grad: tf.Tensor,
    indices: tf.Tensor,
    **hyperparameters: Value,
) -> Op:
    """Adam, or with a third slot AMSGrad, on the rows `indices`. Returns the op in a graph."""
    # Inside a strategy's update, `handle` is that of the copy being updated.
    shape, handle = tuple(var.shape), var.handle
    view = handle.fixed_view() if isinstance(handle, SliceHandle) else View.of(var)
    if not isinstance(handle, SliceHandle):
        pending.before_read(var)
    rule = Rule(
        "Adam" if len(slots) == 2 else "AdamWithAmsgrad",
        {name: float64(value) for name, value in hyperparameters.items()},
    )
    rows = Rows.of(tf.IndexedSlices(grad, indices), shape)
    return tf.group(_backends.update([rows.to_update(rule, view, list(map(View.of, slots)))]))
