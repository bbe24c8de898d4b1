"""Replaces a file so that it holds either all of its old content or all of the new."""

from __future__ import annotations

import contextlib
import os
import stat
import uuid
from collections.abc import Iterator

import tensorflow as tf

_PIECE = 2**26  # GFile copies what it is given, so a large file is written in pieces.


@contextlib.contextmanager
def os_errors(action: str, path: str) -> Iterator[None]:
    """A scope in which the errors of `tf.io.gfile` become Python's own."""
    kinds = {
        tf.errors.NotFoundError: FileNotFoundError,
        tf.errors.PermissionDeniedError: PermissionError,
    }
    try:
        yield
    except tf.errors.OpError as error:
        raise kinds.get(type(error), OSError)(f"Cannot {action} {path}: {error.message}") from None


def replace(path: str, content: bytes | memoryview) -> None:
    """Writes a draft beside `path`, and renames it. Any file system of `tf.io.gfile` will do."""
    is_local = _is_local(path)
    target = os.path.realpath(path.removeprefix("file://")) if is_local else path
    folder = os.path.dirname(target)
    if is_local and not os.path.isdir(folder):
        raise FileNotFoundError(f"Cannot write {path}, because {folder} is not a folder.")
    draft = os.path.join(folder, f".draft-{uuid.uuid4().hex}")
    try:
        with os_errors("write", path):
            guard = _local_draft(draft, target) if is_local else contextlib.nullcontext()
            with guard, tf.io.gfile.GFile(draft, "wb") as file:
                for start in range(0, len(content), _PIECE):
                    file.write(bytes(content[start : start + _PIECE]))
            tf.io.gfile.rename(draft, target, overwrite=True)
    except BaseException:
        with contextlib.suppress(tf.errors.OpError):
            tf.io.gfile.remove(draft)
        raise
    if is_local:
        # The file is in place by now, and some file systems cannot sync a folder.
        with contextlib.suppress(OSError), _opened(folder, os.O_RDONLY) as descriptor:
            os.fsync(descriptor)


def sync(path: str) -> None:
    """Waits until a file that has been written is on its disk. Remote ones are when closed."""
    if _is_local(path):
        with _opened(path.removeprefix("file://"), os.O_RDONLY) as descriptor:
            os.fsync(descriptor)


def _is_local(path: str) -> bool:
    return "://" not in path.removeprefix("file://")


@contextlib.contextmanager
def _local_draft(draft: str, target: str) -> Iterator[None]:
    """Makes a draft that nobody else can read, and in the end syncs it with the target's rights."""
    old = os.stat(target) if os.path.exists(target) else None
    with _opened(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if old else 0o666) as file:
        yield
        if old is not None:
            for owner in [(-1, old.st_gid), (old.st_uid, -1)]:
                with contextlib.suppress(OSError):  # Only root may give a file away.
                    os.fchown(file, *owner)
            os.fchmod(file, stat.S_IMODE(old.st_mode))
        os.fsync(file)


@contextlib.contextmanager
def _opened(path: str, flags: int, mode: int = 0o666) -> Iterator[int]:
    descriptor = os.open(path, flags, mode)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
