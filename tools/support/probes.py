"""Rebuilds a run's agent with the run's own script, and measures what the papers' figures show."""

import sys
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch

from support.runs import Run
from support.shipped import find, import_script

CONTEXTS = "learned", "noisy", "random"


@dataclass
class Rebuilt:
    script: ModuleType
    agent: Any


def rebuild(run: Run, script_name: str, dataset: Path | None) -> Rebuilt:
    """On the CPU, in fp32, and without a change to the run folder."""
    path = find("script", script_name or run.result["algorithm"])
    script = import_script(path.resolve())
    if run.code[-1] != script.CODE:
        message = f"note: {path} is not the code that made this run; --script names another"
        print(message, file=sys.stderr)
    checkpoint = script.read_record(run.folder / "checkpoint.pt")
    settings = {"config": run.folder / "config.yaml", "device": "cpu"} | (
        {"dataset": dataset} if dataset else {}
    )
    config = script.parse_config([f"--{key}={value}" for key, value in settings.items()])
    if config.dataset and not Path(config.dataset).expanduser().exists():
        raise ValueError(
            f"its data, {config.dataset}, is not there; --dataset says where it is now"
        )
    data = script.load_data(config)
    if data.sha256 != run.result["dataset_sha256"]:
        raise ValueError(
            f"{config.dataset or config.env} is not the data that it trained on; "
            "pass that as --dataset"
        )
    agent = script.Agent(config, data)
    agent.load_state_dict(checkpoint["agent"])
    return Rebuilt(script, agent)


def conservatism(
    rebuilt: Rebuilt, count: int, seed: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Observations from the data, with CURE's u at the policy's deterministic action, and its
    alpha."""
    agent, generator = rebuilt.agent, torch.Generator().manual_seed(seed)
    observations = agent.data.observations[
        torch.randperm(len(agent.data.rewards), generator=generator)[:count]
    ]
    states = agent.state_scaler(observations)
    actions = agent.action_scaler(agent.policy()(observations))
    if rebuilt.script.ALGORITHM.endswith("cql"):  # its critics take several actions for each state
        actions = actions[:, None]
    u = agent.critics(states, actions).std(0).flatten()
    return observations.numpy(), u.numpy(), agent.coefficient(states, u).numpy()


def penalty_terms(
    rebuilt: Rebuilt, count: int, seed: int
) -> tuple[dict[str, Any], dict[int, float]]:
    """The metrics of the same rollouts under each context, and their mean omega by the number of
    members."""
    script, agent, metrics = rebuilt.script, rebuilt.agent, {}
    bounds = script.healthy_bounds(agent.config, agent.data)
    agent.history.refresh_if_due(agent, 1)
    for context in CONTEXTS:
        agent.config = replace(agent.config, penalty_context=context, rollout_batch_size=count)
        rollouts = script.Rollouts(agent, bounds)
        torch.manual_seed(seed)
        windows, metrics[context] = rollouts.generate(lambda own=rollouts: own.step(*own.draw()))

    valid = windows.valid.bool()
    rows = torch.randperm(int(valid.sum()))[:5000]
    states, actions = windows.states[:, :-1][valid][rows], windows.actions[:, 1:][valid][rows]
    mean, log_variance = agent.model(
        agent.state_scaler.invert(states), agent.action_scaler.invert(actions)
    )
    omega = {}
    for size in range(
        1, len(mean) + 1
    ):  # the best members come first; omega does not depend on the policy's sd
        terms = script.adaptive_weight(
            agent.config, torch.zeros_like(actions), mean[:size], log_variance[:size].exp()
        )
        omega[size] = float(terms["omega"].mean())
    return metrics, omega
