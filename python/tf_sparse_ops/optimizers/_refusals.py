"""The uses of an optimizer that cannot work. Each is refused before a step writes anything."""

from __future__ import annotations

import collections
from collections.abc import Sequence

import keras
import tensorflow as tf

from tf_sparse_ops._gradients.forms import Gradient
from tf_sparse_ops._private import keras_names, tf_names
from tf_sparse_ops._private.aliases import AnyVariable
from tf_sparse_ops._private.keras_names import label
from tf_sparse_ops._tables.keys import keys_of
from tf_sparse_ops._variables import replicas
from tf_sparse_ops._variables.core import moving_of, weight_of
from tf_sparse_ops.optimizers._state import Trained

# The methods of Keras's step, none of which ours calls.
_STEP_METHODS = frozenset(
    {
        "update_step",
        "assign",
        "assign_add",
        "assign_sub",
        "_all_reduce_sum_gradients",
        "_apply_weight_decay",
        "_backend_apply_gradients",
        "_backend_increment_gradient_accumulators",
        "_backend_maybe_overwrite_model_variables",
        "_backend_reset_gradient_accumulators",
        "_backend_update_step",
        "_check_variables_are_known",
        "_clip_by_norm",
        "_clip_gradients",
        "_distributed_tf_update_step",
        "_filter_empty_gradients",
        "_overwrite_model_variables_with_average_value",
        "_update_model_variables_moving_average",
    }
)


def check_overrides(optimizer: keras.optimizers.Optimizer) -> None:
    """Raises if `optimizer` overrides a method that would never be called."""
    libraries = ("keras.", "tensorflow.", "tf_sparse_ops.")
    owners = [cls for cls in type(optimizer).__mro__ if not cls.__module__.startswith(libraries)]
    for owner in (optimizer, *owners):
        for name in _STEP_METHODS & vars(owner).keys():
            raise TypeError(
                f"{type(optimizer).__name__} overrides {name}, which the fused step does not call. "
                "Override apply, or derive from the stock Keras optimizer."
            )


def check_placement(
    optimizer: keras.optimizers.Optimizer, variables: Sequence[AnyVariable]
) -> None:
    """Raises unless a step here would update each copy of each variable once."""
    running = tf.distribute.get_strategy()
    if tf.distribute.has_strategy() and tf.distribute.in_cross_replica_context():
        raise RuntimeError("Call apply_gradients inside Strategy.run, not across replicas.")
    counter = keras_names.OptimizerState(optimizer).calls
    for variable in (*variables, counter):
        name = f"The optimizer {optimizer.name}" if variable is counter else label(variable)
        if replicas.is_mirrored(variable):
            strategy = tf_names.strategy_of(variable)
            if strategy.extended is not running.extended and (
                strategy.num_replicas_in_sync > 1 or running.num_replicas_in_sync > 1
            ):
                raise RuntimeError(
                    f"{name} has a copy on each replica of a {type(strategy).__name__}, but this "
                    "step would not reach them all. Call apply_gradients inside its run."
                )
        if running.num_replicas_in_sync == 1:
            continue
        if replicas.is_mirrored(variable) != replicas.is_mirrored(counter):
            inside, outside = name, f"the optimizer {optimizer.name}"
            if replicas.is_mirrored(counter):
                inside, outside = outside, inside
            raise ValueError(
                f"Of a variable and its optimizer, {inside} was made in the strategy's scope and "
                f"{outside} outside it. Make both in the scope."
            )
        if tf_names.stored(variable).synchronization == tf.VariableSynchronization.ON_READ:
            raise ValueError(f"{name} is synchronized on read, so it cannot be trained.")


def check_slots(trained: Sequence[Trained], needed: Sequence[str]) -> None:
    """Raises if an option that needs state was turned on after the state was made."""
    for one in trained:
        for name in needed:
            if name not in one.slots:
                raise ValueError(
                    f"The optimizer's options now need a slot {name!r} for {label(one.variable)}, "
                    "but they did not when it was built. Make a new optimizer."
                )


def check_gradients(
    trained: Sequence[Trained], gradients: Sequence[Gradient], variables: Sequence[AnyVariable]
) -> None:
    """Raises for sparse gradients that the state has no place for."""
    uses = collections.Counter(trained)
    for one, gradient, variable in zip(trained, gradients, variables, strict=True):
        if moving_of(variable) and uses[one] > 1:
            raise ValueError(
                f"{variable.name} is a moving index set, so no other may train the same parent "
                "in one step: rows in both would count twice. Join their indices."
            )
        if one.accumulator is not None and uses[one] > 1:
            raise ValueError(
                f"{label(variable)} is passed twice, but gradient accumulation keeps one sum for "
                "it. Add the two gradients."
            )
        keeps_rows = one.average is not None or one.accumulator is not None
        if keeps_rows and gradient.ids is not None and gradient.ids.axis != one.axis:
            raise ValueError(
                f"With use_ema or gradient accumulation, {variable.name} takes ids only along "
                f"axis {one.axis}, which the optimizer was built for."
            )


def check_ids_are_rows(
    optimizer: keras.optimizers.Optimizer,
    gradients: Sequence[Gradient],
    variables: Sequence[AnyVariable],
) -> None:
    """Raises for ids along another axis than the first, for an optimizer with state by row."""
    for gradient, variable in zip(gradients, variables, strict=True):
        if gradient.ids is not None and gradient.ids.axis != 0:
            raise ValueError(
                f"{type(optimizer).__name__} has state by row, so it takes ids only along axis 0, "
                f"but {variable.name} has them along axis {gradient.ids.axis}."
            )


def check_whole_tables(variables: Sequence[AnyVariable]) -> None:
    """Raises for a slice of a table with keys."""
    for variable in variables:
        if (weight := weight_of(variable)) is not variable and keys_of(weight) is not None:
            raise ValueError(
                f"{variable.name} is a slice of {label(weight)}, whose rows pass from key to key. "
                "Train the whole table."
            )


def check_lookups_said_their_mode(trained: Sequence[Trained]) -> None:
    """Raises for a table with keys that would never get one."""
    for one in trained:
        if one.keys is not None and one.keys.mode_was_unsaid:
            raise ValueError(
                f"The lookup in {label(one.variable)} was not told that this is training, so no "
                "key can get a row. Pass training=True, and give a subclassed model's call a "
                "`training` argument. With training=False, only the known keys are trained."
            )


def check_owner(optimizer: keras.optimizers.Optimizer, one: Trained) -> list[tf.Operation]:
    """Raises, now or by the ops, once another optimizer resets the rows of a table with keys."""
    message = (
        f"Another optimizer has been built for {label(one.variable)} since this one. A "
        "DynamicEmbedding can have only one; make a new optimizer."
    )
    return [] if one.keys is None else one.keys.ownership.check(optimizer, message)
