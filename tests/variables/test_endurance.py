"""Many threads, many steps and very large variables."""

import concurrent.futures
import gc
import os
import pathlib
import threading

import numpy as np
import pytest
import tensorflow as tf
from support import assert_close

import tf_sparse_ops as tso


def test_threads_lose_no_update_beside_readers_stock_ops_and_saves(device, tmp_path):
    parent, steps = tf.Variable(tf.zeros([64, 2048])), 60
    keys = [np.s_[:32], np.s_[32:], np.s_[::2, ::3], np.s_[[5, 40, 6]], np.s_[:, 100:900]]
    finished = threading.Event()

    def descend(key):
        view, optimizer = tso.SliceVariable(parent, key), tso.optimizers.SGD(1.0)
        for _ in range(steps):
            optimizer.apply([-tf.ones(view.shape)], [view])

    def add_with_stock_ops():
        for _ in range(steps):
            parent.assign_add(tf.ones(parent.shape))
            tf.raw_ops.ResourceApplyGradientDescent(
                var=parent.handle, alpha=1.0, delta=-tf.ones(parent.shape), use_locking=True
            )

    def read():
        # Each update covers both of these elements or neither.
        pair, checkpoint = (
            tso.SliceVariable(parent, np.s_[[1, 31], [1, 2047]]),
            tf.train.Checkpoint(p=parent),
        )
        while not finished.is_set():
            saved = tf.train.load_variable(
                checkpoint.write(tmp_path / "c"), "p/.ATTRIBUTES/VARIABLE_VALUE"
            )
            for first, second in (pair.numpy(), saved[[1, 31], [1, 2047]]):
                assert first == second

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        reader = pool.submit(read)
        try:
            for writer in [
                pool.submit(add_with_stock_ops),
                *(pool.submit(descend, key) for key in keys),
            ]:
                writer.result(timeout=120)
        finally:
            finished.set()
        reader.result(timeout=120)
    expected = np.full(parent.shape, 2.0 * steps)
    for key in keys:
        expected[key] += steps
    assert_close(parent, expected, 0)


def test_ops_that_lock_the_same_variables_in_opposite_roles_never_deadlock(device):
    first, second = (tf.Variable(tf.zeros([5000])) for _ in range(2))
    whole = {
        "begin": [],
        "end": [],
        "strides": [],
        "indices": tf.constant([], tf.int64),
        "weight_decay": 0.0,
    }

    def spin(op, var, accum, extra):
        for _ in range(500):
            op(
                var=var.handle,
                accum=accum.handle,
                lr=0.0,
                grad=tf.ones([5000]),
                momentum=1.0,
                use_locking=True,
                **extra,
            )

    ours, stock = tso.raw_ops.ResourceSliceApplyMomentum, tf.raw_ops.ResourceApplyMomentum
    jobs = [(ours, first, second, whole), (ours, second, first, whole), (stock, second, first, {})]
    threads = [threading.Thread(target=spin, args=job, daemon=True) for job in jobs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(120)
        assert not thread.is_alive()
    assert (float(first[0]), float(second[-1])) == (1000, 500)


def resident_megabytes():
    gc.collect()
    return (
        int(pathlib.Path("/proc/self/statm").read_text().split()[1])
        * os.sysconf("SC_PAGE_SIZE")
        / 2**20
    )


def test_memory_is_flat_over_100000_steps(cpu):
    table, optimizer = tf.Variable(tf.ones([1000, 16])), tso.optimizers.Adam()
    view = tso.SliceVariable(tf.Variable(tf.ones([8, 16])), np.s_[:, ::2])
    optimizer.build([table, view])

    @tf.function
    def train(steps):
        for step in tf.range(steps):
            optimizer.apply(
                [tf.IndexedSlices(tf.ones([200, 16]), (tf.range(200) * step) % 1000), view * 2],
                [table, view],
            )

    train(tf.constant(5000))
    before = resident_megabytes()
    train(tf.constant(100_000))
    assert int(optimizer.iterations.numpy()) == 105_000
    assert resident_megabytes() - before < 5  # 50 bytes a step would show.


@pytest.mark.skipif(not os.environ.get("TSO_TEST_HUGE"), reason="needs 5 GB; set TSO_TEST_HUGE=1")
def test_a_variable_of_more_than_2_to_the_31_elements(device):
    rows = 2**21 + 8
    table = tf.Variable(tf.zeros([rows, 1024], tf.float16))
    last, column = tso.SliceVariable(table, np.s_[-2:, ::-1]), tso.SliceVariable(table, np.s_[:, 3])
    sparse = tf.IndexedSlices(tf.ones([2, 1024], tf.float16), tf.constant([rows - 3] * 2, tf.int32))
    tso.optimizers.SGD(0.5).apply([sparse], [table])
    tso.optimizers.Adam(0.25).apply([tf.ones(last.shape, tf.float16)], [last])
    assert column.numpy()[-4:].tolist() == [0, -1, -0.25, -0.25]
    assert np.count_nonzero(column.numpy()) == 3
    assert table[-3:, 1023].numpy().tolist() == [-1, -0.25, -0.25]
