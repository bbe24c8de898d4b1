"""Times steps, in milliseconds: as the caller sees them, and kernel by kernel."""

from __future__ import annotations

import collections
import dataclasses
import statistics
import time
from collections.abc import Callable

import torch

from .layer import Layer
from .report import Report

Step = Callable[[], object]


@dataclasses.dataclass(frozen=True)
class Clock:
    """Records its times in `report`, under `title`."""

    layer: Layer
    report: Report
    title: str

    def time(self, name: str, step: Step) -> float:
        """The median over five batches of steps, after a batch to warm up."""
        steps, times = 20 if self.layer.is_gpu else 1, []
        with torch._C.DisableTorchFunction():  # The default device would slow each of their calls.
            for _ in range(6):
                self.layer.synchronize()
                start = time.perf_counter()
                for _ in range(steps):
                    step()
                self.layer.synchronize()
                times.append((time.perf_counter() - start) * 1000 / steps)
        median = statistics.median(times[1:])
        self.report.add_time(self.title, name, median, self._kernels(step))
        return median

    def _kernels(self, step: Step, steps: int = 3) -> dict[str, float]:
        times: dict[str, float] = collections.defaultdict(float)
        if self.layer.is_gpu:
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
                for _ in range(steps):
                    step()
                self.layer.synchronize()
            for event in trace.events():
                if event.device_type == torch.autograd.DeviceType.CUDA:
                    times[event.name] += event.device_time / 1000 / steps
        return times
