"""`ResourceSliceUpdateMany` does what its updates would do one by one, or nothing at all."""

import contextlib

import hypothesis
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import strategies as st
from support import assert_close, random

import tf_sparse_ops as tso

ROWS = "index_axes=0 slot_layout=parent"


def update(variables, inputs, *lines):
    handles = [variable.handle for variable in variables]
    tso.raw_ops.ResourceSliceUpdateMany(variables=handles, inputs=inputs, updates=lines)


def test_many_tables_and_two_updates_of_one(device):
    rng, count = np.random.default_rng(0), 9
    tables = [random((1000, 7 * i + 1), i) for i in range(count)]
    ids = [rng.integers(0, 1000, 700 * i) for i in range(count)]
    grads = [random((len(ids[i]), 7 * i + 1), 50 + i) for i in range(count)]
    variables = list(map(tf.Variable, tables))
    lines = [
        f"GradientDescent var={i} alpha=0 delta={1 + i} indices={1 + count + i} {ROWS}"
        for i in range(count)
    ]
    lines.append(f"GradientDescent var=8 alpha=0 weight_decay=0 delta=9 indices=18 {ROWS}")
    update(variables, list(map(tf.constant, [0.5, *grads, *ids])), *lines)
    for table, some, grad in zip(tables, ids, grads, strict=True):
        np.subtract.at(table, some, grad / 2)
    tables[8][np.unique(ids[8])] *= 0.75
    np.subtract.at(tables[8], ids[8], grads[8] / 2)
    for variable, table in zip(variables, tables, strict=True):
        assert_close(variable, table, 1e-4)


def test_a_sum_of_gradients_and_zeroing(device):
    table, whole = tf.Variable(tf.ones([4, 2])), tf.Variable(random((4, 2)))
    before, ids = whole.numpy(), tf.constant([3, 1, 3])
    line = f"Add var=0 grad_sum=1 indices=0 weights=1 {ROWS}"
    update([table, whole], [ids, tf.constant([1.0, 2, 4])], line)
    assert_close(table, 1 + before * [[0], [2], [0], [5]])
    assert_close(whole, before * [[1], [0], [1], [0]], 0)
    update([whole], [ids - 1], f"Zero var=0 indices=0 {ROWS}")
    assert not whole.numpy().any()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"Add var=1 grad=0 indices=2 {ROWS}", r"indices\[1\] = 2 is not in \[0, 2\)"),
        ("Add var=1 grad=0 begin=0 end=1 strides=1", r"grad has shape \[2\].*update 1"),
        ("Add var=1 grad=1", "grad has dtype int32"),
        ("Add var=1 grad=0 indices=0 index_axes=0", "indices has dtype float"),
        ("Add var=2 grad=0", "var = 2, but there are 2 variables"),
        ("Add var=1", "needs grad"),
        ("Add var=1 grad=0 lr=0", 'Add takes no "lr"'),
        ("Add var=one grad=0", "not an integer"),
        ("Add var=1 grad=0 var_shape=3", "var_shape"),
        ("Adagrad var=1 accum=1 lr=0 grad=0", "var and accum are the same"),
        ("Add var=1 grad=0 clock=0", "clock is only for a catch-up"),
        ("AdamCatchUp var=1 step=0 clock=0", "in place of history step"),
        ("Add var=1 grad_sum=0", "needs indices that pick whole rows"),
        (f"Add var=1 grad_sum=0 indices=1 weights=1 {ROWS}", "weights has dtype"),
        (f"Add var=1 grad_sum=0 grad=0 indices=1 {ROWS}", "grad_sum takes the place of grad"),
        (f"Add var=1 grad_sum=0 indices=1 {ROWS}", "no other use in its call"),
        (f"Zero var=1 grad_sum=0 indices=1 {ROWS}", 'Zero takes no "grad_sum"'),
        ("Sum var=1", 'no rule "Sum"'),
    ],
)
def test_a_bad_update_keeps_the_good_one_before_it_from_writing(cpu, line, message):
    variables = [tf.Variable(tf.zeros([2])) for _ in range(2)]
    inputs = [tf.ones([2]), tf.constant([0, 1]), tf.constant([0, 2])]
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        update(variables, inputs, "Add var=0 grad=0", line)
    assert not np.any([variable.numpy() for variable in variables])


NAMES = "var m v accum row_step grad lr step epsilon indices history ratios weight_decay begin end"
NAMES += " strides index_axes index_position region_shape var_shape"
numbers = st.lists(st.integers(-2, 5) | st.sampled_from([2**62, -(2**63)]), max_size=2)


@hypothesis.settings(max_examples=200)
@hypothesis.given(
    st.sampled_from(
        [
            "Add var=0 grad=1",
            f"RowwiseAdagrad var=0 accum=3 lr=0 epsilon=0 grad=1 indices=2 {ROWS}",
            "AdamCatchUp var=0 m=1 v=2 row_step=3 step=0 epsilon=0 history=3 ratios=4 indices=2 "
            + ROWS,
        ]
    ),
    st.dictionaries(st.sampled_from(NAMES.split()), numbers, max_size=3),
)
def test_arbitrary_fields_never_abort_or_half_write(cpu, line, changes):
    rule, *fields = line.split()
    fields = dict(field.split("=") for field in fields)
    fields |= {name: ",".join(map(str, value)) for name, value in changes.items()}
    variables = [tf.Variable(np.ones(shape)) for shape in [(3, 2)] * 3 + [3]]
    inputs = [2.0, np.ones((3, 2)), [2, 0, 2], np.full((3, 4), 0.5), np.ones(1)]
    line = " ".join([rule, *map("=".join, fields.items())])
    with contextlib.suppress(tf.errors.InvalidArgumentError):
        update(variables, list(map(tf.constant, inputs)), line)
        assert all(np.isfinite(variable.numpy()).all() for variable in variables)
        return
    assert changes
    assert all((variable.numpy() == 1).all() for variable in variables)


def test_eager_calls_that_differ_only_in_the_middle_of_a_long_line_stay_apart(device):
    variable, padding = tf.Variable(tf.zeros([2])), " ".join(["slot_layout=region"] * 9)
    for at in (0, 1):
        line = f"Add var=0 grad=0 {padding} begin={at} end={at + 1} strides=1 {padding}"
        update([variable], [tf.ones([1])], line)
    assert variable.numpy().tolist() == [1, 1]


def test_a_clock_stands_for_the_four_inputs_of_a_catch_up(device):
    def caught_up(clock):
        state = [
            tf.Variable(np.full(s, x))
            for s, x in [((1, 2), 1.0), ((1, 2), 1.0), ((1, 2), 4.0), (1, 1.0)]
        ]
        update(state, [tf.constant(clock)], "AdamCatchUp var=0 m=1 v=2 row_step=3 clock=0")
        return [variable.numpy().flat[0] for variable in state]

    history, last = [[1, 1, 1, 0], [0.5, 0.25, 0.125, 14]], [2.0, 1, 0, 3]
    assert caught_up(np.array([*history, last])) == [0.5 - 14 / (2 * 3 + 1), 0.25, 0.5, 2]
    assert caught_up(np.array([last])) == [1, 1, 4, 1]
    for bad in (np.ones(4), np.ones((0, 4)), np.ones((2, 3)), np.ones((2, 4), np.float32)):
        with pytest.raises(tf.errors.InvalidArgumentError, match="clock has shape"):
            caught_up(bad)
