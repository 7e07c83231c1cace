"""What the shipped configs resolve to."""

import dataclasses

import cql
import cure_cql
import pytest
import torch
from helpers import (
    CURE_SCRIPTS,
    ROOT,
    everything_on,
    having,
    make_agent,
    model_based,
    random_arrays,
)
from support.upgrades.format1 import HISTORY

from offline_tasks.catalog import TASKS

CONFIGS = sorted((ROOT / "configs").glob("*.yaml"))


def config_file(task):
    return ROOT / "configs" / f"{task[:-3].replace('-', '_')}.yaml"


def without_and_with(script, task, preset):
    plain = ["--config", str(config_file(task))]
    both = [*plain, "--config", str(ROOT / f"configs/presets/{preset}.yaml")]
    return [dataclasses.asdict(script.parse_config(argv)) for argv in (plain, both)]


def test_each_config_names_its_task_and_suits_each_script(script):
    tasks = [script.parse_config(["--config", str(path)]).env for path in CONFIGS]
    assert [config_file(task) for task in tasks] == CONFIGS
    assert set(tasks) <= set(TASKS)


def test_the_papers_preset_gives_the_published_defaults_of_the_first_release(script):
    paper = without_and_with(script, "walker2d-medium-v2", "paper")[1] | {"env": ""}
    published = HISTORY[script.ALGORITHM]["defaults"]
    assert {key for key in paper.keys() & published.keys() if paper[key] != published[key]} == set()
    assert not paper.get("leash")


@pytest.mark.parametrize("script", ["cure_td3_bc"], indirect=True)
def test_the_default_differs_by_task_only_as_the_manual_says(script):
    configs = [vars(script.parse_config(["--config", str(path)])) for path in CONFIGS]
    differing = {key for key in configs[0] if any(x[key] != configs[0][key] for x in configs)}
    assert differing == {"env", "n_episodes", "normalize_reward", "discount", "min_alpha"}


@model_based
def test_the_model_based_default_is_the_same_on_every_task(script):
    configs = [vars(script.parse_config(["--config", str(path)])) for path in CONFIGS]
    differing = {key for key in configs[0] if any(x[key] != configs[0][key] for x in configs)}
    assert differing == {"env", "n_episodes"}


@pytest.mark.parametrize("path", [x for x in CONFIGS if "antmaze" in x.name], ids=lambda x: x.stem)
def test_on_antmaze_cure_cql_has_cqls_settings_only_in_the_papers_form(path):
    own = vars(cure_cql.parse_config(["--config", str(path)]))
    differing = {key for key, x in vars(cure_cql.Config()).items() if own[key] != x}
    no_part_of_training = {"env", "n_episodes", "eval_freq", "normalize_reward"}
    assert differing - no_part_of_training == {"discount", "reward_bias"}
    files = path, *(ROOT / f"configs/presets/{name}.yaml" for name in ("paper", "paper_antmaze"))
    argv = [word for file in files for word in ("--config", str(file))]
    paper, baseline = vars(cure_cql.parse_config(argv)), vars(cql.parse_config(argv))
    assert {key for key in baseline if paper[key] != baseline[key]} == {"n_critics", "bootstrap"}


@pytest.mark.parametrize("script", ["cure_cql"], indirect=True)
def test_the_papers_preset_leaves_a_tasks_own_rate_in_force(script):
    rates = [
        [config["policy_lr"] for config in without_and_with(script, task, "paper")]
        for task in ("hopper-medium-v2", "door-expert-v1")
    ]
    assert rates == [[1e-3, 3e-5], [1e-4, 1e-4]]


@pytest.mark.parametrize("task", ["walker2d-random-v2", "neorl-hopper-high-v3", "door-human-v1"])
@model_based
def test_the_laptop_preset_shrinks_any_task_and_keeps_its_rollouts(script, task):
    full, small = without_and_with(script, task, "laptop")
    changed = {key for key in full if small[key] != full[key]}
    assert all(small[key] < full[key] for key in changed)
    assert "max_timesteps" in changed
    assert ("n_models" in changed) == (script.ALGORITHM == "moba")
    assert not changed & {"penalty_coef", "rollout_length", "model_max_passes"}


@pytest.mark.parametrize("script", CURE_SCRIPTS, indirect=True)
@pytest.mark.parametrize(
    "ablation",
    [
        {"bootstrap": False},
        {"n_critics": 2},
        {"n_critics": 9},
        {"min_alpha": 0, "max_alpha": 50},
        {"max_alpha": 1},
        {"cure_threshold": False},
        {"cure_quantile": 0.6},
        {"cure_stability_weight": 0},
    ],
    ids=str,
)
def test_each_ablation_of_the_paper_changes_the_update(script, ablation):
    def after_two_updates(**settings):
        agent = make_agent(script, random_arrays(), **having(script, leash=0) | settings)
        agent.bootstrap.redraw_if_due(1)
        torch.manual_seed(0)
        return [agent.update(*agent.draw(), **everything_on(agent)) for _ in range(2)][-1][
            "calibration_loss"
        ]

    assert after_two_updates() == after_two_updates()
    assert 0 < after_two_updates(**ablation) != after_two_updates()
