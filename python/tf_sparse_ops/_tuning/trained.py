"""Finds what a model's optimizer trains."""

from __future__ import annotations

from tf_sparse_ops._private import model_names
from tf_sparse_ops._private.aliases import AnyVariable
from tf_sparse_ops._private.model_names import Model, innermost
from tf_sparse_ops.optimizers._base import FusedOptimizer
from tf_sparse_ops.optimizers._changes import Changes
from tf_sparse_ops.optimizers._plan import Plan


def trained_by(model: Model) -> list[AnyVariable]:
    """The slices and whole weights that the optimizer trains, or will from its first step on."""
    optimizer = getattr(model, "optimizer", None)
    if optimizer is None:
        raise ValueError(
            f"{model.name} has no optimizer, so it is not known what is trained. Compile it first."
        )
    while not isinstance(plan := getattr(optimizer, "_plan", None), Plan):
        if not hasattr(optimizer, "inner_optimizer"):  # As a LossScaleOptimizer has.
            return model_names.built_for(optimizer) or list(model.trainable_weights)
        optimizer = optimizer.inner_optimizer
    return list(plan.trained or plan.for_weights(model.trainable_weights).trained)


def tracking_of(model: Model) -> list[Changes]:
    """What each optimizer of the model that has `track_changes` remembers of the last delta."""
    tracking = [
        one
        for one in innermost(getattr(model, "optimizer", None))
        if isinstance(one, FusedOptimizer) and one.track_changes
    ]
    if tracking and not model.optimizer.built:
        model.optimizer.build(model.trainable_weights)
    return list(filter(None, [one._state.changes for one in tracking]))
