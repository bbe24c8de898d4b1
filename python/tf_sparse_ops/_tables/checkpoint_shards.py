"""Restores a table from a `tf.train.Checkpoint` into another number of shards.

A restore first matches saved objects with live ones, and writes only afterwards. In between, we
edit its graph of saved objects, so that the table has the live shards there. Only the first keeps a
value, and when the restore writes that, we write all shards instead.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import weakref
from collections.abc import Callable, Sequence

import keras
import tensorflow as tf

from tf_sparse_ops._private import trackables
from tf_sparse_ops._private.aliases import AnyVariable, Optimizer
from tf_sparse_ops._private.keras_names import WEIGHTS_EDGE, OptimizerState
from tf_sparse_ops._private.trackables import SavedObject
from tf_sparse_ops._tables.resharding import Resharding
from tf_sparse_ops._variables import pending
from tf_sparse_ops._variables.pairing import Weight

_EDGES = ("_embeddings", "embeddings_scale")
# For each layer, what refuses a stock optimizer that the restore reaches only later.
_GUARDS: weakref.WeakKeyDictionary[keras.Layer, pending.Work] = weakref.WeakKeyDictionary()
_Refusal = Callable[[str], ValueError]


@dataclasses.dataclass(frozen=True)
class _Restoring(Resharding):
    """The restore holds this as a note, and so keeps `work` alive."""

    work: pending.Work


def shards_of(layer: SavedObject) -> list[SavedObject]:
    """The saved layers that hold the rows of a saved `EmbeddingBag`."""
    children, names = layer.children, (f"shard_{i}" for i in itertools.count())
    shards = [children[name] for name in itertools.takewhile(children.__contains__, names)]
    return shards or [layer] * (_EDGES[0] in children)


def adapt(saved: SavedObject, layer: keras.Layer, live: Sequence[Sequence[AnyVariable]]) -> None:
    """Edits the checkpoint, or raises. `live` has the table and any scales of each live shard."""
    shards, edges = shards_of(saved), _EDGES[: len(live[0])]
    tables = [shard.children[_EDGES[0]] for shard in shards]
    change = Resharding([Weight(x.name, x.shape) for x in tables], [own[0] for own in live])
    has = {name for shard in shards for name, end in shard.children.items() if end.name}
    is_plain = len(layer.weights) == len(edges) * len(live)
    change.check(layer.path, same_kind=is_plain and has == set(edges))
    refusal = functools.partial(_refusal, layer.name, len(shards))
    if not tf.executing_eagerly():
        raise refusal("this is a v1 graph")
    lists = _lists_of(tables, shards, refusal)

    values = [[shard.children[edge].value.read for shard in shards] for edge in edges]
    for shard, edge in itertools.product(shards, edges):
        if shard.children[edge] != tables[0]:
            shard.children[edge].skip()
    new = [{edge: saved.new_object() for edge in edges} for _ in live]
    new[0][_EDGES[0]] = tables[0]
    parts = {f"shard_{i}": saved.new_object(own) for i, own in enumerate(new)}
    kept = {x: end for x, end in saved.children.items() if end not in shards and x not in edges}
    saved.set_edges(kept | (parts if live[1:] else new[0]))
    for owner in lists:
        _replace(owner, tables, [own[_EDGES[0]] for own in new])

    def restore(value: tf.Tensor, write: Callable[[tf.Tensor], object]) -> object:
        if trackables.last_restore_of(live[0][0]) != saved.restore_number:  # It is a later one.
            return write(value)
        for shard, weights in enumerate(live):
            for weight, arrays in zip(weights, values, strict=True):
                if weight is not live[0][0]:
                    trackables.restore_value(weight, change.rows(arrays, shard))
        return write(tf.convert_to_tensor(change.rows(values[0], 0)))

    note = _Restoring(change.saved, change.live, pending.Work(restore=restore))
    note.work.attach(live[0][0])
    saved.notes[tables[0].number] = note
    refuse_late = functools.partial(_refuse_if_restored, saved.restore_number, refusal)
    _GUARDS[layer] = pending.Work(check_stock_optimizer=refuse_late)
    for weight in change.live if lists else ():
        _GUARDS[layer].attach(weight)


def _refusal(name: str, shards: int, problem: str) -> ValueError:
    return ValueError(
        f"The checkpoint has the table of {name} in {shards} shards, and cannot be restored into "
        f"another number of shards, because {problem}."
    )


def _by_position(optimizer: Optimizer) -> str:
    return (
        f"the stock optimizer {optimizer.name} finds its state by position. Use the one of "
        "tf_sparse_ops.optimizers, which takes the same state"
    )


def _refuse_if_restored(restore: int, refusal: _Refusal, optimizer: Optimizer) -> None:
    if trackables.last_restore_of(OptimizerState(optimizer).calls) == restore:
        raise refusal(_by_position(optimizer))


def _lists_of(
    tables: Sequence[SavedObject], shards: Sequence[SavedObject], refusal: _Refusal
) -> list[SavedObject]:
    """The saved optimizers that list `tables`. Raises if anything else depends on the shards."""
    users = {user for table in tables for user, _ in table.owners()} - set(shards)
    edges = [edge for user in users for edge in user.owners() or [(user, "")]]
    edges = [edge for edge in edges if edge[0] not in tables]  # A parent refers to any slice of it.
    if any(name != WEIGHTS_EDGE for _, name in edges):
        raise refusal("it also uses a slice of a shard, or a shard outside its layer")
    owners = sorted((owner for owner, _ in edges), key=lambda owner: owner.number)
    matches = tables[0].matches_ahead() if owners else {}
    for owner in owners:
        items, live = owner.list_at(WEIGHTS_EDGE), matches.get(owner.number)
        if tables[0] not in items or items[items.index(tables[0]) :][: len(tables)] != tables:
            raise refusal("its optimizer does not train all shards in their order")
        wraps = hasattr(live, "inner_optimizer")  # That one has the state, and is an owner too.
        if not (live is None or wraps or isinstance(live, trackables.FindsItsState)):
            raise refusal(_by_position(live))
    return owners


def _replace(optimizer: SavedObject, old: list[SavedObject], new: list[SavedObject]) -> None:
    """Puts `new` in place of `old` in the list of weights of a saved optimizer."""
    listed, before = optimizer.children[WEIGHTS_EDGE], optimizer.list_at(WEIGHTS_EDGE)
    start = before.index(old[0])
    listed.set_items(after := [*before[:start], *new, *before[start + len(old) :]])
    # A loss scale optimizer may have matched its list by position. It has not visited the items.
    matches = listed.matches_so_far()
    if weights := matches.get(listed.number):
        right = dict(zip(after, weights, strict=False))
        for item in before:
            if item.number in matches and item in right:
                item.match(right[item])
            elif item.number in matches:
                item.unmatch()
