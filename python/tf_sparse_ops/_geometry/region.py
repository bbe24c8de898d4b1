"""The description of a part of an array: strided axes, and at most one gathered axis."""

from __future__ import annotations

import base64
import dataclasses
import functools
import hashlib
import math
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_sparse_ops._geometry.sizes import Shape, sizes_of

# What an axis of a region is, where it is not a strided axis of the parent.
NEW_AXIS = -1
GATHERED = -2

_FEW_IDS = 128  # Up to this many are a constant wherever a graph uses them.


@dataclasses.dataclass(frozen=True, eq=False)
class Padding:
    """How a vector of ids was given a fixed length, which XLA needs.

    Attributes:
        given: The ids as they came.
        ids: The ids, followed by as many -1 as there is room for.
        count: How many ids there truly are.
        shape: That of the values which belong to the ids, with None on their axis.
    """

    given: tf.Tensor
    ids: tf.Tensor
    count: tf.Tensor
    shape: Shape

    @property
    def axis(self) -> int:
        """The axis of the ids."""
        return self.shape.index(None)


@dataclasses.dataclass(frozen=True, eq=False)
class Region:
    """Some elements of an array of `parent_shape`, in order.

    Attributes:
        parent_shape: The shape of the array.
        ranges: What is taken of each axis. It is the whole axis for the `index_axes`.
        shape: The region's shape: `op_shape`, with axes of size 1 added or removed, and with the
            gathered axis split into any number of axes.
        axes: For each axis of `shape`, the parent's axis, `NEW_AXIS` or `GATHERED`. The gathered
            ones are neighbours.
        index_axes: The axes that `indices` selects along.
        indices: `[n]` for one index axis, else `[n, len(index_axes)]`. None if nothing is gathered.
        position: Where the gathered axis stands in `op_shape`.
        may_repeat: Whether an element can be selected twice.
        skips_bad_ids: Whether ids out of range stand for nothing, and are not an error.
        padding: How the ids were given a fixed length, if they were.
        within: For ids known only at run time, the static region that they were taken of, if any.
    """

    parent_shape: tuple[int, ...]
    ranges: tuple[range, ...]
    shape: Shape
    axes: tuple[int, ...]
    index_axes: tuple[int, ...] = ()
    indices: Any = None  # A NumPy array, a tensor or None.
    position: int = 0
    may_repeat: bool = False
    skips_bad_ids: bool = False
    padding: Padding | None = None
    within: Region | None = None

    @staticmethod
    @functools.lru_cache(maxsize=1024)
    def whole(shape: tuple[int, ...]) -> Region:
        """All of an array."""
        return Region(shape, tuple(map(range, shape)), shape, tuple(range(len(shape))))

    @staticmethod
    def rows(shape: tuple[int, ...], ids: np.ndarray) -> Region:
        """Some rows of an array."""
        ranges, axes = tuple(map(range, shape)), (GATHERED, *range(1, len(shape)))
        return Region(shape, ranges, (len(ids), *shape[1:]), axes, (0,), ids)

    @property
    def is_static(self) -> bool:
        """Whether the region is known without running anything."""
        return not tf.is_tensor(self.indices)

    @property
    def hull(self) -> Region:
        """A static region that holds this one."""
        return self if self.is_static else self.within or Region.whole(self.parent_shape)

    @property
    def is_empty(self) -> bool:
        """Whether the region is known to hold nothing."""
        return 0 in self.shape

    @property
    def is_whole(self) -> bool:
        """Whether the region is the parent, at most reshaped."""
        return self.indices is None and self._whole_from(0)

    @property
    def is_rows(self) -> bool:
        """Whether the region consists of whole rows of the parent."""
        by_row = self.indices is None or (self.index_axes == (0,) and self.position == 0)
        return bool(self.parent_shape) and by_row and self._whole_from(1)

    @property
    def is_box(self) -> bool:
        """Whether the region is the product of one list of coordinates for each axis."""
        return self.indices is None or len(self.index_axes) == 1

    def _whole_from(self, axis: int) -> bool:
        return self.ranges[axis:] == tuple(map(range, self.parent_shape[axis:]))

    @property
    def strided_axes(self) -> list[int]:
        """The parent's axes that are not gathered."""
        return [axis for axis in range(len(self.ranges)) if axis not in self.index_axes]

    @property
    def op_axes(self) -> list[Any]:
        """The parent's axis for each axis of `op_shape`, or None for the gathered one."""
        axes: list[Any] = self.strided_axes
        if self.indices is not None:
            axes.insert(self.position, None)
        return axes

    def op_shape(self, *, static: bool = False) -> list[Any]:
        """The shape that the ops work in. An unknown size is a tensor, or None if `static`."""
        sizes: list[Any] = [len(self.ranges[axis]) for axis in self.strided_axes]
        if self.indices is not None:
            count = self.indices.shape[0]
            if count is None and not static:
                count = sizes_of(self.indices)[0]
            sizes.insert(self.position, count)
        return sizes

    def coordinates(self, axis: int) -> range | tf.Tensor:
        """What a box takes of an axis of the parent: a range or a tensor."""
        return self.ids() if axis in self.index_axes else self.ranges[axis]

    @functools.cached_property
    def cache(self) -> dict[Any, Any]:
        """Holds what is derived from a static region and is as large as its ids."""
        return {}

    def ids(self, device: str = "") -> tf.Tensor:
        """`indices` as a tensor. All functions, and all ops of a v1 graph, share one copy."""
        if not self.is_static:
            return self.indices
        if not tf.executing_eagerly() and (self.indices is None or self.indices.size <= _FEW_IDS):
            return tf.constant([] if self.indices is None else self.indices, tf.int64)
        device = device if "GPU" in device else ""
        with tf.init_scope():
            key = device if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
            if key not in self.cache:
                ids = tf.constant([] if self.indices is None else self.indices, tf.int64)
                with tf.device(device):
                    self.cache[key] = tf.identity(ids) if device else ids
        return self.cache[key]

    def keys(self) -> tf.Tensor:
        """One int64 per id, equal for equal ids; negative for an id that is out of range."""
        points = tf.cast(self.ids(), tf.int64)
        sizes = [self.parent_shape[axis] for axis in self.index_axes]
        if len(sizes) == 1:
            return tf.where(points < sizes[0], points, -1)
        pitches = [math.prod(sizes[i + 1 :]) for i in range(len(sizes))]
        inside = tf.reduce_all((points >= 0) & (points < tf.constant(sizes, tf.int64)), axis=1)
        return tf.where(inside, tf.reduce_sum(points * tf.constant(pitches, tf.int64), axis=1), -1)

    def same_as(self, other: Region) -> bool:
        """Whether both are known to hold the same elements in the same order."""
        if (self.ranges, self.index_axes, self.position) != (
            other.ranges,
            other.index_axes,
            other.position,
        ):
            return False
        return self.indices is other.indices or (
            self.is_static and other.is_static and np.array_equal(self.indices, other.indices)
        )

    @functools.cached_property
    def bounds(self) -> tuple[list[int], list[int], list[int]]:
        """The ops' `begin`, `end` and `strides`, the same for equal ranges."""
        begin, end, strides = [], [], []
        for axis, taken in enumerate(self.ranges):
            if self._whole_from(axis):
                break
            step = taken.step if len(taken) > 1 else 1
            stop = taken[-1] + (1 if step > 0 else -1) if taken else 0
            begin.append(taken[0] if taken else 0)
            end.append(stop if stop >= 0 else -self.parent_shape[axis] - 1)
            strides.append(step)
        return begin, end, strides

    @functools.cached_property
    def attrs(self) -> dict[str, Any]:
        """The ops' attributes for this region."""
        attrs: dict[str, Any] = {
            "bad_indices_policy": "IGNORE" if self.skips_bad_ids else "DEFAULT"
        }
        if self.indices is not None:
            attrs.update(index_axes=list(self.index_axes), index_position=self.position)
        if list(self.shape) != self.op_shape(static=True):
            attrs["region_shape"] = list(self.shape)
        return attrs

    def inputs(self, device: str = "") -> list[tf.Tensor]:
        """The ops' `begin`, `end`, `strides` and `indices`."""
        bounds = self.cache.get("bounds") if tf.executing_eagerly() else None
        if bounds is None:
            with tf.device("/CPU:0"):  # Kernels read them on the host.
                bounds = [tf.constant(bound, tf.int64) for bound in self.bounds]
            if tf.executing_eagerly():
                self.cache["bounds"] = bounds
        return [*bounds, self.ids(device)]

    def to_config(self) -> dict[str, Any]:
        """A static region as JSON values. Saved files hold this, so it must stay readable."""
        return {
            "parent_shape": list(self.parent_shape),
            "bounds": [list(bound) for bound in self.bounds],
            "shape": list(self.shape),
            "axes": list(self.axes),
            "index_axes": list(self.index_axes),
            "indices": None if self.indices is None else self._packed_ids(),
            "position": self.position,
        }

    def _packed_ids(self) -> dict[str, Any]:
        """The differences between consecutive ids, as compressed little-endian integers."""
        steps = np.diff(self.indices, axis=0, prepend=0)
        dtype = np.min_scalar_type(-1 - int(np.abs(steps).max(initial=0))).newbyteorder("<")
        data = zlib.compress(steps.T.astype(dtype).tobytes(), 1)
        return {
            "dtype": dtype.str,
            "shape": list(steps.shape),
            "steps": base64.b64encode(data).decode(),
        }

    @staticmethod
    def from_config(config: dict[str, Any]) -> Region:
        """Undoes `to_config`. Raises if the fields do not agree with each other."""
        parent_shape, indices = tuple(config["parent_shape"]), config["indices"]
        shape, axes = tuple(config["shape"]), tuple(config["index_axes"])
        if isinstance(indices, dict):
            most = 8 * len(axes) * math.prod(size or 1 for size in shape)
            data = zlib.decompressobj().decompress(base64.b64decode(indices["steps"]), most + 1)
            steps = np.frombuffer(data, indices["dtype"]).reshape(indices["shape"][::-1]).T
            indices = np.ascontiguousarray(np.cumsum(steps, axis=0, dtype=np.int64))
        elif indices is not None:  # Format 1 lists them.
            indices = np.array(indices, np.int64).reshape(
                -1 if len(axes) == 1 else (len(indices), len(axes))
            )
        ranges = ranges_from_bounds(parent_shape, *config["bounds"])
        region = Region(
            parent_shape, ranges, shape, tuple(config["axes"]), axes, indices, config["position"]
        )
        limits = [parent_shape[axis] for axis in axes]
        if math.prod(region.op_shape()) != math.prod(shape) or (
            indices is not None and ((indices < 0) | (indices >= limits)).any()
        ):
            raise ValueError(f"A saved region of shape {shape} does not fit in {parent_shape}.")
        return region

    @functools.cached_property
    def digest(self) -> str:
        """Identifies a static region in saved files, so it must never change."""
        parts = [self.parent_shape, *self.bounds, self.shape, self.index_axes, [self.position]]
        digest = hashlib.sha256(";".join(",".join(map(str, part)) for part in parts).encode())
        if self.indices is not None:
            digest.update(np.ascontiguousarray(self.indices, "<i8").tobytes())
        return digest.hexdigest()[:16]

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def __str__(self) -> str:
        parts = []
        for axis, taken in enumerate(self.ranges):
            if axis in self.index_axes:
                column = self.indices.reshape(-1, len(self.index_axes))[
                    :, self.index_axes.index(axis)
                ]
                parts.append(np.array2string(column, separator=",", threshold=8).replace(" ", ""))
            elif axis not in self.axes and taken:
                parts.append(str(taken[0]))
            elif taken == range(self.parent_shape[axis]):
                parts.append(":")
            else:
                step = "" if taken.step == 1 else f":{taken.step}"
                parts.append(f"{taken.start}:{taken.stop if taken.stop >= 0 else ''}{step}")
        return f"[{', '.join(parts)}]"


def ranges_from_bounds(
    shape: tuple[int, ...], begin: Sequence[int], end: Sequence[int], strides: Sequence[int]
) -> tuple[range, ...]:
    """What the ops' `begin`, `end` and `strides` take of each axis."""
    slices = [slice(int(b), int(e), int(s)) for b, e, s in zip(begin, end, strides, strict=True)]
    slices += [slice(None)] * (len(shape) - len(slices))
    return tuple(range(size)[part] for size, part in zip(shape, slices, strict=True))


def region_attrs(op: tf.Operation) -> dict[str, Any]:
    """The attributes that describe the region of one of our ops."""

    def attr(name: str) -> Any:  # An eager op holds None for an attribute left at its default.
        value = op.get_attr(name)
        return value.decode() if isinstance(value, bytes) else value

    names = ("index_axes", "index_position", "region_shape", "bad_indices_policy")
    attrs = {name: attr(name) for name in names}
    return attrs | {"region_shape": tf.TensorShape(attrs["region_shape"])}
