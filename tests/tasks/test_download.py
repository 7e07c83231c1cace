"""Downloads, from a server on loopback."""

import dataclasses
import errno
import fcntl
import hashlib
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
from helpers import harness, having, result, write_hdf5

from offline_tasks import download, locks
from offline_tasks.catalog import TASKS

NAME = "hopper_medium-v2.hdf5"
BASE, MIRROR = f"/base/gym_mujoco_v2/{NAME}", f"/mirror/{NAME}"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        self.server.answers.get(self.path, lambda handler: handler.send_error(404))(self)

    def log_message(self, *args):
        pass


def answer(body, length="true", midway=lambda: None):
    def respond(handler):
        handler.send_response(200)
        if length:
            handler.send_header("Content-Length", len(body) if length == "true" else length)
        handler.end_headers()
        handler.wfile.write(body[: len(body) // 2])
        midway()
        handler.wfile.write(body[len(body) // 2 :])

    return respond


@pytest.fixture
def server(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.answers = {}
        server.requests = []
        server.url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(download, "BASE_URL", f"{server.url}/base")
        monkeypatch.setattr(download, "MIRROR_URL", f"{server.url}/mirror")
        monkeypatch.delenv("D4RL_BASE_URL")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def body(tmp_path):
    rng = np.random.default_rng(0)
    arrays = {
        "observations": rng.random((99, 11)),
        "actions": rng.random((99, 3)),
        "rewards": rng.random(99),
    }
    arrays["observations"][:, :2] = 1.25, 0  # a hopper that stands
    arrays |= {
        "terminals": np.arange(99) % 9 == 8,
        "infos/qpos": np.zeros((99, 6)),
        "metadata/algorithm": "SAC",
    }
    return write_hdf5(tmp_path / "served.hdf5", arrays).read_bytes()


@pytest.fixture
def remote(body):
    return download.RemoteFile(
        "gym_mujoco_v2", NAME, hashlib.sha256(body).hexdigest(), confirmed=True
    )


def cached(tmp_path):
    return [path.name for path in (tmp_path / "cache").glob("*") if path.suffix != ".lock"]


def test_it_downloads_once_with_progress(server, remote, body, capsys, tmp_path):
    server.answers[BASE] = answer(body)
    assert download.fetch(remote).read_bytes() == body
    assert download.fetch(remote) == tmp_path / "cache" / NAME
    assert (server.requests, cached(tmp_path)) == ([BASE], [NAME])
    assert "100%" in capsys.readouterr().err


FAULTS = {
    "cut short after": lambda body: answer(body[:3000], length=len(body)),
    "truncated file": lambda body: answer(body[:3000], length=None),
    "not an HDF5 file": lambda body: answer(b"<html>Back soon</html>"),
    "HTTP Error 503": lambda body: lambda handler: handler.send_error(503),
    "SHA-256 sum is not": lambda body: answer(body.replace(b"SAC", b"PPO")),
    "timed out": lambda body: lambda handler: time.sleep(1),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_leaves_nothing_and_the_mirror_makes_up_for_it(
    server, remote, body, tmp_path, monkeypatch, fault
):
    server.answers[BASE] = FAULTS[fault](body)
    with monkeypatch.context() as patch, pytest.raises(download.DownloadError) as failure:
        patch.setattr(download, "TIMEOUT_SECONDS", 0.2 if fault == "timed out" else 30)
        download.fetch(remote)
    for text in fault, server.url + BASE, server.url + MIRROR, str(tmp_path / "cache"), "--dataset":
        assert text in str(failure.value)
    assert cached(tmp_path) == []
    server.answers[MIRROR] = answer(body)
    assert download.fetch(remote).read_bytes() == body


def test_two_jobs_at_once_never_see_half_a_file(server, remote, body, tmp_path):
    midway = []
    server.answers[BASE] = answer(
        body, midway=lambda: time.sleep(0.3) or midway.extend(cached(tmp_path))
    )
    with ThreadPoolExecutor(2) as jobs:
        assert list(jobs.map(lambda _: download.fetch(remote).read_bytes(), range(2))) == [
            body,
            body,
        ]
    assert NAME not in midway
    assert server.requests == [BASE]


def test_the_variable_replaces_both_addresses(server, remote, monkeypatch):
    monkeypatch.setenv("D4RL_BASE_URL", f"{server.url}/lab/")
    with pytest.raises(download.DownloadError):
        download.fetch(remote)
    assert server.requests == [f"/lab/gym_mujoco_v2/{NAME}"]


@harness
def test_a_script_trains_on_the_tasks_own_file(runner, server, remote, body, monkeypatch, capsys):
    task = {
        "env": "hopper-medium-v2",
        "env_package": "offline_tasks",
        "dataset": "",
        "max_timesteps": 2,
    }
    task |= having(runner.script, healthy_low="", healthy_high="")
    monkeypatch.setitem(
        TASKS, "hopper-medium-v2", dataclasses.replace(TASKS["hopper-medium-v2"], file=remote)
    )
    assert server.url + BASE in runner.refuse(**task)
    server.answers[BASE] = answer(body)
    assert result(runner.train(**task))["dataset_origin"] == "the task's own"
    assert "warning" not in capsys.readouterr().err


def test_an_unconfirmed_sum_warns_and_is_not_passed_off_as_d4rls(server, body, capsys):
    server.answers[BASE] = answer(body)
    dataset = gym.make("hopper-medium-v2").unwrapped.get_dataset()
    assert dataset["infos/qpos"].shape == (99, 6)
    assert "another sum" in dataset["metadata/origin"]
    assert "warning: the SHA-256 sum" in capsys.readouterr().err


def test_a_cached_file_whose_sum_is_known_to_be_wrong_is_refused_and_kept(body, tmp_path):
    (tmp_path / "cache").mkdir()
    (path := tmp_path / "cache/walker2d_medium-v2.hdf5").write_bytes(body)
    with pytest.raises(OSError, match=r"SHA-256 sum.*Delete it"):
        gym.make("walker2d-medium-v2").unwrapped.get_dataset()
    assert path.read_bytes() == body


def test_a_damaged_cached_file_is_named_and_kept(body, tmp_path):
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache" / NAME).write_bytes(body[:3000])
    with pytest.raises(OSError, match=f"{NAME}.*Delete it"):
        gym.make("hopper-medium-v2").unwrapped.get_dataset()
    assert cached(tmp_path) == [NAME]


def test_without_flock_the_wait_for_a_killed_download_is_named_and_ends(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(fcntl, "flock", mock.Mock(side_effect=OSError(errno.ENOSYS, "no locks")))
    monkeypatch.setattr(locks, "LEASE_SECONDS", 1.2)
    (cache := tmp_path / "cache").mkdir()
    with locks.new_lock(cache / "x.hdf5.lock"):
        text = (cache / "x.hdf5.lock.lease").read_text()
    (cache / "x.hdf5.lock.lease").write_text(text.replace(os.uname().nodename, "another-node"))
    threading.Timer(0.3, (cache / "x.hdf5").touch).start()
    assert download.fetch(download.RemoteFile("", "x.hdf5", "", False)) == cache / "x.hdf5"
    assert "Waiting for the job that downloads" in capsys.readouterr().err
