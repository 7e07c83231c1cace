"""What a run leaves, and how it finds its folder."""

import json
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
import td3_bc
import torch
from helpers import Counter, checkpoint, contents, metrics, model_free, quick_for_one, result
from support.policies import exported_policy


def test_the_files_and_what_is_printed(runner, arrays, capsys):
    folder = runner.train(max_timesteps=25, eval_freq=2, log_freq=3, seed=3)
    rows, outcome, printed = metrics(folder), result(folder), capsys.readouterr().out
    names = {"config.yaml", "metrics.jsonl", "checkpoint.pt", "policy.pt2", "result.json"}
    assert {path.name for path in contents(folder)} == names
    assert folder.name.startswith(f"{runner.script.ALGORITHM}-Drift-v0-seed3-")
    evaluations = [row for row in rows if "eval_return" in row]
    assert [row["step"] for row in rows] == [s for s in range(1, 26) if s % 2 == 0 or s % 3 == 0 or s == 25]
    assert [row["step"] for row in evaluations] == [*range(2, 25, 2), 25]
    assert all(row["d4rl_normalized_score"] == pytest.approx(2.5 * row["eval_return"]) for row in evaluations)
    assert all(row["steps_per_second"] > 0 for row in evaluations)

    final, data_return = np.mean([row["eval_return"] for row in evaluations[-10:]]), arrays["rewards"].sum() / 30
    expected = {"algorithm": runner.script.ALGORITHM, "env": "Drift-v0", "seed": 3, "steps": 25, "device": "cpu"}
    expected |= {"final_return": final, "final_score": 2.5 * final, "dataset_return": data_return}
    assert {key: outcome[key] for key in expected} == pytest.approx(expected)
    assert outcome["last_evaluation"] == rows[-1]
    assert outcome["versions"]["torch"] == torch.__version__
    for text in f"{len(arrays['rewards'])} transitions, 30 episodes", "cpu, precision fp32", str(folder):
        assert text in printed
    assert f"Final score {2.5 * final:.1f}" in printed
    assert printed.count(f"score {2.5 * data_return:.1f}") == 2


def test_the_same_command_prints_a_finished_run(runner, capsys):
    folder = runner.train()
    before, first = contents(folder), capsys.readouterr().out
    assert runner.train() is None
    runner.script.main(["--config", str(folder / "config.yaml")])
    assert contents(runner.runs) == before
    about_the_run = "".join(line for line in first.splitlines(True) if not line.startswith(("Model:", "The elites")))
    assert capsys.readouterr().out == 2 * ("This run has finished.\n" + about_the_run)


def test_what_the_digest_covers(runner, arrays):
    def folder(sha256="data", **settings):
        return runner.script.run_folder(runner.config(**settings), sha256)

    same = {"device": "auto", "threads": 2, "compile": True, "existing": "resume", "log_freq": 7, "track": True}
    assert folder(**same, project="p", group="g", dataset="moved.hdf5", discount=0.99) == folder()
    others = [folder("other data"), folder(discount=0.9), folder(max_timesteps=13), folder(precision="bf16")]
    assert len({folder(), folder(eval_freq=5), folder(seed=1), *others}) == 7
    before = runner.load(arrays).sha256
    arrays["rewards"][5] += 1e-3
    assert runner.load(arrays).sha256 != before


def test_folder_names_are_stable_across_releases():
    config = td3_bc.Config(env="hopper-medium-v2", max_timesteps=120_000, critic_layer_norm=True, policy_lr=1e-4)
    assert td3_bc.run_folder(config, "0" * 64).name == "td3_bc-hopper-medium-v2-seed0-e746b1c5ff"


def test_a_name_cannot_leave_the_runs_folder(runner):
    assert runner.train(name="../a/b c").name.startswith(".._a_b_c-Drift-v0")


def test_restart_moves_the_old_folder_aside_whole(runner):
    folder = runner.train()
    old = {path.name: content for path, content in contents(folder).items()}
    first, second = runner.train(existing="restart"), runner.train(existing="restart")
    assert [first.name, second.name] == [f"{folder.name}.old1", f"{folder.name}.old2"]
    assert {path.name: content for path, content in contents(first).items()} == old
    assert checkpoint(folder)["progress"]["id"] != checkpoint(second)["progress"]["id"]
    assert runner.script.parse_config(["--config", str(folder / "config.yaml")]).existing == "auto"


def test_an_unwritable_run_folder(runner):
    assert "cannot write to the run folder" in runner.refuse(checkpoints_path=runner.dataset / "runs")


@quick_for_one
def test_the_exported_policy_acts_as_the_trained_one_in_a_fresh_process(runner, arrays, tmp_path):
    folder = runner.train(precision="bf16", policy_lr=0.01)
    agent = runner.script.Agent(runner.config(), runner.load(arrays))
    agent.load_state_dict(checkpoint(folder)["agent"])
    observations = arrays["observations"][:5]
    program = (
        "import json, sys, torch\n"
        "policy, x = torch.export.load(sys.argv[1]).module(), torch.tensor(json.load(sys.stdin))\n"
        "size = int(sys.argv[2])\n"
        "act = lambda x: policy(x, torch.ones(len(x), size))[0] if size else policy(x)\n"
        "print(json.dumps(act(x).tolist() + act(x[:1]).tolist()))"
    )
    command = [sys.executable, "-I", "-c", program, folder / "policy.pt2", str(agent.policy().memory_size)]
    printed = subprocess.check_output(command, input=json.dumps(observations.tolist()), text=True, cwd=tmp_path)
    expected = agent.policy()(
        torch.tensor(observations[[0, 1, 2, 3, 4, 0]]), torch.ones(6, agent.policy().memory_size)
    )[0]
    np.testing.assert_allclose(json.loads(printed), expected, atol=1e-6)


@pytest.mark.parametrize("episodes", [2, 27])
@quick_for_one
def test_an_evaluation_equals_playing_the_exported_policy_one_episode_at_a_time(runner, episodes):
    folder = runner.train(n_episodes=episodes, policy_lr=0.01)
    policy, env, total = exported_policy(folder / "policy.pt2"), gym.make("Drift-v0"), 0
    for episode in range(episodes):
        observation, memory, ended = env.reset(seed=runner.script.derive_seed(0, "episode", episode))[0], None, False
        while not ended:
            action, memory = policy(observation.astype(np.float32), memory)
            observation, reward, *endings, _ = env.step(action)
            total, ended = total + reward, any(endings)
    assert metrics(folder)[-1]["eval_return"] == pytest.approx(total / episodes, rel=1e-5)


def test_a_policy_with_memory_is_evaluated_and_exported(runner, tmp_path):
    def mean_return(episodes, side_by_side):
        config = runner.config(n_episodes=episodes)
        return runner.script.evaluate(Counter(), runner.script.make_envs(config)[:side_by_side], config)

    assert mean_return(4, 1) == pytest.approx(mean_return(4, 4))
    (tmp_path / "policy.pt2").write_bytes(runner.script.export(Counter(), 3))
    actions, memory = torch.export.load(tmp_path / "policy.pt2").module()(torch.ones(3, 3), torch.eye(3)[:, :1] * 5)
    assert (actions[:, 0].tolist(), memory[:, 0].tolist()) == ([4, 2, 2], [6, 1, 1])


@model_free
def test_diverging_critics_get_one_warning(runner, capsys):
    runner.train()
    assert "critic_layer_norm" not in capsys.readouterr().err
    source = runner.folders()[0] / "checkpoint.pt"
    state = torch.load(source, weights_only=True)
    state["agent"]["critics.stack.output.bias"].fill_(105)  # rewards are at most 1, so Q is at most 100
    torch.save(state, source)
    runner.train(load_model=source)
    assert capsys.readouterr().err.count("critic_layer_norm") == 1


@pytest.mark.slow
def test_wandb_logs_offline(runner, tmp_path, monkeypatch):
    for name in "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR":
        monkeypatch.setenv(name, str(tmp_path / "wandb"))
    process = runner.spawn(track=True, project="the-project", group="the-group")
    output = process.communicate(timeout=200)[0]
    assert process.returncode == 0, output
    (folder,) = runner.folders()
    (record,) = folder.glob(f"wandb/offline-run-*/run-{checkpoint(folder)['progress']['id']}.wandb")
    for text in "the-project", "the-group", "d4rl_normalized_score", repr(metrics(folder)[-1]["eval_return"]):
        assert text.encode() in record.read_bytes()
