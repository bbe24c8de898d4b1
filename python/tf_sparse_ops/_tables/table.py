"""The interface between an embedding layer and the optimizer that trains its table."""

from __future__ import annotations

from typing import TYPE_CHECKING

import keras
import tensorflow as tf

from tf_sparse_ops._backends.updates import Update
from tf_sparse_ops._private.aliases import AnyVariable, Optimizer
from tf_sparse_ops._variables import pending

if TYPE_CHECKING:
    from tf_sparse_ops._tables.keys import Keys


class Table:
    """The table of one of our layers. The layer looks rows up, and an optimizer calls the rest.

    A subclass overrides the hooks that it needs.

    Attributes:
        weight: The table.
        keys: Who has which row, if rows are given out as keys arrive.
    """

    def __init__(self, weight: keras.Variable) -> None:
        self.weight = weight
        self.keys: Keys | None = None
        setattr(weight, pending.TABLE, self)

    def check_stock_optimizer(self, optimizer: Optimizer) -> None:
        """Raises if `optimizer`, which calls none of the hooks, would train this table wrongly."""
        if self.keys is not None:
            self.keys.check_stock_optimizer(optimizer)

    def lookup(self, ids: tf.Tensor) -> tf.Tensor:
        """The rows at a vector of `ids`, with a gradient for the weight."""
        raise NotImplementedError

    def before_update(self, update: Update) -> Update:
        """What to run in place of `update`. A step may bring its rows in several parts."""
        return update

    def after_update(self, update: Update) -> None:
        """Ends a step. Only the rule and the weight decay of `update` count."""

    def flush(self) -> None:
        """Finishes all work that was put off."""

    def release(self) -> None:
        """Flushes, and frees what was kept for an optimizer."""


def table_of(variable: AnyVariable) -> Table | None:
    """The table whose weight is `variable`, if one of our layers made it."""
    return vars(variable).get(pending.TABLE)
