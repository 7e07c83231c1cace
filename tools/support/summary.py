"""The numbers of a report: one entry for each cell, each aggregate and each published score."""

import csv
import math
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy import stats

from support.comparison import Comparison, has_own_data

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


def welch(scores: list[float], baseline: list[float]) -> float | None:
    """The two-sided p-value. There is none without two seeds a side, or without any spread."""
    if min(len(scores), len(baseline)) < 2 or np.ptp(scores) == np.ptp(baseline) == 0:
        return None
    with warnings.catch_warnings(
        action="ignore", category=RuntimeWarning
    ):  # when one side has no spread
        return float(stats.ttest_ind(scores, baseline, equal_var=False).pvalue)


def iqm(*tasks: np.ndarray, axis: int = -1) -> np.ndarray:
    return stats.trim_mean(np.concatenate(tasks, axis=axis), 0.25, axis=axis)


def iqm_interval(tasks: list[np.ndarray]) -> tuple[float | None, float | None]:
    """95%, by resampling the seeds of each task on their own (Agarwal et al., 2021)."""
    if min(map(len, tasks)) < 2:
        return None, None
    low, high = stats.bootstrap(
        tasks, iqm, n_resamples=RESAMPLES, method="percentile", rng=0
    ).confidence_interval
    return float(low), float(high)


def summarize(comparison: Comparison, baseline: str = "") -> list[Entry]:
    scores = {cell: [run.score for run in runs] for cell, runs in comparison.cells.items()}
    entries = []
    for (task, method), values in sorted(scores.items()):
        unit = "score" if comparison.cells[task, method][0].normalized else "return"
        std = float(np.std(values, ddof=1)) if len(values) > 1 else None
        p_value = None if method == baseline else welch(values, scores.get((task, baseline), []))
        entries.append(
            Entry("run", task, method, unit, float(np.mean(values)), std, len(values), p_value)
        )

    # The two are never added up.
    unit = "score" if any(entry.unit == "score" for entry in entries) else "return"
    tasks = sorted({entry.task for entry in entries if entry.unit == unit})
    for method in comparison.methods:
        counted = [
            entry
            for entry in entries
            if (entry.kind, entry.method, entry.unit) == ("run", method, unit)
        ]
        if len(counted) == len(tasks):
            samples = [np.array(scores[task, method]) for task in tasks]
            low, high = iqm_interval(samples)
            entries.append(Entry("total", "", method, unit, sum(entry.mean for entry in counted)))
            entries.append(Entry("iqm", "", method, unit, float(iqm(*samples)), low=low, high=high))
    return entries


def published(comparison: Comparison, path: Path) -> list[Entry]:
    """The file's scores that are for an algorithm in the comparison, on a task's own data."""
    with path.open(newline="", encoding="utf-8-sig") as file:
        reader = csv.DictReader(file, restval="")
        if not {"env", "algorithm", "score", "std", "source"} <= set(reader.fieldnames or []):
            raise ValueError("its first line must be env,algorithm,score,std,source")
        rows = [(reader.line_num, row) for row in reader if any(row.values())]
    runs = [(task, run) for (task, _), cell in comparison.cells.items() for run in cell]
    tasks = {run.result["env"]: task for task, run in runs if has_own_data(run) and run.normalized}
    algorithms, entries = {run.result["algorithm"] for _, run in runs}, {}
    for line, row in rows:
        try:
            score, std = float(row["score"]), float(row["std"]) if row["std"].strip() else None
            if None in row or not math.isfinite(score + (std or 0)) or not row["source"].strip():
                raise ValueError("it needs five fields, finite numbers and a source")
            if (key := (row["env"].strip(), row["algorithm"].strip())) in entries:
                raise ValueError(f"{key[1]} on {key[0]} appears twice")
        except ValueError as error:
            raise ValueError(f"line {line}: {error}") from error
        entries[key] = Entry(
            "published", tasks.get(key[0], ""), key[1], "score", score, std, source=row["source"]
        )
    return [entry for entry in entries.values() if entry.task and entry.method in algorithms]
