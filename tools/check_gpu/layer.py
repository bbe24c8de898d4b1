"""Runs calls on the back ends, through shim.cc."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence

import torch

from .jobs import Call, Job, Rule, call_of

HOST = torch.device("cpu")

_DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]  # As in core/dtype.h.
_DTYPES += [torch.int32, torch.int64, torch.int8]
_Int = ctypes.c_int64
_Allocate = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)


class _Buffer(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("dtype", ctypes.c_int32))


class _Array(ctypes.Structure):
    _fields_ = (("buffer", _Buffer), ("rank", _Int), ("shape", _Int * 4))


class _Request(ctypes.Structure):
    _fields_ = (
        ("action", ctypes.c_char_p),
        ("text", ctypes.c_char_p),
        ("arrays", ctypes.POINTER(_Array)),
        ("counts", _Int * 3),
        ("on_cpu", _Int),
        ("stream", ctypes.c_void_p),
        ("allocate", _Allocate),
    )


def _array(tensor: torch.Tensor) -> _Array:
    if not tensor.is_contiguous():
        raise ValueError("The back ends take contiguous tensors.")
    buffer = _Buffer(tensor.data_ptr(), _DTYPES.index(tensor.dtype))
    return _Array(buffer, tensor.dim(), tuple(tensor.shape))


def _parse_rule(line: str) -> tuple[str, Rule]:
    (name,), counts, (_, *inputs), flags = (part.split() for part in line.split(";"))
    slots, row_slots, histories = map(int, counts)
    rest = inputs[slots + row_slots :]
    gradient = next((word for word in rest if word in ("grad", "delta")), None)
    return name, Rule(
        inputs[:slots],
        inputs[slots] if row_slots else None,
        [word for word in rest if word != gradient],
        gradient,
        [flag.split("=")[0] for flag in flags],
        bool(histories),
    )


class Layer:
    """The CUDA layer on `device`, and the CPU back end beside it."""

    def __init__(self, shim: str, device: torch.device) -> None:
        self.device, self.is_gpu = device, device.type == "cuda"
        self._shim = ctypes.CDLL(shim)
        self._shim.tso_run.restype = self._shim.tso_rules.restype = ctypes.c_char_p
        self._shim.tso_layout_size.restype = ctypes.c_size_t
        if self._shim.tso_layout_size() != ctypes.sizeof(_Request) + ctypes.sizeof(_Array):
            raise RuntimeError("layer.py and shim.cc disagree about the layout of a request.")
        self.rules = dict(map(_parse_rule, self._shim.tso_rules().decode().splitlines()))

    def synchronize(self) -> None:
        if self.is_gpu:
            torch.cuda.synchronize()

    def bind(self, work: Call | Sequence[Job], *, on_cpu: bool = False) -> Callable[[], None]:
        """Returns a function that enqueues the work on the stream that is current now."""
        call = work if isinstance(work, Call) else call_of(work, self.rules)
        scratch: list[torch.Tensor] = []

        def allocate(size: int) -> int | None:
            try:
                scratch.append(torch.empty(size, dtype=torch.uint8, device=self.device))
            except RuntimeError:
                return None
            return scratch[-1].data_ptr()

        arrays = [_array(tensor) for tensor in (*call.variables, *call.inputs, *call.results)]
        request = _Request(
            call.action.encode(),
            call.text.encode(),
            (_Array * len(arrays))(*arrays),
            (len(call.variables), len(call.inputs), len(call.results)),
            on_cpu,
            torch.cuda.current_stream().cuda_stream if self.is_gpu else None,
            _Allocate(allocate),
        )

        def enqueue() -> None:
            error = self._shim.tso_run(ctypes.byref(request))
            scratch.clear()  # PyTorch, like TensorFlow, reuses memory in stream order.
            if error:
                raise RuntimeError(f"{call.action}: {error.decode()}")

        return enqueue

    def run(self, jobs: Sequence[Job], *, on_cpu: bool = False) -> list[Job]:
        """Runs copies of the jobs in one call, and returns them in host memory."""
        jobs = [job.copy_to(HOST if on_cpu else self.device) for job in jobs]
        self.bind(jobs, on_cpu=on_cpu)()
        return [job.copy_to(HOST) for job in jobs]

    def results_of(self, call: Call) -> list[torch.Tensor]:
        """Runs a copy of a call, and returns its results in host memory."""
        call = call.copy_to(self.device)
        self.bind(call)()
        return call.copy_to(HOST).results
