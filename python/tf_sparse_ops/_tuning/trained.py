"""Finds what a model's optimizer trains."""

from __future__ import annotations

from tf_sparse_ops._private import model_names, versions
from tf_sparse_ops._private.aliases import AnyVariable
from tf_sparse_ops._private.model_names import Model
from tf_sparse_ops.optimizers._base import FusedOptimizer
from tf_sparse_ops.optimizers._changes import Changes
from tf_sparse_ops.optimizers._nesting import innermost, nested


def trained_by(model: Model) -> list[AnyVariable]:
    """The slices and whole weights that the optimizer trains, or will from its first step on."""
    optimizer = getattr(model, "optimizer", None)
    if optimizer is None:
        raise ValueError(
            f"{model.name} has no optimizer, so it is not known what is trained. Compile it first."
        )
    found: list[AnyVariable] = []
    for weight in _known_weights(model):
        plans = [one._plan for one in nested(optimizer, weight) if "_plan" in vars(one)]
        found += plans[0].revived(model.trainable_weights).parts(weight) if plans else [weight]
    return found


def _known_weights(model: Model) -> list[AnyVariable]:
    """What the optimizer was built for, some of which may be frozen by now."""
    for one in nested(model.optimizer):
        if known := one._plan.weights if "_plan" in vars(one) else model_names.built_for(one):
            return list(known)
        if "_plan" in vars(one) or versions.is_multi_optimizer(one):
            break
    return list(model.trainable_weights)


def tracking_of(model: Model) -> list[Changes]:
    """What each optimizer of the model that has `track_changes` remembers of the last delta."""
    tracking = [
        one
        for one in innermost(getattr(model, "optimizer", None))
        if isinstance(one, FusedOptimizer) and one.track_changes
    ]
    if not all(one.built for one in tracking):
        model.optimizer.build(model.trainable_weights)
    return list(filter(None, [one._state.changes for one in tracking]))
