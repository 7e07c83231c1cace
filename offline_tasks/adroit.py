"""Adroit: Gymnasium-Robotics 1.4.2's four hands, with D4RL's contacts, rewards and endings."""

import contextlib
import io
from typing import Any

import mujoco
import numpy as np

from offline_tasks.task import OfflineTask

# On import it prints a notice about the reach reward, which this module corrects.
with contextlib.redirect_stderr(io.StringIO()):
    from gymnasium_robotics.envs import adroit_hand

Step = tuple[np.ndarray, float, bool, bool, dict[str, Any]]


def _charge_for_reach(step: Step, palm_to_object: np.ndarray) -> Step:
    """D4RL charges 0.1 for each metre between palm and object.

    Gymnasium-Robotics 1.4.2 pays that instead.
    """
    observation, reward, terminated, truncated, info = step
    return (
        observation,
        reward - 0.2 * float(np.linalg.norm(palm_to_object)),
        terminated,
        truncated,
        info,
    )


class Hand(OfflineTask):
    model: mujoco.MjModel

    def __init__(self, task: str, **options: Any) -> None:
        super().__init__(task, **options)
        # MuJoCo's newer convex collider finds other contacts on cylinders: the pen, the hammer, the
        # door's handle.
        self.model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_NATIVECCD


class Pen(Hand, adroit_hand.AdroitHandPenEnv):
    def step(self, action: np.ndarray) -> Step:
        observation, reward, _, truncated, info = super().step(action)
        dropped = bool(observation[26] < 0.075)
        return observation, reward, dropped, truncated, info


class Door(Hand, adroit_hand.AdroitHandDoorEnv):
    def step(self, action: np.ndarray) -> Step:
        step = super().step(action)
        return _charge_for_reach(step, step[0][35:38])


class Hammer(Hand, adroit_hand.AdroitHandHammerEnv):
    def step(self, action: np.ndarray) -> Step:
        step = super().step(action)
        return _charge_for_reach(step, step[0][33:36] - step[0][36:39])


class Relocate(Hand, adroit_hand.AdroitHandRelocateEnv):
    def step(self, action: np.ndarray) -> Step:
        step = super().step(action)
        return _charge_for_reach(step, step[0][30:33])
