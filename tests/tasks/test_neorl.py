"""NeoRL's tasks and files."""

import json

import convert
import gymnasium as gym
import h5py
import numpy as np
import pytest
from helpers import model_based, refusal, result

from offline_tasks.catalog import TASKS

TASK, NAME = "neorl-hopper-low-v3", "Hopper-v3-low-1000-train-noise.npz"


@pytest.mark.parametrize(("robot", "size"), [("hopper", 12), ("halfcheetah", 18), ("walker2d", 18)])
def test_a_robot_is_d4rls_with_its_x_position_in_front(robot, size):
    env, d4rl = (
        gym.make(name).unwrapped for name in (f"neorl-{robot}-high-v3", f"{robot}-medium-v2")
    )
    (low, high), endings = env.healthy_bounds, []
    assert (env.observation_space.shape, low[0], high[0]) == ((size,), -np.inf, np.inf)
    for simulator in env, d4rl:
        simulator.reset(seed=0)
    for action in np.random.default_rng(0).uniform(-1, 1, (100, *env.action_space.shape)):
        (observation, reward, fell, *_), expected = env.step(action), d4rl.step(action)
        np.testing.assert_array_equal(observation, np.r_[env.data.qpos[0], expected[0]])
        assert (reward, fell) == expected[1:3]
        assert fell != ((low < observation) & (observation < high)).all()
        endings.append(fell)
    assert any(endings) == (robot != "halfcheetah")


def test_the_scores():
    assert [gym.make(TASK).unwrapped.get_normalized_score(total) for total in (5, 3294)] == [0, 1]


def test_the_addresses_and_sums_are_neorls(reference_dir, monkeypatch):
    monkeypatch.delenv("NEORL_BASE_URL")
    listed = json.loads((reference_dir / "data/neorl_files.json").read_text())
    files = [task.file for name, task in TASKS.items() if name.startswith("neorl")]
    assert {
        file.name: {"url": file.addresses()[0], "md5": file.checksum} for file in files
    } == listed


@pytest.fixture
def served(tmp_path, monkeypatch):
    """Three episodes: a fall, a time limit marked `done`, and one that only `index` ends."""
    monkeypatch.setenv("NEORL_BASE_URL", (tmp_path / "server").as_uri())
    states = np.zeros((31, 12), np.float32)
    states[:, 0], states[:, 1] = 50 * np.arange(31), 1.25
    following, done = states[1:].copy(), np.zeros((30, 1))
    following[9, 1], done[[9, 19]] = 0.5, 1
    arrays = {
        "obs": states[:-1],
        "next_obs": following,
        "action": np.zeros((30, 3)),
        "reward": np.ones((30, 1)),
    }
    (tmp_path / "server/Hopper-v3").mkdir(parents=True)
    np.savez(tmp_path / "server/Hopper-v3" / NAME, **arrays, done=done, index=[0, 10, 20, 25])
    return tmp_path / "server/Hopper-v3" / NAME


def assert_endings(dataset):
    assert np.flatnonzero(dataset["terminals"]).tolist() == [9]
    assert np.flatnonzero(dataset["timeouts"]).tolist() == [19, 24, 29]


def test_a_download_tells_falls_from_time_limits(served, capsys):
    assert_endings(gym.make(TASK).unwrapped.get_dataset())
    assert "warning: the MD5 sum" in capsys.readouterr().err


def test_a_cut_download_leaves_nothing(served, tmp_path):
    served.write_bytes(served.read_bytes()[:-50])
    with pytest.raises(OSError, match=r"not a whole \.npz file"):
        gym.make(TASK).unwrapped.get_dataset()
    assert not (tmp_path / "cache" / NAME).exists()


def test_a_robots_task_tells_its_falls_in_a_converted_file(served, tmp_path):
    flags = [str(served), "--output", str(tmp_path / "out.hdf5")]
    assert "size 12, but the task's have 18" in refusal(
        convert.main, [*flags, "--env", "neorl-walker2d-low-v3"]
    )
    convert.main([*flags, "--env", TASK])
    with h5py.File(tmp_path / "out.hdf5") as file:
        assert_endings(file)


def test_a_domain_that_is_no_robot_converts_by_its_index(served, tmp_path):
    convert.main([str(served), "--output", str(tmp_path / "out.hdf5"), "--done", "timeout"])
    with h5py.File(tmp_path / "out.hdf5") as file:
        assert np.flatnonzero(file["timeouts"]).tolist() == [9, 19, 24, 29]


@model_based
def test_a_script_trains_on_the_task(served, runner):
    task = {
        "env": TASK,
        "env_package": "offline_tasks",
        "dataset": "",
        "healthy_low": "",
        "healthy_high": "",
    }
    assert result(runner.train(**task, max_timesteps=2))["dataset_return"] == 7.5
