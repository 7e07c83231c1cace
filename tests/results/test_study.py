"""The tables of benchmark_results/ are those of its records."""

import pytest
import ranking
import study
from helpers import ROOT, harness, metrics, result
from support.runs import read_run
from support.sweeps.grid import read_jobs

PAGE = (ROOT / "benchmark_results/README.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("name", ["default", "model_based", "paper", "precision", "rebrac"])
def test_a_studys_table(name):
    assert study.summary(study.views(name)[name]) in PAGE


def test_the_readme_has_the_first_table_without_its_controls():
    table = study.summary(study.views("default")["headline"])
    assert table.startswith("| Data | Its score | `td3_bc` | `cure_td3_bc` |\n")
    assert table in (ROOT / "README.md").read_text(encoding="utf-8")


def test_the_mean_counts_each_dataset_once_and_needs_them_all():
    row = study.read_records("default")[0]
    runs = [("a", "whole", 1, 10), ("a", "whole", 2, 30), ("b", "whole", 1, 50)]
    runs += [("c", "whole", 1, 80), ("a", "part", 1, 99)]
    keys = "data", "arm", "seed", "score"
    rows = [row | dict(zip(keys, run, strict=True)) for run in runs]
    assert study.summary(study.cells(rows)).endswith("| **Mean** |  | 50 |  |\n")


def test_a_cell_is_marked_if_any_seeds_q_ran_away():
    healthy = {"score": "80", "status": "finished", "runaway_q_step": ""}
    assert study.cell([healthy, healthy]) == "80 ± 0"
    assert study.cell([healthy, healthy | {"runaway_q_step": "46000"}]) == "80 ± 0, runaway Q"


def test_the_rankings_table():
    assert ranking.summary() in PAGE


def planned(name):
    jobs = read_jobs(ROOT / f"grids/study/{name}.yaml", [], ["python"])
    arms = [(job.config, job.config.name or job.script.ALGORITHM) for job in jobs]
    return sorted((x.dataset, arm, str(x.seed), str(x.max_timesteps)) for x, arm in arms)


def kept(name):
    rows = study.read_records(name)
    return sorted((f"data/{x['data']}.hdf5", x["arm"], x["seed"], x["updates"]) for x in rows)


@pytest.mark.parametrize("name", ["default", "model_based", "paper", "precision"])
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
    study.add_records("trial", [later | {"updates": "5000", "status": "running"}])
    study.add_records("trial", [later])
    assert study.read_records("trial") == [later]
