"""Priority queues: which link to update next, which of a link's flows ends first, and on which link."""

import numpy as np

from rackfabric.base.arrays import Floats
from rackfabric.base.compiled import inlined
from rackfabric.solver.incremental.state import State
from rackfabric.solver.state_parts import Indices, Records, unsigned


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
def schedule(s: State, link: int) -> None:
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
