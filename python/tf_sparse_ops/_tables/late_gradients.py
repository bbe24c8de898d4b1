"""Keeps a late gradient off a row that has changed its key, on a parameter server.

Workers do not wait for each other there. So between one worker's lookup and its step, others may
evict a key and give its row to the next. The step therefore locks the table, looks its keys up
again, drops the gradient of each row that has changed hands, and unlocks when it has written.
"""

from __future__ import annotations

import contextlib
import dataclasses
import uuid
from collections.abc import Callable, Iterator

import tensorflow as tf

from tf_sparse_ops._backends import backend_for, id_ops
from tf_sparse_ops._backends.views import Ids
from tf_sparse_ops._gradients.forms import Bagged, Gradient, Rows
from tf_sparse_ops._private import tf_names
from tf_sparse_ops._private.aliases import AnyVariable
from tf_sparse_ops._private.keras_names import label
from tf_sparse_ops._variables import access, replicas


class Guard:
    """A lock on a table and its map, and the lookups that await their gradient."""

    def __init__(self, table: AnyVariable, words: AnyVariable) -> None:
        self._table, self._words, self._host = table, words, replicas.host_of(words)
        with tf_names.creation_scope(), tf.device(self._host):
            self._mutex = tf.raw_ops.MutexV2(shared_name=f"tso_{uuid.uuid4().hex}")

    def lock(self) -> tf.Tensor:
        """Waits for the lock. If the step fails or its worker dies, the server frees it."""
        with tf.device(self._host):
            return tf.raw_ops.MutexLock(mutex=self._mutex)

    def unlock(self, lock: tf.Tensor) -> None:
        """Frees it, after all writes so far to the table and its map."""
        places = [access.place_of(self._table), access.place_of(self._words)]
        with tf.device(self._host), tf.control_dependencies([backend_for().after_writes(places)]):
            tf.raw_ops.ConsumeMutexLock(mutex_lock=lock)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """A scope in which no other worker gives out rows or takes a step."""
        lock = self.lock()
        try:
            with tf.control_dependencies([lock]):
                yield
            self.unlock(lock)
        finally:
            del lock  # It is held for as long as its tensor lives, and a traceback would keep that.

    def _awaiting(self) -> list[tuple[tf.Tensor, tf.Tensor]]:
        *_, outermost = tf_names.enclosing_graphs()
        found: list[tuple[tf.Tensor, tf.Tensor]]
        found = tf_names.kept_by_graph("lookups on servers", outermost).setdefault(self, [])
        return found

    def note(self, keys: tf.Tensor, rows: tf.Tensor) -> None:
        """Remembers a lookup that is being traced, for the next step."""
        if tf.inside_function():
            self._awaiting().append((keys, rows))

    def without_late_rows(
        self, gradient: Gradient, find: Callable[[tf.Tensor], tf.Tensor]
    ) -> Gradient:
        """`gradient`, but for the rows that have another key by now. The lock must be held."""
        lookups = list(self._awaiting())
        self._awaiting().clear()
        visible = list(tf_names.enclosing_graphs())
        if not lookups or any(rows.graph not in visible for _, rows in lookups):
            raise ValueError(
                f"On a parameter server, a step on {label(self._table)} must see the keys of its "
                "lookups, since other workers may have evicted them. Call the layer in the same "
                "tf.function as the optimizer, and in no inner function, loop or branch."
            )
        keys, rows = (tf.concat(parts, 0) for parts in zip(*lookups, strict=True))
        late = tf.boolean_mask(rows, tf.not_equal(find(keys), rows))
        if not isinstance(gradient, Rows | Bagged):
            is_late = tf.math.unsorted_segment_sum(tf.ones_like(late), late, self._table.shape[0])
            return gradient.map(lambda x: tf.where(is_late[:, None] > 0, tf.zeros_like(x), x))
        ids = tf.cast(gradient.ids.values, tf.int64)
        ids = tf.where(id_ops.locate(late, ids) < 0, ids, -1)
        if isinstance(gradient, Rows):
            return Rows.skipping(gradient.values, ids, self._table.shape[0])
        return dataclasses.replace(gradient, ids=Ids(ids, skips_bad_ids=True))
