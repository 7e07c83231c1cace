"""What MOPO's and MOBA's rollouts store, on models whose predictions are set by hand."""

import gc
import itertools
import math
import os
import signal

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import (
    assert_same_run,
    fix_output,
    fixed_model,
    having,
    metrics,
    model_based,
    no_export,
    paper_agent,
    random_arrays,
    roll_out,
)
from interruptions import Killed, before_call, before_update, exit_code, kill

import offline_tasks  # noqa: F401

pytestmark = [model_based, no_export]


def at_the_origin(script, **settings):
    """An agent whose rollouts all start from 0."""
    arrays = random_arrays()
    arrays["rewards"][:2] = -50, 50  # so that MOBA clips none of the rewards below
    agent = paper_agent(script, arrays, **having(script, penalty="fixed") | settings)
    agent.data.observations.zero_()
    return agent


def transitions(batch):
    """States, next states, rewards and terminals, with a row for each stored step."""
    if not hasattr(batch, "valid"):
        return batch.states, batch.next_states, batch.rewards, batch.terminals.bool()
    columns = batch.states[:, :-1], batch.states[:, 1:], batch.rewards, batch.terminals.bool()
    return [column[batch.valid.bool()] for column in columns]


def test_the_penalty_is_the_largest_norm_of_any_members_deviations(script):
    agent = at_the_origin(script, n_elites=1, penalty_coef=0.5)
    fixed_model(agent, means=[3, 0, 0], variances=[1e-12, 1, 4])  # the widest member is no elite
    batch, metrics = roll_out(script, agent)
    assert transitions(batch)[2].tolist() == pytest.approx(
        [3 - 0.5 * 2 * math.sqrt(6)] * 24, abs=1e-4
    )
    assert metrics["rollout_u"].item() == pytest.approx(2 * math.sqrt(6))
    assert metrics["rollout_penalty"].item() == pytest.approx(math.sqrt(6))


@pytest.mark.parametrize("falls", [True, False])
def test_u_is_in_units_of_its_mean_on_the_data_and_never_pays_for_a_fall(script, falls):
    arrays = random_arrays() | {"terminals": (np.arange(200) % 50 == 49) & falls}
    arrays["rewards"] = np.float32([1, -1] * 100)
    for reward, coefficient, plain, limited in (1, 0.1, 0.8, 0.9), (1, 5, -9, 0), (-1, 5, -11, -1):
        settings = having(script, penalty="fixed", penalty_coef=coefficient)
        agent = paper_agent(script, arrays, normalize=True, n_elites=1, **settings)
        rollouts = script.Rollouts(agent, torch.tensor([[-np.inf] * 5, [np.inf] * 5]))
        fixed_model(agent, means=[reward] * 3, variances=[1e-12, 0.01, 0.01])
        rollouts.measure_u()
        fixed_model(agent, means=[reward] * 3, variances=[1e-12, 0.01, 0.04])  # twice the data's u
        batch = rollouts.generate(lambda own=rollouts: own.step(*own.draw()))[0]
        expected = limited if falls else plain
        assert transitions(batch)[2].tolist() == pytest.approx([expected] * 24, abs=1e-3)


def test_a_step_is_a_draw_from_the_elites_gaussian(script):
    agent = at_the_origin(script, n_elites=1, rollout_batch_size=1000, penalty_coef=0)
    fixed_model(agent, means=[3, 0, 0], variances=[0.25, 1, 1])
    states, next_states, rewards, _ = transitions(roll_out(script, agent)[0])
    draws = torch.cat([next_states - states, rewards[:, None]], dim=1)
    np.testing.assert_allclose(draws.mean(0), 3, atol=0.04)
    np.testing.assert_allclose(draws.T.cov(), 0.25 * np.eye(6), atol=0.03)


def test_moba_keeps_its_elite_and_mopo_draws_afresh(script):
    agent = at_the_origin(script, n_elites=2, rollout_batch_size=400, rollout_length=4)
    fixed_model(agent, means=[1, 2, 7])
    states, next_states, _, _ = transitions(roll_out(script, agent)[0])
    moves = (next_states - states)[:, 0].round().view(400, 4)
    assert moves.unique().tolist() == [1, 2]
    assert moves.mean().item() == pytest.approx(1.5, abs=0.08)
    unchanged = (moves == moves[:, :1]).all(1).float().mean().item()
    assert unchanged == (1 if script.ALGORITHM == "moba" else pytest.approx(1 / 8, abs=0.05))


@pytest.mark.parametrize(
    ("edge", "steps", "falls"), [(0.5, 1, True), (2.5, 3, True), (4.5, 5, True), (9, 5, False)]
)
def test_nothing_is_stored_after_a_terminal_and_the_horizon_is_none(script, edge, steps, falls):
    agent = at_the_origin(script, rollout_length=5)
    fixed_model(agent, means=[1, 1, 1])
    batch, metrics = roll_out(script, agent, high=edge)
    _, next_states, _, terminals = transitions(batch)
    assert next_states[:, 0].round().tolist() == list(range(1, steps + 1)) * 8
    assert terminals.tolist() == ([False] * (steps - 1) + [falls]) * 8
    assert metrics["rollout_steps"] == steps


def test_rollouts_that_end_at_different_steps(script):
    agent = at_the_origin(script, rollout_length=9, rollout_batch_size=50, n_elites=2)
    fixed_model(agent, means=[1, 3, 0])
    states, next_states, _, terminals = transitions(roll_out(script, agent, high=5.5)[0])
    assert (states < 5.5).all()
    assert torch.equal(terminals, next_states[:, 0] > 5.5)
    assert terminals.sum() == 50


def test_a_learned_end_comes_as_often_as_the_model_expects(script):
    agent = at_the_origin(script, healthy_low=[], rollout_batch_size=2000, rollout_length=1)
    fixed_model(agent, means=[1, 1, 1])
    fix_output(agent.model.ending, [math.log(0.2 / 0.8)])
    assert transitions(roll_out(script, agent)[0])[3].float().mean() == pytest.approx(0.2, abs=0.03)


def test_a_prediction_that_is_not_finite_is_dropped(script):
    agent = at_the_origin(script, n_elites=2, rollout_batch_size=40)
    fixed_model(agent, means=[1, 1, 1])
    predict = agent.model.forward

    def overflowing(states, actions):
        mean, log_variance = predict(states, actions)
        return mean.where(
            (states[:, :1] < 0.5) | (torch.arange(40)[:, None] < 10), math.inf
        ), log_variance

    agent.model.forward = overflowing
    batch, metrics = roll_out(script, agent)
    assert len(transitions(batch)[0]) == 10 * 3 + 30
    assert all(tensor.isfinite().all() for tensor in (*batch, *metrics.values()))


def test_the_model_sees_the_datas_units_and_the_buffer_the_agents(runner, arrays):
    agent = runner.script.Agent(
        runner.config(normalize=True, rollout_length=1), runner.load(arrays)
    )
    seen = []
    agent.model.register_forward_hook(
        lambda model, inputs, outputs: seen.extend(x.clone() for x in inputs)
    )
    batch = roll_out(runner.script, agent)[0]
    actions = batch.actions if batch.actions.ndim == 2 else batch.actions[:, 1]
    assert torch.isin(seen[0], agent.data.observations).all()
    torch.testing.assert_close(transitions(batch)[0], agent.state_scaler(seen[0]))
    torch.testing.assert_close(seen[1], torch.tensor([2, -1]) + 2 * actions)


def test_the_buffer_gives_the_newest_epochs_evenly(script):
    # 8 entries an epoch, for 2 epochs.
    agent = paper_agent(script, random_arrays(), rollout_length=1)
    for epoch in 1, 2, 3:
        batch = agent.batch(torch.arange(8))
        agent.buffer.add(batch._replace(rewards=torch.full_like(batch.rewards, epoch)))
    drawn = agent.buffer(agent.buffer.draw(4000)).rewards
    assert drawn.unique().tolist() == [2, 3]
    assert drawn.mean().item() == pytest.approx(2.5, abs=0.03)


def test_the_papers_batch_has_12_real_entries_and_244_from_the_model(script):
    agent = paper_agent(script, random_arrays(), batch_size=256, real_ratio=0.05)
    agent.data.rewards.fill_(99)  # after the buffer was filled
    rewards = agent.draw()[0].rewards.view(256, -1)[:, 0]
    assert int((rewards == 99).sum()) == 12


def test_the_configs_bounds_win_over_the_tasks(script):
    arrays = {
        key: np.zeros((9, 11), np.float32)
        for key in ("observations", "actions", "next_observations")
    }
    arrays["observations"][:, 0] = 1.25
    data = paper_agent(script, random_arrays(9) | arrays).data
    data.task = gym.make("hopper-medium-v2").unwrapped
    low, high = script.healthy_bounds(script.Config(), data)
    assert [low[0], low[1], high[1]] == pytest.approx([0.7, -0.2, 0.2])
    low, high = script.healthy_bounds(script.Config(healthy_low=[-3] * 11), data)
    assert (low.tolist(), high.tolist()) == ([-3] * 11, [math.inf] * 11)


def test_bounds_from_a_config_file(runner, tmp_path):
    (tmp_path / "mine.yaml").write_text(
        "env: Drift-v0\nhealthy_low: [-1, -.inf, -1e2]\nhealthy_high:\n- 1\n- .inf\n"
    )
    config = runner.script.parse_config(["--config", str(tmp_path / "mine.yaml")])
    assert (config.healthy_low, config.healthy_high) == ([-1, -math.inf, -100], [1, math.inf])


@pytest.mark.parametrize("method", ["reset", "step"])
@pytest.mark.parametrize("call", [1, 2])
def test_a_kill_among_the_rollouts_and_then_a_signal(runner, tmp_path, method, call):
    whole, rollouts = runner.train(checkpoints_path=tmp_path / "whole"), runner.script.Rollouts
    with before_call(rollouts, method, call, kill), pytest.raises(Killed):
        runner.train(checkpoint_seconds=0)
    with before_update(runner, 11, lambda agent: os.kill(os.getpid(), signal.SIGTERM)):
        assert exit_code(runner) == 128 + signal.SIGTERM
    runner.train()
    assert_same_run(runner.folders()[0], whole)


def test_the_actors_rate_follows_a_cosine_over_each_runs_own_updates(runner, monkeypatch):
    rates, update = [], runner.script.Agent.update
    monkeypatch.setattr(
        runner.script.Agent,
        "update",
        lambda agent, *x: rates.append(agent.actor_adam.lr.item()) or update(agent, *x),
    )
    first = runner.train(max_timesteps=4, policy_lr=0.01)
    runner.train(max_timesteps=4, policy_lr=0.01, load_model=first)
    assert rates == pytest.approx([0.01, 0.0085355, 0.005, 0.0014645] * 2, rel=1e-4)


def test_the_overall_rate_counts_the_rollouts(runner, monkeypatch):
    clock, generate = itertools.count(), runner.script.Rollouts.generate
    monkeypatch.setattr(runner.script.time, "monotonic", lambda: next(clock))

    def slowly(*arguments):
        list(itertools.islice(clock, 1000))
        return generate(*arguments)

    monkeypatch.setattr(runner.script.Rollouts, "generate", slowly)
    schedule = {"max_timesteps": 6, "eval_freq": 6, "log_freq": 3, "checkpoint_seconds": "inf"}
    line = metrics(runner.train(env="", **schedule))[-1]
    assert line["overall_steps_per_second"] < 3 / 1000 < 0.1 < line["steps_per_second"]


def test_no_tensor_piles_up_over_a_rollouts_steps(script):
    """Each would pin the heap between the model's large activations, so that memory grew with every
    step."""
    agent, living = paper_agent(script, random_arrays(), rollout_length=7), []
    rollouts = script.Rollouts(agent, torch.tensor([[-np.inf] * 5, [np.inf] * 5]))

    def step():
        gc.collect()
        living.append(sum(type(thing) is torch.Tensor for thing in gc.get_objects()))
        return rollouts.step(*rollouts.draw())

    rollouts.generate(step)
    assert living[2:] == [living[1]] * 5
