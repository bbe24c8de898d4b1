"""Finds and loads the op library that was built for the installed TensorFlow."""

from __future__ import annotations

import ctypes
import functools
import json
import pathlib
import re
import types
from typing import Any

import tensorflow as tf

_DIRECTORY = pathlib.Path(__file__).resolve().parent.parent / "_lib"
_FILE_NAME = re.compile(r"libtso_ops_tf(\d+)_(\d+)\.so")


def library_path() -> str:
    """Returns the op library for the installed TensorFlow, for `tf.load_op_library`.

    Raises:
        ImportError: If the package was not built for this minor version of TensorFlow.
    """
    matches = (_FILE_NAME.fullmatch(path.name) for path in sorted(_DIRECTORY.glob("*.so")))
    built = {".".join(match.groups()): match.string for match in matches if match}
    installed = ".".join(tf.__version__.split(".")[:2])
    if installed not in built:
        found = f"was built for TensorFlow {', '.join(built)}" if built else "has no op library"
        raise ImportError(
            f"tf_sparse_ops {found}, but TensorFlow {tf.__version__} is installed. To build it for "
            "this TensorFlow, run in a checkout of its source:\n"
            "    python -m pip install --force-reinstall --no-deps --no-cache-dir ."
        )
    return str(_DIRECTORY / built[installed])


@functools.cache
def load() -> types.ModuleType:
    """Returns the generated Python wrappers of the ops."""
    module: types.ModuleType = tf.load_op_library(library_path())
    return module


def has_cuda() -> bool:
    """Whether the package was built with GPU kernels."""
    return (_DIRECTORY / "libtso_cuda.so").exists()


def describe_rules() -> dict[str, dict[str, Any]]:
    """What each C++ rule has declared, by its name."""
    load()
    describe = ctypes.CDLL(library_path()).TsoDescribeRules
    describe.restype = ctypes.c_char_p
    return json.loads(describe())
