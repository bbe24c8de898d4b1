"""Loads a table from a Keras file into another number of shards."""

from __future__ import annotations

import dataclasses
import itertools
import weakref
from collections.abc import Callable, Sequence

import numpy as np

from tf_sparse_ops._private.aliases import AnyVariable
from tf_sparse_ops._private.keras_names import Store
from tf_sparse_ops._variables.pairing import Weight

# The reshardings of each file that is being loaded. The optimizer's state comes later in it.
OF_FILE: weakref.WeakKeyDictionary[Store, list[Resharding]] = weakref.WeakKeyDictionary()


@dataclasses.dataclass(frozen=True)
class Resharding:
    """The shards of a table in a file, and the weights that take their place."""

    saved: Sequence[Weight]
    live: Sequence[AnyVariable]

    def rows(self, arrays: Sequence[Callable[[], np.ndarray]], shard: int) -> np.ndarray:
        """A live shard's part of what is stored by row, in an array for each saved shard."""
        start = sum(weight.shape[0] for weight in self.live[:shard])
        stop = start + self.live[shard].shape[0]
        ends = [0, *itertools.accumulate(weight.shape[0] for weight in self.saved)]
        return np.concatenate(
            [
                read()[max(start - first, 0) : stop - first]
                for read, (first, end) in zip(arrays, itertools.pairwise(ends), strict=True)
                if first < stop and start < end
            ]
        )
