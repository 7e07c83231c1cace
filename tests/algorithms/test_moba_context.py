"""MOBA's recurrent context: its windows, its hidden states, and what the policy gains from it."""

import copy
import io

import collect
import moba
import numpy as np
import pytest
import torch
from helpers import (
    fixed_model,
    flags,
    make_agent,
    paper_agent,
    params,
    random_arrays,
    result,
    roll_out,
    sequences,
    tiny,
    write_hdf5,
)
from torch.func import grad


@pytest.fixture
def agent():
    agent = paper_agent(moba, sequences(), window_length=4, normalize=True)
    agent.history.refresh_if_due(agent, 1)
    return agent


def episodes(agent):
    return torch.arange(200).tensor_split(agent.data.ends.nonzero()[:-1, 0] + 1)


def test_the_gru_is_torchs():
    gru, reference = moba.GRU(7, 6), torch.nn.GRU(7, 6, batch_first=True)
    reference.load_state_dict({f"{key}_l0": value for key, value in gru.state_dict().items()})
    hidden, inputs = torch.randn(3, 6), torch.randn(3, 9, 7)
    torch.testing.assert_close(
        gru.unroll(hidden, inputs[..., :5], inputs[..., 5:]), reference(inputs, hidden[None])[0]
    )


def test_a_rows_hidden_states_come_from_its_own_episode_alone(agent):
    for rows in episodes(agent):
        states = agent.state_scaler(agent.data.observations[rows])
        actions = agent.data.actions[rows]
        for which, gru in enumerate([agent.actor.gru, agent.critics.gru]):
            hidden, previous = torch.zeros(6), torch.zeros(2)
            for row, state, action in zip(rows, states, actions, strict=True):
                torch.testing.assert_close(agent.history.hidden[row, which], hidden)
                hidden, previous = gru(torch.cat([state, previous]), hidden), action


def test_large_data_keeps_the_hidden_states_of_evenly_spaced_rows(agent, monkeypatch):
    monkeypatch.setattr(moba.History, "MAX_ROWS", 70)
    thin = paper_agent(moba, sequences(), window_length=4, normalize=True)
    thin.history.refresh_if_due(thin, 1)
    rows = thin.history.draw(2000).unique()
    assert (len(thin.history.hidden), rows.tolist()) == (67, list(range(0, 200, 3)))
    torch.testing.assert_close(thin.batch(rows), agent.batch(rows))


def test_no_window_crosses_an_episodes_end(agent):
    assert agent.data.terminals.any() and (agent.data.ends & ~agent.data.terminals).any()
    for rows in episodes(agent):
        batch = agent.batch(rows)
        assert batch.valid.tolist() == [
            [float(row + i <= rows[-1]) for i in range(4)] for row in rows
        ]
        assert not batch.actions[0, 0].any()
        torch.testing.assert_close(batch.actions[1:, 0], agent.data.actions[rows[:-1]])
        torch.testing.assert_close(
            batch.states[-1, 1], agent.state_scaler(agent.data.next_observations[rows[-1]])
        )


def test_shuffled_rows_have_no_history(tmp_path, capsys):
    arrays = random_arrays() | {"terminals": np.zeros(200, bool), "timeouts": np.zeros(200, bool)}
    agent = paper_agent(moba, arrays)
    agent.history.refresh_if_due(agent, 1)
    assert not agent.history.hidden.any()
    assert agent.batch(torch.arange(200)).valid.sum(1).unique().tolist() == [1]
    settings = {"dataset": write_hdf5(tmp_path / "rows.hdf5", arrays), "checkpoints_path": tmp_path}
    moba.main(flags(tiny(moba) | settings | {"model_cache": tmp_path, "max_timesteps": 1}))
    assert "the data has little history" in capsys.readouterr().err


def test_by_default_no_history_counts_and_every_row_is_drawn(monkeypatch):
    monkeypatch.setattr(moba.History, "MAX_ROWS", 70)
    agent = make_agent(moba, sequences(), gru_dim=moba.Config.gru_dim)
    assert agent.history.draw(5000).unique().tolist() == list(range(200))
    batch, noise = agent.batch(torch.arange(200)), torch.randn(2, 200, 1, 2)
    other = copy.deepcopy(batch)
    other.hidden.normal_(), other.actions[:, 0].normal_()
    expected = losses_and_gradients(agent, batch, noise)
    torch.testing.assert_close(losses_and_gradients(agent, other, noise), expected, rtol=0, atol=0)
    policy, states = agent.policy(), torch.randn(3, 5)
    torch.testing.assert_close(policy(states, torch.ones(3, 2)), policy(states, torch.zeros(3, 2)))


def test_hidden_states_are_refreshed_on_time(agent):
    changed = []
    for step in range(1, 15):  # every 2 epochs of 3 updates
        before = agent.history.hidden.clone()
        agent.history.refresh_if_due(agent, step)
        changed += [] if torch.equal(before, agent.history.hidden) else [step]
        agent.update(*agent.draw())
    assert changed == [7, 13]
    assert "history.hidden" not in agent.state_dict()


def test_a_rollout_carries_on_from_its_start_rows_history():
    agent = paper_agent(moba, sequences(), rollout_length=6, rollout_batch_size=20)
    agent.history.refresh_if_due(agent, 1)
    fixed_model(agent, means=[1, 2, 3])
    # 3 windows each.
    batch = moba.Batch(*(column.unflatten(0, (20, 3)) for column in roll_out(moba, agent)[0]))
    rows = (batch.states[:, 0, 0, None] == agent.data.observations).all(-1).nonzero()[:, 1]
    start = agent.batch(rows)
    assert torch.equal(batch.hidden[:, 0], start.hidden) and torch.equal(
        batch.actions[:, 0, 0], start.actions[:, 0]
    )
    assert torch.equal(batch.states[:, 1:, 0], batch.states[:, :-1, -1])
    assert torch.equal(batch.actions[:, 1:, 0], batch.actions[:, :-1, -1])
    states, actions = batch.states[:, :, :-1].flatten(1, 2), batch.actions[:, :, :-1].flatten(1, 2)
    for which, gru in enumerate([agent.actor.gru, agent.critics.gru]):
        whole = gru.unroll(start.hidden[:, which], states, actions)
        torch.testing.assert_close(batch.hidden[:, 1:, which], whole[:, [1, 3]])


def losses_and_gradients(agent, batch, noise):
    hidden = agent.critics.gru.unroll(batch.hidden[:, 1], batch.states, batch.actions)
    target = agent.bellman_target(batch, hidden, noise[0], 0.3)
    return (
        grad(agent.critic_loss, has_aux=True)(params(agent.critics), batch, target),
        grad(agent.actor_loss, has_aux=True)(params(agent.actor), batch, hidden, noise[1], 0.3),
    )


def test_padding_changes_no_loss_or_gradient(agent):
    batch, noise = agent.batch(torch.arange(200)), torch.randn(2, 200, 4, 2)
    junk, padding = copy.deepcopy(batch), batch.valid == 0
    assert padding.any()
    for column in junk.states[:, 1:], junk.actions[:, 1:], junk.rewards, junk.terminals:
        column[padding] = 50 * torch.randn_like(column[padding])
    expected = losses_and_gradients(agent, batch, noise)
    torch.testing.assert_close(losses_and_gradients(agent, junk, noise), expected, rtol=0, atol=0)


@pytest.mark.parametrize(("still", "moving"), [("actor", "critics"), ("critics", "actor")])
def test_each_gru_learns_from_its_own_loss_alone(agent, still, moving):
    before = copy.deepcopy(agent)
    (agent.actor_adam if still == "actor" else agent.critic_adam).lr.zero_()
    agent.update(*agent.draw())
    for name, changes in (still, False), (moving, True):
        pairs = zip(
            getattr(agent, name).gru.parameters(),
            getattr(before, name).gru.parameters(),
            strict=True,
        )
        assert [not torch.equal(*pair) for pair in pairs] == [changes] * 4


def test_in_bf16_the_gru_rounds_its_product_but_not_its_state():
    torch.manual_seed(0)
    gru = moba.GRU(7, 32)
    inputs = (torch.zeros(4, 32), torch.randn(4, 1000, 5), torch.randn(4, 1000, 2))
    exact = gru.unroll(*inputs)
    moba.set_precision(gru, "bf16")
    rounded = gru.unroll(*inputs)
    assert 0 < (rounded - exact).abs().max() < 0.005  # over a whole episode
    assert (rounded != rounded.bfloat16()).float().mean() > 0.99


def test_the_stepwise_windowed_and_exported_policies_agree(agent):
    for weights in agent.actor.parameters():
        weights.mul_(3)
    policy, observations = agent.policy(), torch.randn(3, 8, 5)
    exported = torch.export.load(io.BytesIO(moba.export(policy, 5, ""))).module()
    played = []
    for act in policy, exported:
        memory, actions = torch.zeros(3, policy.memory_size), [torch.zeros(3, 2)]
        for step in observations.unbind(1):
            action, memory = act(step, memory)
            actions.append(action)
        played.append(torch.stack(actions, dim=1))
    windowed = agent.actor(torch.zeros(3, 6), agent.state_scaler(observations), played[0][:, :-1])[
        0
    ].tanh()
    torch.testing.assert_close(played[1], played[0])
    torch.testing.assert_close(windowed, played[0][:, 1:])
    assert (policy(observations[:, -1], torch.zeros(3, 8))[0] - played[0][:, -1]).abs().max() > 0.01


@pytest.mark.slow
def test_memory_pays_where_only_history_tells_the_dynamics(tmp_path, monkeypatch):
    """Each episode of the data has one of two hidden wirings, and so does each rollout: one elite
    stands for each."""

    def wirings(model, states, actions):
        moves = torch.tensor([0.5, -0.5]).view(2, 1, 1) * actions
        mean = torch.cat([moves, -(states + moves).abs()], dim=-1)
        return mean, torch.full_like(mean, -10)

    monkeypatch.setattr(moba.Dynamics, "forward", wirings)
    monkeypatch.setattr(moba, "fit_model", lambda run: None)
    task, dataset = ["--env", "HiddenWiring-v0"], str(tmp_path / "random.hdf5")
    collect.main([*task, "--steps", "3000", "--output", dataset])
    settings = {
        "dataset": dataset,
        "checkpoints_path": tmp_path / "runs",
        "max_timesteps": 3000,
        "eval_freq": 3000,
    }
    settings |= {
        "n_models": 2,
        "n_elites": 2,
        "rollout_freq": 100,
        "rollout_batch_size": 200,
        "rollout_length": 10,
    }
    settings |= {
        "hidden_dim": 64,
        "gru_dim": 32,
        "batch_size": 64,
        "window_length": 5,
        "history_refresh_epochs": 1,
    }
    settings |= {
        "discount": 0.8,
        "tau": 0.05,
        "policy_lr": 3e-3,
        "qf_lr": 3e-3,
        "temperature_lr": 3e-3,
    }
    torch.compiler.reset()
    moba.main([*task, *flags(settings)])
    (folder,) = (tmp_path / "runs").iterdir()
    exported = torch.export.load(folder / "policy.pt2").module()

    def mean_return(kept):
        def policy(observations, memory):
            return exported(observations, kept * memory)

        policy.memory_size, config = 33, moba.Config(env="HiddenWiring-v0", n_episodes=200)
        return moba.evaluate(policy, config)["eval_return"]

    returns = {
        "memory": mean_return(1),
        "cleared": mean_return(0),
        "data": result(folder)["dataset_return"],
    }
    print(returns)
    assert returns["memory"] > max(returns["cleared"], returns["data"]) / 2  # returns are negative


def test_one_long_episode_takes_no_more_steps_of_the_grus_than_short_ones(monkeypatch):
    arrays = random_arrays(5500) | {"terminals": np.arange(5500) == 9}
    arrays["next_observations"] = np.roll(arrays["observations"], -1, 0)
    arrays["timeouts"] = np.arange(5500) == 5499
    agent, rows, advance = paper_agent(moba, arrays), [], moba.advance
    monkeypatch.setattr(moba, "advance", lambda *x: rows.append(len(x[1])) or advance(*x))
    agent.history.refresh_if_due(agent, 1)
    assert (len(rows), sum(rows)) == (1000, 5500)
    assert (~agent.history.hidden.flatten(1).any(1)).nonzero()[:3, 0].tolist() == [0, 10, 1010]
