"""tools/rank.py, on policies whose values are known."""

import csv
import os
import re
import subprocess
import sys

import heating
import numpy as np
import onnxruntime
import pytest
import rank
import td3_bc
import torch
from fake_runs import write_run
from helpers import ROOT, act, make_agent, random_arrays, refusal, write_hdf5
from support import ranking
from support.behaviour import MOST_UNUSUAL, Behaviour
from support.policies import Exported


def constant_policy(action, size=1):
    actor = td3_bc.Actor([size, 2, 1]).requires_grad_(False)
    actor.output.weight.zero_()
    actor.output.bias.fill_(np.arctanh(action / 10))
    scalers = (
        td3_bc.Scaler(torch.zeros(size), torch.ones(size)),
        td3_bc.Scaler(torch.zeros(1), torch.full((1,), 10.0)),
    )
    return td3_bc.export(td3_bc.Policy(scalers[0], actor, scalers[1]), size, "")


def test_estimates_are_the_true_values_and_a_policy_off_the_data_comes_last(tmp_path, capsys):
    """The reward is 100 x the action, which the data draws around 1. The discount is a half."""
    rng = np.random.default_rng(0)
    actions = rng.normal(1, 0.5, (4000, 1))
    arrays = {"observations": rng.normal(size=(4000, 1)), "actions": actions}
    arrays |= {"rewards": 100 * actions, "terminals": np.zeros(4000)}
    dataset = write_hdf5(tmp_path / "data.hdf5", arrays | {"timeouts": np.arange(4000) % 50 == 49})
    (policies := write_run(tmp_path / "runs", 0) / "policies").mkdir()
    for step, action in (1, 0.5), (2, 1.5), (3, 6):
        (policies / f"{step}.pt2").write_bytes(constant_policy(action))
    (policies / "4.pt2").write_bytes(constant_policy(1, size=2))
    (policies / "5.pt2").write_text("cut")

    words = [tmp_path / "runs", "--dataset", dataset, "--output", tmp_path / "ranking.csv"]
    rank.main([*map(str, words), "--discount", "0.5", "--updates", "400"])
    rows = list(csv.DictReader((tmp_path / "ranking.csv").read_text().splitlines()))
    assert [row["step"] for row in rows] == ["2", "", "1", "3"]
    assert [float(row["estimate"]) for row in rows[:3]] == pytest.approx([300, 200, 100], abs=15)
    assert float(rows[3]["estimate"]) > 300
    expected = np.sqrt(np.square(actions - 1.5).mean()) / np.ptp(actions)
    assert float(rows[0]["distance"]) == pytest.approx(expected, rel=0.05)
    printed = capsys.readouterr()
    assert printed.out.startswith("Verdict: deploy the policy of step 2 ")
    assert f"export.py {policies.parent} --step 2 " in printed.out
    assert "leave the data" in printed.out
    assert "4.pt2: its observation and action sizes" in printed.err and "5.pt2" in printed.err


@pytest.mark.parametrize(("action", "cause"), [(5.2, "leaves the data"), (2, "do better than")])
def test_no_policy_is_deployed_between_two_habits_or_below_them(tmp_path, capsys, action, cause):
    """One crew runs the machine at 2, and the other at 8, which pays more."""
    rng = np.random.default_rng(0)
    actions = rng.normal(np.where(np.arange(4000) // 50 % 2, 2, 8), 0.1)[:, None]
    arrays = {"observations": rng.normal(size=(4000, 1)), "actions": actions, "rewards": actions}
    arrays |= {"terminals": np.zeros(4000), "timeouts": np.arange(4000) % 50 == 49}
    (policies := write_run(tmp_path, 0) / "policies").mkdir()
    (policies / "1.pt2").write_bytes(constant_policy(action))
    words = [str(tmp_path), "--dataset", str(write_hdf5(tmp_path / "data.hdf5", arrays))]
    rank.main([*words, "--discount", "0.5", "--updates", "400"])
    first = capsys.readouterr().out.splitlines()[0]
    assert first.startswith("Verdict: deploy none") and cause in first


def test_an_action_at_its_bound_is_usual_on_random_play():
    arrays = random_arrays(4000) | {"actions": np.random.default_rng(0).uniform(-1, 1, (4000, 1))}
    data = make_agent(td3_bc, arrays | {"actions": np.float32(arrays["actions"])}).data
    torch.manual_seed(0)
    behaviour = Behaviour(ranking.draw_sample(data, 10**6), steps=400)
    assert behaviour.unusual(torch.ones(4000, 1)) < MOST_UNUSUAL


def test_a_fall_beyond_the_critics_horizon_is_seen(tmp_path, capsys):
    """An action earns its own size, and wears the machine, which recovers slowly or else breaks."""
    rng, rows = np.random.default_rng(0), []
    for _ in range(150):
        wear, habit = 0.0, rng.uniform(1, 5)
        for step in range(60):
            action = rng.normal(habit, 0.5)
            rows.append((wear, action, action, wear := 0.95 * wear + action / 60, step == 59))
            if wear > 1:
                break
    keys = "observations", "actions", "rewards", "next_observations", "timeouts"
    arrays = dict(zip(keys, np.array(rows).T, strict=True))
    dataset = write_hdf5(tmp_path / "data.hdf5", arrays | {"terminals": np.array(rows)[:, 3] > 1})
    (policies := write_run(tmp_path, 0) / "policies").mkdir()
    for step, action in (1, 3.0), (2, 4.2):
        (policies / f"{step}.pt2").write_bytes(constant_policy(action))
    words = [tmp_path, "--dataset", dataset, "--output", tmp_path / "ranking.csv"]
    rank.main([*map(str, words), "--discount", "0.5", "--updates", "1000"])
    rows = {
        x["step"]: x for x in csv.DictReader((tmp_path / "ranking.csv").read_text().splitlines())
    }
    assert float(rows["2"]["estimate"]) > float(rows["1"]["estimate"])
    assert float(rows["2"]["model_return"]) == pytest.approx(4.2 * 25, rel=0.2)
    assert float(rows["1"]["model_return"]) > max(150, float(rows[""]["model_return"]))
    assert "step 2" not in capsys.readouterr().out.splitlines()[0]


def test_a_users_file_is_not_replaced(tmp_path, capsys):
    (log := tmp_path / "log.csv").write_text("level,valve\n1,2\n")
    with pytest.raises(SystemExit):
        rank.main([str(tmp_path), "--dataset", "data.hdf5", "--output", str(log)])
    assert "this tool did not write it" in capsys.readouterr().err


@pytest.mark.parametrize("script", ["moba"], indirect=True)
def test_a_memory_follows_the_datas_episodes_and_actions(runner, arrays):
    path = runner.train(policy_lr=0.03) / "policy.pt2"
    policy, data = Exported(path.read_bytes()), runner.load(arrays)
    sample = ranking.draw_sample(data, 10**6)
    then = ranking.policy_actions(policy, sample)[1]
    memory = torch.zeros(1, policy.memory_size)
    for row in range(60):
        hidden = policy.module(data.observations[row, None], memory)[1][:, :-2]
        memory = torch.cat([hidden, sample.actions[row, None]], dim=1)
        expected = policy.module(data.next_observations[row, None], memory)[0][0]
        torch.testing.assert_close(then[row], sample.scale_actions(expected))
        memory = memory * ~data.ends[row]
    assert not torch.allclose(then[:60], act(path, data.next_observations[:60]), atol=1e-4)


def test_runs_without_policies_or_with_other_columns_are_named(arrays, tmp_path):
    dataset = write_hdf5(tmp_path / "data.hdf5", arrays | {"metadata/columns": '["a", "b"]'})
    write_run(tmp_path, 0)
    write_run(tmp_path, 0, result={"columns": '["b", "a"]'})
    message = refusal(rank.main, [str(tmp_path), "--dataset", str(dataset)])
    assert "it has kept no policy" in message and "another order" in message


@pytest.mark.slow
def test_the_manuals_example_ends_with_a_guarded_policy_that_beats_the_pid(tmp_path):
    def run(*command):
        variables = os.environ | {"PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"}
        return subprocess.check_output(command, cwd=tmp_path, env=variables, text=True)

    for folder in "algorithms", "benchmark_results", "tools":
        (tmp_path / folder).symlink_to(ROOT / folder)
    page, printed = (ROOT / "docs/logs.md").read_text(encoding="utf-8"), ""
    for language, code in re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL):
        if "<run>" in code:  # as the verdict has it
            code = re.search(r"python tools/export.py .*", printed)[0]
        printed = run(*[sys.executable if language == "python" else "sh", "-c", code])
    assert printed.startswith("water, valve:")

    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")

    def policy(readings):
        return session.run(["actions"], {"observations": np.float32(readings)})[0]

    assert heating.cost(policy, 19) < heating.cost(heating.PID(), 19)
    assert session.run(["in_range"], {"observations": np.float32([[10, 0, 21, 1, 0, 0]])}) == [
        False
    ]
