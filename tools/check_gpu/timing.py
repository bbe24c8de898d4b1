"""Times the layer beside PyTorch and a plain copy."""

from __future__ import annotations

import torch

from .clock import Clock, Step
from .jobs import READ, Call, Job
from .layer import Layer
from .report import Report

_SCALARS = {"beta1_power": 0.9, "beta2_power": 0.999, "beta1": 0.9, "beta2": 0.999}
_SCALARS |= {"lr": 1e-3, "epsilon": 1e-8, "shrink": 0.0, "step": 0.0}
_BYTES_PER_WEIGHT = 7 * 4  # Adam reads var, m, v and grad, and writes the first three.
_ROWS, _WIDTH, _IDS = 20_000_000, 128, 1_000_000

Tensors = dict[str, torch.Tensor]


def _sparse_adam(table: torch.Tensor, ids: torch.Tensor, grad: torch.Tensor) -> Step:
    weight = torch.nn.Parameter(table)
    weight.grad = torch.sparse_coo_tensor(ids[None], grad, table.shape, check_invariants=False)
    return torch.optim.SparseAdam([weight]).step


def _copy(source: torch.Tensor) -> Step:
    target = torch.empty_like(source)
    return lambda: target.copy_(source)


def _zipf(rows: int, *shape: int) -> torch.Tensor:
    """Ids whose frequency falls with their rank, and whose ranks are shuffled."""
    return torch.randperm(rows)[(rows ** torch.rand(shape, dtype=torch.float64)).long() - 1]


def _scalars(layer: Layer, rule: str) -> Tensors:
    return {word: torch.tensor(_SCALARS[word]) for word in layer.rules[rule].scalars}


def _state(layer: Layer, rule: str, var: torch.Tensor, like: torch.Tensor) -> Tensors:
    """The variable, the rule's scalars, and its slots, which are like `like`."""
    slots = {name: torch.zeros_like(like) for name in layer.rules[rule].slots}
    if row_slot := layer.rules[rule].row_slot:
        slots[row_slot] = torch.ones(len(like))
    return {"var": var, **slots, **_scalars(layer, rule)}


def _strided(layer: Layer, report: Report, rows: int, *, judged: bool) -> None:
    clock = Clock(layer, report, f"Adam on columns 1024:3072 of {rows:,} x 4,096")
    var, grad = torch.randn(rows, 4096), torch.randn(rows, 2048)
    tensors = {**_state(layer, "Adam", var, grad), "grad": grad}
    job = Job("Adam", tensors, (slice(None), slice(1024, 3072)), slots_like_parent=False)
    weight = torch.nn.Parameter(torch.randn_like(grad))
    weight.grad = grad
    ours, copy = clock.time("ours", layer.bind([job])), clock.time("copy of the parent", _copy(var))
    clock.time("fused torch Adam, contiguous", torch.optim.Adam([weight], fused=True).step)
    share = (grad.numel() * _BYTES_PER_WEIGHT / ours) / (var.numel() * 2 * 4 / copy)
    report.add_target("share of copy bandwidth", share, 0.85, judged=judged)


def _parts(layer: Layer, report: Report, size: int) -> None:
    """As in fine-tuning: a sixteenth of each of many kernels, in one call."""
    clock = Clock(layer, report, f"Adam on a sixteenth of 48 kernels of {size:,} x {size:,}")
    kernels, part = torch.randn(48, size, size), size // 16
    chosen = torch.randperm(size)[:part].sort().values[:, None]
    for name, axis, ids in (("rows", 0, chosen), ("columns", 1, chosen), ("a range", 1, None)):
        jobs = []
        for kernel in kernels:
            grad = torch.randn_like(kernel.narrow(axis, 0, part).contiguous())
            tensors = {**_state(layer, "Adam", kernel, grad), "grad": grad}
            tensors |= {} if ids is None else {"indices": ids}
            slices = (slice(None), slice(part)) if ids is None else ()
            jobs.append(Job("Adam", tensors, slices, axis, slots_like_parent=False))
        clock.time(name, layer.bind(jobs))
    clock.time("copy of as many bytes", _copy(torch.randn(48 * size * part * 7 // 2)))


def _adam_by_ids(
    clock: Clock, table: torch.Tensor, grad: torch.Tensor, batches: Tensors
) -> dict[str, float]:
    layer = clock.layer
    tensors = {**_state(layer, "Adam", table, table), "grad": grad}
    # The full table has more than 2^31 elements, so this also checks 64-bit offsets.
    layer.bind([Job("Adam", {**tensors, "indices": batches["distinct"][:, None]})])()
    close = torch.allclose(tensors["m"][batches["distinct"]], grad * 0.1, atol=1e-6)
    clock.report.check("Adam on the large table", [] if close else ["m is wrong"])
    times = {}
    for name, ids in batches.items():
        job = Job("Adam", {**tensors, "indices": ids[:, None], "grad": grad[: len(ids)]})
        times[name] = clock.time(f"Adam, {name}", layer.bind([job]))
    # Each step finds its rows nine steps behind.
    tensors |= {"indices": batches["uniform"][:, None], **_scalars(layer, "ExactAdam")}
    tensors["row_step"] = torch.zeros(len(table), dtype=torch.float64)
    tensors["history"] = torch.full((256, 7), 0.5, dtype=torch.float64)
    tensors["ratios"] = torch.ones(4, dtype=torch.float64)
    exact = layer.bind([Job("ExactAdam", tensors)])
    clock.time("exact step", lambda: (tensors["step"].add_(10), exact()))
    return times


def _others_by_ids(clock: Clock, table: torch.Tensor, grad: torch.Tensor, batches: Tensors) -> None:
    layer = clock.layer
    rowwise = {**_state(layer, "RowwiseAdagrad", table, table), "grad": grad}
    for name in ("uniform", "Zipf", "9 in 10 the same"):
        job = Job("RowwiseAdagrad", {**rowwise, "indices": batches[name][:, None]})
        clock.time(f"row-wise Adagrad, {name}", layer.bind([job]))
    ids, narrow, rows = batches["uniform"], table.bfloat16(), torch.empty_like(grad)
    tensors = _state(layer, "Adam", narrow, narrow)
    tensors |= {"indices": ids[:, None], "grad": grad.bfloat16()}
    clock.time("Adam, bfloat16", layer.bind([Job("Adam", tensors)]))
    tensors["rounding_step"] = torch.tensor(1)
    clock.time("Adam, bfloat16, rounded at random", layer.bind([Job("Adam", tensors)]))
    read = Job(READ, {"var": table, "indices": ids[:, None], "grad": rows})
    clock.time("read", layer.bind([read]))
    clock.time("torch index_select", lambda: torch.index_select(table, 0, ids, out=rows))
    clock.time("copy of as many rows", _copy(rows))
    hashes = [torch.empty(size, dtype=torch.int64) for size in (len(table), 1)]
    clock.time("hashes of all rows", layer.bind(Call("hash_rows", "1", [], [table], hashes)))


def _by_ids(layer: Layer, report: Report, rows: int, count: int, *, judged: bool) -> None:
    clock = Clock(layer, report, f"{count:,} ids into {rows:,} x {_WIDTH}")
    table, grad = torch.randn(rows, _WIDTH), torch.randn(count, _WIDTH)
    uniform = torch.randint(rows, (count,))
    small = {f"{size:,} ids": uniform[:size] for size in (256, 2048, 16384)}
    batches = {
        "uniform": uniform,
        "distinct": torch.randperm(rows)[:count],
        "Zipf": _zipf(rows, count),
        "9 in 10 the same": uniform.masked_fill(torch.rand(count) < 0.9, 7),
        **small,
    }
    ours, peer = _adam_by_ids(clock, table, grad, batches), {}
    _others_by_ids(clock, table, grad, batches)
    torch.cuda.empty_cache()
    for name in ("uniform", "Zipf", *small):
        ids = batches[name]
        peer[name] = clock.time(f"SparseAdam, {name}", _sparse_adam(table, ids, grad[: len(ids)]))
    report.add_target("speed over SparseAdam", peer["uniform"] / ours["uniform"], 5, judged=judged)
    ratio = ours["distinct"] / ours["9 in 10 the same"]
    report.add_target("speed of a frequent id over distinct", ratio, 2 / 3, judged=judged)


def _collection(clock: Clock, tables: torch.Tensor, ids: torch.Tensor, kind: str) -> float:
    """Times the parts of a step. Returns the time of a lookup with Adam's update."""
    layer, (count, batch, length) = clock.layer, ids.shape
    grads, splits = torch.randn(count, batch, tables.shape[2]), torch.arange(batch + 1) * length
    text = "\n".join(f"limit={tables.shape[1]} var={t} indices={t}" for t in range(count))
    results = [*torch.empty_like(grads), *torch.empty(count, 0, 1)]
    results += [*torch.empty_like(ids).flatten(1), *splits.repeat(count, 1)]
    look_up = layer.bind(Call("look_up", text, list(tables), list(ids), results))
    clock.time(f"lookup, {kind}", look_up)
    bags = [
        {"grad": grad, "indices": own.view(-1, 1), "splits": splits}
        for grad, own in zip(grads, ids, strict=True)
    ]
    inputs = [x for own in bags for x in (own["grad"], own["indices"][:, 0], splits, torch.ones(0))]
    sizes, norms = " ".join([str(tables.shape[1])] * count), torch.empty(count, dtype=torch.float64)
    clock.time(f"norms, {kind}", layer.bind(Call("bag_norms", sizes, [], inputs, [norms])))
    for rule in ("RowwiseAdagrad", "Adam"):
        scalars = _scalars(layer, rule)
        update = layer.bind(
            [
                Job(rule, _state(layer, rule, table, table) | scalars | own)
                for table, own in zip(tables, bags, strict=True)
            ]
        )
        clock.time(f"{rule}, {kind}", update)
    return clock.time(f"lookup and Adam, {kind}", lambda: (look_up(), update()))


def _embedding_bags(tables: torch.Tensor, ids: torch.Tensor) -> Step:
    bag = torch.nn.EmbeddingBag.from_pretrained
    peers = [bag(table, freeze=False, mode="sum", sparse=True) for table in tables]
    optimizer = torch.optim.SparseAdam([peer.weight for peer in peers])
    grads = list(torch.randn(*ids.shape[:2], tables.shape[2]))

    def step() -> None:
        optimizer.zero_grad()
        torch.autograd.backward([peer(own) for peer, own in zip(peers, ids, strict=True)], grads)
        optimizer.step()

    return step


def _bags(layer: Layer, report: Report, rows: int, shape: tuple[int, ...], *, judged: bool) -> None:
    count, batch, length, width = shape
    clock = Clock(
        layer, report, f"{count} tables of {rows:,} x {width}, {batch:,} bags of {length}"
    )
    tables, ids = torch.randn(count, rows, width), torch.randint(rows, shape[:3])
    ours = _collection(clock, tables, ids, "uniform")
    _collection(clock, tables, _zipf(rows, *ids.shape), "Zipf")
    if (count, width) == (26, 64):
        peer = clock.time("EmbeddingBag with SparseAdam", _embedding_bags(tables, ids))
        report.add_target(
            f"speed over EmbeddingBag, bags of {length}", peer / ours, 5, judged=judged
        )


def measure(layer: Layer, report: Report) -> None:
    """Without a GPU it only tries this code, at toy sizes."""
    torch.manual_seed(0)
    torch.set_default_device(layer.device)
    if not layer.is_gpu:
        _strided(layer, report, 4, judged=False)
        _parts(layer, report, 32)
        _by_ids(layer, report, 2_000, 50, judged=False)
        _bags(layer, report, 100, (26, 2, 20, 64), judged=False)
        return
    _strided(layer, report, 32_768, judged=True)
    _parts(layer, report, 4096)
    torch.cuda.empty_cache()
    # Three arrays the size of the table, and a quarter as much again for SparseAdam's temporaries.
    rows = min(_ROWS, int(torch.cuda.mem_get_info()[0] / (1.25 * 3 * _WIDTH * 4)))
    _by_ids(layer, report, rows, _IDS * rows // _ROWS, judged=rows == _ROWS)
    for shape in ((26, 2048, 20, 64), (26, 2048, 1, 64), (200, 2048, 1, 64), (26, 2048, 20, 10)):
        torch.cuda.empty_cache()
        _bags(layer, report, 100_000, shape, judged=True)
