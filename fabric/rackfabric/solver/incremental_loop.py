"""The general loop: start flows, correct the levels that this disturbs, and end flows.

When no link is waiting for an update, every link is within its capacity, and every owner is full and carries
no flow faster than its own. That is the definition of max-min fairness, which has only one solution.
`incremental.py` defines the terms.
"""

from typing import Any

import numpy as np

from rackfabric.base.compiled import compiled_with, inlined
from rackfabric.solver import incremental, incremental_owners, reference
from rackfabric.solver.incremental import IncrementalState, Indices, Records, signed, unsigned
from rackfabric.solver.incremental_owners import (
    dequeue,
    enqueue,
    first_due,
    leave,
    read_clock,
    schedule,
    sift,
    take_over,
)
from rackfabric.solver.reference import TIE

# Loads are updated by adding differences, which builds up rounding error. So a link's load is summed from
# scratch after UPDATES_PER_SCAN updates plus one per flow, or once it has been OVERSHOOT times the capacity.
UPDATES_PER_SCAN = 64
OVERSHOOT = 64.0
# Up to this many flows that start at one instant go straight to the slowest owner among their links. That
# saves scanning all those links.
FEW_STARTS = 8
# A flow that ends within this share of a step after one is over belongs to that one: the rest is rounding.
STEP_TIE = 1e-6


@inlined
def update_link(s: IncrementalState, link: int) -> int:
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
def scan(s: IncrementalState, link: int, own: float, guess: float, tie: float) -> tuple[float, int]:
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
def set_level(s: IncrementalState, link: int, level: float) -> None:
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


@inlined
def end_flow(s: IncrementalState, flow: int) -> None:
    s.remaining[flow], s.owner[flow] = 0.0, len(s.links) + 1
    count_as_finished(s, flow)


@inlined
def count_as_finished(s: IncrementalState, flow: int) -> None:
    cursor = s.cursor[0]
    s.finish[flow] = cursor.now
    cursor.finished += 1
    cursor.work += 16 + 8 * (s.column[flow + 1] - s.column[flow])
    s.unfinished[s.group[flow]] -= 1
    if s.unfinished[s.group[flow]] == 0:
        cursor.until = cursor.now


@inlined
def hold(s: IncrementalState, flow: int) -> None:
    """End `flow`, which is first in its owner's heap, but leave it on its links until its step is over."""
    cursor, record, steps = s.cursor[0], s.links[s.owner[flow]], s.steps[s.group[flow]]
    sift(s.heap, s.place, signed(record.first), signed(record.owned), signed(0), np.inf, flow)
    count_as_finished(s, flow)
    held = s.held[cursor.held]
    held.flow = flow
    held.until = steps.origin + steps.length * np.ceil((cursor.now - steps.origin) / steps.length - STEP_TIE)
    cursor.held += 1
    cursor.release_at = min(cursor.release_at, held.until)


@inlined
def release_held(s: IncrementalState) -> None:
    cursor = s.cursor[0]
    count, cursor.held, cursor.release_at = cursor.held, 0, np.inf
    for at in range(count):
        flow, until = s.held[at].flow, s.held[at].until
        if until > cursor.now:
            s.held[cursor.held].flow, s.held[cursor.held].until = flow, until
            cursor.held += 1
            cursor.release_at = min(cursor.release_at, until)
        else:
            drop_flow(s, flow)


@inlined
def drop_flow(s: IncrementalState, flow: int) -> None:
    owner = s.owner[flow]
    if owner < len(s.links):
        leave(s, flow)
        schedule(s, owner)
    s.remaining[flow], s.owner[flow] = 0.0, len(s.links) + 1


@inlined
def start_flow(s: IncrementalState, flow: int) -> int:
    """Put `flow` on its links. Return the owner that should take it over, or -1 to let the links decide."""
    cursor, first, last = s.cursor[0], s.column[flow], s.column[flow + 1]
    cursor.started += 1
    if s.remaining[flow] == 0 or first == last:
        end_flow(s, flow)
        return -1
    cursor.starting += 1
    cursor.stale_until = -1.0
    cursor.work += 4 * (last - first)
    owner, level = -1, np.inf
    for entry in range(first, last):
        link = s.link[entry]
        record = s.links[link]
        crossing = s.crossing[record.first + record.crossed]
        crossing.share, crossing.flow = s.share[entry], flow
        record.crossed += 1
        if record.owned and s.gauges[link].level < level and cursor.starting <= FEW_STARTS:
            owner, level = signed(link), s.gauges[link].level
    for entry in range(first, last):
        link = s.link[entry]
        if owner < 0:
            s.gauges[link].max_rate = np.inf  # The first link updated will then take the flow over.
        if (owner < 0 or link == owner) and s.gauges[link].threshold < np.inf:
            enqueue(s.cursor, s.gauges, s.queue, link)
    s.faster[0].flow = flow
    return owner


@inlined
def end_flows_due(s: IncrementalState) -> None:
    limit, shift = s.cursor[0].now * (1 + TIE), s.cursor[0].shift
    for block in range(len(s.block_due)):
        if s.block_due[block] <= limit:
            for link in range(block << shift, block + 1 << shift):
                while s.due[link] <= limit:
                    flow = s.heap[s.links[link].first].index
                    if s.steps[s.group[flow]].length:
                        hold(s, flow)
                    else:
                        leave(s, flow)
                        end_flow(s, flow)
                    schedule(s, unsigned(link))


@inlined
def next_event(s: IncrementalState, start: float) -> None:
    """Move the clock to the next start or end of a flow, unless the rates must be updated first."""
    cursor = s.cursor[0]
    cursor.work += 2 * len(s.block_due)
    then = min(first_due(s.due, s.block_due, cursor.shift), start, cursor.release_at)
    if cursor.queued and then > cursor.stale_until:
        cursor.stale_until = -1.0
        return
    if min(then, cursor.until) == np.inf:  # Nothing can ever end, so the run stops here.
        cursor.until = cursor.now
        return
    if not cursor.queued and then <= cursor.until:
        cursor.stale_until = then + cursor.tolerance * (then - cursor.epoch)
    cursor.now, cursor.starting = max(cursor.now, min(then, cursor.until)), 0
    end_flows_due(s)
    if cursor.release_at <= cursor.now:
        release_held(s)


@compiled_with(incremental, incremental_owners, reference)
def run(s: IncrementalState, work: int, last_cell: int) -> bool:
    """Run the event loop. Return True if it has finished, or False if it has paused.

    It pauses after about `work` steps, or once more than `last_cell` cells are in use.
    """
    cursor = s.cursor[0]
    cursor.work = 0
    while cursor.work < work and cursor.cells <= last_cell:
        cursor.work += 32
        start = s.start[s.by_start[cursor.started]] if cursor.started < len(s.by_start) else np.inf
        starts = start <= cursor.now
        if starts:
            owner = start_flow(s, s.by_start[cursor.started])
            link, count = unsigned(max(owner, 0)), int(owner >= 0)
        elif cursor.now >= cursor.until and not (cursor.settles and cursor.queued):
            return True
        elif cursor.queued and (cursor.stale_until <= cursor.now or cursor.settles):
            link = unsigned(dequeue(s.cursor, s.queue))
            count = update_link(s, link)
        else:
            next_event(s, start)
            continue
        if count:
            take_over(s, link, count)
        if not starts:
            # An owner needs an update after any change of load. Other links need one only if overloaded.
            s.gauges[link].threshold = -np.inf if s.links[link].owned else s.links[link].capacity * (1 + TIE)
            schedule(s, link)
    return False


@compiled_with(incremental, incremental_owners, reference)
def drop_flows(s: IncrementalState, first: int, end: int) -> None:
    for flow in range(first, end):
        drop_flow(s, unsigned(flow))
    s.cursor[0].stale_until = -1.0
