"""Seeded jobs on regions of every kind, in host memory."""

from __future__ import annotations

import dataclasses

import numpy as np
import torch

from .jobs import DOT_BAGS, SUM_BAGS, Job, Rule

# The dtype of the variable, and that of its slots and gradient.
DTYPES = [
    (torch.float32, torch.float32),
    (torch.float64, torch.float64),
    (torch.float16, torch.float16),
    (torch.float16, torch.float32),
    (torch.bfloat16, torch.bfloat16),
    (torch.bfloat16, torch.float32),
]

_SIGNED_SLOTS = {"m", "mg", "mom", "linear", "gradient_accumulator"}
_SMALL_SCALARS = {"lr", "alpha", "epsilon", "l1", "l2", "l2_shrinkage"}
_STEP, _GAPS, _TERMS = 20, 6, 5


@dataclasses.dataclass(frozen=True)
class Region:
    name: str
    parent: tuple[int, ...]
    slices: tuple[slice, ...] = ()
    ids: np.ndarray | None = None  # [ids, coordinates]
    axis: int = 0
    repeats: int = 1  # About how often the most frequent id occurs.

    @property
    def selects_rows(self) -> bool:
        return self.ids is None or (self.axis == 0 and self.ids.shape[1] == 1)

    @property
    def can_be_bags(self) -> bool:
        return self.ids is not None and self.selects_rows

    def offsets(self) -> np.ndarray:
        """Where NumPy finds each element of the region in the parent; -1 under a bad id."""
        box = np.arange(np.prod(self.parent)).reshape(self.parent)[self.slices]
        if self.ids is None:
            return box
        limits = box.shape[self.axis : self.axis + self.ids.shape[1]]
        bad = ((self.ids < 0) | (self.ids >= limits)).any(axis=1)
        before = (slice(None),) * self.axis
        offsets = box[(*before, *np.where(bad[:, None], 0, self.ids).T)]
        offsets[(*before, bad)] = -1
        return offsets


def regions() -> list[Region]:
    """The first three reach the packed and the single-element kernels, and the sort."""
    rng = np.random.default_rng(0)
    frequent = rng.permutation(np.r_[np.full(67_000, 9), rng.integers(0, 50, 2_000)])
    bad = rng.permutation(np.r_[rng.integers(0, 40, 60), [-1, 40, 2**31 - 1, -(2**31)] * 20])
    many = np.minimum(rng.zipf(1.2, (30_000, 1)) * 7919 % 70_001, 69_999)
    return [
        Region("whole with a tail", (7, 143)),
        Region("negative strides", (9, 6, 20), np.s_[::-2, 1:5, 18:2:-3]),
        Region("repeated rows", (30, 24), ids=rng.integers(0, 30, (90, 1)), repeats=4),
        Region("aligned columns", (33, 64), np.s_[1::2, 8:56]),
        Region("misaligned columns", (33, 64), np.s_[:, 3:52]),
        Region("distinct rows", (300, 40), ids=rng.permutation(300)[:70, None].astype(np.int32)),
        Region("gathered columns", (20, 50), ids=rng.permutation(50)[:11, None], axis=1),
        Region("coordinates", (3, 5, 6, 8), ids=rng.integers(0, 5, (40, 2)), axis=1, repeats=4),
        Region("ids out of range", (40, 16), ids=bad[:, None].astype(np.int32), repeats=4),
        Region("one frequent id", (50, 8), ids=frequent[:, None], repeats=67_000),
        Region("repeats through several sort passes", (70_000, 4), ids=many, repeats=6_000),
        Region("wide rows", (9, 600), ids=rng.integers(0, 9, (20, 1)), repeats=4),
        Region("no ids", (5, 8), ids=np.zeros((0, 1), np.int64)),
    ]


def _fill(
    rng: np.random.Generator, shape: tuple[int, ...], low: float, high: float, dtype: torch.dtype
) -> torch.Tensor:
    return torch.from_numpy(np.asarray(rng.uniform(low, high, shape))).to(dtype)


def _scalar(word: str, rng: np.random.Generator) -> torch.Tensor:
    if word in ("step", "global_step"):
        return torch.tensor(_STEP)
    if word == "restart":
        return torch.tensor(_STEP - _GAPS // 2)
    if word == "lr_power":
        return torch.tensor(rng.choice([-0.5, -0.7]))
    low, high = (0.1, 0.3) if word in _SMALL_SCALARS else (0.6, 0.9)
    return _fill(rng, (), low, high, torch.float32)


def _state(
    rule: Rule, shape: tuple[int, ...], dtype: torch.dtype, rng: np.random.Generator
) -> dict[str, torch.Tensor]:
    tensors = {word: _scalar(word, rng) for word in rule.scalars}
    tensors["weight_decay"] = _fill(rng, (), 0, 0.5, torch.float32)
    for slot in rule.slots:
        low = -0.5 if slot in _SIGNED_SLOTS else 0.5
        tensors[slot] = _fill(rng, shape, low, low + 1, dtype)
    if rule.row_slot in ("row_step", "row_count"):
        tensors[rule.row_slot] = _fill(rng, shape[:1], _STEP - _GAPS, _STEP, torch.float64).round()
    elif rule.row_slot:
        tensors[rule.row_slot] = _fill(rng, shape[:1], 0.5, 1.5, dtype)
    if rule.uses_history:
        tensors["history"] = _fill(rng, (_GAPS, 3 + _TERMS), 0.1, 0.9, torch.float64)
        tensors["ratios"] = _fill(rng, (_TERMS,), 0.5, 1, torch.float64)
    return tensors


def make_job(
    rules: dict[str, Rule],
    name: str,
    region: Region,
    dtypes: tuple[torch.dtype, torch.dtype],
    rng: np.random.Generator,
    *,
    in_bags: bool = False,
) -> Job:
    """Values are such that every term of a formula shows in a result near 1."""
    own, companion = dtypes
    arithmetic = torch.promote_types(own, torch.float32)
    shape, scale = region.offsets().shape, region.repeats**-0.5
    rule, dense = rules.get(name), shape
    tensors = {"var": _fill(rng, region.parent, -1, 1, own)}
    if region.ids is not None:
        tensors["indices"] = torch.from_numpy(np.ascontiguousarray(region.ids))
    if in_bags or name in (SUM_BAGS, DOT_BAGS):
        cuts = np.sort(rng.integers(0, shape[0] + 1, shape[0] // 3))  # Some bags are empty.
        tensors["splits"] = torch.from_numpy(np.r_[0, cuts, shape[0]])
        dense = (len(cuts) + 1, *shape[1:])
        if name == DOT_BAGS:
            tensors["result"] = _fill(rng, shape[:1], -1, 1, arithmetic)
        elif rng.integers(2):
            tensors["weights"] = _fill(rng, shape[:1], -1, 1, arithmetic)
    if rule is None or rule.gradient:
        has_companion = rule or name in (SUM_BAGS, DOT_BAGS)
        tensors["grad"] = _fill(rng, dense, -scale, scale, companion if has_companion else own)
    if rule is None:
        return Job(name, tensors, region.slices, region.axis)

    like_parent = region.repeats > 1 or bool(rng.integers(2))
    tensors |= _state(rule, region.parent if like_parent else shape, companion, rng)
    if in_bags and rng.integers(2):
        tensors["clip_value"] = torch.tensor(scale / 2, dtype=arithmetic)
    if name == "AdamCatchUp" and rng.integers(2):
        tensors["result"] = _fill(rng, shape, -1, 1, own)
    if own.itemsize == 2 and rule.gradient and rng.integers(2):
        tensors["rounding_step"] = torch.tensor(_STEP)
    flags = tuple(flag for flag in rule.flags if rng.integers(2))
    return Job(name, tensors, region.slices, region.axis, like_parent, flags)


def tables(rules: dict[str, Rule], most_ids: int, rng: np.random.Generator) -> list[Job]:
    """Updates for one call, which differ in rule, dtype, size and whether they have bags."""
    jobs = []
    for t in range(26):
        rows, count = 50 + 700 * t, int(rng.integers(2, most_ids))
        ids = rng.integers(0, rows, (count, 1)) % rng.choice([rows, 40])
        region = Region("", (rows, (8, 5, 16)[t % 3]), ids=ids, repeats=count // 40 + 2)
        name = ("Adam", "RowwiseAdagrad", "Adam", "ExactAdam")[t % 4]
        dtypes = DTYPES[t % len(DTYPES) if t > 18 else 0]
        jobs.append(make_job(rules, name, region, dtypes, rng, in_bags=t % 5 < 2))
    return jobs
