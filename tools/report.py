"""Turn run folders into a table of final scores: a row for each task, and a column for each method.

    python tools/report.py runs --baseline td3_bc
    python tools/report.py runs --output table.md table.csv table.tex

Runs share a cell only if they differ in nothing but the seed. A seed that diverged counts at its
last score, and marks its cell. Runs that are unfinished or damaged are listed, and left out.
"""

import sys

from support.common import blame, new_file, new_parser, refuse_to_replace, run_command, user_path
from support.shipped import ROOT
from support.tables import scores

SUFFIXES = {".md": "markdown", ".csv": "csv", ".tex": "latex"}


def main(argv: list[str] | None = None) -> None:
    parser = new_parser(__doc__)
    add = parser.add_argument
    add("runs", nargs="+", type=user_path, help="run folders, or folders that hold them")
    add("--baseline", default="", help="the column against which Welch's test compares the others")
    add("--format", choices=SUFFIXES.values(), default="markdown", help="of what is printed")
    add("--output", nargs="+", type=user_path, default=[], help="files to write: .md, .csv or .tex")
    ours = ROOT / "benchmark_results/published.csv"
    add("--published", type=user_path, default=ours, help="a CSV of published scores, if not ours")
    scores.add_options(parser)
    add("--any_script_version", action="store_true", help="pool runs from before and after an edit")
    args = parser.parse_args(argv)
    for path in args.output:
        if path.suffix not in SUFFIXES:
            parser.error(f"--output {path} must end in .md, .csv or .tex")
        if path.resolve() == args.published.resolve():
            parser.error(f"--output {path} would replace the published scores")
        refuse_to_replace(parser, path, unless=r'\| Task \||"kind","task"|% Needs')
    with blame("cannot make a report", extra="report"):
        from support.tables import formats, summary

    comparison = scores.read_scores(args)
    if args.baseline and args.baseline not in comparison.methods:
        sys.exit(
            "error: --baseline must be one of the columns: "
            f"{', '.join(map(repr, comparison.methods))}"
        )
    with blame(f"published scores {args.published}"):
        published = summary.published(comparison, args.published)
    entries = summary.summarize(comparison, args.baseline) + published

    notes = ["A cell is the mean ± standard deviation over seeds, with their number."]
    if any(entry.diverged for entry in entries):
        notes.append("A seed that diverged counts at its last evaluation.")
    if any(entry.kind == "iqm" for entry in entries):
        notes.append(
            "IQM is the interquartile mean of a column's runs, with a 95% stratified "
            "bootstrap interval where each task has three seeds."
        )
    if any(entry.unit == "return" for entry in entries):
        notes.append("Returns are not part of a total or an IQM; --reference makes scores of them.")
    if args.baseline:
        notes.append(
            f"p is from Welch's two-sided test against {args.baseline}, not corrected "
            "for multiple tests."
        )
    notes += comparison.notes + sorted(
        {f"Published, for {entry.method}: {entry.source}." for entry in published}
    )

    writers = {"markdown": formats.markdown, "csv": formats.as_csv, "latex": formats.latex}
    for path in args.output:
        with blame(f"cannot write {path}"), new_file(path) as partial:
            partial.write_text(writers[SUFFIXES[path.suffix]](entries, notes), encoding="utf-8")
    print(writers[args.format](entries, notes), end="")
    if args.format == "csv":
        print(*notes, sep="\n", file=sys.stderr)


if __name__ == "__main__":
    sys.stdout.reconfigure(encoding="utf-8", errors="replace")  # type: ignore[union-attr]
    run_command(main)
