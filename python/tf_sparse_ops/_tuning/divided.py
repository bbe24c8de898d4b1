"""The part of a delta for a table that is divided among workers.

Worker `w` of `n` has the rows `w, w + n, ...` of a whole table, with or without keys. The delta is
for that whole table, and only the chief gets its entries.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tf_sparse_ops._backends import key_maps
from tf_sparse_ops._backends.key_maps import Layout
from tf_sparse_ops._backends.workers import Workers
from tf_sparse_ops._geometry.region import Region
from tf_sparse_ops._private.aliases import AnyVariable
from tf_sparse_ops._private.paths import path_of
from tf_sparse_ops._tables.snapshots import Snapshot
from tf_sparse_ops._tables.table import keys_of
from tf_sparse_ops._tuning import key_entries
from tf_sparse_ops._tuning.delta_file import Delta, Entry
from tf_sparse_ops._tuning.served import is_converted
from tf_sparse_ops._variables.shares import Share, share_of

UNWRITTEN = "unwritten_"  # And a position: the attribute that stands in for a first checksum.


def workers_of(weights: Sequence[AnyVariable]) -> Workers:
    """Those that have shares of `weights`, or else just this process."""
    return next((share.workers for share in map(share_of, weights) if share), Workers())


def whole_shapes(weights: Sequence[AnyVariable]) -> list[tuple[int, ...]]:
    """The shape that each weight has in one process."""
    shapes = {id(weight): tuple(weight.shape) for weight in weights}
    for weight in weights:
        if (share := share_of(weight)) and weight.ndim == 2:
            shapes[id(weight)] = (share.total, weight.shape[1])
            if keys := keys_of(weight):
                shapes[id(keys.words)] = (_whole_layout(share, keys.layout).words,)
    return [shapes[id(weight)] for weight in weights]


def _whole_layout(share: Share, own: Layout) -> Layout:
    return Layout.of(share.total, has_waiting_list=own.waiting > 0)


def entries(table: Snapshot, rows: np.ndarray, position: int, of_map: int | None) -> list[Entry]:
    """Those for some of this worker's rows and for all others', and then that of their keys."""
    share = table.share
    assert share is not None
    workers = share.workers
    ids = workers.collect(rows.astype(np.int64) * workers.count + workers.rank)
    order = np.argsort(ids)
    ids, values = ids[order], workers.collect(tf.gather(table.values, rows).numpy())[order]
    region = Region.rows((share.total, table.values.shape[1]), ids)
    found = [Entry(position, region, values)] if len(ids) else []
    if table.keys is None or of_map is None:
        return found
    layout, words = table.keys.layout, np.asarray(table.words)
    counters = np.array(workers.tell(words[[key_maps.TIME, key_maps.EVICTIONS]].tolist()))
    names, scores = (workers.collect(part[rows])[order] for part in layout.table.split(words))
    held = np.concatenate([[counters[:, 0].max(), counters[:, 1].sum()], names, scores])
    return [*found, Entry(of_map, key_entries.region_of(_whole_layout(share, layout), ids), held)]


def check_unwritten(delta: Delta, weights: Sequence[AnyVariable]) -> None:
    """Raises unless each such table has the trainer's rows wherever `delta` does not write."""
    for position, (then, weight) in enumerate(zip(delta.weights, weights, strict=True)):
        expected = delta.attributes.get(f"{UNWRITTEN}{position}")
        if expected is None or is_converted(weight, then.dtype):
            continue
        rows = [entry.region.indices for entry in delta.entries if entry.weight == position]
        if Snapshot(weight).digest_without(np.concatenate([[], *rows])) != expected:
            raise ValueError(
                f"{path_of(weight)} has other values where the delta does not replace them. Load "
                "a checkpoint of the workers from before the delta, with no other delta applied."
            )
