"""Private names of TensorFlow's object checkpoints and SavedModels."""

from __future__ import annotations

import collections
import functools
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf
from tensorflow.core.framework import versions_pb2
from tensorflow.core.protobuf import saved_object_graph_pb2
from tensorflow.python.saved_model.save_context import in_save_context
from tensorflow.python.trackable.base import WeakTrackableReference

__all__ = ["in_save_context"]

AutoTrackable = tf.__internal__.tracking.AutoTrackable


class _Dependencies(list[Any]):
    """The checkpoint dependencies of a variable that has slices."""

    def __init__(self, links: list[Any]) -> None:
        super().__init__(links)
        self.names = {link.name for link in links}

    def __reduce__(self) -> tuple[Any, ...]:
        # A Keras variable pickles this list, and a copy of it has no slices.
        return list, ([link for link in self if not isinstance(link, WeakTrackableReference)],)


def _dependencies(owner: Any) -> _Dependencies:
    owner._maybe_initialize_trackable()
    links = owner._unconditional_checkpoint_dependencies
    if not isinstance(links, _Dependencies):
        links = _Dependencies(links)
        object.__setattr__(owner, "_self_unconditional_checkpoint_dependencies", links)
    return links


def link_weakly(owner: Any, prefix: str, dependency: Any) -> None:
    """Makes checkpoints of `owner` reach `dependency` while it lives, as `prefix` and a number."""
    links = _dependencies(owner)
    name = next(name for i in itertools.count() if (name := f"{prefix}{i}") not in links.names)
    links.append(WeakTrackableReference(name, dependency))
    links.names.add(name)
    weakref.finalize(dependency, _unlink, weakref.ref(links), name).atexit = False
    owner._handle_deferred_dependencies(name, dependency)


def _unlink(reference: weakref.ref[_Dependencies], name: str) -> None:
    if (links := reference()) is not None:
        links.names.discard(name)
        del links[next(i for i, link in enumerate(links) if link.name == name)]


def has_absent_dependencies(owner: Any) -> bool:
    """Whether a restore has found dependencies in its file that `owner` lacks."""
    return bool(owner._deferred_dependencies)


def absent_dependencies(owner: Any, present: Any) -> Iterator[tuple[str, bool, list[str]]]:
    """Describes each saved dependency that `owner` lacks, in restores that did not reach `present`.

    Yields its name, whether a restored v1 or legacy optimizer has slots for it, and the saved names
    of all variables that were restored.
    """
    for name, positions in owner._deferred_dependencies.items():
        for saved in positions:
            matched = saved.checkpoint.object_by_proto_id
            if any(found is present for found in matched.values()):
                continue
            nodes = [saved.checkpoint.object_graph_proto.nodes[number] for number in matched]
            owners = {slot.original_variable_node_id for n in nodes for slot in n.slot_variables}
            yield name, saved.proto_id in owners, [a.full_name for n in nodes for a in n.attributes]


class SavedObject:
    """An object in a checkpoint that is being restored."""

    def __init__(self, restore: Any, number: int) -> None:
        self._restore, self.number = restore, number

    @functools.cached_property
    def children(self) -> dict[str, SavedObject]:
        """The objects that its edges lead to, by the names of the edges."""
        edges = self._restore.object_graph_proto.nodes[self.number].children
        return {edge.local_name: SavedObject(self._restore, edge.node_id) for edge in edges}

    def matches_so_far(self) -> dict[int, Any]:
        """The live object that the restore has found for each saved one, by its number."""
        return dict(self._restore.object_by_proto_id)

    def matches_outside_optimizers(self) -> dict[int, Any]:
        """The same for a restore that is under way, along paths that pass no Keras optimizer."""
        view = self._restore.graph_view
        found, queue = {0: view.root}, collections.deque([SavedObject(self._restore, 0)])
        while queue:
            saved = queue.popleft()
            if isinstance(found[saved.number], keras.optimizers.Optimizer) or not saved.children:
                continue
            for name, child in view.list_children(found[saved.number]):
                if name in saved.children and saved.children[name].number not in found:
                    found[saved.children[name].number] = child
                    queue.append(saved.children[name])
        return found


def on_unmatched_edge(owner: Any, name: str, notify: Callable[[SavedObject], None]) -> None:
    """Calls `notify` when a restore finds that `owner` lacks the edge `name`, before any write."""

    class Listener(list[Any]):
        def append(self, position: Any) -> None:
            del owner._deferred_dependencies[name]
            notify(SavedObject(position.checkpoint, position.proto_id))

    owner._deferred_dependencies[name] = Listener()


def restored_without(restored: Any, other: Any) -> bool:
    """Whether the last checkpoint that gave `restored` a value had none for `other`."""
    for variable in (restored, other):
        variable._maybe_initialize_trackable()
    return bool(restored._update_uid > other._update_uid)


def write_plain_object(proto: Any) -> None:
    """Describes a SavedModel node as an object with no behaviour, which any process can load."""
    version = versions_pb2.VersionDef(producer=1, min_consumer=1)
    proto.user_object.CopyFrom(
        saved_object_graph_pb2.SavedUserObject(identifier="_generic_user_object", version=version)
    )
