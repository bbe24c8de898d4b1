"""Picks the back end for the ops that are being traced."""

from __future__ import annotations

import os

import tensorflow as tf

from tf_sparse_ops._backends.custom_calls import CustomCalls
from tf_sparse_ops._backends.interface import Backend
from tf_sparse_ops._backends.kernels import Kernels
from tf_sparse_ops._backends.portable.backend import Portable
from tf_sparse_ops._backends.views import View
from tf_sparse_ops._private import library, trackables
from tf_sparse_ops._private.xla_names import in_xla

_KERNELS, _PORTABLE = Kernels(), Portable()
# For each value of TSO_XLA_KERNELS, the types of device on which XLA calls our kernels.
_SETTINGS = {"none": (), "cpu": ("CPU",), "all": ("CPU", "GPU")}


def backend_for(*views: View) -> Backend:
    """The back end for work on `views`, or on tensors alone if there are none."""
    if not in_xla():
        return _KERNELS
    setting = os.environ.get("TSO_XLA_KERNELS", "cpu")
    if setting not in _SETTINGS:
        raise ValueError(f"TSO_XLA_KERNELS = {setting!r}, but it must be one of {list(_SETTINGS)}.")
    devices = set(map(_device_type, views))
    if trackables.in_save_context() or len(devices) != 1 or devices - set(_SETTINGS[setting]):
        return _PORTABLE  # An export must run where this package is absent.
    if devices == {"GPU"} and not library.has_cuda():
        raise ValueError('TSO_XLA_KERNELS = "all", but tf_sparse_ops was built without CUDA.')
    return CustomCalls("CPU" if devices == {"CPU"} else "CUDA")


def _device_type(view: View) -> str | None:
    """Where XLA will run a function that uses `view`: beside its variable, if that is known."""
    if device := tf.DeviceSpec.from_string(view.handle.device).device_type:
        return device
    only_cpus = all(device.device_type == "CPU" for device in tf.config.get_visible_devices())
    return "CPU" if only_cpus else None
