"""Which elements of a tensor are wanted, and how to take them from the whole of it."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import numpy as np
import tensorflow as tf

from tf_sparse_ops._backends import id_ops, shape_checks
from tf_sparse_ops._backends.arrays import gather_along, transpose
from tf_sparse_ops._geometry.sizes import Shape, reshape, sizes_of
from tf_sparse_ops._private import tf_names

Vector: TypeAlias = np.ndarray | tf.Tensor  # Of int64, all in range.


@dataclasses.dataclass(frozen=True, eq=False)
class Pick:
    """One axis of a part: a list of places, each with a coordinate on each of `axes`.

    Attributes:
        axes: Axes of the tensor.
        coordinates: A vector for each. There are none if the pick is all of a single axis.
    """

    axes: tuple[int, ...]
    coordinates: tuple[Vector, ...] = ()

    @property
    def is_whole(self) -> bool:
        """Whether it is all of one axis, in order."""
        return not self.coordinates

    def renamed(self, names: Mapping[int, int]) -> Pick | None:
        """The pick on the axes that `names` maps to those of another tensor, if there are any."""
        kept = [i for i, axis in enumerate(self.axes) if axis in names]
        coordinates = tuple(self.coordinates[i] for i in kept if self.coordinates)
        return Pick(tuple(names[self.axes[i]] for i in kept), coordinates) if kept else None


@dataclasses.dataclass(frozen=True)
class Request:
    """A part of a tensor: every combination of one place from each pick.

    Attributes:
        shape: The shape that the tensor must have. Only an axis that is whole may have size None.
        picks: One for each axis of the part. Each axis of the tensor is in exactly one.
        is_gradient: Whether the tensor is the weight's gradient in some layout, and not an
            ingredient of it that has another size.
    """

    shape: Shape
    picks: tuple[Pick, ...]
    is_gradient: bool = True

    def count(self, pick: Pick) -> int | tf.Tensor:
        """The number of places in `pick`."""
        return self.shape[pick.axes[0]] if pick.is_whole else sizes_of_vector(pick.coordinates[0])

    def vectors(self, pick: Pick) -> tuple[Vector, ...]:
        """The coordinates of `pick`, written out."""
        return pick.coordinates or (np.arange(self.shape[pick.axes[0]]),)

    def on(self, axis: int) -> Pick:
        """The pick that has `axis`."""
        return next(pick for pick in self.picks if axis in pick.axes)

    @property
    def is_box(self) -> bool:
        """Whether each pick has one axis."""
        return len(self.picks) == len(self.shape)


# Gives the requested part of any tensor.
Solve: TypeAlias = Callable[[tf.Tensor, Request], tf.Tensor]


def sizes_of_vector(vector: Vector) -> int | tf.Tensor:
    """The length of `vector`."""
    return len(vector) if isinstance(vector, np.ndarray) else sizes_of(vector)[0]


def pick_along(axis: int, vector: Vector, size: int) -> Pick:
    """The pick of `vector` on an axis of `size`."""
    is_whole = isinstance(vector, np.ndarray) and np.array_equal(vector, np.arange(size))
    return Pick((axis,), () if is_whole else (vector,))


def flat_index(vectors: Sequence[Vector], sizes: Sequence[int]) -> Vector:
    """The row-major positions of some coordinates in an array of `sizes`."""
    flat = vectors[0]
    for vector, size in zip(vectors[1:], sizes[1:], strict=True):
        flat = add(flat * size, vector)
    return flat


def add(first: Vector, second: Vector) -> Vector:
    """Their sum, which stays a NumPy array if both are."""
    return tf.add(first, second) if tf.is_tensor(first) or tf.is_tensor(second) else first + second


def arrange(part: tf.Tensor, held: Sequence[object], wanted: Sequence[object]) -> tf.Tensor:
    """Transposes `part`, whose axes stand for `held`, so that they stand for `wanted`."""
    return transpose(part, [held.index(name) for name in wanted])


def take_along(tensor: tf.Tensor, axis: int, vector: Vector) -> tf.Tensor:
    """`tensor` at `vector` along `axis`. Evenly rising places are sliced, which is faster."""
    if isinstance(vector, np.ndarray) and len(vector):
        step = int(vector[1] - vector[0]) if len(vector) > 1 else 1
        if step > 0 and (np.diff(vector) == step).all():
            return tensor[
                (slice(None),) * axis + (slice(int(vector[0]), int(vector[-1]) + 1, step),)
            ]
    return gather_along(tensor, id_ops.as_vector(vector), axis)


def take(tensor: tf.Tensor, request: Request) -> tf.Tensor:
    """The requested part, from the whole of `tensor`."""
    tensor = shape_checks.ensure(tensor, request.shape)
    held: list[object] = list(range(len(request.shape)))
    for pick in sorted(request.picks, key=lambda pick: len(pick.axes)):
        start = min(map(held.index, pick.axes))
        others = [name for name in held if name not in pick.axes]
        if len(pick.axes) > 1:  # Its axes become one.
            tensor = arrange(tensor, held, [*others[:start], *pick.axes, *others[start:]])
            sizes, merged = sizes_of(tensor), math.prod(request.shape[a] for a in pick.axes)
            tensor = reshape(tensor, [*sizes[:start], merged, *sizes[start + len(pick.axes) :]])
        if not pick.is_whole:
            flat = flat_index(pick.coordinates, [request.shape[axis] for axis in pick.axes])
            tensor = take_along(tensor, start, flat)
        held = [*others[:start], pick, *others[start:]]
    return arrange(tensor, held, request.picks)


def take_early(tensor: tf.Tensor, request: Request) -> tf.Tensor:
    """`take`, which the other users of `tensor` then wait for, so it never keeps `tensor` alive.

    Left to itself, TensorFlow runs the op that became ready last, and may put this one off until
    the backward pass.
    """
    users, part = tensor.consumers(), take(tensor, request)
    vectors = [vector for pick in request.picks for vector in pick.coordinates]
    is_fixed = bool(vectors) and not any(map(tf.is_tensor, vectors))
    if is_fixed and tf.inside_function() and _needs_only(part, tensor):
        tf_names.run_before(part.op, users)
    return part


def _needs_only(part: tf.Tensor, source: tf.Tensor) -> bool:
    """Whether `part` waits for nothing but `source`. Otherwise a wait for it could be a circle."""
    return part is source or (
        part.graph is source.graph
        and not part.op.control_inputs
        and all(_needs_only(x, source) for x in part.op.inputs)
    )


def bounding_box(request: Request) -> tuple[Request, Request]:
    """The smallest box around a part, with its axes in order, and where the part lies in that."""
    box: dict[int, Pick] = {}
    within = []
    for pick in request.picks:
        if len(pick.axes) == 1:
            box[pick.axes[0]] = pick
            within.append(Pick(pick.axes))
            continue
        places = []
        for axis, vector in zip(pick.axes, pick.coordinates, strict=True):
            box[axis] = Pick((axis,))
            if isinstance(vector, np.ndarray):
                distinct, inverse = np.unique(vector, return_inverse=True)
                box[axis] = pick_along(axis, distinct, request.shape[axis])
            places.append(inverse if isinstance(vector, np.ndarray) else vector)
        within.append(Pick(pick.axes, tuple(places)))
    picks = tuple(box[axis] for axis in range(len(request.shape)))
    counts = [request.count(pick) for pick in picks]
    shape = tuple(None if tf.is_tensor(count) else count for count in counts)
    return dataclasses.replace(request, picks=picks), Request(shape, tuple(within))


def through_box(
    request: Request, compute: Callable[[Request], tf.Tensor | None]
) -> tf.Tensor | None:
    """The part, from a function that computes only boxes. None if that saves nothing."""
    box, within = bounding_box(request)
    values = None if all(pick.is_whole for pick in box.picks) else compute(box)
    return None if values is None else take(values, within)
