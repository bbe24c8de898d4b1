"""Turns the dense, ragged or sparse ids of a batch into a flat list of bags, and combines them."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import TypeAlias

import tensorflow as tf

from tf_sparse_ops._backends import assertions, shape_checks
from tf_sparse_ops._backends.bags import Bags
from tf_sparse_ops._geometry.sizes import count_up, reshape, sizes_of

Batch: TypeAlias = tf.Tensor | tf.RaggedTensor | tf.SparseTensor
COMBINERS = ("sum", "mean", "sqrtn")


def check_combiner(combiner: str) -> None:
    """Raises unless `combiner` is one."""
    if combiner not in COMBINERS:
        raise ValueError(f"combiner = {combiner!r}, but it must be one of {COMBINERS}.")


def pooled_shape(shape: tuple[int | None, ...], width: int) -> tuple[int | None, ...]:
    """The shape of the result for ids of `shape`. In a vector, each id is a bag of its own."""
    return (*(shape if len(shape) == 1 else shape[:-1]), width)


@dataclasses.dataclass(frozen=True)
class FlatBags:
    """A batch of bags.

    Attributes:
        values: The ids or keys of all bags, as a vector.
        splits: Bag `b` holds the values from `splits[b]` up to `splits[b + 1]`.
        weights: A factor for each value, or None.
        outer: The sizes of the axes that the bags lie along.
        totals: Sums a number per value into one per bag.
    """

    values: tf.Tensor
    splits: tf.Tensor
    weights: tf.Tensor | None
    outer: list[int | tf.Tensor]
    totals: Callable[[tf.Tensor], tf.Tensor]

    @staticmethod
    def of(ids: Batch, weights: Batch | None, dtype: tf.DType) -> FlatBags:
        """The bags along the last axis of `ids`. `weights` become of `dtype`."""
        is_uneven = isinstance(ids, tf.RaggedTensor | tf.SparseTensor)
        bags = _uneven(ids, weights) if is_uneven else _even(tf.convert_to_tensor(ids), weights)
        return (
            bags
            if weights is None
            else dataclasses.replace(bags, weights=tf.cast(bags.weights, dtype))
        )

    def weights_of(self, present: tf.Tensor | None) -> tf.Tensor | None:
        """The weights, with zero for a value that is not `present`, whatever it was given."""
        if self.weights is None or present is None:
            return self.weights
        return tf.where(present, self.weights, tf.zeros((), self.weights.dtype))

    def combine(self, sums: tf.Tensor, combiner: str, present: tf.Tensor | None) -> tf.Tensor:
        """The layer's result, from each bag's weighted sum. Only `present` values count."""
        if combiner != "sum":
            shares = self.weights_of(present)
            if shares is None and present is None:
                totals = tf.cast(self.splits[1:] - self.splits[:-1], sums.dtype)
            else:
                shares = tf.cast(present if shares is None else shares, sums.dtype)
                totals = self.totals(shares if combiner == "mean" else shares * shares)
            empty = tf.equal(totals, 0)  # These give zeros, and a finite gradient.
            totals = tf.where(empty, tf.ones_like(totals), totals)
            scales = 1 / totals if combiner == "mean" else tf.math.rsqrt(totals)
            sums = sums * tf.where(empty, tf.zeros_like(scales), scales)[:, None]
        return reshape(sums, [*self.outer, sums.shape[-1]])


def _even(ids: tf.Tensor, weights: Batch | None) -> FlatBags:
    if not ids.shape.rank:
        raise ValueError(f"ids has shape {ids.shape}, but it needs a known rank of at least 1.")
    if isinstance(weights, tf.RaggedTensor | tf.SparseTensor):
        raise TypeError(f"ids is dense, so weights must be too, but is a {type(weights).__name__}.")
    if weights is not None:
        weights = tf.convert_to_tensor(weights)
        if not weights.shape.is_compatible_with(ids.shape):
            raise ValueError(f"weights has shape {weights.shape}, but ids has shape {ids.shape}.")
        weights = tf.reshape(shape_checks.one_per_id(weights, ids), [-1])
    *outer, length = sizes_of(ids) + [1] * (ids.shape.rank == 1)

    def totals(numbers: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(reshape(numbers, [math.prod(outer), length]), 1)

    splits = count_up(math.prod(outer) + 1) * tf.cast(length, tf.int64)
    return FlatBags(tf.reshape(ids, [-1]), splits, weights, outer, totals)


def _uneven(ids: tf.RaggedTensor | tf.SparseTensor, weights: Batch | None) -> FlatBags:
    if ids.shape.rank != 2:
        raise ValueError(f"ids has shape {ids.shape}, but ragged or sparse ids need rank 2.")
    if weights is not None and type(weights) is not type(ids):
        raise TypeError(
            f"ids is a {type(ids).__name__}, so weights must be one, but is a "
            f"{type(weights).__name__}."
        )
    if isinstance(ids, tf.SparseTensor):
        ids, weights = (
            tf.sparse.reorder(ids),
            None if weights is None else tf.sparse.reorder(weights),
        )
        rows = count_up(ids.dense_shape[0] + 1)
        splits = tf.searchsorted(ids.indices[:, 0], rows, out_type=tf.int64)
        layouts = [x.indices for x in (ids, weights) if x is not None]
    else:
        splits = ids.row_splits
        layouts = [tf.cast(x.row_splits, tf.int64) for x in (ids, weights) if x is not None]
    values, flat = ids.values, None
    if weights is not None:
        message = "weights must have a value at the places where ids has one, and at no others."
        is_same = tf.reduce_all(
            tf.raw_ops.Equal(x=layouts[0], y=layouts[1], incompatible_shape_error=False)
        )
        with tf.control_dependencies([assertions.require(is_same, message)]):
            flat = tf.identity(shape_checks.one_per_id(weights.values, values))

    def totals(numbers: tf.Tensor) -> tf.Tensor:
        return Bags(splits).sum_rows(numbers[:, None], values)[:, 0]

    return FlatBags(values, splits, flat, [sizes_of(splits)[0] - 1], totals)
