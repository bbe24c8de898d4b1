"""Adds the op libraries to the wheel, and the dependencies that follow from them.

The libraries are compiled here, unless `TSO_LIBRARIES` names a folder of finished ones.
"""

from __future__ import annotations

import os
import pathlib
import re
import shutil

import setuptools
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py

from build_tools import cuda, libraries, target

PREBUILT = os.environ.get("TSO_LIBRARIES")
TENSORFLOW = target.find()


def served_minors() -> list[target.Minor]:
    """Returns the versions of TensorFlow that the wheel has a library for."""
    if not PREBUILT:
        return [TENSORFLOW.minor] if TENSORFLOW else list(target.SUPPORTED)
    name = libraries.RECIPE.OPS_LIBRARY.format(r"(\d+)", r"(\d+)")
    found = (re.fullmatch(name, path.name) for path in pathlib.Path(PREBUILT).glob("*.so"))
    minors = [(int(match[1]), int(match[2])) for match in found if match]
    if not minors:
        raise SystemExit(f"TSO_LIBRARIES is {PREBUILT}, which holds no op library.")
    return minors


class BuildPackage(build_py):
    """Copies the Python files and adds `_lib/`."""

    def run(self) -> None:
        """Starts from an empty folder, so that nothing of an earlier build reaches the wheel."""
        shutil.rmtree(pathlib.Path(self.build_lib, "tf_sparse_ops"), ignore_errors=True)
        super().run()
        output = pathlib.Path("python" if self.editable_mode else self.build_lib)
        output /= "tf_sparse_ops/_lib"
        shutil.rmtree(output, ignore_errors=True)
        output.mkdir(parents=True)
        if PREBUILT:
            for library in pathlib.Path(PREBUILT).glob("*.so"):
                shutil.copyfile(library, output / library.name)
        elif TENSORFLOW:
            toolkit = cuda.find(for_this_machine=True)
            libraries.build([TENSORFLOW], toolkit, output, pathlib.Path("build/objects"))
        else:
            raise SystemExit("A build without isolation needs TensorFlow. Install it first.")


class PlatformDistribution(setuptools.Distribution):
    """A distribution with machine code, though it has no extension module."""

    def has_ext_modules(self) -> bool:
        """Makes the wheel specific to the platform."""
        return True


class AnyPythonWheel(bdist_wheel):
    """The libraries do not use Python's C API, so one wheel serves every Python 3."""

    def get_tag(self) -> tuple[str, str, str]:
        """Keeps only the platform of the default tag."""
        return "py3", "none", super().get_tag()[2]


DISTRIBUTION = TENSORFLOW.distribution if TENSORFLOW else "tensorflow"
VERSIONS = target.specifier(served_minors())

setuptools.setup(
    distclass=PlatformDistribution,
    cmdclass={"build_py": BuildPackage, "bdist_wheel": AnyPythonWheel},
    install_requires=[DISTRIBUTION + VERSIONS, "keras>=3.12,<3.17", "numpy"],
    extras_require={
        "test": ["pytest>=8", "pytest-xdist", "hypothesis", "portpicker", "setuptools>=77"]
        # tf_keras requires `tensorflow`, whose files would overwrite those of `tensorflow-cpu`.
        + (["tf_keras" + VERSIONS] if DISTRIBUTION == "tensorflow" else []),
        "examples": ["matplotlib", "tqdm"],
        "dev": ["clang-format==23.1.5", "import-linter>=2.7,<3", "mypy==2.5.0", "ruff==0.17.8"],
    },
)
