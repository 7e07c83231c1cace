"""CQL's and CURE-CQL's update, against CORL's numbers and values worked out separately."""

import math

import cql
import cure_cql
import numpy as np
import pytest
import torch
from helpers import (
    RECORDINGS,
    checkpoint,
    everything_on,
    fix_output,
    load_layers,
    metrics,
    no_export,
    paper,
    paper_agent,
    params,
    random_arrays,
)
from torch.distributions import Normal, TanhTransform, TransformedDistribution

pytestmark = no_export

both = pytest.mark.parametrize("script", [cql, cure_cql], ids=["cql", "cure_cql"])
KEYS = "observations", "actions", "rewards", "next_observations", "terminals"
LAGRANGE = {"policy_lr": 1e-4, "cql_alpha": 5, "cql_lagrange": True, "cql_target_action_gap": 0.8}
LAGRANGE |= {"cql_max_target_backup": True, "cql_clip_diff_min": 5.2}


@pytest.mark.parametrize(("name", "settings"), [("cql", {}), ("cql_lagrange", LAGRANGE)])
@pytest.mark.parametrize(("script", "options"), [(cql, {}), (cure_cql, {"use_cure": False})])
def test_six_updates_match_corl(name, settings, script, options):
    recorded = np.load(RECORDINGS / f"updates/{name}.npz")
    arrays = {key: np.concatenate(recorded[f"batch/{key}"]) for key in KEYS}
    agent = paper_agent(
        script,
        arrays,
        normalize=False,
        hidden_dim=256,
        n_critics=2,
        bootstrap=False,
        **settings | options,
    )
    for scalar in "log_std_multiplier", "log_std_offset":
        agent.actor.get_parameter(scalar).fill_(float(recorded[f"initial/{scalar}"]))
    load_layers([agent.actor.mlp], lambda layer, name: recorded[f"initial/actor/{layer}/{name}"])
    load_layers(
        [agent.critics.stack, agent.target_critics.stack],
        lambda layer, name: np.stack(
            [recorded[f"initial/critic_{i}/{layer}/{name}"] for i in range(2)]
        ),
    )

    for i, rows in enumerate(torch.arange(6 * 64).view(6, 64)):
        noise = script.Noise(
            *(
                torch.tensor(recorded[f"noise/{key}"][i]).view(64, -1, 3)
                for key in cql.Noise._fields
            )
        )
        logged = agent.update(agent.batch(rows), noise, move_targets=True)
        for key in "actor_loss", "td_loss", "conservative_gap":
            np.testing.assert_allclose(
                logged[key], recorded[f"expected/{key}"][i].mean(), atol=1e-4
            )

    states = torch.tensor(recorded["probe/observations"])
    actions = torch.tensor(recorded["probe/actions"])
    np.testing.assert_allclose(agent.policy()(states), recorded["expected/action"], atol=2e-5)
    np.testing.assert_allclose(agent.critics(states, actions), recorded["expected/q"], atol=1e-4)
    np.testing.assert_allclose(
        agent.target_critics(states, actions), recorded["expected/target_q"], atol=1e-4
    )
    np.testing.assert_allclose(
        agent.temperature.log, recorded["expected/log_temperature"], atol=1e-6
    )
    np.testing.assert_allclose(agent.lagrange.log, recorded["expected/log_lagrange"], atol=1e-6)


@both
def test_log_densities_equal_torchs(script):
    torch.manual_seed(0)
    mean, log_std = torch.randn(2, 8, 3, dtype=torch.float64) / 2
    actions, log_pi = script.sample((mean, log_std), torch.randn(8, 5, 3, dtype=torch.float64))
    expected = TransformedDistribution(
        Normal(mean[:, None], log_std.exp()[:, None]), TanhTransform()
    )
    torch.testing.assert_close(log_pi, expected.log_prob(actions).sum(-1))


@pytest.mark.parametrize(
    ("settings", "gaps"),
    [
        (
            {},
            [math.log(4 * 2), math.log(4 * 8)],
        ),  # four proposals, of density 1/2 in one row and 1/8 in the other
        ({"cql_temp": 2}, [2 * math.log(4) + math.log(2), 2 * math.log(4) + math.log(8)]),
        ({"cql_importance_sample": False}, [math.log(5), math.log(5)]),
        ({"cql_clip_diff_min": 2.5, "cql_clip_diff_max": 3}, [2.5, 3]),
        (
            {"cql_lagrange": True, "cql_target_action_gap": 0.8},
            [
                math.e * (math.log(8) - 0.8),
                math.e * (math.log(32) - 0.8),
            ],  # the multiplier starts at e
        ),
    ],
)
@both
def test_equation_5_by_hand(script, settings, gaps):
    agent = paper_agent(script, random_arrays(), n_critics=2, **settings)
    fix_output(agent.critics.stack, [1.0, 4.0])
    batch = agent.batch(torch.arange(2))._replace(counts=torch.tensor([[2.0, 0], [1, 3]]))
    target = torch.tensor([2.0, 6])
    alpha = torch.tensor([5.0, 7])
    density = torch.tensor([[1 / 2] * 4, [1 / 8] * 4])
    loss, logged = agent.critic_loss(
        params(agent.critics), batch, target, torch.rand(2, 4, 2), density.log(), alpha
    )
    squared_errors = (2 * 1 + 0 * 25) / 2 + (1 * 4 + 3 * 4) / 2
    penalties = (2 * 5 * gaps[0] + 0) / 2 + (1 * 5 * gaps[0] + 3 * 7 * gaps[1]) / 2
    assert float(loss) == pytest.approx(squared_errors + penalties)
    assert float(logged["penalty"]) == pytest.approx(penalties / 2)


@both
def test_parts_of_the_batch_estimate_the_whole_penalty_and_its_gradient(script):
    agent = paper_agent(script, random_arrays(), cql_batch_size=4)
    assert [len(x) for x in agent.draw()[1]] == [16, 16, 4, 4, 4]
    agent.bootstrap.counts.random_(3)
    columns = torch.randn(16), torch.rand(16, 6, 2), torch.randn(16, 6), torch.rand(16)

    def gradient(shift, rows):
        target, proposals, log_density, alpha = (x.roll(shift, 0) for x in columns)
        inputs = agent.batch(torch.arange(16).roll(shift)), target, proposals[:rows]
        function = torch.func.grad(agent.critic_loss, has_aux=True)
        found = function(params(agent.critics), *inputs, log_density[:rows], alpha)[0]
        return torch.cat([x.flatten() for x in found.values()])

    parts = torch.stack([gradient(shift, 4) for shift in (0, 4, 8, 12)])
    torch.testing.assert_close(parts.mean(0), gradient(0, 16))
    assert not torch.allclose(parts[0], parts[1], atol=1e-4)


@pytest.mark.parametrize("lagrange", [False, True])
def test_the_update_weights_the_penalty_by_the_disagreement_at_the_actors_draw(
    lagrange, monkeypatch
):
    agent, seen = paper_agent(cure_cql, random_arrays(), cql_lagrange=lagrange), []
    agent.critics.stack.output.weight.mul_(300)  # so that they disagree
    batch, noise = agent.draw()
    states = batch.states
    mean, log_std = agent.actor(states)
    u = (
        agent.critics(states, (mean + log_std.exp() * noise.actor[:, 0]).tanh())
        .numpy()
        .std(0, ddof=1)
    )
    alpha, loss = agent.coefficient(states, torch.tensor(u)), agent.critic_loss
    monkeypatch.setattr(
        agent, "critic_loss", lambda *inputs: seen.append(inputs[-1]) or loss(*inputs)
    )
    logged = agent.update(batch, noise, move_targets=True)
    torch.testing.assert_close(seen[0], alpha)
    assert float(logged["u_mean"]) == pytest.approx(u.mean(), rel=1e-5)


@pytest.mark.parametrize("lagrange", [False, True])
def test_a_constant_alpha_without_the_bootstrap_is_plain_cql(lagrange):
    settings = {"n_critics": 3, "bootstrap": False, "cql_lagrange": lagrange}
    plain = paper_agent(cql, random_arrays(), cql_alpha=3, **settings)
    cure = paper_agent(cure_cql, random_arrays(), cure_constant_alpha=3, **settings)
    for draws in [plain.draw() for _ in range(3)]:
        for agent in plain, cure:
            agent.update(*draws, **everything_on(agent))
    torch.testing.assert_close(
        {key: cure.state_dict()[key] for key in plain.state_dict()}, plain.state_dict()
    )


@pytest.mark.parametrize(
    ("term", "stability"), [("anchor", (4 - 10) ** 2), ("lagrangian", 4 * (15 - 9))]
)
def test_both_stability_terms_by_hand(term, stability):
    agent = paper_agent(
        cure_cql, random_arrays(), min_alpha=1, max_alpha=5, cure_stability=term, cure_quantile=0.5
    )
    fix_output(agent.coefficient.mlp, [math.log(3)])  # alpha is 4
    calibration = np.mean([(4 - (1 + 4 / (1 + math.exp(-x)))) ** 2 for x in (-1, 0, 1)])
    penalty = torch.tensor(9.0, requires_grad=True)
    loss = agent.coefficient_loss(
        params(agent.coefficient), torch.randn(3, 5), torch.arange(3.0), penalty
    )[0]
    assert not loss.requires_grad  # nothing flows back through the penalty to the critics
    assert float(loss) == pytest.approx(calibration + 0.1 * stability, rel=1e-5)


@both
def test_the_backup_is_the_best_draws_value_with_that_draws_entropy(script):
    agent = paper_agent(script, random_arrays(), backup_entropy=True, discount=0.5)
    batch, actions, log_pi = agent.batch(torch.arange(50)), torch.rand(50, 4, 2), torch.randn(50, 4)
    q = torch.stack(
        [agent.target_critics(batch.next_states, actions[:, i]).amin(0) for i in range(4)], dim=1
    )
    best = (q - 0.3 * log_pi)[torch.arange(50), q.argmax(1)]
    expected = batch.rewards + 0.5 * (1 - batch.terminals) * best
    torch.testing.assert_close(
        agent.bellman_target(batch, actions, log_pi, torch.tensor(0.3)), expected
    )


@both
@pytest.mark.parametrize("orthogonal", [True, False])
def test_every_critic_has_the_depth_and_start_asked_for(script, orthogonal):
    agent = paper_agent(
        script, random_arrays(), n_critics=3, q_n_hidden_layers=5, orthogonal_init=orthogonal
    )
    for critics in agent.critics.stack, agent.target_critics.stack:
        assert [layer.weight.shape[:2] for layer in critics.hidden] == [(3, 16)] * 5
        weight = critics.hidden[4].weight
        assert torch.allclose(weight @ weight.mT, 2 * torch.eye(16), atol=1e-5) == orthogonal
        assert 0 < critics.output.weight.abs().max() < 0.01 and not critics.output.bias.any()


@both
def test_the_temperature_goes_on_learning_after_loading(runner):
    runner.settings |= paper(runner.script)
    half = runner.train(cql_lagrange=True)
    continued = runner.train(cql_lagrange=True, load_model=half)
    for key in "temperature", "lagrange":
        values = [row[key] for row in metrics(half) + metrics(continued)]
        assert len(set(values)) == 12
        assert values in (sorted(values), sorted(values, reverse=True))


@both
def test_a_fixed_temperature_and_rare_target_moves(runner):
    runner.settings |= paper(runner.script)
    folder = runner.train(
        use_automatic_entropy_tuning=False, alpha_multiplier=0.25, target_update_period=13
    )
    assert {row["temperature"] for row in metrics(folder)} == {0.25}
    assert not checkpoint(folder)["agent"]["target_critics.stack.output.bias"].any()
    assert checkpoint(runner.train(target_update_period=12))["agent"][
        "target_critics.stack.output.bias"
    ].all()


@both
def test_reward_transforms(runner, arrays):
    data = runner.load(arrays)
    transform = runner.script.training_rewards
    rewards = arrays["rewards"]
    settings = {"reward_scale": 10, "reward_bias": -5}
    np.testing.assert_array_equal(transform(runner.config(), data), rewards)
    np.testing.assert_allclose(transform(runner.config(**settings), data), 10 * rewards - 5)
    scaled = transform(runner.config(normalize_reward=True, **settings), data)
    np.testing.assert_allclose(scaled, 10 * rewards * 1000 / np.ptp(data.returns) - 5, atol=1e-3)
    maze = transform(runner.config(normalize_reward=True, env="antmaze-umaze-v2", **settings), data)
    np.testing.assert_allclose(maze, 10 * rewards - 5)


@both
def test_corls_values(runner, tmp_path):
    (tmp_path / "a.yaml").write_text(
        "bc_steps: 0\ncql_clip_diff_max: .inf\ncql_clip_diff_min: -.inf\n"
    )
    assert (
        runner.config(config_path=tmp_path / "a.yaml")
        == runner.config(cql_clip_diff_min="-inf")
        == runner.config()
    )
    assert "bc_steps must be 0 here" in runner.refuse(bc_steps=1000)
    assert "must be below cql_clip_diff_max" in runner.refuse(
        cql_clip_diff_min=2, cql_clip_diff_max=1
    )
