"""Runs stored in an earlier format go on opening. Never regenerate tests/stored: add a folder for each new format.

Each holds the checkpoint of a run on the toy task with SETTINGS, cut after its fourth update.
"""

import shutil

import pytest
import torch
from helpers import ROOT, checkpoint, metrics, result

SETTINGS = {"hidden_dim": 4, "dataset": ROOT / "tests/stored/toy.hdf5"}
STORED = sorted((ROOT / "tests/stored").glob("format*/*"))


@pytest.mark.parametrize(
    ("script", "stored"), [(path.name.split("-")[0], path) for path in STORED], indirect=["script"]
)
def test_the_same_command_finds_and_resumes_it(runner, stored, monkeypatch):
    folder, old = shutil.copytree(stored, runner.runs / stored.name), checkpoint(stored)
    loaded, start = {}, runner.script.Run.start

    def spy(run):
        loaded.update({key: tensor.clone() for key, tensor in run.agent.state_dict().items()})
        start(run)

    monkeypatch.setattr(runner.script.Run, "start", spy)
    assert runner.train(existing="resume", **SETTINGS) is None
    torch.testing.assert_close(loaded, old["agent"], rtol=0, atol=0)
    assert metrics(folder)[:2] == old["progress"]["log"]
    assert result(folder)["steps"] == 12
