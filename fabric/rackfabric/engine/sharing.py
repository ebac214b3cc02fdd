"""The streams that run under one set of faults, and how they share the resources.

Streams are *connected* if they are of one job and have a resource in common, or if they have one in common
that the running streams could fill. How a stream is simulated depends only on the streams that it is
connected to, directly or through others:

- Alone, it runs as it was planned.
- If all of them move in step, their rates are steady until one ends, and are cached.
- Otherwise they go to the one solver, which keeps its state from event to event.
"""

from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from math import inf, nextafter
from operator import attrgetter
from typing import TYPE_CHECKING

import numpy as np

from rackfabric.base.approximations import THRESHOLDS
from rackfabric.base.arrays import Floats
from rackfabric.engine.aggregation import AggregatedLoad
from rackfabric.engine.contention import Column, Contention, Footprint, Motion, entries_in_step
from rackfabric.engine.events import EventQueue
from rackfabric.engine.planning.load import Load, Usage
from rackfabric.engine.planning.planner import Planner
from rackfabric.engine.streams import DONE, Stream
from rackfabric.engine.timeline import Sent

if TYPE_CHECKING:
    from scipy.sparse import csc_array

    from rackfabric.solver.resumable import FlowSet, Solver

_FEW_PEERS = 2  # of a rank. Such traffic has no more flows than links, so it is never aggregated.
_SAMPLES = 16  # parts in which the progress of flows is recorded, for plots over time
_FEW_STREAMS = 12  # Of more, progress is recorded only now and then, since each record takes all their flows.
_column_number = attrgetter("column.number")


@dataclass(eq=False, slots=True)
class _SteadyGroup:
    """Connected streams whose rates hold from `since_s` until the first of them ends, `lasts_s` later."""

    streams: list[Stream]
    rates: list[float]
    since_s: float
    lasts_s: float


@dataclass(eq=False, slots=True)
class _InSolver:
    """A stream in the solver, whose columns are scaled by `weight`. Its progress is recorded to `since_s`."""

    flows: "FlowSet"
    footprint: Footprint
    weight: float
    since_s: float


class Sharing:
    """Runs streams. Call `settle` after the changes of one instant, and `run_solver` to let time pass."""

    def __init__(
        self, events: EventQueue, planner: Planner, contention: Contention, sent: list[Sent], detailed: bool
    ) -> None:
        self.running: dict[Stream, _SteadyGroup | _InSolver | None] = {}
        self.changes = 0  # how often streams have been added, been removed or ended
        self._events, self._planner, self._contention = events, planner, contention
        self._sent, self._detailed = sent, detailed
        self._changed: list[Stream] = []  # those that may now be connected to other streams than before
        self._solver: Solver | None = None
        self._solving: dict[FlowSet, Stream] = {}
        self._aggregated: dict[Column, AggregatedLoad] = {}
        self._solver_changed_s = self._recorded_s = self._record_due_s = 0.0

    def add(self, stream: Stream) -> None:
        stream.column = self._contention.column(
            stream.load, stream.efficiency, stream.job, stream.motion, stream.most_rate
        )
        self.running[stream] = None
        self._changed.append(stream)
        self.changes += 1

    def remove(self, stream: Stream) -> None:
        """Take a stream out, with its progress brought up to now."""
        self._pause(stream)
        if stream.motion is Motion.FAIR and stream.parts_left is None and stream.left < stream.size:
            self._divide_into_flows(stream)
        del self.running[stream]
        self.changes += 1

    def settle(self) -> None:
        """Find how the streams go on that have started, or whose neighbours have started or ended."""
        changed, running = self._changed, self.running
        if not changed:
            return
        if len(running) == 1:
            self._run_together(list(running))
        else:
            columns = [stream.column for stream in running]
            self._contention.update(columns)
            contended, others = self._contention.contended(columns), list(running)
            settled: set[Stream] = set()
            for stream in changed:  # The list grows while it is walked.
                if stream in running and stream not in settled:
                    group, others = _connected(stream, others, contended)
                    settled.update(group)
                    self._run_together(group)
        changed.clear()

    def _run_together(self, group: list[Stream]) -> None:
        needs_solver = False
        for stream in group:
            if isinstance(self.running[stream], _SteadyGroup):
                self._pause(stream)
            needs_solver |= stream.motion is not Motion.IN_STEP
        if len(group) > 1:
            for stream in group:
                if stream.motion is not Motion.FAIR and stream.parts_left is None:
                    stream.approximation = "weighted-flow"
        if needs_solver and self._divide(group):
            self._solve(group)
            return
        group.sort(key=_column_number)
        rates, lasts_s = self._contention.rates([stream.column for stream in group]), inf
        steady = _SteadyGroup(group, rates, self._events.now_s, lasts_s)
        for stream, rate in zip(group, rates, strict=True):
            if self.running[stream] is not None:
                self._pause(stream)
            self.running[stream] = steady
            if stream.left <= DONE * stream.size:
                lasts_s = 0.0
            elif rate:
                lasts_s = min(lasts_s, stream.left / rate)
        steady.lasts_s = lasts_s
        self._events.at(steady.since_s + lasts_s, partial(self._end_steady, steady))

    def _pause(self, stream: Stream) -> None:
        """Bring a stream's progress up to now, and take it out of its group or of the solver."""
        where = self.running[stream]
        if isinstance(where, _SteadyGroup):
            self._advance(where)
            self._changed += where.streams
        elif where is not None:
            assert self._solver is not None
            self._record_solver_change()
            self._record_progress(stream, where, self._solver.remaining(where.flows))
            self._solver.remove(where.flows)
            self._leave_solver(stream, where)

    # Streams at steady rates.

    def _advance(self, steady: _SteadyGroup) -> None:
        now_s, since_s = self._events.now_s, steady.since_s
        # At the group's own end the exact duration counts: late in a run the clock is too coarse for it.
        elapsed_s = steady.lasts_s if now_s >= since_s + steady.lasts_s else now_s - since_s
        sent_by_load: dict[Usage, float] = {}
        for stream, rate in zip(steady.streams, steady.rates, strict=True):
            self.running[stream] = None
            sent = min(rate * elapsed_s, stream.left)
            stream.left -= sent
            if stream.motion is not Motion.FAIR:  # A fair stream is recorded when it ends or is divided.
                sent_by_load[stream.load] = sent_by_load.get(stream.load, 0.0) + sent
        for load, sent in sent_by_load.items() if elapsed_s else ():
            if isinstance(load, Load):
                self._sent.append(Sent(since_s, now_s, load, sent, self._contention.capacity))

    def _end_steady(self, steady: _SteadyGroup) -> None:
        if self.running.get(steady.streams[0]) is not steady:
            return
        self._advance(steady)
        self.changes += 1
        ended = []
        for stream in steady.streams:
            if stream.left > DONE * stream.size:
                self._changed.append(stream)
                continue
            del self.running[stream]
            ended.append(stream)
            if stream.motion is Motion.FAIR:
                self._record_planned(stream, self._detailed and len(self.running) < _FEW_STREAMS)
        for stream in ended:
            stream.when_done(stream)

    def _record_planned(self, stream: Stream, by_flow: bool) -> None:
        """Record what a fair stream has sent while it ran alone."""
        load, tolerance, now_s = stream.phase_load, self._planner.tolerance, self._events.now_s
        sent, capacity = stream.size - stream.left, self._contention.capacity
        elapsed_s = sent * load.fair_s(stream.efficiency, tolerance)
        if by_flow and load.fair_finish_s(stream.efficiency, tolerance).min() * stream.size < elapsed_s * (
            1 - 1e-9
        ):
            times_s = np.linspace(0, elapsed_s, _SAMPLES + 1)
            lefts = load.fair_progress(stream.efficiency, tolerance, times_s / stream.size)
            spans_s = pairwise((now_s - elapsed_s + times_s).tolist())
            for (from_s, to_s), (before, after) in zip(spans_s, pairwise(lefts), strict=True):
                self._sent.append(Sent(from_s, to_s, load, (before - after) * stream.size, capacity))
        elif sent:
            self._sent.append(Sent(now_s - elapsed_s, now_s, load, sent, capacity))

    # Dividing streams.

    def _divide(self, group: list[Stream]) -> bool:
        """Divide the streams of a group that cannot go on whole. Tell whether it then has any divided."""
        has_rivals = len({stream.job for stream in group if isinstance(stream.load, Load)}) > 1
        is_as_planned = (
            len(group) == 1 and self._contention.capacity is group[0].load.router.resources.capacity
        )
        is_crowded, has_divided = None, False
        for stream in group:
            is_whole, is_late = stream.parts_left is None, stream.late is not None
            if is_whole and stream.motion is Motion.FAIR and (is_late or not is_as_planned):
                if is_crowded is None:
                    is_crowded = has_rivals and self._is_crowded(group)
                self._divide_stream(stream, aggregates=is_crowded)
            elif is_whole and stream.motion is Motion.DIVISIBLE and (is_late or has_rivals):
                self._divide_stream(stream, aggregates=True)
            has_divided |= stream.parts_left is not None
        return has_divided

    def _is_crowded(self, group: list[Stream]) -> bool:
        """Tell whether a group's fair streams have more flows than `auto` sharing simulates singly."""
        if self._planner.sharing != "auto":
            return False
        phases = (stream.phase_load.phase for stream in group if stream.motion is Motion.FAIR)
        flows = entries = 0.0
        for phase in phases:
            flows, entries = flows + phase.flows, entries + self._planner.fair_entries(phase)
            if flows > THRESHOLDS.contending_flows or entries > THRESHOLDS.contending_entries:
                return True
        return False

    def _divide_stream(self, stream: Stream, aggregates: bool) -> None:
        if not aggregates or stream.load.peers <= _FEW_PEERS:
            self._divide_into_flows(stream)
            return
        if stream.motion is Motion.FAIR:
            self._record_planned(stream, by_flow=False)
        self._aggregate(stream)

    def _divide_into_flows(self, stream: Stream) -> None:
        load, now_s = stream.phase_load, self._events.now_s
        stream.divide_into_flows(now_s, self._planner.tolerance)
        stream.approximation = None
        if stream.motion is Motion.FAIR and stream.left < stream.size:
            assert stream.parts_left is not None
            elapsed_s = (stream.size - stream.left) * load.fair_s(stream.efficiency, self._planner.tolerance)
            sent = load.pairs.amount * stream.size - stream.parts_left
            self._sent.append(Sent(now_s - elapsed_s, now_s, load, sent, self._contention.capacity))

    def _aggregate(self, stream: Stream) -> None:
        column = stream.column
        self._contention.update([column])
        if stream.late is not None:
            stream.aggregate(AggregatedLoad(self._contention, column, stream.late.late_s))
            return
        if column not in self._aggregated or self._aggregated[column].footprint is not column.footprint:
            self._aggregated[column] = AggregatedLoad(self._contention, column, None)
        stream.aggregate(self._aggregated[column])

    # Streams in the solver.

    def _solve(self, group: list[Stream]) -> None:
        """Put a group's streams in the solver, unless they are there with the right rows and weights."""
        if len(group) == 1:
            self._contention.update([group[0].column])
        whole = [stream.column for stream in group if stream.parts_left is None]
        weights = self._contention.weights(whole, [stream.column for stream in group]) if whole else {}
        for stream in group:
            column, where = stream.column, self.running[stream]
            weight = column.job_weight * (weights[column] if stream.parts_left is None else 1.0)
            if not (
                isinstance(where, _InSolver)
                and where.footprint is column.footprint
                and where.weight == weight
            ):
                self._pause(stream)
                self._enter_solver(stream, weight)

    def _enter_solver(self, stream: Stream, weight: float) -> None:
        from rackfabric.solver.resumable import Solver

        now_s, (usage, starts_s) = self._events.now_s, self._columns_of(stream)
        if self._solver is None:
            self._solver = Solver(np.ones(self._contention.rows), self._planner.tolerance, now_s)
        elif self._contention.rows > len(self._solver.capacity):
            self._solver.set_capacity(np.ones(2 * self._contention.rows))
        if not self._solving:
            self._solver.run_until(now_s)
        self._record_solver_change()
        left = np.array([stream.left]) if stream.parts_left is None else stream.parts_left
        flows = self._solver.add(usage if weight == 1 else usage * weight, left / weight, starts_s)
        self._solving[flows] = stream
        self.running[stream] = _InSolver(flows, stream.column.footprint, weight, now_s)

    def _columns_of(self, stream: Stream) -> tuple["csc_array[np.float64]", Floats | None]:
        """Return a stream's columns on the solver's rows, and their starts. A stalled one starts at inf."""
        from scipy.sparse import csc_array

        column = stream.column
        if stream.aggregated is not None:
            if stream.aggregated.footprint is not column.footprint:
                self._aggregate(stream)
            from_s = self._events.now_s if stream.late is None else stream.late.from_s
            return stream.aggregated.matrix, from_s + stream.aggregated.late_s
        if stream.parts_left is None:
            rows, busy_s = entries_in_step(column)
            first, starts_s = np.array([0, len(rows)]), None
        else:
            flows = self._contention.flow_busy_s(column)
            rows, busy_s, first = column.footprint.rows[flows.indices], flows.data, flows.indptr
            starts_s = stream.starts_s()
        if (is_dead := np.isinf(busy_s)).any():
            starts_s = np.zeros(len(first) - 1) if starts_s is None else starts_s
            starts_s[first.searchsorted(np.flatnonzero(is_dead), side="right") - 1] = inf
            if stream.parts_left is not None:
                starts_s[stream.parts_left == 0] = 0.0
            busy_s = np.where(is_dead, 1.0, busy_s)
        return csc_array((busy_s, rows, first), shape=(self._contention.rows, len(first) - 1)), starts_s

    def _leave_solver(self, stream: Stream, where: _InSolver) -> None:
        if stream.finish_s is not None:
            stream.finish_s = np.minimum(stream.finish_s, where.flows.finish_s)
        del self._solving[where.flows]
        self.running[stream] = None
        # The weights of whole streams depend on their neighbours, and they may need the solver no longer.
        self._changed += (other for other in self._solving.values() if other.parts_left is None)

    def run_solver(self, until_s: float) -> bool:
        """Let the solver run until a time. If streams end sooner, move the clock there and return True."""
        if not self._solving:
            return False
        assert self._solver is not None
        sample_s = self._next_sample_s()
        while not (ended := self._solver.run_until(min(until_s, sample_s))):
            if sample_s >= until_s:
                return False
            # Without progress, the flows either wait for a late rank or are stalled until a repair.
            is_moving = self._record_all(sample_s) or any(
                stream.late and stream.late.last_ready_s >= sample_s for stream in self._solving.values()
            )
            sample_s = self._next_sample_s() if is_moving else inf
        self._events.now_s = max(self._events.now_s, self._solver.now_s)
        self.changes += 1
        streams = [self._solving[flows] for flows in ended]
        for stream in streams:
            where = self.running[stream]
            assert isinstance(where, _InSolver)
            self._record_progress(stream, where, np.zeros(len(where.flows.size)))
            self._leave_solver(stream, where)
            del self.running[stream]
        self._record_solver_change()
        for stream in streams:
            stream.when_done(stream)
        return True

    # Recording what the solver's streams have sent.

    def _shortest_s(self) -> float:
        """Return the least time that a stream in the solver would take alone."""
        streams = (stream for stream in self._solving.values() if isinstance(stream.load, Load))
        return min((s.size * s.phase_load.paced_s(s.efficiency) for s in streams), default=inf)

    def _next_sample_s(self) -> float:
        """Return when to record the progress next for plots. The steps lengthen while nothing changes."""
        if not self._detailed or len(self._solving) > _FEW_STREAMS:
            return inf
        step_s = max(self._shortest_s(), self._recorded_s - self._solver_changed_s) / _SAMPLES
        return max(self._recorded_s + step_s, nextafter(self._recorded_s, inf))

    def _record_solver_change(self) -> None:
        """Record the progress of the solver's streams before a start or an end changes their rates."""
        now_s = self._events.now_s
        if now_s > self._solver_changed_s:
            self._solver_changed_s = now_s
            if len(self._solving) <= _FEW_STREAMS or now_s >= self._record_due_s:
                self._record_all(now_s)
                self._record_due_s = now_s + (self._shortest_s() if self._solving else 0.0)

    def _record_all(self, now_s: float) -> bool:
        """Record the progress of all the solver's streams, and tell whether there was any."""
        assert self._solver is not None
        self._recorded_s, has_moved = now_s, False
        for flows, stream in self._solving.items():
            where = self.running[stream]
            assert isinstance(where, _InSolver)
            has_moved |= self._record_progress(stream, where, self._solver.remaining(flows), now_s)
        return has_moved

    def _record_progress(
        self, stream: Stream, where: _InSolver, remaining: Floats, now_s: float | None = None
    ) -> bool:
        now_s, left = self._events.now_s if now_s is None else now_s, remaining * where.weight
        sent: Floats | float
        if stream.parts_left is None:
            sent, stream.left = stream.left - float(left[0]), float(left[0])
        else:
            sent, stream.parts_left = stream.parts_left - left, left
        has_moved, load = bool(np.any(sent)), stream.aggregated or stream.load
        if isinstance(load, Load) and (has_moved or now_s > where.since_s):
            self._sent.append(Sent(where.since_s, now_s, load, sent, self._contention.capacity))
        where.since_s = now_s
        return has_moved


def _connected(seed: Stream, streams: list[Stream], contended: int) -> tuple[list[Stream], list[Stream]]:
    """Split some streams into those that are connected to `seed`, which is among them, and the others."""
    group, mask = list[Stream](), seed.column.footprint.mask
    reach = mask  # the bits of the group, as a quick first test
    of_job = {seed.job: mask}
    while True:
        others, size = [], len(group)
        for stream in streams:
            mask = stream.column.footprint.mask
            if mask & reach and (mask & reach & contended or mask & of_job.get(stream.job, 0)):
                group.append(stream)
                reach |= mask
                of_job[stream.job] = of_job.get(stream.job, 0) | mask
            else:
                others.append(stream)
        if len(group) == max(size, 1) or not others:
            return group, others
        streams = others
