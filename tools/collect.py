"""Record a dataset in D4RL's HDF5 layout by rolling out policies in a Gymnasium environment.

    python tools/collect.py --env InvertedPendulum-v5 --policy random --steps 20000 --output data/pendulum.hdf5

A policy is the word `random`, a run's policy.pt2, or an .npz snapshot in the DOPE layout, whose actions are sampled.
Several policies get equal shares of the rows. Loading a policy.pt2 can run code: load only files that you trust.
"""

import argparse
import hashlib
import json
import sys
import zipfile
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from common import add_output_options, blame, check_output, make_env, new_hdf5
from tqdm import tqdm

Policy = Callable[[np.ndarray, Any], tuple[np.ndarray, Any]]  # (observation, memory or None) -> (action, memory)


def snapshot_policy(path: Path, space: gym.spaces.Box, rng: np.random.Generator) -> Policy:
    with np.load(path, allow_pickle=False) as file:
        layers = {
            name: (file[f"{name}/weight"], file[f"{name}/bias"])
            for name in ("fc0", "fc1", "last_fc", "last_fc_log_std")
        }
        nonlinearity, squashed = str(file["nonlinearity"]), str(file["output_distribution"]) == "tanh_gaussian"
    if nonlinearity not in ("relu", "tanh"):
        raise ValueError(f"its nonlinearity must be relu or tanh, not {nonlinearity}")
    sizes = layers["fc0"][0].shape[1], len(layers["last_fc"][1])
    center, radius = (space.high + space.low).ravel() / 2, (space.high - space.low).ravel() / 2

    def linear(name: str, x: np.ndarray) -> np.ndarray:
        weight, bias = layers[name]
        return weight @ x + bias

    def act(x: np.ndarray, memory: None) -> tuple[np.ndarray, None]:
        if sizes != (x.size, center.size):
            raise ValueError(f"its observation and action sizes are {sizes}, the environment's {x.size, center.size}")
        for name in ("fc0", "fc1"):
            x = np.maximum(linear(name, x), 0) if nonlinearity == "relu" else np.tanh(linear(name, x))
        action = rng.normal(linear("last_fc", x), np.exp(linear("last_fc_log_std", x)))
        return center + radius * (np.tanh(action) if squashed else action), memory

    return act


def exported_policy(path: Path) -> Policy:
    import torch  # slow to import, and only this kind of policy needs it

    torch.set_num_threads(1)
    zipfile.ZipFile(path).close()  # torch answers a file that is no archive with a page of logs
    program = torch.export.load(path)
    module, (observations, *blank_memory) = program.module(), (x[:1] for x in program.example_inputs[0])

    @torch.no_grad()
    def act(observation: np.ndarray, memory: Any) -> tuple[np.ndarray, Any]:
        if observation.size != observations.shape[1]:
            raise ValueError(f"its observation size is {observations.shape[1]}, the environment's {observation.size}")
        batch = torch.from_numpy(observation)[None]
        if not blank_memory:
            return module(batch)[0].numpy(), None
        actions, memory = module(batch, torch.zeros_like(blank_memory[0]) if memory is None else memory)
        return actions[0].numpy(), memory

    return act


def load_policy(name: str, env: gym.Env, rng: np.random.Generator) -> Policy:
    """The named policy, once it has shown that it can act in `env`."""
    space, path = env.action_space, Path(name).expanduser()
    assert isinstance(space, gym.spaces.Box)
    if name == "random":
        return lambda observation, memory: (space.sample(), memory)
    if path.suffix not in (".npz", ".pt2"):
        raise ValueError("a policy is `random`, an .npz snapshot or a policy.pt2")
    policy = snapshot_policy(path, space, rng) if path.suffix == ".npz" else exported_policy(path)
    action, _ = policy(np.zeros(gym.spaces.flatdim(env.observation_space), np.float32), None)
    if action.size != space.low.size:
        raise ValueError(f"its action size is {action.size}, the environment's {space.low.size}")
    return policy


def record(
    env: gym.Env, policies: list[Policy], steps: int, noise: float, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    space = env.action_space
    assert isinstance(space, gym.spaces.Box)
    low, high, observation_size = space.low.ravel(), space.high.ravel(), gym.spaces.flatdim(env.observation_space)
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
        data["actions"][row] = np.clip(rng.normal(action.ravel(), noise) if noise else action.ravel(), low, high)
        observation, reward, terminated, truncated, _ = env.step(data["actions"][row].reshape(space.shape).copy())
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
        "policies": names,
        "policy_sha256": [hashlib.sha256(path.read_bytes()).hexdigest() if path.suffix else None for path in paths],
        "steps": args.steps,
        "noise": args.noise,
        "seed": args.seed,
        "versions": {name: version(name) for name in ("gymnasium", "mujoco", "numpy")},
    }
    # A recording under a benchmark task's name is not that benchmark's data.
    kind = "stand-in recorded" if hasattr(env.unwrapped, "get_dataset") else "recorded"
    return {"origin": f"{kind} in {args.env} from {', '.join(names)}, seed {args.seed}", "recipe": json.dumps(recipe)}


def parse_args(argv: list[str] | None) -> argparse.Namespace:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter, allow_abbrev=False)
    parser.add_argument("--env", required=True, help="a Gymnasium environment with Box spaces")
    parser.add_argument("--env_package", default="offline_tasks", help="module to import when env is not registered")
    parser.add_argument("--policy", nargs="+", default=["random"], help="random, policy.pt2 or .npz; one or more")
    parser.add_argument("--steps", type=float, default=1e6, help="rows in all (default: 1e6)")
    parser.add_argument("--noise", type=float, default=0.0, help="sd of Gaussian noise added to actions (default: 0)")
    parser.add_argument("--seed", type=int, default=0, help="the same seed gives the same data (default: 0)")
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
        env = make_env(args.env, args.env_package)
    env.action_space.seed(int(rng.integers(2**31)))
    policies = []
    for name in args.policy:
        with blame(f"policy {name}"):
            policies.append(load_policy(name, env, rng))

    # Opened first, so that an unwritable path costs no rollout.
    with blame(f"cannot record {args.output}"), new_hdf5(args.output) as file:
        data = record(env, policies, args.steps, args.noise, rng)
        file.update(data | {f"metadata/{key}": text for key, text in describe(args, env).items()})

    ends = np.flatnonzero(data["terminals"] | data["timeouts"])
    summary = f"Wrote {args.output}: {args.steps:,} rows, {len(ends):,} episodes"
    if len(ends):
        summary += f", mean return {data['rewards'][: ends[-1] + 1].sum(dtype=float) / len(ends):.1f}"
    print(summary)


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
