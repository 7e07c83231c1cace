"""What the shipped configs resolve to, against the papers' and CORL's settings."""

import dataclasses
from math import inf

import pytest
import torch
from helpers import (
    CURE_SCRIPTS,
    ROOT,
    everything_on,
    make_agent,
    model_based,
    model_free,
    random_arrays,
)

from offline_tasks.catalog import TASKS

LOCOMOTION = [
    f"{robot}-{quality}-v2"
    for robot in ("hopper", "halfcheetah", "walker2d")
    for quality in ("medium", "medium-replay", "medium-expert")
]
MAZES = ["umaze", "umaze-diverse", "medium-play", "medium-diverse", "large-play", "large-diverse"]
HANDS = ["pen", "door", "hammer", "relocate"]
DOMAINS = dict.fromkeys(LOCOMOTION, "locomotion") | {
    f"antmaze-{maze}-v2": "antmaze" for maze in MAZES
}
DOMAINS |= {
    f"{hand}-{quality}-v1": "adroit" for hand in HANDS for quality in ("human", "cloned", "expert")
}

COMMON = {
    "max_timesteps": 10**6,
    "batch_size": 256,
    "discount": 0.99,
    "hidden_dim": 256,
    "qf_lr": 3e-4,
}
COMMON |= {"eval_freq": 5000, "n_episodes": 10, "normalize": True, "normalize_reward": False}
COMMON |= {
    "n_critics": 2,
    "bootstrap": False,
    "bootstrap_resample_freq": 5000,
    "critic_layer_norm": False,
}
TD3_BC = {
    "alpha": 2.5,
    "tau": 0.005,
    "policy_lr": 3e-4,
    "policy_noise": 0.2,
    "noise_clip": 0.5,
    "policy_freq": 2,
}
CQL = {
    "soft_target_update_rate": 0.005,
    "target_update_period": 1,
    "cql_n_actions": 10,
    "cql_temp": 1,
}
CQL |= {
    "cql_importance_sample": True,
    "backup_entropy": False,
    "use_automatic_entropy_tuning": True,
}
CQL |= {
    "alpha_multiplier": 1,
    "policy_log_std_multiplier": 1,
    "orthogonal_init": True,
    "cql_clip_diff_max": inf,
}
CQL_BY_DOMAIN = {  # locomotion, antmaze, adroit
    "policy_lr": (3e-5, 1e-4, 1e-4),
    "cql_alpha": (10, 5, 1),
    "cql_lagrange": (False, True, False),
    "cql_target_action_gap": (-1, 0.8, -1),
    "cql_max_target_backup": (False, True, False),
    "cql_clip_diff_min": (-inf, -200, -inf),
    "q_n_hidden_layers": (3, 5, 3),
    "normalize": (True, False, True),
    "reward_scale": (1, 10, 1),
    "reward_bias": (0, -5, 0),
    "eval_freq": (5000, 50_000, 5000),
}
CURE = {
    "n_critics": 5,
    "bootstrap": True,
    "use_cure": True,
    "cure_alpha_lr": 5e-5,
    "cure_quantile": 0.9,
}
CURE |= {
    "cure_threshold": True,
    "cure_stability_weight": 0.1,
    "cure_warmup_steps": 0,
    "cure_constant_alpha": 0,
}
CURE_BY_SCRIPT = {
    "cure_td3_bc": {"max_alpha": 5, "cure_level": 0},
    "cure_cql": {"max_alpha": 20, "cure_stability": "anchor", "cure_target_penalty": 15},
}

SAC = {
    "batch_size": 256,
    "real_ratio": 0.05,
    "discount": 0.99,
    "tau": 0.005,
    "qf_lr": 3e-4,
    "temperature_lr": 1e-4,
}
SAC |= {"hidden_dim": 256, "n_critics": 2, "normalize": False, "policy_lr_decay": True}
SAC |= {"model_hidden_dim": 200, "model_lr": 1e-3, "model_batch_size": 256, "model_patience": 5}
SAC |= {"model_max_passes": 100, "n_elites": 0, "rollout_freq": 1000, "retain_epochs": 5}
MOPO = SAC | {
    "n_models": 7,
    "rollout_batch_size": 50_000,
    "policy_lr": 1e-4,
    "max_timesteps": 3 * 10**6,
}
MOBA = SAC | {"n_models": 50, "rollout_batch_size": 2000, "policy_lr": 3e-4, "max_timesteps": 10**6}
MOBA |= {
    "rollout_length": 100,
    "penalty": "paper",
    "penalty_context": "learned",
    "context_noise": 0.5,
}
MOBA |= {
    "gru_dim": 128,
    "context_dim": 16,
    "window_length": 10,
    "history_refresh_epochs": 4,
    "max_uncertainty": 20,
}
PENALTIES = {  # MOPO's horizon and coefficient, then MOBA's coefficient
    "halfcheetah-random-v2": (5, 0.5, 0.5),
    "halfcheetah-medium-v2": (5, 0.5, 2),
    "halfcheetah-medium-replay-v2": (5, 0.5, 0.5),
    "halfcheetah-medium-expert-v2": (5, 2.5, 0.5),
    "hopper-random-v2": (5, 5, 10),
    "hopper-medium-v2": (100, 15, 15),
    "hopper-medium-replay-v2": (5, 2.5, 15),
    "hopper-medium-expert-v2": (5, 5, 15),
    "walker2d-random-v2": (1, 1, 1),
    "walker2d-medium-v2": (5, 0.5, 0.5),
    "walker2d-medium-replay-v2": (1, 2.5, 0.25),
    "walker2d-medium-expert-v2": (1, 2.5, 1),
    "neorl-halfcheetah-low-v3": (5, 1, 2),
    "neorl-halfcheetah-medium-v3": (5, 2, 2),
    "neorl-halfcheetah-high-v3": (5, 2, 2),
    "neorl-hopper-low-v3": (5, 5, 2),
    "neorl-hopper-medium-v3": (5, 5, 20),
    "neorl-hopper-high-v3": (5, 5, 20),
    "neorl-walker2d-low-v3": (1, 5, 2),
    "neorl-walker2d-medium-v3": (5, 5, 2),
    "neorl-walker2d-high-v3": (1, 2, 2),
}


def config_file(task):
    return ROOT / "configs" / f"{task[:-3].replace('-', '_')}.yaml"


def without_and_with(script, task, preset):
    plain = ["--config", str(config_file(task))]
    both = [*plain, "--config", str(ROOT / f"configs/presets/{preset}.yaml")]
    return [dataclasses.asdict(script.parse_config(argv)) for argv in (plain, both)]


def expected_settings(algorithm, task):
    expected = COMMON | {"env": task}
    if DOMAINS[task] == "antmaze":
        expected |= {"n_episodes": 100, "normalize_reward": True}
    if algorithm.endswith("cql"):
        column = ["locomotion", "antmaze", "adroit"].index(DOMAINS[task])
        expected |= CQL | {key: values[column] for key, values in CQL_BY_DOMAIN.items()}
        expected["normalize_reward"] |= task == "hopper-medium-v2"
    else:
        expected |= TD3_BC
    if algorithm in CURE_BY_SCRIPT:
        expected |= (
            CURE
            | CURE_BY_SCRIPT[algorithm]
            | {"min_alpha": 0.5 if "medium-expert" in task else 0.1}
        )
    return expected


@model_free
@pytest.mark.parametrize("task", DOMAINS)
def test_resolved_settings(script, task):
    default, paper = without_and_with(script, task, "paper")
    expected = expected_settings(script.ALGORITHM, task)
    assert {key: paper[key] for key in expected} == expected
    departures = {key for key in paper if default[key] != paper[key]}
    assert departures == (
        {"critic_layer_norm", "cure_level"} if script.ALGORITHM == "cure_td3_bc" else set()
    )
    assert task in TASKS


@model_based
@pytest.mark.parametrize("task", PENALTIES)
def test_resolved_model_based_settings(script, task):
    horizon, mopo, moba = PENALTIES[task]
    expected = MOPO | {"rollout_length": horizon, "penalty_coef": mopo}
    if task == "hopper-medium-v2":  # as many steps of the model, in longer rollouts
        expected["rollout_batch_size"] = 2500
    expected = (expected if script.ALGORITHM == "mopo" else MOBA | {"penalty_coef": moba}) | {
        "env": task
    }
    resolved = dataclasses.asdict(script.parse_config(["--config", str(config_file(task))]))
    assert {key: resolved[key] for key in expected} == expected
    assert task in TASKS


@pytest.mark.parametrize("task", ["walker2d-random-v2", "neorl-hopper-high-v3", "door-human-v1"])
@model_based
def test_the_laptop_preset_shrinks_any_task_and_keeps_its_rollouts(script, task):
    full, small = without_and_with(script, task, "laptop")
    changed = {key for key in full if small[key] != full[key]}
    assert all(small[key] < full[key] for key in changed)
    assert "max_timesteps" in changed
    assert ("n_models" in changed) == (script.ALGORITHM == "moba")
    assert not changed & {"penalty_coef", "rollout_length", "model_max_passes"}


def test_every_config_is_checked():
    assert set((ROOT / "configs").glob("*.yaml")) == {
        config_file(task) for task in DOMAINS | PENALTIES
    }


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
        agent = make_agent(script, random_arrays(), **settings)
        agent.bootstrap.redraw_if_due(1)
        torch.manual_seed(0)
        return [agent.update(*agent.draw(), **everything_on(agent)) for _ in range(2)][-1][
            "calibration_loss"
        ]

    assert after_two_updates() == after_two_updates()
    assert 0 < after_two_updates(**ablation) != after_two_updates()
