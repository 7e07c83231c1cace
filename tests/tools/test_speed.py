"""tools/speed.py: what it counts and how it fails. No test depends on how fast anything is."""

import csv
import json
import shlex
import sys

import h5py
import numpy as np
import pytest
import speed
from helpers import MODEL_BASED, ROOT, flags, harness, refusal
from support import stopwatch
from support.shipped import import_script

PEER = """import sys
print('{}')
for rate, _ in zip((9, 1, 2), sys.stdin):
    print('{"updates_per_second": %d}' % rate)"""


@pytest.fixture
def benchmark(runner, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"))

    def run(*words):
        output = ["--output", str(tmp_path / "speed.csv")]
        speed.main(
            [*words, "--seconds", "0.01", "--repeats", "3", *output, *flags(runner.settings)]
        )
        with (tmp_path / "speed.csv").open() as file:
            return {(row["name"], row["figure"]): row for row in csv.DictReader(file)}

    return run


@pytest.fixture
def one_turn(runner, monkeypatch):
    """The figures of a turn, in this process, on a copy of the module that may be changed."""

    def run(**settings):
        script, answers = import_script.__wrapped__(runner.script.__file__), []
        monkeypatch.setattr(sys, "stdin", ["0"])
        script.Run = stopwatch.timed_run(script, answers.append)
        with pytest.raises(SystemExit, match="0"):
            script.main(flags(runner.settings | {"max_timesteps": 1000} | settings))
        figures = json.loads(json.dumps(answers))[1]
        achieved = figures["product_percent"] * figures["product_gflops"] * 1e7
        return round(achieved / figures["updates_per_second"]), figures

    return run


def test_the_stopwatch_follows_every_script(runner, one_turn):
    figures = one_turn()[1]
    assert all(0 < value < np.inf for value in figures.values())
    assert figures["overhead_percent"] < 100
    assert (
        ("rollout_seconds" in figures)
        == ("fit_steps_per_second" in figures)
        == (runner.script.ALGORITHM in MODEL_BASED)
    )
    assert ("history_seconds" in figures) == (runner.script.ALGORITHM == "moba")


@harness
def test_operations_are_those_of_the_layers_and_the_actor_counts_every_second_update(one_turn):
    actor, critic, inner = 3 * 16 + 16 * 16 + 16 * 2, 5 * 16 + 16 * 16 + 16, 16 * 16  # weights
    # The target; forward, and back to weights and inputs.
    critics = actor + 2 * critic + 2 * (2 * critic + inner + 16)
    policy = 2 * critic + 2 * actor + inner + 16 * 2
    assert one_turn()[0] == 2 * 16 * (critics + policy / 2)


@harness
def test_scripts_and_peers_take_turns_and_leave_nothing_behind(runner, benchmark, tmp_path):
    name = f"{runner.script.ALGORITHM} --n_critics 3"
    rows = benchmark(
        name, "--peer", "other", shlex.join([sys.executable, "-uc", PEER]), "--rows", "777"
    )
    assert [rows["other", "updates_per_second"][key] for key in ("median", "min", "max")] == [
        "2",
        "1",
        "9",
    ]
    assert {"cold_start_seconds", "start_seconds", "updates_per_second"} < {
        f for who, f in rows if who == name
    }
    assert {path.name for path in tmp_path.iterdir()} == {"speed.csv", "toy.hdf5"}


@harness
def test_a_refusal_is_passed_on_and_the_earlier_figures_stay(benchmark, tmp_path):
    (tmp_path / "speed.csv").write_text("earlier")
    assert "n_critics must be at least 1" in refusal(benchmark, "td3_bc --n_critics 0")
    assert "did you mean td3_bc?" in refusal(benchmark, "td3bc")
    assert (tmp_path / "speed.csv").read_text() == "earlier"


@harness
@pytest.mark.parametrize("rows", [7, 1234])
def test_rows_cuts_or_repeats_the_data(runner, arrays, tmp_path, rows):
    speed.resize(runner.dataset, rows, tmp_path / "resized.hdf5")
    with h5py.File(tmp_path / "resized.hdf5") as file:
        for key, array in arrays.items():
            np.testing.assert_array_equal(file[key], array[np.arange(rows) % len(array)])
