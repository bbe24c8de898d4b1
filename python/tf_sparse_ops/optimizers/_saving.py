"""Saves and loads an optimizer's state in `.keras` and `.weights.h5` files."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable, Sequence

import keras
import numpy as np

from tf_sparse_ops._private import keras_names
from tf_sparse_ops._private.aliases import AnyVariable, Optimizer
from tf_sparse_ops._private.keras_names import Store
from tf_sparse_ops._variables.core import SliceCore
from tf_sparse_ops.optimizers._manifest import OPTIONAL, Manifest

_REGIONS = "regions"
_MANIFEST = "manifest"
_COUNTERS = ("iteration", "learning_rate")
_WITHOUT_STATE = "load the weights alone: before compiling, or with compile=False."


class _MisfitError(ValueError):
    """State that does not fit. If `skippable`, Keras would warn and go on."""

    def __init__(self, message: str, *, skippable: bool = False) -> None:
        super().__init__(message)
        self.skippable = skippable


@dataclasses.dataclass
class _Saved:
    """An optimizer's entry in a file. Format 1 and stock Keras write no manifest."""

    values: list[np.ndarray]
    digests: np.ndarray
    manifest: Manifest | None
    weights_are_loaded: bool

    @staticmethod
    def read(store: Store) -> _Saved:
        keys, path, manifest = list(store.keys()), keras_names.entry_path(store), None
        values = [np.asarray(store[str(i)]) for i in range(len(keys) - (_REGIONS in keys))]
        digests = np.asarray(store[_REGIONS] if _REGIONS in keys else [], np.uint64)
        if path is not None:
            if "json" in list(store.get(f"{path}/{_MANIFEST}").keys()):
                manifest = Manifest.from_array(np.asarray(store["json"]))
            store.get(path)
        # Keras loads a model's attributes in alphabetical order: `layers`, and then `optimizer`.
        return _Saved(values, digests, manifest, "optimizer" in (path or "").split("/"))

    def write(self, store: Store) -> None:
        for i, value in enumerate(self.values):
            store[str(i)] = value
        if len(self.digests):
            store[_REGIONS] = self.digests
        # It has an entry of its own, so that a stock optimizer can load the rest.
        if self.manifest is not None and (path := keras_names.entry_path(store)) is not None:
            store.make(f"{path}/{_MANIFEST}")["json"] = self.manifest.to_array()

    @property
    def is_untrained(self) -> bool:
        """Whether it was saved before its optimizer was built."""
        if self.manifest is not None:
            return not self.manifest.weights
        shapes = [value.shape for value in self.values]
        return shapes in ([()], [(), ()]) and not self.values[0] and not len(self.digests)


def _digests(variables: Sequence[AnyVariable]) -> np.ndarray:
    digests = [int(v._digest, 16) for v in variables if isinstance(v, SliceCore)]
    return np.array(digests, np.uint64)


class SavedState:
    """Loads all of an optimizer's state or none, each slot for the weight that it was saved for.

    State that comes before the optimizer is built waits for that. State that does not fit is an
    error where slices are involved, or where Keras would give it to other weights. Otherwise it is
    skipped with a warning, as in Keras, so that a model still loads after a layer has grown.
    """

    def __init__(self) -> None:
        self._waiting: _Saved | None = None
        # The counters and learning rates are loaded at once, so that later changes to them stay.
        # For each, this has the variable, its value before, and its place in the file.
        self._early: list[tuple[keras.Variable, np.ndarray, int]] = []

    def save(self, optimizer: Optimizer, trained: Sequence[AnyVariable], store: Store) -> None:
        """Writes the state of `optimizer`, which was built for `trained`."""
        if self._waiting is not None:
            values = list(self._waiting.values)
            for variable, _, place in self._early:
                values[place] = variable.numpy()
            dataclasses.replace(self._waiting, values=values).write(store)
            return
        variables = optimizer.variables
        manifest = Manifest.of(variables, trained, with_values=True)
        _Saved([v.numpy() for v in variables], _digests(trained), manifest, True).write(store)

    def load(
        self,
        optimizer: Optimizer,
        trained: Sequence[AnyVariable],
        store: Store,
        complete: Callable[[], None],
    ) -> None:
        """Undoes `save`. Calls `complete` if the file lacks variables that only ours have."""
        saved, variables = _Saved.read(store), optimizer.variables
        self._waiting, self._early = None, []
        if optimizer.built:
            self._load(optimizer, trained, saved, complete)
            return
        if not saved.is_untrained:
            self._waiting = dataclasses.replace(saved, weights_are_loaded=True)
        places = _early_places(variables, saved)
        self._early = [(variables[i], variables[i].numpy(), place) for i, place in places.items()]
        for variable, _, place in self._early:
            variable.assign(saved.values[place])

    def finish(
        self, optimizer: Optimizer, trained: Sequence[AnyVariable], complete: Callable[[], None]
    ) -> None:
        """Loads what has waited for `optimizer` to be built."""
        if self._waiting is not None:
            self._load(optimizer, trained, self._waiting, complete)
        self._waiting, self._early = None, []

    def _load(
        self,
        optimizer: Optimizer,
        trained: Sequence[AnyVariable],
        saved: _Saved,
        complete: Callable[[], None],
    ) -> None:
        variables, early = optimizer.variables, self._early
        self._waiting, self._early = None, []
        try:
            places = _places(optimizer, trained, saved)
        except _MisfitError as error:
            for variable, before, place in early:
                if np.array_equal(variable.numpy(), saved.values[place]):
                    variable.assign(before)
            problem = f"The saved state of {optimizer.name} {error}"
            if not error.skippable:
                raise ValueError(
                    f"{problem} Use the same slices, trainable weights and optimizer, or "
                    f"{_WITHOUT_STATE}"
                ) from None
            outcome = "keeps its state" if variables[0].numpy() else "starts afresh"
            warnings.warn(f"{problem} None of it is loaded, and it {outcome}.", stacklevel=2)
            return
        loaded = {id(variable) for variable, _, _ in early}
        for i, place in places.items():
            if id(variables[i]) not in loaded:
                variables[i].assign(saved.values[place])
        if len(places) < len(variables):
            complete()


def _early_places(variables: Sequence[keras.Variable], saved: _Saved) -> dict[int, int]:
    """Where the file has the variables of an optimizer that is not built."""
    if saved.manifest is None:
        fits = [value.shape for value in saved.values[: len(variables)]] == [()] * len(variables)
        return {i: i for i in range(len(variables) * fits)}
    places = {key: place for place, key in enumerate(saved.manifest.keys)}
    keys = Manifest.of(variables, [], with_values=False).keys
    return {i: places[key] for i, key in enumerate(keys) if key in places}


def _places(optimizer: Optimizer, trained: Sequence[AnyVariable], saved: _Saved) -> dict[int, int]:
    """Where the file has each variable of a built optimizer."""
    variables, has_slices = optimizer.variables, bool(len(saved.digests))
    needed = {i: v for i, v in enumerate(variables) if not v.name.endswith(OPTIONAL)}
    shapes = [value.shape for value in saved.values]
    if saved.is_untrained:
        if variables[0].numpy():
            raise _MisfitError("is from before its first step, and holds no slots.", skippable=True)
        return {i: i for i in range(min(len(shapes), 2)) if variables[i].name in _COUNTERS}
    by_position = next(
        (
            dict(zip(wanted, range(len(shapes)), strict=True))
            for wanted in (range(len(variables)), needed)
            if [tuple(variables[i].shape) for i in wanted] == shapes
        ),
        None,
    )
    other_regions = _MisfitError("is for other regions than those it trains.")
    other_shapes = _MisfitError(
        f"has shapes {shapes}, but it needs {[tuple(v.shape) for v in variables]}.",
        skippable=not has_slices,
    )
    if saved.manifest is None:
        if not np.array_equal(saved.digests, _digests(trained)):
            raise other_regions
        if by_position is None:
            raise other_shapes
        return by_position

    live = Manifest.of(variables, trained, with_values=saved.weights_are_loaded)
    live, known = live.in_terms_of(saved.manifest), set(saved.manifest.parts)
    for position, digest in live.parts:
        if position < 0:
            raise _MisfitError(
                f"has none for {live.weights[-1 - position].path}, which was not trained then.",
                skippable=not (has_slices or digest or by_position),
            )
        if (position, digest) not in known:
            raise other_regions
    kept = {position for position, _ in live.parts}
    if any(position in kept for position, _ in known - set(live.parts)):
        raise other_regions
    in_file = {key: place for place, key in enumerate(saved.manifest.keys)}
    places = {i: in_file[key] for i, key in enumerate(live.keys) if key in in_file}
    unused = in_file.keys() - live.keys
    if (
        not needed.keys() <= places.keys()
        or any(shapes[place] != tuple(variables[i].shape) for i, place in places.items())
        or any(
            (part is None or part[0] in kept) and not f"_{role}".endswith(OPTIONAL)
            for part, role, _ in unused
        )
    ):
        raise other_shapes
    if frozen := sorted(
        {
            saved.manifest.weights[part[0]].path
            for part, _, _ in unused
            if part and part[0] not in kept
        }
    ):
        warnings.warn(
            f"The saved state of {optimizer.name} for {frozen} is not loaded, as they are not "
            "trained now. If they are trained again, their state starts afresh.",
            stacklevel=2,
        )
    return places
