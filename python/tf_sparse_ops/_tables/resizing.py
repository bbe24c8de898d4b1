"""Fits a saved table with keys to another capacity, or to a map with or without a waiting list."""

from __future__ import annotations

import dataclasses

import numpy as np
import tensorflow as tf

from tf_sparse_ops._backends import key_maps
from tf_sparse_ops._backends.key_maps import Layout, Roster
from tf_sparse_ops._private import library, tf_names


@dataclasses.dataclass(frozen=True, eq=False)
class Resizing:
    """Where the rows of a saved table go. A row keeps its number, unless that is too large.

    Attributes:
        old: The layout of the saved map.
        new: That of the map that it is loaded into.
        sources: The saved rows that have a key.
        targets: The new row for each of them.
    """

    old: Layout
    new: Layout
    sources: np.ndarray
    targets: np.ndarray

    @staticmethod
    def of(words: np.ndarray, capacity: int, new: Layout, name: str) -> Resizing:
        """For the saved map of a table of `capacity` rows. Raises if its keys do not fit."""
        old = Layout.fitting(capacity, len(words))
        sources = np.flatnonzero(old.table.split(words)[1])
        if len(sources) > new.capacity:
            raise ValueError(
                f"{name} has a capacity of {new.capacity:,}, but the saved table has "
                f"{len(sources):,} keys. Raise the capacity, or remove some before you save."
            )
        targets, beyond = sources.copy(), sources >= new.capacity
        if beyond.any():
            targets[beyond] = np.setdiff1d(np.arange(new.capacity), sources)[: beyond.sum()]
        return Resizing(old, new, sources, targets)

    def rows(self, saved: np.ndarray, filler: float = 0) -> np.ndarray:
        """An array with something for each saved row, for the new rows.

        A row without a key gets `filler`. It gets fresh values and state along with its next key.
        """
        result = np.full((self.new.capacity, *saved.shape[1:]), filler, saved.dtype)
        result[self.targets] = saved[self.sources]
        return result

    def words(self, saved: np.ndarray) -> np.ndarray:
        """The new map, from the saved one."""
        old, new = self.old, self.new
        scratch = tf_names.scratch_variable(tf.zeros([new.words], tf.int64))

        def place(roster: Roster, sources: np.ndarray, targets: np.ndarray) -> None:
            entries = (part[sources] for part in roster.split(saved))
            is_waiting, sizes = roster != old.table, dataclasses.asdict(new)
            library.load().key_map_place(
                scratch.handle, targets, *entries, in_waiting_list=is_waiting, **sizes
            )

        place(old.table, self.sources, self.targets)
        scores = old.waiting_list.split(saved)[1]
        latest = np.argsort(-scores, kind="stable")[: min(np.count_nonzero(scores), new.waiting)]
        fit = latest.max(initial=0) < new.waiting
        place(old.waiting_list, latest, latest if fit else np.arange(len(latest)))
        words = scratch.numpy()
        words[key_maps.KEPT_BY_RESIZING] = saved[key_maps.KEPT_BY_RESIZING]
        listed = np.isin(self.sources, saved[old.table.end :][: saved[key_maps.RENEWED]])
        new.list_as_renewed(words, self.targets[listed])
        return words
