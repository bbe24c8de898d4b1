"""Runs an op of a graph again, on other inputs."""

from __future__ import annotations

import inspect
from collections.abc import Sequence

import tensorflow as tf


def copy_of(op: tf.Operation, inputs: Sequence[tf.Tensor]) -> tf.Tensor:
    """The output of an op like `op`, which has one tensor for each named input, on `inputs`."""
    function = getattr(tf.raw_ops, op.type)
    names = list(inspect.signature(function).parameters)
    attributes = {name: op.get_attr(name) for name in names if name in op.node_def.attr}
    return function(**dict(zip(names, inputs, strict=False)), **attributes)
