"""The solver for many flows on a few links, as in one rack. It cannot take more flows while it runs.

There every event changes most rates, so it pays to keep the links in order and to use dense rows. That is
three times as fast as `incremental` on workload A of benchmarks/solver.

The links stand in `order`, slowest first. A running flow's *owner* is the first of its links in that order.
All flows of one owner run at one rate, and share a byte clock, as in `incremental.py`.
"""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csc_array

from rackfabric.base import progress
from rackfabric.base.arrays import Floats, offsets
from rackfabric.solver.incremental import Indices, Records, record

MOST_LINKS, MOST_FLOWS_ON_A_LINK, MOST_LINKS_OF_A_FLOW = 512, 512, 8
# Its sums are not compensated, so they are exact enough only if all flows load their links about alike.
MOST_UNEVENNESS = 256.0
EVENTS_PER_CALL = 10_000
ROW_STEP = 8  # Rows start and end at multiples of this, so that vector instructions leave nothing over.
#   started   the flows that have started; `finished` counts those that have ended
#   unsettled the first place in `order` whose rate may be out of date
#   events    since the loads were last summed afresh
CURSOR = record("now", "started finished unsettled events", integer="i8")
#   own       the summed shares of the flows that it owns
#   place     in `order`
#   first     where its part of `owned` begins; `count` is that part's length
#   low, high the links that its flows also cross lie between these
LINK = record("capacity own", "place first count low high")
#   ends_at   the reading of its owner's byte clock at which it ends
OWNED = record("ends_at", "flow")


class FewLinksState(NamedTuple):
    cursor: Records
    # The problem: usage by columns, and the flows in order of their start.
    column: Indices
    link: Indices
    share: Floats
    start: Floats
    by_start: Indices
    # For each flow.
    size: Floats
    finish: Floats
    owner: Indices
    """The number of links, unless the flow is running."""
    place: Indices
    """Where in `owned` the flow is."""
    owned: Records
    # For each link.
    links: Records
    order: Indices
    rate: Floats
    """Of the flows that it owns, or 0."""
    load: Floats
    """Bytes a second that the flows of other owners take."""
    served: Floats
    """The byte clock."""
    next_end: Floats
    """The least `ends_at` of the flows that it owns."""
    wait: Floats
    # For each pair of links: owner * width + other.
    width: int
    summed: Floats
    """How much the owner's flows together use of the other link."""
    pair_first: Indices
    pair_flows: Indices
    """The flows that cross both links, pair after pair."""


def suits(usage: csc_array, capacity: Floats) -> bool:
    if not usage.nnz or len(capacity) > MOST_LINKS or np.diff(usage.indptr).max() > MOST_LINKS_OF_A_FLOW:
        return False
    flows = np.bincount(usage.indices, minlength=len(capacity))
    if (
        not (usage.has_canonical_format and capacity.all() and flows.all())
        or flows.max() > MOST_FLOWS_ON_A_LINK
    ):
        return False
    busy = usage.data / capacity[usage.indices]
    return bool(0 < busy.max() <= MOST_UNEVENNESS * busy.min())


def finish_times(usage: csc_array, capacity: Floats, size: Floats, start: Floats) -> Floats:
    """Return when each flow finishes, for a problem that `suits` this loop."""
    from rackfabric.solver.few_links_loop import index_pairs, run

    state = _initial_state(usage, capacity, size, start)
    index_pairs(state)
    while not run(state, EVENTS_PER_CALL):
        progress.detail("Solving flows", int(state.cursor[0].finished), len(size))
    return state.finish


def _aligned_zeros(length: int) -> Floats:
    """Return an array that starts on a cache line, so that no vector instruction straddles two."""
    spare = np.zeros(length + 8)
    return spare[-spare.ctypes.data // 8 % 8 :][:length]


def _initial_state(usage: csc_array, capacity: Floats, size: Floats, start: Floats) -> FewLinksState:
    links, flows = usage.shape
    width = -(-links // ROW_STEP) * ROW_STEP
    pairs = int(np.square(np.diff(usage.indptr)).sum())
    cursor, records = np.zeros(1, CURSOR), np.zeros(links, LINK)
    order = np.argsort(capacity / (usage @ np.ones(flows)), kind="stable")
    records["capacity"], records["place"] = capacity, np.argsort(order)
    records["first"] = offsets(np.bincount(usage.indices, minlength=links))[:-1]
    return FewLinksState(
        cursor=cursor,
        column=usage.indptr.astype(np.uint32),
        link=usage.indices.astype(np.uint32),
        share=np.require(usage.data, np.float64, ["C", "W"]),
        start=np.array(start, np.float64),
        by_start=np.argsort(start, kind="stable").astype(np.uint32),
        size=np.array(size, np.float64),
        finish=np.full(flows, np.inf),
        owner=np.full(flows, links, np.uint32),
        place=np.zeros(flows, np.uint32),
        owned=np.zeros(usage.nnz, OWNED),
        links=records,
        order=order.astype(np.uint32),
        rate=_aligned_zeros(width),
        load=_aligned_zeros(width),
        served=_aligned_zeros(width),
        next_end=np.full(width, np.inf),
        wait=_aligned_zeros(width),
        width=width,
        summed=_aligned_zeros(links * width),
        pair_first=np.zeros(links * width + 1, np.uint32),
        pair_flows=np.empty(pairs, np.uint32),
    )
