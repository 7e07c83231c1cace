"""Keeps a study's runs as rows of one table, and makes its summary and its figure from those.

    python benchmark_results/scripts/study.py default runs/default   # adds these runs
    python benchmark_results/scripts/study.py default                # from the records alone

A row replaces an earlier one of the same data, arm, precision and seed.
"""

import csv
import sys
from pathlib import Path
from statistics import fmean

sys.path.append(str(Path(__file__).resolve().parents[2] / "tools"))

import matplotlib as mpl
from support.figures.curves import STYLE, Look, curves
from support.runs import Run, read_runs
from support.tables import formats, summary
from support.tables.comparison import Comparison

HERE = Path(__file__).resolve().parents[1]
KEY = "data", "arm", "precision", "seed"
Record = dict[str, str]


def scored_lines(run: Run) -> list[dict]:
    return [line for line in run.metrics() if "d4rl_normalized_score" in line]


def objection(run: Run) -> str:
    return "" if scored_lines(run) else "it has no score yet"


def record(run: Run) -> Record:
    """`scores` holds every evaluation, and they are evenly spaced."""
    evaluations = scored_lines(run)
    scores = [line["d4rl_normalized_score"] for line in evaluations]
    return {
        "data": Path(run.settings["dataset"]).stem,
        "arm": run.name,
        "precision": run.result["precision"],
        "updates": str(evaluations[-1]["step"]),
        "seed": str(run.result["seed"]),
        "status": run.status,
        "score": f"{fmean(scores[len(scores) // 2 :][-10:]):.2f}",
        "data_score": f"{run.result['dataset_score']:.2f}" if run.status == "finished" else "",
        "last_q": f"{evaluations[-1]['q_mean']:.1f}",
        "runaway_q_step": str(run.result.get("runaway_q_step") or ""),
        "data_sha256": run.result["dataset_sha256"][:12],
        "code": "+".join(run.code),
        "scores": " ".join(f"{score:.1f}" for score in scores),
    }


def read_records(study: str) -> list[Record]:
    path = HERE / f"records/{study}.csv"
    return list(csv.DictReader(path.read_text().splitlines())) if path.exists() else []


def add_records(study: str, new: list[Record]) -> None:
    rows = {tuple(row[key] for key in KEY): row for row in read_records(study) + new}
    with (HERE / f"records/{study}.csv").open("w") as file:
        writer = csv.DictWriter(file, list(new[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows[key] for key in sorted(rows))


class Recorded(Run):
    """A record, in the form that the report's tables and curves take."""

    def __init__(self, row: Record) -> None:
        self.row, self.settings, self.status = row, {}, row["status"]
        self.folder = Path(*(row[key] for key in KEY))
        self.result = {"final_score": float(row["score"]), "runaway_q_step": row["runaway_q_step"]}

    def metrics(self) -> list[dict]:
        scores = list(map(float, self.row["scores"].split()))
        every = int(self.row["updates"]) // len(scores)
        return [{"step": every * i, "d4rl_normalized_score": x} for i, x in enumerate(scores, 1)]


def compare(rows: list[Record], column: str = "arm") -> Comparison:
    comparison = Comparison()
    for row in rows:
        cell = row["data"].replace("_", " "), row[column]
        comparison.cells.setdefault(cell, []).append(Recorded(row))
    return comparison


def table(rows: list[Record], column: str = "arm") -> str:
    """With the data's own score, and a mean for each arm that has every dataset."""
    own = {
        x["data"]: x | {column: "the data", "score": x["data_score"]}
        for x in rows
        if x["data_score"]
    }
    own_rows = [row | {"runaway_q_step": "", "status": "finished"} for row in own.values()]
    comparison = compare(rows + own_rows, column)
    entries = [entry for entry in summary.summarize(comparison) if entry.kind != "iqm"]
    for entry in entries:
        if entry.kind == "total":
            entry.kind, entry.mean = "mean", entry.mean / len(comparison.tasks)
        if entry.method == "the data":
            entry.seeds = None
    return formats.markdown(entries, [])


def main(study: str, *folders: str) -> None:
    if folders:
        runs, left_out = read_runs(list(map(Path, folders)), objection)
        sys.stderr.writelines(f"Left out: {folder}: {why}\n" for folder, why in left_out.items())
        add_records(study, [record(run) for run in runs])
    if not (rows := read_records(study)):
        sys.exit(f"There is no {study}.csv yet. Name the run folders to put in it.")
    column = "precision" if study == "precision" else "arm"
    print(table(rows, column))
    with mpl.rc_context(STYLE):
        curves(compare(rows, column), ["score"], Look()).savefig(HERE / f"figures/{study}.png")


if __name__ == "__main__":
    main(*sys.argv[1:])
