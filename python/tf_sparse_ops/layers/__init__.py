"""Embedding layers that work together with our optimizers."""

from tf_sparse_ops.layers._collection import EmbeddingCollection
from tf_sparse_ops.layers._dynamic_embedding import DynamicEmbedding
from tf_sparse_ops.layers._embedding import Embedding
from tf_sparse_ops.layers._embedding_bag import EmbeddingBag

__all__ = ["DynamicEmbedding", "Embedding", "EmbeddingBag", "EmbeddingCollection"]
