"""Compiles and calls `bare_loop.cc`."""

from __future__ import annotations

import ctypes
import functools
import os
import pathlib
import shlex
import subprocess
import tempfile
import weakref
from typing import Any

import numpy as np

from benchmarks.harness import Contender
from benchmarks.workloads import BETAS, EPSILON, LEARNING_RATE, Columns, Rows


@functools.cache
def _library() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        source, output = pathlib.Path(__file__).with_suffix(".cc"), f"{folder}/bare_loop.so"
        flags = ["-O3", "-march=native", "-fno-math-errno", "-fopenmp", "-shared", "-fPIC"]
        subprocess.run(
            [*shlex.split(os.environ.get("CXX", "c++")), *flags, source, "-o", output], check=True
        )
        library = ctypes.CDLL(output)
    floats, ids, size = (
        np.ctypeslib.ndpointer(np.float32),
        np.ctypeslib.ndpointer(np.int64),
        ctypes.c_int64,
    )
    library.Allocate.argtypes, library.Allocate.restype = (
        [size, ctypes.c_bool],
        ctypes.POINTER(ctypes.c_float),
    )
    library.Free.argtypes = [ctypes.POINTER(ctypes.c_float), size]
    library.Adam.argtypes = [floats] * 3 + [ids, floats, size, size] + [ctypes.c_float] * 4
    library.AdamOnColumns.argtypes = [*library.Adam.argtypes[:7], size, *[ctypes.c_float] * 4]
    return library


def _zeros(work: Rows | Columns, huge_pages: bool) -> Any:
    data = _library().Allocate(work.rows * work.width, huge_pages)
    array = np.ctypeslib.as_array(data, (work.rows, work.width))
    weakref.finalize(array, _library().Free, data, array.size)
    return array


def adam(work: Rows, *, huge_pages: bool = False) -> Contender:
    """Sorting the ids and summing the repeated ones is not timed."""
    var, m, v = (_zeros(work, huge_pages) for _ in range(3))
    var[:] = work.table()
    start = var[work.watched]

    def inputs(step: int) -> tuple[Any, ...]:
        ids = work.ids(step)
        order = np.argsort(ids, kind="stable")
        ids, ordered = ids[order], work.gradient[order]
        first = np.diff(ids, prepend=-1) != 0
        sums = ordered[first]
        np.add.at(sums, np.cumsum(first)[~first] - 1, ordered[~first])
        size = LEARNING_RATE * np.sqrt(1 - BETAS[1] ** (step + 1)) / (1 - BETAS[0] ** (step + 1))
        return (
            var,
            m,
            v,
            ids[first],
            sums,
            len(sums),
            work.width,
            size,
            1 - BETAS[0],
            1 - BETAS[1],
            EPSILON,
        )

    return Contender(_library().Adam, inputs, lambda: var[work.watched] - start)


def adam_on_columns(work: Columns) -> Contender:
    """Sorting the columns, and the gradient with them, is not timed."""
    var, order = _zeros(work, huge_pages=False), np.argsort(work.key[1])
    var[:] = work.table()
    fixed = (var, 0 * work.part, 0 * work.part, work.key[1][order], work.gradient[:, order].copy())

    def inputs(step: int) -> tuple[Any, ...]:
        size = LEARNING_RATE * np.sqrt(1 - BETAS[1] ** (step + 1)) / (1 - BETAS[0] ** (step + 1))
        return *fixed, len(order), work.rows, work.width, size, 1 - BETAS[0], 1 - BETAS[1], EPSILON

    return Contender(_library().AdamOnColumns, inputs, lambda: var[work.key] - work.part)
