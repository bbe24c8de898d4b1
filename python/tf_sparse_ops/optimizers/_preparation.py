"""What happens to gradients before an update: checks and clipping."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import tensorflow as tf

from tf_sparse_ops._backends import shape_checks
from tf_sparse_ops._backends.dtypes import arithmetic_type, float64, is_trainable, to_reals, widen
from tf_sparse_ops._gradients import terms
from tf_sparse_ops._gradients.forms import Dense, Gradient, Rows
from tf_sparse_ops._gradients.stand_ins import sparse_form
from tf_sparse_ops._private import tf_names
from tf_sparse_ops._private.aliases import AnyVariable, Optimizer, TapeGradient, Transform
from tf_sparse_ops._variables.core import moving_of


def target_of(variable: AnyVariable) -> AnyVariable:
    """What state is kept for. A moving index set is a sparse view of its parent."""
    return variable.parent if moving_of(variable) else variable


def key_of(variable: AnyVariable) -> str:
    """What the state of `variable` is found by."""
    return tf_names.unique_id(target_of(variable))


def checked_dense(gradient: TapeGradient, variable: AnyVariable) -> tf.Tensor:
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


def normalize(given: TapeGradient, variable: AnyVariable) -> Gradient:
    """The checked gradient for `target_of(variable)`. Complex numbers become pairs."""
    gradient: Gradient
    moving, dtype = moving_of(variable), tf.as_dtype(variable.dtype)
    if not is_trainable(dtype):
        raise shape_checks.bad_input(
            f"{variable.name} has dtype {dtype.name}, which cannot be trained."
        )
    if moving is not None:
        shape, axis = tuple(variable.parent.shape), moving.axis
        gradient = Rows.along(axis, checked_dense(given, variable), moving.ids(shape[axis]), shape)
    elif terms.is_dense(given):
        gradient = Dense(checked_dense(given, variable))
    else:
        gradient = sparse_form(given, tuple(variable.shape))

    def convert(values: tf.Tensor) -> tf.Tensor:
        if values.dtype.is_complex and not dtype.is_complex:
            raise shape_checks.bad_input(f"{variable.name} is real, but its gradient is complex.")
        if dtype.is_complex:
            return to_reals(tf.cast(values, dtype))
        return values if values.dtype == dtype else tf.cast(values, arithmetic_type(dtype))

    return gradient.map(convert)


def clips(optimizer: Optimizer) -> bool:
    """Whether `optimizer` clips at all."""
    limits = (optimizer.clipnorm, optimizer.global_clipnorm, optimizer.clipvalue)
    return any(limit and limit > 0 for limit in limits)


def clippers(optimizer: Optimizer, norms: Sequence[Callable[[], tf.Tensor]]) -> list[Transform]:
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


def clip(optimizer: Optimizer, gradients: list[Gradient]) -> list[Gradient]:
    """Clips as Keras would clip the densified gradients."""
    if not clips(optimizer):
        return gradients
    gradients = [gradient.summed() for gradient in gradients]
    found = clippers(optimizer, [gradient.squared_norm for gradient in gradients])
    return [gradient.map(clipper) for gradient, clipper in zip(gradients, found, strict=True)]
