"""95% confidence intervals of what random samples estimate: a mean, a quantile and a proportion."""

from collections.abc import Sequence
from math import ceil, inf, sqrt
from typing import NamedTuple

import numpy as np

from rackfabric.base.arrays import Floats

_TAIL = 0.025  # the chance that the truth lies beyond one end


class SampleEstimate(NamedTuple):
    """A value with its confidence interval. What the samples are too few to tell is None."""

    value: float | None
    low: float | None
    high: float | None


def margin_of_mean(values: Floats, around: float | None = None) -> float:
    """Return half the width of Student's interval for independent values, or inf for a single one.

    Their scatter is taken around their mean, unless a better estimate is given as `around`.
    """
    from scipy.special import stdtrit

    if (count := len(values)) < 2:
        return inf
    deviations = values - (values.mean() if around is None else around)
    return float(stdtrit(count - 1, 1 - _TAIL)) * sqrt(deviations @ deviations / (count - 1) / count)


def quantile(values: Sequence[float], share: float) -> SampleEstimate:
    """Return the smallest value that `share` of the values do not exceed, with its confidence interval.

    The number of values below the true quantile follows a binomial distribution, which tells which two sorted
    values bound it. So the interval assumes nothing about the values' own distribution.
    """
    from scipy.special import bdtr

    ordered, count = sorted(values), len(values)
    if not count:
        return SampleEstimate(None, None, None)
    at_most = bdtr(np.arange(count + 1), count, share)
    low, high = int(np.searchsorted(at_most, _TAIL, "right")) - 1, int(np.searchsorted(at_most, 1 - _TAIL))
    return SampleEstimate(
        ordered[ceil(share * count - 1e-9) - 1],
        ordered[low] if low >= 0 else None,
        ordered[high] if high < count else None,
    )


def proportion(hits: int, trials: int) -> SampleEstimate:
    """Return `hits / trials` with its exact (Clopper-Pearson) confidence interval."""
    from scipy.special import betaincinv

    low = float(betaincinv(hits, trials - hits + 1, _TAIL)) if hits else 0.0
    high = float(betaincinv(hits + 1, trials - hits, 1 - _TAIL)) if hits < trials else 1.0
    return SampleEstimate(hits / trials, low, high)
