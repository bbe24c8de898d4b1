"""Compiles the shared libraries without Bazel, for `pip install` and the release."""

from __future__ import annotations

import argparse
import concurrent.futures
import hashlib
import os
import pathlib
import runpy
import shlex
import shutil
import subprocess
import types
from collections.abc import Sequence

from build_tools import cuda as cuda_finder
from build_tools import target

ROOT = pathlib.Path(__file__).resolve().parent.parent
RECIPE = types.SimpleNamespace(**runpy.run_path(str(ROOT / "build_tools/recipe.bzl")))

_MAX_JOBS = 8  # A file that includes TensorFlow takes about 1 GB to compile.


def compiler() -> list[str]:
    """Returns the command of the C++ compiler."""
    cxx = shlex.split(os.environ.get("CXX") or "c++")
    if not shutil.which(cxx[0]):
        raise SystemExit(f"The C++ compiler {cxx[0]!r} was not found. Install g++, or set CXX.")
    return cxx


def build(
    tensorflows: Sequence[target.TensorFlow],
    cuda: cuda_finder.Cuda | None,
    output: pathlib.Path,
    cache: pathlib.Path,
) -> None:
    """Writes an op library for each TensorFlow, and the CUDA library, into `output`.

    Reads `CXX` and `LDFLAGS`. Objects are kept in `cache` and reused while their inputs stay the
    same.
    """
    cxx = compiler()
    ldflags = shlex.split(os.environ.get("LDFLAGS", ""))
    versions = ", ".join(tensorflow.version for tensorflow in tensorflows)
    print(f"Building for TensorFlow {versions} on {cuda_finder.describe(cuda)}.", flush=True)
    output, cache = output.resolve(), cache.resolve()
    output.mkdir(parents=True, exist_ok=True)
    cache.mkdir(parents=True, exist_ok=True)
    toolchain = subprocess.check_output([*cxx, "--version"], text=True)

    pool = concurrent.futures.ThreadPoolExecutor(min(_MAX_JOBS, len(os.sched_getaffinity(0))))

    def start(
        patterns: list[str], command: list[str], version: str = ""
    ) -> list[concurrent.futures.Future[str]]:
        sources = sorted(path.relative_to(ROOT) for glob in patterns for path in ROOT.glob(glob))
        return [pool.submit(_compile, s, command, toolchain + version, cache) for s in sources]

    try:
        if cuda:
            nvcc = cuda.command(cxx)
            device = start(
                RECIPE.CUDA_SOURCES, nvcc + RECIPE.CUDA_FLAGS + cuda.flags(), cuda.version
            )
        core = start(RECIPE.CORE_SOURCES, cxx + RECIPE.CXX_FLAGS + RECIPE.CORE_FLAGS)
        flags = RECIPE.CXX_FLAGS + RECIPE.OPS_FLAGS + (RECIPE.OPS_CUDA_FLAGS if cuda else [])
        ops = {
            tf: start(
                RECIPE.OPS_SOURCES, [*cxx, *flags, f"-isystem{tf.directory}/include"], tf.version
            )
            for tf in tensorflows
        }
        if cuda:
            _run(
                *nvcc,
                *RECIPE.CUDA_LINK_FLAGS,
                f"-Xlinker=--version-script={RECIPE.CUDA_EXPORTS}",
                *(["-forward-unknown-to-host-compiler", *ldflags] if ldflags else []),
                *(job.result() for job in device),
                *("-o", str(output / RECIPE.CUDA_LIBRARY)),
            )
        for tf, jobs in ops.items():
            _run(
                *cxx,
                "-shared",
                *(job.result() for job in core + jobs),
                *([str(output / RECIPE.CUDA_LIBRARY)] if cuda else []),
                str(tf.directory / "libtensorflow_framework.so.2"),
                f"-Wl,--version-script={RECIPE.OPS_EXPORTS}",
                *RECIPE.OPS_LINK_FLAGS,
                *ldflags,
                *("-o", str(output / RECIPE.OPS_LIBRARY.format(*tf.minor))),
            )
    finally:
        pool.shutdown(cancel_futures=True)


def _compile(source: pathlib.Path, command: list[str], versions: str, cache: pathlib.Path) -> str:
    """Returns the object of `source`. `versions` stands for the compiler and system headers."""
    key = hashlib.sha256(repr((str(source), command, versions)).encode()).hexdigest()[:16]
    result, depfile, stamp = (cache / f"{source.stem}-{key}.{end}" for end in ("o", "d", "stamp"))

    def digest(contents: dict[str, bytes]) -> str:
        read = set(depfile.read_text().split())
        inputs = [item for item in sorted(contents.items()) if {item[0], f"./{item[0]}"} & read]
        return hashlib.sha256(repr(inputs).encode()).hexdigest()

    # Read before compiling, so that an edit made meanwhile leaves the object out of date.
    paths = [ROOT / source, *(path for glob in RECIPE.HEADERS for path in ROOT.glob(glob))]
    contents = {str(path.relative_to(ROOT)): path.read_bytes() for path in paths}
    if not (result.exists() and stamp.exists() and stamp.read_text() == digest(contents)):
        print(f"Compiling {source}", flush=True)
        stamp.unlink(missing_ok=True)
        _run(*command, "-I.", "-MMD", "-MF", str(depfile), "-c", str(source), "-o", str(result))
        stamp.write_text(digest(contents))
    return str(result)


def _run(*command: str) -> None:
    if subprocess.run(command, cwd=ROOT, check=False).returncode:
        raise SystemExit(f"This command failed: {shlex.join(command)}")


def main() -> None:
    """Builds for the TensorFlow of each interpreter on the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=pathlib.Path, required=True)
    parser.add_argument("--cache", type=pathlib.Path, required=True)
    parser.add_argument("pythons", nargs="+", metavar="PYTHON")
    arguments = parser.parse_args()
    tensorflows = [
        target.installed_in(python) or parser.error(f"{python} has no TensorFlow.")
        for python in arguments.pythons
    ]
    build(tensorflows, cuda_finder.find(), arguments.output, arguments.cache)


if __name__ == "__main__":
    main()
