"""The simulators against steps recorded in D4RL's own, and against policies trained on D4RL's data."""

import copy
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.mujoco import MujocoEnv

from offline_tasks.catalog import TASKS

ROBOTS = ["hopper", "halfcheetah", "walker2d"]


def replay(env, recorded):
    """Each recorded step's observation error, reward error and ending, from its recorded start."""
    for row, action in enumerate(recorded["actions"]):
        env.reset(seed=0)
        env.set_state(recorded["qpos"][row], recorded["qvel"][row])
        observation, reward, terminated, _, _ = env.step(action)
        yield (
            np.abs(observation - recorded["next_observations"][row]).max(),
            reward - recorded["rewards"][row],
            terminated,
        )


@pytest.mark.parametrize("robot", ROBOTS)
def test_steps_match_d4rl(reference_dir, robot):
    recorded = dict(np.load(reference_dir / f"reference/simulator/{robot}.npz"))
    env = gym.make(f"{robot}-medium-v2").unwrapped
    errors, reward_errors, terminals = np.transpose(list(replay(env, recorded)))
    assert errors.max() < 1e-9
    assert np.abs(reward_errors).max() < 1e-9
    np.testing.assert_array_equal(terminals, recorded["terminals"])
    np.testing.assert_allclose(env.model.body_mass, recorded["body_mass"], atol=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "d4rl_return", "d4rl_error"),
    [("hopper-medium-v2", 1756, 37), ("halfcheetah-medium-v2", 4992, 41), ("walker2d-medium-expert-v2", 4946, 13)],
)
def test_clones_reach_their_d4rl_returns(reference_dir, task, d4rl_return, d4rl_error):
    clone, env = dict(np.load(reference_dir / f"data/policies/clones/{task}.npz")), gym.make(task)
    returns = np.zeros(40)
    for episode in range(len(returns)):
        observation, ended = env.reset(seed=episode)[0], False
        while not ended:
            x = (observation - clone["state_mean"]) / clone["state_std"]
            for layer in "l1", "l2":
                x = np.maximum(clone[f"{layer}.weight"] @ x + clone[f"{layer}.bias"], 0)
            observation, reward, *endings, _ = env.step(np.tanh(clone["l3.weight"] @ x + clone["l3.bias"]))
            returns[episode], ended = returns[episode] + reward, any(endings)
    assert abs(returns.mean() - d4rl_return) < 3 * np.hypot(d4rl_error, returns.std() / np.sqrt(len(returns)))


@pytest.mark.parametrize(
    ("robot", "sizes", "low", "high"),
    [
        ("hopper", (11, 3), -20.272305, 3234.3),
        ("halfcheetah", (17, 6), -280.178953, 12135.0),
        ("walker2d", (17, 6), 1.629008, 4592.3),
    ],
)
@pytest.mark.parametrize("quality", ["random", "medium", "expert", "medium-replay", "full-replay", "medium-expert"])
def test_every_locomotion_task(robot, sizes, low, high, quality):
    env = gym.make(f"{robot}-{quality}-v2")
    assert isinstance(env.unwrapped, MujocoEnv)
    assert (*env.observation_space.shape, *env.action_space.shape, env.spec.max_episode_steps) == (*sizes, 1000)
    assert [env.unwrapped.get_normalized_score(total) for total in (low, high)] == [0, 1]
    assert TASKS[env.spec.id].file.name == f"{robot}_{quality.replace('-', '_')}-v2.hdf5"


@pytest.mark.parametrize("robot", ROBOTS)
def test_healthy_bounds_tell_the_endings(robot):
    env = gym.make(f"{robot}-medium-v2")
    env.action_space.seed(0)
    low, high = env.unwrapped.healthy_bounds
    env.reset(seed=0)
    for _ in range(500):
        observation, _, terminated, _, _ = env.step(env.action_space.sample())
        assert terminated != ((low < observation) & (observation < high)).all()
        if terminated:
            env.reset()


def test_a_copy_keeps_its_task_and_physics():
    env = gym.make("hopper-expert-v2").unwrapped
    twin = copy.deepcopy(env)
    assert twin.task == env.task
    assert twin.model.body_mass.sum() == pytest.approx(15.27, abs=0.01)


def test_importing_the_plug_in_does_not_load_mujoco():
    program = "import sys, gymnasium, offline_tasks; gymnasium.spec('hopper-medium-v2'); print('mujoco' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"
