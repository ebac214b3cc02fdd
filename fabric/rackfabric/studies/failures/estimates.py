"""Estimates from trials, each with a 95% confidence interval that assumes no distribution."""

from collections.abc import Sequence
from math import ceil

import numpy as np
from scipy.special import bdtr, betaincinv

CONFIDENCE = 0.95
_TAIL = (1 - CONFIDENCE) / 2
Estimate = tuple[float | None, float | None, float | None]  # the value, and its interval's low and high ends


def quantile(values: Sequence[float], share: float) -> Estimate:
    """Return the least value that `share` of them do not exceed. Too few trials leave an end unknown.

    The count of values below the true quantile is binomial, which says between which two it lies.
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


def chance(hits: int, trials: int) -> Estimate:
    """Return a share of trials, with Clopper and Pearson's exact interval."""
    low = float(betaincinv(hits, trials - hits + 1, _TAIL)) if hits else 0.0
    high = float(betaincinv(hits + 1, trials - hits, 1 - _TAIL)) if hits < trials else 1.0
    return hits / trials, low, high
