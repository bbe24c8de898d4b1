"""Dynamic loss scaling that keeps sparse gradients sparse."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_sparse_ops._backends import assertions
from tf_sparse_ops._backends.dtypes import to_reals
from tf_sparse_ops._gradients import stand_ins
from tf_sparse_ops._gradients.forms import Bagged
from tf_sparse_ops._private import keras_names, model_names, tf_names
from tf_sparse_ops._private.aliases import AnyVariable, TapeGradient
from tf_sparse_ops._private.keras_names import Store
from tf_sparse_ops._variables import replicas
from tf_sparse_ops.optimizers._base import register
from tf_sparse_ops.optimizers._saving.keeping import KeepsState
from tf_sparse_ops.optimizers._slice_optimizer import SliceOptimizer
from tf_sparse_ops.optimizers._step.step import after_checks
from tf_sparse_ops.optimizers._step.uneven_batches import by_batch_size
from tf_sparse_ops.optimizers._wrapper import Wrapper

_OWN_VARIABLES = 4  # Two that every optimizer has, and then the step counter and the scale.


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

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Keras makes these in `build`, so that a load before it would lose them.
        scale = keras.initializers.Constant(self.initial_scale)
        self.__dict__.update(
            step_counter=self.add_variable((), dtype="int", name="step_counter"),
            dynamic_scale=self.add_variable((), scale, "float32", name="dynamic_scale"),
        )

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "loss_scale_factor" and value is not None:
            raise AttributeError(
                "A LossScaleOptimizer finds its own scale, and takes no fixed one."
            )
        super().__setattr__(name, value)

    def _var_key(self, variable: AnyVariable) -> str:
        return tf_names.unique_id(variable)

    def build(self, var_list: Sequence[AnyVariable]) -> None:
        """Builds the inner optimizer."""
        if self.built:
            return
        var_list = keras_names.weights_to_build_for(var_list)
        with tf_names.creation_scope(), self._without_state():
            self.inner_optimizer.build(var_list)
            keras.optimizers.Optimizer.build(self, var_list)

    @tf.autograph.experimental.do_not_convert
    def apply(
        self,
        grads: Sequence[TapeGradient | None],
        trainable_variables: Sequence[AnyVariable] | None = None,
    ) -> None:
        """Unscales and applies the gradients if they are finite, and adapts the scale."""
        if len(grads) == 0:
            return
        if not self.built and trainable_variables is not None:
            with keras.name_scope(self.name, caller=self):
                self.build(trainable_variables)
        inner, variables = self.inner_optimizer, trainable_variables
        checks: list[tf.Tensor] = []
        if isinstance(inner, SliceOptimizer):
            # A look at the gradients of whole weights would keep them in the graph.
            grads, variables, checks = inner._cut(grads, variables)
        with after_checks(self, checks, variables or model_names.built_for(self)):
            super().apply(grads, variables)

    def _stateful_handle_finite_grads(
        self, grads: Sequence[TapeGradient | None], variables: Sequence[AnyVariable] | None
    ) -> None:
        """As in Keras, but the gradient of a table keeps its one row for each bag."""
        scale = tf.convert_to_tensor(self.dynamic_scale)

        def unscaled(grad: TapeGradient | None, variable: AnyVariable) -> TapeGradient | None:
            if grad is None or self._overwrite_variable_with_gradient(variable):
                return grad
            if isinstance(grad, tf.IndexedSlices) and isinstance(
                stand_ins.form_behind(grad), Bagged
            ):
                return stand_ins.scaled(grad, lambda x: x / tf.cast(scale, x.dtype))
            return keras.ops.divide(grad, scale)

        own = map(unscaled, grads, variables or model_names.built_for(self))
        self.inner_optimizer.apply(list(own), variables)
        grows = tf.equal(self.step_counter, self.dynamic_growth_steps - 1)
        self.dynamic_scale.assign(tf.where(grows, 2 * scale, scale))
        self.step_counter.assign((self.step_counter + 1) * tf.cast(~grows, self.step_counter.dtype))

    def scale_loss(self, loss: tf.Tensor) -> tf.Tensor:
        """Multiplies by the scale."""
        return keras.ops.multiply(by_batch_size(loss), self.dynamic_scale)

    def set_weights(self, weights: Sequence[np.ndarray]) -> None:
        """Sets `variables`, which end with those of the inner optimizer."""
        self.inner_optimizer.set_weights(weights[_OWN_VARIABLES:])
        super().set_weights(weights[:_OWN_VARIABLES])

    def check_finite(self, grads: Sequence[TapeGradient | None]) -> tf.Tensor:
        """Whether every gradient of every replica is finite."""

        def values(grad: TapeGradient | None) -> tf.Tensor | None:
            if isinstance(grad, tf.IndexedSlices):
                form = stand_ins.form_behind(grad)
                return form.probes() if isinstance(form, Bagged) else values(grad.values)
            return None if grad is None else to_reals(tf.convert_to_tensor(grad))

        finite = super().check_finite([values(grad) for grad in grads])
        if (failed := assertions.failure()) is not None:
            finite &= ~failed
        context = tf.distribute.get_replica_context()
        if context is None or context.num_replicas_in_sync == 1:
            return finite
        return context.all_reduce(tf.distribute.ReduceOp.SUM, tf.cast(~finite, tf.float32)) < 1

    def load_own_variables(self, store: Store) -> None:
        """Reads the scale from a Keras file. The inner optimizer loads its own state."""
        count = len(store.keys())
        if not isinstance(self.inner_optimizer, KeepsState):  # A stock one has only this copy.
            load = keras_names.load_under_way()
            if load is not None and load.model is not None and count > len(self.variables):
                with replicas.scope_of(self.dynamic_scale):
                    self.build(load.model.trainable_weights)
            if count == len(self.variables):
                super().load_own_variables(store)
                return
        # Before `build`, format 2 has no scale. It goes on with the inner counter and rate.
        own = [np.asarray(store[str(i)]) for i in (2, 3) if count > _OWN_VARIABLES]
        if [value.shape for value in own] == [(), ()]:
            self.step_counter.assign(own[0])
            self.dynamic_scale.assign(own[1])
