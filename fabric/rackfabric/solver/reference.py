"""The solver in plain NumPy: water-filling from scratch at every event. Read this one first."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csc_array

Floats = NDArray[np.float64]

# Levels or times this close, relatively, are a tie that rounding has split.
TIE = 1e-13


class Progress(NamedTuple):
    elapsed_s: float
    finish_s: Floats
    """inf for a flow that has not finished."""
    remaining: Floats
    """Bytes left; exactly 0 for a flow that has finished."""


def max_min_rates(usage: csc_array, capacity: Floats) -> Floats:
    """Return each flow's max-min fair rate, in the unit of `capacity`."""
    usage = csc_array(usage, dtype=np.float64)
    rates = np.full(usage.shape[1], np.inf)
    rising = np.ones(usage.shape[1])
    spare = np.array(capacity, dtype=np.float64)
    while True:
        demand = usage @ rising
        level = np.divide(spare, demand, out=np.full(len(spare), np.inf), where=demand > 0)
        lowest = level.min(initial=np.inf)
        if lowest == np.inf:
            return rates
        stopped = (usage.T @ (level <= lowest * (1 + TIE)) > 0) & (rising > 0)
        rates[stopped] = lowest
        rising[stopped] = 0
        spare = np.maximum(spare - lowest * (usage @ stopped), lowest * (usage @ rising))


def advance(
    usage: csc_array, capacity: Floats, size: Floats, start: Floats, group: NDArray[np.int64], until_s: float
) -> Progress:
    remaining = np.array(size, dtype=np.float64)
    finish = np.full(len(size), np.inf)
    members = np.bincount(group)
    now = 0.0
    while True:
        finish[(remaining == 0) & (start <= now) & (finish == np.inf)] = now
        done = np.bincount(group[finish < np.inf], minlength=len(members))
        if now >= until_s or ((done == members) & (members > 0)).any():
            return Progress(now, finish, remaining)
        active = np.flatnonzero((start <= now) & (remaining > 0))
        rates = max_min_rates(usage[:, active], capacity)
        with np.errstate(divide="ignore"):
            ends = now + remaining[active] / rates
        then = min(ends.min(initial=np.inf), start[start > now].min(initial=np.inf), until_s)
        if then == np.inf:
            return Progress(np.inf, finish, remaining)
        going = ends > then * (1 + TIE)
        remaining[active[going]] -= rates[going] * (then - now)
        remaining[active[~going]] = 0
        now = float(then)


def finish_times(usage: csc_array, capacity: Floats, size: Floats, start: Floats | None = None) -> Floats:
    start = np.zeros(len(size)) if start is None else start
    return advance(csc_array(usage), capacity, size, start, np.zeros(len(size), np.int64), np.inf).finish_s
