"""How fast columns go when they run together.

A training step meets the same few columns in thousands of combinations. So resources that carry the same
mix of columns are merged into one, and the rates of each combination are remembered.
"""

from collections.abc import Iterable, Sequence, Set
from itertools import chain

import numpy as np

from rackfabric.arrays import Floats, distinct, offsets, ratio, sum_by
from rackfabric.engine.load import Efficiency, Load, Usage
from rackfabric.patched import Patched
from rackfabric.routing.recorder import rehash

Column = tuple[Usage, Efficiency]
_MERGE_OVERHEAD_ROWS = 1_000  # merging a column costs its rows, and about this many more for calling NumPy


class Contention:
    """The columns that have run on one set of resource capacities, each known by a number."""

    def __init__(self, capacity: Patched) -> None:
        self.capacity = capacity
        self._columns: list[Column] = []
        self._number: dict[Column, int] = {}
        self._rates: dict[tuple[int, ...], list[float]] = {}
        self._all: _Merged | None = None
        self._cost_of_all = self._spent_on_few = 0

    def number(self, column: Column) -> int:
        """Return a column's number. Making all of them known early saves merging again."""
        number = self._number.setdefault(column, len(self._columns))
        if number == len(self._columns):
            self._columns.append(column)
            self._cost_of_all += len(column[0].rows) + _MERGE_OVERHEAD_ROWS
        return number

    def _merged(self, numbers: Iterable[int]) -> "_Merged":
        """Return a table that holds these columns.

        Only they are merged, until such small merges have cost as much as one of all columns. So columns
        that become known one at a time do not each pay for all the earlier ones.
        """
        if self._all is not None and len(self._all.place) == len(self._columns):
            return self._all
        wanted = sorted(set(numbers))
        if self._all is not None and wanted[-1] in self._all.place:
            return self._all
        self._spent_on_few += sum(len(self._columns[n][0].rows) + _MERGE_OVERHEAD_ROWS for n in wanted)
        if self._spent_on_few < self._cost_of_all:
            return _Merged(self._columns, wanted, self.capacity)
        self._all, self._spent_on_few = _Merged(self._columns, range(len(self._columns)), self.capacity), 0
        return self._all

    def neighbours(self, numbers: Set[int], others: Set[int]) -> dict[int, Set[int]]:
        """Return, for each of `numbers`, those of `others` that have a resource in common with it."""
        if not others or (len(others) == 1 and others == numbers):
            return dict.fromkeys(numbers, others)
        table = self._merged(chain(numbers, others))
        return {number: table.neighbours[number] & others for number in numbers}

    def weights(self, numbers: tuple[int, ...]) -> list[float]:
        return self._merged(numbers).weights(numbers)

    def rates(self, numbers: tuple[int, ...]) -> list[float]:
        """Return the units that each column does in a second; 0 if it crosses a dead link."""
        if numbers not in self._rates:
            if len(numbers) == 1:
                self._rates[numbers] = [1 / self._alone_s(*self._columns[numbers[0]])]
            else:
                self._rates[numbers] = self._merged(numbers).rates(numbers)
        return self._rates[numbers]

    def _alone_s(self, usage: Usage, efficiency: Efficiency) -> float:
        if isinstance(usage, Load) and self.capacity is usage.router.resources.capacity:
            return usage.paced_s(efficiency)  # known from planning, with no pass over its rows
        return float(_busy_s((usage, efficiency), self.capacity).max())


def _busy_s(column: Column, capacity: Patched) -> Floats:
    """Return the seconds that one unit keeps each of its rows busy; inf on a dead one."""
    usage, efficiency = column
    rates = capacity[usage.rows]
    return np.where(rates > 0, ratio(usage.raw_amounts(efficiency), rates), np.inf)


class _Merged:
    """Some columns side by side, with one row for all the resources that they load alike."""

    def __init__(self, columns: Sequence[Column], numbers: Sequence[int], capacity: Patched) -> None:
        from scipy.sparse import csc_array

        self.place = {number: place for place, number in enumerate(numbers)}
        self._usages = [columns[number][0] for number in numbers]
        resources, row = distinct(np.concatenate([usage.rows for usage in self._usages]))
        rows = np.split(row, offsets(np.array([len(usage.rows) for usage in self._usages]))[1:-1])

        busy_s = [_busy_s(columns[number], capacity) for number in numbers]
        self._stalled = [bool(np.isinf(busy).any()) for busy in busy_s]
        busy_s = [np.ones(len(b)) if stalled else b for b, stalled in zip(busy_s, self._stalled, strict=True)]
        mix = np.zeros(len(resources), np.uint64)  # a hash of how busy each column keeps the resource
        for place, (own, busy) in enumerate(zip(rows, busy_s, strict=True)):
            mix[own] += rehash(rehash(np.rint(busy / busy.max() * 2.0**40).astype(np.uint64), 0), place)
        kept = np.sort(np.unique(mix, return_index=True)[1])
        self._resources = resources[kept]

        starts = offsets(np.array([len(own) for own in rows]))
        whole = csc_array((np.concatenate(busy_s), row, starts), shape=(len(resources), len(rows)))
        self._busy_s = whole[kept].tocsc()
        self._busy_s.sort_indices()
        touches = (self._busy_s > 0).astype(np.float64)
        meets = (touches.T @ touches).tocsr()
        met = np.split(np.array(numbers)[meets.indices], meets.indptr[1:-1])
        self.neighbours = {number: set(part.tolist()) for number, part in zip(numbers, met, strict=True)}

    def weights(self, numbers: tuple[int, ...]) -> list[float]:
        """Return each column's flows for a unit at its bottleneck: its resource that these want most.

        A ring's bottleneck alone is scale-up, where it is one large flow. Beside a neighbour on the NICs it
        is there, where the same ring is many small ones.
        """
        places, first = [self.place[number] for number in numbers], self._busy_s.indptr
        spans = [slice(first[place], first[place + 1]) for place in places]
        rows = [self._busy_s.indices[span] for span in spans]
        wants = [self._busy_s.data[span] / self._busy_s.data[span].max() for span in spans]
        wanted = sum_by(np.concatenate(rows), np.concatenate(wants), len(self._resources))
        weights, peers = [], max(self._usages[place].peers for place in places)
        for place, row, own in zip(places, rows, wants, strict=True):
            demand, usage = wanted[row] + 1e-6 * own, self._usages[place]
            bottleneck = self._resources[row[np.argmax(demand >= demand.max() * (1 - 1e-11))]]
            weights.append(usage.weight(int(usage.rows.searchsorted(bottleneck)), peers))
        return weights

    def rates(self, numbers: tuple[int, ...]) -> list[float]:
        from rackfabric.solver.reference import max_min_rates

        places = np.array([self.place[number] for number in numbers])
        moving = np.flatnonzero([not self._stalled[place] for place in places])
        weight = np.array(self.weights(numbers))[moving]
        usage = self._busy_s[:, places[moving]]
        usage.data *= np.repeat(weight, np.diff(usage.indptr))
        rates = np.zeros(len(numbers))
        rates[moving] = weight * max_min_rates(usage, np.ones(usage.shape[0]))
        return rates.tolist()
