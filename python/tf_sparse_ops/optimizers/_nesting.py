"""Finds the optimizers that others wrap, whether those are ours or Keras's."""

from __future__ import annotations

from tf_sparse_ops._private import keras_names, versions
from tf_sparse_ops._private.aliases import AnyVariable, Optimizer
from tf_sparse_ops._variables.core import weight_of
from tf_sparse_ops.optimizers._slices.plan import Plan


def plan_of(optimizer: Optimizer) -> Plan | None:
    """What `optimizer` trains, if it is a `SliceOptimizer` for Keras 3 or for tf_keras."""
    return vars(optimizer).get("_plan")


def nested(optimizer: Optimizer, part: AnyVariable | None = None) -> list[Optimizer]:
    """`optimizer` and all those inside it, outermost first.

    With `part`, a weight or slice, only those that its gradient passes through.
    """
    found, waiting, is_cut = [], [optimizer], False
    while waiting:
        found.append(one := waiting.pop(0))
        is_cut |= plan_of(one) is not None  # Only what is inside a SliceOptimizer sees slices.
        if not versions.is_multi_optimizer(one):
            waiting += filter(None, [getattr(one, "inner_optimizer", None)])
        elif part is None:
            waiting += keras_names.choices_of(one)
        else:
            waiting.append(keras_names.choice_of(one, part if is_cut else weight_of(part)))
    return found


def innermost(optimizer: Optimizer, part: AnyVariable | None = None) -> list[Optimizer]:
    """Those among `nested` that update weights themselves."""
    return [
        one
        for one in nested(optimizer, part)
        if not (hasattr(one, "inner_optimizer") or versions.is_multi_optimizer(one))
    ]
