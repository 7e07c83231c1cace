"""tools/launch.py and tools/new.py. `make test-wheel` runs them from a real wheel."""

import os
import sys

import launch
import new
import pytest
from helpers import ROOT, refusal


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def started(monkeypatch):
    def run(*words):
        commands = []
        monkeypatch.setattr(sys, "argv", ["adaptive-offline-rl", *words])
        monkeypatch.setattr(os, "execv", lambda program, command: commands.extend(command[1:]))
        launch.main()
        return commands

    return run


def test_a_script_gets_the_users_config_or_else_the_shipped_one(started, tmp_path):
    (tmp_path / "door_human.yaml").touch()
    words = (
        "--config",
        "configs/hopper_medium.yaml",
        "--config_path=door_human",
        "--name",
        "hopper_medium",
    )
    script, config = str(ROOT / "algorithms/cql.py"), str(ROOT / "configs/hopper_medium.yaml")
    assert started("cql", *words) == [
        script,
        "--config",
        config,
        "--config_path=door_human.yaml",
        *words[-2:],
    ]
    assert started("report", "runs") == [str(ROOT / "tools/report.py"), "runs"]
    assert "did you mean sweep?" in refusal(started, "swep")
    assert "did you mean pen_human?" in refusal(started, "cql", "--config", "penhuman.yaml")


def test_a_new_method_starts_as_a_copy_and_replaces_nothing(tmp_path):
    new.main(["moba", "paper/v1.2", "--config", "hopper_random"])
    script, config = tmp_path / "paper/v1.2.py", tmp_path / "paper/hopper_random.yaml"
    original = (ROOT / "algorithms/moba.py").read_text()
    assert script.read_text() == original.replace('ALGORITHM = "moba"', 'ALGORITHM = "v1.2"')
    assert config.read_bytes() == (ROOT / "configs/hopper_random.yaml").read_bytes()
    for path in script, config:
        path.write_text("mine")
    assert "exists" in refusal(new.main, ["cql", "paper/v1.2.py"])
    new.main(["cql", "paper/second", "--config", "hopper_random"])
    assert (script.read_text(), config.read_text()) == ("mine", "mine")
    assert "no config" in refusal(new.main, ["cql", "third", "--config", "nothing"])
    assert not (tmp_path / "third.py").exists()
