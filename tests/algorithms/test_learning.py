"""The default path, compiled, learns in a real simulator, and runs on D4RL's own rows."""

import collect
import cure_td3_bc
import heating
import pytest
import torch
from helpers import MODEL_BASED, ROOT, flags, metrics, result

pytestmark = pytest.mark.slow


def test_it_learns_to_balance_the_inverted_pendulum_from_random_play(script, tmp_path):
    """Random play lasts 5 steps, a policy that does nothing 24, and the limit is 1,000."""
    task, dataset = ["--env", "InvertedPendulum-v5"], str(tmp_path / "random.hdf5")
    collect.main([*task, "--steps", "20000", "--output", dataset])
    settings = {"dataset": dataset, "checkpoints_path": tmp_path / "runs", "keep_policies": 0}
    settings |= {"max_timesteps": 12_000, "eval_freq": 500, "n_episodes": 3}
    settings |= {"hidden_dim": 64, "batch_size": 128, "qf_lr": 1e-3}
    if script.ALGORITHM == "cure_td3_bc":  # with no flags but the sizes
        del settings["qf_lr"]
        settings["max_timesteps"] = 20_000
    elif script.ALGORITHM == "td3_bc":  # the default settings would need far longer
        settings |= {"tau": 0.05, "critic_layer_norm": True, "alpha": 10}
    elif script.ALGORITHM in MODEL_BASED:
        settings |= {"model_cache": tmp_path, "n_models": 3, "model_hidden_dim": 64}
        settings |= {"rollout_freq": 250, "rollout_batch_size": 1000, "critic_layer_norm": True}
        settings |= {"rollout_length": 10, "tau": 0.03, "policy_lr": 1e-3, "max_timesteps": 6000}
        if script.ALGORITHM == "moba":
            settings |= {"gru_dim": 16, "window_length": 4, "batch_size": 64}
    else:
        settings |= {"policy_lr": 1e-3, "soft_target_update_rate": 0.03, "cql_alpha": 0.5}
        settings |= {"cql_n_actions": 3, "batch_size": 64}
        settings |= {"max_alpha": 1} if script.ALGORITHM == "cure_cql" else {}
    torch.compiler.reset()
    script.main([*task, *flags(settings)])
    (folder,) = (tmp_path / "runs").iterdir()
    if script.ALGORITHM == "cure_td3_bc":
        assert metrics(folder)[-1]["eval_return"] == 1000
    # At this size CQL and MOBA can lose their balance again, at a step that differs by processor.
    assert max(row.get("eval_return", 0) for row in metrics(folder)) >= 300


def test_the_default_is_as_good_as_the_controller_that_made_its_narrow_data(tmp_path):
    heating.record(tmp_path / "log.hdf5")
    settings = {"dataset": tmp_path / "log.hdf5", "checkpoints_path": tmp_path, "keep_policies": 0}
    torch.compiler.reset()
    cure_td3_bc.main(flags(settings | {"hidden_dim": 64, "max_timesteps": 10_000}))
    assert max(heating.cost_ratios(next(tmp_path.glob("*/policy.pt2")))) <= 1.1


def test_the_main_command_on_a_sample_of_d4rl(reference_dir, tmp_path):
    settings = {"config": ROOT / "configs/hopper_medium.yaml", "checkpoints_path": tmp_path}
    settings |= {"dataset": reference_dir / "data/d4rl_samples/hopper_medium.hdf5"}
    cure_td3_bc.main(flags(settings | {"max_timesteps": 200, "compile": False}))
    (folder,) = tmp_path.iterdir()
    assert (result(folder)["steps"], len(list(folder.glob("policies/*")))) == (200, 10)
    assert result(folder)["runaway_q_step"] is None
