"""Trains any part of a TensorFlow variable, at the cost of that part."""

from tf_sparse_ops import callbacks, compat, distribute, layers, optimizers, raw_ops
from tf_sparse_ops._gradients import of_ops  # noqa: F401
from tf_sparse_ops._private.costs import CostWarning
from tf_sparse_ops._private.library import library_path
from tf_sparse_ops._tuning.by_rank import select_by_rank
from tf_sparse_ops._tuning.deltas import load_delta, save_delta
from tf_sparse_ops._tuning.explaining import explain
from tf_sparse_ops._tuning.reading import read_delta
from tf_sparse_ops._tuning.selecting import select, select_by_gradient
from tf_sparse_ops._tuning.switching import DeltaSwitch
from tf_sparse_ops._variables.slice_variable import SliceVariable

__version__ = "0.2.0"

__all__ = [
    "CostWarning",
    "DeltaSwitch",
    "SliceVariable",
    "callbacks",
    "compat",
    "distribute",
    "explain",
    "layers",
    "library_path",
    "load_delta",
    "optimizers",
    "raw_ops",
    "read_delta",
    "save_delta",
    "select",
    "select_by_gradient",
    "select_by_rank",
]
