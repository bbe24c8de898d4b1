"""Works out which saved rows of a table go to this worker, and writes them a few at a time."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tf_sparse_ops._backends import key_maps, routing
from tf_sparse_ops._backends.key_maps import Layout, Roster
from tf_sparse_ops._backends.views import Ids
from tf_sparse_ops._private.aliases import AnyVariable
from tf_sparse_ops._private.keras_names import label
from tf_sparse_ops._tables.keys import Keys
from tf_sparse_ops._variables import access, replicas
from tf_sparse_ops._variables.shares import Share
from tf_sparse_ops.distribute._folder import Block, stretches


def _write(variable: AnyVariable, rows: np.ndarray | range, values: np.ndarray) -> None:
    for replica in replicas.each(variable):
        ids = Ids(tf.constant(np.asarray(rows), tf.int64))
        access.write(variable, tf.constant(values), ids, replica=replica)


def copy(block: Block, variable: AnyVariable) -> None:
    """Loads a block that has the shape of `variable`."""
    if not block.shape:
        variable.assign(block.read())
    for rows in stretches(block.shape, block.dtype) if block.shape else ():
        _write(variable, rows, block.read(rows))


def _clear(variable: AnyVariable) -> None:
    dtype = tf.as_dtype(variable.dtype).as_numpy_dtype
    for rows in stretches(variable.shape, variable.dtype):
        _write(variable, rows, np.zeros((len(rows), *variable.shape[1:]), dtype))


@dataclasses.dataclass(frozen=True)
class ById:
    """Row `i` of block `b`, of `n` blocks, is that of the id `i * n + b`."""

    share: Share

    def needs(self, blocks: Sequence[Block]) -> dict[int, Block]:
        """The blocks that have any rows for this worker, by their number."""
        workers = self.share.workers
        step = math.gcd(len(blocks), workers.count)
        return {b: blocks[b] for b in range(workers.rank % step, len(blocks), step)}

    def load(self, blocks: Sequence[Block], variable: AnyVariable) -> None:
        """Sets a variable that has a row for each of the share's."""
        workers = self.share.workers
        for number, block in self.needs(blocks).items():
            for rows in stretches(block.shape, block.dtype):
                ids = np.arange(rows.start, rows.stop) * len(blocks) + number
                is_own = ids % workers.count == workers.rank
                _write(variable, ids[is_own] // workers.count, block.read(rows)[is_own])


@dataclasses.dataclass(frozen=True)
class _Entries:
    """The keys of a saved roster that are this worker's, with their rows there and their scores."""

    rows: np.ndarray
    keys: np.ndarray
    scores: np.ndarray

    @staticmethod
    def of(words: Block, roster: Roster, share: Share) -> _Entries:
        found, workers = [np.zeros((3, 0), np.int64)], share.workers
        for rows in stretches([roster.rows], "int64"):
            keys, scores = (
                words.read(range(first + rows.start, first + rows.stop))
                for first in (roster.keys, roster.scores)
            )
            is_own = (scores > 0) & (routing.owners_of(keys, workers.count) == workers.rank)
            found.append(np.stack([np.arange(rows.start, rows.stop), keys, scores])[:, is_own])
        return _Entries(*np.concatenate(found, 1))


class ByKey:
    """A key goes to the worker that its hash names.

    In one process it gets the row that deltas from the saved workers give it, if there is that row.
    """

    def __init__(
        self, keys: Keys, share: Share, tables: Sequence[Block], maps: Sequence[Block]
    ) -> None:
        self._keys, self._share, self._maps = keys, share, maps
        pairs = zip(tables, maps, strict=True)
        self._layouts = [Layout.fitting(table.shape[0], words.shape[0]) for table, words in pairs]
        self._entries = self._own([layout.table for layout in self._layouts])
        counts, room = [len(one.rows) for one in self._entries], keys.layout.capacity
        if sum(counts) > room:
            more = ", or a little more for the other workers" * (share.workers.count > 1)
            raise ValueError(
                f"{label(keys.table)} has room for {room:,} keys here, but {sum(counts):,} of the "
                f"saved ones belong here. Raise its capacity to "
                f"{sum(counts) * share.workers.count:,}{more}."
            )
        self._targets = [one.rows * len(maps) + b for b, one in enumerate(self._entries)]
        if share.workers.count > 1 or max(rows.max(initial=0) for rows in self._targets) >= room:
            self._targets = np.split(np.arange(sum(counts)), np.cumsum(counts)[:-1])

    def _own(self, rosters: Sequence[Roster]) -> list[_Entries]:
        pairs = zip(self._maps, rosters, strict=True)
        return [_Entries.of(words, roster, self._share) for words, roster in pairs]

    def needs(self, blocks: Sequence[Block]) -> dict[int, Block]:
        """As in `ById`."""
        return {b: block for b, block in enumerate(blocks) if len(self._entries[b].rows)}

    def load(self, blocks: Sequence[Block], variable: AnyVariable) -> None:
        """The same. A row without a key gets zeros, and fresh values along with its next key."""
        _clear(variable)
        for number, block in self.needs(blocks).items():
            sources, targets = self._entries[number].rows, self._targets[number]
            for rows in stretches(block.shape, block.dtype):
                own = slice(*np.searchsorted(sources, [rows.start, rows.stop]))
                _write(variable, targets[own], block.read(rows)[sources[own] - rows.start])

    def load_map(self) -> None:
        """Gives the map those keys, and the latest of the keys that wait for a row."""
        keys, layout, workers = self._keys, self._keys.layout, self._share.workers
        _clear(keys.words)
        for one, targets in zip(self._entries, self._targets, strict=True):
            keys.place(layout.table, targets, one.keys, one.scores)
        waiting = self._own([one.waiting_list for one in self._layouts])
        names, scores = np.concatenate([[one.keys, one.scores] for one in waiting], 1)
        latest = np.argsort(-scores, kind="stable")[: layout.waiting]
        if len(latest):
            keys.place(layout.waiting_list, np.arange(len(latest)), names[latest], scores[latest])
        headers = np.stack([words.read(range(key_maps.HEADER)) for words in self._maps])
        header, evictions = headers.max(0), headers[:, key_maps.EVICTIONS].sum()
        header[key_maps.EVICTIONS] = len(range(workers.rank, evictions, workers.count))
        keys.write_words(key_maps.KEPT_BY_RESIZING, header[key_maps.KEPT_BY_RESIZING])
