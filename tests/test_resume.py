"""Runs that are stopped, killed, damaged or continued."""

import errno
import json
import os
import pickle
import resource
import signal

import pytest
import torch
import toy_tasks
from helpers import (
    assert_same_run,
    checkpoint,
    contents,
    critic_weights,
    having,
    metrics,
    quick_for_one,
    refusal,
    result,
)
from interruptions import before_update, cut_short, exit_code, wait_for


@pytest.fixture
def resampled(script):
    return having(script, bootstrap=True, bootstrap_resample_freq=5)


@pytest.mark.parametrize("step", [3, 7, 9, 12])
@quick_for_one
def test_a_cut_run_ends_as_an_unbroken_one(runner, tmp_path, step, resampled):
    folder = cut_short(runner, step, **resampled)
    with (folder / "metrics.jsonl").open("a") as file:
        file.write('{"step": 1')  # a line torn by the kill
    runner.train(**resampled)
    assert_same_run(folder, runner.train(checkpoints_path=tmp_path / "whole", **resampled))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.parametrize("step", [1, 5, 8, 12])
@quick_for_one
def test_a_signal_saves_the_update_under_way(runner, tmp_path, number, step):
    with before_update(runner, step, lambda agent: os.kill(os.getpid(), number)):
        assert exit_code(runner) == 128 + number
    (folder,) = runner.folders()
    assert checkpoint(folder)["progress"]["step"] == (step if step > 1 else 0)  # the first begins with a warm-up
    assert not (folder / "result.json").exists()
    runner.train()
    assert_same_run(folder, runner.train(checkpoints_path=tmp_path / "whole"))


def test_a_signal_cuts_an_evaluation_short_and_the_resumed_run_makes_it(runner, tmp_path, monkeypatch):
    with before_update(runner, 8, lambda agent: monkeypatch.setattr(toy_tasks.Signalling, "armed", True)):
        assert exit_code(runner, env="Signalling-v0") == 128 + signal.SIGTERM
    (folder,) = runner.folders()
    assert (checkpoint(folder)["progress"]["step"], metrics(folder)[-1]["step"]) == (8, 6)
    monkeypatch.setattr(toy_tasks.Signalling, "armed", False)
    runner.train(env="Signalling-v0")
    assert_same_run(folder, runner.train(env="Signalling-v0", checkpoints_path=tmp_path / "whole"))


def test_it_saves_by_the_clock_between_evaluations(runner, monkeypatch):
    assert runner.script.CHECKPOINT_SECONDS < 300
    monkeypatch.setattr(runner.script, "CHECKPOINT_SECONDS", 0)
    assert checkpoint(cut_short(runner, 8, eval_freq=100))["progress"]["step"] == 7


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
@quick_for_one
def test_sigkill_and_a_second_process(runner, tmp_path, compiled, resampled):
    settings = resampled | {"max_timesteps": 1000 if compiled else 100, "eval_freq": 25, "log_freq": 5}
    settings |= {"compile": compiled, "precision": "auto"} | having(runner.script, rollout_freq=20)
    with runner.spawn(**settings) as process:
        try:
            wait_for(process, lambda: any(runner.runs.glob("*/checkpoint.pt")))
            process.send_signal(signal.SIGSTOP)
            os.waitpid(process.pid, os.WUNTRACED)
            for existing in "auto", "restart":
                assert "another process is running in" in runner.refuse(**settings, existing=existing)
        finally:
            os.killpg(process.pid, signal.SIGKILL)
    (folder,) = runner.folders()
    assert not (folder / "result.json").exists()
    torch.compiler.reset()
    runner.train(**settings)
    assert_same_run(folder, runner.train(checkpoints_path=tmp_path / "whole", **settings))


def test_auto_precision_is_resolved_once(runner, monkeypatch):
    monkeypatch.setattr(runner.script, "has_bf16", lambda device: True)
    folder = cut_short(runner, precision="auto")
    monkeypatch.setattr(runner.script, "has_bf16", lambda device: False)
    runner.train(precision="auto")
    assert result(folder)["precision"] == "bf16"
    assert_same_run(folder, runner.train(precision="bf16"))
    assert result(runner.train(precision="auto", seed=1))["precision"] == "fp32"


@pytest.mark.parametrize("finished", [False, True])
def test_an_edited_script_stops_and_offers_the_choice(runner, monkeypatch, finished):
    folder = runner.train() if finished else cut_short(runner)
    identity = checkpoint(folder)["progress"]["id"]
    monkeypatch.setattr(runner.script, "SCRIPT_SHA256", "edited")
    message = runner.refuse()
    assert "--existing resume" in message and "--existing restart" in message
    runner.train(existing="resume")
    assert (result(folder)["steps"], checkpoint(folder)["progress"]["id"]) == (12, identity)


def test_load_model_continues_into_a_new_folder(runner, resampled):
    resampled |= having(runner.script, policy_lr_decay=False)
    half = runner.train(**resampled)
    before = contents(half)
    continued = runner.train(load_model=half / "checkpoint.pt", **resampled)
    whole = runner.train(max_timesteps=24, **resampled)
    torch.testing.assert_close(checkpoint(continued)["agent"], checkpoint(whole)["agent"], rtol=0, atol=0)
    assert [row["step"] for row in metrics(continued)] == [14, 16, 18, 20, 22, 24]
    assert contents(half) == before
    assert runner.train(load_model=half, **resampled) is None  # the folder names the same checkpoint
    assert runner.train(load_model=whole, **resampled) is not None


def test_load_model_refusals(runner, tmp_path):
    assert "does not exist" in runner.refuse(load_model=tmp_path / "absent.pt")
    folder = runner.train()
    assert "does not fit these settings" in runner.refuse(load_model=folder, hidden_dim=8)
    assert "does not fit these settings" in runner.refuse(load_model=folder, critic_layer_norm=True)
    assert "not a file that a run wrote" in runner.refuse(load_model=folder / "policy.pt2")


def flip_a_weight(path):
    content = bytearray(path.read_bytes())
    content[content.index(critic_weights(checkpoint(path.parent)["agent"], "hidden.0.bias").numpy().tobytes())] ^= 1
    path.write_bytes(content)


def rewrite(**changes):
    return lambda path: torch.save(checkpoint(path.parent) | changes, path)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:2000]), "is damaged"),
        (lambda path: path.write_bytes(b""), "is damaged"),
        (flip_a_weight, "is damaged"),
        (rewrite(algorithm="iql"), "is from iql"),
        (rewrite(format=2), "has format 2, newer than"),
        (rewrite(agent={}), "does not fit"),
    ],
)
def test_refused_checkpoints(runner, damage, cause):
    damage(cut_short(runner) / "checkpoint.pt")
    assert cause in runner.refuse()


def test_a_damaged_result(runner):
    path = runner.train() / "result.json"
    path.write_text(json.dumps(result(path.parent))[:50])
    assert "result.json is damaged" in runner.refuse()


@pytest.mark.parametrize("save", [torch.save, lambda value, path: path.write_bytes(pickle.dumps(value))])
def test_no_code_runs_from_a_checkpoint(runner, tmp_path, save):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    save({"format": MakesAFolder()}, tmp_path / "foreign.pt")
    message = runner.refuse(load_model=tmp_path / "foreign.pt")
    assert "foreign.pt" in message and "weights_only" not in message
    assert not (tmp_path / "made").exists()


def test_a_non_finite_loss_stops_the_run_and_keeps_the_last_checkpoint(runner):
    with before_update(runner, 7, lambda agent: agent.data.rewards.fill_(float("nan"))):
        assert " is not finite after update 8" in refusal(runner.train)
    (folder,) = runner.folders()
    assert checkpoint(folder)["progress"]["step"] == 4
    assert all(tensor.isfinite().all() for tensor in checkpoint(folder)["agent"].values())
    assert not (folder / "result.json").exists()


def test_a_write_that_runs_out_of_room_leaves_the_checkpoint_whole(runner, tmp_path):
    folder = cut_short(runner)
    before, limits = (folder / "checkpoint.pt").read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2, limits[1]))
    try:
        message = refusal(runner.train)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "cannot write" in message and os.strerror(errno.EFBIG) in message
    assert (folder / "checkpoint.pt").read_bytes() == before
    assert not list(folder.glob("*.part"))
    runner.train()
    assert_same_run(folder, runner.train(checkpoints_path=tmp_path / "whole"))
