"""The sizes and shapes of tensors.

Sizes are int32 where they fit. TensorFlow keeps those on the host, and XLA tracks a size that
varies at run time in no other type.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
import tensorflow as tf

Shape: TypeAlias = tuple[Any, ...]  # Integers, and None for a size known only at run time.
Given = TypeVar("Given")


def for_the_host() -> contextlib.AbstractContextManager[object]:
    """A scope for int32 tensors that a kernel reads on the host.

    Eager mode would put them on a GPU, and each op would then wait for a copy back.
    """
    return tf.device("/CPU:0") if tf.executing_eagerly() else contextlib.nullcontext()


def as_shape(sizes: Sequence[int | tf.Tensor | None], dtype: tf.DType = tf.int32) -> tf.Tensor:
    """`sizes` as the shape argument of an op. None becomes -1."""
    if any(isinstance(size, int) and size >= 2**31 for size in sizes):
        dtype = tf.int64
    with for_the_host():
        known = [tf.cast(s, dtype) if tf.is_tensor(s) else -1 if s is None else s for s in sizes]
        return tf.convert_to_tensor(known, dtype)


def count_up(stop: int | tf.Tensor, step: int | tf.Tensor = 1) -> tf.Tensor:
    """`tf.range` from 0 in int64. Its bounds stay on the host, where its GPU kernel reads them."""
    with tf.device("/CPU:0"):
        bounds = list(map(as_int64, (0, stop, step)))
    return tf.range(*bounds)


def as_int64(size: int | tf.Tensor) -> tf.Tensor:
    """A size as an int64 tensor."""
    return tf.cast(size, tf.int64) if tf.is_tensor(size) else tf.constant(size, tf.int64)


def sizes_of(tensor: tf.Tensor) -> list[int | tf.Tensor]:
    """The sizes of `tensor`: integers where they are known, and otherwise tensors."""
    return [
        tf.shape(tensor)[axis] if size is None else size for axis, size in enumerate(tensor.shape)
    ]


def reshape(tensor: tf.Tensor, shape: Sequence[int | tf.Tensor | None]) -> tf.Tensor:
    """`tf.reshape`, skipped where it would change nothing."""
    sizes = [None if tf.is_tensor(size) else size for size in shape]
    if tensor.shape.rank is not None and tensor.shape.as_list() == sizes:
        return tensor
    return tf.reshape(tensor, as_shape(shape))


def along(vector: tf.Tensor, axis: int, rank: int) -> tf.Tensor:
    """`vector`, shaped to broadcast along `axis`."""
    return reshape(vector, [1] * axis + sizes_of(vector) + [1] * (rank - axis - 1))


def plain_int(value: Given) -> Given | int:
    """`value`, as a Python integer if it is one of NumPy's, which Keras often refuses."""
    return int(value) if isinstance(value, np.integer) else value
