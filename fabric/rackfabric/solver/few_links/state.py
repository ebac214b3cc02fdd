"""All the state of the compiled loop for few links.

The links stand in `order`, slowest first. A running flow's *owner* is the first of its links in that order.
All flows of one owner run at one rate, and share a byte clock, as in `incremental/state.py`.
"""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csc_array

from rackfabric.base.arrays import Floats, Ints, expand, offsets
from rackfabric.solver.state_parts import Indices, Records, flow_fields, record

ROW_STEP = 8  # Rows start and end at multiples of this, so that vector instructions leave nothing over.
#   started   the flows that have started
#   unsettled the first place in `order` whose rate may be out of date
#   events    since the loads were last summed afresh
CURSOR = record("now until", "started unsettled events", integer="i8")
#   own       the summed shares of the flows that it owns
#   place     in `order`
#   first     where its part of `owned` begins; `count` is that part's length
#   low, high the links that its flows also cross lie between these
LINK = record("capacity own", "place first count low high")
#   ends_at   the reading of its owner's byte clock at which it ends
OWNED = record("ends_at", "flow")


class State(NamedTuple):
    cursor: Records
    # The problem: usage by columns, and the flows in order of their start.
    column: Indices
    link: Indices
    share: Floats
    start: Floats
    by_start: Indices
    group: Indices
    unfinished: Ints
    # For each flow.
    remaining: Floats
    """The size, until the flow has finished."""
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


def _aligned_zeros(length: int) -> Floats:
    """Return an array that starts on a cache line, so that no vector instruction straddles two."""
    spare = np.zeros(length + 8)
    return spare[-spare.ctypes.data // 8 % 8 :][:length]


def initial_state(
    usage: csc_array, capacity: Floats, size: Floats, start: Floats, group: Ints, until_s: float
) -> State:
    links, flows = usage.shape
    width = -(-links // ROW_STEP) * ROW_STEP
    lengths = np.diff(usage.indptr)
    flow = expand(lengths)[0]
    entry, nth = expand(lengths[flow])
    one, other = usage.indices[entry], usage.indices[usage.indptr[flow[entry]] + nth]
    apart = one != other
    pair = (one * width + other)[apart].astype(np.min_scalar_type(links * width))  # narrow keys sort faster
    pair_counts = np.bincount(pair, minlength=links * width)
    meets = pair_counts.reshape(links, -1, ROW_STEP).sum(axis=2) > 0

    cursor, records = np.zeros(1, CURSOR), np.zeros(links, LINK)
    cursor["until"] = until_s
    order = np.argsort(capacity / (usage @ np.ones(flows)), kind="stable")
    records["capacity"], records["place"] = capacity, np.argsort(order)
    records["first"] = offsets(np.bincount(usage.indices, minlength=links))[:-1]
    records["low"] = ROW_STEP * meets.argmax(axis=1)
    records["high"] = (width - ROW_STEP * meets[:, ::-1].argmax(axis=1)) * meets.any(axis=1)
    return State(
        cursor=cursor,
        **flow_fields(usage, size, start, group),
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
        pair_first=offsets(pair_counts).astype(np.uint32),
        pair_flows=flow[entry[apart]][np.argsort(pair, kind="stable")].astype(np.uint32),
    )


def bytes_left(s: State) -> Floats:
    """Return what each flow has yet to move."""
    left, running = s.remaining.copy(), np.flatnonzero(s.owner < len(s.links))
    left[running] = np.maximum(s.owned["ends_at"][s.place[running]] - s.served[s.owner[running]], 0)
    return left
