"""The solver in plain NumPy: water-filling from scratch at every event. Read this one first.

`usage[resource, flow]` is how much of the resource one byte of the flow takes, so rates obey
`usage @ rates <= capacity`. All rates rise together, and a flow's rate stops rising when one of its resources
fills. Nothing here checks its input.
"""

import numpy as np
from scipy.sparse import csc_array

from rackfabric.base.arrays import Bools, Floats, Ints

# Rates or times with a relative difference below this count as equal: the difference is rounding error.
TIE = 1e-13

# Loading compiled code takes about a second, so NumPy is tried first. It may use FEW_ROUNDS rounds of
# water-filling, or more if they fit in a budget of TRIAL_ENTRIES. A round is charged the number of entries
# in the matrix, plus ROUND_OVERHEAD_ENTRIES for the cost of calling NumPy.
FEW_ROUNDS = 15
ROUND_OVERHEAD_ENTRIES = 2_000
TRIAL_ENTRIES = 600_000


class OutOfRounds(Exception):
    """The problem needs more rounds of water-filling than NumPy was allowed."""


def max_min_rates(usage: csc_array, capacity: Floats, rounds: float = np.inf) -> Floats:
    """Return each flow's max-min fair rate, in the unit of `capacity`; inf for one that nothing limits."""
    return _fill(usage, capacity, np.ones(usage.shape[1], np.bool_), rounds)[0]


def finish_times(
    usage: csc_array, capacity: Floats, size: Floats, start: Floats | None = None, rounds: float = np.inf
) -> Floats:
    """Return when each flow finishes, or inf if it never can. Use at most so many `rounds`."""
    start = np.zeros(len(size)) if start is None else start
    flows = WaterFilling(usage, capacity, size, start, np.zeros(len(size), np.int64))
    flows.run_until(np.inf, rounds)
    return flows.finish


def trial_rounds(entries: int) -> int:
    """Return the rounds to allow NumPy on a matrix with so many entries, before compiled code takes over."""
    return max(FEW_ROUNDS, TRIAL_ENTRIES // (entries + ROUND_OVERHEAD_ENTRIES))


class WaterFilling:
    """Flows on a clock that starts at 0. `group` numbers the set that each flow belongs to."""

    def __init__(self, usage: csc_array, capacity: Floats, size: Floats, start: Floats, group: Ints) -> None:
        self.now = 0.0
        self.rounds_used = 0
        self.finish = np.full(len(size), np.inf)
        self.unfinished = np.bincount(group)  # the flows of each group that have yet to finish
        self._usage, self._capacity, self._start, self._group = usage, capacity, start, group
        self._remaining = np.array(size, dtype=np.float64)
        self._is_unlimited = usage.T @ np.isfinite(capacity) == 0
        self._rates: Floats | None = None  # None once a flow has started or ended

    def remaining(self, flows: slice) -> Floats:
        return self._remaining[flows].copy()

    def run_until(self, until: float, rounds: float = np.inf) -> None:
        """Run until `until`, or until a group has finished. After OutOfRounds the state is still valid."""
        last_round = self.rounds_used + rounds
        while not self._end_flows() and self.now < until:
            rates = self._present_rates(last_round - self.rounds_used)
            never = np.full(len(rates), np.inf)
            ends = self.now + np.divide(self._remaining, rates, out=never, where=rates > 0)
            if not self.now and _ends_ahead(ends, self._group, until) > last_round - self.rounds_used:
                raise OutOfRounds
            event = min(ends.min(initial=np.inf), self._start[self._start > self.now].min(initial=np.inf))
            then = float(min(event, until))
            if then == np.inf:
                return
            is_running = ends > then * (1 + TIE)
            self._remaining = np.where(is_running, self._remaining - rates * (then - self.now), 0.0)
            self.now = then
            if event <= then * (1 + TIE):
                self._rates = None

    def loads(self, resources: Ints, rounds: float) -> Floats:
        """Return the bytes a second that some resources carry now."""
        rates = np.where(self._is_unlimited, 0, self._present_rates(rounds))
        return np.asarray(self._usage @ rates)[resources]

    def _present_rates(self, rounds: float) -> Floats:
        if self._rates is None:
            # Flows with n distinct rates usually end at n different times, which takes about n * n / 2
            # rounds in all. Limiting this fill to sqrt(2 * rounds) gives up early on such a problem.
            running = (self._start <= self.now) & (self._remaining > 0)
            self._rates, used = _fill(self._usage, self._capacity, running, (2 * max(rounds, 0)) ** 0.5)
            self.rounds_used += used
        return self._rates

    def _end_flows(self) -> bool:
        """End the flows that have nothing left to send, and tell whether that finishes a group."""
        is_open = (self._start <= self.now) & (self.finish == np.inf)
        ended = np.flatnonzero(is_open & ((self._remaining == 0) | self._is_unlimited))
        self.finish[ended], self._remaining[ended] = self.now, 0
        counts = np.bincount(self._group[ended], minlength=len(self.unfinished))
        self.unfinished -= counts
        return bool(((counts > 0) & (self.unfinished == 0)).any())


def _ends_ahead(ends: Floats, group: Ints, until_s: float) -> int:
    """Return at how many different times flows would end at their present rates, before a group finishes."""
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
