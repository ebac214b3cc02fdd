"""Direct exchanges: every piece goes straight to the rank that needs it, or by way of its rail (PXN)."""

from dataclasses import replace

import numpy as np

from rackfabric.collectives import hierarchical
from rackfabric.collectives.schedule import Layout, Leg, Phase, Schedule, Steps
from rackfabric.collectives.traffic import AllPairs, Pairs


def at_once(pattern: AllPairs | Pairs, peers: Steps) -> Phase:
    """Return the phase of one step, in which the busiest rank sends to so many `peers`."""
    step = Steps(across=1) if peers.across else Steps(inside=1)
    further_peers = Steps(max(peers.inside - step.inside, 0), peers.across - step.across)
    return Phase((Leg(pattern),), step, further_peers)


def _exchange(layout: Layout) -> Phase:
    return at_once(AllPairs.of(0, np.arange(layout.ranks), 1 / layout.ranks, 1.0), layout.most_peers)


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


def _to_root(layout: Layout, amount: float) -> Phase:
    """This is not `_from_root` backwards: each sender has one peer, and receiving costs nothing for each."""
    return at_once(Pairs.of(np.arange(layout.ranks), 0, amount), _one_step(layout))


def _one_step(layout: Layout) -> Steps:
    return Steps(across=1) if layout.domains > 1 else Steps(inside=1)


def gather(layout: Layout) -> list[Schedule]:
    return [Schedule((_to_root(layout, 1 / layout.ranks),))]


def reduce(layout: Layout) -> list[Schedule]:
    return [Schedule((_to_root(layout, 1.0),))]


def send_to_the_next(layout: Layout) -> list[Schedule]:
    rank = np.arange(layout.ranks)
    return [Schedule((at_once(Pairs.of(rank, np.roll(rank, -1), 1.0), _one_step(layout)),))]


BUILDERS = {
    "all-reduce": all_reduce,
    "all-gather": one_exchange,
    "all-to-all": one_exchange,
    "broadcast": broadcast,
    "reduce": reduce,
    "scatter": scatter,
    "gather": gather,
    "send-recv": send_to_the_next,
    "barrier": one_exchange,
}


SENDS = ("all-to-all", "scatter", "gather", "send-recv")


def on_rails(layout: Layout, schedule: Schedule) -> Schedule:
    """NCCL's PXN: a send between domains first goes to the sender's neighbour on the target's rail.

    Each peer still gets a message of its own.
    """
    if layout.domains == 1 or max(layout.sizes) == 1:
        return schedule
    [phase] = schedule.phases
    return Schedule((replace(phase, legs=_pxn_legs(layout, phase)),), "PXN")


def _pxn_legs(layout: Layout, phase: Phase) -> tuple[Leg, ...]:
    pairs = phase.legs[0].pattern
    if isinstance(pairs, AllPairs):
        return hierarchical.all_to_all(layout)[0].phases[0].legs
    assert isinstance(pairs, Pairs)
    source_domain, target_domain = layout.domain[pairs.source], layout.domain[pairs.target]
    neighbour = (
        layout.first[source_domain]
        + (pairs.target - layout.first[target_domain]) % layout.size[source_domain]
    )
    via = np.where(source_domain == target_domain, pairs.target, neighbour)
    hops = [Pairs.of(pairs.source, via, pairs.amount), Pairs.of(via, pairs.target, pairs.amount)]
    return (Leg(Pairs.joined(hops)),)
