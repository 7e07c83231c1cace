"""Holds what tools/rank.py chose against what the policies scored in the simulator.

    python benchmark_results/scripts/ranking.py hopper hopper.csv   # adds it to the records
    python benchmark_results/scripts/ranking.py                     # from the records alone

A policy's true score is its run's evaluation at that step. On the heating, it is 100 times the
PID's cost over the policy's.
"""

import csv
import sys
from itertools import groupby
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[2] / "tools"))

import heating
import rank
from scipy.stats import spearmanr
from support.runs import kept_policies, read_run

RECORDS = Path(__file__).resolve().parents[1] / "records/ranking.csv"
PENDULUM = -1285, -150  # returns that count as 0 and 100: random play, and a good swing-up
NUMBERS = "estimate", "spread", "distance", "unusual", "gain", "model_return"
Record = dict[str, str]


def true_scores(folder: Path, step: int) -> tuple[float, float]:
    """Of the policy, and of its data."""
    run = read_run(folder)
    if not run.result["env"]:
        return 100 / heating.cost_ratios(kept_policies(folder)[step])[0], 100
    (line,) = (line for line in run.metrics() if line["step"] == step)
    if run.normalized:
        return line["d4rl_normalized_score"], run.result["dataset_score"]
    return 100 * (line["eval_return"] - PENDULUM[0]) / (PENDULUM[1] - PENDULUM[0]), 0


def records(task: str, ranked: list[Record]) -> list[Record]:
    rows = []
    for row in ranked:
        numbers: dict = {key: float(row[key]) if row[key] else None for key in NUMBERS}
        step = int(row["step"]) if row["step"] else None
        rows.append(rank.Row(row["run"], step, trusted=row["trusted"] == "True", **numbers))
    chosen, found = rank.choice(rows), []
    for x in (x for x in rows if x.step):
        score, own = true_scores(Path(x.run), x.step or 0)
        found.append({"task": task, "run": Path(x.run).name, "step": str(x.step)})
        found[-1] |= {"chosen": "yes" if x is chosen else "", "score": f"{score:.1f}"}
        found[-1] |= {"data_score": f"{own:.1f}"}
        found[-1] |= {k: "" if vars(x)[k] is None else f"{vars(x)[k]:.4g}" for k in NUMBERS}
    return found


def read_records() -> list[Record]:
    """Each task's are in the tool's order."""
    return list(csv.DictReader(RECORDS.read_text().splitlines())) if RECORDS.exists() else []


def summary() -> str:
    lines = [["Task", "The data", "Worst policy", "Best policy", "Its choice", "Rank correlation"]]
    lines.append(["---"] + ["---:"] * 5)
    for task, group in groupby(read_records(), lambda row: row["task"]):
        rows = list(group)
        scores = [float(row["score"]) for row in rows]
        choice = next((f"{float(row['score']):.0f}" for row in rows if row["chosen"]), "none")
        shown = (f"{x:z.0f}" for x in (float(rows[0]["data_score"]), min(scores), max(scores)))
        correlation = -spearmanr(range(len(rows)), scores).statistic
        lines.append([task, *shown, choice, f"{correlation:.2f}"])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


if __name__ == "__main__":
    if sys.argv[1:]:
        task, path = sys.argv[1:]
        rows = [row for row in read_records() if row["task"] != task]
        rows += records(task, list(csv.DictReader(Path(path).read_text().splitlines())))
        with RECORDS.open("w") as file:
            writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
            writer.writeheader()
            writer.writerows(rows)
    print(summary())
