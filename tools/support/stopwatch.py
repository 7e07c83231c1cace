"""Runs one script's own `main` with clocks on its parts, in turns that tools/speed.py hands out.

It prints a line of JSON once the first updates are made. Then, for each number of seconds that it
reads, it trains for that long and prints what it measured.
"""

import copy
import json
import math
import resource
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import gymnasium as gym
import torch
from torch.utils.flop_counter import FlopCounterMode

from support.shipped import import_script

FIT_STEPS = 20  # of the model's fit before the updates begin; its rate is measured in the turns


def now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def rate(call: Callable[[], object], seconds: float) -> float:
    """Calls a second. They come in growing bursts, so that a GPU is seldom waited for."""
    start, calls = now(), 0
    while not calls or now() - start < seconds:
        for _ in range(burst := 1 + calls // 4):
            call()
        calls += burst
    return calls / (now() - start)


def product_rate(device: torch.device, precision: str) -> float:
    """Floating-point operations a second in a large matrix product."""
    size = 8192 if device.type == "cuda" else 1024
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    matrix = torch.randn(size, size, dtype=dtype, device=device)
    return 2 * size**3 * max(rate(lambda: matrix @ matrix, 0.1) for _ in range(3))


class FullLength(gym.Wrapper):
    """Episodes last to the step limit, as a good policy's do."""

    def step(self, action: Any) -> Any:
        observation, reward, _, truncated, info = self.env.step(action)
        return observation, reward, False, truncated, info


def timed_run(script: Any, answer: Callable[[dict[str, float]], None]) -> type:
    """The script's `Run`, through which its loop passes every update and every fast function."""

    class TimedRun(script.Run):
        def __init__(self, *arguments: Any) -> None:
            super().__init__(*arguments)
            self.fast: dict[str, Callable] = {}  # by the class that each function belongs to
            self.calls = Counter[tuple]()  # this turn's updates, by their options
            self.turns = take_turns(script, self, answer)

        def accelerate(self, function: Any, draw: Callable, **options: Any) -> Callable:
            owner = type(function.__self__).__name__
            fast = self.fast[owner] = super().accelerate(function, draw, **options)
            fit_steps = count()

            def counted(**options: Any) -> Any:
                self.calls[tuple(options.items())] += 1
                return fast(**options)

            def cut_short() -> Any:
                return next(fit_steps) < FIT_STEPS and fast()

            return {"Agent": counted, "Fit": cut_short}.get(owner, fast)

        def record(self, step: int, metrics: Any) -> None:
            super().record(step, metrics)
            next(self.turns)

    return TimedRun


def take_turns(script: Any, run: Any, answer: Callable[[dict[str, float]], None]) -> Iterator[None]:
    """The script makes an update at each `yield`. Its loop does nothing else from here on."""
    schedule = copy.copy(run.config)
    run.config.eval_freq = run.config.rollout_freq = run.last_step
    run.config.checkpoint_seconds = math.inf
    if history := getattr(run.agent, "history", None):
        history.interval = run.last_step
    yield  # the second update prepares the other form of TD3's
    answer({})
    for turn, seconds in enumerate(map(float, sys.stdin)):
        run.calls.clear()
        start = now()
        while not run.calls or now() - start < seconds:
            for _ in range(2 + run.calls.total() // 8 * 2):
                yield
        updates = run.calls.total() / (now() - start)
        figures = time_the_rest(script, run, schedule, updates, seconds)
        if not turn:  # later, the peaks would be those of what follows here
            figures |= peaks(run.device)
            figures["load_seconds"] = 1 / rate(partial(script.load_data, schedule), 0)
        peak = product_rate(run.device, run.progress.precision)
        figures["product_gflops"] = peak / 1e9
        figures["product_percent"] = 100 * updates * operations(run) / peak
        answer(figures)
    sys.exit(0)


def operations(run: Any) -> float:
    """In the matrix products of a mean update."""
    total = 0
    for options, calls in run.calls.items():
        with FlopCounterMode(display=False) as counter:
            run.agent.update(*run.agent.draw(), **dict(options))
        total += calls * counter.get_total_flops()
    return total / run.calls.total()


def peaks(device: torch.device) -> dict[str, float]:
    unit = 1 if sys.platform == "darwin" else 1024
    figures = {"peak_megabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6}
    if device.type == "cuda":
        figures["gpu_megabytes"] = torch.cuda.max_memory_allocated() / 1e6
    return figures


def evaluation_seconds(script: Any, run: Any, config: Any) -> float:
    limit = script.make_env(config).spec.max_episode_steps
    gym.registry.pop("FullLength-v0", None)

    def make(**kwargs: Any) -> gym.Env:
        return FullLength(script.make_env(config))

    gym.register("FullLength-v0", make, max_episode_steps=limit, disable_env_checker=True)
    whole = replace(config, env="FullLength-v0", env_kwargs={})
    return 1 / rate(partial(script.evaluate, run.frozen_policy(), whole), 0)


def time_the_rest(
    script: Any, run: Any, config: Any, updates: float, seconds: float
) -> dict[str, float]:
    """Everything that a run does beside its updates."""
    training = 1 / updates  # seconds for each update
    figures = {"updates_per_second": updates}
    if "Fit" in run.fast:
        figures["fit_steps_per_second"] = rate(run.fast["Fit"], seconds)
        figures["rollout_seconds"] = config.rollout_length / rate(run.fast["Rollouts"], seconds)
        training += figures["rollout_seconds"] / config.rollout_freq
    if history := getattr(run.agent, "history", None):
        history.period = -1
        figures["history_seconds"] = 1 / rate(partial(history.refresh_if_due, run.agent, 1), 0)
        training += figures["history_seconds"] / config.history_refresh_epochs / config.rollout_freq

    figures["evaluation_seconds"] = evaluation_seconds(script, run, config) if config.env else 0
    figures["checkpoint_seconds"] = 1 / rate(run.save, 0)
    overhead = figures["evaluation_seconds"] / config.eval_freq
    overhead += 1 / rate(run.read_metrics, 0) / config.log_freq
    overhead += training * figures["checkpoint_seconds"] / max(config.checkpoint_seconds, training)
    return figures | {"overhead_percent": 100 * overhead / (overhead + training)}


def main(path: str, *flags: str) -> None:
    script: Any = import_script(Path(path))
    channel = sys.stdout
    script.Run = timed_run(script, lambda x: print(json.dumps(x), file=channel, flush=True))
    if hasattr(script, "Fit"):
        flags += "--model_max_passes=1", "--min_explained=0", f"--model_cache={tempfile.mkdtemp()}"
    with redirect_stdout(sys.stderr):
        script.main(list(flags))


if __name__ == "__main__":
    main(*sys.argv[1:])
