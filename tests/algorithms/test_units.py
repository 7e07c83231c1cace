"""The units of the data make no difference to what a script learns."""

import numpy as np
import pytest
import torch
from helpers import (
    act,
    checkpoint,
    metrics,
    model_based,
    model_free,
    paper,
    quick_for_one,
    result,
    write_hdf5,
)

STATES = "observations", "next_observations"


def actions(runner, arrays, observations, **settings):
    folder = runner.train(dataset=write_hdf5(runner.dataset, arrays), policy_lr=0.01, **settings)
    return act(folder / "policy.pt2", torch.tensor(observations, dtype=torch.float32))


def test_a_column_in_small_units_keeps_its_weight(runner, arrays):
    for unit in 1e-5, 1e-9, 1e6:
        data = runner.load(arrays | {key: arrays[key] * [unit, 1, 1] for key in STATES})
        spreads = runner.script.Agent(runner.config(), data).state_scaler(data.observations).std(0)
        assert spreads.tolist() == pytest.approx([1, 1, 1], abs=0.1)


@model_based
def test_the_penalty_and_the_policy_are_the_same_in_any_units(runner, arrays):
    def train(scale, shift, reward_scale):
        changed = {key: arrays[key] * scale + shift for key in STATES}
        changed["rewards"] = arrays["rewards"] * reward_scale
        dataset = write_hdf5(runner.dataset, arrays | changed)
        folder = runner.train(dataset=dataset, env="", healthy_low="", healthy_high="")
        found = act(folder / "policy.pt2", torch.tensor(changed["observations"][:9]).float())
        return found, [metrics(folder)[-1][key] for key in ("rollout_penalty", "q_mean")]

    plain, far = train(1, 0, 1), train([5000, 1, 0.2], [101_325, 0, 0], 40)
    torch.testing.assert_close(far, plain, atol=0.02, rtol=0.02)


@pytest.mark.parametrize("normalize", [True, False])
@quick_for_one
def test_a_constant_column_has_no_effect_and_is_named(runner, arrays, capsys, normalize):
    for key in STATES:
        arrays[key][:, 1] = np.where(
            np.arange(len(arrays[key])) % 2, 3.5, np.nextafter(np.float32(3.5), 4)
        )
    found = actions(
        runner, arrays, [[0.2, 3.5, 0], [0.2, 3.6, 0], [0.3, 3.5, 0]], normalize=normalize
    )
    torch.testing.assert_close(found[0], found[1])
    assert not torch.allclose(found[0], found[2])
    assert "observations [1] never vary" in capsys.readouterr().err


@pytest.mark.parametrize("script", ["cure_td3_bc", "cure_cql", "mopo", "moba"], indirect=True)
def test_the_defaults_are_the_same_in_any_unit_of_reward(runner, arrays):
    plain, *others = (
        actions(runner, arrays | {"rewards": arrays["rewards"] * unit}, arrays["observations"][:9])
        for unit in (1, 2**-13, 16, 4096)
    )
    torch.testing.assert_close(others, [plain] * 3, atol=2e-3, rtol=0)


def trained_size(runner, arrays, rewards):
    data = runner.load(arrays | {"rewards": np.resize(rewards[::-1], len(arrays["rewards"]))})
    agent = runner.script.Agent(runner.config(**paper(runner.script)), data)
    return max(rewards) / float(agent.reward_unit)


def test_the_published_settings_have_no_cliff_in_the_rewards_size(runner, arrays):
    sizes = [trained_size(runner, arrays, [x]) for x in (1e-6, 0.099, 0.101, 99, 101, 1e6)]
    assert sizes == pytest.approx([0.1, 0.1, 0.101, 99, 100, 100])


@pytest.mark.parametrize("rewards", [[0] * 999 + [1], [0.5, -0.5], [60], [0]])
def test_the_benchmarks_rewards_keep_their_scale(runner, arrays, rewards):
    assert trained_size(runner, arrays, rewards) == max(rewards)


@pytest.mark.parametrize("script", ["cql"], indirect=True)
def test_a_scale_that_is_asked_for_takes_effect(runner):
    plain, scaled = runner.train(), runner.train(reward_scale=1000)
    key = "critic_adam.squares.0"
    assert checkpoint(scaled)["agent"][key].sum() > 1000 * checkpoint(plain)["agent"][key].sum()
    assert result(scaled)["reward_unit"] == 1


@model_free
def test_rewards_cannot_be_normalised_by_equal_returns(runner, arrays):
    dataset = write_hdf5(runner.dataset, arrays | {"rewards": 0 * arrays["rewards"]})
    assert "returns differ" in runner.refuse(dataset=dataset, normalize_reward=True)
