"""Each rule, in C++ and in Python, against its stock twin or a float64 formula."""

import inspect

import hypothesis
import numpy as np
import pytest
import support
import tensorflow as tf
from hypothesis import strategies as st
from support import KEYS, SHAPE, TOLERANCE, assert_close, assert_untouched_outside, random

import tf_sparse_ops as tso
from tf_sparse_ops import _backends
from tf_sparse_ops._backends import dtypes, twins, updates, views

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
    """The rules that have no stock twin."""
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


def prepare(rule, changes, before, key, dtype, slot_dtype, ids=None):
    """A function that updates a slice, and one that checks the outcome."""
    hyper, parent = hyper_of(rule, changes), tf.Variable(before)
    view = tso.SliceVariable(parent, key)
    start = initial_slots(rule, tuple(view.shape), slot_dtype)
    slots = [tf.Variable(values) for values in start]
    grad = random(view.shape if ids is None else (len(ids), *view.shape[1:]), 1, dtype)

    def update():
        at = None if ids is None else views.Ids(tf.constant(ids))
        state = list(map(views.View.of, slots))
        decay = dtypes.float64(DECAY)
        _backends.update(
            [
                updates.Update(
                    bind(rule, hyper), view._elements(), state, tf.constant(grad), at, decay
                )
            ]
        )

    def check():
        rows, summed = ..., grad
        if ids is not None:
            rows, summed = np.unique(ids), np.zeros(view.shape)
            np.add.at(summed, ids, grad.astype(np.float64))
        olds = [np.asarray(before[key]), *start]
        news = reference(rule, olds[0][rows], [x[rows] for x in start], summed[rows], hyper)
        for variable, old, new in zip([view, *slots], olds, news, strict=True):
            assert_close(np.asarray(variable.numpy())[rows], new, TOLERANCE[variable.dtype])
            assert_untouched_outside(variable.numpy(), old, rows)
        assert_untouched_outside(parent, before, key)

    return update, check


def test_every_stock_op_has_a_twin_with_its_inputs_in_order():
    assert len(STOCK) == 18
    assert set(twins.TWINS) == set(updates.rule_kinds())
    for rule in STOCK:
        stock = tso._private.tf_names.op_def_registry.get(f"ResourceApply{rule}")
        ours = tso._private.tf_names.op_def_registry.get(f"ResourceSliceApply{rule}")
        region = ["begin", "end", "strides", "indices", "weight_decay"]
        assert [a.name for a in ours.input_arg] == [a.name for a in stock.input_arg] + region
        assert {a.name for a in stock.attr} <= {a.name for a in ours.attr}


@pytest.mark.parametrize(("rule", "changes"), VARIANTS, ids=str)
def test_rule_over_regions_and_dtypes(device, rule, changes):
    alike = [(dtype, dtype) for dtype in support.FLOATS]
    for dtype, slot_dtype in [*alike, (tf.float16, tf.float32), (tf.bfloat16, tf.float32)]:
        before = random(SHAPE, dtype=dtype)
        cases = [(key, None) for key in KEYS.values()]
        cases += [
            (key, [2, 0, 2, 2])
            for key in (..., KEYS["row_set"], KEYS["column_set"], KEYS["reversed"])
        ]
        for key, ids in cases:
            update, check = prepare(rule, changes, before, key, dtype, slot_dtype, ids)
            update()
            check()


@pytest.mark.parametrize(("rule", "changes"), VARIANTS, ids=str)
def test_rule_in_compiled_functions(device, rule, changes, xla_backend):
    cases = [
        (tf.float64, "column_set", None),
        (tf.float32, "reversed", None),
        (tf.bfloat16, "rows", [2, 0, 2]),
    ]
    pairs = [
        prepare(
            rule,
            changes,
            random(SHAPE, dtype=dtype),
            KEYS[key],
            dtype,
            dtypes.arithmetic_type(dtype),
            ids,
        )
        for dtype, key, ids in cases
    ]
    tf.function(lambda: [update() for update, _ in pairs], jit_compile=True, autograph=False)()
    for _, check in pairs:
        check()


@hypothesis.settings(max_examples=150)
@hypothesis.given(
    st.data(), st.sampled_from(support.FLOATS), st.sampled_from(["Adam", "AdamWithAmsgrad"])
)
def test_adam_on_random_keys_matches_the_stock_op(device, data, dtype, rule):
    shape = data.draw(support.shapes) + data.draw(st.sampled_from([(), (37,), (300,)]))
    key = data.draw(support.keys(shape))
    places = np.arange(int(np.prod(shape))).reshape(shape)[key]
    hypothesis.assume(len(np.unique(places)) == np.size(places))
    update, check = prepare(rule, {}, random(shape, dtype=dtype), key, dtype, dtype)
    update()
    check()


@pytest.mark.parametrize("width", [1, 7, 64, 700])
@pytest.mark.parametrize("rule", ["Adam", "RowwiseAdagrad"])
def test_many_skewed_ids(device, rule, width):
    ids = np.random.default_rng(0).zipf(1.2, 6000) % 500
    before = random((500, width), dtype=np.float64)
    update, check = prepare(rule, {}, before, ..., tf.float64, tf.float64, ids)
    update()
    check()
