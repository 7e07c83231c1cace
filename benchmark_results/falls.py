"""Measures, on a finished TD3+BC or CURE-TD3+BC run, whether its critics see a fall coming."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from truth import true_value

STARTS, STEPS_BEFORE = 100, 10


def measure(agent: Any, simulator: Any) -> dict[str, float]:
    """At states shortly before the data's falls.

    u is given as a multiple of its median over all the data.
    """
    torch.manual_seed(0)
    data, falls = agent.data, agent.data.terminals.nonzero()[:, 0]
    rows = falls[falls >= STEPS_BEFORE] - STEPS_BEFORE
    # In the same episode as the fall.
    rows = rows[~data.ends[rows[:, None] + torch.arange(STEPS_BEFORE)].any(1)]
    rows = rows[torch.randperm(len(rows))[:STARTS]]

    def q_at(rows: Tensor) -> Tensor:
        states = agent.state_scaler(data.observations[rows])
        return agent.critics(states, agent.actor(states))  # [critics, batch]

    q, anywhere = q_at(rows), q_at(torch.randint(len(data.rewards), (2000,)))
    return {
        "q": float(q.amin(0).mean()),
        "true_value": float(
            np.mean([true_value(agent, simulator, start) for start in data.observations[rows]])
        ),
        "u_multiple": float(q.std(0).median() / anywhere.std(0).median()),
    }
