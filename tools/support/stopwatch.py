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
from functools import partial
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


def history_is_due(history: Any, agent: Any, step: int) -> bool:
    return (step - 1) // history.interval != history.period


class Stopwatch:
    """Wraps functions of the script, and so has to follow their names."""

    def __init__(self, script: Any, answer: Callable[[dict[str, float]], None]) -> None:
        self.script = script
        self.answer = answer
        self.spent: dict[str, float] = {}  # seconds in each clocked function
        self.latest: dict[str, Callable[[], Any]] = {}  # its latest call, to make again
        self.calls = Counter[tuple]()  # this turn's updates, by their options
        self.turns: Iterator[None] | None = None
        self.counted = False
        self.clock(script, "load_data")
        self.wrap(script, "make_env", lambda make, config: FullLength(make(config)))
        self.wrap(script.Run, "accelerate", self.accelerate)
        self.wrap(script.Run, "record", self.record)
        if hasattr(script, "Fit"):
            self.wrap(script.Fit, "batches", lambda batches, fit: batches(fit)[:FIT_STEPS].clone())
            self.clock(script.Rollouts, "generate")
        if hasattr(script, "History"):
            self.clock(script.History, "refresh_if_due", when=history_is_due)

    def wrap(self, owner: Any, name: str, wrapper: Callable) -> None:
        original = getattr(owner, name)
        setattr(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))

    def clock(self, owner: Any, name: str, when: Callable[..., bool] = lambda *args: True) -> None:
        def clocked(original: Callable, *args: Any) -> Any:
            if not when(*args):
                return original(*args)
            start = now()
            result = original(*args)
            self.spent[name] = self.spent.get(name, 0) + now() - start
            self.latest[name] = partial(original, *args)
            return result

        self.wrap(owner, name, clocked)

    def accelerate(self, accelerate: Callable, run: Any, function: Any, draw: Callable) -> Callable:
        fast = self.latest[type(function.__self__).__name__] = accelerate(run, function, draw)

        def counted(**options: Any) -> Any:
            self.calls[tuple(options.items())] += 1
            return fast(**options)

        return counted if function.__self__ is run.agent else fast

    def operations(self, agent: Any) -> float:
        """In the matrix products of a mean update."""
        total = 0
        for options, calls in self.calls.items():
            with FlopCounterMode(display=False) as counter:
                agent.update(*agent.draw(), **dict(options))
            total += calls * counter.get_total_flops()
        return total / self.calls.total()

    def record(self, record: Callable, run: Any, step: int, metrics: Any) -> None:
        """The script's loop comes here after each update."""
        record(run, step, metrics)
        self.turns = self.turns or self.take_turns(run)
        next(self.turns)

    def take_turns(self, run: Any) -> Iterator[None]:
        """The script makes an update at each `yield`."""
        schedule = copy.copy(run.config)
        run.config.eval_freq = run.last_step  # evaluations and checkpoints are timed apart
        run.config.checkpoint_seconds = math.inf
        yield  # the second update prepares the other form of TD3's
        self.answer({"load_seconds": self.spent["load_data"]})
        for line in sys.stdin:
            self.calls.clear()
            start = now() - sum(self.spent.values())
            while not self.calls or now() - sum(self.spent.values()) - start < float(line):
                for _ in range(2 + self.calls.total() // 8 * 2):
                    yield
            updates = self.calls.total() / (now() - sum(self.spent.values()) - start)
            self.answer(self.measure(run, updates, float(line), schedule))
        sys.exit(0)

    def measure(self, run: Any, updates: float, seconds: float, config: Any) -> dict[str, float]:
        """The rest of a turn: everything that a run does beside its updates."""
        training = 1 / updates  # seconds for each update
        figures = {"updates_per_second": updates}
        if "Fit" in self.latest:
            figures["fit_steps_per_second"] = rate(self.latest["Fit"], seconds)
            start = now()
            _, metrics = self.latest["generate"]()
            taken = len(metrics.get("epsilon_by_step", range(config.rollout_length)))
            figures["rollout_seconds"] = (now() - start) * config.rollout_length / taken
            training += figures["rollout_seconds"] / config.rollout_freq
        if "refresh_if_due" in self.latest:
            run.agent.history.period = -1
            figures["history_seconds"] = 1 / rate(self.latest["refresh_if_due"], 0)
            training += figures["history_seconds"] / run.agent.history.interval

        evaluate = partial(self.script.evaluate, run.frozen_policy(), config)
        figures["evaluation_seconds"] = 1 / rate(evaluate, 0) if config.env else 0
        figures["checkpoint_seconds"] = 1 / rate(run.save, 0)
        overhead = figures["evaluation_seconds"] / config.eval_freq
        overhead += 1 / rate(run.read_metrics, 0) / config.log_freq
        overhead += (
            training * figures["checkpoint_seconds"] / max(config.checkpoint_seconds, training)
        )
        figures["overhead_percent"] = 100 * overhead / (overhead + training)
        if not self.counted:  # later, the peaks would be those of the counting and the product
            self.counted = True
            unit = 1 if sys.platform == "darwin" else 1024
            peak_memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
            figures["peak_megabytes"] = peak_memory / 1e6
            if run.device.type == "cuda":
                figures["gpu_megabytes"] = torch.cuda.max_memory_allocated() / 1e6
        peak = product_rate(run.device, run.progress.precision)
        figures["product_gflops"] = peak / 1e9
        figures["product_percent"] = 100 * updates * self.operations(run.agent) / peak
        return figures


def main(path: str, *flags: str) -> None:
    script, channel = import_script(Path(path)), sys.stdout
    Stopwatch(script, lambda figures: print(json.dumps(figures), file=channel, flush=True))
    short_fit = (
        ["--model_max_passes=1", f"--model_cache={tempfile.mkdtemp()}"]
        if hasattr(script, "Fit")
        else []
    )
    with redirect_stdout(sys.stderr):
        script.main([*flags, *short_fit])


if __name__ == "__main__":
    main(*sys.argv[1:])
