"""Every piece goes straight to the rank that needs it."""

import numpy as np

from rackfabric.collectives.schedule import Layout, Leg, Phase, Schedule, Steps
from rackfabric.collectives.traffic import AllPairs, Pairs


def at_once(pattern: AllPairs | Pairs, peers: Steps) -> Phase:
    """Return the phase of one step in which a rank addresses up to so many `peers`."""
    step = Steps(across=1) if peers.across else Steps(inside=1)
    return Phase(
        (Leg(pattern),), step, Steps(peers.inside - step.inside, peers.across - step.across) | Steps()
    )


def _exchange(layout: Layout) -> Phase:
    peers = Steps(max(layout.sizes) - 1, layout.ranks - min(layout.sizes))
    return at_once(AllPairs.of(0, np.arange(layout.ranks), 1 / layout.ranks, 1.0), peers)


def one_exchange(layout: Layout) -> list[Schedule]:
    """All-to-all, all-gather and barrier: one piece between every pair."""
    return [Schedule((_exchange(layout),))]


def all_reduce(layout: Layout) -> list[Schedule]:
    """A reduce-scatter, then an all-gather."""
    return [Schedule((_exchange(layout),) * 2)]


def _from_root(layout: Layout, amount: float) -> Phase:
    peers = Steps(layout.sizes[0] - 1, layout.ranks - layout.sizes[0])
    return at_once(Pairs.of(0, np.arange(layout.ranks), amount), peers)


def scatter(layout: Layout) -> list[Schedule]:
    return [Schedule((_from_root(layout, 1 / layout.ranks),))]


def broadcast(layout: Layout) -> list[Schedule]:
    return [Schedule((_from_root(layout, 1.0),))]


def send_to_the_next(layout: Layout) -> list[Schedule]:
    rank = np.arange(layout.ranks)
    step = Steps(across=1) if layout.domains > 1 else Steps(inside=1)
    return [Schedule((Phase((Leg(Pairs.of(rank, np.roll(rank, -1), 1.0)),), step),))]


BUILDERS = {
    "all-reduce": all_reduce,
    "all-gather": one_exchange,
    "all-to-all": one_exchange,
    "broadcast": broadcast,
    "scatter": scatter,
    "send-recv": send_to_the_next,
    "barrier": one_exchange,
}
