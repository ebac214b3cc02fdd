"""Rings over the links that join GPUs directly, as in a torus: as many as those links carry.

Links are cut into equal units, and each ring takes one unit of every link that it passes, in both directions.
The units are dealt into sets in which every GPU has two, and the sets are rewired until each is one ring.
"""

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import maximum_bipartite_matching, maximum_flow

from rackfabric.base import progress
from rackfabric.base.arrays import Floats, Ints, offsets, sum_by
from rackfabric.routing.rings.loops import join_loops, label_loops

_MOST_SETS = 128
_SETS_ON_UNEVEN_LINKS = 48
_MOST_WORK = 4_000_000_000  # trades x GPUs for one attempt: about 20 s, enough for the largest torus
_TRADES_FOR_A_LINK = 100
_MOST_MEMBERS_FOR_FINER_UNITS = 256


def direct_rings(members: int, source: Ints, target: Ints, rate: Floats) -> Ints:
    """Return rings x members of successors, perhaps no ring. The links are distinct, sorted and two-way."""
    units = _units(members, source, target, rate)
    rings, filled = _rings(members, source, target, units)
    if not filled and members <= _MOST_MEMBERS_FOR_FINER_UNITS:  # A cube is filled only by thinner rings.
        thinner = _rings(members, source, target, 2 * units)[0]
        return thinner if len(thinner) > 2 * len(rings) else rings
    return rings


def _rings(members: int, source: Ints, target: Ints, units: Ints) -> tuple[Ints, bool]:
    """Return the rings that were found, and whether the units allow no more."""
    successor = _deal(members, source, target, units)
    neighbours = np.stack((successor, np.argsort(successor, axis=1)), axis=2)
    first_arc, key = offsets(np.bincount(source, minlength=members)), source * members + target
    while count := len(neighbours):
        progress.detail("finding rings", len(successor) - count, len(successor))
        used = key.searchsorted(np.arange(members)[:, None] * members + neighbours).ravel()
        spare = 2 * units - np.bincount(used, minlength=len(key))
        trades = min(_TRADES_FOR_A_LINK * count * members, _MOST_WORK // members)
        loops = join_loops(neighbours, spare, first_arc, target, trades)
        if loops.max() == 1:
            break
        # The sets that are furthest from a ring are given up, and their links help the others.
        given_up = max(int(np.count_nonzero(loops > 1)) // 2, 1)
        neighbours = neighbours[np.argsort(loops, kind="stable")[:-given_up]]
    rings = np.empty((2, len(neighbours), members), np.int64)
    for row, own in enumerate(neighbours):
        order = np.empty(members, np.int64)
        label_loops(own, np.empty_like(order), order)
        rings[0, row, order], rings[1, row, order] = np.roll(order, -1), np.roll(order, 1)
    return rings.reshape(-1, members), len(neighbours) == len(successor)


def _units(members: int, source: Ints, target: Ints, rate: Floats) -> Ints:
    """Return each link's units, of the size that wastes the least of the poorest member's links."""

    def poorest(amounts: Floats) -> float:
        return float(min(sum_by(end, amounts, members).min() for end in (source, target)))

    if not poorest(rate):
        return np.zeros(len(rate), np.int64)
    rates, links = np.unique(rate, return_counts=True)
    sizes = [*(rates[np.argsort(-links, kind="stable")[:4]]), poorest(rate) / _SETS_ON_UNEVEN_LINKS]
    sizes = [max(size, poorest(rate) / _MOST_SETS) for size in sizes]
    size = max(
        sizes, key=lambda size: (round(size * poorest(np.floor(rate / size + 1e-9)) / poorest(rate), 2), size)
    )
    return np.minimum(np.floor(rate / size + 1e-9), _MOST_SETS).astype(np.int64)


def _deal(members: int, source: Ints, target: Ints, units: Ints) -> Ints:
    """Return as many rows of successors as the units allow."""
    everyone, sink = np.arange(members), 2 * members + 1
    tails = np.concatenate((np.full(members, sink - 1), source, members + everyone))
    heads = np.concatenate((everyone, members + target, np.full(members, sink)))
    for count in range(int(min(np.bincount(end, units, members).min() for end in (source, target))), 0, -1):
        room = np.concatenate((np.full(members, count), units, np.full(members, count))).astype(np.int32)
        network = csr_array(
            (room, (tails.astype(np.int32), heads.astype(np.int32))), shape=(sink + 1, sink + 1)
        )
        found = maximum_flow(network, sink - 1, sink)
        if found.flow_value == count * members:
            break
    else:
        return np.zeros((0, members), np.int64)
    # Every member has `count` units out and in. By Hall's theorem they fall into so many perfect matchings.
    left, rows = csr_array(found.flow)[:members, members : 2 * members], []
    for _ in range(count):
        left.eliminate_zeros()
        rows.append(maximum_bipartite_matching(left, perm_type="column"))
        left = left - csr_array(
            (np.ones(members, np.int32), (everyone.astype(np.int32), rows[-1])), shape=left.shape
        )
    return np.array(rows, np.int64)
