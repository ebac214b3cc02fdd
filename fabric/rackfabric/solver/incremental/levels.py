"""One look at one link: its level, given the levels of all the others.

When no link wants another look, every link is within its capacity and every owner is full and carries
no flow faster than its own. That is the definition of max-min fairness, which has only one solution.
"""

import numpy as np

from rackfabric.compiled import inlined
from rackfabric.solver.incremental.queues import enqueue
from rackfabric.solver.incremental.rows import read_clock
from rackfabric.solver.incremental.state import State
from rackfabric.solver.reference import TIE

# Loads are kept up to date by differences. They are summed afresh after this many looks (and one
# for each flow), and when they may have been this many times the capacity, so rounding never builds up.
LOOKS_PER_SCAN = 64
OVERSHOOT = 64.0


@inlined
def look(s: State, link: int) -> int:
    """Move `link` to the level that fills it. Return how many flows, first in `s.faster`, it must take over."""
    gauge, record, now = s.gauges[link], s.links[link], s.cursor[0].now
    record.looks = record.looks + 1 if record.looked_at == now else 1
    record.looked_at = now
    # Rounding could make tied links hand a flow, or a last digit, back and forth for ever. A tie
    # widens as one link is looked at again and again, which ends that and touches nothing else.
    tie = TIE * (1 + (record.looks / 64) ** 2)
    own = s.sums[link].high + s.sums[link].low
    if record.owned:
        level = (record.capacity - gauge.load) / own
        sound = gauge.top <= level * (1 + tie)
    else:
        level = gauge.top
        sound = (
            gauge.load <= record.capacity * (1 + tie) and level * record.total <= OVERSHOOT * record.capacity
        )
    faster = 0
    record.unscanned += 1
    if not sound or record.unscanned > LOOKS_PER_SCAN + record.crossed:
        level, faster = scan(s, link, own, tie)
    if faster or (level > 0 and abs(level - gauge.level) > 0.01 * tie * level):
        set_level(s, link, level)
    return faster


@inlined
def scan(s: State, link: int, own: float, tie: float) -> tuple[float, int]:
    """Return the level that fills `link`, and how many flows, now first in `s.faster`, must slow down to it."""
    gauge, record = s.gauges[link], s.links[link]
    s.cursor[0].work += record.crossed
    s.cursor[0].scans += 1
    record.unscanned = 0
    finished = len(s.links) + 1
    kept, faster, rising = np.uint32(record.first), np.uint32(0), own
    for at in range(record.first, record.first + record.crossed):
        share, flow = s.crossing[at].share, s.crossing[at].flow
        owner = s.owner[flow]
        s.crossing[kept].share, s.crossing[kept].flow = share, flow
        kept = np.uint32(kept + (owner != finished))
        other = s.faster[faster]
        other.share, other.level, other.flow = share, s.gauges[owner].level, flow
        foreign = (owner != finished) & (owner != link)
        faster = np.uint32(faster + foreign)
        rising += share * foreign
    record.crossed = kept - record.first

    # Share the link equally, let the flows that are slower than that keep their rate, and share again.
    load, top, level = 0.0, 0.0, 0.0
    while rising > 0:
        level = max(level, (record.capacity - load) / rising)
        limit = level * (1 + tie)
        before, faster, rising = faster, np.uint32(0), own
        for at in range(before):
            other = s.faster[at]
            if other.level > limit:
                rising += other.share
                s.faster[faster].share, s.faster[faster].level = other.share, other.level
                s.faster[faster].flow = other.flow
                faster = np.uint32(faster + 1)
            else:
                load += other.share * other.level
                top = max(top, other.level)
        if faster == before:
            break
    gauge.load, gauge.top = load, top
    return (level if rising > 0 else top), np.int64(faster)


@inlined
def set_level(s: State, link: int, level: float) -> None:
    """Run the flows that `link` owns at `level` from now on, and tell the links that they cross."""
    cursor, record, change = s.cursor[0], s.links[link], level - s.gauges[link].level
    read_clock(record, s.gauges[link].level, cursor.now)
    s.gauges[link].level = level
    cursor.work += record.width
    for at in range(record.row, record.row + record.width):
        cell = s.cells[np.uint32(at)]
        gauge = s.gauges[cell.link]
        gauge.load += cell.share * change
        gauge.top = max(gauge.top, level)
        if gauge.load > gauge.alarm:
            enqueue(s.cursor, s.gauges, s.queue, cell.link)
