"""Private names of TensorFlow's object checkpoints and SavedModels."""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf
from tensorflow.core.framework import versions_pb2
from tensorflow.core.protobuf import saved_object_graph_pb2
from tensorflow.python.saved_model.save_context import in_save_context
from tensorflow.python.trackable.base import Trackable

__all__ = ["in_save_context"]

AutoTrackable = tf.__internal__.tracking.AutoTrackable


def has_absent_dependencies(owner: Trackable) -> bool:
    """Whether a restore has found dependencies in its file that `owner` lacks."""
    return bool(owner._deferred_dependencies)


def absent_dependencies(
    owner: Trackable, present: Trackable
) -> Iterator[tuple[str, bool, list[str]]]:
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


def restored_without(restored: Trackable, other: Trackable) -> bool:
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


def track(owner: Trackable, name: str, child: Trackable) -> None:
    """Makes checkpoints of `owner` hold `child`, under the edge `name`."""
    owner._track_trackable(child, name, overwrite=True)
