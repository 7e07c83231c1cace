"""MOBA's adaptive penalty, its ablations, and the guards on its long rollouts."""

import math
from types import SimpleNamespace

import moba
import numpy as np
import pytest
import torch
from helpers import fix_output, fixed_model, paper_agent, roll_out, sequences, tiny
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

MEANS, VARIANCES = torch.tensor([0.5, -0.5]).view(2, 1, 1).expand(2, 1, 6), torch.ones(2, 1, 6)


def terms(log_std=0.0, mean=MEANS, **settings):
    found = moba.adaptive_weight(
        moba.Config(**settings), torch.full((1, 3), log_std), mean, VARIANCES
    )
    return {key: value.item() for key, value in found.items()}


def test_epsilon_runs_from_1_to_0_with_the_entropy():
    assert [terms(log_std)["epsilon"] for log_std in (-5.0, 0.0, 2.0)] == pytest.approx(
        [1, 2 / 7, 0]
    )


def test_omega_is_rho_up_to_1():
    assert (terms()["rho"], terms()["omega"]) == pytest.approx((0.25, 0.25))
    assert (terms(mean=6 * MEANS)["rho"], terms(mean=6 * MEANS)["omega"]) == pytest.approx((9, 1))


@pytest.mark.parametrize(
    ("settings", "weight"),
    [
        ({}, 13 / 14),
        ({"penalty": "coverage"}, 11 / 14),
        ({"penalty": "fixed"}, 1),
        ({"fix_epsilon": True}, 3 / 4),
        ({"fix_omega": True}, 5 / 7),
        ({"fix_omega": True, "penalty": "coverage"}, 5 / 7),
        ({"fix_epsilon": True, "fix_omega": True}, 0),
    ],
)
def test_lambda_and_the_stored_reward(settings, weight):
    assert terms(**settings)["lambda"] == pytest.approx(weight)
    agent = paper_agent(moba, sequences(), n_elites=2, penalty_coef=3, rollout_length=1, **settings)
    agent.data_reward_range = torch.tensor([-99.0, 99])
    # The third is no elite, so rho leaves it out.
    fixed_model(agent, means=[0.5, -0.5, 40], variances=[1, 1, 1])
    fix_output(agent.actor.head.mlp, [0.0] * 4)
    rollouts = moba.Rollouts(agent, torch.tensor([[-math.inf] * 5, [math.inf] * 5]))
    rollouts.reset()
    rewards = rollouts.step(*(0 * noise for noise in rollouts.draw()))["rewards"]
    torch.testing.assert_close(rewards, 0.5 - rollouts.elites - 3 * weight * math.sqrt(6))


def test_where_episodes_end_lambda_scales_the_penalty_beyond_the_datas_own():
    agent = paper_agent(moba, sequences(), n_elites=2, normalize=True)
    agent.data_reward_range = torch.tensor([-99.0, 99])
    agent.u_unit.fill_(math.sqrt(6) / 1.05)
    fixed_model(agent, means=[9.5, 8.5, 40], variances=[1, 1, 1])
    fix_output(agent.actor.head.mlp, [0.0] * 4)
    rollouts = moba.Rollouts(agent, torch.tensor([[-math.inf] * 5, [math.inf] * 5]))
    rollouts.reset()
    penalty = rollouts.step(*(0 * noise for noise in rollouts.draw()))["penalty"]
    assert penalty.tolist() == pytest.approx([13 / 14 * 0.05] * 8, abs=1e-5)


ANY = st.floats(width=32)


@given(
    arrays(np.float32, (4, 2), elements=ANY),
    arrays(np.float32, (2, 3, 4, 2), elements=ANY),
    st.sampled_from(["paper", "coverage", "fixed"]),
    st.booleans(),
    st.booleans(),
)
def test_lambda_stays_between_0_and_1(log_std, outputs, penalty, fix_epsilon, fix_omega):
    config = moba.Config(penalty=penalty, fix_epsilon=fix_epsilon, fix_omega=fix_omega)
    weight = moba.adaptive_weight(config, torch.tensor(log_std), *torch.tensor(outputs))["lambda"]
    assert ((weight >= 0) & (weight <= 1)).all()


def test_the_penaltys_context_changes_epsilon_and_no_action():
    seen = {}
    for context in "learned", "noisy", "random":
        agent = paper_agent(
            moba, sequences(), penalty_context=context, rollout_batch_size=2000, rollout_length=1
        )
        inputs = []
        agent.actor.head.mlp.register_forward_hook(
            lambda mlp, x, y, inputs=inputs: inputs.append(x[0])
        )
        seen[context] = *roll_out(moba, agent), inputs[-1]
    learned, noisy, random = seen.values()
    for batch, metrics, _ in noisy, random:
        assert torch.equal(batch.actions, learned[0].actions) and torch.equal(
            batch.states, learned[0].states
        )
        assert metrics["rollout_epsilon"] != learned[1]["rollout_epsilon"]
    assert (noisy[2] - learned[2]).std().item() == pytest.approx(0.5, rel=0.03)
    np.testing.assert_allclose(
        np.quantile(random[2], [0, 0.25, 0.5, 0.75, 1]), [-1, -0.5, 0, 0.5, 1], atol=0.04
    )


def test_metrics_by_step_average_the_rollouts_that_got_there():
    data = sequences()
    data["observations"] /= 100
    agent = paper_agent(moba, data, n_elites=2, rollout_length=9, rollout_batch_size=30)
    fixed_model(agent, means=[1, 3, 0])
    fix_output(agent.actor.head.mlp, [0.0] * 4)
    metrics = roll_out(moba, agent, high=3.5)[1]
    assert metrics["epsilon_by_step"].tolist() == pytest.approx([2 / 7] * 4)
    assert metrics["omega_by_step"].tolist() == [1] * 4


def test_states_are_clipped_after_the_test_for_a_fall():
    data = sequences()
    data["observations"][:2, 1] = 0, 1000
    agent = paper_agent(moba, data, rollout_length=1, penalty="fixed", penalty_coef=2)
    fixed_model(agent, means=[5000] * 3, variances=[400] * 3)
    batch, _ = roll_out(moba, agent, high=2000)
    assert batch.terminals[:, 0].all()
    assert batch.states[0, 1].tolist() == pytest.approx([100, 1050, 100, 100, 100], rel=1e-3)


@pytest.mark.parametrize(("promise", "clipped"), [(5000, 3), (2.5, 2.5), (-5000, 0)])
def test_a_reward_is_clipped_before_its_penalty(promise, clipped):
    data = sequences() | {"rewards": np.linspace(1, 2, 200, dtype=np.float32)}
    agent = paper_agent(moba, data, rollout_length=1, penalty="fixed", penalty_coef=2, n_elites=1)
    fixed_model(agent, means=[promise] * 3, variances=[1e-12, 1, 1])  # so u is sqrt(6)
    rewards = roll_out(moba, agent)[1]["rollout_rewards"].item()
    assert rewards == pytest.approx(clipped - 2 * math.sqrt(6), abs=1e-4)


def test_a_bound_on_one_entry_leaves_the_clip_on_all():
    agent = paper_agent(moba, sequences(), rollout_length=1)
    fixed_model(agent, means=[500] * 3)
    assert (roll_out(moba, agent, high=[math.inf] * 4 + [1e4])[0].states[:, 1] == 100).all()


@pytest.mark.parametrize("normalize", [True, False])
def test_a_position_that_the_task_leaves_open_is_scaled_and_can_pass_the_data(normalize):
    arrays = sequences()
    arrays["observations"][:, 0] *= 100  # as NeoRL's x
    data = paper_agent(moba, arrays).data
    high = np.array([np.inf, 1e4, 1e4, 1e4, 1e4])
    data.task = SimpleNamespace(healthy_bounds=(-high, high))
    agent = moba.Agent(moba.Config(**tiny(moba) | {"normalize": normalize}), data)
    assert float(agent.state_scaler(data.observations)[:, 0].std()) == pytest.approx(1, abs=0.01)
    assert moba.Rollouts(agent, torch.tensor(np.float32([-high, high]))).ceiling[0] > 20_000


@pytest.mark.parametrize(("q", "target"), [(1e6, 3 / 0.01), (-1e6, 0)])
def test_targets_stay_within_what_the_rewards_can_add_up_to(q, target):
    data = sequences() | {"rewards": np.linspace(1, 2, 200, dtype=np.float32)}
    agent = paper_agent(moba, data, penalty_coef=0)
    fix_output(agent.target_critics.stack, [q, q])
    batch = agent.batch(torch.arange(200))
    found = agent.bellman_target(batch, torch.zeros(200, 3, 6), torch.zeros(200, 2, 2), 0)
    ended = batch.terminals.bool()
    assert found[~ended].unique().tolist() == pytest.approx([target])
    assert torch.equal(found[ended], batch.rewards[ended])
