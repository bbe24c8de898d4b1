"""Saves and loads an optimizer's state in `.keras` and `.weights.h5` files."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import posixpath
import warnings
from collections.abc import Callable, Iterator, Sequence

import keras
import numpy as np

from tf_sparse_ops._backends.dtypes import is_trainable
from tf_sparse_ops._private import keras_names
from tf_sparse_ops._private.aliases import AnyVariable, Optimizer
from tf_sparse_ops._private.keras_names import Store
from tf_sparse_ops._variables.core import SliceCore
from tf_sparse_ops._variables.pairing import pair
from tf_sparse_ops.optimizers._saving.manifest import OPTIONAL, Manifest, describe
from tf_sparse_ops.optimizers._saving.resizing import resized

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
    """An optimizer's entry in a file. Format 1 and stock Keras write no manifest.

    Each of `values` is a function, so that only one of them need be in memory at a time.
    """

    values: list[Callable[[], np.ndarray]]
    digests: np.ndarray
    manifest: Manifest | None
    weights_are_loaded: bool

    @staticmethod
    def of(optimizer: Optimizer) -> _Saved:
        variables, trained = optimizer.variables, optimizer._targets
        manifest = Manifest.of(variables, trained, with_values=True)
        return _Saved([v.numpy for v in variables], _digests(trained), manifest, True)

    @staticmethod
    def read(store: Store) -> _Saved:
        keys, path, manifest = list(store.keys()), keras_names.entry_path(store), None
        count = len(keys) - (_REGIONS in keys)
        values = [functools.partial(_read, store, str(i)) for i in range(count)]
        digests = np.asarray(store[_REGIONS] if _REGIONS in keys else [], np.uint64)
        if path is not None:
            if "json" in list(store.get(posixpath.join(path, _MANIFEST)).keys()):
                manifest = Manifest.from_array(np.asarray(store["json"]))
            store.get(path)
        # Keras loads a model's attributes in alphabetical order: `layers`, and then `optimizer`.
        return _Saved(list(values), digests, manifest, "optimizer" in (path or "").split("/"))

    def write(self, store: Store) -> None:
        for i, value in enumerate(self.values):
            store[str(i)] = value()
        if len(self.digests):
            store[_REGIONS] = self.digests
        # It has an entry of its own, so that a stock optimizer can load the rest.
        if self.manifest is not None and (path := keras_names.entry_path(store)) is not None:
            store.make(posixpath.join(path, _MANIFEST))["json"] = self.manifest.to_array()

    def in_memory(self) -> _Saved:
        """The same, for when the file is closed and all weights are loaded."""
        values = [functools.partial(np.asarray, value()) for value in self.values]
        return _Saved(list(values), self.digests, self.manifest, True)

    @functools.cached_property
    def shapes(self) -> list[tuple[int, ...]]:
        return (self.manifest and self.manifest.shapes) or [value().shape for value in self.values]

    @property
    def is_untrained(self) -> bool:
        """Whether it was saved before its optimizer was built."""
        if self.manifest is not None:
            return not self.manifest.weights
        return self.shapes in ([()], [(), ()]) and not self.values[0]() and not len(self.digests)


def _read(store: Store, name: str) -> np.ndarray:
    return np.asarray(store[name])


def _digests(variables: Sequence[AnyVariable]) -> np.ndarray:
    digests = [int(v._digest, 16) for v in variables if isinstance(v, SliceCore) and v._digest]
    return np.array(digests, np.uint64)


@dataclasses.dataclass
class _Early:
    """A counter or a learning rate. It is loaded before `build`, so that later changes stay."""

    variable: keras.Variable
    place: int
    before: np.ndarray
    loaded: np.ndarray


class SavedState:
    """Loads all of an optimizer's state or none, each slot for the weight that it was saved for.

    State that comes before the optimizer is built waits for that. State that does not fit is an
    error where slices are involved, or where Keras would give it to other weights. Otherwise it is
    skipped with a warning, as in Keras, so that a model still loads after a layer has grown.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._waiting: _Saved | None = None
        self._early: list[_Early] = []
        self._will_be_skipped = False

    @property
    def is_waiting(self) -> bool:
        """Whether there is state that `build` is expected to load."""
        return self._waiting is not None and not self._will_be_skipped

    def save(self, store: Store) -> None:
        """Writes the state."""
        if self._waiting is None:
            _Saved.of(self._optimizer).write(store)
            return
        values = list(self._waiting.values)
        for early in self._early:
            values[early.place] = early.variable.numpy
        dataclasses.replace(self._waiting, values=values).write(store)

    @contextlib.contextmanager
    def loading(self, store: Store, model: keras.Model | None) -> Iterator[None]:
        """Undoes `save`. Unless the optimizer is built by the end, the state waits in memory."""
        saved = _Saved.read(store)
        if model is not None and saved.manifest is not None and saved.weights_are_loaded:
            saved.manifest, saved.values = resized(
                saved.manifest, saved.values, store, model.weights
            )
        self._waiting, self._early, self._will_be_skipped = None, [], False
        (self._load if self._optimizer.built else self._wait)(saved)
        try:
            yield
        finally:
            self._waiting = self._waiting and self._waiting.in_memory()

    def _wait(self, saved: _Saved) -> None:
        variables, known = self._optimizer.variables, {id(one.variable): one for one in self._early}
        self._waiting, self._early = None if saved.is_untrained else saved, []
        for i, place in _early_places(variables, saved).items():
            variable, value = variables[i], saved.values[place]()
            early = known.get(id(variable)) or _Early(variable, place, variable.numpy(), value)
            self._early.append(dataclasses.replace(early, place=place))
            variable.assign(value)

    def find_weights(self, model: keras.Model, *, is_alone: bool) -> list[AnyVariable]:
        """The weights of `model` that the waiting state is for, if all of them can be found.

        `is_alone` tells that no other optimizer trains the model.
        """
        saved = self._waiting
        assert saved is not None
        if saved.manifest is None and not is_alone:
            return []
        self._will_be_skipped = not len(saved.digests)  # Unless it turns out to fit these.
        if saved.manifest is None:
            return list(model.trainable_weights)
        for weights in (
            model.trainable_weights,
            [w for w in model.weights if is_trainable(w.dtype)],
        ):
            live = [describe(weight, with_values=saved.weights_are_loaded) for weight in weights]
            pairs = pair(saved.manifest.weights, live)
            if len(pairs) == len(saved.manifest.weights):
                return [weights[pairs[i]] for i in sorted(pairs)]
        return []

    def finish(self, *, is_guess: bool) -> None:
        """Loads what has waited for the optimizer to be built. After a wrong guess, it waits on."""
        if self._waiting is not None:
            if is_guess:
                _places(self._optimizer, self._waiting)
            self._load(self._waiting)

    def take_back(self) -> None:
        """Undoes `finish` and the optimizer's `build`."""
        saved, self._will_be_skipped = _Saved.of(self._optimizer).in_memory(), False
        self._optimizer._unbuild()
        self._wait(saved)

    def _load(self, saved: _Saved) -> None:
        optimizer, variables, self._waiting = self._optimizer, self._optimizer.variables, None
        try:
            places, saved_paths = _places(optimizer, saved)
        except _MisfitError as error:
            for early in self._early:
                if np.array_equal(early.variable.numpy(), early.loaded):
                    early.variable.assign(early.before)
            problem = f"The saved state of {optimizer.name} {error}"
            if not error.skippable:
                raise ValueError(
                    f"{problem} Use the same slices, trainable weights and optimizer, or "
                    f"{_WITHOUT_STATE}"
                ) from None
            outcome = "keeps its state" if variables[0].numpy() else "starts afresh"
            warnings.warn(f"{problem} None of it is loaded, and it {outcome}.", stacklevel=2)
            return
        loaded = {id(early.variable) for early in self._early}
        for i, place in places.items():
            if id(variables[i]) not in loaded:
                variables[i].assign(saved.values[place]())
        if len(places) < len(variables):
            optimizer._restored()
        optimizer._renamed(saved_paths)


def _early_places(variables: Sequence[keras.Variable], saved: _Saved) -> dict[int, int]:
    """Where the file has the variables of an optimizer that is not built."""
    if saved.manifest is None:
        fits = saved.shapes[: len(variables)] == [()] * len(variables)
        return {i: i for i in range(len(variables) * fits)}
    return Manifest.of(variables, [], with_values=False).places_in(saved.manifest)


def _places(optimizer: Optimizer, saved: _Saved) -> tuple[dict[int, int], dict[str, str]]:
    """Where the file has each variable of a built optimizer, and its path for each live one."""
    variables, trained, has_slices = (
        optimizer.variables,
        optimizer._targets,
        bool(len(saved.digests)),
    )
    needed = {i: v for i, v in enumerate(variables) if not v.name.endswith(OPTIONAL)}
    shapes = saved.shapes
    if saved.is_untrained:
        if variables[0].numpy():
            raise _MisfitError("is from before its first step, and holds no slots.", skippable=True)
        return {i: i for i in range(min(len(shapes), 2)) if variables[i].name in _COUNTERS}, {}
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
        return by_position, {}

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
    places, unused = live.places_in(saved.manifest), set(saved.manifest.labels) - set(live.labels)
    if (
        not needed.keys() <= places.keys()
        or any(shapes[place] != tuple(variables[i].shape) for i, place in places.items())
        or any(
            (part is None or part[0] in kept) and not f"_{role}".endswith(OPTIONAL)
            for part, role, _ in unused
        )
    ):
        raise other_shapes
    dropped = {part[0] for part, _, _ in unused if part} - kept
    if frozen := sorted(saved.manifest.weights[position].path for position in dropped):
        warnings.warn(
            f"The saved state of {optimizer.name} for {frozen} is not loaded, as they are not "
            "trained now. If they are trained again, their state starts afresh.",
            stacklevel=2,
        )
    positions = dict.fromkeys(position for position, _ in live.parts)  # One for each live weight.
    weights = zip(live.weights, positions, strict=True)
    return places, {weight.path: saved.manifest.weights[i].path for weight, i in weights}
