"""Dynamic loss scaling that keeps sparse gradients sparse."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_sparse_ops import _internals
from tf_sparse_ops.optimizers._base import register


@register
class LossScaleOptimizer(keras.optimizers.LossScaleOptimizer):
    """`keras.optimizers.LossScaleOptimizer`, which checks only the rows of a sparse gradient.

    The stock class works around our optimizers too, but builds a table-sized mask on each step.
    """

    def _var_key(self, variable: Any) -> str:
        return _internals.unique_id(variable)

    def check_finite(self, grads: Sequence[Any]) -> tf.Tensor:
        """Whether every gradient is finite."""

        def values(grad: Any) -> Any:
            return values(grad.values) if isinstance(grad, tf.IndexedSlices) else grad

        return super().check_finite([values(grad) for grad in grads])
