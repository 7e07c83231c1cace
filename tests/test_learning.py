"""The default path, compiled, learns in a real simulator."""

import collect
import pytest
import torch
from helpers import flags, result


@pytest.mark.slow
def test_it_beats_random_play_on_the_inverted_pendulum(script, tmp_path):
    task, dataset = ["--env", "InvertedPendulum-v5"], str(tmp_path / "random.hdf5")
    collect.main([*task, "--steps", "20000", "--output", dataset])
    settings = {"dataset": dataset, "checkpoints_path": tmp_path / "runs", "max_timesteps": 8000, "eval_freq": 400}
    if script.ALGORITHM.endswith("td3_bc"):  # the default settings would need far longer
        settings |= {"tau": 0.03, "qf_lr": 1e-3}
    else:
        settings |= {"policy_lr": 1e-3, "cql_n_actions": 3, "batch_size": 64, "cql_alpha": 0.5}
        settings |= {"max_alpha": 1} if script.ALGORITHM == "cure_cql" else {}
    torch.compiler.reset()
    script.main([*task, *flags(settings | {"hidden_dim": 64, "n_episodes": 5})])
    outcome = result(next((tmp_path / "runs").iterdir()))
    assert outcome["final_return"] > 3 * outcome["dataset_return"]
