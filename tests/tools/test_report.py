"""tools/report.py."""

import codecs
import csv
import io
import math
import os
import shutil
import subprocess
import sys
from statistics import fmean

import plot
import pytest
import report
from fake_runs import cut, write_run, write_seeds
from helpers import ROOT, SCRIPTS, harness, metrics, quick_for_one, refusal, result

from offline_tasks.catalog import TASKS


@pytest.fixture
def printed(tmp_path, capsys):
    def run(*flags):
        capsys.readouterr()
        report.main([str(tmp_path), *map(str, flags)])
        return capsys.readouterr().out

    return run


@pytest.fixture
def entries(printed):
    def run(kind, *flags):
        rows = csv.DictReader(
            io.StringIO(printed("--format", "csv", *flags)), quoting=csv.QUOTE_NONNUMERIC
        )
        return [row for row in rows if row["kind"] == kind]

    return run


@quick_for_one
def test_it_reads_what_each_script_writes(runner, entries):
    scores = [result(runner.train(seed=seed, max_timesteps=2))["final_score"] for seed in (0, 1)]
    (cell,) = entries("run")
    assert (cell["task"], cell["method"], cell["seeds"]) == (
        "Drift-v0 (toy.hdf5)",
        runner.script.ALGORITHM,
        2,
    )
    assert cell["mean"] == pytest.approx(sum(scores) / 2)


def test_the_statistics_equal_values_worked_out_by_hand(tmp_path, entries, printed):
    write_seeds(tmp_path, [10, 12])
    write_seeds(tmp_path, [20, 22], algorithm="cql")
    write_seeds(tmp_path, [0, 100], env="other-v0")
    write_seeds(tmp_path, [5, 5], env="other-v0", algorithm="cql")
    cql, td3_bc, steady, _ = entries("run", "--baseline", "td3_bc")
    assert (cql["mean"], cql["std"], td3_bc["p_value"]) == (21, pytest.approx(math.sqrt(2)), "")
    # T^2 = 50, with 2 degrees of freedom.
    assert cql["p_value"] == pytest.approx(1 - math.sqrt(50 / 52))
    # T = 0.9; Welch leaves 1 degree.
    assert steady["p_value"] == pytest.approx(1 - 2 * math.atan(0.9) / math.pi)
    assert [row["mean"] for row in entries("total")] == [26, 61]
    assert [(row["mean"], row["low"]) for row in entries("iqm")] == [(12.5, ""), (11, "")]
    assert "| hopper-medium-v2 | 21.0 ± 1.4 (2), p=0.019 | 11.0 ± 1.4 (2) |" in printed(
        "--baseline", "td3_bc"
    )


def test_the_interval_resamples_the_seeds_within_each_task(tmp_path, entries):
    write_seeds(tmp_path, [20, 20, 24])
    write_seeds(tmp_path, [4, 4, 4], env="other-v0")
    # The middle four of six are two fours and the first task's lower two.
    assert [(x["mean"], x["low"], x["high"]) for x in entries("iqm")] == [(12, 12, 14)]


def test_returns_are_pooled_only_once_they_have_references(tmp_path, entries, printed):
    for env, tenth in ("Pendulum-v1", -20), ("InvertedPendulum-v5", 10):
        write_run(tmp_path, tenth, env=env, result={"final_score": None})
    assert entries("total") == entries("iqm") == []
    flags = [
        "--reference",
        "Pendulum-v1",
        "-1200",
        "-200",
        "--reference",
        "InvertedPendulum-v5",
        "0",
        "1000",
    ]
    assert [row["mean"] for row in entries("total", *flags)] == [60 + 30]
    assert "no run is in Pendulum" in refusal(printed, "--reference", "Pendulum", 0, 1)


@harness
def test_a_score_leaves_out_the_first_half_unless_asked(runner, entries, printed):
    folder = runner.train(eval_freq=2, policy_lr=0.01)
    scores = [line["d4rl_normalized_score"] for line in metrics(folder)]
    for flags, count in ((), 3), (("--last", 1), 1), (("--last", 5), 5):
        (cell,) = entries("run", *flags)
        assert (cell["mean"], cell["evaluations"]) == (pytest.approx(fmean(scores[-count:])), count)
    assert "3 from update 8 to 12" in printed()
    assert result(folder)["final_score"] == pytest.approx(fmean(scores[-3:]))


def test_a_swept_setting_is_in_order_and_has_a_column_and_a_figure(tmp_path, entries, printed):
    for alpha in 10.0, 1e-05, 3.0:
        write_seeds(tmp_path, [alpha, 3 * alpha], alpha=alpha)
    assert "alpha=1e-05 | td3_bc alpha=3.0 | td3_bc alpha=10.0 |" in printed()
    assert [cell["alpha"] for cell in entries("run")] == [1e-5, 3, 10]
    words = ["sweep", str(tmp_path), "--setting", "alpha", "--output", "unwritten.png"]
    means = plot.draw_sweep(plot.parse_args(words)).axes[0].lines[-1]
    assert means.get_xydata().ravel() == pytest.approx([1e-5, 2e-5, 3, 6, 10, 20])


def test_a_users_file_is_not_replaced(tmp_path, printed):
    write_run(tmp_path, 10)
    for _ in range(2):
        printed("--output", *(tmp_path / f"table{suffix}" for suffix in report.SUFFIXES))
    (paper := tmp_path / "paper.tex").write_text("mine")
    with pytest.raises(SystemExit):
        printed("--output", paper)
    assert paper.read_text() == "mine"


def test_what_cannot_be_computed_is_left_blank(tmp_path, entries):
    write_seeds(tmp_path, [10])
    write_seeds(tmp_path, [1, 1], env="other-v0")
    write_seeds(tmp_path, [2, 2], env="other-v0", algorithm="cql")
    cells = entries("run", "--baseline", "td3_bc")
    assert [(cell["std"], cell["p_value"]) for cell in cells] == [("", ""), (0, ""), (0, "")]
    # Cql lacks a task.
    assert [(row["method"], row["low"]) for row in entries("iqm")] == [("td3_bc", "")]


def test_returns_are_not_added_to_scores(tmp_path, entries, printed):
    write_run(tmp_path, 10)
    write_run(tmp_path, 10, env="Pendulum-v1", result={"final_score": None})
    assert [row["mean"] for row in entries("total")] == [10]
    assert "| Pendulum-v1, return | 300.0 (1) |" in printed()


@pytest.mark.parametrize(
    ("difference", "shown"),
    [
        ({"tau": 0.01}, "td3_bc tau=0.01"),
        ({"newer_setting": True}, "td3_bc newer_setting=true"),
        ({"max_timesteps": 60}, "td3_bc max_timesteps=60"),
        ({"result": {"steps": 60}}, "td3_bc steps=60"),
        ({"result": {"dataset_sha256": "e" * 64}}, "hopper-medium-v2 #eeeeeeee"),
        ({"result": {"script_sha256": "b" * 64}}, "td3_bc script=bbbbbbbb"),
        ({"stem": "my-copy"}, "| my-copy |"),
        ({"stem": "td3_bc", "algorithm": "cql"}, "td3_bc algorithm=cql"),
    ],
)
def test_runs_that_differ_are_never_pooled(tmp_path, entries, printed, difference, shown):
    write_run(tmp_path, 10)
    write_run(tmp_path, 20, seed=1, **difference)
    assert sorted(cell["mean"] for cell in entries("run")) == [10, 20]
    assert shown in printed()


def test_what_does_not_keep_runs_apart(tmp_path, entries):
    write_run(tmp_path / "a", 10, device="cpu", checkpoints_path="a")
    write_run(
        tmp_path / "b/c",
        20,
        seed=1,
        device="cuda",
        checkpoints_path="b",
        result={"script_sha256": "b" * 64},
    )
    assert [cell["mean"] for cell in entries("run", "--any_script_version")] == [15]


def test_an_ablations_label_shows_only_what_it_changes(tmp_path, entries, printed):
    for settings in {}, {"tau": 0.1}, {"bootstrap": False}:
        write_run(tmp_path, 1, **{"bootstrap": True} | settings)
    write_run(tmp_path, 1, env="other-v0", bootstrap=True, max_timesteps=60)
    assert {cell["method"] for cell in entries("run")} == {
        "td3_bc",
        "td3_bc tau=0.1",
        "td3_bc bootstrap=false",
    }
    assert "td3_bc has bootstrap=true, tau=0.005." in printed()
    assert "Between tasks, td3_bc differs in max_timesteps." in printed()


@pytest.mark.parametrize(
    ("harm", "reason"),
    [
        (lambda folder: (folder / "result.json").unlink(), "tools/upgrade.py"),
        (lambda folder: cut(folder, "running", lines=2), "unfinished: stopped"),
        (
            lambda folder: (folder / "result.json").write_text('{"format": 1, "algo'),
            "damaged: result.json",
        ),
        (lambda folder: (folder / "result.json").write_text("[]"), "damaged: result.json"),
        (
            lambda folder: (folder / "result.json").write_text('{"format": 1}'),
            "it lacks 'algorithm'",
        ),
        (lambda folder: (folder / "result.json").write_text('{"format": 3}'), "newer"),
        (lambda folder: (folder / "config.yaml").write_text(""), "damaged: config.yaml"),
        (lambda folder: (folder / "config.yaml").write_bytes(b"\xff\x00{"), "damaged: config.yaml"),
        (lambda folder: (folder / "config.yaml").unlink(), "damaged: config.yaml"),
        (lambda folder: folder.rename(f"{folder}.old1"), "set aside by a restart"),
    ],
)
def test_other_runs_are_listed_and_left_out(tmp_path, entries, printed, harm, reason):
    bad = write_seeds(tmp_path, [10, 90])[1]
    harm(bad)
    assert [cell["mean"] for cell in entries("run")] == [10]
    (line,) = (line for line in printed().splitlines() if bad.name in line)
    assert reason in line


@pytest.mark.parametrize(
    "fields", [{"final_score": math.nan}, {"final_score": ""}, {"final_return": None}]
)
def test_a_run_without_a_number_is_left_out(tmp_path, entries, fields):
    write_run(tmp_path, 10)
    write_run(tmp_path, 20, seed=1, result=fields)
    assert [cell["seeds"] for cell in entries("run")] == [1]


def test_a_runaway_q_is_named(tmp_path, printed):
    write_run(tmp_path, 10)
    folder = write_run(tmp_path, 20, seed=1, result={"runaway_q_step": 25_000})
    assert printed().count("Q ran away") == 1
    assert f"{folder.name}, by update 25,000" in printed()
    for form in "markdown", "latex":
        assert "(2), 1 with runaway Q" in printed("--format", form)


def test_a_diverged_seed_counts_at_its_last_score_and_marks_its_cell(tmp_path, entries, printed):
    folders = write_seeds(tmp_path, [90, 30, 60])
    cut(folders[1], "diverged", lines=2)  # last at 15
    cut(folders[2], "diverged", lines=0)  # so at the task's worst, 10
    assert [(x["mean"], x["seeds"], x["diverged"]) for x in entries("run")] == [(115 / 3, 3, 2)]
    assert entries("total")[0]["diverged"] == 2
    for form in "markdown", "latex":
        assert "(3), 2 diverged" in printed("--format", form)


@pytest.mark.parametrize(("key", "said"), [("precision", "precision"), ("env_code", "'s code")])
def test_other_precisions_and_simulators_are_not_pooled_unsaid(tmp_path, printed, key, said):
    write_seeds(tmp_path, [1, 2], result={key: "a"})
    assert "differ in" not in printed()
    write_run(tmp_path, 3, seed=2, result={key: "b"})
    assert f"{said}: a (2), b (1)" in printed()


def test_continued_seeds_share_a_column_if_their_parents_do(tmp_path, entries):
    for seed, tau in (0, 0.1), (1, 0.1), (2, 0.5):
        parent = write_run(tmp_path / "runs", 0, seed, tau=tau, name="first")
        write_run(
            tmp_path / "runs", 10 + seed, seed, load_model=f"runs/{parent.name}/checkpoint.pt"
        )
    assert sorted(x["mean"] for x in entries("run") if x["mean"]) == [10.5, 12]


def test_small_returns_keep_their_digits_in_an_ascii_locale(tmp_path):
    for seed, value in enumerate([-0.029, -0.031]):
        write_run(
            tmp_path, 0, seed, name="größe", result={"final_score": None, "final_return": value}
        )
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    text = subprocess.check_output([sys.executable, report.__file__, tmp_path], env=ascii_only)
    assert "| -0.0300 ± 0.0014 (2) |" in text.decode()


def test_a_copied_run_counts_once(tmp_path, entries, printed):
    folder = write_run(tmp_path, 10)
    shutil.copytree(folder, tmp_path / "backup" / folder.name)
    (tmp_path / "loop").symlink_to(tmp_path)
    assert [cell["seeds"] for cell in entries("run")] == [1]
    assert printed().count("it repeats") == 1


def test_names_stay_text(tmp_path, entries, printed):
    for name in "007", "=1+1", "a|b_c &50% <i>\n_x_ \\$":
        write_run(tmp_path, 1, name=name)
    assert [cell["method"] for cell in entries("run")] == [
        "007",
        "'=1+1",
        "a|b_c &50% <i>\n_x_ \\$",
    ]
    assert r"| 007 | =1+1 | a\|b_c \&50% \<i\> \_x\_ \\\$ |" in printed()
    expected = r"a\textbar{}b\_c \&50\% \textless{}i\textgreater{} \_x\_ \textbackslash{}\$ &"
    assert f"Task & 007 & =1+1 & {expected}" in printed("--format", "latex")


def test_published_scores_appear_only_beside_the_tasks_own_data(tmp_path, entries, printed):
    stand_in = {
        "dataset_origin": "stand-in recorded in hopper-medium-v2",
        "dataset_sha256": "e" * 64,
    }
    write_run(tmp_path, 10, dataset="data/hopper.hdf5", result=stand_in)
    write_run(tmp_path, 10, dataset="claims.hdf5", result={"dataset_sha256": "f" * 64})
    assert "published" not in printed("--format", "latex").lower()
    write_run(tmp_path, 20)
    assert [(row["task"], row["mean"]) for row in entries("published")] == [
        ("hopper-medium-v2", 61.31)
    ]
    assert "| hopper-medium-v2 (stand-in hopper.hdf5) | 10.0 (1) |  |" in printed()
    assert "Published, for td3_bc: Table 1 of the CURE paper" in printed()


def test_the_published_scores_name_real_tasks_and_add_up_to_the_papers_totals():
    rows = list(csv.DictReader((ROOT / "benchmark_results/published.csv").read_text().splitlines()))
    assert {row["env"] for row in rows} <= set(TASKS)
    for algorithm, total in zip(
        SCRIPTS, (1011.45, 1605.97, 1092.32, 1042.92, 719.8, 927.88), strict=True
    ):
        assert sum(
            float(row["score"]) for row in rows if row["algorithm"] == algorithm
        ) == pytest.approx(total)


def test_a_users_file_of_published_scores(tmp_path, entries, printed):
    write_run(tmp_path, 20)
    header, path = b"env,algorithm,score,std,source\r\n", tmp_path / "mine.csv"
    path.write_bytes(
        codecs.BOM_UTF8 + header + b'hopper-medium-v2,td3_bc,59.3,,"Fujimoto, 2021"\r\n,,,,\r\n'
    )
    assert [(row["mean"], row["source"]) for row in entries("published", "--published", path)] == [
        (59.3, "Fujimoto, 2021")
    ]
    path.write_text("Scores\n\nEnv; Algorithm;Score;STD;Source\nHopper-medium-v2;td3_bc;59,3;1,5;x")
    (row,) = entries("published", "--published", path)
    assert (row["mean"], row["std"]) == (59.3, 1.5)
    for line in b"a,b,59,3,1,x", b"a,b,high,,x", b"a,b,1,,":
        path.write_bytes(header + line)
        assert "row 2" in refusal(printed, "--published", path)


def test_each_output_gets_its_format(tmp_path, printed):
    write_run(tmp_path, 10)
    paths = {kind: tmp_path / f"out/table{suffix}" for suffix, kind in report.SUFFIXES.items()}
    printed("--output", *paths.values())
    assert all(path.read_text() == printed("--format", kind) for kind, path in paths.items())


def test_refusals(tmp_path, printed):
    assert "no run to use" in refusal(printed)
    write_run(tmp_path, 10)
    assert "does not exist" in refusal(printed, tmp_path / "nowhere")
    assert "'td3_bc'" in refusal(printed, "--baseline", "td3")
