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
from benchmarks.workloads import BETAS, EPSILON, LEARNING_RATE, Columns, Rows, Tables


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
    library.WholeAdamStep.argtypes = [*library.Adam.argtypes[:7], ctypes.c_bool]
    library.AddRows.argtypes = [floats, ids, floats, ids, size, size, ctypes.c_bool]
    return library


def _zeros(work: Rows | Columns | Tables, huge_pages: bool) -> Any:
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


def whole_adam_step(work: Rows, *, is_exact: bool) -> Contender:
    """The arithmetic and the memory traffic of a lookup and its update, with no loss between."""
    arrays, rows = [_zeros(work, huge_pages=True) for _ in range(3)], work.gradient.copy()
    for array in arrays:
        array[:] = 1

    def inputs(step: int) -> tuple[Any, ...]:
        ids = np.unique(work.ids(step))
        return *arrays, ids, rows, len(ids), work.width, is_exact

    return Contender(_library().WholeAdamStep, inputs)


def tables(work: Tables, accumulation_steps: int | None = None) -> Contender:
    """The memory traffic of a step on many tables, whose gradients may be summed first."""
    weights = [_zeros(work, huge_pages=True) for _ in range(work.tables)]
    totals = [_zeros(work, huge_pages=True) for _ in weights] if accumulation_steps else weights
    sums, bags = np.zeros_like(work.gradient), np.repeat(np.arange(work.batch), work.bag)

    def inputs(step: int) -> tuple[list[tuple[Any, ...]]]:
        batch, calls = work.ids(step).reshape(work.tables, -1), []
        for table, ids in zip(weights, batch, strict=True):
            calls.append((sums, bags, table, ids, len(ids), work.width, False))
        for total, ids in zip(totals, batch, strict=True):
            order = np.argsort(ids)
            calls.append((total, ids[order], sums, bags[order], len(ids), work.width, False))
        if accumulation_steps and step % accumulation_steps == 0:
            recent = np.stack([work.ids(step + i) for i in range(accumulation_steps)], 1)
            for table, total, ids in zip(weights, totals, map(np.unique, recent), strict=True):
                calls.append((table, ids, total, ids, len(ids), work.width, True))
        return (calls,)

    def run(calls: list[tuple[Any, ...]]) -> None:
        for arguments in calls:
            _library().AddRows(*arguments)

    return Contender(run, inputs, run_several=lambda steps: [run(*step) for step in steps])
