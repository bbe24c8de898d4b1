"""A slice of a sharded variable: one plain slice for each shard."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from tf_sparse_ops._geometry import numpy_keys
from tf_sparse_ops._geometry.numpy_keys import Key
from tf_sparse_ops._geometry.region import GATHERED, Region
from tf_sparse_ops._private.aliases import AnyVariable, Value
from tf_sparse_ops._variables.core import SliceCore, choose, storage_of
from tf_sparse_ops._variables.selections import Selection


class ShardedSlice:
    """A slice of a variable whose rows are spread over parameter servers.

    As with the sharded variable itself, tapes and optimizers take its `variables`: one
    `SliceVariable` for each shard that it touches.
    """

    def __init__(
        self,
        slice_type: Callable[..., SliceCore],
        parent: AnyVariable,
        key: Key = None,
        *,
        indices: Value | None = None,
        axis: int = 0,
        name: str | None = None,
        sparse_gradient: bool = False,
    ) -> None:
        shards = storage_of(parent).variables
        selection = choose(parent, key, indices, axis, sparse_gradient)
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
        self.variables: list[SliceCore] = []
        self._places: list[np.ndarray] = []
        start = 0
        for number, shard in enumerate(shards):
            places, part = self._within(region, start, shard.shape[0])
            start += shard.shape[0]
            if len(places):
                self._places.append(places)
                self.variables.append(
                    slice_type(
                        shard,
                        Selection(part, sparse_gradient=sparse_gradient),
                        name=name and f"{name}/part_{number}",
                    )
                )

    def _within(self, region: Region, start: int, count: int) -> tuple[np.ndarray, Region]:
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

    def __tf_tensor__(self, dtype: tf.DType | None = None, name: str | None = None) -> tf.Tensor:
        return tf.convert_to_tensor(self.read_value(), dtype)

    def numpy(self) -> np.ndarray:
        """The slice's values as a NumPy array."""
        return self.read_value().numpy()

    def _write(self, method: str, value: Value) -> ShardedSlice:
        value = tf.ensure_shape(tf.convert_to_tensor(value, self.dtype), self.shape)
        for part, places in zip(self.variables, self._places, strict=True):
            getattr(part, method)(
                value if self._axis is None else tf.gather(value, places, axis=self._axis)
            )
        return self

    def assign(self, value: Value) -> ShardedSlice:
        """Sets the slice's elements."""
        return self._write("assign", value)

    def assign_add(self, delta: Value) -> ShardedSlice:
        """Adds to the slice's elements."""
        return self._write("assign_add", delta)

    def assign_sub(self, delta: Value) -> ShardedSlice:
        """Subtracts from the slice's elements."""
        return self._write("assign_sub", delta)

    @property
    def handle(self) -> tf.Tensor:
        """Raises, so that a tape does not take the slice for a constant."""
        raise TypeError(
            "A sharded slice has no handle. Give its `variables` to tapes and optimizers."
        )
