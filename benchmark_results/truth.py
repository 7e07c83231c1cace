"""What a locomotion simulator really does from a given observation, to hold a critic or a model
against."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

HORIZON = 500  # later rewards would add under 1% at a discount of 0.99


def place(simulator: Any, observation: Tensor) -> None:
    """Put the robot where an observation shows it.

    That omits its x position, on which nothing depends.
    """
    simulator.reset(seed=0)
    state = np.r_[0, observation.numpy()]
    simulator.set_state(state[: simulator.model.nq], state[simulator.model.nq :])


def true_step(simulator: Any, observation: Tensor, action: Tensor) -> Tensor:
    """(s' - s, r), which is what the model predicts."""
    place(simulator, observation)
    seen, reward, *_ = simulator.step(action.numpy())
    return torch.tensor([*(seen - observation.numpy()), reward]).float()


def true_value(agent: Any, simulator: Any, observation: Tensor) -> float:
    """The discounted return that the policy earns from there, which is what Q estimates."""
    place(simulator, observation)
    policy, value = agent.policy(), 0.0
    for step in range(HORIZON):
        seen, reward, fell, *_ = simulator.step(policy(observation[None])[0].numpy())
        observation = torch.tensor(seen).float()
        value = value + agent.config.discount**step * reward
        if fell:
            break
    return value
