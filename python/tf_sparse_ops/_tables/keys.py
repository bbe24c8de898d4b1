"""The keys of a table whose rows are given out as keys arrive."""

from __future__ import annotations

import contextlib
import dataclasses

import numpy as np
import tensorflow as tf

from tf_sparse_ops import _backends
from tf_sparse_ops._backends import backend_for, key_maps
from tf_sparse_ops._backends.key_maps import KeyMap, Layout, Policy, Roster
from tf_sparse_ops._backends.views import Ids
from tf_sparse_ops._geometry.sizes import count_up
from tf_sparse_ops._private import library, tf_names
from tf_sparse_ops._private.aliases import AnyVariable, Optimizer, Value
from tf_sparse_ops._private.keras_names import label
from tf_sparse_ops._tables.late_gradients import Guard
from tf_sparse_ops._tables.ownership import Ownership
from tf_sparse_ops._tables.resizing import Fitter
from tf_sparse_ops._tables.storage import Storage
from tf_sparse_ops._variables import access, pending, replicas
from tf_sparse_ops._variables.shares import share_of

SAMPLE_BITS = 10  # The initializer's sample has 2^10 rows.
_ROWS_PER_PART = 1024


class Keys:
    """Ties a key map to its table.

    A lookup in training gives a new key its row and that row its first values. The map lists such
    rows as *renewed*, and the optimizer resets its state for them at the start of its next step.
    Until it has applied the gradients of a lookup, the map *holds* that lookup's keys: none is
    evicted, so no gradient reaches a row's next owner.

    Attributes:
        storage: The weights that hold the rows.
        table: The first of them.
        words: The weight that is the map. Each process has one copy, in main memory.
        sample: Rows that the initializer made, from which a key's first values are put together.
        layout: That of the map.
        policy: How keys are admitted.
        ownership: Which optimizer resets the rows.
        guard: On a parameter server, what keeps a late gradient off a row's next owner.
        fitter: Brings a saved table to this one's capacity.
        was_not_told_of_training: Whether the last gradient came through a lookup that got no
            `training` argument.
    """

    def __init__(
        self,
        storage: Storage,
        words: AnyVariable,
        sample: AnyVariable,
        layout: Layout,
        policy: Policy,
    ) -> None:
        self.storage, self.words, self.sample = storage, words, sample
        self.table = table = storage.weight
        self.layout, self.policy, self.was_not_told_of_training = layout, policy, False
        self.ownership = Ownership(
            table,
            f"Another optimizer has been built for {label(table)} since this one. A "
            "DynamicEmbedding can have only one; make a new optimizer.",
        )
        self.guard = Guard(table, words) if replicas.is_on_server(table) else None
        self.fitter = Fitter(storage, words, layout)
        self._work = pending.Work(before_replace=self._before_replace)
        self._work.attach(words)

    def _before_replace(self, words: tf.Tensor, from_checkpoint: bool) -> None:
        """Resets the optimizer's state for each row that a new map gives another key, or none.

        The table has been set first, so a moving average starts from the new values.
        """
        owner, roster = self.ownership.owner(), self.layout.table
        if owner is None or owner._is_loaded_with(self.words, from_checkpoint=from_checkpoint):
            return
        self.reset_renewed(owner)  # The new map does not list them.
        (old_keys, old_scores), (keys, scores) = map(roster.split, (access.read(self.words), words))
        changes = tf.not_equal(keys, old_keys) | tf.not_equal(scores > 0, old_scores > 0)
        self._reset(Ids(tf.where(changes)[:, 0]))

    def _reset(self, rows: Ids) -> None:
        if (owner := self.ownership.owner()) is not None:
            owner._reset(self.table, rows)

    @property
    def _map(self) -> KeyMap:
        return KeyMap(access.for_writing(self.words), self.layout)

    def find(self, keys: tf.Tensor) -> tf.Tensor:
        """The row of each of a vector of keys, or -1."""
        return self._unpadded(keys, backend_for(self._map.view).find_keys(self._map, keys))

    def find_by_stock_ops(self, keys: tf.Tensor) -> tf.Tensor:
        """The same without our ops."""
        rows = key_maps.find_in(tf.convert_to_tensor(self.words), self.layout, keys)
        return self._unpadded(keys, rows)

    def _unpadded(self, keys: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
        """A file from a layer without `mask_zero` may have given key 0 a row."""
        return (
            tf.where(tf.equal(keys, 0), -tf.ones_like(rows), rows)
            if self.policy.mask_zero
            else rows
        )

    @property
    def has_copies(self) -> bool:
        """Whether other replicas are running, whose maps must stay equal to this one."""
        return replicas.are_running() and not share_of(self.table)

    def admit(self, keys: tf.Tensor, batch: tf.Tensor | None, *, hold: bool) -> tf.Tensor:
        """The same in training. Where the map has copies, `batch` has the keys of all replicas."""
        policy = dataclasses.replace(self.policy, hold=hold)
        if batch is None:
            with self._locked():
                return self._admit(keys, policy)
        replicas.once(lambda: self._admit(batch, policy))
        return self.find(keys)

    def _locked(self) -> contextlib.AbstractContextManager[None]:
        return self.guard.locked() if self.guard else contextlib.nullcontext()

    def _admit(self, keys: tf.Tensor, policy: Policy) -> tf.Tensor:
        backend, weight = backend_for(self._map.view), self.table
        admission = backend.admit_keys(self._map, keys, policy)

        def renew(start: tf.Tensor | int, size: tf.Tensor, total: tf.Tensor) -> tf.Tensor:
            with tf.device(self._map.view.handle.device):
                fresh, rows = admission.fresh_at(start + count_up(size))
            ids = Ids(rows, skips_bad_ids=True)
            for replica in replicas.each(weight):
                values = self._first_values(fresh, replica)
                access.write(weight, values, ids, replica=replica, by=[self])
            return total

        def renew_all() -> None:
            backend.in_parts(admission.count, tf.constant(_ROWS_PER_PART, tf.int64), renew)

        if keys.shape[0] != 0:
            with tf.device(self._map.view.handle.device):
                is_due = admission.count > 0
            with tf_names.stop_recording():
                backend.run_if(is_due, renew_all, [access.place_of(weight)])
        return admission.rows

    def _first_values(self, keys: tf.Tensor, replica: int) -> tf.Tensor:
        """A row is cut into at least four pieces, and each comes from a row of the sample.

        The key picks those rows. So its values do not depend on when or where it is first seen.
        """
        width = self.sample.shape[1]
        pieces = next(n for n in range(min(4, width), width + 1) if width % n == 0)
        numbers = np.arange(pieces, dtype=np.int64)
        factors = np.cumprod(np.full(pieces, 0xD1342543DE82EF95, np.uint64))  # Unrelated odd ones.
        hashes = key_maps.hash_keys(keys)[:, None] * factors.view(np.int64)
        picks = key_maps.shift_right(hashes, 64 - SAMPLE_BITS) * pieces + numbers
        sample = tf.reshape(access.read(self.sample, replica=replica), [-1, width // pieces])
        return tf.reshape(tf.gather(sample, picks), [-1, width])

    def reset_renewed(self, optimizer: Optimizer, *, release: Value = False) -> None:
        """Has `optimizer` reset the renewed rows, if it is the owner. `release` ends the hold."""
        if self.ownership.owner() is optimizer:
            backend = backend_for(self._map.view)
            replicas.once(lambda: backend.take_renewed(self._map, release, self._reset))

    # The rest is for eager mode.

    def insert(self, keys: tf.Tensor, values: tf.Tensor) -> None:
        """Gives the keys rows at once, and those rows `values` and fresh optimizer state."""
        policy = dataclasses.replace(self.policy, min_count=1)
        with self._locked():
            rows = backend_for(self._map.view).admit_keys(self._map, keys, policy).rows
            self.storage.write(rows, values, by=[self])
            self._reset(Ids(rows))

    def remove(self, keys: tf.Tensor, unseen_for: int = -1) -> int:
        """Erases keys as the op KeyMapRemove does, and their rows. Returns the number of those."""
        with self._locked(), self.storage.replacing([]):
            rows = library.load().key_map_remove(
                self._map.view.handle,
                keys,
                unseen_for=unseen_for,
                evict=self.policy.evict,
                **dataclasses.asdict(self.layout),
            )
            self.storage.write(rows, tf.zeros([len(rows), self.table.shape[1]], self.storage.dtype))
        self._reset(Ids(rows))
        return len(rows)

    def replace(
        self, rows: np.ndarray, keys: np.ndarray, scores: np.ndarray, values: np.ndarray
    ) -> None:
        """Gives some rows the keys and values that they have in another table.

        Meanwhile a lookup on another thread finds the table as it was before, or as it is after.
        """
        old_keys, old_scores = self.entries(self.layout.table, rows)
        with self.storage.replacing(rows) as handles:
            if handles is None:
                self.place(self.layout.table, rows, keys, scores)
                self.storage.write(rows, values)
            else:
                arguments = (handles, rows, keys, scores, self.storage.encoded(values))
                sizes = dataclasses.asdict(self.layout)
                library.load().key_map_replace(self._map.view.handle, *arguments, **sizes)
        changes = (keys != old_keys) | ((scores > 0) != (old_scores > 0))
        self._reset(Ids(tf.constant(rows[changes], tf.int64)))

    def rows_in_use(self) -> np.ndarray:
        """The rows that have a key."""
        words = np.asarray(access.for_reading(self.words).read_parent())
        return np.flatnonzero(self.layout.table.split(words)[1][: words[key_maps.USED]])

    def read_words(self, places: Value) -> np.ndarray:
        """Some words of the map."""
        return _backends.read(self._map.view.at(Ids(tf.constant(places, tf.int64)))).numpy()

    def write_words(self, places: Value, values: Value) -> None:
        """Sets words of the header."""
        view = self._map.view.at(Ids(tf.constant(places, tf.int64)))
        _backends.write(view, tf.constant(values, tf.int64))

    def entries(self, roster: Roster, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The key and the score of some rows."""
        return self.read_words(roster.keys + rows), self.read_words(roster.scores + rows)

    def place(self, roster: Roster, rows: np.ndarray, keys: np.ndarray, scores: np.ndarray) -> None:
        """Undoes `entries`."""
        library.load().key_map_place(
            self._map.view.handle,
            rows,
            keys,
            scores,
            in_waiting_list=roster != self.layout.table,
            **dataclasses.asdict(self.layout),
        )

    def copy_from(self, old: Keys) -> None:
        """Takes over all that `old` knows. This map must be empty and have room."""
        stored = [np.asarray(access.read(weight)) for weight in old.storage.weights]
        stored, words = self.fitter.fitted(stored, np.asarray(access.read(old.words)))
        for weight, values in zip(
            (*self.storage.weights, self.words), (*stored, words), strict=True
        ):
            weight.assign(values)
        self.sample.assign(old.sample)
