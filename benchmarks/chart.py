"""Draws a benchmark's JSON as a PNG beside it: python -m benchmarks.chart FILE"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure


def _quality(report: dict[str, Any]) -> Figure:
    figure = Figure((9, 3.6), layout="constrained")
    loss, gap = figure.subplots(1, 2)
    curves = {name: np.array(runs) for name, runs in report["validation_loss"].items()}
    baseline = next(iter(curves.values()))
    steps = np.linspace(0, report["steps"], baseline.shape[1] + 1)[1:]
    for name, runs in curves.items():
        loss.plot(steps, runs.mean(axis=0), label=name)
        excess = 100 * (runs / baseline - 1)
        gap.plot(steps, excess.mean(axis=0))
        gap.fill_between(steps, excess.min(axis=0), excess.max(axis=0), alpha=0.2)
    loss.set(xlabel="step", ylabel="validation loss, mean of the seeds")
    gap.set(xlabel="step", ylabel="% above the first, range of the seeds")
    loss.legend()
    return figure


def _memory(report: dict[str, Any]) -> Figure:
    figure = Figure((9, 3.2), layout="constrained")
    panels = figure.subplots(1, 2, sharex=True, sharey=True)
    for axes, (size, cases) in zip(panels, report["large_models"].items(), strict=True):
        colours = ["tab:gray" if "Optax" in name else "tab:blue" for name in cases]
        bars = axes.barh(list(cases), [x["peak_gigabytes"] for x in cases.values()], color=colours)
        axes.bar_label(bars, fmt="%.0f", label_type="center", color="white")
        axes.axvline(80, color="black", linewidth=1, linestyle="--", label="80 GB")
        axes.set(title=size, xlabel="peak memory of a whole step, GB")
    panels[0].invert_yaxis()
    panels[0].legend(loc="lower right")
    figure.suptitle("AdamW on a Llama-shaped model: compiled for an H100, and not run")
    return figure


def draw(path: Path) -> None:
    report = json.loads(path.read_text())
    figures = {"validation_loss": _quality, "large_models": _memory}
    (kind,) = figures.keys() & report.keys()
    figures[kind](report).savefig(path.with_suffix(".png"), dpi=90)


if __name__ == "__main__":
    draw(Path(sys.argv[1]))
