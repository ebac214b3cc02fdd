"""A transfer's flows as a few columns, for when there are too many to simulate singly.

As one paced column, a transfer errs in three ways. Its small flows trickle out over its whole time, where
really they go first. All of it waits for a late rank. And all of it moves at the pace of its most crowded
uplink, though only a few of its flows cross that.

So its flows are put in *classes* of about one size and one start, and each class is a column. If the transfer
spans only a few scale-up domains, the flows of a class also have the same two domains.

Otherwise the classes are *copied* for each link between switches. One copy shares only that link with other
work, and the first copy shares only the GPUs' own links. Each copy is also held to the transfer's own
tightest links, as if it had these to itself. The transfer ends when all copies have.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from rackfabric.base.arrays import Floats, Ints, PatchedArray, distinct, distinct_pairs, ratio
from rackfabric.collectives.traffic import AllPairs, Pairs
from rackfabric.engine.contention import Column, has_few_domains
from rackfabric.engine.peaks import is_between_switches
from rackfabric.engine.planning.load import Load
from rackfabric.library.timing import Efficiency
from rackfabric.routing.loads import summed_loads

if TYPE_CHECKING:
    pass

_MOST_SIZES, _MOST_STARTS = 12, 12
_ALIKE = 1.1  # sizes within this ratio are one class
_WIDEST = 200.0  # flows this much smaller than the largest are all of the smallest class


class FlowClasses(NamedTuple):
    """`sizes` is each class's mean flow, for one byte of the phase, and `late_s` is how late it starts.

    `usage` is classes x the load's rows: the bytes on a row when each flow of a class sends one byte.
    """

    sizes: Floats
    late_s: Floats
    usage: Floats
    by_domains: bool  # whether each class is from one domain to one domain

    @classmethod
    def of(cls, load: Load, late_s: PatchedArray | None) -> "FlowClasses":
        """Classify a load's flows. Flows inside a domain are always kept apart from those between two."""
        patterns = (leg.pattern.scaled(leg.times) for leg in load.phase.legs)
        parts = [
            (part, start_s)
            for pattern in patterns
            if isinstance(pattern, Pairs | AllPairs)
            for together, start_s in _by_start(pattern, late_s)
            for part in _by_size(together)
        ]
        domain = load.router.cluster.domain
        by_domains = has_few_domains(load, len(parts))
        sizes, starts_s, usage = [], [], []
        for part, start_s in parts:
            if by_domains:
                classes = [
                    (summed_loads(load.router, own).at(load.rows), *_bytes_and_flows(own))
                    for own in _by_domains(part, domain)
                ]
            else:
                classes = _near_and_far(load, part, is_whole=len(parts) == 1)
            for carried, sent, flows in classes:
                if flows and carried.any():
                    sizes.append(sent / flows)
                    starts_s.append(start_s)
                    usage.append(carried / sizes[-1])
        return cls(np.array(sizes), np.array(starts_s), np.array(usage), by_domains)

    def ends_s(self, load: Load, efficiency: Efficiency, size_bytes: float) -> Floats:
        """Return when each class ends, if the load has the fabric to itself."""
        from scipy.sparse import csc_array

        from rackfabric.solver.batch import solve

        rates = load.payload_rates(efficiency, load.router.resources.capacity)
        return solve(csc_array(self.usage.T), rates, self.sizes * size_bytes, self.late_s)


class AggregatedLoad(Load):
    """A load whose "flows" are the columns described above. It fits one footprint of its `Column`.

    `matrix` is the solver's matrix, and `sizes` and `late_s` are for each of its columns.
    """

    def __init__(self, column: Column, late_s: PatchedArray | None) -> None:
        from scipy.sparse import csc_array

        load, contention, self.footprint = column.phase_load, column.contention, column.footprint
        super().__init__(load.router, load.phase, load.routed, load.legs_s)
        self._classes = classes = FlowClasses.of(load, late_s)
        rows, places, count = self.footprint.rows, self.footprint.places, len(classes.sizes)
        usage, rates = (
            classes.usage[:, places],
            load.payload_rates(column.efficiency, contention.capacity)[places],
        )
        busy_s = ratio(usage, rates)
        is_inner = is_between_switches(load, places) & (not classes.by_domains)
        inner, copied = np.flatnonzero(is_inner), np.flatnonzero(busy_s[:, is_inner].any(axis=1))

        # The first copy has a column for every class, and each other copy for those that cross switches.
        copies = count + np.arange(len(inner) * len(copied)).reshape(len(inner), len(copied))
        self._class_of = np.concatenate((np.arange(count), np.tile(copied, len(inner))))
        # For each class, the column that carries it on each row of the footprint, and last on other rows.
        self._column_at = np.repeat(np.arange(count)[:, None], len(places) + 1, axis=1)
        self._column_at[np.ix_(copied, inner)] = copies.T
        self._copied_resources = np.repeat(self.rows[places[inner]], len(copied))

        tightest_s = _tightest(busy_s[copied], classes.sizes[copied])
        own_rows = contention.new_rows((len(inner) + 1) * tightest_s.shape[1]).reshape(len(inner) + 1, -1)
        shared = np.broadcast_arrays(busy_s, rows, self._column_at[:, :-1])
        own = np.broadcast_arrays(tightest_s, own_rows[:, None, :], np.vstack((copied, copies))[:, :, None])
        data, row, flow = (np.concatenate((a.ravel(), b.ravel())) for a, b in zip(shared, own, strict=True))
        used = data > 0
        self.matrix = csc_array((data[used], (row[used], flow[used])), (contention.rows, len(self._class_of)))
        self.sizes = classes.sizes[self._class_of]
        is_stalled = ((usage > 0) & (rates == 0)).any(axis=1)
        self.late_s = np.where(is_stalled, np.inf, classes.late_s)[self._class_of]

    def share_left(self, left_bytes: Floats) -> float:
        """Return the bytes of the phase that the column which is furthest behind has yet to send."""
        return float((left_bytes / self.sizes).max())

    def carried_over(self, before: "AggregatedLoad", left_bytes: Floats) -> Floats:
        """Return what is left of each column, given that for the same flows on other rows."""
        count = len(self._classes.sizes)
        if count != len(before._classes.sizes):
            return self.sizes * before.share_left(left_bytes)
        place, is_known = before.places_of(self._copied_resources)
        merged = np.where(is_known, before.footprint.merged_into[place], -1)
        return np.concatenate(
            (left_bytes[:count], left_bytes[before._column_at[self._class_of[count:], merged]])
        )

    def carried(self, flow_bytes: Floats, places: Ints | slice = slice(None)) -> Floats:
        sent = flow_bytes[self._column_at[:, self.footprint.merged_into[places]]]
        return np.asarray((self._classes.usage[:, places] * sent).sum(axis=0))


def _tightest(busy_s: Floats, sizes: Floats) -> Floats:
    """Return those columns of classes x links that limit a class alone, the larger ones, or all in step."""
    if not busy_s.size:
        return busy_s[:, :0]
    larger = sizes[None, :] >= sizes[:, None]
    mixes: Floats = np.concatenate((np.eye(len(sizes)), larger.astype(np.float64), sizes[None, :]))
    return busy_s[:, np.unique((mixes @ busy_s).argmax(axis=1))]


def _near_and_far(load: Load, part: Pairs | AllPairs, is_whole: bool) -> list[tuple[Floats, float, int]]:
    """Return the load on each row, the bytes and the flows of a part: inside domains, and between them."""
    near = part.within(load.router.cluster.domain)
    whole = load.per_unit if is_whole else summed_loads(load.router, part).at(load.rows)
    inside = summed_loads(load.router, near).at(load.rows)
    across = np.where(whole - inside > 1e-9 * whole, whole - inside, 0.0)
    (all_bytes, flows), (near_bytes, near_flows) = _bytes_and_flows(part), _bytes_and_flows(near)
    return [(inside, near_bytes, near_flows), (across, all_bytes - near_bytes, flows - near_flows)]


def _by_domains(pattern: Pairs | AllPairs, domain: Ints) -> Iterator[Pairs | AllPairs]:
    if isinstance(pattern, Pairs):
        part = distinct_pairs(domain[pattern.source], domain[pattern.target])[2]
        for own in np.split(np.argsort(part, kind="stable"), np.bincount(part).cumsum()[:-1]):
            yield Pairs(pattern.source[own], pattern.target[own], pattern.amount[own])
        return
    home = domain[pattern.member]
    for sender, receiver in product(
        np.unique(home[pattern.sends > 0]), np.unique(home[pattern.receives > 0])
    ):
        sends, receives = pattern.sends * (home == sender), pattern.receives * (home == receiver)
        yield replace(pattern, sends=sends, receives=receives).only(np.flatnonzero(sends + receives))


def _bytes_and_flows(pattern: Pairs | AllPairs) -> tuple[float, int]:
    return float(pattern.crossing().leaves.sum()), round(pattern.counted().crossing().leaves.sum())


def _by_start(
    pattern: Pairs | AllPairs, late_s: PatchedArray | None
) -> Iterator[tuple[Pairs | AllPairs, float]]:
    """Split a pattern by when its flows start. A part starts with the latest of its flows."""
    if late_s is None:
        yield pattern, 0.0
        return
    starts_s = flow_starts_s(pattern, late_s) if isinstance(pattern, Pairs) else late_s[pattern.member]
    period = np.ceil(ratio(starts_s, starts_s.max()) * _MOST_STARTS)
    for number in np.unique(period):
        is_now, is_earlier = period == number, period < number
        start_s = float(starts_s[is_now].max())
        if isinstance(pattern, Pairs):
            yield Pairs.of(pattern.source, pattern.target, pattern.amount * is_now), start_s
            continue
        for senders, receivers in ((is_now, is_now | is_earlier), (is_earlier, is_now)):
            yield (
                replace(pattern, sends=pattern.sends * senders, receives=pattern.receives * receivers),
                start_s,
            )


def flow_starts_s(pairs: Pairs, late_s: PatchedArray) -> Floats:
    """Return how late each flow starts: it needs both of its ends."""
    later_s: Floats = np.maximum(late_s[pairs.source], late_s[pairs.target])
    return later_s


def _by_size(pattern: Pairs | AllPairs) -> Iterator[Pairs | AllPairs]:
    if isinstance(pattern, Pairs):
        size_class = _size_classes(pattern.amount, _MOST_SIZES)
        for number in range(size_class.max(initial=-1) + 1):
            yield Pairs.of(pattern.source, pattern.target, pattern.amount * (size_class == number))
        return
    both_vary = all(_size_classes(side, 2).max() > 0 for side in (pattern.sends, pattern.receives))
    most = round(_MOST_SIZES**0.5) + 1 if both_vary else _MOST_SIZES
    senders, receivers = _size_classes(pattern.sends, most), _size_classes(pattern.receives, most)
    for sender in range(senders.max() + 1):
        for receiver in range(receivers.max() + 1):
            sends, receives = pattern.sends * (senders == sender), pattern.receives * (receivers == receiver)
            yield replace(pattern, sends=sends, receives=receives)


def _size_classes(sizes: Floats, most: int) -> Ints:
    """Number up to `most` classes, which are equally wide on a log scale, from 0. A size of 0 gets -1."""
    numbers, some = np.full(len(sizes), -1), sizes > 0
    if some.any():
        below = np.log(np.minimum(sizes.max() / sizes[some], _WIDEST))
        width = max(below.max() / most * (1 + 1e-9), np.log(_ALIKE))
        numbers[some] = distinct((below / width).astype(np.int64))[1]
    return numbers
