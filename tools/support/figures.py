"""Draws the figures."""

import math
import textwrap
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator
from sklearn.manifold import TSNE

from support.common import suggest
from support.comparison import Comparison
from support.runs import Run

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


def series(runs: list[Run], metric: str) -> tuple[list[int], np.ndarray]:
    """The steps at which every run logged the metric, and its values, [runs, steps]."""
    logs = []
    for run in runs:
        try:
            logs.append({row["step"]: row[metric] for row in run.metrics() if metric in row})
        except (OSError, ValueError, TypeError, KeyError) as error:
            raise ValueError(f"{run.folder / 'metrics.jsonl'} is damaged: {error}") from error
    steps = sorted(set(logs[0]).intersection(*logs))
    if any(isinstance(value, list) for value in logs[0].values()):
        raise ValueError(
            f"{metric} is a list at each step, not a number; `plot.py moba` draws such lists"
        )
    return steps, np.array([[log[step] for step in steps] for log in logs], float)


def curves(comparison: Comparison, metric: str) -> Figure:
    """A panel for each task: the mean over seeds, in a band of one standard deviation."""
    tasks, methods, lines = comparison.tasks, comparison.methods, {}
    columns = min(len(tasks), 3)
    rows = math.ceil(len(tasks) / columns)
    legend_columns = 1 if max(map(len, methods)) > 18 else columns + 1
    figure = Figure(
        figsize=(max(4.2 * columns, 6), 3 * rows + 0.25 * math.ceil(len(methods) / legend_columns))
    )
    for place, task in enumerate(tasks, 1):
        axes, seeds = figure.add_subplot(rows, columns, place), set()
        for number, method in enumerate(methods):
            if not (runs := comparison.cells.get((task, method))):
                continue
            shown = metric or ("d4rl_normalized_score" if runs[0].normalized else "eval_return")
            steps, values = series(runs, shown)
            axes.set(xlabel="updates", ylabel=AXIS_LABELS.get(shown, shown))
            if not steps:
                continue
            seeds.add(len(runs))
            mean = values.mean(0)
            color = f"C{number}"
            dashes = ("-", "--", ":", "-.")[number // 10 % 4]
            (lines[method],) = axes.plot(
                steps, mean, dashes, color=color, marker="o" if len(steps) == 1 else ""
            )
            if len(runs) > 1:
                std = values.std(0, ddof=1)
                axes.fill_between(
                    steps, mean - std, mean + std, color=color, alpha=0.2, linewidth=0
                )
        count = " to ".join(map(str, sorted({min(seeds), max(seeds)}))) if seeds else "no"
        axes.set_title(f"{textwrap.fill(task, 48)}\n{count} seed{'s' * (seeds != {1})}")
        axes.xaxis.set(
            major_formatter=EngFormatter(sep=""), major_locator=MaxNLocator(6, integer=True)
        )
    if not lines:
        logged = {
            key for runs in comparison.cells.values() for row in runs[0].metrics() for key in row
        }
        raise ValueError(f"no run has logged {metric or 'an evaluation'}{suggest(metric, logged)}")
    labels = sorted(lines)
    figure.legend(
        [lines[label] for label in labels], labels, loc="outside lower center", ncols=legend_columns
    )
    return figure


def cure(
    title: str, observations: np.ndarray, u: np.ndarray, alpha: np.ndarray, seed: int
) -> Figure:
    standardized = (observations - observations.mean(0)) / (observations.std(0) + 1e-6)
    start = "pca" if observations.shape[1] > 1 else "random"
    points = TSNE(
        perplexity=min(30, (len(u) - 1) / 3), init=start, random_state=seed
    ).fit_transform(standardized)
    figure, order = Figure(figsize=(9, 4)), np.argsort(u)  # the few uncertain states go on top
    for axes, values, name in zip(
        figure.subplots(1, 2), (u, alpha), ("uncertainty u", "weight alpha"), strict=True
    ):
        # A few outliers would take all the colours.
        scale = mpl.colors.Normalize(*np.percentile(values, [1, 99]))
        dots = axes.scatter(
            *points[order].T, c=values[order], norm=scale, s=7, linewidths=0, rasterized=True
        )
        figure.colorbar(dots, extend="both")
        axes.set_title(name)
        axes.set_axis_off()
    correlation = (
        f", correlation {np.corrcoef(u, alpha)[0, 1]:.2f}" if np.ptp(u) and np.ptp(alpha) else ""
    )
    figure.suptitle(
        f"{title}\n{len(u):,} of the data's states by t-SNE{correlation}", fontsize="medium"
    )
    return figure


def moba(title: str, metrics: dict[str, Any], omega: dict[int, float]) -> Figure:
    figure = Figure(figsize=(11, 3.4))
    left, middle, right = figure.subplots(1, 3)
    steps = range(1, len(metrics["learned"]["epsilon_by_step"]) + 1)
    left.plot(steps, metrics["learned"]["epsilon_by_step"].tolist(), ".-")
    left.set(title="The policy's confidence", xlabel="rollout step", ylabel="epsilon")
    middle.plot(list(omega), list(omega.values()), ".-")
    middle.set(
        title="The members' disagreement", xlabel="ensemble size (the best members)", ylabel="omega"
    )
    for (context, logged), dashes in zip(metrics.items(), ("-", "--", ":"), strict=True):
        right.plot(steps, logged["penalty_by_step"].tolist(), f".{dashes}", label=context)
    right.set(title="The penalty, by context", xlabel="rollout step", ylabel="penalty")
    right.legend()
    for axes in left, middle, right:
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.suptitle(title, fontsize="medium")
    return figure
