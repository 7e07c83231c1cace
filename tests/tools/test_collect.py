"""tools/collect.py."""

import json

import collect
import h5py
import numpy as np
import pytest
import td3_bc
import torch
from helpers import Counter, act, refusal
from toy_tasks import HIGH, LIMIT, LOW


@pytest.fixture
def record(tmp_path):
    def record(*flags, env="Drift-v0", output=tmp_path / "new" / "data.hdf5"):
        collect.main(
            [str(word) for word in ("--env", env, "--steps", "3e2", "--output", output, *flags)]
        )
        with h5py.File(output) as file:
            arrays = {key: file[key][:] for key in file if key != "metadata"}
            return (
                arrays,
                file["metadata/origin"][()].decode(),
                json.loads(file["metadata/recipe"][()]),
            )

    return record


def snapshot(path, mean, log_std=-20.0, distribution="tanh_gaussian", observation_size=3):
    sizes = {
        "fc0": (4, observation_size),
        "fc1": (4, 4),
        "last_fc": (2, 4),
        "last_fc_log_std": (2, 4),
    }
    layers = {f"{name}/weight": np.zeros(size) for name, size in sizes.items()}
    layers |= {"fc0/bias": np.ones(4), "fc1/bias": np.ones(4)}
    layers |= {"last_fc/bias": np.full(2, mean), "last_fc_log_std/bias": np.full(2, log_std)}
    np.savez(path, **layers, nonlinearity="relu", output_distribution=distribution)
    return path


def test_random_play_in_d4rls_layout(record):
    data, origin, recipe = record("--seed", 3)
    ends = data["terminals"] | data["timeouts"]
    assert {len(array) for array in data.values()} == {300}
    np.testing.assert_array_equal(
        (data["next_observations"][:-1] != data["observations"][1:]).any(1), ends[:-1]
    )
    np.testing.assert_array_equal(data["terminals"], np.abs(data["next_observations"][:, 0]) > 1)
    np.testing.assert_allclose(
        data["rewards"], 1 - np.abs(data["next_observations"][:, 0]), atol=1e-6
    )
    assert set(np.diff(np.flatnonzero(ends), prepend=-1)[data["timeouts"][ends]]) == {LIMIT}
    assert origin == "recorded in Drift-v0 from random, seed 3"
    assert (recipe["env"], recipe["policies"], recipe["steps"], recipe["seed"]) == (
        "Drift-v0",
        ["random"],
        300,
        3,
    )
    np.testing.assert_equal(record("--seed", 3, "--overwrite")[0], data)
    assert (record("--overwrite")[0]["actions"] != data["actions"]).any()


def test_snapshots_share_the_rows_and_no_episode(record, tmp_path):
    policies = (
        snapshot(tmp_path / "a.npz", 0.01),
        snapshot(tmp_path / "b.npz", -0.5, distribution="gaussian"),
    )
    data, _, recipe = record("--policy", *policies)
    np.testing.assert_allclose(data["actions"][:150] - [2, -1], 2 * np.tanh(0.01), atol=1e-5)
    np.testing.assert_allclose(data["actions"][150:] - [2, -1], -1, atol=1e-5)
    assert data["timeouts"][149]
    assert len(set(recipe["policy_sha256"])) == 2


def test_snapshot_actions_are_sampled(record, tmp_path):
    actions = record("--policy", snapshot(tmp_path / "a.npz", 0, log_std=-1))[0]["actions"]
    assert np.arctanh((actions - [2, -1]) / 2).std() == pytest.approx(np.exp(-1), rel=0.1)


def test_an_exported_policy(runner, record):
    path = runner.train() / "policy.pt2"
    data = record("--policy", path)[0]
    # A recurrent policy has no memory there.
    first = np.roll(data["terminals"] | data["timeouts"], 1)
    rows = np.flatnonzero(first)[1:] if runner.script.ALGORITHM == "moba" else slice(None)
    np.testing.assert_allclose(
        data["actions"][rows], act(path, torch.tensor(data["observations"][rows])), atol=1e-5
    )
    noisy = record("--policy", path, "--noise", 5, "--overwrite")[0]["actions"]
    np.testing.assert_array_equal([noisy.min(0), noisy.max(0)], [LOW, HIGH])
    assert "observation size is 3, the environment's 11" in refusal(
        record, "--policy", path, "--overwrite", env="hopper-medium-v2"
    )


def test_memory_is_cleared_for_each_episode(record, tmp_path):
    (tmp_path / "policy.pt2").write_bytes(td3_bc.export(Counter(), 3, ""))
    data = record("--policy", tmp_path / "policy.pt2")[0]
    episodes = np.split(data["actions"][:, 0], np.flatnonzero(data["terminals"]) + 1)[:-1]
    assert {tuple(episode[:4]) for episode in episodes} == {(2, 2, 2, 4)}


def test_a_stand_in_says_so_and_scores_as_its_snapshot(reference_dir, record):
    policy = reference_dir / "data/policies/dope/halfcheetah_online_1.npz"
    data, origin, _ = record("--policy", policy, "--steps", 3000, env="halfcheetah-medium-v2")
    assert origin.startswith("stand-in")
    assert 100 * (data["rewards"].sum() / 3 + 280.2) / 12415.2 == pytest.approx(48, abs=3)


def test_refusals(record, tmp_path):
    (tmp_path / "junk.pt2").write_text("junk")
    np.savez(tmp_path / "pickled.npz", **{"fc0/weight": np.array([{}])})
    assert "did you mean hopper-medium-v2?" in refusal(record, env="hoper-medium-v2")
    assert "not Discrete" in refusal(record, env="CartPole-v1")
    assert "No such file" in refusal(record, "--policy", tmp_path / "absent.npz")
    assert "not a zip file" in refusal(record, "--policy", tmp_path / "junk.pt2")
    assert "allow_pickle=False" in refusal(record, "--policy", tmp_path / "pickled.npz")
    assert "sizes are (5, 2)" in refusal(
        record, "--policy", snapshot(tmp_path / "a.npz", 0, observation_size=5)
    )
    assert "cannot record" in refusal(record, output=tmp_path / "junk.pt2" / "data.hdf5")
    assert not (tmp_path / "new").exists()


def test_an_existing_file_is_kept(record, tmp_path, capsys):
    (tmp_path / "mine.hdf5").write_text("precious")
    with pytest.raises(SystemExit):
        record(output=tmp_path / "mine.hdf5")
    assert "--overwrite" in capsys.readouterr().err
    assert (tmp_path / "mine.hdf5").read_text() == "precious"
