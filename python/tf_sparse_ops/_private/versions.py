"""Every test of a version of TensorFlow or Keras."""

from __future__ import annotations

import keras
import tensorflow as tf

_TENSORFLOW = tuple(map(int, tf.__version__.split(".")[:2]))

# XLA folds a unary op on a transposed constant into the wrong order. Even a variable is a constant
# to it once a shape depends on that variable.
XLA_MISFOLDS_TRANSPOSES = _TENSORFLOW == (2, 20)

# On a CPU, XLA removes an optimization barrier before it decides which arrays to copy.
XLA_DROPS_BARRIERS_EARLY = _TENSORFLOW < (2, 22)


def is_multi_optimizer(optimizer: keras.optimizers.Optimizer) -> bool:
    """Whether `optimizer` is a `MultiOptimizer`, which Keras 3.12 lacks, or acts as one."""
    stock = getattr(keras.optimizers, "MultiOptimizer", ())
    return isinstance(optimizer, stock) or hasattr(type(optimizer), "_optimizer_map")
