"""The default path, compiled, learns in a real simulator, and runs on D4RL's own rows."""

import collect
import cure_td3_bc
import heating
import pytest
import torch
from helpers import ROOT, flags, having, metrics, result

pytestmark = pytest.mark.slow

MODEL = {"n_models": 3, "model_hidden_dim": 64, "max_timesteps": 10_000}
SIZES = {
    "cure_td3_bc": {"max_timesteps": 20_000},
    "cure_cql": {"max_timesteps": 12_000},
    "mopo": MODEL,
    "moba": MODEL,
}
BASELINES = {  # whose published settings would need far longer
    "td3_bc": {"qf_lr": 1e-3, "tau": 0.05, "critic_layer_norm": True, "alpha": 10},
    "cql": {"qf_lr": 1e-3, "policy_lr": 1e-3, "soft_target_update_rate": 0.03, "cql_alpha": 0.5},
}
BASELINES["cql"] |= {"cql_n_actions": 3, "batch_size": 64}


def test_it_learns_to_balance_the_inverted_pendulum_from_random_play(script, tmp_path):
    """Random play lasts 5 steps, a policy that does nothing 24, and the limit is 1,000."""
    task, dataset = ["--env", "InvertedPendulum-v5"], str(tmp_path / "random.hdf5")
    collect.main([*task, "--steps", "20000", "--output", dataset])
    settings = {"dataset": dataset, "checkpoints_path": tmp_path / "runs", "keep_policies": 0}
    settings |= {"max_timesteps": 12_000, "eval_freq": 500, "n_episodes": 3}
    settings |= {"hidden_dim": 64, "batch_size": 128} | SIZES.get(script.ALGORITHM, {})
    settings |= having(script, model_cache=tmp_path) | BASELINES.get(script.ALGORITHM, {})
    torch.compiler.reset()
    script.main([*task, *flags(settings)])
    (folder,) = (tmp_path / "runs").iterdir()
    returns = [row["eval_return"] for row in metrics(folder) if "eval_return" in row]
    # The baselines can lose their balance again, at a step that differs by processor.
    assert max(returns) >= 300 if script.ALGORITHM in BASELINES else returns[-1] == 1000


@pytest.mark.parametrize("script", SIZES, indirect=True)
def test_the_default_is_as_good_as_the_controller_that_made_its_narrow_data(script, tmp_path):
    heating.record(tmp_path / "log.hdf5")
    settings = {"dataset": tmp_path / "log.hdf5", "checkpoints_path": tmp_path, "keep_policies": 0}
    settings |= SIZES[script.ALGORITHM] | having(script, model_cache=tmp_path)
    torch.compiler.reset()
    script.main(flags(settings | {"hidden_dim": 64, "max_timesteps": 10_000}))
    assert max(heating.cost_ratios(next(tmp_path.glob("*/policy.pt2")))) <= 1.1


def test_the_main_command_on_a_sample_of_d4rl(reference_dir, tmp_path):
    settings = {"config": ROOT / "configs/hopper_medium.yaml", "checkpoints_path": tmp_path}
    settings |= {"dataset": reference_dir / "data/d4rl_samples/hopper_medium.hdf5"}
    cure_td3_bc.main(flags(settings | {"max_timesteps": 200, "compile": False}))
    (folder,) = tmp_path.iterdir()
    assert (result(folder)["steps"], len(list(folder.glob("policies/*")))) == (200, 10)
    assert result(folder)["runaway_q_step"] is None
