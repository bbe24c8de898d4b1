"""The methods by which an optimizer's state follows a change in what it trains."""

from __future__ import annotations

from collections.abc import Iterable

import tensorflow as tf

from tf_sparse_ops._backends import id_ops
from tf_sparse_ops._backends.views import Ids
from tf_sparse_ops._private import model_names, tf_names, versions
from tf_sparse_ops._private.aliases import AnyVariable, Optimizer, Value
from tf_sparse_ops._private.keras_names import OptimizerState, label
from tf_sparse_ops._variables.core import moving_of, weight_of
from tf_sparse_ops.optimizers._nesting import innermost, nested, plan_of
from tf_sparse_ops.optimizers._saving import carrying
from tf_sparse_ops.optimizers._saving.carrying import Replacement
from tf_sparse_ops.optimizers._saving.keeping import KeepsState


class Continues:
    """Goes among the bases of our optimizers and of those that wrap one."""

    @tf.autograph.experimental.do_not_convert
    def reset_rows(self: Optimizer, variable: AnyVariable, ids: Value) -> None:
        """Gives some rows the state of rows that were never trained. Their values stay.

        With `use_ema` their average becomes their value, so write any new values first.

        Args:
            variable: A variable or slice that the optimizer was built for.
            ids: Positions along its first axis.
        """
        keeper = keeper_of(self, variable)
        keeper._check_loaded("reset rows")
        keeper._reset(variable, _rows_of(variable, ids))

    def carry_over(
        self: Optimizer, old: Optimizer, replaced: Iterable[Replacement] = (), *, axis: int = 0
    ) -> None:
        """Takes over the counters of `old`, and the state of each element that both train.

        All else has the state of what was never trained. The learning rate stays this optimizer's.
        Give the new weights their values first, and call this eagerly.

        Args:
            old: A built optimizer with the same rule, ours or stock. It may be this one.
            replaced: For each weight that has a successor, `(old_weight, new_weight)`, where
                elements keep their coordinates, or `(old_weight, new_weight, sources)`, where new
                row `i` continues old row `sources[i]`, or is fresh if that is -1.
            axis: The axis that `sources` runs along.
        """
        replaced = list(replaced)
        if not tf.executing_eagerly() or tf_names.replica_id() is not None:
            raise RuntimeError("Call carry_over eagerly, and outside Strategy.run.")
        for one in nested(old):
            if isinstance(one, KeepsState):
                one._check_loaded("give its state")
        built = [one for one in nested(old) if one.built]
        if not built:
            raise ValueError(f"{old.name} is not built, so it has no state to carry over.")
        if any(not isinstance(one, tuple | list) or len(one) not in (2, 3) for one in replaced):
            raise TypeError("Each item of replaced must be (old, new) or (old, new, sources).")
        if not self.built:
            successors = {tf_names.unique_id(one[0]): one[1] for one in replaced}
            plan = plan_of(built[0])
            weights = plan.weights if plan else model_names.built_for(built[0])
            if any(weight_of(weight) is not weight for weight in weights):
                raise ValueError(f"{old.name} trains slices, so build {self.name} first.")
            self.build([successors.get(tf_names.unique_id(w), w) for w in weights])
        for new, former in _pairs_of(self, old):
            own = replaced if new is self else [x for x in replaced if new in nested(self, x[1])]
            carrying.carry_over(carrying.Side(new), carrying.Side(former), own, axis)
        if versions.is_multi_optimizer(self):
            OptimizerState(self).calls.assign(OptimizerState(old).calls)


def _pairs_of(new: Optimizer, old: Optimizer) -> list[tuple[Optimizer, Optimizer]]:
    """Which takes over from which. Of two `SplitOptimizer`s, those are the ones inside them."""
    if not versions.is_multi_optimizer(new) or type(old) is not type(new):
        return [(new, old)]
    pairs = zip(innermost(new), innermost(old), strict=True)
    return [(one, former) for one, former in pairs if one.built and former.built]


def keeper_of(optimizer: Optimizer, variable: AnyVariable) -> KeepsState:
    """The outermost of our optimizers that has state for `variable`."""
    found = nested(optimizer, variable)
    if not isinstance(found[-1], KeepsState):
        raise TypeError(
            f"reset_rows needs one of tf_sparse_ops.optimizers, but {found[-1].name} is stock."
        )
    return next(one for one in found if isinstance(one, KeepsState))


def _rows_of(variable: AnyVariable, given: Value) -> Ids:
    """Checks a user's positions along the first axis, and finds them in the optimizer's state."""
    if not variable.shape:
        raise ValueError(f"{label(variable)} is a scalar, so it has no rows.")
    ids, moving = tf.reshape(id_ops.as_ids(given, "ids"), [-1]), moving_of(variable)
    if moving is None:
        return Ids(id_ops.checked(ids, variable.shape[0]))
    if moving.axis != 0:
        raise ValueError(
            f"{variable.name} has moving indices on axis {moving.axis}, so a row of it is only a "
            "part of a row of its parent. To reset whole rows, pass its parent."
        )
    size = variable.parent.shape[0]
    return Ids(id_ops.checked(tf.reshape(tf.gather(moving.ids(size), ids), [-1]), size))
