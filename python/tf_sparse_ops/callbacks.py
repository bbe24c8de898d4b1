"""Callbacks for `fit` in Keras 3."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import keras

from tf_sparse_ops._backends.workers import Workers
from tf_sparse_ops._private import trainer_names
from tf_sparse_ops._private.aliases import AnyVariable
from tf_sparse_ops._tuning import delta_file
from tf_sparse_ops._tuning.deltas import save_delta
from tf_sparse_ops._tuning.trained import tracking_of
from tf_sparse_ops.distribute import _checkpoints, _folder, save_checkpoint

__all__ = ["BackupAndRestore", "DeltaCheckpoint", "ModelCheckpoint"]


class _SavedBy:
    """Acts as `model`, except that both ways to save it call `save`."""

    def __init__(self, model: keras.Model, save: Callable[[str], None]) -> None:
        self._model = model
        self.save = self.save_weights = lambda path, **_: save(path)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)


class ModelCheckpoint(keras.callbacks.ModelCheckpoint):
    """`keras.callbacks.ModelCheckpoint` for several workers, by `tso.distribute.save_checkpoint`.

    >>> model = keras.Sequential([keras.Input([3]), keras.layers.Dense(2)])
    >>> model.compile(tso.optimizers.Adam(), loss="mse")
    >>> best = tso.callbacks.ModelCheckpoint("best", monitor="loss", save_best_only=True)
    >>> _ = model.fit(np.ones((2, 3)), np.ones((2, 2)), epochs=2, callbacks=[best], verbose=0)
    >>> tso.distribute.load_checkpoint(model, "best")

    Args:
        filepath: The folder of the checkpoint. It may hold fields such as `{epoch}`.
        *args: The other arguments of the Keras class. `save_weights_only` changes nothing.
        **kwargs: The same, by name.
    """

    def __init__(self, filepath: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
        if os.fspath(filepath).endswith((".h5", ".keras")):
            raise ValueError(f"filepath = {filepath!r}, but this callback writes a folder.")
        super().__init__("any.weights.h5", *args, **kwargs)  # Keras would refuse a folder's name.
        self.filepath = os.fspath(filepath)

    @property
    def model(self) -> _SavedBy | None:
        model = super().model
        return None if model is None else _SavedBy(model, functools.partial(save_checkpoint, model))


class BackupAndRestore(keras.callbacks.Callback):
    """Saves a checkpoint after each epoch. When `fit` is started again, it goes on from there.

    It is `keras.callbacks.BackupAndRestore` for several workers, of which any may die at any time.
    The new run may have another number of them.

    >>> model = keras.Sequential([keras.Input([3]), keras.layers.Dense(2)])
    >>> model.compile(tso.optimizers.Adam(), loss="mse")
    >>> backup = tso.callbacks.BackupAndRestore("backup", delete_checkpoint=False)
    >>> data = np.ones((2, 3)), np.ones((2, 2))
    >>> _ = model.fit(*data, epochs=2, callbacks=[backup], verbose=0)
    >>> model.fit(*data, epochs=3, callbacks=[backup], verbose=0).epoch
    [2]

    Args:
        backup_dir: The folder of the checkpoint, which all workers share.
        delete_checkpoint: Whether the checkpoint is removed when training has ended.
    """

    def __init__(
        self, backup_dir: str | os.PathLike[str], *, delete_checkpoint: bool = True
    ) -> None:
        super().__init__()
        if not os.fspath(backup_dir):
            raise ValueError("backup_dir is empty, but it must name a folder.")
        self.backup_dir, self.delete_checkpoint = os.fspath(backup_dir), delete_checkpoint

    @property
    def _workers(self) -> Workers:
        return Workers.of(self.model.distribute_strategy)

    def on_train_begin(self, logs: dict[str, float] | None = None) -> None:
        if any(self._workers.tell(_folder.exists(self.backup_dir))):
            notes = _checkpoints.load(self.model, self.backup_dir)
            trainer_names.start_at_epoch(self.model, notes.get("epochs"))

    def on_epoch_end(self, epoch: int, logs: dict[str, float] | None = None) -> None:
        _checkpoints.save(self.model, self.backup_dir, {"epochs": epoch + 1})

    def on_train_end(self, logs: dict[str, float] | None = None) -> None:
        trainer_names.start_at_epoch(self.model, None)
        if self.delete_checkpoint:
            self._workers.on_chief(lambda: _folder.remove(self.backup_dir))


class DeltaCheckpoint(keras.callbacks.ModelCheckpoint):
    """`keras.callbacks.ModelCheckpoint`, which writes a delta in place of the whole model.

    >>> model = keras.Sequential([keras.Input([3]), keras.layers.Dense(2)])
    >>> slices = tso.select(model, {"kernel": 0})
    >>> model.compile(tso.optimizers.SliceOptimizer("adam", slices, others="freeze"), loss="mse")
    >>> best = tso.callbacks.DeltaCheckpoint("best.h5", monitor="loss", save_best_only=True)
    >>> _ = model.fit(np.ones((2, 3)), np.ones((2, 2)), epochs=2, callbacks=[best], verbose=0)
    >>> [entry.values.size for entry in tso.read_delta("best.h5")]
    [2]

    Args:
        filepath: A path that ends in `.h5`. It may hold fields such as `{epoch}`. If the optimizer
            has `track_changes`, each delta needs those before it, so each must get its own path.
        *args: The other arguments of the Keras class.
        slices: What to save, as for `save_delta`. By default, what the optimizer trains.
        **kwargs: The other arguments of the Keras class, by name.
    """

    def __init__(
        self,
        filepath: str | os.PathLike[str],
        *args: Any,
        slices: Sequence[AnyVariable] | None = None,
        **kwargs: Any,
    ) -> None:
        if not os.fspath(filepath).endswith(".h5"):
            raise ValueError(f"filepath = {filepath!r}, but that of a delta must end in .h5.")
        super().__init__(filepath, *args, **kwargs)
        self._slices = slices

    def set_model(self, model: keras.Model) -> None:
        if not isinstance(model, keras.Model):
            raise TypeError(
                "DeltaCheckpoint is a callback of Keras 3. With tf_keras, call tso.save_delta from "
                "a tf_keras.callbacks.LambdaCallback."
            )
        super().set_model(model)

    @property
    def model(self) -> _SavedBy | None:
        model = super().model
        return None if model is None else _SavedBy(model, self._save)

    def on_train_begin(self, logs: dict[str, float] | None = None) -> None:
        if self._links_so_far() is not None and "{" not in self.filepath:
            raise _breaks_the_chain(self.filepath)
        super().on_train_begin(logs)

    def _links_so_far(self) -> int | None:
        """How many deltas the chain has, if this callback writes one."""
        tracking = tracking_of(super().model) if self._slices is None else []
        return int(tracking[0].chain.numpy()[0]) if tracking else None

    def _save(self, path: str) -> None:
        def check() -> None:
            if count and 0 < _number_in_chain(path) <= count:
                raise _breaks_the_chain(path)

        model, count = super().model, self._links_so_far()
        Workers.of(model.distribute_strategy).together(check)  # Before any of them writes.
        save_delta(model, path, slices=self._slices)


def _number_in_chain(path: str) -> int:
    """0 unless `path` holds a delta of a chain."""
    try:
        return int(delta_file.read(path).attributes.get("number", 0))
    except (FileNotFoundError, ValueError):
        return 0


def _breaks_the_chain(path: str) -> ValueError:
    return ValueError(
        f"With track_changes each delta needs those before it, so {path} must not be overwritten. "
        'Put "{epoch}" in the path, and "{batch}" too if save_freq is a number. To go on in a '
        "second fit, pass initial_epoch."
    )
