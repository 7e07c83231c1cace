"""The simulators against steps recorded in D4RL's own, and policies trained on D4RL's data."""

import copy
import subprocess
import sys

import collect
import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.mujoco import MujocoEnv
from helpers import RECORDINGS

from offline_tasks.catalog import TASKS

ROBOTS = ["hopper", "halfcheetah", "walker2d"]


def replay(env, recorded):
    """Each recorded step's observation error, reward error and ending, from its recorded start."""
    for row, action in enumerate(recorded["actions"]):
        env.reset(seed=0)
        if "goal" in recorded:
            env.goal = recorded["goal"][row]
        if "ep_body_pos" in recorded:
            for name in "body_pos", "body_quat", "site_pos":
                getattr(env.model, name)[:] = recorded[f"ep_{name}"][recorded["episode"][row]]
        env.set_state(recorded["qpos"][row], recorded["qvel"][row])
        observation, reward, terminated, _, _ = env.step(action)
        yield (
            np.abs(observation - recorded["next_observations"][row]).max(),
            reward - recorded["rewards"][row],
            terminated,
        )


@pytest.mark.parametrize(
    ("name", "task", "inexact_steps"),
    [
        *[(robot, f"{robot}-medium-v2", 0) for robot in ROBOTS],
        ("antmaze-umaze", "antmaze-umaze-diverse-v2", 0),
        ("antmaze-medium", "antmaze-medium-play-v2", 0),
        ("antmaze-large", "antmaze-large-diverse-v2", 0),
        ("pen", "pen-human-v1", 0),
        ("relocate", "relocate-human-v1", 0),
        ("door", "door-human-v1", 5),
        ("hammer", "hammer-human-v1", 3),
    ],
)
def test_steps_match_d4rl(name, task, inexact_steps):
    recorded = dict(np.load(RECORDINGS / f"simulator/{name}.npz"))
    env = gym.make(task).unwrapped
    errors, reward_errors, terminals = np.transpose(list(replay(env, recorded)))
    assert (np.maximum(errors, np.abs(reward_errors)) > 1e-8).sum() <= inexact_steps
    assert np.abs(reward_errors).max() < 5e-3
    np.testing.assert_array_equal(terminals, recorded["terminals"])
    np.testing.assert_allclose(env.model.body_mass, recorded["body_mass"], atol=1e-12)


def assert_return_within_noise(task, act, episodes, d4rl_return, d4rl_error):
    env, returns = gym.make(task), np.zeros(episodes)
    for episode in range(episodes):
        observation, ended = env.reset(seed=episode)[0], False
        while not ended:
            observation, reward, *endings, _ = env.step(
                act(observation).clip(-1, 1).astype(np.float32)
            )
            returns[episode], ended = returns[episode] + reward, any(endings)
    error = returns.std() / np.sqrt(episodes)
    print(f"{task}: {returns.mean():.2f} +- {error:.2f}")
    assert abs(returns.mean() - d4rl_return) < 3 * np.hypot(d4rl_error, error)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "d4rl_return", "d4rl_error"),
    [
        ("hopper-medium-v2", 1756, 37),
        ("halfcheetah-medium-v2", 4992, 41),
        ("walker2d-medium-expert-v2", 4946, 13),
    ],
)
def test_clones_reach_their_d4rl_returns(reference_dir, task, d4rl_return, d4rl_error):
    clone = dict(np.load(reference_dir / f"data/policies/clones/{task}.npz"))

    def act(observation):
        x = (observation - clone["state_mean"]) / clone["state_std"]
        for layer in "l1", "l2":
            x = np.maximum(clone[f"{layer}.weight"] @ x + clone[f"{layer}.bias"], 0)
        return np.tanh(clone["l3.weight"] @ x + clone["l3.bias"])

    assert_return_within_noise(task, act, 40, d4rl_return, d4rl_error)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("hand", "d4rl_return", "d4rl_error"),
    [("door", 3014, 0), ("pen", 3439, 262), ("relocate", 4101, 274), ("hammer", 11498, 473)],
)
def test_dapg_experts_reach_their_d4rl_returns(reference_dir, hand, d4rl_return, d4rl_error):
    """Hammer's figure is d4rl 1.1's on these very seeds and action noise: its returns vary too much
    for any other."""
    rng = np.random.default_rng(0)
    expert = dict(np.load(reference_dir / f"data/policies/dapg/{hand}_dapg.npz"))

    def act(observation):
        x = (observation - expert["in_shift"]) / (expert["in_scale"] + 1e-8)
        for layer in "fc0", "fc1":
            x = np.tanh(expert[f"{layer}/weight"] @ x + expert[f"{layer}/bias"])
        mean = (expert["fc2/weight"] @ x + expert["fc2/bias"]) * expert["out_scale"] + expert[
            "out_shift"
        ]
        return rng.normal(mean, np.exp(expert["log_std"]))

    episodes = 200 if hand == "hammer" else 40  # its returns are near 0 or near 16,000
    assert_return_within_noise(f"{hand}-expert-v1", act, episodes, d4rl_return, d4rl_error)


@pytest.mark.slow
def test_the_umaze_policy_succeeds_as_often_as_in_d4rl(reference_dir):
    path = reference_dir / "data/policies/dope/antmaze_umaze_dapg_10.npz"
    policy = collect.load_policy(str(path), gym.make("antmaze-umaze-v2"), np.random.default_rng(0))
    assert_return_within_noise(
        "antmaze-umaze-v2", lambda observation: policy(observation, None)[0], 100, 0.57, 0.05
    )


@pytest.mark.parametrize(
    ("maze", "goal", "limit", "file"),
    [
        ("umaze", (0, 8), 700, "u-maze_noisy_multistart_False_multigoal_False"),
        ("umaze-diverse", (0, 8), 700, "u-maze_noisy_multistart_True_multigoal_True"),
        ("medium-play", (20, 20), 1000, "big-maze_noisy_multistart_True_multigoal_False"),
        ("medium-diverse", (20, 20), 1000, "big-maze_noisy_multistart_True_multigoal_True"),
        ("large-play", (32, 24), 1000, "hardest-maze_noisy_multistart_True_multigoal_False"),
        ("large-diverse", (32, 24), 1000, "hardest-maze_noisy_multistart_True_multigoal_True"),
    ],
)
def test_every_maze(maze, goal, limit, file):
    env = gym.make(f"antmaze-{maze}-v2")
    ant = env.unwrapped
    assert (env.spec.max_episode_steps, ant.task.file.name) == (
        limit,
        f"Ant_maze_{file}_sparse_fixed.hdf5",
    )
    starts, goals = map(
        np.array, zip(*[(env.reset(seed=seed)[0], ant.goal) for seed in range(200)], strict=True)
    )
    assert np.abs(starts[:, :2]).max() <= 0.1
    np.testing.assert_allclose(np.linalg.norm(starts[:, 3:7], axis=1), 1)
    assert starts[:, 15:].std() == pytest.approx(0.1, rel=0.1)
    assert 0 <= (goals - goal).min() < (goals - goal).max() <= 1.5
    np.testing.assert_allclose(goals.mean(0) - goal, 0.75, atol=0.1)

    def step_from(x, y, quaternion=(1, 0, 0, 0)):
        ant.set_state(np.r_[x, y, 0.75, quaternion, ant.init_qpos[7:]], np.zeros(14))
        return env.step(np.zeros(8, np.float32))[1:3]

    assert step_from(*ant.goal - [0.45, 0]) == (1, True)
    assert step_from(*ant.goal - [0.55, 0]) == (0, False)
    assert step_from(0, 0, (0, 1, 0, 0)) == (0, False)  # on its back


def test_walls_stop_the_ant():
    ant = gym.make("antmaze-umaze-v2").unwrapped
    ant.reset(seed=0)
    # Thrown at the wall that begins at y = 2.
    ant.set_state(ant.init_qpos, np.r_[0, 10, np.zeros(12)])
    assert max(ant.step(np.zeros(8))[0][1] for _ in range(10)) < 2


@pytest.mark.parametrize(
    ("hand", "sizes", "low", "high"),
    [
        ("pen", (45, 24, 100), 96.262799, 3076.8331017826877),
        ("door", (39, 28, 200), -56.512833, 2880.5693087298737),
        ("hammer", (46, 26, 200), -274.856578, 12794.134825156867),
        ("relocate", (39, 30, 200), -6.425911, 4233.877797728884),
    ],
)
@pytest.mark.parametrize("quality", ["human", "cloned", "expert"])
def test_every_hand(hand, sizes, low, high, quality):
    env = gym.make(f"{hand}-{quality}-v1")
    assert (
        *env.observation_space.shape,
        *env.action_space.shape,
        env.spec.max_episode_steps,
    ) == sizes
    assert [env.unwrapped.get_normalized_score(total) for total in (low, high)] == [0, 1]
    assert (env.unwrapped.task.file.folder, env.unwrapped.task.file.name) == (
        "hand_dapg_v1",
        f"{env.spec.id}.hdf5",
    )


def test_dropping_the_pen_ends_the_episode():
    pen = gym.make("pen-human-v1").unwrapped
    pen.reset(seed=0)
    pen.set_state(pen.init_qpos + 0.3 * np.eye(30)[25], pen.init_qvel)  # beside the hand
    steps = [pen.step(np.zeros(24)) for _ in range(40)]
    assert [step[2] for step in steps] == [step[0][26] < 0.075 for step in steps]
    assert (steps[0][2], steps[-1][2]) == (False, True)


@pytest.mark.parametrize(
    ("robot", "sizes", "low", "high"),
    [
        ("hopper", (11, 3), -20.272305, 3234.3),
        ("halfcheetah", (17, 6), -280.178953, 12135.0),
        ("walker2d", (17, 6), 1.629008, 4592.3),
    ],
)
@pytest.mark.parametrize(
    "quality", ["random", "medium", "expert", "medium-replay", "full-replay", "medium-expert"]
)
def test_every_locomotion_task(robot, sizes, low, high, quality):
    env = gym.make(f"{robot}-{quality}-v2")
    assert isinstance(env.unwrapped, MujocoEnv)
    assert (*env.observation_space.shape, *env.action_space.shape, env.spec.max_episode_steps) == (
        *sizes,
        1000,
    )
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


@pytest.mark.parametrize("task", ["hopper-expert-v2", "antmaze-large-play-v2", "door-human-v1"])
def test_a_copy_keeps_its_task_and_physics(task):
    env = gym.make(task).unwrapped
    twin = copy.deepcopy(env)
    assert twin.task == env.task
    np.testing.assert_array_equal(twin.model.body_mass, env.model.body_mass)
    np.testing.assert_array_equal(twin.model.geom_pos, env.model.geom_pos)


def test_importing_the_plug_in_does_not_load_mujoco():
    program = "import sys, gymnasium, offline_tasks; gymnasium.spec('hopper-medium-v2'); "
    program += "print('mujoco' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"


def test_only_antmaze_has_terminals_in_runs():
    tasks = "antmaze-umaze-v2", "hopper-medium-v2"
    found = [getattr(gym.make(task).unwrapped, "terminals_come_in_runs", False) for task in tasks]
    assert found == [True, False]
