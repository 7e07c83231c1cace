"""Turns tables of logs into steps."""

import unicodedata
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from support.common import matching
from support.sources import clock, order, roles
from support.sources.sheets import Sheet
from support.sources.steps import Steps, far_out, outlier_message

TOTAL = r"(?i)^((grand |sub-?)?totals?|sum|average|mean):?$"
MOST_VALUES = 20  # of a text column
NEXT = "next."
Input = dict[str, Any]  # how a program builds one entry of the policy's input


def read_formula(text: str, names: list[str]) -> tuple[pl.Expr, dict[str, str]]:
    """The reward, and the column that each of the names in it stands for."""
    if matching(text.removeprefix(NEXT), names):
        formula = pl.col(text)
    else:
        try:
            formula = pl.sql_expr(text)
        except pl.exceptions.PolarsError as error:
            cause = str(error).partition("\n")[0]
            raise ValueError(f"{text} is no column, nor a formula: {cause}") from None
    terms = formula.meta.root_names()
    if "next" in terms and not matching("next", names):
        raise ValueError('in a formula, the next row\'s cell is "next.NAME", with the quotes')
    if formula.meta.output_name() not in (*terms, "literal"):  # to SQL, `a b` is a, renamed
        roles.resolve(text, names)
    own = {x: x if matching(x, names) else x.removeprefix(NEXT) for x in terms}
    return formula, {term: roles.resolve(name, names)[0] for term, name in own.items()}


def refuse_spellings(name: str, values: list[str]) -> None:
    """Two ways to type one value would become two entries."""
    seen: dict[str, str] = {}
    for value in values:
        plain = unicodedata.normalize("NFKC", value).casefold().strip(".\0")
        if seen.setdefault(plain, value) != value:
            raise ValueError(f"{name} has both {seen[plain]!a} and {value!a}; spell them alike")


class Table:
    """The used columns of a sheet. Their bad cells are refused, or their rows marked."""

    def __init__(self, sheet: Sheet, args: Namespace) -> None:
        self.sheet, self.args = sheet, args
        sheet.skip = args.skip_bad_rows
        sheet.remedy = ". --skip_bad_rows ends the episode at such a row, and goes on"
        totals = sheet.anywhere(TOTAL)
        if 0 < totals.sum() <= max(len(sheet.paths), 0.05 * len(totals)):  # or it is a mode's name
            if not sheet.skip:
                where = sheet.where(int(totals.argmax()))
                raise ValueError(f"{where} looks like a total, and not like a step{sheet.remedy}")
            sheet.mark(totals, "are totals")

    def numbers(self, name: str) -> np.ndarray:
        """[rows, size]"""
        sheet = self.sheet
        values = sheet.numbers(name).reshape(len(sheet.rows), -1)
        for column in [] if self.args.outliers == "keep" else values.T:
            if (far := far_out(np.where(sheet.bad, np.nan, column))).any():
                if not self.args.outliers:
                    i = int(far.argmax())
                    raise ValueError(outlier_message(sheet.where(i), name, column[i]))
                sheet.mark(far, f"have an outlier in {name}")
        return values

    def entries(self, names: list[str], text: bool) -> tuple[np.ndarray, list[Input]]:
        """[rows, entries]. A list gives one for each place, and a text for each of its values."""
        parts, inputs = [], list[Input]()
        for name in names:
            if text and self.sheet.is_text(name):
                column = self.sheet.text(name)
                values = column.filter(~self.sheet.bad).unique().sort().to_list()
                if len(values) > MOST_VALUES:
                    raise ValueError(f"{name} has {len(values):,} texts, of at most {MOST_VALUES}")
                refuse_spellings(name, values)
                parts += [column.eq_missing(value).to_numpy() for value in values]
                inputs += [{"column": name, "equals": value} for value in values]
            else:
                parts.append(numbers := self.numbers(name))
                is_list = self.sheet.column(name).dtype.is_nested()
                places = [{"index": i} for i in range(numbers.shape[1])] if is_list else [{}]
                inputs += [{"column": name} | place for place in places]
        return np.column_stack(parts).astype(np.float32), inputs

    def term(self, name: str) -> pl.Series:
        if self.sheet.is_text(name):
            return self.sheet.text(name)
        if (values := self.numbers(name)).shape[1] > 1:
            raise ValueError(f"{name} holds lists, and a reward needs single numbers")
        return pl.Series(values[:, 0])

    def in_order(self, chosen: roles.Chosen) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """What `order.arrange` gives. An episode also ends where a row could not be placed."""
        sheet, args, times = self.sheet, self.args, None
        labels = sheet.file * (len(sheet.rows) + 1.0)
        if "episode" in chosen:
            labels += sheet.labels(chosen["episode"][0])
        if "time" in chosen:
            times = clock.seconds(
                sheet, chosen["time"][0], args.time_format, args.time_zone, labels
            )
        is_lost = np.isnan(labels) if times is None else np.isnan(labels + times)
        placed = np.flatnonzero(~is_lost)
        times = None if times is None else times[placed]
        rows, ends, is_last = order.arrange(
            labels[placed], times, args, lambda i: sheet.where(placed[i])
        )
        ends[:-1] |= np.diff(is_lost.cumsum()[placed[rows]]) != 0
        return placed[rows], ends, is_last


def label(entry: Input) -> str:
    forms = {"column": "{}", "index": "[{}]", "equals": "={}", "steps_ago": "[t-{}]"}
    return "".join(forms[key].format(value) for key, value in entry.items())


def add_rewards(steps: Steps, sheet: Sheet, formula: pl.Expr, terms: dict[str, Any]) -> None:
    """An episode's last row has no next one, and stands in for it."""
    rows = steps.arrays.pop("rows")
    following = rows[np.arange(len(rows)) + ~steps.ends]
    cells = {x: column[following if is_next else rows] for x, (column, is_next) in terms.items()}
    table = pl.DataFrame(cells | {" ": rows}).with_columns(formula.cast(pl.Float32).alias(" "))
    steps.arrays["rewards"] = rewards = table[" "].to_numpy()
    if (wrong := ~np.isfinite(rewards)).any():
        raise ValueError(f"the reward of {sheet.where(rows[wrong.argmax()])} is no finite number")


def add_history(steps: Steps, inputs: list[Input], length: int) -> list[Input]:
    """`inputs` describes the observations and the actions. Returns what the history adds."""
    arrays, rows = steps.arrays, np.arange(len(steps.ends))
    both, lags = np.hstack([arrays["observations"], arrays["actions"]]), range(1, length + 1)
    earlier = [np.roll(both, lag, 0) for lag in lags]
    arrays["observations"] = np.hstack([arrays["observations"], *earlier])
    ages = rows - np.maximum.accumulate(rows * np.roll(steps.ends, 1))
    steps.drop(ages < length, "begin an episode, and so lack a history")
    return [entry | {"steps_ago": lag} for lag in lags for entry in inputs]


def read(paths: list[Path], args: Namespace) -> Steps:
    wanted = roles.patterns(args)
    sheet = Sheet(paths, [x for given in wanted.values() for x in given], args.encoding)
    if not {"observations", "actions", "rewards"} <= wanted.keys():
        has = ", ".join(sheet.names)
        raise ValueError(f"a table needs --observations, --actions and --reward. It has: {has}")
    (reward,) = wanted["rewards"]
    if not matching(reward, sheet.names):
        del wanted["rewards"]  # so that a * still takes a formula's columns
    chosen = roles.choose(wanted, sheet.names)
    formula, used = read_formula(chosen.get("rewards", [reward])[0], sheet.names)
    chosen["rewards"] = list(dict.fromkeys(used.values()))
    roles.say_what_is_used(chosen, sheet.names)
    ahead = {term for term in used if not matching(term, sheet.names)}
    if "next_observations" in chosen and (args.history or ahead):
        raise ValueError(
            "--next_observations cannot go with --history, or with `next.` in a reward"
        )
    numeric = [x for role in (*roles.SEVERAL, "rewards") for x in chosen.get(role, [])]
    sheet.choose_decimal(numeric, args.decimal)

    table = Table(sheet, args)
    arrays, inputs = {"rows": np.arange(len(sheet.rows))}, {}
    for role in (x for x in roles.SEVERAL if x in chosen):
        arrays[role], inputs[role] = table.entries(chosen[role], text=role != "actions")
    now, then = ([x.get("equals") for x in inputs.get(role, [])] for role in roles.SEVERAL[::2])
    if then and then != now:
        raise ValueError("--next_observations must match --observations, entry for entry")
    terms = {term: (table.term(name), term in ahead) for term, name in used.items()}
    for role in "terminals", "timeouts":
        arrays[role] = sheet.flags(*chosen[role]) if role in chosen else np.zeros_like(sheet.bad)

    rows, ends, is_last = table.in_order(chosen)
    arrays = {key: array[rows] for key, array in arrays.items()}
    if args.done == "terminal":
        arrays["terminals"] |= is_last
    arrays["timeouts"] = (arrays["timeouts"] | ends) & ~arrays["terminals"]
    more = f" and {len(paths) - 1} more" if paths[1:] else ""
    steps = Steps(arrays, f"the table {paths[0].name}{more}")
    steps.drop(sheet.bad[rows], "have a bad cell")
    steps.dropped = sheet.reasons
    add_rewards(steps, sheet, formula, terms)
    steps.settle_resets(args.reset_steps)

    described = inputs["observations"]
    if args.history:
        described = described + add_history(steps, described + inputs["actions"], args.history)
    steps.columns = {"observations": [*map(label, described)]}
    steps.columns["actions"] = [*map(label, inputs["actions"])]
    if any(len(entry) > 1 for entry in described):
        steps.columns["inputs"] = described
    return steps
