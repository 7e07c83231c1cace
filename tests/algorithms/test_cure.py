"""CURE's equations against values worked out by hand or in NumPy, and where its gradients go."""

import importlib
import math

import cure_td3_bc
import numpy as np
import pytest
import torch
from helpers import (
    CURE_SCRIPTS,
    ROOT,
    Runner,
    checkpoint,
    fix_output,
    having,
    make_agent,
    metrics,
    no_export,
    params,
    random_arrays,
    write_hdf5,
)
from torch.func import grad

pytestmark = no_export

each_cure_script = pytest.mark.parametrize("script", CURE_SCRIPTS, indirect=True)
PAPER = {"critic_layer_norm": False, "leash": 0}


def numpy_mlp(mlp, x, member=...):
    for layer in [*mlp.hidden, mlp.output]:
        x = x @ layer.weight[member].double().numpy().T + layer.bias[member].double().numpy()
        x = x if layer is mlp.output else np.maximum(x, 0)
    return x


def numpy_alpha(agent, states, u):
    x = np.column_stack([states, u])
    x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
    low, high = float(agent.config.min_alpha), float(agent.config.max_alpha)
    return low + (high - low) / (1 + np.exp(-numpy_mlp(agent.coefficient.mlp, x)[:, 0]))


def test_equations_1_and_4_by_hand():
    arrays = random_arrays(2) | {"actions": np.float32([[0.5, -0.5], [1, 0]])}
    agent = make_agent(cure_td3_bc, arrays, min_alpha=1, max_alpha=5, **PAPER)
    fix_output(agent.actor, [0.0, 0.0])
    fix_output(agent.critics.stack, [5.0, 3.0, 1.0, 2.0, 4.0])
    fix_output(agent.coefficient.mlp, [math.log(3)])  # sigmoid 3/4, so alpha is 4
    loss, logged = agent.cure_actor_loss(params(agent.actor), agent.batch(torch.arange(2)))
    assert logged["u"].tolist() == pytest.approx([math.sqrt(10 / 4)] * 2)
    assert float(loss) == pytest.approx(-1 + 4 * (0.5 + 1) / 2)


def test_equations_1_2_and_4_in_numpy():
    agent = make_agent(cure_td3_bc, random_arrays(), **PAPER)
    batch = agent.batch(torch.arange(50))
    states = batch.states.double().numpy()
    actions = np.tanh(numpy_mlp(agent.actor, states))
    q = np.array(
        [numpy_mlp(agent.critics.stack, np.hstack([states, actions]), i)[:, 0] for i in range(5)]
    )
    u = q.std(0, ddof=1)
    expected = -q.min(0).mean() + np.mean(
        numpy_alpha(agent, states, u) * ((actions - batch.actions.numpy()) ** 2).sum(1)
    )
    loss, logged = agent.cure_actor_loss(params(agent.actor), batch)
    np.testing.assert_allclose(logged["u"], u, rtol=1e-4)
    assert float(loss) == pytest.approx(expected, rel=1e-5)


@each_cure_script
def test_equation_2_in_numpy_and_within_bounds(script):
    agent = make_agent(
        script, random_arrays(), min_alpha=0.5, max_alpha=7, **having(script, leash=0)
    )
    states, u = torch.randn(64, 5), torch.logspace(-6, 6, 64)
    alpha = agent.coefficient(states, u)
    np.testing.assert_allclose(
        alpha, numpy_alpha(agent, states.double().numpy(), u.double().numpy()), rtol=1e-4
    )
    assert 0.5 <= alpha.min() < alpha.max() <= 7
    weight = agent.coefficient.mlp.hidden[1].weight
    torch.testing.assert_close(weight @ weight.T, 2 * torch.eye(16), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("settings", "arguments"),
    [
        (
            {},
            [-1, -2.6 / 3.6, -1.6 / 3.6, -0.6 / 3.6, 0.4 / 3.6],
        ),  # the 0.9 quantile of 0 to 4 is 3.6
        ({"cure_quantile": 0.5}, [-1, -0.5, 0, 0.5, 1]),
        ({"cure_threshold": False}, [0, 1, 2, 3, 4]),
    ],
)
def test_equation_3_by_hand(settings, arguments):
    agent = make_agent(
        cure_td3_bc,
        random_arrays(),
        min_alpha=1,
        max_alpha=5,
        cure_stability_weight=0.2,
        **PAPER | settings,
    )
    fix_output(agent.coefficient.mlp, [math.log(3)])  # alpha is 4
    calibration = np.mean([(4 - (1 + 4 / (1 + math.exp(-x)))) ** 2 for x in arguments])
    loss, logged = agent.coefficient_loss(
        params(agent.coefficient), torch.randn(5, 5), torch.arange(5.0)
    )
    assert float(logged["calibration_loss"]) == pytest.approx(calibration, rel=1e-5)
    assert float(logged["stability_loss"]) == pytest.approx((4 - 2.5) ** 2, rel=1e-5)
    assert float(loss) == pytest.approx(calibration + 0.2 * 2.25, rel=1e-5)


@each_cure_script
@pytest.mark.parametrize("size", [1, 2, 256])
def test_quantile_equals_torchs(script, size):
    x = torch.rand(size, generator=torch.Generator().manual_seed(0))
    for q in 0, 0.37, 0.9, 1:
        torch.testing.assert_close(script.quantile(x, q), x.quantile(q))


@pytest.mark.parametrize("script", ["cure_td3_bc"], indirect=True)
def test_the_default_learns_the_same_in_any_unit_of_reward(runner, arrays):
    plain = checkpoint(runner.train())["agent"]
    write_hdf5(runner.dataset, arrays | {"rewards": 16 * arrays["rewards"]})  # which rounds nothing
    scaled = checkpoint(runner.train())["agent"]
    assert scaled.pop("reward_unit") == 16 * plain.pop("reward_unit")
    torch.testing.assert_close(scaled, plain, rtol=0, atol=0)


def test_logged_statistics():
    agent = make_agent(cure_td3_bc, random_arrays(), **PAPER)
    states, u = torch.randn(64, 5), torch.rand(64)
    alpha = agent.coefficient(states, u).numpy()
    logged = agent.coefficient_loss(params(agent.coefficient), states, u)[1]
    expected = {"u_mean": u.numpy().mean(), "u_std": u.numpy().std(), "alpha_mean": alpha.mean()}
    expected |= {"alpha_std": alpha.std(), "u_alpha_correlation": np.corrcoef(u, alpha)[0, 1]}
    assert {key: float(logged[key]) for key in expected} == pytest.approx(expected, rel=1e-4)


def reached(agent, loss):
    """The networks to which ordinary autograd sends a gradient from `loss`."""
    named = {name: value for name, value in agent.named_parameters() if value.requires_grad}
    gradients = torch.autograd.grad(loss, list(named.values()), allow_unused=True)
    return {
        name.split(".")[0]
        for name, gradient in zip(named, gradients, strict=True)
        if gradient is not None
    }


def test_where_gradients_go():
    agent = make_agent(cure_td3_bc, random_arrays(), **PAPER).requires_grad_(True)
    batch = agent.batch(torch.arange(32))
    loss, logged = agent.cure_actor_loss(params(agent.actor), batch)
    assert reached(agent, loss) == {"actor", "critics"}
    loss = agent.coefficient_loss(params(agent.coefficient), batch.states, logged["u"])[0]
    assert reached(agent, loss) == {"coefficient"}


def test_the_actor_cannot_lower_its_penalty_through_u():
    agent = make_agent(cure_td3_bc, random_arrays(), **PAPER)
    batch = agent.batch(torch.arange(32))
    gradients, logged = grad(agent.cure_actor_loss, has_aux=True)(params(agent.actor), batch)
    alpha = agent.coefficient(batch.states, logged["u"])
    actions = agent.actor.requires_grad_(True)(batch.states)
    (
        alpha * (actions - batch.actions).square().sum(1)
        - agent.critics(batch.states, actions).amin(0)
    ).mean().backward()
    torch.testing.assert_close(
        gradients, {name: value.grad for name, value in params(agent.actor).items()}
    )


@each_cure_script
@pytest.mark.parametrize(
    "ensemble", [{"n_critics": 2, "bootstrap": False}, {"n_critics": 5, "bootstrap": True}]
)
def test_switched_off_it_equals_its_baseline(runner, ensemble):
    baseline = importlib.import_module(runner.script.ALGORITHM.removeprefix("cure_"))
    plain = Runner(baseline, runner.dataset, runner.runs).train(**ensemble)
    cure = runner.train(config=ROOT / "configs/presets/paper.yaml", use_cure=False, **ensemble)
    expected = checkpoint(plain)["agent"]
    torch.testing.assert_close(
        {key: checkpoint(cure)["agent"][key] for key in expected}, expected, rtol=0, atol=0
    )
    assert metrics(cure)[-1]["eval_return"] == metrics(plain)[-1]["eval_return"]


@each_cure_script
def test_the_coefficient_is_trained(runner):
    folder = runner.train(**having(runner.script, leash=0))
    untrained, key = runner.train(use_cure=False), "coefficient.mlp.output.weight"
    assert not torch.equal(checkpoint(folder)["agent"][key], checkpoint(untrained)["agent"][key])


@each_cure_script
def test_constant_alpha(runner):
    last = metrics(runner.train(cure_constant_alpha=1.5, **having(runner.script, leash=0)))[-1]
    assert (last["alpha_mean"], last["alpha_std"], last["u_alpha_correlation"]) == (1.5, 0, 0)
    assert last["u_mean"] > 0


@each_cure_script
@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"n_critics": 1}, "n_critics must be at least 2"),
        ({"min_alpha": 3, "max_alpha": 2}, "min_alpha must be at most max_alpha"),
        ({"cure_quantile": 90}, "cure_quantile must be between 0 and 1"),
    ],
)
def test_refused_settings(runner, settings, cause):
    assert cause in runner.refuse(**settings)
