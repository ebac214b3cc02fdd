"""The solver in plain NumPy: water-filling from scratch at every event. Read this one first.

`usage[resource, flow]` is how much of the resource one byte of the flow takes, so rates obey
`usage @ rates <= capacity`. All rates rise together, and a flow's stops when one of its resources fills.
Nothing here checks its input.
"""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csc_array

from rackfabric.base.arrays import Bools, Floats, Ints

# Rates or times with a relative difference below this count as equal: the difference is rounding error.
TIE = 1e-13


class Progress(NamedTuple):
    elapsed_s: float
    finish_s: Floats
    """inf for a flow that has not finished."""
    remaining: Floats
    """Bytes left; exactly 0 for a flow that has finished."""


class OutOfRounds(Exception):
    """`advance` needs more rounds of water-filling than it was allowed."""


def max_min_rates(usage: csc_array, capacity: Floats) -> Floats:
    """Return each flow's max-min fair rate, in the unit of `capacity`; inf for one that nothing limits."""
    return _fill(usage, capacity, np.ones(usage.shape[1], np.bool_), np.inf)[0]


def finish_times(usage: csc_array, capacity: Floats, size: Floats, start: Floats | None = None) -> Floats:
    """Return when each flow finishes; inf for one that never can."""
    start = np.zeros(len(size)) if start is None else start
    return advance(usage, capacity, size, start, np.zeros(len(size), np.int64), np.inf).finish_s


def advance(
    usage: csc_array,
    capacity: Floats,
    size: Floats,
    start: Floats,
    group: Ints,
    until_s: float,
    rounds: float = np.inf,
) -> Progress:
    """Run until all flows of any one group have finished, or until `until_s`, in at most so many `rounds`."""
    remaining = np.array(size, dtype=np.float64)
    finish = np.full(len(size), np.inf)
    unlimited = usage.T @ np.isfinite(capacity) == 0
    members = np.bincount(group)
    now = 0.0
    while True:
        ended = (start <= now) & (finish == np.inf) & ((remaining == 0) | unlimited)
        finish[ended], remaining[ended] = now, 0
        finished = np.bincount(group[finish < np.inf], minlength=len(members))
        if now >= until_s or ((finished == members) & (members > 0)).any():
            return Progress(now, finish, remaining)
        # Flows with n distinct rates usually end at n different times, which takes about n * n / 2 rounds
        # in all. Limiting this fill to sqrt(2 * rounds) gives up early on such a problem.
        rates, used = _fill(usage, capacity, (start <= now) & (remaining > 0), (2 * rounds) ** 0.5)
        rounds = max(rounds - used, 0)
        ends = now + np.divide(remaining, rates, out=np.full(len(rates), np.inf), where=rates > 0)
        if not now and _ends_ahead(ends, group, until_s) > rounds:
            raise OutOfRounds
        then = float(min(ends.min(initial=np.inf), start[start > now].min(initial=np.inf), until_s))
        if then == np.inf:
            return Progress(np.inf, finish, remaining)
        remaining = np.where(ends > then * (1 + TIE), remaining - rates * (then - now), 0.0)
        now = then


def _ends_ahead(ends: Floats, group: Ints, until_s: float) -> int:
    """Return at how many different times flows would end at their present rates, before any group has."""
    last = np.zeros(group.max(initial=0) + 1)
    np.maximum.at(last, group, ends)
    soon = np.sort(ends[ends < min(until_s, last[group].min(initial=np.inf))])
    return int(np.count_nonzero(soon[1:] > soon[:-1] * (1 + TIE)))


def _fill(usage: csc_array, capacity: Floats, running: Bools, most_rounds: float) -> tuple[Floats, int]:
    """Return the rates of the `running` flows, and the rounds taken. Each round fills one more level."""
    by_flow = usage.T
    rates = np.zeros(len(running))
    rising, spare = running, np.asarray(capacity, dtype=np.float64)
    level, rounds = 0.0, 0
    while (rounds := rounds + 1) <= most_rounds:
        demand = usage @ rising
        headroom = np.divide(spare, demand, out=np.full(len(demand), np.inf), where=demand > 0)
        rise = headroom.min(initial=np.inf)
        level += rise
        rates[rising] = level
        if rise < np.inf:
            rising = rising & (by_flow @ (headroom <= rise + TIE * level) == 0)
        if rise == np.inf or not rising.any():
            return rates, rounds
        spare = spare - rise * demand
    raise OutOfRounds
