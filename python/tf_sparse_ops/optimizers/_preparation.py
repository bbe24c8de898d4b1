"""What happens to gradients before an update: checks, scaling, clipping and the all-reduce."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_sparse_ops._apply import Gradient, Rows
from tf_sparse_ops._ops import FLOAT_TYPES, arithmetic_type, bad_input, float64, widen
from tf_sparse_ops._region import move_axis
from tf_sparse_ops._slice_variable import Moving, SliceVariable

Transform = Callable[[tf.Tensor], tf.Tensor]


def moving_of(variable: Any) -> Moving | None:
    """The index set of a moving slice."""
    return variable._moving if isinstance(variable, SliceVariable) else None


def target_of(variable: Any) -> Any:
    """What state is kept for. A moving index set is a sparse view of its parent."""
    return variable.parent if moving_of(variable) else variable


def normalize(gradient: Any, variable: Any) -> Gradient:
    """A checked tensor or `Rows` for `target_of(variable)`."""
    moving, dtype = moving_of(variable), tf.as_dtype(variable.dtype)
    if isinstance(gradient, tf.IndexedSlices) and moving is None:
        gradient = Rows.of(gradient, tuple(variable.shape))
    else:
        if isinstance(gradient, tf.SparseTensor):
            gradient = tf.sparse.to_dense(gradient)
        gradient = tf.convert_to_tensor(gradient, dtype_hint=dtype)
        if not gradient.shape.is_compatible_with(variable.shape):
            raise bad_input(
                f"The gradient has shape {gradient.shape}, but {variable.name} has shape "
                f"{tf.TensorShape(variable.shape)}."
            )
    if moving is not None:
        shape, axis = tuple(variable.parent.shape), moving.axis
        gradient = Rows.along(axis, gradient, moving.ids(shape[axis]), shape)
    if dtype not in FLOAT_TYPES:
        raise bad_input(f"{variable.name} has dtype {dtype.name}, which cannot be trained.")
    wide = arithmetic_type(dtype)
    return map_values(gradient, lambda x: x if x.dtype == dtype else tf.cast(x, wide))


def map_values(gradient: Gradient, transform: Transform) -> Gradient:
    """Transforms the numbers of a gradient."""
    if isinstance(gradient, Rows):
        return gradient.with_values(transform(gradient.values))
    return transform(gradient)


def squared_norm(gradient: Gradient) -> tf.Tensor:
    """As float64. Repeated ids must have been summed."""
    values = gradient.values if isinstance(gradient, Rows) else gradient
    return float64(tf.reduce_sum(tf.square(widen(values))))


def clips(optimizer: Any) -> bool:
    """Whether `optimizer` clips at all."""
    limits = (optimizer.clipnorm, optimizer.global_clipnorm, optimizer.clipvalue)
    return any(limit and limit > 0 for limit in limits)


def clippers(optimizer: Any, norms: Sequence[Callable[[], tf.Tensor]]) -> list[Transform]:
    """How to clip each gradient. `norms` compute the squared norms, if those are needed."""

    def scale_by(factor: tf.Tensor) -> Transform:
        return lambda x: widen(x) * tf.cast(factor, arithmetic_type(x.dtype))

    def factor(limit: float, squares: tf.Tensor) -> tf.Tensor:
        norm = tf.sqrt(squares)
        return float64(limit) / tf.maximum(norm, float64(limit))

    if not clips(optimizer):
        return [lambda x: x] * len(norms)
    if optimizer.clipnorm:
        return [scale_by(factor(optimizer.clipnorm, norm())) for norm in norms]
    if optimizer.global_clipnorm:
        total = tf.add_n([norm() for norm in norms])
        # As in Keras, a norm that is not finite makes every gradient NaN.
        return [scale_by(factor(optimizer.global_clipnorm, total) + (total - total))] * len(norms)
    limit = optimizer.clipvalue
    return [lambda x: tf.clip_by_value(widen(x), -limit, limit)] * len(norms)


def clip(optimizer: Any, gradients: list[Gradient]) -> list[Gradient]:
    """Clips as Keras would clip the densified gradients."""
    if not clips(optimizer):
        return gradients
    gradients = [g.summed() if isinstance(g, Rows) else g for g in gradients]
    norms = [lambda g=g: squared_norm(g) for g in gradients]
    return list(map(map_values, gradients, clippers(optimizer, norms)))


def all_reduce(gradients: list[Gradient], targets: Sequence[Any]) -> list[Gradient]:
    """Sums over replicas. Sparse gradients are sent, and stay, as their rows."""
    if tf.distribute.get_strategy().num_replicas_in_sync == 1:
        return gradients
    sent = []
    for gradient, target in zip(gradients, targets, strict=True):
        if isinstance(gradient, Rows):
            shape = list(target.shape)
            shape.insert(0, shape.pop(gradient.axis))
            values, ids = (
                move_axis(gradient.values, gradient.axis, 0),
                tf.cast(gradient.ids, tf.int64),
            )
            sent.append(tf.IndexedSlices(values, ids, tf.constant(shape, tf.int64)))
        else:
            sent.append(gradient)
    received = tf.distribute.get_replica_context().all_reduce(tf.distribute.ReduceOp.SUM, sent)
    for i, gradient in enumerate(gradients):
        if isinstance(gradient, Rows):
            rows = Rows.of(received[i], tuple(sent[i].shape))
            values = move_axis(rows.values, 0, gradient.axis)
            received[i] = Rows(values, rows.ids, gradient.axis, rows.padded)
    return list(received)
