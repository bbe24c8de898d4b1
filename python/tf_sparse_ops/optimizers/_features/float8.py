"""The scale variables of float8 layers, which are set to their gradient and take no update."""

from __future__ import annotations

from tf_sparse_ops._private.keras_names import OptimizerState
from tf_sparse_ops.optimizers._step.step import Feature, Step


class Float8Scales(Feature):
    """Takes those variables out of a step, and lets Keras set them."""

    def prepare(self, step: Step) -> None:
        scales = [i for i in step.inputs if getattr(i.variable, "overwrite_with_gradient", False)]
        if scales:
            step.inputs = [one for one in step.inputs if one not in scales]
            values = [one.gradient.values for one in scales]
            step.checks += values
            overwrite = OptimizerState(self.optimizer).overwrite_with_gradients
            step.first_writes.append(lambda: overwrite(values, [one.variable for one in scales]))
