"""Lets a checkpoint restore where its variables differ from the optimizer's.

They do so in formats 1 and 2, and for a table that is restored into another capacity.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

import numpy as np

from tf_sparse_ops._private.aliases import Optimizer
from tf_sparse_ops._private.keras_names import STATE_EDGE, WEIGHTS_EDGE
from tf_sparse_ops._private.trackables import Adapts, SavedObject
from tf_sparse_ops._tables.resizing import Resizing
from tf_sparse_ops._tables.table import keys_of
from tf_sparse_ops.optimizers._features.changes import STAMPS
from tf_sparse_ops.optimizers._saving.manifest import OPTIONAL, Manifest


@dataclasses.dataclass
class Migration:
    """The values that a restore cannot write itself.

    Attributes:
        narrow_slots: 16-bit slots, by their place among the inner optimizer's variables.
        resizings: Where the rows go of each table that gets another capacity, by its place among
            the optimizer's weights.
        values: If there are such tables, all variables but the counter, by their place.
    """

    narrow_slots: dict[int, np.ndarray]
    resizings: dict[int, Resizing] = dataclasses.field(default_factory=dict)
    values: dict[int, np.ndarray] = dataclasses.field(default_factory=dict)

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
                narrow[place] = variable.take()
        migration = Migration(narrow)
        if any(weight.name.endswith("embeddings") for weight in saved.list_at(WEIGHTS_EDGE)):
            for number, live in saved.matches_outside_optimizers().items():
                if isinstance(live, Adapts):  # It refuses before anything is written, or builds.
                    live._adapt_to(dataclasses.replace(saved, number=number))
            # A second walk finds the weights of the layers that have just been built.
            migration.find_resizings(saved, saved.matches_outside_optimizers())
        return migration

    def find_resizings(self, saved: SavedObject, ahead: Mapping[int, object]) -> None:
        """Is called again before a later `build`, since the restore may reach more tables by then.

        It takes all of the state, so that what `finish` makes anew is not overwritten afterwards.
        """
        self.resizings |= _resizings(saved, ahead)
        for place, variable in enumerate(saved.list_at(STATE_EDGE) if self.resizings else []):
            if place > 0 and variable.name:
                self.values[place] = variable.take()

    def finish(self, optimizer: Optimizer) -> None:
        """Writes those values, once `optimizer` is built."""
        for place, values in self.narrow_slots.items():
            optimizer.variables[place].assign(values.astype(np.float32))
        variables = optimizer.variables
        labels = (
            Manifest.of(variables, optimizer._targets, with_values=False).labels
            if self.values
            else []
        )
        for place, values in self.values.items():
            part, variable = labels[place][0], variables[place]
            if part is None or part[0] not in self.resizings:
                variable.assign(values)
            elif not variable.name.endswith(OPTIONAL):
                variable.assign(self.resizings[part[0]].rows(values))
        if self.values:
            optimizer._restored()
        self.narrow_slots, self.values = {}, {}


def _resizings(saved: SavedObject, ahead: Mapping[int, object]) -> dict[int, Resizing]:
    """`ahead` has live objects that the restore has yet to reach, by their saved numbers."""
    matches, found = {**ahead, **saved.matches_so_far()}, {}
    numbers = {id(live): number for number, live in matches.items()}
    for place, weight in enumerate(saved.list_at(WEIGHTS_EDGE)):
        keys = keys_of(matches[weight.number]) if weight.number in matches else None
        if keys and id(keys.words) in numbers and weight.shape[0] != keys.layout.capacity:
            words = dataclasses.replace(saved, number=numbers[id(keys.words)])
            found[place] = keys.fitter.check(weight, words)
    return found
