"""The leashed defaults: the clone, the leash, the episodes' weights and the longer targets."""

import math

import cure_cql
import cure_td3_bc
import numpy as np
import pytest
import torch
from helpers import (
    checkpoint,
    fix_output,
    make_agent,
    metrics,
    model_based,
    no_export,
    params,
    random_arrays,
    sequences,
    write_hdf5,
)
from torch.func import grad

pytestmark = no_export


def test_the_loss_by_hand():
    arrays = random_arrays(2) | {"actions": np.float32([[0.5, -0.5], [1, 0]])}
    agent = make_agent(cure_td3_bc, arrays)
    fix_output(agent.actor.clone, [0.0, 0.0])
    fix_output(agent.actor.offset, [2 * math.atanh(0.5), 0.0])
    fix_output(agent.critics.stack, [5.0, 3.0, 1.0, 2.0, 4.0])
    agent.actor.variance.fill_(0.25)
    agent.log_lambda.fill_(math.log(3))
    batch = agent.batch(torch.arange(2))._replace(weights=torch.tensor([3.0, 1.0]))
    loss, logged = agent.leashed_loss(params(agent.actor), batch)
    # The action is (0.5, 0), one sd from the clone's. u is the same in both states: alpha is 2.5.
    assert (float(logged["distance"]), float(logged["actor_loss"])) == pytest.approx((1, -1 + 7.5))
    assert logged["errors"].tolist() == pytest.approx([(1.5 * 0.25 + 0.5) / 2, 1.5 * 0.25 / 2])
    assert float(loss - logged["actor_loss"]) == pytest.approx(float(logged["errors"].mean()))
    assert float(logged["shift_percent"]) == pytest.approx(100 * math.sqrt(0.25 / 2) / 2)


def test_alpha_is_in_proportion_to_u_within_its_bounds_or_else_constant():
    u = torch.tensor([0.0, 1, 2, 5])
    agent = make_agent(cure_td3_bc, random_arrays(), max_alpha=6)
    assert agent.alpha_at(None, u).tolist() == pytest.approx([0.1, 1.25, 2.5, 6])
    agent = make_agent(cure_td3_bc, random_arrays(), cure_constant_alpha=2)
    assert agent.alpha_at(None, u).tolist() == [2] * 4


def test_q_moves_the_offset_and_never_the_clone():
    agent = make_agent(cure_td3_bc, random_arrays())
    batch, gradient = agent.batch(torch.arange(32)), grad(agent.leashed_loss, has_aux=True)
    before = gradient(params(agent.actor), batch)[0]
    agent.critics.stack.output.weight.neg_()
    after = gradient(params(agent.actor), batch)[0]
    changed = {name.split(".")[0] for name in before if not torch.equal(before[name], after[name])}
    assert changed == {"offset"}
    assert not before["variance"].any()


@pytest.mark.parametrize(("actions", "length"), [(1, 0.5), (3, 0.5), (12, 0.25)])
def test_the_policy_ends_at_its_leash_and_the_clone_finds_the_datas_noise(actions, length):
    """The critics are made to want every action as high as it goes."""
    noise = np.random.default_rng(0).normal(0, 0.1, (2000, actions)).astype(np.float32)
    agent = make_agent(cure_td3_bc, random_arrays(2000) | {"actions": noise}, leash=0.5)
    agent.critics.forward = lambda states, actions: actions.sum(1) + torch.arange(5.0)[:, None]
    for _ in range(1500):
        agent.update_on_leash(agent.batch(torch.randint(2000, (128,))))
    actions, clone = agent.actor(agent.state_scaler(agent.data.observations), True)
    assert agent.actor.variance.sqrt().tolist() == pytest.approx([0.1] * len(noise.T), rel=0.1)
    assert float(((actions - clone) / 0.1).norm(dim=1).mean()) == pytest.approx(length, rel=0.2)
    assert (actions > clone).float().mean() > 0.99


def test_the_worse_half_of_the_rows_is_told_by_its_episodes_returns():
    arrays = random_arrays(8) | {"terminals": np.zeros(8, bool), "timeouts": np.arange(8) % 2 == 1}

    def weights(*rewards):
        agent = make_agent(cure_td3_bc, arrays | {"rewards": np.float32(rewards)})
        return agent.weights.tolist()

    assert weights(9, 0, 1, 1, -9, 5, 0, 5) == pytest.approx([1, 1, 1, 1, 0.03, 0.03, 1, 1])
    assert weights(0, 0, 0, 0, 0, 0, 0, 1) == [1] * 8  # stitching needs the episodes that failed


@pytest.mark.parametrize("explained", [1, 0])
def test_a_target_follows_the_data_to_its_episodes_end_if_the_clone_explains_it(explained):
    arrays = sequences()
    arrays["next_observations"][50] += 1  # a jump that nothing marks
    agent = make_agent(cure_td3_bc, arrays, n_step=4, discount=0.5)
    agent.actor.variance.fill_(1 - explained)
    fix_output(agent.target_critics.stack, [1.0, 2.0, 3.0, 4.0, 10.0])
    batch = agent.look_ahead(torch.arange(200))
    stops = arrays["terminals"] | arrays["timeouts"] | (np.arange(200) == 50)
    for row, target in enumerate(agent.bellman_target(batch, torch.zeros(200, 2))):
        last = min(row + 3 * explained, row + stops[row:].argmax())
        discounts = 0.5 ** np.arange(last - row + 2)
        earned = arrays["rewards"][row : last + 1] @ discounts[:-1] / agent.reward_unit
        later = 0 if arrays["terminals"][last] else (4 - math.sqrt(12.5) / 2) * discounts[-1]
        assert float(target) == pytest.approx(float(earned + later), abs=1e-5)
        expected = agent.state_scaler(agent.data.next_observations[last])
        assert torch.equal(batch.next_states[row], expected)


@pytest.mark.parametrize("script", ["cure_td3_bc", "cure_cql"], indirect=True)
@pytest.mark.parametrize(
    ("reward", "falls", "is_clone"), [(0, True, True), (2, False, True), (2, True, False)]
)
def test_equal_rewards_give_the_clone_unless_staying_alive_pays(
    runner, arrays, capsys, reward, falls, is_clone
):
    changes = {"rewards": 0 * arrays["rewards"] + reward, "terminals": arrays["terminals"] & falls}
    folder = runner.train(dataset=write_hdf5(runner.dataset, arrays | changes))
    assert ("the policy is the clone" in capsys.readouterr().err) == is_clone
    assert (metrics(folder)[-1]["distance"] == 0) == is_clone
    assert checkpoint(folder)["agent"]["mean_actor.offset.output.weight"].any() != is_clone


def test_cure_cql_has_a_light_penalty_that_follows_u(monkeypatch):
    agent, seen = make_agent(cure_cql, random_arrays(), max_alpha=12), []
    batch, noise = agent.draw()
    u = agent.critics(batch.states, agent.actor(batch.states)[0].tanh()).std(0)
    loss = agent.critic_loss
    monkeypatch.setattr(agent, "critic_loss", lambda *x: seen.append(x[-1]) or loss(*x))
    agent.update(batch, noise, move_targets=True)
    torch.testing.assert_close(seen[0], (0.1 * u / u.mean()).clamp(0.001, 0.12))
    assert seen[0].max() == pytest.approx(0.12) != seen[0].min()


def test_cure_cqls_policy_ends_at_its_leash():
    noise = np.random.default_rng(0).normal(0, 0.1, (2000, 3)).astype(np.float32)
    agent = make_agent(cure_cql, random_arrays(2000) | {"actions": noise}, leash=0.5)
    agent.critics.forward = lambda states, actions: actions.sum(1) + torch.arange(5.0)[:, None]
    for _ in range(1500):
        agent.update_on_leash(agent.batch(torch.randint(2000, (128,))))
    actions, clone = agent.actor(agent.state_scaler(agent.data.observations), True)
    shift = actions.tanh() - clone.tanh()
    assert shift.mean(0).tolist() == pytest.approx([0.05 / math.sqrt(3)] * 3, rel=0.2)


@model_based
@pytest.mark.slow
def test_a_model_based_policy_ends_at_its_leash_about_the_better_episodes(script):
    """The critics are made to want the action as high as it goes."""
    is_good = np.arange(2000) // 20 % 5 < 3
    actions = np.random.default_rng(0).normal(np.where(is_good, -0.5, 0.5), 0.1)[:, None]
    arrays = {"actions": np.float32(actions), "rewards": np.float32(is_good)}
    arrays |= {"terminals": np.zeros(2000, bool), "timeouts": np.arange(2000) % 20 == 19}
    settings = {"leash": 1, "poor_episode_weight": 1e-4, "batch_size": 64, "normalize": True}
    agent = make_agent(script, random_arrays(2000) | arrays, **settings)
    critics = getattr(agent.critics, "head", agent.critics)
    critics.forward = lambda *inputs: 10 * inputs[-1].sum(-1)[None]
    for _ in range(2000):
        agent.update(*agent.draw())
    memory = [torch.zeros(2000, size) for size in [agent.policy().memory_size] if size]
    found = agent.policy()(agent.data.observations, *memory)
    assert float((found[0] if memory else found).mean()) == pytest.approx(-0.4, abs=0.04)
