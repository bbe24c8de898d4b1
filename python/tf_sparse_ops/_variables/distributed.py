"""Slices of mirrored and sharded variables: one plain slice for each copy or shard."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np
import tensorflow as tf

from tf_sparse_ops._backends.views import View
from tf_sparse_ops._geometry import numpy_keys
from tf_sparse_ops._geometry.region import GATHERED, Region
from tf_sparse_ops._private import tf_names
from tf_sparse_ops._variables.selections import Selection
from tf_sparse_ops._variables.slice_variable import SliceVariable, choose, default_name, root_of


class MirroredSlice(tf_names.MirroredVariable, SliceVariable):
    """A mirrored variable whose copies are slices. What it lacks it takes from the local copy."""

    def __init__(
        self,
        parent: Any,
        key: Any = None,
        *,
        indices: Any = None,
        axis: int = 0,
        name: str | None = None,
    ) -> None:
        root = root_of(parent)
        if root.synchronization == tf.VariableSynchronization.ON_READ:
            raise ValueError(f"{root.name} is synchronized on read, so it cannot be trained.")
        name = name or default_name(parent.name)
        selection = choose(parent, key, indices, axis)
        copies = [SliceVariable(copy, selection, name=name) for copy in root.values]
        self._parent = parent
        self._number = copies[0]._number
        policy = tf_names.update_policy(root)
        super().__init__(root.distribute_strategy, copies, root.aggregation, policy)
        if self._moving is None:
            self._link_from_parent()

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("_self_", "__")) or name in ("_values", "_attribute_sentinel"):
            raise AttributeError(name)
        return getattr(self._get_on_device_or_primary(), name)

    def __bool__(self) -> bool:
        return True  # As for any mirrored variable. tf.distribute tests its destinations so.

    def _write(self, view: View, value: Any, mode: str, read_value: bool = True) -> Any:
        """The writes that MirroredVariable leaves to us, such as `scatter_nd_add`."""
        copies = self.values
        if tf_names.replica_id() is not None or tf_names.in_update():
            if self.aggregation != tf.VariableAggregation.NONE and not tf_names.in_update():
                raise ValueError(
                    f"{self.name} aggregates writes over replicas, which this one cannot do. Use "
                    "assign, or write outside Strategy.run."
                )
            copies = [self._get_on_device_or_primary()]
        ops = []
        for copy in copies:
            with tf.device(copy.device):
                own = dataclasses.replace(view, handle=copy._root.handle)
                ops.append(copy._write(own, value, mode, read_value=False))
        return copies[0]._lazy_read(tf.group(ops)) if read_value else tf.group(ops)

    constraint = SliceVariable.constraint
    trainable = SliceVariable.trainable
    __getitem__ = SliceVariable.__getitem__
    __repr__ = SliceVariable.__repr__
    __deepcopy__ = SliceVariable.__deepcopy__
    __copy__ = SliceVariable.__copy__
    __reduce__ = SliceVariable.__reduce__
    # MirroredVariable would save the slice's values as though they were its own.
    _gather_saveables_for_checkpoint = SliceVariable._gather_saveables_for_checkpoint
    _export_to_saved_model_graph = SliceVariable._export_to_saved_model_graph
    _write_object_proto = SliceVariable._write_object_proto
    __tf_tracing_type__ = SliceVariable.__tf_tracing_type__


class ShardedSlice:
    """A slice of a variable whose rows are spread over parameter servers.

    As with the sharded variable itself, tapes and optimizers take its `variables`: one
    `SliceVariable` for each shard that it touches.
    """

    def __init__(
        self,
        parent: Any,
        key: Any = None,
        *,
        indices: Any = None,
        axis: int = 0,
        name: str | None = None,
    ) -> None:
        shards = root_of(parent).variables
        selection = choose(parent, key, indices, axis)
        region, moving = selection.region, selection.moving
        if (
            moving is not None
            or region.is_empty
            or (0 in region.index_axes and region.axes.count(GATHERED) > 1)
        ):
            raise ValueError(
                "A slice of a sharded variable needs a key that is fixed, not empty, and has index "
                "arrays of one dimension. For other keys, slice each of parent.variables."
            )
        self.parent, self.dtype = parent, shards[0].dtype
        self.shape = tf.TensorShape(region.shape)
        kind = GATHERED if 0 in region.index_axes else 0
        self._axis = region.axes.index(kind) if kind in region.axes else None
        self.variables: list[SliceVariable] = []
        self._places: list[Any] = []
        start = 0
        for number, shard in enumerate(shards):
            places, part = self._within(region, start, shard.shape[0])
            start += shard.shape[0]
            if len(places):
                self._places.append(places)
                self.variables.append(
                    SliceVariable(shard, Selection(part), name=name and f"{name}/part_{number}")
                )

    def _within(self, region: Region, start: int, count: int) -> tuple[Any, Region]:
        """The positions along the sharded axis that lie in one shard, and their region there."""
        shift = np.array([start] + [0] * (len(region.index_axes) - 1))
        gathered = 0 in region.index_axes
        rows = (
            region.indices.reshape(len(region.indices), -1)[:, 0]
            if gathered
            else np.array(region.ranges[0])
        )
        places = np.flatnonzero((rows >= start) & (rows < start + count))
        if self._axis is not None and len(places):
            pick = places if gathered else slice(places[0], places[-1] + 1)
            region = numpy_keys.select(region, [slice(None)] * self._axis + [pick])
        taken = region.ranges[0]
        taken = (
            range(count) if gathered else range(taken.start - start, taken.stop - start, taken.step)
        )
        return places, dataclasses.replace(
            region,
            parent_shape=(count, *region.parent_shape[1:]),
            ranges=(taken, *region.ranges[1:]),
            indices=region.indices - shift if gathered else region.indices,
            may_repeat=False,
        )

    def read_value(self) -> tf.Tensor:
        """The slice's values, collected from the shards."""
        if self._axis is None:
            return self.variables[0].read_value()
        joined = tf.concat([part.read_value() for part in self.variables], self._axis)
        return tf.gather(joined, np.argsort(np.concatenate(self._places)), axis=self._axis)

    def __tf_tensor__(self, dtype: Any = None, name: Any = None) -> tf.Tensor:
        return tf.convert_to_tensor(self.read_value(), dtype)

    def numpy(self) -> Any:
        """The slice's values as a NumPy array."""
        return self.read_value().numpy()

    def _write(self, method: str, value: Any) -> ShardedSlice:
        value = tf.ensure_shape(tf.convert_to_tensor(value, self.dtype), self.shape)
        for part, places in zip(self.variables, self._places, strict=True):
            getattr(part, method)(
                value if self._axis is None else tf.gather(value, places, axis=self._axis)
            )
        return self

    def assign(self, value: Any) -> ShardedSlice:
        """Sets the slice's elements."""
        return self._write("assign", value)

    def assign_add(self, delta: Any) -> ShardedSlice:
        """Adds to the slice's elements."""
        return self._write("assign_add", delta)

    def assign_sub(self, delta: Any) -> ShardedSlice:
        """Subtracts from the slice's elements."""
        return self._write("assign_sub", delta)

    @property
    def handle(self) -> Any:
        """Raises, so that a tape does not take the slice for a constant."""
        raise TypeError(
            "A sharded slice has no handle. Give its `variables` to tapes and optimizers."
        )


def _distributed_slice(parent: Any, *args: Any, **kwargs: Any) -> Any:
    """The slice of `parent` if that is distributed, and otherwise None."""
    variable = tf_names.stored(parent)
    if isinstance(variable, tf_names.DistributedVariable):
        return MirroredSlice(parent, *args, **kwargs)
    if isinstance(variable, tf_names.ShardedVariable):
        return ShardedSlice(parent, *args, **kwargs)
    return None


SliceVariable._kinds = staticmethod(tf.autograph.experimental.do_not_convert(_distributed_slice))
