"""Follows a gradient back through the ops that have a rule."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from tf_sparse_ops._backends import id_ops
from tf_sparse_ops._geometry.region import Region
from tf_sparse_ops._geometry.sizes import along, reshape
from tf_sparse_ops._gradients.parts import convolutions, elementwise, layouts, picks, products, sums
from tf_sparse_ops._gradients.parts.picks import Pick, Request, Solve
from tf_sparse_ops._private import tf_names

# Gives the requested part of the op's output, or None if it cannot do better than the op.
PartRule = Callable[[tf.Operation, Request, Solve], tf.Tensor | None]

RULES: dict[str, PartRule] = {
    **dict.fromkeys(products.OPS, products.part_of_product),
    **dict.fromkeys(convolutions.OPS, convolutions.part_of_filter),
    **dict.fromkeys(elementwise.OPS, elementwise.part_of_elementwise),
    **dict.fromkeys(("BroadcastTo", "Fill", "Tile"), elementwise.part_of_repeated),
    **dict.fromkeys(layouts.RESHAPES, layouts.part_of_reshape),
    "AddN": elementwise.part_of_total,
    "EnsureShape": elementwise.part_of_checked,
    "Sum": sums.part_of_sum,
    "Transpose": layouts.part_of_transpose,
    "UnsortedSegmentSum": sums.part_of_segment_sum,
}

_MOST_STATIC_IDS = 2**16  # A longer list of ids is not copied into new constants.
_MOST_VISITS = 100  # An op with several users is followed once for each path to it.
_COST_NOTHING = ("Const", "ReadVariableOp")
_NEED_NO_VALUES = ("Shape", "ShapeN", "Size", "Rank")


class Solver:
    """Computes parts of one gradient.

    Attributes:
        computed_whole: The ops that are still run at the weight's size for the sake of a part.
    """

    def __init__(self) -> None:
        self.computed_whole: list[tf.Operation] = []
        self._visits = 0

    def region_of(self, gradient: tf.Tensor, region: Region) -> tf.Tensor | None:
        """The values of `region` in `gradient`, or None if its own op has to be run."""
        if not tf.is_symbolic_tensor(gradient) or _rule_for(gradient.op) is None:
            return None
        if (
            region.is_whole
            or region.is_empty
            or (region.indices is not None and not region.index_axes)
        ):
            return None
        request, valid = _request_for(region)
        part = self._by_rule(gradient, request)
        if part is not None and valid is not None:
            part = tf.where(
                along(valid, region.position, len(request.picks)), part, tf.zeros((), part.dtype)
            )
        return None if part is None else reshape(part, region.shape)

    def _solve(self, tensor: tf.Tensor, request: Request) -> tf.Tensor:
        tensor = tf_names.before_remat(tensor)
        # An activation that something else needs too is computed anyway. The other users of a
        # weight's gradient are mostly gradients that nobody asked for, which the graph drops.
        is_alone = sum(op.type not in _NEED_NO_VALUES for op in tensor.consumers()) <= 1
        self._visits += 1
        if is_alone or (request.is_gradient and self._visits <= _MOST_VISITS):
            if (part := self._by_rule(tensor, request)) is not None:
                return part
            if is_alone and request.is_gradient and tensor.op.type not in _COST_NOTHING:
                self.computed_whole.append(tensor.op)
        return picks.take(tensor, request)

    def _by_rule(self, tensor: tf.Tensor, request: Request) -> tf.Tensor | None:
        rule, op = _rule_for(tensor.op), tensor.op
        if rule is None or not tensor.shape.is_compatible_with(request.shape):
            return None
        if op.control_inputs and op.graph is not tf.compat.v1.get_default_graph():
            return None
        # The op may wait for assertions. The part must wait for them too.
        waits = op.control_inputs
        with tf.control_dependencies(waits) if waits else contextlib.nullcontext():
            return rule(op, request, self._solve)


def _rule_for(op: tf.Operation) -> PartRule | None:
    if op.type not in RULES or "_gradient_op_type" in op.node_def.attr:
        return None  # A copy of the op would not have its overridden gradient.
    return sums.part_of_unbroadcast if sums.undoes_broadcast(op) else RULES[op.type]


def _request_for(region: Region) -> tuple[Request, tf.Tensor | None]:
    """The request in the order of `op_shape`, and which ids are in range if some may not be."""
    shape, valid = region.parent_shape, None
    result = [
        picks.pick_along(axis, np.arange(taken.start, taken.stop, taken.step), shape[axis])
        for axis, taken in enumerate(region.ranges)
        if axis not in region.index_axes
    ]
    if region.indices is not None:
        axes = region.index_axes
        if region.is_static and region.indices.size <= _MOST_STATIC_IDS:
            columns = tuple(region.indices.reshape(-1, len(axes)).T)
        else:
            ids = region.ids()
            if len(axes) == 1 and not (region.skips_bad_ids or region.is_static or region.padding):
                ids = id_ops.checked(ids, shape[axes[0]])
            ids = tf.reshape(tf.cast(ids, tf.int64), [-1, len(axes)])
            if not region.is_static:
                valid = region.keys() >= 0
                ids = tf.where(valid[:, None], ids, 0)
            columns = tuple(tf.unstack(ids, axis=1))
        result.insert(region.position, Pick(axes, columns))
    return Request(shape, tuple(result)), valid
