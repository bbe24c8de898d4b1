"""Runs one stage of the check on a shim that check_gpu.sh has built."""

from __future__ import annotations

import argparse
import sys

import torch

from . import results, timing
from .layer import Layer


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stage", choices=["results", "memory", "timing"])
    parser.add_argument("shim")
    parser.add_argument("--simulate", action="store_true")
    arguments = parser.parse_args()

    torch.set_num_threads(1)  # Host tensors are small, and idle workers would spin.
    layer = Layer(arguments.shim, torch.device("cpu" if arguments.simulate else "cuda"))
    name = "a simulated grid, not a GPU" if arguments.simulate else torch.cuda.get_device_name()
    print(f"Device: {name}; PyTorch {torch.__version__}")
    if arguments.stage == "timing":
        timing.report(layer, toy=arguments.simulate)
        return 0
    return 0 if results.check(layer, brief=arguments.stage == "memory") else 1


if __name__ == "__main__":
    sys.exit(main())
