"""Runs that share a process end as they would alone."""

import shlex
import subprocess
import sys

import pytest
import torch
from batched import TURN
from helpers import ROOT, checkpoint, flags, having, metrics, needs_gpu, write_hdf5
from together import STREAM_TURN

pytestmark = pytest.mark.slow
DEVICES = ["cpu", pytest.param("cuda", marks=[needs_gpu, pytest.mark.gpu])]


def together(mode, runner, runs):
    lines = [["python", runner.script.__file__, *flags(runner.settings | run)] for run in runs]
    return subprocess.run(
        [sys.executable, ROOT / "benchmark_results/together.py", mode],
        input="\n".join(map(shlex.join, lines)),
        cwd=ROOT / "tests",
        capture_output=True,
        text=True,
        check=False,
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("mode", "script"),
    [("streams", "moba"), ("batched", "cure_td3_bc")],
    indirect=["script"],
)
def test_each_run_ends_as_it_would_alone(runner, arrays, tmp_path, mode, device):
    turn = TURN if mode == "batched" else STREAM_TURN
    turns = 5 if device == "cuda" else 2  # a CUDA graph is recorded at its fourth call
    runner.settings |= {"device": device, "eval_freq": 250, "log_freq": 250}
    runner.settings |= having(runner.script, bootstrap_resample_freq=250)
    runner.settings |= {"qf_lr": 1e-5, "policy_lr": 1e-5}  # so that rounding errors stay small
    shorter = write_hdf5(tmp_path / "shorter.hdf5", {key: x[:-50] for key, x in arrays.items()})
    runs = [
        {"seed": 1, "max_timesteps": turns * turn, "dataset": shorter},
        {"seed": 2, "max_timesteps": (turns - 1) * turn, "discount": 0.5},
    ]
    shared = [run | {"checkpoints_path": tmp_path / f"shared{run['seed']}"} for run in runs]
    shared = [run | having(runner.script, model_cache=tmp_path / "shared") for run in shared]
    done = together(mode, runner, shared)
    assert done.returncode == 0, done.stderr
    for run in runs:
        alone = runner.train(**run)
        (folder,) = (tmp_path / f"shared{run['seed']}").iterdir()
        assert folder.name == alone.name
        ours, theirs = checkpoint(folder), checkpoint(alone)
        assert ours["rng"][device].equal(theirs["rng"][device])
        torch.testing.assert_close(ours["agent"], theirs["agent"], atol=1e-4, rtol=1e-2)
        for key in "q_mean", "eval_return":
            assert metrics(folder)[-1][key] == pytest.approx(metrics(alone)[-1][key], rel=1e-3)


@pytest.mark.parametrize("script", ["cure_td3_bc"], indirect=True)
def test_a_run_that_the_batch_would_change_is_refused(runner):
    settings = {"max_timesteps": 250, "eval_freq": 250, "log_freq": 250}
    changes = [{}, {"cure_quantile": 0.5}, {"cure_level": 0}, {"log_freq": 100, "seed": 1}]
    done = together("batched", runner, [settings | change for change in changes])
    assert "must not differ in cure_quantile" in done.stderr
    assert "must not differ in cure_level" in done.stderr
    assert "log_freq must be a multiple of 250" in done.stderr
    assert "3 of 4 runs failed" in done.stderr


@pytest.mark.parametrize("script", ["td3_bc"], indirect=True)
@pytest.mark.parametrize(("choice", "compiles"), [("null", False), (True, True)])
def test_a_short_batch_compiles_only_if_asked(runner, monkeypatch, choice, compiles):
    monkeypatch.setenv("CXX", "no-such-compiler")  # so that an attempt says so, and costs nothing
    settings = {"max_timesteps": 250, "eval_freq": 250, "log_freq": 250, "compile": choice}
    done = together("batched", runner, [settings])
    assert done.returncode == 0, done.stderr
    assert ("no C++ compiler" in done.stderr) == compiles
