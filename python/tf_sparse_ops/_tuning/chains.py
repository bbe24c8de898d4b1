"""Chains of deltas, each of which holds only the rows that changed since the one before.

A delta names the model that it applies to by a digest: the sum of a hash of every row of every
weight. So the trainer can keep it current at the cost of the rows that changed.
"""

from __future__ import annotations

import dataclasses
import math
import weakref
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tf_sparse_ops._backends import id_ops, key_maps
from tf_sparse_ops._backends.views import Ids
from tf_sparse_ops._geometry.region import GATHERED, Region
from tf_sparse_ops._private import tf_names
from tf_sparse_ops._private.aliases import AnyVariable
from tf_sparse_ops._private.model_names import Model
from tf_sparse_ops._tables.keys import Keys, keys_of
from tf_sparse_ops._tuning.delta_file import Delta, Entry
from tf_sparse_ops._variables import access

_COUNTERS = [key_maps.TIME, key_maps.EVICTIONS]
_ELEMENTS_AT_A_TIME = 2**22
# For each model, the digests after the first and the last delta that it has taken of a chain.
_TAKEN: weakref.WeakKeyDictionary[Model, tuple[int, int]] = weakref.WeakKeyDictionary()


def rows_region(shape: tuple[int, ...], rows: np.ndarray) -> Region:
    """Some rows of an array."""
    return dataclasses.replace(
        Region.whole(shape),
        shape=(len(rows), *shape[1:]),
        axes=(GATHERED, *range(1, len(shape))),
        index_axes=(0,),
        indices=rows,
    )


def read_rows(weight: AnyVariable, rows: np.ndarray) -> np.ndarray:
    """The values of some rows, at their cost."""
    return access.read(weight, Ids(tf.constant(rows, tf.int64))).numpy()


def keys_by_map(weights: Sequence[AnyVariable]) -> dict[str, Keys]:
    """The keys of each table among `weights`, by the id of their map."""
    return {tf_names.unique_id(keys.words): keys for w in weights if (keys := keys_of(w))}


def key_entry(position: int, keys: Keys, rows: np.ndarray) -> Entry:
    """A map's counters, and the keys and scores of those `rows` that are in use."""
    roster, rows = keys.layout.table, rows[rows < keys.read_words([key_maps.USED])[0]]
    places = np.concatenate([_COUNTERS, roster.keys + rows, roster.scores + rows])
    return Entry(position, rows_region((keys.layout.words,), places), keys.read_words(places))


def load_key_entry(keys: Keys, entry: Entry) -> None:
    """Undoes `key_entry`, and brings the map's index in line."""
    count, roster = len(_COUNTERS), keys.layout.table
    rows = np.split(entry.region.indices[count:], 2)[0] - roster.keys
    keys.place(roster, rows, *np.split(entry.values[count:], 2))
    keys.write_words(_COUNTERS, entry.values[:count])


def _mix(values: np.ndarray) -> np.ndarray:
    return key_maps.hash_keys(tf.constant(values.view(np.int64))).numpy().view(np.uint64)


class Digest:
    """The hash of each row of some weights. Of a key map only the keys count."""

    def __init__(self, weights: Sequence[AnyVariable]) -> None:
        self._weights, self._maps = weights, keys_by_map(weights)
        samples = {tf_names.unique_id(keys.sample) for keys in self._maps.values()}
        self._hashes: dict[int, np.ndarray] = {}
        self._total = 0
        for position, weight in enumerate(weights):
            if tf_names.unique_id(weight) not in samples:
                keys = self._maps.get(tf_names.unique_id(weight))
                rows = keys.layout.capacity if keys else math.prod(weight.shape[:1])
                self._hashes[position] = np.zeros(rows, np.uint64)
                self._rehash(position, np.arange(rows))

    @property
    def total(self) -> int:
        """The digest, as a signed 64-bit number."""
        return (self._total + 2**63) % 2**64 - 2**63

    def update(self, entries: Sequence[Entry]) -> None:
        """Looks again at the rows that `entries` touch."""
        for entry in entries:
            if (hashes := self._hashes.get(entry.weight)) is None or entry.region.is_empty:
                continue
            rows = np.arange(len(hashes)) if entry.region.is_whole else None
            if rows is None:
                rows = np.unique(id_ops.rows_of(entry.region))
                if keys := self._maps.get(tf_names.unique_id(self._weights[entry.weight])):
                    rows = rows - keys.layout.table.keys
                    rows = rows[(rows >= 0) & (rows < len(hashes))]
            self._rehash(entry.weight, rows)

    def _rehash(self, position: int, rows: np.ndarray) -> None:
        weight, hashes = self._weights[position], self._hashes[position]
        keys, width = self._maps.get(tf_names.unique_id(weight)), math.prod(weight.shape[1:])
        step = _ELEMENTS_AT_A_TIME // max(width, 1) + 1
        for start in range(0, len(rows) if width else 0, step):
            some = rows[start : start + step]
            if keys:
                values = keys.read_words(keys.layout.table.keys + some)
            else:
                values = read_rows(weight, some) if len(weight.shape) else weight.numpy()
            values = np.ascontiguousarray(values).reshape(len(some), -1)
            words = values.view(f"u{min(values.itemsize, 4)}")
            factors = _mix(np.arange(1, words.shape[1] + 1)) | np.uint64(1)
            places = _mix(some + (position << 40))
            new = _mix(words.astype(np.uint64) @ factors + places)
            self._total += int(new.sum()) - int(hashes[some].sum())
            hashes[some] = new


def _is_past(first: Delta, model: Model, weights: Sequence[AnyVariable]) -> bool:
    """Whether `model` is known to have gone beyond the first delta of a chain."""
    maps = keys_by_map(weights)
    for entry in first.entries:
        keys = maps.get(tf_names.unique_id(weights[entry.weight]))
        if keys and keys.read_words([key_maps.TIME])[0] > entry.values[0]:
            return True
    start, end = _TAKEN.get(model, (None, None))
    return start == first.attributes["after"] and end == Digest(weights).total


def check_order(model: Model, delta: Delta, weights: Sequence[AnyVariable]) -> None:
    """Raises unless `delta`, if it is part of a chain, is the next one for `model`."""
    number = delta.attributes.get("number")
    if number == 1 and _is_past(delta, model, weights):
        raise ValueError(
            "It is the first of a chain, and this model has taken it before, or is newer."
        )
    if number not in (None, 1) and (total := Digest(weights).total) != delta.attributes["before"]:
        state = "has taken it already" if total == delta.attributes["after"] else "is not there"
        raise ValueError(
            f"It is number {number} of a chain, for the model as the one before left it, but this "
            f"model {state}. Load each delta once, in order, and change nothing in between."
        )


def note_loaded(model: Model, delta: Delta) -> None:
    """Lets `check_order` know."""
    if (number := delta.attributes.get("number")) is not None:
        after = int(delta.attributes["after"])
        _TAKEN[model] = (_TAKEN[model][0] if number != 1 and model in _TAKEN else after, after)
