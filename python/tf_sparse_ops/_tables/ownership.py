"""Tells whether an optimizer is still the one that a table keeps state with."""

from __future__ import annotations

import weakref
from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf

from tf_sparse_ops._backends import backend_for
from tf_sparse_ops._private import tf_names
from tf_sparse_ops._private.aliases import Optimizer
from tf_sparse_ops._variables import replicas


class Ownership:
    """The optimizer that was built last takes over, and a step of any earlier one raises."""

    def __init__(self, table: keras.Variable, refusal: str) -> None:
        self._refusal = refusal
        self.owner: Callable[[], Optimizer | None] = lambda: None
        self._count = 1
        # XLA drops assertions but checks lengths, so the length counts the owners. A worker crashes
        # on a server's variable whose length is not fixed, so there the value does.
        self._on_server = replicas.is_on_server(table)
        with replicas.beside(table):
            shape = [1 if self._on_server else None]
            self._owners = tf.Variable([1.0], trainable=False, dtype=tf.float64, shape=shape)

    def pass_to(self, optimizer: Optimizer | None) -> None:
        """Ends the turn of the present owner."""
        self.owner = (lambda: None) if optimizer is None else weakref.ref(optimizer)
        self._count += 1
        replicas.assign(
            self._owners, np.full(1 if self._on_server else self._count, float(self._count))
        )

    def check(self, optimizer: Optimizer) -> list[tf.Operation]:
        """Raises unless `optimizer` is the owner. The ops make a traced step raise so later."""
        if self.owner() is not optimizer:
            raise ValueError(self._refusal)
        if tf.executing_eagerly():
            return []
        tf_names.keep_with_graph(optimizer)  # State may be freed when it dies.
        owners = replicas.read(self._owners)
        if self._on_server:
            return [tf.Assert(tf.equal(owners[0], self._count), [self._refusal])]
        return [backend_for().check_length(owners, self._count, self._refusal)]
