"""Private names of TensorFlow's object checkpoints and SavedModels."""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tensorflow.core.framework import versions_pb2
from tensorflow.core.protobuf import saved_object_graph_pb2
from tensorflow.python.checkpoint.trackable_view import TrackableView
from tensorflow.python.saved_model.save_context import in_save_context
from tensorflow.python.trackable.base import Trackable
from tensorflow.python.trackable.constants import VARIABLE_VALUE_KEY

__all__ = ["in_save_context"]

AutoTrackable = tf.__internal__.tracking.AutoTrackable
_NOTHING = Trackable()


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


@dataclasses.dataclass(frozen=True)
class SavedValue:
    """A variable in a checkpoint. `read` gets its value from the file."""

    name: str
    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]


@dataclasses.dataclass(frozen=True)
class SavedObject:
    """An object in a checkpoint that is being restored."""

    _restore: Any
    number: int

    @property
    def _node(self) -> Any:
        return self._restore.object_graph_proto.nodes[self.number]

    @property
    def _values(self) -> Any:
        return self._node.attributes

    @property
    def name(self) -> str:
        """Its name, if it is a variable whose value is still to be restored. Otherwise ""."""
        return str(self._values[0].full_name) if self._values else ""

    @property
    def dtype(self) -> tf.DType:
        """That of the variable."""
        return tf.as_dtype(self._restore.dtype_map[self._values[0].checkpoint_key])

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the variable."""
        return tuple(self._restore.shape_map[self._values[0].checkpoint_key])

    @property
    def value(self) -> SavedValue:
        """That of the variable."""
        where = (self._restore.save_path_string, self._values[0].checkpoint_key)
        return SavedValue(self.name, self.shape, functools.partial(tf.train.load_variable, *where))

    def skip(self) -> None:
        """Makes the restore pass over the value of the variable."""
        del self._values[:]

    def take(self) -> SavedValue:
        """Gives the value, and skips it."""
        value = self.value
        self.skip()
        return value

    def add_edge(self, name: str, end: SavedObject) -> None:
        """The restore follows it after the others, even if it is at this object now."""
        self._node.children.add(local_name=name, node_id=end.number)

    def set_edges(self, edges: Mapping[str, SavedObject]) -> None:
        """Replaces the edges. Old ones are only blanked, as the restore may be among them now."""
        for edge in self._node.children:
            edge.local_name, edge.node_id = "", 0  # It passes over an edge to a matched object.
        for name, end in edges.items():
            self.add_edge(name, end)

    def set_items(self, items: Sequence[SavedObject]) -> None:
        """The same for a list."""
        self.set_edges({str(i): item for i, item in enumerate(items)})

    def new_object(self, edges: Mapping[str, SavedObject] | None = None) -> SavedObject:
        """Adds an object without a value to the checkpoint."""
        nodes = self._restore.object_graph_proto.nodes
        nodes.add()
        (new := SavedObject(self._restore, len(nodes) - 1)).set_edges(edges or {})
        return new

    def match(self, live: Trackable) -> None:
        """Makes `live` the counterpart, in place of any that the restore has yet to visit."""
        self._restore.object_by_proto_id[self.number] = live

    def unmatch(self) -> None:
        """Makes the restore pass over this object, which it has matched but not visited."""
        self.match(_NOTHING)

    def count_as_restored(self, live: Trackable) -> None:
        """Tells the assertions of the restore that `live` has got its value."""
        live._maybe_initialize_trackable()
        live._update_uid = self.restore_number
        self.new_object().match(live)

    @property
    def restore_number(self) -> int:
        """That of this restore, as `last_restore_of` gives it."""
        return int(self._restore.restore_uid)

    @property
    def notes(self) -> dict[int, Any]:
        """What those who take part in the restore have noted of its objects, by their numbers."""
        notes: dict[int, Any] = vars(self._restore).setdefault("_tso_notes", {})
        return notes

    def owners(self) -> list[tuple[SavedObject, str]]:
        """Each object that has an edge to this one, with the name of that edge."""
        return [
            (SavedObject(self._restore, number), edge.local_name)
            for number, node in enumerate(self._restore.object_graph_proto.nodes)
            for edge in node.children
            if edge.node_id == self.number
        ]

    def owner(self, edge: str) -> SavedObject:
        """The object from which the restore has come here, by an edge of that name."""
        nodes = self._restore.object_graph_proto.nodes
        return next(
            SavedObject(self._restore, number)
            for number in reversed([*self._restore.object_by_proto_id])  # It is among the last.
            if any((x.local_name, x.node_id) == (edge, self.number) for x in nodes[number].children)
        )

    def list_at(self, edge: str) -> list[SavedObject]:
        """The items of the list at the end of `edge`. Empty if there is no such list."""
        items = self.children[edge].children if edge in self.children else {}
        return [items[str(i)] for i in range(len(items))]

    @property
    def children(self) -> dict[str, SavedObject]:
        """The objects that its edges lead to, by the names of the edges."""
        edges = (edge for edge in self._node.children if edge.local_name)
        return {edge.local_name: SavedObject(self._restore, edge.node_id) for edge in edges}

    def matches_so_far(self) -> dict[int, Any]:
        """The live object that the restore has found for each saved one, by its number."""
        return dict(self._restore.object_by_proto_id)

    def matches_ahead(self) -> dict[int, Any]:
        """The same as the restore will find them, but from an optimizer only to those inside it.

        The root of a restore may be gone by now, so the search also starts at each matched layer.
        """
        view, optimizer = self._restore.graph_view, keras.optimizers.Optimizer
        matches = self.matches_so_far().items()
        found = {i: x for i, x in matches if not i or isinstance(x, keras.Layer | optimizer)}
        queue = collections.deque(SavedObject(self._restore, number) for number in found)
        while queue:
            saved = queue.popleft()
            children, live = saved.children, found[saved.number]
            if not children:
                continue
            # Only the view knows all edges of the root, and it fails once the root is gone.
            edges = (
                TrackableView.children(live).items() if saved.number else view.list_children(live)
            )
            for name, child in edges:
                if isinstance(live, optimizer) and not isinstance(child, optimizer):
                    continue
                if name in children and children[name].number not in found:
                    found[children[name].number] = child
                    queue.append(children[name])
        return found


class Adapts:
    """An object that prepares for a checkpoint of one with other sizes, or refuses it."""

    def _adapt_to(self, saved: SavedObject) -> None:
        """Is called, perhaps several times, before the restore comes to the object's variables."""
        raise NotImplementedError


class FindsItsState:
    """An optimizer that finds its state in a checkpoint even if a table has other shards there."""


def restore_value(variable: keras.Variable, value: np.ndarray) -> None:
    """Writes to `variable` as a checkpoint does."""
    variable._restore_from_tensors({VARIABLE_VALUE_KEY: tf.convert_to_tensor(value)})


def awaited_edges(owner: Trackable, name: str) -> set[str]:
    """The edges of the saved object that a restore holds ready for the edge `name` of `owner`."""
    positions = owner._deferred_dependencies.get(name, ())
    return {edge.local_name for position in positions for edge in position.object_proto.children}


class Unsavable(Trackable):
    """An object that makes the saving of any checkpoint that reaches it fail."""

    def __init__(self, error: Exception) -> None:
        self._error = error

    def _serialize_to_tensors(self) -> dict[str, tf.Tensor]:
        raise self._error


def last_restore_of(variable: Trackable) -> int:
    """The number of the last restore that has had a value for `variable`. Later ones are higher."""
    variable._maybe_initialize_trackable()
    return int(variable._update_uid)


def restored_without(restored: Trackable, other: Trackable) -> bool:
    """Whether the last checkpoint that gave `restored` a value had none for `other`."""
    return last_restore_of(restored) > last_restore_of(other)


def write_plain_object(proto: Any) -> None:
    """Describes a SavedModel node as an object with no behaviour, which any process can load."""
    version = versions_pb2.VersionDef(producer=1, min_consumer=1)
    proto.user_object.CopyFrom(
        saved_object_graph_pb2.SavedUserObject(identifier="_generic_user_object", version=version)
    )


def track(owner: Trackable, name: str, child: Trackable) -> None:
    """Makes checkpoints of `owner` hold `child`, under the edge `name`."""
    owner._track_trackable(child, name, overwrite=True)
