"""How fast transfers of one column each go when they run together.

A training step meets the same few columns in thousands of combinations. So resources that carry the
same mix of all known columns are merged once, and the rates of each combination are remembered.
"""

import numpy as np

from rackfabric.arrays import Floats, ratio, sum_by
from rackfabric.engine.load import Efficiency, Load
from rackfabric.patched import Patched
from rackfabric.routing.recorder import rehash

Column = tuple[Load, Efficiency]


class Contention:
    """Columns on one set of resource capacities."""

    def __init__(self, capacity: Patched) -> None:
        self.capacity = capacity
        self._number: dict[Column, int] = {}
        self._merged = 0  # how many of the known columns the tables below cover
        self._rates: dict[tuple[int, ...], list[float]] = {}

    def number(self, column: Column) -> int:
        """Return a column's number. Making all of them known early saves merging again."""
        return self._number.setdefault(column, len(self._number))

    def _busy_s(self, column: Column) -> Floats:
        """Return the seconds that one byte keeps each of its rows busy; inf on a dead one."""
        load, efficiency = column
        capacity = self.capacity[load.rows]
        return np.where(capacity > 0, ratio(load.wire_bytes(efficiency), capacity), np.inf)

    def _merge(self) -> None:
        from scipy.sparse import csc_array

        mix = np.zeros(len(self.capacity), np.uint64)
        busy_s, self._stalled = [], []
        for number, column in enumerate(self._number):
            busy = self._busy_s(column)
            self._stalled.append(bool(np.isinf(busy).any()))
            busy_s.append(np.ones(len(busy)) if self._stalled[-1] else busy)
            level = np.rint(busy_s[-1] / busy_s[-1].max() * 2.0**40).astype(np.uint64)
            mix[column[0].rows] += rehash(rehash(level, 0), number)
        place = np.full(len(mix), -1)
        kept = self._kept = np.unique(mix, return_index=True)[1]
        place[kept] = np.arange(len(kept))
        rows = [place[load.rows] for load, _ in self._number]
        self._usage = csc_array(
            (
                np.concatenate([busy[row >= 0] for busy, row in zip(busy_s, rows, strict=True)]),
                np.concatenate([row[row >= 0] for row in rows]),
                np.cumsum([0, *(int((row >= 0).sum()) for row in rows)]),
            ),
            shape=(len(kept), len(rows)),
        )
        touches = (self._usage > 0).astype(np.float64)
        meets = (touches.T @ touches).tocsr()
        self._meets = [set(part.tolist()) for part in np.split(meets.indices, meets.indptr[1:-1])]
        self._merged = len(self._number)

    def meet(self, first: int, second: int) -> bool:
        """Tell whether two columns have a resource in common."""
        if max(first, second) >= self._merged:
            self._merge()
        return second in self._meets[first]

    def rates(self, numbers: tuple[int, ...]) -> list[float]:
        """Return the bytes of its own size that each column moves a second; 0 if it crosses a dead link."""
        if numbers not in self._rates:
            self._rates[numbers] = self._solved(numbers)
        return self._rates[numbers]

    def weights(self, numbers: tuple[int, ...]) -> list[float]:
        """Return each column's flows for a byte at its bottleneck: its resource that these want most.

        A ring's bottleneck alone is scale-up, where it is one large flow. Beside a neighbour on the NICs it
        is there, where the same ring is many small ones.
        """
        if max(numbers) >= self._merged:
            self._merge()
        first, loads = self._usage.indptr, [load for load, _ in self._number]
        spans = [slice(first[number], first[number + 1]) for number in numbers]
        rows = [self._usage.indices[span] for span in spans]
        wants = [self._usage.data[span] / self._usage.data[span].max() for span in spans]
        wanted = sum_by(np.concatenate(rows), np.concatenate(wants), len(self._kept))
        weights = []
        for number, row, own in zip(numbers, rows, wants, strict=True):
            bottleneck = self._kept[row[np.argmax(wanted[row] + 1e-6 * own)]]
            weights.append(
                float(loads[number].flows_per_byte[np.searchsorted(loads[number].rows, bottleneck)])
            )
        return weights

    def _solved(self, numbers: tuple[int, ...]) -> list[float]:
        columns = list(self._number)
        if len(numbers) == 1:
            return [1 / float(self._busy_s(columns[numbers[0]]).max())]
        from rackfabric.solver.reference import max_min_rates

        weights = self.weights(numbers)
        moving = [k for k, number in enumerate(numbers) if not self._stalled[number]]
        weight = np.array(weights)[moving]
        usage = self._usage[:, np.array([numbers[k] for k in moving], np.int64)]
        usage.data *= np.repeat(weight, np.diff(usage.indptr))
        rates = np.zeros(len(numbers))
        rates[moving] = weight * max_min_rates(usage, np.ones(usage.shape[0]))
        return rates.tolist()
