"""tools/plot.py."""

import numpy as np
import plot
import pytest
import torch
from fake_runs import cut, write_run, write_seeds
from helpers import CURE_SCRIPTS, checkpoint, contents, no_export, refusal, write_hdf5
from interruptions import cut_short
from PIL import Image
from support.figures import papers
from support.figures.curves import Look, curves
from support.opened import OpenRun
from support.runs import read_runs
from support.tables.comparison import compare

pytestmark = no_export

cure = pytest.mark.parametrize("script", CURE_SCRIPTS, indirect=True)
moba = pytest.mark.parametrize("script", ["moba"], indirect=True)


def draw(*words):
    plot.main(list(map(str, words)))


def panels(runs, metrics=("score",), **look):
    return curves(compare(read_runs([runs])[0]), list(metrics), Look(**look)).axes


def test_several_metrics_with_each_seed_smoothed_and_on_a_log_axis(tmp_path):
    write_seeds(tmp_path, [30, 90])
    score, q = panels(tmp_path, ["score", "q_mean"], seeds=True, smooth=2, log=("q_mean",))
    curves = sorted(list(line.get_ydata()) for line in score.lines)
    assert curves == [[10, 12.5, 22.5], [20, 25, 45], [30, 37.5, 67.5]]
    assert (score.get_yscale(), q.get_yscale(), q.get_ylabel()) == ("linear", "log", "q_mean")


def test_a_diverged_seed_ends_in_a_cross_and_the_others_go_on(tmp_path):
    cut(write_seeds(tmp_path, [30, 90])[1], "diverged", lines=2)
    lines = panels(tmp_path)[0].lines
    assert [list(line.get_ydata()) for line in lines] == [[20, 30], [10, 15, 30], [30, 45], [45]]
    assert lines[-1].get_marker() == "x"


@pytest.mark.parametrize("script", ["td3_bc"], indirect=True)
def test_a_stopped_run_without_a_simulator_is_drawn(runner, tmp_path):
    draw("curves", cut_short(runner, env=""), "--output", tmp_path / "q.svg")
    assert "q_mean" in (tmp_path / "q.svg").read_text()


def test_a_curve_is_the_mean_over_seeds_in_a_band_of_one_standard_deviation(tmp_path):
    write_seeds(tmp_path, [30, 60, 90])
    write_seeds(tmp_path, [3], env="other-v0", algorithm="cql")
    write_seeds(tmp_path, [6], env="other-v0")
    first, second = panels(tmp_path)
    assert first.lines[0].get_xydata().tolist() == [[10, 20], [15, 30], [30, 60]]
    corners = {tuple(point) for point in first.collections[0].get_paths()[0].vertices}
    assert corners == {(10, 10), (10, 30), (15, 15), (15, 45), (30, 30), (30, 90)}
    assert first.lines[0].get_color() == second.lines[1].get_color() != second.lines[0].get_color()
    assert (first.get_title(), len(second.collections)) == ("hopper-medium-v2\n3 seeds", 0)


def test_names_stay_text_and_unfinished_runs_are_listed(tmp_path, capsys):
    write_run(tmp_path, 1, name=r"_costs $\nothing$")
    cut(write_run(tmp_path, 1), "stopped", lines=1)
    draw("curves", tmp_path, "--metric", "q_mean", "--output", tmp_path / "out/curves.svg")
    assert r"_costs $\nothing$" in (tmp_path / "out/curves.svg").read_text()
    assert "is stopped" in capsys.readouterr().err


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
    folder = runner.train(**{"leash": 0} if runner.script.ALGORITHM == "cure_cql" else {})
    before, rebuilt = contents(folder), OpenRun(folder)
    torch.testing.assert_close(
        rebuilt.agent.state_dict(), checkpoint(folder)["agent"], rtol=0, atol=0
    )

    observations, u, alpha = papers.conservatism(rebuilt, 10**6, 0)
    agent, rows = rebuilt.build_agent(rebuilt.data), torch.arange(len(observations))
    batch = agent.batch(rows)
    if runner.script.ALGORITHM == "cure_td3_bc":
        logged = agent.leashed_loss(dict(agent.mean_actor.named_parameters()), batch)[1]
        expected = float(logged["u_mean"]), float(logged["alpha_std"])
        assert (u.mean(), alpha.std()) == pytest.approx(expected, rel=1e-4)
    else:
        noise = torch.zeros(len(rows), 1, 2)
        in_training = agent.actor_loss(dict(agent.actor.named_parameters()), batch, noise, 1)[1][
            "u"
        ]
        np.testing.assert_allclose(np.sort(u), in_training.sort().values, atol=1e-5)
        expected = agent.coefficient(batch.states, in_training).sort().values
        np.testing.assert_allclose(np.sort(alpha), expected, atol=1e-3)

    draw("cure", folder, "--states", 20, "--output", tmp_path / "cure.png")
    assert Image.open(tmp_path / "cure.png").size == (1170, 520)
    assert contents(folder) == before


@moba
def test_the_moba_figure_changes_only_the_context_that_epsilon_sees(runner, tmp_path):
    folder = runner.train(fix_omega=True, normalize=False)  # this toy's members all but agree
    logged, omega = papers.penalty_terms(OpenRun(folder), 50, 0)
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
