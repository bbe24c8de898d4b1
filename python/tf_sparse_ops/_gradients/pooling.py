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

    def read(self, weights: tf.Tensor | None = None) -> tf.Tensor:
        """`sum` on the variable, as it is now.

        A tensor of the table shares the variable's memory. A write that finds it alive must copy
        the table, and after a stock scatter so must the read. So the op takes the variable itself,
        unless the weights may get a gradient, which needs the table as it was.
        """
        is_watched = weights is not None and tf_names.should_record_backprop([weights])
        sums, bags = None, Bags(self.splits, weights)
        # A tape may be put around a function after that has been traced.
        if weights is None or (tf.executing_eagerly() and not is_watched):
            with tf_names.stop_recording():
                sums = backend_for(self.source).read_bags(self.source, self.ids, bags)
        if sums is None:
            return self.sum(self.source.read_parent(), weights, is_watched=is_watched)
        handle = self.source.handle
        if tf.is_symbolic_tensor(sums) and sums.graph.building_function:
            handle = sums.graph.capture(handle)  # Forward mode looks for the captured tensor.

        def again(table: tf.Tensor, weights: tf.Tensor | None = None) -> tf.Tensor:
            return self.read(weights) if table is handle else self.sum(table, weights)

        def backward(grad: tf.Tensor) -> list[TapeGradient | None]:
            return [self.table_gradient(grad, weights), *[None] * (weights is not None)]

        _record(sums, again, backward, _factors(handle, weights))
        return sums

    def sum(
        self, table: tf.Tensor, weights: tf.Tensor | None = None, *, is_watched: bool = False
    ) -> tf.Tensor:
        """A row for each bag. `is_watched` tells that a tape is watching the weights."""
        backend = backend_for(self.source)

        def compute(table: tf.Tensor, weights: tf.Tensor | None = None) -> tf.Tensor:
            return backend.sum_bags(table, self.ids, Bags(self.splits, weights), self.source)

        def backward(grad: tf.Tensor) -> list[TapeGradient | None]:
            for_weights = [] if weights is None else [self.dot(table, grad)]
            # The update then comes after the last use of `table`, and need not copy it.
            with tf.control_dependencies([sums, *for_weights * is_watched]):
                grad = tf.identity(grad)
            return [self.table_gradient(grad, weights), *for_weights]

        sums = _multilinear(compute, self.sum, backward, _factors(table, weights))
        return sums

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


def _factors(table: tf.Tensor, weights: tf.Tensor | None) -> list[tf.Tensor]:
    return [table] if weights is None else [table, weights]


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
    _record(result, again, backward, factors)
    return result


def _record(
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
