"""Policies from files, as functions that act on one observation."""

import io
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

# (observation, memory or None) -> (action, memory).
Policy = Callable[[np.ndarray, Any], tuple[np.ndarray, Any]]


def snapshot_policy(path: Path, space: gym.spaces.Box, rng: np.random.Generator) -> Policy:
    with np.load(path, allow_pickle=False) as file:
        layers = {
            name: (file[f"{name}/weight"], file[f"{name}/bias"])
            for name in ("fc0", "fc1", "last_fc", "last_fc_log_std")
        }
        nonlinearity = str(file["nonlinearity"])
        squashed = str(file["output_distribution"]) == "tanh_gaussian"
    if nonlinearity not in ("relu", "tanh"):
        raise ValueError(f"its nonlinearity must be relu or tanh, not {nonlinearity}")
    sizes = layers["fc0"][0].shape[1], len(layers["last_fc"][1])
    center, radius = (space.high + space.low).ravel() / 2, (space.high - space.low).ravel() / 2

    def linear(name: str, x: np.ndarray) -> np.ndarray:
        weight, bias = layers[name]
        return weight @ x + bias

    def act(x: np.ndarray, memory: None) -> tuple[np.ndarray, None]:
        if sizes != (x.size, center.size):
            raise ValueError(
                f"its observation and action sizes are {sizes}, the environment's "
                f"{x.size, center.size}"
            )
        for name in ("fc0", "fc1"):
            x = (
                np.maximum(linear(name, x), 0)
                if nonlinearity == "relu"
                else np.tanh(linear(name, x))
            )
        action = rng.normal(linear("last_fc", x), np.exp(linear("last_fc_log_std", x)))
        return center + radius * (np.tanh(action) if squashed else action), memory

    return act


class Exported:
    """The content of a policy's .pt2 file."""

    def __init__(self, content: bytes) -> None:
        import torch  # slow to import, and only this kind of policy needs it

        zipfile.ZipFile(io.BytesIO(content))  # torch would refuse it with a page of logs
        self.program = torch.export.load(io.BytesIO(content))
        self.module = self.program.module()
        observations, *memory = self.program.example_inputs[0]
        self.observation_size = observations.shape[1]
        self.memory_size = memory[0].shape[1] if memory else 0

    def scaler(self, what: str) -> tuple[Any, Any]:
        """The center and the radius of the `state` or the `action`."""
        weights = self.program.state_dict
        return weights[f"{what}_scaler.center"], weights[f"{what}_scaler.radius"]


def exported_policy(path: Path) -> Policy:
    import torch

    torch.set_num_threads(1)
    policy = Exported(path.read_bytes())

    @torch.no_grad()
    def act(observation: np.ndarray, memory: Any) -> tuple[np.ndarray, Any]:
        if observation.size != (size := policy.observation_size):
            raise ValueError(
                f"its observation size is {size}, the environment's {observation.size}"
            )
        batch = torch.from_numpy(observation)[None]
        if not policy.memory_size:
            return policy.module(batch)[0].numpy(), None
        memory = torch.zeros(1, policy.memory_size) if memory is None else memory
        actions, memory = policy.module(batch, memory)
        return actions[0].numpy(), memory

    return act


def load_policy(name: str, env: gym.Env, rng: np.random.Generator) -> Policy:
    """The named policy, once it has shown that it can act in `env`."""
    space, path = env.action_space, Path(name).expanduser()
    assert isinstance(space, gym.spaces.Box)
    if name == "random":
        return lambda observation, memory: (space.sample(), memory)
    if path.suffix not in (".npz", ".pt2"):
        raise ValueError("a policy is `random`, an .npz snapshot or a policy.pt2")
    policy = snapshot_policy(path, space, rng) if path.suffix == ".npz" else exported_policy(path)
    action, _ = policy(np.zeros(gym.spaces.flatdim(env.observation_space), np.float32), None)
    if action.size != space.low.size:
        raise ValueError(f"its action size is {action.size}, the environment's {space.low.size}")
    return policy
