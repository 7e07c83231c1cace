"""offline_tasks.legacy, against a small imitation of gym and d4rl: the real ones need another
environment."""

import importlib
import sys
from types import ModuleType, SimpleNamespace

import gymnasium
import numpy as np
import pytest
import toy_tasks
from helpers import harness, result

import offline_tasks


class OldEnv:
    """Drift behind gym 0.23's interface, with d4rl's two methods."""

    def __init__(self, name):
        self.unwrapped, self.drift = self, gymnasium.make("Drift-v0")
        self.observation_space = self.drift.observation_space
        self.action_space = (
            gymnasium.spaces.Discrete(2) if "minigrid" in name else self.drift.action_space
        )

    def seed(self, seed):
        self.drift.reset(seed=seed)

    def reset(self):
        return self.drift.reset()[0]

    def step(self, action):
        observation, reward, terminated, truncated, _ = self.drift.step(action)
        info = {"TimeLimit.truncated": not terminated} if truncated else {}
        return observation, reward, terminated or truncated, info

    def get_dataset(self):
        return toy_tasks.recording()

    def get_normalized_score(self, total_reward):
        return total_reward / 1000


@pytest.fixture(autouse=True)
def untouched_registry():
    before = dict(gymnasium.registry)
    yield
    gymnasium.registry.clear()
    gymnasium.registry.update(before)
    sys.modules.pop("offline_tasks.legacy", None)
    vars(offline_tasks).pop("legacy", None)


@pytest.fixture
def old_stack(monkeypatch):
    names = {
        "hopper-medium-v2": "d4rl.a:b",
        "maze2d-umaze-v1": "d4rl.c:d",
        "minigrid-v0": "d4rl.e:f",
        "Old-v0": "gym:g",
    }
    specs = [
        SimpleNamespace(id=name, entry_point=entry, max_episode_steps=20)
        for name, entry in names.items()
    ]
    for name in "gym", "d4rl", "mujoco_py", "mjrl":
        monkeypatch.setitem(sys.modules, name, ModuleType(name))
    registry = SimpleNamespace(all=lambda: specs)
    vars(sys.modules["gym"]).update(
        make=OldEnv, spaces=gymnasium.spaces, envs=SimpleNamespace(registry=registry)
    )


def test_it_replaces_the_plug_ins_tasks(old_stack):
    legacy = importlib.import_module("offline_tasks.legacy")
    assert isinstance(gymnasium.make("hopper-medium-v2").unwrapped, legacy.LegacyTask)
    assert {"walker2d-medium-v2", "Old-v0"}.isdisjoint(gymnasium.registry)
    with pytest.raises(TypeError, match="Discrete"):
        gymnasium.make("minigrid-v0")


@pytest.mark.parametrize(("push", "endings"), [(2, [False, True]), (4, [True, False])])
def test_seeds_falls_and_timeouts(old_stack, push, endings):
    env = importlib.import_module("offline_tasks.legacy").LegacyTask("maze2d-umaze-v1")
    np.testing.assert_array_equal(env.reset(seed=3)[0], env.reset(seed=3)[0])
    while not any(seen := env.step(np.float32([push, 0]))[2:4]):
        pass
    assert list(seen) == endings


@harness
def test_a_script_takes_simulator_data_and_score_from_d4rl(old_stack, runner):
    outcome = result(
        runner.train(env="maze2d-umaze-v1", env_package="offline_tasks.legacy", dataset="")
    )
    assert outcome["final_score"] == pytest.approx(outcome["final_return"] / 10)
    assert outcome["dataset_origin"] == "the task's own"


@harness
def test_without_the_old_stack_the_message_says_how_to_install_it(runner, monkeypatch):
    monkeypatch.setitem(sys.modules, "gym", None)
    assert "requirements-legacy.txt" in runner.refuse(
        env="maze2d-umaze-v1", env_package="offline_tasks.legacy"
    )
