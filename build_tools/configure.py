"""Records, for Bazel, the TensorFlow and CUDA to build with."""

from __future__ import annotations

import json
import shlex
import sys

from build_tools import cuda, libraries, target


def main() -> None:
    """Writes configured.bzl."""
    tensorflow = target.installed_in(sys.executable)
    if tensorflow is None:
        raise SystemExit(
            f"{sys.executable} has no TensorFlow. Set PYTHON to an interpreter that has, or run:\n"
            f"    {sys.executable} -m pip install '{target.requirement(None)}'"
        )
    toolkit = cuda.find()
    settings = {
        "PYTHON": sys.executable,
        "TENSORFLOW_REQUIREMENT": target.requirement(tensorflow),
        "TENSORFLOW_DIRECTORY": str(tensorflow.directory),
        "TENSORFLOW_MINOR": tensorflow.minor,
        "NVCC": shlex.join(toolkit.command(libraries.compiler())) if toolkit else "",
        "NVCC_ARCHITECTURE_FLAGS": toolkit.flags() if toolkit else [],
    }
    lines = [
        f"{name} = {json.dumps(value, ensure_ascii=False)}\n" for name, value in settings.items()
    ]
    (libraries.ROOT / "configured.bzl").write_text("# Written by configure.sh.\n" + "".join(lines))
    print(f"Building for TensorFlow {tensorflow.version} on {cuda.describe(toolkit)}.")


if __name__ == "__main__":
    main()
