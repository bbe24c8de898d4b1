"""Recognizes entries of a product that form equal blocks, so that a batched product gives them."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection

import numpy as np
import tensorflow as tf

from tf_sparse_ops._gradients.parts.picks import Pick, Request, flat_index


@dataclasses.dataclass(frozen=True)
class Blocks:
    """A pick that lists one block after another, each row by row.

    Attributes:
        shape: The number of blocks, and the height and width of each.
        rows: The rows of all blocks, in order.
        columns: Their columns.
    """

    shape: tuple[int, int, int]
    rows: Pick
    columns: Pick

    @staticmethod
    def of(pick: Pick, request: Request, row_axes: Collection[int]) -> Blocks | None:
        """The blocks of `pick`, if it has any whose rows are places on `row_axes`."""
        sides = [
            pick.renamed({axis: axis for axis in pick.axes if (axis in row_axes) == is_row})
            for is_row in (True, False)
        ]
        if sides[0] is None or sides[1] is None or any(map(tf.is_tensor, pick.coordinates)):
            return None
        rows, columns = (
            flat_index(side.coordinates, [request.shape[axis] for axis in side.axes])
            for side in (sides[0], sides[1])
        )
        width = _first_run(rows)
        height = _first_run(columns[::width])
        if min(height, width) == 1 or len(rows) % (height * width):
            return None
        shape = (len(rows) // (height * width), height, width)
        rows, columns = rows.reshape(shape), columns.reshape(shape)
        if (rows != rows[:, :, :1]).any() or (columns != columns[:, :1]).any():
            return None
        edges = (
            Pick(
                side.axes, tuple(vector.reshape(shape)[key].ravel() for vector in side.coordinates)
            )
            for side, key in [(sides[0], np.s_[:, :, 0]), (sides[1], np.s_[:, 0])]
        )
        return Blocks(shape, *edges)


def _first_run(values: np.ndarray) -> int:
    """How many values at the start are equal."""
    return int(np.argmax(values != values[0])) or len(values)
