"""The general compiled solver. At each event it corrects only the rates that the event disturbs.

This file holds its state, which Python allocates and grows, so that the loop can pause at any point.

A *link* is a resource. Each running flow has one *owner*, which is its bottleneck link. All flows of one
owner run at the same rate, the owner's *level* (as in water-filling). So they can share one *byte clock*,
which counts the bytes that each has been sent, and one *row*, which sums their usage of every other link. A
*cell* is one entry of a row.

A group of flows may have *time steps*. A flow of it that has ended is *held*: it keeps its share until the
step is over, so that all the flows of one step cost one update of the rates.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csc_array

from rackfabric.base import progress
from rackfabric.base.arrays import Floats, Ints, distinct, expand, offsets, sum_by
from rackfabric.base.errors import InputError

# About 0.05 s. Python sees Ctrl-C, and progress is reported, only between calls of compiled code.
WORK_PER_CALL = 5_000_000
# Indices are 32 bits wide, and the largest array has up to 12 elements for each entry of `usage`.
MOST_ENTRIES = 300_000_000
# The share of its size that a held flow is said to have left, so that a new loop holds it again.
HELD_SHARE = 1e-10

Records = NDArray[Any]
# Unsigned, so that numba leaves out its test for a negative index.
Indices = NDArray[np.uint32]
unsigned = cast(Callable[[Any], int], np.uint32)
signed = cast(Callable[[Any], int], np.int64)


def record(floats: str, integers: str, integer: str = "u4") -> np.dtype[Any]:
    fields = [(name, "f8") for name in floats.split()] + [(name, integer) for name in integers.split()]
    return np.dtype((np.record, np.dtype(fields, align=True)))


# The fields that a change of level touches on every link downstream, kept small for the cache.
#   load       bytes/s taken by flows that other links own
#   peak       the most that `load` has been since the link was last scanned
#   max_rate   no such flow has run faster since then
#   threshold  the link needs an update once `load` passes this
#   level      the rate of the flows that it owns; with none, its place in the queue
GAUGE = record("load peak max_rate threshold level", "")
#   served, since   the byte clock: each owned flow had been given `served` bytes at time `since`
#   first           where its parts of `crossing` and `heap` begin; `crossed` and `owned` are their lengths,
#                   and `space` is how long they may grow
#   row             where its row begins; `width` cells are in use, of `room`
#   unscanned       updates since `load` was last summed afresh
#   updates         how many updates it has had at the instant `updated_at`
LINK = record(
    "capacity served since updated_at", "first space crossed owned row width room unscanned updates"
)
# Summed usage of one link by the flows of one owner, as `high + low`. `place` is its place in the row.
SUM = record("high low", "flows place")
CELL = record("share", "link summed")
CROSSING = record("share", "flow")
# A heap node: a flow keyed by the byte clock reading at which it ends, or a link keyed by its level.
NODE = record("key", "index")
FASTER = record("share level", "flow")
HELD = record("until", "flow")
STEPS = record("origin length", "")  # of a group; the length is 0 if it has none
#   epoch         when flows were last added; the tolerance is a fraction of the time since
#   stale_until   completions up to this time need no new rates
#   release_at    when the first held flow leaves its links; `held` counts them
#   settles       whether the rates are brought up to date even at `until`
#   starting      flows that have started at this instant; `finished` counts all that have ended
#   started       how many flows of `by_start` have started
#   queued        the length of `queue`; `cells` counts the cells handed out
#   free          the first free sum
#   work          steps since the last pause
#   shift         a block of `due` holds 2**shift links
CURSOR = record(
    "now until tolerance epoch stale_until release_at",
    "starting started finished queued cells free work shift held settles",
    integer="i8",
)


class IncrementalState(NamedTuple):
    cursor: Records
    # The problem: usage by columns, and the flows that have yet to start, earliest first.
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
    steps: Records
    held: Records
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


def check_size(flows: int, entries: int) -> None:
    if max(flows, entries) > MOST_ENTRIES:
        raise InputError(
            f"usage has {flows:,} flows and {entries:,} entries; the solver takes {MOST_ENTRIES:,} of "
            "each. Sum flows that move in step into one column."
        )


class IncrementalLoop:
    """Flows on a clock that starts at 0. They may cross only links whose capacity is finite and above 0."""

    def __init__(self, capacity: Floats, tolerance: float) -> None:
        self.flows = self.entries = 0
        self._crossings = 0  # how much of `crossing` and `heap` has been handed out to links
        self._state = _empty_state(capacity, tolerance)
        # The most cells that one step can ask for: a row that doubles its way up to every link.
        self._spare_cells = 4 * len(capacity) + 64

    @property
    def now(self) -> float:
        return float(self._state.cursor["now"][0])

    @property
    def finish(self) -> Floats:
        return self._state.finish[: self.flows]

    @property
    def unfinished(self) -> Ints:
        """The flows of each group that have yet to finish."""
        return self._state.unfinished

    def append(self, usage: csc_array, size: Floats, start: Floats, group: Ints) -> None:
        """Add flows after the existing ones. `group` numbers the set that each belongs to."""
        flows = slice(self.flows, self.flows + len(size))
        entries = slice(self.entries, self.entries + usage.nnz)
        self.flows, self.entries, s = flows.stop, entries.stop, self._state
        check_size(self.flows, self.entries)
        for_flows = ("start", "group", "remaining", "finish", "owner", "place", "held")
        s = s._replace(
            **{name: _grown(getattr(s, name), self.flows) for name in for_flows},
            **{name: _grown(getattr(s, name), self.entries) for name in ("link", "share", "sum_of")},
            column=_grown(s.column, self.flows + 1),
            sums=_grown(s.sums, len(s.links) + self.entries + 1),
            unfinished=_grown(s.unfinished, int(group.max(initial=0)) + 1),
            steps=_grown(s.steps, int(group.max(initial=0)) + 1),
        )
        s.column[flows.start : flows.stop + 1] = entries.start + usage.indptr
        s.link[entries], s.share[entries] = usage.indices, usage.data
        s.start[flows], s.group[flows], s.remaining[flows] = start, group, size
        s.finish[flows], s.owner[flows] = np.inf, len(s.links)
        counts = np.bincount(group)
        s.unfinished[: len(counts)] += counts

        earlier = s.by_start[s.cursor["started"][0] :]
        waiting = np.concatenate((earlier, np.arange(flows.start, flows.stop, dtype=np.uint32)))
        s.cursor["started"], s.cursor["epoch"] = 0, s.cursor["now"]
        self._state = s._replace(by_start=waiting[np.argsort(s.start[waiting], kind="stable")])
        if len(earlier):  # Their links must still have space for them when they start.
            flow, nth = expand((s.column[waiting + 1] - s.column[waiting]).astype(np.int64))
            joining = s.column[waiting[flow]] + nth
            self._make_space(s.link[joining].astype(np.int64), s.share[joining])
        else:
            self._make_space(usage.indices, usage.data)

    def set_steps(self, group: int, origin: float, length: float) -> None:
        self._state.steps[group] = origin, length

    def _make_space(self, link: Ints, share: Floats) -> None:
        """Give each link space for the entries that will join it, by moving its lists to the free end."""
        s = self._state
        links, place = distinct(link)
        crossed = s.links["crossed"][links].astype(np.int64)
        # An idle link's level only orders the queue of updates, and a good guess saves many of them.
        guess = s.links["capacity"][links] / sum_by(place, share, len(links))
        is_idle = s.links["owned"][links] == 0
        guess = np.where(crossed > 0, np.minimum(guess, s.gauges["level"][links]), guess)
        s.gauges["level"][links[is_idle]] = guess[is_idle]

        needed = crossed + np.bincount(place, minlength=len(links))
        is_full = needed > s.links["space"][links]
        if not is_full.any():
            return
        links, crossed, space = links[is_full], crossed[is_full], (needed + crossed)[is_full]
        first = self._crossings + offsets(space)
        self._crossings = int(first[-1])
        self._state = s = s._replace(
            crossing=_grown(s.crossing, self._crossings),
            heap=_grown(s.heap, self._crossings),
            faster=_grown(s.faster, int(space.max()) + 1),
        )
        moved, nth = expand(crossed)
        source, target = s.links["first"][links][moved] + nth, first[moved] + nth
        for records in map(_as_bytes, (s.crossing, s.heap)):
            records[target] = records[source]
        s.links["first"][links], s.links["space"][links] = first[:-1], space

    def drop(self, flows: slice) -> None:
        """Take some flows off their links, without finishing them."""
        from rackfabric.solver.incremental_loop import drop_flows

        s = self._state
        drop_flows(s, flows.start, flows.stop)
        waiting = s.by_start[s.cursor["started"][0] :]
        s.cursor["started"] = 0
        self._state = s._replace(by_start=waiting[(waiting < flows.start) | (waiting >= flows.stop)])

    def loads(self, links: Ints) -> Floats:
        """Return the bytes a second that some links carry now."""
        self.run_until(self.now, settles=True)
        gauges, own = self._state.gauges, self._state.sums
        loads: Floats = gauges["load"][links] + own["high"][links] * gauges["level"][links]
        return loads

    def run_until(self, until: float, settles: bool = False) -> None:
        """Run until `until`, or until a group has finished."""
        from rackfabric.solver.incremental_loop import run

        cursor = self._state.cursor
        cursor["until"], cursor["settles"] = until, settles
        while True:
            if cursor["cells"][0] > len(self._state.cells) - self._spare_cells:
                self._pack_rows()
            if run(self._state, WORK_PER_CALL, len(self._state.cells) - self._spare_cells):
                return
            progress.detail("Solving flows", int(cursor["finished"][0]), self.flows)

    def _pack_rows(self) -> None:
        """Compact the rows, which frees outgrown cells and leaves room to grow."""
        s = self._state
        width = s.links["width"].astype(np.int64)
        owner, place = expand(width)
        cells = np.empty(4 * max(len(owner), self.entries) + 2 * self._spare_cells, CELL)
        _as_bytes(cells)[: len(owner)] = _as_bytes(s.cells)[s.links["row"][owner] + place]
        s.links["row"], s.links["room"], s.cursor["cells"] = offsets(width)[:-1], width, len(owner)
        self._state = s._replace(cells=cells)

    def remaining(self, flows: slice) -> Floats:
        """Return what each of some flows has yet to send."""
        s = self._state
        left = s.remaining[flows].copy()
        running = np.flatnonzero(s.owner[flows] < len(s.links))
        owner, links = s.owner[flows][running], s.links
        served = links["served"][owner] + s.gauges["level"][owner] * (self.now - links["since"][owner])
        ends_at = s.heap["key"][links["first"][owner] + s.place[flows][running]]
        left[running] = np.where(
            ends_at < np.inf, np.maximum(ends_at - served, 0), HELD_SHARE * left[running]
        )
        return left


def _empty_state(capacity: Floats, tolerance: float) -> IncrementalState:
    links = len(capacity)
    shift = max(3, links.bit_length() // 2)
    blocks = (links >> shift) + 1
    cursor = np.zeros(1, CURSOR)
    cursor["tolerance"], cursor["shift"], cursor["free"] = tolerance, shift, links
    cursor["release_at"] = np.inf
    # Two more gauges stand for the owners of flows that have no rate yet, and of finished flows.
    gauges = np.zeros(links + 2, GAUGE)
    gauges["level"][links] = np.inf
    records = np.zeros(links, LINK)
    records["capacity"] = capacity
    no_indices, no_floats = np.zeros(0, np.uint32), np.zeros(0)
    return IncrementalState(
        cursor=cursor,
        column=no_indices,
        link=no_indices,
        share=no_floats,
        start=no_floats,
        by_start=no_indices,
        group=no_indices,
        remaining=no_floats,
        finish=no_floats,
        owner=no_indices,
        place=no_indices,
        unfinished=np.zeros(0, np.int64),
        steps=np.zeros(0, STEPS),
        held=np.zeros(0, HELD),
        gauges=gauges,
        links=records,
        queue=np.empty(links + 1, NODE),
        lookup=np.zeros(links, np.uint32),
        due=np.full(blocks << shift, np.inf),
        block_due=np.full(blocks, np.inf),
        sum_of=no_indices,
        sums=np.zeros(0, SUM),
        cells=np.empty(0, CELL),
        crossing=np.empty(0, CROSSING),
        heap=np.empty(0, NODE),
        faster=np.empty(1, FASTER),
    )


def _grown(array: NDArray[Any], length: int) -> Any:
    """Return the array, or a copy padded with zeros if it is shorter than `length`. A copy doubles it."""
    if length <= len(array):
        return array
    grown = np.zeros(max(length, 2 * len(array)), array.dtype)
    _as_bytes(grown)[: len(array)] = _as_bytes(array)
    return grown


def _as_bytes(array: NDArray[Any]) -> NDArray[np.void]:
    """Return a view without fields, since NumPy copies records slowly, field by field."""
    return array.view(np.dtype((np.void, array.itemsize)))
