"""Reads and writes of a region: the kernels, or their lowering where XLA will compile the graph."""

from __future__ import annotations

import dataclasses
from typing import Any

import tensorflow as tf

from tf_sparse_ops import _ids, _library, _xla
from tf_sparse_ops._internals import in_xla
from tf_sparse_ops._region import Region

FLOAT_TYPES = (tf.float16, tf.bfloat16, tf.float32, tf.float64)


def arithmetic_type(dtype: Any) -> tf.DType:
    """The dtype in which a variable of `dtype` is updated, and our optimizers keep state."""
    return tf.float64 if tf.as_dtype(dtype) == tf.float64 else tf.float32


def widen(tensor: tf.Tensor) -> tf.Tensor:
    """`tensor` in its arithmetic type."""
    return tf.cast(tensor, arithmetic_type(tensor.dtype))


def float64(value: Any) -> tf.Tensor:
    """`value` as float64. `tf.cast` alone would round a Python number to float32 first."""
    if isinstance(value, int | float):
        return tf.constant(value, tf.float64)
    return tf.cast(tf.convert_to_tensor(value), tf.float64)


def bad_input(message: str) -> tf.errors.InvalidArgumentError:
    """The error that a kernel would raise, for what can be seen before it runs."""
    return tf.errors.InvalidArgumentError(None, None, message)


@dataclasses.dataclass(frozen=True, eq=False)
class View:
    """A region of the variable behind `handle`."""

    handle: tf.Tensor
    dtype: tf.DType
    region: Region

    @staticmethod
    def of(variable: tf.Variable, shape: Any = None) -> View:
        """All of a variable, whose `shape` must be given if the variable does not know it."""
        shape = variable.shape if shape is None else shape
        return View(variable.handle, variable.dtype.base_dtype, Region.whole(tuple(shape)))

    def take(self, ids: tf.Tensor, axis: int = 0, *, padded: bool = False) -> View:
        """The part that `ids` selects along `axis`."""
        return View(self.handle, self.dtype, _ids.take(self.region, ids, axis, padded=padded))

    def region_inputs(self) -> list[tf.Tensor]:
        """The ops' `begin`, `end`, `strides` and `indices`."""
        return self.region.inputs(self.handle.device)

    def read_parent(self) -> tf.Tensor:
        """The whole variable. This copies nothing under XLA, and usually nothing elsewhere."""
        return tf.raw_ops.ReadVariableOp(resource=self.handle, dtype=self.dtype)

    def read(self) -> tf.Tensor:
        """The region's values. `_gradients.read` is the one to differentiate."""
        if in_xla():
            return _xla.gather(self.read_parent(), self.region)
        return _library.load().resource_slice_read(
            self.handle, *self.region_inputs(), dtype=self.dtype, **self.region.attrs
        )

    def write(self, value: tf.Tensor, mode: str = "set", *, settled: bool = False) -> Any:
        """Sets, adds to or subtracts from the region, and returns the op in a graph.

        `settled` promises that the repeats of an id bring equal values to set.
        """
        if mode == "set":
            value = tf.cast(value, self.dtype)
        if not in_xla():
            return _library.load().resource_slice_assign(
                self.handle, value, *self.region_inputs(), mode=mode, **self.region.attrs
            )
        parent = self.read_parent()
        if mode != "set":
            delta = _xla.settle_repeats(widen(value), self.region, add=True)
            value = widen(_xla.gather(parent, self.region)) + (delta if mode == "add" else -delta)
        elif not settled:
            value = _xla.settle_repeats(value, self.region, add=False)
        parent = _xla.scatter(parent, self.region, tf.cast(value, self.dtype))
        return tf.raw_ops.AssignVariableOp(resource=self.handle, value=parent)
