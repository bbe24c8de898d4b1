"""Saving and loading a later delta of a chain, beside a plain copy of the table."""

from __future__ import annotations

import tempfile

import keras
import tensorflow as tf

import tf_sparse_ops as tso
from benchmarks.harness import Contender
from benchmarks.workloads import LEARNING_RATE, Rows


class _Chain:
    """A trainer, and a serving copy that has taken its first delta."""

    def __init__(self, work: Rows) -> None:
        self._work, self._folder = work, tempfile.TemporaryDirectory()
        self._path = f"{self._folder.name}/delta.h5"
        layers = (tso.layers.Embedding(work.rows, work.width, weights=work.table()) for _ in "ab")
        self._trainer, self._served = (
            keras.Sequential([keras.Input([], dtype="int64"), layer]) for layer in layers
        )
        self._trainer.compile(tso.optimizers.SGD(LEARNING_RATE, track_changes=True), "mse")
        self.train_and_save(0)
        self.load()

    def train(self, step: int) -> tuple[()]:
        ids = tf.constant(self._work.ids(step))
        gradient = tf.IndexedSlices(tf.ones([len(ids), self._work.width]), ids)
        self._trainer.optimizer.apply([gradient], self._trainer.weights)
        return ()

    def save(self) -> None:
        tso.save_delta(self._trainer, self._path)

    def train_and_save(self, step: int) -> tuple[()]:
        self.train(step)
        self.save()
        return ()

    def load(self) -> None:
        tso.load_delta(self._served, self._path)


def saving(work: Rows) -> Contender:
    chain = _Chain(work)
    return Contender(chain.save, chain.train)


def loading(work: Rows) -> Contender:
    """A load raises unless the copy has the bits that the trainer had at the delta before."""
    chain = _Chain(work)
    return Contender(chain.load, chain.train_and_save)


def copying(work: Rows) -> Contender:
    return Contender(work.table().copy)
