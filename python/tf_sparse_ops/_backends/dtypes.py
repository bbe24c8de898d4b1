"""The dtypes in which variables are stored and updated."""

from __future__ import annotations

import tensorflow as tf

from tf_sparse_ops._private.aliases import AnyVariable, Value

FLOAT_TYPES = (tf.float16, tf.bfloat16, tf.float32, tf.float64)


def is_trainable(dtype: tf.DType | str) -> bool:
    """Whether a variable of `dtype` can be trained."""
    return bool(tf.as_dtype(dtype) in FLOAT_TYPES or tf.as_dtype(dtype).is_complex)


def arithmetic_type(dtype: tf.DType | str) -> tf.DType:
    """The real dtype in which a variable of `dtype` is updated, and our optimizers keep state."""
    return tf.float64 if tf.as_dtype(dtype).real_dtype == tf.float64 else tf.float32


def widen(tensor: tf.Tensor) -> tf.Tensor:
    """`tensor`, as float32 if it is of a 16-bit float type."""
    return tf.cast(tensor, tf.float32) if tensor.dtype in (tf.float16, tf.bfloat16) else tensor


def to_reals(tensor: tf.Tensor) -> tf.Tensor:
    """`tensor`, with each complex number as a pair of reals along a new last axis."""
    if not tensor.dtype.is_complex:
        return tensor
    return tf.stack([tf.math.real(tensor), tf.math.imag(tensor)], axis=-1)


def real_shape(variable: AnyVariable) -> tuple[int, ...]:
    """The shape of `to_reals(variable)`."""
    return (*variable.shape, *[2] * tf.as_dtype(variable.dtype).is_complex)


def float64(value: Value) -> tf.Tensor:
    """`value` as float64. `tf.cast` alone would round a Python number to float32 first."""
    if isinstance(value, int | float):
        return tf.constant(value, tf.float64)
    return tf.cast(tf.convert_to_tensor(value), tf.float64)


def from_reals(tensor: tf.Tensor) -> tf.Tensor:
    """Undoes `to_reals` of complex numbers."""
    return tf.complex(*tf.unstack(tensor, 2, axis=-1))
