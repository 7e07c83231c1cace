"""The tables of benchmark_results/ are those of its records."""

from pathlib import Path
from statistics import fmean

import heating
import pytest
import ranking
import study
from helpers import ROOT, SCRIPTS, harness, metrics, result
from support.runs import read_run
from support.sweeps.grid import read_jobs

PAGE = (ROOT / "benchmark_results/README.md").read_text(encoding="utf-8")


STUDIES = ["default", "adroit", "antmaze", "long", "cql", "cheap", "laptop", "model_based"]
STUDIES += ["paper", "precision"]
LABELS = {"bc": "Cloning", "rebrac": "ReBRAC", "cql": "`cql`, with its penalty on 16 rows"}


@pytest.mark.parametrize("name", [*STUDIES, "baselines"])
def test_a_studys_table(name):
    column = "precision" if name == "precision" else "arm"
    assert study.table(study.read_records(name), column) in PAGE


def test_the_readmes_scores_are_those_of_the_records():
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    studies = "default", "cql", "laptop", "baselines"
    rows = [row for name in studies for row in study.read_records(name)]
    for arm in "bc", "rebrac", *SCRIPTS:
        means = []
        for robot in "hopper", "walker2d", "halfcheetah":
            own = [x for x in rows if (x["arm"], x["data"]) == (arm, f"{robot}_medium_replica")]
            means.append(fmean(float(x["score"]) for x in own))
        label = LABELS.get(arm, f"`{arm}`")
        assert f"| {label} | {' | '.join(f'{mean:.0f}' for mean in means)} |" in readme


def test_the_mean_counts_each_dataset_once_and_needs_them_all():
    row = study.read_records("default")[0] | {"data_score": "1"}
    runs = [("a", "whole", "1", 10), ("a", "whole", "2", 30), ("b", "whole", "1", 50)]
    runs += [("c", "whole", "1", 80), ("a", "part", "1", 99)]
    keys = "data", "arm", "seed", "score"
    rows = [row | dict(zip(keys, run, strict=True)) for run in runs]
    assert "| Mean |  | 1.0 | 50.0 |" in study.table(rows)


def test_the_pid_has_its_known_costs():
    costs = [heating.cost(heating.PID(), start) for start in (19, 16, 10)]
    assert costs == pytest.approx([0.51, 0.61, 0.69], abs=0.005)


def test_the_rankings_table():
    assert ranking.summary() in PAGE


def planned(name):
    jobs = read_jobs(ROOT / f"grids/study/{name}.yaml", [], ["python"])
    arms = [(job.config, job.config.name or Path(job.command[1]).stem) for job in jobs]
    return sorted((x.dataset, arm, str(x.seed), str(x.max_timesteps)) for x, arm in arms)


def kept(name):
    rows = study.read_records(name)
    return sorted((f"data/{x['data']}.hdf5", x["arm"], x["seed"], x["updates"]) for x in rows)


@pytest.mark.parametrize("name", STUDIES)
def test_the_records_are_the_runs_of_the_grid(name):
    assert kept(name) == planned(name)


@harness
def test_a_record_keeps_the_score_and_every_evaluation(runner):
    record = study.record(read_run(folder := runner.train()))
    scores = [x["d4rl_normalized_score"] for x in metrics(folder) if "eval_return" in x]
    assert [*map(float, record["scores"].split())] == pytest.approx(scores, abs=0.05)
    assert float(record["score"]) == pytest.approx(result(folder)["final_score"], abs=0.005)


def test_a_run_that_went_on_replaces_its_earlier_record(tmp_path, monkeypatch):
    later = study.read_records("default")[0]
    monkeypatch.setattr(study, "HERE", tmp_path)
    (tmp_path / "records").mkdir()
    study.add_records("trial", [later | {"updates": "5000", "status": "running"}])
    study.add_records("trial", [later])
    assert study.read_records("trial") == [later]
