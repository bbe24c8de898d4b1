"""Times the layer beside PyTorch and a plain copy. Times are in milliseconds."""

from __future__ import annotations

import dataclasses
import statistics
import time
from collections.abc import Callable

import torch

from .jobs import READ, SUM_BAGS, Job
from .layer import Layer
from .report import Report

_SCALARS = {"beta1_power": 0.9, "beta2_power": 0.999, "beta1": 0.9, "beta2": 0.999}
_SCALARS |= {"lr": 1e-3, "epsilon": 1e-8, "shrink": 0.0, "step": 0.0}
_BYTES_PER_WEIGHT = 7 * 4  # Adam reads var, m, v and grad, and writes the first three.
_ROWS, _WIDTH, _IDS = 20_000_000, 128, 1_000_000


def _sparse_adam(
    table: torch.Tensor, ids: torch.Tensor, grad: torch.Tensor
) -> Callable[[], object]:
    weight = torch.nn.Parameter(table)
    weight.grad = torch.sparse_coo_tensor(ids[None], grad, table.shape, check_invariants=False)
    return torch.optim.SparseAdam([weight]).step


@dataclasses.dataclass(frozen=True)
class _Timer:
    layer: Layer
    report: Report

    def time(self, step: Callable[[], object]) -> float:
        """The median over five batches of five steps, after a batch to warm up."""
        times = []
        with torch._C.DisableTorchFunction():  # The default device would slow each of their calls.
            for _ in range(6):
                self.layer.synchronize()
                start = time.perf_counter()
                for _ in range(5):
                    step()
                self.layer.synchronize()
                times.append((time.perf_counter() - start) * 1000 / 5)
        return statistics.median(times[1:])

    def time_job(self, name: str, tensors: dict[str, torch.Tensor]) -> float:
        return self.time(self.layer.bind([Job(name, tensors)]))

    def time_copy(self, source: torch.Tensor) -> float:
        target = torch.empty_like(source)
        return self.time(lambda: target.copy_(source))

    def scalars(self, rule: str) -> dict[str, torch.Tensor]:
        return {word: torch.tensor(_SCALARS[word]) for word in self.layer.rules[rule].scalars}

    def adam(self, var: torch.Tensor, like: torch.Tensor) -> dict[str, torch.Tensor]:
        """The variable, with slots like `like`."""
        slots = {name: torch.zeros_like(like) for name in ("m", "v")}
        return {"var": var, **slots, **self.scalars("Adam")}

    def strided(self, rows: int, judged: bool) -> None:
        var, grad = torch.randn(rows, 4096), torch.randn(rows, 2048)
        tensors = {**self.adam(var, grad), "grad": grad}
        job = Job("Adam", tensors, (slice(None), slice(1024, 3072)), slots_like_parent=False)
        weight = torch.nn.Parameter(torch.randn_like(grad))
        weight.grad = grad
        ours, copy = self.time(self.layer.bind([job])), self.time_copy(var)
        fused = self.time(torch.optim.Adam([weight], fused=True).step)
        self.report.add_figures(
            f"Adam on columns 1024:3072 of {rows:,} x 4,096",
            {"ours": ours, "fused torch Adam, contiguous": fused, "copy of the parent": copy},
        )
        share = (grad.numel() * _BYTES_PER_WEIGHT / ours) / (var.numel() * 2 * 4 / copy)
        self.report.add_target("share of copy bandwidth", share, 0.85, judged=judged)

    def adam_by_ids(
        self, table: torch.Tensor, grad: torch.Tensor, batches: dict[str, torch.Tensor]
    ) -> dict[str, float]:
        tensors = {**self.adam(table, table), "grad": grad}
        # The full table has more than 2^31 elements, so this also checks 64-bit offsets.
        self.layer.bind([Job("Adam", {**tensors, "indices": batches["distinct"][:, None]})])()
        close = torch.allclose(tensors["m"][batches["distinct"]], grad * 0.1, atol=1e-6)
        self.report.check("Adam on the large table", [] if close else ["m is wrong"])
        times = {
            f"Adam, {name}": self.time_job(
                "Adam", {**tensors, "indices": ids[:, None], "grad": grad[: len(ids)]}
            )
            for name, ids in batches.items()
        }
        # Each step finds its rows nine steps behind.
        tensors |= {"indices": batches["uniform"][:, None], **self.scalars("ExactAdam")}
        tensors["row_step"] = torch.zeros(len(table), dtype=torch.float64)
        tensors["history"] = torch.full((256, 7), 0.5, dtype=torch.float64)
        tensors["ratios"] = torch.ones(4, dtype=torch.float64)
        exact = self.layer.bind([Job("ExactAdam", tensors)])
        return times | {"exact step": self.time(lambda: (tensors["step"].add_(10), exact()))}

    def others_by_ids(
        self, table: torch.Tensor, grad: torch.Tensor, batches: dict[str, torch.Tensor]
    ) -> dict[str, float]:
        rowwise = {"var": table, "accum": torch.ones(len(table)), "grad": grad}
        rowwise |= self.scalars("RowwiseAdagrad")
        times = {
            f"row-wise Adagrad, {name}": self.time_job(
                "RowwiseAdagrad", {**rowwise, "indices": batches[name][:, None]}
            )
            for name in ("uniform", "Zipf", "9 in 10 the same")
        }
        ids, narrow = batches["uniform"], table.bfloat16()
        tensors = {**self.adam(narrow, narrow), "indices": ids[:, None], "grad": grad.bfloat16()}
        times["Adam, bfloat16"] = self.time_job("Adam", tensors)
        tensors["rounding_step"] = torch.tensor(1)
        times["Adam, bfloat16, rounded at random"] = self.time_job("Adam", tensors)
        rows = torch.empty_like(grad)
        times["read"] = self.time_job(READ, {"var": table, "indices": ids[:, None], "grad": rows})
        times["torch index_select"] = self.time(lambda: torch.index_select(table, 0, ids, out=rows))
        return times | {"copy of as many rows": self.time_copy(rows)}

    def by_ids(self, rows: int, count: int, judged: bool) -> None:
        table, grad = torch.zeros(rows, _WIDTH), torch.randn(count, _WIDTH)
        uniform, shuffled = torch.randint(rows, (count,)), torch.randperm(rows)
        small = {"256 ids": uniform[:256], "2,048 ids": uniform[:2048]}
        small["16,384 ids"] = uniform[:16384]
        batches = {
            "uniform": uniform,
            "distinct": shuffled[:count],
            "Zipf": shuffled[(rows ** torch.rand(count, dtype=torch.float64)).long() - 1],
            "9 in 10 the same": uniform.masked_fill(torch.rand(count) < 0.9, 7),
            **small,
        }
        times = self.adam_by_ids(table, grad, batches) | self.others_by_ids(table, grad, batches)
        torch.cuda.empty_cache()
        for name in ("uniform", "Zipf", *small):
            ids = batches[name]
            times[f"SparseAdam, {name}"] = self.time(_sparse_adam(table, ids, grad[: len(ids)]))
        self.report.add_figures(f"{count:,} ids into {rows:,} x {_WIDTH}", times)
        ratio = times["SparseAdam, uniform"] / times["Adam, uniform"]
        self.report.add_target("speed over SparseAdam", ratio, 5, judged=judged)
        ratio = times["Adam, distinct"] / times["Adam, 9 in 10 the same"]
        self.report.add_target("speed of a frequent id over distinct", ratio, 2 / 3, judged=judged)

    def bags(self, rows: int, batch: int, judged: bool) -> None:
        """Whole steps: each table's pooled lookup, and Adam from a given gradient of it."""
        peers = torch.nn.ModuleList(
            torch.nn.EmbeddingBag(rows, 64, mode="sum", sparse=True) for _ in range(26)
        )
        ids, grads = torch.randint(rows, (26, batch, 20)), torch.randn(26, batch, 64)
        splits, steps, updates = torch.arange(batch + 1) * 20, [], []
        for own_ids, grad in zip(ids, grads, strict=True):
            table = torch.randn(rows, 64)
            lookup = {"var": table, "indices": own_ids.view(-1, 1), "splits": splits}
            steps.append(self.layer.bind([Job(SUM_BAGS, {**lookup, "grad": grad.clone()})]))
            updates.append(Job("Adam", {**self.adam(table, table), **lookup, "grad": grad}))
        steps.append(self.layer.bind(updates))
        optimizer = torch.optim.SparseAdam(list(peers.parameters()))

        def peer_step() -> None:
            optimizer.zero_grad()
            pooled = [peer(own_ids) for peer, own_ids in zip(peers, ids, strict=True)]
            torch.autograd.backward(pooled, list(grads))
            optimizer.step()

        ours, peer = self.time(lambda: [step() for step in steps]), self.time(peer_step)
        self.report.add_figures(
            f"26 tables of {rows:,} x 64, {batch:,} bags of 20",
            {"ours": ours, "EmbeddingBag with SparseAdam": peer},
        )
        self.report.add_target("speed over EmbeddingBag", peer / ours, 5, judged=judged)


def measure(layer: Layer, report: Report) -> None:
    """Without a GPU it only tries this code, at toy sizes."""
    torch.manual_seed(0)
    torch.set_default_device(layer.device)
    timer = _Timer(layer, report)
    if not layer.is_gpu:
        timer.strided(4, judged=False)
        timer.by_ids(2_000, 50, judged=False)
        timer.bags(100, 2, judged=False)
        return
    timer.strided(32_768, judged=True)
    torch.cuda.empty_cache()
    # Three arrays the size of the table, and a quarter as much again for SparseAdam's temporaries.
    rows = min(_ROWS, int(torch.cuda.mem_get_info()[0] / (1.25 * 3 * _WIDTH * 4)))
    timer.by_ids(rows, _IDS * rows // _ROWS, judged=rows == _ROWS)
    torch.cuda.empty_cache()
    timer.bags(100_000, 2048, judged=True)
