"""Runs another library's training loop on one core, in the turns of `tools/speed.py --peer`.

    python peers.py DATASET corl CHECKOUT td3_bc|cql
    python peers.py DATASET jax_corl CHECKOUT td3bc|cql
    python peers.py DATASET offlinerl_kit CHECKOUT

Use an environment that has the library's packages. d4rl, the simulator and wandb are replaced:
nothing is evaluated. With DEVICE=cuda in the environment, it runs on the GPU instead.
"""

import json
import os
import runpy
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import h5py
import numpy as np

Arrays = dict[str, np.ndarray]
DEVICE = os.environ.get("DEVICE", "cpu")
NEVER = 10**9  # updates
WARM_UP = 32  # updates; JAX compiles again at its second call


class Turns:
    """The library's loop calls this after its updates. It returns only while a turn lasts."""

    def __init__(
        self,
        others: Callable[[float], dict[str, float]] = lambda seconds: {},
        wait: Callable[[], None] = lambda: None,  # for updates that a GPU has yet to make
    ) -> None:
        self.others, self.wait = others, wait
        self.seconds, self.start, self.updates = 0.0, 0.0, 0

    def __call__(self, updates: int = 1) -> None:
        self.updates += updates
        elapsed = time.perf_counter() - self.start
        if elapsed < self.seconds or self.updates % 2:  # TD3's updates come in pairs
            return
        if not self.seconds and self.updates < WARM_UP:
            return
        self.wait()
        elapsed = time.perf_counter() - self.start
        figures = (
            {"updates_per_second": self.updates / elapsed} | self.others(self.seconds)
            if self.seconds
            else {}
        )
        print(json.dumps(figures), file=sys.__stdout__, flush=True)
        seconds = sys.stdin.readline() or os._exit(0)  # from any thread
        self.seconds, self.start, self.updates = float(seconds), time.perf_counter(), 0


def run_script(path: Path, data: Arrays, flags: list[str], log: Callable | None = None) -> None:
    import gym

    spaces = {
        key: gym.spaces.Box(-1, 1, data[f"{key}s"].shape[1:]) for key in ("observation", "action")
    }
    env = mock.MagicMock(observation_space=spaces["observation"], action_space=spaces["action"])
    gym.make = gym.wrappers.TransformObservation = lambda *args: env
    sys.modules["d4rl"] = mock.Mock(qlearning_dataset=lambda env: data)
    sys.modules["wandb"] = mock.Mock(log=log or (lambda *args, **kwargs: None))
    sys.argv = [str(path), *flags]
    runpy.run_path(str(path), run_name="__main__")


def corl(data: Arrays, checkout: str, algorithm: str) -> None:
    """Its own script and config. It logs once an update."""
    turns, config = Turns(), Path(checkout, "configs/offline", algorithm, "hopper/medium_v2.yaml")
    flags = [
        f"--config={config}",
        f"--device={DEVICE}",
        f"--eval_freq={NEVER}",
        f"--buffer_size={len(data['rewards'])}",
    ]
    run_script(
        Path(checkout, f"algorithms/offline/{algorithm}.py"),
        data,
        flags,
        log=lambda *args, **kwargs: turns(),
    )


def jax_corl(data: Arrays, checkout: str, algorithm: str) -> None:
    """Its own script, which makes 8 updates in a jitted call.

    Its CQL gets the three hidden layers of CORL's.
    """
    import jax

    turns, jit = Turns(), jax.jit

    def counted_jit(function: Callable, **options: Any) -> Callable:
        jitted = jit(function, **options)

        def update(*args: Any) -> Any:
            result = jax.block_until_ready(jitted(*args))
            turns(args[-1].n_jitted_updates)
            return result

        return update if getattr(function, "__name__", "") == "update_n_times" else jitted

    jax.jit = counted_jit
    source = Path(checkout, f"algos/{algorithm}.py").read_text()
    if algorithm == "cql":  # its flag takes no more than one width
        source = source.replace("Tuple[int] = (256, 256)", "Tuple[int] = (256, 256, 256)", 1)
    # As JAX now names them.
    Path("script.py").write_text(source.replace("a_min=", "min=").replace("a_max=", "max="))
    run_script(Path("script.py"), data, [f"eval_interval={NEVER}", f"max_steps={NEVER}"])


def offlinerl_kit(data: Arrays, checkout: str) -> None:
    """Its own MOPO script, with a short fit.

    No rollout ends early, so that it does as many steps as ours.
    """
    sys.path.insert(0, checkout)
    sys.modules["gym.envs.mujoco"] = mock.Mock()
    from offlinerlkit.dynamics import EnsembleDynamics
    from offlinerlkit.policy_trainer import MBPolicyTrainer, mb_policy_trainer
    from offlinerlkit.utils import load_dataset, termination_fns

    parts: dict[str, Callable] = {}
    fit_steps, train = 20, MBPolicyTrainer.train

    def short_fit(dynamics: Any, data: Arrays, *args: Any, **kwargs: Any) -> None:
        inputs, targets = dynamics.format_samples_for_training(data)
        dynamics.scaler.fit(inputs)
        rows = np.random.randint(len(inputs), size=(7, 256 * fit_steps))
        parts["fit"] = partial(
            dynamics.learn, dynamics.scaler.transform(inputs)[rows], targets[rows]
        )
        parts["fit"]()

    def train_in_turns(trainer: Any) -> None:
        starts = trainer.real_buffer.sample(50_000)["observations"].numpy()
        parts["rollouts"] = partial(trainer.policy.rollout, starts, 5)
        train(trainer)

    def others(seconds: float) -> dict[str, float]:
        start, steps = time.perf_counter(), 0
        while (fitted := time.perf_counter()) - start < seconds:
            parts["fit"]()
            steps += fit_steps
        parts["rollouts"]()
        return {
            "fit_steps_per_second": steps / (fitted - start),
            "rollout_seconds": time.perf_counter() - fitted,
        }

    class Bar:
        """In the place of its progress bar, which it sets once an update."""

        def __init__(self, steps: Iterable[int], desc: str) -> None:
            self.steps = steps

        def __iter__(self) -> Iterator[int]:
            return iter(self.steps)

        def set_postfix(self, **losses: float) -> None:
            turns()

    turns = Turns(others)
    EnsembleDynamics.train = short_fit
    MBPolicyTrainer.train = train_in_turns
    mb_policy_trainer.tqdm = Bar
    load_dataset.qlearning_dataset = lambda env: data
    termination_fns.get_termination_fn = lambda task: (
        lambda states, *rest: np.zeros((len(states), 1), bool)
    )
    flags = [
        "--task=hopper-medium-v2",
        "--rollout-length=5",
        f"--rollout-freq={NEVER}",
        f"--step-per-epoch={NEVER}",
    ]
    run_script(Path(checkout, "run_example/run_mopo.py"), data, [*flags, f"--device={DEVICE}"])


def main(dataset: str, library: str, *words: str) -> None:
    with h5py.File(dataset) as file:
        data = {key: file[key][:] for key in file if key != "metadata"}
    words = tuple(str(Path(word).resolve()) if Path(word).is_dir() else word for word in words)
    if DEVICE == "cpu":
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})  # XLA heeds no thread count
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the others need the GPU's memory too
    os.chdir(tempfile.mkdtemp())
    sys.stdout = sys.stderr
    {run.__name__: run for run in (corl, jax_corl, offlinerl_kit)}[library](data, *words)


if __name__ == "__main__":
    main(*sys.argv[1:])
