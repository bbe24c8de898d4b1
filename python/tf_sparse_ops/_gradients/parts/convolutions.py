"""Parts of the gradient of a convolution's filter.

That gradient has an axis for each spatial axis, whose places are called taps, and then two for
channels. Fewer channels make a smaller convolution. A few taps make a product of shifted inputs.
"""

from __future__ import annotations

import dataclasses
import functools
import math

import tensorflow as tf

from tf_sparse_ops._backends import id_ops, shape_checks
from tf_sparse_ops._backends.arrays import gather_along, move_axis
from tf_sparse_ops._geometry.sizes import count_up, reshape, sizes_of
from tf_sparse_ops._gradients.parts import picks
from tf_sparse_ops._gradients.parts.copies import copy_of
from tf_sparse_ops._gradients.parts.picks import Pick, Request, Solve

_DEPTHWISE = "DepthwiseConv2dNativeBackpropFilter"
OPS = ("Conv2DBackpropFilter", "Conv3DBackpropFilterV2", _DEPTHWISE)


def part_of_filter(op: tf.Operation, request: Request, solve: Solve) -> tf.Tensor | None:
    """The rule for `OPS`."""
    images, channels = op.inputs[0], _channel_axis(op, len(request.shape))
    if tuple(op.outputs[0].shape) != request.shape or images.shape.rank is None:
        return None
    if images.shape[channels] != request.shape[-2]:  # The channels are, or may be, in groups.
        return None
    return picks.through_box(request, functools.partial(_box, op))


def _channel_axis(op: tf.Operation, rank: int) -> int:
    return op.get_attr("data_format").index(b"C") % rank


def _box(op: tf.Operation, box: Request) -> tf.Tensor | None:
    rank = len(box.shape)
    counts = [box.count(pick) for pick in box.picks]
    images, grads = _channels(op, box)
    if any(map(tf.is_tensor, counts)) or 2 * math.prod(counts[:-2]) <= math.prod(box.shape[:-2]):
        return _from_shifted_inputs(op, box, images, grads)
    shape = (*box.shape[:-2], *counts[-2:])
    if shape == box.shape:
        return None
    whole = copy_of(op, [images, tf.constant(shape), grads])
    return picks.take(
        whole, Request(shape, (*box.picks[:-2], Pick((rank - 2,)), Pick((rank - 1,))))
    )


def _channels(op: tf.Operation, box: Request) -> tuple[tf.Tensor, tf.Tensor]:
    """The wanted channels of the convolution's input, and of the gradient of its output."""
    images, _, grads = op.inputs
    axis, (inner, outer) = _channel_axis(op, len(box.shape)), box.picks[-2:]
    grads = shape_checks.ensure(grads, [None] * len(box.shape))
    if not inner.is_whole:
        images = picks.take_along(images, axis, inner.coordinates[0])
    if op.type == _DEPTHWISE:  # Each input channel has output channels of its own.
        flat = picks.add(box.vectors(inner)[0][:, None] * box.shape[-1], box.vectors(outer)[0])
        flat = tf.reshape(flat, [-1]) if tf.is_tensor(flat) else flat.ravel()
        grads = picks.take_along(grads, axis, flat)
    elif not outer.is_whole:
        grads = picks.take_along(grads, axis, outer.coordinates[0])
    return images, grads


@dataclasses.dataclass(frozen=True)
class _Window:
    """How a filter moves along one axis."""

    taps: int
    stride: int
    dilation: int

    def padding(self, op: tf.Operation, axis: int, size: tf.Tensor, steps: tf.Tensor) -> list[int]:
        """The zeros before and after an input of `size`, for an output of `steps`."""
        if op.get_attr("padding") == b"EXPLICIT":
            return op.get_attr("explicit_paddings")[2 * axis : 2 * axis + 2]
        if op.get_attr("padding") == b"VALID":
            return [0, 0]
        missing = (steps - 1) * self.stride + (self.taps - 1) * self.dilation + 1 - size
        missing = tf.maximum(missing, 0) if tf.is_tensor(missing) else max(missing, 0)
        return [missing // 2, missing - missing // 2]


def _from_shifted_inputs(
    op: tf.Operation, box: Request, images: tf.Tensor, grads: tf.Tensor
) -> tf.Tensor:
    rank = len(box.shape)
    channels = _channel_axis(op, rank)
    spatial = [axis for axis in range(1, rank) if axis != channels]  # In the op's own layout.
    images, grads = (move_axis(x, channels, rank - 1) for x in (images, grads))
    for i in reversed(range(rank - 2)):  # Each spatial axis becomes two: taps, and positions.
        axis, sizes, steps = spatial[i], sizes_of(images), sizes_of(grads)[1 + i]
        window = _Window(box.shape[i], op.get_attr("strides")[axis], op.get_attr("dilations")[axis])
        widths = [[0, 0]] * len(sizes)
        widths[1 + i] = window.padding(op, axis, sizes[1 + i], steps)
        taps = id_ops.as_vector(box.vectors(box.picks[i])[0])[:, None] * window.dilation
        places = taps + count_up(steps) * window.stride
        images = gather_along(tf.pad(images, widths), tf.reshape(places, [-1]), 1 + i)
        images = reshape(images, [*sizes[: 1 + i], box.count(box.picks[i]), steps, *sizes[2 + i :]])
    taps, positions = "abc"[: rank - 2], "xyz"[: rank - 2]
    pairs = "".join(map(str.__add__, taps, positions))
    if op.type != _DEPTHWISE:
        return tf.einsum(f"n{pairs}i,n{positions}o->{taps}io", images, grads)
    grads = reshape(grads, [*sizes_of(grads)[:-1], *map(box.count, box.picks[-2:])])
    return tf.einsum(f"n{pairs}i,n{positions}io->{taps}io", images, grads)
