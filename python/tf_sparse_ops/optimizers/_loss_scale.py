"""Dynamic loss scaling that keeps sparse gradients sparse."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_sparse_ops._backends.dtypes import to_reals
from tf_sparse_ops._private import tf_names
from tf_sparse_ops._private.aliases import AnyVariable, TapeGradient
from tf_sparse_ops._private.keras_names import Store
from tf_sparse_ops.optimizers._base import register
from tf_sparse_ops.optimizers._checkpoints import KeepsState
from tf_sparse_ops.optimizers._slice_optimizer import SliceOptimizer
from tf_sparse_ops.optimizers._wrapper import Wrapper


@register
class LossScaleOptimizer(Wrapper, keras.optimizers.LossScaleOptimizer):
    """`keras.optimizers.LossScaleOptimizer`, which checks only the rows of a sparse gradient.

    The stock class works around our optimizers too, but builds a table-sized mask on each step, and
    looks only at the first replica's gradients.

    >>> optimizer = tso.optimizers.LossScaleOptimizer(tso.optimizers.SGD(), initial_scale=8.0)
    >>> float(optimizer.scale_loss(tf.constant(0.5)))
    4.0

    Args:
        inner_optimizer: The optimizer that gets the unscaled gradients.
        **kwargs: The other arguments of the Keras class, which may also come by position.
    """

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "loss_scale_factor" and value is not None:
            raise AttributeError(
                "A LossScaleOptimizer finds its own scale, and takes no fixed one."
            )
        super().__setattr__(name, value)

    def _var_key(self, variable: AnyVariable) -> str:
        return tf_names.unique_id(variable)

    def build(self, var_list: Sequence[AnyVariable]) -> None:
        """Creates the scale, and builds the inner optimizer."""
        if self.built:
            return
        with tf_names.creation_scope(), self._without_state():
            super().build(var_list)
            self._load_scale(self.__dict__.pop("_waiting_scale", ()))

    @tf.autograph.experimental.do_not_convert
    def apply(
        self,
        grads: Sequence[TapeGradient | None],
        trainable_variables: Sequence[AnyVariable] | None = None,
    ) -> None:
        """Unscales and applies the gradients if they are finite, and adapts the scale."""
        inner = self.inner_optimizer
        if not isinstance(inner, SliceOptimizer) or len(grads) == 0:
            super().apply(grads, trainable_variables)
            return
        if not self.built and trainable_variables is not None:
            with keras.name_scope(self.name, caller=self):
                self.build(trainable_variables)
        # A look at the gradients of whole weights would keep them in the graph.
        parts, variables, checks = inner._cut(grads, trainable_variables)
        with tf.control_dependencies([tf.group(checks)]):
            super().apply(parts, variables)

    def scale_loss(self, loss: tf.Tensor) -> tf.Tensor:
        """Multiplies by the scale, which before `build` may be one that was loaded."""
        waiting = vars(self).get("_waiting_scale")
        return loss * float(waiting[1]) if waiting else super().scale_loss(loss)

    def check_finite(self, grads: Sequence[TapeGradient | None]) -> tf.Tensor:
        """Whether every gradient of every replica is finite."""

        def values(grad: TapeGradient | None) -> tf.Tensor | None:
            if isinstance(grad, tf.IndexedSlices):
                return values(grad.values)
            return None if grad is None else to_reals(tf.convert_to_tensor(grad))

        finite = super().check_finite([values(grad) for grad in grads])
        context = tf.distribute.get_replica_context()
        if context is None or context.num_replicas_in_sync == 1:
            return finite
        return context.all_reduce(tf.distribute.ReduceOp.SUM, tf.cast(~finite, tf.float32)) < 1

    def load_own_variables(self, store: Store) -> None:
        """Reads the scale from a Keras file. The inner optimizer loads its own state."""
        if not isinstance(self.inner_optimizer, KeepsState):  # A stock one has only this copy.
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
            self.__dict__["_waiting_scale"] = scale

    def _load_scale(self, values: Sequence[np.ndarray]) -> None:
        for variable, value in zip((self.step_counter, self.dynamic_scale), values, strict=False):
            variable.assign(value)
