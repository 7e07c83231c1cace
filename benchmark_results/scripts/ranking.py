"""Holds what tools/rank.py estimated against what the policies scored in the simulator.

    python benchmark_results/scripts/ranking.py hopper hopper.csv   # adds it to the records
    python benchmark_results/scripts/ranking.py                     # from the records alone

A policy's true score is its run's evaluation at that step.
"""

import csv
import sys
from itertools import groupby
from pathlib import Path
from statistics import fmean

sys.path.append(str(Path(__file__).resolve().parents[2] / "tools"))

from scipy.stats import spearmanr
from support.runs import read_run

RECORDS = Path(__file__).resolve().parents[1] / "records/ranking.csv"
PENDULUM = -1250, -150  # returns that count as 0 and 100: random play, and a good swing-up
Record = dict[str, str]


def record(task: str, row: Record) -> Record:
    run = read_run(Path(row["run"]))
    (line,) = (line for line in run.metrics() if line["step"] == int(row["step"]))
    scaled = 100 * (line["eval_return"] - PENDULUM[0]) / (PENDULUM[1] - PENDULUM[0])
    numbers = {key: float(row[key]) for key in ("estimate", "distance", "unusual")}
    numbers["own_q"] = line["q_mean"] * run.result.get("reward_unit", 1)
    numbers["score"] = line.get("d4rl_normalized_score", scaled)
    names = {"task": task, "run": run.folder.name, "step": row["step"]}
    return names | {key: f"{value:.5g}" for key, value in numbers.items()}


def read_records() -> list[Record]:
    """Each task's are in the tool's order."""
    return list(csv.DictReader(RECORDS.read_text().splitlines())) if RECORDS.exists() else []


def summary() -> str:
    header = ["Task", "Policies", "Scores", "`rank.py`", "Its estimate alone", "The run's own Q"]
    lines = [[*header, "The last policy"], ["---"] + ["---:"] * 6]
    for task, group in groupby(read_records(), lambda row: row["task"]):
        rows = list(group)
        scores = [float(row["score"]) for row in rows]
        merits = [[-float(place) for place in range(len(rows))]]
        merits += [[float(row[key]) for row in rows] for key in ("estimate", "own_q")]
        cells = [
            f"{spearmanr(x, scores).statistic:.2f}; {max(scores) - scores[x.index(max(x))]:.0f}"
            for x in merits
        ]
        last = {x["run"]: float(x["score"]) for x in sorted(rows, key=lambda x: int(x["step"]))}
        spread, lost = (
            f"{min(scores):z.0f} to {max(scores):.0f}",
            max(scores) - fmean(last.values()),
        )
        lines.append([task, str(len(rows)), spread, *cells, f"{lost:.0f}"])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


if __name__ == "__main__":
    if sys.argv[1:]:
        task, path = sys.argv[1:]
        ranked = csv.DictReader(Path(path).read_text().splitlines())
        rows = [row for row in read_records() if row["task"] != task]
        rows += [record(task, row) for row in ranked if row["step"]]
        with RECORDS.open("w") as file:
            writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
            writer.writeheader()
            writer.writerows(rows)
    print(summary())
