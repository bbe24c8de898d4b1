"""Checks the layer against float64, against the CPU back end, and against itself."""

from __future__ import annotations

import numpy as np
import torch

from . import cases, reference
from .layer import READ, WRITE, Job, Layer

_HOST = torch.device("cpu")


def _run(layer: Layer, job: Job, *, on_cpu: bool = False) -> Job:
    job = job.copy_to(_HOST if on_cpu else layer.device)
    layer.bind(job, on_cpu=on_cpu)()
    layer.synchronize()
    return job.copy_to(_HOST)


def _flat(tensor: torch.Tensor) -> np.ndarray:
    return tensor.double().numpy().ravel()


def _same_bits(a: Job, b: Job) -> bool:
    return all(
        _flat(tensor).tobytes() == _flat(b.tensors[name]).tobytes()
        for name, tensor in a.tensors.items()
    )


def _close(job: Job, name: str, actual: np.ndarray, expected: np.ndarray) -> bool:
    """Allows one step of the storage type, and the rounding of arithmetic on values near 1."""
    if job.rule in (READ, WRITE) or not job.tensors[name].is_floating_point():
        return np.array_equal(actual, expected)
    slack = 1e-12 if job.tensors["var"].dtype == torch.float64 else 1e-5
    step = torch.finfo(job.tensors[name].dtype).eps
    return bool(np.allclose(actual, expected, rtol=step + slack, atol=slack))


def _faults_against_float64(job: Job, done: Job, region: cases.Region) -> list[str]:
    faults = []
    writes = reference.writes(job, region.offsets())
    for name, tensor in done.tensors.items():
        actual = _flat(tensor)
        changed = actual != _flat(job.tensors[name])
        if name in writes:
            places, values = writes[name]
            changed[places] = False
            if not _close(job, name, actual[places], values):
                faults.append(f"{name} differs from float64")
        if changed.any():
            faults.append(f"{name} changed outside the region")
    return faults


def _check_job(layer: Layer, job: Job, region: cases.Region) -> tuple[list[str], bool]:
    """Returns what is wrong, and whether the result has the CPU's bits."""
    done, on_cpu = _run(layer, job), _run(layer, job, on_cpu=True)
    faults = [
        f"{name} differs from the CPU's"
        for name, tensor in done.tensors.items()
        if not _close(job, name, _flat(tensor), _flat(on_cpu.tensors[name]))
    ]
    if not _same_bits(done, _run(layer, job)):
        faults.append("a second run gave other bits")
    if job.rule in reference.RULES:
        faults += _faults_against_float64(job, done, region)
    return faults, _same_bits(done, on_cpu)


def check(layer: Layer, *, brief: bool) -> bool:
    """Runs every kernel. `brief` leaves out the rules that share their indexing with others."""
    rng = np.random.default_rng(1)
    thorough = (*reference.RULES, "AdamCatchUp")
    regions = cases.regions()
    passed = failed = identical = 0
    for name in thorough if brief else (READ, WRITE, *layer.rules):
        by_rows = name in layer.rules and layer.rules[name].row_slot is not None
        for region in regions if name in thorough else regions[:3]:
            if by_rows and not region.selects_rows:
                continue
            for dtypes in cases.DTYPES[::3] if brief else cases.DTYPES:
                job = cases.make_job(layer, name, region, dtypes, rng)
                faults, same = _check_job(layer, job, region)
                if faults:
                    print(f"FAIL {name}, {region.name}, {dtypes}: {'; '.join(faults)}")
                passed, failed = passed + (not faults), failed + bool(faults)
                identical += same
    print(f"{passed} passed, {failed} failed; {identical} have the bits of the CPU back end")
    return failed == 0
