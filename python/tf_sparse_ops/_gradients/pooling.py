"""The weighted sum of each bag's rows, and its gradients.

The sum is linear in the table and in the weights. Its gradient for the weights is a dot product for
each id, which is linear in the table and in the bags' gradient. Each is the other's derivative.

Beside a 16-bit table, the sums and their gradient are float32.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

import tensorflow as tf

from tf_sparse_ops._backends import backend_for
from tf_sparse_ops._backends.bags import Bags
from tf_sparse_ops._backends.views import Ids, View
from tf_sparse_ops._gradients import stand_ins
from tf_sparse_ops._gradients.forms import Bagged
from tf_sparse_ops._private import tf_names
from tf_sparse_ops._private.aliases import TapeGradient

Gradients = Callable[[tf.Tensor], list[TapeGradient | None]]


@dataclasses.dataclass(frozen=True)
class Pooling:
    """Some bags of ids into the table of `source`."""

    source: View
    ids: Ids
    splits: tf.Tensor

    def sum(self, table: tf.Tensor, weights: tf.Tensor | None = None) -> tf.Tensor:
        """A row for each bag."""
        backend = backend_for(self.source)

        def compute(table: tf.Tensor, weights: tf.Tensor | None = None) -> tf.Tensor:
            return backend.sum_bags(table, self.ids, Bags(self.splits, weights), self.source)

        def backward(grad: tf.Tensor) -> list[TapeGradient | None]:
            for_weights = [] if weights is None else [self.dot(table, grad)]
            return [self.table_gradient(grad, weights), *for_weights]

        factors = [table] if weights is None else [table, weights]
        return _multilinear(compute, self.sum, backward, factors)

    def dot(self, table: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
        """A number for each id."""
        backend = backend_for(self.source)

        def compute(table: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
            return backend.dot_bags(table, self.ids, Bags(self.splits), values, self.source)

        def backward(grad: tf.Tensor) -> list[TapeGradient | None]:
            return [self.table_gradient(values, grad), self.sum(table, grad)]

        return _multilinear(compute, self.dot, backward, [table, values])

    def table_gradient(self, grad: tf.Tensor, weights: tf.Tensor | None) -> tf.IndexedSlices:
        """From `grad`, which has a row for each bag."""
        shape = self.source.region.parent_shape
        form = Bagged(grad, self.ids, Bags(self.splits, weights), shape[0])
        return stand_ins.standing_for(form, shape, self.source.dtype)


def _multilinear(
    compute: Callable[..., tf.Tensor],
    again: Callable[..., tf.Tensor],
    backward: Gradients,
    factors: Sequence[tf.Tensor],
) -> tf.Tensor:
    """`compute(*factors)`, which is linear in each. `again` is the same, with derivatives."""

    def for_graphs(*tensors: tf.Tensor) -> tuple[tf.Tensor, Gradients]:
        return compute(*tensors), lambda grad: backward(tf.convert_to_tensor(grad))

    with tf_names.stop_recording():  # Forward mode would follow neither our op nor that gradient.
        if tf.executing_eagerly():
            result = compute(*factors)
        else:
            result = tf_names.with_gradient(for_graphs, *factors)
    record(result, again, backward, factors)
    return result


def record(
    result: tf.Tensor,
    again: Callable[..., tf.Tensor],
    backward: Gradients,
    factors: Sequence[tf.Tensor],
) -> None:
    """Tells tapes and forward accumulators that `result` is `again(*factors)`."""

    def tangent(*tangents: tf.Tensor | None) -> list[tf.Tensor]:
        given = [(i, t) for i, t in enumerate(tangents) if t is not None]
        return [tf.add_n([again(*factors[:i], t, *factors[i + 1 :]) for i, t in given])]

    tf_names.record_operation(
        "Pooling",
        [result],
        list(factors),
        lambda grad: backward(tf.convert_to_tensor(grad)),
        tangent,
    )
