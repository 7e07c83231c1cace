"""Draws the final score against a swept setting."""

import math
import textwrap
from collections import defaultdict
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from support.tables.comparison import Comparison, by_value, number


def draw_line(axes: Any, points: dict[float, list[float]], color: str) -> Any:
    """The mean, and a dot for each seed."""
    places = sorted(points)
    for place in places:
        axes.plot([place] * len(points[place]), points[place], ".", color=color, alpha=0.4)
    return axes.plot(places, [np.mean(points[x]) for x in places], "o-", color=color)[0]


def against(comparison: Comparison, setting: str) -> Figure:
    """A panel for each task, and a line for each method that differs in nothing else."""
    variants = {x: found for x, found in comparison.variants.items() if setting in found[1]}
    if not variants:
        keys = {key for _, values in comparison.variants.values() for key in values}
        raise ValueError(f"the runs do not vary in {setting}, but in: {', '.join(sorted(keys))}")
    texts = sorted({values[setting] for _, values in variants.values()}, key=by_value)
    is_numeric = None not in map(number, texts)
    places = {text: float(text) if is_numeric else i for i, text in enumerate(texts)}
    panels: dict[str, dict[str, dict[float, list[float]]]] = defaultdict(lambda: defaultdict(dict))
    units = {}
    for (task, method), runs in sorted(comparison.cells.items()):
        if method in variants:
            name, values = variants[method]
            label = " ".join([name, *(f"{k}={x}" for k, x in values.items() if k != setting)])
            panels[task][label][places[values[setting]]] = [run.score for run in runs]
            units[task] = "final score" if runs[0].normalized else "final return"

    labels = sorted({label for panel in panels.values() for label in panel}, key=by_value)
    columns, rows = min(len(panels), 3), math.ceil(len(panels) / 3)
    figure, lines = Figure(figsize=(max(4.2 * columns, 6), 3 * rows + len(labels) / 4)), {}
    low, high = min(places.values()), max(places.values())
    for i, (task, panel) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, i)
        for label, points in panel.items():
            lines[label] = draw_line(axes, points, f"C{labels.index(label)}")
        axes.set(title=textwrap.fill(task, 48), xlabel=setting, ylabel=units[task])
        axes.set_xscale("log" if 0 < 10 * low <= high else "linear")
        axes.set_xticks(list(places.values()), [text.removesuffix(".0") for text in texts])
        axes.minorticks_off()
    figure.legend([lines[label] for label in labels], labels, loc="outside lower center")
    return figure
