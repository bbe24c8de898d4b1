"""Sends ids to the workers that have their rows, and brings the answers back.

`cpu/routing.h` says which worker that is, and what a piece is.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tf_sparse_ops._backends import key_maps
from tf_sparse_ops._backends.lookups import Lookup
from tf_sparse_ops._backends.workers import Workers
from tf_sparse_ops._private import library, tf_names
from tf_sparse_ops._private.xla_names import in_xla


def owners_of(keys: np.ndarray, workers: int) -> np.ndarray:
    """The worker that has the row of each key."""
    return (key_maps.hash_keys(tf.constant(keys, tf.int64)).numpy() & 0xFFFFFFFF) % workers


class Asked(NamedTuple):
    """The bags that a worker sums for all workers. `repeats` tells how often each id came."""

    ids: tf.Tensor
    splits: tf.Tensor
    repeats: tf.Tensor


class Picks(NamedTuple):
    """For each term of a bag's sum: the bag, the row of the answer, and which ids it stands for."""

    bags: tf.Tensor
    rows: tf.Tensor
    positions: tf.Tensor
    counts: tf.Tensor


@dataclasses.dataclass(frozen=True)
class Routing:
    """The ids of some features, once they have reached their workers.

    Attributes:
        workers: The workers.
        asked: What they ask of this one, for each feature.
        picks: How this one puts its own bags together from their answers.
        pieces: How many bags each worker asks of each, for each feature.
        check: The op that has found all ids of all workers in range.
    """

    workers: Workers
    asked: list[Asked]
    picks: list[Picks]
    pieces: list[tf.Tensor]
    check: tf.Operation | None

    @staticmethod
    def of(
        workers: Workers, sent: Sequence[Lookup], merges: Sequence[bool], kept: Sequence[Lookup]
    ) -> Routing:
        """Sends the ids of the lookups `sent`. Those of `kept` are only checked.

        A lookup that skips bad ids has keys. With `merges`, each id travels once and is not summed.
        """
        if in_xla():
            raise ValueError(
                "XLA cannot compile the exchange between workers. Use jit_compile=False, or "
                "compile only the layers after the collection."
            )
        with tf.device(workers.host):
            messages, summary, picks = _route(sent, merges, workers.count)
            if kept:
                summary = tf.concat([summary, _route(kept, [False] * len(kept), 1)[1]], 1)
            own = tf.concat([tf.shape(messages, tf.int64)[1:], tf.reshape(summary, [-1])], 0)
            everyone = workers.gather(own)
            summaries = tf.reshape(everyone[:, 1:], [workers.count, 3, -1])
            check = _check(workers, summaries[:, 1], summaries[:, 2], [*sent, *kept])
            with tf.control_dependencies([check] if check else []):
                width, pieces = tf.reduce_max(everyone[:, 0]), tf.reduce_max(summaries[:, 0], 0)
            pieces = pieces[: len(sent)]
            asked = library.load().tensor_receive_bags(
                workers.swap([messages], width), pieces, merges=merges, N=len(sent)
            )
            each = tf.unstack(pieces, len(sent))
            rows = [
                Picks(bags, worker * size + piece, positions, counts)
                for (bags, worker, piece, positions, counts), size in zip(
                    map(tf.unstack, picks), each, strict=True
                )
            ]
        return Routing(workers, list(map(Asked, *asked)), rows, each, check)

    def answers(self, given: Sequence[tuple[int, tf.Tensor]]) -> list[tf.Tensor]:
        """Sends back some matrices, each with a row for each asked bag of the numbered feature.

        Each result has the rows for this worker's pieces, where `picks` says.
        """
        gates = [_Gate() for _ in given]
        given = [(n, gate.enter(rows)) for gate, (n, rows) in zip(gates, given, strict=True)]
        results: dict[int, tf.Tensor] = {}
        for dtype in dict.fromkeys(rows.dtype for _, rows in given):
            group = {i: one for i, one in enumerate(given) if one[1].dtype == dtype}
            with tf.device(self.workers.host):
                widths = [self.pieces[number] * rows.shape[1] for number, rows in group.values()]
                parts = [
                    tf.reshape(rows, [self.workers.count, width])
                    for (_, rows), width in zip(group.values(), widths, strict=True)
                ]
                swapped = self.workers.swap(parts, tf.add_n(widths))
                received = tf.split(swapped, tf.stack([*widths, -1]), 1, num=len(parts) + 1)
                for (i, (_, rows)), part in zip(group.items(), received, strict=False):
                    results[i] = tf.reshape(part, [-1, rows.shape[1]])
        return [gate.leave(results[i]) for i, gate in enumerate(gates)]


class _Gate:
    """Keeps a gradient of None, for rows that travel with others and are then not used.

    TensorFlow would make it zeros, on which an optimizer would still decay and move those rows.
    """

    def __init__(self) -> None:
        self._has_gradient = False

    def enter(self, rows: tf.Tensor) -> tf.Tensor:
        def backward(grad: tf.Tensor) -> tf.Tensor | None:
            has_gradient, self._has_gradient = self._has_gradient, False
            return grad if has_gradient else None

        return tf_names.with_gradient(lambda rows: (rows, backward), rows)

    def leave(self, rows: tf.Tensor) -> tf.Tensor:
        def backward(grad: tf.Tensor) -> tf.Tensor:
            self._has_gradient = True
            return grad

        return tf_names.with_gradient(lambda rows: (rows, backward), rows)


def _route(
    lookups: Sequence[Lookup], merges: Sequence[bool], workers: int
) -> tuple[tf.Tensor, tf.Tensor, list[tf.Tensor]]:
    flat = [one.flattened() for one in lookups]
    messages, summary, picks = library.load().tensor_route_bags(
        [one.ids for one in flat],
        [tf.cast(one.splits, tf.int64) for one in flat],
        workers=workers,
        limits=[0 if one.skips_bad_ids else one.size for one in flat],
        mask_zero=[one.mask_zero for one in flat],
        merges=merges,
    )
    return messages, summary, picks


def _check(
    workers: Workers, are_bad: tf.Tensor, ids: tf.Tensor, lookups: Sequence[Lookup]
) -> tf.Operation | None:
    """The two matrices have a row for each worker, and a column for each lookup."""
    first = tf.argmax(tf.reshape(are_bad, [-1]))
    endings = [f" for the feature {one.name}, which is not in [0, {one.size})." for one in lookups]
    words = [
        "Worker ",
        tf.as_string(tf.gather(workers.numbers, first // len(lookups))),
        " has the id ",
        tf.as_string(tf.reshape(ids, [-1])[first]),
        tf.gather(endings, first % len(lookups)),
    ]
    return tf.raw_ops.Assert(
        condition=tf.equal(tf.reduce_max(are_bad), 0), data=[tf.strings.join(words)]
    )
