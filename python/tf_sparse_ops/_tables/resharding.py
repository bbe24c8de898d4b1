"""Moves a table's rows to another number of shards, and loads a Keras file in that way."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import weakref
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from tf_sparse_ops._private.aliases import AnyVariable
from tf_sparse_ops._private.keras_names import Store, entry_path
from tf_sparse_ops._variables.pairing import Weight, checksum_of

# The reshardings of each file that is being loaded. The optimizer's state comes later in it.
OF_FILE: weakref.WeakKeyDictionary[Store, list[Resharding]] = weakref.WeakKeyDictionary()


@dataclasses.dataclass(frozen=True)
class Resharding:
    """The shards of a table in a file, and the weights that take their place."""

    saved: Sequence[Weight]
    live: Sequence[AnyVariable]

    def check(self, path: str, *, same_kind: bool) -> None:
        """Raises unless both are one table. `same_kind` tells if they have the same weights."""
        then, now = (
            (sum(x.shape[0] for x in one), *one[0].shape[1:]) for one in (self.saved, self.live)
        )
        if then != now or not same_kind:
            raise ValueError(
                f"{path} has shape {now}, and the saved table {then}. To load into another number "
                "of shards, the two must agree in that and in their quantization, and have no LoRA."
            )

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


def entries_of_shards(store: Store) -> list[str]:
    """Where a Keras file has each shard of the `EmbeddingBag` whose entry `store` is at."""
    path = entry_path(store)
    if path is None or len(store.keys()):
        return [] if path is None else [path]
    names = (f"{path}/_parts/embedding_bag{f'_{i}' * (i > 0)}" for i in itertools.count())
    entries = list(itertools.takewhile(lambda name: len(store.get(name).keys()), names))
    store.get(path)
    return entries


def load(
    store: Store, entries: Sequence[str], path: str, live: Sequence[Sequence[AnyVariable]]
) -> None:
    """Loads those shards into the weights of each live one. `path` is that of their layer."""

    def read(entry: str, number: int = 0) -> np.ndarray:
        return np.asarray(store.get(entry)[str(number)])

    def described(shard: int, values: np.ndarray) -> Weight:
        inner = f"shard_{shard}/" if entries[1:] else ""
        return Weight(f"{path}/{inner}embeddings", values.shape, checksum_of(tf.constant(values)))

    saved = [described(shard, read(entry)) for shard, entry in enumerate(entries)]
    change = Resharding(saved, [weights[0] for weights in live])
    change.check(path, same_kind=len(store.get(entries[0]).keys()) == len(live[0]))
    for shard, weights in enumerate(live):
        for number, weight in enumerate(weights):
            weight.assign(change.rows([functools.partial(read, x, number) for x in entries], shard))
    OF_FILE.setdefault(store, []).append(change)


def has_loaded(store: Store, weights: Sequence[AnyVariable]) -> bool:
    """Whether `load` has given any of `weights` its values from this file."""
    changes = OF_FILE.get(store, ()) if entry_path(store) else ()
    return any(live is weight for one in changes for live in one.live for weight in weights)
