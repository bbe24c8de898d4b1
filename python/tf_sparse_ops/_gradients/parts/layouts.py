"""Parts of transposes and reshapes: the same elements, under other coordinates."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf

from tf_sparse_ops._geometry.sizes import as_shape, reshape
from tf_sparse_ops._gradients.parts import picks
from tf_sparse_ops._gradients.parts.picks import Pick, Request, Solve, Vector

RESHAPES = ("Reshape", "Squeeze", "ExpandDims")


def part_of_transpose(op: tf.Operation, request: Request, solve: Solve) -> tf.Tensor | None:
    """The rule for `Transpose`."""
    given = op.inputs[1]
    is_inverse = given.op.type == "InvertPermutation"  # As in the gradient of a transpose.
    order = tf.get_static_value(given.op.inputs[0] if is_inverse else given)
    if order is None or len(order) != len(request.shape):
        return None
    order = np.argsort(order % len(order)) if is_inverse else order
    names = {axis: int(source) % len(order) for axis, source in enumerate(order)}
    shape = tuple(request.shape[axis] for axis in sorted(names, key=names.__getitem__))
    moved = tuple(filter(None, (pick.renamed(names) for pick in request.picks)))
    return solve(op.inputs[0], Request(shape, moved, request.is_gradient))


def part_of_reshape(op: tf.Operation, request: Request, solve: Solve) -> tf.Tensor | None:
    """The rule for `RESHAPES`."""
    shape = _input_shape(op, request)
    if shape is None:
        return None
    # A block is a run of output axes that holds the same elements as a run of input axes. Picks
    # that share a block become one. `stands_for` tells the requested picks that each is made of.
    rank = len(request.shape)  # Until the end, input axes are numbered from here.
    both = Request((*request.shape, *shape), ())
    stands_for = {pick: [pick] for pick in request.picks}
    for outer, inner in _blocks(request.shape, shape):
        touched = [pick for pick in stands_for if set(pick.axes) & set(outer)]
        originals = [original for pick in touched for original in stands_for.pop(pick)]
        first, *rest = _in_input(both, touched, outer, [rank + axis for axis in inner])
        stands_for |= {first: originals} | {pick: [] for pick in rest}
    names = {rank + axis: axis for axis in range(len(shape))}
    moved = list(filter(None, (pick.renamed(names) for pick in stands_for)))
    moved += [Pick((axis,)) for axis, size in enumerate(shape) if size == 1]
    part = solve(op.inputs[0], dataclasses.replace(request, shape=shape, picks=tuple(moved)))
    held = [original for originals in stands_for.values() for original in originals]
    return picks.arrange(reshape(part, list(map(request.count, held))), held, request.picks)


def _input_shape(op: tf.Operation, request: Request) -> tuple[int, ...] | None:
    """The shape that the input must have, if that and the output's are known."""
    shape = op.inputs[0].shape
    if shape.rank is None or None in request.shape or math.prod(request.shape) <= 1:
        return None
    # The number of elements settles one unknown size, of the input and of the output.
    if op.outputs[0].shape.rank is None or list(op.outputs[0].shape).count(None) > 1:
        return None
    total, known = math.prod(request.shape), math.prod(size for size in shape if size is not None)
    sizes = tuple(total // max(known, 1) if size is None else size for size in shape)
    return sizes if list(shape).count(None) <= 1 and math.prod(sizes) == total else None


def _blocks(outer: Sequence[int], inner: Sequence[int]) -> Iterator[tuple[list[int], list[int]]]:
    """Pairs runs of axes. An output axis of size 1 joins a neighbour; an input one is left out."""
    outs, ins = list(range(len(outer))), [axis for axis, size in enumerate(inner) if size > 1]
    while ins:
        left, right = [outs.pop(0)], [ins.pop(0)]
        while (gap := math.prod(outer[a] for a in left) - math.prod(inner[a] for a in right)) != 0:
            (left if gap < 0 else right).append((outs if gap < 0 else ins).pop(0))
        yield (left if ins else left + outs), right


def _in_input(both: Request, touched: list[Pick], outer: list[int], inner: list[int]) -> list[Pick]:
    """Picks on the axes `inner` for the elements that `touched` has on the axes `outer`."""
    if all(pick.is_whole for pick in touched) and [pick.axes[0] for pick in touched] == outer:
        return [Pick((axis,)) for axis in inner]
    columns = _every_combination(both, touched)
    flat = picks.flat_index([columns.pop(axis) for axis in outer], [both.shape[a] for a in outer])
    for axis in reversed(inner):
        flat, columns[axis] = flat // both.shape[axis], flat % both.shape[axis]
    if len(columns) == 1:
        return [picks.pick_along(inner[0], columns[inner[0]], both.shape[inner[0]])]
    return [Pick(tuple(columns), tuple(columns.values()))]


def _every_combination(request: Request, some: list[Pick]) -> dict[int, Vector]:
    """The coordinates on each axis of every combination of places, in row-major order."""
    counts, columns = list(map(request.count, some)), {}
    for i, pick in enumerate(some):
        key = (None,) * i + (slice(None),) + (None,) * (len(some) - i - 1)
        for axis, vector in zip(pick.axes, request.vectors(pick), strict=True):
            if any(map(tf.is_tensor, (vector, *counts))):
                columns[axis] = tf.reshape(tf.broadcast_to(vector[key], as_shape(counts)), [-1])
            else:
                columns[axis] = np.broadcast_to(vector[key], counts).ravel()
    return columns
