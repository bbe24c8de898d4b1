"""Lets a checkpoint of format 1 or 2 restore where the variables of today's optimizers differ."""

from __future__ import annotations

import dataclasses

import numpy as np

from tf_sparse_ops._private.aliases import Optimizer
from tf_sparse_ops._private.keras_names import STATE_EDGE
from tf_sparse_ops._private.trackables import SavedObject
from tf_sparse_ops.optimizers._features.changes import STAMPS


@dataclasses.dataclass
class Migration:
    """The values that a restore cannot write itself, by their place among the inner variables."""

    narrow_slots: dict[int, np.ndarray]

    @staticmethod
    def prepare(saved: SavedObject) -> Migration:
        """Keeps the restore of the optimizer `saved` away from what it would fail on."""
        for variable in saved.list_at(STATE_EDGE):
            if variable.name.endswith(STAMPS):  # The next delta holds the weight whole instead.
                variable.skip()
        # Inside a SliceOptimizer, a stock optimizer had 16-bit slots for a 16-bit slice.
        inner = saved.children.get("inner_optimizer")
        narrow = {}
        for place, variable in enumerate(inner.list_at(STATE_EDGE) if inner else []):
            if variable.name and variable.dtype.is_floating and variable.dtype.size == 2:
                narrow[place] = variable.read()
                variable.skip()
        return Migration(narrow)

    def finish(self, optimizer: Optimizer) -> None:
        """Writes those values, once `optimizer` is built."""
        for place, values in self.narrow_slots.items():
            optimizer.variables[place].assign(values.astype(np.float32))
        self.narrow_slots = {}
