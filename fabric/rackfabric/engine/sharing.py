"""The streams that run under one set of faults, and how they share the resources.

Streams are *connected* if they are of one job and have a resource in common, or if they have one in common
that the running streams could fill. How a stream is simulated depends only on the streams that it is
connected to, directly or through others:

- Alone, it runs as it was planned.
- If all of them move in step, their rates are steady until one ends, and are cached.
- Otherwise they go to the one solver, which keeps its state from event to event.

A stream's *rivals* are the transfers of other jobs that it is connected to. A resource that *could* fill is
enough to bring jobs into one solve. But weights and aggregation are approximate, so they depend only on the
rivals on resources that *are* full. A job that fills nothing with another thus cannot change its time.
"""

from collections import Counter
from dataclasses import dataclass
from functools import partial
from itertools import filterfalse
from math import inf
from operator import attrgetter

from rackfabric.base.approximations import THRESHOLDS
from rackfabric.engine.connections import parts, reached
from rackfabric.engine.contention import Contention, is_never_aggregated
from rackfabric.engine.copies import choose_copies
from rackfabric.engine.events import EventQueue
from rackfabric.engine.in_step import job_weight, steady_rates, weights
from rackfabric.engine.planning.load import Load
from rackfabric.engine.planning.planner import Planner
from rackfabric.engine.solving import FEW_STREAMS, SAMPLES, SolverStreams
from rackfabric.engine.streams import DONE_SHARE, Stream
from rackfabric.engine.timeline import TrafficRecord
from rackfabric.jobs.tasks import PlacedJob
from rackfabric.library.timing import Efficiency

_column_number, _footprint, _job = attrgetter("column.number"), attrgetter("footprint"), attrgetter("job")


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

    A training step has tens of thousands of streams, so the commonest cases have short paths: `_run_alone`,
    `_connected` and `set_efficiency`. Without them, a step of Llama 405B takes 22%, 17% and 7% longer.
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
        self.contending_jobs: set[PlacedJob] = set()  # the jobs that have been connected to another
        self._events, self._planner, self._contention = events, planner, contention
        self._sent, self._detailed = sent, detailed
        # By the columns' numbers. A training step meets the same few columns in thousands of combinations.
        self._steady_rates: dict[tuple[int, ...], list[float]] = {}
        self._masks_version = -1  # of the `Contention`, when the running streams last got their masks

    def add(self, stream: Stream) -> None:
        contention, is_late = self._contention, stream.late is not None
        column = stream.column = contention.column(
            stream.load, stream.efficiency, stream.job, stream.motion, stream.most_rate, is_late
        )
        if column.version == contention.version:
            stream.footprint, stream.mask = column.footprint, column.footprint.mask
        else:
            self._masks_version = -1
        self.running[stream] = None
        self.unsettled.append(stream)
        self.changes += 1
        if stream.late is not None and stream.late.last_ready_s > self._events.now_s:
            self._events.at(stream.late.last_ready_s, self._unsettle_whole_streams)  # More may be full then.

    def set_efficiency(self, kernels: Stream, efficiency: Efficiency) -> None:
        """Change the efficiency of kernels that are under way, or have just ended."""
        if kernels not in self.running:
            return
        steady, kernels.efficiency = self.running[kernels], efficiency
        if steady is not None and len(steady.streams) == 1:
            column = self._contention.column(kernels.load, efficiency, kernels.job, "in-step")
            if column.version == self._contention.version and column.footprint.mask == kernels.mask:
                steady.is_dissolved, now_s = True, self._events.now_s
                is_over = now_s >= steady.since_s + steady.lasts_s
                kernels.left = 0.0 if is_over else kernels.left - steady.rates[0] * (now_s - steady.since_s)
                kernels.column, kernels.footprint = column, column.footprint
                self.changes += 1
                self._run_alone(kernels)
                return
        self.remove(kernels)
        self.add(kernels)

    def remove(self, stream: Stream) -> None:
        """Take a stream out, with its progress brought up to now."""
        if (steady := self.running[stream]) is not None:
            self._dissolve(steady)
        elif stream in self.solving.streams:
            self.solving.take_out(stream)
            self._unsettle_whole_streams()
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
                stream.footprint, stream.mask = stream.column.footprint, stream.column.footprint.mask
            self.solving.aggregated.clear()
            self._masks_version = contention.version
        solved: set[Stream] = set()
        for stream in self.unsettled:  # The list grows while it is walked.
            if running.get(stream, False) is not None or stream in solved:
                continue
            group, mask = None, stream.mask
            for other in running:
                if other.mask & mask and other is not stream:
                    group = self._connected(stream)
                    break
            is_alone = group is None or len(group) == 1
            if is_alone and stream.motion == "in-step" and stream not in self.solving.streams:
                self._run_alone(stream)
            elif self._run_together(group := group or [stream]):
                solved.update(group)
        self.unsettled.clear()

    def _connected(self, seed: Stream) -> list[Stream]:
        """Return the running streams connected to `seed`, with itself. The loop is `reached` for one job."""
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
        contended = self._contention.contended(map(_footprint, self.running))
        group = reached(seed, list(self.running), contended)[0]
        if len(jobs := set(map(_job, group))) > 1:
            self.contending_jobs.update(jobs)
        return group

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
        if may_divide:
            whole = [stream for stream in group if stream.parts_left is None]
            if self._divide(group, whole):
                self._solve(group)
                choose_copies(group, self.solving, partial(self._solve, group))
                self._split_by_full_rows(group, whole)
                return True
        group.sort(key=_column_number)
        for stream in group if self.solving.streams else ():
            if stream in self.solving.streams:
                self.solving.take_out(stream)
        if (rates := self._steady_rates.get(key := tuple(map(_column_number, group)))) is None:
            rates = self._steady_rates[key] = steady_rates([stream.column for stream in group])
        self._run_steadily(group, rates)
        return False

    def _solve(self, group: list[Stream]) -> None:
        """Put streams in the solver, weighted as rivals of one another."""
        changeable = list(filterfalse(self.solving.aggregated.__contains__, group))
        whole = [stream.column for stream in changeable if stream.parts_left is None]
        own_weights = weights(whole, [stream.column for stream in group]) if whole else {}
        streams_of = Counter(map(_job, group))
        for stream in changeable:
            # Among its own streams a job's weight must not matter, so its kernels then have it too.
            weight = job_weight(stream.column) if len(streams_of) > 1 else stream.job.weight
            if stream.parts_left is None:
                weight *= own_weights[stream.column]
            self.solving.put(stream, weight, streams_of[stream.job] > 1)

    def _split_by_full_rows(self, group: list[Stream], were_whole: list[Stream]) -> None:
        """Redo the approximations of each part of a group that shares no full row with the rest."""
        approximate = [s for s in were_whole if s.motion != "fair" or s.aggregated is not None]
        if not approximate or all(stream.job is group[0].job for stream in group):
            return
        full = self._contention.mask_of(self.solving.full_rows(self._contention.contended_rows))
        for part in parts(approximate, group, full):
            if len(part) == len(group):
                return
            has_rivals = _has_rivals(part)
            is_crowded = has_rivals and self._is_crowded(part)
            divided = set(part).intersection(s for s in approximate if s.parts_left is not None)
            for stream in (stream for stream in part if stream in divided):
                if stream.motion == "fair" and len(part) == 1 and stream.late is None:
                    continue  # Alone, equal flows take as long in classes, which are far cheaper to route.
                if stream.motion == "fair" and not is_crowded:
                    self.solving.take_out(stream)
                    stream.aggregated = None
                    stream.divide_into_flows(self._events.now_s, self._planner.tolerance)  # already recorded
                elif stream.motion == "divisible" and stream.late is None and not has_rivals:
                    self.solving.take_out(stream)
                    stream.parts_left = stream.aggregated = stream.finish_s = None
                    stream.approximation = "weighted-flow" if len(part) > 1 else None
            self._solve(part)

    def _run_alone(self, stream: Stream) -> None:
        """Run a stream that moves in step and meets nothing, as five in six of a training step's do."""
        rate, now_s = stream.column.rate_alone, self._events.now_s
        lasts_s = 0.0 if stream.left <= DONE_SHARE * stream.size else stream.left / rate if rate else inf
        steady = self.running[stream] = _SteadyGroup([stream], [rate], now_s, lasts_s)
        self._events.at(now_s + lasts_s, self._end_alone, steady)

    def _end_alone(self, steady: _SteadyGroup) -> None:
        if steady.is_dissolved:
            return
        [stream] = steady.streams
        if steady.lasts_s and isinstance(load := stream.load, Load):
            record = TrafficRecord(steady.since_s, self._events.now_s, load, stream.left, stream.column)
            self._sent.append(record)
        stream.left = 0.0
        self.changes += 1
        del self.running[stream]
        stream.when_done(stream)

    def _run_steadily(self, group: list[Stream], rates: list[float]) -> None:
        steady = _SteadyGroup(group, rates, self._events.now_s, inf)
        for stream, rate in zip(group, rates):  # noqa: B905 (checking the lengths is slow)
            self.running[stream] = steady
            if stream.left <= DONE_SHARE * stream.size:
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
            if stream.left <= DONE_SHARE * stream.size:
                ended.append(stream)
                if stream.motion == "fair":
                    samples = SAMPLES if self._detailed and len(self.running) <= FEW_STREAMS else 0
                    self._sent += stream.records_as_planned(
                        self._events.now_s, self._planner.tolerance, samples
                    )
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
        self._unsettle_whole_streams()
        self._end(ended)
        return True

    def _unsettle_whole_streams(self) -> None:
        # A whole stream's weight depends on its neighbours, and without them it may leave the solver. Which
        # links an aggregated stream copies depends on them too.
        self.unsettled += self.solving.whole
        self.unsettled += self.solving.partly_copied

    def _divide(self, group: list[Stream], whole: list[Stream]) -> bool:
        """Divide the streams of a group that cannot go on whole. Tell whether any stream is now divided."""
        has_rivals = _has_rivals(group)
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
            self.solving.aggregated.clear()
        is_crowded = bool(dividing) and has_rivals and self._is_crowded(group)
        for stream in dividing:
            if stream in self.solving.streams:
                self.solving.take_out(stream)
            # In a crowd, classes that follow unequal flows closely enough would cost more than the flows.
            stays_fair = stream.motion == "fair" and not (is_crowded and stream.phase_load.has_equal_flows)
            if stays_fair or is_never_aggregated(stream.phase_load):
                self._sent += stream.divide_into_flows(self._events.now_s, self._planner.tolerance)
                continue
            if stream.motion == "fair":
                self._sent += stream.records_as_planned(
                    self._events.now_s, self._planner.tolerance, samples=0
                )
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


def _has_rivals(group: list[Stream]) -> bool:
    """Tell whether several jobs have transfers in a group."""
    jobs = (stream.job for stream in group if isinstance(stream.load, Load))
    first = next(jobs, None)
    return any(job is not first for job in jobs)
