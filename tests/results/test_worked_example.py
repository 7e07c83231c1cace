"""docs/new_method.md, followed as a reader would."""

import re
import shlex

import plot
import pytest
import report
import sweep
import torch
import worked_example
from helpers import (
    ROOT,
    Runner,
    edited_copy,
    fix_output,
    flags,
    harness,
    make_agent,
    metrics,
    random_arrays,
)

pytestmark = harness
PAGE = (ROOT / "docs/new_method.md").read_text(encoding="utf-8")


def copy_with(script, tmp_path, text):
    return edited_copy(script, tmp_path, (script.SOURCE.decode(), text), name="rebrac")


def test_the_target_pays_for_leaving_the_datas_next_action(script, tmp_path):
    rebrac = copy_with(script, tmp_path, worked_example.edited_script())
    agent = make_agent(rebrac, random_arrays(), critic_bc_coef=0.5, discount=0.9)
    fix_output(agent.target_actor, [0.0, 0.0])
    fix_output(agent.target_critics.stack, [10.0, 20.0])
    batch = agent.batch(torch.arange(2))._replace(
        rewards=torch.ones(2),
        terminals=torch.zeros(2),
        next_actions=torch.ones(2, 2),
        has_next_action=torch.tensor([True, False]),
    )
    assert agent.bellman_target(batch, torch.zeros(2, 2)).tolist() == pytest.approx([9.1, 10])


def test_with_every_diff_it_trains_under_its_own_name(runner, script, tmp_path):
    rebrac = copy_with(script, tmp_path, worked_example.edited_script(until=None))
    folder = Runner(rebrac, runner.dataset, runner.runs).train(max_timesteps=60, policy_lr=0.01)
    first, *_, last = metrics(folder)
    assert folder.name.startswith("rebrac-")
    assert last["clone_loss"] != first["clone_loss"]
    assert last["actor_penalty"] == pytest.approx(0.005 * 2 * last["bc_error"])


@pytest.mark.slow
def test_the_sweep_the_table_and_the_plot(runner, script, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"))
    copy_with(script, tmp_path, worked_example.edited_script())
    (tmp_path / "grid.yaml").write_text(re.search(r"```yaml\n(.*?)```", PAGE, re.DOTALL)[1])
    sweeping, reporting, plotting = (
        shlex.split(x) for x in re.findall(r"tools/\w+.py (.*)", PAGE)[1:]
    )
    assert sweep.main([*sweeping, *flags(runner.settings), "--seed", "1"]) == 0
    report.main(reporting)
    assert "| rebrac actor_bc_coef=0.05 critic_bc_coef=0.1 | td3_bc |" in capsys.readouterr().out
    plot.main(plotting)
    assert (tmp_path / "curves.png").exists()
