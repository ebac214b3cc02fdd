"""Steps of the general loop: its priority queues, and moving flows between the links that own them.

The queues tell which link to update next, which of a link's flows ends first, and on which link that is.
`incremental.py` defines the terms.
"""

from typing import Any

import numpy as np

from rackfabric.base.arrays import Floats
from rackfabric.base.compiled import inlined
from rackfabric.solver.incremental import IncrementalState, Indices, Records, signed, unsigned

# A byte clock is reset to 0 if it is this many times a joining flow's size, which rounding would blur.
CLOCK_LEAD = 4096.0


@inlined
def enqueue(cursor: Records, gauges: Records, queue: Records, link: int) -> None:
    """Queue `link` for an update. Lower levels go first, because higher ones depend on them."""
    gauges[link].threshold = np.inf
    key = gauges[link].level
    cursor[0].queued += 1
    at = unsigned(cursor[0].queued)
    while at > 1 and queue[at >> 1].key > key:
        queue[at].key, queue[at].index = queue[at >> 1].key, queue[at >> 1].index
        at = unsigned(at >> 1)
    queue[at].key, queue[at].index = key, link


@inlined
def dequeue(cursor: Records, queue: Records) -> int:
    link: int = queue[1].index
    last = unsigned(cursor[0].queued)
    cursor[0].queued -= 1
    key = queue[last].key
    at, child = unsigned(1), unsigned(2)
    while child < last:
        child = unsigned(child + (queue[child + 1].key < queue[child].key))
        if queue[child].key >= key:
            break
        queue[at].key, queue[at].index = queue[child].key, queue[child].index
        at, child = child, unsigned(2 * child)
    queue[at].key, queue[at].index = key, queue[last].index
    return link


@inlined
def sift(heap: Records, place: Indices, base: int, length: int, at: int, key: float, flow: int) -> None:
    """Put `flow` into the heap at `base`, which has a hole at `at`."""
    while True:
        other = at - 1 >> 1
        if at == 0 or heap[base + other].key <= key:
            other = 2 * at + 1
            if other + 1 < length:
                other += heap[base + other + 1].key < heap[base + other].key
            if other >= length or heap[base + other].key >= key:
                break
        hole, node = heap[base + at], heap[base + other]
        hole.key, hole.index = node.key, node.index
        place[node.index], at = at, other
    hole = heap[base + at]
    hole.key, hole.index, place[flow] = key, flow, at


@inlined
def schedule(s: IncrementalState, link: int) -> None:
    """Note when the next flow that `link` owns will end at its present level."""
    record = s.links[link]
    due = np.inf
    if record.owned:
        due = record.since + (s.heap[record.first].key - record.served) / s.gauges[link].level
    s.due[link] = due
    s.block_due[link >> s.cursor[0].shift] = -1.0


@inlined
def first_due(due: Floats, block_due: Floats, shift: int) -> float:
    """Return when the next flow ends, by scanning blocks of links.

    A heap would be slower, because most levels change between two calls.
    """
    first = np.inf
    for block in range(len(block_due)):
        if block_due[block] < 0:
            least = np.inf
            for link in range(block << shift, block + 1 << shift):
                least = min(least, due[unsigned(link)])
            block_due[block] = least
        first = min(first, block_due[block])
    return first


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
def leave(s: IncrementalState, flow: int) -> float:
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
def take_over(s: IncrementalState, owner: int, count: int) -> None:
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
def join(s: IncrementalState, flow: int, owner: int, left: float) -> None:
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
def append_cell(s: IncrementalState, owner: int, link: int) -> None:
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
