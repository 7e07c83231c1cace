"""Draw learning curves, or a paper's figures for one run.

    python tools/plot.py curves runs --output curves.png
    python tools/plot.py curves runs --metric alpha_mean --output alpha.pdf
    python tools/plot.py cure runs/<a CURE run> --output cure.png
    python tools/plot.py moba runs/<a MOBA run> --output moba.png

`cure` draws states by t-SNE, coloured by u and by alpha, and `moba` the penalty's terms in
rollouts. Both rebuild the run's networks with its script, and need its dataset.
"""

import argparse
import sys
from typing import TYPE_CHECKING

from support.common import blame, new_file, new_parser, positive, user_path
from support.comparison import compare, task_labels, task_of
from support.runs import read_run, read_runs

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def parse_args(argv: list[str] | None) -> argparse.Namespace:
    parser = new_parser(__doc__)
    kinds = parser.add_subparsers(dest="figure", required=True)
    curves, cure, moba = (
        kinds.add_parser(name, allow_abbrev=False) for name in ("curves", "cure", "moba")
    )
    curves.add_argument(
        "runs", nargs="+", type=user_path, help="run folders, or folders that hold them"
    )
    curves.add_argument(
        "--metric",
        default="",
        help="a key of metrics.jsonl (default: the score, or else the return)",
    )
    curves.add_argument(
        "--any_script_version", action="store_true", help="pool runs from before and after an edit"
    )
    cure.add_argument(
        "--states",
        type=positive,
        default=3000,
        help="how many to draw from the data (default: 3000)",
    )
    moba.add_argument(
        "--rollouts", type=positive, default=500, help="how many to average over (default: 500)"
    )
    for single in cure, moba:
        single.add_argument("run", type=user_path, help="a finished run's folder")
        single.add_argument(
            "--script", default="", help="the script that made it, if that is a copy of yours"
        )
        single.add_argument("--dataset", type=user_path, help="its data, if the file has moved")
        single.add_argument("--seed", type=int, default=0, help="seeds what is drawn (default: 0)")
    for kind in curves, cure, moba:
        kind.add_argument(
            "--output", type=user_path, required=True, help="the picture: .png, .pdf or .svg"
        )
    args = parser.parse_args(argv)
    if args.output.suffix not in (".png", ".pdf", ".svg"):
        parser.error("--output must end in .png, .pdf or .svg")
    if getattr(args, "states", 4) < 4:
        parser.error("--states must be at least 4")
    return args


def draw_curves(args: argparse.Namespace) -> "Figure":
    from support import figures

    runs, left_out = read_runs(args.runs)
    comparison = compare(runs, args.any_script_version)
    notes = [
        f"Left out: {folder}: {reason}"
        for folder, reason in (left_out | comparison.repeats).items()
    ]
    sys.stderr.writelines(f"{note}\n" for note in comparison.notes + notes)
    with blame("cannot draw the curves"):
        return figures.curves(comparison, args.metric)


def draw_run(args: argparse.Namespace) -> "Figure":
    from support import figures, probes  # PyTorch is slow to import, and curves do not need it

    with blame(f"run {args.run}"):
        run = read_run(args.run)
        if not run.settings.get("use_cure" if args.figure == "cure" else "penalty_context"):
            raise ValueError(
                f"this figure needs a run with {args.figure.upper()}, and that is "
                f"{run.name} without it"
            )
        rebuilt = probes.rebuild(run, args.script, args.dataset)
    task = task_labels([run])[task_of(run)]
    title = (
        f"{run.name} on {task}, seed {run.result['seed']}, after {run.result['steps']:,} updates"
    )
    if args.figure == "cure":
        return figures.cure(title, *probes.conservatism(rebuilt, args.states, args.seed), args.seed)
    return figures.moba(title, *probes.penalty_terms(rebuilt, args.rollouts, args.seed))


def main(argv: list[str] | None = None) -> None:
    args = parse_args(argv)
    with blame("cannot plot", extra="report"):
        import matplotlib as mpl
        from support.figures import STYLE

    with mpl.rc_context(STYLE):
        figure = draw_curves(args) if args.figure == "curves" else draw_run(args)
        with blame(f"cannot write {args.output}"), new_file(args.output) as partial:
            figure.savefig(partial)
    print(f"Wrote {args.output}")


if __name__ == "__main__":
    main()
