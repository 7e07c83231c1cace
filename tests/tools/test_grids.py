"""How a grid becomes jobs."""

import codecs

import pytest
import sweep
from helpers import ROOT, refusal
from support.sweeps.grid import read_jobs


@pytest.fixture
def grid(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / "grid.yaml"


def configs(grid, text, *overrides):
    grid.write_bytes(text if isinstance(text, bytes) else text.encode())
    return [job.config for job in read_jobs(grid, list(overrides), ["python"])]


@pytest.mark.parametrize(
    ("name", "runs"),
    {
        "cure_table1": 4 * 27 * 4,
        "cure_ablations": (4 + 1 + 4 + 3 + 2 + 1 + 3 + 3 + 2 + 10) * 4,
        "moba_table1": 2 * 6 * 4,
        "moba_table2": 2 * 9 * 4,
        "moba_other_tasks": 2 * 6 * 4,
        "moba_ablations": (4 + 2 + 2 + 3 + 2) * 4,
        "demo": 3 * 2 * 2,
        "study/default": 7 * (3 * 3 + 1) + 3 * 2,
    }.items(),
)
def test_the_shipped_grids(name, runs):
    assert len(read_jobs(ROOT / f"grids/{name}.yaml", [], ["python"])) == runs


def test_the_papers_grids_use_the_papers_settings():
    for name in "cure_table1", "cure_ablations", "moba_table1", "moba_table2", "moba_ablations":
        jobs = read_jobs(ROOT / f"grids/{name}.yaml", [], ["python"])
        assert not any(
            getattr(job.config, "leash", 0) or job.config.critic_layer_norm for job in jobs
        )


def test_the_papers_mopo_has_short_rollouts_and_its_own_penalties():
    jobs = read_jobs(ROOT / "grids/moba_table2.yaml", [], ["python"])
    baselines = [job.config for job in jobs if job.command[1].endswith("mopo.py")]
    rollouts = {(config.rollout_length, config.rollout_batch_size) for config in baselines}
    assert rollouts == {(1, 50_000), (5, 50_000)}
    assert {x.penalty_coef for x in baselines if x.env == "hopper-medium-v2"} == {5}


def test_lists_multiply_blocks_add_and_a_repeated_run_counts_once(grid):
    text = """
scripts: cure_td3_bc
configs: [hopper_medium, configs/walker2d_medium.yaml]
seeds: [3, 4]
settings: {tau: 0.1}
blocks:
  - settings: {n_critics: [2, 5]}
  - settings: {n_critics: null}
  - {seeds: 9, configs: hopper_medium, settings: {tau: 0.2}}
"""
    found = [
        (config.seed, config.env[0], config.n_critics, config.tau) for config in configs(grid, text)
    ]
    assert found == [(seed, env, n, 0.1) for seed in (3, 4) for env in "hw" for n in (2, 5)] + [
        (9, "h", 5, 0.2)
    ]


def test_a_config_can_name_its_dataset(grid):
    text = "scripts: cql\nconfigs: {hopper_medium: [a.hdf5, b.hdf5], door_expert: c.hdf5}"
    found = [(x.env[:4], x.dataset, x.cql_alpha) for x in configs(grid, text)]
    assert found == [("hopp", "a.hdf5", 10), ("hopp", "b.hdf5", 10), ("door", "c.hdf5", 1)]


def test_values_mean_what_they_do_in_a_config_and_flags_win(grid):
    text = """scripts: [moba]
configs: [hopper_medium]
presets: [presets/laptop]
settings:
  name: 007
  group: --no
  max_timesteps: 1e6
  healthy_low: [-.inf, 0]
  healthy_high: [[1, 2]]
  tau: 0.1
"""
    (config,) = configs(grid, codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(), "--tau", "0.2")
    assert (config.name, config.group, config.max_timesteps, config.tau) == (
        "007",
        "--no",
        10**6,
        0.2,
    )
    assert (config.healthy_low, config.healthy_high) == ([-float("inf"), 0], [1, 2])
    assert (config.env, config.n_models) == ("hopper-medium-v2", 7)


def test_env_kwargs_are_one_value_and_a_list_of_them_multiplies(grid):
    text = (
        GOOD
        + "blocks:\n- settings: {env_kwargs: {g: 1e-3, a: '7'}}\n"
        + "- settings: {env_kwargs: [{g: 1}, {g: 2}]}"
    )
    found = [config.env_kwargs for config in configs(grid, text)]
    assert found == [{"g": 0.001, "a": "7"}, {"g": 1}, {"g": 2}]


def test_the_users_files_come_before_the_shipped_ones(grid):
    (folder := grid.parent / "study").mkdir()
    (folder / "hopper_medium.yaml").write_text("env: Mine-v0")
    (folder / "mine.py").write_text(
        (ROOT / "algorithms/td3_bc.py").read_text().replace("= 2.5 ", "= 7.5 ")
    )
    (config,) = configs(folder / "grid.yaml", "scripts: mine\nconfigs: hopper_medium")
    assert (config.env, config.alpha) == ("Mine-v0", 7.5)


def test_a_copy_from_an_earlier_release_is_sent_to_the_changelog(grid):
    grid.with_name("mine.py").write_text("def run_folder(config): ...")
    grid.write_text("scripts: mine")
    assert "CHANGELOG.md" in refusal(sweep.main, [str(grid)])


GOOD = "scripts: td3_bc\nconfigs: hopper_medium\n"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (
            "scripts: [td3_bc, td3bc]\nconfigs: hopper_medium",
            "no script td3bc; did you mean td3_bc?",
        ),
        ("scripts: td3_bc\nconfigs: [hopper_medium, hoper_medium]", "did you mean hopper_medium?"),
        (GOOD + "settings: {taux: 1}", "td3_bc has no setting taux; did you mean tau?"),
        (GOOD + "settings: {tau: [0.1, 7]}", "tau must be between 0 and 1"),
        (GOOD + "settings: {tau: []}", "tau has no value"),
        (GOOD + "settings: {tau: {a: 1}}", "tau must be a value or a list"),
        (GOOD + "settings: {seed: 1}", "seeds go under `seeds`"),
        ("scripts: cql\nconfigs: {door_expert: a}\nsettings: {dataset: b}", "but not both"),
        ("scripts: cql\nconfigs: {}", "configs must be a value or a list"),
        (GOOD + "settings: {existing: restart}", "requeued"),
        (GOOD + "settings: [tau]", "settings must hold"),
        (GOOD + "seed: [0]", "unknown key seed; did you mean seeds?"),
        (GOOD + "seeds: [0, one]", "could not convert string"),
        (GOOD + "blocks: {seeds: 1}", "blocks must be a list"),
        (GOOD + "blocks: [{}, {tau: 1}]", "unknown key tau"),
        (GOOD + GOOD, "scripts appears twice"),
        (GOOD + "seeds: [0", "line 3"),
        ("configs: hopper_medium", "scripts has no value"),
        ("scripts: td3_bc", "nothing to train on"),
        ("", "must hold `key: value` lines"),
    ],
)
def test_a_bad_grid_starts_nothing(grid, text, cause):
    grid.write_text(text)
    assert cause in refusal(sweep.main, [str(grid)])
    assert list(grid.parent.iterdir()) == [grid]
