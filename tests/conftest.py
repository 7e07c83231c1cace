import importlib
import os
from pathlib import Path

import pytest
import toy_tasks
import yaml
from helpers import ROOT, SCRIPTS, Runner, write_hdf5
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    """No test reaches past this machine or into the user's own datasets."""
    monkeypatch.setenv("D4RL_DATASET_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("D4RL_BASE_URL", (tmp_path / "no-server").as_uri())
    monkeypatch.setenv("NEORL_BASE_URL", (tmp_path / "no-server").as_uri())
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")


@pytest.fixture(scope="session")
def reference_dir():
    if not os.environ.get("REFERENCE_DIR"):
        pytest.skip("REFERENCE_DIR is unset: it names a folder with public policies and data")
    return Path(os.environ["REFERENCE_DIR"])


@pytest.fixture(params=SCRIPTS)
def script(request):
    return importlib.import_module(request.param)


@pytest.fixture
def _no_export(monkeypatch):
    for name in SCRIPTS:
        monkeypatch.setattr(f"{name}.export", lambda *arguments: b"")


@pytest.fixture
def arrays():
    return toy_tasks.recording()


@pytest.fixture
def runner(script, arrays, tmp_path):
    return Runner(script, write_hdf5(tmp_path / "toy.hdf5", arrays), tmp_path / "runs")


@pytest.fixture
def write_grid(runner, tmp_path, monkeypatch):
    """Writes a grid of the runner's runs, and gives its path."""
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"))

    def write(seeds=(0,), **settings):
        settings = {key: str(value) for key, value in runner.settings.items()} | settings
        grid = {"scripts": runner.script.ALGORITHM, "seeds": list(seeds), "settings": settings}
        (tmp_path / "grid.yaml").write_text(yaml.safe_dump(grid))
        return str(tmp_path / "grid.yaml")

    return write
