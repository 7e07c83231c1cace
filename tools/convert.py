"""Turn a table of logs, a file of arrays or a Minari dataset into a file to train on.

    python tools/convert.py log.csv --observations level 'temp_*' --actions valve \\
        --reward profit --episode batch --output plant.hdf5
    python tools/convert.py mine.npz --output data/mine.hdf5
    python tools/convert.py mujoco/hopper/medium-v0 --output data/hopper.hdf5

A table is CSV, TSV or Parquet, with a row for each step. Arrays come in an .npz or HDF5 file, such
as NeoRL's and d3rlpy's, and need flags only where their names are unusual. A Minari dataset is its
folder, or the id of one that is already downloaded.
"""

import argparse
import json
import shlex
import zipfile
from dataclasses import dataclass, field
from pathlib import Path

import gymnasium as gym
import h5py
import numpy as np
from support.common import (
    add_output_options,
    blame,
    check_output,
    make_env,
    matching,
    new_hdf5,
    new_parser,
    positive,
    suggest,
)
from support.sources import minari_source

from offline_tasks import episodes, formats, recorded

# For each array of the result, or of its arrangement: the flag that names its source, and its help.
ROLES = {
    "observations": ("observations", "what was known before the action; * matches any text"),
    "actions": ("actions", "what was done"),
    "rewards": ("reward", "what that earned"),
    "terminals": ("terminal", "true where the episode truly ended, as in a failure"),
    "timeouts": ("timeout", "true where the episode was merely cut off"),
    "next_observations": ("next_observations", "if they are not simply the next row's"),
    "episode": ("episode", "the same in all rows of an episode"),
    "time": ("time", "numbers or dates; rows are sorted by it, and a gap ends an episode"),
}
SEVERAL = "observations", "actions", "next_observations"


@dataclass
class Found:
    arrays: formats.Arrays
    origin: str
    env_flags: list[str] = field(default_factory=list)
    columns: dict[str, list[str]] = field(default_factory=dict)  # of observations and actions


def patterns(args: argparse.Namespace) -> dict[str, list[str]]:
    return {role: given for role, (flag, _) in ROLES.items() if (given := getattr(args, flag))}


def choose(args: argparse.Namespace, names: list[str]) -> dict[str, list[str]]:
    """The names that each flag stands for. A * leaves out what another flag has named."""
    chosen: dict[str, list[str]] = {}
    for role, given in reversed(patterns(args).items()):
        taken = {name for found in chosen.values() for name in found}
        chosen[role] = []
        for pattern in given:
            found = [x for x in matching(pattern, names) if "*" not in pattern or x not in taken]
            if not found:
                hint = suggest(pattern, names) or "."
                raise ValueError(f"it has nothing named {pattern}{hint} It has: {', '.join(names)}")
            if len(found) > 1 and ("*" not in pattern or role not in SEVERAL):
                raise ValueError(f"{pattern} could be any of {', '.join(found)}")
            chosen[role] += [name for name in found if name not in chosen[role]]
    if both := set(chosen.get("observations", [])) & set(chosen.get("actions", [])):
        raise ValueError(f"{min(both)} cannot be both an observation and an action")
    return dict(reversed(chosen.items()))


def say_what_is_used(chosen: dict[str, list[str]], names: list[str]) -> None:
    for role, found in chosen.items():
        print(f"{role}: {', '.join(found)}")
    if unused := [x for x in names if x and not any(x in found for found in chosen.values())]:
        print(f"Not used: {', '.join(unused)}")


def into_episodes(source: formats.Arrays, rows: np.ndarray) -> formats.Arrays:
    """By `episode` and `time`, if it has them. An end is a time limit unless it is a terminal."""
    arrays = {key: array for key, array in source.items() if key in formats.ALIASES}
    if "episode" not in source and "time" not in source:
        return arrays
    order, ends, notes = episodes.arrange(rows, source.get("episode"), source.get("time"))
    for note in notes:
        print(f"note: {note}")
    arrays = {key: array[order] for key, array in arrays.items()}
    return arrays | {"timeouts": (ends | arrays.get("timeouts", False)) & ~arrays["terminals"]}


def read_table(path: Path, args: argparse.Namespace) -> Found:
    with blame(f"cannot read {path}", extra="logs"):
        from support.sources.sheets import Sheet

    sheet = Sheet(path, [x for given in patterns(args).values() for x in given], args.encoding)
    chosen = choose(args, sheet.names)
    if not {"observations", "actions", "rewards"} <= chosen.keys():
        has = ", ".join(sheet.names)
        raise ValueError(f"a table needs --observations, --actions and --reward. It has: {has}")
    say_what_is_used(chosen, sheet.names)
    numeric = [role for role in chosen if role in (*SEVERAL, "rewards")]
    sheet.choose_decimal([name for role in numeric for name in chosen[role]], args.decimal)
    source = {role: np.column_stack([*map(sheet.numbers, chosen[role])]) for role in numeric}
    for role in chosen.keys() & {"terminals", "timeouts"}:
        source[role] = sheet.flags(chosen[role][0])
    source = formats.from_transitions({"timeouts": np.zeros(len(sheet.rows))} | source)
    if "episode" in chosen:
        source["episode"] = sheet.labels(chosen["episode"][0])
    if "time" in chosen:
        source["time"] = sheet.times(chosen["time"][0], args.time_format)
    arrays = into_episodes(source, sheet.rows)
    arrays["timeouts"][-1] = not arrays["terminals"][-1]
    columns = {role: chosen[role] for role in ("observations", "actions")}
    return Found(arrays, f"the table {path.name}", columns=columns)


def step_limit(args: argparse.Namespace) -> int | None:
    if args.env and not args.step_limit:
        return getattr(make_env(args.env, args.env_package).spec, "max_episode_steps", None)
    return args.step_limit


def settle_done(arrays: formats.Arrays, name: str, args: argparse.Namespace) -> formats.Arrays:
    """`terminals` holds a flag that may be true at time limits too."""
    done, cuts = arrays["terminals"], arrays.get("timeouts", np.zeros(len(arrays["rewards"]), bool))
    ends = np.flatnonzero(done | cuts)
    lengths = np.diff(ends, prepend=-1)
    limit = args.step_limit if args.done else step_limit(args)
    at_limit = np.zeros(len(done), bool)
    if limit:
        at_limit[ends[lengths >= limit]] = True
    elif args.done == "timeout":
        at_limit = done
    elif not args.done and done.any() and not cuts[:-1].any():
        longest = f"{(lengths == lengths.max()).sum():,} of {len(ends):,} episodes"
        raise ValueError(
            f"{name} may mark true endings, time limits or both: {longest} have the greatest "
            f"length, {lengths.max():,}. Pass --done terminal, --done timeout or --step_limit N"
        )
    return arrays | {"terminals": done & ~at_limit, "timeouts": cuts | at_limit}


def read_arrays(path: Path, args: argparse.Namespace) -> Found:
    with formats.open_arrays(path) as file:
        names = formats.array_names(file)
        if {"columns", "num_episodes"} <= set(names):
            return Found(formats.from_d3rlpy2(file), f"the d3rlpy file {path.name}")
        is_neorl = {"next_obs", "index"} <= set(names)
        task = make_env(args.env, args.env_package).unwrapped if args.env and is_neorl else None
        chosen = formats.usual_names(names) | choose(args, names)
        own = ["index"] if is_neorl else ["episode_terminals", "discrete_action"]
        own = [name for name in own if name in names]
        say_what_is_used(chosen | ({"the format's own": own} if own else {}), names)
        source = {name: formats.read_array(file, name) for name in own}
        source |= formats.gather(file, chosen)
    origin = f"{'NeoRL file' if is_neorl else 'transitions in'} {path.name}"
    if (bounds := getattr(task, "healthy_bounds", None)) is not None:
        return Found(formats.from_neorl(source, bounds), origin)
    if source.get("discrete_action"):
        raise ValueError("its actions are discrete, and these methods' are continuous")

    arrays = formats.from_transitions(source)
    rows = np.arange(len(arrays["rewards"]))
    is_done = not args.terminal and chosen.get("terminals", [""])[0].lower().startswith("done")
    if is_done and "timeouts" in arrays:
        arrays["terminals"] &= ~arrays["timeouts"]
    if is_neorl or "episode_terminals" in source:
        ends = formats.neorl_ends(source) if is_neorl else source["episode_terminals"].ravel() != 0
        arrays["timeouts"] = ends & ~arrays["terminals"]
    arrays = into_episodes(source | arrays, rows)
    if is_done and "timeouts" not in chosen:
        arrays = settle_done(arrays, chosen["terminals"][0], args)
    elif not (args.done or arrays.keys() & {"timeouts", "next_observations"}):
        if not (limit := step_limit(args)):
            print("note: without --step_limit or --env, only the terminals end episodes")
        arrays["timeouts"] = episodes.timeouts_at(limit, arrays["terminals"])
    elif args.done or args.step_limit:
        raise ValueError("--done and --step_limit are for a file that does not mark its timeouts")
    return Found(arrays, origin)


def read_minari(source: str) -> Found:
    with blame(f"{source} is no file, and cannot be read as a Minari dataset", extra="minari"):
        dataset = minari_source.load(source)
    found = Found(minari_source.arrays(dataset), f"Minari dataset {dataset.id}")
    if isinstance(dataset.observation_space, gym.spaces.Dict):
        found.columns = {"observations": recorded.entry_names(dataset.observation_space)}
    try:
        found.env_flags = minari_source.env_flags(dataset, found.arrays)
    except Exception as error:  # another package's, so of any kind
        print(f"note: its environment cannot be rebuilt, so runs will have no score: {error}")
    return found


def read(path: Path, args: argparse.Namespace) -> Found:
    is_arrays = path.suffix.lower() in (".npz", ".h5", ".hdf5") or h5py.is_hdf5(path)
    is_table = not is_arrays and (path.is_file() or bool(path.suffix))
    idle = [] if is_arrays else ["done", "step_limit"]
    idle += [] if is_table else ["decimal", "time_format"]
    idle += [] if is_table or is_arrays else [flag for flag, _ in ROLES.values()]
    for flag in idle:
        if getattr(args, flag):
            raise ValueError(f"--{flag} has no effect on this kind of source")
    if is_table and zipfile.is_zipfile(path):
        raise ValueError("it is a workbook or an archive. Save its table as CSV UTF-8")
    if is_table or is_arrays:
        return read_table(path, args) if is_table else read_arrays(path, args)
    return read_minari(args.source)


def summary(arrays: formats.Arrays) -> str:
    actions, rewards, timeouts = arrays["actions"], arrays["rewards"], arrays.get("timeouts")
    cuts = "no timeouts recorded" if timeouts is None else f"{timeouts.sum():,} timeouts"
    following = "with" if "next_observations" in arrays else "without"
    lines = [
        f"{len(rewards):,} rows, {arrays['terminals'].sum():,} terminals, {cuts}",
        f"observations of size {arrays['observations'].shape[1]}, {following} next states",
        f"actions of size {actions.shape[1]}, from {actions.min():.3g} to {actions.max():.3g}",
        f"rewards from {rewards.min():.3g} to {rewards.max():.3g}",
    ]
    if timeouts is not None and len(ends := np.flatnonzero(arrays["terminals"] | timeouts)):
        mean = rewards[: ends[-1] + 1].sum(dtype=float) / len(ends)
        lines.append(f"{len(ends):,} episodes, mean return {mean:.1f}")
    return "".join(f"\n  {line}" for line in lines)


def main(argv: list[str] | None = None) -> None:
    parser = new_parser(__doc__)
    add = parser.add_argument
    add("source", help="a table, an .npz or HDF5 file, or a Minari dataset's folder or id")
    for role, (flag, meaning) in ROLES.items():
        add(f"--{flag}", nargs="+" if role in SEVERAL else 1, metavar="NAME", help=meaning)
    add("--time_format", default="", help="of dates that do not begin with the year: '%%d/%%m/%%Y'")
    add("--decimal", choices=[".", ","], default="", help="the decimal mark, if it is in doubt")
    add("--encoding", default="utf-8-sig", help="of a table that is not UTF-8, such as cp1252")
    add("--done", choices=["terminal", "timeout"], help="what every `done` of an array file means")
    add("--step_limit", type=positive, help="or: an episode of this many steps has timed out")
    add("--env", default="", help="the task, whose bounds or step limit tell what a `done` means")
    add("--env_package", default="offline_tasks", help="module that registers the env")
    add_output_options(parser)
    args = parser.parse_args(argv)
    output, path = check_output(parser, args), Path(args.source).expanduser()
    if output.resolve().is_relative_to(path.resolve()):
        parser.error("--output must lie outside the source")

    with blame(f"cannot convert {args.source}"):
        found = read(path, args)
    print(f"Found {found.origin}:{summary(found.arrays)}")
    metadata = {"metadata/origin": f"converted from {found.origin}"}
    metadata |= {"metadata/columns": json.dumps(found.columns)} if found.columns else {}
    with blame(f"cannot write {output}"), new_hdf5(output, args.overwrite) as file:
        file.update(found.arrays | metadata)
    if args.env:
        found.env_flags = ["--env", args.env]
        found.env_flags += ["--env_package", args.env_package] * (
            args.env_package != "offline_tasks"
        )
    print(f"Wrote {output}. Train with: {shlex.join(['--dataset', str(output), *found.env_flags])}")


if __name__ == "__main__":
    main()
