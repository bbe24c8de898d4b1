"""Runs the contenders of a case in turn, and checks that they compute the same thing."""

from __future__ import annotations

import dataclasses
import pathlib
import re
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np

CHECKED_STEPS = 3
STEPS_PER_CALL = (
    8  # A call of any `tf.function` costs about a millisecond, which would hide a step.
)
_PAUSE = 0.03  # Lets the threads of the previous contender stop spinning.


@dataclasses.dataclass
class Contender:
    """One way to take a step.

    Attributes:
        run: Takes the step. Only this is timed.
        inputs: Makes the arguments of `run` for a numbered step.
        movement: How far some fixed elements have moved. None if the contender is only a yardstick.
        agrees_for: For how many steps it must agree with ours. Dense and lazy part after one.
        run_several: If given, this is timed in place of `run`. It takes `STEPS_PER_CALL` steps, and
            a list of the arguments of each.
    """

    run: Callable[..., Any]
    inputs: Callable[[int], tuple[Any, ...]] = lambda _: ()
    movement: Callable[[], Any] | None = None
    agrees_for: int = CHECKED_STEPS
    run_several: Callable[[list[tuple[Any, ...]]], Any] | None = None

    def time(self, step: int) -> float:
        """Takes a step, and returns its duration in milliseconds."""
        if self.run_several is None or step < CHECKED_STEPS:
            run, arguments, steps = self.run, self.inputs(step), 1
        else:
            numbers = range(step * STEPS_PER_CALL, (step + 1) * STEPS_PER_CALL)
            run, arguments, steps = self.run_several, ([*map(self.inputs, numbers)],), len(numbers)
        start = time.perf_counter()
        run(*arguments)
        return (time.perf_counter() - start) * 1e3 / steps


@dataclasses.dataclass
class Result:
    """The median time of a step, and the most resident memory that steps added."""

    milliseconds: float
    peak_megabytes: float


def check(contenders: dict[str, Any], tolerance: float) -> None:
    """Takes the first steps, and raises unless each contender moves the weights as ours does."""
    for step in range(CHECKED_STEPS if contenders["ours"].movement else 1):
        for contender in contenders.values():
            contender.time(step)
        if contenders["ours"].movement is None:
            continue
        expected = np.asarray(contenders["ours"].movement(), np.float64)
        if not np.linalg.norm(expected) > 0:
            raise AssertionError("Our step moved nothing.")
        for name, contender in contenders.items():
            if contender.movement is not None and step < contender.agrees_for:
                error = np.linalg.norm(contender.movement() - expected) / np.linalg.norm(expected)
                if not error < tolerance:
                    raise AssertionError(f"{name} is {error:.1e} from ours after step {step + 1}.")


def _megabytes(field: str) -> float:
    status = pathlib.Path("/proc/self/status").read_text()
    return int(re.findall(rf"{field}:\s*(\d+)", status)[0]) / 1024


def reset_peak() -> float:
    """Makes Linux forget this process's peak memory so far. Returns the present megabytes."""
    pathlib.Path("/proc/self/clear_refs").write_text("5")
    return _megabytes("VmRSS")


def peak_megabytes() -> float:
    return _megabytes("VmHWM")


def measure(contenders: dict[str, Any], rounds: int, seconds: float) -> dict[str, Result]:
    """Gives each contender a turn of about `seconds` in each round. No step's ids come twice."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    peaks = dict.fromkeys(contenders, 0.0)
    for contender in contenders.values():
        if getattr(contender, "run_several", None):
            contender.time(10**6)  # Traces it.
    for _ in range(rounds):
        for name, contender in contenders.items():
            time.sleep(_PAUSE)
            before, end = reset_peak(), time.perf_counter() + seconds
            while True:
                times[name].append(contender.time(CHECKED_STEPS + len(times[name])))
                if time.perf_counter() > end:
                    break
            peaks[name] = max(peaks[name], peak_megabytes() - before)
    return {name: Result(statistics.median(times[name]), peaks[name]) for name in contenders}
