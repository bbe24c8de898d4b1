"""The base of the optimizers whose saved state never goes to another weight than its own."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_sparse_ops._backends.views import Ids
from tf_sparse_ops._private import keras_names, patches, tf_names, trackables
from tf_sparse_ops._private.aliases import AnyVariable
from tf_sparse_ops._private.keras_names import COUNTER_EDGE, STATE_EDGE, WEIGHTS_EDGE, Store, label
from tf_sparse_ops._private.trackables import SavedObject
from tf_sparse_ops._variables import pending, replicas
from tf_sparse_ops._variables.core import weight_of
from tf_sparse_ops.optimizers._features.accumulation import ROW_LIST
from tf_sparse_ops.optimizers._nesting import innermost
from tf_sparse_ops.optimizers._saving.files import SavedState
from tf_sparse_ops.optimizers._saving.manifest import Manifest
from tf_sparse_ops.optimizers._saving.migration import Migration
from tf_sparse_ops.optimizers._step.uneven_batches import by_batch_size

# We want to see the saved optimizer before a restore writes anything. TensorFlow shows it to us
# only for an edge that the live object lacks, so we tell it that two edges are missing:
# - this one, which leads to an empty node and from there back to the optimizer;
# - that of the counter, for format 1 and stock checkpoints. The counter is still restored, because
#   the optimizer's list of variables reaches it too.
_EDGE = "tso_format_2"


@dataclasses.dataclass
class _Records:
    """What neither Keras nor TensorFlow should track.

    Attributes:
        weights: What `build` was given.
        is_guess: Whether a load has built the optimizer, and nobody has named its weights since.
        marker: The node at the end of `_EDGE`.
        awaited: The optimizer in a checkpoint that was restored before this one was built.
        migration: What that checkpoint, or the last, has left to do.
        on_restore: Goes on with a restore when that gives the optimizer its counter.
        files: Loads and saves the state in Keras files.
        load_of_state: The load of a Keras file that last brought state.
        built_here: The optimizers that its `build` has built, and how many variables each had.
    """

    files: SavedState
    weights: Sequence[AnyVariable] = ()
    is_guess: bool = False
    marker: trackables.AutoTrackable = dataclasses.field(default_factory=trackables.AutoTrackable)
    awaited: SavedObject | None = None
    migration: Migration | None = None
    on_restore: pending.Work | None = None
    load_of_state: keras_names.Load | None = None
    built_here: Sequence[tuple[keras.optimizers.Optimizer, int]] = ()


class KeepsState(keras.optimizers.Optimizer, trackables.FindsItsState):
    """An optimizer that knows which weight each part of its saved state is for.

    In a Keras file, state finds its weight. A checkpoint goes by position, so it is refused if it
    was saved for another list of weights.

    A load builds the optimizer for the weights that the state is for, so that any call finds it.
    If the first step then comes with other weights, it is built again, and the state goes to those.
    Only where the weights cannot be found, as in a pickle, does state wait for `build`.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        keras_names.check_backend()
        super().__init__(*args, **kwargs)
        keras_names.check_edges(self)
        self._records = _Records(SavedState(self))
        self._records.marker.optimizer = self

    # A subclass has these.

    @property
    def _targets(self) -> Sequence[AnyVariable]:
        """The variables and fixed slices that state is kept for."""
        raise NotImplementedError

    def _listed(self, variables: Sequence[AnyVariable]) -> Sequence[AnyVariable]:
        """The variables that a checkpoint lists for an optimizer that is built for `variables`."""
        raise NotImplementedError

    def _build(self, variables: list[AnyVariable]) -> None:
        """Makes the state."""
        raise NotImplementedError

    def _unbuild(self) -> None:
        """Undoes `_build`, or as much of it as has been done."""
        raise NotImplementedError

    def _reset(self, variable: AnyVariable, rows: Ids) -> None:
        """Gives some rows fresh state. Ids that are out of range stand for nothing."""
        raise NotImplementedError

    def _start(self) -> None:
        """Called once the state is made, and any that waited is loaded."""

    def _restored(self) -> None:
        """Called after a load of state that lacks some variables, as a stock optimizer's does."""

    def _renamed(self, saved_paths: Mapping[str, str]) -> None:
        """Called after a load from a Keras file, with the path that it has for each live one."""

    def _weights_for(
        self, saved: list[AnyVariable], trainable: list[AnyVariable]
    ) -> list[AnyVariable]:
        """What to build for, in a model where the state of a file is for the weights `saved`."""
        return saved

    def build(self, variables: Sequence[AnyVariable]) -> None:
        """Creates the state for `variables`."""
        records, variables = self._records, keras_names.weights_to_build_for(variables)
        if records.is_guess and _identities(variables) != _identities(records.weights):
            self._unload()
        records.is_guess = False
        if not self.built:
            self._build_and_load(variables)

    def _build_and_load(self, variables: Sequence[AnyVariable], *, is_guess: bool = False) -> None:
        records, saved = self._records, self._records.awaited
        records.weights = list(variables)
        fewer = saved is not None and self._check_weights(saved, saved.matches_so_far())
        if records.migration is not None:
            records.migration.find_changes()
        try:
            self._build(list(variables))
            if fewer:
                self._check_fewer_weights()
            with tf_names.creation_scope():
                self._migrate()
                records.files.finish(is_guess=is_guess)
                self._start()
        except BaseException:  # Such as an interrupt. Half of the state would be of no use.
            self._unbuild()
            raise
        records.awaited, records.is_guess = None, is_guess

    def _migrate(self) -> None:
        if self._records.migration is not None:
            self._records.migration.finish(self)
            self._records.migration = None

    def _guess(self, variables: Sequence[AnyVariable]) -> None:
        """Builds for the weights that loaded state is for. State that does not fit waits on."""
        with (
            replicas.scope_of(keras_names.OptimizerState(self).calls),
            keras.name_scope(self.name, caller=self),
            contextlib.suppress(ValueError),
        ):
            self._build_and_load(variables, is_guess=True)

    def _unload(self) -> None:
        """If a load has built the optimizer, undoes that, and lets the state wait for `build`."""
        if self._records.is_guess:
            self._records.is_guess = False
            with tf_names.creation_scope():
                self._records.files.take_back()

    def _check_loaded(self, action: str, variables: Sequence[AnyVariable] | None = None) -> None:
        """If loaded state waits for its weights, builds for `variables`, or raises without them."""
        is_waiting = self._records.files.is_waiting
        if (saved := self._records.awaited) is not None and not self.built:
            self._guess_from(saved)  # A model may have made its weights since the restore.
            is_waiting = not self.built and bool(_listed_in(saved))
        if is_waiting:
            if variables is None:
                raise _not_loaded(self.name, action)
            self.build(variables)

    def scale_loss(self, loss: tf.Tensor) -> tf.Tensor:
        """Multiplies by any loss scale, and under `fit` by this worker's part of the batch."""
        return super().scale_loss(by_batch_size(loss))

    def exclude_from_weight_decay(self, var_list: Any = None, var_names: Any = None) -> None:
        """Excludes variables, with their slices, from weight decay. Call it before `build`."""
        self._unload()
        super().exclude_from_weight_decay(var_list, var_names)

    # Keras files.

    def save_own_variables(self, store: Store) -> None:
        """Writes the optimizer's state to a Keras file."""
        if self._records.awaited is not None:
            self._check_loaded("be saved")
        self._records.files.save(store)

    def load_own_variables(self, store: Store) -> None:
        """Reads the optimizer's state from a Keras file, or raises if it does not fit."""
        records, load = self._records, keras_names.load_under_way()
        if records.is_guess:
            records.is_guess = False
            self._unbuild()
        records.awaited = records.migration = None
        model = load.model if load else None
        for one in innermost(self):
            if isinstance(one, KeepsState):
                one._records.load_of_state = load
        with records.files.loading(store, model):
            if model is not None and records.files.is_waiting:
                is_alone = innermost(self) == innermost(getattr(model, "optimizer", self))
                if found := records.files.find_weights(model, is_alone=is_alone):
                    self._guess(self._weights_for(found, model.trainable_weights))

    def _is_loaded_with(self, weight: AnyVariable, *, from_checkpoint: bool) -> bool:
        """Whether the file that is giving `weight` a value holds the optimizer's state too."""
        if from_checkpoint:
            return not trackables.restored_without(weight, keras_names.OptimizerState(self).calls)
        load = self._records.load_of_state
        return load is not None and load.is_under_way()

    # Object checkpoints.

    def _trackable_children(self, save_type: str = "checkpoint", **kwargs: Any) -> dict[str, Any]:
        children = dict(super()._trackable_children(save_type, **kwargs))
        if save_type == "checkpoint":
            children[_EDGE] = self._records.marker
            if self._records.files.is_waiting:
                error = _not_loaded(self.name, "go into a checkpoint")
                children["waiting_state"] = trackables.Unsavable(error)
        return children

    def _lookup_dependency(self, name: str, *args: Any, **kwargs: Any) -> Any:
        if name not in (_EDGE, COUNTER_EDGE):
            return super()._lookup_dependency(name, *args, **kwargs)
        patches.on_unmatched_edge(self, name, lambda end: self._on_restore(end.owner(name)))
        return None

    def _on_restore(self, saved: SavedObject) -> None:
        records = self._records
        if records.on_restore is not None and records.on_restore.owner == saved:
            return  # The other edge has told of it.
        migration = Migration.prepare(saved)
        if self.built and self._check_weights(saved, saved.matches_ahead()):
            self._check_fewer_weights()
        migration.check(self)
        records.files, records.migration = SavedState(self), migration
        if not self.built:
            records.awaited = saved
        records.on_restore = pending.Work(owner=saved, after_restore=self._after_restore)
        records.on_restore.attach(keras_names.OptimizerState(self).calls)

    def _after_restore(self) -> None:
        """By now the restore has matched all objects, though it may not have written them all."""
        records = self._records
        records.on_restore = None
        if self.built:
            with tf_names.creation_scope():
                self._migrate()
        elif records.awaited is not None:
            self._guess_from(records.awaited)

    def _guess_from(self, saved: SavedObject) -> None:
        matches = saved.matches_so_far()
        found = [matches[one.number] for one in _listed_in(saved) if one.number in matches]
        # A moving set on another axis than the first has lists of another length.
        lengths = [v.shape[0] for v in saved.list_at(STATE_EDGE) if v.name.endswith(ROW_LIST)]
        if (
            found
            and len(found) == len(_listed_in(saved))
            and lengths in ([], [max((*weight.shape, 1)[0], 1) for weight in found])
        ):
            self._guess(found)

    def _check_weights(self, saved: SavedObject, matches: dict[int, Any]) -> bool:
        """Raises unless our weights start the saved list. Returns whether that is longer."""
        listed, weights = _listed_in(saved), self._listed(self._records.weights)
        for i, weight in enumerate(map(weight_of, weights if listed else ())):
            if i >= len(listed):
                raise self._misfit(f"has no state for {label(weight)}")
            theirs = listed[i]
            while "parent" in theirs.children:
                theirs = theirs.children["parent"]
            match = matches.get(theirs.number, weight)
            if tf_names.unique_id(match) != tf_names.unique_id(weight):
                raise self._misfit(f"would give the state of {label(match)} to {label(weight)}")
        return len(listed) > len(weights)

    def _check_fewer_weights(self) -> None:
        """State is still in its place after the last weights were frozen, if it comes by weight."""
        labels = Manifest.of(self.variables, self._targets, with_values=False).labels
        owners = [part[0] if part else -1 for part, _, _ in labels]
        if owners != sorted(owners):
            raise self._misfit("has state for weights that are not trained now")

    def _misfit(self, problem: str) -> ValueError:
        return ValueError(
            f"The checkpoint of {self.name} {problem}, since other weights were trainable when it "
            "was saved. Make the same ones trainable, or restore the model into one that has no "
            "optimizer. If they are the same, build the model before you restore it: otherwise "
            "Keras may make a weight twice."
        )


def _not_loaded(name: str, action: str) -> ValueError:
    return ValueError(
        f"{name} cannot {action} yet: it has been given saved state, but does not know the "
        "variables that this is for. Call its build(variables) first."
    )


def _listed_in(saved: SavedObject) -> list[SavedObject]:
    """The variables that a saved optimizer was built for."""
    return saved.list_at(WEIGHTS_EDGE)


def _identities(variables: Sequence[AnyVariable]) -> list[int]:
    return [id(tf_names.stored(variable)) for variable in variables]
