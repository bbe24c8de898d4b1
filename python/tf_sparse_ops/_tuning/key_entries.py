"""The entry of a delta that holds the keys of a table, which load together with their values."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tf_sparse_ops._backends import key_maps
from tf_sparse_ops._backends.key_maps import Layout
from tf_sparse_ops._geometry.region import Region
from tf_sparse_ops._tables.keys import Keys
from tf_sparse_ops._tables.snapshots import Snapshot
from tf_sparse_ops._tuning.delta_file import Entry

_COUNTERS = [key_maps.TIME, key_maps.EVICTIONS]


def make(position: int, table: Snapshot, rows: np.ndarray) -> Entry:
    """The counters of the map at `position`, and then the keys and the scores of some rows."""
    assert table.keys is not None
    places = region_of(table.keys.layout, rows)
    return Entry(position, places, np.asarray(table.words)[places.indices])


def region_of(layout: Layout, rows: np.ndarray) -> Region:
    """Where a map has those."""
    places = np.concatenate([_COUNTERS, layout.table.keys + rows, layout.table.scores + rows])
    return Region.rows((layout.words,), places)


def loader(keys: Keys, of_map: Entry, of_table: Entry | None) -> Callable[[], None]:
    """The function that loads a whole map or an entry of `make`, with the rows of its table."""
    roster, region = keys.layout.table, of_map.region
    if of_table is None:
        rows, values = (
            np.zeros(0, np.int64),
            np.zeros((0, keys.sample.shape[1]), keys.storage.dtype.as_numpy_dtype),
        )
    else:
        rows = np.arange(roster.rows) if of_table.region.is_whole else of_table.region.indices
        values = of_table.values
    if region.is_whole:
        found = np.stack(roster.split(of_map.values))[:, rows]
    else:  # Format 2 leaves out the rows that have no key.
        listed = region.indices[len(_COUNTERS) :].reshape(2, -1)[0] - roster.keys
        found = np.zeros((2, len(rows)), np.int64)
        found[:, np.searchsorted(rows, listed)] = of_map.values[len(_COUNTERS) :].reshape(2, -1)

    def load() -> None:
        keys.replace(rows, found[0], found[1], values)
        if region.is_whole:
            keys.words.assign(of_map.values)
        else:
            counters = of_map.values[: len(_COUNTERS)]
            keys.write_words([key_maps.HELD_SINCE, *_COUNTERS], [0, *counters])

    return load
