"""Rings over the links that join GPUs directly, as in a torus: as many as those links carry.

Links are cut into equal units, and each ring takes one unit of every link that it passes, in both directions.
The units are split into 2-factors, in which every GPU has two neighbours. A 2-factor may be several cycles,
so links are swapped until each is one ring.
"""

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import maximum_bipartite_matching, maximum_flow

from rackfabric.base import progress
from rackfabric.base.arrays import Floats, Ints, offsets, sum_by
from rackfabric.routing.rings.loops import join_cycles, label_cycles

_MOST_FACTORS = 128
_FACTORS_ON_UNEVEN_LINKS = 48
_MOST_WORK = 4_000_000_000  # swaps x GPUs for one attempt: about 20 s, enough for the largest torus
_SWAPS_FOR_A_LINK = 100
_MOST_MEMBERS_FOR_FINER_UNITS = 256


def direct_rings(members: int, source: Ints, target: Ints, rate: Floats) -> Ints:
    """Return a row of successors for each ring found. The links are distinct, sorted and two-way."""
    units = _units(members, source, target, rate)
    rings, filled = _rings(members, source, target, units)
    if not filled and members <= _MOST_MEMBERS_FOR_FINER_UNITS:  # A cube is filled only by thinner rings.
        thinner = _rings(members, source, target, 2 * units)[0]
        return thinner if len(thinner) > 2 * len(rings) else rings
    return rings


def _rings(members: int, source: Ints, target: Ints, units: Ints) -> tuple[Ints, bool]:
    """Return the rings that were found, and whether the units allow no more."""
    successor = _matchings(members, source, target, units)
    neighbours = np.stack((successor, np.argsort(successor, axis=1)), axis=2)
    first_arc, key = offsets(np.bincount(source, minlength=members)), source * members + target
    while count := len(neighbours):
        progress.detail("finding rings", len(successor) - count, len(successor))
        used = key.searchsorted(np.arange(members)[:, None] * members + neighbours).ravel()
        spare = 2 * units - np.bincount(used, minlength=len(key))
        swaps = min(_SWAPS_FOR_A_LINK * count * members, _MOST_WORK // members)
        cycles = join_cycles(neighbours, spare, first_arc, target, swaps)
        if cycles.max() == 1:
            break
        # Drop the 2-factors that are furthest from a ring, so that the others can use their links.
        given_up = max(int(np.count_nonzero(cycles > 1)) // 2, 1)
        neighbours = neighbours[np.argsort(cycles, kind="stable")[:-given_up]]
    rings = np.empty((2, len(neighbours), members), np.int64)
    for row, own in enumerate(neighbours):
        order = np.empty(members, np.int64)
        label_cycles(own, np.empty_like(order), order)
        rings[0, row, order], rings[1, row, order] = np.roll(order, -1), np.roll(order, 1)
    return rings.reshape(-1, members), len(neighbours) == len(successor)


def _units(members: int, source: Ints, target: Ints, rate: Floats) -> Ints:
    """Return each link's units, of the size that wastes the least at the member with the least capacity."""

    def least_capacity(amounts: Floats) -> float:
        return float(min(sum_by(end, amounts, members).min() for end in (source, target)))

    if not least_capacity(rate):
        return np.zeros(len(rate), np.int64)
    rates, links = np.unique(rate, return_counts=True)
    sizes = [*(rates[np.argsort(-links, kind="stable")[:4]]), least_capacity(rate) / _FACTORS_ON_UNEVEN_LINKS]
    sizes = [max(size, least_capacity(rate) / _MOST_FACTORS) for size in sizes]
    size = max(
        sizes,
        key=lambda size: (
            round(size * least_capacity(np.floor(rate / size + 1e-9)) / least_capacity(rate), 2),
            size,
        ),
    )
    return np.minimum(np.floor(rate / size + 1e-9), _MOST_FACTORS).astype(np.int64)


def _matchings(members: int, source: Ints, target: Ints, units: Ints) -> Ints:
    """Split the units into as many perfect matchings as they allow, each a row of successors."""
    everyone, sink = np.arange(members), 2 * members + 1
    tails = np.concatenate((np.full(members, sink - 1), source, members + everyone))
    heads = np.concatenate((everyone, members + target, np.full(members, sink)))
    for count in range(int(min(np.bincount(end, units, members).min() for end in (source, target))), 0, -1):
        capacity = np.concatenate((np.full(members, count), units, np.full(members, count))).astype(np.int32)
        network = csr_array(
            (capacity, (tails.astype(np.int32), heads.astype(np.int32))), shape=(sink + 1, sink + 1)
        )
        found = maximum_flow(network, sink - 1, sink)
        if found.flow_value == count * members:
            break
    else:
        return np.zeros((0, members), np.int64)
    # Every member has `count` units out and in. By Hall's theorem they form `count` perfect matchings.
    left, rows = csr_array(found.flow)[:members, members : 2 * members], []
    for _ in range(count):
        left.eliminate_zeros()
        rows.append(maximum_bipartite_matching(left, perm_type="column"))
        left = left - csr_array(
            (np.ones(members, np.int32), (everyone.astype(np.int32), rows[-1])), shape=left.shape
        )
    return np.array(rows, np.int64)
