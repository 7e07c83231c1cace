"""Turn tables of logs, a file of arrays or a Minari dataset into a file to train on.

    python tools/convert.py log.csv --observations level 'temp_*' --actions valve \\
        --reward profit --episode batch --output plant.hdf5
    python tools/convert.py mine.npz --output data/mine.hdf5
    python tools/convert.py data/mine.hdf5 --share 0.1 --best --output data/best.hdf5
    python tools/convert.py mujoco/hopper/medium-v0 --output data/hopper.hdf5

A table is CSV, TSV or Parquet, with a row for each step. Arrays come in an .npz or HDF5 file, such
as NeoRL's and d3rlpy's, and need flags only where their names are unusual. A Minari dataset is its
folder, or the id of one that is already downloaded. Where a file can be read in two ways, the tool
stops and names the flag that decides.
"""

import argparse
import shlex
import sys
import zipfile
from pathlib import Path

import h5py
from support.common import (
    add_output_options,
    blame,
    check_output,
    make_env,
    new_parser,
    positive,
    run_command,
    user_path,
)
from support.sources import array_source, minari_source
from support.sources.roles import ROLES, SEVERAL
from support.sources.steps import Steps

FOR_TABLES = {"decimal", "time_format", "time_zone", "history", "skip_bad_rows"}
FOR_ARRAYS = {"step_limit", "start", "discount", "ignore"}
FOR_BOTH = {"done", "recurring", "max_gap", "outliers", "reset_steps"}
FOR_BOTH |= {flag for flag, _ in ROLES.values()} - FOR_ARRAYS
NEEDS = {"time_format": "time", "time_zone": "time", "max_gap": "time"}
NEEDS |= {"best": "share", "seed": "share"}


def read(paths: list[Path], args: argparse.Namespace) -> Steps:
    path = paths[0]
    is_arrays = any(x.suffix.lower() in (".npz", ".h5", ".hdf5") or h5py.is_hdf5(x) for x in paths)
    is_table = not is_arrays and (path.is_file() or bool(path.suffix))
    own = FOR_BOTH | (FOR_TABLES if is_table else FOR_ARRAYS) if is_table or is_arrays else set()
    for flag in sorted((FOR_BOTH | FOR_TABLES | FOR_ARRAYS) - own):
        if getattr(args, flag):
            raise ValueError(f"--{flag} has no effect on this kind of source")
    if is_table:
        if any(map(zipfile.is_zipfile, paths)):
            raise ValueError("it is a workbook or an archive. Save its table as CSV UTF-8")
        with blame(f"cannot read {path}", extra="logs"):
            from support.sources import table_source
        return table_source.read(paths, args)
    if paths[1:]:
        raise ValueError("only tables can be joined; docs/tasks.md has a function for other files")
    if is_arrays:
        return array_source.read(path, args, args.env and make_env(args.env, args.env_package))
    return minari_source.read(str(path))


def parse_args(argv: list[str] | None) -> argparse.Namespace:
    parser = new_parser(__doc__)
    add = parser.add_argument
    add("sources", nargs="+", type=user_path, help="tables, a file of arrays, or a Minari dataset")
    for role, (flag, meaning) in ROLES.items():
        add(f"--{flag}", nargs="+" if role in SEVERAL else 1, metavar="NAME", help=meaning)
    add("--history", type=positive, help="add this many earlier readings and actions to each row")
    add("--skip_bad_rows", action="store_true", help="end the episode at a bad cell, and go on")
    add("--share", type=float, help="of the episodes to keep, such as 0.1")
    add("--best", action="store_true", help="keep those that return most, not a random share")
    add("--seed", type=int, default=0, help="of a random share (default: 0)")
    add("--env", default="", help="the task, whose bounds or step limit tell what an end means")
    add("--env_package", default="offline_tasks", help="module that registers the env")
    add_output_options(parser)
    add = parser.add_argument_group("answers, for when the tool asks").add_argument
    add("--encoding", default="utf-8-sig", help="of a table that is not UTF-8, such as cp1252")
    add("--decimal", choices=[".", ","], default="", help="the decimal mark")
    add("--time_format", default="", help="of dates that do not begin with the year: '%%d/%%m/%%Y'")
    add("--time_zone", default="", help="of local times, such as Europe/Berlin")
    add("--max_gap", type=float, help="the longest pause in an episode; for dates, in seconds")
    add("--recurring", choices=["same", "new"], help="what an episode's label that comes back is")
    add("--done", choices=["terminal", "timeout"], help="what an episode's end means")
    add("--step_limit", type=positive, help="or: an episode of this many steps has timed out")
    add("--outliers", choices=["drop", "keep"], help="rows with a value far from all others")
    add("--reset_steps", choices=["drop", "keep"], help="the row that follows each episode")
    words = list(sys.argv[1:] if argv is None else argv)
    if "--reward" in words[:-1]:  # as a word of its own, `-cost` would be taken for a flag
        at = words.index("--reward")
        words[at : at + 2] = [f"--reward={words[at + 1]}"]
    args = parser.parse_args(words)
    args.output = check_output(parser, args)
    if any(args.output.resolve().is_relative_to(path.resolve()) for path in args.sources):
        parser.error("--output must lie outside the source")
    if len({path.resolve() for path in args.sources}) < len(args.sources):
        parser.error("a source is named twice")
    for flag, other in NEEDS.items():
        if getattr(args, flag) and not getattr(args, other):
            parser.error(f"--{flag} has no effect without --{other}")
    if args.share is not None and not 0 < args.share <= 1:
        parser.error("--share must be above 0 and at most 1")
    if args.max_gap is not None and not args.max_gap > 0:
        parser.error("--max_gap must be above 0")
    if (args.history or 0) > 100:
        parser.error("--history must be at most 100")
    return args


def main(argv: list[str] | None = None) -> None:
    args = parse_args(argv)
    with blame(f"cannot convert {'the sources' if args.sources[1:] else args.sources[0]}"):
        steps = read(args.sources, args)
        steps.check(ends_are_settled=bool(args.done))
        if args.share:
            steps.keep_share(args.share, args.best, args.seed)
    with blame(f"cannot write {args.output}"):
        steps.write(args.output, args.overwrite)
    flags = ["--env", args.env] if args.env else steps.env_flags
    if args.env and args.env_package != "offline_tasks":
        flags += ["--env_package", args.env_package]
    print(f"Found {steps.origin}.\n{steps.summary()}")
    print(f"Wrote {args.output}. Train with: {shlex.join(['--dataset', str(args.output), *flags])}")


if __name__ == "__main__":
    run_command(main)
