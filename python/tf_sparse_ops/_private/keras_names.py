"""Private names of Keras: variables, layers, optimizers and files."""

from __future__ import annotations

import sys
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend import Variable as KerasVariable
from keras.src.backend.common.stateless_scope import in_stateless_scope
from keras.src.utils import tracking

from tf_sparse_ops._private.tf_names import unique_id

__all__ = ["KerasVariable", "in_stateless_scope"]


def table_weight(layer: keras.layers.Embedding) -> keras.Variable:
    """The weight that holds the table. With LoRA, `layer.embeddings` is a sum and not a weight."""
    return layer._embeddings


def replace_stored(variable: keras.Variable, value: tf.Variable) -> None:
    """Makes a Keras variable wrap another TensorFlow variable of the same shape."""
    variable._value = value


def asked_for_a_key() -> bool:
    """Whether the caller's caller is a stock optimizer that wants only a variable's identity."""
    return sys._getframe(2).f_code.co_name == "_var_key"


def show_averages(wrapper: Any, inner: Any) -> None:
    """Lets SwapEMAWeights, which unwraps one optimizer only, find the averages of `inner`."""
    if hasattr(inner, "_model_variables_moving_average"):
        for name in ("_trainable_variables", "_model_variables_moving_average"):
            vars(wrapper)[name] = tuple(getattr(inner, name))


def entry_path(store: Any) -> str | None:
    """Where in a Keras file `store` reads or writes at present. None for a plain dict."""
    return getattr(store, "_h5_entry_path", None)


class OptimizerState:
    """The private state of a Keras optimizer, under stable names."""

    def __init__(self, optimizer: keras.optimizers.Optimizer) -> None:
        self._optimizer = optimizer

    @property
    def calls(self) -> keras.Variable:
        """How often `apply` has run. With gradient accumulation this is more than `iterations`."""
        return self._optimizer._iterations

    @property
    def weights(self) -> list[Any]:
        """What `build` was given."""
        return list(self._optimizer._trainable_variables)

    def decays(self, variable: Any) -> bool:
        """Whether weight decay, if there is any, applies to `variable`."""
        return bool(self._optimizer._use_weight_decay(variable))

    def unbuild(self, kept: int) -> None:
        """Undoes `build`, before which the optimizer had `kept` variables."""
        optimizer = self._optimizer
        with tracking.DotNotTrackScope():
            optimizer._variables = list(optimizer._variables)[:kept]
            optimizer._trainable_variables, optimizer._trainable_variables_indices = [], {}
            is_variable, _ = optimizer._tracker.config["variables"]
            optimizer._tracker = tracking.Tracker(
                {"variables": (is_variable, optimizer._variables)}
            )
        optimizer.built = False

    def inherit_exclusion(self, variable: Any, source: Any) -> None:
        """Excludes `variable` from weight decay if `source` was."""
        excluded: set[str] = getattr(self._optimizer, "_exclude_from_weight_decay", set())
        pattern = getattr(self._optimizer, "_exclude_from_weight_decay_pattern", None)
        if unique_id(source) in excluded or (pattern is not None and pattern.search(source.name)):
            excluded.add(unique_id(variable))

    def overwrite_with_gradients(self, grads: Any, variables: Any) -> None:
        """Sets the scale variables of float8 layers, which take no update."""
        self._optimizer._overwrite_variables_directly_with_gradients(grads, variables)


def is_multi_optimizer(optimizer: keras.optimizers.Optimizer) -> bool:
    """Whether `optimizer` is a `MultiOptimizer`, which Keras 3.12 lacks."""
    return isinstance(optimizer, getattr(keras.optimizers, "MultiOptimizer", ()))
