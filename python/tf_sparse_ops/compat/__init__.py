"""Lazy Adam for programs written against `tf.contrib.opt` and TensorFlow Addons."""

from __future__ import annotations

from typing import Any

from tf_sparse_ops.compat._v1 import LazyAdamOptimizer

__all__ = ["LazyAdam", "LazyAdamOptimizer"]


def __getattr__(name: str) -> Any:
    if name != "LazyAdam":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    # Only this class needs tf_keras, which is not a dependency.
    from tf_sparse_ops.compat._addons import LazyAdam

    return LazyAdam
