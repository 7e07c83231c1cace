"""`recorded-v0`: another package's environment, in the form that its converted dataset has."""

from typing import Any

import gymnasium as gym
import numpy as np


def flatten(space: gym.Space, value: Any, batch: tuple[int, ...] = ()) -> np.ndarray:
    """A dictionary's entries go side by side in the order of their names."""
    if isinstance(space, gym.spaces.Dict):
        parts = [flatten(space[key], value[key], batch) for key in sorted(space.keys())]
        return np.concatenate(parts, axis=-1)
    if not isinstance(space, gym.spaces.Box):
        raise ValueError(f"it has {type(space).__name__} observations; only Box and Dict work")
    return np.asarray(value, np.float32).reshape(*batch, -1)


def entry_names(space: gym.Space, name: str = "") -> list[str]:
    """What each entry of a flattened observation is."""
    if isinstance(space, gym.spaces.Dict):
        prefix = f"{name}/" if name else ""
        return [x for key in sorted(space.keys()) for x in entry_names(space[key], prefix + key)]
    return [f"{name}[{i}]" for i in range(gym.spaces.flatdim(space))]


class Recorded(gym.Env):
    """Not a wrapper, since the scripts ask `env.unwrapped` for the score."""

    def __init__(
        self,
        env: str,
        kwargs: dict[str, Any] | None = None,
        reference_returns: list[float] | None = None,
        render_mode: str | None = None,
    ) -> None:
        options: Any = (kwargs or {}) | ({"render_mode": render_mode} if render_mode else {})
        self.env = gym.make(env, max_episode_steps=-1, **options)  # the limit is this one's
        self.metadata, self.render_mode = self.env.metadata, render_mode
        self.action_space = self.env.action_space
        size = gym.spaces.flatdim(self.env.observation_space)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (size,))
        if reference_returns:
            low, high = reference_returns
            self.get_normalized_score = lambda total_reward: (total_reward - low) / (high - low)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        observation, info = self.env.reset(seed=seed, options=options)
        return flatten(self.env.observation_space, observation), info

    def step(self, action: np.ndarray) -> tuple[np.ndarray, Any, bool, bool, dict]:
        observation, *rest = self.env.step(action)
        return flatten(self.env.observation_space, observation), *rest  # type: ignore[return-value]

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()
