"""The files of a checkpoint: one from each worker, and an index. docs/formats.md describes them."""

from __future__ import annotations

import dataclasses
import json
import math
import os
import re
import uuid
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_sparse_ops._backends.workers import Workers
from tf_sparse_ops._tuning import delta_file, files

FORMAT = 3
_INDEX = "checkpoint.json"
_DATA_FILE = re.compile(r"[0-9a-f]{32}-\d+\.bin")
_BYTES_AT_A_TIME = 2**20


def stretches(shape: Sequence[int], dtype: str, rows: range | None = None) -> Iterator[range]:
    """Runs of an array's rows, or of some of them, that are small enough to copy."""
    rows = range(math.prod(shape[:1])) if rows is None else rows
    count = max(_BYTES_AT_A_TIME // max(math.prod(shape[1:]) * tf.as_dtype(dtype).size, 1), 1)
    return (rows[start : start + count] for start in range(0, len(rows), count))


@dataclasses.dataclass(frozen=True)
class Block:
    """An array in a file. `checksum` is the CRC-32 of its bytes."""

    file: str
    offset: int
    shape: Sequence[int]
    dtype: str
    checksum: int

    @property
    def _row_bytes(self) -> int:
        return int(math.prod(self.shape[1:]) * tf.as_dtype(self.dtype).size)

    def _bytes(self, rows: range) -> bytes:
        with files.os_errors("read", self.file), tf.io.gfile.GFile(self.file, "rb") as stream:
            stream.seek(self.offset + rows.start * self._row_bytes)
            return bytes(stream.read(len(rows) * self._row_bytes))

    def check(self) -> None:
        """Raises if the file does not hold what was written."""
        found = 0
        for rows in stretches(self.shape, self.dtype):
            found = zlib.crc32(self._bytes(rows), found)
        if found != self.checksum:
            raise ValueError(f"{self.file} is truncated or corrupt.")

    def read(self, rows: range | None = None) -> np.ndarray:
        """A run of rows, or the whole array."""
        data = self._bytes(range(math.prod(self.shape[:1])) if rows is None else rows)
        shape = self.shape if rows is None else (len(rows), *self.shape[1:])
        return np.frombuffer(data, tf.as_dtype(self.dtype).as_numpy_dtype).reshape(shape)


@dataclasses.dataclass(frozen=True)
class Written:
    """An array that this worker writes, a few rows at a time."""

    shape: Sequence[int]
    dtype: str
    parts: Iterable[np.ndarray]


def write(
    folder: str, workers: Workers, arrays: Mapping[int, Written], fields: Mapping[str, object]
) -> None:
    """Each worker writes its numbered arrays. Then the chief replaces the index in one step."""
    token = workers.tell(uuid.uuid4().hex)[0]
    names = [f"{token}-{rank}.bin" for rank in range(workers.count)]

    def commit(blocks: list[dict[str, Any]]) -> None:
        for number, name in zip(workers.numbers, names, strict=True):
            if not tf.io.gfile.exists(os.path.join(folder, name)):
                raise FileNotFoundError(
                    f"The chief does not find worker {number}'s file in {folder}. All workers must "
                    "save to one folder, on a file system that they share."
                )
        index = {"format": FORMAT, **fields, "blocks": blocks}
        files.replace(os.path.join(folder, _INDEX), json.dumps(index).encode())

    own = os.path.join(folder, names[workers.rank])
    blocks = workers.tell(workers.together(lambda: _write_arrays(own, arrays)))
    workers.on_chief(lambda: commit(blocks))
    workers.on_chief(lambda: _remove_data(folder, but=names))  # Also those of a save that failed.


def _write_arrays(path: str, arrays: Mapping[int, Written]) -> dict[int, dict[str, Any]]:
    blocks, offset = {}, 0
    with files.os_errors("write", path):
        tf.io.gfile.makedirs(os.path.dirname(path))
        with tf.io.gfile.GFile(path, "wb") as stream:
            stream.write(b"")  # The file is made even if it stays empty.
            for number, array in arrays.items():
                start, checksum = offset, 0
                for part in array.parts:
                    stream.write(data := delta_file.bytes_of(part).tobytes())
                    offset, checksum = offset + len(data), zlib.crc32(data, checksum)
                block = Block(os.path.basename(path), start, array.shape, array.dtype, checksum)
                blocks[number] = dataclasses.asdict(block)
    files.sync(path)
    return blocks


def _remove_data(folder: str, but: Sequence[str] = ()) -> None:
    with files.os_errors("remove old files from", folder):
        for name in tf.io.gfile.listdir(folder):
            if _DATA_FILE.fullmatch(name) and name not in but:
                tf.io.gfile.remove(os.path.join(folder, name))


def exists(folder: str) -> bool:
    """Whether `folder` holds a complete checkpoint."""
    return bool(tf.io.gfile.exists(os.path.join(folder, _INDEX)))


def remove(folder: str) -> None:
    """Removes the checkpoint, and the folder unless that holds anything else."""
    if exists(folder):
        tf.io.gfile.remove(os.path.join(folder, _INDEX))
        _remove_data(folder)
        if not tf.io.gfile.listdir(folder):
            tf.io.gfile.rmtree(folder)


def read(folder: str) -> tuple[dict[str, Any], dict[int, list[Block]]]:
    """The fields of the index, and for each array the blocks that workers wrote, in their order."""
    path, blocks = os.path.join(folder, _INDEX), dict[int, list[Block]]()
    if not exists(folder):
        raise FileNotFoundError(f"{folder} holds no complete checkpoint: {_INDEX} is missing.")
    with files.os_errors("read", path), tf.io.gfile.GFile(path, "rb") as stream:
        text = stream.read()
    try:
        fields = json.loads(text)
        for own in fields["blocks"] if fields["format"] <= FORMAT else ():
            for number, block in own.items():
                if not _DATA_FILE.fullmatch(block["file"]):
                    raise ValueError(f"It names the file {block['file']!r}.")
                located = block | {"file": os.path.join(folder, block["file"])}
                blocks.setdefault(int(number), []).append(Block(**located))
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is corrupt: {error}") from error
    if fields["format"] > FORMAT:
        raise ValueError(
            f"{path} is in format {fields['format']}, but this release of tf_sparse_ops reads "
            f"formats up to {FORMAT}. Install a newer one."
        )
    return fields, blocks
