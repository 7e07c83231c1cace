"""tools/export.py."""

import json
import subprocess
import sys
from functools import partial

import export
import numpy as np
import onnx
import pytest
import torch
from helpers import ROOT, act, contents, harness, little_room, refusal, write_hdf5
from interruptions import cut_short

WITHOUT_TORCH = """
import json, sys, numpy as np, onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1])
inputs = {"observations": np.float32(json.loads(sys.argv[2]))}
for extra in session.get_inputs()[1:]:
    inputs["memory"] = np.zeros((len(inputs["observations"]), extra.shape[1]), np.float32)
actions, *memory, in_range = session.run(None, inputs)
if memory:
    actions = session.run(["actions"], inputs | {"memory": memory[0]})[0]
assert "torch" not in sys.modules
metadata = session.get_modelmeta().custom_metadata_map
print(json.dumps([actions.tolist(), in_range.tolist(), metadata]))
"""


@pytest.fixture(autouse=True)
def _short_fit(monkeypatch):
    monkeypatch.setattr(export, "Behaviour", partial(export.Behaviour, steps=200))


def run(*words):
    export.main(list(map(str, words)))


NO_MEMORY = {"gru_dim": 0, "context_dim": 16, "window_length": 10, "history_refresh_epochs": 4}


@pytest.mark.parametrize(
    ("script", "settings"),
    [("td3_bc", {}), ("cql", {}), ("moba", {}), ("moba", NO_MEMORY)],
    indirect=["script"],
)
def test_a_kept_policy_runs_as_onnx_without_torch(runner, settings, arrays, tmp_path):
    runner.settings |= settings
    names = {"observations": ["x", "größe", "t"], "actions": ["a", "b"]}
    write_hdf5(runner.dataset, arrays | {"metadata/columns": json.dumps(names)})
    folder, output = runner.train(keep_policies=2, policy_lr=0.01), tmp_path / "policy.onnx"
    runner.dataset.unlink()
    run(folder, "--step", 6, "--output", output)
    states = torch.tensor(arrays["observations"][:7])
    states[3:, 1] = torch.tensor([states[3, 1], 99, torch.nan, -torch.inf])
    command = [sys.executable, "-c", WITHOUT_TORCH, output, json.dumps(states.tolist())]
    actions, in_range, metadata = json.loads(subprocess.check_output(command))
    assert in_range == [True] * 4 + [False] * 3
    assert json.loads(metadata["inputs"])[1] == {"column": "größe"}
    assert (onnx.load(output).ir_version, onnx.load(output).opset_import[0].version) == (9, 18)
    kept = torch.export.load(folder / "policies/6.pt2").module()
    if runner.script.ALGORITHM == "moba":  # its second step
        expected = kept(states, kept(states, torch.zeros(7, runner.settings["gru_dim"] + 2))[1])[0]
    else:
        expected = kept(states)
    np.testing.assert_allclose(actions[:5], expected[:5], atol=1e-5)
    assert {key: json.loads(metadata[key]) for key in names} == names
    assert str(ROOT).encode() not in output.read_bytes()


@harness
def test_an_unfinished_run_gives_the_policy_of_its_checkpoint(runner, tmp_path, capsys):
    folder, output = cut_short(runner), tmp_path / "policy.pt2"
    before = contents(folder)
    assert "no policy of step 5" in refusal(run, folder, "--step", 5, "--output", output)
    run(folder, "--output", output)
    assert "the policy of step 4" in capsys.readouterr().out
    assert contents(folder) == before
    states, whole = torch.randn(5, 3), runner.train(max_timesteps=4)
    torch.testing.assert_close(act(output, states), act(whole / "policy.pt2", states))


@harness
def test_a_file_that_acts_otherwise_is_not_kept(runner, tmp_path, monkeypatch):
    def write_badly(policy, path, columns):
        return lambda observations: policy.module(observations) + 0.01

    monkeypatch.setattr(export, "write_pt2", write_badly)
    assert "differ from" in refusal(run, runner.train(), "--output", tmp_path / "policy.pt2")
    assert not list(tmp_path.glob("*.pt2"))


@harness
def test_a_policy_far_from_its_data_is_named_so(runner, arrays, tmp_path, capsys):
    words = "--output", tmp_path / "policy.pt2", "--overwrite"
    run(runner.train(), *words)
    assert "stays near its data" in capsys.readouterr().out
    write_hdf5(runner.dataset, arrays | {"actions": arrays["actions"] * 0.01 + [3.5, -2.5]})
    run(runner.train(), *words)
    assert "warning: this policy lies far from its data" in capsys.readouterr().err


@harness
@pytest.mark.slow
@pytest.mark.parametrize("name", ["policy.pt2", "policy.onnx"])
def test_a_full_disk_gives_a_message(runner, tmp_path, name):
    command = [sys.executable, export.__file__, runner.train(), "--output", name]
    runner.dataset.unlink()
    ended = subprocess.run(command, cwd=tmp_path, preexec_fn=little_room, capture_output=True)
    assert (ended.returncode, list(tmp_path.glob("*policy*"))) == (1, [])
    assert b"error: cannot write" in ended.stderr
