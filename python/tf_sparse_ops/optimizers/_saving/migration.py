"""Lets a checkpoint restore where its variables differ from the optimizer's.

They do so in formats 1 and 2, and for a table that is restored into another capacity or
number of shards.
"""

from __future__ import annotations

import dataclasses
import itertools

import numpy as np

from tf_sparse_ops._private.aliases import Optimizer
from tf_sparse_ops._private.keras_names import STATE_EDGE, WEIGHTS_EDGE
from tf_sparse_ops._private.tf_names import unique_id
from tf_sparse_ops._private.trackables import Adapts, SavedObject
from tf_sparse_ops._tables.resharding import Resharding
from tf_sparse_ops._tables.resizing import Resizing
from tf_sparse_ops._tables.table import keys_of
from tf_sparse_ops._variables.core import weight_of
from tf_sparse_ops.optimizers._features.changes import STAMPS
from tf_sparse_ops.optimizers._saving.manifest import OPTIONAL, Manifest


@dataclasses.dataclass
class Migration:
    """The values that a restore cannot write itself.

    Attributes:
        narrow_slots: 16-bit slots, by their place among the inner optimizer's variables.
        saved: The optimizer in the checkpoint.
        resizings: Where the rows go of each table that gets another capacity, by its place among
            the optimizer's weights.
        of_shards: For each table that gets other shards, the saved shards' state, by its role.
        others: The other variables that may change in shape or place, by their place among those.
    """

    narrow_slots: dict[int, np.ndarray]
    saved: SavedObject | None = None
    resizings: dict[int, Resizing] = dataclasses.field(default_factory=dict)
    of_shards: dict[Resharding, dict[str, list[np.ndarray]]] = dataclasses.field(
        default_factory=dict
    )
    others: dict[int, np.ndarray] = dataclasses.field(default_factory=dict)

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
        names = [weight.name for weight in saved.list_at(WEIGHTS_EDGE)]
        if not saved.notes and not any(name.endswith("embeddings") for name in names):
            return Migration(narrow)
        for number, live in saved.matches_outside_optimizers().items():
            if isinstance(live, Adapts):
                live._adapt_to(dataclasses.replace(saved, number=number))
        migration = Migration(narrow, saved, _resizings(saved))
        migration._take(saved)
        return migration

    def _take(self, saved: SavedObject) -> None:
        """Reads the variables whose shape or place will change."""
        owners = _prefixes_of_shards(saved)
        lengths = {(one.old.capacity + more,) for one in self.resizings.values() for more in (0, 2)}
        place = 0
        for variable in saved.list_at(STATE_EDGE):
            name = variable.name.rpartition("/")[2]
            if prefix := next(filter(name.startswith, owners), None):
                roles = self.of_shards.setdefault(owners[prefix], {})
                roles.setdefault(name.removeprefix(prefix), []).append(variable.take())
                continue
            if name and (self.of_shards or variable.shape[:1] in lengths):  # Hashes have two more.
                self.others[place] = variable.take()
            place += 1

    def finish(self, optimizer: Optimizer) -> None:
        """Writes those values, once `optimizer` is built."""
        for place, values in self.narrow_slots.items():
            optimizer.variables[place].assign(values.astype(np.float32))
        if self.others or self.of_shards:
            self._write(optimizer)
            optimizer._restored()
        self.narrow_slots, self.others, self.of_shards = {}, {}, {}

    def _write(self, optimizer: Optimizer) -> None:
        assert self.saved is not None
        variables, targets = optimizer.variables, optimizer._targets
        weights = list(dict.fromkeys(unique_id(weight_of(target)) for target in targets))
        shards = {
            unique_id(weight): (change, shard)
            for change in self.of_shards
            for shard, weight in enumerate(change.live)
        }
        places = itertools.count()
        labels = Manifest.of(variables, targets, with_values=False).labels
        for variable, (part, role, _) in zip(variables, labels, strict=True):
            is_made_anew = variable.name.endswith(OPTIONAL)
            if part and weights[part[0]] in shards:
                change, shard = shards[weights[part[0]]]
                arrays = self.of_shards[change].get(role, [])
                if not is_made_anew:
                    if len(arrays) != len(change.saved):
                        raise ValueError(f"The checkpoint has no state like {variable.path}.")
                    variable.assign(change.rows([x.view for x in arrays], shard))
            elif (values := self.others.get(next(places))) is not None:
                if part is None or part[0] not in self.resizings:
                    variable.assign(values)
                elif not is_made_anew:
                    variable.assign(self.resizings[part[0]].rows(values))
            if self.of_shards:
                self.saved.stand_in(variable)


def _resizings(saved: SavedObject) -> dict[int, Resizing]:
    matches, found = saved.matches_outside_optimizers() | saved.matches_so_far(), {}
    numbers = {id(live): number for number, live in matches.items()}
    for place, weight in enumerate(saved.list_at(WEIGHTS_EDGE)):
        keys = keys_of(matches[weight.number]) if weight.number in matches else None
        if keys and id(keys.words) in numbers and weight.shape[0] != keys.layout.capacity:
            words = dataclasses.replace(saved, number=numbers[id(keys.words)])
            found[place] = keys.fitter.check(weight, words)
    return found


def _prefixes_of_shards(saved: SavedObject) -> dict[str, Resharding]:
    """How the names start of the slots of each shard that has been loaded into other shards.

    They start with their weight's path. A checkpoint may have only the end of that, so weights
    whose paths end alike are told apart by their order.
    """
    changes = [one for one in saved.notes if isinstance(one, Resharding)]
    matches = saved.matches_so_far()
    weights: list[tuple[str, Resharding | None]] = []
    for item in saved.list_at(WEIGHTS_EDGE):
        live = matches.get(item.number)
        change = next((one for one in changes if any(x is live for x in one.live)), None)
        if change is None:
            weights.append((item.name, None))
        elif change.live[0] is live:
            weights += [(shard.path, change) for shard in change.saved]
    ends = [f"_{path}_".replace("/", "_") for path, _ in weights]
    slots = [f"_{slot.name.rpartition('/')[2]}" for slot in saved.list_at(STATE_EDGE)]
    found: dict[str, Resharding] = {}
    for place, (end, (_, change)) in enumerate(zip(ends, weights, strict=True)):
        if change is not None:
            starts = {(name.rpartition(end)[0] + end)[1:]: None for name in slots if end in name}
            earlier = sum(other.endswith(end) for other in ends[:place])
            found |= dict.fromkeys(list(starts)[earlier:][:1], change)
    return found
