"""Picks the back end for the ops that are being traced."""

from __future__ import annotations

import functools
import os
from collections.abc import Sequence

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
        _refuse_old_cards(views)
        return _KERNELS
    setting = os.environ.get("TSO_XLA_KERNELS", "cpu")
    if setting not in _SETTINGS:
        raise ValueError(f"TSO_XLA_KERNELS = {setting!r}, but it must be one of {list(_SETTINGS)}.")
    devices = set(map(_device_type, views))
    if trackables.in_save_context() or len(devices) != 1 or devices - set(_SETTINGS[setting]):
        return _PORTABLE  # An export must run where this package is absent.
    if devices == {"GPU"} and not library.has_cuda():
        raise ValueError('TSO_XLA_KERNELS = "all", but tf_sparse_ops was built without CUDA.')
    _refuse_old_cards(views)
    return CustomCalls("CPU" if devices == {"CPU"} else "CUDA")


def _device_type(view: View) -> str | None:
    """Where XLA will run a function that uses `view`: beside its variable, if that is known."""
    if device := tf.DeviceSpec.from_string(view.handle.device).device_type:
        return device
    only_cpus = all(device.device_type == "CPU" for device in tf.config.get_visible_devices())
    return "CPU" if only_cpus else None


@functools.cache
def _old_cards() -> list[str]:
    """The ends of the names of the devices that are too old for our GPU kernels."""
    cards = tf.config.get_visible_devices("GPU") if library.has_cuda() else []
    details = map(tf.config.experimental.get_device_details, cards)
    return [
        f"GPU:{i}" for i, card in enumerate(details) if card.get("compute_capability", (7,)) < (7,)
    ]


def _refuse_old_cards(views: Sequence[View]) -> None:
    for card in _old_cards():
        if any(view.handle.device.endswith(card) for view in views):
            raise RuntimeError(
                f"A variable is on {card}, whose compute capability is below the 7.0 that "
                "tf_sparse_ops needs. Make it under tf.device('/CPU:0'), or on a newer GPU."
            )
