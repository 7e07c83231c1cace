"""Turns a log's local times into seconds, across the night in which the clocks go back."""

from typing import Literal

import numpy as np
import polars as pl

from support.sources.sheets import Sheet

HOURS, MONTHS = [23, 0, 1, 2, 3], [2, 3, 4, 9, 10, 11]  # in which clocks go back somewhere


def seconds(sheet: Sheet, name: str, form: str, zone: str, labels: np.ndarray) -> np.ndarray:
    """Of the hour that comes twice, the order of an episode's rows says which pass each is in."""
    times, is_local = sheet.times(name, form)
    if zone and not is_local:
        raise ValueError(f"--time_zone is for dates that have no zone, and {name} has none such")
    if not times.dtype.is_temporal():
        return times.to_numpy()
    table = pl.DataFrame({"time": times, "label": labels})
    time = pl.col("time")
    steps = table.select(time.dt.epoch("us").diff().over("label"))[:, 0].to_numpy() / 1e6
    is_forward = (steps > 0).sum() >= (steps < 0).sum()  # or else the newest row comes first
    steps = steps if is_forward else -steps
    goes_back = (steps <= 0) & (steps >= -3600)
    if zone:
        passes: list[Literal["earliest", "latest"]] = ["earliest", "latest"]
        early, late = (
            times.dt.replace_time_zone(zone, ambiguous=x, non_existent="null")
            for x in (passes if is_forward else passes[::-1])
        )
        sheet.require(name, early.is_not_null(), f"a time that exists in {zone}")
        twice = (early != late).fill_null(False)
        table = table.with_columns(turn=twice & pl.Series(goes_back))
        count = table.select(pl.col("turn").cum_sum().over("label", time.dt.date()))[:, 0]
        sheet.require(name, ~twice | (count <= 1), "in order in the hour that comes twice")
        times = late.zip_with(count > 0, early)
    elif is_local:
        doubt = goes_back & np.isin(times.dt.hour(), HOURS) & np.isin(times.dt.month(), MONTHS)
        if doubt.any():
            raise ValueError(
                f"at {sheet.where(int(doubt.argmax()))} the time goes back or repeats, as at a "
                "clock change. Give the log's --time_zone, such as Europe/Berlin, or UTC for none"
            )
    return times.dt.epoch("us").to_numpy() / 1e6
