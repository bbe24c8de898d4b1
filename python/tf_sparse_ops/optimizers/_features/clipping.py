"""Undoes a fixed loss scale, and clips as Keras would clip the densified gradients."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import tensorflow as tf

from tf_sparse_ops._backends import backend_for
from tf_sparse_ops._backends.bags import BagGradient
from tf_sparse_ops._backends.dtypes import arithmetic_type, float64, widen
from tf_sparse_ops._backends.views import View
from tf_sparse_ops._backends.workers import Workers
from tf_sparse_ops._gradients.forms import Bagged, Gradient
from tf_sparse_ops._private.aliases import AnyVariable, Optimizer, Transform
from tf_sparse_ops._variables import access, replicas
from tf_sparse_ops._variables.shares import share_of
from tf_sparse_ops.optimizers._step.step import Feature, Step


class Clipping(Feature):
    """Works on each replica's own gradients, as Keras does. A sum of steps is clipped when due.

    Under our own strategy it works on the sum over all workers, as one process would.
    """

    def prepare(self, step: Step) -> None:
        optimizer = self.optimizer
        if optimizer.loss_scale_factor is not None:
            for one in step.inputs:
                one.gradient = one.gradient.map(lambda x: widen(x) / optimizer.loss_scale_factor)
        if not clips_the_sum():
            self._clip(step, is_final=not replicas.are_running())

    def after_sum(self, step: Step) -> None:
        if clips_the_sum():
            self._clip(step, is_final=True)

    def _clip(self, step: Step, *, is_final: bool) -> None:
        option, limit = _limit(self.optimizer) or (None, 0.0)
        if option is None or not step.inputs or self.optimizer.gradient_accumulation_steps:
            return
        if option == "clipvalue":
            for one in step.inputs:
                clipped = type(one.gradient).clipped if is_final else Gradient.clipped
                one.gradient = clipped(one.gradient, limit)  # Bags leave the work to the update.
            return
        variables = [one.trained.variable for one in step.inputs]
        places = list(map(access.place_of, variables))
        gradients, norms = with_norms([one.gradient for one in step.inputs], places)
        clips = clippers(self.optimizer, lambda: norms, variables)
        for one, gradient, clip in zip(step.inputs, gradients, clips, strict=True):
            one.gradient = gradient.map(clip) if clip else gradient


def clips_the_sum() -> bool:
    """Whether gradients are clipped after they have been summed over the replicas."""
    return Workers.of().count > 1


def with_norms(
    gradients: Sequence[Gradient], places: Sequence[View]
) -> tuple[list[Gradient], list[tf.Tensor]]:
    """The gradients for `places`, in a form that can be scaled, and their squared norms."""
    bagged = {i: one for i, one in enumerate(gradients) if isinstance(one, Bagged)}
    backend = backend_for(*(places[i] for i in bagged))
    described = [BagGradient(x.values, x.ids.values, x.bags, x.size) for x in bagged.values()]
    known = dict(zip(bagged, backend.bag_norms(described) if bagged else (), strict=True))
    forms = [bagged.get(i) or one.summed() for i, one in enumerate(gradients)]
    return forms, [known[i] if i in known else one.squared_norm() for i, one in enumerate(forms)]


def _limit(optimizer: Optimizer) -> tuple[str, float] | None:
    """The clipping option that is set, with its value."""
    limits = (
        (name, getattr(optimizer, name)) for name in ("clipnorm", "global_clipnorm", "clipvalue")
    )
    return next(((name, limit) for name, limit in limits if limit and limit > 0), None)


def clippers(
    optimizer: Optimizer, norms: Callable[[], Sequence[tf.Tensor]], variables: Sequence[AnyVariable]
) -> Sequence[Transform | None]:
    """How to clip each variable's gradient, if at all. `norms` computes their squared norms."""
    option, limit = _limit(optimizer) or (None, 0.0)
    if option == "clipnorm":
        return [_scale_by(_factor(squares, limit)) for squares in _whole(norms(), variables)]
    if option == "global_clipnorm":
        return [global_clipper(norms(), variables, limit)] * len(variables)
    by_value = (lambda x: tf.clip_by_value(widen(x), -limit, limit)) if option else None
    return [by_value] * len(variables)


def _whole(norms: Sequence[tf.Tensor], variables: Sequence[AnyVariable]) -> list[tf.Tensor]:
    """The squared norms, with that of the whole table in place of a worker's share."""
    shares = {i: share for i, variable in enumerate(variables) if (share := share_of(variable))}
    if not shares:
        return list(norms)
    everyone = shares[min(shares)].workers.gather(tf.stack([norms[i] for i in shares]))
    totals = dict(zip(shares, tf.unstack(tf.reduce_sum(everyone, 0)), strict=True))
    return [totals.get(i, norm) for i, norm in enumerate(norms)]


def global_clipper(
    norms: Sequence[tf.Tensor], variables: Sequence[AnyVariable], limit: float
) -> Transform:
    """How to scale gradients with these squared norms, so that all together keep to `limit`."""
    total = tf.add_n(_whole(norms, variables))
    # As in Keras, a norm that is not finite makes every gradient NaN.
    return _scale_by(_factor(total, limit) + (total - total))


def _factor(squares: tf.Tensor, limit: float) -> tf.Tensor:
    return float64(limit) / tf.maximum(tf.sqrt(squares), float64(limit))


def _scale_by(factor: tf.Tensor) -> Transform:
    return lambda x: widen(x) * tf.cast(factor, arithmetic_type(x.dtype))
