"""Finds the TensorFlow to build for. Run as a module, prints the requirement that installs it."""

from __future__ import annotations

import dataclasses
import json
import os
import pathlib
import subprocess
import sys
from collections.abc import Sequence

Minor = tuple[int, int]

SUPPORTED: tuple[Minor, ...] = ((2, 20), (2, 21), (2, 22))

# Reads metadata only: importing TensorFlow takes seconds.
_PROBE = """
import importlib.metadata as metadata, json
for name in ("tensorflow", "tensorflow-cpu", "tf-nightly", "tf-nightly-cpu"):
    for found in metadata.distributions(name=name):
        print(json.dumps([name, found.version, str(found.locate_file("tensorflow"))]))
"""


@dataclasses.dataclass(frozen=True)
class TensorFlow:
    """An installed TensorFlow."""

    distribution: str
    version: str
    directory: pathlib.Path

    @property
    def minor(self) -> Minor:
        """The part of the version that fixes the binary interface."""
        major, minor = self.version.split(".")[:2]
        return int(major), int(minor)


def installed_in(python: str, environment: dict[str, str] | None = None) -> TensorFlow | None:
    """Returns the TensorFlow that an interpreter would import."""
    lines = subprocess.check_output([python, "-c", _PROBE], env=environment).splitlines()
    if not lines:
        return None
    name, version, directory = json.loads(lines[0])
    return TensorFlow(name, version, pathlib.Path(directory))


def find() -> TensorFlow | None:
    """Returns the TensorFlow of the environment being installed into, or else of this process.

    pip hides the user's packages from a build through two variables, so the same interpreter sees
    them without those. uv builds with another interpreter; `TSO_PYTHON` then names the user's.
    """
    hiding = ("PYTHONPATH", "PYTHONNOUSERSITE")
    outside = {name: value for name, value in os.environ.items() if name not in hiding}
    python = os.environ.get("TSO_PYTHON") or sys.executable
    return installed_in(python, outside) or installed_in(sys.executable)


def specifier(minors: Sequence[Minor]) -> str:
    """Returns the version specifier of a run of minor versions."""
    first, last = min(minors), max(minors)
    if first == last:
        return f"=={first[0]}.{first[1]}.*"
    return f">={first[0]}.{first[1]},<{last[0]}.{last[1] + 1}"


def requirement(tensorflow: TensorFlow | None) -> str:
    """Returns a requirement that keeps the installed TensorFlow, or brings a supported one."""
    if tensorflow is None:
        return "tensorflow" + specifier(SUPPORTED)
    return tensorflow.distribution + specifier([tensorflow.minor])


if __name__ == "__main__":
    print(requirement(find()))
