"""A map from keys to the rows of a table: its layout, and its lookup in stock ops.

The map is one int64 vector, which `cpu/key_map.cc` keeps. docs/formats.md describes the layout.
"""

from __future__ import annotations

import dataclasses
from typing import TypeVar

import numpy as np
import tensorflow as tf

from tf_sparse_ops._backends.views import View

POLICIES = ("none", "lru", "lfu")
# The places of the header's words.
TIME, HELD_SINCE, RENEWED, USED, EVICTIONS, WAITING_USED, ORDER, FREED_WHILE_HELD = range(8)
KEPT_BY_RESIZING = [TIME, HELD_SINCE, EVICTIONS, ORDER, FREED_WHILE_HELD]
HEADER = 8
_FEWEST_WAITING = 1024
Words = TypeVar("Words", tf.Tensor, np.ndarray)


def _padded(count: int) -> int:
    return -(-count // 8) * 8


def _tree_words(rows: int) -> int:
    return _padded(rows) + (_tree_words(-(-rows // 8)) if rows > 8 else 0)


@dataclasses.dataclass(frozen=True)
class Roster:
    """Where a map has a key and a score for each of `rows` rows, and the index that finds them."""

    keys: int
    rows: int

    @property
    def scores(self) -> int:
        return self.keys + _padded(self.rows)

    @property
    def index(self) -> int:
        return self.scores + _tree_words(self.rows)

    @property
    def end(self) -> int:
        return self.index + _padded(4 * self.rows)

    def split(self, words: Words) -> tuple[Words, Words]:
        """The key and the score of each row, out of all words of a map."""
        return words[self.keys : self.keys + self.rows], words[
            self.scores : self.scores + self.rows
        ]


@dataclasses.dataclass(frozen=True)
class Layout:
    """That of a map for a table of `capacity` rows, in which `waiting` more keys can be counted."""

    capacity: int
    waiting: int

    @staticmethod
    def of(capacity: int, *, has_waiting_list: bool) -> Layout:
        """That of a `DynamicEmbedding`."""
        return Layout(capacity, max(capacity, _FEWEST_WAITING) * has_waiting_list)

    @staticmethod
    def fitting(capacity: int, words: int) -> Layout:
        """The same, for a saved map that has this many words."""
        for has_waiting_list in (False, True):
            if (layout := Layout.of(capacity, has_waiting_list=has_waiting_list)).words == words:
                return layout
        raise ValueError(f"A key map of {words:,} words does not fit a table of {capacity:,} rows.")

    @property
    def table(self) -> Roster:
        return Roster(HEADER, self.capacity)

    @property
    def waiting_list(self) -> Roster:
        renewed = _padded(self.capacity + -(-self.capacity // 64))
        return Roster(self.table.end + renewed, self.waiting)

    @property
    def words(self) -> int:
        return self.waiting_list.end

    def list_as_renewed(self, words: np.ndarray, rows: np.ndarray) -> None:
        """Makes some distinct `rows` the renewed ones of a map that has none."""
        start, words[RENEWED] = self.table.end, len(rows)
        words[start : start + len(rows)] = rows
        np.bitwise_or.at(words, start + self.capacity + rows // 64, 1 << rows % 64)


@dataclasses.dataclass(frozen=True)
class Policy:
    """The attributes of the op `KeyMapAdmit`."""

    min_count: int = 1
    evict: str = "lru"
    hold: bool = False
    grace: int = 0
    mask_zero: bool = False


@dataclasses.dataclass(frozen=True, eq=False)
class KeyMap:
    """A map's variable, with its layout."""

    view: View
    layout: Layout


@dataclasses.dataclass(frozen=True, eq=False)
class Admission:
    """What a map did with a vector of keys.

    Attributes:
        rows: The row of each key, or -1.
        count: How many keys got their row now.
        fresh: The first position of each of those, and then -1.
        padded: The keys and their rows, in the length of `fresh`.
    """

    rows: tf.Tensor
    count: tf.Tensor
    fresh: tf.Tensor
    padded: tuple[tf.Tensor, tf.Tensor]

    def fresh_at(self, places: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Some of those keys, and their rows. The row is -1 at a place past `count`."""
        inside = places < self.count
        positions = tf.maximum(tf.gather(self.fresh, tf.where(inside, places, 0)), 0)
        keys, rows = (tf.gather(values, positions) for values in self.padded)
        return keys, tf.where(inside, rows, -1)


def shift_right(values: tf.Tensor, bits: int) -> tf.Tensor:
    """As for unsigned numbers."""
    return tf.bitwise.bitwise_and(tf.bitwise.right_shift(values, bits), 2 ** (64 - bits) - 1)


def hash_keys(keys: tf.Tensor) -> tf.Tensor:
    """The twin of `HashKey` in `cpu/key_index.h`."""
    for bits, factor in [(30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)]:
        keys = tf.bitwise.bitwise_xor(keys, shift_right(keys, bits)) * np.int64(factor - 2**64)
    return tf.bitwise.bitwise_xor(keys, shift_right(keys, 31))


def find_in(words: tf.Tensor, layout: Layout, keys: tf.Tensor) -> tf.Tensor:
    """The row of each of a vector of keys, or -1."""
    hashes, slots = hash_keys(keys), 2 * layout.capacity
    homes, searching = shift_right(shift_right(hashes, 32) * slots, 32), -2

    def probe(distance: tf.Tensor, rows: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        at = layout.table.index + 2 * ((homes + distance) % slots)
        found = tf.gather(words, at + 1) - 1
        ends = (found < 0) | tf.equal(tf.gather(words, at), hashes)
        return distance + 1, tf.where(tf.equal(rows, searching) & ends, found, rows)

    _, rows = tf.while_loop(
        lambda distance, rows: (distance < slots) & tf.reduce_any(tf.equal(rows, searching)),
        probe,
        (tf.zeros((), tf.int64), tf.zeros_like(keys) + searching),
    )
    return tf.maximum(rows, -1)
