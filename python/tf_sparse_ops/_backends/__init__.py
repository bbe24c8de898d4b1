"""Turns reads, writes and updates into ops. This is the only package that asks about XLA.

`interface.Backend` says what a back end does, and `backend_for` picks one of three:

- `kernels`: our ops, in eager mode and in graphs.
- `custom_calls`: the same C++, called from a program that XLA has compiled.
- `portable`: XLA's own ops, for devices and exports that lack our code.

The functions here are shorthands for the methods that are used most.
"""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf

from tf_sparse_ops._backends import vectorized  # noqa: F401
from tf_sparse_ops._backends.choice import backend_for
from tf_sparse_ops._backends.interface import WriteMode
from tf_sparse_ops._backends.updates import Update
from tf_sparse_ops._backends.views import View
from tf_sparse_ops._private.aliases import Op

__all__ = ["WriteMode", "backend_for", "read", "update", "write"]


def read(view: View) -> tf.Tensor:
    """The values of `view`, without a gradient."""
    return backend_for(view).read(view)


def write(
    view: View, value: tf.Tensor, mode: WriteMode = "set", *, repeats_agree: bool = False
) -> Op:
    """See `Backend.write`."""
    return backend_for(view).write(view, value, mode, repeats_agree=repeats_agree)


def update(updates: Sequence[Update]) -> Op:
    """Runs the updates, in as few calls as their devices allow."""
    return backend_for(*(one.variable for one in updates)).update(updates)
