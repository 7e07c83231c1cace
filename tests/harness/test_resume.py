"""Runs that are stopped, killed, damaged or continued."""

import errno
import fcntl
import json
import os
import pickle
import resource
import signal
from unittest import mock

import pytest
import torch
from helpers import (
    act,
    assert_same_run,
    checkpoint,
    contents,
    critic_weights,
    harness,
    having,
    metrics,
    no_export,
    quick_for_one,
    refusal,
    result,
    status,
    write_hdf5,
)
from interruptions import (
    before_update,
    cut_short,
    exit_code,
    saving_every_fourth_update,
    wait_for,
)
from support.runs import status_of


@pytest.fixture
def resampled(script):
    return having(script, bootstrap=True, bootstrap_resample_freq=5)


@pytest.mark.parametrize("step", [3, 7, 9, 12])
@quick_for_one
@no_export
def test_a_cut_run_ends_as_an_unbroken_one(runner, tmp_path, step, resampled):
    folder = cut_short(runner, step, **resampled)
    with (folder / "metrics.jsonl").open("a") as file:
        file.write('{"step": 1')  # a line torn by the kill
    runner.train(**resampled)
    assert_same_run(folder, runner.train(checkpoints_path=tmp_path / "whole", **resampled))


@pytest.mark.parametrize(
    ("number", "step"),
    [(signal.SIGTERM, 3), (signal.SIGINT, 5), (signal.SIGUSR2, 8), (signal.SIGTERM, 12)],
)
@quick_for_one
@no_export
def test_a_signal_saves_the_update_under_way(runner, tmp_path, number, step):
    with before_update(runner, step, lambda agent: os.kill(os.getpid(), number)):
        assert exit_code(runner) == 128 + number
    (folder,) = runner.folders()
    assert checkpoint(folder)["progress"]["step"] == step
    assert status(folder) == "stopped" and not (folder / "result.json").exists()
    runner.train()
    assert_same_run(folder, runner.train(checkpoints_path=tmp_path / "whole"))


@harness
@pytest.mark.parametrize("call", [1, 2])
def test_a_signal_ends_a_compile_at_once_and_saves_no_half_update(
    runner, tmp_path, monkeypatch, call
):
    def compile_whole(update, **options):
        def interrupted(*draws, **options):
            metrics = update(*draws, **options)
            if options["train_actor"] == (call == 2):
                os.kill(os.getpid(), signal.SIGINT)
                raise AssertionError("the compile went on after the signal")
            return metrics

        return interrupted

    monkeypatch.setattr(torch, "compile", compile_whole)
    assert exit_code(runner, compile=True) == 130
    assert not (runner.folders()[0] / "checkpoint.pt").exists()  # so an edit needs no --existing
    runner.train()
    assert_same_run(runner.folders()[0], runner.train(checkpoints_path=tmp_path / "whole"))


@quick_for_one
@no_export
def test_checkpoints_follow_the_clock_and_not_the_evaluations(runner, monkeypatch):
    steps, save = [], runner.script.Run.save
    monkeypatch.setattr(
        runner.script.Run, "save", lambda run: steps.append(run.progress.step) or save(run)
    )
    runner.train(checkpoint_seconds="inf")
    assert set(steps) == {12}
    runner.train(checkpoint_seconds=0, seed=1, max_timesteps=3)
    assert set(steps) == {12, 1, 2, 3}
    assert runner.config().checkpoint_seconds < 300


@pytest.mark.parametrize(
    ("script", "compiled"),
    [
        ("cure_td3_bc", False),
        pytest.param("cure_td3_bc", True, marks=pytest.mark.slow),
        pytest.param("moba", False, marks=pytest.mark.slow),
    ],
    indirect=["script"],
)
def test_sigkill_and_a_second_process(runner, tmp_path, compiled, resampled):
    settings = resampled | {
        "max_timesteps": 1000 if compiled else 100,
        "eval_freq": 25,
        "log_freq": 5,
    }
    settings |= {"compile": compiled, "precision": "auto"} | having(runner.script, rollout_freq=20)
    with runner.spawn(checkpoint_seconds=0.05, **settings) as process:
        try:
            wait_for(process, lambda: any(runner.runs.glob("*/checkpoint.pt")))
            process.send_signal(signal.SIGSTOP)
            os.waitpid(process.pid, os.WUNTRACED)
            assert status_of(runner.folders()[0]) == "running"
            for existing in "auto", "restart":
                assert "another process is running in" in runner.refuse(
                    **settings, existing=existing
                )
        finally:
            os.killpg(process.pid, signal.SIGKILL)
    (folder,) = runner.folders()
    assert status_of(folder) == "stopped"
    torch.compiler.reset()
    runner.train(**settings)
    assert_same_run(folder, runner.train(checkpoints_path=tmp_path / "whole", **settings))


@harness
@no_export
def test_auto_precision_is_resolved_once(runner, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"amx_bf16": True})
    folder = cut_short(runner, precision="auto")
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    runner.train(precision="auto")
    assert result(folder)["precision"] == "bf16"
    assert_same_run(folder, runner.train(precision="bf16"))
    assert result(runner.train(precision="auto", seed=1))["precision"] == "fp32"


@harness
@no_export
def test_load_model_cannot_change_what_is_in_the_weights(runner):
    assert "trained with normalize true" in runner.refuse(
        load_model=runner.train(), normalize=False
    )
    assert "action_low []" in runner.refuse(load_model=runner.folders()[0], action_low=-9)


@pytest.mark.parametrize(
    ("script", "key", "value"),
    [("mopo", "model_lr", 0.5), ("moba", "model_max_passes", 1), ("cql", "orthogonal_init", False)],
    indirect=["script"],
)
@no_export
def test_load_model_cannot_change_how_the_weights_began(runner, key, value):
    assert f"trained with {key}" in runner.refuse(load_model=runner.train(), **{key: value})


@harness
def test_load_model_on_other_data(runner, arrays):
    def data(shift, **changes):
        actions = {"actions": 40 + 5 * (arrays["actions"] - [0, -3]) + shift}
        return {"env": "", "dataset": write_hdf5(runner.dataset, arrays | actions | changes)}

    first = runner.train(**data(0))
    assert "the actions lie outside its bounds" in runner.refuse(load_model=first, **data(30))
    nearby = runner.train(load_model=first, **data(0.2, rewards=3e5 * arrays["rewards"]))
    assert (abs(act(nearby / "policy.pt2", torch.zeros(1, 3)) - 50) < 10).all()
    assert result(nearby)["reward_unit"] > 1000
    flat = runner.train(**data(0, observations=arrays["observations"] * [1, 0, 1]))
    assert "ignores observations [1]" in runner.refuse(load_model=flat, **data(0))


@no_export
def test_load_model_continues_into_a_new_folder(runner, resampled):
    resampled |= having(runner.script, policy_lr_decay=False)
    half = runner.train(**resampled)
    before = contents(half)
    continued = runner.train(load_model=half / "checkpoint.pt", **resampled)
    whole = runner.train(max_timesteps=24, **resampled)
    torch.testing.assert_close(
        checkpoint(continued)["agent"], checkpoint(whole)["agent"], rtol=0, atol=0
    )
    assert [row["step"] for row in metrics(continued)] == [14, 16, 18, 20, 22, 24]
    assert contents(half) == before
    # The folder names the same checkpoint.
    assert runner.train(load_model=half, **resampled) is None
    assert runner.train(load_model=whole, **resampled) is not None


@harness
@no_export
@pytest.mark.parametrize("where", ["checkpoint.pt", "status.json"])
def test_load_model_refuses_the_same_columns_in_another_order(runner, arrays, where):
    def data(*names):
        columns = json.dumps({"observations": names, "actions": ["u", "v"]})
        return write_hdf5(runner.dataset, arrays | {"metadata/columns": columns})

    folder = runner.train(dataset=data("x", "y", "z"))
    if where == "checkpoint.pt":
        (folder / "status.json").unlink()
    else:  # as an earlier release wrote it
        earlier = {key: x for key, x in checkpoint(folder).items() if key != "columns"}
        torch.save(earlier, folder / "checkpoint.pt")
    assert runner.train(load_model=folder)
    assert "another order" in runner.refuse(load_model=folder, dataset=data("y", "x", "z"))


@harness
@no_export
@pytest.mark.parametrize("number", [524, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOSYS])
def test_it_trains_where_the_file_system_has_no_locks(runner, monkeypatch, capsys, number):
    monkeypatch.setattr(fcntl, "flock", mock.Mock(side_effect=OSError(number, "no locks")))
    assert result(runner.train())["steps"] == 12
    assert "cannot lock" in capsys.readouterr().err


@harness
def test_load_model_refusals(runner, tmp_path):
    assert "does not exist" in runner.refuse(load_model=tmp_path / "absent.pt")
    folder = runner.train()
    assert "does not fit these settings" in runner.refuse(load_model=folder, hidden_dim=8)
    assert "does not fit these settings" in runner.refuse(load_model=folder, n_critics=3)
    assert "not a file that a run wrote" in runner.refuse(load_model=folder / "policy.pt2")


def flip_a_weight(path):
    content = bytearray(path.read_bytes())
    content[
        content.index(
            critic_weights(checkpoint(path.parent)["agent"], "hidden.0.bias").numpy().tobytes()
        )
    ] ^= 1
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
        (rewrite(format=3), "has format 3"),
        (rewrite(format=1), "tools/upgrade.py"),
        (rewrite(agent={}), "does not fit"),
    ],
)
@harness
def test_refused_checkpoints(runner, damage, cause):
    damage(cut_short(runner) / "checkpoint.pt")
    assert cause in runner.refuse()


@harness
def test_a_damaged_result(runner):
    path = runner.train() / "result.json"
    path.write_text(json.dumps(result(path.parent))[:50])
    assert "result.json is damaged" in runner.refuse()


@pytest.mark.parametrize(
    "save", [torch.save, lambda value, path: path.write_bytes(pickle.dumps(value))]
)
@harness
def test_no_code_runs_from_a_checkpoint(runner, tmp_path, save):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    save({"format": MakesAFolder()}, tmp_path / "foreign.pt")
    message = runner.refuse(load_model=tmp_path / "foreign.pt")
    assert "foreign.pt" in message and "weights_only" not in message
    assert not (tmp_path / "made").exists()


@no_export
def test_a_non_finite_loss_stops_the_run_and_keeps_the_last_checkpoint(runner):
    spoil = before_update(runner, 7, lambda agent: agent.data.rewards.fill_(float("nan")))
    with saving_every_fourth_update(runner), spoil:
        assert " is not finite after update 8" in refusal(runner.train)
    (folder,) = runner.folders()
    assert checkpoint(folder)["progress"]["step"] == 4
    assert all(tensor.isfinite().all() for tensor in checkpoint(folder)["agent"].values())
    assert status_of(folder) == "diverged"
    assert [("eval_return" in row) for row in metrics(folder)] == [False, True, False]


@harness
def test_a_write_that_runs_out_of_room_leaves_the_checkpoint_whole(runner, tmp_path):
    folder = cut_short(runner)
    before = (folder / "checkpoint.pt").read_bytes()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    limit = len(before) // 2, limits[1]
    try:
        with before_update(runner, 6, lambda _: resource.setrlimit(resource.RLIMIT_FSIZE, limit)):
            message = refusal(runner.train, checkpoint_seconds=0)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "cannot write" in message and os.strerror(errno.EFBIG) in message
    assert checkpoint(folder)["progress"]["step"] == 5
    assert not list(folder.glob("*.part"))
    runner.train()
    assert_same_run(folder, runner.train(checkpoints_path=tmp_path / "whole"))
