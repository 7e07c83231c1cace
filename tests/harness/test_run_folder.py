"""What a run leaves, and how it finds its folder."""

import json
import os
import signal
import subprocess
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import (
    Counter,
    act,
    checkpoint,
    contents,
    harness,
    having,
    metrics,
    quick_for_one,
    refusal,
    result,
    status,
)
from interruptions import before_update, exit_code, wait_for
from support.policies import exported_policy


def test_the_files_and_what_is_printed(runner, arrays, capsys):
    folder = runner.train(max_timesteps=25, eval_freq=2, log_freq=3, seed=3)
    rows, outcome, printed = metrics(folder), result(folder), capsys.readouterr().out
    names = {"config.yaml", "metrics.jsonl", "checkpoint.pt", "policy.pt2", "result.json"}
    names |= {"status.json", f"{runner.script.CODE}.py"}
    assert {path.name for path in contents(folder)} == names
    assert status(folder) == "finished"
    assert folder.name.startswith(f"{runner.script.ALGORITHM}-Drift-v0-seed3-")
    evaluations = [row for row in rows if "eval_return" in row]
    assert [row["step"] for row in rows] == [
        s for s in range(1, 26) if s % 2 == 0 or s % 3 == 0 or s == 25
    ]
    assert [row["step"] for row in evaluations] == [*range(2, 25, 2), 25]
    assert all(
        row["d4rl_normalized_score"] == pytest.approx(2.5 * row["eval_return"])
        for row in evaluations
    )
    assert all(row["steps_per_second"] > 0 for row in evaluations[1:])  # the first two may compile

    final = np.mean([row["eval_return"] for row in evaluations if row["step"] > 12.5][-10:])
    data_return = arrays["rewards"].sum() / 30
    expected = {
        "algorithm": runner.script.ALGORITHM,
        "env": "Drift-v0",
        "seed": 3,
        "steps": 25,
        "device": "cpu",
    }
    expected |= {"final_return": final, "final_score": 2.5 * final, "dataset_return": data_return}
    assert {key: outcome[key] for key in expected} == pytest.approx(expected)
    assert outcome["last_evaluation"] == rows[-1]
    assert outcome["versions"]["torch"] == torch.__version__
    for text in (
        f"{len(arrays['rewards'])} transitions, 30 episodes",
        "cpu, precision fp32",
        str(folder),
    ):
        assert text in printed
    assert f"Final score {2.5 * final:.1f}" in printed
    assert printed.count(f"score {2.5 * data_return:.1f}") == 2


def test_the_same_command_prints_a_finished_run(runner, capsys):
    folder = runner.train()
    before, first = contents(folder), capsys.readouterr().out
    assert runner.train() is None
    with pytest.raises(SystemExit, match="0"):
        runner.script.main(["--config", str(folder / "config.yaml")])
    assert contents(runner.runs) == before
    assert capsys.readouterr().out == 2 * f"This run has finished.\n{first[first.index('Final') :]}"


@quick_for_one
def test_policies_from_along_the_way(runner):
    folder = runner.train(
        max_timesteps=10,
        keep_policies=3,
        policy_lr=0.01,
        **having(runner.script, policy_lr_decay=False),
    )
    shorter = runner.train(
        max_timesteps=7, policy_lr=0.01, **having(runner.script, policy_lr_decay=False)
    )
    kept = {int(path.stem): act(path, torch.ones(1, 3)) for path in folder.glob("policies/*")}
    assert sorted(kept) == [4, 7, 10]
    assert torch.equal(kept[7], act(shorter / "policy.pt2", torch.ones(1, 3)))
    assert torch.equal(kept[10], act(folder / "policy.pt2", torch.ones(1, 3)))
    assert not torch.equal(kept[7], kept[10])
    assert runner.script.Config().keep_policies == 10


@harness
def test_a_copy_with_dropout_exports_a_policy_without_it(runner):
    runner.edit(
        ("forward(*inputs).tanh()", "forward(F.dropout(*inputs, 0.5, self.training)).tanh()")
    )
    actions = act(runner.train() / "policy.pt2", torch.ones(50, 3))
    torch.testing.assert_close(actions, actions[:1].expand(50, 2))


@pytest.mark.parametrize("script", ["td3_bc", "moba"], indirect=True)
def test_an_export_holds_no_paths_or_source_lines(runner):
    with zipfile.ZipFile(runner.train() / "policy.pt2") as archive:
        content = b"".join(archive.read(name) for name in archive.namelist())
    for text in Path(runner.script.__file__).parent, sys.prefix, ".py", "return self.":
        assert str(text).encode() not in content


@harness
def test_a_name_cannot_leave_the_runs_folder(runner):
    assert runner.train(name="../a/b c").name.startswith(".._a_b_c-Drift-v0")


@harness
def test_restart_moves_the_old_folder_aside_whole(runner):
    folder = runner.train()
    old = {path.name: content for path, content in contents(folder).items()}
    first, second = runner.train(existing="restart"), runner.train(existing="restart")
    assert [first.name, second.name] == [f"{folder.name}.old1", f"{folder.name}.old2"]
    assert {path.name: content for path, content in contents(first).items()} == old
    assert checkpoint(folder)["progress"]["id"] != checkpoint(second)["progress"]["id"]
    assert runner.script.parse_config(["--config", str(folder / "config.yaml")]).existing == "auto"


@harness
def test_an_unwritable_run_folder(runner):
    assert "cannot use the run folder" in runner.refuse(checkpoints_path=runner.dataset / "runs")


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
    command = [
        sys.executable,
        "-I",
        "-c",
        program,
        folder / "policy.pt2",
        str(agent.policy().memory_size),
    ]
    printed = subprocess.check_output(
        command, input=json.dumps(observations.tolist()), text=True, cwd=tmp_path
    )
    policy, batch = agent.policy(), torch.tensor(observations[[0, 1, 2, 3, 4, 0]])
    expected = (
        policy(batch, torch.ones(6, policy.memory_size))[0] if policy.memory_size else policy(batch)
    )
    np.testing.assert_allclose(json.loads(printed), expected, atol=1e-6)


@pytest.mark.parametrize("episodes", [3])
@quick_for_one
def test_an_evaluation_equals_playing_the_exported_policy_one_episode_at_a_time(runner, episodes):
    folder = runner.train(n_episodes=episodes, policy_lr=0.01)
    policy, env, total = exported_policy(folder / "policy.pt2"), gym.make("Drift-v0"), 0
    for episode in range(episodes):
        observation = env.reset(seed=runner.script.derive_seed(0, "episode", episode))[0]
        memory = None
        ended = False
        while not ended:
            action, memory = policy(observation.astype(np.float32), memory)
            observation, reward, *endings, _ = env.step(action)
            total, ended = total + reward, any(endings)
    assert metrics(folder)[-1]["eval_return"] == pytest.approx(total / episodes, rel=1e-5)


@harness
def test_a_policy_with_memory_is_evaluated_and_exported(runner, tmp_path):
    env, total = gym.make("Drift-v0"), 0
    for episode in range(27):
        env.reset(seed=runner.script.derive_seed(0, "episode", episode))
        for step in range(20):
            _, reward, fell, *_ = env.step(np.float32([2 if step < 3 else 4, 0]))
            total += reward
            if fell:
                break
    found = runner.script.evaluate(Counter(), runner.config(n_episodes=27))
    assert found["eval_return"] == pytest.approx(total / 27)
    (tmp_path / "policy.pt2").write_bytes(runner.script.export(Counter(), 3, ""))
    actions, memory = torch.export.load(tmp_path / "policy.pt2").module()(
        torch.ones(3, 3), torch.eye(3)[:, :1] * 5
    )
    assert (actions[:, 0].tolist(), memory[:, 0].tolist()) == ([4, 2, 2], [6, 1, 1])


@pytest.mark.parametrize(("q", "step"), [(150, None), (3150, 6)])
def test_a_runaway_q_is_said_at_once_and_at_the_end_and_recorded(runner, capsys, q, step):
    def raise_q(agent):  # the rewards add up to at most 150, in the units of any script
        getattr(agent.critics, "head", agent.critics).stack.output.bias.fill_(q)

    with before_update(runner, 5, raise_q):
        outcome = result(runner.train())
    assert (outcome["runaway_q_step"], outcome["steps"]) == (step, 12)
    assert capsys.readouterr().err.count("Q has run away") == (2 if step else 0)


@pytest.fixture
def wandb(monkeypatch):
    """Refuses the ids in `deleted`, as the service does."""

    def init(id, **options):
        if fake.is_down:
            raise ConnectionError("Run initialization has timed out")
        if id in fake.deleted:
            raise ConnectionError(f"run {id} was previously created and deleted")
        return fake.runs.setdefault(id, mock.Mock(step=0))

    errors = SimpleNamespace(CommError=ConnectionError)
    fake = SimpleNamespace(init=init, errors=errors, deleted=set(), is_down=False, runs={})
    monkeypatch.setitem(sys.modules, "wandb", fake)
    return fake


@harness
def test_wandb_sees_a_clean_stop_and_a_deleted_run_resumes_whole(runner, wandb):
    with before_update(runner, 7, lambda agent: os.kill(os.getpid(), signal.SIGTERM)):
        assert exit_code(runner, track=True) == 143
    ((name, first),) = wandb.runs.items()
    first.finish.assert_called_once_with(exit_code=0)
    wandb.is_down = True
    assert "wandb: Run initialization has timed out" in refusal(runner.train, track=True)
    assert (len(wandb.runs), status(runner.folders()[0])) == (1, "stopped")
    wandb.is_down = False
    wandb.deleted.add(name)
    runner.train(track=True)
    second = wandb.runs[checkpoint(runner.folders()[0])["progress"]["wandb_id"]]
    assert [call.args[0] for call in second.log.mock_calls] == metrics(runner.folders()[0])


@pytest.mark.slow
@harness
def test_sigterm_with_the_real_wandb_gives_no_traceback(runner, tmp_path, monkeypatch):
    for name in "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR":
        monkeypatch.setenv(name, str(tmp_path / "wandb"))
    with runner.spawn(track=True, max_timesteps=10**6, eval_freq=100) as process:
        wait_for(
            process, lambda: any(x.stat().st_size for x in runner.runs.glob("*/metrics.jsonl"))
        )
        process.terminate()
        output = process.communicate(timeout=200)[0]
    assert process.returncode == 143
    assert "The same command resumes" in output and "Traceback" not in output


@pytest.mark.slow
@harness
def test_wandb_logs_offline(runner, tmp_path, monkeypatch):
    for name in "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR":
        monkeypatch.setenv(name, str(tmp_path / "wandb"))
    process = runner.spawn(track=True, project="the-project", group="the-group")
    output = process.communicate(timeout=200)[0]
    assert process.returncode == 0, output
    (folder,) = runner.folders()
    (record,) = folder.glob(f"wandb/offline-run-*/run-{checkpoint(folder)['progress']['id']}.wandb")
    for text in (
        "the-project",
        "the-group",
        "d4rl_normalized_score",
        repr(metrics(folder)[-1]["eval_return"]),
    ):
        assert text.encode() in record.read_bytes()
