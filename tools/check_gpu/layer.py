"""Calls the back ends on PyTorch tensors, through shim.cc."""

from __future__ import annotations

import ctypes
import dataclasses
from collections.abc import Callable

import torch

READ, WRITE = "read", "write"

_COPIES = {READ: -1, WRITE: -2}
_DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int32, torch.int64]
_Int = ctypes.c_int64
_Allocate = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)


class _Buffer(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("dtype", ctypes.c_int32))


class _Request(ctypes.Structure):
    _fields_ = (
        *((name, _Int) for name in ("rule", "on_cpu", "slots_like_parent")),
        ("flags", _Int * 2),
        ("rank", _Int),
        *((name, _Int * 4) for name in ("shape", "begin", "end", "strides")),
        *((name, _Int) for name in ("ids", "first_index_axis", "coordinates")),
        *((name, _Buffer) for name in ("indices", "var")),
        ("slots", _Buffer * 3),
        *((name, _Buffer) for name in ("row_slot", "grad", "preview")),
        ("scalars", _Buffer * 8),
        ("weight_decay", _Buffer),
        *((name, ctypes.c_void_p) for name in ("history", "ratios")),
        *((name, _Int) for name in ("gaps", "terms")),
        ("stream", ctypes.c_void_p),
        ("allocate", _Allocate),
    )


@dataclasses.dataclass(frozen=True)
class Rule:
    number: int
    slots: list[str]
    row_slot: str | None
    scalars: list[str]
    has_gradient: bool


@dataclasses.dataclass(frozen=True)
class Job:
    """A rule's name, READ or WRITE, and its tensors under the names in the rule's signature.

    `grad` is the gradient, or a copy's dense array. `indices`, if present, has shape
    [ids, coordinates] and indexes the sliced axes from `index_axis` on.
    """

    rule: str
    tensors: dict[str, torch.Tensor]
    slices: tuple[slice, ...] = ()
    index_axis: int = 0
    slots_like_parent: bool = True
    flags: tuple[bool, bool] = (False, False)

    def copy_to(self, device: torch.device) -> Job:
        tensors = {name: tensor.to(device, copy=True) for name, tensor in self.tensors.items()}
        return dataclasses.replace(self, tensors=tensors)


def _buffer(tensor: torch.Tensor | None) -> _Buffer:
    if tensor is None:
        return _Buffer(None, _DTYPES.index(torch.float32))
    if not tensor.is_contiguous():
        raise ValueError("The back ends take contiguous tensors.")
    return _Buffer(tensor.data_ptr(), _DTYPES.index(tensor.dtype))


def _parse_rule(number: int, line: str) -> tuple[str, Rule]:
    name, slot_count, row_slot_count, _, *inputs = line.split()
    slots, row_slots = int(slot_count), int(row_slot_count)
    rest = inputs[slots + row_slots :]
    scalars = [word for word in rest if word not in ("grad", "delta")]
    row_slot = inputs[slots] if row_slots else None
    return name, Rule(number, inputs[:slots], row_slot, scalars, scalars != rest)


class Layer:
    """The CUDA layer on `device`, and the CPU back end beside it."""

    def __init__(self, shim: str, device: torch.device) -> None:
        self.device = device
        self._shim = ctypes.CDLL(shim)
        self._shim.tso_run.restype = self._shim.tso_rules.restype = ctypes.c_char_p
        self._shim.tso_request_size.restype = ctypes.c_size_t
        if self._shim.tso_request_size() != ctypes.sizeof(_Request):
            raise RuntimeError("layer.py and shim.cc disagree about the layout of a request.")
        lines = self._shim.tso_rules().decode().splitlines()
        self.rules = dict(_parse_rule(number, line) for number, line in enumerate(lines))

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize()

    def bind(self, job: Job, *, on_cpu: bool = False) -> Callable[[], None]:
        """Returns a function that enqueues the job, whose tensors the caller keeps alive."""
        scratch: list[torch.Tensor] = []

        def allocate(size: int) -> int | None:
            try:
                scratch.append(torch.empty(size, dtype=torch.uint8, device=self.device))
            except RuntimeError:
                return None
            return scratch[-1].data_ptr()

        request = self._describe(job)
        request.on_cpu = on_cpu
        request.allocate = _Allocate(allocate)
        if self.device.type == "cuda":
            request.stream = torch.cuda.current_stream().cuda_stream

        def enqueue() -> None:
            error = self._shim.tso_run(ctypes.byref(request))
            scratch.clear()  # PyTorch, like TensorFlow, reuses memory in stream order.
            if error:
                raise RuntimeError(error.decode())

        return enqueue

    def _describe(self, job: Job) -> _Request:
        tensors, request = job.tensors, _Request()
        request.rank = tensors["var"].dim()
        for axis, size in enumerate(tensors["var"].shape):
            begin, end, step = (*job.slices, *[slice(None)] * 4)[axis].indices(size)
            request.shape[axis], request.begin[axis], request.strides[axis] = size, begin, step
            request.end[axis] = end if end >= 0 else -size - 1
        if "indices" in tensors:
            request.ids, request.coordinates = tensors["indices"].shape
            request.first_index_axis = job.index_axis
        for name in ("indices", "var", "grad", "preview", "weight_decay"):
            setattr(request, name, _buffer(tensors.get(name)))
        if job.rule in _COPIES:
            request.rule = _COPIES[job.rule]
            return request

        rule = self.rules[job.rule]
        request.rule = rule.number
        request.slots_like_parent = job.slots_like_parent
        request.flags[:] = job.flags
        for i, name in enumerate(rule.slots):
            request.slots[i] = _buffer(tensors[name])
        for i, name in enumerate(rule.scalars):
            request.scalars[i] = _buffer(tensors[name])
        if rule.row_slot:
            request.row_slot = _buffer(tensors[rule.row_slot])
        if "history" in tensors:
            request.history, request.gaps = tensors["history"].data_ptr(), len(tensors["history"])
            request.ratios, request.terms = tensors["ratios"].data_ptr(), len(tensors["ratios"])
        return request
