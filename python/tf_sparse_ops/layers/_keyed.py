"""Finds the rows for the keys of a call, and sees to it that their gradient finds the same rows."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import tensorflow as tf

from tf_sparse_ops._backends import joining, linear
from tf_sparse_ops._geometry.sizes import reshape, sizes_of
from tf_sparse_ops._private import keras_names, tf_names, trackables
from tf_sparse_ops._tables.keys import Keys


def needs_stock_ops() -> bool:
    """Whether this is an export, which must run without our ops, or a stateless call."""
    return bool(keras_names.in_stateless_scope() or trackables.in_save_context())


@dataclasses.dataclass(frozen=True, eq=False)
class Keyed:
    """How a layer looks up keys in one call.

    Attributes:
        name: That of the layer.
        keys: Those of its table.
        training: The argument of the call.
        admits: Whether keys are counted, and get rows.
        repeats: How often each key counts, if repeats have been merged.
    """

    name: str
    keys: Keys
    training: bool | None
    admits: bool
    repeats: tf.Tensor | None = None

    def rows_of(self, keys: tf.Tensor, batch: tf.Tensor | None) -> tf.Tensor:
        """The row of each of a vector of keys, or -1. `batch` is as for `Keys.admit`."""
        if not needs_stock_ops():
            hold = tf_names.could_possibly_record()
            return self.keys.admit(keys, batch, hold=hold) if self.admits else self.keys.find(keys)
        if self.admits and not keras_names.in_symbolic_scope():
            raise ValueError(
                f"{self.name} changes its weights in training, which an export, keras.remat "
                "or stateless_call cannot do. Call it outside of those, or not in training."
            )
        return self.keys.find_by_stock_ops(keys)

    def guarding_gradient(self, sums: tf.Tensor, keys: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
        """`sums`, whose gradient raises, or makes the optimizer raise, where it would be wrong."""
        if self.keys.guard and (self.admits or tf_names.could_possibly_record()):
            self.keys.guard.note(_flat(keys), _flat(rows))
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
    by_table: dict[Keyed, list[int]] = {}
    first_call: dict[Keys, Keyed] = {}
    for number, (how, _) in enumerate(calls):
        by_table.setdefault(first_call.setdefault(how.keys, how), []).append(number)
    parts = [_flat(x) if how.repeats is None else tf.repeat(x, how.repeats) for how, x in calls]
    own = {how: tf.concat([parts[i] for i in numbers], 0) for how, numbers in by_table.items()}
    copied = [how for how in own if how.admits and how.keys.has_copies and not needs_stock_ops()]
    batches = dict(zip(copied, joining.joined([own[how] for how in copied]), strict=True))
    found: dict[int, tf.Tensor] = {}
    for how, numbers in by_table.items():
        rows = [how.rows_of(own[how], batches.get(how))]
        if numbers[1:]:
            lengths = tf.stack([sizes_of(parts[number])[0] for number in numbers])
            rows = tf.split(rows[0], lengths, num=len(numbers))
        found.update(zip(numbers, rows, strict=True))
    return [
        reshape(found[number], sizes_of(keys))
        if how.repeats is None
        else tf.gather(found[number], tf.cumsum(how.repeats, exclusive=True))
        for number, (how, keys) in enumerate(calls)
    ]


def _flat(tensor: tf.Tensor) -> tf.Tensor:
    return tensor if tensor.shape.rank == 1 else tf.reshape(tensor, [-1])
