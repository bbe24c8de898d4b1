"""Answers a collection's requests where its tables are divided among workers.

Each worker looks up its own rows for all workers, in the ordinary way. The gradient takes the same
way back, and so reaches each optimizer as the ordinary gradient of its own share.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import tensorflow as tf

from tf_sparse_ops._backends import backend_for, id_ops
from tf_sparse_ops._backends.bags import Bags
from tf_sparse_ops._backends.dtypes import arithmetic_type
from tf_sparse_ops._backends.routing import Asked, Picks, Routing
from tf_sparse_ops._backends.views import Ids, View
from tf_sparse_ops._backends.workers import Workers
from tf_sparse_ops._geometry.sizes import count_up
from tf_sparse_ops._private import tf_names, trackables
from tf_sparse_ops._private.aliases import Transform
from tf_sparse_ops._variables import access
from tf_sparse_ops._variables.shares import not_whole, share_of
from tf_sparse_ops.layers import _requests
from tf_sparse_ops.layers._bags import FlatBags, Result
from tf_sparse_ops.layers._requests import Request


def answer(requests: Sequence[Request]) -> list[Result]:
    """The result of each. Those on tables that are not divided are answered here."""
    shares = [share_of(one.shards[0].storage.weight) for one in requests]
    sent = {i: one for i, one in enumerate(requests) if shares[i]}
    if not sent:
        return _requests.answer(requests)
    if trackables.in_save_context():
        raise not_whole(f"The table of {next(iter(sent.values())).name}", "be exported")
    workers: Workers = next(filter(None, shares)).workers
    kept = [one for i, one in enumerate(requests) if i not in sent and not one.keyed]
    routing = Routing.of(
        workers,
        list(map(_requests.whole_lookup, sent.values())),
        list(map(_merges, sent.values())),
        list(map(_requests.whole_lookup, kept)),
    )
    own = dict(zip(sent, map(_for_owner, sent.values(), routing.asked), strict=True))
    with tf.control_dependencies([routing.check] if routing.check else []):
        after_check = {i: _again(one) for i, one in enumerate(requests) if i not in sent}
    results = _requests.answer([own.get(i) or after_check[i] for i in range(len(requests))])

    counted = [n for n, one in enumerate(sent.values()) if _needs_counts(one)]
    sums = list(enumerate(results[i] for i in sent))
    found = [(n, _found(list(own.values())[n])) for n in counted]
    answers = routing.answers(sums + found)
    counts = dict(zip(counted, answers[len(sums) :], strict=True))
    for n, (i, one) in enumerate(sent.items()):
        rows = _combine(one, routing.picks[n], answers[n], counts.get(n))
        results[i] = one.bags.restore(tf.cast(rows, one.dtype))
    return results


def _merges(request: Request) -> bool:
    """Where a bag has one id, or weights, the asking worker gets each distinct row once."""
    values, splits = request.bags.values, request.bags.splits
    is_single = splits is None and values.shape.as_list()[1:] in ([], [1])
    return is_single or request.bags.weights is not None


def _needs_counts(request: Request) -> bool:
    """Whether the asking worker must know which keys have a row."""
    return bool(request.keyed) and (request.combiner != "sum" or request.bags.weights is not None)


def _again(request: Request) -> Request:
    bags = dataclasses.replace(request.bags, values=tf.identity(request.bags.values))
    return dataclasses.replace(request, bags=bags)


def _for_owner(request: Request, asked: Asked) -> Request:
    """The plain sums of what all workers ask of this worker's share."""
    weight, keyed = request.shards[0].storage.weight, request.keyed
    if keyed is not None and _merges(request):
        keyed = dataclasses.replace(keyed, repeats=asked.repeats)
    bags, dtype = FlatBags(asked.ids, asked.splits), arithmetic_type(weight.dtype).name
    return Request(request.name, request.shards, bags, dtype, weight.shape[0], keyed=keyed)


def _found(request: Request) -> tf.Tensor:
    """A column with the number of each bag's keys that have a row."""
    assert request.keyed is not None
    has_row = request.keyed.keys.find(request.bags.values) >= 0
    ends = tf.gather(id_ops.splits_of(has_row), request.bags.splits)
    return tf.cast(ends[1:] - ends[:-1], request.dtype)[:, None]


def _combine(request: Request, picks: Picks, rows: tf.Tensor, found: tf.Tensor | None) -> tf.Tensor:
    """A row for each bag, from the workers' answers. Keys that were not `found` do not count."""
    bags = request.bags
    count = tf.shape(bags.values)[0] if bags.splits is None else tf.size(bags.splits) - 1
    totals = tf.cast(picks.counts, rows.dtype)
    totals = totals if found is None else tf.stop_gradient(tf.gather(found[:, 0], picks.rows))
    if not _merges(request):
        sums = _sum_pieces(rows, picks, count, access.place_of(request.shards[0].storage.weight))
    elif bags.weights is None:
        sums = tf.sparse.segment_sum(rows, picks.rows, picks.bags, num_segments=count)
    else:
        weights = tf.gather(bags.weights, picks.positions)
        weights = tf.where(totals > 0, weights, tf.zeros((), weights.dtype))
        terms = tf.gather(rows, picks.rows) * weights[:, None]
        sums = tf.math.unsorted_segment_sum(terms, picks.bags, count)
        totals = weights if request.combiner == "mean" else weights * weights
    if request.combiner == "sum":
        return sums
    totals = tf.math.unsorted_segment_sum(totals, picks.bags, count)
    return FlatBags.divided(sums, totals, request.combiner)


def _sum_pieces(rows: tf.Tensor, picks: Picks, count: tf.Tensor, table: View) -> tf.Tensor:
    """A sparse segment sum, which is faster where no row is in two bags."""
    splits = tf.searchsorted(picks.bags, count_up(count + 1), out_type=tf.int64)

    def backward(grad: tf.Tensor) -> tf.Tensor:
        # A row in no bag answers for no ids, so any gradient will do for it.
        bags = tf.scatter_nd(picks.rows[:, None], picks.bags, tf.shape(rows, tf.int64)[:1])
        return tf.gather(tf.pad(grad, [[0, tf.cast(tf.equal(count, 0), tf.int32)], [0, 0]]), bags)

    def summed(rows: tf.Tensor) -> tuple[tf.Tensor, Transform]:
        return backend_for(table).sum_bags(rows, Ids(picks.rows), Bags(splits), table), backward

    return tf_names.with_gradient(summed, rows)
