"""Small Gymnasium environments for tests, registered on import."""

import os
import time
from pathlib import Path

import gymnasium as gym
import numpy as np

LOW, HIGH, LIMIT = np.float32([0, -3]), np.float32([4, 1]), 20


class Drift(gym.Env):
    """A point that falls off at |x| > 1. Its actions are neither centred nor in [-1, 1]."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (3,), np.float64)
    action_space = gym.spaces.Box(LOW, HIGH)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.np_random.uniform(-0.5, 0.5, 3)
        return self.state.copy(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.state += [0.15 * (action[0] - 2), 0.1 * (action[1] + 1), 0.01]
        return self.state.copy(), 1 - abs(self.state[0]), bool(abs(self.state[0]) > 1), False, {}

    def get_normalized_score(self, total_reward):
        return total_reward / 40


class DriftWithData(Drift):
    def get_dataset(self):
        return recording()


class Gated(Drift):
    """An episode notes its process in the folder `gate`, and waits for a file `open` there."""

    def __init__(self, gate):
        self.gate = Path(gate)

    def reset(self, **options):
        (self.gate / f"{os.getpid()}.pid").touch()
        while not (self.gate / "open").exists():
            time.sleep(0.01)
        return super().reset(**options)


class Faulty(Drift):
    def __init__(self, dies=False):
        self.dies = dies

    def step(self, action):
        if self.dies:
            os._exit(3)
        raise RuntimeError("the simulator broke")


class Adjustable(Drift):
    """Pays `pay` a step, never falls, and succeeds on its second step if it started above 0."""

    def __init__(self, pay=1, bound=None):
        self.pay = pay
        if bound:
            self.action_space = gym.spaces.Box(-bound, bound, (2,))

    def step(self, action):
        self.state[2] += 10
        return (
            self.state.copy(),
            self.pay,
            False,
            False,
            {"success": self.state[0] > 0 and 15 < self.state[2] < 25},
        )


class Goals(Drift):
    terminals_come_in_runs = True


class Filmed(Drift):
    """Can be rendered, and never falls."""

    metadata = Drift.metadata | {"render_modes": ["rgb_array"], "render_fps": 10}

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def step(self, action):
        return self.state.copy(), 0.0, False, False, {}

    def render(self):
        return np.zeros((16, 24, 3), np.uint8)


class DictObservations(Drift):
    observation_space = gym.spaces.Dict({"position": Drift.observation_space})


class Matrices(gym.Env):
    """Boxes with two axes, unbounded actions and no reference scores."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (3, 1))
    action_space = gym.spaces.Box(-np.inf, np.inf, (1, 2))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros((3, 1), np.float32), {}

    def step(self, action):
        assert action.shape == (1, 2)
        return np.ones((3, 1), np.float32), 1.0, False, False, {}


class HiddenWiring(gym.Env):
    """Steer a point to 0. In half of the episodes the action is reversed, which no single
    observation shows."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (1,), np.float64)
    action_space = gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.gain = self.np_random.uniform(-2, 2, 1), self.np_random.choice([0.5, -0.5])
        return self.state, {}

    def step(self, action):
        self.state = self.state + self.gain * action
        return self.state, -abs(self.state[0]), False, False, {}


for task in (
    Drift,
    DriftWithData,
    Gated,
    Faulty,
    Adjustable,
    Goals,
    Filmed,
    DictObservations,
    Matrices,
    HiddenWiring,
):
    gym.register(f"{task.__name__}-v0", task, max_episode_steps=LIMIT)
gym.register("Endless-v0", Adjustable)


def recording(episodes=30):
    """Random play in Drift, in D4RL's layout, with falls and timeouts."""
    env, rng, rows = gym.make("Drift-v0"), np.random.default_rng(0), []
    for episode in range(episodes):
        observation, ended = env.reset(seed=episode)[0], False
        while not ended:
            action = rng.uniform(LOW, HIGH).astype(np.float32)
            following, reward, terminated, truncated, _ = env.step(action)
            rows.append(
                (observation, action, reward, following, terminated, truncated and not terminated)
            )
            observation, ended = following, terminated or truncated
    keys = "observations", "actions", "rewards", "next_observations", "terminals", "timeouts"
    return {
        key: np.array(column, bool if key in ("terminals", "timeouts") else np.float32)
        for key, column in zip(keys, zip(*rows, strict=True), strict=True)
    }
