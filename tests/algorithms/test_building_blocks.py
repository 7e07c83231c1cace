"""The ensemble, the optimiser, the bootstrap and the scalers of every script."""

import copy
import math

import numpy as np
import pytest
import torch
from helpers import load_layers, make_agent, model_free, random_arrays
from torch.func import functional_call


@pytest.mark.parametrize("layer_norm", [False, True])
def test_vmapped_critics_equal_a_loop_in_values_and_gradients(script, layer_norm):
    members = [script.MLP([7, 16, 16, 1], layer_norm) for _ in range(4)]
    critics = script.Critics(copy.deepcopy(members))
    states, actions = torch.randn(9, 5), torch.randn(9, 2)
    together = critics(states, actions)
    looped = torch.stack([member(states, actions)[:, 0] for member in members])
    torch.testing.assert_close(together, looped)
    (together.square().sum() + looped.square().sum()).backward()
    for name, stacked in critics.stack.named_parameters():
        torch.testing.assert_close(
            stacked.grad, torch.stack([member.get_parameter(name).grad for member in members])
        )


@model_free
def test_critics_start_apart_and_layer_norm_is_theirs_alone(script):
    agent = make_agent(script, random_arrays(), n_critics=3, critic_layer_norm=True)
    assert len(agent.critics(torch.ones(1, 5), torch.ones(1, 2)).unique()) == 3
    assert all(isinstance(norm, torch.nn.LayerNorm) for norm in agent.critics.stack.norms)
    assert not any(isinstance(module, torch.nn.LayerNorm) for module in agent.actor.modules())


def test_adam_equals_torch(script):
    torch.manual_seed(0)
    ours, x = torch.nn.Linear(4, 3), torch.randn(8, 4)
    theirs = copy.deepcopy(ours)
    adam = script.Adam(ours.requires_grad_(False), 0.01).requires_grad_(False)
    reference = torch.optim.Adam(theirs.parameters(), 0.01)
    for _ in range(200):
        adam.minimize(
            lambda params: ((functional_call(ours, params, x) - 5).square().mean(), {}), ours
        )
        reference.zero_grad()
        (theirs(x) - 5).square().mean().backward()
        reference.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=5e-5, rtol=0)


def bootstrap(script, rows=50_000, **settings):
    config = script.Config(
        **{"n_critics": 5, "bootstrap": True, "bootstrap_resample_freq": 3} | settings
    )
    return script.Bootstrap(config, rows, torch.device("cpu"))


def counts_at(sampler, step):
    sampler.redraw_if_due(step)
    return sampler.counts.numpy().copy()


@model_free
def test_bootstrap_statistics(script):
    counts = counts_at(bootstrap(script), 1)
    assert counts.sum(1).tolist() == [50_000] * 5
    for k in range(4):  # N draws from N rows: a row's count is Poisson with mean 1
        np.testing.assert_allclose(
            (counts == k).mean(1), math.exp(-1) / math.factorial(k), atol=0.01
        )
    np.testing.assert_allclose(np.corrcoef(counts), np.eye(5), atol=0.02)


@model_free
def test_bootstrap_is_redrawn_on_time_and_in_place(script):
    sampler = bootstrap(script, 500)
    address = sampler.counts.data_ptr()
    draws = {step: counts_at(sampler, step) for step in range(1, 11)}
    assert [step for step in range(2, 11) if (draws[step] != draws[step - 1]).any()] == [4, 7, 10]
    assert sampler.counts.data_ptr() == address
    assert (counts_at(bootstrap(script, 500), 8) == draws[8]).all()
    assert (counts_at(bootstrap(script, 500, seed=1), 8) != draws[8]).any()
    assert (counts_at(bootstrap(script, 500, bootstrap=False), 8) == 1).all()


@model_free
def test_the_training_loop_redraws_the_bootstrap(runner, monkeypatch):
    seen, draw = [], runner.script.Agent.draw
    monkeypatch.setattr(
        runner.script.Agent, "draw", lambda self: seen.append(self.bootstrap.period) or draw(self)
    )
    runner.train(bootstrap=True, bootstrap_resample_freq=5)
    assert seen[-9:] == [0, 0, 1, 1, 1, 1, 1, 2, 2]  # updates 4 to 12


@model_free
def test_batches_are_scaled(runner, arrays):
    agent = runner.script.Agent(runner.config(), runner.load(arrays))
    batch = agent.batch(torch.arange(len(arrays["rewards"])))
    mean, std = arrays["observations"].mean(0), arrays["observations"].std(0) + 1e-3
    np.testing.assert_allclose(batch.states, (arrays["observations"] - mean) / std, atol=1e-5)
    np.testing.assert_allclose(
        batch.next_states, (arrays["next_observations"] - mean) / std, atol=1e-5
    )
    np.testing.assert_allclose(batch.actions, (arrays["actions"] - [2, -1]) / 2, atol=1e-6)


def test_bf16_keeps_outputs_precise(script):
    mlp = script.MLP([4, 16, 16, 1]).requires_grad_(False)
    mlp.output.bias.fill_(300.5)
    x = torch.randn(32, 4)
    exact = mlp(x)
    script.set_precision(mlp, "bf16")
    assert 0 < (mlp(x) - exact).abs().max() < 0.02


def test_bf16_leaves_the_inputs_whole(script):
    """It would round a position near 32 to a quarter."""
    mlp = script.MLP([1, 4, 4, 1]).requires_grad_(False)
    load_layers([mlp], lambda layer, name: 1.0 if name == "weight" else [-32.0, 0.0, 0.0][layer])
    script.set_precision(mlp, "bf16")
    assert mlp(torch.tensor([[32.0], [32.1]]))[:, 0].tolist() == pytest.approx([0, 1.6], abs=0.02)
