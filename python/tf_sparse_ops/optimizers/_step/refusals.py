"""The uses of an optimizer that cannot work. Each is refused before a step writes anything."""

from __future__ import annotations

from collections.abc import Sequence

import keras
import tensorflow as tf

from tf_sparse_ops._private import keras_names, tf_names
from tf_sparse_ops._private.aliases import AnyVariable
from tf_sparse_ops._private.keras_names import label
from tf_sparse_ops._variables import replicas
from tf_sparse_ops._variables.shares import share_of


def check_overrides(optimizer: keras.optimizers.Optimizer) -> None:
    """Raises if `optimizer` overrides a method that would never be called."""
    libraries = ("keras.", "tensorflow.", "tf_sparse_ops.")
    owners = [cls for cls in type(optimizer).__mro__ if not cls.__module__.startswith(libraries)]
    for owner in (optimizer, *owners):
        for name in filter(keras_names.STEP_METHODS.fullmatch, vars(owner)):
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
        if running.num_replicas_in_sync == 1 or share_of(variable):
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
