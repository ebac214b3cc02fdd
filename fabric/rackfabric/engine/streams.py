"""Work under way: a phase of a transfer, or some kernels, and how much of it is left."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from math import inf
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from rackfabric.base.approximations import Approximation
from rackfabric.base.arrays import Floats, Ints, PatchedArray
from rackfabric.engine.aggregation import AggregatedLoad
from rackfabric.engine.contention import Column, Footprint
from rackfabric.engine.in_step import entries_in_step
from rackfabric.engine.planning.classes import FlowClasses, aggregated_s, flow_starts_s, splits_at_leaves
from rackfabric.engine.planning.load import Load, Usage
from rackfabric.engine.planning.plan import Motion
from rackfabric.engine.planning.routes import Relays
from rackfabric.engine.timeline import TrafficRecord
from rackfabric.jobs.tasks import PlacedJob
from rackfabric.library.timing import Efficiency, Mode

if TYPE_CHECKING:
    from scipy.sparse import csc_array

DONE_SHARE = 1e-12  # of its size: what rounding may leave of a stream that has ended


class LateRanks(NamedTuple):
    """Each GPU is ready `late_s[gpu]` after the time `from_s`."""

    late_s: PatchedArray
    from_s: float

    @property
    def last_ready_s(self) -> float:
        return self.from_s + float(self.late_s.values.max(initial=0))


@dataclass(eq=False, slots=True)
class Stream:
    """`size` and `left` are in the units of the load: bytes of a collective's size, or 1 for all kernels.

    A stream starts out whole. Once it is *divided*, into its flows or into aggregated columns, `parts_left`
    holds the bytes of each part in place of `left`.
    """

    load: Usage
    efficiency: Efficiency
    job: PlacedJob
    size: float
    left: float
    when_done: Callable[["Stream"], None]
    motion: Motion = "in-step"
    relays: Relays | None = None
    late: LateRanks | None = None
    most_rate: float = inf
    mode: Mode | None = None  # in which a phase was planned; None for kernels, and for work without end
    start_s: float = 0.0  # of a phase, once its latency has passed
    stalled_s: float = 0.0  # how long a dead part has held it up
    parts_left: Floats | None = None
    aggregated: AggregatedLoad | None = None
    finish_s: Floats | None = None  # of each flow, once it is divided into them
    approximation: Approximation | None = None
    column: Column = field(init=False)
    # Its column's, once it runs beside another stream. They are copied here because every event reads them.
    footprint: Footprint = field(init=False)
    mask: int = 0

    @property
    def phase_load(self) -> Load:
        assert isinstance(self.load, Load), "kernels have no flows"
        return self.load

    @property
    def is_done(self) -> bool:
        return self.left <= DONE_SHARE * self.size if self.parts_left is None else not self.parts_left.any()

    def records_as_planned(self, now_s: float, tolerance: float, samples: int) -> list[TrafficRecord]:
        """Return what a fair stream has sent while it ran as planned, without the solver.

        That is one record of the whole or, with `samples`, so many records of each flow's bytes.
        """
        load, sent = self.phase_load, self.size - self.left
        elapsed_s = sent * load.fair_s(self.efficiency, tolerance)
        if not (samples and sent):
            return [TrafficRecord(now_s - elapsed_s, now_s, load, sent, self.column)] if sent else []
        times_s = np.linspace(0, elapsed_s, samples + 1)
        lefts = load.fair_progress(self.efficiency, tolerance, times_s / self.size)
        spans = zip(pairwise((now_s - elapsed_s + times_s).tolist()), pairwise(lefts), strict=True)
        return [
            TrafficRecord(*span_s, load, (before - after) * self.size, self.column)
            for span_s, (before, after) in spans
        ]

    def divide_into_flows(self, now_s: float, tolerance: float) -> list[TrafficRecord]:
        """Divide the stream into its flows. Return the record of what it has sent as planned, if fair."""
        load, self.approximation = self.phase_load, None
        self.parts_left, self.finish_s = load.pairs.amount * self.left, np.full(load.pairs.count, inf)
        if self.motion != "fair" or self.left == self.size:
            return []
        [sent] = self.records_as_planned(now_s, tolerance, samples=1)
        whole = load.pairs.amount * self.size
        self.parts_left = np.where(sent.size_bytes < whole * (1 - DONE_SHARE), whole - sent.size_bytes, 0.0)
        if (has_ended := self.parts_left == 0).any():
            planned_s = _planned_ends_s(load, self.efficiency, tolerance, sent.start_s, self.size)
            self.finish_s[has_ended] = planned_s[has_ended]
        return [sent]

    def aggregate(self) -> None:
        """Divide the stream into aggregated columns, or rebuild those for its column's new footprint."""
        before, footprint = self.aggregated, self.column.footprint
        late_s = None if self.late is None else self.late.late_s
        load, is_paced = self.phase_load, self.column.contention.sharing == "paced"
        classes = partial(FlowClasses.of, load, late_s, is_paced, splits_at_leaves(load))
        if before is not None and before.classes.zones is not None:  # New routes would give it other zones.
            aggregated = AggregatedLoad(self.column, classes(before.classes.zones))
        else:
            if footprint.aggregated is None or late_s is not None:
                footprint.aggregated = AggregatedLoad(self.column, classes())
            aggregated = footprint.aggregated
        self.aggregated = aggregated
        if before is not None and self.parts_left is not None:
            self.parts_left = aggregated.carried_over(before, self.parts_left)
        elif self.motion == "aggregated" and self.left < self.size:  # It has followed its plan until now.
            elapsed_s = (1 - self.left / self.size) * aggregated_s(self.phase_load, self.efficiency)
            self.parts_left = aggregated.left_after(self.efficiency, elapsed_s) * self.size
        else:
            self.parts_left = aggregated.sizes * self.left
        self.approximation = "aggregated-flows"

    def copy_all_but(self, rows: Ints) -> None:
        """Give the aggregated columns a copy for each link between switches, except these `rows`."""
        before = self.aggregated
        assert before is not None and self.parts_left is not None
        self.aggregated = AggregatedLoad(self.column, before.classes, rows)
        self.parts_left = self.aggregated.carried_over(before, self.parts_left)

    def solver_columns(self) -> tuple["csc_array[np.float64]", Floats | None]:
        """Return its columns on the solver's rows, and their starts. A stalled column starts at inf."""
        from scipy.sparse import csc_array

        column = self.column
        if self.aggregated is not None:
            return self.aggregated.matrix, self.aggregated.late_s + (self.late.from_s if self.late else 0.0)
        if self.parts_left is None:
            rows, busy_s = entries_in_step(column)
            first, starts_s = np.array([0, len(rows)]), None
        else:
            flows = column.contention.flow_busy_s(column)
            rows, busy_s, first = column.footprint.rows[flows.indices], flows.data, flows.indptr
            starts_s = self.starts_s()
        if (is_dead := np.isinf(busy_s)).any():
            starts_s = np.zeros(len(first) - 1) if starts_s is None else starts_s
            starts_s[first.searchsorted(np.flatnonzero(is_dead), side="right") - 1] = inf
            if self.parts_left is not None:
                starts_s[self.parts_left == 0] = 0.0
            busy_s = np.where(is_dead, 1.0, busy_s)
        return csc_array((busy_s, rows, first), shape=(column.contention.rows, len(first) - 1)), starts_s

    def continue_in_step(self, left: float) -> None:
        self.motion, self.left = "in-step", left
        self.parts_left = self.aggregated = self.finish_s = None

    def starts_s(self) -> Floats | None:
        """Return when each flow may start, or None if all may start at once."""
        if self.late is None:
            return None
        return self.late.from_s + flow_starts_s(self.phase_load.pairs, self.late.late_s)

    def flow_ends_s(self, start_s: float, tolerance: float) -> Callable[[], Floats] | None:
        """Return a function that gives each flow's end, for a stream that has ended."""
        if self.finish_s is not None:
            return self.finish_s.view
        if self.motion == "fair" and self.aggregated is None:
            return partial(_planned_ends_s, self.phase_load, self.efficiency, tolerance, start_s, self.size)
        return None


def _planned_ends_s(
    load: Load, efficiency: Efficiency, tolerance: float, start_s: float, size: float
) -> Floats:
    return start_s + load.fair_finish_s(efficiency, tolerance) * size
