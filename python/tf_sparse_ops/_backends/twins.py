"""The twins of the C++ rules, for where no kernel can run.

A twin takes the variable, the slots and the gradient, then the rule's other inputs and flags by
name, and returns the new variable and slots. Hyperparameters are float64.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

import tensorflow as tf

T: TypeAlias = tf.Tensor
Values = tuple[T, ...]


def _like(tensor: T, scalar: T | float) -> T:
    return tf.cast(scalar, tensor.dtype)


def _towards(average: T, value: T, rate: T) -> T:
    return average + (value - average) * _like(average, rate)


def _shrink(x: T, amount: T) -> T:
    return x - tf.minimum(tf.maximum(x, -amount), amount)


def _gradient_descent(var: T, grad: T, *, alpha: T) -> Values:
    return (var - _like(var, alpha) * grad,)


def _momentum(var: T, accum: T, grad: T, *, lr: T, momentum: T, use_nesterov: bool) -> Values:
    momentum = _like(var, momentum)
    accum = accum * momentum + grad
    return var - _like(var, lr) * (accum * momentum + grad if use_nesterov else accum), accum


def _keras_momentum(var: T, accum: T, grad: T, *, lr: T, momentum: T, use_nesterov: bool) -> Values:
    momentum, step = _like(var, momentum), _like(var, lr) * grad
    accum = accum * momentum - step
    return var + (accum * momentum - step if use_nesterov else accum), accum


def adam_step_size(lr: T, beta1_power: T, beta2_power: T) -> T:
    """The learning rate with Adam's bias correction."""
    return lr * tf.sqrt(1 - beta2_power) / (1 - beta1_power)


def _adam(
    var: T, *rest: T, beta1: T, beta2: T, epsilon: T, use_nesterov: bool = False, **step: T
) -> Values:
    """Adam, or AMSGrad if there is a third slot."""
    m, v, *peak, grad = rest
    m, v = _towards(m, grad, 1 - beta1), _towards(v, grad * grad, 1 - beta2)
    peak = [tf.maximum(v, vhat) for vhat in peak]
    direction = m * _like(var, beta1) + grad * _like(var, 1 - beta1) if use_nesterov else m
    root = tf.sqrt(peak[0] if peak else v) + _like(var, epsilon)
    return var - _like(var, adam_step_size(**step)) * direction / root, m, v, *peak


def _adamax(
    var: T, m: T, v: T, grad: T, *, beta1_power: T, lr: T, beta1: T, beta2: T, epsilon: T
) -> Values:
    m, v = _towards(m, grad, 1 - beta1), tf.maximum(tf.abs(grad), _like(var, beta2) * v)
    return var - _like(var, lr / (1 - beta1_power)) * m / (v + _like(var, epsilon)), m, v


def _nadam(
    var: T, m: T, v: T, grad: T, *, mu: T, mu_next: T, mu_product: T, beta2_power: T, lr: T,
    beta1: T, beta2: T, epsilon: T,
) -> Values:  # fmt: skip
    m, v = _towards(m, grad, 1 - beta1), _towards(v, grad * grad, 1 - beta2)
    step = _like(var, lr * mu_next / (1 - mu_product * mu_next)) * m
    step += _like(var, lr * (1 - mu) / (1 - mu_product)) * grad
    return var - step / (tf.sqrt(v * _like(var, 1 / (1 - beta2_power))) + _like(var, epsilon)), m, v


def _adagrad(
    var: T, accum: T, grad: T, *, lr: T, update_slots: bool, epsilon: T | float = 0.0,
    epsilon_inside_sqrt: bool = False,
) -> Values:  # fmt: skip
    accum, epsilon = accum + grad * grad if update_slots else accum, _like(var, epsilon)
    root = tf.sqrt(accum + epsilon) if epsilon_inside_sqrt else tf.sqrt(accum) + epsilon
    return var - _like(var, lr) * grad / root, accum


def _rowwise_adagrad(var: T, accum: T, grad: T, *, lr: T, epsilon: T) -> Values:
    others = list(range(1, grad.shape.rank))
    accum += tf.reduce_mean(grad * grad, others)
    step = _like(var, lr) / (tf.sqrt(accum) + _like(var, epsilon))
    return var - _by_row(step, var) * grad, accum


def _by_row(numbers: T, like: T) -> T:
    return _like(like, numbers)[(..., *[None] * (like.shape.rank - numbers.shape.rank))]


def _partial_rowwise_adam(
    var: T, m: T, v: T, grad: T, *, beta1: T, beta2: T, epsilon: T, **step: T
) -> Values:
    squares = tf.reduce_mean(grad * grad, list(range(1, grad.shape.rank)))
    m, v = _towards(m, grad, 1 - beta1), _towards(v, squares, 1 - beta2)
    size = _like(v, adam_step_size(**step)) / (tf.sqrt(v) + _like(v, epsilon))
    return var - _by_row(size, var) * m, m, v


def _adam_per_row(
    var: T, m: T, v: T, count: T, grad: T, *, beta1: T, beta2: T, **rest: T
) -> Values:
    count += 1
    steps = count[(..., *[None] * (var.shape.rank - count.shape.rank))]
    powers = {"beta1_power": beta1**steps, "beta2_power": beta2**steps}
    return *_adam(
        var, m, v, grad, beta1=beta1, beta2=beta2, use_nesterov=False, **powers, **rest
    ), count


def _adagrad_da(
    var: T, total: T, squares: T, grad: T, *, lr: T, l1: T, l2: T, global_step: T
) -> Values:
    total, squares = total + grad, squares + grad * grad
    shrunk = _shrink(total, _like(var, tf.nn.relu(l1) * global_step))
    root = _like(var, l2 * global_step * lr) + tf.sqrt(squares)
    return -_like(var, lr) * shrunk / root, total, squares


def _adadelta(var: T, accum: T, updates: T, grad: T, *, lr: T, rho: T, epsilon: T) -> Values:
    keep, rate, epsilon = _like(var, rho), _like(var, 1 - rho), _like(var, epsilon)
    accum = accum * keep + grad * grad * rate
    update = tf.sqrt(updates + epsilon) * grad / tf.sqrt(accum + epsilon)
    return var - _like(var, lr) * update, accum, updates * keep + update * update * rate


def _rmsprop(var: T, *rest: T, lr: T, rho: T, epsilon: T, momentum: T | None = None) -> Values:
    """All four kinds. The slots are `[mg] ms [mom]`, and `mom` comes with `momentum`."""
    *slots, grad = rest
    mom = [] if momentum is None else [slots.pop()]
    ms = _towards(slots.pop(), grad * grad, 1 - rho)
    mg = [_towards(mean, grad, 1 - rho) for mean in slots]
    step = _like(var, lr) * grad / tf.sqrt((ms - mg[0] * mg[0] if mg else ms) + _like(var, epsilon))
    mom = [previous * _like(var, momentum) + step for previous in mom]
    return var - (mom[0] if mom else step), *mg, ms, *mom


def _ftrl(
    var: T, accum: T, linear: T, grad: T, *, lr: T, l1: T, l2: T, lr_power: T,
    multiply_linear_by_lr: bool, l2_shrinkage: T | float = 0.0,
) -> Values:  # fmt: skip
    scale = lr if multiply_linear_by_lr else tf.ones_like(lr)
    per_lr, power = _like(var, 1 if multiply_linear_by_lr else 1 / lr), _like(var, -lr_power)
    before, accum = accum**power, accum + grad * grad
    after = accum**power
    pulled = (grad + _like(var, 2 * l2_shrinkage) * var) * _like(var, scale)
    linear += pulled - (after - before) * per_lr * var
    l1 = _like(var, l1 * scale)
    moved = -_shrink(linear, l1) / (after * per_lr + _like(var, 2 * l2 * scale))
    return tf.where(tf.abs(linear) <= l1, tf.zeros_like(var), moved), accum, linear


def _proximal(var: T, grad: T, *, alpha: T, l1: T, l2: T) -> Values:
    rate = _like(var, alpha)
    shrunk = _shrink(var - rate * grad, rate * _like(var, tf.nn.relu(l1)))
    return (shrunk / (1 + rate * _like(var, l2)),)


def _proximal_adagrad(var: T, accum: T, grad: T, *, lr: T, l1: T, l2: T) -> Values:
    accum += grad * grad
    return *_proximal(var, grad, alpha=_like(var, lr) / tf.sqrt(accum), l1=l1, l2=l2), accum


def _agreement(m: T, grad: T, beta: T) -> tuple[T, T]:
    m = m * _like(m, beta) + grad * _like(m, 1 - beta)
    return m, tf.sign(m) * tf.sign(grad)


def _add_sign(var: T, m: T, grad: T, *, lr: T, alpha: T, sign_decay: T, beta: T) -> Values:
    m, agreement = _agreement(m, grad, beta)
    return var - (_like(var, lr * alpha) + _like(var, lr * sign_decay) * agreement) * grad, m


def _power_sign(var: T, m: T, grad: T, *, lr: T, logbase: T, sign_decay: T, beta: T) -> Values:
    m, agreement = _agreement(m, grad, beta)
    return var - _like(var, lr) * tf.exp(_like(var, logbase * sign_decay) * agreement) * grad, m


def _lion(var: T, m: T, grad: T, *, lr: T, beta1: T, beta2: T) -> Values:
    blend1, blend2 = (m * _like(m, beta) + grad * _like(m, 1 - beta) for beta in (beta1, beta2))
    return var - _like(var, lr) * tf.sign(blend1), blend2


def _average_catch_up(
    average: T, since: T, weights: T, *, step: T, restart: T, momentum: T
) -> Values:
    kept = tf.where(since < restart, tf.zeros_like(since), momentum ** (step - since))
    kept = tf.where(since < step, kept, tf.ones_like(kept))[:, None]
    mixed = _like(average, kept) * average + _like(average, 1 - kept) * weights
    mixed = tf.where(tf.equal(kept, 0) | tf.equal(average, weights), weights, mixed)
    return tf.where(tf.equal(kept, 1), average, mixed), tf.maximum(since, step)


def _adam_catch_up(
    var: T, m: T, v: T, since: T, *, step: T, epsilon: T, history: T, ratios: T
) -> Values:
    """An empty `history` changes nothing, whatever the slots hold."""
    unchanged = tf.cast(tf.range(tf.shape(history)[1]) < 3, tf.float64)[None]
    gaps = tf.cast(tf.nn.relu(step - since), tf.int64)
    history = tf.gather(tf.concat([unchanged, history[1:]], 0), gaps)
    decay, history = _like(var, 1 - history[:, :1]), _like(var, history)
    roots = tf.sqrt(v)[:, None, :] * _like(var, ratios)[:, None] + _like(var, epsilon)
    moved = m * tf.reduce_sum(history[:, 3:, None] / roots, axis=1)
    var -= var * decay + tf.where(tf.equal(m, 0), m, moved)
    return var, m * history[:, 1:2], v * history[:, 2:3], tf.maximum(since, step)


def _exact_adam(
    var: T, m: T, v: T, since: T, grad: T, *, step: T, history: T, ratios: T, shrink: T, **adam: T
) -> Values:
    state = {"step": step, "epsilon": adam["epsilon"], "history": history, "ratios": ratios}
    var, m, v, since = _adam_catch_up(var, m, v, since, **state)
    var -= tf.math.multiply_no_nan(var, _like(var, shrink))
    return *_adam(var, m, v, grad, use_nesterov=False, **adam), tf.maximum(since, step + 1)


TWINS: dict[str, Callable[..., Values]] = {
    "AdaMax": _adamax,
    "Adadelta": _adadelta,
    "Adagrad": _adagrad,
    "AdagradDA": _adagrad_da,
    "AdagradV2": _adagrad,
    "Adam": _adam,
    "AdamCatchUp": _adam_catch_up,
    "AdamPerRow": _adam_per_row,
    "AdamWithAmsgrad": _adam,
    "Add": lambda var, grad: (var + grad,),
    "AddSign": _add_sign,
    "AverageCatchUp": _average_catch_up,
    "CenteredRMSProp": _rmsprop,
    "CenteredRMSPropWithoutMomentum": _rmsprop,
    "ExactAdam": _exact_adam,
    "Ftrl": _ftrl,
    "FtrlV2": _ftrl,
    "GradientDescent": _gradient_descent,
    "KerasMomentum": _keras_momentum,
    "Lion": _lion,
    "Momentum": _momentum,
    "Nadam": _nadam,
    "PartialRowwiseAdam": _partial_rowwise_adam,
    "PowerSign": _power_sign,
    "ProximalAdagrad": _proximal_adagrad,
    "ProximalGradientDescent": _proximal,
    "RMSProp": _rmsprop,
    "RMSPropWithoutMomentum": _rmsprop,
    "RowwiseAdagrad": _rowwise_adagrad,
    "Zero": lambda var: (tf.zeros_like(var),),
    "Subtract": lambda var, grad: (var - grad,),
}
