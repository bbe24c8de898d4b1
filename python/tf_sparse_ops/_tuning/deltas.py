"""Saves what training changes in a model, and puts it into another copy of the base model."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Sequence

from tf_sparse_ops._geometry.region import Region
from tf_sparse_ops._private.aliases import AnyVariable
from tf_sparse_ops._private.model_names import Model
from tf_sparse_ops._private.tf_names import unique_id
from tf_sparse_ops._tuning import bases, chains, delta_file, key_entries
from tf_sparse_ops._tuning.delta_file import BaseWeight, Delta, Entry
from tf_sparse_ops._tuning.trained import tracking_of, trained_by
from tf_sparse_ops._tuning.weights import path_of, state_of, weights_of
from tf_sparse_ops._variables.core import moving_of, weight_of
from tf_sparse_ops._variables.selections import Selection
from tf_sparse_ops._variables.slice_variable import SliceVariable


def save_delta(model: Model, path: str | os.PathLike[str]) -> None:
    """Writes the values that the model's optimizer trains to one HDF5 file.

    The file also holds what layers change by themselves, such as batch-norm statistics, and a
    checksum of everything else. It holds no optimizer state. If the optimizer has `track_changes`,
    the file holds the rows of any weight that changed since the last call, however they did.

    >>> model = keras.Sequential([keras.Input([3]), keras.layers.Dense(2)])
    >>> slices = tso.select(model, {"kernel": 0})
    >>> model.compile(tso.optimizers.SliceOptimizer("adam", slices, others="freeze"), loss="mse")
    >>> tso.save_delta(model, "task.h5")

    Args:
        model: A compiled model of Keras 3 or tf_keras. It need not have taken a step.
        path: The file to write, on any file system of `tf.io.gfile`. An earlier one is replaced
            only once the new one is complete.
    """
    weights, trained = weights_of(model), trained_by(model)
    positions = {unique_id(weight): i for i, weight in enumerate(weights)}
    for weight in map(weight_of, trained):
        if unique_id(weight) not in positions:
            raise ValueError(
                f"The optimizer trains {path_of(weight)}, which is not a weight of {model.name}."
            )
    if tracking := tracking_of(model):
        chains.save_next(path, weights, state_of(model), tracking)
        return
    if not trained:
        raise ValueError(f"{model.name} has no trainable weight, so the delta would be empty.")
    entries = [_entry(part, positions) for part in [*trained, *_state(model, weights, trained)]]
    base = list(map(bases.describe, weights, bases.checksums(weights, entries)))
    delta_file.write(path, Delta(base, entries))


def _state(
    model: Model, weights: Sequence[AnyVariable], trained: Sequence[AnyVariable]
) -> list[AnyVariable]:
    """The layers' own state. Keys go with their table, so they stay behind where that does."""
    taken = {unique_id(weight_of(part)) for part in trained}
    for keys in bases.keys_by_map(weights).values():
        if unique_id(keys.table) not in taken:
            taken |= {unique_id(keys.words), unique_id(keys.sample)}
    return [weight for weight in state_of(model) if unique_id(weight) not in taken]


def _entry(part: AnyVariable, positions: dict[str, int]) -> Entry:
    weight = weight_of(part)
    if moving_of(part):
        raise ValueError(
            f"The slice of {path_of(weight)} is a moving index set, so it is not known which "
            "elements it has trained. Use fixed indices, track_changes, or save_weights."
        )
    region = Region.whole(tuple(weight.shape)) if part is weight else part._region
    return Entry(positions[unique_id(weight)], region, part.numpy())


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
    live = weights_of(model)
    weights: list[AnyVariable] = []

    def refusing(problem: str, check: Callable[..., object], *arguments: object) -> None:
        try:
            check(*arguments)
        except ValueError as error:
            raise ValueError(f"{path} is {problem} {error}") from None

    def find(saved: list[BaseWeight]) -> None:
        weights.extend(bases.find(saved, live))

    other_base = "a delta for another base model:"
    delta = delta_file.read(path, functools.partial(refusing, other_base, find))
    refusing(other_base, bases.check_values, delta.weights, weights, delta.entries)
    refusing("out of order.", chains.check_order, model, delta, weights)
    for write in _writes(delta.entries, weights):
        write()
    chains.note_loaded(model, delta)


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
        functools.partial(_target(weights[entry.weight], entry.region).assign, entry.values)
        for entry in entries
        if entry not in done
    ]


def _target(weight: AnyVariable, region: Region) -> AnyVariable:
    if region.is_whole and region.shape == region.parent_shape:
        return weight
    return SliceVariable(weight, Selection(region))
