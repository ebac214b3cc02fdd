"""Estimates from trials, each with a 95% confidence interval that assumes no distribution."""

from collections.abc import Sequence
from math import ceil

import numpy as np
from scipy.special import bdtr, betaincinv

CONFIDENCE = 0.95
_TAIL = (1 - CONFIDENCE) / 2
Estimate = tuple[float | None, float | None, float | None]  # the value, and its interval's low and high ends


def quantile(values: Sequence[float], share: float) -> Estimate:
    """Return the smallest value that `share` of the values do not exceed, with its confidence interval.

    The number of values below the true quantile follows a binomial distribution, which tells which two sorted
    values bound it. An end of the interval is None if there are too few trials to find it.
    """
    ordered, count = sorted(values), len(values)
    if not count:
        return None, None, None
    at_most = bdtr(np.arange(count + 1), count, share)
    low, high = int(np.searchsorted(at_most, _TAIL, "right")) - 1, int(np.searchsorted(at_most, 1 - _TAIL))
    return (
        ordered[ceil(share * count - 1e-9) - 1],
        ordered[low] if low >= 0 else None,
        ordered[high] if high < count else None,
    )


def proportion(hits: int, trials: int) -> Estimate:
    """Return `hits / trials` with its exact (Clopper-Pearson) confidence interval."""
    low = float(betaincinv(hits, trials - hits + 1, _TAIL)) if hits else 0.0
    high = float(betaincinv(hits + 1, trials - hits, 1 - _TAIL)) if hits < trials else 1.0
    return hits / trials, low, high
