"""Recursive halving and doubling. The largest exchanges are between the nearest ranks.

If the rank count is no power of two, some odd ranks hand their data to the rank before them first, sit
the exchanges out, and get the result from it last.
"""

import numpy as np

from rackfabric.base.arrays import Floats, Ints
from rackfabric.collectives.schedule import Layout, Leg, Phase, Schedule, Steps
from rackfabric.collectives.traffic import Pairs


def _fold(ranks: int) -> tuple[Ints, Ints]:
    """Return the ranks that sit out, and those that exchange."""
    idle = np.arange(ranks - (1 << ranks.bit_length() - 1)) * 2 + 1
    return idle, np.delete(np.arange(ranks), idle)


def _phase(layout: Layout, source: Ints, target: Ints, amount: Floats | float) -> list[Phase]:
    pairs = Pairs.of(source, target, amount)
    return [Phase((Leg(pairs),), layout.one_step(pairs))] if pairs.count else []


def _doubling(layout: Layout, active: Ints, held: Floats) -> list[Phase]:
    phases = []
    for bit in reversed(range(len(active).bit_length() - 1)):
        partner = np.arange(len(active)) ^ (1 << bit)
        phases += _phase(layout, active, active[partner], held)
        held = held + held[partner]
    return phases


def all_gather(layout: Layout) -> list[Schedule]:
    idle, active = _fold(layout.ranks)
    piece = 1 / layout.ranks
    held = piece * (1.0 + np.isin(active + 1, idle))
    phases = _phase(layout, idle, idle - 1, piece) + _doubling(layout, active, held)
    doubling = Schedule((*phases, *_phase(layout, idle - 1, idle, 1 - piece)))
    return [doubling, _parallel_trees(layout)] if layout.pat else [doubling]


def _parallel_trees(layout: Layout) -> Schedule:
    """NCCL's PAT: each rank roots a binomial tree, and the trees' hops of one length go together.

    A rank forwards a piece over the distance 2^k to reach the ranks whose distance has k as its lowest bit.
    """
    ranks, rank = layout.ranks, np.arange(layout.ranks)[:, None]
    distance, pieces = np.unique(np.arange(1, ranks) & -np.arange(1, ranks), return_counts=True)
    hops = Pairs.of(rank, (rank + distance) % ranks, pieces / ranks)
    return Schedule((Phase((Leg(hops),), Steps(across=len(distance)), pipelined=True),), "PAT")


def all_reduce(layout: Layout) -> list[Schedule]:
    idle, active = _fold(layout.ranks)
    doubling = _doubling(layout, active, np.full(len(active), 1 / len(active)))
    # Each exchange is its own reverse, so halving runs the very same phases backwards.
    phases = _phase(layout, idle, idle - 1, 1.0) + doubling[::-1] + doubling
    return [Schedule((*phases, *_phase(layout, idle - 1, idle, 1.0)))]


BUILDERS = {"all-reduce": all_reduce, "all-gather": all_gather}
