"""What a run's final score is, for a table or a figure."""

import argparse
import math
from statistics import fmean

from support.common import blame, positive
from support.runs import Run, read_runs
from support.tables.comparison import Comparison, compare

MOST_AVERAGED = 10  # evaluations, unless the user says


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--last", type=positive, help="evaluations in a score (default: 10, of the second half)")
    add(
        "--reference",
        nargs=3,
        action="append",
        default=[],
        metavar=("ENV", "LOW", "HIGH"),
        help="the returns that score 0 and 100 in an environment; repeat it for others",
    )


def objection(run: Run) -> str:
    """Why a run has no place in a table. One that diverged has, or the table would flatter it."""
    if run.status in ("running", "stopped"):
        return f"unfinished: {run.status}"
    if run.result["final_return"] is None and not run.result["env"]:
        return "it has no evaluations"
    if run.result["final_return"] is None and run.status != "diverged":
        return "its last evaluations are not all finite"
    return ""


def average(run: Run, last: int | None) -> str:
    """Sets a finished run's final return and score from its log. Returns any objection."""
    if (why_not := objection(run)) or run.status != "finished":
        return why_not
    lines = [line for line in run.metrics() if "eval_return" in line]
    half = run.result["steps"] - run.settings["max_timesteps"] / 2
    lines = lines[-last:] if last else [x for x in lines if x["step"] > half][-MOST_AVERAGED:]
    if not lines:
        return "its metrics.jsonl lacks its last evaluations"
    run.result["final_return"] = fmean(line["eval_return"] for line in lines)
    if run.normalized:
        run.result["final_score"] = fmean(line["d4rl_normalized_score"] for line in lines)
    run.result["window"] = len(lines), lines[0]["step"], lines[-1]["step"]
    return "" if math.isfinite(run.score) else "its last evaluations are not all finite"


def fill_in_scores(comparison: Comparison) -> None:
    """A seed that diverged before any evaluation gets the worst evaluation of its task."""
    for (task, method), runs in list(comparison.cells.items()):
        for run in [run for run in runs if run.result["final_return"] is None]:
            others = [x for (row, _), cell in comparison.cells.items() if row == task for x in cell]
            lines = [line for other in others for line in other.metrics() if "eval_return" in line]
            if not lines:
                comparison.notes.append(f"No run on {task} got as far as an evaluation.")
                del comparison.cells[task, method]
                break
            worst = min(lines, key=lambda line: line["eval_return"])
            run.result["final_return"] = worst["eval_return"]
            run.result["final_score"] = worst.get("d4rl_normalized_score")
            comparison.notes.append(f"{run.folder.name} has no score, and gets its task's worst.")


def use_references(comparison: Comparison, references: list[list[str]]) -> None:
    runs = [run for cell in comparison.cells.values() for run in cell]
    for env, *texts in references:
        low, high = map(float, texts)
        if not -math.inf < low < high < math.inf:
            raise ValueError(f"for {env}, the first return must be below the second")
        if not (own := [run for run in runs if run.result["env"] == env]):
            raise ValueError(f"no run is in {env}")
        for run in own:
            run.result["final_score"] = 100 * (run.result["final_return"] - low) / (high - low)
            run.result["reference"] = low, high
        comparison.notes.append(f"On {env}, a return of {low:g} scores 0, and {high:g} scores 100.")


def read_scores(args: argparse.Namespace) -> Comparison:
    """Its first note says what was averaged, and its last ones what was left out."""
    runs, left_out = read_runs(args.runs, lambda run: average(run, args.last))
    comparison = compare(runs, args.any_script_version)
    fill_in_scores(comparison)
    with blame("--reference"):
        use_references(comparison, args.reference)
    windows = sorted({run.result["window"] for run in runs if "window" in run.result})
    texts = [f"{count} from update {first:,} to {last:,}" for count, first, last in windows]
    comparison.notes.insert(
        0, f"A run's number is the mean of its evaluations: {'; '.join(texts)}."
    )
    left_out |= comparison.repeats
    comparison.notes += [f"Left out: {folder}: {reason}" for folder, reason in left_out.items()]
    return comparison
