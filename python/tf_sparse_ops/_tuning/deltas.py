"""Saves what training changes in a model, and puts it into another copy of the base model."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Sequence

import keras
import tensorflow as tf

from tf_sparse_ops._geometry.overlaps import RegionIndex
from tf_sparse_ops._geometry.region import Region
from tf_sparse_ops._private.aliases import AnyVariable
from tf_sparse_ops._private.model_names import Model
from tf_sparse_ops._private.paths import path_of
from tf_sparse_ops._private.tf_names import unique_id
from tf_sparse_ops._tuning import adapting, bases, chains, delta_file, divided, key_entries, served
from tf_sparse_ops._tuning.delta_file import BaseWeight, Delta, Entry
from tf_sparse_ops._tuning.served import Served
from tf_sparse_ops._tuning.trained import check_optimizer_is_the_trainer, tracking_of, trained_by
from tf_sparse_ops._tuning.weights import state_of, weights_of
from tf_sparse_ops._variables.core import moving_of, weight_of
from tf_sparse_ops._variables.selections import Selection
from tf_sparse_ops._variables.shares import not_whole, share_of
from tf_sparse_ops._variables.slice_variable import SliceVariable
from tf_sparse_ops.optimizers._slices.plan import QUANTIZE_LAST


def save_delta(
    model: Model, path: str | os.PathLike[str], *, slices: Sequence[AnyVariable] | None = None
) -> None:
    """Writes the values that the model's optimizer trains to one HDF5 file.

    The file also holds what layers change by themselves, such as batch-norm statistics, and a
    checksum of everything else. It holds no optimizer state. If the optimizer has `track_changes`,
    the file holds the rows of any weight that changed since the last call, however they did.

    >>> model = keras.Sequential([keras.Input([3]), keras.layers.Dense(2)])
    >>> slices = tso.select(model, {"kernel": 0})
    >>> model.compile(tso.optimizers.SliceOptimizer("adam", slices, others="freeze"), loss="mse")
    >>> tso.save_delta(model, "task.h5")

    Args:
        model: A model of Keras 3 or tf_keras. It need not have taken a step.
        path: The file to write, on any file system of `tf.io.gfile`. An earlier one is replaced
            only once the new one is complete.
        slices: The slices and whole weights to write, which must not overlap. With these the model
            needs no optimizer, and the file is never part of a chain.
    """
    weights = weights_of(model)
    trained = trained_by(model) if slices is None else _checked(slices)
    positions = {unique_id(weight): i for i, weight in enumerate(weights)}
    for weight in map(weight_of, trained):
        if unique_id(weight) not in positions:
            source = "The optimizer trains" if slices is None else "slices has a part of"
            raise ValueError(f"{source} {path_of(weight)}, which is not a weight of {model.name}.")
    if slices is None and (tracking := tracking_of(model)):
        chains.save_next(path, weights, [*state_of(model), *map(weight_of, trained)], tracking)
        return
    if any(map(share_of, weights)):
        raise ValueError(
            f"{model.name} has tables that are divided among the workers. Its deltas must be a "
            "chain: give the optimizer track_changes=True, and pass no slices."
        )
    if slices is None:
        check_optimizer_is_the_trainer(model)
    if not trained:
        raise ValueError(f"{model.name} has no trainable weight, so the delta would be empty.")
    entries = [
        Entry(positions[unique_id(weight_of(part))], _region_of(part), part.numpy())
        for part in [*trained, *_state(model, weights, trained)]
    ]
    base = list(map(bases.describe, weights, bases.checksums(weights, entries)))
    delta_file.write(path, Delta(base, entries))


def _checked(slices: Sequence[AnyVariable]) -> list[AnyVariable]:
    """The argument `slices` as a list."""
    parts = [slices] if isinstance(slices, tf.Variable | keras.Variable) else list(slices)
    if not parts:
        raise ValueError("slices is empty, so the delta would be empty.")
    by_weight = collections.defaultdict(list)
    for i, part in enumerate(parts):
        if not isinstance(part, tf.Variable | keras.Variable):
            raise TypeError(f"slices[{i}] must be a SliceVariable or a weight, but is {part!r}.")
        by_weight[unique_id(weight_of(part))].append(part)
    for own in by_weight.values():
        if len(own) > 1 and RegionIndex(list(map(_region_of, own))).first_overlap():
            path = path_of(weight_of(own[0]))
            raise ValueError(f"Two slices of {path} overlap. Use ones that share no element.")
    return parts


def _state(
    model: Model, weights: Sequence[AnyVariable], trained: Sequence[AnyVariable]
) -> list[AnyVariable]:
    """The layers' own state. Keys go with their table, so they stay behind where that does."""
    taken = {unique_id(weight_of(part)) for part in trained}
    for keys in bases.keys_by_map(weights).values():
        if unique_id(keys.table) not in taken:
            taken |= {unique_id(keys.words), unique_id(keys.sample)}
    return [weight for weight in state_of(model) if unique_id(weight) not in taken]


def _region_of(part: AnyVariable) -> Region:
    weight = weight_of(part)
    if moving_of(part):
        raise ValueError(
            f"The slice of {path_of(weight)} is a moving index set, so it is not known which "
            "elements it has trained. Use fixed indices, track_changes, or save_weights."
        )
    return Region.whole(tuple(weight.shape)) if part is weight else part._region


def load_delta(model: Model, path: str | os.PathLike[str], *, strict: bool = True) -> None:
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
        model: A built model of Keras 3 or tf_keras, or a SavedModel from `tf.saved_model.load`. It
            need not be compiled or trainable, and may be answering requests. Tables of our layers
            may be in int8, and then the rows of a float delta are quantized.
        path: The file to read.
        strict: With False, the model may differ from the base, and its values are not checked. Only
            the weights that the delta writes must exist and hold its regions, and floats are cast.
            This serves a bfloat16 copy, a grown vocabulary, or a backbone without its head.
    """
    delta, weights = read_for(model, path, strict=strict)
    pairs = zip(weights, delta.weights, strict=True) if strict else ()
    with _refusing(f"{path} is out of order."):
        if strict and not any(served.is_converted(now, then.dtype) for now, then in pairs):
            chains.check_order(model, delta, weights)
        else:
            chains.check_record(model, delta, weights)
    with _refusing(f"{path} does not fit this model:", is_quantized=True):
        writes = _writes(delta.entries, weights)
    for write in writes:
        write()
    chains.note_loaded(model, delta)


def read_for(
    model: Model,
    path: str | os.PathLike[str],
    *,
    strict: bool,
    read: bases.Reader = bases.values_of,
) -> tuple[Delta, list[AnyVariable]]:
    """Reads a delta, and lists the weights of `model` by the positions that its entries name.

    With `strict`, it raises unless the values that `read` gives for them are the delta's base.
    """
    copy, problem = Served.of(model), f"{path} is a delta for another base model:"
    for weight in filter(share_of, copy.weights):
        raise not_whole(path_of(weight), "take a delta")
    if not strict:
        delta = delta_file.read(path)
        with _refusing(f"{path} does not fit this model:", is_quantized=copy.is_quantized):
            return dataclasses.replace(
                delta, entries=adapting.entries_for(delta, copy)
            ), copy.weights
    weights: list[AnyVariable] = []

    def find(saved: list[BaseWeight]) -> None:
        with _refusing(problem, is_quantized=copy.is_quantized):
            weights.extend(copy.find(saved))
            bases.check_layouts(saved, weights)

    delta = delta_file.read(path, find)
    with _refusing(problem):
        bases.check_values(delta, weights, read)
        divided.check_unwritten(delta, weights)
    return delta, weights


@contextlib.contextmanager
def _refusing(problem: str, *, is_quantized: bool = False) -> Iterator[None]:
    """Puts `problem` before a `ValueError`'s message, and after it advice for a quantized model."""
    try:
        yield
    except ValueError as error:
        advice = f" This model is quantized. {QUANTIZE_LAST}" * is_quantized
        raise ValueError(f"{problem} {error}{advice}") from None


def _writes(entries: Sequence[Entry], weights: Sequence[AnyVariable]) -> list[Callable[[], object]]:
    """A function for each write, none of which can fail."""
    by_weight = {unique_id(weights[entry.weight]): entry for entry in entries}
    writes: list[Callable[[], object]] = []
    done: set[Entry | None] = set()
    for uid, keys in bases.keys_by_map(weights).items():
        if uid in by_weight:
            own = by_weight[uid], by_weight.get(unique_id(keys.table))
            writes.append(key_entries.loader(keys, *own))
            done.update(own)
    return writes + [
        _writer(weights[entry.weight], entry) for entry in entries if entry not in done
    ]


def _writer(weight: AnyVariable, entry: Entry) -> Callable[[], object]:
    storage = served.int8_storage_of(weight)
    if storage is not None and served.is_converted(weight, entry.values.dtype):
        return functools.partial(storage.replace, *served.whole_rows(entry, weight))
    return functools.partial(_target(weight, entry.region).assign, entry.values)


def _target(weight: AnyVariable, region: Region) -> AnyVariable:
    if region.is_whole and region.shape == region.parent_shape:
        return weight
    return SliceVariable(weight, Selection(region))
