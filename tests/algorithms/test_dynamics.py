"""The ensemble that MOPO and MOBA fit: what it learns, and how the fit is cached and resumed."""

import importlib
import os
import signal

import numpy as np
import pytest
import torch
from helpers import (
    assert_same_run,
    contents,
    make_agent,
    model_based,
    no_export,
    params,
    random_arrays,
    refusal,
    write_hdf5,
)
from interruptions import Killed, before_call, cut_short, exit_code, kill, wait_for
from torch.nn import functional as F

pytestmark = no_export


@pytest.fixture
def script(request):
    """MOPO, unless a test asks for both: another test keeps MOBA's fit and cache identical."""
    return importlib.import_module(getattr(request, "param", "mopo"))


# (s' - s, r) = [s, a] EFFECT + NOISE x standard normal
EFFECT = np.float32([[-0.3, 0.2, 1.0], [0.1, -0.4, 0.0], [0.5, -0.5, -1.0]])
NOISE = np.float32([0.05, 0.3, 0.1])


def linear_system(rows):
    rng = np.random.default_rng(0)
    inputs = rng.uniform(-1, 1, (rows, 3)).astype(np.float32)
    outputs = inputs @ EFFECT + NOISE * rng.standard_normal((rows, 3), np.float32)
    arrays = {"observations": inputs[:, :2], "actions": inputs[:, 2:], "rewards": outputs[:, 2]}
    return arrays | {
        "next_observations": inputs[:, :2] + outputs[:, :2],
        "terminals": np.zeros(rows, bool),
    }


def make_fit(script, arrays, **settings):
    agent = make_agent(script, arrays, **settings)
    return script.Fit(agent.config, agent.data, agent.model)


def make_pass(fit):
    for rows in fit.batches():
        fit.rows.copy_(rows)
        fit.step(*fit.draw())
    return fit.end_pass()


def test_it_recovers_a_linear_system_and_disagrees_away_from_the_data(script):
    settings = {
        "model_hidden_dim": 32,
        "model_batch_size": 512,
        "model_lr": 3e-3,
        "model_max_passes": 3,
    }
    fit = make_fit(script, linear_system(6000), **settings)
    while not make_pass(fit):
        pass
    model = fit.result()
    inputs = torch.rand(500, 3, generator=torch.Generator().manual_seed(0)) * 2 - 1
    mean, log_variance = model(inputs[:, :2], inputs[:, 2:])
    assert (mean - inputs @ torch.tensor(EFFECT)).square().mean((1, 2)).sqrt().max() < 0.04
    np.testing.assert_allclose((log_variance / 2).exp().mean(1), [NOISE] * 3, rtol=0.2)
    far = model(8 * inputs[:, :2], inputs[:, 2:])[0]
    assert far.std(0).mean() > 10 * mean.std(0).mean()


def test_the_loss_equals_one_worked_out_member_by_member(script):
    fit = make_fit(script, random_arrays())
    make_pass(fit)
    rows = fit.batches()[0]
    states, actions, targets, _ = fit.examples(rows)
    model, layers = fit.model, [*fit.model.stack.hidden, fit.model.stack.output]
    expected = 0.01 * (model.high.sum() - model.low.sum())
    for i in range(3):
        x = (torch.cat([states, actions], dim=1) - model.scaler.center) / model.scaler.radius
        for layer, decay in zip(layers, [2.5e-5, 5e-5, 7.5e-5, 7.5e-5, 1e-4], strict=True):
            output = x @ layer.weight[i].T + layer.bias[i]
            x, expected = F.silu(output), expected + decay / 2 * layer.weight[i].square().sum()
        log_variance = model.low + F.softplus(
            model.high - F.softplus(model.high - output[:, 6:]) - model.low
        )
        expected += (2 * F.gaussian_nll_loss(output[:, :6], targets, log_variance.exp())).mean()
    torch.testing.assert_close(
        fit.loss(params(model), fit.examples(rows), None)[0], expected, rtol=1e-6, atol=0
    )


@pytest.mark.parametrize(("rows", "held"), [(5, 1), (1000, 200), (9000, 1000)])
def test_the_holdout_is_apart_from_every_sample(script, rows, held):
    fit = make_fit(script, random_arrays(rows))
    assert len(fit.holdout.unique()) == held
    assert len(fit.training_rows) == rows - held
    assert not torch.isin(fit.batches(), fit.holdout).any()


def test_each_pass_has_every_row_in_a_new_order(script):
    fit = make_fit(script, random_arrays(101_000), model_batch_size=50_000)
    first = fit.batches().flatten()
    make_pass(fit)
    second = fit.batches().flatten()
    assert torch.equal(first.sort()[0], fit.training_rows.sort()[0])
    assert torch.equal(first.sort()[0], second.sort()[0])
    assert (first == second).float().mean() < 0.01


def test_a_terminal_without_a_next_state_teaches_its_reward_alone(runner, arrays):
    del arrays["next_observations"]
    agent = runner.script.Agent(runner.config(), runner.load(arrays))
    fit = runner.script.Fit(agent.config, agent.data, agent.model)
    rows = agent.data.terminals.nonzero()[:, 0]
    gradient = torch.func.grad(fit.loss, has_aux=True)(params(fit.model), fit.examples(rows), None)[
        0
    ]
    assert (gradient["stack.output.bias"][:, :4] != 0).tolist() == [[False] * 3 + [True]] * 3


def fitted(script, arrays, **settings):
    own = {"normalize": True, "model_hidden_dim": 32, "model_max_passes": 4}
    own["model_batch_size"] = 1024
    fit = make_fit(script, arrays, **own | settings)
    while not make_pass(fit):
        pass
    fit.result()
    return fit


def test_few_rows_in_far_units_are_explained_as_well_as_their_noise_allows(script):
    arrays = linear_system(600)
    for key in "observations", "next_observations":
        arrays[key] = arrays[key] * np.float32([500, 1e-6]) + np.float32([101_325, 0])
    arrays["rewards"] = 1000 * arrays["rewards"] - 6000
    signal = np.square(EFFECT).sum(0) / 3
    best = signal / (signal + NOISE**2)
    np.testing.assert_allclose(fitted(script, arrays).explained(), best, atol=0.12)


def test_a_noisy_reward_does_not_end_the_fit_while_the_states_improve(script):
    fit = make_fit(script, random_arrays(), normalize=True, model_patience=1, model_max_passes=9)

    def end_pass(state_error):
        fit.holdout_errors = lambda: torch.tensor([[state_error] * 5 + [1.0]] * 3)
        return fit.end_pass()

    assert [end_pass(error) for error in (2e-3, 1e-3, 5e-4, 5e-4)] == [False, False, False, True]


@pytest.mark.slow
def test_a_reward_that_jumps_is_learned_and_not_put_down_to_noise(script):
    arrays = linear_system(5000)
    arrays["next_observations"] = 0.9 * arrays["observations"] + 0.1 * arrays["actions"]
    arrays["rewards"] = np.float32(arrays["next_observations"].sum(1) > 1)  # at a goal
    fit = fitted(script, arrays, model_max_passes=12, model_lr=3e-3)
    assert fit.explained()[-1] > 0.8


@model_based
def test_without_bounds_the_model_learns_where_episodes_end(script):
    arrays = linear_system(3000)
    arrays["terminals"] = arrays["observations"][:, 0] + arrays["actions"][:, 0] > 1
    model = fitted(script, arrays, healthy_low=[]).model
    states = torch.tensor([[0.9, 0], [0.9, 0], [-0.5, 0]])
    chances = model.terminal_chance(states, torch.tensor([[0.6], [-0.4], [0.9]]))
    assert chances.tolist() == pytest.approx([1, 0, 0], abs=0.05)


@pytest.mark.parametrize(
    ("key", "named"), [("rewards", "rewards"), ("next_observations", "changes")]
)
def test_a_model_little_better_than_the_mean_stops_the_run(runner, arrays, capsys, key, named):
    settings = {"min_explained": 0.1, "model_batch_size": 1024, "model_lr": 0.01}
    arrays["rewards"] = arrays["actions"].sum(1)
    write_hdf5(runner.dataset, arrays)
    assert runner.train(**settings)
    assert "They explain this much of the variance" in capsys.readouterr().out
    noise = np.random.default_rng(0).normal(size=arrays[key].shape)
    arrays[key] = noise if key == "rewards" else arrays["observations"] + noise
    write_hdf5(runner.dataset, arrays)
    assert f"predicts the {named}" in refusal(runner.train, **settings)


def test_the_early_stop_restores_each_members_best_and_puts_the_elites_first(script):
    arrays = random_arrays() | {"rewards": np.zeros(200, np.float32)}
    fit = make_fit(
        script,
        arrays | {"next_observations": arrays["observations"] + 1e-6},
        model_patience=2,
        model_max_passes=9,
    )
    output = fit.model.stack.output
    output.weight.zero_()

    def end_pass(errors):  # every target is 0, so an error is the square of a member's prediction
        output.bias.copy_(torch.tensor(errors).sqrt()[:, None])
        return fit.end_pass()

    passes = [[9.1, 4, 16], [9.1, 5, 15.5], [9.5, 7, 1], [20, 4.5, 3], [9, 6, 2]]
    assert [end_pass(errors) for errors in passes] == [False, False, False, False, True]
    fit.step(*fit.draw())
    assert float(fit.adam.lr) == pytest.approx(fit.config.model_lr * (1 - 5 / 9))
    model = fit.result()
    assert model.errors.tolist() == pytest.approx([1, 4, 9], rel=1e-4)
    assert model.stack.output.bias[:, 0].tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("members", "given", "elites"), [(7, 0, 5), (50, 0, 35), (1, 0, 1), (7, 7, 7)]
)
@model_based
def test_the_number_of_elites(script, members, given, elites):
    config = script.Config(n_models=members, n_elites=given)
    assert script.Dynamics(2, 1, config, False).n_elites == elites


def entries(runner):
    return sorted(runner.settings["model_cache"].glob("*.pt"))


def fresh_run(runner, tmp_path, **settings):
    return runner.train(
        checkpoints_path=tmp_path / "fresh", model_cache=tmp_path / "fresh-models", **settings
    )


@model_based
def test_a_run_that_finds_its_model_ends_as_one_that_fits_it(runner, tmp_path, capsys):
    runner.train(penalty_coef=3, model_seed=0, seed=1, n_elites=1)
    with before_call(runner.script.Fit, "step", 1, kill):
        cached = runner.train()
    assert "Found the model fitted" in capsys.readouterr().out
    assert_same_run(cached, fresh_run(runner, tmp_path))


def test_all_that_the_fit_depends_on_names_the_entry(runner, arrays):
    changes = [
        {},
        {"seed": 1},
        {"model_seed": 2},
        {"n_models": 2},
        {"model_lr": 0.01},
        {"model_max_passes": 1},
        {"normalize": False},
        {"healthy_low": "", "healthy_high": ""},
    ]
    arrays["rewards"][0] += 1
    changes += [
        {"precision": "bf16"},
        {"dataset": write_hdf5(runner.dataset.with_name("other.hdf5"), arrays)},
    ]
    for settings in changes:
        with before_call(runner.script.Rollouts, "reset", 1, kill), pytest.raises(Killed):
            runner.train(**settings)
    assert len(entries(runner)) == len(changes)


def test_an_entry_follows_the_values_of_the_settings_and_the_code_of_the_fit(runner):
    def entry(**settings):
        return runner.script.cache_entry(runner.config(**settings), "data", "fp32", False)

    first, faster = entry(), entry(model_lr=0.01)
    runner.edit(("model_lr: float = 4e-3", "model_lr: float = 1e-2"))
    assert (entry(), entry(model_lr=0.004)) == (faster, first)
    runner.edit(("# of one step", ""), ("clamp(max=1)\n        target", "abs()\n        target"))
    runner.edit(("z = mean + log_std.exp() * noise", "z = mean"), ("[:4])", "[:3])"))
    runner.edit(('sys.exit(f"error: {message}")', "sys.exit(message)"))
    assert entry() == faster
    seen = {faster}
    for edit in (
        ("errors < model.errors", "errors <= model.errors"),
        ("2.5e-5", "0"),
        ("0.9 * mean", "mean"),
    ):
        runner.edit(edit)
        assert entry() not in seen
        seen.add(entry())


@model_based
def test_a_run_needs_no_cache_once_it_has_a_checkpoint(runner, tmp_path):
    cut_short(runner)
    entries(runner)[0].unlink()
    runner.train()
    assert entries(runner) == []
    assert_same_run(runner.folders()[0], fresh_run(runner, tmp_path))


@pytest.mark.parametrize("call", [5, 7])
def test_a_kill_during_the_fit(runner, tmp_path, capsys, call):
    with before_call(runner.script.Fit, "step", call, kill), pytest.raises(Killed):
        runner.train(checkpoint_seconds=0)
    runner.train()
    assert "Resuming the model's fit." in capsys.readouterr().out
    assert_same_run(runner.folders()[0], fresh_run(runner, tmp_path))


@pytest.mark.parametrize("call", [1, 8])
def test_a_signal_ends_the_fit_at_once(runner, tmp_path, call):
    with before_call(
        runner.script.Fit, "step", call, lambda fit: os.kill(os.getpid(), signal.SIGTERM)
    ):
        assert exit_code(runner) == 128 + signal.SIGTERM
    assert entries(runner) == []
    runner.train()
    assert_same_run(runner.folders()[0], fresh_run(runner, tmp_path))


@pytest.mark.slow
def test_two_jobs_at_once_fit_once(runner):
    settings = {"model_max_passes": 100, "model_patience": 100, "model_seed": 0}
    with runner.spawn(**settings) as first:
        wait_for(first, lambda: any(runner.settings["model_cache"].glob("*.lock")))
        with runner.spawn(seed=1, **settings) as second:
            outputs = [job.communicate(timeout=600)[0] for job in (first, second)]
    assert (first.returncode, second.returncode) == (0, 0)
    assert sorted("Found the model fitted" in output for output in outputs) == [False, True]


DAMAGE = {
    "cut": lambda path: path.write_bytes(path.read_bytes()[:2000]),
    "foreign": lambda path: torch.save({"weights": torch.ones(2)}, path),
    "half a model": lambda path: torch.save(
        torch.load(path) | {"state": {"high": torch.zeros(4)}}, path
    ),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_refused_and_left_as_it_is(runner, damage):
    runner.train(seed=1, model_seed=0)
    (entry,) = entries(runner)
    DAMAGE[damage](entry)
    damaged = entry.read_bytes()
    assert "delete this entry of the model_cache" in refusal(runner.train)
    assert entry.read_bytes() == damaged


@model_based
def test_refusals_come_before_the_fit(runner, arrays):
    few = write_hdf5(
        runner.dataset.with_name("few.hdf5"), {key: value[:4] for key, value in arrays.items()}
    )
    assert "n_elites must be between 0 and 3" in runner.refuse(n_elites=4)
    assert "too few rows" in runner.refuse(dataset=few)
    assert "healthy_high has 2 numbers, but an observation has 3" in runner.refuse(
        healthy_high="1,1"
    )
    assert "not so in entry 1" in runner.refuse(healthy_low="-1,9,0")
    assert "healthy_low: 'nan' is no float" in runner.refuse(healthy_low="-1,-9,nan")
    assert "of the data's states lie between" in runner.refuse(healthy_low="0.9,-9,-9")
    assert not runner.settings["model_cache"].exists()


def test_a_fitted_model_is_used_without_a_write_to_its_cache(runner):
    runner.train()
    cache = runner.settings["model_cache"]
    (lock := cache / f"{entries(runner)[0].name}.lock").unlink(missing_ok=True)
    lock.mkdir()  # which no user can open as a lock, whereas root can write anywhere
    before = contents(cache)
    assert runner.train(tau=0.1)
    assert contents(cache) == before


def test_a_cache_that_cannot_be_written(runner):
    assert "cannot write to the model_cache" in refusal(
        runner.train, model_cache=runner.dataset / "models"
    )


def test_a_fit_that_blows_up_stops_and_caches_nothing(runner):
    assert "lower model_lr" in refusal(runner.train, model_lr=1e12)
    assert entries(runner) == []
