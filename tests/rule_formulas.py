"""What each rule must compute, by a stock op or a float64 formula, and inputs for it."""

import inspect

import numpy as np
import tensorflow as tf
from support import random

import tf_sparse_ops as tso
from tf_sparse_ops._backends import updates

HYPER = {
    "lr": 0.125, "alpha": 0.25, "beta1": 0.875, "beta2": 0.9375, "beta1_power": 0.75,
    "beta2_power": 0.8125, "epsilon": 2**-7, "momentum": 0.75, "rho": 0.875, "l1": 0.25, "l2": 0.5,
    "l2_shrinkage": 0.125, "lr_power": -0.5, "global_step": 3, "sign_decay": 0.5, "beta": 0.875,
    "logbase": 1.0, "mu": 0.4375, "mu_next": 0.5, "mu_product": 0.25,
}  # fmt: skip
DECAY = 0.25
STOCK = [
    name.removeprefix("ResourceApply")
    for name in dir(tf.raw_ops)
    if name.startswith("ResourceApply")
]
OURS = [n.removeprefix("ResourceSliceApply") for n in tso.raw_ops.__all__ if "Apply" in n]
VARIANTS = (
    [(rule, {}) for rule in OURS]
    + [
        (rule, {flag: not default})
        for rule in OURS
        for flag, default in updates.rule_kinds()[rule].flags.items()
    ]
    + [("Ftrl", {"lr_power": -0.75}), ("ProximalAdagrad", {"l1": 0.0}), ("AdagradDA", {"l1": 0.0})]
)


def formula(rule, w, slots, g, h):
    """The rules that have no stock op."""
    if rule == "Nadam":
        m = h["beta1"] * slots[0] + (1 - h["beta1"]) * g
        v = h["beta2"] * slots[1] + (1 - h["beta2"]) * g * g
        m_hat = h["mu_next"] * m / (1 - h["mu_product"] * h["mu_next"]) + (1 - h["mu"]) * g / (
            1 - h["mu_product"]
        )
        return w - h["lr"] * m_hat / (np.sqrt(v / (1 - h["beta2_power"])) + h["epsilon"]), m, v
    if rule == "Lion":
        direction = np.sign(h["beta1"] * slots[0] + (1 - h["beta1"]) * g)
        return w - h["lr"] * direction, h["beta2"] * slots[0] + (1 - h["beta2"]) * g
    if rule == "RowwiseAdagrad":
        total = slots[0] + np.mean(g * g, axis=tuple(range(1, g.ndim)))
        return w - h["lr"] * (g.T / (np.sqrt(total) + h["epsilon"])).T, total
    if rule == "PartialRowwiseAdam":
        m = h["beta1"] * slots[0] + (1 - h["beta1"]) * g
        v = h["beta2"] * slots[1] + (1 - h["beta2"]) * np.mean(g * g, axis=tuple(range(1, g.ndim)))
        size = h["lr"] * np.sqrt(1 - h["beta2_power"]) / (1 - h["beta1_power"])
        return w - size * (m.T / (np.sqrt(v) + h["epsilon"])).T, m, v
    if rule == "AdagradV2":  # With epsilon_inside_sqrt.
        return w - h["lr"] * g / np.sqrt(slots[0] + g * g + h["epsilon"]), slots[0] + g * g
    stock = rule.removesuffix("WithoutMomentum")
    return reference(stock, w, [*slots, 0 * w], g, h | {"momentum": 0.0}, decay=0)[:-1]


def reference(rule, w, slots, g, hyper, decay=DECAY):
    w, g, *slots = (np.asarray(x).astype(np.float64) for x in (w, g, *slots))
    w = w * (1 - decay * hyper.get("lr", hyper.get("alpha")))
    if rule not in STOCK or hyper.get("epsilon_inside_sqrt"):
        return formula(rule, w, slots, g, hyper)
    names = updates.rule_kinds()[rule]
    with tf.device("/CPU:0"):
        variables = [tf.Variable(x) for x in (w, *slots)]
        handles = {name: v.handle for name, v in zip(names.variables, variables, strict=True)}
        hyper = {k: np.float64(v) if isinstance(v, float) else v for k, v in hyper.items()}
        getattr(tf.raw_ops, f"ResourceApply{rule}")(
            **handles, **{names.gradient: tf.constant(g)}, **hyper
        )
    return [variable.numpy() for variable in variables]


def hyper_of(rule, changes):
    inputs = inspect.signature(getattr(tso.raw_ops, f"ResourceSliceApply{rule}")).parameters
    return {name: HYPER[name] for name in inputs if name in HYPER} | changes


def initial_slots(rule, shape, dtype):
    kind = updates.rule_kinds()[rule]
    shapes = dict.fromkeys(kind.variables[1:], shape)
    shapes |= {kind.variables[-1]: shape[:1]} if kind.by_rows else {}
    return [
        np.asarray(
            (0.01 if name == "mg" else 1) * (0.5 + np.abs(random(sizes, i))), dtype.as_numpy_dtype
        )
        for i, (name, sizes) in enumerate(shapes.items(), 10)
    ]


def bind(rule, hyper):
    def convert(name, value):
        is_tensor = name in HYPER
        return (
            tf.constant(value, tf.int64 if name == "global_step" else tf.float64)
            if is_tensor
            else value
        )

    return updates.Rule(rule, {name: convert(name, value) for name, value in hyper.items()})
