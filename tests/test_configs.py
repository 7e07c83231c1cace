"""What the shipped configs resolve to, against the papers' and CORL's settings."""

import dataclasses

import pytest
from helpers import ROOT

from offline_tasks.catalog import TASKS

LOCOMOTION = [
    f"{robot}-{quality}-v2"
    for robot in ("hopper", "halfcheetah", "walker2d")
    for quality in ("medium", "medium-replay", "medium-expert")
]
COMMON = {"max_timesteps": 10**6, "batch_size": 256, "discount": 0.99, "hidden_dim": 256, "qf_lr": 3e-4}
COMMON |= {"eval_freq": 5000, "n_episodes": 10, "normalize": True, "normalize_reward": False}
COMMON |= {"n_critics": 2, "bootstrap": False, "bootstrap_resample_freq": 5000, "critic_layer_norm": False}
TD3_BC = {"alpha": 2.5, "tau": 0.005, "policy_lr": 3e-4, "policy_noise": 0.2, "noise_clip": 0.5, "policy_freq": 2}
CURE = {"n_critics": 5, "bootstrap": True, "use_cure": True, "cure_alpha_lr": 5e-5, "cure_quantile": 0.9}
CURE |= {"cure_threshold": True, "cure_stability_weight": 0.1, "cure_warmup_steps": 0, "cure_constant_alpha": 0}


def config_file(task):
    return ROOT / "configs" / f"{task[:-3].replace('-', '_')}.yaml"


def expected_settings(algorithm, task):
    expected = COMMON | TD3_BC | {"env": task}
    if algorithm.startswith("cure_"):
        expected |= CURE | {"min_alpha": 0.5 if "medium-expert" in task else 0.1, "max_alpha": 5}
    return expected


@pytest.mark.parametrize("task", LOCOMOTION)
def test_resolved_settings(script, task):
    resolved = dataclasses.asdict(script.parse_config(["--config", str(config_file(task))]))
    expected = expected_settings(script.ALGORITHM, task)
    assert {key: resolved[key] for key in expected} == expected
    assert task in TASKS


def test_every_config_is_checked():
    assert set((ROOT / "configs").glob("*.yaml")) == {config_file(task) for task in LOCOMOTION}
