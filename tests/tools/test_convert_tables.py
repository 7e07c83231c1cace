"""tools/convert.py, on tables of logs as people save them."""

import json
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import convert
import h5py
import numpy as np
import polars as pl
import pytest
from helpers import refusal

HEADER = "batch,time,level,temp_in,temp_out,valve,profit,failed"
ROWS = [
    "9,0,1.5,20.25,1234.5,0.1,-1,0",
    "9,10,1.25,20.5,1000,0.2,2.5,0",
    "9,20,1,21,999,0.3,3,1",
    "10,5,2.5,19,1001,0.4,4,0",
    "10,15,2.75,19.5,1002,0.5,5,0",
]
CLEAN = "\n".join([HEADER, *ROWS]) + "\n"
FLAGS = "--observations level temp_* --actions valve --reward profit --episode batch"
EXPECTED = {
    "observations": np.float32([row.split(",")[2:5] for row in ROWS]),
    "actions": np.float32([[0.1], [0.2], [0.3], [0.4], [0.5]]),
    "rewards": np.float32([-1, 2.5, 3, 4, 5]),
    "terminals": np.array([0, 0, 1, 0, 0], bool),
    "timeouts": np.array([0, 0, 0, 0, 1], bool),
}


@pytest.fixture
def converted(tmp_path):
    def converted(content, *flags, base=f"{FLAGS} --terminal failed", name="log.csv"):
        if content is not None:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        output = ["--output", str(tmp_path / "out.hdf5"), "--overwrite"]
        convert.main([str(tmp_path / name), *base.split(), *flags, *output])
        with h5py.File(tmp_path / "out.hdf5") as file:
            return {key: file[key][:] for key in file if key != "metadata"}

    return converted


def in_order(*numbers):
    return "\n".join([HEADER, *(ROWS[i] for i in numbers)])


GERMAN = CLEAN.replace(",", ";").replace(".", ",")
SAVED = {
    "clean": CLEAN,
    "a byte-order mark and Windows lines": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "tabs": CLEAN.replace(",", "\t"),
    "decimal commas": GERMAN,
    "and points for thousands": GERMAN.replace("1234,5", "1.234,5").replace("1000", "1.000"),
    "commas for thousands": CLEAN.replace("1234.5", '"1,234.5"').replace("1000", '"1,000"'),
    "empty rows": CLEAN.replace("\n9,20", "\n\n,,,,,,,\n9,20") + ",,,\n\n",
    "a title": 'Level and profit, by "batch"\n\n' + CLEAN,
    "other spellings": CLEAN.replace(
        HEADER, "Batch, Time,LEVEL , Temp In,Temp Out,Valve,Profit,Failed"
    ),
    "padding": CLEAN.replace(",", " , "),
    "words for flags": CLEAN.replace(",0\n", ",FALSE\n").replace(",1\n", ",True\n"),
    "a note of two lines": CLEAN.replace("9,10,", '9,"ten,\nor so",'),
    "an inch mark": CLEAN.replace("9,10,", '9,10" pipe,'),
    "two files joined": in_order(0, 1, 2) + "\n" + in_order(3, 4),
    "a spare separator": CLEAN.replace("\n", ",\n"),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_table_as_it_is_saved_gives_the_clean_arrays(converted, form):
    np.testing.assert_equal(converted(SAVED[form]), EXPECTED)


def test_parquet_with_dates(converted, tmp_path):
    table = pl.read_csv(in_order(4, 2, 0, 3, 1).encode())
    dates = [datetime(2024, 1, 31) + timedelta(minutes=time) for time in table["time"]]
    table = table.with_columns(time=pl.Series(dates), failed=pl.col("failed") == 1)
    table.write_parquet(tmp_path / "log.parquet")
    np.testing.assert_equal(converted(None, "--time", "time", name="log.parquet"), EXPECTED)


def test_names_are_kept_and_the_unused_are_named(converted, tmp_path, capsys):
    found = converted(CLEAN, base=FLAGS)
    assert (found["terminals"].any(), np.flatnonzero(found["timeouts"]).tolist()) == (False, [2, 4])
    assert "Not used: time, failed" in capsys.readouterr().out
    converted(CLEAN, "--observations", "*", "--time", "time")
    with h5py.File(tmp_path / "out.hdf5") as file:
        names = json.loads(file["metadata/columns"][()])
    assert names == {"observations": ["level", "temp_in", "temp_out"], "actions": ["valve"]}


@pytest.mark.parametrize(
    ("form", "flags"),
    [
        ("{}", []),
        ("2024-01-{:02}", []),
        ("{:02}/01/2024 08:00", ["--time_format", "%d/%m/%Y %H:%M"]),
    ],
)
def test_time_sorts_the_rows_and_a_gap_ends_an_episode(converted, form, flags):
    text = "t,x\n" + "".join(f"{form.format(day)},{day},\n" for day in (12, 1, 3, 11, 2, 10))
    text = text.replace("t,x", "t,x,u").replace(",\n", ",0.5\n")
    found = converted(text, *flags, base="--observations x --actions u --reward x --time t")
    assert found["rewards"].tolist() == [1, 2, 3, 10, 11, 12]
    assert np.flatnonzero(found["timeouts"]).tolist() == [2, 5]


FAULTS = {
    "row 5, column temp_in, is empty": "Title\n\n" + CLEAN.replace("20.5", ""),
    "row 4, column profit, has 'n/a'": CLEAN.replace(",3,1", ",n/a,1"),
    "row 2, column level, has 'nan'": CLEAN.replace("1.5", "nan"),
    "row 3, column level, has '1,25'": CLEAN.replace("1.25", '"1,25"'),
    "row 3 has more cells": CLEAN.replace("1.25", "1,25"),
    "row 4, column failed, has '2'": CLEAN.replace(",3,1", ",3,2"),
    "row 5, column batch, is empty": CLEAN.replace("10,5,", ",5,"),
    "nothing named profit; did you mean profits?": CLEAN.replace("profit", "profits"),
    "two columns are named level": CLEAN.replace("time", "level"),
    "row 2 and row 3 have the same time": CLEAN.replace("9,10,", "9,0,"),
    "give --time_format": HEADER + "\n9,01/02/2024,1,1,1,1,1,0",
    "say which is --decimal": HEADER.replace(",", ";") + "\n1;1;1,234;1;1;1;1;0",
    "Name its --encoding": CLEAN.encode("utf-16"),
    "it has no rows": HEADER,
    "row 3 has a quotation mark": CLEAN.replace("9,10,", '9,",').replace("10,5,", '10,",'),
    "row 5 has a quotation mark": CLEAN.replace("10,5,", '10,",'),
    "row 2 has more cells": f"{HEADER},note\n9,0,1,234,20,1234,0.1,1,0,\n9,1,1,20,1234,0.1,1,0,",
    "has 1.234, whose mark": HEADER.replace(",", "\t") + "\n1\t7,5\t1.234\t1\t1\t1\t1\t0",
    "row 4 goes back to an earlier episode's label": in_order(0, 3, 1, 4, 2),
    "row 7 looks like a total": CLEAN + "10,Total,9,100,5236,1.5,13.5,0",
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_named_and_nothing_is_written(converted, tmp_path, fault):
    assert fault in refusal(converted, FAULTS[fault], *["--time", "time"] * ("time" in fault))
    assert [path.name for path in tmp_path.iterdir()] == ["log.csv"]


def test_a_table_without_flags_lists_its_columns(converted):
    assert "--reward. It has: batch, time, level" in refusal(converted, CLEAN, base="")


def table(header, *columns):
    return "\n".join([header, *(",".join(map(str, row)) for row in zip(*columns, strict=True))])


def ends(found):
    return np.flatnonzero(found["timeouts"] | found["terminals"]).tolist()


def columns(tmp_path):
    with h5py.File(tmp_path / "out.hdf5") as file:
        return json.loads(file["metadata/columns"][()])


PLAIN = "--observations x --actions u --reward r"


def test_labels_that_come_back(converted):
    np.testing.assert_equal(converted(in_order(0, 3, 1, 4, 2), "--recurring", "same"), EXPECTED)
    two_days = table("b,x,u,r", [1, 1, 2, 2] * 2, range(8), range(8), [1] * 8)
    found = converted(two_days, "--episode", "b", "--recurring", "new", base=PLAIN)
    assert (found["observations"][:, 0].tolist(), ends(found)) == ([*range(8)], [1, 3, 5, 7])


def test_a_profit_on_each_last_row_is_not_lost(converted, capsys):
    log = table("b,x,u,r", np.arange(12) // 4, range(12), range(12), [0, 0, 0, 52] * 3)
    base = f"{PLAIN} --episode b"
    assert "100% of its reward is on the last rows" in refusal(converted, log, base=base)
    assert "100% of its reward" in refusal(converted, log, "--done", "timeout", base=base)
    found = converted(log, "--done", "terminal", base=base)
    assert found["rewards"][found["terminals"]].tolist() == [52] * 3
    assert (
        "12 rows of 12\n  3 episodes, 3 terminals\n  a mean return of 52" in capsys.readouterr().out
    )


def test_a_formula_reads_this_row_and_the_next_in_its_episode(converted):
    formula = 'CASE WHEN failed = 1 THEN -10 ELSE "next.level" - Level / 2 END'
    found = converted(in_order(4, 2, 0, 3, 1), "--time", "time", "--reward", formula)
    assert found["rewards"].tolist() == [0.5, 0.375, -10, 1.5, 1.375]
    assert converted(CLEAN, "--reward", "next.profit")["rewards"].tolist() == [2.5, 3, 3, 5, 5]
    for formula, cause in [
        ("1 / (level - 1)", "the reward of row 4 is no finite number"),
        ("level cost", "nothing named level cost"),
        ("next.level - 1", "with the quotes"),
        ("__import__('os')", "no column, nor a formula"),
    ]:
        assert cause in refusal(converted, CLEAN, "--reward", formula)


def test_a_reward_may_begin_with_a_minus(converted):
    found = converted(CLEAN, base="--observations level --actions valve --reward -profit")
    np.testing.assert_equal(found["rewards"], -EXPECTED["rewards"])


def test_each_file_ends_an_episode_and_has_its_own_order_of_columns(tmp_path):
    (tmp_path / "1.csv").write_text("x,u,r\n1,0.1,5\n2,0.2,6")
    (tmp_path / "2.csv").write_text("r;x;u\n7;3;0.3\n8;4;0.4")
    words = [*map(str, sorted(tmp_path.iterdir())), *PLAIN.split(), f"--output={tmp_path}/out.h5"]
    convert.main(words)
    with h5py.File(tmp_path / "out.h5") as file:
        assert file["observations"][:, 0].tolist() == [1, 2, 3, 4]
        assert file["timeouts"][:].tolist() == [False, True, False, True]
    (tmp_path / "2.csv").write_text("r;x;u\n7;3;0.3\n8;oops;0.4")
    assert f"row 3 of {tmp_path}/2.csv, column x" in refusal(convert.main, [*words, "--overwrite"])


def test_lists_in_parquet(converted, tmp_path):
    cells = {"x": [[1, 2], [3, 4], [5, 6]], "u": [[0.5], [1.5], [2.5]], "r": [1, 2, 3]}
    pl.DataFrame(cells).cast({"u": pl.Array(pl.Float32, 1)}).write_parquet(tmp_path / "a.pq")
    found = converted(None, name="a.pq", base=PLAIN)
    assert (found["observations"].tolist(), found["actions"].tolist()) == (cells["x"], cells["u"])
    assert columns(tmp_path)["observations"] == ["x[0]", "x[1]"]
    pl.DataFrame(cells | {"x": [[1, 2], [3], [5, 6]]}).write_parquet(tmp_path / "a.pq")
    assert "row 2, column x, has [3]" in refusal(converted, None, name="a.pq", base=PLAIN)


def test_text_and_history_are_built_as_the_metadata_says(converted, tmp_path):
    log = {"b": [1] * 4 + [2] * 4, "x": range(8), "mode": ["on", "Öl"] * 4, "u": range(10, 18)}
    flags = "--observations x mode --actions u --reward x --episode b --history 2"
    found = converted(table(",".join(log), *log.values()), base=flags)

    def entry(recipe, row):
        cell = log[recipe["column"]][row - recipe.get("steps_ago", 0)]
        return cell == recipe["equals"] if "equals" in recipe else cell

    inputs = columns(tmp_path)["inputs"]
    assert found["observations"].tolist() == [[entry(x, i) for x in inputs] for i in (2, 3, 6, 7)]
    assert columns(tmp_path)["observations"][2:7:4] == ["mode=Öl", "u[t-1]"]
    assert (len(inputs), ends(found)) == (11, [1, 3])
    spelled = table("x,u,r", ["Off", "OFF."], [1, 2], [1, 2])
    assert "has both 'OFF.' and 'Off'" in refusal(converted, spelled, base=PLAIN)
    with_units = table("x,u,r", ["20 %", "30 %"], [1, 2], [1, 2])
    assert "has '20 %', which is not a number" in refusal(converted, with_units, base=PLAIN)


@pytest.mark.parametrize("column", range(5))
def test_a_bad_cell_ends_the_episode_if_asked(converted, capsys, column):
    rows = [[i, i + 0.5, 1, 7, f"2024-01-{i + 1:02}"] for i in range(9)]
    rows[4][column] = ""
    log, base = table("x,u,r,b,t", *zip(*rows, strict=True)), f"{PLAIN} --episode b --time t"
    assert "--skip_bad_rows" in refusal(converted, log, base=base)
    found = converted(log, "--skip_bad_rows", base=base)
    assert (found["observations"][:, 0].tolist(), ends(found)) == ([0, 1, 2, 3, 5, 6, 7, 8], [3, 7])
    assert "6 rows of 9\n    without 1 that have a bad cell" in capsys.readouterr().out


@pytest.mark.parametrize("minutes", [60, 15, 7])
@pytest.mark.parametrize("newest_first", [False, True])
def test_the_autumn_clock_change(converted, minutes, newest_first):
    start, zone = datetime(2024, 10, 26, 22, tzinfo=UTC), ZoneInfo("Europe/Berlin")
    steps = range(40)[:: -1 if newest_first else 1]
    times = [f"{(start + timedelta(minutes=minutes * i)).astimezone(zone):%F %T}" for i in steps]
    log, base = table("t,x,u,r", times, steps, steps, steps), f"{PLAIN} --time t"
    assert "--time_zone" in refusal(converted, log, base=base)
    found = converted(log, "--time_zone", "Europe/Berlin", base=base)
    assert (found["rewards"].tolist(), ends(found)) == ([*range(40)], [39])


def test_a_fraction_of_a_second_is_no_count_of_nanoseconds(converted, capsys):
    times = [f"31/01/2024 08:00:0{i / 4:.3f}" for i in range(9)]
    flags = "--time", "t", "--time_format", "%d/%m/%Y %H:%M:%S.%f"
    assert ends(converted(table("t,x,u,r", times, *[range(9)] * 3), *flags, base=PLAIN)) == [8]
    assert "the usual step is 0.25," in capsys.readouterr().out


@pytest.mark.parametrize("slow", [40, 70])
def test_two_rates_are_asked_about(converted, slow):
    times = np.cumsum([1] * (100 - slow) + [5] * slow)
    log, base = table("t,x,u,r", times, *[range(100)] * 3), f"{PLAIN} --time t"
    assert "--max_gap" in refusal(converted, log, base=base)
    assert ends(converted(log, "--max_gap", "6", base=base)) == [99]


@pytest.mark.parametrize("codes", [[-9999], [-9999, 9999], [-999] * 30])
def test_a_loggers_error_code(converted, codes):
    readings = np.random.default_rng(0).normal(1, 0.2, 500)
    readings[100 : 100 + len(codes)] = codes
    log = table("x,u,r", readings, range(500), range(500))
    assert f"row 102, column x, has {codes[0]}" in refusal(converted, log, base=PLAIN)
    found = converted(log, "--outliers", "drop", base=PLAIN)
    assert (ends(found), found["observations"].min() > 0) == ([99, 499 - len(codes)], True)
    assert converted(log, "--outliers", "keep", base=PLAIN)["observations"].min() == codes[0]


def test_a_total_is_left_out_if_asked_and_a_mode_may_have_its_name(converted):
    found = converted(CLEAN + "Total,,9,100,5236,1.5,13.5,", "--skip_bad_rows")
    np.testing.assert_equal(found, EXPECTED)
    log = table("x,u,r", ["Low", "Average"] * 3, range(6), range(6))
    assert converted(log, base=PLAIN)["observations"][:, 0].tolist() == [0, 1] * 3


def test_a_real_heater_rigs_log(converted, reference_dir):
    flags = "--time time* --observations temperature* --actions heater*"
    reward = '-abs("next.Temperature 1 (degC)" - 40)'
    log = (reference_dir / "data/logs/tclab.txt").read_bytes()
    found = converted(log, "--reward", reward, base=flags, name="tclab.txt")
    assert (found["observations"].shape, ends(found)) == ((599, 2), [598])
    assert found["rewards"][0] == pytest.approx(20.8 - 40)
