"""The forms that a gradient takes inside an optimizer. Each has the same few operations."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import TypeAlias

import tensorflow as tf

from tf_sparse_ops import _backends
from tf_sparse_ops._backends import id_checks, id_ops, id_padding, joining, shape_checks
from tf_sparse_ops._backends.arrays import move_axis
from tf_sparse_ops._backends.bags import Bags
from tf_sparse_ops._backends.dtypes import arithmetic_type, float64, widen
from tf_sparse_ops._backends.updates import Rule, Update
from tf_sparse_ops._backends.views import Ids, View
from tf_sparse_ops._geometry.sizes import along, reshape
from tf_sparse_ops._private.aliases import Transform

# The tensors that replicas join, and the function that makes a gradient of the results.
Message: TypeAlias = tuple[list[tf.Tensor], Callable[..., "Gradient"]]


class Gradient(abc.ABC):
    """The gradient of one variable or slice.

    Attributes:
        values: Its numbers, in the layout of the form.
        ids: The part of the variable that it is for. None means all of it.
    """

    values: tf.Tensor
    ids: Ids | None

    @abc.abstractmethod
    def map(self, transform: Transform) -> Gradient:
        """The gradient with `transform` applied to `values`, which keeps their shape."""

    @abc.abstractmethod
    def summed(self) -> Gradient:
        """The same gradient with one number for each element, as norms and clipping need."""

    def checks(self, shape: Sequence[int], device: str) -> list[tf.Tensor]:
        """What raises if the gradient does not fit a variable of `shape` on `device`."""
        ids = self.ids
        if ids is None:
            return [self.values]
        if ids.skips_bad_ids or ids.are_checked:
            return [self.values, ids.values]
        return [self.values, id_ops.checked(ids.values, shape[ids.axis], device)]

    def clipped(self, limit: float) -> Gradient:
        """The gradient with each element's sum clipped to `limit`, and to its negative."""
        return self.summed().map(lambda x: tf.clip_by_value(widen(x), -limit, limit))

    def squared_norm(self) -> tf.Tensor:
        """As float64. The gradient must be `summed`."""
        return float64(tf.reduce_sum(tf.square(widen(self.values))))

    def to_update(
        self, rule: Rule, variable: View, slots: Sequence[View], decay: tf.Tensor | None = None
    ) -> Update:
        """The update that runs `rule` with this gradient."""
        return Update(rule, variable, slots, self.values, self.ids, decay)


@dataclasses.dataclass(frozen=True)
class Dense(Gradient):
    """A number for each element."""

    values: tf.Tensor
    ids: None = None

    def map(self, transform: Transform) -> Dense:
        return Dense(transform(self.values))

    def summed(self) -> Dense:
        return self


@dataclasses.dataclass(frozen=True)
class Rows(Gradient):
    """`values` belongs at `ids`. The values of a repeated id add up.

    The values of a skipped id are zeros, so that no norm, sum or check needs to know of such ids.
    """

    values: tf.Tensor
    ids: Ids

    @staticmethod
    def skipping(values: tf.Tensor, ids: tf.Tensor, size: int) -> Rows:
        """The gradient in which an id that is not below `size` stands for nothing."""
        inside = along((ids >= 0) & (ids < size), 0, values.shape.rank)
        return Rows(
            tf.where(inside, values, tf.zeros((), values.dtype)), Ids(ids, skips_bad_ids=True)
        )

    @staticmethod
    def of(
        gradient: tf.IndexedSlices, shape: Sequence[int], *, skips_bad_ids: bool = False
    ) -> Rows:
        """Checks a gradient for a variable of `shape`, and flattens any nesting."""
        values, ids = gradient.values, id_ops.as_ids(gradient.indices)
        while isinstance(values, tf.IndexedSlices):
            values, ids = values.values, tf.gather(ids, values.indices)
        if not shape:
            raise shape_checks.bad_input("A scalar variable cannot take an IndexedSlices gradient.")
        return Rows.along(0, tf.convert_to_tensor(values), ids, shape, skips_bad_ids=skips_bad_ids)

    @staticmethod
    def along(
        axis: int,
        values: tf.Tensor,
        ids: tf.Tensor,
        shape: Sequence[int],
        *,
        skips_bad_ids: bool = False,
    ) -> Rows:
        """Checks and flattens what `tf.gather(..., ids, axis=axis)` gives for `shape`."""
        values = shape_checks.one_per_id(values, ids, shape[:axis], shape[axis + 1 :])
        ids = ids if ids.shape.rank == 1 else tf.reshape(ids, [-1])
        flat = (*shape[:axis], ids.shape[0], *shape[axis + 1 :])
        if not id_padding.is_needed(ids):
            values = id_padding.with_known_size(reshape(values, flat), axis)
            return Rows(values, Ids(id_padding.with_known_size(ids), axis, skips_bad_ids))
        if not skips_bad_ids:  # Later, a bad id could not be told from the padding.
            ids = id_checks.under_xla(ids, shape[axis])
        padding = id_padding.pad_ids(ids, flat)
        ids = id_padding.ids_if_matching(padding.ids, values, padding)
        return Rows(id_padding.pad_values(values, padding), Ids(ids, axis, skips_bad_ids=True))

    def to_rows(self) -> Rows:
        """Itself, since it has a row for each id."""
        return self

    def map(self, transform: Transform) -> Rows:
        return Rows(transform(self.values), self.ids)

    def summed(self) -> Rows:
        """Each id's sum is at its first position, and the others hold zeros."""
        ids = self.ids
        return Rows(id_ops.sum_repeats(widen(self.values), ids.values, ids.axis, to_all=False), ids)

    def to_message(self) -> Message:
        """How it is summed over replicas."""

        def receive(values: tf.Tensor, ids: tf.Tensor) -> Rows:
            own = dataclasses.replace(self.ids, values=ids, are_checked=False)
            return Rows(move_axis(values, 0, own.axis), own)

        values = move_axis(self.values, self.ids.axis, 0)
        return [values, tf.cast(self.ids.values, tf.int64)], receive


@dataclasses.dataclass(frozen=True)
class RowsOfWhole(Gradient):
    """The rows of `whole` at distinct `ids`, times `factor`. An update takes them away."""

    whole: View
    ids: Ids
    factor: float

    def summed(self) -> Rows:
        return Rows(widen(_backends.read(self.whole.at(self.ids))) * self.factor, self.ids)

    def map(self, transform: Transform) -> Rows:
        return self.summed().map(transform)

    def to_update(
        self, rule: Rule, variable: View, slots: Sequence[View], decay: tf.Tensor | None = None
    ) -> Update:
        factor = tf.constant(self.factor, arithmetic_type(self.whole.dtype))
        update = Update(rule, variable, slots, None, self.ids, decay, gradient_sum=self.whole)
        return dataclasses.replace(update, row_factors=tf.fill(tf.shape(self.ids.values), factor))


@dataclasses.dataclass(frozen=True)
class Bagged(Gradient):
    """`values` has a row for each bag, which belongs at each of its ids, times that id's weight.

    Only a kernel, which passes over skipped ids, may read `values`. All else takes `to_rows`.

    Attributes:
        size: How many rows the table has.
        clip_value: What the update clips each id's sum to. Only `to_update` may follow that.
    """

    values: tf.Tensor
    ids: Ids
    bags: Bags
    size: int
    clip_value: tf.Tensor | None = None

    @staticmethod
    def joined(parts: Sequence[Bagged]) -> Bagged:
        """The sum of several."""
        ids = [tf.cast(part.ids.values, tf.int64) for part in parts]
        lengths = tf.concat([part._lengths() for part in parts], 0)
        weighted = any(part.bags.weights is not None for part in parts)
        weights = tf.concat([part._weights() for part in parts], 0) if weighted else None
        values = tf.concat([part.values for part in parts], 0)
        skips = any(part.ids.skips_bad_ids for part in parts)
        return Bagged(
            values,
            Ids(tf.concat(ids, 0), 0, skips, all(part.ids.are_checked for part in parts)),
            _bags(lengths, weights),
            parts[0].size,
        )

    def _lengths(self) -> tf.Tensor:
        """The size of each bag. Any padding goes to the last."""
        splits = tf.cast(self.bags.splits, tf.int64)
        ends = tf.concat([splits[1:-1], [tf.size(self.ids.values, tf.int64)]], 0)
        return ends - splits[:-1]

    def _weights(self) -> tf.Tensor:
        if self.bags.weights is not None:
            return self.bags.weights
        return tf.ones_like(self.ids.values, arithmetic_type(self.values.dtype))

    def to_rows(self) -> Rows:
        """The same gradient with a row for each id."""
        values = self.bags.to_rows(self.values, self.ids.values)
        if self.ids.skips_bad_ids:
            return Rows.skipping(values, self.ids.values, self.size)
        return Rows(values, self.ids)

    def map(self, transform: Transform) -> Bagged:
        return dataclasses.replace(self, values=transform(self.values))

    def summed(self) -> Rows:
        return self.to_rows().summed()

    def clipped(self, limit: float) -> Gradient:
        return dataclasses.replace(
            self, clip_value=tf.constant(limit, arithmetic_type(self.values.dtype))
        )

    def probes(self) -> tf.Tensor:
        """A few numbers, which are all finite if and only if what counts of the gradient is."""
        ends, weights, ids = self.bags.splits, self.bags.weights, self.ids.values
        if self.ids.skips_bad_ids:
            inside = (ids >= 0) & (ids < self.size)
            ends = tf.gather(id_ops.splits_of(inside), ends)
            weights = None if weights is None else tf.where(inside, weights, tf.zeros_like(weights))
        sums = tf.reduce_sum(widen(self.values), 1)
        sums = tf.where(ends[1:] > ends[:-1], sums, tf.zeros((), sums.dtype))
        return sums if weights is None else tf.concat([sums, weights], 0)

    def to_message(self) -> Message:
        """How it is summed over replicas."""

        def receive(
            values: tf.Tensor, ids: tf.Tensor, lengths: tf.Tensor, weights: tf.Tensor | None = None
        ) -> Bagged:
            own = dataclasses.replace(self.ids, values=ids)
            return Bagged(values, own, _bags(lengths, weights), self.size)

        weights = [] if self.bags.weights is None else [self.bags.weights]
        return [self.values, tf.cast(self.ids.values, tf.int64), self._lengths(), *weights], receive

    def to_update(
        self, rule: Rule, variable: View, slots: Sequence[View], decay: tf.Tensor | None = None
    ) -> Update:
        return Update(
            rule, variable, slots, self.values, self.ids, decay, self.bags, self.clip_value
        )


def _bags(lengths: tf.Tensor, weights: tf.Tensor | None) -> Bags:
    return Bags(id_ops.splits_of(lengths), weights)


def all_reduce(gradients: Sequence[Gradient]) -> list[Gradient]:
    """Sums the gradients over the replicas. Sparse ones stay sparse, and travel together."""
    totals = list(gradients)
    if tf.distribute.get_strategy().num_replicas_in_sync == 1:
        return totals
    sparse = {i: x.to_message() for i, x in enumerate(gradients) if isinstance(x, Rows | Bagged)}
    received = iter(joining.joined([tensor for sent, _ in sparse.values() for tensor in sent]))
    for i, (sent, receive) in sparse.items():
        totals[i] = receive(*(next(received) for _ in sent))
    if dense := {i: one.values for i, one in enumerate(gradients) if i not in sparse}:
        for i, values in tf.distribute.get_replica_context().all_reduce("SUM", dense).items():
            totals[i] = Dense(values)
    return totals
