"""D4RL's three locomotion robots: Gymnasium's v4 rewards and endings, on the corrected physics.

`healthy_bounds` is a pair of arrays. A learned model's rollout goes on while every entry of the
observation lies strictly between them. The limit of 100 guards against a diverging model.
"""

import numpy as np
from gymnasium.envs.mujoco.half_cheetah_v4 import HalfCheetahEnv
from gymnasium.envs.mujoco.hopper_v4 import HopperEnv
from gymnasium.envs.mujoco.walker2d_v4 import Walker2dEnv

from offline_tasks.physics import D4RLPhysics
from offline_tasks.task import OfflineTask


def _bounds(size: int, *leading: tuple[float, float]) -> tuple[np.ndarray, np.ndarray]:
    low, high = np.array([*leading, *[(-100.0, 100.0)] * (size - len(leading))]).T
    return low, high


class Hopper(OfflineTask, D4RLPhysics, HopperEnv):
    healthy_bounds = _bounds(11, (0.7, np.inf), (-0.2, 0.2))  # height, then pitch


class HalfCheetah(OfflineTask, D4RLPhysics, HalfCheetahEnv):
    healthy_bounds = _bounds(17)


class Walker2d(OfflineTask, D4RLPhysics, Walker2dEnv):
    healthy_bounds = _bounds(17, (0.8, 2.0), (-1.0, 1.0))  # height, then pitch
