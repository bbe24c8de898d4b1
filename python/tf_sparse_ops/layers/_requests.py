"""Answers the calls of any number of table layers with one lookup call."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

import tensorflow as tf

from tf_sparse_ops._backends import backend_for, id_checks
from tf_sparse_ops._backends.bags import Bags
from tf_sparse_ops._backends.lookups import Lookup
from tf_sparse_ops._backends.views import Ids
from tf_sparse_ops._gradients.looking_up import look_up
from tf_sparse_ops._private import keras_names, tf_names
from tf_sparse_ops._private.aliases import Transform
from tf_sparse_ops._tables.storage import Storage
from tf_sparse_ops._variables import access, replicas
from tf_sparse_ops.layers import _keyed
from tf_sparse_ops.layers._bags import FlatBags, Result


@dataclasses.dataclass(frozen=True)
class Shard:
    """All of a layer's table, or the rows from the id `first_id` on.

    `gather` is the stock layer's lookup, where only that knows the rows, as with LoRA or int4.
    """

    storage: Storage
    first_id: int = 0
    gather: Transform | None = None


@dataclasses.dataclass(frozen=True)
class Request:
    """What one call of a table layer asks for. `Lookup` describes the fields that it shares.

    Attributes:
        shards: The table.
        bags: The ids, or with `keyed` the keys.
        dtype: That of the result.
        keyed: How keys find their rows.
    """

    name: str
    shards: Sequence[Shard]
    bags: FlatBags
    dtype: str
    limit: int
    combiner: str = "sum"
    mask_zero: bool = False
    from_end: bool = False
    keyed: _keyed.Keyed | None = None


def answer(requests: Sequence[Request]) -> list[Result]:
    """The result of each."""
    keyed = {i: (one.keyed, one.bags.values) for i, one in enumerate(requests) if one.keyed}

    def attempt() -> list[tf.Tensor]:
        rows = dict(zip(keyed, _keyed.rows_for(list(keyed.values())), strict=True))
        pooled = _pool(requests, [rows.get(i, one.bags.values) for i, one in enumerate(requests)])
        for i, (how, keys) in keyed.items():
            pooled[i] = how.guarding_gradient(pooled[i], keys, rows[i])
        return pooled

    counts = {
        id(count): count
        for one in requests
        for shard in one.shards
        if (count := shard.storage.replacements) is not None
    }
    trains = tf_names.could_possibly_record() or any(how.admits for how, _ in keyed.values())
    if trains or not counts or keras_names.in_stateless_scope():
        pooled = attempt()
    else:  # A delta may be loaded meanwhile.
        for count in counts.values():
            tf_names.variable_accessed(count)  # So that an export keeps it.
        places = list(map(access.place_of, counts.values()))
        pooled = backend_for(*places).read_between_writes(places, attempt)
    pairs = zip(requests, pooled, strict=True)
    return [one.bags.restore(tf.cast(rows, one.dtype)) for one, rows in pairs]


def _pool(requests: Sequence[Request], ids: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """A row for each bag of each request, whose keys have been turned into `ids`."""
    sums: list[list[tf.Tensor]] = [[] for _ in requests]
    fused, weights = [], []
    for one, own, parts in zip(requests, ids, sums, strict=True):
        weights.append(_weights(one, own))
        for shard in one.shards:
            lookup = _lookup(one, shard, own, weights[-1])
            if shard.gather is not None or _keyed.needs_stock_ops():
                parts.append(_by_stock_ops(lookup, shard))
            else:
                fused.append((parts, _brought_up_to_date(lookup, shard.storage)))
    for (parts, _), result in zip(
        fused, look_up([x for _, x in fused]) if fused else (), strict=True
    ):
        parts.append(result)
    totals = [tf.add_n(parts) if parts[1:] else parts[0] for parts in sums]
    return [
        total if own is None else one.bags.divide(total, own, one.combiner)
        for one, total, own in zip(requests, totals, weights, strict=True)
    ]


def _weights(request: Request, ids: tf.Tensor) -> tf.Tensor | None:
    """The weights, with zero for an id that does not count, whatever it was given."""
    weights = request.bags.weights
    if weights is None or not (request.keyed or request.mask_zero):
        return weights
    counts = ids >= 0 if request.keyed else tf.not_equal(ids, 0)
    return tf.where(tf.reshape(counts, [-1]), weights, tf.zeros((), weights.dtype))


def _lookup(request: Request, shard: Shard, ids: tf.Tensor, weights: tf.Tensor | None) -> Lookup:
    table, *scales = map(access.place_of, shard.storage.weights)
    return Lookup(
        table,
        ids,
        request.bags.splits,
        weights,
        request.combiner if weights is None else "sum",
        limit=request.limit,
        first_id=shard.first_id,
        mask_zero=request.mask_zero,
        from_end=request.from_end,
        skips_bad_ids=request.keyed is not None,
        scales=next(iter(scales), None),
        name=request.name,
    )


def whole_lookup(request: Request) -> Lookup:
    """What `request` asks of the whole table, for a look at its ids."""
    lookup = _lookup(request, request.shards[0], request.bags.values, None)
    is_masked = request.keyed.keys.policy.mask_zero if request.keyed else request.mask_zero
    return dataclasses.replace(lookup, mask_zero=is_masked)


def _brought_up_to_date(lookup: Lookup, storage: Storage) -> Lookup:
    """Finishes any work that was deferred on the rows of `lookup`."""

    def rows() -> Ids:
        return Ids(lookup.flattened().ids - lookup.first_id, skips_bad_ids=True)

    for weight in storage.weights:
        tf_names.variable_accessed(replicas.local(weight))
    return dataclasses.replace(lookup, table=access.for_reading(storage.weight, rows))


def _by_stock_ops(lookup: Lookup, shard: Shard) -> tf.Tensor:
    lookup, is_bad = lookup.flattened(), tf.constant(False)
    if not lookup.skips_bad_ids:
        lookup = dataclasses.replace(lookup, ids=id_checks.under_xla(lookup.ids, lookup.size))
        is_bad = (lookup.ids < 0) | (lookup.ids >= lookup.size)
    gather = shard.gather or functools.partial(_gather, shard.storage)

    def sum_rows(rows: Ids, bags: Bags) -> tf.Tensor:
        # For a bad id the gather gets the row after the last, and so raises.
        spare = tf.cast(is_bad, tf.int64) * lookup.table.shape[0]
        values = tf.cast(gather(tf.where(rows.values < 0, spare, rows.values)), lookup.dtype)
        values = tf.where(rows.values[:, None] < 0, tf.zeros((), values.dtype), values)
        return bags.sum_rows(values, rows.values)

    return lookup.compose(sum_rows).sums


def _gather(storage: Storage, rows: tf.Tensor) -> tf.Tensor:
    values, *scales = (tf.gather(tf.convert_to_tensor(weight), rows) for weight in storage.weights)
    return (
        tf.cast(values, tf.float32) / tf.cast(scales[0], tf.float32)[:, None] if scales else values
    )
