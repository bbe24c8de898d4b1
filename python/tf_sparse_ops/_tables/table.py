"""The table of one of our embedding layers."""

from __future__ import annotations

import keras
import tensorflow as tf

from tf_sparse_ops._backends import id_padding
from tf_sparse_ops._backends.views import Ids
from tf_sparse_ops._gradients import recording
from tf_sparse_ops._private import tf_names
from tf_sparse_ops._private.aliases import AnyVariable, Optimizer
from tf_sparse_ops._private.keras_names import label
from tf_sparse_ops._tables.exact import ExactRows
from tf_sparse_ops._tables.keys import Keys
from tf_sparse_ops._tables.storage import Storage
from tf_sparse_ops._variables import access, pending, replicas
from tf_sparse_ops._variables.shares import share_of


class Table:
    """What a layer and an optimizer share. Each finds it through the weight, by `table_of`.

    Attributes:
        storage: The weights that hold the rows.
        weight: The first of them.
        keys: Which key has which row, if rows are given out as keys arrive.
        exact: The steps that exact mode owes the rows. None for a table that cannot be trained, and
            on a parameter server: workers there step at their own pace, so no run of dense Adam
            could be matched.
    """

    def __init__(self, storage: Storage, keys: Keys | None = None) -> None:
        self.storage, self.keys = storage, keys
        self.weight = weight = storage.weight
        is_trained = isinstance(weight, keras.Variable) and storage.scales is None
        self.exact = ExactRows(weight) if is_trained and not replicas.is_on_server(weight) else None
        if keys is not None or storage.scales is not None:
            storage.count_replacements()
        setattr(weight, pending.TABLE, self)
        self._work = pending.Work(check_stock_optimizer=self._check_stock_optimizer)
        self._work.attach(weight)

    def _check_stock_optimizer(self, optimizer: Optimizer) -> None:
        """Raises if `optimizer`, which knows of neither keys nor shares, would be wrong."""
        if self.keys is not None:
            raise ValueError(
                f"{type(optimizer).__name__} is a stock optimizer, which would hand the state of "
                f"an evicted key of {label(self.weight)} to the next. Use one of "
                "tf_sparse_ops.optimizers."
            )
        if share_of(self.weight):
            raise ValueError(
                f"{type(optimizer).__name__} is a stock optimizer, which would sum the gradients "
                f"of different rows of {label(self.weight)} over the workers. Use one of "
                "tf_sparse_ops.optimizers."
            )

    def lookup(self, ids: tf.Tensor) -> tf.Tensor:
        """The rows at a vector of `ids`, with a gradient for the weight."""
        tf_names.variable_accessed(replicas.local(self.weight))
        if self.exact is not None and self.exact.is_needed():
            return self.exact.lookup(ids)
        rows = access.for_reading(self.weight, Ids(ids), by=[self.exact]).at(Ids(ids))
        return id_padding.trim(recording.read(rows), rows.region)


def table_of(variable: AnyVariable) -> Table | None:
    """The table whose weight is `variable`, if one of our layers made it."""
    return vars(variable).get(pending.TABLE)


def keys_of(variable: AnyVariable) -> Keys | None:
    """The keys of that table, if it has any."""
    table = table_of(variable)
    return None if table is None else table.keys
