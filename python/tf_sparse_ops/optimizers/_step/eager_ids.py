"""Lets a step that makes its slice from each batch train eagerly as it would in a `tf.function`.

There, `SliceVariable(table, indices=batch)` is a moving index set. Eagerly the ids are known, so it
is a fixed slice, and only the second batch shows that they move.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping

from tf_sparse_ops._geometry.region import Region
from tf_sparse_ops._private.aliases import AnyVariable
from tf_sparse_ops._variables.core import SliceCore, moving_of
from tf_sparse_ops._variables.selections import Moving, Selection
from tf_sparse_ops._variables.slice_variable import SliceVariable
from tf_sparse_ops.optimizers._step.trained import Trained, target_id


def known_form(
    variable: AnyVariable,
    trained: Mapping[str, Trained],
    replace: Callable[[AnyVariable, AnyVariable], None],
) -> AnyVariable:
    """`variable`, or for a new slice at an eager tensor of ids, one that there is state for.

    `replace` makes the optimizer keep the state of a fixed slice for a moving set instead.
    """
    if not (_tensor_ids(variable) or moving_of(variable)) or target_id(variable) in trained:
        return variable
    targets = (one.variable for one in trained.values())
    earlier = [v for v in targets if _tensor_ids(v) and v.parent is variable.parent]
    for other in earlier:
        if other._digest == variable._digest:
            return other
    if len(earlier) == 1:
        replace(earlier[0], _as_moving(earlier[0]))
    is_known = moving_of(variable) or target_id(variable.parent) not in trained
    return variable if is_known else _as_moving(variable)


def _tensor_ids(variable: AnyVariable) -> Moving | None:
    return variable._selection.tensor_ids if isinstance(variable, SliceCore) else None


def _as_moving(fixed: SliceCore) -> SliceVariable:
    """The moving set that the arguments of `fixed` would have made in a `tf.function`."""
    parent = fixed.parent
    base = parent._region if isinstance(parent, SliceCore) else Region.whole(tuple(parent.shape))
    return SliceVariable(parent, Selection(base, _tensor_ids(fixed)), name=fixed._name)
