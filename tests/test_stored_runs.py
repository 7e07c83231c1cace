"""Runs stored in an earlier format go on opening. Never regenerate tests/stored: add a folder for each new format.

Each holds the checkpoint of a run on the toy task with SETTINGS, cut after its fourth update. `models` is a cache
with a fitted ensemble, and one whose fit was cut after its second step.
"""

import shutil

import pytest
import torch
from helpers import ROOT, checkpoint, metrics, model_based, result

SETTINGS = {"hidden_dim": 4, "dataset": ROOT / "tests/stored/toy.hdf5"}
STORED = sorted((ROOT / "tests/stored").glob("format*/*-seed*"))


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


@model_based
@pytest.mark.parametrize("stored", sorted((ROOT / "tests/stored").glob("format*/models")))
def test_the_same_command_finds_a_cached_model(runner, stored, capsys):
    cache = shutil.copytree(stored, runner.settings["model_cache"])
    (fitted,) = (entry for path in cache.iterdir() if (entry := torch.load(path, weights_only=True))["done"])
    agent = checkpoint(runner.train(**SETTINGS))["agent"]
    torch.testing.assert_close({key: agent[f"model.{key}"] for key in fitted["state"]}, fitted["state"], rtol=0, atol=0)
    runner.train(model_batch_size=100, **SETTINGS)
    assert "Resuming the fit after step 2." in capsys.readouterr().out
