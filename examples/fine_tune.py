"""A fair trial of slices, LoRA and full fine-tuning on a pretrained model. Run by fine_tune.sh.

Each method gets the same search for its learning rates, and is then trained with several seeds.
Debian's package `wordnet-base` installs the data in /usr/share/wordnet.
"""

from __future__ import annotations

import argparse
import dataclasses
import functools
import gc
import math
import pathlib
import statistics
import time
from collections.abc import Callable

import keras
import numpy as np
from fine_tune_methods import METHODS, TIMED, Method, Prepare
from fine_tune_tasks import TASKS, Task

import tf_sparse_ops as tso

BATCH = 16
RATES = (1e-6, 3e-6, 1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 0.1, 0.3)
FIRST_HEAD_RATE = 1e-2


@dataclasses.dataclass(frozen=True)
class Run:
    """The outcome of training once. `trained` counts the elements that are not in the head."""

    trained: int
    validation_loss: float
    held_out: float


def compiled(
    task: Task, prepare: Prepare, optimizer: keras.Optimizer, seed: int
) -> tuple[keras.Model, int]:
    """A new model, and how many elements it trains besides its head."""
    keras.utils.set_random_seed(seed)
    model, backbone = task.new_model()
    slices = prepare(model, backbone, task.head, seed)
    if slices:
        optimizer = tso.optimizers.SliceOptimizer(optimizer, slices, others="freeze")
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    metrics = ["accuracy"] * (task.measure == "accuracy")
    model.compile(optimizer, loss, metrics=metrics, jit_compile=False)
    trained = [(part.parent, part) for part in slices or []]
    trained = trained or [(weight, weight) for weight in model.trainable_weights]
    return model, sum(math.prod(part.shape) for w, part in trained if "head/" not in w.path)


class Trial:
    """Trains one method. The first examples are held out, and the next ones choose the rates."""

    def __init__(self, task: Task, name: str, options: argparse.Namespace) -> None:
        self.task, self.name, self.options = task, name, options
        self.method: Method = METHODS[name]
        self.first_trained = options.held_out + math.ceil(options.held_out / 3)
        self.best_loss = math.inf
        self.run = functools.cache(self._run)

    def _run(self, rate: float, head_rate: float, seed: int) -> Run:
        task, steps, held_out = self.task, self.options.steps, self.options.held_out
        gc.collect()  # Frees the last model.
        warm_up = math.ceil(steps / 10)
        schedule = keras.optimizers.schedules.CosineDecay(
            0.0, max(steps - warm_up, 1), warmup_target=rate, warmup_steps=warm_up
        )
        factors = {task.head: head_rate / rate} if task.head else None
        adam = tso.optimizers.Adam(schedule, rate_factors=factors)
        model, trained = compiled(task, self.method.prepare, adam, seed)
        rows = np.random.default_rng(seed).permutation(np.arange(self.first_trained, len(task.ids)))
        if model.trainable_weights:
            model.fit(*task.examples(rows[: steps * BATCH]), BATCH, shuffle=False, verbose=0)

        def scores(start: int, stop: int) -> dict[str, float]:
            examples = task.examples(slice(start, stop))
            return model.evaluate(*examples, 4 * BATCH, verbose=0, return_dict=True)

        loss = float(np.nan_to_num(scores(held_out, self.first_trained)["loss"], nan=math.inf))
        # The search uses seed 0, and only its winner's held-out score is ever needed.
        score = scores(0, held_out)[task.measure] if seed or loss <= self.best_loss else math.nan
        self.best_loss = min(self.best_loss, loss)
        rates = f"rate {rate}" + f", head's rate {head_rate}" * bool(task.head)
        print(f"{self.name}, seed {seed}, {rates}: validation loss {loss:.4f}", flush=True)
        return Run(trained, loss, score)

    def best_rate(self, start: float, run_at: Callable[[float], Run]) -> float:
        """Walks along `RATES` until neither neighbour has a lower validation loss."""
        place = RATES.index(start)
        for _ in range(self.options.search):
            near = [i for i in (place, place + 1, place - 1) if 0 <= i < len(RATES)]
            before, place = place, min(near, key=lambda i: run_at(RATES[i]).validation_loss)
            if place == before:
                break
        return RATES[place]

    def report(self) -> str:
        """A line of the table."""
        rate, head_rate = self.method.first_rate or FIRST_HEAD_RATE, FIRST_HEAD_RATE
        if self.method.first_rate:
            rate = self.best_rate(rate, lambda x: self.run(x, head_rate, 0))
        if self.task.head:
            head_rate = self.best_rate(head_rate, lambda x: self.run(rate, x, 0))
        seeds = self.options.seeds if self.method.first_rate or self.task.head else 1
        runs = [self.run(rate, head_rate, seed) for seed in range(seeds)]
        scores = [run.held_out for run in runs]
        return (
            f"{self.name:13}{runs[0].trained:12,}{rate if self.method.first_rate else '':>8}"
            f"{head_rate if self.task.head else '':>13}{statistics.mean(scores):10.4f}  "
            + " ".join(f"{score:.4f}" for score in scores)
        )


def compare(task: Task, options: argparse.Namespace) -> None:
    needed = math.ceil(options.held_out * 4 / 3) + options.steps * BATCH
    if needed > len(task.ids):
        raise SystemExit(f"These options need {needed:,} examples; there are {len(task.ids):,}.")
    lines = [Trial(task, name, options).report() for name in options.methods]
    print(f"{'':18}trained    rate  head's rate{task.measure:>10}  each seed", *lines, sep="\n")


def step_times(task: Task, rounds: int) -> None:
    """The models take turns, so a busy machine slows all alike."""
    models = {
        name: compiled(task, prepare, tso.optimizers.Adam(1e-5), 0)[0]
        for name, prepare in TIMED.items()
    }
    batch = task.examples(slice(BATCH))

    def seconds(model: keras.Model) -> float:
        start = time.perf_counter()
        model.train_on_batch(*batch)
        return time.perf_counter() - start

    times = [list(map(seconds, models.values())) for _ in range(rounds + 2)]
    medians = dict(zip(models, np.median(times[2:], axis=0), strict=True))  # The first ones trace.
    print(f"{'':18}ms per step  times the floor")
    for name, median in medians.items():
        print(f"{name:18}{median * 1e3:11.0f}{median / medians['floor']:17.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("folder", type=pathlib.Path, nargs="?", default="/usr/share/wordnet", help="has data.noun")
    add("--task", choices=TASKS, default="categories")
    add("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    add("--steps", type=int, help="steps of training (128), or with --step-times rounds (15)")
    add("--held-out", type=int, default=1536, help="how many examples measure the result")
    add("--seeds", type=int, default=3)
    add("--search", type=int, default=len(RATES), help="the most moves of a search for a rate")
    add("--blocks", type=int, default=6, choices=range(1, 7), help="use only the first blocks")
    add("--dtype", choices=["float32", "bfloat16"], default="float32", help="that of the weights")
    add("--step-times", action="store_true", help="only time a step of each method")
    options = parser.parse_args()
    if options.steps is None:
        options.steps = 15 if options.step_times else 128
    if min(options.steps, options.held_out, options.seeds) < 1:
        parser.error("--steps, --held-out and --seeds must be at least 1.")
    if not (options.folder / "data.noun").is_file():
        parser.error(f"{options.folder} has no data.noun. Install Debian's wordnet-base.")
    task = TASKS[options.task](options.folder, options.blocks, options.dtype)
    if options.step_times:
        step_times(task, options.steps)
    else:
        compare(task, options)


if __name__ == "__main__":
    main()
