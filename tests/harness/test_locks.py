"""Locks on a file system without flock, where a job that was killed elsewhere leaves its marker."""

import errno
import fcntl
import os
import re
import signal
import threading

import pytest
from helpers import assert_same_run, harness, no_export, status
from interruptions import before_update, cut_short, exit_code
from support.runs import status_of

from offline_tasks import download, locks

pytestmark = no_export


@pytest.fixture
def no_flock(script, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", refuse)
    for module in script, locks:
        monkeypatch.setattr(module, "LEASE_SECONDS", 1.2)


def leave_a_marker(path):
    """As a process on another node does, whose death this one cannot see."""
    marker = path.with_name(f"{path.name}.lease")
    with locks.new_lock(path):
        text = marker.read_text()
    assert os.uname().nodename in text
    marker.write_text(re.sub(re.escape(os.uname().nodename), "another-node", text))


@harness
def test_a_requeued_job_gets_its_run_back(runner, no_flock, tmp_path, capsys):
    cut_short(runner)
    (folder,) = runner.folders()
    leave_a_marker(folder / ".lock")
    runner.train()
    assert f"Waiting for another process, which holds {folder}" in capsys.readouterr().err
    assert_same_run(folder, runner.train(checkpoints_path=tmp_path / "whole"))
    assert runner.train(existing="restart")


@harness
def test_a_living_job_keeps_its_run(runner, no_flock):
    cut_short(runner)
    (folder,) = runner.folders()
    with locks.new_lock(folder / ".lock"), pytest.raises(SystemExit, match="another process"):
        runner.train()
    assert locks.is_held(folder / ".lock") is False
    seen = []
    with before_update(runner, 9, lambda agent: seen.append(status_of(folder))):
        runner.train()
    assert seen == ["running"]


@pytest.mark.parametrize("script", ["mopo"], indirect=True)
def test_the_wait_for_a_model_is_named_and_ends(runner, no_flock, capsys):
    runner.train()
    (entry,) = runner.settings["model_cache"].glob("*.pt")
    entry.unlink()
    leave_a_marker(entry.with_name(f"{entry.name}.lock"))
    assert runner.train(tau=0.1)
    assert "Waiting for the job that fits it" in capsys.readouterr().err


@harness
def test_the_wait_for_a_download_is_named_and_ends(no_flock, tmp_path, capsys):
    (cache := tmp_path / "cache").mkdir()
    leave_a_marker(cache / "x.hdf5.lock")
    threading.Timer(0.3, (cache / "x.hdf5").touch).start()
    assert download.fetch(download.RemoteFile("", "x.hdf5", "", False)) == cache / "x.hdf5"
    assert "Waiting for the job that downloads" in capsys.readouterr().err


@harness
def test_slurms_warning_saves_the_run_where_a_container_has_stopped_ignoring_it(runner):
    with before_update(runner, 5, lambda agent: os.kill(os.getpid(), signal.SIGUSR2)):
        assert exit_code(runner) == 128 + signal.SIGUSR2
    assert status(runner.folders()[0]) == "stopped"
    assert (runner.folders()[0] / "checkpoint.pt").exists()
