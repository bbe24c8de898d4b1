"""Checks the layer against float64, against the CPU back end, and against itself."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import torch

from . import calls, cases, reference
from .jobs import DOT_BAGS, READ, SUM_BAGS, WRITE, Call, Job
from .layer import HOST, Layer
from .report import Report

_SLEEP_CYCLES = 10**9  # About half a second.


def _flat(tensor: torch.Tensor) -> np.ndarray:
    return tensor.double().numpy().ravel()


def differing(a: list[Job], b: list[Job]) -> list[str]:
    """The tensors whose bits differ."""
    return [
        f"{name} of job {number} has other bits"
        for number, (first, second) in enumerate(zip(a, b, strict=True))
        for name, tensor in first.tensors.items()
        if _flat(tensor).tobytes() != _flat(second.tensors[name]).tobytes()
    ]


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


def _faults(layer: Layer, job: Job, region: cases.Region) -> tuple[list[str], bool]:
    """Returns what is wrong, and whether the result has the CPU's bits."""
    (done,), (on_cpu,) = layer.run([job]), layer.run([job], on_cpu=True)
    faults = [
        f"{name} differs from the CPU's"
        for name, tensor in done.tensors.items()
        if not _close(job, name, _flat(tensor), _flat(on_cpu.tensors[name]))
    ]
    faults += [f"in a second run, {fault}" for fault in differing([done], layer.run([job]))]
    if job.rule in reference.RULES:
        faults += _faults_against_float64(job, done, region)
    return faults, not differing([done], [on_cpu])


def _kinds(layer: Layer, *, brief: bool) -> Iterator[tuple[str, cases.Region, bool]]:
    """Each rule or action, a region, and whether the gradient comes in bags."""
    thorough = (*reference.RULES, "AdamCatchUp", "ExactAdam")
    regions = cases.regions()
    for name in thorough if brief else (READ, WRITE, SUM_BAGS, DOT_BAGS, *layer.rules):
        rule = layer.rules.get(name)
        for region in regions if name in thorough else regions[:3]:
            if rule and rule.row_slot and not region.selects_rows:
                continue
            if region.can_be_bags or name not in (SUM_BAGS, DOT_BAGS):
                yield name, region, False
            if region.can_be_bags and name in ("Adam", "RowwiseAdagrad"):
                yield name, region, True


def _check_bytes(layer: Layer, report: Report) -> None:
    source = torch.arange(1.0, 1002.0)
    for action in ("copy_bytes", "bytes_to_host", "zero_bytes"):
        expected = torch.full((1005,), -1.0)
        target = expected.to(HOST if action == "bytes_to_host" else layer.device, copy=True)
        layer.bind(Call(action, "", [], [source.to(layer.device)], [target[3:-1]]))()
        expected[3:-1] = 0 if action == "zero_bytes" else source
        report.check(action, [] if target.cpu().equal(expected) else ["wrong values"])


def _faults_on_another_stream(layer: Layer, jobs: list[Job]) -> list[str]:
    """The inputs arrive late on that stream, so work that goes to any other finds zeros."""
    expected, inputs = layer.run(jobs), [job.copy_to(layer.device) for job in jobs]
    late = [job.copy_to(layer.device) for job in jobs]
    pairs = [
        (a.tensors[k], b.tensors[k]) for a, b in zip(late, inputs, strict=True) for k in a.tensors
    ]
    stream = torch.cuda.Stream()
    layer.synchronize()
    with torch.cuda.stream(stream):
        enqueue = layer.bind(late)
        enqueue()  # Fills PyTorch's cache, since a first allocation may wait.
        for target, _ in pairs:
            target.zero_()
        layer.synchronize()
        torch.cuda._sleep(_SLEEP_CYCLES)
        for target, source in pairs:
            target.copy_(source)
        enqueue()
    faults = ["the call waited for its stream"] if stream.query() else []
    layer.synchronize()
    return faults + differing(expected, [job.copy_to(HOST) for job in late])


def check(layer: Layer, report: Report, *, brief: bool) -> None:
    """Runs each rule. `brief` leaves out those that share their indexing with others."""
    rng = np.random.default_rng(1)
    identical = 0
    for name, region, in_bags in _kinds(layer, brief=brief):
        for dtypes in cases.DTYPES[::3] if brief else cases.DTYPES:
            job = cases.make_job(layer.rules, name, region, dtypes, rng, in_bags=in_bags)
            faults, same = _faults(layer, job, region)
            report.check(f"{name}, {region.name}{', in bags' * in_bags}, {dtypes}", faults)
            identical += same
    report.add_figures("Single jobs", {"with the bits of the CPU back end": identical})
    _check_bytes(layer, report)
    for case in calls.cases(rng):
        first, second = layer.results_of(case.call), layer.results_of(case.call)
        repeats = all(map(torch.equal, first, second))
        report.check(
            case.name, case.faults(first) + ["a second run has other bits"] * (not repeats)
        )
    for most_ids in (2_000, 9_000):  # One kernel sorts the first, and CUB the second.
        jobs = cases.tables(layer.rules, most_ids, rng)
        apart = [layer.run([job])[0] for job in jobs]
        report.check(f"26 tables of under {most_ids} ids", differing(layer.run(jobs), apart))
    if layer.is_gpu and not brief:
        region = cases.regions()[2]
        single = {
            name: [cases.make_job(layer.rules, name, region, cases.DTYPES[0], rng)]
            for name in (READ, WRITE, SUM_BAGS, DOT_BAGS)
        }
        for name, work in {**single, "26 tables": jobs}.items():
            report.check(f"{name} on another stream", _faults_on_another_stream(layer, work))
