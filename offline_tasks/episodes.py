"""Marks the time limits in data that lacks them."""

from itertools import pairwise
from typing import Any

import numpy as np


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
