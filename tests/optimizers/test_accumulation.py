"""Accumulated sparse gradients, whether or not their list of rows overflows."""

import numpy as np
import pytest
import tensorflow as tf
from support import assert_close, random

import tf_sparse_ops as tso


@pytest.mark.parametrize("clipnorm", [None, 0.5])
@pytest.mark.parametrize("rows", [7, 40])
def test_each_touched_row_is_updated_once(device, run, rows, clipnorm):
    rng, expected = np.random.default_rng(0), random((rows, 8))
    table = tf.Variable(expected)
    optimizer = tso.optimizers.SGD(
        0.5, weight_decay=0.2, clipnorm=clipnorm, gradient_accumulation_steps=3
    )
    optimizer.build([table])
    step = run(lambda values, ids: optimizer.apply([tf.IndexedSlices(values, ids)], [table]))
    for sizes in [(9, 9, 1), (1, 1, 1), (9, 1, 9)]:  # After a short batch, XLA takes several parts.
        total, touched = np.zeros_like(expected), set()
        for number, size in enumerate(sizes):
            ids, values = rng.integers(0, 6, size), random((size, 8), number)
            step(tf.constant(values), tf.constant(ids))
            np.add.at(total, ids, values / 3)
            touched |= set(ids)
            if number == 0:
                optimizer.reset_rows(table, ids[:1])
                total[ids[0]] = 0
                touched.remove(ids[0])
        total *= min(1, (clipnorm or np.inf) / np.linalg.norm(total))
        expected[list(touched)] *= 0.9
        expected -= 0.5 * total
        assert_close(table, expected)


@pytest.mark.parametrize("wrap", [lambda step: step, tf.function], ids=["eager", "function"])
def test_an_update_never_copies_the_sum(cpu, wrap):
    table = tf.Variable(tf.ones([5000, 64]))
    optimizer = tso.optimizers.Adam(gradient_accumulation_steps=2)
    optimizer.build([table])
    (total,) = (one for one in optimizer.variables if one.name.endswith("gradient_accumulator"))
    gradient = tf.IndexedSlices(tf.ones([4000, 64]), tf.range(4000))
    step, addresses = wrap(lambda: optimizer.apply([gradient], [table])), set()
    for _ in range(8):
        step()
        addresses.add(np.asarray(memoryview(total.value.read_value())).ctypes.data)
    assert len(addresses) == 1
