"""tools/notebook.py: a run's policy, Q and u in the data's own units."""

import numpy as np
import pytest
import torch
from helpers import act, checkpoint, harness, metrics, write_hdf5
from interruptions import cut_short
from notebook import open_run


def test_it_needs_no_data_and_answers_in_the_rewards_units(runner, arrays):
    def opened(unit):
        write_hdf5(runner.dataset, arrays | {"rewards": unit * arrays["rewards"]})
        folder = runner.train(max_timesteps=4, env="")
        runner.dataset.unlink()
        return open_run(folder)

    states = arrays["observations"][:5]
    small, large = opened(1e3), opened(1e6)
    assert (small.status, small.settings["seed"], small.step) == ("finished", 0, 4)
    assert small.log == metrics(small.run.folder)
    first = act(small.run.folder / "policy.pt2", torch.tensor(states[:1]))
    np.testing.assert_allclose(small.act(states)[:1], first, atol=1e-6)
    np.testing.assert_allclose(large.q(states), 1e3 * small.q(states), rtol=0.02)
    np.testing.assert_allclose(large.u(states), 1e3 * small.u(states), rtol=0.02)
    np.testing.assert_array_equal(small.q(states), small.q(states, small.act(states)))


@harness
def test_q_is_the_critics_own_on_scaled_inputs(runner, arrays):
    folder = cut_short(runner)
    agent = runner.script.Agent(runner.config(), runner.load(arrays))
    agent.load_state_dict(checkpoint(folder)["agent"])
    batch, run = agent.batch(torch.arange(9)), open_run(folder)
    q, inputs = agent.critics(*batch[:2]), (arrays["observations"][:9], arrays["actions"][:9])
    np.testing.assert_allclose([run.q(*inputs), run.u(*inputs)], [q.mean(0), q.std(0)], atol=1e-6)
    assert run.status == "stopped"
    with pytest.raises(ValueError, match="must have 3 entries"):
        run.q(np.zeros((2, 4)))


@pytest.mark.parametrize("script", ["cql"], indirect=True)
def test_a_scale_and_a_shift_of_the_rewards_are_undone(runner):
    run = open_run(
        runner.train(max_timesteps=2, normalize_reward=True, reward_scale=3, reward_bias=2)
    )
    assert run.reward_map == pytest.approx((3000 / np.ptp(run.data.returns), 2))
