"""Reading D4RL's layout: its ordinary forms, its episodes, and what is refused."""

import h5py
import numpy as np
import pytest
import torch
from helpers import act, model_free, result, write_hdf5
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st
from toy_tasks import HIGH, LIMIT, LOW


def without(arrays, *keys):
    return {key: value for key, value in arrays.items() if key not in keys}


def columns(arrays, *keys):
    return arrays | {key: arrays[key][:, None] for key in keys}


def typed(arrays, dtype, *keys):
    return arrays | {key: arrays[key].astype(dtype) for key in keys}


def true_returns(arrays):
    ends = np.flatnonzero(arrays["terminals"] | arrays["timeouts"])
    return [episode.sum() for episode in np.split(arrays["rewards"], ends + 1)[:-1]]


FORMS = {
    "columns": lambda a: columns(a, "rewards", "terminals", "timeouts"),
    "float flags": lambda a: typed(a, np.float32, "terminals", "timeouts"),
    "integer flags": lambda a: typed(a, np.uint8, "terminals", "timeouts"),
    "float64": lambda a: typed(a, np.float64, *a),
    "big-endian": lambda a: typed(a, ">f4", "observations", "rewards"),
    "no timeouts": lambda a: without(a, "timeouts"),
    "extras": lambda a: a | {"infos/qpos": np.full((3, 2), np.nan), "metadata/algorithm": "SAC", "metadata/epoch": 3},
}


def test_the_clean_file(runner, arrays):
    data = runner.load(arrays)
    assert arrays["terminals"].any() and arrays["timeouts"].any()
    for key in "observations", "actions", "rewards", "next_observations", "terminals":
        np.testing.assert_array_equal(getattr(data, key), arrays[key])
    np.testing.assert_array_equal(data.ends, arrays["terminals"] | arrays["timeouts"])
    np.testing.assert_allclose(data.returns, true_returns(arrays), rtol=1e-5)
    np.testing.assert_array_equal([data.action_low, data.action_high], [LOW, HIGH])


@pytest.mark.parametrize("form", FORMS)
def test_ordinary_forms_load_as_the_clean_one(runner, arrays, form):
    clean, data = runner.load(arrays), runner.load(FORMS[form](arrays))
    assert data.sha256 == clean.sha256
    np.testing.assert_array_equal(data.returns, clean.returns)


@pytest.mark.parametrize("missing", [["next_observations"], ["next_observations", "timeouts"]])
def test_without_next_states_no_transition_crosses_a_reset(runner, arrays, missing):
    data, kept = runner.load(without(arrays, *missing)), ~arrays["timeouts"]
    for key in "observations", "actions", "rewards", "terminals":
        np.testing.assert_array_equal(getattr(data, key), arrays[key][kept])
    expected = np.where(arrays["terminals"][:, None], arrays["observations"], arrays["next_observations"])
    np.testing.assert_array_equal(data.next_observations, expected[kept])
    np.testing.assert_array_equal(data.ends, (arrays["terminals"] | np.roll(arrays["timeouts"], -1))[kept])
    np.testing.assert_allclose(data.returns, true_returns(arrays), rtol=1e-5)


@pytest.mark.parametrize("missing", [[], ["timeouts"], ["next_observations"], ["next_observations", "timeouts"]])
def test_an_unfinished_last_episode_trains_but_has_no_return(runner, arrays, missing):
    data = runner.load(without({key: value[:-2] for key, value in arrays.items()}, *missing))
    np.testing.assert_allclose(data.returns, true_returns(arrays)[:-1], rtol=1e-5)
    np.testing.assert_array_equal(data.observations[-1], arrays["observations"][-3 - ("next_observations" in missing)])
    assert data.ends[-1]


def test_runs_of_terminals_keep_their_rewards_and_end_no_episode(runner):
    near_goal = np.array([0, 1, 1, 0, 1, 1] + [0] * 6 + [0, 0, 1, 1, 1, 0], bool)
    rows = np.arange(18, dtype=np.float32)
    arrays = {"observations": np.tile(rows[:, None], 3), "actions": np.zeros((18, 2)), "rewards": near_goal * 1.0}
    data = runner.load(arrays | {"terminals": near_goal, "timeouts": rows % 6 == 5})
    assert data.rewards.sum() == 7
    assert data.returns.tolist() == [1, 0, 1]  # as the simulator counts: up to the first terminal
    assert data.observations[data.ends, 0].tolist() == [5, 10, 16]
    assert torch.equal(data.observations[:, 0] // 6, data.next_observations[:, 0] // 6)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.tuples(st.integers(1, LIMIT), st.booleans()), min_size=1, max_size=8), st.booleans(), st.booleans())
def test_episodes_are_recovered_from_any_clues(script, episodes, has_timeouts, has_next):
    lengths = np.array([length if fell else LIMIT for length, fell in episodes])
    instant_falls = (lengths[1:] == 1).sum()  # too many are AntMaze's form: terminals in runs, which end no episode
    assume(has_next or not has_timeouts or not instant_falls or 2 * instant_falls < sum(fell for _, fell in episodes))
    rows = np.arange(lengths.sum(), dtype=np.float32)[:, None]
    ends, terminals = np.zeros((2, len(rows), 1), np.float32)
    ends[lengths.cumsum() - 1, 0], terminals[lengths.cumsum() - 1, 0] = 1, [fell for _, fell in episodes]
    arrays = {"observations": rows, "rewards": np.ones_like(rows), "terminals": terminals}
    arrays |= {"timeouts": ends - terminals} if has_timeouts else {}
    arrays |= {"next_observations": rows + 1 - ends / 2} if has_next else {}
    found, returns = script.find_episodes(arrays, LIMIT)
    assert found.tolist() == ends[:, 0].astype(bool).tolist()
    assert returns.tolist() == lengths.tolist()


def test_actions_just_outside_are_clipped(runner, arrays):
    arrays["actions"][3] = HIGH + 0.1
    np.testing.assert_array_equal(runner.load(arrays).actions[3], HIGH)


def test_without_an_environment_the_datas_range_bounds_the_actions(runner, arrays):
    arrays["actions"][:, 1] = 0.25  # never varies
    folder = runner.train(env="", dataset=write_hdf5(runner.dataset, arrays))
    actions = act(folder / "policy.pt2", 1000 * torch.randn(99, 3))
    low, high = arrays["actions"][:, 0].min(), arrays["actions"][:, 0].max()
    assert low - 1e-5 <= actions[:, 0].min() and actions[:, 0].max() <= high + 1e-5
    data = runner.load(arrays, env="")
    assert (data.action_low.tolist(), data.action_high.tolist()) == ([low, 0.25], [high, 0.25])
    assert (actions[:, 1] == 0.25).all()
    assert (result(folder)["final_return"], result(folder)["steps"]) == (None, 12)


def test_boxes_of_any_shape(runner, arrays):
    arrays = columns(arrays, "actions") | {key: arrays[key][..., None] for key in ("observations", "next_observations")}
    outcome = result(runner.train(env="Matrices-v0", dataset=write_hdf5(runner.dataset, arrays)))
    assert (outcome["final_return"], outcome["final_score"]) == (LIMIT, None)


def test_origin(runner, arrays):
    assert runner.load(arrays).origin == "not recorded"
    assert runner.load(arrays | {"metadata/origin": "größe 007"}).origin == "größe 007"
    assert result(runner.train(env="DriftWithData-v0", dataset=""))["dataset_origin"] == "the task's own"


def changed(arrays, key, row, value):
    arrays[key][row] = value
    return arrays


DAMAGE = {
    "no array named rewards": lambda a: without(a, "rewards"),
    "no array named actions": lambda a: without(a, "actions") | {"actions/left": a["actions"]},
    "no array named terminals": lambda a: a | {"terminals": False},
    "no array named timeouts": lambda a: a | {"timeouts": 1000},
    "differ in length: observations 9, actions": lambda a: a | {"observations": a["observations"][:9]},
    "no rows": lambda a: {key: value[:0] for key, value in a.items()},
    "observations has NaN or infinity in row 7": lambda a: changed(a, "observations", 7, np.nan),
    "rewards has NaN or infinity in row 11": lambda a: changed(a, "rewards", 11, -np.inf),
    "terminals has NaN or infinity in row 2": lambda a: changed(typed(a, float, "terminals"), "terminals", 2, np.nan),
    "rewards must hold numbers": lambda a: typed(a, "S8", "rewards"),
    "rewards has 2 columns, not 1": lambda a: a | {"rewards": a["actions"]},
    "next_observations has 2 columns, not 3": lambda a: a | {"next_observations": a["actions"]},
    "actions have size 3, but Drift-v0's have 2": lambda a: a | {"actions": a["observations"]},
    "observations have size 2": lambda a: a | {"observations": a["actions"], "next_observations": a["actions"]},
    "actions has 30 in row 5, far outside [0, 4]": lambda a: changed(a, "actions", 5, 30),
    "no row with a next state": lambda a: {k: v[:1] for k, v in without(a, "next_observations").items()},
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_refused_arrays(runner, arrays, cause):
    assert cause in runner.refuse(dataset=write_hdf5(runner.dataset, DAMAGE[cause](arrays)))
    assert not runner.runs.exists()


def test_refused_files(runner, tmp_path):
    assert "No such file" in runner.refuse(dataset=tmp_path / "absent.hdf5")
    assert "Is a directory" in runner.refuse(dataset=tmp_path)
    runner.dataset.write_bytes(runner.dataset.read_bytes()[:5000])
    assert "truncated" in runner.refuse()
    runner.dataset.write_text("observations,actions\n1,2\n")
    assert "not an HDF5 file" in runner.refuse()


def test_arrays_too_large_for_memory_are_refused_unread(runner, arrays):
    with h5py.File(runner.dataset, "w") as file:
        for key, value in arrays.items():
            file.create_dataset(key, (10**12, *value.shape[1:]), value.dtype, chunks=True)
    assert "GB of memory" in runner.refuse()


@model_free
def test_rewards_cannot_be_normalised_by_equal_returns(runner, arrays):
    dataset = write_hdf5(runner.dataset, arrays | {"rewards": 0 * arrays["rewards"]})
    assert "returns differ" in runner.refuse(dataset=dataset, normalize_reward=True)


def test_the_human_demonstrations(runner, reference_dir):
    path = reference_dir / "data/door_human_demos.hdf5"
    config = runner.config(env="door-human-v1", env_package="offline_tasks", dataset=path)
    data = runner.script.load_data(config, runner.script.make_envs(config), torch.device("cpu"))
    assert (len(data.rewards), int(data.ends.sum()), len(data.returns)) == (6729 - 25, 25, 25)
    assert data.returns.mean() == pytest.approx(794, abs=1)
    door_angle = 28  # a reset would slam the open door shut
    assert (data.next_observations - data.observations)[:, door_angle].abs().max() < 0.2
