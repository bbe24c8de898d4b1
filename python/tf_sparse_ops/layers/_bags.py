"""Turns the dense, ragged or sparse ids of a batch into a flat list of bags."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import TypeAlias

import tensorflow as tf

from tf_sparse_ops._backends import assertions, id_ops, shape_checks
from tf_sparse_ops._backends.bags import Bags
from tf_sparse_ops._geometry.sizes import count_up, reshape, sizes_of
from tf_sparse_ops._private.aliases import Transform, Value

Batch: TypeAlias = tf.Tensor | tf.RaggedTensor | tf.SparseTensor
Result: TypeAlias = tf.Tensor | tf.RaggedTensor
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
        values: The ids or keys: a matrix with a bag in each row, or a vector.
        splits: Bag `b` holds the vector from `splits[b]` up to `splits[b + 1]`. Without them, each
            of its values is a bag.
        weights: A vector with a factor for each value, or None.
        restore: Gives a matrix with a row for each bag the shape of the layer's result.
    """

    values: tf.Tensor
    splits: tf.Tensor | None = None
    weights: tf.Tensor | None = None
    restore: Callable[[tf.Tensor], Result] = lambda rows: rows

    @staticmethod
    def of(ids: Batch, weights: Batch | None, dtype: tf.DType, convert: Transform) -> FlatBags:
        """The bags along the last axis of `ids`, which `convert` casts. `weights` get `dtype`."""
        is_uneven = isinstance(ids, tf.RaggedTensor | tf.SparseTensor)
        bags = _uneven(ids, weights) if is_uneven else _even(convert(ids), weights)
        weights = None if weights is None else tf.cast(bags.weights, dtype)
        values = convert(bags.values) if is_uneven else bags.values
        return dataclasses.replace(bags, values=values, weights=weights)

    @staticmethod
    def singly(ids: Batch, weights: Batch | None, convert: Transform) -> FlatBags:
        """A bag for each of `ids`."""
        if weights is not None or isinstance(ids, tf.SparseTensor):
            raise ValueError("Weights and sparse inputs need a combiner, but this layer has none.")
        if isinstance(ids, tf.RaggedTensor):
            flat = FlatBags.singly(ids.flat_values, None, convert)
            return FlatBags(flat.values, restore=lambda x: ids.with_flat_values(flat.restore(x)))
        dense = convert(ids)
        if dense.shape.rank == 1:
            return FlatBags(dense)

        def restore(rows: tf.Tensor) -> tf.Tensor:
            result = tf.reshape(rows, tf.concat([tf.shape(dense), rows.shape[1:]], 0))
            result.set_shape(dense.shape.concatenate(rows.shape[1:]))
            return result

        return FlatBags(tf.reshape(dense, [-1]), restore=restore)

    def divide(self, sums: tf.Tensor, weights: tf.Tensor, combiner: str) -> tf.Tensor:
        """The combiner's result, from each bag's sum under `weights`."""
        if combiner == "sum":
            return sums
        totals = weights if combiner == "mean" else weights * weights
        if self.splits is not None:
            totals = Bags(self.splits).sum_rows(totals[:, None], self.values)[:, 0]
        elif self.values.shape.rank == 2:
            totals = tf.reduce_sum(reshape(totals, sizes_of(self.values)), 1)
        return self.divided(sums, totals, combiner)

    @staticmethod
    def divided(sums: tf.Tensor, totals: tf.Tensor, combiner: str) -> tf.Tensor:
        """The same from each bag's total of the weights, or under "sqrtn" of their squares."""
        empty = tf.equal(totals, 0)  # These give zeros, and a finite gradient.
        totals = tf.where(empty, tf.ones_like(totals), totals)
        scales = 1 / totals if combiner == "mean" else tf.math.rsqrt(totals)
        return sums * tf.where(empty, tf.zeros_like(scales), scales)[:, None]


def as_row_numbers(ids: Value) -> tf.Tensor:
    """Ids as int32 or int64. Floats are cast, as the stock layer does."""
    ids = tf.convert_to_tensor(ids)
    if ids.dtype == tf.string:
        raise TypeError("Ids must be numbers, but are strings. Use a DynamicEmbedding for those.")
    return id_ops.as_ids(ids if ids.dtype.is_integer else tf.cast(ids, tf.int32), "ids")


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
    if ids.shape.rank <= 2:
        return FlatBags(ids, None, weights)
    *outer, length = sizes_of(ids)
    matrix = reshape(ids, [math.prod(outer), length])
    return FlatBags(matrix, None, weights, lambda rows: reshape(rows, [*outer, rows.shape[-1]]))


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
    return FlatBags(values, splits, flat)
