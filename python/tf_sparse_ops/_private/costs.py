"""Reports work that is as large as a whole table or parent, where a part would do."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import math
import warnings
from collections.abc import Iterator

from tf_sparse_ops._private import tf_names
from tf_sparse_ops._private.aliases import AnyVariable
from tf_sparse_ops._private.keras_names import label

LARGE = 2**20  # The number of elements from which such work is worth a warning.


class CostWarning(UserWarning):
    """Each step does work of the size of a large table or parent, though only a part is trained.

    It is given once for each weight and cause, when a step is traced or first run.

    >>> import warnings
    >>> with warnings.catch_warnings():
    ...     warnings.simplefilter("error", tso.CostWarning)  # Raises in place of warning.
    """


@dataclasses.dataclass(frozen=True)
class Cost:
    """Why a step works on all of a weight, and what to do about it."""

    cause: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.cause} {self.remedy}"


_collected: contextvars.ContextVar[dict[str, list[Cost]] | None] = contextvars.ContextVar(
    "collected", default=None
)


@contextlib.contextmanager
def collecting() -> Iterator[dict[str, list[Cost]]]:
    """A scope in which costs of any size are listed by weight, in place of a warning."""
    found: dict[str, list[Cost]] = {}
    token = _collected.set(found)
    try:
        yield found
    finally:
        _collected.reset(token)


def matters(weight: AnyVariable) -> bool:
    """Whether a cost of `weight` would be reported."""
    return _collected.get() is not None or math.prod(weight.shape) >= LARGE


def report(weight: AnyVariable, cost: Cost) -> None:
    """Tells the user of `cost`, if it matters and they have not been told."""
    if (found := _collected.get()) is not None:
        known = found.setdefault(tf_names.unique_id(weight), [])
        known += [cost] * (cost not in known)
    elif matters(weight):
        given = vars(tf_names.copies_of(weight)[0]).setdefault("_tso_costs", set())
        if cost not in given:
            given.add(cost)
            size = " x ".join(map(str, weight.shape))
            message = f"Each step works on all {size} elements of {label(weight)}. {cost}"
            warnings.warn(message, CostWarning, stacklevel=2)
