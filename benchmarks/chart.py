"""Draws the main cases as bars."""

from __future__ import annotations

import pathlib

import matplotlib.figure


def draw(medians: dict[str, dict[str, float]], path: pathlib.Path) -> None:
    """One panel per case, on a shared logarithmic axis."""
    heights = [len(times) + 0.5 for times in medians.values()]
    figure = matplotlib.figure.Figure(
        figsize=(8, 0.27 * sum(heights) + 0.25 * len(heights)), layout="constrained"
    )
    panels = figure.subplots(len(medians), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    for panel, (case, times) in zip(panels, medians.items(), strict=True):
        colours = ["#d95f02" if name == "ours" else "#8fa3b8" for name in times]
        bars = panel.barh(list(times), list(times.values()), color=colours, log=True)
        panel.bar_label(
            bars,
            [f"{ms:.3g}" if ms < 1000 else f"{ms:.0f}" for ms in times.values()],
            padding=3,
            fontsize=8,
        )
        panel.set_title(case, loc="left", fontsize=10)
        panel.invert_yaxis()
        panel.spines[["top", "right"]].set_visible(False)
    panels[-1].set_xlabel("Median milliseconds per step (shorter is better)")
    figure.savefig(path, dpi=90)
