"""tools/sweep.py on this machine."""

import os
import shlex
import signal
import subprocess
import sys

import pytest
import sweep
import torch
from helpers import ROOT, assert_same_run, checkpoint, refusal, result, write_hdf5
from interruptions import cut_short, wait_for
from support.sweeps import workers as sweep_workers

pytestmark = pytest.mark.parametrize("script", ["td3_bc"], indirect=True)


def dry_run(capsys, grid, *flags):
    capsys.readouterr()
    assert sweep.main([grid, "--dry_run", *flags]) == 0
    return [shlex.split(line) for line in capsys.readouterr().out.splitlines()]


def test_only_runs_that_have_finished_on_the_same_data_and_script_are_skipped(
    runner, write_grid, arrays, capsys
):
    def seeds_to_run(*flags):
        return [
            word
            for command in dry_run(capsys, grid, *flags)
            for word in command
            if word.startswith("--seed")
        ]

    grid = write_grid(seeds=[0, 1, 2])
    cut_short(runner)
    finished = runner.train(seed=1) / "result.json"
    assert seeds_to_run() == ["--seed=0", "--seed=2"]
    assert len(seeds_to_run("--tau", "0.5")) == 3
    finished.write_text(finished.read_text().replace(runner.script.CODE, "edited"))
    assert (len(seeds_to_run()), len(seeds_to_run("--existing", "resume"))) == (3, 2)
    write_hdf5(runner.dataset, arrays | {"rewards": -arrays["rewards"]})
    assert len(seeds_to_run("--existing", "resume")) == 3
    assert not (runner.runs / "logs").exists()


def test_a_failure_stops_no_other_run_and_is_listed_with_its_log(runner, write_grid, capsys):
    grid = write_grid(dataset=["missing.hdf5", str(runner.dataset)])
    assert sweep.main([grid, "--workers", "1"]) == 1
    output = capsys.readouterr().out
    assert "1 of 2 runs have finished; 1 failed." in output
    assert "exit status 1: error: dataset missing.hdf5" in output
    assert "No such file" in (runner.runs / output.split("log: ")[1].strip()).read_text()
    assert len(list(runner.runs.glob("*/result.json"))) == 1


@pytest.mark.slow
def test_ctrl_c_lets_each_run_save_and_the_same_command_finishes(runner, write_grid, tmp_path):
    length = {"max_timesteps": 600, "eval_freq": 600}
    command = [write_grid(seeds=[0, 1, 2], **length), "--workers", "1"]
    options = {
        "stdout": subprocess.PIPE,
        "stderr": subprocess.STDOUT,
        "text": True,
        "start_new_session": True,
    }
    process = subprocess.Popen([sys.executable, ROOT / "tools/sweep.py", *command], **options)
    wait_for(
        process, lambda: any(path.stat().st_size for path in runner.runs.glob("*/metrics.jsonl"))
    )
    os.killpg(process.pid, signal.SIGINT)
    assert "The same command goes on" in process.communicate()[0]
    assert process.returncode == 130
    (folder,) = runner.runs.glob("td3_bc-*")
    assert 0 < checkpoint(folder)["progress"]["step"] < 600

    assert sweep.main([*command, "--workers", "2"]) == 0
    assert [result(path)["steps"] for path in runner.runs.glob("td3_bc-*")] == [600] * 3
    assert_same_run(folder, runner.train(checkpoints_path=tmp_path / "unbroken", **length))


def test_a_container_goes_before_python(write_grid, capsys):
    (command,) = dry_run(capsys, write_grid(), "--container", "apptainer exec --nv 'my image.sif'")
    assert command[:6] == [
        "apptainer",
        "exec",
        "--nv",
        "my image.sif",
        "python",
        str(ROOT / "algorithms/td3_bc.py"),
    ]
    assert "no program no-such" in refusal(
        sweep.main, [write_grid(), "--container", "no-such exec"]
    )


def test_workers_take_the_visible_gpus_in_turn(script, monkeypatch):
    def gpus(workers, runs_per_gpu=1, on_cpu=False):
        return [
            env.get("CUDA_VISIBLE_DEVICES")
            for env in sweep_workers.worker_environments(workers, runs_per_gpu, on_cpu)
        ]

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert (gpus(None), gpus(3, on_cpu=True)) == (["0", "1"], [None] * 3)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,7")
    assert (gpus(1), gpus(3, 2), gpus(None, 2)) == (["5"], ["5", "7", "5"], ["5", "7", "5", "7"])
    assert "--runs_per_gpu 2" in refusal(gpus, 3)


@pytest.mark.parametrize(
    ("env", "cause"),
    [("Drfit-v0", "did you mean Drift-v0?\nNothing was started"), ("Endless-v0", "no step limit")],
)
def test_an_unusable_environment_starts_nothing(runner, write_grid, env, cause):
    assert cause in refusal(sweep.main, [write_grid(env=["Drift-v0", env])])
    assert not runner.runs.exists()


def test_a_dry_run_ends_quietly_when_its_reader_does(write_grid):
    command = [sys.executable, ROOT / "tools/sweep.py", write_grid(), "--dry_run"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b"Runs finished: 0 of 1.\n"


def test_the_runs_of_a_killed_sweep_are_waited_for(runner, write_grid, tmp_path):
    (gate := tmp_path / "gate").mkdir()
    grid = write_grid(env="Gated-v0", env_kwargs={"gate": str(gate)})
    command = [sys.executable, ROOT / "tools/sweep.py", grid]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, **output) as first:
        wait_for(first, lambda: any(gate.iterdir()))
        first.kill()
    with subprocess.Popen(command, **output) as second:
        was_said = any("Waiting for the process" in line for line in second.stdout)
        (gate / "open").touch()
        assert "1 of 1 runs have finished; 0 failed." in second.communicate(timeout=120)[0]
    assert was_said


@pytest.mark.parametrize(
    ("settings", "limit"),
    [
        ("{tau: &a [0.1], alpha: [" + "*a, " * 21 + "]}", "over 20 aliases"),
        (
            {key: list(range(1, 1001)) for key in ("alpha", "batch_size", "n_critics")},
            "10,000 runs",
        ),
    ],
)
def test_a_grid_past_a_limit_is_refused(script, tmp_path, settings, limit):
    (grid := tmp_path / "grid.yaml").write_text(f"scripts: td3_bc\nsettings: {settings}")
    assert limit in refusal(sweep.main, [str(grid), "--dry_run"])
