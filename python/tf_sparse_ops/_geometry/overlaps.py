"""Finds which regions share an element, in time about linear in their number."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tf_sparse_ops._geometry.region import Region

Integers = NDArray[np.int64]


def _runs(region: Region, axis: int) -> tuple[Integers, Integers]:
    """The starts and stops of the runs of neighbouring coordinates that `region` has on `axis`."""
    taken = region.ranges[axis]
    if axis in region.index_axes:
        starts = region.indices.reshape(len(region.indices), -1)[:, region.index_axes.index(axis)]
    elif len(taken) == 1 or abs(taken.step) == 1:
        low, high = sorted((taken[0], taken[-1]))
        return np.array([low]), np.array([high + 1])
    else:
        starts = np.arange(taken.start, taken.stop, taken.step)
    return starts, starts + 1


class RegionIndex:
    """Some static regions of one parent, sorted by where they lie.

    Each axis is cut wherever a region starts or stops. That makes a grid of cells, each of which
    lies wholly inside or wholly outside of each region. A large block is usually a single cell.
    """

    def __init__(self, regions: Sequence[Region]) -> None:
        present = [region for region in regions if not region.is_empty]
        self._cuts = [
            np.unique(np.concatenate([[0], *(end for r in present for end in _runs(r, axis))]))
            for axis in range(len(regions[0].parent_shape))
        ]
        cells = [self._cells(region) for region in regions]
        order = np.argsort(np.concatenate(cells), kind="stable")
        self._sorted = np.concatenate(cells)[order]
        self._owners = np.repeat(np.arange(len(regions)), list(map(len, cells)))[order]

    def _cells(self, region: Region) -> Integers:
        """The number of each cell that `region` touches, once."""
        if region.is_empty:
            return np.zeros(0, np.int64)
        gathered, strided, pitch = np.zeros(1, np.int64), [], 1
        for axis, cuts in enumerate(self._cuts):
            starts, stops = _runs(region, axis)
            cells = np.searchsorted(cuts, starts, "right") - 1
            if axis in region.index_axes:
                gathered = gathered + cells * pitch
            elif len(starts) == 1:
                strided.append(np.arange(cells[0], np.searchsorted(cuts, stops[0])) * pitch)
            else:
                strided.append(np.unique(cells) * pitch)
            pitch *= len(cuts)
        return functools.reduce(np.add.outer, strided, np.unique(gathered)).ravel()

    def meeting(self, region: Region) -> list[int]:
        """The positions of the regions that share an element with `region`, in order."""
        cells = self._cells(region)
        firsts = np.searchsorted(self._sorted, cells)
        counts = np.searchsorted(self._sorted, cells, "right") - firsts
        places = np.repeat(firsts - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())
        return [int(owner) for owner in np.unique(self._owners[places])]

    def first_overlap(self) -> tuple[int, int] | None:
        """The positions of two regions that share an element, if any do."""
        shared = np.flatnonzero(self._sorted[1:] == self._sorted[:-1])
        if len(shared) == 0:
            return None
        return int(self._owners[shared[0]]), int(self._owners[shared[0] + 1])
