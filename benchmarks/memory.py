"""The peak memory of fine-tuning, above that of the built model. Run as `-m benchmarks.memory`.

Each figure comes from a process of its own, and includes the optimizer and tracing the step.
"""

from __future__ import annotations

import argparse
import concurrent.futures
import ctypes
import multiprocessing

from benchmarks import harness, llama

_M_MMAP_THRESHOLD = -3


def peak_megabytes(method: str, tokens: int, remat: bool, options: argparse.Namespace) -> float:
    # Otherwise malloc keeps freed arrays, and the figure would count memory that nothing needs.
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**17)
    model = llama.model_of(options.width, options.blocks, remat=remat)
    before = harness.reset_peak()
    contender = llama.stepping(model, method, tokens, xla=options.xla)
    for step in range(2):
        contender.time(step)
    return harness.peak_megabytes() - before


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.memory", description=__doc__)
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--blocks", type=int, default=4)
    parser.add_argument("--xla", action="store_true")
    options = parser.parse_args()
    # Forking is safe, since this process never runs an op.
    context = multiprocessing.get_context("fork")
    print(f"{'MB':20}", *(f"{method:>11}" for method in llama.METHODS))
    for tokens, remat in [(32, False), (2048, False), (2048, True)]:
        peaks = {}
        for method in llama.METHODS:
            with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
                peaks[method] = pool.submit(peak_megabytes, method, tokens, remat, options).result()
        if tokens < 2048:
            target, is_met = "half of LoRA's", peaks["ours"] <= peaks["keras_lora"] / 2
        else:
            target = "below LoRA's, and 1.05x the floor's"
            is_met = peaks["ours"] < min(peaks["keras_lora"], 1.05 * peaks["floor"])
        print(
            f"{f'{tokens} tokens' + ', remat' * remat:20}",
            *(f"{peak:11.0f}" for peak in peaks.values()),
            f"  target {target}: {'met' if is_met else 'MISSED'}",
            flush=True,
        )


if __name__ == "__main__":
    main()
