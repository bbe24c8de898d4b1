"""The methods by which an optimizer's state follows a change in what it trains."""

from __future__ import annotations

from collections.abc import Iterable

import tensorflow as tf

from tf_sparse_ops._private import model_names, tf_names
from tf_sparse_ops._private.aliases import AnyVariable, Optimizer, Value
from tf_sparse_ops._variables.core import weight_of
from tf_sparse_ops.optimizers import _carrying, _resetting
from tf_sparse_ops.optimizers._carrying import Replacement
from tf_sparse_ops.optimizers._checkpoints import KeepsState
from tf_sparse_ops.optimizers._nesting import nested
from tf_sparse_ops.optimizers._state import State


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
        *wrappers, inner = nested(self, variable)
        if not isinstance(vars(inner).get("_state"), State):
            raise TypeError(
                f"reset_rows needs one of tf_sparse_ops.optimizers, but {inner.name} is stock."
            )
        _check_loaded([*wrappers, inner], "reset rows")
        rows = _resetting.rows_of(variable, ids)
        for plan in (one._plan for one in wrappers if "_plan" in vars(one)):
            plan.copies.reset(variable, rows)
            variable = plan.copies.of(variable)
        inner._reset(variable, rows)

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
        _check_loaded(nested(old), "give its state")
        built = [one for one in nested(old) if one.built]
        if not built:
            raise ValueError(f"{old.name} is not built, so it has no state to carry over.")
        if any(not isinstance(one, tuple | list) or len(one) not in (2, 3) for one in replaced):
            raise TypeError("Each item of replaced must be (old, new) or (old, new, sources).")
        if not self.built:
            successors = {tf_names.unique_id(one[0]): one[1] for one in replaced}
            weights = (
                built[0]._plan.weights
                if "_plan" in vars(built[0])
                else model_names.built_for(built[0])
            )
            if any(weight_of(weight) is not weight for weight in weights):
                raise ValueError(f"{old.name} trains slices, so build {self.name} first.")
            self.build([successors.get(tf_names.unique_id(w), w) for w in weights])
        _carrying.carry_over(self, old, replaced, axis)


def _check_loaded(optimizers: Iterable[Optimizer], action: str) -> None:
    for one in optimizers:
        if isinstance(one, KeepsState):
            one._check_loaded(action)
