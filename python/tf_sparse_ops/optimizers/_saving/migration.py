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

    def sources(self, optimizer: Optimizer) -> list[_Source]:
        """What to write to each variable of the built `optimizer`. Raises if there is no fit."""
        own = OptimizerState(optimizer).own_variables
        if not self.changes:
            _check_places(optimizer, own, self.saved.list_at(STATE_EDGE))
            return []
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
        for place, value in self.narrow_slots.items():
            optimizer.variables[place].assign(value.read().astype(np.float32))
        for variable, read in self.sources(optimizer):
            variable.assign(read())
        if self.changes:
            for variable in OptimizerState(optimizer).own_variables:
                if not variable.name.endswith(_LEFT_TO_THE_RESTORE):
                    self.saved.count_as_restored(variable)
            optimizer._restored()


def _named(values: Iterable[SavedValue]) -> list[SavedValue]:
    """`values`, with names that end as those of the live variables do.

    The moments of exact mode are saved without names of their own, and a graph numbers equal names.
    """
    moments = itertools.cycle(["_momentum", "_velocity"])

    def name_of(value: SavedValue) -> str:
        name = re.sub(r"_\d+$", "", value.name)
        return name + next(moments) if name.endswith("Variable") and value.shape else name

    return [dataclasses.replace(value, name=name_of(value)) for value in values]


def _role_finder(labels: Sequence[Label]) -> Callable[[str], str]:
    """Gives the role that a name ends in, among those of the slots in `labels`, or else ""."""
    roles = {f"_{role}" for part, role, _ in labels if part}
    roles.add("_gradient_accumulator")  # Or it would pass for Adagrad's "_accumulator".
    return lambda name: max(filter(name.endswith, roles), key=len, default="")


def _check_places(
    optimizer: Optimizer, variables: Sequence[keras.Variable], saved: Sequence[SavedObject]
) -> None:
    """Raises if a restore by position would give a slot the values of another kind of slot."""
    role_of = _role_finder(Manifest.of(variables, optimizer._targets, with_values=False).labels)
    pairs = [(v, one.value) for v, one in zip(variables, saved, strict=False) if one.name]
    for (variable, _), value in zip(pairs, _named(value for _, value in pairs), strict=True):
        if role_of(variable.name) != role_of(value.name):
            raise _misfit(optimizer, f"has {value.name} in the place of {variable.name}")


def _misfit(optimizer: Optimizer, problem: str) -> ValueError:
    return ValueError(
        f"The checkpoint of {optimizer.name} {problem}. Use the optimizer and the options that "
        "it was saved with, or restore the model into one that has no optimizer."
    )
