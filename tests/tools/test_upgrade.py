"""What earlier releases stored goes on opening. Never regenerate tests/stored: add to it.

Its runs are on the toy task, with a hidden_dim of 4. Those named after a script were cut after
their fourth update. In format 1, `finished` is whole but for its policy, `continued` loaded it and
was cut, `signalled` got SIGTERM just before an evaluation, and `fitting` was killed in its fit.
Its `models` is a cache with a fitted ensemble, and one whose fit was cut after its second step.
Format 2 has `released`: runs that keep their script's copy, a cache, and in `upgraded` a run of
format 1 as that release's tool left it.
"""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import export
import filelock
import plot
import pytest
import torch
import upgrade
import yaml
from helpers import (
    MODEL_BASED,
    ROOT,
    SCRIPTS,
    act,
    checkpoint,
    contents,
    harness,
    metrics,
    model_based,
    no_export,
    paper,
    result,
    write_hdf5,
)
from interruptions import Killed, before_update
from notebook import open_run
from support.runs import read_run
from support.upgrades import format1

STORED = ROOT / "tests/stored"


@pytest.fixture
def unpack(runner, tmp_path, monkeypatch):
    """Lays stored folders out as their user had them, and gives the last."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(STORED / "toy.hdf5", runner.dataset)
    runner.settings["hidden_dim"] = 4
    if runner.script.ALGORITHM in MODEL_BASED:
        sized = {"real_ratio", "rollout_batch_size", "rollout_length", "gru_dim"}
        sized |= {"model_max_passes"}
        runner.settings |= {k: x for k, x in paper(runner.script).items() if k not in sized}

    def unpack(*names, version="format1"):
        for name in names:
            (stored,) = (STORED / version).glob(f"{name}-*")
            folder = shutil.copytree(stored, runner.runs / stored.name)
        return folder

    return unpack


def load(path):
    return torch.load(path, weights_only=True)


def test_the_script_names_the_tool_and_then_resumes_from_the_same_weights(runner, unpack):
    folder = unpack(runner.script.ALGORITHM)
    old, loaded = checkpoint(folder), {}
    assert "tools/upgrade.py" in runner.refuse()
    assert "tools/upgrade.py" in runner.refuse(load_model=folder)
    assert upgrade.main(["runs"]) == 0

    def note_the_weights(agent):
        loaded.update({key: tensor.clone() for key, tensor in agent.state_dict().items()})

    # The defaults have changed since, and the paper's preset has the old ones.
    preset = ROOT / "configs/presets/paper.yaml"
    with before_update(runner, 5, note_the_weights):
        assert runner.train(existing="resume", config=preset) is None
    old["agent"].pop("buffer.step", None)
    assert loaded.pop("reward_unit") == 1
    assert not loaded.pop("model.target_scaler.center", torch.zeros(1)).any()
    assert (loaded.pop("model.target_scaler.radius", torch.ones(1)) == 1).all()
    torch.testing.assert_close(loaded, old["agent"], rtol=0, atol=0)
    assert metrics(folder)[:2] == old["progress"]["log"]
    assert [entry["after_step"] for entry in result(folder)["code"]] == [0, 4]


@no_export
@pytest.mark.parametrize("script", ["td3_bc"], indirect=True)
def test_the_same_command_resumes_a_run_of_todays_format(runner, unpack):
    """Another list of settings would change a run's identity."""
    folder = unpack(runner.script.ALGORITHM, version="format2")
    assert runner.train(existing="resume") is None
    assert [row["step"] for row in metrics(folder) if "eval_return" in row] == [4, 8, 12]


@pytest.mark.parametrize("script", sorted(set(SCRIPTS) - {"td3_bc"}), indirect=True)
def test_a_run_whose_settings_are_gone_is_never_started_again(runner, unpack):
    folder = unpack(runner.script.ALGORITHM, version="format2")
    assert f"{folder} is unfinished" in runner.refuse(existing="resume")


@pytest.fixture
def released(runner, unpack):
    with tarfile.open(STORED / "format2/released.tar.xz") as archive:
        archive.extractall(filter="data")
    return next(runner.runs.glob(f"{runner.script.ALGORITHM}-*"))


@pytest.mark.parametrize("script", ["cure_td3_bc", "moba"], indirect=True)
def test_such_a_run_opens_in_the_tools_and_its_own_copy_finishes_it(released, capsys, arrays):
    folder, states = str(released), arrays["observations"][:3]
    assert open_run(folder).u(states).shape == open_run(folder).q(states).shape == (3,)
    export.main([folder, "--output", "policy.pt2"])
    plot.main([released.name[:4], folder, "--output", "figure.png"])
    assert upgrade.main([folder]) == 0
    command = shlex.split(capsys.readouterr().out.partition("Finish it with: python ")[2])
    environment = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
    subprocess.run([sys.executable, *command], check=True, env=environment)
    assert [row["step"] for row in metrics(released) if "eval_return" in row] == [4, 8, 12]


@no_export
@model_based
def test_a_model_of_format_2_is_found_again(runner, released, capsys):
    assert upgrade.main(["runs", "models"]) == upgrade.main(["runs", "models"]) == 0
    runner.train(name="new")
    assert "Found the model fitted" in capsys.readouterr().out


@no_export
@pytest.mark.parametrize("script", ["cure_td3_bc"], indirect=True)
def test_a_run_that_was_upgraded_before_is_upgraded_again(runner, released):
    shutil.rmtree(released)
    folder = shutil.move(next(Path("upgraded").iterdir()), runner.runs)
    assert upgrade.main([folder]) == 0
    assert runner.train(existing="resume", config=ROOT / "configs/presets/paper.yaml") is None
    assert result(Path(folder))["steps"] == 12


@pytest.mark.parametrize("script", ["moba"], indirect=True)
def test_a_run_that_changed_a_retired_setting_keeps_it_and_opens(runner, unpack, arrays):
    folder = unpack("moba")
    settings = yaml.safe_load((folder / "config.yaml").read_text()) | {"max_uncertainty": 3.0}
    (folder / "config.yaml").write_text(yaml.safe_dump(settings))
    data = runner.script.load_data(runner.config()).sha256
    name = format1.old_digest(["moba", [data], format1.changed_settings("moba", settings)])[:10]
    folder = folder.rename(f"{str(folder)[:-10]}{name}")
    assert upgrade.main(["runs"]) == 0
    assert open_run(folder).settings["max_uncertainty"] == 3
    assert open_run(folder).act(arrays["observations"][:3]).shape == (3, 2)


@harness
def test_a_finished_run_stays_finished_and_needs_no_data(runner, unpack):
    folder = unpack("finished")
    old, score = result(folder), read_run(folder).score
    runner.dataset.rename("elsewhere")
    assert upgrade.main(["runs"]) == 0
    assert (old | {"format": 2}).items() <= result(folder).items()
    assert runner.train(name="finished", existing="resume", dataset="elsewhere") is None
    assert read_run(folder).score == score
    export.main([str(folder), "--output", "policy.pt2"])
    assert act("policy.pt2", torch.zeros(1, 3)).shape == (1, 2)


@harness
def test_a_continued_run_gets_the_settings_that_its_weights_had(runner, unpack):
    folder = unpack("finished", "continued")
    assert upgrade.main(["runs"]) == 0
    assert yaml.safe_load((folder / "config.yaml").read_text())["normalize"] is True
    runner.script.main(["--config", str(folder / "config.yaml"), "--existing", "resume"])
    assert [row["step"] for row in metrics(folder)] == [14, 16, 18, 20, 22, 24]


@pytest.mark.parametrize("script", ["cql"], indirect=True)
def test_idle_settings_stay_idle_and_an_evaluation_that_was_due_is_made(runner, unpack):
    folder = unpack("signalled")
    original = (folder / "config.yaml").read_bytes()
    assert b"reward_scale: 10" in original
    assert upgrade.main([str(folder)]) == 0
    assert runner.train(name="signalled", existing="resume") is None
    assert [row["step"] for row in metrics(folder) if "eval_return" in row] == [4, 8, 12]
    assert (folder / "config.format1.yaml").read_bytes() == original


@harness
def test_an_unfinished_run_is_tied_only_to_its_own_data(runner, unpack, arrays, capsys):
    folder = unpack("td3_bc")
    moved = runner.dataset.rename("moved.hdf5")
    write_hdf5(runner.dataset, arrays | {"rewards": -arrays["rewards"]})
    assert upgrade.main(["runs"]) == 1
    assert "not what the run trained on" in capsys.readouterr().err
    assert runner.train(existing="resume") not in (None, folder)
    assert upgrade.main(["runs", "--dataset", str(moved)]) == 0
    assert runner.train(existing="resume", dataset=moved) is None


@harness
def test_a_checkpoint_that_was_kept_alone_loads(runner, unpack):
    folder = unpack("td3_bc").rename("kept")
    (folder / "config.yaml").unlink()
    assert upgrade.main(["kept"]) == 0
    assert result(runner.train(load_model=folder))["steps"] == 16


@harness
def test_a_running_run_and_a_copys_run_are_left_alone(runner, unpack):
    running = unpack("cql")
    copy = unpack("td3_bc").rename("runs/mine-Drift-v0-seed0-d967f87ebe")
    before = contents(runner.runs)
    with filelock.FileLock(running / ".lock"):
        assert upgrade.main(["runs"]) == 1
    assert contents(runner.runs) == before
    assert upgrade.main([str(copy), "--any_script_version"]) == 0
    assert checkpoint(copy)["format"] == 2


@model_based
@no_export
def test_cached_models_are_found_again(runner, unpack, capsys):
    cache = shutil.copytree(STORED / "format1/models", runner.settings["model_cache"])
    (fitted,) = (entry["state"] for entry in map(load, cache.iterdir()) if entry["done"])
    assert upgrade.main(["models"]) == 1  # nothing says what they were fitted on
    unpack("moba", "fitting")
    assert upgrade.main(["runs", "models"]) == 0

    def model(**settings):
        agent = checkpoint(runner.train(name="new", **settings))["agent"]
        return {key: agent[f"model.{key}"] for key in fitted}

    torch.testing.assert_close(model(), fitted, rtol=0, atol=0)
    model(model_batch_size=100)
    assert "Resuming the model's fit." in capsys.readouterr().out


@harness
@pytest.mark.slow
def test_a_kill_at_any_write_loses_nothing(runner, unpack, monkeypatch):
    def attempt(writes):
        shutil.rmtree("runs", ignore_errors=True)
        shutil.rmtree("models", ignore_errors=True)
        unpack("finished", "continued", "mopo", "fitting")
        shutil.copytree(STORED / "format1/models", "models")
        left = iter(range(writes))

        def or_die(original):
            def move(path, target):
                if next(left, None) is None:
                    raise Killed
                return original(path, target)

            return move

        with monkeypatch.context() as patch:
            for name in "replace", "rename":
                patch.setattr(Path, name, or_die(getattr(Path, name)))
            try:
                upgrade.main(["runs", "models"])
                killed = False
            except Killed:
                killed = True
        assert upgrade.main(["runs", "models"]) == 0
        files = contents(Path("runs")) | contents(Path("models"))
        return killed, {path: describe(path) for path in files if path.suffix != ".lock"}

    def describe(path):
        if path.suffix != ".pt":
            return path.read_bytes()
        return json.dumps(load(path), default=torch.Tensor.tolist, sort_keys=True)

    _, whole = attempt(1000)
    for writes in range(1000):
        killed, files = attempt(writes)
        assert files == whole
        if not killed:
            break
    assert writes > 15


def test_the_old_defaults_name_every_stored_folder():
    data = result(next((STORED / "format1").glob("finished-*")))["dataset_sha256"]
    for algorithm in format1.HISTORY:
        (folder,) = (STORED / "format1").glob(f"{algorithm}-*")
        changed = format1.changed_settings(
            algorithm, yaml.safe_load((folder / "config.yaml").read_text())
        )
        assert folder.name.endswith(format1.old_digest([algorithm, [data], changed])[:10])


@harness
@no_export
def test_a_run_of_a_users_own_algorithm_is_up_to_date(runner, capsys):
    runner.edit(('ALGORITHM = "td3_bc"', 'ALGORITHM = "mine"'), name="mine")
    assert upgrade.main([str(runner.train())]) == 0
    assert capsys.readouterr().out.endswith("up to date\n")
