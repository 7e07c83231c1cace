"""Measures, on a finished TD3+BC or CURE-TD3+BC run, whether its critics see a fall coming."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

STARTS, STEPS_BEFORE, HORIZON = 100, 10, 500  # later rewards would add under 1% at a discount of 0.99


def place(simulator: Any, observation: Tensor) -> None:
    """Put a locomotion robot where an observation shows it. That omits its x position, on which nothing depends."""
    simulator.reset(seed=0)
    state = np.r_[0, observation.numpy()]
    simulator.set_state(state[: simulator.model.nq], state[simulator.model.nq :])


def true_value(agent: Any, simulator: Any, observation: Tensor) -> float:
    """The discounted return that the policy earns from there, which is what Q estimates."""
    place(simulator, observation)
    policy, value = agent.policy(), 0.0
    for step in range(HORIZON):
        seen, reward, fell, *_ = simulator.step(policy(observation[None])[0].numpy())
        observation, value = torch.tensor(seen).float(), value + agent.config.discount**step * reward
        if fell:
            break
    return value


def measure(agent: Any, simulator: Any) -> dict[str, float]:
    """At states shortly before the data's falls. u is given as a multiple of its median over all the data."""
    torch.manual_seed(0)
    data, falls = agent.data, agent.data.terminals.nonzero()[:, 0]
    rows = falls[falls >= STEPS_BEFORE] - STEPS_BEFORE
    rows = rows[~data.ends[rows[:, None] + torch.arange(STEPS_BEFORE)].any(1)]  # in the same episode as the fall
    rows = rows[torch.randperm(len(rows))[:STARTS]]

    def q_at(rows: Tensor) -> Tensor:
        states = agent.state_scaler(data.observations[rows])
        return agent.critics(states, agent.actor(states))  # [critics, batch]

    q, anywhere = q_at(rows), q_at(torch.randint(len(data.rewards), (2000,)))
    return {
        "q": float(q.amin(0).mean()),
        "true_value": float(np.mean([true_value(agent, simulator, start) for start in data.observations[rows]])),
        "u_multiple": float(q.std(0).median() / anywhere.std(0).median()),
    }
