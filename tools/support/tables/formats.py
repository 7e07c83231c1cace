"""A report's entries as Markdown, LaTeX and CSV. Names are escaped, so that they stay text."""

import csv
import io
import math
import re
from collections.abc import Callable
from dataclasses import astuple, fields

from support.common import inert
from support.tables.comparison import by_value, number
from support.tables.summary import Entry

LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # after the end of a row, a bracket or a star would be an option
    "]": "{]}",
    "*": "{*}",
    "±": r"$\pm$",
}


def cell_text(entry: Entry) -> str:
    size = max(abs(entry.mean), entry.std or 0)
    is_small = entry.unit == "return" and 0 < size < 10
    digits = 2 - math.floor(math.log10(size)) if is_small else 1  # three that count

    def rounded(value: float) -> str:
        return f"{value:z.{digits}f}"

    text = rounded(entry.mean) + ("" if entry.std is None else f" ± {rounded(entry.std)}")
    text += "" if entry.seeds is None else f" ({entry.seeds})"
    if entry.low is not None and entry.high is not None:
        text += f" ({rounded(entry.low)} to {rounded(entry.high)})"
    text += "" if entry.p_value is None else f", p={entry.p_value:.2g}"
    text += f", {entry.diverged} diverged" if entry.diverged else ""
    return f"{text}, {entry.runaway_q} with runaway Q" if entry.runaway_q else text


def layout(entries: list[Entry], escape: Callable[[str], str]) -> list[list[str]]:
    """A header, a row for each task, and the aggregates if there are any."""
    rows: dict[tuple[str, str], dict[tuple[bool, str], str]] = {}
    for entry in entries:
        label = {"total": "Total", "mean": "Mean", "iqm": "IQM"}.get(entry.kind, entry.task)
        label += ", return" if entry.unit == "return" else ""
        row = rows.setdefault((entry.task, label), {})
        row[entry.kind == "published", entry.method] = cell_text(entry)
    columns = sorted(
        {column for row in rows.values() for column in row}, key=lambda x: (x[0], by_value(x[1]))
    )
    table = [["Task", *(f"{x} (published)" if is_published else x for is_published, x in columns)]]
    table += [[label, *(row.get(x, "") for x in columns)] for (_, label), row in rows.items()]
    return [[escape(text) for text in row] for row in table]


def markdown(entries: list[Entry], notes: list[str]) -> str:
    def escape(text: str) -> str:  # an underscore within a word means nothing
        return re.sub(
            r"[\\`*\[\]<>|~&$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split())
        )

    header, *body = layout(entries, escape)
    lines = [
        f"| {' | '.join(row)} |" for row in (header, ["---", *["---:"] * (len(header) - 1)], *body)
    ]
    return "\n".join([*lines, "", *(f"- {escape(note)}" for note in notes)]) + "\n"


def latex(entries: list[Entry], notes: list[str]) -> str:
    table = layout(entries, lambda text: " ".join(text.split()).translate(str.maketrans(LATEX)))
    header, *body = (" & ".join(row) + r" \\" for row in table)
    tasks = len({(entry.task, entry.unit) for entry in entries if entry.task})
    aggregates = [r"\midrule", *body[tasks:]] if body[tasks:] else []
    lines = [f"% {' '.join(note.split())}" for note in (r"Needs \usepackage{booktabs}.", *notes)]
    lines += [
        rf"\begin{{tabular}}{{l{'r' * (len(table[0]) - 1)}}}",
        r"\toprule",
        header,
        r"\midrule",
        *body[:tasks],
    ]
    return "\n".join([*lines, *aggregates, r"\bottomrule", r"\end{tabular}"]) + "\n"


def as_csv(entries: list[Entry], notes: list[str]) -> str:
    """One line an entry, unrounded and without the notes. Each varied setting has a column."""
    names = [column.name for column in fields(Entry)][:-1]
    keys = sorted({key for entry in entries for key in entry.settings})
    writer = csv.writer(text := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerow(names + [inert(f"setting {key}" if key in names else key) for key in keys])
    for entry in entries:
        values = [entry.settings.get(key, "") for key in keys]
        numbers = [value if number(value) is None else number(value) for value in values]
        writer.writerow(map(inert, [*astuple(entry)[:-1], *numbers]))
    return text.getvalue()
