"""Puts logged rows into episodes, from their labels and their times."""

from itertools import pairwise
from typing import Any

import numpy as np

GAP = 1.5  # usual steps; a longer pause ends an episode


def arrange(
    rows: np.ndarray, labels: np.ndarray | None, times: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """The order of the rows, which of them then end an episode, and what a user should know.

    `rows` holds their numbers in the source. Episodes come in the order in which they begin.
    """
    labels = np.unique(0 * rows if labels is None else labels, return_inverse=True)[1]
    clock = rows if times is None else times
    starts = np.full(labels.max() + 1, np.inf)
    np.minimum.at(starts, labels, clock)
    order = np.lexsort([clock, labels, starts[labels]])
    goes_on = np.diff(labels[order]) == 0
    notes = ["the rows were reordered into episodes"] if (np.diff(order) != 1).any() else []
    if times is not None and goes_on.any():
        pauses = np.diff(times[order])
        if (same := goes_on & (pauses == 0)).any():
            first, second = rows[order[same.argmax() :][:2]]
            remedy = "Drop one, or name the column that tells them apart as --episode"
            raise ValueError(f"rows {first} and {second} have the same time. {remedy}")
        step = np.quantile(pauses[goes_on], 0.5, method="lower")
        gaps = goes_on & (pauses > GAP * step)
        notes.append(f"the usual step is {step:.6g}, and {gaps.sum():,} longer gaps end episodes")
        goes_on &= ~gaps
    return order, np.r_[~goes_on, True], notes


def timeouts_at(limit: int | None, terminals: np.ndarray) -> np.ndarray:
    """For data that marks only its terminals: an episode also ends at the step limit, if any."""
    timeouts = np.zeros(len(terminals), bool)
    if limit:
        for start, stop in pairwise([0, *(np.flatnonzero(terminals) + 1), len(terminals)]):
            timeouts[start + limit - 1 : stop : limit] = True
    return timeouts & (terminals.ravel() == 0)


def with_timeouts(dataset: dict[str, Any], limit: int | None) -> dict[str, Any]:
    """A task's dataset, with its time limits marked if nothing else shows them."""
    if "terminals" not in dataset or dataset.keys() & {"timeouts", "next_observations"}:
        return dataset
    return dataset | {"timeouts": timeouts_at(limit, dataset["terminals"])}
