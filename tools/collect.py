"""Record a dataset in D4RL's HDF5 layout by rolling out policies in a Gymnasium environment.

    python tools/collect.py --env InvertedPendulum-v5 --policy random --steps 20000 \\
        --output data/inverted.hdf5

A policy is the word `random`, a run's policy.pt2, or an .npz snapshot in the DOPE layout, whose
actions are sampled. Several policies get equal shares of the rows. Loading a policy.pt2 can run
code: load only files that you trust.
"""

import argparse
import hashlib
import json
import sys
from importlib.metadata import version
from pathlib import Path

import gymnasium as gym
import numpy as np
from support.common import (
    add_env_options,
    add_output_options,
    blame,
    check_output,
    make_env,
    new_hdf5,
    new_parser,
    run_command,
)
from support.policies import Policy, load_policy
from tqdm import tqdm


def record(
    env: gym.Env, policies: list[Policy], steps: int, noise: float, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    space = env.action_space
    assert isinstance(space, gym.spaces.Box)
    low = space.low.ravel()
    high = space.high.ravel()
    observation_size = gym.spaces.flatdim(env.observation_space)
    data: dict[str, np.ndarray] = {
        "observations": np.zeros((steps, observation_size), np.float32),
        "actions": np.zeros((steps, low.size), np.float32),
        "rewards": np.zeros(steps, np.float32),
        "next_observations": np.zeros((steps, observation_size), np.float32),
        "terminals": np.zeros(steps, bool),
        "timeouts": np.zeros(steps, bool),
    }
    turns = np.arange(steps) * len(policies) // steps  # which policy acts in each row
    ended = True
    for row in tqdm(range(steps), unit="step", mininterval=0.5 if sys.stderr.isatty() else 30):
        if ended:
            observation, memory = env.reset(seed=int(rng.integers(2**31)))[0], None
        data["observations"][row] = observation.ravel()
        action, memory = policies[turns[row]](data["observations"][row], memory)
        data["actions"][row] = np.clip(
            rng.normal(action.ravel(), noise) if noise else action.ravel(), low, high
        )
        observation, reward, terminated, truncated, _ = env.step(
            data["actions"][row].reshape(space.shape).copy()
        )
        handover = row + 1 < steps and turns[row + 1] != turns[row]  # no episode has two policies
        ended = terminated or truncated or handover
        data["rewards"][row], data["next_observations"][row] = reward, observation.ravel()
        data["terminals"][row], data["timeouts"][row] = terminated, ended and not terminated
    return data


def describe(args: argparse.Namespace, env: gym.Env) -> dict[str, str]:
    """How the file was made: a line that runs report as the data's origin, and the full recipe."""
    paths = [Path(name).expanduser() for name in args.policy]
    names = [path.name for path in paths]
    recipe = {
        "env": args.env,
        "env_package": args.env_package,
        "env_kwargs": args.env_kwargs or {},
        "policies": names,
        "policy_sha256": [
            hashlib.sha256(path.read_bytes()).hexdigest() if path.suffix else None for path in paths
        ],
        "steps": args.steps,
        "noise": args.noise,
        "seed": args.seed,
        "versions": {name: version(name) for name in ("gymnasium", "mujoco", "numpy")},
    }
    # A recording under a benchmark task's name is not that benchmark's data.
    kind = "stand-in recorded" if hasattr(env.unwrapped, "get_dataset") else "recorded"
    return {
        "origin": f"{kind} in {args.env} from {', '.join(names)}, seed {args.seed}",
        "recipe": json.dumps(recipe, default=str),
    }


def parse_args(argv: list[str] | None) -> argparse.Namespace:
    parser = new_parser(__doc__)
    add = parser.add_argument
    add("--env", required=True, help="a Gymnasium environment with Box spaces")
    add_env_options(parser, "offline_tasks")
    add("--policy", nargs="+", default=["random"], help="random, policy.pt2 or .npz; one or more")
    add("--steps", type=float, default=1e6, help="rows in all (default: 1e6)")
    add(
        "--noise",
        type=float,
        default=0.0,
        help="sd of Gaussian noise added to actions (default: 0)",
    )
    add("--seed", type=int, default=0, help="the same seed gives the same data (default: 0)")
    add_output_options(parser)
    args = parser.parse_args(argv)
    if not args.steps.is_integer() or args.steps < len(args.policy):
        parser.error("--steps must be a whole number, and at least one for each policy")
    if args.seed < 0 or not 0 <= args.noise < np.inf:
        parser.error("--seed and --noise must be at least 0")
    args.steps, args.output = int(args.steps), check_output(parser, args)
    return args


def main(argv: list[str] | None = None) -> None:
    args = parse_args(argv)
    rng = np.random.default_rng(args.seed)
    with blame(f"env {args.env}"):
        env = make_env(args.env, args.env_package, **args.env_kwargs or {})
    env.action_space.seed(int(rng.integers(2**31)))
    policies = []
    for name in args.policy:
        with blame(f"policy {name}"):
            policies.append(load_policy(name, env, rng))

    # Opened first, so that an unwritable path costs no rollout.
    with blame(f"cannot record {args.output}"), new_hdf5(args.output, args.overwrite) as file:
        data = record(env, policies, args.steps, args.noise, rng)
        file.update(data | {f"metadata/{key}": text for key, text in describe(args, env).items()})

    ends = np.flatnonzero(data["terminals"] | data["timeouts"])
    summary = f"Wrote {args.output}: {args.steps:,} rows, {len(ends):,} episodes"
    if len(ends):
        summary += (
            f", mean return {data['rewards'][: ends[-1] + 1].sum(dtype=float) / len(ends):.1f}"
        )
    print(summary)


if __name__ == "__main__":
    run_command(main)
