"""Measures and draws the papers' figures, for one run."""

from dataclasses import replace
from typing import Any

import matplotlib as mpl
import numpy as np
import torch
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from sklearn.manifold import TSNE

from support.opened import OpenRun

CONTEXTS = "learned", "noisy", "random"


def conservatism(
    opened: OpenRun, count: int, seed: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Observations from the data, with CURE's u and alpha at the policy's action."""
    agent, generator = opened.build_agent(opened.data), torch.Generator().manual_seed(seed)
    observations = agent.data.observations[
        torch.randperm(len(agent.data.rewards), generator=generator)[:count]
    ]
    states = agent.state_scaler(observations)
    actions = agent.action_scaler(agent.policy()(observations))
    u = agent.critics(states, actions).std(0)
    alpha_at = agent.alpha_at if hasattr(agent, "alpha_at") else agent.coefficient
    return observations.numpy(), u.numpy(), alpha_at(states, u).numpy()


def penalty_terms(
    opened: OpenRun, count: int, seed: int
) -> tuple[dict[str, Any], dict[int, float]]:
    """The same rollouts' metrics under each context, and mean omega by the number of members."""
    script, agent, metrics = opened.script, opened.build_agent(opened.data), {}
    bounds = script.healthy_bounds(agent.config, agent.data)
    agent.history.refresh_if_due(agent, 1)
    for context in CONTEXTS:
        agent.config = replace(agent.config, penalty_context=context, rollout_batch_size=count)
        rollouts = script.Rollouts(agent, bounds)
        if hasattr(rollouts, "measure_u"):  # the copy of an earlier script lacks it
            rollouts.measure_u()
        torch.manual_seed(seed)
        windows, metrics[context] = rollouts.generate(lambda own=rollouts: own.step(*own.draw()))

    valid = windows.valid.bool()
    rows = torch.randperm(int(valid.sum()))[:5000]
    states, actions = windows.states[:, :-1][valid][rows], windows.actions[:, 1:][valid][rows]
    mean, log_variance = agent.model(
        agent.state_scaler.invert(states), agent.action_scaler.invert(actions)
    )
    omega = {}
    # The best members come first, and omega does not depend on the policy's sd.
    for size in range(1, len(mean) + 1):
        terms = script.adaptive_weight(
            agent.config, torch.zeros_like(actions), mean[:size], log_variance[:size].exp()
        )
        omega[size] = float(terms["omega"].mean())
    return metrics, omega


def cure(
    title: str, observations: np.ndarray, u: np.ndarray, alpha: np.ndarray, seed: int
) -> Figure:
    standardized = (observations - observations.mean(0)) / (observations.std(0) + 1e-6)
    start = "pca" if observations.shape[1] > 1 else "random"
    points = TSNE(
        perplexity=min(30, (len(u) - 1) / 3), init=start, random_state=seed
    ).fit_transform(standardized)
    figure, order = Figure(figsize=(9, 4)), np.argsort(u)  # the few uncertain states go on top
    for axes, values, name in zip(
        figure.subplots(1, 2), (u, alpha), ("uncertainty u", "weight alpha"), strict=True
    ):
        # A few outliers would take all the colours.
        scale = mpl.colors.Normalize(*np.percentile(values, [1, 99]))
        dots = axes.scatter(
            *points[order].T, c=values[order], norm=scale, s=7, linewidths=0, rasterized=True
        )
        figure.colorbar(dots, extend="both")
        axes.set_title(name)
        axes.set_axis_off()
    correlation = (
        f", correlation {np.corrcoef(u, alpha)[0, 1]:.2f}" if np.ptp(u) and np.ptp(alpha) else ""
    )
    figure.suptitle(
        f"{title}\n{len(u):,} of the data's states by t-SNE{correlation}", fontsize="medium"
    )
    return figure


def moba(title: str, metrics: dict[str, Any], omega: dict[int, float]) -> Figure:
    figure = Figure(figsize=(11, 3.4))
    left, middle, right = figure.subplots(1, 3)
    steps = range(1, len(metrics["learned"]["epsilon_by_step"]) + 1)
    left.plot(steps, metrics["learned"]["epsilon_by_step"].tolist(), ".-")
    left.set(title="The policy's confidence", xlabel="rollout step", ylabel="epsilon")
    middle.plot(list(omega), list(omega.values()), ".-")
    middle.set(
        title="The members' disagreement", xlabel="ensemble size (the best members)", ylabel="omega"
    )
    for (context, logged), dashes in zip(metrics.items(), ("-", "--", ":"), strict=True):
        right.plot(steps, logged["penalty_by_step"].tolist(), f".{dashes}", label=context)
    right.set(title="The penalty, by context", xlabel="rollout step", ylabel="penalty")
    right.legend()
    for axes in left, middle, right:
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.suptitle(title, fontsize="medium")
    return figure
