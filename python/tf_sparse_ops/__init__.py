"""Trains any part of a TensorFlow variable, at the cost of that part."""

from tf_sparse_ops import _distributed, _vectorized, compat, layers, optimizers, raw_ops  # noqa: F401
from tf_sparse_ops._library import library_path
from tf_sparse_ops._slice_variable import SliceVariable

__all__ = ["SliceVariable", "compat", "layers", "library_path", "optimizers", "raw_ops"]
