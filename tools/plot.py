"""Draw learning curves, the score against a swept setting, or a paper's figures for one run.

    python tools/plot.py curves runs --output curves.png
    python tools/plot.py curves runs --metric score q_mean --seeds --log q_mean --output q.pdf
    python tools/plot.py sweep runs --setting alpha --output alpha.png
    python tools/plot.py cure runs/<a CURE run> --output cure.png
    python tools/plot.py moba runs/<a MOBA run> --output moba.png

`cure` draws states by t-SNE, coloured by u and by alpha, and `moba` the penalty's terms in
rollouts. Both need the run's dataset, and run its copy of its script: use only runs that you trust.
"""

import argparse
import sys
from typing import TYPE_CHECKING

from support.common import blame, new_file, new_parser, positive, user_path
from support.runs import read_runs
from support.tables import scores
from support.tables.comparison import compare, task_labels, task_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def parse_args(argv: list[str] | None) -> argparse.Namespace:
    parser = new_parser(__doc__)
    kinds = parser.add_subparsers(dest="figure", required=True)
    names = "curves", "sweep", "cure", "moba"
    curves, sweep, cure, moba = (kinds.add_parser(name, allow_abbrev=False) for name in names)
    add = curves.add_argument
    add("--metric", nargs="+", default=[], help="`score` (the default) or keys of metrics.jsonl")
    add("--seeds", action="store_true", help="a line for each seed, and no band")
    add("--smooth", type=positive, default=1, help="points in a trailing mean")
    add("--log", nargs="*", metavar="METRIC", help="a log axis, for these or for all")
    sweep.add_argument("--setting", required=True, help="the one along the horizontal axis")
    scores.add_options(sweep)
    cure.add_argument("--states", type=positive, default=3000, help="to draw (default: 3000)")
    moba.add_argument("--rollouts", type=positive, default=500, help="to average (default: 500)")
    for add in curves.add_argument, sweep.add_argument:
        add("runs", nargs="+", type=user_path, help="run folders, or folders that hold them")
        add("--any_script_version", action="store_true", help="pool runs across edits of a script")
    for add in cure.add_argument, moba.add_argument:
        add("run", type=user_path, help="a run's folder")
        add("--script", default="", help="another script than the run's own copy")
        add("--dataset", type=user_path, help="its data, if the file has moved")
        add("--seed", type=int, default=0, help="seeds what is drawn (default: 0)")
    for kind in curves, sweep, cure, moba:
        kind.add_argument("--output", type=user_path, required=True, help="a .png, .pdf or .svg")
    args = parser.parse_args(argv)
    if args.output.suffix not in (".png", ".pdf", ".svg"):
        parser.error("--output must end in .png, .pdf or .svg")
    if getattr(args, "states", 4) < 4:
        parser.error("--states must be at least 4")
    return args


def draw_curves(args: argparse.Namespace) -> "Figure":
    from support.figures.curves import Look, curves

    runs, left_out = read_runs(args.runs)
    comparison = compare(runs, args.any_script_version)
    notes = [
        f"Left out: {folder}: {reason}"
        for folder, reason in (left_out | comparison.repeats).items()
    ]
    notes += [
        f"{run.folder} is {run.status}." for run in runs if run.status in ("running", "stopped")
    ]
    sys.stderr.writelines(f"{note}\n" for note in comparison.notes + notes)
    evaluated = any(run.result["final_return"] is not None or run.normalized for run in runs)
    metrics = [*filter(None, args.metric)] or ["score" if evaluated else "q_mean"]
    logarithmic = () if args.log is None else tuple(args.log or metrics)
    with blame("cannot draw the curves"):
        if not set(logarithmic) <= set(metrics):
            raise ValueError(f"--log must name some of {', '.join(metrics)}")
        return curves(comparison, metrics, Look(args.seeds, args.smooth, logarithmic))


def draw_sweep(args: argparse.Namespace) -> "Figure":
    from support.figures.settings import against

    comparison = scores.read_scores(args)
    sys.stderr.writelines(f"{note}\n" for note in comparison.notes)
    with blame("cannot draw the sweep"):
        return against(comparison, args.setting)


def draw_run(args: argparse.Namespace) -> "Figure":
    from support import opened  # PyTorch is slow to import, and curves do not need it
    from support.figures import papers

    with blame(f"run {args.run}"):
        found = opened.OpenRun(args.run, args.script, args.dataset)
        run = found.run
        if not run.settings.get("use_cure" if args.figure == "cure" else "penalty_context"):
            method = args.figure.upper()
            raise ValueError(f"this figure needs a run with {method}, and {run.name} has none")
        task = task_labels([run])[task_of(run)]
        title = f"{run.name} on {task}, seed {run.result['seed']}, after {found.step:,} updates"
        if args.figure == "cure":
            measured = papers.conservatism(found, args.states, args.seed)
            return papers.cure(title, *measured, args.seed)
        return papers.moba(title, *papers.penalty_terms(found, args.rollouts, args.seed))


def main(argv: list[str] | None = None) -> None:
    args = parse_args(argv)
    with blame("cannot plot", extra="report"):
        import matplotlib as mpl
        from support.figures.curves import STYLE

    with mpl.rc_context(STYLE):
        figure = {"curves": draw_curves, "sweep": draw_sweep}.get(args.figure, draw_run)(args)
        with blame(f"cannot write {args.output}"), new_file(args.output) as partial:
            figure.savefig(partial)
    print(f"Wrote {args.output}")


if __name__ == "__main__":
    main()
