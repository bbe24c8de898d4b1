"""Embedding layers that work together with our optimizers."""

from tf_sparse_ops.layers._embedding import Embedding

__all__ = ["Embedding"]
