"""Undoes a fixed loss scale, and clips as Keras would clip the densified gradients."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import tensorflow as tf

from tf_sparse_ops._backends.dtypes import arithmetic_type, float64, widen
from tf_sparse_ops._private.aliases import Optimizer, Transform
from tf_sparse_ops.optimizers._step.step import Feature, Step


class Clipping(Feature):
    """Works on each replica's own gradients, as Keras does. A sum of steps is clipped when due."""

    def prepare(self, step: Step) -> None:
        optimizer = self.optimizer
        if optimizer.loss_scale_factor is not None:
            for one in step.inputs:
                one.gradient = one.gradient.map(lambda x: widen(x) / optimizer.loss_scale_factor)
        if step.inputs and _limit(optimizer) and not optimizer.gradient_accumulation_steps:
            sums = [one.gradient.summed() for one in step.inputs]
            clips = clippers(optimizer, [total.squared_norm for total in sums])
            for one, total, clip in zip(step.inputs, sums, clips, strict=True):
                one.gradient = total.map(clip)


def _limit(optimizer: Optimizer) -> tuple[str, float] | None:
    """The clipping option that is set, with its value."""
    limits = (
        (name, getattr(optimizer, name)) for name in ("clipnorm", "global_clipnorm", "clipvalue")
    )
    return next(((name, limit) for name, limit in limits if limit and limit > 0), None)


def clippers(optimizer: Optimizer, norms: Sequence[Callable[[], tf.Tensor]]) -> list[Transform]:
    """How to clip each gradient. `norms` compute the squared norms, if those are needed."""
    option, limit = _limit(optimizer) or (None, 0.0)

    def scale_by(factor: tf.Tensor) -> Transform:
        return lambda x: widen(x) * tf.cast(factor, arithmetic_type(x.dtype))

    def factor(squares: tf.Tensor) -> tf.Tensor:
        return float64(limit) / tf.maximum(tf.sqrt(squares), float64(limit))

    if option == "clipnorm":
        return [scale_by(factor(norm())) for norm in norms]
    if option == "global_clipnorm":
        total = tf.add_n([norm() for norm in norms])
        # As in Keras, a norm that is not finite makes every gradient NaN.
        return [scale_by(factor(total) + (total - total))] * len(norms)
    return [lambda x: tf.clip_by_value(widen(x), -limit, limit) if option else x] * len(norms)
