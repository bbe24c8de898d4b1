"""The registered gradients of our ops."""

from __future__ import annotations

import dataclasses

import numpy as np
import tensorflow as tf

from tf_sparse_ops._backends.dtypes import widen
from tf_sparse_ops._backends.views import Ids, View
from tf_sparse_ops._geometry.region import GATHERED, Region, ranges_from_bounds, region_attrs
from tf_sparse_ops._gradients import looking_up, recording
from tf_sparse_ops._gradients.cutting import cut
from tf_sparse_ops._gradients.pooling import Pooling
from tf_sparse_ops._gradients.terms import Piece
from tf_sparse_ops._private import library, tf_names
from tf_sparse_ops._private.aliases import TapeGradient


def _region_of(op: tf.Operation, parent: tf.TensorShape, grad: tf.Tensor) -> Region | None:
    """The region that `op` read, or None if a Region cannot describe it."""
    *bounds, indices = op.inputs[-4:]
    bounds = [tf.get_static_value(bound) for bound in bounds]
    attrs = region_attrs(op)
    axes = tuple(attrs["index_axes"])
    if not parent.is_fully_defined() or grad.shape.rank is None or any(b is None for b in bounds):
        return None
    shape, sizes = tuple(parent), tuple(grad.shape)
    region = Region(shape, ranges_from_bounds(shape, *bounds), sizes, (GATHERED,) * len(sizes))
    if sizes.count(None) > 1 or indices.shape.rank != (2 if len(axes) > 1 else 1):
        return None
    if not axes:
        return region
    if any(region.ranges[axis] != range(shape[axis]) for axis in axes):
        return None
    position = attrs["index_position"]
    if position < 0:
        position = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
    known = tf.get_static_value(indices) if tf.is_symbolic_tensor(indices) else None
    if known is not None and not ((known >= 0) & (known < np.take(shape, axes))).all():
        known = None
    return dataclasses.replace(
        region,
        index_axes=axes,
        indices=indices if known is None else known.astype(np.int64),
        position=position,
        may_repeat=True,
        skips_bad_ids=attrs["bad_indices_policy"] == "IGNORE",
    )


def _scatter_like(op: tf.Operation, grad: TapeGradient, shape: tf.Tensor) -> tf.Tensor:
    return library.load().tensor_slice_scatter(grad, shape, *op.inputs[-4:], **region_attrs(op))


def _resource_read_gradient(op: tf.Operation, grad: TapeGradient) -> list[TapeGradient | None]:
    handle, grad = op.inputs[0], tf.convert_to_tensor(grad)
    region = getattr(op.outputs[0], "_tso_region", None) if op.outputs else None
    if region is None or not (region.is_static or region.indices is op.inputs[-1]):
        region = _region_of(op, tf_names.handle_shape(handle), grad)
    if region is None:
        result = _scatter_like(op, grad, tf.raw_ops.VariableShape(input=handle, out_type=tf.int64))
    else:
        result = recording.as_gradient(Piece(region, grad))
    return [result] + [None] * (len(op.inputs) - 1)


def _tensor_read_gradient(op: tf.Operation, grad: TapeGradient) -> list[TapeGradient | None]:
    return [_scatter_like(op, grad, tf.shape(op.inputs[0], tf.int64))] + [None] * 4


def _scatter_gradient(op: tf.Operation, grad: TapeGradient) -> list[TapeGradient | None]:
    region = _region_of(op, op.outputs[0].shape, op.inputs[0])
    if region is not None and region.indices is None:
        return [cut(grad, region)] + [None] * 5
    values = library.load().tensor_slice_read(grad, *op.inputs[-4:], **region_attrs(op))
    return [values] + [None] * 5


def _pooling_of(op: tf.Operation) -> Pooling:
    table, ids, splits, _ = op.inputs
    shape = tf_names.handle_shape(table) if table.dtype == tf.resource else table.shape
    if not shape.is_fully_defined():
        raise ValueError(f"The gradient of {op.type} needs the shape of its table to be known.")
    # Where the source is a tensor, the view uses it only to pick a device.
    source = View(table, op.get_attr("T"), Region.whole(tuple(shape)))
    skips = op.get_attr("bad_indices_policy") == b"IGNORE"
    return Pooling(source, Ids(ids, skips_bad_ids=skips), splits)


def _sum_bags_gradient(op: tf.Operation, grad: TapeGradient) -> list[TapeGradient | None]:
    pooling, table, weights = _pooling_of(op), op.inputs[0], op.inputs[3]
    grad = widen(tf.convert_to_tensor(grad))
    if weights.shape == [0]:
        return [pooling.table_gradient(grad, None), None, None, None]
    table = pooling.source.read_parent() if table.dtype == tf.resource else table
    return [pooling.table_gradient(grad, weights), None, None, pooling.dot(table, grad)]


def _dot_bags_gradient(op: tf.Operation, grad: TapeGradient) -> list[TapeGradient | None]:
    pooling, grad = _pooling_of(op), tf.convert_to_tensor(grad)
    table, values = op.inputs[0], op.inputs[3]
    for_values = tf.cast(pooling.sum(table, grad), values.dtype)
    return [pooling.table_gradient(widen(values), grad), None, None, for_values]


def _register() -> None:
    reads = ("ResourceSliceRead", "ResourceSliceReadAdamCatchUp")
    for name in reads:
        tf.RegisterGradient(name)(_resource_read_gradient)
        tf_names.register_read_only_resource_op(name)
    tf.RegisterGradient("TensorSliceRead")(_tensor_read_gradient)
    tf.RegisterGradient("TensorSliceScatter")(_scatter_gradient)
    for version in ("", "V2"):
        tf.RegisterGradient("TensorSumBags" + version)(_sum_bags_gradient)
        tf.RegisterGradient("ResourceSumBags" + version)(_sum_bags_gradient)
        tf.RegisterGradient("TensorDotBags" + version)(_dot_bags_gradient)
    tf.RegisterGradient("ResourceLookUpMany")(looking_up.op_gradient)
    writers = ("ResourceSlice", "ResourceReplace", "KeyMap")
    others = ("CheckSlice", "TensorHash", "TensorBagNorms", "TensorRoute", "TensorReceive")
    for name in dir(library.load()):
        if name.startswith(writers + others) and name not in reads:
            tf.no_gradient(name)
    for name in ("KeyMapFind", "ResourceLookUpMany", "ResourceSumBags", "ResourceSumBagsV2"):
        tf_names.register_read_only_resource_op(name)


_register()
