"""Makes tables.md and figures/ from records/. It needs no arguments, data or checkpoints."""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from statistics import fmean

sys.path.append(str(Path(__file__).resolve().parents[1] / "tools"))

import intervals
import plot
from support import summary, tables
from support.comparison import Comparison, compare
from support.runs import Run, read_runs

HERE = Path(__file__).resolve().parent

# For each grid: its heading, and the pairs of arms whose difference answers a question.
STUDIES = {
    "td3_bc": (
        "TD3+BC and CURE-TD3+BC",
        [
            ("cure", "td3_bc"),
            ("cure_norm", "td3_bc"),
            ("cure_norm", "td3_bc_norm"),
            ("cure_norm", "constant_norm"),
            ("cure_norm", "ceiling_norm"),
            ("ceiling_norm", "td3_bc"),
            ("td3_bc_norm", "td3_bc"),
        ],
    ),
    "cql": (
        "CQL and CURE-CQL, reduced",
        [("cure_cql", "cql"), ("cure_cql", "constant_cql"), ("constant_cql", "cql")],
    ),
    "model_based": (
        "MOPO and MOBA, reduced",
        [
            ("moba_paper", "mopo"),
            ("moba_coverage", "mopo"),
            ("moba_fixed", "mopo"),
            ("moba_paper", "moba_fixed"),
            ("moba_coverage", "moba_fixed"),
        ],
    ),
}
Figures = dict[str, Callable[[dict[str, float]], float]]
DISAGREEMENT: Figures = {
    "u at the data's action (median)": lambda x: x["u_data_action"],
    "u at the policy's action, as a multiple of that": lambda x: (
        x["u_policy_action"] / x["u_data_action"]
    ),
    "u at a random action, likewise": lambda x: x["u_random_action"] / x["u_data_action"],
    "u at a scrambled state, likewise": lambda x: x["u_scrambled_state"] / x["u_data_action"],
    "alpha, 5th percentile": lambda x: x["alpha_low"],
    "alpha, median": lambda x: x["alpha_median"],
    "alpha, 95th percentile": lambda x: x["alpha_high"],
    "alpha at a scrambled state (median)": lambda x: x["alpha_scrambled_state"],
    "Rank correlation of u and sparsity": lambda x: x["rank_u_sparsity"],
    "Rank correlation of alpha and u": lambda x: x["rank_alpha_u"],
    "Rank correlation of alpha and sparsity": lambda x: x["rank_alpha_sparsity"],
}
FALLS: Figures = {
    "Q at the policy's action": lambda x: x["q"],
    "What the policy earns from there": lambda x: x["true_value"],
    "u, as a multiple of its median over the data": lambda x: x["u_multiple"],
}
PENALTIES: Figures = {
    "Rank correlation with the error: the `fixed` penalty, which is u": lambda x: x["rank_fixed"],
    "The `paper` penalty's, minus that": lambda x: x["rank_paper"] - x["rank_fixed"],
    "The `coverage` penalty's, minus that": lambda x: x["rank_coverage"] - x["rank_fixed"],
    "omega's own": lambda x: x["rank_omega"],
    "epsilon's own": lambda x: x["rank_epsilon"],
    "The error in its worst tenth of steps, as a multiple of the rest": lambda x: x["worst_error"],
    "The `fixed` penalty at those steps, likewise": lambda x: x["worst_fixed"],
    "The `paper` penalty, likewise": lambda x: x["worst_paper"],
    "The `coverage` penalty, likewise": lambda x: x["worst_coverage"],
}


def table(header: list[str], *rows: list[str]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))


def data_name(runs: list[Run]) -> str:
    return Path(runs[0].settings["dataset"]).stem


def by_seed(runs: list[Run]) -> list[Run]:
    return sorted(runs, key=lambda run: run.result["seed"])


def differences(comparison: Comparison, pairs: list[tuple[str, str]]) -> str:
    """A cell is filled where both arms have several seeds on each of its tasks, and is empty
    elsewhere."""
    scores = {
        cell: [run.score for run in runs]
        for cell, runs in comparison.cells.items()
        if len(runs) > 1
    }
    columns = {data_name(runs): [task] for (task, _), runs in sorted(comparison.cells.items())}
    columns |= {"Mean over the tasks": comparison.tasks} if len(columns) > 1 else {}

    def cell(first: str, second: str, tasks: list[str]) -> str:
        if not all((task, arm) in scores for task in tasks for arm in (first, second)):
            return ""
        return intervals.difference([(scores[task, first], scores[task, second]) for task in tasks])

    rows = [
        [" - ".join(pair), *(cell(*pair, tasks) for tasks in columns.values())] for pair in pairs
    ]
    return table(["Difference", *columns], *rows)


def mean_weight(run: Run) -> str:
    """Of CURE's alpha or MOBA's lambda. A baseline has neither."""
    weights = [
        row[key] for row in run.metrics() for key in ("alpha_mean", "rollout_lambda") if key in row
    ]
    return f"{fmean(weights):.2f}" if weights else ""


def lowest_late_score(run: Run) -> str:
    scores = [
        row["d4rl_normalized_score"] for row in run.metrics() if "d4rl_normalized_score" in row
    ]
    return f"{min(scores[-10:]):.1f}"


def each_seed(comparison: Comparison) -> str:
    figures: dict[str, Callable[[Run], str]] = {
        "Seed": lambda run: str(run.result["seed"]),
        "Precision": lambda run: run.result["precision"],
        "Final score": lambda run: f"{run.score:.1f}",
        "Lowest of the last ten evaluations": lowest_late_score,
        "Last mean Q": lambda run: f"{run.result['last_evaluation']['q_mean']:,.0f}",
        "Mean alpha or lambda over the run": mean_weight,
    }
    rows = []
    for (_, arm), runs in sorted(comparison.cells.items()):
        cells = ("; ".join(filter(None, map(figure, by_seed(runs)))) for figure in figures.values())
        rows.append([data_name(runs), arm, *cells])
    return table(["Data", "Arm", *figures], *rows)


def listed(sample: intervals.Sample) -> str:
    return "; ".join(f"{value:.1f}" for value in sample)


# For each file of measures that a record can hold: its heading, its rows, and how a cell shows the
# seeds.
MEASURES: dict[str, tuple[str, Figures, Callable[[intervals.Sample], str]]] = {
    "disagreement.json": ("u and alpha", DISAGREEMENT, intervals.mean),
    "falls.json": ("Ten steps before a fall, seed by seed", FALLS, listed),
    "penalties.json": ("The penalty and the model's true error", PENALTIES, intervals.mean),
}


def measures(comparison: Comparison, file: str) -> list[str]:
    """A heading and a table, or nothing if no arm has the file."""
    heading, figures, cell = MEASURES[file]
    columns = {
        f"{arm}, {data_name(runs)}": [
            json.loads((run.folder / file).read_text()) for run in by_seed(runs)
        ]
        for (_, arm), runs in sorted(comparison.cells.items())
        if len(runs) > 1 and (runs[0].folder / file).exists()
    }
    rows = [
        [label, *(cell([figure(probe) for probe in probes]) for probes in columns.values())]
        for label, figure in figures.items()
    ]
    return [f"### {heading}\n", table(["At the run's end", *columns], *rows)] if columns else []


def page(records: Path) -> str:
    parts = [
        "# The study's tables\n",
        "`study.py` writes this page from `records/`. [The front page](README.md) explains the "
        "arms and the measures.\n"
        "All data is stand-in data. A score is a mean ± standard deviation (number of seeds); "
        "other brackets are 95% "
        "intervals.\n",
    ]
    for grid, (title, pairs) in STUDIES.items():
        comparison = compare(read_runs([records / grid])[0], any_version=True)
        scores = [entry for entry in summary.summarize(comparison) if entry.kind == "run"]
        parts += [f"## {title}\n", tables.markdown(scores, comparison.notes).rstrip() + "\n"]
        parts += [differences(comparison, pairs), f"![Scores over training](figures/{grid}.png)\n"]
        parts += [
            "### Seed by seed\n",
            each_seed(comparison),
            f"![Mean Q over training](figures/{grid}_q.png)\n",
        ]
        parts += [part for file in MEASURES for part in measures(comparison, file)]
    return "\n".join(parts)


if __name__ == "__main__":
    (HERE / "tables.md").write_text(page(HERE / "records"), encoding="utf-8")
    print(f"Wrote {HERE / 'tables.md'}")
    default = str(HERE / "records/default")
    plot.main(["curves", default, f"--output={HERE}/figures/default.png"])
    for grid in STUDIES:
        for suffix, metric in ("", ""), ("_q", "q_mean"):
            options = [
                f"--metric={metric}",
                f"--output={HERE}/figures/{grid}{suffix}.png",
                "--any_script_version",
            ]
            plot.main(["curves", str(HERE / "records" / grid), *options])
