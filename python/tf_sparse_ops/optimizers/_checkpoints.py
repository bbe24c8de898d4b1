"""The base of the optimizers whose saved state never goes to another weight than its own."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import keras

from tf_sparse_ops._private import keras_names, patches, tf_names, trackables
from tf_sparse_ops._private.aliases import AnyVariable
from tf_sparse_ops._private.keras_names import Store, label
from tf_sparse_ops._private.trackables import SavedObject
from tf_sparse_ops._variables.core import weight_of
from tf_sparse_ops.optimizers._manifest import Manifest
from tf_sparse_ops.optimizers._saving import SavedState

# An edge to an empty node, which leads back to the optimizer. A restore finds no match for it,
# which is how we get to see the saved optimizer before anything is written.
_EDGE = "tso_format_2"


@dataclasses.dataclass
class _Records:
    """What neither Keras nor TensorFlow should track.

    Attributes:
        weights: The variables that a checkpoint lists for the optimizer.
        targets: The variables and fixed slices that state is kept for.
        marker: The node at the end of `_EDGE`.
        awaited: The optimizer in a checkpoint that was restored before this one was built.
        files: Loads and saves the state in Keras files.
    """

    weights: Sequence[AnyVariable] = ()
    targets: Sequence[AnyVariable] = ()
    marker: trackables.AutoTrackable = dataclasses.field(default_factory=trackables.AutoTrackable)
    awaited: SavedObject | None = None
    files: SavedState = dataclasses.field(default_factory=SavedState)


class KeepsState(keras.optimizers.Optimizer):
    """An optimizer that knows which weight each part of its saved state is for.

    In a Keras file, state finds its weight. A checkpoint goes by position, so it is refused if it
    was saved for another list of weights.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        keras_names.check_backend()
        super().__init__(*args, **kwargs)
        self._records = _Records()
        self._records.marker.optimizer = self

    @contextlib.contextmanager
    def _making_state(
        self, weights: Sequence[AnyVariable], targets: Sequence[AnyVariable]
    ) -> Iterator[None]:
        """The scope in which a subclass makes its slots. See `_Records` for the arguments."""
        records, saved = self._records, self._records.awaited
        records.weights, records.targets = weights, targets
        fewer = saved is not None and self._check_weights(saved, saved.matches_so_far(), weights)
        yield
        if fewer:
            self._check_fewer_weights()
        records.awaited = None

    def _load_waiting_state(self) -> None:
        """Loads what a Keras file brought before the optimizer was built."""
        with tf_names.creation_scope():
            self._records.files.finish(self, self._records.targets, self._complete_stock_state)

    def _complete_stock_state(self) -> None:
        """Called after a load of a stock optimizer's state, which lacks some variables of ours."""

    def save_own_variables(self, store: Store) -> None:
        """Writes the optimizer's state to a Keras file."""
        self._records.files.save(self, self._records.targets if self.built else (), store)

    def load_own_variables(self, store: Store) -> None:
        """Reads the optimizer's state from a Keras file, or raises if it does not fit."""
        self._records.files.load(self, self._records.targets, store, self._complete_stock_state)

    def _trackable_children(self, save_type: str = "checkpoint", **kwargs: Any) -> dict[str, Any]:
        children = dict(super()._trackable_children(save_type, **kwargs))
        return children | {_EDGE: self._records.marker} if save_type == "checkpoint" else children

    def _lookup_dependency(self, name: str, *args: Any, **kwargs: Any) -> Any:
        if name != _EDGE:
            return super()._lookup_dependency(name, *args, **kwargs)
        patches.on_unmatched_edge(self, name, self._on_restore)
        return None

    def _on_restore(self, marker: SavedObject) -> None:
        saved = marker.children["optimizer"]
        if not self.built:
            self._records.awaited = saved
        elif self._check_weights(saved, saved.matches_outside_optimizers(), self._records.weights):
            self._check_fewer_weights()

    def _check_weights(
        self, saved: SavedObject, matches: dict[int, Any], weights: Sequence[AnyVariable]
    ) -> bool:
        """Raises unless `weights` start the saved list. Returns whether that is longer."""
        listed = saved.children.get("_trainable_variables")
        if listed is None or not listed.children:
            return False
        for i, weight in enumerate(map(weight_of, weights)):
            theirs = listed.children.get(str(i))
            while theirs is not None and "parent" in theirs.children:
                theirs = theirs.children["parent"]
            if theirs is None:
                raise self._misfit(f"has no state for {label(weight)}")
            match = matches.get(theirs.number, weight)
            if tf_names.unique_id(match) != tf_names.unique_id(weight):
                raise self._misfit(f"would give the state of {label(match)} to {label(weight)}")
        return len(listed.children) > len(weights)

    def _check_fewer_weights(self) -> None:
        """State is still in its place after the last weights were frozen, if it comes by weight."""
        variables = self.variables
        keys = Manifest.of(variables, self._records.targets, with_values=False).keys
        owners = [part[0] if part else -1 for part, _, _ in keys]
        if owners != sorted(owners):
            raise self._misfit("has state for weights that are not trained now")

    def _misfit(self, problem: str) -> ValueError:
        return ValueError(
            f"The checkpoint of {self.name} {problem}, since other weights were trainable when it "
            "was saved. Make the same ones trainable, or restore the model into one that has no "
            "optimizer."
        )
