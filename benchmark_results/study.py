"""Keeps a study's runs as rows of one table, and makes its summary and its figure from those.

    python benchmark_results/study.py default runs/default   # adds these runs to default.csv
    python benchmark_results/study.py default                # from default.csv alone

A row replaces an earlier one of the same data, arm, precision and seed.
"""

import csv
import math
import sys
from collections import defaultdict
from pathlib import Path
from statistics import fmean, stdev

sys.path.append(str(Path(__file__).resolve().parents[1] / "tools"))

import matplotlib as mpl
from matplotlib.figure import Figure
from support.curves import STYLE
from support.runs import Run, read_runs

HERE = Path(__file__).resolve().parent
KEY = "data", "arm", "precision", "seed"
HEADLINE = "td3_bc", "cure_td3_bc"  # the arms of the default's study that the README shows
Record = dict[str, str]
Cells = dict[str, dict[str, list[Record]]]  # by data, and then by arm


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
        "score": f"{fmean(scores[-10:]):.2f}",
        "data_score": f"{run.result['dataset_score']:.2f}" if run.status == "finished" else "",
        "last_q": f"{evaluations[-1]['q_mean']:.1f}",
        "runaway_q_step": str(run.result.get("runaway_q_step") or ""),
        "data_sha256": run.result["dataset_sha256"][:12],
        "code": "+".join(run.code),
        "scores": " ".join(f"{score:.1f}" for score in scores),
    }


def read_records(study: str) -> list[Record]:
    path = HERE / f"{study}.csv"
    return list(csv.DictReader(path.read_text().splitlines())) if path.exists() else []


def add_records(study: str, new: list[Record]) -> None:
    rows = {tuple(row[key] for key in KEY): row for row in read_records(study) + new}
    with (HERE / f"{study}.csv").open("w") as file:
        writer = csv.DictWriter(file, list(new[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows[key] for key in sorted(rows))


def cells(rows: list[Record], column: str = "arm") -> Cells:
    found: Cells = defaultdict(lambda: defaultdict(list))
    for row in rows:
        found[row["data"].replace("_", " ")][row[column]].append(row)
    return found


def views(study: str) -> dict[str, Cells]:
    """What is shown of a study, by the name of its figure."""
    rows = read_records(study)
    shown = {study: cells(rows, "precision" if study == "precision" else "arm")}
    if study == "default":
        shown["headline"] = cells([row for row in rows if row["arm"] in HEADLINE])
    return shown


def cell(rows: list[Record]) -> str:
    """The mean score over the seeds, with their standard deviation."""
    scores = [float(row["score"]) for row in rows]
    text = f"{fmean(scores):z.0f}" if scores else ""
    text += f" ± {stdev(scores):.0f}" if len(scores) > 1 else ""
    text += ", runaway Q" * any(row["runaway_q_step"] for row in rows)
    return text + ", diverged" * any(row["status"] == "diverged" for row in rows)


def mean_of_cells(column: list[list[Record]]) -> str:
    """Each dataset counts once, however many seeds it has. An arm that lacks one has no mean."""
    if not all(column):
        return ""
    return f"{fmean(fmean(float(row['score']) for row in rows) for rows in column):z.0f}"


def summary(by_data: Cells) -> str:
    arms = sorted({arm for by_arm in by_data.values() for arm in by_arm}, reverse=True)
    lines = [
        ["Data", "Its score", *(f"`{arm}`" for arm in arms)],
        ["---"] + ["---:"] * (len(arms) + 1),
    ]
    for data, by_arm in by_data.items():
        own = max(float(x["data_score"] or 0) for rows in by_arm.values() for x in rows)
        lines.append([data, f"{own:.0f}", *(cell(by_arm.get(arm, [])) for arm in arms)])
    if len(by_data) > 2:
        columns = [[by_arm.get(arm, []) for by_arm in by_data.values()] for arm in arms]
        lines.append(["**Mean**", "", *map(mean_of_cells, columns)])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def draw(by_data: Cells) -> Figure:
    """A panel for each dataset, and a line for each run."""
    present = {arm for by_arm in by_data.values() for arm in by_arm}
    arms = [*HEADLINE, *sorted(present.difference(HEADLINE))]  # these two keep their colours
    columns = min(len(by_data), 3)
    rows = math.ceil(len(by_data) / columns)
    figure, lines = Figure(figsize=(max(4.2 * columns, 6), 3.3 * rows)), {}
    for place, (data, by_arm) in enumerate(by_data.items(), 1):
        axes = figure.add_subplot(rows, columns, place)
        axes.set(title=data, xlabel="thousands of updates", ylabel="normalised score")
        for arm, row in ((arm, row) for arm, records in by_arm.items() for row in records):
            scores = [float(score) for score in row["scores"].split()]
            steps = [int(row["updates"]) * (i + 1) / len(scores) / 1000 for i in range(len(scores))]
            (lines[arm],) = axes.plot(steps, scores, color=f"C{arms.index(arm)}", linewidth=1)
            if row["data_score"]:
                lines["the data"] = axes.axhline(float(row["data_score"]), color="grey", ls=":")
    figure.legend(lines.values(), lines.keys(), loc="outside lower center", ncols=4)
    return figure


if __name__ == "__main__":
    study, *folders = sys.argv[1:]
    if folders:
        runs, left_out = read_runs(list(map(Path, folders)), objection)
        sys.stderr.writelines(f"Left out: {folder}: {why}\n" for folder, why in left_out.items())
        add_records(study, [record(run) for run in runs])
    shown = views(study)
    if not shown[study]:
        sys.exit(f"There is no {study}.csv yet. Name the run folders to put in it.")
    for name, by_data in shown.items():
        print(summary(by_data))
        with mpl.rc_context(STYLE):
            draw(by_data).savefig(HERE / f"figures/{name}.png")
