"""Runs each family of ops on every visible device, and prints a report. Exits with 1 on a fault."""

from __future__ import annotations

import argparse
import faulthandler
import functools
import itertools
import os
import platform
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple
from unittest import mock

import keras
import numpy as np
import tensorflow as tf

import tf_sparse_ops as tso
from tf_sparse_ops._private import library
from tf_sparse_ops.check._families import FAMILIES, Comparison, Wrap

_compiled = functools.partial(tf.function, jit_compile=True, autograph=False)


class _Mode(NamedTuple):
    wrap: Wrap
    xla_kernels: str  # The value of TSO_XLA_KERNELS.


_MODES = {
    "eager": _Mode(lambda step: step, "all"),
    "graph": _Mode(functools.partial(tf.function, autograph=False), "all"),
    "xla-kernels": _Mode(_compiled, "all"),
    "xla-portable": _Mode(_compiled, "none"),
}


def _versions() -> Iterator[str]:
    yield f"tf_sparse_ops {tso.__version__}, {'with' if library.has_cuda() else 'without'} CUDA"
    yield f"TensorFlow {tf.__version__}, Keras {keras.__version__}, NumPy {np.__version__}"
    yield f"Python {platform.python_version()} on {platform.platform()}"
    for number, card in enumerate(tf.config.get_visible_devices("GPU")):
        details = tf.config.experimental.get_device_details(card)
        toolkit = tf.sysconfig.get_build_info().get("cuda_version")
        yield f"GPU {number}: {details}. TensorFlow was built for CUDA {toolkit}"


def _why_skipped(device_type: str, family: str, mode: str) -> str | None:
    if device_type == "GPU" and not library.has_cuda():
        return "this build has no GPU kernels"
    if (
        family == "keys"
        and mode.startswith("xla")
        and (device_type, mode) != ("CPU", "xla-kernels")
    ):
        return "only our CPU kernels can change a key map"
    if family == "hashes" and mode.startswith("xla"):
        return "they are never compiled"
    return None


def _mismatch(one: Comparison) -> str | None:
    actual, expected = np.asarray(one.actual), np.asarray(one.expected)
    if actual.shape != expected.shape:
        return f"{one.name} has shape {actual.shape}, not {expected.shape}"
    actual = actual.astype(expected.dtype)
    wrong = actual != expected
    if one.tolerance:
        wrong = ~np.isclose(actual, expected, rtol=one.tolerance, atol=one.tolerance)
    if not wrong.any():
        return None
    first = tuple(np.argwhere(wrong)[0].tolist())
    return (
        f"{one.name} is wrong in {wrong.sum()} of {wrong.size} places. "
        f"At {list(first)} it is {actual[first]}, not {expected[first]}"
    )


def _fault(device: str, family: Callable[[Wrap], Iterator[Comparison]], mode: _Mode) -> str | None:
    try:
        with tf.device(device), mock.patch.dict(os.environ, TSO_XLA_KERNELS=mode.xla_kernels):
            return "; ".join(filter(None, map(_mismatch, family(mode.wrap)))) or None
    except Exception as error:  # It belongs in the report, and the other families still run.
        return f"{type(error).__name__}: {error}"


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status."""
    parser = argparse.ArgumentParser("python -m tf_sparse_ops.check", description=__doc__)
    parser.add_argument("--family", action="append", choices=FAMILIES, help="run only this one")
    parser.add_argument("--mode", action="append", choices=_MODES, help="run only in this way")
    chosen = parser.parse_args(arguments)
    devices = [one for one in tf.config.list_logical_devices() if one.device_type in ("CPU", "GPU")]
    print(*_versions(), "", sep="\n")
    counts = {"passed": 0, "FAILED": 0, "skipped": 0}
    for device, family, mode in itertools.product(
        devices, chosen.family or FAMILIES, chosen.mode or _MODES
    ):
        outcome, reason = "skipped", _why_skipped(device.device_type, family, mode)
        if reason is None:
            reason = _fault(device.name, FAMILIES[family], _MODES[mode])
            outcome = "FAILED" if reason else "passed"
        counts[outcome] += 1
        result = f"{outcome}: {reason}" if reason else outcome
        print(f"{device.name.removeprefix('/device:'):7}{family:18}{mode:14}{result}", flush=True)
    print("\n" + ", ".join(f"{count} {outcome.lower()}" for outcome, count in counts.items()))
    if all(device.device_type == "CPU" for device in devices):
        print("TensorFlow sees no GPU, so none was checked.")
    return int(counts["FAILED"] > 0)


if __name__ == "__main__":
    faulthandler.enable()  # If a kernel ends the process, this says which.
    tf.get_logger().setLevel("ERROR")  # Or the many small functions are taken for retracing.
    sys.exit(main())
