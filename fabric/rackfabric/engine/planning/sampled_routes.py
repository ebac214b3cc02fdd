"""Find which links between switches the same flows cross, from a sample of a transfer's flows.

A *route* is the flows of one class that cross the same set of the solver's rows. Equally loaded links are one
row, so there are usually few routes, however many flows there are.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from rackfabric.base.approximations import THRESHOLDS
from rackfabric.base.arrays import Bools, Floats, Ints, distinct_pairs, groups_in_order, offsets, sum_by
from rackfabric.collectives.traffic import AllPairs, Pairs
from rackfabric.engine.planning.load import Load, hashed, probe_values
from rackfabric.routing.loads import flow_loads

if TYPE_CHECKING:
    from scipy.sparse import coo_array

_FLOWS_PER_ROUTE = 40  # With more routes than this allows, aggregating would save too little.
_MOST_CLASSES = 16  # More classes share the routes of so many.
_SAMPLES_PER_ROUTE, _ROUTES_PER_ROW = 4, 4
_GOLDEN_RATIO = (5**0.5 - 1) / 2
_NONE = np.zeros(0, np.int64)


class RouteShares(NamedTuple):
    """Route `route[i]` carries a `share[i]` of its class's traffic on `row[i]`. `class_of` is for each route.

    `of_sample` is each sampled flow's route, or -1 if it crosses none of the rows.
    """

    class_of: Ints
    route: Ints
    row: Ints
    share: Floats
    of_sample: Ints = _NONE

    @classmethod
    def apart(cls, is_used: Bools) -> "RouteShares":
        """Return a route of one row for each entry of `is_used`, which is classes x rows."""
        row, class_of = np.nonzero(is_used.T)
        return cls(class_of, np.arange(len(row)), row, np.ones(len(row)))


@dataclass(eq=False)
class FlowSample:
    """Some flows of each class of a load. `patterns` has the classes that cross switches, by number."""

    load: Load
    patterns: dict[int, Pairs | AllPairs]

    @property
    def _most_routes(self) -> int:
        of_class = min(self.load.phase.flows // _FLOWS_PER_ROUTE, THRESHOLDS.aggregated_routes)
        return of_class * min(len(self.patterns), _MOST_CLASSES)

    @cached_property
    def _routed(self) -> tuple[Ints, "coo_array[np.float64]"]:
        """Each flow's class, and flows x the load's `rows`, filled in only for links between switches."""
        load, each = self.load, self._most_routes * _SAMPLES_PER_ROUTE // len(self.patterns)
        parts = [_sample(pattern, max(each, 1)) for pattern in self.patterns.values()]
        pairs, kept = Pairs.joined(parts), np.zeros(load.router.resources.count, np.bool_)
        kept[load.rows[load.is_between_switches()]] = True
        usage = flow_loads(load.router, pairs.source, pairs.target, kept).columns()[load.rows]
        return np.repeat(list(self.patterns), [part.count for part in parts]), usage.T.tocoo()

    def routes(self, row_of: Ints, is_used: Bools) -> RouteShares | None:
        """Return the routes, or None if they are too many.

        `row_of` is the row of each of the load's resources, or -1. `is_used` is classes x those rows.
        """
        if not 0 < np.count_nonzero(is_used) <= self._most_routes // _ROUTES_PER_ROW:
            return None
        class_of, usage = self._routed
        flow, row = usage.row.astype(np.int64), row_of[usage.col]
        is_kept = (row >= 0) & is_used[class_of[flow], row]
        if not is_kept.any():
            return None
        flow, row, entry = distinct_pairs(flow[is_kept], row[is_kept])
        amount, crossing = sum_by(entry, usage.data[is_kept], len(flow)), np.unique(flow)
        rows_hash = hashed(sum_by(flow, probe_values(is_used.shape[1])[row], len(class_of))[crossing])
        first, of_crossing = groups_in_order(rows_hash + class_of[crossing].astype(np.uint64))
        if len(first) > self._most_routes:
            return None
        of_sample, totals = np.full(len(class_of), -1), np.zeros(is_used.shape)
        of_sample[crossing] = of_crossing
        np.add.at(totals, (class_of[flow], row), amount)
        shares = amount / totals[class_of[flow], row]
        route, row, entry = distinct_pairs(of_sample[flow], row)
        missed = RouteShares.apart(is_used & (totals == 0))
        return RouteShares(
            np.append(class_of[crossing[first]], missed.class_of),
            np.append(route, len(first) + missed.route),
            np.append(row, missed.row),
            np.append(sum_by(entry, shares, len(route)), missed.share),
            of_sample,
        )


def _sample(pattern: Pairs | AllPairs, count: int) -> Pairs:
    """Return about `count` flows. They lie on a Fibonacci lattice, which is more even than a random draw."""
    along, across = (np.arange(count) + 0.5) / count, np.arange(count) * _GOLDEN_RATIO % 1
    if isinstance(pattern, Pairs):
        flow = ((np.arange(count) + across) * pattern.count / count).astype(np.int64)
        return Pairs.of(pattern.source[flow], pattern.target[flow], pattern.amount[flow])
    senders, receivers = np.flatnonzero(pattern.sends), np.flatnonzero(pattern.receives)
    sizes = np.bincount(pattern.group[receivers], minlength=pattern.group[-1] + 1)
    flows_so_far = sizes[pattern.group[senders]].cumsum()
    sender = senders[flows_so_far.searchsorted(along * flows_so_far[-1])]
    group = pattern.group[sender]
    receiver = receivers[offsets(sizes)[group] + (across * sizes[group]).astype(np.int64)]
    return Pairs.of(pattern.member[sender], pattern.member[receiver], 1.0)
