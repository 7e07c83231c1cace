"""Say which kept policy of some runs to deploy, if any, from logged data and with no simulator.

    python tools/rank.py runs/ --dataset plant.hdf5 --output ranking.csv

An estimate is the discounted sum of the rewards that the policy would earn from a typical state of
the data. It can know only what the data shows: docs/logs.md says how far to trust it.

A policy is a program: rank only runs that you trust.
"""

import argparse
import csv
import io
import math
import shlex
import sys
from contextlib import suppress
from dataclasses import astuple, dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import torch
from support import ranking
from support.behaviour import MOST_UNUSUAL, Behaviour
from support.common import (
    blame,
    inert,
    new_file,
    new_parser,
    positive,
    refuse_to_replace,
    run_command,
    user_path,
)
from support.opened import shipped_script
from support.policies import Exported
from support.rehearsal import Rehearsal
from support.runs import Run, kept_policies, read_runs
from torch import Tensor
from tqdm import tqdm

Key = tuple[str, int | None]  # a run and a step
THE_DATA: Key = "the data's own policy", None
CRITICS = 2
CLOSE = 0.03  # share by which two returns in the model differ by chance
MOST_ROWS = 200_000  # of the data; fewer where the policies' actions would take over 2 GB


@dataclass
class Row:
    run: str
    step: int | None
    estimate: float
    spread: float  # the standard deviation over its critics
    distance: float  # root mean square from the data's actions, where their range is 1
    unusual: float  # the share of states in which its action is unlike the data's
    trusted: bool
    gain: float  # over the data's own policy, by the critic that expects least
    model_return: float | None = None  # only where the model explains the data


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
) -> tuple[dict[Key, Exported], dict[Key, tuple[Tensor, Tensor]]]:
    """Each policy that fits the data, and its actions. The others are named."""
    policies: dict[Key, Exported] = {}
    found: dict[Key, tuple[Tensor, Tensor]] = {}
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
            policies[str(folder), step] = policy
        except Exception as error:  # one bad file must not cost the other policies their ranks
            tqdm.write(f"Left out: {path}: {error}", file=sys.stderr)
    if not found:
        sys.exit("error: no policy fits the data")
    return policies, found


def rank(data: Any, paths: dict[tuple[Path, int], Path], discount: float, steps: int) -> list[Row]:
    most_rows = min(MOST_ROWS, 500_000_000 // (len(paths) * data.actions.shape[1]))
    sample = ranking.draw_sample(data, most_rows)
    policies, found = gather_actions(paths, sample)
    behaviour = Behaviour(sample, min(steps, 2000))
    taken = sample.actions[sample.probes]
    unusual = {key: behaviour.unusual(own) for key, (own, _) in found.items()}
    logged = sample.scale_actions(data.actions.roll(-1, 0)[sample.rows])
    is_logged = ranking.is_followed(data)[sample.rows, None]
    found[THE_DATA] = taken, logged.where(is_logged, behaviour.draw(sample.next_states)).half()

    rows = []
    for trusted in True, False:  # apart, so that wild values do not disturb the others
        keys = [key for key, share in unusual.items() if (share <= MOST_UNUSUAL) == trusted]
        if not (keys or trusted):
            break
        keys.append(THE_DATA)
        now, then = (torch.stack([found[key][i] for key in keys], dim=1) for i in (0, 1))
        count = steps if trusted else math.ceil(steps / 4)
        fits = [ranking.estimate(sample, now, then, discount, count) for _ in range(CRITICS)]
        values = torch.stack(fits, dim=1)  # [policies, critics]
        for key, own in zip(keys if trusted else keys[:-1], values, strict=False):
            distance = float((found[key][0] - taken).square().mean().sqrt() / 2)
            numbers = float(own.mean()), float(own.std()), distance, unusual.get(key, 0.0)
            rows.append(Row(*key, *numbers, trusted, gain=float((own - values[-1]).min())))

    near = [row for row in rows if row.trusted]
    if len(near) > 1 and (rehearse := Rehearsal(sample, 2 * steps)).is_sound:
        for row in tqdm(near[:-1], "playing in the model", leave=False, mininterval=2):
            row.model_return = rehearse(policies[row.run, row.step])
        near[-1].model_return = rehearse.own
    near.sort(key=lambda row: -(row.estimate if row.model_return is None else row.model_return))
    rows = near + sorted((row for row in rows if not row.trusted), key=lambda row: row.unusual)
    best = choice(rows)
    return sorted(rows, key=lambda row: row is not best)


def choice(rows: list[Row]) -> Row | None:
    """The best that stays with the data, and that every estimate puts above the data's own policy.

    Close numbers differ by chance, and critics flatter a young policy. So among the close ones,
    the longest training wins.
    """
    own = next(row for row in rows if row.step is None).model_return
    better = [row for row in rows if row.trusted and row.gain > 0]
    if own is None:
        close = [row for row in better if row.gain >= max(x.gain for x in better) / 2]
        return max(close, key=lambda row: (row.step, row.gain), default=None)
    returns = [(x.model_return, x) for x in better if x.model_return is not None]
    top = max((value for value, _ in returns), default=own)
    close = [row for value, row in returns if value >= max(own, top - CLOSE * abs(top))]
    return max(close, key=lambda row: (row.step, row.model_return), default=None)


def verdict(rows: list[Row]) -> str:
    if best := choice(rows):
        command = ["python", "tools/export.py", best.run, "--step", str(best.step)]
        return (
            f"Verdict: deploy the policy of step {best.step:,} of {best.run}.\nIts estimate is "
            f"at least {best.gain:.3g} above that of the data's own policy. Export it with:\n"
            f"    {shlex.join(command)} --output policy.onnx"
        )
    if any(row.trusted and row.step for row in rows):
        return (
            "Verdict: deploy none. No policy is expected to do better than the data's own.\n"
            "Try a longer run of cure_td3_bc, or logs in which the actions vary more."
        )
    return (
        "Verdict: deploy none. Every policy leaves the data, so nothing vouches for it.\n"
        "Try cure_td3_bc with a shorter leash, such as --leash 1. If the log mixes habits, such as "
        "those of two crews, train on one, or add the column that tells them apart."
    )


def table(rows: list[Row]) -> str:
    lines = [f"{'estimate':>10} {'spread':>8} {'distance':>8} {'unusual':>7}"]
    has_models = any(row.model_return is not None for row in rows)
    lines[0] += f"{' model_return' if has_models else ''} {'step':>9}  run"
    for above, row in zip([rows[0], *rows], rows, strict=False):
        if above.trusted and not row.trusted:
            lines.append("These leave the data, so their estimates are guesses. The nearest first:")
        numbers = f"{row.estimate:10.4g} {row.spread:8.2g} {row.distance:8.3f} {row.unusual:7.0%}"
        if has_models:
            numbers += " " * 13 if row.model_return is None else f"{row.model_return:13.4g}"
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
    add(
        "--updates",
        type=positive,
        default=4000,
        help="of a critic, and half of the model's (default: 4000)",
    )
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
    refuse_to_replace(parser, args.output, unless="run,step,estimate")

    data = load_data(args)
    runs, left_out = read_runs(args.runs, partial(objection, columns=data.columns))
    sys.stderr.writelines(f"Left out: {folder}: {reason}\n" for folder, reason in left_out.items())
    paths = {(x.folder, step): y for x in runs for step, y in kept_policies(x.folder).items()}
    torch.manual_seed(args.seed)
    rows = rank(data, paths, args.discount, args.updates)
    try:
        if args.output:
            writer = csv.writer(text := io.StringIO())
            writer.writerow(column.name for column in fields(Row))
            writer.writerows(map(inert, astuple(row)) for row in rows)
            with blame(f"cannot write {args.output}"), new_file(args.output) as path:
                path.write_bytes(text.getvalue().encode())
    finally:  # the file comes first, since a reader such as `head` may leave
        print(f"{verdict(rows)}\n\n{table(rows)}", flush=True)


if __name__ == "__main__":
    run_command(main)
