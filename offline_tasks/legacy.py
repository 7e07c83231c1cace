"""The tasks of an installed d4rl 1.1, under their own names, in the place of this package's.

    python algorithms/cql.py --env maze2d-umaze-v1 --env_package offline_tasks.legacy

The simulator, the dataset and the score then all come from d4rl.
"""

import collections.abc
import contextlib
import importlib
import io
from typing import Any

import gymnasium
import numpy as np

from offline_tasks.catalog import TASKS
from offline_tasks.episodes import with_timeouts

INSTALL = (
    "Install the old stack in an environment of its own, with `pip install -r "
    "requirements-legacy.txt` and "
    "`pip install --no-deps -e .`; docs/tasks.md says how to add MuJoCo 2.1.0."
)

# Kitchen needs this name, which Python 3.10 dropped.
vars(collections).setdefault("Mapping", collections.abc.Mapping)

try:
    gym = importlib.import_module("gym")
    importlib.import_module("d4rl")
    # d4rl only prints a warning when these fail, and would leave its tasks unregistered.
    for _module in "mujoco_py", "mjrl":
        importlib.import_module(_module)
except Exception as error:  # mujoco_py raises a bare Exception when MuJoCo's binaries are missing
    raise ImportError(f"{str(error).strip()}\n{INSTALL}") from error


def _box(space: Any) -> gymnasium.spaces.Box:
    if not isinstance(space, gym.spaces.Box):
        raise TypeError(f"it has a {type(space).__name__} space; only Box works")
    return gymnasium.spaces.Box(space.low, space.high, dtype=space.dtype.type)


class LegacyTask(gymnasium.Env):
    """One of d4rl's environments behind Gymnasium's interface."""

    def __init__(self, task: str) -> None:
        self.env = gym.make(task)
        self.step_limit = gymnasium.spec(task).max_episode_steps
        self.terminals_come_in_runs = task.startswith("antmaze")
        self.observation_space = _box(self.env.observation_space)
        self.action_space = _box(self.env.action_space)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        if seed is not None:
            # AntMaze's proxy does not pass it on.
            getattr(self.env.unwrapped, "wrapped_env", self.env).seed(seed)
            np.random.seed(seed)  # AntMaze draws its goal from NumPy's global generator
        with contextlib.redirect_stdout(io.StringIO()):  # AntMaze prints each goal
            return self.env.reset(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        observation, reward, done, info = self.env.step(action)
        truncated = bool(info.get("TimeLimit.truncated"))
        return observation, float(reward), bool(done) and not truncated, truncated, info

    def get_dataset(self) -> dict[str, Any]:
        return with_timeouts(self.env.get_dataset(), self.step_limit)

    def get_normalized_score(self, total_reward: float) -> float:
        return self.env.get_normalized_score(total_reward)


for _name in TASKS:  # so that no name falls back on this package's simulator unnoticed
    gymnasium.registry.pop(_name, None)
for _spec in gym.envs.registry.all():
    if str(_spec.entry_point).startswith("d4rl."):
        # Gymnasium's checker would object to d4rl's spaces, whose dtypes and bounds its
        # observations often break.
        gymnasium.register(
            _spec.id,
            "offline_tasks.legacy:LegacyTask",
            max_episode_steps=_spec.max_episode_steps,
            disable_env_checker=True,
            kwargs={"task": _spec.id},
        )
