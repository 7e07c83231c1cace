"""The default path, compiled, learns in a real simulator."""

import collect
import pytest
import torch
from helpers import MODEL_BASED, flags, result


@pytest.mark.slow
def test_it_beats_random_play_on_the_inverted_pendulum(script, tmp_path):
    task, dataset = ["--env", "InvertedPendulum-v5"], str(tmp_path / "random.hdf5")
    collect.main([*task, "--steps", "20000", "--output", dataset])
    settings = {
        "dataset": dataset,
        "checkpoints_path": tmp_path / "runs",
        "max_timesteps": 8000,
        "eval_freq": 400,
    }
    if script.ALGORITHM.endswith("td3_bc"):  # the default settings would need far longer
        settings |= {"tau": 0.03, "qf_lr": 1e-3}
    elif script.ALGORITHM in MODEL_BASED:
        settings |= {"healthy_low": "-inf,-0.2,-inf,-inf", "healthy_high": "inf,0.2,inf,inf"}
        settings |= {
            "model_cache": tmp_path,
            "n_models": 3,
            "model_hidden_dim": 64,
            "model_max_passes": 15,
        }
        settings |= {
            "rollout_freq": 250,
            "rollout_batch_size": 1000,
            "rollout_length": 10,
            "max_timesteps": 6000,
        }
        settings |= {"tau": 0.03, "qf_lr": 1e-3, "policy_lr": 1e-3}
        settings |= (
            {"gru_dim": 16, "window_length": 4, "batch_size": 64}
            if script.ALGORITHM == "moba"
            else {}
        )
    else:
        settings |= {"policy_lr": 1e-3, "cql_n_actions": 3, "batch_size": 64, "cql_alpha": 0.5}
        settings |= {"max_alpha": 1} if script.ALGORITHM == "cure_cql" else {}
    torch.compiler.reset()
    script.main([*task, *flags(settings | {"hidden_dim": 64, "n_episodes": 5})])
    outcome = result(next((tmp_path / "runs").iterdir()))
    assert outcome["final_return"] > 3 * outcome["dataset_return"]
