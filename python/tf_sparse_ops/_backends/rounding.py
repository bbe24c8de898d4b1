"""Stochastic rounding to 16 bits. This is the twin of `core/rounding.h`, and gives its bits."""

from __future__ import annotations

import dataclasses

import tensorflow as tf


@dataclasses.dataclass(frozen=True, eq=False)
class Rounding:
    """What the random bits depend on, beside an element's offset in its variable.

    Attributes:
        step: An integer scalar.
        seed: A number below 2^32, which differs between variables.
    """

    step: tf.Tensor
    seed: int

    def apply(self, values: tf.Tensor, dtype: tf.DType, offsets: tf.Tensor) -> tf.Tensor:
        """float32 `values`, each moved to one of the two values of `dtype` next to it."""
        key = _scramble(_word(self.seed) + _scramble(tf.cast(self.step, tf.uint32)))
        dropped = _word(0x1FFF if dtype == tf.float16 else 0xFFFF)
        noise = _scramble(tf.cast(offsets, tf.uint32) ^ key) & dropped
        size = tf.abs(values)
        shift = tf.cast(size < 2.0**-14, tf.float32) * (2.0**-14 if dtype == tf.float16 else 0.0)
        size = tf.bitcast((tf.bitcast(size + shift, tf.uint32) + noise) & ~dropped, tf.float32)
        sign = tf.bitcast(values, tf.uint32) & _word(0x80000000)
        rounded = tf.bitcast(tf.bitcast(size - shift, tf.uint32) | sign, tf.float32)
        return tf.where(tf.math.is_nan(values), values, rounded)


def _word(number: int) -> tf.Tensor:
    return tf.constant(number, tf.uint32)


def _scramble(x: tf.Tensor) -> tf.Tensor:
    for shift, factor in [(16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)]:
        x = (x ^ tf.bitwise.right_shift(x, _word(shift))) * _word(factor)
    return x
