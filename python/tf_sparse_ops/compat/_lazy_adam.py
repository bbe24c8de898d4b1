"""The sparse update that both compatibility classes make."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_sparse_ops._backends.updates import Rows, Rule
from tf_sparse_ops._backends.views import View, float64
from tf_sparse_ops._variables import pending
from tf_sparse_ops._variables.protocols import SliceHandle


def lazy_adam(
    var: Any, slots: Sequence[Any], grad: Any, indices: Any, **hyperparameters: Any
) -> Any:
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
    return tf.group(rule.apply(view, [View.of(slot) for slot in slots], rows, float64(0)))
