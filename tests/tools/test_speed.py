"""tools/speed.py: what it counts and how it fails. No test depends on how fast anything is."""

import csv
import shlex
import sys

import h5py
import numpy as np
import pytest
import speed
from helpers import ROOT, flags, harness, refusal

PEER = """import sys
print('{}')
for rate, _ in zip((9, 1, 2), sys.stdin):
    print('{"updates_per_second": %d}' % rate)"""


@pytest.fixture
def benchmark(runner, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"))

    del runner.settings["max_timesteps"], runner.settings["eval_freq"]

    def run(*words):
        output = ["--output", str(tmp_path / "speed.csv")]
        speed.main(
            [*words, "--seconds", "0.01", "--repeats", "3", *output, *flags(runner.settings)]
        )
        with (tmp_path / "speed.csv").open() as file:
            return {(row["name"], row["figure"]): row for row in csv.DictReader(file)}

    return run


@pytest.mark.slow
@pytest.mark.parametrize("script", ["moba"], indirect=True)
def test_a_script_with_a_model_is_timed_too(runner, benchmark):
    assert float(benchmark("moba")["moba", "updates_per_second"]["median"]) > 0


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
    assert {"cold_start_seconds", "start_seconds", "updates_per_second"} == {
        f for who, f in rows if who == name
    }
    assert {path.name for path in tmp_path.iterdir()} == {"speed.csv", "toy.hdf5"}


@harness
def test_a_refusal_is_passed_on_and_the_earlier_figures_stay(benchmark, tmp_path):
    (tmp_path / "speed.csv").write_text("name,figure,earlier")
    assert "n_critics must be finite and at least 1" in refusal(benchmark, "td3_bc --n_critics 0")
    assert "did you mean td3_bc?" in refusal(benchmark, "td3bc")
    assert (tmp_path / "speed.csv").read_text() == "name,figure,earlier"


@harness
@pytest.mark.parametrize("rows", [7, 1234])
def test_rows_cuts_or_repeats_the_data(runner, arrays, tmp_path, rows):
    speed.resize(runner.dataset, rows, tmp_path / "resized.hdf5")
    with h5py.File(tmp_path / "resized.hdf5") as file:
        for key, array in arrays.items():
            np.testing.assert_array_equal(file[key], array[np.arange(rows) % len(array)])
