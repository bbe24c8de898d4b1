"""Trains any part of a TensorFlow variable, at the cost of that part."""

from tf_sparse_ops import _library
from tf_sparse_ops._library import library_path

_library.load()

__all__ = ["library_path"]
