"""Optimizers for programs written against `tf.contrib.opt`, TensorFlow Addons or tf_keras."""

from __future__ import annotations

from typing import Any

from tf_sparse_ops.compat._v1 import LazyAdamOptimizer

__all__ = ["LazyAdam", "LazyAdamOptimizer", "SliceOptimizer"]


def __getattr__(name: str) -> Any:
    # Only these classes need tf_keras, which is not a dependency.
    if name == "LazyAdam":
        from tf_sparse_ops.compat._addons import LazyAdam

        return LazyAdam
    if name == "SliceOptimizer":
        from tf_sparse_ops.compat._slice_optimizer import SliceOptimizer

        return SliceOptimizer
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
