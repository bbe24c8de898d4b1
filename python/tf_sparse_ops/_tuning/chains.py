"""Chains of deltas, each of which holds only the rows that changed since the one before.

Nothing tells a chain of a write. It compares a hash of each row with the one that it last shipped.
A delta names the model that it applies to by a digest: a sum over all rows of all weights.
"""

from __future__ import annotations

import dataclasses
import math
import os
import weakref
from collections.abc import Collection, Sequence

import numpy as np
import tensorflow as tf

from tf_sparse_ops._backends import backend_for, key_maps
from tf_sparse_ops._geometry.region import Region
from tf_sparse_ops._private import costs
from tf_sparse_ops._private.aliases import AnyVariable
from tf_sparse_ops._private.model_names import Model
from tf_sparse_ops._private.tf_names import unique_id
from tf_sparse_ops._tables.snapshots import Snapshot
from tf_sparse_ops._tuning import bases, delta_file, divided, key_entries
from tf_sparse_ops._tuning.delta_file import Delta, Entry
from tf_sparse_ops.optimizers._features.changes import Changes

# For each model, the digests after the first and the last delta that it has taken of a chain.
_TAKEN: weakref.WeakKeyDictionary[Model, tuple[int, int]] = weakref.WeakKeyDictionary()


class _Weights:
    """The weights of a model in their order, of which a table stands for its key map too."""

    def __init__(self, weights: Sequence[AnyVariable]) -> None:
        self.positions = {unique_id(weight): i for i, weight in enumerate(weights)}
        maps = bases.keys_by_map(weights)
        self.by_id = {unique_id(w): w for w in weights if unique_id(w) not in maps}
        self._samples = {unique_id(keys.sample) for keys in maps.values()}

    def hashes(
        self, uid: str, snapshot: Snapshot, without: Sequence[Region] = ()
    ) -> tuple[tf.Tensor, int]:
        """The hashes of the weight with the id `uid`, and its share of the digest."""
        hashes, share = snapshot.hashes(self.positions[uid], without)
        if snapshot.keys is not None:
            share += snapshot.digest_of_keys(self.positions[unique_id(snapshot.keys.words)])
        share = _total(snapshot, share)
        # A serving copy has drawn another sample, which it never uses. So the digest omits it.
        return hashes, 0 if uid in self._samples else share

    def digest(self, uids: Collection[str] | None = None) -> int:
        """That of the model, or the share of the weights with some ids."""
        uids = [uid for uid in self.by_id if uids is None or uid in uids]  # In one order for all.
        return _wrap(sum(self.hashes(uid, Snapshot(self.by_id[uid]))[1] for uid in uids))


def _wrap(total: int) -> int:
    return (total + 2**63) % 2**64 - 2**63


def _total(snapshot: Snapshot, digest: int) -> int:
    """`digest`, summed over the workers if each has a share of the weight."""
    return _wrap(sum(snapshot.share.workers.tell(digest))) if snapshot.share else digest


def save_next(
    path: str | os.PathLike[str],
    weights: Sequence[AnyVariable],
    changing: Sequence[AnyVariable],
    tracking: Sequence[Changes],
) -> None:
    """Writes the next delta, and then advances the chain. `changing` lists what is not frozen."""
    model, (number, before) = _Weights(weights), map(int, tracking[0].chain.numpy())
    shipped = {uid: one for changes in tracking for uid, one in changes.shipped.items()}
    known = tracking[0].others.get(before, {}) | {k: v.hashes(before) for k, v in shipped.items()}
    # A weight whose last hashes are not known is written whole. Only a large one that nothing
    # trains is left out: by the first delta, which checks it, and wherever its digest is the same.
    shapes = divided.whole_shapes(weights)
    frozen = {uid for uid in model.by_id if math.prod(shapes[model.positions[uid]]) >= costs.LARGE}
    frozen -= {*shipped, *map(unique_id, changing)}
    unchanged = frozen - known.keys()
    if unchanged and number:
        now = model.digest(frozen)
        if not any(one.has_digests(before, now) for one in shipped.values()):
            unchanged = set()

    entries: list[Entry] = []
    hashes, shares, checksums, links = {}, {}, {}, {}
    for uid, weight in model.by_id.items():
        snapshot, slices = Snapshot(weight), shipped[uid].slices if uid in shipped else []
        hashes[uid], shares[uid] = model.hashes(uid, snapshot, slices)
        rows = _changed_rows(hashes[uid], hashes[uid] if uid in unchanged else known.get(uid))
        position, keys = model.positions[uid], snapshot.keys
        if snapshot.share is not None:
            of_map = None if keys is None else model.positions[unique_id(keys.words)]
            entries += divided.entries(snapshot, rows, position, of_map)
            if not number:
                rest = _total(snapshot, snapshot.digest_without(rows))
                links[f"{divided.UNWRITTEN}{position}"] = rest
            continue
        regions = _regions(tuple(weight.shape), rows, slices)
        entries += [Entry(position, one, _values_at(snapshot, one)) for one in regions]
        if not number:  # After the first, the digest takes the place of the slower checksums.
            checksums[position] = bases.checksum_outside(snapshot.values, regions)
        if keys is not None:
            position = model.positions[unique_id(keys.words)]
            entries.append(entry := key_entries.make(position, snapshot, rows))
            if not number:
                checksums[position] = bases.checksum_outside(snapshot.words, [entry.region], keys)

    after = _wrap(sum(shares.values()))
    base = [
        dataclasses.replace(bases.describe(weight, checksums.get(i)), shape=shapes[i])
        for i, weight in enumerate(weights)
    ]
    links |= {"number": number + 1, "before": before, "after": after}
    delta = Delta(base, entries, links)
    divided.workers_of(weights).on_chief(lambda: delta_file.write(path, delta))
    of_frozen = _wrap(sum(shares[uid] for uid in frozen))
    for uid, one in shipped.items():
        one.note(hashes.pop(uid), after, of_frozen)
    for changes in tracking:
        changes.others = {after: hashes}
        changes.chain.assign(np.array([number + 1, after], np.int64))


def _changed_rows(hashes: tf.Tensor, last: tf.Tensor | None) -> np.ndarray:
    if last is None:
        return np.arange(len(hashes))
    return np.flatnonzero(np.asarray(hashes) != np.asarray(last))


def _regions(shape: tuple[int, ...], rows: np.ndarray, slices: Sequence[Region]) -> list[Region]:
    if len(rows) == math.prod(shape[:1]):
        regions = [Region.whole(shape)]
    else:
        regions = [*slices, *([Region.rows(shape, rows)] if len(rows) else [])]
    return [region for region in regions if not region.is_empty]


def _values_at(snapshot: Snapshot, region: Region) -> np.ndarray:
    if region.is_whole:
        return snapshot.values.numpy().reshape(region.shape)
    return backend_for().gather(snapshot.values, region).numpy()


def _has_later_keys(delta: Delta, weights: Sequence[AnyVariable]) -> bool:
    """Whether a table with keys has seen more lookups than the trainer's had for `delta`."""
    maps = bases.keys_by_map(weights)
    pairs = ((maps.get(unique_id(weights[entry.weight])), entry) for entry in delta.entries)
    return any(keys and keys.read_words([key_maps.TIME])[0] > x.values[0] for keys, x in pairs)


def _has_gone_beyond(first: Delta, model: Model, weights: Sequence[AnyVariable]) -> bool:
    """Whether `model` is known to be newer than the first delta of a chain, or to have taken it."""
    start, end = _TAKEN.get(model, (None, None))
    has_taken = start == first.attributes["after"] and end == _Weights(weights).digest()
    return has_taken or _has_later_keys(first, weights)


def check_order(model: Model, delta: Delta, weights: Sequence[AnyVariable]) -> None:
    """Raises unless `delta`, if it is part of a chain, is the next one for `model`."""
    number = delta.attributes.get("number")
    if number == 1 and _has_gone_beyond(delta, model, weights):
        raise ValueError(
            "It is the first of a chain, and this model has taken it before, or is newer."
        )
    if number in (None, 1):
        return
    if (total := _Weights(weights).digest()) != delta.attributes["before"]:
        state = "has taken it already" if total == delta.attributes["after"] else "is not there"
        raise ValueError(
            f"It is number {number} of a chain, for the model as the one before left it, but this "
            f"model {state}. Load each delta once, in order, and change nothing in between."
        )


def check_record(model: Model, delta: Delta, weights: Sequence[AnyVariable]) -> None:
    """`check_order` for a model that may differ from the trainer's, so that no digest can fit.

    It goes by the deltas that the model has taken in this process, if there are any.
    """
    number = delta.attributes.get("number")
    if number is not None and _has_later_keys(delta, weights):
        raise ValueError(f"It is number {number} of a chain, and this model's keys are newer.")
    if number is None or model not in _TAKEN:
        return
    start, end = _TAKEN[model]
    if start == delta.attributes["after"] if number == 1 else end != delta.attributes["before"]:
        raise ValueError(
            f"It is number {number} of a chain, and does not follow the last delta that this model "
            "has taken. Load each delta once, in order."
        )


def note_loaded(model: Model, delta: Delta) -> None:
    """Lets `check_order` know."""
    if (number := delta.attributes.get("number")) is not None:
        after = int(delta.attributes["after"])
        _TAKEN[model] = (_TAKEN[model][0] if number != 1 and model in _TAKEN else after, after)
