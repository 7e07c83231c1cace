"""Measures, on a finished MOBA run, how well each penalty tracks the model's true error."""

from dataclasses import replace
from typing import Any

import torch
from scipy.stats import spearmanr
from support.probes import Rebuilt
from torch import Tensor
from truth import true_step

READINGS, ROLLOUTS = ("paper", "coverage", "fixed"), 200


def imagined_steps(rebuilt: Rebuilt, reading: str) -> dict[str, Tensor]:
    """A row for each step of the policy's rollouts.

    A reading changes only the rewards, so all take the same steps.
    """
    script, agent = rebuilt.script, rebuilt.agent
    agent.config = replace(agent.config, penalty=reading, rollout_batch_size=ROLLOUTS)
    rollouts, steps = script.Rollouts(agent, script.healthy_bounds(agent.config, agent.data)), []
    torch.manual_seed(0)
    rollouts.reset()
    for _ in range(agent.config.rollout_length):
        step = {"states": rollouts.states.clone()} | rollouts.step(*rollouts.draw())
        step["actions"] = agent.action_scaler.invert(rollouts.actions)
        steps.append({key: column[step["valid"]] for key, column in step.items()})
    return {key: torch.cat([step[key] for step in steps]) for key in steps[0]}


def true_error(model: Any, simulator: Any, states: Tensor, actions: Tensor) -> Tensor:
    """The norm of an elite's miss in (s' - s, r), averaged over the elites. It has u's units."""
    truth = torch.stack([true_step(simulator, *pair) for pair in zip(states, actions, strict=True)])
    return (model(states, actions)[0][: model.n_elites] - truth).norm(dim=-1).mean(0)


def measure(rebuilt: Rebuilt) -> dict[str, float]:
    """`rank_` is a rank correlation with the error.

    `worst_` is a mean over its top tenth, over the mean elsewhere.
    """
    rebuilt.agent.history.refresh_if_due(rebuilt.agent, 1)
    steps = {reading: imagined_steps(rebuilt, reading) for reading in READINGS}
    shared = steps["fixed"]
    error = true_error(
        rebuilt.agent.model, rebuilt.agent.data.task, shared["states"], shared["actions"]
    )
    signals = {reading: step["lambda"] * step["u"] for reading, step in steps.items()}
    signals |= {"epsilon": shared["epsilon"], "omega": shared["omega"]}
    worst = error >= error.quantile(0.9)
    figures = {f"rank_{name}": spearmanr(x, error).statistic for name, x in signals.items()}
    figures |= {
        f"worst_{name}": x[worst].mean() / x[~worst].mean()
        for name, x in (signals | {"error": error}).items()
    }
    return {key: float(value) for key, value in figures.items()}
