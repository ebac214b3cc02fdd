"""Search for the routes whose busiest resource is least busy, by multiplicative weights.

Every resource has a price, and a path's share of its demand falls exponentially with what it costs. Each
round raises the prices of the resources that are busier than a goal, and lowers the others. By linear
programming duality, any prices also give a lower bound on the time: what all traffic pays on its cheapest
paths, over what the resources earn in a second. The search ends when its routes are near that bound.

Importing this imports numba.
"""

import math
from typing import NamedTuple

import numpy as np

from rackfabric.base import progress
from rackfabric.base.arrays import Floats, Ints, distinct, offsets
from rackfabric.base.compiled import compiled
from rackfabric.collectives.traffic import Pairs
from rackfabric.routing.balance.demand import Demand
from rackfabric.routing.balance.paths import Paths
from rackfabric.routing.loads import Routed

_GAP = 0.005  # between the routes found and the bound, at which the search ends
_LARGE_GAP, _LARGE_WORK = 0.02, 4e6  # the same for a search of so many arcs x targets, whose rounds are slow
_AIM = 0.04  # how far below the best time so far the goal lies
# On 300 small random clusters a step of 0.4 always settled, in 90 rounds on average, and 0.8 did not.
_FIRST_STEP, _MOMENTUM = 0.45, 0.95
_PATIENCE = 60  # rounds with no better routes, after which the step is cut
_MOST_ARC_PRICE = 60.0  # the product of a path's weights must not underflow
_ROUNDS_BETWEEN_BOUNDS = 10


class FoundRoutes(NamedTuple):
    """The loads of the best routes found, without the fixed ones, and a lower bound on the time."""

    rows: Ints
    amounts: Floats
    bound_s: float


def search(
    demand: Demand,
    paths: Paths,
    traffic: Pairs,
    fixed: Routed,
    known: Routed | None,
    rounds: int,
    floor_s: float,
) -> FoundRoutes | None:
    """Route `traffic` between nodes of `paths` beside `fixed` loads. Return None if some of it has no path.

    The search stops early if it shows that the `known` routes are about the best, or if it gets to `floor_s`.
    """
    tail, head, first_weight, uses = paths.arrays()
    rows, row = distinct(uses.indices)
    uses = type(uses)((uses.data, row, uses.indptr), shape=(len(rows), paths.arcs))
    if len(np.unique(traffic.source)) < len(np.unique(traffic.target)):  # Work grows with the targets.
        order = np.argsort(-head, kind="stable")
        tail, head, first_weight, uses = head[order], tail[order], first_weight[order], uses[:, order]
        traffic = traffic.reversed()
    order = np.argsort(traffic.target, kind="stable")
    targets, counts = np.unique(traffic.target, return_counts=True)
    demands = (
        paths.nodes,
        targets,
        offsets(counts),
        traffic.source[order].astype(np.int64),
        traffic.amount[order],
    )
    rate, taken, cost_of = demand.rate(rows), fixed.at(rows), uses.T

    def bound_at_s(price: Floats) -> float:
        if not price.any():
            return 0.0
        return float(
            (_least_cost(tail, head, np.asarray(cost_of @ price), *demands) + price @ taken) / (price @ rate)
        )

    bound_s, known_s = bound_at_s(np.ones(len(rows))), np.inf
    if bound_s == np.inf or not len(rows):
        return None
    if known:
        known_s, busy_s = demand.time_s(known), known.at(rows) / rate
        bound_s = max(bound_s, bound_at_s(np.where(busy_s >= known_s * (1 - 1e-6), 1.0, 0.0)))

    gap = _LARGE_GAP if paths.arcs * len(targets) > _LARGE_WORK else _GAP
    best_s, best, step, last_gain = np.inf, np.zeros(len(rows)), _FIRST_STEP, 0
    price, previous, checked = np.zeros((3, len(rows)))
    for done in range(rounds):
        progress.detail("balancing", done, rounds)
        ahead = np.maximum(price + _MOMENTUM * (price - previous), 0)
        weight = first_weight * np.exp(-np.minimum(cost_of @ ahead, _MOST_ARC_PRICE))
        load = np.asarray(uses @ _weighted_flows(tail, head, weight, *demands))
        busy_s = (load + taken) / rate
        if (time_s := float(busy_s.max())) < best_s:
            best_s, best, last_gain = time_s, load, done
        elif done - last_gain > _PATIENCE:
            step, last_gain = step * 0.7, done
        if done % _ROUNDS_BETWEEN_BOUNDS == _ROUNDS_BETWEEN_BOUNDS - 1:
            # The prices are biased by the first weights, which they had to overcome. Their growth is not.
            bound_s = max(bound_s, bound_at_s(price), bound_at_s(np.maximum(price - checked, 0)))
            checked = price
        if min(best_s, known_s) <= max(bound_s, floor_s) * (1 + gap):
            break
        least_s = max(bound_s, floor_s)
        goal_s = max(least_s, min(best_s, known_s) * (1 - _AIM))
        free = np.maximum(goal_s * rate - taken, 1e-3 * goal_s * rate)
        excess = np.log(np.clip(load / free, 1 / math.e, math.e))
        previous, price = price, np.maximum(ahead + step * excess, 0)
    return FoundRoutes(rows[best > 0], best[best > 0], bound_s)


_TARGETS_AT_ONCE = 16  # in one pass over the arcs, so that the compiler can vectorize it


# Both loops walk a graph whose arcs are in topological order. The demands are sorted by target, and `first`
# tells where each target's demands begin.
@compiled
def _weighted_flows(
    tail: Ints,
    head: Ints,
    weight: Floats,
    nodes: int,
    targets: Ints,
    first: Ints,
    source: Ints,
    amount: Floats,
) -> Floats:
    """Return each arc's flow when every demand is split over its paths by the products of their weights."""
    flow = np.zeros(len(tail))
    onward, arriving = np.empty((nodes, _TARGETS_AT_ONCE)), np.empty((nodes, _TARGETS_AT_ONCE))
    for start in range(0, len(targets), _TARGETS_AT_ONCE):
        count = min(_TARGETS_AT_ONCE, len(targets) - start)
        onward[:], arriving[:] = 0, 0
        leads_there, reached = np.zeros(nodes, np.bool_), np.zeros(nodes, np.bool_)
        for k in range(count):
            onward[targets[start + k], k], leads_there[targets[start + k]] = 1.0, True
        for arc in range(len(tail) - 1, -1, -1):
            before, after, w = tail[arc], head[arc], weight[arc]
            if leads_there[after]:
                leads_there[before] = True
                for k in range(_TARGETS_AT_ONCE):
                    onward[before, k] += w * onward[after, k]
        for k in range(count):
            for demand in range(first[start + k], first[start + k + 1]):
                arriving[source[demand], k] += amount[demand] / onward[source[demand], k]
                reached[source[demand]] = True
        for arc in range(len(tail)):
            before, after, w = tail[arc], head[arc], weight[arc]
            if reached[before] and leads_there[after]:
                reached[after] = True
                through = 0.0
                for k in range(_TARGETS_AT_ONCE):
                    through += arriving[before, k] * onward[after, k]
                for k in range(_TARGETS_AT_ONCE):
                    arriving[after, k] += w * arriving[before, k]
                flow[arc] += w * through
    return flow


@compiled
def _least_cost(
    tail: Ints, head: Ints, cost: Floats, nodes: int, targets: Ints, first: Ints, source: Ints, amount: Floats
) -> float:
    """Return what all demands pay on their cheapest paths; inf if one has no path."""
    total = 0.0
    onward = np.empty((nodes, _TARGETS_AT_ONCE))
    for start in range(0, len(targets), _TARGETS_AT_ONCE):
        count = min(_TARGETS_AT_ONCE, len(targets) - start)
        onward[:] = np.inf
        leads_there = np.zeros(nodes, np.bool_)
        for k in range(count):
            onward[targets[start + k], k], leads_there[targets[start + k]] = 0.0, True
        for arc in range(len(tail) - 1, -1, -1):
            before, after, c = tail[arc], head[arc], cost[arc]
            if leads_there[after]:
                leads_there[before] = True
                for k in range(_TARGETS_AT_ONCE):
                    onward[before, k] = min(onward[before, k], c + onward[after, k])
        for k in range(count):
            for demand in range(first[start + k], first[start + k + 1]):
                total += amount[demand] * onward[source[demand], k]
    return total
