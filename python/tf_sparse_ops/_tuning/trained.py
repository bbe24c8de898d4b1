"""Finds what a model's optimizer trains."""

from __future__ import annotations

from tf_sparse_ops._private import model_names, tf_names
from tf_sparse_ops._private.aliases import AnyVariable
from tf_sparse_ops._private.model_names import Model
from tf_sparse_ops._variables.core import weight_of
from tf_sparse_ops.optimizers._slice_optimizer import _Plan, _revive


def trained_by(model: Model) -> list[AnyVariable]:
    """The slices and whole weights that the optimizer trains, or will from its first step on."""
    optimizer = getattr(model, "optimizer", None)
    if optimizer is None:
        raise ValueError(
            f"{model.name} has no optimizer, so it is not known what is trained. Compile it first."
        )
    while not isinstance(plan := getattr(optimizer, "_plan", None), _Plan):
        if not hasattr(optimizer, "inner_optimizer"):  # As a LossScaleOptimizer has.
            return model_names.built_for(optimizer) or list(model.trainable_weights)
        optimizer = optimizer.inner_optimizer
    if plan.trained:
        return list(plan.trained)
    weights = list(model.trainable_weights)
    slices = plan.slices
    if any(isinstance(part, dict) for part in slices):
        slices = _revive(slices, plan.saved_weights, weights)
    sliced = {tf_names.unique_id(weight_of(part)) for part in slices}
    others = [weight for weight in weights if tf_names.unique_id(weight) not in sliced]
    return [*slices, *(others if plan.others == "train" else [])]
