"""The forms that a gradient takes inside an optimizer. Each has the same few operations."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import TypeAlias

import tensorflow as tf

from tf_sparse_ops._backends import id_ops, id_padding, shape_checks
from tf_sparse_ops._backends.arrays import move_axis
from tf_sparse_ops._backends.dtypes import float64, widen
from tf_sparse_ops._backends.updates import Rule, Update
from tf_sparse_ops._backends.views import Ids, View
from tf_sparse_ops._geometry.sizes import as_shape, reshape
from tf_sparse_ops._private.aliases import TapeGradient, Transform

# What replicas send to each other, and the function that makes a gradient of their sum.
Message: TypeAlias = tuple[TapeGradient, Callable[[TapeGradient], "Gradient"]]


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

    @abc.abstractmethod
    def to_message(self, shape: Sequence[int]) -> Message:
        """How the gradient of a variable of `shape` is summed over replicas."""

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

    def to_message(self, shape: Sequence[int]) -> Message:
        return self.values, Dense


@dataclasses.dataclass(frozen=True)
class Rows(Gradient):
    """`values` belongs at `ids`. The values of a repeated id add up."""

    values: tf.Tensor
    ids: Ids

    @staticmethod
    def of(gradient: tf.IndexedSlices, shape: Sequence[int]) -> Rows:
        """Checks a gradient for a variable of `shape`, and flattens any nesting."""
        values, ids = gradient.values, id_ops.as_ids(gradient.indices)
        while isinstance(values, tf.IndexedSlices):
            values, ids = values.values, tf.gather(ids, values.indices)
        if not shape:
            raise shape_checks.bad_input("A scalar variable cannot take an IndexedSlices gradient.")
        return Rows.along(0, tf.convert_to_tensor(values), ids, shape)

    @staticmethod
    def along(axis: int, values: tf.Tensor, ids: tf.Tensor, shape: Sequence[int]) -> Rows:
        """Checks and flattens what `tf.gather(..., ids, axis=axis)` gives for `shape`."""
        values = shape_checks.one_per_id(values, ids, shape[:axis], shape[axis + 1 :])
        ids = ids if ids.shape.rank == 1 else tf.reshape(ids, [-1])
        flat = (*shape[:axis], ids.shape[0], *shape[axis + 1 :])
        if not id_padding.is_needed(ids):
            values = id_padding.with_known_size(reshape(values, flat), axis)
            return Rows(values, Ids(id_padding.with_known_size(ids), axis))
        padding = id_padding.pad_ids(ids, flat)
        ids = id_padding.ids_if_matching(padding.ids, values, padding)
        return Rows(id_padding.pad_values(values, padding), Ids(ids, axis, skips_bad_ids=True))

    def map(self, transform: Transform) -> Rows:
        return Rows(transform(self.values), self.ids)

    def summed(self) -> Rows:
        """Each id's sum is at its first position, and the others hold zeros."""
        ids = self.ids
        return Rows(id_ops.sum_repeats(widen(self.values), ids.values, ids.axis, to_all=False), ids)

    def to_message(self, shape: Sequence[int]) -> Message:
        axis, sizes = self.ids.axis, list(shape)
        sizes.insert(0, sizes.pop(axis))

        def receive(total: tf.IndexedSlices) -> Rows:
            rows = Rows.of(total, sizes)
            ids = Ids(rows.ids.values, axis, rows.ids.skips_bad_ids or self.ids.skips_bad_ids)
            return Rows(move_axis(rows.values, 0, axis), ids)

        values, ids = move_axis(self.values, axis, 0), tf.cast(self.ids.values, tf.int64)
        return tf.IndexedSlices(values, ids, tf.constant(sizes, tf.int64)), receive


def standing_for(
    gradient: Gradient, values: tf.Tensor, ids: tf.Tensor, shape: Sequence[int]
) -> tf.IndexedSlices:
    """`values` at `ids`, for any optimizer. `sparse_form` finds `gradient`, which is equal."""
    ids = tf.identity(ids)
    ids._tso_form = (values, gradient, tuple(shape))
    return tf.IndexedSlices(values, ids, as_shape(shape))


def sparse_form(gradient: tf.IndexedSlices, shape: Sequence[int]) -> Gradient:
    """The cheapest form of the checked gradient for a variable of `shape`."""
    values, form, its_shape = getattr(gradient.indices, "_tso_form", (None, None, None))
    unchanged = values is gradient.values and its_shape == tuple(shape)
    return form if unchanged else Rows.of(gradient, shape)


def all_reduce(gradients: Sequence[Gradient], shapes: Sequence[Sequence[int]]) -> list[Gradient]:
    """Sums the gradients of variables of `shapes` over replicas. Sparse ones stay sparse."""
    if not gradients or tf.distribute.get_strategy().num_replicas_in_sync == 1:
        return list(gradients)
    messages = [g.to_message(shape) for g, shape in zip(gradients, shapes, strict=True)]
    context = tf.distribute.get_replica_context()
    totals = context.all_reduce(tf.distribute.ReduceOp.SUM, [sent for sent, _ in messages])
    return [receive(total) for (_, receive), total in zip(messages, totals, strict=True)]
