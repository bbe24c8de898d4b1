"""`MultiWorkerStrategy` and tables that are divided among workers, against one process."""

import os
import pathlib
import pickle
import signal

import cluster
import numpy as np
import processes
import pytest
import ranker
import saved_workers
import tensorflow as tf
from support import assert_close, assert_same_bits

import tf_sparse_ops as tso

JOBS = pathlib.Path(__file__).with_name("jobs.py")


def run(folder, count, *jobs):
    with processes.Cluster(JOBS, folder, worker=count) as running:
        workers = [running.start("worker", rank, *jobs) for rank in range(count)]
        running.wait(lambda: all(worker.exitcode == 0 for worker in workers))


def reports(folder, name):
    return [pickle.loads(path.read_bytes()) for path in sorted(folder.glob(f"{name}-*.pickle"))]


def assert_same_rows(parts, expected, compare):
    assert {name for part in parts for name in part} == set(expected)
    for part in parts:
        compare(*(np.concatenate([rows[name] for name in part]) for rows in (part, expected)))


@pytest.fixture
def alone(tmp_path):
    """A model in one process, whose first state the workers load."""
    model = ranker.build(ranker.optimizer())
    tso.distribute.save_checkpoint(model, tmp_path / "start")
    return model


def test_four_workers_train_as_one_process_and_their_files_load_into_three_and_one(tmp_path, alone):
    run(tmp_path, 4, "fit", "programs")
    history = alone.fit(ranker.dataset(), epochs=2, verbose=0)
    parts, histories = zip(*reports(tmp_path, "fit"), strict=True)
    assert_same_rows(parts, ranker.contents(alone), assert_close)
    for name, values in history.history.items():
        assert_close([one[name] for one in histories], [values] * 4)
    assert all(sum(table == "items" for table, _ in part) <= 1025 for part in parts)

    saved = {name: row for part in parts for name, row in part.items()}
    run(tmp_path, 3, "load", "programs")
    assert_same_rows(reports(tmp_path, "load"), saved, assert_same_bits)
    joined = ranker.build(ranker.optimizer())
    tso.distribute.load_checkpoint(joined, tmp_path / "epoch 2")
    assert_same_rows([ranker.contents(joined)], saved, assert_same_bits)

    served = ranker.build()
    served.get_layer("tables").features["bag"].embeddings.assign(tf.ones([ranker.ROWS, 16]))
    with pytest.raises(ValueError, match="other values where the delta does not replace them"):
        tso.load_delta(served, tmp_path / "delta 1.h5")
    for start in ("start", "epoch 1"):
        served = ranker.build()
        tso.distribute.load_checkpoint(served, tmp_path / start)
        for number in (1, 2):
            tso.load_delta(served, tmp_path / f"delta {number}.h5")
        rows = ranker.contents(served)
        assert_same_rows([rows], {x: saved[x][: len(rows[x])] for x in saved}, assert_same_bits)


def test_a_restart_after_a_worker_is_killed_gives_the_result_of_an_unbroken_run(tmp_path, alone):
    with processes.Cluster(JOBS, tmp_path, worker=2) as running:
        workers = [running.start("worker", rank, "die") for rank in range(2)]
        running.wait((tmp_path / "stalled").exists)
        workers[1].kill()
        workers[1].join()
        assert workers[1].exitcode == -signal.SIGKILL
    run(tmp_path, 2, "survive")
    parts, epochs, results = zip(*reports(tmp_path, "survive"), strict=True)
    assert epochs == ([1], [1])
    alone.fit(ranker.dataset(), epochs=2, verbose=0)
    assert_same_rows(parts, ranker.contents(alone), assert_close)
    for use, own in zip((alone.evaluate, alone.predict), zip(*results, strict=True), strict=True):
        assert_close(own, [use(ranker.dataset(1), verbose=0)] * 2)
    assert not (tmp_path / "backup").exists()


@pytest.mark.parametrize("shards", [None, 4])
def test_a_checkpoint_that_two_workers_wrote_in_format_3_opens_and_trains_on(shards):
    model = saved_workers.build(shards)
    tso.distribute.load_checkpoint(model, saved_workers.SAVED / "3" / "workers")
    rows, squares = 0, 0.01
    for _ in range(2):
        gradient = 2 * (rows - saved_workers.TARGETS) / saved_workers.TARGETS.size
        squares += gradient**2
        rows -= 0.5 * gradient / np.sqrt(squares)
        assert_close(model(saved_workers.INPUTS), rows)
        saved_workers.train(model)


def test_slices_shuffling_and_first_values(tmp_path):
    run(tmp_path, 2, "shuffles_alike", "slices", "first_values")
    first, second = reports(tmp_path, "order")
    assert first == second != sorted(first)
    model = cluster.build("slices")
    model.compile(model.optimizer, "mse", jit_compile=False)
    ids, targets = map(np.concatenate, zip(*map(cluster.batch, range(3)), strict=True))
    model.fit(ids[:-3], targets[:-3], 8, shuffle=False, verbose=0)
    for weights, loss in reports(tmp_path, "slices"):
        assert_close(loss, model.evaluate(ids[:1], targets[:1], verbose=0))
        for actual, expected in zip(weights, model.get_weights(), strict=True):
            assert_close(actual, expected)
    rows = np.concatenate(reports(tmp_path, "first values"))
    assert len(np.unique(rows, axis=0)) == len(rows) == 40_000


def test_frozen_unused_and_16_bit_tables(tmp_path):
    run(tmp_path, 2, "variants")


def test_failures_reach_every_worker_and_change_nothing(tmp_path, alone):
    run(tmp_path, 2, "bad_ids", "refusals", "failed_save")


def test_random_programs_on_two_workers_and_a_fixed_number_of_collectives(tmp_path):
    run(tmp_path, 2, "programs", "collectives")


@pytest.mark.skipif("TSO_TEST_HUGE" not in os.environ, reason="It starts 16 processes.")
def test_sixteen_workers(tmp_path):
    run(tmp_path, 16, "many")
