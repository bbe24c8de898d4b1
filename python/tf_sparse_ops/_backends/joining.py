"""Joins the tensors of all replicas, in a number of collectives that does not grow with theirs."""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf

from tf_sparse_ops._geometry.sizes import count_up

_WIDTH_FOR_VECTORS = 4  # Each row of a message costs an index.


def joined(tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Each of `tensors` with the rows of every replica, in the replicas' order."""
    if not tensors:
        return []
    context = tf.distribute.get_replica_context()
    groups: dict[tuple[tf.DType, bool], list[int]] = {}
    for number, tensor in enumerate(tensors):
        groups.setdefault((tensor.dtype, tensor.shape.rank == 1), []).append(number)
    messages, sizes = [], []
    for (dtype, are_vectors), numbers in groups.items():
        widths = [tensors[i].shape[1:].num_elements() or 1 for i in numbers]
        width = _WIDTH_FOR_VECTORS if are_vectors else min(widths)
        own = [tf.size(tensors[i], tf.int64) for i in numbers]
        sizes += [*own, -tf.add_n(own) % width]  # The last is that of the padding.
        parts = [*(tf.reshape(tensors[i], [-1]) for i in numbers), tf.zeros([sizes[-1]], dtype)]
        message = tf.reshape(tf.concat(parts, 0), [-1, width])
        # A GPU cannot split int64. The bits are only moved, so any type of that size will do.
        messages.append(tf.bitcast(message, tf.float64) if dtype == tf.int64 else message)
    # Replicas sum `tf.IndexedSlices` by joining them, and never look at the indices. Unlike
    # `all_gather`, that works in a branch of `tf.cond` too.
    slices = [
        tf.IndexedSlices(rows, count_up(tf.shape(rows, tf.int64)[0]), tf.shape(rows, tf.int64))
        for rows in (tf.stack(sizes)[None], *messages)
    ]
    all_sizes, *totals = (one.values for one in context.all_reduce("SUM", slices))
    results: dict[int, tf.Tensor] = {}
    for numbers, total in zip(groups.values(), totals, strict=True):
        count = len(numbers) + 1
        own, all_sizes = all_sizes[:, :count], all_sizes[:, count:]
        number = count * context.num_replicas_in_sync
        parts = tf.split(tf.reshape(total, [-1]), tf.reshape(own, [-1]), num=number)
        for place, i in enumerate(numbers):
            results[i] = _like(tf.concat(parts[place::count], 0), tensors[i])
    return [results[i] for i in range(len(tensors))]


def _like(flat: tf.Tensor, tensor: tf.Tensor) -> tf.Tensor:
    row = tensor.shape[1:]
    flat = flat if flat.dtype == tensor.dtype else tf.bitcast(flat, tensor.dtype)
    return tf.reshape(flat, [tf.size(flat, tf.int64) // max(row.num_elements(), 1), *row])
