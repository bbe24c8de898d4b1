"""What the optimizers that wrap another one share."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Iterator
from typing import Any

import keras

from tf_sparse_ops._private import versions
from tf_sparse_ops.optimizers._saving.continuing import Continues


@functools.cache
def _options(cls: type) -> frozenset[str]:
    """The names of the arguments that an optimizer of class `cls` takes."""
    names = {
        name
        for base in cls.__mro__
        if "__init__" in vars(base) and base.__module__.partition(".")[0] != "builtins"
        for name in inspect.signature(base.__init__).parameters  # type: ignore[misc]
    }
    names |= set(getattr(cls, "_OPTIONS", ()))
    return frozenset(names - {"self", "args", "kwargs", "name", "learning_rate", "inner", "slices"})


class Wrapper(keras.optimizers.Optimizer, Continues):
    """An optimizer whose options, such as `clipnorm` or `beta_1`, are its inner optimizer's."""

    inner_optimizer: keras.optimizers.Optimizer

    def _holder_of(self, name: str) -> keras.optimizers.Optimizer | None:
        """The innermost optimizer, if `name` is one of its options."""
        inner = vars(self).get("inner_optimizer")
        if isinstance(inner, Wrapper):
            return inner._holder_of(name)
        return inner if inner is not None and name in _options(inner.__class__) else None

    def __getattr__(self, name: str) -> Any:
        if name == "optimizers" and "inner_optimizer" in vars(self):
            return self.inner_optimizer.optimizers  # Callbacks know a MultiOptimizer by this.
        if (holder := self._holder_of(name)) is None:
            return super().__getattribute__(name)
        return getattr(holder, name)

    def __setattr__(self, name: str, value: Any) -> None:
        holder = self._holder_of(name)
        if holder is None:
            super().__setattr__(name, value)
            if name == "inner_optimizer":  # Keras's constructor has set defaults, which would hide.
                for option in _options(keras.optimizers.Optimizer):
                    self.__dict__.pop(option, None)
        elif versions.is_multi_optimizer(holder) and name != "loss_scale_factor":
            raise AttributeError(
                f"A {type(holder).__name__} would ignore {name}. Set it on each of its optimizers."
            )
        else:
            setattr(holder, name, value)

    @contextlib.contextmanager
    def _without_state(self) -> Iterator[None]:
        """A scope in which Keras's `build` makes no averages or sums for the wrapper itself."""
        self.__dict__.update(use_ema=False, gradient_accumulation_steps=None)
        try:
            yield
        finally:
            del vars(self)["use_ema"], vars(self)["gradient_accumulation_steps"]
