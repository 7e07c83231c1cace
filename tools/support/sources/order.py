"""Puts logged rows into episodes, from their labels and their times."""

from argparse import Namespace
from collections.abc import Callable

import numpy as np

GAP = 1.5  # usual steps; a longer pause ends an episode


def settle_labels(labels: np.ndarray, args: Namespace, where: Callable[[int], str]) -> np.ndarray:
    """A label that comes back is of episodes that are interleaved, or of a count that restarts."""
    is_first = np.r_[True, labels[1:] != labels[:-1]]
    if args.recurring == "new":
        return is_first.cumsum()
    is_first[np.unique(labels, return_index=True)[1]] = False
    if is_first.any() and not args.recurring and (not args.time or args.done == "terminal"):
        raise ValueError(
            f"{where(int(is_first.argmax()))} goes back to an earlier episode's label. Pass "
            "--recurring same if that episode goes on, or --recurring new if labels are reused"
        )
    return labels


def find_gaps(pauses: np.ndarray, goes_on: np.ndarray, longest: float | None) -> np.ndarray:
    """Which of the pauses between rows end an episode."""
    step = np.quantile(pauses[goes_on], 0.5, method="lower")
    gaps = goes_on & (pauses > (longest or GAP * step))
    odd = goes_on & ((gaps & np.roll(gaps, 1)) | (pauses < step / GAP))
    if not longest and odd.sum() > max(2, 0.05 * goes_on.sum()):
        raise ValueError(
            f"its usual step is {step:.6g}, but {odd.sum():,} rows come about every "
            f"{np.median(pauses[odd]):.6g}. A policy acts at one rate, so resample the log, or "
            "pass --max_gap with the longest pause that still counts as one step"
        )
    print(f"note: the usual step is {step:.6g}, and {gaps.sum():,} longer gaps end episodes")
    return gaps


def arrange(
    labels: np.ndarray, times: np.ndarray | None, args: Namespace, where: Callable[[int], str]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The order of the rows; which of them then end an episode; and which end their label's last.

    Episodes come in the order in which they begin.
    """
    labels = np.unique(settle_labels(labels, args, where), return_inverse=True)[1]
    clock = np.arange(len(labels)) if times is None else times
    starts = np.full(labels.max() + 1, np.inf)
    np.minimum.at(starts, labels, clock)
    order = np.lexsort([clock, labels, starts[labels]])
    goes_on = np.diff(labels[order]) == 0
    is_last = np.r_[~goes_on, True]
    if (np.diff(order) != 1).any():
        print("note: the rows were reordered into episodes")
    if times is not None and goes_on.any():
        pauses = np.diff(times[order])
        if (same := goes_on & (pauses == 0)).any():
            first, second = map(where, order[same.argmax() :][:2])
            remedy = "If neither is a copy, name what tells them apart: --episode, or --recurring"
            raise ValueError(f"{first} and {second} have the same time. {remedy}")
        goes_on &= ~find_gaps(pauses, goes_on, args.max_gap)
    return order, np.r_[~goes_on, True], is_last
