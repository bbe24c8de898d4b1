"""Seeded jobs on regions of every kind, in host memory."""

from __future__ import annotations

import dataclasses

import numpy as np
import torch

from .layer import Job, Layer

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
        Region("no ids", (5, 8), ids=np.zeros((0, 1), np.int64)),
    ]


def make_job(
    layer: Layer,
    name: str,
    region: Region,
    dtypes: tuple[torch.dtype, torch.dtype],
    rng: np.random.Generator,
) -> Job:
    """Values are such that every term of a formula shows in a result near 1."""

    def fill(shape: tuple[int, ...], low: float, high: float, dtype: torch.dtype) -> torch.Tensor:
        return torch.from_numpy(np.asarray(rng.uniform(low, high, shape))).to(dtype)

    def scalar(word: str) -> torch.Tensor:
        if word in ("step", "global_step"):
            return torch.tensor(_STEP)
        if word == "lr_power":
            return torch.tensor(rng.choice([-0.5, -0.7]))
        low, high = (0.1, 0.3) if word in _SMALL_SCALARS else (0.6, 0.9)
        return fill((), low, high, torch.float32)

    own, companion = dtypes
    shape, scale = region.offsets().shape, region.repeats**-0.5
    rule = layer.rules.get(name)
    tensors = {"var": fill(region.parent, -1, 1, own)}
    if region.ids is not None:
        tensors["indices"] = torch.from_numpy(np.ascontiguousarray(region.ids))
    if rule is None or rule.has_gradient:
        tensors["grad"] = fill(shape, -scale, scale, companion if rule else own)
    if rule is None:
        return Job(name, tensors, region.slices, region.axis)

    like_parent = region.repeats > 1 or bool(rng.integers(2))
    slot_shape = region.parent if like_parent else shape
    for slot in rule.slots:
        low = -0.5 if slot in _SIGNED_SLOTS else 0.5
        tensors[slot] = fill(slot_shape, low, low + 1, companion)
    tensors.update({word: scalar(word) for word in rule.scalars})
    tensors["weight_decay"] = fill((), 0, 0.5, torch.float32)
    if rule.row_slot == "row_step":
        tensors["row_step"] = fill(slot_shape[:1], _STEP - _GAPS, _STEP, torch.float64).round()
    elif rule.row_slot:
        tensors[rule.row_slot] = fill(slot_shape[:1], 0.5, 1.5, companion)
    if name == "AdamCatchUp":
        tensors["history"] = fill((_GAPS, 3 + _TERMS), 0.1, 0.9, torch.float64)
        tensors["ratios"] = fill((_TERMS,), 0.5, 1, torch.float64)
        if rng.integers(2):
            tensors["preview"] = fill(shape, -1, 1, own)
    flags = (bool(rng.integers(2)), bool(rng.integers(2)))
    return Job(name, tensors, region.slices, region.axis, like_parent, flags)
