"""The numbers of a report: one entry for each cell, each aggregate and each published score."""

import math
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from scipy import stats

from support.common import matching
from support.runs import Run
from support.sources.sheets import Sheet
from support.tables.comparison import Comparison, by_value, has_own_data

RESAMPLES = 5000


@dataclass
class Entry:
    kind: str  # run, total, iqm or published
    task: str
    method: str
    unit: str  # score or return
    mean: float
    std: float | None = None
    seeds: int | None = None
    p_value: float | None = None
    low: float | None = None
    high: float | None = None
    source: str = ""
    diverged: int | None = None  # seeds that turned non-finite
    runaway_q: int | None = None  # seeds whose Q ran away
    evaluations: int | None = None  # the fewest that one of its runs averaged
    settings: dict[str, str] = field(default_factory=dict)  # those that vary among the methods


def welch(scores: list[float], baseline: list[float]) -> float | None:
    """The two-sided p-value. There is none without two seeds a side, or without any spread."""
    if min(len(scores), len(baseline)) < 2 or np.ptp(scores) == np.ptp(baseline) == 0:
        return None
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # one side may be flat
        return float(stats.ttest_ind(scores, baseline, equal_var=False).pvalue)


def iqm(*tasks: np.ndarray, axis: int = -1) -> np.ndarray:
    return stats.trim_mean(np.concatenate(tasks, axis=axis), 0.25, axis=axis)


def iqm_interval(tasks: list[np.ndarray]) -> tuple[float | None, float | None]:
    """95%, by resampling the seeds of each task on their own (Agarwal et al., 2021)."""
    if min(map(len, tasks)) < 3:
        return None, None
    low, high = stats.bootstrap(
        tasks, iqm, n_resamples=RESAMPLES, method="percentile", rng=0
    ).confidence_interval
    return float(low), float(high)


def failures(runs: list[Run]) -> dict[str, Any]:
    diverged = sum(run.status == "diverged" for run in runs)
    return {
        "diverged": diverged,
        "runaway_q": sum(bool(x.result.get("runaway_q_step")) for x in runs),
    }


def summarize(comparison: Comparison, baseline: str = "") -> list[Entry]:
    scores = {cell: [run.score for run in runs] for cell, runs in comparison.cells.items()}
    entries = []
    for (task, method), values in sorted(
        scores.items(), key=lambda x: (x[0][0], by_value(x[0][1]))
    ):
        unit = "score" if comparison.cells[task, method][0].normalized else "return"
        std = float(np.std(values, ddof=1)) if len(values) > 1 else None
        p_value = None if method == baseline else welch(values, scores.get((task, baseline), []))
        mean, marks = float(np.mean(values)), failures(comparison.cells[task, method])
        windows = [run.result.get("window", [1]) for run in comparison.cells[task, method]]
        marks["evaluations"] = min(window[0] for window in windows)
        entries.append(Entry("run", task, method, unit, mean, std, len(values), p_value, **marks))

    unit = "score"  # returns have a scale of their own in each environment, and are never pooled
    tasks = sorted({entry.task for entry in entries if entry.unit == unit})
    for method in comparison.methods:
        counted = [
            entry
            for entry in entries
            if (entry.kind, entry.method, entry.unit) == ("run", method, unit)
        ]
        if tasks and len(counted) == len(tasks):
            samples = [np.array(scores[task, method]) for task in tasks]
            low, high = iqm_interval(samples)
            marks = failures([run for task in tasks for run in comparison.cells[task, method]])
            total, middle = sum(entry.mean for entry in counted), float(iqm(*samples))
            entries.append(Entry("total", "", method, unit, total, **marks))
            entries.append(Entry("iqm", "", method, unit, middle, low=low, high=high, **marks))
    for entry in entries:
        entry.settings = comparison.variants.get(entry.method, ("", {}))[1]
    return entries


def published(comparison: Comparison, path: Path) -> list[Entry]:
    """The file's scores that are for an algorithm in the comparison, on a task's own data."""
    wanted = "env", "algorithm", "score", "std", "source"
    sheet = Sheet([path], wanted)
    if missing := [key for key in wanted if not matching(key, sheet.names)]:
        raise ValueError(f"it has no column {missing[0]}; it needs {', '.join(wanted)}")
    env, algorithm, score, std, source = (matching(key, sheet.names)[0] for key in wanted)
    sheet.choose_decimal([score, std])
    columns = sheet.text(env), sheet.text(algorithm), sheet.text(source)
    numbers = sheet.numbers(score).tolist(), sheet.numbers(std, optional=True).tolist()

    runs = [(task, run) for (task, _), cell in comparison.cells.items() for run in cell]
    runs = [(task, run) for task, run in runs if "reference" not in run.result]
    tasks = {run.result["env"]: task for task, run in runs if has_own_data(run) and run.normalized}
    algorithms, entries = {run.result["algorithm"] for _, run in runs}, {}
    for row, task, method, cited, mean, spread in zip(sheet.rows, *columns, *numbers, strict=True):
        if (key := (task.lower(), method.lower())) in entries:
            raise ValueError(f"row {row}: {method} on {task} appears twice")
        label = next((tasks[name] for name in tasks if name.lower() == key[0]), "")
        spread = None if math.isnan(spread) else spread
        entries[key] = Entry("published", label, key[1], "score", mean, spread, source=cited)
    return [entry for entry in entries.values() if entry.task and entry.method in algorithms]
