"""Remembers which rows have changed since the last delta."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import keras
import numpy as np
import tensorflow as tf

from tf_sparse_ops import _backends
from tf_sparse_ops._backends import id_ops, id_padding
from tf_sparse_ops._backends.views import Ids
from tf_sparse_ops._geometry.region import Region
from tf_sparse_ops._private import tf_names
from tf_sparse_ops._private.aliases import AnyVariable
from tf_sparse_ops._variables import access, pending, replicas
from tf_sparse_ops._variables.core import SliceCore
from tf_sparse_ops.optimizers._manifest import CHAIN, slot_prefix

AddVariable = Callable[..., keras.Variable]
_BLOCK = 64


class Changes:
    """What an optimizer with `track_changes` knows. Its variables are saved with the optimizer's.

    A write stamps its rows with the number of the next delta. Nothing is ever cleared: one
    assignment to `chain`, after the file is complete, makes all stamps old.

    Attributes:
        chain: How many deltas have been saved, and a digest of the model at the last.
        stamps: Those of each whole weight that has rows, by its key.
        cache: Where `save_delta` keeps what it has worked out.
    """

    def __init__(
        self, targets: Iterable[AnyVariable], beside: AnyVariable, add_variable: AddVariable
    ) -> None:
        with replicas.beside(beside):
            self.chain = add_variable([2], dtype="int64", name=CHAIN)
        self.stamps = {
            tf_names.unique_id(target): Stamps(target, self.chain, add_variable)
            for target in targets
            if len(target.shape) and not isinstance(target, SliceCore)
        }
        self.cache: object = None

    def restart(self) -> None:
        """Begins a new chain at the present values."""
        for variable in (self.chain, *(one.variable for one in self.stamps.values())):
            variable.assign(tf.zeros(variable.shape, variable.dtype))


class Stamps:
    """A stamp for the whole weight, then one for each block of 64 rows, and then for each row."""

    def __init__(self, weight: AnyVariable, chain: keras.Variable, add: AddVariable) -> None:
        self._rows, self._chain = weight.shape[0], chain
        self._first_row = 1 + -(-self._rows // _BLOCK)
        with replicas.beside(weight):
            name = f"{slot_prefix(weight)}_change_stamps"
            self.variable = add([self._first_row + self._rows], dtype="float32", name=name)
        self._work = pending.Work(before_write=self._stamp, owner=pending.CHECKPOINT)
        self._work.attach(weight)

    def _stamp(self, region: Region | None) -> None:
        if region is not None and region.is_empty:
            return
        if region is None or region.is_whole:
            places = tf.zeros([1], tf.int64)
        else:
            rows = tf.cast(id_ops.rows_of(region), tf.int64)
            rows = id_padding.pad_ids(rows).ids if id_padding.is_needed(rows) else rows
            places = tf.stack([1 + rows // _BLOCK, self._first_row + rows])
            places = tf.reshape(tf.where((rows >= 0) & (rows < self._rows), places, -1), [-1])
        for replica in replicas.each(self.variable):
            stamp = tf.cast(replicas.read(self._chain, replica)[0] + 1, tf.float32)
            view = access.for_writing(self.variable, replica=replica).at(
                Ids(places, skips_bad_ids=True)
            )
            _backends.write(view, tf.fill(tf.shape(places), stamp), repeats_agree=True)

    def changed_rows(self) -> np.ndarray | None:
        """Those that the next delta needs, in order. None means all."""
        saved, view = int(self._chain.numpy()[0]), access.for_reading(self.variable)

        def are_new(places: np.ndarray) -> np.ndarray:
            return _backends.read(view.at(Ids(tf.constant(places, tf.int64)))).numpy() > saved

        coarse = are_new(np.arange(self._first_row))
        if coarse[0]:
            return None
        rows = (np.flatnonzero(coarse[1:])[:, None] * _BLOCK + np.arange(_BLOCK)).ravel()
        rows = rows[rows < self._rows]
        return rows[are_new(self._first_row + rows)]
