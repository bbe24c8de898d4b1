"""Saving, loading and switching deltas, each beside a plain copy of the same values."""

from __future__ import annotations

import tempfile

import keras
import tensorflow as tf

import tf_sparse_ops as tso
from benchmarks import llama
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


def _with_two_tasks(width: int, blocks: int) -> tuple[tso.DeltaSwitch, list[list[tf.Variable]]]:
    """A switch for two tasks, with their slices. Those are other rows of the first four blocks."""
    model = llama.model_of(width, blocks)
    first = [f"/{block.name}/" for block in model.layers[:4]]
    switch = tso.DeltaSwitch(model)
    tasks = [tso.select_by_rank(model, llama.RANK, weights=first, seed=seed) for seed in range(2)]
    with tempfile.TemporaryDirectory() as folder:
        for name, slices in enumerate(tasks):
            for sign in (-1, 1):  # The second turn gives the base back.
                for part in slices:
                    part.assign(-part)
                if sign < 0:
                    tso.save_delta(model, f"{folder}/delta.h5", slices=slices)
            switch.add(str(name), f"{folder}/delta.h5")
    return switch, tasks


def switching(width: int, blocks: int) -> Contender:
    """From one task to the other, which restores the rows of the first and writes the second's."""
    switch, _ = _with_two_tasks(width, blocks)
    return Contender(switch.use, lambda step: (str(step % 2),))


def assigning(width: int, blocks: int) -> Contender:
    """Only the values of one task, which are tensors already."""
    _, tasks = _with_two_tasks(width, blocks)
    pairs = [[(part, part.read_value()) for part in slices] for slices in tasks]
    return Contender(
        lambda task: [part.assign(values) for part, values in task], lambda step: (pairs[step % 2],)
    )
