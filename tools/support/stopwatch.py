"""Runs one script's own `main` with clocks on its parts, in turns that tools/speed.py hands out.

It prints a line of JSON once the first updates are made. Then, for each number of seconds that it reads, it trains for
that long and prints what it measured.
"""

import json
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
    size, dtype = 8192 if device.type == "cuda" else 1024, torch.bfloat16 if precision == "bf16" else torch.float32
    matrix = torch.randn(size, size, dtype=dtype, device=device)
    return 2 * size**3 * max(rate(lambda: matrix @ matrix, 0.1) for _ in range(3))


class FullLength(gym.Wrapper):
    """Episodes last to the step limit, as a good policy's do."""

    def step(self, action: Any) -> Any:
        observation, reward, _, truncated, info = self.env.step(action)
        return observation, reward, False, truncated, info


class Stopwatch:
    """Wraps functions of the script, and so has to follow their names."""

    def __init__(self, script: Any, answer: Callable[[dict[str, float]], None]) -> None:
        self.script, self.answer = script, answer
        self.spent: dict[str, float] = {}  # seconds in each clocked function
        self.latest: dict[str, Callable[[], Any]] = {}  # its latest call, to make again
        self.calls = Counter[Callable]()  # this turn's, of each form of the update, by its uncompiled twin
        self.counted = False
        self.clock(script, "load_data")
        self.wrap(script.Run, "prepare", self.prepare)
        self.wrap(script.Run, "steps", self.steps)
        if hasattr(script, "Fit"):
            self.wrap(script.Fit, "batches", lambda batches, fit: batches(fit)[:FIT_STEPS].clone())
            self.clock(script.Rollouts, "generate")
        if hasattr(script, "History"):
            self.clock(script.History, "refresh_if_due", when=lambda h, _, step: (step - 1) // h.interval != h.period)

    def wrap(self, owner: Any, name: str, wrapper: Callable) -> None:
        original = getattr(owner, name)
        setattr(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))

    def clock(self, owner: Any, name: str, when: Callable[..., bool] = lambda *args: True) -> None:
        def clocked(original: Callable, *args: Any) -> Any:
            if not when(*args):
                return original(*args)
            start, result = now(), original(*args)
            self.spent[name], self.latest[name] = self.spent.get(name, 0) + now() - start, partial(original, *args)
            return result

        self.wrap(owner, name, clocked)

    def prepare(self, prepare: Callable, run: Any, function: Any, draw: Callable, **options: Any) -> Callable:
        prepared, owner = prepare(run, function, draw, **options), type(function.__self__).__name__
        self.latest[owner] = prepared

        def plain() -> Any:
            return function(*draw(), **options)

        def counted() -> Any:
            self.calls[plain] += 1
            return prepared()

        return counted if owner == "Agent" else prepared

    def operations(self) -> float:
        """In the matrix products of a mean update."""
        total = 0
        for update, calls in self.calls.items():
            with FlopCounterMode(display=False) as counter:
                update()
            total += calls * counter.get_total_flops()
        return total / self.calls.total()

    def steps(self, steps: Callable, run: Any) -> Iterator[int]:
        """Takes the place of `Run.steps`, so that the body of the script's loop runs at each `yield`."""
        numbers, schedule = steps(run), run.config.eval_freq
        run.config.eval_freq, self.script.CHECKPOINT_SECONDS = run.last_step, float("inf")  # they are timed apart
        for _ in range(2):  # between them, these prepare both forms of TD3's update
            yield next(numbers)
        self.answer({"load_seconds": self.spent["load_data"]})
        for line in sys.stdin:
            self.calls.clear()
            start = now() - sum(self.spent.values())
            while not self.calls or now() - sum(self.spent.values()) - start < float(line):
                for _ in range(2 + self.calls.total() // 8 * 2):
                    yield next(numbers)
            updates = self.calls.total() / (now() - sum(self.spent.values()) - start)
            self.answer(self.measure(run, updates, float(line), schedule))

    def measure(self, run: Any, updates: float, seconds: float, eval_freq: int) -> dict[str, float]:
        """The rest of a turn: everything that a run does beside its updates."""
        config, training = run.config, eval_freq / updates  # seconds from one evaluation to the next
        figures = {"updates_per_second": updates}
        if "Fit" in self.latest:
            figures["fit_steps_per_second"] = rate(self.latest["Fit"], seconds)
            start, (_, metrics) = now(), self.latest["generate"]()
            taken = len(metrics["epsilon_by_step"]) if "epsilon_by_step" in metrics else config.rollout_length
            figures["rollout_seconds"] = (now() - start) * config.rollout_length / taken
            training += figures["rollout_seconds"] * eval_freq / config.rollout_freq
        if "refresh_if_due" in self.latest:
            run.agent.history.period = -1
            figures["history_seconds"] = 1 / rate(self.latest["refresh_if_due"], 0)
            training += figures["history_seconds"] * eval_freq / run.agent.history.interval

        def evaluate() -> None:
            envs = [FullLength(env) if env.spec.max_episode_steps else env for env in run.envs]
            with run.aside():
                self.script.evaluate(run.cpu_policy(), envs, config)

        figures["evaluation_seconds"] = 1 / rate(evaluate, 0) if run.envs else 0
        figures["checkpoint_seconds"] = 1 / rate(run.save, 0)
        logging = eval_freq / config.log_freq / rate(run.read_metrics, 0)
        overhead = figures["evaluation_seconds"] + figures["checkpoint_seconds"] + logging
        figures["overhead_percent"] = 100 * overhead / (overhead + training)
        if not self.counted:  # later, the peaks would be those of the counting and of the large product
            unit, self.counted = 1 if sys.platform == "darwin" else 1024, True
            figures["peak_megabytes"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6
            if run.device.type == "cuda":
                figures["gpu_megabytes"] = torch.cuda.max_memory_allocated() / 1e6
        peak = product_rate(run.device, run.progress.precision)
        figures |= {"product_gflops": peak / 1e9, "product_percent": 100 * updates * self.operations() / peak}
        return figures


def main(path: str, *flags: str) -> None:
    script, channel = import_script(Path(path)), sys.stdout
    Stopwatch(script, lambda figures: print(json.dumps(figures), file=channel, flush=True))
    short_fit = ["--model_max_passes=1", f"--model_cache={tempfile.mkdtemp()}"] if hasattr(script, "Fit") else []
    with redirect_stdout(sys.stderr):
        script.main([*flags, *short_fit])


if __name__ == "__main__":
    main(*sys.argv[1:])
