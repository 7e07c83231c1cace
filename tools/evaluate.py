"""Score a run's exported policy over fresh episodes, and record a video of the first.

    python tools/evaluate.py runs/<run> --episodes 100
    python tools/evaluate.py runs/<run> --video policy.mp4
    python tools/evaluate.py runs/<run> --step 500000
    python tools/evaluate.py policy.pt2 --env Pendulum-v1

Loading a policy.pt2 can run code: load only files that you trust.
"""

import argparse
import math
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from support.common import (
    add_env_options,
    blame,
    make_env,
    new_file,
    new_parser,
    positive,
    run_command,
    user_path,
)
from support.policies import Policy, load_policy
from support.runs import kept_policies, read_settings, status_of
from tqdm import tqdm


def play(
    env: Any, policy: Policy, seed: int, on_step: Callable[[], object] = lambda: None
) -> float:
    """One episode's return."""
    observation = env.reset(seed=seed)[0]
    memory = None
    total = 0.0
    ended = False
    space = env.action_space
    while not ended:
        on_step()
        action, memory = policy(np.asarray(observation, np.float32).ravel(), memory)
        action = action.reshape(space.shape).astype(space.dtype).clip(space.low, space.high)
        observation, reward, terminated, truncated, _ = env.step(action)
        total, ended = total + float(reward), terminated or truncated
    return total


def film(args: argparse.Namespace, policy: Policy, seed: int) -> None:
    import imageio.v2 as imageio

    options = args.env_kwargs | {"render_mode": "rgb_array"}
    with ExitStack() as stack:
        env = stack.enter_context(make_env(args.env, args.env_package, **options))
        partial = stack.enter_context(new_file(args.video))
        rate = env.metadata.get("render_fps", 30)
        writer: Any = stack.enter_context(imageio.get_writer(partial, fps=rate, macro_block_size=2))
        play(env, policy, seed, lambda: writer.append_data(env.render()))


def describe(values: list[float]) -> str:
    error = f" ± {np.std(values, ddof=1) / math.sqrt(len(values)):.2f}" if len(values) > 1 else ""
    return f"{np.mean(values):.2f}{error}"


def kept_policy(folder: Path, step: int | None) -> Path:
    kept, status = kept_policies(folder), status_of(folder)
    if not kept:
        raise ValueError(f"it is {status} and has kept no policy; tools/export.py makes one")
    if (step := step or max(kept)) not in kept:
        raise ValueError(f"it has kept the policies of steps {', '.join(map(str, kept))}")
    print(f"The policy of step {step:,}, from a run that is {status}.")
    return kept[step]


def parse_args(argv: list[str] | None) -> argparse.Namespace:
    parser = new_parser(__doc__)
    add = parser.add_argument
    add("run", type=user_path, help="a run's folder, or a .pt2 policy")
    add("--step", type=positive, help="of a kept policy (default: the latest)")
    add("--episodes", type=positive, default=100, help="how many to play (default: 100)")
    add("--seed", type=int, default=0, help="the same seed gives the same starts (default: 0)")
    add("--env", default="", help="a Gymnasium environment (default: the run's)")
    add_env_options(parser, None)
    add("--video", type=user_path, help="an .mp4 file to write")
    args = parser.parse_args(argv)
    if args.seed < 0:
        parser.error("--seed must be at least 0")
    if args.video and args.video.suffix != ".mp4":
        parser.error("--video must end in .mp4")
    if not args.run.exists():
        parser.error(f"{args.run} does not exist")

    args.policy = args.run / "policy.pt2" if args.run.is_dir() else args.run
    folder = (
        args.policy.parent.parent if args.policy.parent.name == "policies" else args.policy.parent
    )
    settings = {}
    if args.run.is_dir() or (folder / "metrics.jsonl").exists():
        with blame(f"run {folder}"):
            settings = read_settings(folder)
            if args.run.is_dir() and (args.step or not args.policy.exists()):
                args.policy = kept_policy(folder, args.step)
    if args.step and not args.run.is_dir():
        parser.error("--step needs a run's folder")
    if args.env_kwargs is None:
        is_the_runs = args.env in ("", settings.get("env"))
        args.env_kwargs = settings.get("env_kwargs", {}) if is_the_runs else {}
    args.env = args.env or settings.get("env")
    if not args.env:
        parser.error("the policy's environment is not known: pass --env")
    args.env_package = args.env_package or settings.get("env_package", "offline_tasks")
    return args


def main(argv: list[str] | None = None) -> None:
    args = parse_args(argv)
    if args.video and sys.platform == "linux" and not os.environ.get("DISPLAY"):
        os.environ.setdefault("MUJOCO_GL", "egl")  # MuJoCo reads it when it is imported
    rng = np.random.default_rng(args.seed)
    seeds = rng.integers(2**32, size=args.episodes).tolist()
    with blame(f"env {args.env}"):
        env: Any = make_env(args.env, args.env_package, **args.env_kwargs)
        if not env.spec.max_episode_steps:
            raise ValueError("it has no step limit: pass --env_kwargs '{max_episode_steps: 1000}'")
    with blame(f"policy {args.policy}"):
        policy = load_policy(str(args.policy), env, rng)
    if args.video:
        with blame(f"cannot record {args.video}", extra="video"):
            film(args, policy, seeds[0])
        print(f"Wrote {args.video}")

    returns = [
        play(env, policy, seed) for seed in tqdm(seeds, unit="episode", leave=False, disable=None)
    ]
    print(
        f"{args.env}, mean ± standard error of {len(returns)} episodes"
        if len(returns) > 1
        else args.env
    )
    print(f"Return: {describe(returns)}")
    if hasattr(env.unwrapped, "get_normalized_score"):
        print(
            "Score: "
            f"{describe([100 * env.unwrapped.get_normalized_score(total) for total in returns])}"
        )


if __name__ == "__main__":
    run_command(main)
