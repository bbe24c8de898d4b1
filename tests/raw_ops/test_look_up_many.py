"""The ops on many tables' bags and rows: their results, and their refusal of what does not fit."""

import numpy as np
import pytest
import tensorflow as tf
from support import assert_close, assert_same_bits, random

import tf_sparse_ops as tso

TABLE = random((5, 3))


def look_up(line, ids=(1, -1, 0, 4), dtypes=(tf.float32,)):
    variables = [tf.Variable(TABLE), tf.Variable(np.int8(TABLE)), tf.Variable(tf.ones([4]))]
    inputs = [tf.constant(ids), tf.constant([0, 3, 4]), tf.ones([3]), tf.constant([0, 3, 2])]
    return tso.raw_ops.ResourceLookUpMany(
        variables=[v.handle for v in variables], inputs=inputs, lookups=[line], M=1, Tsums=dtypes
    )


def test_a_lookup_in_a_shard_counts_the_ids_of_all_shards(device):
    line = "var=0 indices=0 splits=1 combiner=mean mask_zero=true from_end=true first_id=1 limit=9"
    (sums,), (factors,), (rows,), (splits,) = look_up(line)
    assert_close(sums, [TABLE[0] / 2, TABLE[3]])
    assert [x.numpy().tolist() for x in (factors, rows, splits)] == [
        [[0.5], [1]],
        [0, -1, -1, 3],
        [0, 3, 4],
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("var=0 indices=0", r"indices\[1\] = -1 is not in \[0, 5\). This is the lookup number 0"),
        ("var=3 indices=0", "there are 3 variables"),
        ("var=0", "needs indices"),
        ("var=0 table=2 indices=0", "either var or table"),
        ("var=1 indices=0", "table has dtype int8"),
        ("var=1 scales=2 indices=0", r"scales has shape \[4\]"),
        ("var=0 scales=2 indices=0", "but int8 is needed"),
        ("var=2 indices=0", "a matrix is needed"),
        ("var=0 indices=2", "indices has dtype float"),
        ("var=0 indices=0 splits=3", "splits must rise"),
        ("var=0 indices=0 weights=2", r"weights has shape \[3\]"),
        ("var=0 indices=0 weights=2 combiner=mean", "needs combiner=sum"),
        ("var=0 indices=0 first_id=1", "do not lie below limit"),
        ("var=0 indices=0 combiner=max", "sum, mean or sqrtn"),
        ("var=0 indices=0\nvar=0 indices=0", "on one line"),
    ],
)
def test_a_lookup_that_does_not_fit_is_refused(cpu, line, message):
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        look_up(line)


@pytest.mark.parametrize("dtypes", [[tf.float64], [tf.float32] * 2, [tf.float32] * 3], ids=str)
def test_the_dtypes_of_the_sums_must_fit(cpu, dtypes):
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"Tsums|line for each"):
        look_up("var=0 indices=0", [0], dtypes)


def test_the_norm_of_bags_sums_a_repeated_id_first(device):
    grad, ids, splits = tf.constant(TABLE[:2]), tf.constant([1, 7, 1, 0]), tf.constant([0, 2, 4])
    inputs = [grad, ids, splits, tf.zeros([0]), grad, ids, splits, tf.constant([1.0, 9, 2, 3])]
    rows = [[TABLE[0] + TABLE[1], TABLE[1]], [TABLE[0] + 2 * TABLE[1], 3 * TABLE[1]]]
    assert_close(
        tso.raw_ops.TensorBagNorms(inputs=inputs, rows=[2, 2]), np.square(rows).sum((1, 2))
    )
    for bad in (inputs[:3], [grad[0], *inputs[1:4]], [grad[:1], *inputs[1:4]]):
        with pytest.raises(tf.errors.InvalidArgumentError):
            tso.raw_ops.TensorBagNorms(inputs=bad, rows=[2])


def test_rows_are_replaced_in_all_variables_or_in_none(cpu):
    long, short = tf.Variable(TABLE), tf.Variable(np.int8([1, 2]))
    arguments = {"tables": [long.handle, short.handle], "values": [tf.zeros([1, 3]), np.int8([7])]}
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"2 is not in \[0, 2\)"):
        tso.raw_ops.ResourceReplaceRows(rows=[2], **arguments)
    assert_same_bits(long.numpy(), TABLE)
    tso.raw_ops.ResourceReplaceRows(rows=[1], **arguments)
    assert (long.numpy().any(1).tolist(), short.numpy().tolist()) == ([1, 0, 1, 1, 1], [1, 7])
