"""The sweep's Slurm side, with the real submitit and imitations of sbatch and squeue.

No job reaches a cluster.
"""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import sweep
from helpers import refusal
from interruptions import wait_for
from support.sweeps import slurm

td3_bc = pytest.mark.parametrize("script", ["td3_bc"], indirect=True)


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    """Its file `submitted` collects the batch scripts, and `queue` is what squeue answers."""
    (folder := tmp_path / "cluster").mkdir()
    (folder / "queue").touch()
    programs = {
        "sbatch": f'cat "$1" >> {folder}/submitted; echo Submitted batch job 7',
        "srun": "exit 1",
    }
    programs |= {
        "squeue": f"cat {folder}/queue",
        "sacct": "exit 1",
        "scontrol": f'echo "$@" >> {folder}/scontrol.log',
    }
    for name, body in programs.items():
        (folder / name).write_text(f"#!/bin/sh\n{body}\n")
        (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
    monkeypatch.setattr(slurm, "POLL_SECONDS", 0)
    return folder


def ctrl_c(*args):
    raise KeyboardInterrupt


@td3_bc
def test_it_submits_an_array_once_and_follows_it_again(
    runner, write_grid, cluster, monkeypatch, capsys
):
    command = [
        write_grid(seeds=[0, 1, 2]),
        "--slurm",
        "gres=gpu:1",
        "cpus-per-task=2",
        "time=60",
        "exclusive",
    ]
    with monkeypatch.context() as patch:
        patch.setattr(slurm.Tally, "show", ctrl_c)
        assert sweep.main(command) == 130
    assert "scancel 7" in capsys.readouterr().err
    script = (cluster / "submitted").read_text()
    for option in (
        "array=0-2%3",
        "gres=gpu:1",
        "cpus-per-task=2",
        "time=60",
        "exclusive",
        "requeue",
        "job-name=grid",
    ):
        assert f"#SBATCH --{option}\n" in script

    def end_all(tally, running):
        """The first job succeeds, the second fails and the third vanishes."""
        (cluster / "queue").write_text("")
        for path, status in zip(sorted(runner.runs.glob("logs/*.job")), "01", strict=False):
            path.with_suffix(".exit").write_text(status)

    (cluster / "queue").write_text("7_0 RUNNING\n7_1 PENDING\n7_2 PENDING\n")
    monkeypatch.setattr(slurm.Tally, "show", end_all)
    assert sweep.main(command) == 1
    assert (cluster / "submitted").read_text() == script
    output = capsys.readouterr().out
    assert "1 of 3 runs have finished; 2 failed." in output
    assert "exit status 1" in output
    assert "Slurm ended or cancelled job 7_2" in output


@td3_bc
def test_refusals(write_grid, cluster):
    assert "in minutes" in refusal(sweep.main, [write_grid(), "--slurm", "time=4:00:00"])
    assert not (cluster / "submitted").exists()
    (cluster / "sbatch").write_text("#!/bin/sh\necho invalid partition >&2; exit 1\n")
    assert "invalid partition" in refusal(sweep.main, [write_grid(), "--slurm", "partition=none"])


@td3_bc
def test_jobs_inherit_nothing_from_an_allocation(write_grid, cluster, monkeypatch):
    (cluster / "sbatch").write_text(f"#!/bin/sh\nenv > {cluster}/env; echo Submitted batch job 7")
    names = ["SLURM_MEM_PER_NODE", "CUDA_VISIBLE_DEVICES", "SLURM_CONF", "SBATCH_ACCOUNT"]
    for name in names:
        monkeypatch.setenv(name, "1")
    monkeypatch.setattr(slurm.Tally, "show", ctrl_c)
    sweep.main([write_grid(), "--slurm"])
    passed_on = (cluster / "env").read_text().splitlines()
    assert [name for name in names if f"{name}=1" in passed_on] == names[2:]


SAVES_ON_SIGTERM = "trap 'echo saved; exit 143' TERM; echo started; while :; do sleep 0.1; done"


def start_task(tmp_path, shell_command):
    """Submit a task, and start it as srun would, where none of this project's tools can be
    imported."""
    slurm.cloudpickle.register_pickle_by_value(slurm.slurm_task)
    log = tmp_path / "run.log"
    log.touch()
    slurm.submitit.SlurmExecutor(tmp_path / "slurm").submit(
        slurm.slurm_task.Task(), ["sh", "-c", shell_command], log
    )
    command = [sys.executable, "-I", "-m", "submitit.core._submit", tmp_path / "slurm"]
    environment = os.environ | {"SLURM_JOB_ID": "7", "SUBMITIT_EXECUTOR": "slurm"}
    return subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, start_new_session=True
    ), log


def test_a_task_records_its_exit_status(cluster, tmp_path):
    process, log = start_task(tmp_path, "echo broken; exit 3")
    process.communicate(timeout=60)
    assert (log.read_text(), log.with_suffix(".exit").read_text()) == ("broken\n", "3")


def test_before_the_time_limit_a_task_saves_and_requeues_itself(cluster, tmp_path):
    process, log = start_task(tmp_path, SAVES_ON_SIGTERM)
    wait_for(process, log.read_text)
    os.killpg(process.pid, signal.SIGUSR2)
    process.communicate(timeout=60)
    assert "saved" in log.read_text()
    assert (cluster / "scontrol.log").read_text() == "requeue 7\n"
    assert not log.with_suffix(".exit").exists()


def test_a_warning_that_comes_as_the_script_starts_is_not_lost(tmp_path, monkeypatch):
    popen, requeues = subprocess.Popen, []

    def start_and_warn(*args, **options):
        process = popen(*args, **options)
        signal.raise_signal(signal.SIGUSR2)
        return process

    monkeypatch.setattr(subprocess, "Popen", start_and_warn)
    before = signal.signal(signal.SIGUSR2, lambda number, frame: requeues.append(number))
    try:
        slurm.slurm_task.Task()(["sleep", "10"], tmp_path / "run.log")
    finally:
        signal.signal(signal.SIGUSR2, before)
    assert requeues == [signal.SIGUSR2]
    assert not (tmp_path / "run.exit").exists()


def test_when_pre_empted_a_task_saves_and_leaves_its_end_to_slurm(cluster, tmp_path):
    process, log = start_task(tmp_path, SAVES_ON_SIGTERM)
    wait_for(process, log.read_text)
    process.terminate()
    wait_for(process, lambda: "saved" in log.read_text())
    with pytest.raises(subprocess.TimeoutExpired):
        process.wait(2)
    process.kill()
    process.communicate()
    assert not log.with_suffix(".exit").exists()


def test_each_kind_of_processor_has_a_compile_cache_of_its_own(tmp_path, monkeypatch):
    def cache(flags):
        with monkeypatch.context() as patch:
            patch.setattr(Path, "read_text", lambda path: f"flags : {flags}\n")
            slurm.slurm_task.Task()(["printenv", "TORCHINDUCTOR_CACHE_DIR"], tmp_path / "run.log")
        return Path((tmp_path / "run.log").read_text().split()[-1])

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    assert cache("avx2") == cache("avx2") != cache("avx2 avx512f")
    assert cache("avx2").parent == tmp_path


def test_a_task_waits_for_the_lease_of_a_job_that_was_killed_elsewhere(tmp_path, monkeypatch):
    monkeypatch.setattr(slurm.slurm_task, "LEASE_SECONDS", 1.2)
    log, marker = tmp_path / "run.log", tmp_path / "run.log.lease"
    slurm.slurm_task.Task()(["cat", str(marker)], log)  # which it holds while its command runs
    marker.write_text(log.read_text().replace(os.uname().nodename, "another-node"))
    written = marker.stat().st_mtime
    slurm.slurm_task.Task()(["touch", str(tmp_path / "ran")], log)
    assert (tmp_path / "ran").stat().st_mtime > written + 1


def test_no_name_or_option_can_break_a_line_of_the_script():
    assert slurm.parameters([], "a\nb")["additional_parameters"]["job_name"] == "a_b"
    with pytest.raises(ValueError, match="control character"):
        slurm.parameters(["comment=a\nb"], "grid")
