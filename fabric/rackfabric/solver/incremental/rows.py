"""Which link owns which flow, and each owner's row: how much its flows together use of every other link."""

from typing import Any

from rackfabric.base.compiled import inlined
from rackfabric.solver.incremental.queues import enqueue, sift
from rackfabric.solver.incremental.state import State
from rackfabric.solver.state_parts import Records, signed

# A byte clock is reset to 0 if it is this many times a joining flow's size, which rounding would blur.
CLOCK_LEAD = 4096.0


@inlined
def add(sums: Records, index: int, share: float, flows: int) -> float:
    """Add `share` to a sum and return the sum.

    This is compensated summation, so adding a huge share and later removing it leaves no rounding error.
    """
    total = sums[index]
    total.flows = signed(total.flows) + flows
    if total.flows == 0:
        total.high = total.low = 0.0
        return 0.0
    high = total.high + share
    taken = high - total.high
    total.low += (total.high - (high - taken)) + (share - taken)
    total.high = high
    return float(high + total.low)


@inlined
def leave(s: State, flow: int) -> float:
    """Take `flow` from its owner and off its links, and return the bytes that it has left."""
    cursor, owner = s.cursor[0], s.owner[flow]
    record, level = s.links[owner], s.gauges[owner].level
    for entry in range(s.column[flow], s.column[flow + 1]):
        link, index = s.link[entry], s.sum_of[entry]
        share = add(s.sums, index, -s.share[entry], -1)
        gauge = s.gauges[link]
        if link != owner:
            gauge.load -= s.share[entry] * level
            place = s.sums[index].place
            cell = record.row + place
            s.cells[cell].share = share
            if s.sums[index].flows == 0:
                record.width -= 1
                copy_cell(s.cells, record.row + record.width, cell)
                s.sums[s.cells[cell].summed].place = place
                s.sums[index].place, cursor.free = cursor.free, index
        if gauge.load > gauge.threshold:
            enqueue(s.cursor, s.gauges, s.queue, link)
    base, at = signed(record.first), signed(s.place[flow])
    left: float = s.heap[base + at].key - record.served - level * (cursor.now - record.since)
    record.owned -= 1
    last = s.heap[base + record.owned]
    if at < record.owned:
        sift(s.heap, s.place, base, signed(record.owned), at, last.key, last.index)
    return max(left, 0.0)


@inlined
def read_clock(record: Any, level: float, now: float) -> None:
    """Bring a link's byte clock up to `now`."""
    record.served = record.served + level * (now - record.since) if record.owned else 0.0
    record.since = now


@inlined
def take_over(s: State, owner: int, count: int) -> None:
    """Move the first `count` flows of `s.faster` to `owner`, whose load already leaves them out."""
    record, load = s.links[owner], s.gauges[owner].load
    read_clock(record, s.gauges[owner].level, s.cursor[0].now)
    for place in range(record.width):
        s.lookup[s.cells[record.row + place].link] = place
    for at in range(count):
        flow = s.faster[at].flow
        join(s, flow, owner, s.remaining[flow] if s.owner[flow] == len(s.links) else leave(s, flow))
    s.gauges[owner].load = load


@inlined
def join(s: State, flow: int, owner: int, left: float) -> None:
    """Give `flow`, with `left` bytes to go, to `owner`, whose row is in `s.lookup`."""
    cursor, record, level = s.cursor[0], s.links[owner], s.gauges[owner].level
    for entry in range(s.column[flow], s.column[flow + 1]):
        link = s.link[entry]
        if link == owner:
            s.sum_of[entry] = owner
            add(s.sums, link, s.share[entry], 1)
            continue
        place = s.lookup[link]
        if place >= record.width or s.cells[record.row + place].link != link:
            place = record.width
            append_cell(s, owner, link)
        cell = s.cells[record.row + place]
        s.sum_of[entry] = cell.summed
        cell.share = add(s.sums, cell.summed, s.share[entry], 1)
        gauge = s.gauges[link]
        gauge.load += s.share[entry] * level
        gauge.peak, gauge.max_rate = max(gauge.peak, gauge.load), max(gauge.max_rate, level)
        if gauge.load > gauge.threshold:
            enqueue(s.cursor, s.gauges, s.queue, link)
    cursor.work += 8 * (s.column[flow + 1] - s.column[flow])
    base, owned = signed(record.first), signed(record.owned)
    if record.served > CLOCK_LEAD * left:
        for at in range(base, base + owned):
            s.heap[at].key -= record.served
        record.served = 0.0
    s.owner[flow] = owner
    record.owned += 1
    sift(s.heap, s.place, base, owned + 1, owned, record.served + left, flow)


@inlined
def append_cell(s: State, owner: int, link: int) -> None:
    cursor, record = s.cursor[0], s.links[owner]
    if record.width == record.room:
        record.room = 2 * record.room + 4
        for place in range(record.width):
            copy_cell(s.cells, record.row + place, cursor.cells + place)
        record.row = cursor.cells
        cursor.cells += record.room
    index = cursor.free
    # A sum that has never been used has place 0, and all the sums after it are unused too.
    cursor.free = s.sums[index].place or index + 1
    s.sums[index].place = s.lookup[link] = record.width
    cell = s.cells[record.row + record.width]
    cell.link, cell.summed = link, index
    record.width += 1


@inlined
def copy_cell(cells: Records, source: int, target: int) -> None:
    # Field by field, here and elsewhere: numba copies a whole record one byte at a time.
    old, new = cells[source], cells[target]
    new.share, new.link, new.summed = old.share, old.link, old.summed
