"""Runs one stage of the check on the libraries that check_gpu.sh has built."""

from __future__ import annotations

import argparse
import pathlib
import sys

import torch

from . import results, timing
from .layer import Layer
from .report import Report


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stage", choices=["results", "memory", "xla", "timing"])
    parser.add_argument("libraries", type=pathlib.Path)
    parser.add_argument("json", type=pathlib.Path)
    parser.add_argument("--simulate", action="store_true")
    arguments = parser.parse_args()

    torch.set_num_threads(1)  # Host tensors are small, and idle workers would spin.
    device = torch.device("cpu" if arguments.simulate else "cuda")
    layer = Layer(str(arguments.libraries / "shim.so"), device)
    name = torch.cuda.get_device_name() if layer.is_gpu else "a simulated grid, not a GPU"
    print(f"Device: {name}; PyTorch {torch.__version__}")
    report = Report(arguments.json, name)
    report.save()
    if arguments.stage == "timing":
        timing.measure(layer, report)
    elif arguments.stage == "xla":
        from . import xla  # Only this stage needs JAX.

        xla.check(layer, report, str(arguments.libraries / "handlers.so"))
    else:
        results.check(layer, report, brief=arguments.stage == "memory")
    report.finished = True
    report.save()
    print(f"{report.passed} passed, {len(report.failures)} failed")
    return 1 if report.failures else 0


if __name__ == "__main__":
    sys.exit(main())
