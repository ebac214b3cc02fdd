"""How fast columns go when they run together.

A training step meets the same few columns in thousands of combinations. So resources that carry the same
mix of columns are merged into one, and the rates of each combination are remembered.
"""

from collections.abc import Iterable, Sequence, Set
from itertools import chain
from typing import TYPE_CHECKING

import numpy as np

from rackfabric.base.arrays import Floats, Ints, distinct, offsets, ratio, sum_by
from rackfabric.base.patched import Patched
from rackfabric.engine.flow_rows import Peaks, may_fill, peaks_in_step, peaks_of
from rackfabric.engine.load import Efficiency, Load, Usage
from rackfabric.routing.recorder import rehash

if TYPE_CHECKING:
    from scipy.sparse import csc_array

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
        self._is_fair: dict[int, bool] = {}
        self._peaks: dict[int, tuple[Peaks, Peaks] | None] = {}

    def note_transfer(self, number: int, is_fair: bool) -> None:
        """Let a column run apart from those with which it could fill no resource."""
        if number not in self._is_fair or is_fair > self._is_fair[number]:
            self._is_fair[number], self._all = is_fair, None
            self._peaks.pop(number, None)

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
            return self._table(wanted)
        self._all, self._spent_on_few = self._table(range(len(self._columns))), 0
        return self._all

    def _table(self, numbers: Sequence[int]) -> "_Merged":
        peaks = [self._peaks_of(number) for number in numbers]
        return _Merged(self._columns, numbers, self.capacity, peaks, [self._is_fair.get(n) for n in numbers])

    def _peaks_of(self, number: int) -> tuple[Peaks, Peaks] | None:
        if number in self._is_fair and number not in self._peaks:
            load, efficiency = self._columns[number]
            assert isinstance(load, Load)
            rates, self._peaks[number] = load.raw_rates(efficiency, self.capacity), None
            if rates.all() and not self._is_fair[number]:
                self._peaks[number] = peaks_in_step(load.per_unit / rates, load.rows)
            elif rates.all() and np.diff((busy := load.flow_usage.copy()).indptr).all():
                busy.data /= rates[busy.indices]
                self._peaks[number] = peaks_of(busy, load.rows)
        return self._peaks.get(number)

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

    def __init__(
        self,
        columns: Sequence[Column],
        numbers: Sequence[int],
        capacity: Patched,
        peaks: Sequence[tuple[Peaks, Peaks] | None],
        are_fair: Sequence[bool | None],
    ) -> None:
        from scipy.sparse import csc_array

        self.place = {number: place for place, number in enumerate(numbers)}
        self._usages = [columns[number][0] for number in numbers]
        resources, row = distinct(np.concatenate([usage.rows for usage in self._usages]))
        rows = np.split(row, offsets(np.array([len(usage.rows) for usage in self._usages]))[1:-1])

        busy_s = [_busy_s(columns[number], capacity) for number in numbers]
        self._stalled = np.array([np.isinf(busy).any() for busy in busy_s])
        busy_s = [np.ones(len(b)) if stalled else b for b, stalled in zip(busy_s, self._stalled, strict=True)]
        mix = np.zeros(len(resources), np.uint64)  # a hash of how busy each column keeps the resource
        for place, (own, busy) in enumerate(zip(rows, busy_s, strict=True)):
            mix[own] += rehash(rehash(np.rint(busy / busy.max() * 2.0**40).astype(np.uint64), 0), place)
        starts = offsets(np.array([len(own) for own in rows]))
        whole = csc_array((np.concatenate(busy_s), row, starts), shape=(len(resources), len(rows)))

        # Of the resources that a column has to itself, only the busiest can limit it.
        is_shared = np.bincount(row) > 1
        matters = is_shared.copy()
        for own, busy in zip(rows, busy_s, strict=True):
            matters[own[np.argmax(busy >= busy.max() * (1 - 1e-11))]] = True
        kept = np.flatnonzero(matters)
        kept = kept[np.sort(np.unique(mix[kept], return_index=True)[1])]
        self._resources, self._busy_s = resources[kept], whole[kept].tocsc()
        self._busy_s.sort_indices()
        self._weights: dict[tuple[int, int, float], float] = {}

        joins = np.zeros(len(resources), np.bool_)
        for own in (own for own, peak in zip(rows, peaks, strict=True) if peak is None):
            joins[own] = True
        if any(peaks):
            joins[resources.searchsorted(may_fill([peak for peak in peaks if peak]))] = True
        # A paced column's weight depends on all that it meets, so it runs apart only if nothing holds it
        # back.
        paced = [
            own for own, peak, is_fair in zip(rows, peaks, are_fair, strict=True) if peak and not is_fair
        ]
        while held := [own for own in paced if (joins[own] & is_shared[own]).any() and not joins[own].all()]:
            joins[np.concatenate(held)] = True
        joining = np.flatnonzero(joins & is_shared)
        touches = (whole[joining[np.unique(mix[joining], return_index=True)[1]]] > 0).astype(np.float64)
        meets = (touches.T @ touches).tocsr()
        met = np.split(np.array(numbers)[meets.indices], meets.indptr[1:-1])
        self.neighbours = {
            number: {number, *part.tolist()} for number, part in zip(numbers, met, strict=True)
        }

    def weights(self, numbers: tuple[int, ...]) -> list[float]:
        """Return each column's flows for a unit at its bottleneck: its resource that these want most.

        A ring's bottleneck alone is scale-up, where it is one large flow. Beside a neighbour on the NICs it
        is there, where the same ring is many small ones.
        """
        places, copies, usage = self._among(numbers)
        return list(self._weights_of(places, np.bincount(copies), usage)[copies].tolist())

    def _among(self, numbers: tuple[int, ...]) -> tuple[Ints, Ints, "csc_array[np.float64]"]:
        """Return the distinct columns' places, which of them each number is, and their busy times."""
        places, copies = distinct(np.array([self.place[number] for number in numbers]))
        return places, copies, self._busy_s[:, places]

    def _weights_of(self, places: Ints, counts: Ints, usage: "csc_array[np.float64]") -> Floats:
        first, column = usage.indptr[:-1], np.repeat(np.arange(len(places)), np.diff(usage.indptr))
        wants = usage.data / np.maximum.reduceat(usage.data, first)[column]
        demand = (
            sum_by(usage.indices, wants * counts[column], len(self._resources))[usage.indices] + 1e-6 * wants
        )
        is_most = demand >= np.maximum.reduceat(demand, first)[column] * (1 - 1e-11)
        rows = np.minimum.reduceat(np.where(is_most, usage.indices, len(self._resources)), first)
        peers = max(self._usages[place].peers for place in places.tolist())
        keys = [(place, row, peers) for place, row in zip(places.tolist(), rows.tolist(), strict=True)]
        for place, row, _ in set(keys).difference(self._weights):
            own = self._usages[place]
            self._weights[place, row, peers] = own.weight(
                int(own.rows.searchsorted(self._resources[row])), peers
            )
        return np.array([self._weights[key] for key in keys])

    def rates(self, numbers: tuple[int, ...]) -> list[float]:
        from rackfabric.solver.reference import max_min_rates

        places, copies, usage = self._among(numbers)
        counts, moving = np.bincount(copies), np.flatnonzero(~self._stalled[places])
        weight = self._weights_of(places, counts, usage)[moving]
        usage = usage if len(moving) == len(places) else usage[:, moving]
        usage.data *= np.repeat(weight * counts[moving], np.diff(usage.indptr))
        rates = np.zeros(len(places))
        rates[moving] = weight * max_min_rates(usage, np.ones(usage.shape[0]))
        return list(rates[copies].tolist())
