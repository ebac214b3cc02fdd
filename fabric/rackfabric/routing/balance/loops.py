"""The compiled loops of the search for balanced routes.

Both walk a graph whose arcs are sorted so that every arc comes after all that lead to its tail. The demands
are sorted by target, and `first` tells where each target's begin.
"""

import numpy as np

from rackfabric.base.arrays import Floats, Ints
from rackfabric.base.compiled import compiled

_TOGETHER = 16  # targets in one pass over the arcs, which the processor handles side by side


@compiled
def weighted_flows(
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
    onward, arriving = np.empty((nodes, _TOGETHER)), np.empty((nodes, _TOGETHER))
    for start in range(0, len(targets), _TOGETHER):
        count = min(_TOGETHER, len(targets) - start)
        onward[:], arriving[:] = 0, 0
        leads_there, reached = np.zeros(nodes, np.bool_), np.zeros(nodes, np.bool_)
        for k in range(count):
            onward[targets[start + k], k], leads_there[targets[start + k]] = 1.0, True
        for arc in range(len(tail) - 1, -1, -1):
            before, after, w = tail[arc], head[arc], weight[arc]
            if leads_there[after]:
                leads_there[before] = True
                for k in range(_TOGETHER):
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
                for k in range(_TOGETHER):
                    through += arriving[before, k] * onward[after, k]
                for k in range(_TOGETHER):
                    arriving[after, k] += w * arriving[before, k]
                flow[arc] += w * through
    return flow


@compiled
def least_cost(
    tail: Ints, head: Ints, cost: Floats, nodes: int, targets: Ints, first: Ints, source: Ints, amount: Floats
) -> float:
    """Return what all demands pay on their cheapest paths; inf if one has no path."""
    total = 0.0
    onward = np.empty((nodes, _TOGETHER))
    for start in range(0, len(targets), _TOGETHER):
        count = min(_TOGETHER, len(targets) - start)
        onward[:] = np.inf
        leads_there = np.zeros(nodes, np.bool_)
        for k in range(count):
            onward[targets[start + k], k], leads_there[targets[start + k]] = 0.0, True
        for arc in range(len(tail) - 1, -1, -1):
            before, after, c = tail[arc], head[arc], cost[arc]
            if leads_there[after]:
                leads_there[before] = True
                for k in range(_TOGETHER):
                    onward[before, k] = min(onward[before, k], c + onward[after, k])
        for k in range(count):
            for demand in range(first[start + k], first[start + k + 1]):
                total += amount[demand] * onward[source[demand], k]
    return total
