"""The data of a case. It is made from seeds, so that other processes can make the same."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import numpy as np

LEARNING_RATE, BETAS, EPSILON = 0.01, (0.9, 0.999), 1e-7


def normal(shape: tuple[int, ...], seed: int) -> Any:
    """Float32 noise that repeats after about a million numbers, which makes it quick."""
    return np.resize(np.random.default_rng(seed).standard_normal(1_000_003, np.float32), shape)


@dataclasses.dataclass(frozen=True)
class Rows:
    """Each step brings gradients for `count` fresh ids of a table."""

    rows: int = 1_000_000
    width: int = 64
    count: int = 16_384
    ids_are: str = "uniform"  # Or "zipf", or "equal".

    def table(self) -> Any:
        """The initial weights."""
        return normal((self.rows, self.width), 0) / 16

    def ids(self, step: int) -> Any:
        """The ids of a step. Under Zipf's law the frequent ones are spread over the table."""
        rng = np.random.default_rng(step)
        if self.ids_are == "zipf":
            return self._zipf[1][np.searchsorted(self._zipf[0], rng.random(self.count))]
        return np.resize(
            rng.integers(0, self.rows, 1 if self.ids_are == "equal" else self.count), self.count
        )

    @functools.cached_property
    def _zipf(self) -> tuple[Any, Any]:
        totals = np.cumsum(np.arange(1, self.rows + 1) ** -1.1)
        return totals / totals[-1], np.random.default_rng(0).permutation(self.rows)

    @functools.cached_property
    def gradient(self) -> Any:
        """The gradient's values, the same on each step."""
        return normal((self.count, self.width), 1)

    @functools.cached_property
    def watched(self) -> Any:
        """The rows whose movement is compared: those of the first step."""
        ids, counts = np.unique(self.ids(0), return_counts=True)
        # Stock Keras, which runs only on uniform ids, is wrong for a repeated one.
        return ids[counts == 1] if self.ids_are == "uniform" else ids


@dataclasses.dataclass(frozen=True)
class Columns:
    """Each step brings a gradient for some columns of a matrix."""

    rows: int = 4096
    width: int = 16_384
    start: int = 1024
    stop: int = 2048
    stride: int = 1
    gathered: bool = False

    @property
    def key(self) -> Any:
        """The columns, as a NumPy key."""
        if self.gathered:
            return np.s_[
                :, np.random.default_rng(0).permutation(self.width)[: self.stop - self.start]
            ]
        return np.s_[:, self.start : self.stop : self.stride]

    def table(self) -> Any:
        """The initial weights of the whole matrix."""
        return normal((self.rows, self.width), 0) / 16

    @functools.cached_property
    def part(self) -> Any:
        """The initial weights of the columns."""
        return np.ascontiguousarray(self.table()[self.key])

    @functools.cached_property
    def gradient(self) -> Any:
        """The gradient, the same on each step."""
        return normal(self.part.shape, 1)


@dataclasses.dataclass(frozen=True)
class Tables:
    """Each step sums a batch of bags in each of many tables, and trains on those sums."""

    tables: int = 26
    rows: int = 100_000
    width: int = 64
    batch: int = 2048
    bag: int = 20

    def table(self) -> Any:
        """The initial weights of each table."""
        return normal((self.rows, self.width), 0) / 16

    def ids(self, step: int) -> Any:
        """The ids of a step, as `[tables, batch, bag]`."""
        return np.random.default_rng(step).integers(
            0, self.rows, (self.tables, self.batch, self.bag)
        )

    @functools.cached_property
    def gradient(self) -> Any:
        """The gradient of each table's sums, the same on each step."""
        return normal((self.batch, self.width), 1)


@dataclasses.dataclass(frozen=True)
class Keyed:
    """Each step looks up and trains `count` of the `known` keys, and `new` that were never seen."""

    known: int = 1_000_000
    capacity: int = 2_000_000
    width: int = 64
    count: int = 16_384
    new: int = 0
    stride: int | None = None  # The distance between keys. With None they are random.

    def keys(self, ids: Any) -> Any:
        """The key that stands for each id."""
        if self.stride is not None:
            return ids * self.stride
        mixed = ids.astype(np.uint64) * np.uint64(0xD1342543DE82EF95)
        return ((mixed ^ mixed >> np.uint64(29)) * np.uint64(0x9E3779B97F4A7C15)).view(np.int64)

    def ids(self, step: int) -> Any:
        """The ids of a step."""
        old = np.random.default_rng(step).integers(0, self.known, self.count - self.new)
        return np.concatenate([old, self.known + step * self.new + np.arange(self.new)])

    def table(self) -> Any:
        """The initial values of the known keys."""
        return normal((self.known, self.width), 0) / 16

    @functools.cached_property
    def targets(self) -> Any:
        """What the rows of each step are pulled towards."""
        return normal((self.count, self.width), 1)
