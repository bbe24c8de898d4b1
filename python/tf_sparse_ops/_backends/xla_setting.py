"""Says on which devices a function that XLA compiles may call our kernels."""

from __future__ import annotations

import os
from collections.abc import Iterable

import tensorflow as tf

from tf_sparse_ops._private import trackables

# For each value of TSO_XLA_KERNELS, the types of device on which XLA calls our kernels.
_SETTINGS = {"none": (), "cpu": ("CPU",), "all": ("CPU", "GPU")}


def kernel_device(devices: Iterable[str]) -> str | None:
    """The type of device whose kernels XLA calls for variables on `devices`, or None for none."""
    setting = os.environ.get("TSO_XLA_KERNELS", "cpu")
    if setting not in _SETTINGS:
        raise ValueError(f"TSO_XLA_KERNELS = {setting!r}, but it must be one of {list(_SETTINGS)}.")
    types = set(map(_device_type, devices))
    # An export must run where this package is absent.
    if trackables.in_save_context() or len(types) != 1 or types - set(_SETTINGS[setting]):
        return None
    return types.pop()


def _device_type(device: str) -> str | None:
    """Where XLA will run a function that uses a variable on `device`, if that is known."""
    if found := tf.DeviceSpec.from_string(device).device_type:
        return found
    only_cpus = all(one.device_type == "CPU" for one in tf.config.get_visible_devices())
    return "CPU" if only_cpus else None
