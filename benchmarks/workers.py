"""Tables that are divided among workers: the time and the bytes of a step, and a worker's memory.

    python examples/start_workers.py 2 -m benchmarks.workers step
    python examples/start_workers.py 4 -m benchmarks.workers memory FOLDER

Each worker keeps to one core. Bytes are counted on Linux's loopback device, so nothing else may
use that meanwhile.
"""

from __future__ import annotations

import argparse
import dataclasses
import json
import os
import pathlib
import statistics
import time
from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf

import tf_sparse_ops as tso
from benchmarks import harness, recommenders
from benchmarks.workloads import Tables

Step = Callable[[tf.Tensor], object]
_STEPS_PER_TURN = 4


def _model(work: Tables, sharding: str | None, optimizer: keras.Optimizer) -> keras.Model:
    layers = {
        f"{number:03}": tso.layers.EmbeddingBag(work.rows, work.width, "sum")
        for number in range(work.tables)
    }
    inputs = {name: keras.Input([work.bag], dtype="int64", name=name) for name in layers}
    model = keras.Model(inputs, tso.layers.EmbeddingCollection(layers, sharding=sharding)(inputs))
    model.optimizer = optimizer
    optimizer.build(model.trainable_weights)
    return model


def _step(strategy: tf.distribute.Strategy, model: keras.Model, gradient: np.ndarray) -> Step:
    weights, upstream = model.trainable_weights, tf.constant(gradient)

    def train(ids: tf.Tensor) -> None:
        with tf.GradientTape() as tape:
            sums = list(model(dict(zip(model.input, tf.unstack(ids), strict=True))).values())
        model.optimizer.apply(tape.gradient(sums, weights, [upstream] * len(sums)), weights)

    step: Step = tf.function(lambda ids: strategy.run(train, (ids,)))
    return step


def _wait_for_all(strategy: tf.distribute.Strategy) -> None:
    strategy.reduce("SUM", strategy.run(lambda: tf.ones([])), None).numpy()


def _bytes_so_far() -> int:
    return int(pathlib.Path("/sys/class/net/lo/statistics/tx_bytes").read_text())


def predicted_bytes(work: Tables, workers: int) -> float:
    """What one worker sends in a step, by the formula of docs/distribution.md."""
    bags = work.tables * work.batch / workers
    pieces = bags * workers * (1 - (1 - 1 / workers) ** work.bag)
    return (workers - 1) / workers * (8 * bags * work.bag + pieces * (8 + 8 * work.width))


def measure_step(strategy: tf.distribute.Strategy, rank: int, work: Tables, rounds: int) -> None:
    """Every contender takes the same global batch. One process does so on one core."""
    count, tenth = strategy.num_replicas_in_sync, dataclasses.replace(work, rows=work.rows // 10)
    own, steps = slice(rank * work.batch // count, (rank + 1) * work.batch // count), {}
    for name, (size, sharding) in {
        "ours": (work, "auto"),
        "ours_tenth_of_the_rows": (tenth, "auto"),
        "ours_mirrored": (work, None),
    }.items():
        with strategy.scope():
            model = _model(size, sharding, recommenders.rowwise_adagrad())
        steps[name] = size, own, _step(strategy, model, work.gradient[own])
    steps["ours_one_process"] = work, slice(None), lambda _: None
    if rank == 0:
        alone = _model(work, None, recommenders.rowwise_adagrad())
        steps["ours_one_process"] = (
            work,
            slice(None),
            _step(tf.distribute.get_strategy(), alone, work.gradient),
        )
    seconds, sent = ({name: list[float]() for name in steps} for _ in range(2))
    for turn in range(rounds + 1):  # The first traces.
        for name, (size, part, step) in steps.items():
            numbers = range(turn * _STEPS_PER_TURN, (turn + 1) * _STEPS_PER_TURN)
            batches = [tf.constant(size.ids(number)[:, part]) for number in numbers]
            _wait_for_all(strategy)
            start, before = time.perf_counter(), _bytes_so_far()
            for batch in batches:
                step(batch)
            _wait_for_all(strategy)
            seconds[name].append((time.perf_counter() - start) / len(batches))
            sent[name].append((_bytes_so_far() - before) / len(batches) / count)
    for name in steps if rank == 0 else ():
        took, size_sent = (statistics.median(one[name][1:]) for one in (seconds, sent))
        print(f"{name:26}{took * 1e3:8.1f} ms{size_sent / 1e6:8.2f} MB from each worker")
    if rank == 0:
        print(f"{'the formula':37}{predicted_bytes(work, count) / 1e6:8.2f} MB")


def measure_memory(strategy: tf.distribute.Strategy, rank: int, work: Tables, folder: str) -> None:
    """The peak in each stage, above that of a process that has done the same with a tiny table."""

    def stages(size: Tables, optimizer: Callable[[], keras.Optimizer]) -> dict[str, float]:
        peaks, start = {}, harness.reset_peak()

        def ends(stage: str) -> None:
            peaks[stage] = harness.peak_megabytes() - start
            harness.reset_peak()

        with strategy.scope():
            model = _model(size, "auto", optimizer())
        ends("build")
        _step(strategy, model, size.gradient)(tf.constant(size.ids(rank)))
        ends("step")
        tso.distribute.save_checkpoint(model, folder)
        ends("save")
        tso.distribute.load_checkpoint(model, folder)
        ends("load")
        numbers = sum(np.prod(one.shape) for one in (*model.weights, *model.optimizer.variables))
        kept.append(model)  # Or the next model would reuse its memory.
        whole = 4 * numbers * strategy.num_replicas_in_sync / 2**20
        return {stage: peak / whole for stage, peak in peaks.items()} | {"whole, in MB": whole}

    kept: list[keras.Model] = []
    stages(dataclasses.replace(work, rows=2**16 // work.width), tso.optimizers.Adam)
    for optimizer in (recommenders.rowwise_adagrad, tso.optimizers.Adam):
        shares = ", ".join(f"{stage} {x:.3f}" for stage, x in stages(work, optimizer).items())
        print(f"Worker {rank}, {optimizer.__name__}, as a part of the whole: {shares}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.workers", description=__doc__)
    parser.add_argument("measure", choices=["step", "memory"])
    parser.add_argument("folder", nargs="?", help="for the checkpoint of `memory`")
    parser.add_argument("--bag", type=int, default=20, help="the ids in a bag")
    parser.add_argument("--rounds", type=int, default=7, help="turns for each contender")
    options = parser.parse_args()
    if "TF_CONFIG" not in os.environ or (options.measure == "memory" and not options.folder):
        parser.error("Start it as the help shows.")
    rank, cores = json.loads(os.environ["TF_CONFIG"])["task"]["index"], os.sched_getaffinity(0)
    for thread in os.listdir("/proc/self/task"):
        os.sched_setaffinity(int(thread), {sorted(cores)[rank % len(cores)]})
    strategy = tso.distribute.MultiWorkerStrategy()
    if options.measure == "step":
        measure_step(strategy, rank, Tables(bag=options.bag), options.rounds)
    else:
        work = Tables(tables=1, rows=8_000_000, batch=512, bag=options.bag)
        measure_memory(strategy, rank, work, options.folder)
    _wait_for_all(strategy)


if __name__ == "__main__":
    main()
