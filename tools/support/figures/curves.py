"""Draws learning curves."""

import math
import textwrap
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from support.common import suggest
from support.runs import Run
from support.tables.comparison import Comparison

STYLE: Any = {
    "text.parse_math": False,  # a dollar in a name is a dollar
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": "medium",
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
    "savefig.dpi": 130,
    "pdf.fonttype": 42,  # conferences refuse Type 3 fonts
}
AXIS_LABELS = {"d4rl_normalized_score": "normalised score", "eval_return": "return"}
Series = dict[int, float]  # by step


@dataclass
class Look:
    seeds: bool = False  # a line for each, in the place of the band
    smooth: int = 1  # points in a trailing mean
    log: tuple[str, ...] = ()  # metrics on a logarithmic axis


def series(log: list[dict[str, Any]], metric: str, smooth: int) -> Series:
    points = {line["step"]: line[metric] for line in log if metric in line}
    values = list(points.values())
    if any(isinstance(value, list) for value in values):
        raise ValueError(f"{metric} is a list at each step; `plot.py moba` draws such lists")
    means = (np.mean(values[max(0, i + 1 - smooth) : i + 1]) for i in range(len(values)))
    return dict(zip(points, map(float, means), strict=True))


def draw_method(axes: Any, seeds: list[tuple[Run, Series]], look: Look, **style: Any) -> Any:
    """The mean, as far as all seeds have come. A seed that has come further goes on by itself."""
    steps = sorted(set.intersection(*(set(points) for _, points in seeds)))
    values = np.array([[points[step] for step in steps] for _, points in seeds])
    (line,) = axes.plot(steps, values.mean(0), marker="o" if len(steps) == 1 else "", **style)
    each = look.seeds or len(seeds) < 3 or any(len(points) > len(steps) for _, points in seeds)
    if len(seeds) > 1 and not each:
        mean, std = values.mean(0), values.std(0, ddof=1)
        axes.fill_between(
            steps, mean - std, mean + std, color=style["color"], alpha=0.2, linewidth=0
        )
    for run, points in seeds:
        if len(seeds) > 1 and each:
            axes.plot(list(points), list(points.values()), alpha=0.5, linewidth=0.7, **style)
        if run.status == "diverged":
            axes.plot(*max(points.items()), "x", color=style["color"])
    return line


def curves(comparison: Comparison, metrics: list[str], look: Look) -> Figure:
    """A panel for each task and metric. `score` is the score, or else the return."""
    tasks, methods = comparison.tasks, comparison.methods
    logs = {run.folder: run.metrics() for runs in comparison.cells.values() for run in runs}
    logged = {key for log in logs.values() for line in log for key in line}
    for metric in metrics:
        if metric not in logged and not (metric == "score" and logged & AXIS_LABELS.keys()):
            raise ValueError(f"no run has logged {metric}{suggest(metric, logged)}")
    panels = [(task, metric) for task in tasks for metric in metrics]
    columns = len(metrics) if len(metrics) > 1 else min(len(tasks), 3)
    rows = math.ceil(len(panels) / columns)
    legend_columns = 1 if max(map(len, methods)) > 18 else columns + 1
    height = 3 * rows + 0.25 * math.ceil(len(methods) / legend_columns)
    figure, lines = Figure(figsize=(max(4.2 * columns, 6), height)), {}
    for place, (task, metric) in enumerate(panels, 1):
        axes, counts = figure.add_subplot(rows, columns, place), set()
        cells = {x: comparison.cells.get((task, x), []) for x in methods}
        shown = metric
        if metric == "score":
            scored = any(run.normalized for runs in cells.values() for run in runs)
            shown = "d4rl_normalized_score" if scored else "eval_return"
        for number, (method, runs) in enumerate(cells.items()):
            seeds = [(run, series(logs[run.folder], shown, look.smooth)) for run in runs]
            if seeds := [(run, points) for run, points in seeds if points]:
                dashes = ("-", "--", ":", "-.")[number // 10 % 4]
                lines[method] = draw_method(axes, seeds, look, color=f"C{number}", linestyle=dashes)
                counts.add(len(seeds))
        count = " to ".join(map(str, sorted({min(counts), max(counts)}))) if counts else "no"
        axes.set_title(f"{textwrap.fill(task, 48)}\n{count} seed{'s' * (counts != {1})}")
        axes.set(xlabel="updates", ylabel=AXIS_LABELS.get(shown, shown))
        if metric in look.log:  # which is linear near 0 if it has to show negative values
            axes.set_yscale("log" if axes.dataLim.ymin > 0 else "symlog")
            axes.yaxis.set_major_formatter("{x:g}")
            axes.yaxis.set_minor_formatter(
                "{x:g}" if axes.dataLim.ymax < 10 * axes.dataLim.ymin else ""
            )
        axes.xaxis.set(
            major_formatter=EngFormatter(sep=""), major_locator=MaxNLocator(6, integer=True)
        )
    labels = [method for method in methods if method in lines]
    handles = [lines[label] for label in labels]
    figure.legend(handles, labels, loc="outside lower center", ncols=legend_columns)
    return figure
