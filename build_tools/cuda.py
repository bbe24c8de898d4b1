"""Decides whether to build the CUDA kernels, with which compiler and for which GPUs."""

from __future__ import annotations

import dataclasses
import os
import re
import shutil
import subprocess

# Device code runs on every later GPU of its major version, so one of each major is enough.
_DEFAULT_MAJORS = (7, 8, 9, 10, 12)
_OLDEST_CARD = 70  # Earlier ones lack __grid_constant__.
_OLDEST_DRIVERS = {12: 525, 13: 580}  # For each major version of CUDA.


@dataclasses.dataclass(frozen=True)
class Cuda:
    """A CUDA compiler and the compute capabilities to build for, ascending: 90 is sm_90."""

    nvcc: str
    version: str
    architectures: tuple[int, ...]

    def command(self, cxx: list[str]) -> list[str]:
        """Returns nvcc with the host compiler of `cxx`, less any launcher (ccache) or flags."""
        host = [word for word in cxx if not word.startswith("-")][-1]
        return [self.nvcc, f"-ccbin={shutil.which(host)}"]

    def flags(self) -> list[str]:
        """Returns nvcc's flags for device code of each architecture and PTX of the newest."""
        newest = self.architectures[-1]
        binaries = [f"-gencode=arch=compute_{n},code=sm_{n}" for n in self.architectures]
        return [*binaries, f"-gencode=arch=compute_{newest},code=compute_{newest}"]


def describe(cuda: Cuda | None) -> str:
    """Says what a build will run on."""
    if cuda is None:
        return "the CPU only"
    names = ", ".join(f"sm_{n}" for n in cuda.architectures)
    return f"the CPU and CUDA {cuda.version} ({names}; {cuda.nvcc})"


def find(*, for_this_machine: bool = False) -> Cuda | None:
    """Returns the CUDA to build with, or None for a CPU build.

    Args:
        for_this_machine: Unless the variables `TSO_CUDA` and `TSO_CUDA_ARCHS` say otherwise, build
            for the GPUs that are present, and so for none if there are none.
    """
    choice = os.environ.get("TSO_CUDA", "")
    if choice not in ("", "0", "1"):
        raise SystemExit(f"TSO_CUDA is {choice!r}. Set it to 0 or 1, or unset it.")
    if choice == "0":
        return None
    nvcc = _find_nvcc()
    if nvcc is None:
        if choice == "1":
            raise SystemExit("TSO_CUDA is 1, but nvcc was not found. Set CUDA_HOME.")
        return None
    wanted = _parse(os.environ.get("TSO_CUDA_ARCHS", ""))
    if for_this_machine and not wanted:
        present = _parse(_ask_driver("compute_cap"))
        if not present and choice != "1":
            return None
        wanted = {n for n in present if n >= _OLDEST_CARD} or present
    if wanted and min(wanted) < _OLDEST_CARD:
        raise SystemExit(
            f"The GPU kernels need sm_{_OLDEST_CARD} or later, which sm_{min(wanted)} is not. Set "
            "TSO_CUDA=0, and make the variables under tf.device('/CPU:0')."
        )

    version = re.findall(r"release (\d+\.\d+)", _output(nvcc, "--version"))[0]
    if float(version) < 12:
        raise SystemExit(
            f"{nvcc} is CUDA {version}. Set CUDA_HOME to CUDA 12 or later, or TSO_CUDA=0."
        )
    if for_this_machine or choice != "1":  # Otherwise the build may be meant for another machine.
        _check_driver(version)
    known = sorted(map(int, re.findall(r"sm_(\d+)\b", _output(nvcc, "--list-gpu-code"))))
    if unknown := sorted(wanted.difference(known)):
        raise SystemExit(
            f"CUDA {version} cannot build for {unknown}. Set TSO_CUDA_ARCHS to some of {known}, "
            "CUDA_HOME to another toolkit, or TSO_CUDA=0."
        )
    oldest = {n // 10: n for n in reversed(known)}
    default = {oldest[major] for major in _DEFAULT_MAJORS if major in oldest}
    return Cuda(nvcc, version, tuple(sorted(wanted or default)))


def _find_nvcc() -> str | None:
    if home := os.environ.get("CUDA_HOME"):
        found = shutil.which(f"{home}/bin/nvcc")
    else:
        found = shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")
    return found and os.path.realpath(found)


def _ask_driver(field: str) -> str:
    """A line for each GPU of this machine."""
    try:
        return _output("nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader")
    except (FileNotFoundError, subprocess.CalledProcessError):
        return ""


def _check_driver(version: str) -> None:
    driver = re.match(r"\d+", _ask_driver("driver_version"))
    needed = _OLDEST_DRIVERS.get(int(float(version)), max(_OLDEST_DRIVERS.values()))
    if driver and int(driver[0]) < needed:
        raise SystemExit(
            f"Code from CUDA {version} needs driver {needed} or later, but this machine has "
            f"{driver[0]}. Update the driver, set CUDA_HOME to a toolkit that it can run, or set "
            "TSO_CUDA=0."
        )


def _parse(text: str) -> set[int]:
    words = text.replace(",", " ").replace(".", "").split()
    if not all(word.isdigit() for word in words):
        raise SystemExit(f"{text!r} is not a list of GPU architectures. Set TSO_CUDA_ARCHS=80,90.")
    return set(map(int, words))


def _output(*command: str) -> str:
    return subprocess.check_output(command, text=True)
