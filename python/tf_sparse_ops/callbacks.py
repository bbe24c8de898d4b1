"""Callbacks for `fit` in Keras 3."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import Any

import keras

from tf_sparse_ops._private.aliases import AnyVariable
from tf_sparse_ops._tuning import delta_file
from tf_sparse_ops._tuning.deltas import save_delta
from tf_sparse_ops._tuning.trained import tracking_of

__all__ = ["DeltaCheckpoint"]


class _SavedBy:
    """Acts as `model`, except that both ways to save it call `save`."""

    def __init__(self, model: keras.Model, save: Callable[[str], None]) -> None:
        self._model = model
        self.save = self.save_weights = lambda path, **_: save(path)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)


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
        if (count := self._links_so_far()) and 0 < _number_in_chain(path) <= count:
            raise _breaks_the_chain(path)
        save_delta(super().model, path, slices=self._slices)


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
