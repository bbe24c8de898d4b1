"""Saves what training changes in a model, and puts it into another copy of the base model."""

from __future__ import annotations

import collections
import functools
import os
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tf_sparse_ops._geometry.region import Region
from tf_sparse_ops._private import tf_names
from tf_sparse_ops._private.aliases import AnyVariable
from tf_sparse_ops._private.model_names import Model
from tf_sparse_ops._tables.keys import Keys, keys_of
from tf_sparse_ops._tuning import chains, delta_file
from tf_sparse_ops._tuning.delta_file import BaseWeight, Delta, Entry
from tf_sparse_ops._tuning.trained import tracking_of, trained_by
from tf_sparse_ops._tuning.weights import path_of, state_of, weights_of
from tf_sparse_ops._variables.core import moving_of, weight_of
from tf_sparse_ops._variables.selections import Selection
from tf_sparse_ops._variables.slice_variable import SliceVariable
from tf_sparse_ops.optimizers._changes import Changes
from tf_sparse_ops.optimizers._identity import Weight
from tf_sparse_ops.optimizers._preparation import target_of


def save_delta(model: Model, path: str | os.PathLike[str]) -> None:
    """Writes the values that the model's optimizer trains to one HDF5 file.

    The file also holds what trainable layers change by themselves, such as batch-norm statistics,
    and a checksum of everything else. It holds no optimizer state. If the optimizer has
    `track_changes`, a table gives only the rows that changed since the last call.

    >>> model = keras.Sequential([keras.Input([3]), keras.layers.Dense(2)])
    >>> slices = tso.select(model, {"kernel": 0})
    >>> model.compile(tso.optimizers.SliceOptimizer("adam", slices, others="freeze"), loss="mse")
    >>> tso.save_delta(model, "task.h5")

    Args:
        model: A compiled model of Keras 3 or tf_keras. It need not have taken a step.
        path: The file to write. An earlier one is replaced only once the new one is complete.
    """
    weights, tracking = weights_of(model), tracking_of(model)
    entries = _entries(model, weights, tracking)
    if not tracking:
        if not entries:
            raise ValueError(f"{model.name} has no trainable weight, so the delta would be empty.")
        delta_file.write(path, Delta(_describe(weights, entries), entries))
        return
    changes = tracking[0]
    number, before = map(int, changes.chain.numpy())
    cache, changes.cache = changes.cache, None
    if isinstance(cache, tuple) and cache[:2] == (number, before):
        digest = cache[2]
        digest.update(entries)
    else:
        digest = chains.Digest(weights)
    # After the first, the digest stands for the checksums, which would cost as much as the model.
    base = _describe(weights, None if number else entries)
    links = {"number": number + 1, "before": before, "after": digest.total}
    delta_file.write(path, Delta(base, entries, links))
    for one in tracking:
        one.chain.assign(np.array([one.chain.numpy()[0] + 1, digest.total], np.int64))
    changes.cache = (number + 1, digest.total, digest)


def _entries(model: Model, weights: Sequence[AnyVariable], tracking: list[Changes]) -> list[Entry]:
    positions = {tf_names.unique_id(weight): i for i, weight in enumerate(weights)}
    stamps = {key: one for changes in tracking for key, one in changes.stamps.items()}
    entries, done = [], set()
    for given in [*trained_by(model), *state_of(model)]:
        weight = weight_of(given)
        key = tf_names.unique_id(weight)
        part = target_of(given) if tracking else given
        if moving_of(part):
            raise ValueError(
                f"The slice of {path_of(weight)} is a moving index set, so it is not known which "
                "elements it has trained. Use fixed indices, track_changes, or save_weights."
            )
        if key not in positions:
            raise ValueError(
                f"The optimizer trains {path_of(weight)}, which is not a weight of {model.name}."
            )
        if key in done:
            continue
        shape, keys = tuple(weight.shape), keys_of(weight)
        rows = stamps[key].changed_rows() if key in stamps else None
        if rows is None:
            region = Region.whole(shape) if part is weight else part._region
            entries.append(Entry(positions[key], region, part.numpy()))
            continue
        region = chains.rows_region(shape, rows)
        entries.append(Entry(positions[key], region, chains.read_rows(weight, rows)))
        if keys is not None:
            words = tf_names.unique_id(keys.words)
            entries.append(chains.key_entry(positions[words], keys, rows))
            done |= {words, *[tf_names.unique_id(keys.sample)] * bool(tracking[0].chain.numpy()[0])}
    return entries


def _describe(weights: Sequence[AnyVariable], entries: Sequence[Entry] | None) -> list[BaseWeight]:
    """With checksums, if `entries` are given."""
    checksums = [None] * len(weights) if entries is None else _checksums_outside(weights, entries)
    return [
        BaseWeight(path_of(weight), tuple(weight.shape), _dtype(weight), checksum)
        for weight, checksum in zip(weights, checksums, strict=True)
    ]


def load_delta(model: Model, path: str | os.PathLike[str]) -> None:
    """Assigns the values in a file of `save_delta`, bit for bit.

    Outside the delta's regions, `model` must have the values that the saved model had. A delta for
    another base, one of a chain that is out of order, or a damaged file raises `ValueError` and
    changes nothing.

    >>> base = keras.Sequential([keras.Input([3]), keras.layers.Dense(2)])
    >>> tuned = keras.models.clone_model(base)
    >>> tuned.set_weights(base.get_weights())
    >>> slices = tso.select(tuned, {"kernel": 0})
    >>> tuned.compile(tso.optimizers.SliceOptimizer("adam", slices, others="freeze"), loss="mse")
    >>> _ = slices[0].assign([1.0, 2.0])
    >>> tso.save_delta(tuned, "task.h5")
    >>> tso.load_delta(base, "task.h5")
    >>> base.get_weights()[0][0].tolist()
    [1.0, 2.0]

    Args:
        model: A built model of Keras 3 or tf_keras. It need not be compiled or trainable.
        path: The file to read.
    """
    live, delta = weights_of(model), delta_file.read(path)
    try:
        weights = _pair(delta.weights, live)
        _check_base(delta, weights)
    except ValueError as error:
        raise ValueError(f"{path} is a delta for another base model: {error}") from None
    try:
        chains.check_order(model, delta, weights)
    except ValueError as error:
        raise ValueError(f"{path} is out of order. {error}") from None
    maps, writes = chains.keys_by_map(weights), []
    for entry in delta.entries:
        weight = weights[entry.weight]
        if (keys := maps.get(tf_names.unique_id(weight))) and not entry.region.is_whole:
            writes.append(functools.partial(chains.load_key_entry, keys, entry))
        elif not entry.region.is_empty:
            writes.append(functools.partial(_target(weight, entry.region).assign, entry.values))
    for write in writes:
        write()
    chains.note_loaded(model, delta)


def _target(weight: AnyVariable, region: Region) -> AnyVariable:
    if region.is_whole and region.shape == region.parent_shape:
        return weight
    return SliceVariable(weight, Selection(region))


def _dtype(weight: AnyVariable) -> str:
    return str(tf.as_dtype(weight.dtype).name)


def _checksums_outside(
    weights: Sequence[AnyVariable], entries: Sequence[Entry]
) -> list[int | None]:
    regions, maps = collections.defaultdict(list), chains.keys_by_map(weights)
    for entry in entries:
        regions[entry.weight].append(entry.region)
    return [
        _checksum_outside(weight, regions[i], maps.get(tf_names.unique_id(weight)))
        for i, weight in enumerate(weights)
    ]


def _checksum_outside(
    weight: AnyVariable, regions: Sequence[Region], keys: Keys | None
) -> int | None:
    """The checksum of `weight` with zeros in `regions`, which loading a delta does not change.

    Of the map of `keys`, only the keys count.
    """
    if any(region.is_whole for region in regions):
        return None
    values = np.require(weight.numpy(), requirements=["OWNDATA", "WRITEABLE"])
    for region in regions:
        view = values[(*map(slice, *region.bounds), ...)]
        if region.indices is None:
            view[...] = 0
        else:
            count = len(region.index_axes)
            ids = tuple(region.indices.reshape(-1, count).T)
            np.moveaxis(view, region.index_axes, range(count))[ids] = 0
    if keys is not None:
        values = values[keys.layout.table.keys : keys.layout.table.scores]
    return delta_file.checksum(values)


def _pair(saved: Sequence[BaseWeight], live: Sequence[AnyVariable]) -> list[AnyVariable]:
    """The live weight for each saved one.

    Keras numbers unnamed layers anew in each copy of a model. So weights are grouped by their own
    and their layer's name without numbers, and paired in order unless the numbers are the same.
    """
    sides = [
        [Weight(weight.path, weight.shape) for weight in saved],
        [Weight(path_of(weight), tuple(weight.shape)) for weight in live],
    ]
    groups: dict[tuple[str, str], list[list[tuple[int, int]]]] = {}
    for side, weights in enumerate(sides):
        for position, weight in enumerate(weights):
            stem, number = weight.layer
            groups.setdefault((stem, weight.name), [[], []])[side].append((number, position))
    pairs = {}
    for then, now in groups.values():
        if len(then) != len(now):
            side, more, fewer = (0, then, now) if len(then) > len(now) else (1, now, then)
            shared = {sides[1 - side][i].path for _, i in fewer}
            paths = [sides[side][i].path for _, i in more]
            name = next((path for path in reversed(paths) if path not in shared), paths[-1])
            raise ValueError(
                f"of weights like {name}, this model has {len(now)} and the saved one {len(then)}."
            )
        if sorted(number for number, _ in then) == sorted(number for number, _ in now):
            then.sort()
            now.sort()
        pairs.update({i: live[j] for (_, i), (_, j) in zip(then, now, strict=True)})
    return [pairs[i] for i in range(len(saved))]


def _check_base(delta: Delta, weights: Sequence[AnyVariable]) -> None:
    pairs = list(zip(delta.weights, weights, strict=True))
    for saved, weight in pairs:
        if tuple(weight.shape) != saved.shape:
            raise ValueError(
                f"{path_of(weight)} has shape {tuple(weight.shape)}, but was {saved.shape}."
            )
        if _dtype(weight) != saved.dtype:
            raise ValueError(
                f"{path_of(weight)} has dtype {_dtype(weight)}, but was {saved.dtype}."
            )
    if all(saved.checksum is None for saved in delta.weights):
        return
    for (saved, weight), found in zip(
        pairs, _checksums_outside(weights, delta.entries), strict=True
    ):
        if saved.checksum not in (None, found):
            raise ValueError(
                f"{path_of(weight)} has other values where the delta does not replace them. Load "
                "the weights that training started from, with no other delta applied."
            )
