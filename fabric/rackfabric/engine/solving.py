"""The streams that are in the solver, and the record of what they send."""

from dataclasses import dataclass
from functools import cached_property
from math import inf, nextafter
from typing import TYPE_CHECKING

import numpy as np

from rackfabric.base.arrays import Floats, Ints
from rackfabric.engine.contention import Footprint
from rackfabric.engine.events import EventQueue
from rackfabric.engine.peaks import ROUNDING
from rackfabric.engine.planning.load import Load
from rackfabric.engine.streams import Stream
from rackfabric.engine.symmetry import AlikeFlows, alike_flows
from rackfabric.engine.timeline import TrafficRecord

if TYPE_CHECKING:
    from rackfabric.solver.resumable import FlowSet, Solver

SAMPLES = 16  # parts in which the progress of flows is recorded, for plots over time
# With more streams, their progress is not recorded at every event, since that takes a pass over all flows.
FEW_STREAMS = 12


@dataclass(eq=False, slots=True)
class _SolvedStream:
    """A stream's flows, scaled by `weight`. Their progress has been recorded up to `since_s`."""

    flows: "FlowSet"
    footprint: Footprint
    weight: float
    since_s: float
    alike: AlikeFlows | None  # the kinds of its flows
    is_merged: bool  # whether the solver has only one flow of each kind

    def of_each_flow(self, values: Floats) -> Floats:
        return values[self.alike.kind] if self.alike and self.is_merged else values


class SolverStreams:
    """One solver takes all the streams that need it. It works only where an event changes rates."""

    def __init__(
        self, events: EventQueue, tolerance: float, sent: list[TrafficRecord], detailed: bool
    ) -> None:
        self.streams: dict[Stream, _SolvedStream] = {}
        # A crowd has thousands of streams, of which an event concerns few. These three find those few.
        self.whole: dict[Stream, None] = {}
        self.partly_copied: dict[Stream, None] = {}
        self.aggregated: set[Stream] = set()  # Their entries are up to date, until footprints change.
        self._events, self._tolerance, self._sent, self._detailed = events, tolerance, sent, detailed
        self._stream_of: dict[FlowSet, Stream] = {}
        self._changed_s = self._recorded_s = self._record_due_s = 0.0

    @cached_property
    def _solver(self) -> "Solver":
        from rackfabric.solver.resumable import Solver

        return Solver(np.ones(0), self._tolerance)

    def put(self, stream: Stream, weight: float, has_siblings: bool) -> None:
        """Put a stream in the solver, unless it is there already with its present rows and this weight.

        Its *siblings* are the other streams of its job to which it is connected.
        """
        footprint, solver, alike = stream.column.footprint, self._solver, None
        if stream.finish_s is not None and stream.late is None and not has_siblings:
            alike = alike_flows(stream.column)
        if (solved := self.streams.get(stream)) is not None:
            if solved.footprint is footprint and solved.weight == weight and solved.alike is alike:
                if stream.aggregated is not None:
                    self.aggregated.add(stream)
                return
            self.take_out(stream)
        if stream.aggregated is not None and stream.aggregated.footprint is not footprint:
            stream.aggregate()
        if (rows := stream.column.contention.rows) > len(solver.capacity):
            solver.set_capacity(np.ones(2 * rows))  # The columns are in busy time, so each row offers 1.
        if not self.streams:
            solver.run_until(self._events.now_s)
        self._record_change()
        left = np.array([stream.left]) if stream.parts_left is None else stream.parts_left
        is_merged, steps = False, None
        if alike and alike.fits(left):
            usage, starts_s, left, is_merged = alike.matrix, None, left[alike.first], True
        else:
            usage, starts_s = stream.solver_columns()
        if stream.finish_s is not None:
            steps = stream.phase_load.time_steps(stream.efficiency, stream.size, stream.start_s)
        flows = solver.add(usage if weight == 1 else usage * weight, left / weight, starts_s, steps)
        self.streams[stream] = _SolvedStream(flows, footprint, weight, self._events.now_s, alike, is_merged)
        self._stream_of[flows] = stream
        if stream.parts_left is None:
            self.whole[stream] = None
        elif stream.aggregated is not None and len(stream.aggregated.uncopied):
            self.partly_copied[stream] = None

    def full_rows(self, rows: Ints) -> Ints:
        """Return those of some rows that are full now."""
        rows = rows[rows < len(self._solver.capacity)]
        return rows[self._solver.loads(rows) >= 1 - ROUNDING]

    def left_now(self, stream: Stream) -> Floats:
        """Return the bytes that each part of a divided stream has yet to send."""
        solved = self.streams[stream]
        return solved.of_each_flow(self._solver.remaining(solved.flows) * solved.weight)

    def take_out(self, stream: Stream) -> None:
        """Take a stream out before its end, with its progress brought up to now."""
        self._record_change()
        flows = self.streams[stream].flows
        self._record(stream, self._solver.remaining(flows), self._events.now_s)
        self._solver.remove(flows)
        self._forget(stream)

    def _forget(self, stream: Stream) -> None:
        solved = self.streams.pop(stream)
        del self._stream_of[solved.flows]
        self.whole.pop(stream, None)
        self.partly_copied.pop(stream, None)
        self.aggregated.discard(stream)
        if stream.finish_s is not None:
            stream.finish_s = np.minimum(stream.finish_s, solved.of_each_flow(solved.flows.finish_s))

    def run_until(self, until_s: float) -> list[Stream]:
        """Let the solver run until a time. If streams end sooner, move the clock there and return them."""
        sample_s = self._next_sample_s()
        while not (ended := self._solver.run_until(min(until_s, sample_s))):
            if sample_s >= until_s:
                return []
            # Without progress, the flows either wait for a late rank or are stalled until a repair.
            is_waiting = any(stream.late and stream.late.last_ready_s >= sample_s for stream in self.streams)
            sample_s = self._next_sample_s() if self._record_all(sample_s) or is_waiting else inf
        self._events.now_s = max(self._events.now_s, self._solver.now_s)
        streams = [self._stream_of[flows] for flows in ended]
        for flows, stream in zip(ended, streams, strict=True):
            self._record(stream, np.zeros(len(flows.size)), self._events.now_s)
            self._forget(stream)
        self._record_change()
        return streams

    def _shortest_s(self) -> float:
        """Return the least time that one of the transfers would take alone."""
        loads = ((stream, stream.load) for stream in self.streams)
        return min(
            (s.size * load.paced_s(s.efficiency) for s, load in loads if isinstance(load, Load)), default=0.0
        )

    def _next_sample_s(self) -> float:
        """Return when to record the progress next for plots. The steps lengthen while nothing changes."""
        if not self._detailed or len(self.streams) > FEW_STREAMS:
            return inf
        step_s = max(self._shortest_s(), self._recorded_s - self._changed_s) / SAMPLES
        return max(self._recorded_s + step_s, nextafter(self._recorded_s, inf)) if step_s else inf

    def _record_change(self) -> None:
        """Record all streams' progress, since a start or an end is about to change their rates."""
        now_s = self._events.now_s
        if now_s > self._changed_s:
            self._changed_s = now_s
            if len(self.streams) <= FEW_STREAMS or now_s >= self._record_due_s:
                self._record_all(now_s)
                self._record_due_s = now_s + self._shortest_s()

    def _record_all(self, now_s: float) -> bool:
        """Record all streams' progress, and tell whether there was any."""
        self._recorded_s, remaining = now_s, self._solver.remaining
        moved = [
            self._record(stream, remaining(solved.flows), now_s) for stream, solved in self.streams.items()
        ]
        return any(moved)

    def _record(self, stream: Stream, remaining: Floats, now_s: float) -> bool:
        solved = self.streams[stream]
        left = solved.of_each_flow(remaining * solved.weight)
        sent: Floats | float
        if stream.parts_left is None:
            sent, stream.left = stream.left - float(left[0]), float(left[0])
        else:
            sent, stream.parts_left = stream.parts_left - left, left
        has_moved, load = bool(np.any(sent)), stream.aggregated or stream.load
        if isinstance(load, Load) and (has_moved or now_s > solved.since_s):
            self._sent.append(TrafficRecord(solved.since_s, now_s, load, sent, stream.column))
        solved.since_s = now_s
        return has_moved
