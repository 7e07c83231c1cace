"""Measures, on a finished CURE run, whether u rises away from the data, and alpha with it."""

from typing import Any

import torch
from scipy.stats import spearmanr
from torch import Tensor

STATES, REFERENCE, NEIGHBOUR = 2000, 100_000, 10


def sparsity(states: Tensor, reference: Tensor) -> Tensor:
    """How thin the data is around each state: the distance to its tenth nearest among the reference
    states."""
    nearest = (
        torch.cdist(some, reference).topk(NEIGHBOUR, largest=False).values
        for some in states.split(200)
    )
    return torch.cat([distances[:, -1] for distances in nearest])


def measure(agent: Any) -> dict[str, float]:
    """A scrambled state takes each entry from another row: each is typical of the data, and
    together they are not."""
    torch.manual_seed(0)
    data, order = agent.data, torch.randperm(len(agent.data.rewards))
    rows, others = order[:STATES], order[STATES : STATES + REFERENCE]
    observations, actions = data.observations[rows], agent.action_scaler(data.actions[rows])
    scrambled = observations.gather(0, torch.rand_like(observations).argsort(0))

    def u_at(observations: Tensor, actions: Tensor | None = None) -> Tensor:
        if actions is None:
            actions = agent.action_scaler(agent.policy()(observations))
        return agent.critics(agent.state_scaler(observations), actions).std(0)

    u, u_scrambled = u_at(observations), u_at(scrambled)
    alpha = agent.coefficient(agent.state_scaler(observations), u)
    thin = sparsity(agent.state_scaler(observations), agent.state_scaler(data.observations[others]))
    figures = {
        "u_data_action": u_at(observations, actions).median(),
        "u_policy_action": u.median(),
        "u_random_action": u_at(observations, 2 * torch.rand_like(actions) - 1).median(),
        "u_scrambled_state": u_scrambled.median(),
        "alpha_low": alpha.quantile(0.05),
        "alpha_median": alpha.median(),
        "alpha_high": alpha.quantile(0.95),
        "alpha_scrambled_state": agent.coefficient(
            agent.state_scaler(scrambled), u_scrambled
        ).median(),
        "rank_u_sparsity": spearmanr(u, thin).statistic,
        "rank_alpha_u": spearmanr(alpha, u).statistic,
        "rank_alpha_sparsity": spearmanr(alpha, thin).statistic,
    }
    return {key: float(value) for key, value in figures.items()}
