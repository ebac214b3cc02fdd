"""All the state of the compiled loop. It is allocated here, so that the loop can pause at any point.

A *link* is a resource. Each running flow has one *owner*, which is its bottleneck link. All flows of one
owner run at the same rate, the owner's *level* (as in water-filling). So they can share one *byte clock*,
which counts the bytes that each has been sent, and one *row*, which sums their usage of every other link. A
*cell* is one entry of a row.
"""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csc_array

from rackfabric.base.arrays import Floats, Ints, expand, offsets
from rackfabric.solver.state_parts import Indices, Records, flow_fields, record

# The fields that a change of level touches on every link downstream, kept small for the cache.
#   load       bytes/s taken by flows that other links own
#   peak       the most that `load` has been since the link was last scanned
#   max_rate   no such flow has run faster since then
#   threshold  the link needs an update once `load` passes this
#   level      the rate of the flows that it owns; with none, its place in the queue
GAUGE = record("load peak max_rate threshold level", "")
#   served, since   the byte clock: each owned flow had been given `served` bytes at time `since`
#   first           where its parts of `crossing` and `heap` begin; `crossed` and `owned` are their lengths
#   row             where its row begins; `width` cells are in use, of `room`
#   unscanned       updates since `load` was last summed afresh
#   updates         how many updates it has had at the instant `updated_at`
LINK = record("capacity served since updated_at", "first crossed owned row width room unscanned updates")
# Summed usage of one link by the flows of one owner, as `high + low`. `place` is its place in the row.
SUM = record("high low", "flows place")
CELL = record("share", "link summed")
CROSSING = record("share", "flow")
# A heap node: a flow keyed by the byte clock reading at which it ends, or a link keyed by its level.
NODE = record("key", "index")
FASTER = record("share level", "flow")
#   stale_until   completions up to this time need no new rates
#   starting      flows that have started at this instant; `started` and `finished` count all
#   queued        the length of `queue`; `cells` counts the cells handed out
#   free          the first free sum
#   work          steps since the last pause
#   shift         a block of `due` holds 2**shift links
CURSOR = record(
    "now until tolerance stale_until",
    "starting started finished queued cells free work shift",
    integer="i8",
)


class State(NamedTuple):
    cursor: Records
    # The problem: usage by columns, and the flows in order of their start.
    column: Indices
    link: Indices
    share: Floats
    start: Floats
    by_start: Indices
    group: Indices
    # For each flow, or group of flows.
    remaining: Floats
    """The size, until the flow has finished."""
    finish: Floats
    owner: Indices
    place: Indices
    """Where in `heap` the flow is."""
    unfinished: Ints
    # For each link.
    gauges: Records
    links: Records
    queue: Records
    lookup: Indices
    """A link's place in the row that was last opened."""
    due: Floats
    """When the next flow that it owns ends."""
    block_due: Floats
    """The least `due` in each block of links; negative if that has to be found again."""
    # For each entry of usage.
    sum_of: Indices
    sums: Records
    """The first are each link's usage by its own flows. Free ones are chained through `place`."""
    cells: Records
    crossing: Records
    heap: Records
    faster: Records
    """Scratch for a scan."""


def initial_state(
    usage: csc_array,
    capacity: Floats,
    size: Floats,
    start: Floats,
    group: Ints,
    until_s: float,
    tolerance: float,
) -> State:
    """Return the state before any flow starts. Every link is used, and has finite capacity above 0."""
    links, flows = usage.shape
    crossed = np.bincount(usage.indices, minlength=links)
    total = usage @ np.ones(flows)
    shift = max(3, links.bit_length() // 2)
    blocks = (links >> shift) + 1

    cursor = np.zeros(1, CURSOR)
    cursor["until"], cursor["tolerance"], cursor["shift"], cursor["free"] = until_s, tolerance, shift, links
    # Two more gauges stand for the owners of flows that have no rate yet, and of finished ones.
    gauges = np.zeros(links + 2, GAUGE)
    gauges["level"] = np.concatenate((capacity / total, [np.inf, 0]))
    records = np.zeros(links, LINK)
    records["capacity"], records["first"] = capacity, offsets(crossed)[:-1]
    return State(
        cursor=cursor,
        **flow_fields(usage, size, start, group),
        gauges=gauges,
        links=records,
        queue=np.empty(links + 1, NODE),
        lookup=np.zeros(links, np.uint32),
        due=np.full(blocks << shift, np.inf),
        block_due=np.full(blocks, np.inf),
        sum_of=np.empty(usage.nnz, np.uint32),
        sums=np.zeros(links + usage.nnz + 1, SUM),
        cells=np.empty(4 * usage.nnz + 2 * spare_cells(links), CELL),
        crossing=np.empty(usage.nnz, CROSSING),
        heap=np.empty(usage.nnz, NODE),
        faster=np.empty(crossed.max(initial=0) + 1, FASTER),
    )


def spare_cells(links: int) -> int:
    """Return the most cells that one step can ask for: a row that doubles its way up to every link."""
    return 4 * links + 64


def with_packed_rows(s: State) -> State:
    """Return `s` with its rows compacted, which frees outgrown cells and leaves room to grow."""
    width = s.links["width"].astype(np.int64)
    owner, place = expand(width)
    cells = np.empty(4 * len(owner) + 2 * spare_cells(len(width)), CELL)
    cells[: len(owner)] = s.cells[s.links["row"][owner] + place]
    s.links["row"], s.links["room"], s.cursor["cells"] = offsets(width)[:-1], width, len(owner)
    return s._replace(cells=cells)


def bytes_left(s: State) -> Floats:
    """Return what each flow has yet to move."""
    left = s.remaining.copy()
    running = np.flatnonzero(s.owner < len(s.links))
    owner, links = s.owner[running], s.links
    clock = links["served"] + s.gauges["level"][:-2] * (s.cursor["now"] - links["since"])
    ends_at = s.heap["key"][links["first"][owner] + s.place[running]]
    left[running] = np.maximum(ends_at - clock[owner], 0)
    return left
