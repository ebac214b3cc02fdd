"""The compiled loops of the search for rings."""

# ruff: noqa: NPY002 - compiled code has a seeded generator of its own, under these names

import numpy as np

from rackfabric.base.arrays import Floats, Ints
from rackfabric.base.compiled import compiled

_ODDS_OF_A_STEP_BACK = 0.01  # for each further loop that a trade makes


@compiled
def label_loops(neighbours: Ints, loop_of: Ints, order: Ints) -> tuple[int, int]:
    """Fill in each node's loop and the order of walking them. Return the count of loops, and the longest."""
    loop_of[:] = -1
    loops = longest = most = walked = 0
    for start in range(len(loop_of)):
        if loop_of[start] >= 0:
            continue
        before, node, first = neighbours[start, 0], start, walked
        while loop_of[node] < 0:
            loop_of[node], order[walked] = loops, node
            walked += 1
            before, node = node, neighbours[node, 0] + neighbours[node, 1] - before
        if walked - first > most:
            longest, most = loops, walked - first
        loops += 1
    return loops, longest


@compiled
def _closed_walk(
    own: Ints, other: Ints, spare: Ints, first_arc: Ints, head: Ints, start: int, step_of: Ints, walk: Ints
) -> Ints:
    """Walk at random, by a link of `own` and then one of `other`, or a spare one if `other` is empty.

    Return the nodes of the circle that closes, beginning with a link of `own`; none if it is no such circle.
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
def _swap(neighbours: Ints, circle: Ints, losing: int) -> None:
    """Give up a circle's even links for its odd ones, or with `losing` 1 the other way round."""
    for k, node in enumerate(circle):
        ahead, behind = circle[(k + 1) % len(circle)], circle[k - 1]
        lost, gained = (ahead, behind) if k % 2 == losing else (behind, ahead)
        neighbours[node, 0 if neighbours[node, 0] == lost else 1] = gained


@compiled
def join_loops(neighbours: Ints, spare: Ints, first_arc: Ints, head: Ints, trades: int) -> Ints:
    """Rewire rows x nodes x 2 of neighbours until each row is one ring. Return the loops left in each.

    In every row each node has two neighbours, but the row may fall into several loops. Rows trade links with
    each other or with the `spare` ones, so no link is ever used more often than it may be.
    """
    np.random.seed(0)
    rows, nodes = neighbours.shape[:2]
    loop_of, trial = np.empty((rows, nodes), np.int64), np.empty((2, nodes), np.int64)
    loops, longest = np.empty(rows, np.int64), np.empty(rows, np.int64)
    order, step_of, walk = np.empty(nodes, np.int64), np.full(nodes, -1), np.empty(nodes + 1, np.int64)
    for row in range(rows):
        loops[row], longest[row] = label_loops(neighbours[row], loop_of[row], order)
    for _ in range(20 * trades):
        broken = np.flatnonzero(loops > 1)
        if not len(broken) or not trades:
            break
        # Mostly start on a short loop. Starting anywhere keeps the search from getting stuck.
        row, start = np.random.randint(rows), np.random.randint(nodes)
        if np.random.random() < 0.9:
            row = broken[np.random.randint(len(broken))]
            while loop_of[row, start] == longest[row]:
                start = (start + 1) % nodes
        other = np.random.randint(rows)  # The row itself stands for the spare links.
        theirs = neighbours[other, : 0 if other == row else nodes]
        circle = _closed_walk(neighbours[row], theirs, spare, first_arc, head, start, step_of, walk)
        if not len(circle):
            continue
        trades -= 1
        traders, more, found = (row, other), 0, np.empty((2, 2), np.int64)
        for k in range(1 + (other != row)):
            _swap(neighbours[traders[k]], circle, k)
            found[k] = label_loops(neighbours[traders[k]], trial[k], order)
            more += found[k, 0] - loops[traders[k]]
        accepted = more <= 0 or np.random.random() < _ODDS_OF_A_STEP_BACK**more
        for k in range(1 + (other != row)):
            if accepted:
                loops[traders[k]], longest[traders[k]], loop_of[traders[k]] = (
                    found[k, 0],
                    found[k, 1],
                    trial[k],
                )
            else:
                _swap(neighbours[traders[k]], circle, 1 - k)
        if accepted and other == row:
            for k, node in enumerate(circle):
                heads, freed = head[first_arc[node] : first_arc[node + 1]], 1 - 2 * (k % 2)
                spare[first_arc[node] + np.searchsorted(heads, circle[(k + 1) % len(circle)])] += freed
                spare[first_arc[node] + np.searchsorted(heads, circle[k - 1])] -= freed
    return loops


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
