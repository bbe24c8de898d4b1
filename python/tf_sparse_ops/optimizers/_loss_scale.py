"""Dynamic loss scaling that keeps sparse gradients sparse."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_sparse_ops._backends.views import to_reals
from tf_sparse_ops._private import tf_names
from tf_sparse_ops.optimizers._base import register
from tf_sparse_ops.optimizers._wrapper import Wrapper


@register
class LossScaleOptimizer(Wrapper, keras.optimizers.LossScaleOptimizer):
    """`keras.optimizers.LossScaleOptimizer`, which checks only the rows of a sparse gradient.

    The stock class works around our optimizers too, but builds a table-sized mask on each step, and
    looks only at the first replica's gradients.
    """

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "loss_scale_factor" and value is not None:
            raise AttributeError(
                "A LossScaleOptimizer finds its own scale, and takes no fixed one."
            )
        super().__setattr__(name, value)

    def _var_key(self, variable: Any) -> str:
        return tf_names.unique_id(variable)

    def build(self, var_list: Sequence[Any]) -> None:
        """Creates the scale, and builds the inner optimizer."""
        if self.built:
            return
        with tf_names.creation_scope(), self._without_state():
            super().build(var_list)
            self._load_scale(vars(self).pop("_waiting_scale", ()))

    def scale_loss(self, loss: tf.Tensor) -> tf.Tensor:
        """Multiplies by the scale, which before `build` may be one that was loaded."""
        waiting = vars(self).get("_waiting_scale")
        return loss * float(waiting[1]) if waiting else super().scale_loss(loss)

    def check_finite(self, grads: Sequence[Any]) -> tf.Tensor:
        """Whether every gradient of every replica is finite."""

        def values(grad: Any) -> Any:
            if isinstance(grad, tf.IndexedSlices):
                return values(grad.values)
            return None if grad is None else to_reals(tf.convert_to_tensor(grad))

        finite = super().check_finite([values(grad) for grad in grads])
        context = tf.distribute.get_replica_context()
        if context is None or context.num_replicas_in_sync == 1:
            return finite
        return context.all_reduce(tf.distribute.ReduceOp.SUM, tf.cast(~finite, tf.float32)) < 1

    def load_own_variables(self, store: Any) -> None:
        """Reads the scale from a Keras file. The inner optimizer loads its own state."""
        if not hasattr(
            self.inner_optimizer, "_targets"
        ):  # A stock one has only this copy to go by.
            super().load_own_variables(store)
            return
        own = [np.asarray(store[str(i)]) for i in range(min(len(store.keys()), 4))]
        # Saved before it was built, its entry goes on with the inner counter and learning rate.
        scale = (
            tuple(own[2:]) if len(store.keys()) > 4 and own[2].shape == own[3].shape == () else ()
        )
        if self.built:
            self._load_scale(scale)
        else:
            vars(self)["_waiting_scale"] = scale

    def _load_scale(self, values: Sequence[Any]) -> None:
        for variable, value in zip((self.step_counter, self.dynamic_scale), values, strict=False):
            variable.assign(value)
