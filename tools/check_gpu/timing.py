"""Times float32 Adam beside PyTorch's optimizers and a plain copy."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable

import torch

from .layer import Job, Layer

_BETA1, _BETA2, _LR, _EPSILON = 0.9, 0.999, 1e-3, 1e-8
_BYTES_PER_WEIGHT = 7 * 4  # Adam reads var, m, v and grad, and writes the first three.
_ROWS, _WIDTH, _IDS = 20_000_000, 128, 1_000_000


def _milliseconds(layer: Layer, step: Callable[[], object]) -> float:
    """The median over five batches of five steps, after a batch to warm up."""
    times = []
    for _ in range(6):
        layer.synchronize()
        start = time.perf_counter()
        for _ in range(5):
            step()
        layer.synchronize()
        times.append((time.perf_counter() - start) * 1000 / 5)
    return statistics.median(times[1:])


def _adam(var: torch.Tensor, slot_shape: torch.Size) -> dict[str, torch.Tensor]:
    scalars = {"beta1_power": _BETA1, "beta2_power": _BETA2, "beta1": _BETA1, "beta2": _BETA2}
    scalars.update(lr=_LR, epsilon=_EPSILON, weight_decay=0.0)
    tensors = {name: var.new_tensor(value) for name, value in scalars.items()}
    return {"var": var, "m": var.new_zeros(slot_shape), "v": var.new_zeros(slot_shape), **tensors}


def _verdict(claim: str, holds: bool, judged: bool) -> None:
    print(f"  {claim}: {('holds' if holds else 'MISSED') if judged else 'not judged at this size'}")


def _report_strided(layer: Layer, rows: int, judged: bool) -> None:
    var = torch.randn(rows, 4096, device=layer.device)
    grad = torch.randn(rows, 2048, device=layer.device)
    tensors = {**_adam(var, grad.shape), "grad": grad}
    job = Job("Adam", tensors, (slice(None), slice(1024, 3072)), slots_like_parent=False)
    ours = _milliseconds(layer, layer.bind(job))

    weight = torch.nn.Parameter(torch.randn_like(grad))
    weight.grad = grad
    fused = _milliseconds(layer, torch.optim.Adam([weight], fused=True).step)
    target = torch.empty_like(var)
    copy = _milliseconds(layer, lambda: target.copy_(var))

    moved, copied = grad.numel() * _BYTES_PER_WEIGHT, var.numel() * 2 * 4
    print(f"Adam on columns 1024:3072 of {rows:,} x 4,096")
    for name, taken, size in [
        ("tf_sparse_ops", ours, moved),
        ("fused torch.optim.Adam, contiguous", fused, moved),
        ("device-to-device copy of the parent", copy, copied),
    ]:
        print(f"  {name:<40}{taken:9.3f} ms{size / taken / 1e6:9.1f} GB/s")
    share = (moved / ours) / (copied / copy)
    _verdict(f"{share:.0%} of copy bandwidth, target 85%", share >= 0.85, judged)


def _time_ids(
    layer: Layer, table: torch.Tensor, grad: torch.Tensor, batches: dict[str, torch.Tensor]
) -> dict[str, float]:
    tensors = {**_adam(table, table.shape), "grad": grad}
    jobs = {
        name: Job("Adam", {**tensors, "indices": ids[:, None]}) for name, ids in batches.items()
    }
    # The full table has more than 2^31 elements, so this also checks 64-bit offsets.
    layer.bind(jobs["distinct ids"])()
    torch.testing.assert_close(tensors["m"][batches["distinct ids"]], grad * (1 - _BETA1))
    return {name: _milliseconds(layer, layer.bind(job)) for name, job in jobs.items()}


def _report_ids(layer: Layer, rows: int, count: int, judged: bool) -> None:
    table = torch.zeros(rows, _WIDTH, device=layer.device)
    grad = torch.randn(count, _WIDTH, device=layer.device)
    uniform = torch.randint(rows, (count,), device=layer.device)
    batches = {
        "uniform ids": uniform,
        "distinct ids": torch.randperm(rows, device=layer.device)[:count],
        "9 in 10 ids the same": uniform.masked_fill(grad.new_empty(count).uniform_() < 0.9, 7),
    }
    ours = _time_ids(layer, table, grad, batches)
    print(f"Adam on {count:,} ids into {rows:,} x {_WIDTH}")
    for name, taken in ours.items():
        print(f"  {'tf_sparse_ops, ' + name:<40}{taken:9.3f} ms")

    weight = torch.nn.Parameter(table)
    weight.grad = torch.sparse_coo_tensor(uniform[None], grad, table.shape, check_invariants=False)
    peer = _milliseconds(layer, torch.optim.SparseAdam([weight]).step)
    print(f"  {'torch.optim.SparseAdam, uniform ids':<40}{peer:9.3f} ms")
    speedup = peer / ours["uniform ids"]
    _verdict(f"{speedup:.1f}x SparseAdam, target 5x", speedup >= 5, judged)
    ratio = ours["9 in 10 ids the same"] / ours["distinct ids"]
    _verdict(
        f"a frequent id takes {ratio:.2f}x the time, target at most 1.5x", ratio <= 1.5, judged
    )


def report(layer: Layer, *, toy: bool) -> None:
    torch.manual_seed(0)
    if toy:
        _report_strided(layer, 4, judged=False)
        _report_ids(layer, 2_000, 100, judged=False)
        return
    _report_strided(layer, 32_768, judged=True)
    torch.cuda.empty_cache()
    # Three arrays the size of the table, and a quarter as much again for SparseAdam's temporaries.
    rows = min(_ROWS, int(torch.cuda.mem_get_info()[0] / (1.25 * 3 * _WIDTH * 4)))
    _report_ids(layer, rows, _IDS * rows // _ROWS, judged=rows == _ROWS)
