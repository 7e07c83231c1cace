"""Reads CSV, TSV and Parquet files as spreadsheets and loggers save them.

What is wrong with one raises a ValueError, which names the row as a spreadsheet numbers it.
"""

import csv
import io
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

import numpy as np
import polars as pl

from support.common import matching

SEPARATORS = ",;\t|"
TRUTH = {"true": "1", "yes": "1", "false": "0", "no": "0"}
# Numbers as each decimal mark writes them, with the other mark or a space between thousands.
NUMBER = {
    mark: rf"^[+-]?(?:\d*|[1-9]\d{{0,2}}(?:[{other}' \x{{a0}}\x{{202f}}]\d{{3}})+)"
    rf"(?:[{mark}]\d*)?(?:[eE][+-]?\d+)?$"
    for mark, other in (".,", ",.")
}


def find_header(text: str, wanted: Sequence[str]) -> tuple[str, list[str], int, int]:
    """The row near the top with the most wanted names: its separator, cells, row and last line."""
    candidates = []
    for separator in SEPARATORS:
        reader = csv.reader(io.StringIO(text[:500_000]), delimiter=separator, skipinitialspace=True)
        for row, cells in enumerate(islice(reader, 50), 1):
            found = sum(bool(matching(pattern, cells)) for pattern in wanted)
            merit = found, sum(map(bool, cells)) * (not found), -row
            candidates.append((merit, (separator, cells, row, reader.line_num)))
    if not candidates:
        raise ValueError("it is empty")
    return max(candidates, key=lambda candidate: candidate[0])[1]


class Sheet:
    """A table's cells. `wanted` holds names or patterns by which its header is known."""

    def __init__(self, path: Path, wanted: Sequence[str], encoding: str = "utf-8-sig") -> None:
        self.separator = self.decimal = ""
        if path.suffix.lower() in (".parquet", ".pq"):
            cells, first = pl.read_parquet(path.read_bytes()), 1
            names = cells.columns
        else:
            names, cells, first = self.read_text(path, wanted, encoding)
        self.names = [name.strip() for name in names]
        cells = cells.with_columns(pl.col(pl.String).str.strip_chars().replace("", None))
        used = ~cells.select(pl.all_horizontal(pl.all().is_null())).to_series()
        if self.separator:  # files that were joined repeat their header
            repeats = [pl.nth(i).eq_missing(name or None) for i, name in enumerate(self.names)]
            used &= ~cells.select(pl.all_horizontal(repeats)).to_series()
        self.cells, self.rows = cells.filter(used), first + np.flatnonzero(used)
        if self.separator and (spilled := self.cells[:, -1].is_not_null()).any():
            raise ValueError(f"row {self.rows[spilled.arg_max()]} has more cells than the header")
        if not len(self.rows):
            raise ValueError("it has no rows")

    def read_text(
        self, path: Path, wanted: Sequence[str], encoding: str
    ) -> tuple[list[str], pl.DataFrame, int]:
        """The header, the cells below it with a spare column, and their first row's number."""
        try:
            text = path.read_text(encoding=encoding)
        except UnicodeError:
            raise ValueError("it is not UTF-8 text. Save it as CSV UTF-8") from None
        self.separator, names, row, lines = find_header(text, wanted)
        body = f"{text}\n".split("\n", lines)[-1]
        try:
            cells = pl.read_csv(
                f"{self.separator * len(names)}\n{body}".encode(),
                has_header=False,
                separator=self.separator,
                infer_schema=False,
                truncate_ragged_lines=True,
            )
        except pl.exceptions.ComputeError:
            raise ValueError('a cell has a quotation mark (") that is not closed') from None
        return names, cells, row

    def column(self, name: str) -> pl.Series:
        if self.names.count(name) > 1:
            raise ValueError(f"two columns are named {name}")
        return self.cells[:, self.names.index(name)]

    def require(self, name: str, good: pl.Series, expected: str) -> None:
        if not (good := good.fill_null(False)).all():
            i = int(np.argmin(good.to_numpy()))
            value = self.column(name)[i]
            fault = "is empty" if value is None else f"has {value!r}, which is not {expected}"
            raise ValueError(f"row {self.rows[i]}, column {name}, {fault}")

    def choose_decimal(self, names: Sequence[str], given: str = "") -> None:
        """The mark that some number of these columns leaves no doubt of. 1,234 could be either."""
        columns = {name: x for name in names if (x := self.column(name)).dtype == pl.String}
        self.decimal = given or "."
        doubt = ""
        for name, column in {} if given else columns.items():
            marked = column.str.contains("[.,]")
            fits = {mark: marked & column.str.contains(form) for mark, form in NUMBER.items()}
            if (decisive := (fits["."] ^ fits[","]).arg_true()).len():
                self.decimal = "." if fits["."][decisive[0]] else ","
                return
            either = fits[","] & (column.str.contains(",") | (self.separator == ";"))
            if either.any() and not doubt:
                i = either.arg_true()[0]
                doubt = f"row {self.rows[i]}, column {name}, has {column[i]}"
        if doubt:
            raise ValueError(f"{doubt}, whose mark may be for thousands; say which is --decimal")

    def parse(self, column: pl.Series) -> pl.Series:
        """Null where a cell is no number."""
        if column.dtype != pl.String:
            return column.cast(pl.Float64, strict=False)
        if self.decimal != "," and not (plain := column.cast(pl.Float64, strict=False)).has_nulls():
            return plain
        mark = self.decimal or "."
        text = column.str.to_lowercase().replace(TRUTH).str.replace("\N{MINUS SIGN}", "-")
        digits = text.str.replace_all(rf"[^\de+\-{mark}]", "").str.replace(",", ".", literal=True)
        return digits.cast(pl.Float64, strict=False).set(~text.str.contains(NUMBER[mark]), None)

    def numbers(self, name: str, optional: bool = False) -> np.ndarray:
        """An empty cell of an optional column is NaN."""
        values = self.parse(column := self.column(name))
        good = (values.abs() <= np.finfo(np.float32).max) | (column.is_null() & optional)
        self.require(name, good, f"a number such as 1{self.decimal or '.'}5")
        return values.to_numpy()

    def flags(self, name: str) -> np.ndarray:
        values = self.parse(self.column(name))
        self.require(name, values.is_in([0.0, 1.0]), "0, 1, true or false")
        return values.to_numpy() == 1

    def text(self, name: str) -> pl.Series:
        column = self.column(name).cast(pl.String)
        self.require(name, column.is_not_null(), "text")
        return column

    def labels(self, name: str) -> np.ndarray:
        """The rank of each cell's text among the column's, with 9 before 10."""
        text = self.text(name)
        return (
            text.str.pad_start(int(text.str.len_chars().to_numpy().max())).rank("dense").to_numpy()
        )

    def times(self, name: str, form: str = "") -> np.ndarray:
        """Numbers as they are, and dates in seconds."""
        column = self.column(name)
        if column.dtype == pl.String and (form or self.parse(column.head(1)).has_nulls()):
            expected = "a time such as 2024-01-31 08:00:00; for another form, give --time_format"
            if not form:  # 01/02/2024 could be in January or in February
                self.require(name, column.str.contains(r"^\d{4}\D"), expected)
                column = column.str.replace(r"^(.{10})$", "$1 00:00:00")
            column = column.str.to_datetime(form or None, strict=False, time_zone="UTC")
            self.require(
                name, column.is_not_null(), f"a time of the form {form}" if form else expected
            )
        if not column.dtype.is_temporal():
            return self.numbers(name)
        self.require(name, column.is_not_null(), "a time")
        return column.cast(pl.Datetime("us")).dt.epoch("us").to_numpy() / 1e6
