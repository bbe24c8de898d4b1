"""Saves optimizer state in `.keras` and `.weights.h5` files, with the regions that it is for."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np

from tf_sparse_ops._slice_variable import SliceVariable

_REGIONS = "regions"
_WITHOUT_STATE = "load the weights alone: before compiling, or with compile=False."


def _digests(variables: list[Any]) -> Any:
    digests = [int(v._digest, 16) for v in variables if isinstance(v, SliceVariable)]
    return np.array(digests, np.uint64)


class SavedState:
    """Stores variables by position, as Keras does, plus a digest of each slice's region.

    State that comes before the optimizer is built waits for that. State that does not fit is an
    error where slices are involved. Otherwise it is skipped with a warning, as in Keras, so that a
    model still loads after a layer was frozen or grown.
    """

    def __init__(self) -> None:
        self._waiting: dict[str, Any] = {}
        self._early = 0  # How many variables were loaded before the others came to wait.

    def save(self, optimizer: Any, trained: list[Any], store: Any) -> None:
        """Writes the state of `optimizer`, which was built for `trained`."""
        state = self._waiting | {str(i): v.numpy() for i, v in enumerate(optimizer.variables)}
        if len(digests := _digests(trained)):
            state[_REGIONS] = digests
        for key, value in state.items():
            store[key] = value

    def load(self, optimizer: Any, trained: list[Any], store: Any, skip: int = 0) -> None:
        """Undoes `save`, but for the first `skip` variables."""
        keys, variables, self._waiting = list(store.keys()), optimizer.variables, {}
        saved = [tuple(store[str(i)].shape) for i in range(len(keys) - (_REGIONS in keys))]
        needed = [tuple(variable.shape) for variable in variables]
        digests = _digests(trained)
        if not optimizer.built and saved[: len(needed)] == needed:
            # The counter and the learning rate are loaded now, so that later changes to them stay.
            self._waiting = {key: np.array(store[key]) for key in keys}
            self._early = len(variables)
        elif saved in ([()], [(), ()]) and not np.array(store["0"]):
            variables = variables[: len(saved)]  # Saved before its first step.
        elif optimizer.built and not np.array_equal(
            store[_REGIONS] if _REGIONS in keys else [], digests
        ):
            raise ValueError(
                f"The saved state of {optimizer.name} is for other regions than those it trains. "
                f"Make the same slices, or {_WITHOUT_STATE}"
            )
        elif saved != needed:
            problem = (
                f"The saved state of {optimizer.name} has shapes {saved}, but it needs {needed}."
            )
            if _REGIONS in keys:
                raise ValueError(
                    f"{problem} Use the same optimizer and options, or {_WITHOUT_STATE}"
                )
            warnings.warn(f"{problem} It starts afresh.", stacklevel=2)
            if skip:  # Bias correction must not take empty slots for old ones.
                variables[0].assign(0)
            return
        for i, variable in list(enumerate(variables))[skip:]:
            variable.assign(store[str(i)])

    def finish(self, optimizer: Any, trained: list[Any]) -> None:
        """Loads what has waited for `optimizer` to be built."""
        if self._waiting:
            self.load(optimizer, trained, self._waiting, self._early)
