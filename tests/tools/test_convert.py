"""tools/convert.py, on Minari datasets and files of transitions."""

import shlex
import subprocess
import sys
import warnings

import convert
import gymnasium as gym
import h5py
import minari
import numpy as np
import pytest
from helpers import ROOT, harness, little_room, model_based, refusal, result, write_hdf5
from minari.data_collector import EpisodeBuffer
from notebook import write_episodes
from support.common import new_file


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
            entry_point = f"{gym.make(env).unwrapped.__module__}:{env[:-3]}"
            spec = gym.envs.registration.EnvSpec(env, entry_point, max_episode_steps=20)
            spec = gym.make(env).spec if env == "CartPole-v1" else spec
            minari.create_dataset_from_buffers("toy/random-v0", episodes, env=spec)
        return tmp_path / "minari/toy/random-v0"

    return write_minari


def test_a_dataset_that_minari_wrote_by_id_and_by_folder(write_minari, converted, arrays, capsys):
    folder = write_minari(arrays)
    for source in "toy/random-v0", folder, folder / "data":
        np.testing.assert_equal(converted(source, "--overwrite"), arrays)
    printed = capsys.readouterr().out
    assert f"30 episodes, {arrays['terminals'].sum()} terminals" in printed
    assert f"a mean return of {arrays['rewards'].sum() / 30:.4g}" in printed
    assert "--env toy_tasks:Drift-v0" in printed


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
    assert "[minari] extra" in refusal(converted, "toy/random-v0")


def record_with_minari(env, **options):
    """Five episodes of a real environment, as Minari's own tools store them."""
    episodes = []
    for seed in range(5):
        observations, steps = [env.reset(seed=seed)[0]], []
        while not (steps and any(steps[-1][2:])):
            observation, *outcome, _ = env.step(action := env.action_space.sample())
            observations.append(observation)
            steps.append((action, *outcome))
        if isinstance(observation, dict):
            observations = {key: np.stack([x[key] for x in observations]) for key in observation}
        keys = "actions", "rewards", "terminations", "truncations"
        columns = dict(zip(keys, map(np.array, zip(*steps, strict=True)), strict=True))
        episodes.append(EpisodeBuffer(observations=observations, **columns))
    with warnings.catch_warnings(action="ignore"):
        minari.create_dataset_from_buffers("real/random-v0", episodes, env=env, **options)
    return "real/random-v0"


def printed_settings(capsys):
    words = shlex.split(capsys.readouterr().out.split("Train with: ")[1])
    return {key[2:]: value for key, value in zip(words[::2], words[1::2], strict=True)}


@harness
def test_the_printed_flags_rebuild_the_recorded_environment(
    write_minari, converted, runner, capsys
):
    converted(record_with_minari(gym.make("Pendulum-v1", g=2.0, max_episode_steps=30)))
    env = runner.script.make_env(runner.config(**printed_settings(capsys)))
    assert (env.unwrapped.g, env.spec.max_episode_steps) == (2, 30)


@harness
def test_dictionaries_are_flattened_alike_and_scored(write_minari, converted, runner, capsys):
    env = gym.make("gymnasium_robotics:PointMaze_UMazeDense-v3", max_episode_steps=6)
    arrays = converted(record_with_minari(env, ref_min_score=-1, ref_max_score=3))
    settings = printed_settings(capsys) | {"env_package": "offline_tasks"}
    rebuilt = runner.script.make_env(runner.config(**settings))
    np.testing.assert_array_equal(rebuilt.reset(seed=1)[0], arrays["observations"][6])
    np.testing.assert_allclose(rebuilt.step(arrays["actions"][6])[0], arrays["observations"][7])
    outcome = result(runner.train(**settings))
    assert outcome["final_score"] == pytest.approx(25 * (outcome["final_return"] + 1))
    assert '"achieved_goal[1]", "desired_goal[0]"' in outcome["columns"]


def test_an_environment_that_cannot_be_rebuilt_gets_no_flag(write_minari, converted, capsys):
    converted(record_with_minari(gym.wrappers.ClipReward(gym.make("Pendulum-v1"), -1, 0)))
    printed = capsys.readouterr().out
    assert "cannot be rebuilt" in printed and "ClipReward" in printed and "--env" not in printed


def test_a_fault_names_its_episode(write_minari, converted, arrays):
    arrays["rewards"][np.flatnonzero(episode_ids(arrays) == 7)[1]] = np.nan
    assert "episode 7: rewards has NaN or infinity in row 1" in refusal(
        converted, write_minari(arrays)
    )


def renamed(arrays, **names):
    return {names.get(key, key): value for key, value in arrays.items()}


def episode_ids(arrays):
    ends = arrays["terminals"] | arrays["timeouts"]
    return ends.cumsum() - ends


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
    "singular names and an episode id": lambda a: renamed(
        a | {"timeouts": episode_ids(a)},
        timeouts="episode_id",
        next_observations="next_observation",
    ),
    "d3rlpy 1": lambda a: renamed(
        a | {"timeouts": a["terminals"] | a["timeouts"], "discrete_action": False, "version": 1},
        timeouts="episode_terminals",
    ),
    "objects beside": lambda a: a | {"infos": np.array([{}, {}])},
}


@pytest.mark.parametrize("form", FORMS)
def test_forms_of_transitions(converted, arrays, tmp_path, form):
    np.savez_compressed(tmp_path / "mine.npz", **FORMS[form](arrays))
    np.testing.assert_equal(converted(tmp_path / "mine.npz"), arrays)


def test_an_ambiguous_done_is_asked_about(converted, arrays, tmp_path):
    done = arrays["terminals"] | arrays.pop("timeouts")
    np.savez(
        source := tmp_path / "mine.npz", **renamed(arrays | {"terminals": done}, terminals="done")
    )
    assert "greatest length, 20. Pass --done terminal" in refusal(converted, source)
    at_limit = np.zeros(len(done), bool)
    at_limit[np.flatnonzero(done)[np.diff(np.flatnonzero(done), prepend=-1) == 20]] = True
    for flags, timeouts in [
        ("--done terminal", 0 * done),
        ("--done timeout", done),
        ("--step_limit 20", at_limit),
        ("--env Drift-v0", at_limit),
    ]:
        found = converted(source, "--overwrite", *flags.split())
        np.testing.assert_equal(
            [found["timeouts"], found["terminals"]], [timeouts, done ^ timeouts]
        )


def test_names_of_ones_own_and_no_terminals(converted, arrays, tmp_path):
    states = arrays["observations"]
    own = {"sensors/a": states[:, :2], "sensors/b": states[:, 2], "u": arrays["actions"]}
    own |= {"gain": arrays["rewards"], "trial": episode_ids(arrays)}
    flags = "--observations sensors/* --actions u --reward gain --episode trial"
    found = converted(write_hdf5(tmp_path / "mine.h5", own), *flags.split())
    np.testing.assert_equal(found["observations"], states)
    np.testing.assert_equal(found["timeouts"], arrays["terminals"] | arrays["timeouts"])
    assert not found["terminals"].any()


def test_a_file_of_d3rlpy_2(converted, arrays, tmp_path):
    file = {"columns": ["observations", "actions", "rewards", "terminated"], "num_episodes": 30}
    for i in range(30):
        rows = episode_ids(arrays) == i
        file[f"observations_{i}_0"], file[f"observations_{i}_1"] = np.hsplit(
            arrays["observations"][rows], [1]
        )
        file[f"actions_{i}"], file[f"rewards_{i}"] = (
            arrays["actions"][rows],
            arrays["rewards"][rows, None],
        )
        file[f"terminated_{i}"] = arrays["terminals"][rows][-1]
    del arrays["next_observations"]
    np.testing.assert_equal(converted(write_hdf5(tmp_path / "buffer.h5", file)), arrays)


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
    np.savez(tmp_path / "own.npz", **arrays, operator=np.zeros(3), timeout=arrays["rewards"])
    np.testing.assert_equal(converted(tmp_path / "own.npz"), arrays)
    assert "Not used: operator, timeout" in capsys.readouterr().out


def test_a_full_disk_gives_a_message_and_leaves_nothing(arrays, tmp_path):
    np.savez(tmp_path / "mine.npz", **arrays)
    command = [sys.executable, ROOT / "tools/convert.py", "mine.npz", "--output", "out.hdf5"]

    ended = subprocess.run(command, cwd=tmp_path, preexec_fn=little_room, capture_output=True)
    assert (ended.returncode, ended.stderr[:29]) == (1, b"error: cannot write out.hdf5:")
    assert [path.name for path in tmp_path.iterdir()] == ["mine.npz"]


def test_two_writers_of_one_path_lose_nothing_and_touch_no_other_file(tmp_path):
    (tmp_path / "keep.part.csv").write_text("mine")
    with pytest.raises(OSError, match="meanwhile"), new_file(tmp_path / "keep.csv", False) as slow:
        slow.write_text("slow")
        with new_file(tmp_path / "keep.csv", False) as quick:
            quick.write_text("quick")
    assert sorted(path.read_text() for path in tmp_path.iterdir()) == ["mine", "quick", "slow"]


def with_marks(arrays, **marks):
    return {key: x for key, x in arrays.items() if key not in ("terminals", "timeouts")} | marks


CONVENTIONS = {
    "--start first": lambda a, ends: with_marks(
        a, terminals=a["terminals"], first=np.roll(ends, 1)
    ),
    "--discount discount": lambda a, ends: with_marks(
        a, timeouts=a["timeouts"], discount=0.99 * ~a["terminals"]
    ),
    "--timeout done": lambda a, ends: with_marks(a, terminal=a["terminals"], done=ends),
    "--ignore infos/hot": lambda a, ends: a | {"infos/hot": a["rewards"] > np.median(a["rewards"])},
}


@pytest.mark.parametrize("flags", CONVENTIONS)
def test_a_flag_that_is_not_understood_stops_the_conversion(converted, arrays, tmp_path, flags):
    ends = arrays["terminals"] | arrays["timeouts"]
    source = write_hdf5(tmp_path / "mine.h5", CONVENTIONS[flags](arrays, ends))
    assert f"{flags.split()[1]} looks like a flag" in refusal(converted, source)
    np.testing.assert_equal(converted(source, *flags.split()), arrays)


def test_a_real_file_of_stable_baselines(converted, reference_dir, capsys):
    source = reference_dir / "data/logs/sb_expert_pendulum.npz"
    assert "episode_starts looks like a flag" in refusal(converted, source)
    found = converted(source, "--start", "episode_starts")
    assert found["timeouts"].sum() == 100
    assert found["rewards"].sum() / 100 == pytest.approx(-149.9, abs=0.05)


@pytest.mark.parametrize("stored", [True, False])
def test_the_reset_steps_of_a_vector_environment(converted, tmp_path, stored):
    envs, rows = gym.make_vec("Pendulum-v1", max_episode_steps=5), []
    state = envs.reset(seed=0)[0]
    for _ in range(17):
        following, *outcome, _ = envs.step(action := np.ones((1, 1)))
        rows.append((state, action, *outcome, state := following))
    keys = ["obs", "action", "reward", "terminated", "truncated", "next_obs"][: 5 + stored]
    columns = map(np.concatenate, zip(*rows, strict=True))
    np.savez(source := tmp_path / "mine.npz", **dict(zip(keys, columns, strict=False)))
    assert "--reset_steps drop" in refusal(converted, source)
    found = converted(source, "--reset_steps", "drop")
    assert found["timeouts"].tolist() == ([False] * 4 + [True]) * 3
    assert (found["rewards"] < 0).all()


def test_the_rewards_of_an_early_d3rlpy_file_are_a_row_late(converted, arrays, tmp_path):
    after = np.flatnonzero(arrays["terminals"] | arrays["timeouts"]) + 1
    before = np.r_[0, after[:-1]]
    last_states = arrays["next_observations"][after - 1]
    file = {"observations": np.insert(arrays["observations"], after, last_states, 0)}
    file["actions"] = np.insert(arrays["actions"], after, 0, 0)
    file |= {key: np.insert(arrays[key], before, 0) for key in ("rewards", "terminals")}
    file["episode_terminals"] = np.insert(0 * arrays["terminals"], after, 1)
    source = write_hdf5(tmp_path / "old.h5", file | {"discrete_action": False})
    np.testing.assert_equal(converted(source), arrays)


def test_a_share_of_the_episodes(converted, arrays, tmp_path):
    source = write_hdf5(
        tmp_path / "all.h5", arrays | {"metadata/columns": '{"actions": ["a", "b"]}'}
    )
    returns = np.bincount(episode_ids(arrays), arrays["rewards"])
    best = np.isin(episode_ids(arrays), returns.argsort()[-3:])
    found = converted(source, "--share", "0.1", "--best")
    np.testing.assert_equal(found, {key: x[best] for key, x in arrays.items()})
    with h5py.File(tmp_path / "out.hdf5") as file:
        assert b"the best 3 of its 30 episodes" in file["metadata/origin"][()]
        assert b'"a", "b"' in file["metadata/columns"][()]
    draws = [converted(source, "--overwrite", "--share=0.2", f"--seed={x}") for x in (1, 1, 2)]
    kept = [set(np.bincount(episode_ids(x), x["rewards"])) for x in draws]
    assert kept[0] == kept[1] != kept[2]
    assert len(kept[2]) == 6 and kept[2] < set(returns)


def test_episodes_from_python(arrays, tmp_path):
    episodes = []
    for i in range(30):
        own = {key: x[episode_ids(arrays) == i] for key, x in arrays.items()}
        states = np.r_[own["observations"], own["next_observations"][-1:]]
        episodes.append({key: own[key] for key in ("actions", "rewards")})
        episodes[-1] |= {"observations": states, "terminated": own["terminals"][-1]}
    write_episodes(path := tmp_path / "out.hdf5", iter(episodes))
    with h5py.File(path) as file:
        np.testing.assert_equal({key: file[key][:] for key in arrays}, arrays)
    with pytest.raises(FileExistsError):
        write_episodes(path, episodes)
    episodes[3]["observations"][0, 1] = -9999
    with pytest.raises(ValueError, match="has -9999"):
        write_episodes(path, episodes, overwrite=True)
    episodes[3]["actions"] = episodes[3]["actions"][1:]
    with pytest.raises(ValueError, match="episode 3: actions has shape"):
        write_episodes(path, episodes, overwrite=True)
