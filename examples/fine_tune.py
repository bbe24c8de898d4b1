"""Fine-tunes DistilBERT to tell a noun's category from its gloss. Run by fine_tune.sh.

Slices, chosen at random or by gradient, are compared with LoRA and with training the head alone.

DistilBERT is the work of Hugging Face. WordNet is the work of Princeton University, and Debian's
package `wordnet-base` installs it in /usr/share/wordnet.
"""

from __future__ import annotations

import argparse
import concurrent.futures
import dataclasses
import math
import multiprocessing
import pathlib
import resource
import statistics
import tempfile
import time
from typing import Any

import huggingface_hub
import keras
import keras_hub
import matplotlib.figure
import numpy as np
import tokenizers
import tqdm

import tf_sparse_ops as tso

NAME = "distilbert/distilbert-base-uncased"
FIRST_CATEGORY, CATEGORIES = 3, 26  # Nouns are in the lexicographer files 3 to 28.
BATCH, LENGTH, RANK = 16, 16, 8
RATES = (1e-3, 3e-3, 1e-2)
KERNELS = "(query|value)/kernel"  # The weights that LoRA adapts.
METHODS = ("LoRA", "Random slices", "Slices by gradient", "Head alone")

Batch = tuple[dict[str, np.ndarray], np.ndarray]


@dataclasses.dataclass
class Result:
    parameters: int  # How many are trained, without the head's.
    rate: float
    curve: list[tuple[float, float]]  # Seconds of training, and held-out accuracy.
    step_seconds: float
    peak_bytes: int
    file_bytes: int


def read_batches(folder: pathlib.Path, count: int) -> list[Batch]:
    """The same `count` batches of shuffled glosses each time, with their categories."""
    with (folder / "data.noun").open(encoding="latin-1") as file:
        lines = [line for line in file if not line.startswith(" ")]
    lines = [lines[i] for i in np.random.default_rng(0).permutation(len(lines))[: count * BATCH]]
    if len(lines) < count * BATCH:
        raise SystemExit(f"These options need {count * BATCH:,} nouns; there are {len(lines):,}.")
    vocabulary = huggingface_hub.hf_hub_download(NAME, "vocab.txt")
    tokenizer = tokenizers.BertWordPieceTokenizer(vocabulary)
    tokenizer.enable_truncation(LENGTH)
    tokenizer.enable_padding(length=LENGTH)
    ids = np.array([tokenizer.encode(line.partition("|")[2]).ids for line in lines], np.int32)
    labels = np.array([int(line.split()[1]) - FIRST_CATEGORY for line in lines])
    return list(map(as_batch, np.split(ids, count), np.split(labels, count)))


def as_batch(ids: np.ndarray, labels: np.ndarray) -> Batch:
    return {"token_ids": ids, "padding_mask": (ids > 0).astype(np.int32)}, labels


def classifier(blocks: int) -> tuple[keras.Model, keras.Model]:
    """A new head on the mean of the tokens' outputs, and the pretrained backbone under it."""
    keras.utils.set_random_seed(0)
    backbone = keras_hub.models.DistilBertBackbone.from_preset(f"hf://{NAME}", num_layers=blocks)
    inputs = backbone.input
    mean = keras.layers.GlobalAveragePooling1D()(backbone(inputs), mask=inputs["padding_mask"])
    return keras.Model(inputs, keras.layers.Dense(CATEGORIES, name="head")(mean)), backbone


def loss() -> keras.Loss:
    return keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def compile_model(model: keras.Model, slices: list[tso.SliceVariable] | None = None) -> None:
    """Compiles `model` to train its head and `slices`, or without those all that is trainable."""
    optimizer = keras.optimizers.Adam()
    if slices:
        slices = slices + tso.select(model, {"head/": ...})
        optimizer = tso.optimizers.SliceOptimizer(optimizer, slices, others="freeze")
    model.compile(optimizer, loss(), jit_compile=False)
    optimizer.build(model.trainable_weights)


def prepare(
    method: str, blocks: int, budget: int, sample: list[Batch]
) -> tuple[keras.Model, list[Any]]:
    """The compiled model, and what it trains besides the head: for slices, `budget` numbers."""
    model, backbone = classifier(blocks)
    if method in ("LoRA", "Head alone"):
        backbone.trainable = False
        if method == "LoRA":
            backbone.enable_lora(RANK)
        compile_model(model)
        return model, backbone.trainable_weights
    fraction = budget / size(tso.select(model, {KERNELS: ...}))
    if method == "Random slices":
        rng, rows = np.random.default_rng(0), backbone.hidden_dim
        count = round(fraction * rows)
        slices = tso.select(model, {KERNELS: lambda _: np.sort(rng.permutation(rows)[:count])})
    else:
        slices = tso.select_by_gradient(
            model, iter(sample), weights=KERNELS, axis=0, fraction=fraction, loss=loss()
        )
    compile_model(model, slices)
    return model, slices


def size(variables: list[Any]) -> int:
    return sum(math.prod(variable.shape) for variable in variables)


def timed_step(model: keras.Model, batch: Batch) -> float:
    start = time.perf_counter()
    model.train_on_batch(*batch)
    return time.perf_counter() - start


def score(model: keras.Model, batches: list[Batch]) -> tuple[float, float]:
    """The loss and the accuracy."""
    logits = np.concatenate([model.predict_on_batch(x) for x, _ in batches])
    labels = np.concatenate([y for _, y in batches])
    return float(loss()(labels, logits)), float(np.mean(logits.argmax(1) == labels))


def run(method: str, budget: int, options: argparse.Namespace) -> Result:
    """Tries each learning rate briefly, and then trains from the start with the best."""
    tests = math.ceil(options.held_out / BATCH)
    checks, trial = math.ceil(tests / 3), math.ceil(options.steps / 4)
    batches = read_batches(options.folder, tests + checks + options.steps)
    held_out, validation = batches[:tests], batches[tests : tests + checks]
    training = batches[tests + checks :]
    model, trained = prepare(method, options.blocks, budget, training[:4])
    variables = [*trained, *model.get_layer("head").weights, *model.optimizer.variables]
    initial = [variable.numpy() for variable in variables]

    def restart(rate: float) -> None:
        for variable, value in zip(variables, initial, strict=True):
            variable.assign(value)
        model.optimizer.learning_rate = rate

    # Linux forgets the peak so far, which loading the model set, and which would hide training's.
    pathlib.Path("/proc/self/clear_refs").write_text("5")
    losses, times, curve = {}, [], []
    with tqdm.tqdm(total=len(RATES) * trial + options.steps, desc=method) as bar:
        for rate in RATES:
            restart(rate)
            for batch in training[:trial]:
                model.train_on_batch(*batch)
                bar.update()
            losses[rate] = np.nan_to_num(score(model, validation)[0], nan=np.inf)
        restart(best := min(losses, key=losses.get))
        for number, batch in enumerate(training, 1):
            times.append(timed_step(model, batch))
            if number % trial == 0 or number == options.steps:
                curve.append((sum(times), score(model, held_out)[1]))
            bar.update()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    with tempfile.TemporaryDirectory() as folder:
        tso.save_delta(model, path := pathlib.Path(folder, "delta.h5"))
        file_bytes = path.stat().st_size
    return Result(size(trained), best, curve, statistics.median(times), peak, file_bytes)


def compare(options: argparse.Namespace) -> None:
    results: dict[str, Result] = {}
    for method in METHODS:
        budget = results["LoRA"].parameters if results else 0
        # A process for each method gives each its own peak memory. Forking is safe, since this
        # process never runs an op.
        with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            results[method] = pool.submit(run, method, budget, options).result()

    print(f"{'':18}  besides the head   rate  accuracy  ms per step  peak MB  file MB")
    figure = matplotlib.figure.Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.subplots()
    for method, result in results.items():
        print(
            f"{method:18}{result.parameters:18,}{result.rate:7}{result.curve[-1][1]:10.3f}"
            f"{result.step_seconds * 1e3:13.0f}{result.peak_bytes / 1e6:9.0f}"
            f"{result.file_bytes / 1e6:9.2f}"
        )
        axes.plot(*zip(*result.curve, strict=True), "o-", label=method)
    axes.set(xlabel="Seconds of training", ylabel="Held-out accuracy")
    axes.legend()
    figure.savefig(options.plot, dpi=100)


def step_times(blocks: int, rounds: int) -> None:
    """Times a step on 8 x 64 tokens. The models take turns, so a busy machine slows all alike."""
    rng, models = np.random.default_rng(0), {}

    models["Slices"], backbone = classifier(blocks)
    width = backbone.intermediate_dim
    channels = np.sort(rng.permutation(width)[: round(width / 100)])
    rules = {
        "(query|key|value)/kernel": np.s_[:, :2],
        "attention_output/kernel": np.s_[:2],
        "intermediate_dense/kernel": np.s_[:, channels],
        "output_dense/kernel": channels,
    }
    compile_model(models["Slices"], tso.select(models["Slices"], rules))

    models["LoRA"], _ = prepare("LoRA", blocks, 0, [])

    models["Full"], _ = classifier(blocks)
    compile_model(models["Full"])

    # The floor backpropagates as far as the others, but computes no kernel's gradient.
    models["Floor"], _ = classifier(blocks)
    (bias,) = tso.select(models["Floor"], {"layer_0/.*query/bias": ...})
    for weight in models["Floor"].weights:
        weight.trainable = weight is bias.parent
    compile_model(models["Floor"])

    batch = as_batch(rng.integers(1000, 30000, (8, 64), np.int32), rng.integers(0, CATEGORIES, 8))
    times = [
        [timed_step(model, batch) for model in models.values()]
        for _ in tqdm.trange(rounds + 2, desc="Rounds")
    ]
    medians = dict(zip(models, np.median(times[2:], axis=0), strict=True))  # The first ones trace.
    print(f"{'':8}ms per step  times the floor")
    for name, seconds in medians.items():
        print(f"{name:8}{seconds * 1e3:11.0f}{seconds / medians['Floor']:17.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("folder", type=pathlib.Path, nargs="?", default="/usr/share/wordnet", help="has data.noun")
    add("--steps", type=int, help="steps of training (64), or with --step-times rounds (15)")
    add("--held-out", type=int, default=288, help="how many glosses measure the accuracy")
    add("--blocks", type=int, default=6, choices=range(1, 7), help="use only the first blocks")
    add("--plot", type=pathlib.Path, default="fine_tune.png", metavar="FILE")
    add("--step-times", action="store_true", help="only time a step of each kind")
    options = parser.parse_args()
    if options.steps is None:
        options.steps = 15 if options.step_times else 64
    if min(options.steps, options.held_out) < 1:
        parser.error("--steps and --held-out must be at least 1.")
    if options.step_times:
        step_times(options.blocks, options.steps)
    elif not (options.folder / "data.noun").is_file():
        parser.error(f"{options.folder} has no data.noun. Install Debian's wordnet-base.")
    elif not options.plot.parent.is_dir():
        parser.error(f"--plot: {options.plot.parent} is not a folder.")
    else:
        compare(options)


if __name__ == "__main__":
    main()
