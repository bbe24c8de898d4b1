"""Names for the kinds of value that TensorFlow and Keras have no single type for."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

import keras
import tensorflow as tf
from numpy.typing import ArrayLike

AnyVariable: TypeAlias = tf.Variable | keras.Variable
Optimizer: TypeAlias = keras.optimizers.Optimizer
Value: TypeAlias = tf.Tensor | tf.Variable | ArrayLike  # What converts to a tensor.
TapeGradient: TypeAlias = tf.Tensor | tf.IndexedSlices  # What a tape gives for a variable.
Op: TypeAlias = tf.Operation | None  # What a write returns: its op in a graph, and eagerly None.
Transform: TypeAlias = Callable[[tf.Tensor], tf.Tensor]
