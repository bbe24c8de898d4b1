"""Keeps `tf.train.Checkpoint`, which restores by position, from giving state to other weights."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import keras

from tf_sparse_ops._private import keras_names, tf_names, trackables
from tf_sparse_ops._private.trackables import SavedObject
from tf_sparse_ops.optimizers._manifest import Manifest, origin_of
from tf_sparse_ops.optimizers._preparation import label

# An edge to an empty node, which leads back to the optimizer. A restore finds no match for it,
# which is how we get to see the saved optimizer before anything is written.
_EDGE = "tso_format_2"


class ChecksRestores(keras.optimizers.Optimizer):
    """An optimizer that refuses a checkpoint which was saved for another list of weights."""

    def _trackable_children(self, save_type: str = "checkpoint", **kwargs: Any) -> dict[str, Any]:
        children = dict(super()._trackable_children(save_type, **kwargs))
        if "_marker" not in vars(self):
            vars(self)["_marker"] = trackables.AutoTrackable()
            self._marker.optimizer = self
        return children | {_EDGE: self._marker} if save_type == "checkpoint" else children

    def _lookup_dependency(self, name: str, *args: Any, **kwargs: Any) -> Any:
        if name != _EDGE:
            return super()._lookup_dependency(name, *args, **kwargs)
        trackables.on_unmatched_edge(self, name, self._on_restore)
        return None

    def _on_restore(self, marker: SavedObject) -> None:
        saved = marker.children["optimizer"]
        if not self.built:
            vars(self)["_awaited_restore"] = saved
            return
        weights = keras_names.OptimizerState(self).weights
        if self._check_weights(saved, saved.matches_outside_optimizers(), weights):
            self._check_fewer_weights()

    def _check_awaited_restore(self, weights: Sequence[Any]) -> bool:
        """Call before state is made for `weights`. If true, call `_check_fewer_weights` after."""
        saved = vars(self).get("_awaited_restore")
        fewer = saved is not None and self._check_weights(saved, saved.matches_so_far(), weights)
        if not fewer:
            vars(self).pop("_awaited_restore", None)
        return fewer

    def _check_weights(
        self, saved: SavedObject, matches: dict[int, Any], weights: Sequence[Any]
    ) -> bool:
        """Raises unless `weights` start the saved list. Returns whether that is longer."""
        listed = saved.children.get("_trainable_variables")
        if listed is None or not listed.children:
            return False
        for i, weight in enumerate(map(origin_of, weights)):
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
        keys = Manifest.of(variables, self._targets(), with_values=False).keys
        owners = [part[0] if part else -1 for part, _, _ in keys]
        if owners != sorted(owners):
            raise self._misfit("has state for weights that are not trained now")
        vars(self).pop("_awaited_restore", None)

    def _misfit(self, problem: str) -> ValueError:
        return ValueError(
            f"The checkpoint of {self.name} {problem}, since other weights were trainable when it "
            "was saved. Make the same ones trainable, or restore the model into one that has no "
            "optimizer."
        )

    def _targets(self) -> list[Any]:
        """The variables and fixed slices that state is kept for."""
        raise NotImplementedError
