"""Find which links between switches the same flows cross, from a sample of a transfer's flows.

A *route* is a set of the solver's rows. Equally loaded links are one row, so there are usually few routes,
however many flows there are.
"""

from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from rackfabric.base.approximations import THRESHOLDS
from rackfabric.base.arrays import Floats, Ints, groups_in_order, offsets
from rackfabric.collectives.traffic import AllPairs, Pairs
from rackfabric.engine.planning.load import Load, hashed, probe_values
from rackfabric.routing.loads import flow_loads

if TYPE_CHECKING:
    from scipy.sparse import coo_array

_FLOWS_PER_ROUTE = 40  # With more routes than this allows, aggregating would save too little.
_SAMPLES_PER_ROUTE, _ROUTES_PER_ROW = 4, 4
_GOLDEN_RATIO = (5**0.5 - 1) / 2
_usage_of_samples: "WeakKeyDictionary[Load, coo_array[np.float64]]" = WeakKeyDictionary()


class RouteShares(NamedTuple):
    """Route `route[i]` carries a `share[i]` of the traffic on row `row[i]`. Each row's shares add up to 1.

    `of_sample` is each sampled flow's route, or -1 if it crosses none of the rows. It is None if each row is
    a route of its own.
    """

    route: Ints
    row: Ints
    share: Floats
    route_count: int
    of_sample: Ints | None = None

    @classmethod
    def apart(cls, rows: int) -> "RouteShares":
        return cls(np.arange(rows), np.arange(rows), np.ones(rows), rows)


def sampled_routes(load: Load, row_of: Ints, rows: int) -> RouteShares | None:
    """Return a load's routes, or None if they are too many. `row_of` is for each of its resources, or -1."""
    from scipy.sparse import coo_array, csr_array

    most = min(load.phase.flows // _FLOWS_PER_ROUTE, THRESHOLDS.aggregated_routes)
    if not (1 < rows <= most // _ROUTES_PER_ROW and load.has_equal_flows):
        return None
    if load not in _usage_of_samples:
        _usage_of_samples[load] = _sampled_usage(load, most * _SAMPLES_PER_ROUTE)
    sampled = _usage_of_samples[load]
    row, samples = row_of[sampled.col], sampled.shape[0]
    usage = csr_array((sampled.data[row >= 0], (sampled.row[row >= 0], row[row >= 0])), (samples, rows))
    totals, crossing = np.asarray(usage.sum(axis=0)), np.flatnonzero(np.diff(usage.indptr))
    if not totals.all():
        return None
    first, route = groups_in_order(hashed(np.asarray(usage[crossing].sign() @ probe_values(rows))))
    if len(first) > most:
        return None
    of_sample = np.full(samples, -1)
    of_sample[crossing] = route
    each = usage.tocoo()
    shares = coo_array((each.data / totals[each.col], (of_sample[each.row], each.col)), (len(first), rows))
    shares.sum_duplicates()
    return RouteShares(
        shares.row.astype(np.int64), shares.col.astype(np.int64), shares.data, len(first), of_sample
    )


def _sampled_usage(load: Load, samples: int) -> "coo_array[np.float64]":
    """Return sampled flows x the load's `rows`, with only the links between switches filled in."""
    patterns = [leg.pattern for leg in load.phase.legs if isinstance(leg.pattern, Pairs | AllPairs)]
    flows = sum(pattern.count for pattern in patterns)
    pairs = Pairs.joined([_sample(own, -(-samples * own.count // flows)) for own in patterns if own.count])
    kept = np.zeros(load.router.resources.count, np.bool_)
    kept[load.rows[load.is_between_switches()]] = True
    return flow_loads(load.router, pairs.source, pairs.target, kept).columns()[load.rows].T.tocoo()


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
