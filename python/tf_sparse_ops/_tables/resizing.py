"""Fits a saved table with keys to another capacity, or to a map with or without a waiting list."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from tf_sparse_ops._backends import key_maps
from tf_sparse_ops._backends.key_maps import Layout, Roster
from tf_sparse_ops._private import library, tf_names, trackables
from tf_sparse_ops._private.aliases import AnyVariable
from tf_sparse_ops._private.keras_names import label
from tf_sparse_ops._tables.storage import Storage
from tf_sparse_ops._variables import pending
from tf_sparse_ops._variables.pairing import Weight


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


@dataclasses.dataclass(frozen=True)
class CapacityChange:
    """A `Resizing`, with the fields and the method of a `Resharding`."""

    saved: Sequence[Weight]
    live: Sequence[AnyVariable]
    resizing: Resizing

    def rows(self, arrays: Sequence[Callable[[], np.ndarray]], shard: int) -> np.ndarray:
        """The new rows of an array that has something for each saved row."""
        return self.resizing.rows(arrays[shard]())


class Fitter:
    """Resizes what is loaded into a table and its map. It sees checkpoints by itself.

    Attributes:
        resizing: Where the rows went, if the last load was from another capacity.
    """

    def __init__(self, storage: Storage, words: AnyVariable, layout: Layout) -> None:
        self._storage, self._weights, self._layout = storage, [*storage.weights, words], layout
        self.resizing: Resizing | None = None
        self._restoring: dict[tuple[int, int], tuple[tf.Tensor, Callable[[tf.Tensor], object]]] = {}
        restores = [functools.partial(self._restore, i) for i in range(len(self._weights))]
        self._works = [pending.Work(restore=restore) for restore in restores]
        for work, weight in zip(self._works, self._weights, strict=True):
            work.attach(weight)

    def fitted(
        self, stored: Sequence[np.ndarray], words: np.ndarray
    ) -> tuple[list[np.ndarray], np.ndarray]:
        """The saved weights of the storage, and the saved map, in the sizes of this table."""
        name, shape = label(self._storage.weight), tuple(self._storage.weight.shape)
        if stored[0].shape[1:] != shape[1:]:
            raise ValueError(
                f"{name} has shape {shape}, but the saved table has {stored[0].shape}. Only the "
                "capacity may differ."
            )
        self.resizing = None
        if (len(stored[0]), len(words)) == (self._layout.capacity, self._layout.words):
            return list(stored), words
        resizing = Resizing.of(words, len(stored[0]), self._layout, name)
        self.resizing = resizing if resizing.old.capacity != self._layout.capacity else None
        # A row of zeros has any scale but zero.
        return list(map(resizing.rows, stored, (0, 1))), resizing.words(words)

    def prepare(self, table: trackables.SavedObject, words: trackables.SavedObject) -> None:
        """Raises if the keys in a checkpoint do not fit. Otherwise notes where their rows go."""
        weight = self._storage.weight
        if table.number not in table.notes:
            resizing = Resizing.of(words.value.read(), table.shape[0], self._layout, label(weight))
            saved = Weight(table.name, table.shape)
            table.notes[table.number] = CapacityChange([saved], [weight], resizing)

    def _restore(self, part: int, value: tf.Tensor, write: Callable[[tf.Tensor], object]) -> object:
        """Waits until a checkpoint has brought all of the weights, and then writes them."""
        number, *others = set(map(trackables.last_restore_of, self._weights))
        if others or tf.is_symbolic_tensor(value):
            return write(value)
        self._restoring[number, part] = value, write
        parts = [(number, i) for i in range(len(self._weights))]
        if set(parts) <= self._restoring.keys():
            values, writes = zip(*(self._restoring[one] for one in parts), strict=True)
            self._restoring.clear()
            if [x.shape for x in values] != [weight.shape for weight in self._weights]:
                stored, words = self.fitted(
                    list(map(np.asarray, values[:-1])), np.asarray(values[-1])
                )
                values = (*stored, words)
            for write_one, one in zip(writes, values, strict=True):
                write_one(tf.convert_to_tensor(one))
        return None
