"""tools/plot.py."""

import numpy as np
import plot
import pytest
import torch
from fake_runs import write_run, write_seeds
from helpers import CURE_SCRIPTS, checkpoint, contents, refusal, write_hdf5
from PIL import Image
from support import figures, probes
from support.comparison import compare
from support.runs import read_run, read_runs

cure = pytest.mark.parametrize("script", CURE_SCRIPTS, indirect=True)
moba = pytest.mark.parametrize("script", ["moba"], indirect=True)


def draw(*words):
    plot.main(list(map(str, words)))


def test_a_curve_is_the_mean_over_seeds_in_a_band_of_one_standard_deviation(tmp_path):
    write_seeds(tmp_path, [30, 60, 90])
    write_seeds(tmp_path, [3], env="other-v0", algorithm="cql")
    write_seeds(tmp_path, [6], env="other-v0")
    first, second = figures.curves(compare(read_runs([tmp_path])[0]), "").axes
    assert first.lines[0].get_xydata().tolist() == [[10, 20], [20, 40], [30, 60]]
    corners = {tuple(point) for point in first.collections[0].get_paths()[0].vertices}
    assert corners == {(10, 10), (10, 30), (20, 20), (20, 60), (30, 30), (30, 90)}
    assert first.lines[0].get_color() == second.lines[1].get_color() != second.lines[0].get_color()
    assert (first.get_title(), len(second.collections)) == ("hopper-medium-v2\n3 seeds", 0)


def test_names_stay_text_and_unfinished_runs_are_listed(tmp_path, capsys):
    write_run(tmp_path, 1, name=r"_costs $\nothing$")
    (write_run(tmp_path, 1) / "result.json").unlink()
    draw("curves", tmp_path, "--metric", "q_mean", "--output", tmp_path / "out/curves.svg")
    assert r"_costs $\nothing$" in (tmp_path / "out/curves.svg").read_text()
    assert "unfinished" in capsys.readouterr().err


def test_refused_curves(tmp_path):
    folder, output = write_run(tmp_path, 1), tmp_path / "curves.png"
    assert "did you mean q_mean?" in refusal(
        draw, "curves", tmp_path, "--metric", "qmean", "--output", output
    )
    (folder / "metrics.jsonl").write_text('{"step": 1')
    assert "metrics.jsonl is damaged" in refusal(draw, "curves", tmp_path, "--output", output)
    assert not output.exists()


@cure
def test_the_cure_figure_shows_the_runs_own_u_and_alpha(runner, tmp_path):
    folder = runner.train()
    before, rebuilt = contents(folder), probes.rebuild(read_run(folder), "", None)
    torch.testing.assert_close(
        rebuilt.agent.state_dict(), checkpoint(folder)["agent"], rtol=0, atol=0
    )

    observations, u, alpha = probes.conservatism(rebuilt, 10**6, 0)
    agent, rows = rebuilt.agent, torch.arange(len(observations))
    loss, inputs = (agent.actor_loss, (torch.zeros(len(rows), 1, 2), 1))
    if runner.script.ALGORITHM == "cure_td3_bc":
        loss, inputs = agent.cure_actor_loss, ()
    batch = agent.batch(rows)
    in_training = loss(dict(agent.actor.named_parameters()), batch, *inputs)[1]["u"]
    np.testing.assert_allclose(np.sort(u), in_training.sort().values, atol=1e-5)
    np.testing.assert_allclose(
        np.sort(alpha), agent.coefficient(batch.states, in_training).sort().values, atol=1e-3
    )

    draw("cure", folder, "--states", 20, "--output", tmp_path / "cure.png")
    assert Image.open(tmp_path / "cure.png").size == (1170, 520)
    assert contents(folder) == before


@moba
def test_the_moba_figure_changes_only_the_context_that_epsilon_sees(runner, tmp_path):
    folder = runner.train()
    logged, omega = probes.penalty_terms(probes.rebuild(read_run(folder), "", None), 50, 0)
    assert len({float(terms["rollout_u"]) for terms in logged.values()}) == 1
    assert len({float(terms["rollout_penalty"]) for terms in logged.values()}) == 3
    assert (list(omega), omega[1]) == ([1, 2, 3], 0)
    # The run has two elites.
    assert omega[2] == pytest.approx(float(logged["learned"]["rollout_omega"]), rel=1e-4)
    draw("moba", folder, "--rollouts", 10, "--output", tmp_path / "moba.pdf")
    assert (tmp_path / "moba.pdf").read_bytes().startswith(b"%PDF")
    assert "needs a run with CURE" in refusal(
        draw, "cure", folder, "--output", tmp_path / "cure.png"
    )


@pytest.mark.parametrize("script", ["cure_td3_bc"], indirect=True)
def test_data_that_has_moved_or_changed(runner, arrays, tmp_path):
    command = "cure", runner.train(), "--states", 5, "--output", tmp_path / "cure.png"
    moved = runner.dataset.rename(tmp_path / "moved.hdf5")
    assert "--dataset says where" in refusal(draw, *command)
    write_hdf5(runner.dataset, arrays | {"rewards": -arrays["rewards"]})
    assert "not the data that it trained on" in refusal(draw, *command)
    draw(*command, "--dataset", moved)
    assert (tmp_path / "cure.png").exists()
