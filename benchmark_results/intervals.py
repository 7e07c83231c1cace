"""Means over seeds, and differences between them, with 95% intervals."""

from collections.abc import Sequence

import numpy as np
from scipy import stats

Sample = Sequence[float]


def weighted_sum(terms: list[tuple[float, Sample]]) -> tuple[float, float]:
    """A weighted sum of independent samples' means, and half the width of its interval, by Welch
    and Satterthwaite."""
    variances = np.array(
        [weight**2 * np.var(sample, ddof=1) / len(sample) for weight, sample in terms]
    )
    total = sum(weight * float(np.mean(sample)) for weight, sample in terms)
    if not variances.any():
        return total, 0.0
    freedom = variances.sum() ** 2 / (variances**2 / [len(sample) - 1 for _, sample in terms]).sum()
    return total, float(stats.t.ppf(0.975, freedom) * np.sqrt(variances.sum()))


def mean(sample: Sample) -> str:
    centre, half = weighted_sum([(1, sample)])
    digits = 2 if abs(centre) < 10 else 0
    return f"{centre:z.{digits}f} ({centre - half:z.{digits}f} to {centre + half:z.{digits}f})"


def difference(tasks: list[tuple[Sample, Sample]]) -> str:
    """One arm less another, averaged over the tasks.

    The tasks are taken as given, and only the seeds as drawn.
    """
    centre, half = weighted_sum(
        [(sign / len(tasks), arms[sign < 0]) for arms in tasks for sign in (1, -1)]
    )
    return f"{centre:+z.1f} ({centre - half:z.1f} to {centre + half:z.1f})"
