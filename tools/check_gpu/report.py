"""Prints a stage's findings, and keeps them in a JSON file."""

from __future__ import annotations

import dataclasses
import json
import pathlib


@dataclasses.dataclass
class Report:
    """The file is written as the stage goes, so that one that is cut off leaves what it found."""

    path: pathlib.Path
    device: str
    finished: bool = False
    passed: int = 0
    failures: list[str] = dataclasses.field(default_factory=list)
    figures: dict[str, dict[str, float]] = dataclasses.field(default_factory=dict)
    kernels: dict[str, dict[str, dict[str, float]]] = dataclasses.field(default_factory=dict)
    targets: dict[str, dict[str, float | bool | None]] = dataclasses.field(default_factory=dict)

    def check(self, what: str, faults: list[str]) -> None:
        self.passed += not faults
        if faults:
            self.failures.append(f"{what}: {'; '.join(faults)}")
            print("FAIL", self.failures[-1])
            self.save()

    def add_figures(self, title: str, figures: dict[str, float]) -> None:
        print(title, *(f"  {name:<44}{value:10.3f}" for name, value in figures.items()), sep="\n")
        self.figures[title] = figures
        self.save()

    def add_time(self, title: str, name: str, time: float, kernels: dict[str, float]) -> None:
        if title not in self.figures:
            print(f"{title:<56}{'ms':>8}{'in kernels':>12}")
        print(f"  {name:<54}{time:8.3f}{sum(kernels.values()):12.3f}")
        self.figures.setdefault(title, {})[name] = time
        self.kernels.setdefault(title, {})[name] = kernels
        self.save()

    def add_target(self, name: str, value: float, least: float, *, judged: bool) -> None:
        holds = value >= least if judged else None
        verdict = {True: "holds", False: "MISSED", None: "not judged at this size"}[holds]
        print(f"  {name}: {value:.2f}, target {least:.2f}: {verdict}")
        self.targets[name] = {"value": value, "target": least, "holds": holds}
        self.save()

    def save(self) -> None:
        content = {name: value for name, value in vars(self).items() if name != "path"}
        self.path.write_text(json.dumps(content, indent=2) + "\n")
