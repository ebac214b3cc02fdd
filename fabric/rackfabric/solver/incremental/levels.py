"""Update one link's level, given the levels of all the others. `state.py` defines the terms.

When no link is waiting for an update, every link is within its capacity, and every owner is full and carries
no flow faster than its own. That is the definition of max-min fairness, which has only one solution.
"""

from typing import Any

import numpy as np

from rackfabric.base.compiled import inlined
from rackfabric.solver.incremental.queues import enqueue
from rackfabric.solver.incremental.rows import read_clock
from rackfabric.solver.incremental.state import State
from rackfabric.solver.reference import TIE
from rackfabric.solver.state_parts import Indices, Records, signed, unsigned

# Loads are updated by adding differences, which builds up rounding error. So a link's load is summed from
# scratch after UPDATES_PER_SCAN updates plus one per flow, or once it has been OVERSHOOT times the capacity.
UPDATES_PER_SCAN = 64
OVERSHOOT = 64.0


@inlined
def update_link(s: State, link: int) -> int:
    """Move `link` to the level that fills it. Return how many flows of `s.faster` it must take over."""
    gauge, record, now = s.gauges[link], s.links[link], s.cursor[0].now
    record.updates = record.updates + 1 if record.updated_at == now else 1
    record.updated_at = now
    # Rounding could make two tied links pass a flow, or a tiny change of level, back and forth for ever. To
    # stop that, the tolerance for ties grows with each update of this link at the same instant.
    tie = TIE * (1 + (record.updates / 64) ** 2)
    own = s.sums[link].high + s.sums[link].low
    if record.owned:
        level = (record.capacity - gauge.load) / own
        is_fair = gauge.max_rate <= level * (1 + tie)
    else:
        level = gauge.max_rate
        is_fair = gauge.load <= record.capacity * (1 + tie) and level < np.inf
    faster = 0
    record.unscanned += 1
    rounded = record.unscanned > UPDATES_PER_SCAN + record.crossed or gauge.peak > OVERSHOOT * record.capacity
    if rounded or not is_fair:
        # Guess a lower bound on the new level. For an owner, slowing other flows can only raise the level.
        # A link that owns no flow is seldom far over its capacity, so 90% of its fastest rate usually works.
        guess = level if record.owned else 0.9 * level
        guess = guess * (1 - 1e-9) if guess > 0 and gauge.max_rate < np.inf else 0.0
        while True:
            level, faster = scan(s, link, own, guess, tie)
            if guess == 0 or gauge.max_rate <= level * (1 + tie):
                break
            guess = 0.0
    if faster or (level > 0 and abs(level - gauge.level) > 0.01 * tie * level):
        set_level(s, link, level)
    return faster


@inlined
def scan(s: State, link: int, own: float, guess: float, tie: float) -> tuple[float, int]:
    """Recompute the level that fills `link` from all the flows that cross it.

    Return the level, and the number of flows that must slow down to it. Those flows are left at the start of
    `s.faster`. Flows no faster than `guess` are assumed to keep their rate. The assumption holds if the
    link's `max_rate` ends up no higher than the level, which is always so for a guess of 0.
    """
    gauge, record = s.gauges[link], s.links[link]
    s.cursor[0].work += record.crossed
    # At level 0, the link's own flows add nothing to its load, just as finished flows do not.
    own_level, gauge.level = gauge.level, 0.0
    load, max_rate, rising, faster, finished = 0.0, 0.0, own, unsigned(0), 0
    for at in range(record.first, record.first + record.crossed):
        crossing = s.crossing[at]
        owner = s.owner[crossing.flow]
        rate = s.gauges[owner].level
        finished += owner > len(s.links)
        if rate > guess:
            other = s.faster[faster]
            other.share, other.level, other.flow = crossing.share, rate, crossing.flow
            faster, rising = unsigned(faster + 1), rising + crossing.share
        else:
            load, max_rate = load + crossing.share * rate, max(max_rate, rate)
    gauge.level = own_level
    if 8 * finished > record.crossed:
        forget_finished(s.crossing, s.owner, record, len(s.links))

    # Share the rest equally, let the flows that are slower than that keep their rate, and share again.
    level = 0.0
    while rising > 0:
        level = max(level, (record.capacity - load) / rising)
        before, faster, rising = faster, unsigned(0), own
        for at in range(before):
            other = s.faster[at]
            if other.level > level * (1 + tie):
                kept = s.faster[faster]
                kept.share, kept.level, kept.flow = other.share, other.level, other.flow
                faster, rising = unsigned(faster + 1), rising + other.share
            else:
                load, max_rate = load + other.share * other.level, max(max_rate, other.level)
        if faster == before:
            break
    gauge.load, gauge.peak, gauge.max_rate, record.unscanned = load, load, max_rate, 0
    if rising == 0:
        level = max_rate if load <= record.capacity or guess == 0 else 0.0
    return level, signed(faster)


@inlined
def forget_finished(crossing: Records, owner: Indices, record: Any, links: int) -> None:
    kept = unsigned(record.first)
    for at in range(record.first, record.first + record.crossed):
        crossing[kept].share, crossing[kept].flow = crossing[at].share, crossing[at].flow
        kept = unsigned(kept + (owner[crossing[at].flow] <= links))
    record.crossed = kept - record.first


@inlined
def set_level(s: State, link: int, level: float) -> None:
    """Run the flows that `link` owns at `level` from now on, and update the load of the links they cross."""
    cursor, record, change = s.cursor[0], s.links[link], level - s.gauges[link].level
    read_clock(record, s.gauges[link].level, cursor.now)
    s.gauges[link].level = level
    cursor.work += record.width
    for at in range(record.row, record.row + record.width):
        cell = s.cells[unsigned(at)]
        gauge = s.gauges[cell.link]
        gauge.load += cell.share * change
        gauge.peak, gauge.max_rate = max(gauge.peak, gauge.load), max(gauge.max_rate, level)
        if gauge.load > gauge.threshold:
            enqueue(s.cursor, s.gauges, s.queue, cell.link)
