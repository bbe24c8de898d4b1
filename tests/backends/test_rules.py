"""Each rule, in C++ and in Python, against its stock op or a float64 formula."""

import hypothesis
import numpy as np
import pytest
import support
import tensorflow as tf
from hypothesis import strategies as st
from rule_formulas import DECAY, STOCK, VARIANTS, bind, hyper_of, initial_slots, reference
from support import KEYS, SHAPE, TOLERANCE, assert_close, assert_untouched_outside, random

import tf_sparse_ops as tso
from tf_sparse_ops import _backends
from tf_sparse_ops._backends import dtypes, twins, updates, views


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


def test_every_stock_op_has_a_counterpart_with_its_inputs_in_order():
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
    pairs = [*alike, (tf.float16, tf.float32), (tf.bfloat16, tf.float32)]
    for number, (dtype, slot_dtype) in enumerate(pairs):
        before = random(SHAPE, dtype=dtype)
        cases = [(key, None) for key in KEYS.values()]
        cases += [
            (key, [2, 0, 2, 2])
            for key in (..., KEYS["row_set"], KEYS["column_set"], KEYS["reversed"])
        ]
        # All rules share the loops over regions, so only Adam takes each region in every dtype.
        for key, ids in cases if rule == "Adam" else cases[number % 3 :: 3]:
            update, check = prepare(rule, changes, before, key, dtype, slot_dtype, ids)
            update()
            check()


@pytest.mark.parametrize(
    ("rule", "changes", "xla_backend"),
    # Each rule has a twin of its own. test_xla_kernels.py runs every rule through the handler.
    [(*one, "portable") for one in VARIANTS]
    + [(rule, {}, "kernels") for rule in ("Adam", "RowwiseAdagrad")],
    indirect=["xla_backend"],
    ids=str,
)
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
