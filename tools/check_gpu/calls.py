"""Seeded calls that are no `Job`, such as lookups and hashes, with NumPy's answers."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from .jobs import Call

_TABLE_DTYPES = [torch.float32, torch.int8, torch.bfloat16, torch.float64, torch.float16]


class Case(NamedTuple):
    name: str
    call: Call
    expected: list[np.ndarray]  # One for each result.

    def faults(self, results: list[torch.Tensor]) -> list[str]:
        def is_right(result: torch.Tensor, expected: np.ndarray) -> bool:
            if not result.is_floating_point():
                return np.array_equal(result.numpy(), expected)
            slack = 1e-12 if result.dtype == torch.float64 and self.call.variables else 1e-5
            return np.allclose(result.numpy(), expected, rtol=slack, atol=slack)

        pairs = enumerate(zip(results, self.expected, strict=True))
        return [f"result {i} differs from NumPy" for i, pair in pairs if not is_right(*pair)]


def _splits(count: int, rng: np.random.Generator) -> np.ndarray:
    return np.r_[0, np.sort(rng.integers(0, count + 1, count // 3)), count]  # Some bags are empty.


def _bag_of(splits: np.ndarray) -> np.ndarray:
    return np.repeat(np.arange(len(splits) - 1), np.diff(splits))


def _lookup(
    number: int, call: Call, rng: np.random.Generator
) -> tuple[str, torch.dtype, list[np.ndarray]]:
    """Adds a lookup's operands to `call`. Gives its line, its sums' dtype and its results."""

    def add(name: str, array: np.ndarray, dtype: torch.dtype) -> np.ndarray:
        among = call.variables if name in ("var", "scales") else call.inputs
        fields[name] = len(among)
        among.append(torch.from_numpy(array).to(dtype))
        return among[-1].double().numpy()

    dtype, combiner = _TABLE_DTYPES[number % 5], ("sum", "mean", "sum", "sqrtn")[number % 4]
    real = torch.promote_types(dtype, torch.float32)
    shape = (int(rng.integers(5, 300)), (16, 5, 64)[number % 3])
    mask_zero, from_end, first = rng.integers(2, size=3) * [1, 1, 7]
    limit = shape[0] + 2 * first  # With `first`, the table is the middle one of three shards.
    fields = {"combiner": combiner, "limit": limit, "first_id": first}
    fields |= {"bad_indices_policy": "IGNORE"}
    fields |= {
        name: "true" for name, on in (("mask_zero", mask_zero), ("from_end", from_end)) if on
    }
    if dtype == torch.int8:
        table = add("var", rng.integers(-127, 128, shape), dtype)
        table = table / add("scales", rng.uniform(100, 200, shape[0]), real)[:, None]
    else:
        table = add("var", rng.uniform(-1, 1, shape), dtype)

    ids = rng.integers(-9, limit + 3, (int(rng.integers(1, 40)), int(rng.integers(0, 7))))
    splits, weights = np.arange(len(ids) + 1) * ids.shape[1], np.ones(ids.size)
    if rng.integers(2):
        ids, splits = ids.ravel(), _splits(ids.size, rng)
        add("splits", splits, torch.int64)
    add("indices", ids, (torch.int32, torch.int64)[number % 2])
    if number % 4 == 2:
        weights = add("weights", rng.uniform(-1, 1, ids.size), real)

    ids = ids.ravel()
    counted = np.where((ids < 0) & bool(from_end), ids + limit, ids)
    counts = (counted >= 0) & (counted < limit) & ~((ids == 0) & bool(mask_zero))
    rows = np.where(counts & (counted >= first) & (counted < first + shape[0]), counted - first, -1)
    sums, factors = np.zeros((len(splits) - 1, shape[1])), np.zeros((0, 1))
    np.add.at(sums, _bag_of(splits), table[rows] * (weights * (rows >= 0))[:, None])
    if combiner != "sum":
        totals = np.bincount(_bag_of(splits), counts, len(sums))[:, None]
        factors = (totals > 0) / np.maximum(totals, 1) ** (1 if combiner == "mean" else 0.5)
        sums *= factors
    line = " ".join(f"{name}={value}" for name, value in fields.items())
    return line, real, [sums, factors, rows, splits]


def _lookups(count: int, rng: np.random.Generator) -> Case:
    call = Call("look_up", "", [], [], [])
    lines, reals, each = zip(*(_lookup(i, call, rng) for i in range(count)), strict=True)
    expected = [own[kind] for kind in range(4) for own in each]
    dtypes = [*reals, *reals, *[torch.int64] * 2 * count]
    results = [torch.full(x.shape, 7, dtype=d) for x, d in zip(expected, dtypes, strict=True)]
    call = Call("look_up", "\n".join(lines), call.variables, call.inputs, results)
    return Case(f"{count} lookups", call, expected)


def _norms(most_ids: int, rng: np.random.Generator) -> Case:
    sizes, inputs, norms = [40, 3_000, 7, 900], [], []
    for number, size in enumerate(sizes):
        ids = rng.integers(-1, size + 1, int(rng.integers(most_ids // 2, most_ids)))
        splits = _splits(len(ids), rng)
        values = rng.uniform(-1, 1, (len(splits) - 1, (16, 5)[number % 2])).astype(np.float32)
        weights = rng.uniform(-1, 1, len(ids) * (number > 1)).astype(np.float32)
        inputs += map(torch.from_numpy, (values, ids, splits, weights))
        terms = values[_bag_of(splits)].astype(float) * (weights[:, None] if weights.size else 1)
        sums = np.zeros((size + 1, values.shape[1]))  # The last row takes the bad ids.
        np.add.at(sums, ids, terms)
        norms.append(np.square(sums[:-1]).sum())
    result = torch.full((len(sizes),), 7, dtype=torch.float64)
    call = Call("bag_norms", " ".join(map(str, sizes)), [], inputs, [result])
    return Case(f"Norms of bags with under {most_ids} ids", call, [np.array(norms)])


def _whole_gradient(rng: np.random.Generator) -> Case:
    """As an accumulated update takes it."""
    table, whole = rng.uniform(-1, 1, (2, 5_000, 64)).astype(np.float32)
    ids, weights = rng.integers(0, 5_000, 3_000), rng.uniform(-1, 1, 3_000).astype(np.float32)
    expected = table.astype(float)
    np.add.at(expected, ids, whole[ids] * weights[:, None])
    left = np.where(np.isin(np.arange(5_000), ids)[:, None], 0, whole.astype(float))
    text = "Add var=0 grad_sum=1 indices=0 weights=1 index_axes=0"
    arrays = list(map(torch.from_numpy, (table, whole, ids, weights)))
    call = Call("update", text, arrays[:2], arrays[2:], arrays[:2])
    return Case("A sum of gradients that is shaped like the table", call, [expected, left])


def _mix(x: np.ndarray) -> np.ndarray:
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> np.uint64(31)


def _hashes(shape: tuple[int, int], dtype: torch.dtype, rng: np.random.Generator) -> Case:
    table, salt = torch.from_numpy(rng.uniform(-99, 99, shape)).to(dtype), 12345
    words = table.view(torch.uint8).numpy().view(f"u{min(dtype.itemsize, 4)}").astype(np.uint64)
    factors = _mix(np.arange(1, words.shape[1] + 1, dtype=np.uint64)) | np.uint64(1)
    hashes = (words * factors).sum(axis=1)
    digest = _mix(hashes + _mix(np.arange(salt, salt + len(words), dtype=np.uint64))).sum()
    expected = [hashes.view(np.int64), np.array([digest]).view(np.int64)]
    results = [torch.full(one.shape, 7) for one in expected]
    call = Call("hash_rows", str(salt), [], [table], results)
    return Case(f"Hashes of {shape}, {dtype}", call, expected)


def cases(rng: np.random.Generator) -> Iterator[Case]:
    """The records of the longest call do not fit into one kernel's arguments."""
    yield from (_lookups(count, rng) for count in (1, 26, 400))
    yield from (_norms(most_ids, rng) for most_ids in (2_000, 9_000))  # As for the two sorts.
    yield _whole_gradient(rng)
    for dtype in _TABLE_DTYPES:
        yield from (_hashes(shape, dtype, rng) for shape in ((1, 1), (3, 5_000), (40_000, 3)))
