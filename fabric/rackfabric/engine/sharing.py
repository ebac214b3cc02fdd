"""The streams that run under one set of faults, and how they share the resources.

Streams are *connected* if they are of one job and have a resource in common, or if they have one in common
that the running streams could fill. How a stream is simulated depends only on the streams that it is
connected to, directly or through others:

- Alone, it runs as it was planned.
- If all of them move in step, their rates are steady until one ends, and are cached.
- Otherwise they go to the one solver, which keeps its state from event to event.
"""

from dataclasses import dataclass
from math import inf
from operator import attrgetter

from rackfabric.base.approximations import THRESHOLDS
from rackfabric.engine.contention import FEW_PEERS, Column, Contention
from rackfabric.engine.events import EventQueue
from rackfabric.engine.planning.load import Load
from rackfabric.engine.planning.planner import Planner
from rackfabric.engine.solving import FEW_STREAMS, SAMPLES, SolverStreams
from rackfabric.engine.streams import DONE, Stream
from rackfabric.engine.timeline import TrafficRecord
from rackfabric.jobs.tasks import PlacedJob
from rackfabric.library.timing import Efficiency

_column, _column_number = attrgetter("column"), attrgetter("column.number")


@dataclass(eq=False, slots=True)
class _SteadyGroup:
    """Connected streams whose rates hold from `since_s` until the first of them ends, `lasts_s` later."""

    streams: list[Stream]
    rates: list[float]
    since_s: float
    lasts_s: float
    is_dissolved: bool = False


class Sharing:
    """Runs streams. Call `settle` after the changes of one instant, and `run_solver` to let time pass.

    A training step has tens of thousands of streams, so the path of a steady stream avoids calls.
    """

    def __init__(
        self,
        events: EventQueue,
        planner: Planner,
        contention: Contention,
        sent: list[TrafficRecord],
        detailed: bool,
    ) -> None:
        self.running: dict[Stream, _SteadyGroup | None] = {}
        self.changes = 0  # how often streams have been added, been removed or ended
        self.unsettled: list[Stream] = []  # those that may now be connected to other streams than before
        self.solving = SolverStreams(events, planner.tolerance, sent, detailed)
        self.have_met: set[PlacedJob] = set()  # the jobs that have been connected to another
        self._events, self._planner, self._contention = events, planner, contention
        self._sent, self._detailed = sent, detailed
        self._fillable_masks: dict[tuple[int, ...], int] = {}
        self._masks_version = -1  # of the `Contention`, when the running streams last got their masks

    def add(self, stream: Stream) -> None:
        contention, is_late = self._contention, stream.late is not None
        column = stream.column = contention.column(
            stream.load, stream.efficiency, stream.job, stream.motion, stream.most_rate, is_late
        )
        if column.version == contention.version:
            stream.mask = column.footprint.mask
        else:
            self._masks_version = -1
        self.running[stream] = None
        self.unsettled.append(stream)
        self.changes += 1

    def set_efficiency(self, kernels: Stream, efficiency: Efficiency) -> None:
        """Change the efficiency of kernels that are under way, or have just ended."""
        if kernels in self.running:
            self.remove(kernels)
            kernels.efficiency = efficiency
            self.add(kernels)

    def remove(self, stream: Stream) -> None:
        """Take a stream out, with its progress brought up to now."""
        if (steady := self.running[stream]) is not None:
            self._dissolve(steady)
        elif stream in self.solving.streams:
            self.solving.take_out(stream)
            self._after_leaving_solver()
        if stream.motion == "fair" and stream.parts_left is None and stream.left < stream.size:
            self._sent += stream.divide_into_flows(self._events.now_s, self._planner.tolerance)
        elif stream.motion == "aggregated" and stream.parts_left is None and stream.left < stream.size:
            self._contention.update([stream.column])
            stream.aggregate()
        del self.running[stream]
        self.changes += 1

    def settle(self) -> None:
        """Recompute the rates of new streams and their neighbours."""
        running, contention = self.running, self._contention
        # A stream alone needs no footprint, which would take a pass over its rows.
        if self._masks_version != contention.version and len(running) > 1:
            contention.update([stream.column for stream in running])
            for stream in running:
                stream.mask = stream.column.footprint.mask
            self._masks_version = contention.version
        solved: set[Stream] = set()
        for stream in self.unsettled:  # The list grows while it is walked.
            if stream in running and running[stream] is None and stream not in solved:
                group = self._connected(stream) if len(running) > 1 else [stream]
                if len(group) == 1 and stream.motion == "in-step" and stream not in self.solving.streams:
                    self._run_steadily(group, [stream.column.rate_alone])
                elif self._run_together(group):
                    solved.update(group)
        self.unsettled.clear()

    def _connected(self, seed: Stream) -> list[Stream]:
        """Return the running streams that are connected to `seed`, and itself."""
        reach, job = seed.mask, seed.job  # `reach` has the bits of the whole group
        while True:
            group, reach_before = [], reach
            for stream in self.running:
                if stream.mask & reach:
                    if stream.job is not job:
                        return self._connected_among_jobs(seed)
                    group.append(stream)
                    reach |= stream.mask
            if reach == reach_before:
                return group

    def _connected_among_jobs(self, seed: Stream) -> list[Stream]:
        contended = self._contention.contended([stream.column for stream in self.running])
        group = _reached(seed, list(self.running), contended)
        jobs = {stream.job for stream in group}
        in_step = [stream.job for stream in group if stream.motion == "in-step"]
        if len(jobs) > 1 and len(set(in_step)) < len(in_step):
            group = _reached(seed, group, contended & self._fillable(group))
            jobs = {stream.job for stream in group}
        if len(jobs) > 1:
            self.have_met.update(jobs)
        return group

    def _fillable(self, group: list[Stream]) -> int:
        """Return the mask of the rows that a group could fill, given that a job's streams slow each other.

        The sum of their peaks is too high where they also share the job's own NICs.
        """
        key = self._contention.version, *sorted(map(_column_number, group))
        if key not in self._fillable_masks:
            rows, shares, left = [], [], group
            while left:
                own = sorted(_reached(left[0], left, contended=0), key=_column_number)
                left = [stream for stream in left if stream not in own]
                columns: list[Column] = list(map(_column, own))
                rows += [column.footprint.rows for column in columns]
                is_steady = all(stream.motion == "in-step" for stream in own)
                if is_steady and all(rates := self._contention.rates(columns)):
                    shares += [c.footprint.busy_s * rate for c, rate in zip(columns, rates, strict=True)]
                else:
                    shares += [column.footprint.peak for column in columns]
            self._fillable_masks[key] = self._contention.overfilled(rows, shares)
        return self._fillable_masks[key]

    def _run_together(self, group: list[Stream]) -> bool:
        """Run connected streams, and tell whether they went to the solver."""
        running, may_divide, is_shared = self.running, False, len(group) > 1
        for stream in group:
            if (steady := running[stream]) is not None:
                self._dissolve(steady)
            if stream.motion != "in-step":
                may_divide = True
            if is_shared and stream.motion != "fair" and stream.parts_left is None:
                stream.approximation = "weighted-flow"
        if may_divide and self._divide(group):
            whole = [stream.column for stream in group if stream.parts_left is None]
            weights = self._contention.weights(whole, [stream.column for stream in group]) if whole else {}
            for stream in group:
                own_weight = weights[stream.column] if stream.parts_left is None else 1.0
                self.solving.put(stream, own_weight * stream.column.job_weight)
            return True
        group.sort(key=_column_number)
        for stream in group if self.solving.streams else ():
            if stream in self.solving.streams:
                self.solving.take_out(stream)
        self._run_steadily(group, self._contention.rates(list(map(_column, group))))
        return False

    def _run_steadily(self, group: list[Stream], rates: list[float]) -> None:
        steady = _SteadyGroup(group, rates, self._events.now_s, inf)
        for stream, rate in zip(group, rates):  # noqa: B905 (checking the lengths is slow)
            self.running[stream] = steady
            if stream.left <= DONE * stream.size:
                steady.lasts_s = 0.0
            elif stream.left < steady.lasts_s * rate:
                steady.lasts_s = stream.left / rate
        self._events.at(steady.since_s + steady.lasts_s, self._end_steady, steady)

    def _dissolve(self, steady: _SteadyGroup) -> None:
        """Bring the streams of a group up to now. They need new rates."""
        now_s, since_s, steady.is_dissolved = self._events.now_s, steady.since_s, True
        # At the group's own end the exact duration counts: late in a run the clock is too coarse for it.
        elapsed_s = steady.lasts_s if now_s >= since_s + steady.lasts_s else now_s - since_s
        for stream, rate in zip(steady.streams, steady.rates):  # noqa: B905
            self.running[stream] = None
            if (sent := rate * elapsed_s) > stream.left:
                sent = stream.left
            stream.left -= sent
            # A fair stream is recorded when it ends or is divided.
            if elapsed_s and stream.motion != "fair" and isinstance(stream.load, Load):
                self._sent.append(TrafficRecord(since_s, now_s, stream.load, sent, stream.column))
        self.unsettled += steady.streams

    def _end_steady(self, steady: _SteadyGroup) -> None:
        if steady.is_dissolved:
            return
        self._dissolve(steady)
        ended = []
        for stream in steady.streams:
            if stream.left <= DONE * stream.size:
                ended.append(stream)
                if stream.motion == "fair":
                    samples = SAMPLES if self._detailed and len(self.running) <= FEW_STREAMS else 0
                    self._sent += stream.sent_alone(self._events.now_s, self._planner.tolerance, samples)
        self._end(ended)

    def _end(self, streams: list[Stream]) -> None:
        self.changes += 1
        for stream in streams:
            del self.running[stream]
        for stream in streams:
            stream.when_done(stream)

    def run_solver(self, until_s: float) -> bool:
        """Let the solver run until a time. If streams end sooner, move the clock there and return True."""
        if not (ended := self.solving.run_until(until_s)):
            return False
        self._after_leaving_solver()
        self._end(ended)
        return True

    def _after_leaving_solver(self) -> None:
        # The weights of whole streams depend on their neighbours, and they may need the solver no longer.
        self.unsettled += (stream for stream in self.solving.streams if stream.parts_left is None)

    def _divide(self, group: list[Stream]) -> bool:
        """Divide the streams of a group that cannot go on whole. Tell whether it then has any divided."""
        whole = [stream for stream in group if stream.parts_left is None]
        first_job = next(stream.job for stream in group if isinstance(stream.load, Load))
        has_rivals = any(stream.job is not first_job and isinstance(stream.load, Load) for stream in group)
        is_alone = len(group) == 1 and self._contention.capacity is group[0].load.router.resources.capacity
        dividing = [
            stream
            for stream in whole
            if stream.late is not None
            or (stream.motion in ("fair", "aggregated") and not is_alone)
            or (stream.motion == "divisible" and has_rivals)
        ]
        if not dividing and len(whole) == len(group):
            return False
        if len(group) == 1:
            self._contention.update([group[0].column])
        is_crowded = bool(dividing) and has_rivals and self._is_crowded(group)
        for stream in dividing:
            # In a crowd, classes that follow unequal flows closely enough would cost more than the flows.
            stays_fair = stream.motion == "fair" and not (is_crowded and stream.phase_load.has_equal_flows)
            if stays_fair or stream.load.peers <= FEW_PEERS:
                self._sent += stream.divide_into_flows(self._events.now_s, self._planner.tolerance)
                continue
            if stream.motion == "fair":
                self._sent += stream.sent_alone(self._events.now_s, self._planner.tolerance, samples=0)
            stream.aggregate()
        return True

    def _is_crowded(self, group: list[Stream]) -> bool:
        """Tell whether a group's fair streams have more flows than `auto` sharing simulates singly."""
        if self._planner.sharing != "auto":
            return False
        flows = entries = 0.0
        for phase in (stream.phase_load.phase for stream in group if stream.motion == "fair"):
            flows, entries = flows + phase.flows, entries + self._planner.fair_entries(phase)
            if flows > THRESHOLDS.contending_flows or entries > THRESHOLDS.contending_entries:
                return True
        return False


def _reached(seed: Stream, streams: list[Stream], contended: int) -> list[Stream]:
    """Return those of the streams that are connected to `seed`, if jobs meet only on the `contended` rows."""
    group, reach, reach_of = [], seed.mask, {seed.job: seed.mask}
    while True:
        others, reach_before = [], (reach, dict(reach_of))
        for stream in streams:
            if (common := stream.mask & reach) and (
                common & contended or common & reach_of.get(stream.job, 0)
            ):
                group.append(stream)
                reach |= stream.mask
                reach_of[stream.job] = reach_of.get(stream.job, 0) | stream.mask
            else:
                others.append(stream)
        if not others or (reach, reach_of) == reach_before:
            return group
        streams = others
