"""Trains OfflineRL-Kit's own MOPO on a file, and evaluates it in this project's simulator.

    python kit_mopo.py DATASET CHECKOUT --task hopper-medium-v2 --rollout-length 5 \\
        --penalty-coef 5 --epoch 100 --eval_episodes 5

The flags are those of its script. Its curves go to CSV files under `log/`, with the mean u added.
Install this project and gym==0.26.2 first.
"""

import runpy
import sys
from pathlib import Path
from typing import Any
from unittest import mock

import gymnasium
import numpy as np

import offline_tasks  # noqa: F401  (registers the tasks)


class OldEnv:
    """A task with the interface of Gym and d4rl that the library expects."""

    def __init__(self, name: str, dataset: str) -> None:
        self.env, self.dataset = gymnasium.make(name), dataset
        self.observation_space = self.env.observation_space
        self.action_space = self.env.action_space
        self.get_normalized_score = self.env.get_wrapper_attr("get_normalized_score")

    def get_dataset(self) -> dict[str, np.ndarray]:
        return self.env.get_wrapper_attr("read_file")(Path(self.dataset))

    def seed(self, seed: int) -> None:
        self.env.reset(seed=seed)

    def reset(self) -> np.ndarray:
        return self.env.reset()[0]

    def step(self, action: np.ndarray) -> tuple:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, reward, terminated or truncated, info


def main(dataset: str, checkout: str, *flags: str) -> None:
    sys.path.insert(0, checkout)
    for name in "d4rl", "gym.envs.mujoco", "torch.utils.tensorboard":
        sys.modules[name] = mock.Mock()
    import gym
    from offlinerlkit.policy_trainer import MBPolicyTrainer

    train = MBPolicyTrainer.train

    def train_and_log_u(trainer: Any) -> None:
        step = trainer.policy.dynamics.step

        def logged_step(*arguments: np.ndarray) -> tuple:
            result = step(*arguments)
            trainer.logger.logkv_mean("rollout_info/u", result[-1]["penalty"].mean())
            return result

        trainer.policy.dynamics.step = logged_step
        train(trainer)

    MBPolicyTrainer.train = train_and_log_u
    gym.make = lambda name: OldEnv(name, dataset)
    sys.argv = [str(Path(checkout, "run_example/run_mopo.py")), *flags]
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main(*sys.argv[1:])
