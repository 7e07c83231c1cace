"""tools/convert.py, on tables of logs as people save them."""

import json
from datetime import datetime, timedelta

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
    "interleaved": in_order(0, 3, 1, 4, 2),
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
    "rows 2 and 3 have the same time": CLEAN.replace("9,10,", "9,0,"),
    "give --time_format": CLEAN.replace("9,0,", "9,01/02/2024,"),
    "say which is --decimal": HEADER.replace(",", ";") + "\n1;1;1,234;1;1;1;1;0",
    "not UTF-8": CLEAN.encode("utf-16"),
    "it has no rows": HEADER,
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_named_and_nothing_is_written(converted, tmp_path, fault):
    assert fault in refusal(converted, FAULTS[fault], *["--time", "time"] * ("time" in fault))
    assert [path.name for path in tmp_path.iterdir()] == ["log.csv"]


def test_a_table_without_flags_lists_its_columns(converted):
    assert "--reward. It has: batch, time, level" in refusal(converted, CLEAN, base="")
