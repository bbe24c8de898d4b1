"""setuptools' build backend, which also asks for TensorFlow if there is none to compile against."""

from __future__ import annotations

import os

from setuptools.build_meta import (
    build_editable,
    build_sdist,
    build_wheel,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

from build_tools import target

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_editable",
    "prepare_metadata_for_build_wheel",
]


def get_requires_for_build_wheel(config_settings: object = None) -> list[str]:
    """Returns what the installer must add to the build environment."""
    del config_settings
    if os.environ.get("TSO_LIBRARIES") or target.find():
        return []
    return [target.requirement(None)]


get_requires_for_build_editable = get_requires_for_build_wheel
