"""Lets a checkpoint restore where its variables differ from the optimizer's.

They do so in formats 1 and 2, and where a table gets another capacity or number of shards. Other
differences are refused.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Iterable, Sequence

import keras
import numpy as np

from tf_sparse_ops._private.aliases import Optimizer
from tf_sparse_ops._private.keras_names import STATE_EDGE, WEIGHTS_EDGE, OptimizerState
from tf_sparse_ops._private.tf_names import unique_id
from tf_sparse_ops._private.trackables import Adapts, SavedObject, SavedValue
from tf_sparse_ops._variables.core import weight_of
from tf_sparse_ops.optimizers._features.changes import STAMPS
from tf_sparse_ops.optimizers._saving.manifest import REMADE, Label, Manifest
from tf_sparse_ops.optimizers._saving.resizing import Change

_LEFT_TO_THE_RESTORE = ("iteration", "learning_rate")
_Source = tuple[keras.Variable, Callable[[], np.ndarray]]


@dataclasses.dataclass
class Migration:
    """The values that a restore cannot write itself.

    Attributes:
        saved: The optimizer in the checkpoint.
        narrow_slots: 16-bit slots, by their place among the inner optimizer's variables.
        changes: Those of its tables that get another size.
        state: If there are such tables, the state that we write in place of the restore.
    """

    saved: SavedObject
    narrow_slots: dict[int, SavedValue]
    changes: list[Change] = dataclasses.field(default_factory=list)
    state: list[SavedValue] = dataclasses.field(default_factory=list)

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
        if any(weight.name.endswith("embeddings") for weight in saved.list_at(WEIGHTS_EDGE)):
            for number, live in saved.matches_ahead().items():
                if isinstance(live, Adapts):  # It notes its change, or refuses before any write.
                    live._adapt_to(dataclasses.replace(saved, number=number))
        (migration := Migration(saved, narrow)).find_changes()
        return migration

    def find_changes(self) -> None:
        """Is called again before a later `build`, as the restore may reach more tables by then."""
        saved, had_changes = self.saved, bool(self.changes)
        numbers = [weight.number for weight in saved.list_at(WEIGHTS_EDGE)]
        self.changes = [saved.notes[number] for number in numbers if number in saved.notes]
        if had_changes or not self.changes:
            return
        named = [one for one in saved.list_at(STATE_EDGE) if one.name]
        taken = {one: one.take() for one in named if not one.name.endswith(_LEFT_TO_THE_RESTORE)}
        self.state = [x for x in _named(taken.values()) if not x.name.endswith(REMADE)]
        for edge, end in saved.children.items():  # Its lists would match them by position.
            if taken.keys() & end.children.values():
                end.set_items([one for one in saved.list_at(edge) if one not in taken])

    def check(self, optimizer: Optimizer) -> None:
        """Raises unless the state fits the variables that `optimizer` has so far."""
        own = OptimizerState(optimizer).own_variables
        role_of = _role_finder(Manifest.of(own, optimizer._targets, with_values=False).labels)
        pairs = zip(own, self.saved.list_at(STATE_EDGE), strict=False)  # As a restore pairs them.
        by_place = [(variable, one.value) for variable, one in pairs if one.name]
        for (variable, _), value in zip(by_place, _named(x for _, x in by_place), strict=True):
            if role_of(variable.name) != role_of(value.name) or variable.shape != value.shape:
                raise _misfit(
                    optimizer,
                    f"has {value.name} of shape {value.shape} in the place of {variable.name}",
                )
        if optimizer.built:
            self._sources(optimizer)

    def _sources(self, optimizer: Optimizer) -> list[_Source]:
        """What we write to each variable of the built `optimizer`. Raises if there is no fit."""
        if not self.changes:
            return []
        own = OptimizerState(optimizer).own_variables
        variables = [v for v in own if not v.name.endswith((*REMADE, *_LEFT_TO_THE_RESTORE))]
        labels = Manifest.of(variables, optimizer._targets, with_values=False).labels
        weights = list(dict.fromkeys(unique_id(weight_of(x)) for x in optimizer._targets))
        shards = {unique_id(w): (one, i) for one in self.changes for i, w in enumerate(one.live)}

        # Other shards shift the positions. But the slots of one role keep the order of the weights.
        role_of, waiting = _role_finder(labels), collections.defaultdict(list)
        for value in reversed(self.state):
            waiting[role_of(value.name)].append(value)

        def take(variable: keras.Variable, shapes: Sequence[tuple[int, ...]]) -> list[SavedValue]:
            queue = waiting[role_of(variable.name)]
            found = [queue.pop() for _ in shapes if queue]
            if [value.shape for value in found] != list(shapes):
                raise _misfit(optimizer, f"has no state that fits {variable.name}")
            return found

        sources: list[_Source] = []
        of_table: dict[str, list[Callable[[], np.ndarray]]] = {}
        for variable, (part, role, _) in zip(variables, labels, strict=True):
            if part is None or weights[part[0]] not in shards:
                sources.append((variable, take(variable, [tuple(variable.shape)])[0].read))
                continue
            change, shard = shards[weights[part[0]]]
            if shard == 0:
                shapes = [(weight.shape[0], *variable.shape[1:]) for weight in change.saved]
                of_table[role] = [value.read for value in take(variable, shapes)]
            sources.append((variable, functools.partial(change.rows, of_table[role], shard)))
        has_fewer_weights = len(self.saved.list_at(WEIGHTS_EDGE)) > len(optimizer._targets)
        for queue in waiting.values():
            if queue and not has_fewer_weights:
                raise _misfit(optimizer, f"has {queue[-1].name}, for which there is no place")
        return sources

    def finish(self, optimizer: Optimizer) -> None:
        """Writes those values, once `optimizer` is built."""
        self.check(optimizer)
        for place, value in self.narrow_slots.items():
            optimizer.variables[place].assign(value.read().astype(np.float32))
        for variable, read in self._sources(optimizer):
            variable.assign(read())
        if self.changes:
            for variable in OptimizerState(optimizer).own_variables:
                if not variable.name.endswith(_LEFT_TO_THE_RESTORE):
                    self.saved.count_as_restored(variable)
            optimizer._restored()


def _named(values: Iterable[SavedValue]) -> list[SavedValue]:
    """`values`, with names for the pairs of moments of exact mode, which are saved without."""
    moments = itertools.cycle(["_momentum", "_velocity"])
    return [
        dataclasses.replace(x, name=x.name + next(moments))
        if x.shape and _unnumbered(x.name).endswith("Variable")
        else x
        for x in values
    ]


def _unnumbered(name: str) -> str:
    """A graph adds a number to a name that it has already."""
    return re.sub(r"(_\d+)+$", "", name)


def _role_finder(labels: Sequence[Label]) -> Callable[[str], str]:
    """Gives the role that a name ends in, among those of the slots in `labels`, or else ""."""
    roles = {_unnumbered(f"_{role}") for part, role, _ in labels if part}
    # Even where the optimizer has none, a sum of gradients must not pass for an "_accumulator".
    roles |= {"learning_rate", "_gradient_accumulator"}
    return lambda name: max(filter(_unnumbered(name).endswith, roles), key=len, default="")


def _misfit(optimizer: Optimizer, problem: str) -> ValueError:
    return ValueError(
        f"The checkpoint of {optimizer.name} {problem}. Use the optimizer and the options that "
        "it was saved with, and restore it together with its model. Or restore the model into one "
        "that has no optimizer."
    )
