"""Shows what a delta holds, without a model."""

from __future__ import annotations

import dataclasses
import os

import numpy as np

from tf_sparse_ops._geometry.numpy_keys import Key
from tf_sparse_ops._tuning import delta_file
from tf_sparse_ops._tuning.delta_file import Entry
from tf_sparse_ops._tuning.text import table


@dataclasses.dataclass(frozen=True, eq=False)
class DeltaEntry:
    """Loading it does `weight[key] = values` to the weight that has `path`."""

    path: str
    key: Key
    values: np.ndarray


class DeltaEntries(list[DeltaEntry]):
    """A list of entries that prints as a table."""

    def __repr__(self) -> str:
        rows = [("Weight", "Key", "Shape", "Dtype", "Elements")]
        for one in self:
            facts = str(one.values.shape), one.values.dtype.name, f"{one.values.size:,}"
            rows.append((one.path, _as_text(one.key), *facts))
        return table([*rows, ("Total", "", "", "", f"{sum(one.values.size for one in self):,}")])


def read_delta(path: str | os.PathLike[str]) -> DeltaEntries:
    """Reads a file of `save_delta`, and checks that it is not damaged.

    >>> model = keras.Sequential([keras.Input([3]), keras.layers.Dense(2, name="top")], name="net")
    >>> tso.save_delta(model, "task.h5", slices=tso.select(model, {"kernel": [2, 0]}))
    >>> tso.read_delta("task.h5")
    Weight          Key          Shape   Dtype    Elements
    net/top/kernel  [[2, 0], :]  (2, 2)  float32  4
    Total                                         4

    Args:
        path: The file to read.

    Returns:
        A list that prints as a table. Each entry has the `path` of a weight, a NumPy `key` and the
        `values`, which loading assigns as `weight[key] = values` would.
    """
    delta = delta_file.read(path)
    return DeltaEntries(
        DeltaEntry(delta.weights[entry.weight].path, *_for_numpy(entry)) for entry in delta.entries
    )


def _for_numpy(entry: Entry) -> tuple[Key, np.ndarray]:
    """A key for the entry's region, and its values in the shape that NumPy gives that key."""
    region = entry.region
    values = entry.values.reshape(region.op_shape())
    if region.is_whole:
        return ..., values.copy()
    key: list[slice | np.ndarray] = [
        slice(None)
        if taken == range(size)
        else slice(taken.start, taken.stop if taken.stop >= 0 else None, taken.step)
        for taken, size in zip(region.ranges, region.parent_shape, strict=True)
    ]
    if axes := region.index_axes:
        for axis, ids in zip(axes, region.indices.reshape(-1, len(axes)).T, strict=True):
            key[axis] = ids
        # NumPy leaves the axis of the ids in place if their arrays are neighbours in the key.
        are_neighbours = max(axes) - min(axes) < len(axes)
        values = np.moveaxis(values, region.position, min(axes) if are_neighbours else 0)
    return tuple(key), values.copy()


def _as_text(key: Key) -> str:
    def text(part: slice | np.ndarray) -> str:
        if isinstance(part, np.ndarray):
            return f"[{', '.join(map(str, part[:3]))}{', ...' * (len(part) > 3)}]"
        bounds = [part.start, part.stop, *[part.step] * (part.step not in (None, 1))]
        return ":".join("" if bound is None else str(bound) for bound in bounds)

    return "[...]" if key is ... else f"[{', '.join(map(text, key))}]"
