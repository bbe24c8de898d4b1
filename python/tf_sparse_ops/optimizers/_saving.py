"""Saves optimizer state in `.keras` and `.weights.h5` files, with the regions that it is for."""

from __future__ import annotations

from typing import Any

import numpy as np

from tf_sparse_ops._slice_variable import SliceVariable

_REGIONS = "regions"


def _digests(variables: list[Any]) -> Any:
    digests = [int(v._digest, 16) for v in variables if isinstance(v, SliceVariable)]
    return np.array(digests, np.uint64)


class SavedState:
    """Stores variables by position, as Keras does, plus a digest of each slice's region.

    Keras only warns when it drops state. Here state that does not fit is an error, and state that
    comes before the optimizer is built waits for that.
    """

    def __init__(self) -> None:
        self._waiting: dict[str, Any] | None = None

    def save(self, optimizer: Any, trained: list[Any], store: Any) -> None:
        """Writes the state of `optimizer`, which was built for `trained`."""
        if self._waiting is not None:
            for key, value in self._waiting.items():
                store[key] = value
            return
        for i, variable in enumerate(optimizer.variables):
            store[str(i)] = variable.numpy()
        if len(digests := _digests(trained)):
            store[_REGIONS] = digests

    def load(self, optimizer: Any, trained: list[Any], store: Any) -> None:
        """Undoes `save`. Nothing is assigned unless everything fits."""
        keys, variables = list(store.keys()), optimizer.variables
        count = len(keys) - (_REGIONS in keys)
        if count > len(variables) and not optimizer.built:
            self._waiting = {key: np.array(store[key]) for key in keys}
            return
        self._waiting = None
        # Before its first step an optimizer has only scalars: its counter and its learning rate.
        never_ran = (
            count <= 2
            and count < len(variables)
            and all(store[str(i)].shape == () for i in range(count))
            and not any(np.array(store[key]) for key in keys if key == "0")
        )
        if never_ran:
            variables = variables[:count]
        elif not np.array_equal(store[_REGIONS] if _REGIONS in keys else [], _digests(trained)):
            raise ValueError(
                f"The saved state of {optimizer.name} is for other regions than those it trains. "
                "Make the same slices, or load the weights before compiling."
            )
        saved = [tuple(store[str(i)].shape) for i in range(count)]
        if saved != [tuple(variable.shape) for variable in variables]:
            raise ValueError(
                f"The saved state of {optimizer.name} has shapes {saved}, but it needs "
                f"{[tuple(variable.shape) for variable in variables]}. Use the same optimizer and "
                "options, or load the weights before compiling."
            )
        for i, variable in enumerate(variables):
            variable.assign(store[str(i)])

    def finish(self, optimizer: Any, trained: list[Any]) -> None:
        """Loads what has waited for `optimizer` to be built."""
        if self._waiting is not None:
            self.load(optimizer, trained, self._waiting)
