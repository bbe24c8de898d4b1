"""A table that is divided among workers. Each has a variable with its own share of the rows."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator

import tensorflow as tf

from tf_sparse_ops._backends.workers import Workers
from tf_sparse_ops._private import tf_names
from tf_sparse_ops._private.aliases import AnyVariable

_ATTRIBUTE = "_tso_share"


@dataclasses.dataclass(frozen=True)
class Share:
    """This worker's part of a table of `total` rows."""

    workers: Workers
    total: int

    @property
    def rows(self) -> range:
        """The number that each of its rows has in the whole table."""
        return range(self.workers.rank, self.total, self.workers.count)

    @contextlib.contextmanager
    def making_variables(self) -> Iterator[None]:
        """A scope for new variables that belong to this share, and that no other worker has."""
        with tf_names.creation_scope(), tf_names.undistributed_variables(**{_ATTRIBUTE: self}):
            yield


def share_of(variable: AnyVariable) -> Share | None:
    """The share that a table, or any state of its rows, belongs to."""
    stored = tf_names.stored(variable)
    return vars(stored).get(_ATTRIBUTE) if isinstance(stored, tf.Variable) else None


def not_whole(name: str, action: str) -> ValueError:
    """The error for a way to save or load that knows only of whole tables."""
    return ValueError(
        f"{name} is divided among the workers, and this one has only its own rows, so it cannot "
        f"{action}. Use tso.distribute.save_checkpoint and load_checkpoint. Those also take a "
        "model to or from one process, where every other format works."
    )
