"""Bags of ids, and their arithmetic in stock ops, which takes a row for each id."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import tensorflow as tf

from tf_sparse_ops._backends.dtypes import arithmetic_type, widen
from tf_sparse_ops._backends.id_ops import running_sum


@dataclasses.dataclass(frozen=True, eq=False)
class Bags:
    """Divides a vector of ids into bags: runs whose rows are summed into one.

    Attributes:
        splits: Bag `b` holds the ids from `splits[b]` up to `splits[b + 1]`.
        weights: A factor for each id, in the table's arithmetic type, or None.
    """

    splits: tf.Tensor
    weights: tf.Tensor | None = None

    def weights_or_empty(self, table: tf.DType) -> tf.Tensor:
        """The weights as the ops take them."""
        return tf.zeros([0], arithmetic_type(table)) if self.weights is None else self.weights

    def bag_of(self, ids: tf.Tensor) -> tf.Tensor:
        """The bag of each id. Ids after the last bag count as part of it."""
        starts = tf.cast(self.splits[1:-1], tf.int64)
        # A GPU has this sum in int32 only.
        marks = tf.math.unsorted_segment_sum(
            tf.ones_like(starts, tf.int32), starts, tf.size(ids) + 1
        )
        return running_sum(marks)[:-1]

    def to_rows(self, values: tf.Tensor, ids: tf.Tensor) -> tf.Tensor:
        """A row for each id, from one for each bag."""
        rows = tf.gather(values, self.bag_of(ids))
        return rows if self.weights is None else widen(rows) * self.weights[:, None]

    def sum_rows(self, rows: tf.Tensor, ids: tf.Tensor) -> tf.Tensor:
        """A row for each bag, from one for each id. The sums of 16-bit rows are float32."""
        terms = widen(rows) if self.weights is None else widen(rows) * self.weights[:, None]
        return tf.math.unsorted_segment_sum(terms, self.bag_of(ids), tf.size(self.splits) - 1)


class BagGradient(NamedTuple):
    """A row for each bag of `ids` into a table of `size` rows. An id out of range is skipped."""

    values: tf.Tensor
    ids: tf.Tensor
    bags: Bags
    size: int

    def inputs(self) -> list[tf.Tensor]:
        """Its part of the inputs of the op TensorBagNorms."""
        values = widen(self.values)
        return [values, self.ids, self.bags.splits, self.bags.weights_or_empty(values.dtype)]
