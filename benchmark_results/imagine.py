"""Plays halfcheetah's first 40 steps twice, in the simulator and in the fitted model, with each of
some policies.

    PYTHONPATH=tools:algorithms python benchmark_results/imagine.py \\
        models/dynamics-<digest>.pt POLICY...

A policy is an .npz snapshot or a policy.pt2. Loading a policy.pt2 can run code: load only files
that you trust.
"""

import sys
from typing import Any

import numpy as np
import torch
from mopo import Config, Dynamics, uncertainty
from support.common import make_env
from support.policies import Policy, load_policy

STEPS, STARTS, SPEED = 40, 20, 8  # SPEED is the forward speed's place in an observation


def play(env: Any, model: Dynamics, policy: Policy, seed: int, imagined: bool) -> dict[str, float]:
    """`error` is the norm of the elites' miss in the change of state and the reward, which u should
    match."""
    state, memory, us, errors = torch.tensor(env.reset(seed=seed)[0]).float(), None, [], []
    for _ in range(STEPS):
        action, memory = policy(state.numpy(), memory)
        mean, log_variance = model(state[None], torch.tensor(action).float()[None])
        us.append(uncertainty(log_variance.exp()).item())
        if imagined:
            elite = seed % model.n_elites
            state = state + torch.normal(mean[elite, 0], (log_variance[elite, 0] / 2).exp())[:-1]
        else:
            observation, reward, *_ = env.step(action)
            truth = torch.tensor([*(observation - state.numpy()), reward])
            errors.append((mean[: model.n_elites, 0] - truth).norm(dim=-1).mean().item())
            state = torch.tensor(observation).float()
    figures = {"speed": state[SPEED].item(), "u": float(np.mean(us))}
    return figures if imagined else figures | {"error": float(np.mean(errors))}


def main(cached: str, *policies: str) -> None:
    env: Any = make_env("halfcheetah-medium-v2", "offline_tasks")
    weights = torch.load(cached, "cpu", weights_only=True)["state"]
    model = Dynamics(17, 6, Config(n_models=len(weights["errors"]))).requires_grad_(False)
    model.load_state_dict(weights)
    torch.manual_seed(0)
    for name in policies:
        policy = load_policy(name, env, np.random.default_rng(0))
        for place in "simulator", "model":
            plays = [
                play(env, model, policy, seed, imagined=place == "model") for seed in range(STARTS)
            ]
            print(
                f"{name} in the {place}:",
                *(f"{key} {np.mean([p[key] for p in plays]):.2f}" for key in plays[0]),
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
