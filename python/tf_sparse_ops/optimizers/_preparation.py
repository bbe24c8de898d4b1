"""What happens to gradients before an update: checks, scaling, clipping and the all-reduce."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_sparse_ops._backends import shape_checks
from tf_sparse_ops._backends.updates import Gradient, Rows
from tf_sparse_ops._backends.views import (
    arithmetic_type,
    float64,
    is_trainable,
    real_shape,
    to_reals,
    widen,
)
from tf_sparse_ops._geometry.region import move_axis
from tf_sparse_ops._gradients import recording
from tf_sparse_ops._variables.selections import Moving
from tf_sparse_ops._variables.slice_variable import SliceVariable

Transform = Callable[[tf.Tensor], tf.Tensor]


def label(variable: Any) -> str:
    """What a message or a file calls `variable`."""
    return str(variable.path if isinstance(variable, keras.Variable) else variable.name)


def moving_of(variable: Any) -> Moving | None:
    """The index set of a moving slice."""
    return variable._moving if isinstance(variable, SliceVariable) else None


def target_of(variable: Any) -> Any:
    """What state is kept for. A moving index set is a sparse view of its parent."""
    return variable.parent if moving_of(variable) else variable


def checked_dense(gradient: Any, variable: Any) -> tf.Tensor:
    """`gradient` as a tensor, once it is known to have the shape of `variable`."""
    if isinstance(gradient, tf.SparseTensor):
        gradient = tf.sparse.to_dense(gradient)
    gradient = tf.convert_to_tensor(gradient, dtype_hint=tf.as_dtype(variable.dtype))
    if not gradient.shape.is_compatible_with(variable.shape):
        raise shape_checks.bad_input(
            f"The gradient has shape {gradient.shape}, but {variable.name} has shape "
            f"{tf.TensorShape(variable.shape)}."
        )
    return shape_checks.ensure(gradient, variable.shape)


def normalize(gradient: Any, variable: Any) -> Gradient:
    """A checked tensor or `Rows` for `target_of(variable)`. Complex numbers become pairs."""
    moving, dtype = moving_of(variable), tf.as_dtype(variable.dtype)
    if not is_trainable(dtype):
        raise shape_checks.bad_input(
            f"{variable.name} has dtype {dtype.name}, which cannot be trained."
        )
    if moving is not None:
        shape, axis = tuple(variable.parent.shape), moving.axis
        gradient = Rows.along(
            axis, checked_dense(gradient, variable), moving.ids(shape[axis]), shape
        )
    elif recording.is_dense(gradient):
        gradient = checked_dense(gradient, variable)
    else:
        gradient = Rows.of(gradient, tuple(variable.shape))

    def convert(values: tf.Tensor) -> tf.Tensor:
        if values.dtype.is_complex and not dtype.is_complex:
            raise shape_checks.bad_input(f"{variable.name} is real, but its gradient is complex.")
        if dtype.is_complex:
            return to_reals(tf.cast(values, dtype))
        return values if values.dtype == dtype else tf.cast(values, arithmetic_type(dtype))

    return map_values(gradient, convert)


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
    if optimizer.clipnorm and optimizer.clipnorm > 0:
        return [scale_by(factor(optimizer.clipnorm, norm())) for norm in norms]
    if optimizer.global_clipnorm and optimizer.global_clipnorm > 0:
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
            shape = list(real_shape(target))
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
