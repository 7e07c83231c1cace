"""tools/new.py: IQL, ReBRAC, and docs/new_method.md followed as a reader would."""

import math
import re
import shlex
import subprocess
import sys

import new
import numpy as np
import plot
import pytest
import report
import sweep
import torch
from helpers import (
    ROOT,
    Runner,
    act,
    edited_copy,
    fix_output,
    flags,
    harness,
    little_room,
    make_agent,
    metrics,
    params,
    random_arrays,
    refusal,
    result,
)

pytestmark = harness
PAGE = (ROOT / "docs/new_method.md").read_text(encoding="utf-8")


def copy_with(script, tmp_path, text, name="rebrac"):
    return edited_copy(script, tmp_path, (script.SOURCE.decode(), text), name=name)


def test_the_target_pays_for_leaving_the_datas_next_action(script, tmp_path):
    rebrac = copy_with(script, tmp_path, new.source("rebrac", "rebrac"))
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


def test_the_manuals_edits_are_the_ready_rebracs_and_it_trains(runner, script, tmp_path):
    shown = re.findall(r"```diff\n(.*?)```", PAGE, re.DOTALL)
    assert len(shown) == 4 and all(x in new.METHODS["rebrac"].read_text() for x in shown)
    rebrac = copy_with(script, tmp_path, new.source("rebrac", "rebrac"))
    folder = Runner(rebrac, runner.dataset, runner.runs).train()
    assert folder.name.startswith("rebrac-") and result(folder)["algorithm"] == "rebrac"
    last = metrics(folder)[-1]
    assert last["actor_penalty"] == pytest.approx(0.01 * 2 * last["bc_error"])


@pytest.mark.slow
def test_the_sweep_the_table_and_the_plot(runner, script, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"))
    copy_with(script, tmp_path, new.source("rebrac", "rebrac"))
    (tmp_path / "grid.yaml").write_text(re.search(r"```yaml\n(.*?)```", PAGE, re.DOTALL)[1])
    sweeping, reporting, plotting = (
        shlex.split(x) for x in re.findall(r"tools/\w+.py (.*)", PAGE)[-3:]
    )
    assert sweep.main([*sweeping, *flags(runner.settings), "--seed", "1"]) == 0
    report.main(reporting)
    assert "critic_bc_coef=0.1 | td3_bc |" in capsys.readouterr().out
    plot.main(plotting)
    assert (tmp_path / "curves.png").exists()


@pytest.fixture
def iql(script, tmp_path):
    return copy_with(script, tmp_path, new.source("iql", "mine"), name="mine")


def test_iqls_losses_are_its_papers_equations_5_to_7(iql):
    arrays = random_arrays(2) | {"actions": np.float32([[0.5, 0], [0, -1]])}
    arrays |= {"rewards": np.float32([1, 2]), "terminals": np.array([False, True])}
    agent = make_agent(iql, arrays, discount=0.9)
    batch = agent.batch(torch.arange(2))
    fix_output(agent.value, [10.0])
    fix_output(agent.actor, [0.0, 0.0])
    agent.actor.log_std.fill_(math.log(0.5))
    value_loss = agent.value_loss(params(agent.value), batch, torch.tensor([12.0, 7]))[0]
    assert float(value_loss) == pytest.approx((0.7 * 2**2 + 0.3 * 3**2) / 2)
    assert agent.bellman_target(batch).tolist() == pytest.approx([10, 2])
    log_pi = torch.distributions.Normal(0, 0.5).log_prob(batch.actions).sum(1) + math.log(
        2 * math.pi
    )
    actor_loss = agent.actor_loss(params(agent.actor), batch, torch.tensor([-1.0, 5]))[0]
    assert float(actor_loss) == pytest.approx(
        -float(math.exp(-3) * log_pi[0] + 100 * log_pi[1]) / 2
    )


def test_iqls_value_follows_the_lower_target_critic(iql):
    agent = make_agent(iql, random_arrays())
    fix_output(agent.value, [0.0])
    fix_output(agent.target_critics.stack, [3.0, 2.0])
    assert float(agent.update(*agent.draw())["value_loss"]) == pytest.approx(0.7 * 2**2)


def test_iql_trains_under_the_copys_name_and_drops_no_units_once_exported(iql, runner):
    folder = Runner(iql, runner.dataset, runner.runs).train(actor_dropout=0.5)
    assert result(folder)["algorithm"] == "mine"
    first, second = (act(folder / "policy.pt2", torch.ones(1, 3)) for _ in range(2))
    assert torch.equal(first, second)


def test_each_config_has_its_tasks_published_settings(script, iql, tmp_path):
    rebrac = copy_with(script, tmp_path, new.source("rebrac", "mine"), name="other")
    found = {
        path.stem: [x.parse_config(["--config", str(path)]) for x in (iql, rebrac)]
        for path in (ROOT / "configs").glob("*.yaml")
    }
    shown = [found[task] for task in ("walker2d_medium", "antmaze_umaze", "door_expert")]
    assert [(x.expectile, x.beta) for x, _ in shown] == [(0.7, 3), (0.9, 10), (0.7, 0.5)]
    assert [(x.actor_bc_coef, x.batch_size, x.discount) for _, x in shown] == [
        (0.05, 1024, 0.99),
        (0.003, 256, 0.999),
        (0.05, 256, 0.99),
    ]


def test_a_copy_goes_on_from_its_originals_run(runner, script, tmp_path):
    mine = copy_with(script, tmp_path, new.source("td3_bc", "mine"), name="mine")
    folder = Runner(mine, runner.dataset, runner.runs).train(load_model=runner.train())
    assert (result(folder)["algorithm"], result(folder)["steps"]) == ("mine", 24)
    assert "another script" in refusal(new.main, ["td3_bc", str(tmp_path / "cql")])


def test_a_full_disk_leaves_no_half_script(script, tmp_path):
    command = [sys.executable, new.__file__, "td3_bc", "mine"]
    ended = subprocess.run(command, cwd=tmp_path, preexec_fn=little_room, capture_output=True)
    assert (ended.returncode, list(tmp_path.iterdir())) == (1, [])
