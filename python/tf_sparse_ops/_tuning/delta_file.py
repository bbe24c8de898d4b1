"""The HDF5 file that holds a delta. docs/saving.md describes the format."""

from __future__ import annotations

import contextlib
import dataclasses
import io
import json
import math
import os
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import h5py
import numpy as np
import tensorflow as tf

from tf_sparse_ops._geometry.region import Region
from tf_sparse_ops._tuning import files

FORMAT = 2
_MARK = "tf_sparse_ops_delta"  # The attribute that holds the format's number.
_DAMAGE = (OSError, LookupError, OverflowError, RuntimeError, TypeError, ValueError, zlib.error)


@dataclasses.dataclass(frozen=True)
class BaseWeight:
    """A weight of the model that a delta is for.

    Attributes:
        path: Its path when the delta was saved.
        shape: Its shape.
        dtype: TensorFlow's name for its dtype.
        checksum: That of the values which the delta leaves alone. None checks nothing.
    """

    path: str
    shape: tuple[int, ...]
    dtype: str
    checksum: int | None


@dataclasses.dataclass(frozen=True, eq=False)
class Entry:
    """New `values` for a static `region` of the weight at position `weight` in a delta's list."""

    weight: int
    region: Region
    values: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False)
class Delta:
    """The weights of the base, the new values, and further facts about the file as a whole."""

    weights: Sequence[BaseWeight]
    entries: Sequence[Entry]
    attributes: Mapping[str, int | str] = dataclasses.field(default_factory=dict)


def bytes_of(values: np.ndarray) -> np.ndarray:
    """The bytes of an array of any dtype, in row-major order."""
    return np.ascontiguousarray(values).reshape(-1).view(np.uint8)


def checksum(values: np.ndarray) -> int:
    """The CRC-32 of an array's bytes."""
    return zlib.crc32(bytes_of(values).data)


def write(path: str | os.PathLike[str], delta: Delta) -> None:
    """Writes `delta`. Until all of it is stored, `path` keeps what it held."""
    fields = {
        "attributes": dict(delta.attributes),
        "weights": list(map(dataclasses.asdict, delta.weights)),
        "entries": [
            {"weight": e.weight, "region": e.region.to_config(), "checksum": checksum(e.values)}
            for e in delta.entries
        ],
    }
    manifest = np.frombuffer(json.dumps(fields).encode(), np.uint8)
    # HDF5 may ignore a write that fails, or crash on it, so the file is made in memory. From
    # version 1.10 on, it has checksums for its own structures.
    with h5py.File(content := io.BytesIO(), "w", libver=("v110", "v110")) as file:
        file.attrs[_MARK] = FORMAT
        file.attrs["manifest_checksum"] = checksum(manifest)
        file["manifest"] = manifest
        for number, entry in enumerate(delta.entries):
            file[f"values/{number}"] = bytes_of(entry.values)
    files.replace(os.fsdecode(path), content.getbuffer())


def read(
    path: str | os.PathLike[str], check: Callable[[list[BaseWeight]], object] = lambda _: None
) -> Delta:
    """Undoes `write`. Raises for a file that is not a whole and sound delta.

    `check` is shown the weights before any values are read, none of which exceed their weight.
    """
    path = os.fsdecode(path)
    with files.os_errors("read", path), tf.io.gfile.GFile(path, "rb") as stream:
        reader = _Reader(stream, path)
        with reader.file:
            fields = reader.manifest()
            with reader.reading("the list of weights"):
                weights = [
                    BaseWeight(str(w["path"]), tuple(w["shape"]), w["dtype"], w["checksum"])
                    for w in fields["weights"]
                ]
                listed, attributes = list(fields["entries"]), dict(fields["attributes"])
            check(weights)
            entries = [reader.entry(number, one, weights) for number, one in enumerate(listed)]
    return Delta(weights, list(filter(None, entries)), attributes)


class _CorruptError(ValueError):
    """A file is damaged, and the message says where."""


class _Reader:
    """HDF5 only tells where an array lies. Its bytes come from `stream`, and from nowhere else."""

    def __init__(self, stream: tf.io.gfile.GFile, path: str) -> None:
        self._stream, self._path, self._size = stream, path, stream.size()
        try:
            self.file = h5py.File(stream, "r")
        except (*_DAMAGE, tf.errors.OutOfRangeError) as error:
            raise ValueError(f"{path} is truncated, corrupt or no HDF5 file: {error}") from error

    @contextlib.contextmanager
    def reading(self, what: str) -> Iterator[None]:
        """A scope in which any sign of damage is reported as that of `what`."""
        try:
            yield
        except _CorruptError:
            raise
        except (*_DAMAGE, tf.errors.OutOfRangeError) as error:
            raise _CorruptError(
                f"{self._path} is corrupt: {what} cannot be read: {error}"
            ) from error

    def manifest(self) -> dict[str, Any]:
        with self.reading("its attributes"):
            attributes = {
                name: int(self.file.attrs[name])
                for name in (_MARK, "manifest_checksum")
                if name in self.file.attrs
            }
        if _MARK not in attributes:
            raise ValueError(f"{self._path} is an HDF5 file, but not one that save_delta wrote.")
        if attributes[_MARK] > FORMAT:
            raise ValueError(
                f"{self._path} is a delta in format {attributes[_MARK]}, but this release of "
                f"tf_sparse_ops reads formats up to {FORMAT}. Install a newer one."
            )
        with self.reading(what := "the list of weights"):
            data = self._bytes("manifest", None, attributes.get("manifest_checksum", -1), what)
            return dict(json.loads(data))

    def entry(self, number: int, fields: dict[str, Any], weights: list[BaseWeight]) -> Entry | None:
        """None if it holds no values."""
        with self.reading(f"entry {number}"):
            position, config = range(len(weights)).index(fields["weight"]), fields["region"]
            weight, count = weights[position], math.prod(config["shape"])
            dtype = np.dtype(tf.as_dtype(weight.dtype).as_numpy_dtype)
        with self.reading(what := f"the values for {weight.path}"):
            if tuple(config["parent_shape"]) != weight.shape or count > math.prod(weight.shape):
                raise ValueError(f"Their region does not fit its shape, {weight.shape}.")
            data = self._bytes(f"values/{number}", count * dtype.itemsize, fields["checksum"], what)
            if not count:
                return None
            region = Region.from_config(config)
            return Entry(position, region, np.frombuffer(data, dtype).reshape(region.shape))

    def _bytes(self, name: str, size: int | None, expected: int, what: str) -> bytes:
        """The array `name`, which must have `size` bytes if that is given."""
        node = self.file
        for level in name.split("/"):
            if not isinstance(node.get(level, getlink=True), h5py.HardLink):
                raise ValueError(f"{name} is missing, or is a link.")
            node = node[level]
        if not isinstance(node, h5py.Dataset) or node.dtype != np.uint8:
            raise ValueError(f"{name} is not an array of bytes.")
        if size not in (None, node.size):
            raise ValueError(f"{name} has {node.size} bytes, but {size} are needed.")
        start = node.id.get_offset() if node.size else 0
        if start is None or start + node.size > self._size:
            raise ValueError(f"{name} is not stored in one piece in the file itself.")
        self._stream.seek(start)
        data = self._stream.read(node.size)
        if zlib.crc32(data) != expected:
            raise _CorruptError(f"{self._path} is corrupt: the checksum of {what} is wrong.")
        return data
