"""Finds the rows for the keys of a call, and sees to it that their gradient finds the same rows."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import tensorflow as tf

from tf_sparse_ops._backends import linear
from tf_sparse_ops._geometry.sizes import reshape, sizes_of
from tf_sparse_ops._private import keras_names, tf_names, trackables
from tf_sparse_ops._tables.keys import Keys


def needs_stock_ops() -> bool:
    """Whether this is an export, which must run without our ops, or a stateless call."""
    return bool(keras_names.in_stateless_scope() or trackables.in_save_context())


@dataclasses.dataclass(frozen=True)
class Keyed:
    """How a layer looks up keys in one call.

    Attributes:
        name: That of the layer.
        keys: Those of its table.
        training: The argument of the call.
        admits: Whether keys are counted, and get rows.
    """

    name: str
    keys: Keys
    training: bool | None
    admits: bool

    def rows_of(self, keys: tf.Tensor) -> tf.Tensor:
        """The row of each of a vector of keys, or -1."""
        if not needs_stock_ops():
            hold = tf_names.could_possibly_record()
            return self.keys.admit(keys, hold=hold) if self.admits else self.keys.find(keys)
        if self.admits and not keras_names.in_symbolic_scope():
            raise ValueError(
                f"{self.name} changes its weights in training, which an export, keras.remat "
                "or stateless_call cannot do. Call it outside of those, or not in training."
            )
        return self.keys.find_by_stock_ops(keys)

    def guarding_gradient(self, sums: tf.Tensor, keys: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
        """`sums`, whose gradient raises, or makes the optimizer raise, where it would be wrong."""
        if tf_names.could_possibly_record():
            self.keys.was_not_told_of_training = False
            return self._reported_in_gradient(sums) if self.training is None else sums
        if self.admits and not (tf.executing_eagerly() or needs_stock_ops()):
            return self._checked_in_gradient(sums, keys, rows)
        return sums

    def _reported_in_gradient(self, sums: tf.Tensor) -> tf.Tensor:
        """Tells the optimizer if a gradient comes through a lookup that was not told its mode.

        That happens after all lookups of a step, so their order does not matter.
        """

        def report(gradient: tf.Tensor) -> tf.Tensor:
            self.keys.was_not_told_of_training = True
            return gradient

        with tf_names.stop_recording():
            same = tf.identity(sums)
        linear.record(same, sums, linear.Derivatives(tf.identity, report))
        return same

    def _checked_in_gradient(self, sums: tf.Tensor, keys: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
        """A function that was traced without a tape holds no keys, but may be differentiated."""
        message = (
            f"A key of {self.name} was evicted between its lookup and its gradient. Put the tape "
            "inside the tf.function, so that the layer sees it, or raise the capacity."
        )

        def check(gradient: tf.Tensor) -> tf.Tensor:
            then, now = _flat(rows), self.keys.find(_flat(keys))
            kept = tf.reduce_all((then < 0) | tf.equal(now, then))
            with tf.control_dependencies([tf.Assert(kept, [message])]):
                return tf.identity(gradient)

        return tf_names.with_gradient(lambda values: (tf.identity(values), check), sums)


def rows_for(calls: Sequence[tuple[Keyed, tf.Tensor]]) -> list[tf.Tensor]:
    """The rows for the keys of some calls. Those on one table count as one batch.

    Otherwise the first call could evict a key that the second needs.
    """
    by_table: dict[Keys, list[int]] = {}
    for number, (how, _) in enumerate(calls):
        by_table.setdefault(how.keys, []).append(number)
    found: dict[int, tf.Tensor] = {}
    for numbers in by_table.values():
        how, parts = calls[numbers[0]][0], [_flat(calls[number][1]) for number in numbers]
        if parts[1:]:
            lengths = [sizes_of(part)[0] for part in parts]
            rows = tf.split(how.rows_of(tf.concat(parts, 0)), tf.stack(lengths), num=len(parts))
        else:
            rows = [how.rows_of(parts[0])]
        found.update(zip(numbers, rows, strict=True))
    return [reshape(found[number], sizes_of(keys)) for number, (_, keys) in enumerate(calls)]


def _flat(tensor: tf.Tensor) -> tf.Tensor:
    return tensor if tensor.shape.rank == 1 else tf.reshape(tensor, [-1])
