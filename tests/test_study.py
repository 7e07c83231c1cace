"""The study in benchmark_results/: its statistics, its measures, and its tables."""

import json
import re
from dataclasses import asdict
from types import SimpleNamespace

import collect
import disagreement
import falls
import intervals
import keep
import moba
import numpy as np
import penalties
import pytest
import study
import td3_bc
import torch
import truth
import yaml
from helpers import CURE_SCRIPTS, ROOT, fix_output, make_agent, metrics
from scipy import stats
from support.common import make_env
from support.grid import read_jobs
from support.probes import Rebuilt
from support.runs import read_run

RESULTS = ROOT / "benchmark_results"


def test_the_tables_are_those_of_the_records():
    assert (RESULTS / "tables.md").read_text(encoding="utf-8") == study.page(RESULTS / "records")


@pytest.mark.parametrize("page", ["README.md", "benchmark_results/README.md"])
def test_the_defaults_scores_are_those_of_its_records(page):
    for robot in "hopper", "walker2d":
        td3_bc, cure = (
            read_run(next((RESULTS / "records/default").glob(f"{script}-{robot}-*")))
            for script in ("td3_bc", "cure_td3_bc")
        )
        scores = cure.result["dataset_score"], td3_bc.score, cure.score
        row = " | ".join([f"{robot} medium", *(f"{score:.0f}" for score in scores)])
        assert f"| {row} |" in (ROOT / page).read_text(encoding="utf-8")


def test_a_quoted_interval_stands_in_the_tables():
    page = "benchmark_results/README.md"
    quoted = re.findall(
        r"[-+]?[\d.]+ \(-?[\d.]+ to -?[\d.]+\)", (ROOT / page).read_text(encoding="utf-8")
    )
    tables = (RESULTS / "tables.md").read_text(encoding="utf-8")
    assert quoted
    assert [interval for interval in quoted if f"| {interval} |" not in tables] == []


@pytest.mark.parametrize(
    "records", sorted((RESULTS / "records").iterdir()), ids=lambda path: path.name
)
def test_every_record_is_a_run_of_its_grid(records):
    planned = [
        asdict(job.config)
        for job in read_jobs(RESULTS / f"grids/{records.name}.yaml", [], ["python"])
    ]
    for folder in records.iterdir():
        settings = yaml.safe_load((folder / "config.yaml").read_text())
        assert any(settings.items() <= plan.items() for plan in planned), folder.name


def test_an_interval_on_one_task_is_welchs():
    first, second = [80.0, 91.0, 97.0], [70.0, 72.0, 75.0, 71.0]
    low, high = stats.ttest_ind(first, second, equal_var=False).confidence_interval()
    assert intervals.difference([(first, second)]) == f"+17.3 ({low:.1f} to {high:.1f})"
    assert intervals.mean([1, 2, 3]) == "2.00 (-0.48 to 4.48)"
    assert intervals.mean([2, 2]) == "2.00 (2.00 to 2.00)"


def test_a_mean_over_tasks_pools_their_seeds_but_not_their_levels():
    # Four samples with variance 1 and three seeds each: 8 degrees of freedom, and 2.306 sqrt(4 / 3)
    # / 2 = 1.33.
    tasks = [([11, 12, 13], [1, 2, 3]), ([101, 102, 103], [103, 104, 105])]
    assert intervals.difference(tasks) == "+4.0 (2.7 to 5.3)"


def test_the_measures_see_critics_that_disagree_where_the_data_is_thin():
    """States lie on a line and thin out along it.

    u grows along it, away from it, and with the action's size.
    """
    torch.manual_seed(0)
    states = torch.randn(4000, 1).expand(-1, 2)

    def critics(states, actions):
        spread = (
            states[:, 0].abs() + 10 * (states[:, 0] - states[:, 1]).abs() + 10 * actions[:, 0].abs()
        )
        return torch.stack([-spread, 0 * spread, spread])

    agent = SimpleNamespace(
        data=SimpleNamespace(
            observations=states, actions=torch.zeros(4000, 1), rewards=torch.zeros(4000)
        ),
        state_scaler=lambda x: x,
        action_scaler=lambda x: x,
        policy=lambda: lambda x: torch.full((len(x), 1), 0.1),
        critics=critics,
        coefficient=lambda states, u: -u,
    )
    found = disagreement.measure(agent)
    assert found["u_data_action"] == pytest.approx(0.674, abs=0.05)  # the median of |N(0, 1)|
    assert found["u_policy_action"] == pytest.approx(found["u_data_action"] + 1)
    assert found["u_random_action"] == pytest.approx(5.8, abs=0.4)
    assert found["u_scrambled_state"] > 10
    assert found["rank_u_sparsity"] > 0.7
    assert (found["rank_alpha_u"], found["rank_alpha_sparsity"]) == pytest.approx(
        (-1, -found["rank_u_sparsity"])
    )


@pytest.mark.parametrize("script", CURE_SCRIPTS, indirect=True)
def test_a_record_keeps_the_evaluations_and_the_measures(runner, tmp_path, monkeypatch):
    monkeypatch.setattr(disagreement, "STATES", 50)
    folder, record = runner.train(), tmp_path / "record"
    keep.keep(read_run(folder), record)
    returns = [row["eval_return"] for row in metrics(folder) if "eval_return" in row]
    assert [row["eval_return"] for row in metrics(record)] == pytest.approx(returns, rel=1e-3)
    assert read_run(record).score == read_run(folder).score
    measures = json.loads((record / "disagreement.json").read_text())
    assert np.isfinite([figure(measures) for figure in study.DISAGREEMENT.values()]).all()


def test_the_true_value_before_a_fall_is_the_return_of_the_policy_that_fell():
    env, action = make_env("hopper-medium-v2", "offline_tasks"), np.float32([0.1, 0.1, 0.1])
    arrays = collect.record(
        env, [lambda observation, memory: (action, memory)], 600, 0, np.random.default_rng(0)
    )
    agent = make_agent(td3_bc, arrays)
    fix_output(agent.actor, np.arctanh(action).tolist())
    fix_output(agent.critics.stack, [7.0, 9.0])
    ends = np.flatnonzero(arrays["terminals"])
    returns = [arrays["rewards"][end - 10 : end + 1] @ 0.99 ** np.arange(11) for end in ends]
    assert len(ends) > 3
    expected = {"q": 7, "true_value": np.mean(returns), "u_multiple": 1}
    assert falls.measure(agent, env.unwrapped) == pytest.approx(expected, rel=1e-3)


@pytest.fixture
def cheetah():
    env, rng = make_env("halfcheetah-medium-v2", "offline_tasks"), np.random.default_rng(0)
    return env, collect.record(
        env, [lambda observation, memory: (rng.uniform(-1, 1, 6), memory)], 100, 0, rng
    )


def test_a_true_step_is_the_recorded_one(cheetah):
    env, arrays = cheetah
    states, actions = torch.tensor(arrays["observations"]), torch.tensor(arrays["actions"])
    found = torch.stack(
        [truth.true_step(env.unwrapped, *pair) for pair in zip(states, actions, strict=True)]
    )
    recorded = np.c_[arrays["next_observations"] - arrays["observations"], arrays["rewards"]]
    np.testing.assert_allclose(found, recorded, atol=1e-3)


def test_the_readings_part_where_the_elites_disagree_because_they_are_wrong(cheetah, monkeypatch):
    """The two elites miss the reward by +-|a_0|, while u all but stands still.

    The third member is no elite.
    """
    monkeypatch.setattr(penalties, "ROLLOUTS", 40)
    env, arrays = cheetah
    agent = make_agent(moba, arrays)
    fix_output(agent.actor.head.mlp, [0.0] * 12)  # a log sd of 0 makes epsilon 2/7

    def forward(states, actions):
        mean = torch.stack(
            [truth.true_step(env.unwrapped, *pair) for pair in zip(states, actions, strict=True)]
        )
        mean, miss = mean.repeat(3, 1, 1), actions[:, 0].abs()
        mean[:, :, -1] += torch.stack([miss, -miss, 100 - 100 * miss])
        return mean, (1e-3 * miss - np.log(18).item())[:, None].expand_as(mean)

    agent.model.forward = forward
    agent.data.task = env.unwrapped
    with pytest.warns(stats.ConstantInputWarning):  # of epsilon
        found = penalties.measure(Rebuilt(moba, agent))
    ranks = [found[f"rank_{name}"] for name in ("paper", "coverage", "fixed", "omega")]
    assert ranks == pytest.approx([-1, 1, 1, 1], abs=0.01)
    assert (
        found["worst_paper"]
        < 0.9
        < found["worst_fixed"]
        < 1.01
        < found["worst_coverage"]
        < found["worst_error"]
    )
