"""Reading D4RL's layout: its ordinary forms, its episodes, and what is refused."""

import fcntl

import convert
import gymnasium as gym
import h5py
import numpy as np
import pytest
import torch
from helpers import act, harness, result, write_hdf5
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from toy_tasks import HIGH, LIMIT, LOW

pytestmark = harness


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
    "extras": lambda a: (
        a
        | {"infos/qpos": np.full((3, 2), np.nan), "metadata/algorithm": "SAC", "metadata/epoch": 3}
    ),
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


def test_without_next_states_no_transition_crosses_a_reset(runner, arrays):
    data, kept = runner.load(without(arrays, "next_observations")), ~arrays["timeouts"]
    for key in "observations", "actions", "rewards", "terminals":
        np.testing.assert_array_equal(getattr(data, key), arrays[key][kept])
    expected = np.where(
        arrays["terminals"][:, None], arrays["observations"], arrays["next_observations"]
    )
    np.testing.assert_array_equal(data.next_observations, expected[kept])
    np.testing.assert_array_equal(
        data.ends, (arrays["terminals"] | np.roll(arrays["timeouts"], -1))[kept]
    )
    np.testing.assert_allclose(data.returns, true_returns(arrays), rtol=1e-5)


@pytest.mark.parametrize("missing", [[], ["timeouts"], ["next_observations"]])
def test_an_unfinished_last_episode_trains_but_has_no_return(runner, arrays, missing):
    data = runner.load(without({key: value[:-2] for key, value in arrays.items()}, *missing))
    np.testing.assert_allclose(data.returns, true_returns(arrays)[:-1], rtol=1e-5)
    np.testing.assert_array_equal(
        data.observations[-1], arrays["observations"][-3 - ("next_observations" in missing)]
    )
    assert data.ends[-1]


def test_a_task_can_say_that_its_runs_of_terminals_end_no_episode(runner):
    near_goal = np.array([0, 1, 1, 0, 1, 1] + [0] * 6 + [0, 0, 1, 1, 1, 0], bool)
    rows = np.arange(18, dtype=np.float32)
    arrays = {
        "observations": np.tile(rows[:, None], 3),
        "actions": np.zeros((18, 2)),
        "rewards": near_goal * 1.0,
    }
    data = runner.load(arrays | {"terminals": near_goal, "timeouts": rows % 6 == 5}, env="Goals-v0")
    assert data.rewards.sum() == 7
    assert data.returns.tolist() == [1, 0, 1]  # as the simulator counts: up to the first terminal
    assert data.observations[data.ends, 0].tolist() == [5, 10, 16]
    assert torch.equal(data.observations[:, 0] // 6, data.next_observations[:, 0] // 6)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.tuples(st.integers(1, LIMIT), st.booleans()), min_size=1, max_size=8),
    st.sampled_from([(True, True), (True, False), (False, True)]),
)
def test_episodes_are_recovered_from_any_clues(script, episodes, clues):
    has_timeouts, has_next = clues
    lengths = np.array([length if fell else LIMIT for length, fell in episodes])
    rows = np.arange(lengths.sum(), dtype=np.float32)[:, None]
    ends, terminals = np.zeros((2, len(rows), 1), np.float32)
    ends[lengths.cumsum() - 1, 0] = 1
    terminals[lengths.cumsum() - 1, 0] = [fell for _, fell in episodes]
    arrays = {"observations": rows, "rewards": np.ones_like(rows), "terminals": terminals}
    arrays |= {"timeouts": ends - terminals} if has_timeouts else {}
    arrays |= {"next_observations": rows + 1 - ends / 2} if has_next else {}
    arrays["actions"] = rows
    assert script.transitions(arrays, gym.make("Drift-v0"))[1].tolist() == lengths.tolist()


def test_one_step_episodes_are_episodes(runner):
    rows = np.arange(140)
    arrays = {
        "observations": np.tile(rows[:, None], 3),
        "actions": np.zeros((140, 2)),
        "rewards": np.ones(140),
    }
    data = runner.load(
        arrays | {"terminals": rows < 90, "timeouts": (rows >= 90) & (rows % 5 == 4)}
    )
    assert (len(data.returns), data.mean_return) == (100, pytest.approx(1.4))


def test_the_datas_return_stops_at_the_step_limit(runner, arrays):
    ones = {
        "rewards": np.ones(300),
        "terminals": np.zeros(300),
        "timeouts": np.arange(300) % 50 == 49,
    }
    assert runner.load({key: x[:300] for key, x in arrays.items()} | ones).mean_return == LIMIT


def test_a_file_that_marks_no_time_limits_is_converted_to_the_same_data(runner, arrays, tmp_path):
    """As earlier releases read it, so that their runs are found again."""
    expected = runner.load(without(arrays, "next_observations")).sha256
    write_hdf5(runner.dataset, without(arrays, "next_observations", "timeouts"))
    assert "no array named timeouts; see tools/convert.py" in runner.refuse()
    task = ["--env", "Drift-v0", "--env_package", "toy_tasks"]
    convert.main([str(runner.dataset), *task, "--output", str(output := tmp_path / "new.hdf5")])
    assert runner.script.load_data(runner.config(dataset=output)).sha256 == expected


def test_reading_takes_no_lock(runner):
    with runner.dataset.open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # which HDF5's own lock would fail on
        assert len(runner.script.load_data(runner.config()).returns) == 30


@pytest.mark.parametrize("clues", [["truncations", "next_obs"], ["episode_id"]])
def test_unread_arrays_that_may_mark_episodes_are_refused_and_then_converted(
    runner, arrays, tmp_path, clues
):
    ends = arrays["terminals"] | arrays["timeouts"]
    renamed = {
        "truncations": arrays["timeouts"],
        "next_obs": arrays["next_observations"],
        "episode_id": ends.cumsum() - ends,
    }
    write_hdf5(
        runner.dataset,
        without(arrays, "timeouts", "next_observations") | {key: renamed[key] for key in clues},
    )
    assert "tools/convert.py" in runner.refuse(env="")
    convert.main([str(runner.dataset), "--output", str(tmp_path / "converted.hdf5")])
    data = runner.script.load_data(runner.config(env="", dataset=tmp_path / "converted.hdf5"))
    np.testing.assert_allclose(data.returns, true_returns(arrays), rtol=1e-5)


def with_actions(arrays, draw):
    return arrays | {
        "actions": draw(np.random.default_rng(0), arrays["actions"].shape).astype(np.float32)
    }


@pytest.mark.parametrize(
    "draw",
    [lambda rng, size: rng.normal(0, 1, size), lambda rng, size: rng.uniform(-1.45, 1.45, size)],
)
def test_actions_logged_before_the_clip_are_clipped(runner, arrays, draw):
    arrays = with_actions(arrays, draw)
    data = runner.load(arrays, env="Adjustable-v0", env_kwargs="{bound: 1}")
    np.testing.assert_array_equal(data.actions, arrays["actions"].clip(-1, 1))


@pytest.mark.parametrize(("bound", "is_real"), [(5, True), (1e6, False), (3e38, False)])
def test_placeholder_bounds_count_as_none(runner, arrays, bound, is_real):
    arrays = with_actions(arrays, lambda rng, size: rng.uniform(-1, 1, size))
    data = runner.load(arrays, env="Adjustable-v0", env_kwargs=f"{{bound: {bound}}}")
    np.testing.assert_array_equal(data.action_high, [5, 5] if is_real else arrays["actions"].max(0))


def test_bounds_as_settings(runner, arrays):
    data = runner.load(arrays, action_low=-5, action_high="6,7")
    assert (data.action_low.tolist(), data.action_high.tolist()) == ([-5, -5], [6, 7])
    assert "one finite number, or 2" in runner.refuse(action_low="1,2,3")
    assert "must not be above" in runner.refuse(action_low=5)


def test_choices_are_refused_and_whole_percents_are_not(runner, arrays):
    choices = with_actions(arrays, lambda rng, size: rng.integers(3, size=size))
    assert "set action_low" in runner.refuse(env="", dataset=write_hdf5(runner.dataset, choices))
    assert runner.load(choices, env="", action_low=0, action_high=2).action_high.tolist() == [2, 2]
    valve = with_actions(arrays, lambda rng, size: rng.integers(40, 46, size=size))
    assert runner.load(valve, env="").action_low.tolist() == [40, 40]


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
    arrays = columns(arrays, "actions") | {
        key: arrays[key][..., None] for key in ("observations", "next_observations")
    }
    outcome = result(runner.train(env="Matrices-v0", dataset=write_hdf5(runner.dataset, arrays)))
    assert (outcome["final_return"], outcome["final_score"]) == (LIMIT, None)


def test_origin(runner, arrays):
    assert runner.load(arrays).origin == "not recorded"
    assert runner.load(arrays | {"metadata/origin": "größe 007"}).origin == "größe 007"
    assert (
        result(runner.train(env="DriftWithData-v0", dataset=""))["dataset_origin"]
        == "the task's own"
    )


def changed(arrays, key, row, value):
    arrays[key][row] = value
    return arrays


DAMAGE = {
    "no array named rewards": lambda a: without(a, "rewards"),
    "no array named actions": lambda a: without(a, "actions") | {"actions/left": a["actions"]},
    "no array named terminals": lambda a: a | {"terminals": False},
    "no array named timeouts": lambda a: a | {"timeouts": 1000},
    "observations and actions differ in length": lambda a: (
        a | {"observations": a["observations"][:9]}
    ),
    "no array named observations": lambda a: {key: value[:0] for key, value in a.items()},
    "observations has NaN or infinity in row 7": lambda a: changed(a, "observations", 7, np.nan),
    "rewards has NaN or infinity in row 11": lambda a: changed(a, "rewards", 11, -np.inf),
    "terminals has NaN or infinity in row 2": lambda a: changed(
        typed(a, float, "terminals"), "terminals", 2, np.nan
    ),
    "rewards must hold numbers": lambda a: typed(a, "S8", "rewards"),
    "rewards must have 1 columns": lambda a: a | {"rewards": a["actions"]},
    "next_observations must have 3 columns": lambda a: a | {"next_observations": a["actions"]},
    "sizes are (3, 3), the env's (3, 2)": lambda a: a | {"actions": a["observations"]},
    "sizes are (2, 2)": lambda a: (
        a | {"observations": a["actions"], "next_observations": a["actions"]}
    ),
    "as if in other units": lambda a: a | {"actions": 57.3 * a["actions"]},
    "last rows are all zeros": lambda a: {
        k: np.r_[v, np.zeros((600, *v.shape[1:]))] for k, v in a.items()
    },
    "all its reward is on rows with no next state": lambda a: (
        without(a, "next_observations") | {"rewards": a["timeouts"] & ~a["terminals"]}
    ),
    "no row with a next state": lambda a: {
        k: v[:1] for k, v in without(a, "next_observations").items()
    },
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
    assert "file signature not found" in runner.refuse()


def test_arrays_too_large_for_memory_are_refused(runner, arrays):
    with h5py.File(runner.dataset, "w") as file:
        for key, value in arrays.items():
            file.create_dataset(key, (10**12, *value.shape[1:]), value.dtype, chunks=True)
    message = runner.refuse()
    assert "allocate" in message and runner.dataset.name in message


def test_the_human_demonstrations(runner, reference_dir):
    path = reference_dir / "data/door_human_demos.hdf5"
    config = runner.config(env="door-human-v1", env_package="offline_tasks", dataset=path)
    data = runner.script.load_data(config)
    assert (len(data.rewards), int(data.ends.sum()), len(data.returns)) == (6729 - 25, 25, 25)
    assert data.returns.mean() == pytest.approx(794, abs=1)
    assert data.mean_return < 0.5 * data.returns.mean()  # the door opens late, after 200 steps
    door_angle = 28  # a reset would slam the open door shut
    assert (data.next_observations - data.observations)[:, door_angle].abs().max() < 0.2
