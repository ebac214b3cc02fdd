"""The compiled event loop for few links. `few_links.py` defines the terms.

The rates are max-min fair once every owner is full and the levels ascend along `order`. So after an event the
loop visits the links in order, and swaps any link that is slower than the link before it.
"""

import numpy as np

from rackfabric.base.arrays import Floats
from rackfabric.base.compiled import compiled_with, inlined
from rackfabric.solver import few_links, incremental, reference
from rackfabric.solver.few_links import ROW_STEP, FewLinksState
from rackfabric.solver.incremental import signed, unsigned
from rackfabric.solver.reference import TIE

EVENTS_BETWEEN_SUMS = 256  # Loads are updated by adding differences, which builds up rounding error.
SWAPS_FOR_A_WIDER_TIE = 1 << 15  # so that rounding cannot swap two tied links for ever


@inlined
def count_flow(s: FewLinksState, flow: int, owner: int, sign: float) -> None:
    """Add a flow's shares to those of its owner, or with a `sign` of -1 take them off."""
    row, rate = unsigned(owner * s.width), s.rate[owner]
    for entry in range(s.column[flow], s.column[flow + 1]):
        link, share = s.link[entry], sign * s.share[entry]
        if link == owner:
            s.links[owner].own += share
        else:
            s.summed[row + link] += share
            s.load[link] += share * rate


@inlined
def join(s: FewLinksState, flow: int, owner: int, left: float) -> None:
    record = s.links[owner]
    if not record.count:
        s.served[owner] = record.own = 0.0
    place, ends_at = record.first + record.count, s.served[owner] + left
    s.owned[place].ends_at, s.owned[place].flow = ends_at, flow
    s.owner[flow], s.place[flow], s.next_end[owner] = owner, place, min(s.next_end[owner], ends_at)
    record.count += 1
    count_flow(s, flow, owner, 1.0)


@inlined
def leave(s: FewLinksState, flow: int, owner: int) -> float:
    """Take a flow from its owner, and return the bytes that it has left."""
    record, place = s.links[owner], s.place[flow]
    record.count -= 1
    hole, last = s.owned[place], s.owned[record.first + record.count]
    ends_at: float = hole.ends_at
    hole.ends_at, hole.flow = last.ends_at, last.flow
    s.place[hole.flow] = place
    if ends_at <= s.next_end[owner]:
        least = np.inf
        for at in range(record.first, record.first + record.count):
            least = min(least, s.owned[at].ends_at)
        s.next_end[owner] = least
    count_flow(s, flow, owner, -1.0)
    return max(ends_at - float(s.served[owner]), 0.0)


@inlined
def add_row(s: FewLinksState, owner: int, rate: float) -> None:
    """Load the other links with the flows of an owner at this rate."""
    row, load, summed = unsigned(owner * s.width), s.load, s.summed
    for link in range(s.links[owner].low, s.links[owner].high):
        load[link] += summed[row + link] * rate


@inlined
def level_before(s: FewLinksState, place: int) -> float:
    """Return the rate of the link before this place in the order; inf if it owns no flow."""
    if not place:
        return -np.inf
    link = s.order[unsigned(place - 1)]
    return float(s.rate[link]) if s.links[link].count else np.inf


@inlined
def overtake(s: FewLinksState, link: int, place: int) -> None:
    """Move a link one place forward. It takes over the flows that cross it from the link that it passes."""
    passed = s.order[unsigned(place - 1)]
    pair = unsigned(passed * s.width + link)
    if s.summed[pair]:
        for at in range(s.pair_first[pair], s.pair_first[pair + 1]):
            flow = s.pair_flows[at]
            if s.owner[flow] == passed:
                join(s, flow, link, leave(s, flow, passed))
    s.order[unsigned(place - 1)], s.links[link].place = link, place - 1
    s.order[unsigned(place)], s.links[passed].place = passed, place


@inlined
def settle(s: FewLinksState, place: int) -> None:
    """Find the rates of the links from this place in the order on."""
    tie, swaps, before = TIE, 0, level_before(s, place)
    while place < len(s.order):
        link = s.order[unsigned(place)]
        record = s.links[link]
        spare = record.capacity - s.load[link]
        if record.count:
            level = rate = spare / record.own
        else:  # It goes last, unless it is overloaded.
            level, rate = np.inf if spare >= -tie * record.capacity else 0.0, 0.0
        if level < before * (1 - tie):
            overtake(s, link, place)
            place, swaps = place - 1, swaps + 1
            tie = TIE * (1 + swaps // SWAPS_FOR_A_WIDER_TIE)
            before = level_before(s, place)
            continue
        if rate != s.rate[link]:
            add_row(s, link, rate - s.rate[link])
            s.rate[link] = rate
        place, before = place + 1, level


@inlined
def end_flow(s: FewLinksState, flow: int) -> None:
    cursor = s.cursor[0]
    s.finish[flow], s.owner[flow] = cursor.now, len(s.links)
    cursor.finished += 1


@inlined
def start_flow(s: FewLinksState, flow: int) -> None:
    place = len(s.links)
    for entry in range(s.column[flow], s.column[flow + 1]):
        place = min(place, signed(s.links[s.link[entry]].place))
    if place == len(s.links) or not s.size[flow]:
        end_flow(s, flow)
    else:
        join(s, flow, s.order[place], s.size[flow])
        s.cursor[0].unsettled = min(s.cursor[0].unsettled, place)


@inlined
def first_end(wait: Floats) -> float:
    """Return the least wait. Four independent minima let the processor overlap the comparisons."""
    a = b = c = d = np.inf
    for at in range(0, len(wait), 4):
        a, b = min(a, wait[unsigned(at)]), min(b, wait[unsigned(at + 1)])
        c, d = min(c, wait[unsigned(at + 2)]), min(d, wait[unsigned(at + 3)])
    return min(a, b, c, d)


@inlined
def next_event(s: FewLinksState, start: float) -> None:
    """Move the clock to the next start or end of a flow, and end the flows that are due."""
    cursor, wait, served, rate, next_end = s.cursor[0], s.wait, s.served, s.rate, s.next_end
    for link in range(len(wait)):
        wait[link] = (next_end[link] - served[link]) / rate[link]
    step = max(first_end(wait), 0.0)
    if cursor.now + step < start:
        cursor.now += step
    else:
        step, cursor.now = start - cursor.now, start
    if cursor.now == np.inf:
        return
    for link in range(len(wait)):
        served[link] += rate[link] * step
    slack = TIE * cursor.now
    for link in range(len(s.links)):
        if wait[link] <= step + slack:
            record, reading = s.links[link], max(served[link] + rate[link] * slack, next_end[link])
            cursor.unsettled = min(cursor.unsettled, record.place)
            at = record.first
            while next_end[link] <= reading:
                if s.owned[at].ends_at <= reading:
                    flow = s.owned[at].flow
                    leave(s, flow, unsigned(link))
                    end_flow(s, flow)
                else:
                    at += 1


@compiled_with(few_links, incremental, reference)
def index_pairs(s: FewLinksState) -> None:
    """List the flows of each pair of links by a counting sort, and find the part of each row that is used."""
    for is_counting in (True, False):
        for flow in range(len(s.start) - 1, -1, -1):
            for one in range(s.column[flow], s.column[flow + 1]):
                for other in range(s.column[flow], s.column[flow + 1]):
                    pair = unsigned(s.link[one] * s.width + s.link[other])
                    if one != other and is_counting:
                        s.pair_first[pair] += 1
                    elif one != other:
                        s.pair_first[pair] -= 1
                        s.pair_flows[s.pair_first[pair]] = flow
        if is_counting:
            for pair in range(1, len(s.pair_first)):
                s.pair_first[pair] += s.pair_first[pair - 1]
    for link in range(len(s.links)):
        record = s.links[link]
        for low in range(0, s.width, ROW_STEP):
            pair = link * s.width + low
            if s.pair_first[pair + ROW_STEP] > s.pair_first[pair]:
                record.low, record.high = record.low if record.high else low, low + ROW_STEP


@compiled_with(few_links, incremental, reference)
def run(s: FewLinksState, events: int) -> bool:
    """Run up to so many events. Return True if it has finished, or False if it has paused."""
    cursor = s.cursor[0]
    for _ in range(events):
        while cursor.started < len(s.start) and s.start[s.by_start[cursor.started]] <= cursor.now < np.inf:
            start_flow(s, s.by_start[cursor.started])
            cursor.started += 1
        if cursor.finished == len(s.start) or cursor.now == np.inf:
            return True
        cursor.events += 1
        if cursor.events == EVENTS_BETWEEN_SUMS:
            cursor.events = 0
            for link in range(len(s.load)):
                s.load[link] = 0.0
            for link in range(len(s.links)):
                add_row(s, unsigned(link), s.rate[link])
        settle(s, cursor.unsettled)
        cursor.unsettled = len(s.links)
        next_event(s, s.start[s.by_start[cursor.started]] if cursor.started < len(s.start) else np.inf)
    return False
