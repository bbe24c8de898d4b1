"""Which elements of which variable a back end is to work on."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import tensorflow as tf

from tf_sparse_ops._backends import id_ops
from tf_sparse_ops._geometry.region import Region
from tf_sparse_ops._geometry.sizes import Shape, reshape


@dataclasses.dataclass(frozen=True)
class Ids:
    """Positions along one axis of a view. They may repeat.

    Attributes:
        values: A vector of int32 or int64.
        axis: The axis.
        skips_bad_ids: Whether an id out of range stands for nothing, and is not an error.
        are_checked: Whether they come out of an op that has raised for any such error.
    """

    values: tf.Tensor
    axis: int = 0
    skips_bad_ids: bool = False
    are_checked: bool = False


@dataclasses.dataclass(frozen=True, eq=False)
class View:
    """A region of the variable behind `handle`.

    Attributes:
        handle: The variable's resource.
        dtype: The variable's dtype.
        region: The elements.
        paired: Whether complex values are read and written as pairs of reals, on a last axis.
        stored_shape: The variable's shape, if `region` takes it to have another of the same size.
    """

    handle: tf.Tensor
    dtype: tf.DType
    region: Region
    paired: bool = False
    stored_shape: tuple[int, ...] | None = None

    @staticmethod
    def of(variable: tf.Variable, shape: Sequence[int] | None = None) -> View:
        """All of a variable, whose `shape` must be given if the variable does not know it."""
        sizes = tuple(variable.shape if shape is None else shape)
        return View(variable.handle, variable.dtype.base_dtype, Region.whole(sizes))

    def at(self, ids: Ids | None) -> View:
        """The part that `ids` selects, or all of it."""
        if ids is None:
            return self
        region = id_ops.take(
            self.region,
            ids.values,
            ids.axis,
            skips_bad_ids=ids.skips_bad_ids or ids.are_checked,
            device=self.handle.device,
        )
        return dataclasses.replace(self, region=region)

    def as_reals(self) -> View:
        """The same elements, as pairs of reals if they are complex."""
        return dataclasses.replace(self, paired=True) if self.dtype.is_complex else self

    def reshaped(self, shape: tuple[int, ...]) -> View:
        """A whole variable, taken to have `shape`. Only updates can work on the result."""
        if shape == self.region.parent_shape:
            return self
        stored = self.region.parent_shape
        return dataclasses.replace(self, region=Region.whole(shape), stored_shape=stored)

    @property
    def shape(self) -> Shape:
        """The shape of the values that are read and written."""
        return (*self.region.shape, *[2] * self.paired)

    def read_parent(self) -> tf.Tensor:
        """The whole variable. This copies nothing under XLA, and usually nothing elsewhere."""
        parent = tf.raw_ops.ReadVariableOp(resource=self.handle, dtype=self.dtype)
        return parent if self.stored_shape is None else reshape(parent, self.region.parent_shape)
