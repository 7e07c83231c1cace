"""Reads CSV, TSV and Parquet files as spreadsheets and loggers save them.

What is wrong with one raises a ValueError, which names the row as a spreadsheet numbers it.
"""

import csv
import io
from collections import Counter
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
File = tuple[list[str], pl.DataFrame, str]  # the header; the cells, and `row`; the separator


def find_header(text: str, wanted: Sequence[str]) -> tuple[str, list[str], int]:
    """The row near the top with the most wanted names: its separator, cells and number."""
    candidates = []
    for separator in SEPARATORS:
        reader = csv.reader(io.StringIO(text[:130_000]), delimiter=separator, skipinitialspace=True)
        for row, cells in enumerate(islice(reader, 50), 1):
            found = sum(bool(matching(pattern, cells)) for pattern in wanted)
            merit = found, sum(map(bool, cells)) * (not found), -row
            candidates.append((merit, (separator, cells, row)))
    if not candidates:
        raise ValueError("it is empty")
    return max(candidates, key=lambda candidate: candidate[0])[1]


def read_text(path: Path, wanted: Sequence[str], encoding: str) -> File:
    try:
        text = path.read_text(encoding=encoding)
    except UnicodeError:
        remedy = "Name its --encoding, such as cp1252 or utf-16"
        raise ValueError(f"it is not {encoding.removesuffix('-sig')} text. {remedy}") from None
    separator, names, first = find_header(text, wanted)
    csv.field_size_limit(2**31 - 1)
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    width, rows = len(names), []
    for row, cells in enumerate(islice(reader, first, None), first + 1):
        if len(cells) > width and any(cells):
            raise ValueError(f"row {row} has more cells than the header: {len(cells)} for {width}")
        has_breaks = reader.line_num > row
        if has_breaks and any("\n" in x and x.count(separator) >= width - 1 for x in cells):
            raise ValueError(f'row {row} has a quotation mark (") that takes in the next rows')
        rows.append(tuple(cells) if len(cells) == width else (*cells, *[""] * width)[:width])
    table = pl.DataFrame(rows, {f"{i}": pl.String for i in range(width)}, orient="row")
    return names, table.with_row_index("row", first + 1), separator


def read_file(path: Path, wanted: Sequence[str], encoding: str) -> File:
    """Without its empty rows, and those that repeat the header, as in files that were joined."""
    if path.suffix.lower() in (".parquet", ".pq"):
        table, separator = pl.read_parquet(path.read_bytes()), ""
        names, table.columns = table.columns, [f"{i}" for i in range(table.width)]
        table = table.with_row_index("row", 1)
    else:
        names, table, separator = read_text(path, wanted, encoding)
    names = [name.strip() for name in names]
    table = table.with_columns(pl.col(pl.String).str.strip_chars().replace("", None))
    table = table.filter(~pl.all_horizontal(pl.exclude("row").is_null()))
    if separator:
        repeats = [pl.col(f"{i}").eq_missing(name or None) for i, name in enumerate(names)]
        table = table.filter(~pl.all_horizontal(repeats))
    if table.is_empty():
        raise ValueError("it has no rows")
    return names, table, separator


class Sheet:
    """The cells of some files, one after another. `wanted` holds names by which a header is known.

    With `skip`, a bad cell marks its row in `bad`. Otherwise it is refused, with the `remedy`.
    """

    def __init__(self, paths: list[Path], wanted: Sequence[str], encoding: str = "utf-8-sig"):
        self.paths, self.files = paths, []
        for path in paths:
            try:
                self.files.append(read_file(path, wanted, encoding))
            except ValueError as error:
                raise ValueError(f"{path}: {error}" if len(paths) > 1 else error) from None
        self.names = list(dict.fromkeys(name for names, _, _ in self.files for name in names))
        self.rows = np.concatenate([table["row"] for _, table, _ in self.files])
        self.file = np.repeat(range(len(paths)), [len(table) for _, table, _ in self.files])
        self.decimal, self.remedy, self.skip = ".", "", False
        self.bad, self.reasons = np.zeros(len(self.rows), bool), Counter[str]()

    def where(self, i: int) -> str:
        file = f" of {self.paths[self.file[i]]}" if len(self.paths) > 1 else ""
        return f"row {self.rows[i]}{file}"

    def column(self, name: str) -> pl.Series:
        parts = []
        for path, (names, table, _) in zip(self.paths, self.files, strict=True):
            if names.count(name) != 1:
                count = "two columns are" if name in names else "no column is"
                raise ValueError(f"{count} named {name} in {path}")
            parts.append(table.select(cell=f"{names.index(name)}"))
        return pl.concat(parts, how="vertical_relaxed").to_series()

    def anywhere(self, pattern: str) -> np.ndarray:
        """[rows]: some text cell, in a column that is used or not, matches."""
        found = pl.any_horizontal(pl.col("row") < 0, pl.col(pl.String).str.contains(pattern))
        return np.concatenate([x.select(found.fill_null(False))[:, 0] for _, x, _ in self.files])

    def mark(self, rows: np.ndarray, reason: str) -> None:
        self.reasons[reason] += int((rows & ~self.bad).sum())
        self.bad |= rows

    def require(self, name: str, good: pl.Series, expected: str) -> None:
        if not (wrong := ~good.fill_null(False).to_numpy() & ~self.bad).any():
            return
        if not self.skip or wrong.mean() > 0.5:
            value = self.column(name).slice(int(wrong.argmax()), 1).to_list()[0]
            fault = "is empty" if value is None else f"has {value!r}, which is not {expected}"
            remedy = self.remedy if wrong.mean() <= 0.5 else ""
            raise ValueError(f"{self.where(int(wrong.argmax()))}, column {name}, {fault}{remedy}")
        self.mark(wrong, f"have a bad cell in {name}")

    def choose_decimal(self, names: Sequence[str], given: str = "") -> None:
        """The mark that some number of these columns leaves no doubt of. 1,234 could be either."""
        columns = {name: x for name in names if (x := self.column(name)).dtype == pl.String}
        self.decimal, doubt = given or ".", ""
        for name, column in {} if given else columns.items():
            marked = column.str.contains("[.,]")
            fits = {mark: marked & column.str.contains(form) for mark, form in NUMBER.items()}
            if (decisive := (fits["."] ^ fits[","]).arg_true()).len():
                self.decimal = "." if fits["."][decisive[0]] else ","
                return
            if not doubt and (either := fits[","].arg_true()).len():
                doubt = f"{self.where(either[0])}, column {name}, has {column[either[0]]}"
        has_commas = {separator for _, _, separator in self.files} == {","}
        if doubt and (not has_commas or self.anywhere(r"^[+-]?[\d.]+,\d").any()):
            raise ValueError(f"{doubt}, whose mark may be for thousands; say which is --decimal")

    def parse(self, column: pl.Series) -> pl.Series:
        """Null where a cell is no number."""
        if column.dtype != pl.String:
            return column.cast(pl.Float64, strict=False)
        if self.decimal != "," and not (plain := column.cast(pl.Float64, strict=False)).has_nulls():
            return plain
        text = column.str.to_lowercase().replace(TRUTH).str.replace("\N{MINUS SIGN}", "-")
        digits = text.str.replace_all(rf"[^\de+\-{self.decimal}]", "").str.replace(",", ".")
        fits = text.str.contains(NUMBER[self.decimal]).fill_null(False)
        return digits.cast(pl.Float64, strict=False).set(~fits, None)

    def is_text(self, name: str) -> bool:
        """No cell is a number, or begins as one does, like `20 %`."""
        column = self.column(name)
        if column.dtype not in (pl.String, pl.Categorical, pl.Enum):
            return False
        text = column.cast(pl.String).drop_nulls()
        is_flag = text.str.to_lowercase().is_in(list(TRUTH)).all()
        return not (is_flag or text.str.contains(r"^\W*\d").any())

    def numbers(self, name: str, optional: bool = False) -> np.ndarray:
        """[rows], or [rows, size] for lists. An empty cell of an optional column is NaN."""
        column = self.column(name)
        parts = [column]
        if isinstance(column.dtype, pl.List | pl.Array):
            lists = column if column.dtype == pl.List else column.arr.to_list()
            size = max([1, *lists.list.len().drop_nulls().mode()])
            self.require(name, lists.list.len() == size, f"a list of {size} numbers")
            parts = [lists.list.get(i, null_on_oob=True) for i in range(size)]
        values = [self.parse(part) for part in parts]
        for part in values:
            good = (part.abs() <= np.finfo(np.float32).max) | (column.is_null() & optional)
            self.require(name, good, f"a number such as 1{self.decimal}5")
        return values[0].to_numpy() if parts[0] is column else np.column_stack(values)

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
        longest = int(text.str.len_chars().drop_nulls().to_numpy().max())
        return text.str.pad_start(longest).rank("dense").cast(pl.Float64).to_numpy()

    def times(self, name: str, form: str = "") -> tuple[pl.Series, bool]:
        """Numbers or datetimes, and whether they are dates with no time zone."""
        column = self.column(name)
        is_local = column.dtype == pl.Datetime and not getattr(column.dtype, "time_zone", None)
        if column.dtype == pl.String and (
            form or self.parse(column).null_count() > len(column) / 2
        ):
            expected = "a time such as 2024-01-31 08:00:00; for another form, give --time_format"
            if not form:  # 01/02/2024 could be in January or in February
                self.require(name, is_iso := column.str.contains(r"^\d{4}\D"), expected)
                column = column.set(~is_iso.fill_null(False), None)
                column = column.str.replace(r"^(.{10})$", "$1 00:00:00")
            if "%f" in (form := form.replace(".%f", "%.f")):  # which would count nanoseconds
                raise ValueError("in --time_format, write %3f for milliseconds, or %6f")
            is_local = not column.str.contains(r":\d\d(\.\d+)? ?(Z|UTC|[+-]\d\d:?\d*)$").any()
            column = column.str.to_datetime(form or None, strict=False, time_zone="UTC")
            expected = f"a time of the form {form}" if form else expected
            self.require(name, column.is_not_null(), expected)
        if not column.dtype.is_temporal():
            return pl.Series(self.numbers(name)), False
        self.require(name, column.is_not_null(), "a time")
        return column.cast(pl.Datetime("us")), is_local
