"""Keras 3 optimizers that are fused on slices and whole variables, and lazy on sparse gradients."""

from tf_sparse_ops.optimizers._adam import Adam, AdamW, PartialRowwiseAdam
from tf_sparse_ops.optimizers._family import (
    SGD,
    Adadelta,
    Adagrad,
    Adamax,
    Ftrl,
    Lion,
    Nadam,
    RMSprop,
    RowwiseAdagrad,
)
from tf_sparse_ops.optimizers._loss_scale import LossScaleOptimizer
from tf_sparse_ops.optimizers._slice_optimizer import SliceOptimizer
from tf_sparse_ops.optimizers._split_optimizer import SplitOptimizer

__all__ = [
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Ftrl",
    "Lion",
    "LossScaleOptimizer",
    "Nadam",
    "PartialRowwiseAdam",
    "RMSprop",
    "RowwiseAdagrad",
    "SliceOptimizer",
    "SplitOptimizer",
]
