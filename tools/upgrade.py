"""Bring run folders and cached models from an earlier release up to date, in place.

    python tools/upgrade.py runs models

Run it from the folder where you train, so that it finds the runs' datasets. Name a model cache
together with the runs that used it. It can be stopped at any time, and run again.
"""

import argparse
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from support.common import new_parser, run_command, user_path
from support.runs import run_folders
from support.upgrades import format1, models


def attempt(path: Path, upgrade: Callable[[], str]) -> bool:
    try:
        print(f"{path}: {upgrade()}")
    except (Exception, SystemExit) as error:
        print(f"error: {path}: {str(error).removeprefix('error: ')}", file=sys.stderr)
        return False
    return True


def parse_args(argv: list[str] | None) -> argparse.Namespace:
    parser = new_parser(__doc__)
    add = parser.add_argument
    add("folders", nargs="+", type=user_path, help="runs, caches, or their parents")
    add("--dataset", nargs="+", type=user_path, default=[], help="data files that have moved")
    add("--any_script_version", action="store_true", help="also take the runs of a script's copy")
    args = parser.parse_args(argv)
    for folder in args.folders:
        if not folder.is_dir():
            parser.error(f"{folder} is not a folder")
    return args


def main(argv: list[str] | None = None) -> int:
    args = parse_args(argv)
    runs = sorted({run.resolve() for folder in args.folders for run in run_folders(folder)})
    entries = {path.resolve() for folder in args.folders for path in folder.rglob("dynamics-*.pt")}
    upgrade_run = partial(format1.upgrade_run, moved=args.dataset, copies=args.any_script_version)
    outcomes = [attempt(run, partial(upgrade_run, run)) for run in runs]
    names: dict[str, str] = {}
    beside = {path.parent.with_name("runs") for path in entries}
    users = {*runs, *(run for folder in beside for run in run_folders(folder))} if entries else []
    for folder in users:
        with suppress(OSError, ValueError, KeyError, SystemExit):  # a run that says too little
            names |= models.new_names(folder)
    outcomes += [attempt(x, partial(models.upgrade_model, x, names)) for x in sorted(entries)]
    if not outcomes:
        print("There are no runs or models in those folders.")
    return int(not all(outcomes))


if __name__ == "__main__":
    run_command(main)
