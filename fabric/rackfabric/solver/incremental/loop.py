"""The compiled event loop: start flows, correct the levels that this disturbs, and end flows."""

import numpy as np

from rackfabric.base.compiled import compiled_with, inlined
from rackfabric.solver import reference, state_parts
from rackfabric.solver.incremental import levels, queues, rows, state
from rackfabric.solver.incremental.levels import update_link
from rackfabric.solver.incremental.queues import dequeue, enqueue, first_due, schedule
from rackfabric.solver.incremental.rows import leave, take_over
from rackfabric.solver.incremental.state import State
from rackfabric.solver.reference import TIE
from rackfabric.solver.state_parts import signed, unsigned

# Up to this many flows that start at one instant go straight to the slowest owner among their links. That
# saves scanning all those links.
FEW_STARTS = 8


@inlined
def end_flow(s: State, flow: int) -> None:
    cursor = s.cursor[0]
    s.finish[flow], s.remaining[flow], s.owner[flow] = cursor.now, 0.0, len(s.links) + 1
    cursor.finished += 1
    cursor.work += 16 + 8 * (s.column[flow + 1] - s.column[flow])
    s.unfinished[s.group[flow]] -= 1
    if s.unfinished[s.group[flow]] == 0:
        cursor.until = cursor.now


@inlined
def start_flow(s: State, flow: int) -> int:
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
def end_flows_due(s: State) -> None:
    limit, shift = s.cursor[0].now * (1 + TIE), s.cursor[0].shift
    for block in range(len(s.block_due)):
        if s.block_due[block] <= limit:
            for link in range(block << shift, block + 1 << shift):
                while s.due[link] <= limit:
                    flow = s.heap[s.links[link].first].index
                    leave(s, flow)
                    end_flow(s, flow)
                    schedule(s, unsigned(link))


@inlined
def next_event(s: State, start: float) -> None:
    """Move the clock to the next start or end of a flow, unless the rates must be updated first."""
    cursor = s.cursor[0]
    cursor.work += 2 * len(s.block_due)
    then = min(first_due(s.due, s.block_due, cursor.shift), start)
    if cursor.queued and then > cursor.stale_until:
        cursor.stale_until = -1.0
        return
    if not cursor.queued:
        cursor.stale_until = then * (1 + cursor.tolerance)
    cursor.now, cursor.starting = max(cursor.now, min(then, cursor.until)), 0
    if cursor.now < np.inf:
        end_flows_due(s)


@compiled_with(levels, queues, reference, rows, state, state_parts)
def run(s: State, work: int, last_cell: int) -> bool:
    """Run the event loop. Return True if it has finished, or False if it has paused.

    It pauses after about `work` steps, or once more than `last_cell` cells are in use.
    """
    cursor = s.cursor[0]
    cursor.work = 0
    while cursor.work < work and cursor.cells <= last_cell and cursor.now < np.inf:
        cursor.work += 32
        start = s.start[s.by_start[cursor.started]] if cursor.started < len(s.by_start) else np.inf
        starts = start <= cursor.now
        if starts:
            owner = start_flow(s, s.by_start[cursor.started])
            link, count = unsigned(max(owner, 0)), int(owner >= 0)
        elif cursor.now >= cursor.until:
            return True
        elif cursor.queued and cursor.stale_until <= cursor.now:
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
    return bool(cursor.now == np.inf)
