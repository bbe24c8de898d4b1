"""Finds what a model's optimizer trains."""

from __future__ import annotations

from tf_sparse_ops._private import model_names, versions
from tf_sparse_ops._private.aliases import AnyVariable
from tf_sparse_ops._private.model_names import Model
from tf_sparse_ops.optimizers._base import FusedOptimizer
from tf_sparse_ops.optimizers._features.changes import Changes
from tf_sparse_ops.optimizers._nesting import innermost, nested, plan_of
from tf_sparse_ops.optimizers._slices.plan import was_sliced


def trained_by(model: Model) -> list[AnyVariable]:
    """The slices and whole weights that the optimizer trains, or will from its first step on."""
    optimizer = getattr(model, "optimizer", None)
    if optimizer is None:
        raise ValueError(
            f"{model.name} has no optimizer, so it is not known what is trained. Compile it first, "
            "or pass slices=."
        )
    found: list[AnyVariable] = []
    for weight in _known_weights(model):
        plan = next(filter(None, map(plan_of, nested(optimizer, weight))), None)
        found += plan.revived(model.trainable_weights).parts(weight) if plan else [weight]
    return found


def check_optimizer_is_the_trainer(model: Model) -> None:
    """Raises if a `SliceOptimizer` has been replaced by one that has not trained anything."""
    if any(map(plan_of, nested(model.optimizer))) or model.optimizer.iterations.numpy():
        return
    if any(map(was_sliced, model.trainable_weights)):
        raise ValueError(
            f"{model.name} had a SliceOptimizer, but has been compiled again with an optimizer "
            "that has taken no step, as keras-hub's compile(sampler=...) does. To save the slices "
            "that were trained, call save_delta(model, path, slices=slices). If it had "
            'others="train", add the weights that have no slice to that list.'
        )


def _known_weights(model: Model) -> list[AnyVariable]:
    """What the optimizer was built for, some of which may be frozen by now."""
    for one in nested(model.optimizer):
        plan = plan_of(one)
        if known := plan.weights if plan else model_names.built_for(one):
            return list(known)
        if plan or versions.is_multi_optimizer(one):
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
    return [f for one in tracking for f in one._state.features if isinstance(f, Changes)]
