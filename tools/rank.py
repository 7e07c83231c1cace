"""Rank the kept policies of some runs with no simulator, by fitted Q evaluation on logged data.

    python tools/rank.py runs/ --dataset plant.hdf5 --output ranking.csv

An estimate is the discounted sum of the rewards that the policy would earn from a typical state of
the data. It can know only what the data shows: docs/logs.md says how far to trust it.

A policy is a program: rank only runs that you trust.
"""

import argparse
import csv
import sys
from contextlib import suppress
from dataclasses import astuple, dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import torch
from support import ranking
from support.common import blame, inert, new_file, new_parser, positive, run_command, user_path
from support.opened import shipped_script
from support.policies import Exported
from support.runs import Run, kept_policies, read_runs
from torch import Tensor
from tqdm import tqdm

THE_DATA = "the data's own policy"
MOST_ROWS = 200_000  # of the data; fewer where the policies' actions would take over 2 GB
UNUSUAL = 3.0  # standard deviations of the data's actions in that state
MOST_UNUSUAL = 0.05  # share of the states, beyond which an estimate is not trusted


@dataclass
class Row:
    run: str
    step: int | None
    estimate: float
    spread: float  # the standard deviation over its critics
    distance: float  # root mean square from the data's actions, where their range is 1
    unusual: float  # the share of states in which its action is unlike the data's
    trusted: bool


def load_data(args: argparse.Namespace) -> Any:
    script = shipped_script("td3_bc")
    config = script.Config(env=args.env, dataset=str(args.dataset or ""), device=args.device)
    config = replace(config, env_package=args.env_package, threads=args.threads)
    if not args.env:  # with a bound given, whole numbers are no objection
        with suppress(Exception), h5py.File(args.dataset, locking=False) as file:
            config.action_low = list(file["actions"][:].astype("float32").min(0).ravel())
    return script.load_data(config)


def objection(run: Run, columns: str) -> str:
    if columns and (own := run.result.get("columns")) and own != columns:
        return f"it was trained on other columns, or on another order of them: {own}"
    return "" if kept_policies(run.folder) else "it has kept no policy"


@torch.no_grad()
def gather_actions(
    paths: dict[tuple[Path, int], Path], sample: ranking.Sample
) -> dict[tuple[str, int | None], tuple[Tensor, Tensor]]:
    """Those of each policy that fits the data. The others are named."""
    found: dict[tuple[str, int | None], tuple[Tensor, Tensor]] = {}
    sizes = sample.states.shape[1], sample.actions.shape[1]
    bar = tqdm(paths.items(), "running the policies", leave=False, mininterval=2)
    for (folder, step), path in bar:
        try:
            policy = Exported(path.read_bytes())
            if (own := (policy.observation_size, len(policy.scaler("action")[0]))) != sizes:
                raise ValueError(f"its observation and action sizes are {own}, the data's {sizes}")
            now, then = ranking.policy_actions(policy, sample)
            if not then.isfinite().all():
                raise ValueError("its actions are not finite")
            found[str(folder), step] = now, then.clamp(-100, 100).half()
        except Exception as error:  # one bad file must not cost the other policies their ranks
            tqdm.write(f"Left out: {path}: {error}", file=sys.stderr)
    if not found:
        sys.exit("error: no policy fits the data")
    return found


def rank(data: Any, paths: dict[tuple[Path, int], Path], discount: float, steps: int) -> list[Row]:
    most_rows = min(MOST_ROWS, 500_000_000 // (len(paths) * data.actions.shape[1]))
    sample = ranking.draw_sample(data, most_rows)
    found = gather_actions(paths, sample)
    behaviour = ranking.fit_behaviour(sample, min(steps, 2000))
    mean, sd = behaviour(sample.next_states)  # for the rows whose next action was not logged
    logged = sample.scale_actions(data.actions.roll(-1, 0)[sample.rows])
    drawn = (mean + sd * torch.randn_like(sd)).clamp(-1, 1)
    taken = sample.actions[sample.probes]
    found[THE_DATA, None] = (
        taken,
        logged.where(ranking.is_followed(data)[sample.rows, None], drawn).half(),
    )

    actions, next_actions = (
        torch.stack(parts, dim=1) for parts in zip(*found.values(), strict=True)
    )
    values = ranking.estimate(sample, actions, next_actions, discount, steps)
    mean, sd = behaviour(sample.states[sample.probes])
    rows = []
    for (run, step), own, estimates in zip(found, actions.unbind(1), values, strict=True):
        deviations = ((own - mean) / sd).square().mean(1).sqrt()
        unusual = float((deviations > UNUSUAL).float().mean())
        distance = float((own - taken).square().mean().sqrt() / 2)
        estimate, spread = float(estimates.mean()), float(estimates.std())
        trusted = step is None or unusual <= MOST_UNUSUAL
        rows.append(Row(run, step, estimate, spread, distance, unusual, trusted))
    return sorted(rows, key=lambda row: (0, -row.estimate) if row.trusted else (1, row.unusual))


def table(rows: list[Row]) -> str:
    lines = [f"{'estimate':>10} {'spread':>8} {'distance':>8} {'unusual':>7} {'step':>9}  run"]
    for above, row in zip([rows[0], *rows], rows, strict=False):
        if above.trusted and not row.trusted:
            lines.append("These leave the data, so their estimates are guesses. The nearest first:")
        numbers = f"{row.estimate:10.4g} {row.spread:8.2g} {row.distance:8.3f} {row.unusual:7.0%}"
        lines.append(f"{numbers} {row.step or '':>9}  {row.run}")
    return "\n".join(lines)


def main(argv: list[str] | None = None) -> None:
    parser = new_parser(__doc__)
    add = parser.add_argument
    add("runs", nargs="+", type=user_path, help="run folders, or folders that hold them")
    add("--dataset", type=user_path, help="the HDF5 file on which to judge them")
    add("--env", default="", help="or a task, for its own data; it is never played")
    add("--env_package", default="offline_tasks", help="module that registers the env")
    add("--output", type=user_path, help="also write the ranking to this CSV file")
    add("--discount", type=float, default=0.99, help="of later rewards (default: 0.99)")
    add("--updates", type=positive, default=8000, help="of the critics (default: 8000)")
    add("--seed", type=int, default=0, help="seeds the critics and their batches (default: 0)")
    add("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    add("--threads", type=positive, default=1, help="CPU threads (default: 1)")
    args = parser.parse_args(argv)
    if not (args.dataset or args.env):
        parser.error("pass --dataset")
    if not 0 <= args.discount < 1:
        parser.error("--discount must be at least 0 and below 1")
    if args.output and args.output.suffix != ".csv":
        parser.error("--output must end in .csv")

    data = load_data(args)
    runs, left_out = read_runs(args.runs, partial(objection, columns=data.columns))
    sys.stderr.writelines(f"Left out: {folder}: {reason}\n" for folder, reason in left_out.items())
    paths = {(x.folder, step): y for x in runs for step, y in kept_policies(x.folder).items()}
    torch.manual_seed(args.seed)
    rows = rank(data, paths, args.discount, args.updates)
    print(table(rows))
    if args.output:
        with blame(f"cannot write {args.output}"), new_file(args.output) as path:
            with path.open("w", newline="", encoding="utf-8") as file:
                writer = csv.writer(file)
                writer.writerow(column.name for column in fields(Row))
                writer.writerows(map(inert, astuple(row)) for row in rows)
            print(f"Wrote {args.output}")


if __name__ == "__main__":
    run_command(main)
