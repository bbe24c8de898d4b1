"""Finds what a model's optimizer trains."""

from __future__ import annotations

from tf_sparse_ops._private import model_names, versions
from tf_sparse_ops._private.aliases import AnyVariable, Optimizer
from tf_sparse_ops._private.model_names import Model
from tf_sparse_ops.optimizers import _resetting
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
    """What each optimizer of the model that has `track_changes` knows, brought up to date."""
    waiting: list[Optimizer] = [getattr(model, "optimizer", None)]
    found: list[Changes] = []
    while waiting:
        optimizer = waiting.pop(0)
        if versions.is_multi_optimizer(optimizer):
            waiting += optimizer.optimizers
        elif hasattr(optimizer, "inner_optimizer"):
            waiting.append(optimizer.inner_optimizer)
        elif isinstance(optimizer, FusedOptimizer) and optimizer.track_changes:
            if not model.optimizer.built:
                model.optimizer.build(model.trainable_weights)
            for one in optimizer._state.trained.values():
                _resetting.reset_renewed(one, optimizer)
            found += filter(None, [optimizer._state.changes])
    return found
