"""NCCL's PXN: a send between domains first goes to the sender's neighbour on the target's rail."""

from dataclasses import replace

import numpy as np

from rackfabric.collectives import hierarchical
from rackfabric.collectives.schedule import Layout, Leg, Phase, Schedule
from rackfabric.collectives.traffic import AllPairs, Pairs

SENDS = ("all-to-all", "scatter", "gather", "send-recv")


def on_rails(layout: Layout, schedule: Schedule) -> Schedule:
    """Return a direct exchange with its sends kept on the rails. Each peer is still addressed on its own."""
    if layout.domains == 1 or max(layout.sizes) == 1:
        return schedule
    [phase] = schedule.phases
    return Schedule((replace(phase, legs=_legs(layout, phase)),), "PXN")


def _legs(layout: Layout, phase: Phase) -> tuple[Leg, ...]:
    pairs = phase.legs[0].pattern
    if isinstance(pairs, AllPairs):
        return hierarchical.all_to_all(layout)[0].phases[0].legs
    assert isinstance(pairs, Pairs)
    home, there = layout.domain[pairs.source], layout.domain[pairs.target]
    neighbour = layout.first[home] + (pairs.target - layout.first[there]) % layout.size[home]
    via = np.where(home == there, pairs.target, neighbour)
    hops = [Pairs.of(pairs.source, via, pairs.amount), Pairs.of(via, pairs.target, pairs.amount)]
    return (Leg(Pairs.joined(hops)),)
