"""Presents a checkpoint as if each `EmbeddingBag` had had the number of shards that it has now."""

from __future__ import annotations

import dataclasses
import itertools
import re
from collections.abc import Mapping, Sequence

import keras
import numpy as np
import tensorflow as tf

from tf_sparse_ops._private import model_names
from tf_sparse_ops._private.aliases import AnyVariable
from tf_sparse_ops._private.paths import path_of
from tf_sparse_ops._tables.table import table_of
from tf_sparse_ops._tuning import divided
from tf_sparse_ops._tuning.weights import weights_of
from tf_sparse_ops._variables import pairing
from tf_sparse_ops.distribute._folder import Block
from tf_sparse_ops.layers import EmbeddingBag

# What a variable is: the position of its weight or -1, the digest of its slice or "", its role, and
# how many such came before. The weights themselves have the role "weight".
Label = tuple[int, str, str, int]
Saved = Mapping[Label, list[Block]]
WEIGHT = "weight"


@dataclasses.dataclass(frozen=True)
class _Rows(Block):
    """Rows of a table from the id `offset` on. `shards` has the blocks of each saved shard."""

    shards: Sequence[Sequence[Block]]

    def _with_ids(self) -> list[tuple[Block, range]]:
        """Each block, with the ids of its rows. Those of several workers alternate."""
        ends = [0, *itertools.accumulate(map(_length, self.shards))]
        return [
            (block, range(start + worker, end, len(blocks)))
            for blocks, (start, end) in zip(self.shards, itertools.pairwise(ends), strict=True)
            for worker, block in enumerate(blocks)
        ]

    def check(self) -> None:
        """Checks the blocks that start here, so that the live shards together check each once."""
        for block, ids in self._with_ids():
            if 0 <= ids.start - self.offset < self.shape[0]:
                block.check()

    def read(self, rows: range | None = None) -> np.ndarray:
        rows = range(self.shape[0]) if rows is None else rows
        start, stop = self.offset + rows.start, self.offset + rows.stop
        values = np.empty((len(rows), *self.shape[1:]), tf.as_dtype(self.dtype).as_numpy_dtype)
        for block, ids in self._with_ids():
            own = range(*(len(range(ids.start, min(x, ids.stop), ids.step)) for x in (start, stop)))
            if own:
                values[ids[own.start] - start :: ids.step][: len(own)] = block.read(own)
        return values


def _length(blocks: Sequence[Block]) -> int:
    return sum(block.shape[0] for block in blocks)


def _groups(paths: Sequence[str]) -> tuple[list[str], list[list[int]]]:
    """The paths, with one for all shards of a table, and the positions that each stands for."""
    names: list[str] = []
    groups: list[list[int]] = []
    latest: dict[str, list[int]] = {}
    for position, path in enumerate(paths):
        shard = re.fullmatch(r"(.*)/shard_(\d+)(/embeddings(?:_scale)?)", path, re.DOTALL)
        name = shard[1] + shard[3] if shard else path
        if not (shard and int(shard[2]) and name in latest):
            names.append(name)
            groups.append([])
            latest[name] = groups[-1]
        latest[name].append(position)
    return names, groups


def paired(
    model: keras.Model, paths: Sequence[str], saved: Saved
) -> tuple[list[AnyVariable], Saved, bool]:
    """The weights of `model` in the checkpoint's order, and its arrays as labelled for those.

    The last result tells whether any table has another size or other shards than it had.
    """
    weights = weights_of(model)
    (then, old_groups), (now, new_groups) = _groups(paths), _groups(list(map(path_of, weights)))
    shapes, ordered, is_resized = divided.whole_shapes(weights), list[AnyVariable](), False
    bags = [x for x, _ in model_names.weights_by_layer(model) if isinstance(x, EmbeddingBag)]
    by_weight: dict[int, dict[tuple[str, str, int], list[Block]]] = {}
    for label, blocks in saved.items():
        by_weight.setdefault(label[0], {})[label[1:]] = blocks
    arrays = {(-1, *rest): blocks for rest, blocks in by_weight.get(-1, {}).items()}

    for name, old, place in zip(then, old_groups, pairing.pair_all(then, now), strict=True):
        new, own = new_groups[place], [by_weight[position] for position in old]
        lengths = [shapes[i][0] for i in new if shapes[i]]
        had = [_length(x) for one in own if (x := one["", WEIGHT, 0])[0].shape]
        is_resized |= len(old) != len(new) or (bool(table_of(weights[new[0]])) and lengths != had)
        if len(old) != len(new):
            live = {id(weights[i]) for i in new}
            is_one_table = any(live <= set(map(id, bag.weights)) for bag in bags)
            if not is_one_table or sum(lengths) != sum(had):
                raise ValueError(f"{name} has {lengths} rows in its shards, but had {had}.")
            own = _cut_anew(name, own, lengths)
        for i, one in zip(new, own, strict=True):
            arrays |= {(len(ordered), *rest): blocks for rest, blocks in one.items()}
            ordered.append(weights[i])
    return ordered, arrays, is_resized


def _cut_anew(
    name: str, shards: Sequence[Mapping[tuple[str, str, int], list[Block]]], lengths: Sequence[int]
) -> list[dict[tuple[str, str, int], list[Block]]]:
    """The arrays of shards with `lengths` rows, from those of the saved ones."""
    if any(one.keys() != shards[0].keys() or any(x for x, _, _ in one) for one in shards):
        raise ValueError(f"not all shards of {name} were trained whole, so their number must stay.")
    starts = itertools.accumulate(lengths, initial=0)
    return [
        {
            rest: [_Rows("", start, (length, *x.shape[1:]), x.dtype, 0, [s[rest] for s in shards])]
            for rest, (x, *_) in shards[0].items()
        }
        for start, length in zip(starts, lengths, strict=False)
    ]
