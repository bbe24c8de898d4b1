"""Reads and writes of a region: the kernels, or their lowering where XLA will compile the graph."""

from __future__ import annotations

import dataclasses
from typing import Any

import tensorflow as tf

from tf_sparse_ops._backends import id_ops
from tf_sparse_ops._backends.portable import windows
from tf_sparse_ops._geometry.region import Region, Shape
from tf_sparse_ops._private import library
from tf_sparse_ops._private.xla_names import in_xla

FLOAT_TYPES = (tf.float16, tf.bfloat16, tf.float32, tf.float64)


def is_trainable(dtype: Any) -> bool:
    """Whether a variable of `dtype` can be trained."""
    return bool(tf.as_dtype(dtype) in FLOAT_TYPES or tf.as_dtype(dtype).is_complex)


def arithmetic_type(dtype: Any) -> tf.DType:
    """The real dtype in which a variable of `dtype` is updated, and our optimizers keep state."""
    return tf.float64 if tf.as_dtype(dtype).real_dtype == tf.float64 else tf.float32


def widen(tensor: tf.Tensor) -> tf.Tensor:
    """`tensor`, as float32 if it is of a 16-bit float type."""
    return tf.cast(tensor, tf.float32) if tensor.dtype in (tf.float16, tf.bfloat16) else tensor


def to_reals(tensor: tf.Tensor) -> tf.Tensor:
    """`tensor`, with each complex number as a pair of reals along a new last axis."""
    if not tensor.dtype.is_complex:
        return tensor
    return tf.stack([tf.math.real(tensor), tf.math.imag(tensor)], axis=-1)


def real_shape(variable: Any) -> tuple[int, ...]:
    """The shape of `to_reals(variable)`."""
    return (*variable.shape, *[2] * tf.as_dtype(variable.dtype).is_complex)


def float64(value: Any) -> tf.Tensor:
    """`value` as float64. `tf.cast` alone would round a Python number to float32 first."""
    if isinstance(value, int | float):
        return tf.constant(value, tf.float64)
    return tf.cast(tf.convert_to_tensor(value), tf.float64)


@dataclasses.dataclass(frozen=True, eq=False)
class View:
    """A region of the variable behind `handle`. If `paired`, its values are given `to_reals`."""

    handle: tf.Tensor
    dtype: tf.DType
    region: Region
    paired: bool = False

    @staticmethod
    def of(variable: tf.Variable, shape: Any = None) -> View:
        """All of a variable, whose `shape` must be given if the variable does not know it."""
        shape = variable.shape if shape is None else shape
        return View(variable.handle, variable.dtype.base_dtype, Region.whole(tuple(shape)))

    def take(self, ids: tf.Tensor, axis: int = 0, *, padded: bool = False) -> View:
        """The part that `ids` selects along `axis`."""
        return dataclasses.replace(self, region=id_ops.take(self.region, ids, axis, padded=padded))

    def as_reals(self) -> View:
        """The same elements, as pairs of reals if they are complex."""
        return dataclasses.replace(self, paired=True) if self.dtype.is_complex else self

    @property
    def shape(self) -> Shape:
        """The shape of the values that are read and written."""
        return (*self.region.shape, *[2] * self.paired)

    def region_inputs(self) -> list[tf.Tensor]:
        """The ops' `begin`, `end`, `strides` and `indices`."""
        return self.region.inputs(self.handle.device)

    def read_parent(self) -> tf.Tensor:
        """The whole variable. This copies nothing under XLA, and usually nothing elsewhere."""
        return tf.raw_ops.ReadVariableOp(resource=self.handle, dtype=self.dtype)

    def read(self) -> tf.Tensor:
        """The region's values. `recording.read` is the one to differentiate."""
        if in_xla():
            values = windows.gather(self.read_parent(), self.region)
        else:
            values = library.load().resource_slice_read(
                self.handle, *self.region_inputs(), dtype=self.dtype, **self.region.attrs
            )
        return to_reals(values) if self.paired else values

    def write(self, value: tf.Tensor, mode: str = "set", *, settled: bool = False) -> Any:
        """Sets, adds to or subtracts from the region, and returns the op in a graph.

        `settled` promises that the repeats of an id bring equal values to set.
        """
        if self.paired:
            value = tf.complex(*tf.unstack(value, 2, axis=-1))
        if mode == "set":
            value = tf.cast(value, self.dtype)
        if not in_xla():
            return library.load().resource_slice_assign(
                self.handle, value, *self.region_inputs(), mode=mode, **self.region.attrs
            )
        parent = self.read_parent()
        if mode != "set":
            delta = windows.settle_repeats(widen(value), self.region, add=True)
            value = (tf.add if mode == "add" else tf.subtract)(
                widen(windows.gather(parent, self.region)), delta
            )
        elif not settled:
            value = windows.settle_repeats(value, self.region, add=False)
        parent = windows.scatter(parent, self.region, tf.cast(value, self.dtype))
        return tf.raw_ops.AssignVariableOp(resource=self.handle, value=parent)
