"""Gives a worker's share of a table its first values, without making the whole table."""

from __future__ import annotations

import zlib
from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf

from tf_sparse_ops._backends.views import Ids
from tf_sparse_ops._variables import access
from tf_sparse_ops._variables.shares import Share

_ELEMENTS_AT_A_TIME = 2**18
_inits = keras.initializers
_BY_ELEMENT = (_inits.RandomUniform, _inits.RandomNormal, _inits.TruncatedNormal)
_KINDS = (*_BY_ELEMENT, _inits.VarianceScaling, _inits.Zeros, _inits.Ones, _inits.Constant)
ADVICE = f"These work: {', '.join(kind.__name__ for kind in _KINDS)}, and weights="


def can_make_some(initializer: keras.Initializer) -> bool:
    """Whether `initializer` is known to make some rows without the others."""
    return isinstance(initializer, _KINDS)


def initialize(weight: keras.Variable, share: Share, initializer: keras.Initializer) -> None:
    """Sets `weight` to rows that are distributed as those of the whole table would be."""
    whole = (share.total, weight.shape[1])

    def draw(rows: range) -> tf.Tensor:
        if isinstance(initializer, _inits.Constant):
            return tf.cast(np.broadcast_to(initializer.value, whole)[rows], weight.dtype)
        shape = (len(rows), whole[1])
        return _for_part(initializer, shape, whole, rows.start)(shape, dtype=weight.dtype)

    fill(weight, share, draw)


def fill(weight: keras.Variable, share: Share, values_at: Callable[[range], tf.Tensor]) -> None:
    """Sets `weight`, a few rows at a time. `values_at` takes their numbers in the whole table."""
    count = max(_ELEMENTS_AT_A_TIME // weight.shape[1], 1)
    for start in range(0, len(share.rows), count):
        rows = share.rows[start : start + count]
        access.write(
            weight, values_at(rows), Ids(tf.range(start, start + len(rows), dtype="int64"))
        )


def _for_part(
    initializer: keras.Initializer, part: tuple[int, int], whole: tuple[int, int], first_row: int
) -> keras.Initializer:
    """With a seed of its own, or all parts would be alike, and with the whole table's variance."""
    if not hasattr(initializer, "seed"):
        return initializer
    start = initializer.seed
    start = start.seed if isinstance(start, keras.random.SeedGenerator) else start
    seed = zlib.crc32(f"{start} {first_row}".encode()) >> 1
    if isinstance(initializer, _BY_ELEMENT):
        return type(initializer).from_config(initializer.get_config() | {"seed": seed})
    mix = {"fan_in": (1, 0), "fan_out": (0, 1), "fan_avg": (1, 1)}[initializer.mode]
    scale = initializer.scale * float(np.dot(part, mix) / np.dot(whole, mix))
    return _inits.VarianceScaling(scale, initializer.mode, initializer.distribution, seed)
