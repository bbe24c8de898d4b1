"""Keeps several deltas beside one served model, and writes the chosen ones into it."""

from __future__ import annotations

import collections
import dataclasses
import math
import numbers
import os
import threading
from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf

from tf_sparse_ops import _backends
from tf_sparse_ops._geometry.region import Region
from tf_sparse_ops._gradients.transfers import transfer
from tf_sparse_ops._private import model_names, tf_names
from tf_sparse_ops._private.aliases import AnyVariable
from tf_sparse_ops._private.model_names import Model
from tf_sparse_ops._private.paths import path_of
from tf_sparse_ops._tuning import bases, deltas
from tf_sparse_ops._tuning.delta_file import Entry, bytes_of
from tf_sparse_ops._tuning.weights import weights_of
from tf_sparse_ops._variables import access, replicas
from tf_sparse_ops._variables.core import weight_of
from tf_sparse_ops._variables.selections import Selection
from tf_sparse_ops._variables.slice_variable import SliceVariable

Place = tuple[str, str]  # The id of a weight, and the digest of a region of it.


@dataclasses.dataclass(frozen=True, eq=False)
class _Patch:
    """A slice of a weight, with the values that a delta gives it and those of the base."""

    part: SliceVariable
    region: Region
    values: tf.Tensor
    base: tf.Tensor

    def write(self, values: tf.Tensor) -> None:
        for replica in replicas.each(self.part):
            access.write(self.part, values, replica=replica)


class DeltaSwitch:
    """Switches one served model between the tasks of several deltas, or combines them.

    It writes into the model's own weights, so a function that was traced earlier sees the switch.
    It keeps only each delta's values, and the base's values at the same places.

    >>> model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1, None, False, "zeros")])
    >>> (kernel,) = tso.select(model, {"kernel": ...})
    >>> _ = kernel.assign([[4.0]])
    >>> tso.save_delta(model, "legal.h5", slices=[kernel])
    >>> _ = kernel.assign([[0.0]])
    >>> tasks = tso.DeltaSwitch(model)
    >>> tasks.add("legal", "legal.h5")
    >>> tasks.use({"legal": 0.5})
    >>> model.get_weights()[0].tolist()
    [[2.0]]

    Args:
        model: A built model of Keras 3 or tf_keras, with the values of the deltas' base.
    """

    def __init__(self, model: Model) -> None:
        self._model, self._lock = model, threading.Lock()
        self._tasks: dict[str, dict[Place, _Patch]] = {}
        self._written: dict[Place, _Patch] = {}  # Wherever the model may differ from the base.
        weights_of(model)  # Raises unless it is a built model.
        layers = (layer for layer, own in model_names.weights_by_layer(model) if own)
        self._modes = [(layer, getattr(layer, "quantization_mode", None)) for layer in layers]

    def add(self, name: str, path: str | os.PathLike[str], *, strict: bool = True) -> None:
        """Reads a delta and checks it against the base, whichever task is in use.

        The model does not change. A delta that has this name already is replaced from the next
        `use` on.

        Args:
            name: What `use` calls it.
            path: A file of `save_delta`.
            strict: With False, the model may differ from the base, as for `load_delta`.
        """
        if not isinstance(name, str):
            raise TypeError(f"name = {name!r}, but it must be a string.")
        with self._lock, tf_names.eager_mode():
            self._check_weights()
            delta, weights = deltas.read_for(self._model, path, strict=strict, read=self._base_of)
            maps = bases.keys_by_map(weights)
            if "number" in delta.attributes:
                raise ValueError(
                    f"{path} is part of a chain of deltas, which cannot be undone. Save the task "
                    "with save_delta(model, path, slices=...)."
                )
            patches = {}
            for entry in delta.entries:
                weight = weights[entry.weight]
                if (patch := self._patch(weight, entry)) is None:
                    continue
                if (keys := maps.get(tf_names.unique_id(weight))) is not None:
                    raise ValueError(
                        f"{path} gives other keys to {path_of(keys.table)}, which a DeltaSwitch "
                        "cannot undo. Use load_delta."
                    )
                patches[tf_names.unique_id(weight), entry.region.digest] = patch
            if not patches:
                raise ValueError(
                    f"The model has the values of {path} already, so it is not that delta's base, "
                    "or nothing was trained. Make the DeltaSwitch for a copy of the base."
                )
            self._tasks[name] = patches

    def use(self, choice: str | Mapping[str, float] | None) -> None:
        """Gives the model the values of a task. Call it between requests.

        Args:
            choice: A name, or None for the base, bit for bit. With a dict from names to scales,
                each delta's difference from the base is multiplied by its scale, and added.
        """
        if not tf.executing_eagerly() or tf_names.replica_id() is not None:
            raise RuntimeError("Call DeltaSwitch.use eagerly, and outside Strategy.run.")
        with self._lock:
            self._check_weights()
            wanted = _combined(self._tasks, self._scales(choice))
            stale = [patch for place, patch in self._written.items() if place not in wanted]
            self._written |= wanted  # After an interrupt, the next call restores all of these.
            for patch in stale:
                patch.write(patch.base)
            for patch in wanted.values():
                patch.write(patch.values)
            self._written = dict(wanted)

    def _scales(self, choice: str | Mapping[str, float] | None) -> dict[str, float]:
        scales = {choice: 1} if isinstance(choice, str) else {} if choice is None else choice
        if not isinstance(scales, Mapping):
            raise TypeError(f"choice = {choice!r}, but it must be a name, a dict or None.")
        for name, scale in scales.items():
            if name not in self._tasks:
                raise ValueError(f"No delta is named {name!r}. There are {list(self._tasks)}.")
            if not isinstance(scale, numbers.Real) or not math.isfinite(scale):
                raise ValueError(
                    f"The scale of {name!r} is {scale!r}, but must be a finite number."
                )
        return {name: float(scale) for name, scale in scales.items() if scale}

    def _check_weights(self) -> None:
        for layer, mode in self._modes:
            if getattr(layer, "quantization_mode", None) != mode:
                raise ValueError(
                    f"{layer.name} has been quantized since this DeltaSwitch was made, which gave "
                    "it new weights. To switch tasks, serve a float or bfloat16 model."
                )

    def _base_of(self, weight: AnyVariable) -> tf.Tensor:
        """The values that `weight` has in the base. The model may be serving, so is not changed."""
        values, uid = bases.values_of(weight), tf_names.unique_id(weight)
        if not (patches := [patch for place, patch in self._written.items() if place[0] == uid]):
            return values
        copy = tf_names.scratch_variable(values)
        for patch in patches:
            access.write(SliceVariable(copy, Selection(patch.region)), patch.base)
        return copy.read_value()

    def _patch(self, weight: AnyVariable, entry: Entry) -> _Patch | None:
        """None if the entry has the base's own values, as the statistics of a frozen layer do."""
        base = _backends.backend_for().gather(self._base_of(weight), entry.region)
        if np.array_equal(bytes_of(base.numpy()), bytes_of(entry.values)):
            return None
        part = SliceVariable(weight, Selection(entry.region))
        with tf.device(replicas.local(part).device):
            return _Patch(part, entry.region, tf.identity(entry.values), tf.identity(base))


def _combined(
    tasks: Mapping[str, dict[Place, _Patch]], scales: Mapping[str, float]
) -> dict[Place, _Patch]:
    """What to write for some tasks together. Patches that overlap agree where they do."""
    if list(scales.values()) == [1]:
        return tasks[next(iter(scales))]
    by_weight = collections.defaultdict(list)
    for name, scale in scales.items():
        for place, patch in tasks[name].items():
            by_weight[place[0]].append((place, patch, scale))
    return {place: patch for terms in by_weight.values() for place, patch in _sum(terms).items()}


def _sum(terms: Sequence[tuple[Place, _Patch, float]]) -> dict[Place, _Patch]:
    """The same for one weight. The sum is taken in 64 bits, and rounded once."""
    patches = {place: patch for place, patch, _ in terms}
    if [scale for *_, scale in terms] == [1]:
        return patches
    part = terms[0][1].part
    path = path_of(weight_of(part))
    if not (part.dtype.is_floating or part.dtype.is_complex):
        raise ValueError(
            f"{path} has dtype {part.dtype.name}, so its changes cannot be scaled or added up. "
            "Use one delta at a time."
        )
    wide = tf.complex128 if part.dtype.is_complex else tf.float64
    changes = [
        (scale * (tf.cast(patch.values, wide) - tf.cast(patch.base, wide)), patch.region)
        for _, patch, scale in terms
    ]
    for place, patch in patches.items():
        change = sum(transfer(values, region, patch.region) for values, region in changes)
        values = tf.cast(tf.cast(patch.base, wide) + change, part.dtype)
        if path.endswith("variance") and tf.reduce_any(values < 0):
            raise ValueError(
                f"These scales would make {path} negative, and the model's outputs NaN. Use scales "
                "that are positive and add up to at most 1, or train with that layer frozen."
            )
        patches[place] = dataclasses.replace(patch, values=values)
    return patches
