"""Picks the back end for the ops that are being traced."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import tensorflow as tf

from tf_sparse_ops._backends import xla_setting
from tf_sparse_ops._backends.custom_calls import CustomCalls
from tf_sparse_ops._backends.interface import Backend
from tf_sparse_ops._backends.kernels import Kernels
from tf_sparse_ops._backends.portable.backend import Portable
from tf_sparse_ops._backends.views import View
from tf_sparse_ops._private import library
from tf_sparse_ops._private.xla_names import in_xla

_KERNELS, _PORTABLE = Kernels(), Portable()


def backend_for(*views: View) -> Backend:
    """The back end for work on `views`, or on tensors alone if there are none."""
    if not in_xla():
        _refuse_old_cards(views)
        return _KERNELS
    device = xla_setting.kernel_device(view.handle.device for view in views)
    if device is None:
        return _PORTABLE
    if device == "GPU" and not library.has_cuda():
        raise ValueError('TSO_XLA_KERNELS = "all", but tf_sparse_ops was built without CUDA.')
    _refuse_old_cards(views)
    return CustomCalls("CPU" if device == "CPU" else "CUDA")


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
