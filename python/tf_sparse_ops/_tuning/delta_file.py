"""The HDF5 file that holds a delta. docs/saving.md describes the format."""

from __future__ import annotations

import dataclasses
import json
import os
import pathlib
import tempfile
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import h5py
import numpy as np
import tensorflow as tf

from tf_sparse_ops._geometry.region import Region

FORMAT = 2
_MARK = "tf_sparse_ops_delta"  # The attribute that holds the format's number.
_HDF5_ERRORS = (OSError, KeyError, RuntimeError, TypeError, ValueError)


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
    """Writes `delta`. Until all of it is on disk, `path` keeps what it held."""
    path = pathlib.Path(path)
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}, because {path.parent} is not a folder.")
    fields = {
        "attributes": dict(delta.attributes),
        "weights": list(map(dataclasses.asdict, delta.weights)),
        "entries": [
            {"weight": e.weight, "region": e.region.to_config(), "checksum": checksum(e.values)}
            for e in delta.entries
        ],
    }
    manifest = np.frombuffer(json.dumps(fields).encode(), np.uint8)
    with tempfile.TemporaryDirectory(prefix=".delta-", dir=path.parent) as folder:
        draft = pathlib.Path(folder, "draft.h5")
        # From this version on, HDF5 has checksums for its own structures.
        with h5py.File(draft, "w", libver=("v110", "v110")) as file:
            file.attrs[_MARK] = FORMAT
            file.attrs["manifest_checksum"] = checksum(manifest)
            file["manifest"] = manifest
            for number, entry in enumerate(delta.entries):
                file[f"values/{number}"] = bytes_of(entry.values)
        with draft.open("rb") as written:
            os.fsync(written.fileno())
        draft.replace(path)


def read(path: str | os.PathLike[str]) -> Delta:
    """Undoes `write`. Raises for a file that is not a whole and sound delta."""
    with open(path, "rb") as stream:  # A missing file gets Python's own error.
        try:
            file = h5py.File(stream, "r")
        except _HDF5_ERRORS as error:
            raise ValueError(f"{path} is truncated, corrupt or no HDF5 file: {error}") from error
        with file:
            fields = _read_manifest(file, path)
            weights = [
                BaseWeight(w["path"], tuple(w["shape"]), w["dtype"], w["checksum"])
                for w in fields["weights"]
            ]
            entries = []
            for number, entry in enumerate(fields["entries"]):
                weight, region = weights[entry["weight"]], Region.from_config(entry["region"])
                what = f"the values for {weight.path}"
                data = _read_bytes(file, f"values/{number}", entry["checksum"], path, what)
                values = data.view(tf.as_dtype(weight.dtype).as_numpy_dtype)
                entries.append(Entry(entry["weight"], region, values.reshape(region.shape)))
    return Delta(weights, entries, fields["attributes"])


def _read_manifest(file: h5py.File, path: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        attributes = dict(file.attrs)
    except _HDF5_ERRORS as error:
        raise ValueError(f"{path} is corrupt: its attributes cannot be read.") from error
    if _MARK not in attributes:
        raise ValueError(f"{path} is an HDF5 file, but not one that save_delta wrote.")
    if attributes[_MARK] > FORMAT:
        raise ValueError(
            f"{path} is a delta in format {attributes[_MARK]}, but this release of tf_sparse_ops "
            f"reads formats up to {FORMAT}. Install a newer one."
        )
    expected = attributes.get("manifest_checksum", -1)
    return json.loads(
        _read_bytes(file, "manifest", expected, path, "the list of weights").tobytes()
    )


def _read_bytes(
    file: h5py.File, name: str, expected: int, path: str | os.PathLike[str], what: str
) -> np.ndarray:
    try:
        data = np.asarray(file[name][()])
    except _HDF5_ERRORS as error:
        raise ValueError(f"{path} is corrupt: {what} cannot be read.") from error
    if data.dtype != np.uint8 or checksum(data) != expected:
        raise ValueError(f"{path} is corrupt: the checksum of {what} is wrong.")
    return data
