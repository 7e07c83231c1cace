"""Evaluations, which run beside training. A gate holds them back, so that no test is timed."""

import os
import signal
import time
from pathlib import Path

import gymnasium as gym
import pytest
import report
from helpers import (
    assert_same_run,
    checkpoint,
    harness,
    metrics,
    no_export,
    quick_for_one,
    refusal,
    result,
    status,
)
from interruptions import before_update, cut_short, exit_code, wait_for
from support.runs import read_run

pytestmark = no_export


@pytest.fixture
def gate(runner, tmp_path):
    (gate := tmp_path / "gate").mkdir()
    runner.settings |= {"env": "Gated-v0", "env_kwargs": f"{{gate: {gate}}}"}
    return gate


def living(gate):
    """The evaluations' processes that have not ended."""
    found = []
    for path in gate.glob("*.pid"):
        try:
            found += [path.stem] * ("zombie" not in Path(f"/proc/{path.stem}/status").read_text())
        except OSError:
            continue
    return found


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@harness
def test_training_goes_on_while_evaluations_wait_side_by_side(runner, gate):
    def open_the_gate(agent):
        eventually(lambda: len(living(gate)) == 2)
        assert [row["step"] for row in metrics(runner.folders()[0])] in ([], [2])
        (gate / "open").touch()

    with before_update(runner, 12, open_the_gate):
        rows = metrics(runner.train())
    assert [(row["step"], "eval_return" in row) for row in rows] == [
        (s, s % 4 == 0) for s in range(2, 13, 2)
    ]
    assert living(gate) == []


@harness
def test_behind_eight_hung_evaluations_the_run_waits_says_so_and_saves(runner, gate, monkeypatch):
    shown, show = [], runner.script.Run.show

    def note_the_wait(run, text):
        if len(shown) == 1:  # it has been round the wait once
            shown.append(checkpoint(run.folder)["progress"]["step"])
            (gate / "open").touch()
        shown.append(text)
        show(run, text)

    monkeypatch.setattr(runner.script.Run, "show", note_the_wait)
    runner.train(eval_freq=1, checkpoint_seconds=0)
    assert shown[:2] == ["waiting for the evaluation after update 1", 9]


@pytest.mark.parametrize("how", ["signal", "kill"])
@quick_for_one
def test_a_resumed_run_makes_the_evaluations_that_were_under_way(runner, gate, tmp_path, how):
    if how == "kill":
        cut_short(runner, 10)
    else:
        with before_update(runner, 10, lambda agent: os.kill(os.getpid(), signal.SIGTERM)):
            assert exit_code(runner) == 143
    (folder,) = runner.folders()
    assert (list(checkpoint(folder)["unevaluated"]), living(gate)) == ([4, 8], [])
    (gate / "open").touch()
    runner.train()
    assert_same_run(folder, runner.train(checkpoints_path=tmp_path / "whole"))


@harness
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_no_process_outlives_a_run_that_waits_for_its_last_evaluations(runner, gate, number):
    with runner.spawn() as process:
        wait_for(process, lambda: len(living(gate)) == 3)
        process.send_signal(number)  # to the run alone
    eventually(lambda: not living(gate))
    (gate / "open").touch()
    runner.train()
    assert result(runner.folders()[0])["steps"] == 12


@harness
@pytest.mark.parametrize("dies", [False, True])
def test_an_evaluations_error_stops_the_run_and_saves_the_training(runner, dies, capfd):
    settings = {"env": "Faulty-v0", "env_kwargs": f"{{dies: {dies}}}", "max_timesteps": 10**9}
    message = refusal(runner.train, **settings)
    assert "the evaluation after update 4 failed" in message
    assert ("the simulator broke" in capfd.readouterr().err) != dies
    assert checkpoint(runner.folders()[0])["progress"]["step"] >= 4
    assert status(runner.folders()[0]) == "stopped"


@harness
def test_env_kwargs_reach_the_simulator_and_success_is_logged(runner):
    settings = {"env": "toy_tasks:Endless-v0", "env_package": "unused", "n_episodes": 9}
    assert "no step limit; give it one with --env_kwargs" in runner.refuse(**settings)
    last = metrics(runner.train(env_kwargs="{pay: 2e-1, max_episode_steps: 7}", **settings))[-1]
    seeds = [runner.script.derive_seed(0, "episode", episode) for episode in range(9)]
    successes = [gym.make("Drift-v0").reset(seed=seed)[0][0] > 0 for seed in seeds]
    assert 0 < sum(successes) < 9
    assert (last["eval_return"], last["eval_success"]) == pytest.approx((1.4, sum(successes) / 9))
    assert "eval_success" not in metrics(runner.train())[-1]


@harness
def test_a_return_that_is_not_finite_is_said_and_the_tools_open_the_run(runner, capsys):
    folder = runner.train(env="Adjustable-v0", env_kwargs="{pay: inf}")
    assert "the return after update 4 is not finite" in capsys.readouterr().err
    assert (read_run(folder).status, result(folder)["final_return"]) == ("finished", None)
    assert "not all finite" in refusal(report.main, [str(folder)])
