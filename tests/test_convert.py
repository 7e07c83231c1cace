"""tools/convert.py, on Minari datasets and files of transitions."""

import sys
import warnings

import convert
import gymnasium as gym
import h5py
import minari
import numpy as np
import pytest
from helpers import model_based, refusal, result
from minari.data_collector import EpisodeBuffer


@pytest.fixture
def converted(tmp_path):
    def converted(source, *flags):
        convert.main([str(source), "--output", str(tmp_path / "out.hdf5"), *flags])
        with h5py.File(tmp_path / "out.hdf5") as file:
            return {key: file[key][:] for key in file if key != "metadata"}

    return converted


@pytest.fixture
def write_minari(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))

    def write_minari(arrays, env="Drift-v0"):
        ends = np.flatnonzero(arrays["terminals"] | arrays["timeouts"])
        episodes = [
            EpisodeBuffer(
                observations=np.r_[
                    arrays["observations"][rows], arrays["next_observations"][rows[-1:]]
                ],
                actions=arrays["actions"][rows],
                rewards=arrays["rewards"][rows].tolist(),
                terminations=arrays["terminals"][rows].tolist(),
                truncations=arrays["timeouts"][rows].tolist(),
            )
            for rows in np.split(np.arange(ends[-1] + 1), ends[:-1] + 1)
        ]
        with warnings.catch_warnings(action="ignore"):  # of the missing author and description
            spec = gym.envs.registration.EnvSpec(
                env, f"{gym.make(env).unwrapped.__module__}:{env[:-3]}"
            )
            spec = gym.make(env).spec if env == "CartPole-v1" else spec
            minari.create_dataset_from_buffers("toy/random-v0", episodes, env=spec)
        return tmp_path / "minari/toy/random-v0"

    return write_minari


def test_a_dataset_that_minari_wrote_by_id_and_by_folder(write_minari, converted, arrays, capsys):
    folder = write_minari(arrays)
    for source in "toy/random-v0", folder, folder / "data":
        np.testing.assert_equal(converted(source, "--overwrite"), arrays)
    printed = capsys.readouterr().out
    assert f"{len(arrays['rewards'])} rows, {arrays['terminals'].sum()} terminals" in printed
    assert f"30 episodes, mean return {arrays['rewards'].sum() / 30:.1f}" in printed
    assert "--env Drift-v0" in printed


@model_based
def test_a_script_trains_on_the_result(write_minari, converted, runner, arrays, tmp_path):
    converted(write_minari(arrays))
    outcome = result(runner.train(dataset=tmp_path / "out.hdf5"))
    assert outcome["dataset_origin"] == "converted from Minari dataset toy/random-v0"
    assert outcome["dataset_sha256"] == runner.load(arrays).sha256


def test_minari_refusals(write_minari, converted, arrays, monkeypatch):
    write_minari(arrays | {"actions": np.zeros(len(arrays["rewards"]), int)}, env="CartPole-v1")
    assert "Discrete actions" in refusal(converted, "toy/random-v0")
    assert "minari download toy/other-v0" in refusal(converted, "toy/other-v0")
    monkeypatch.setitem(sys.modules, "minari", None)
    assert "pip install" in refusal(converted, "toy/random-v0")


def renamed(arrays, **names):
    return {names.get(key, key): value for key, value in arrays.items()}


FORMS = {
    "D4RL's names": lambda a: a,
    "Gymnasium's": lambda a: renamed(
        a, terminals="terminated", timeouts="truncated", observations="obs"
    ),
    "done for both endings": lambda a: renamed(
        a | {"terminals": a["terminals"] | a["timeouts"]}, terminals="dones"
    ),
    "columns of float64": lambda a: {
        key: value.astype(float).reshape(len(value), -1) for key, value in a.items()
    },
    "objects beside": lambda a: a | {"infos": np.array([{}, {}])},
}


@pytest.mark.parametrize("form", FORMS)
def test_forms_of_transitions(converted, arrays, tmp_path, form):
    np.savez_compressed(tmp_path / "mine.npz", **FORMS[form](arrays))
    np.testing.assert_equal(converted(tmp_path / "mine.npz"), arrays)


def test_done_without_timeouts_gets_a_notice(converted, arrays, tmp_path, capsys):
    del arrays["timeouts"]
    np.savez(tmp_path / "mine.npz", **renamed(arrays, terminals="done"))
    np.testing.assert_equal(converted(tmp_path / "mine.npz"), arrays)
    assert "taken as a true ending" in capsys.readouterr().out


FAULTS = {
    "no array named rewards or reward": lambda a: renamed(a, rewards="gains"),
    "actions has shape": lambda a: a | {"actions": a["actions"][1:]},
    "rewards has NaN or infinity in row 0": lambda a: a | {"rewards": a["rewards"] * np.nan},
    "next_observations has 2 columns, not 3": lambda a: a | {"next_observations": a["actions"]},
    "must be a plain array of numbers": lambda a: a | {"actions": a["actions"].astype(object)},
    "must hold numbers": lambda a: a | {"terminals": a["terminals"].astype(str)},
    "it has no rows": lambda a: {key: value[:0] for key, value in a.items()},
}


@pytest.mark.parametrize("fault", FAULTS)
def test_bad_transitions_write_nothing(converted, arrays, tmp_path, fault):
    np.savez(tmp_path / "mine.npz", **FAULTS[fault](arrays))
    assert fault in refusal(converted, tmp_path / "mine.npz")
    assert [path.name for path in tmp_path.iterdir()] == ["mine.npz"]


def test_bad_files_and_outputs(converted, arrays, tmp_path, capsys):
    source = tmp_path / "mine.npz"
    assert "No such file" in refusal(converted, source)
    np.savez(source, **arrays)
    converted(source)
    before = source.read_bytes(), (tmp_path / "out.hdf5").read_bytes()
    for flags, cause in (
        ([], "pass --overwrite"),
        (["--overwrite", "--output", str(source)], "outside the source"),
    ):
        with pytest.raises(SystemExit):
            converted(source, *flags)
        assert cause in capsys.readouterr().err
    assert source.read_bytes() == before[0]
    source.write_bytes(before[0][:1000])
    assert "not a whole .npz file" in refusal(converted, source, "--overwrite")
    assert (tmp_path / "out.hdf5").read_bytes() == before[1]


def test_keys_that_are_not_used_are_named(converted, arrays, tmp_path, capsys):
    np.savez(tmp_path / "own.npz", **arrays, operator=np.zeros(3), episode=arrays["rewards"])
    np.testing.assert_equal(converted(tmp_path / "own.npz"), arrays)
    assert "Not used: operator, episode" in capsys.readouterr().out
