"""TD3+BC's update, against numbers recorded from CORL and against torch's own optimiser."""

import cure_td3_bc
import numpy as np
import pytest
import td3_bc
import torch
from helpers import RECORDINGS, having, load_layers, make_agent, random_arrays

KEYS = "observations", "actions", "rewards", "next_observations", "terminals"


@pytest.mark.parametrize("script", [td3_bc, cure_td3_bc])
def test_six_updates_match_corl(script):
    recorded = np.load(RECORDINGS / "updates/td3_bc.npz")
    arrays = {key: np.concatenate(recorded[f"batch/{key}"]) for key in KEYS}
    corl = {"normalize": False, "hidden_dim": 256, "n_critics": 2, "bootstrap": False}
    corl |= having(script, critic_layer_norm=False, use_cure=False)
    corl |= (
        {"discount": 0.99, "tau": 0.005, "policy_lr": 3e-4, "qf_lr": 3e-4}
        if script is cure_td3_bc
        else {}
    )
    agent = make_agent(script, arrays, **corl)
    load_layers(
        [agent.actor, agent.target_actor],
        lambda layer, name: recorded[f"initial/actor/{layer}/{name}"],
    )
    load_layers(
        [agent.critics.stack, agent.target_critics.stack],
        lambda layer, name: np.stack(
            [recorded[f"initial/critic_{i}/{layer}/{name}"] for i in range(2)]
        ),
    )

    for i, rows in enumerate(torch.arange(6 * 64).view(6, 64)):
        metrics = agent.update(
            agent.batch(rows), torch.tensor(recorded["noise/target"][i]), train_actor=i % 2 == 1
        )
        for loss in "critic_loss", "actor_loss":
            np.testing.assert_allclose(
                float(metrics.get(loss, np.nan)), recorded[f"expected/{loss}"][i], atol=1e-4
            )

    states = torch.tensor(recorded["probe/observations"])
    actions = torch.tensor(recorded["probe/actions"])
    np.testing.assert_allclose(agent.actor(states), recorded["expected/action"], atol=2e-5)
    np.testing.assert_allclose(
        agent.target_actor(states), recorded["expected/target_action"], atol=2e-5
    )
    np.testing.assert_allclose(agent.critics(states, actions), recorded["expected/q"], atol=1e-4)
    np.testing.assert_allclose(
        agent.target_critics(states, actions), recorded["expected/target_q"], atol=1e-4
    )


def test_target_takes_the_minimum_of_all_critics_and_stops_at_terminals():
    agent = make_agent(td3_bc, random_arrays(), n_critics=4, discount=0.5)
    agent.target_critics.stack.output.weight.zero_()
    agent.target_critics.stack.output.bias.copy_(torch.tensor([[9.0], [8.0], [7.0], [6.0]]))
    batch = agent.batch(torch.arange(200))
    assert 0 < batch.terminals.sum() < 200
    expected = torch.where(batch.terminals == 1, batch.rewards, batch.rewards + 3)
    torch.testing.assert_close(agent.bellman_target(batch, torch.randn(200, 2)), expected)


def test_critic_loss_is_that_of_training_on_each_resample():
    agent = make_agent(td3_bc, random_arrays(), n_critics=3, bootstrap=True)
    agent.bootstrap.redraw_if_due(1)
    batch, target = agent.batch(torch.arange(200)), torch.randn(200)
    errors = (agent.critics(batch.states, batch.actions) - target).square()
    expected = sum(
        errors[i].repeat_interleave(agent.bootstrap.counts[i].long()).mean() for i in range(3)
    )
    torch.testing.assert_close(
        agent.critic_loss(dict(agent.critics.named_parameters()), batch, target)[0], expected
    )


@pytest.mark.parametrize("script", [td3_bc, cure_td3_bc])
def test_actor_and_targets_move_only_every_policy_freq_updates(runner, monkeypatch):
    calls, update = [], runner.script.Agent.update

    def spy(self, *draws, **options):
        networks = getattr(self.actor, "clone", self.actor), self.target_critics.stack
        before = [network.output.bias.clone() for network in networks]
        metrics = update(self, *draws, **options)
        after = [network.output.bias for network in networks]
        calls.append([not torch.equal(old, new) for old, new in zip(before, after, strict=True)])
        return metrics

    monkeypatch.setattr(runner.script.Agent, "update", spy)
    runner.train(policy_freq=3, max_timesteps=9)
    assert calls[-6:] == [[False, False], [False, False], [True, True]] * 2


@pytest.mark.parametrize("script", [td3_bc, cure_td3_bc])
def test_reward_transforms(runner, arrays):
    data, transform = runner.load(arrays), runner.script.training_rewards
    episodes = np.split(
        arrays["rewards"], np.flatnonzero(arrays["terminals"] | arrays["timeouts"])[:-1] + 1
    )
    spread = np.ptp([episode.sum() for episode in episodes])
    np.testing.assert_array_equal(transform(runner.config(), data), arrays["rewards"])
    scaled = transform(runner.config(normalize_reward=True), data)
    np.testing.assert_allclose(scaled, arrays["rewards"] * 1000 / spread, rtol=1e-5)
    shifted = transform(runner.config(normalize_reward=True, env="antmaze-umaze-v2"), data)
    np.testing.assert_array_equal(shifted, arrays["rewards"] - 1)
