"""The compiled code of the search for rings."""

# ruff: noqa: NPY002 - compiled code has a seeded generator of its own, under these names

import numpy as np

from rackfabric.base.arrays import Floats, Ints
from rackfabric.base.compiled import compiled

_PROBABILITY_OF_WORSE = 0.01  # of accepting a swap, for each cycle that it adds


@compiled
def label_cycles(neighbours: Ints, cycle_of: Ints, order: Ints) -> tuple[int, int]:
    """Fill in each node's cycle and their walking order. Return the count of cycles, and the longest."""
    cycle_of[:] = -1
    cycles = longest = most = walked = 0
    for start in range(len(cycle_of)):
        if cycle_of[start] >= 0:
            continue
        before, node, first = neighbours[start, 0], start, walked
        while cycle_of[node] < 0:
            cycle_of[node], order[walked] = cycles, node
            walked += 1
            before, node = node, neighbours[node, 0] + neighbours[node, 1] - before
        if walked - first > most:
            longest, most = cycles, walked - first
        cycles += 1
    return cycles, longest


@compiled
def _closed_walk(
    own: Ints, other: Ints, spare: Ints, first_arc: Ints, head: Ints, start: int, step_of: Ints, walk: Ints
) -> Ints:
    """Walk at random, by a link of `own` and then one of `other`, or a spare one if `other` is empty.

    Return the nodes of the alternating cycle that closes, beginning with a link of `own`, or none.
    """
    node, steps = start, 0
    while node >= 0 and step_of[node] < 0:
        step_of[node], walk[steps] = steps, node
        if steps % 2 == 0 or len(other):
            choices, side = (own if steps % 2 == 0 else other)[node], np.random.randint(2)
            node = choices[1 - side] if steps and choices[side] == walk[steps - 1] else choices[side]
        else:
            free = first_arc[node] + np.flatnonzero(spare[first_arc[node] : first_arc[node + 1]])
            node = head[free[np.random.randint(len(free))]] if len(free) else -1
        steps += 1
    first = step_of[node] if node >= 0 else steps
    step_of[walk[:steps]] = -1
    if (steps - first) % 2 or steps - first < 4:
        return walk[:0]
    walk[steps] = node
    return walk[first + first % 2 : steps + first % 2]


@compiled
def _swap(neighbours: Ints, walked_cycle: Ints, losing: int) -> None:
    """Give up an alternating cycle's even links for its odd ones, or with `losing` 1 the other way round."""
    for k, node in enumerate(walked_cycle):
        ahead, behind = walked_cycle[(k + 1) % len(walked_cycle)], walked_cycle[k - 1]
        lost, gained = (ahead, behind) if k % 2 == losing else (behind, ahead)
        neighbours[node, 0 if neighbours[node, 0] == lost else 1] = gained


@compiled
def join_cycles(neighbours: Ints, spare: Ints, first_arc: Ints, head: Ints, swaps: int) -> Ints:
    """Rewire rows x nodes x 2 of neighbours until each row is one ring. Return the cycles left in each.

    In every row each node has two neighbours, but the row may fall into several cycles. Rows swap links with
    each other or with the `spare` ones, so no link is ever used more often than it may be.
    """
    np.random.seed(0)
    rows, nodes = neighbours.shape[:2]
    cycle_of, trial = np.empty((rows, nodes), np.int64), np.empty((2, nodes), np.int64)
    cycles, longest = np.empty(rows, np.int64), np.empty(rows, np.int64)
    order, step_of, walk = np.empty(nodes, np.int64), np.full(nodes, -1), np.empty(nodes + 1, np.int64)
    for row in range(rows):
        cycles[row], longest[row] = label_cycles(neighbours[row], cycle_of[row], order)
    for _ in range(20 * swaps):
        broken = np.flatnonzero(cycles > 1)
        if not len(broken) or not swaps:
            break
        # Mostly start on a short cycle. Starting anywhere keeps the search from getting stuck.
        row, start = np.random.randint(rows), np.random.randint(nodes)
        if np.random.random() < 0.9:
            row = broken[np.random.randint(len(broken))]
            while cycle_of[row, start] == longest[row]:
                start = (start + 1) % nodes
        other = np.random.randint(rows)  # The row itself stands for the spare links.
        theirs = neighbours[other, : 0 if other == row else nodes]
        walked_cycle = _closed_walk(neighbours[row], theirs, spare, first_arc, head, start, step_of, walk)
        if not len(walked_cycle):
            continue
        swaps -= 1
        pair, more, found = (row, other), 0, np.empty((2, 2), np.int64)
        for k in range(1 + (other != row)):
            _swap(neighbours[pair[k]], walked_cycle, k)
            found[k] = label_cycles(neighbours[pair[k]], trial[k], order)
            more += found[k, 0] - cycles[pair[k]]
        accepted = more <= 0 or np.random.random() < _PROBABILITY_OF_WORSE**more
        for k in range(1 + (other != row)):
            if accepted:
                cycles[pair[k]], longest[pair[k]], cycle_of[pair[k]] = (
                    found[k, 0],
                    found[k, 1],
                    trial[k],
                )
            else:
                _swap(neighbours[pair[k]], walked_cycle, 1 - k)
        if accepted and other == row:
            for k, node in enumerate(walked_cycle):
                heads, freed = head[first_arc[node] : first_arc[node + 1]], 1 - 2 * (k % 2)
                spare[
                    first_arc[node] + np.searchsorted(heads, walked_cycle[(k + 1) % len(walked_cycle)])
                ] += freed
                spare[first_arc[node] + np.searchsorted(heads, walked_cycle[k - 1])] -= freed
    return cycles


@compiled
def _cost_around(cost: Floats, order: Ints, first: int, second: int) -> float:
    total = 0.0
    for place in (first, second):
        total += cost[order[place - 1], order[place]] + cost[order[place], order[(place + 1) % len(order)]]
    if second - first == 1:  # The hop between neighbours was counted twice.
        total -= cost[order[first], order[second]]
    if second - first == len(order) - 1:
        total -= cost[order[second], order[first]]
    return total


@compiled
def cheap_ring(cost: Floats, start: int) -> Ints:
    """Go on to the cheapest member not yet visited, then swap members while that gains. Return successors."""
    members = len(cost)
    order, left = np.full(members, start), np.ones(members, np.bool_)
    for place in range(1, members):
        left[order[place - 1]] = False
        order[place] = np.argmin(np.where(left, cost[order[place - 1]], np.inf))
    gained = True
    while gained:
        gained = False
        for first in range(members):
            for second in range(first + 1, members):
                before = _cost_around(cost, order, first, second)
                order[first], order[second] = order[second], order[first]
                if _cost_around(cost, order, first, second) < before * (1 - 1e-6):
                    gained = True
                else:
                    order[first], order[second] = order[second], order[first]
    successor = np.empty(members, np.int64)
    successor[order] = np.roll(order, -1)
    return successor
