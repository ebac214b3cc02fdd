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
from math import inf
from operator import attrgetter

from rackfabric.base.approximations import THRESHOLDS
from rackfabric.engine.contention import FEW_PEERS, Column, Contention
from rackfabric.engine.events import EventQueue
from rackfabric.engine.planning.load import Load
from rackfabric.engine.planning.planner import Planner
from rackfabric.engine.solving import FEW_STREAMS, SAMPLES, Solving
from rackfabric.engine.streams import DONE, Stream
from rackfabric.engine.timeline import Sent

_column_number = attrgetter("column.number")


@dataclass(eq=False, slots=True)
class _SteadyGroup:
    """Connected streams whose rates hold from `since_s` until the first of them ends, `lasts_s` later."""

    streams: list[Stream]
    rates: list[float]
    since_s: float
    lasts_s: float


class Sharing:
    """Runs streams. Call `settle` after the changes of one instant, and `run_solver` to let time pass."""

    def __init__(
        self, events: EventQueue, planner: Planner, contention: Contention, sent: list[Sent], detailed: bool
    ) -> None:
        self.running: dict[Stream, _SteadyGroup | None] = {}
        self.changes = 0  # how often streams have been added, been removed or ended
        self._events, self._planner, self._contention = events, planner, contention
        self._sent, self._detailed = sent, detailed
        self._solving = Solving(events, planner.tolerance, sent, detailed)
        self._changed: list[Stream] = []  # those that may now be connected to other streams than before
        self._masks_version = -1  # of the `Contention`, when the running streams last got their masks

    def add(self, stream: Stream) -> None:
        stream.column = self._contention.column(
            stream.load,
            stream.efficiency,
            stream.job,
            stream.motion,
            stream.most_rate,
            stream.late is not None,
        )
        self.running[stream] = None
        self._changed.append(stream)
        self.changes += 1

    def remove(self, stream: Stream) -> None:
        """Take a stream out, with its progress brought up to now."""
        if (steady := self.running[stream]) is not None:
            self._dissolve(steady)
        elif stream in self._solving.streams:
            self._solving.take_out(stream)
            self._after_leaving_solver()
        if stream.motion == "fair" and stream.parts_left is None and stream.left < stream.size:
            self._sent += stream.divide_into_flows(self._events.now_s, self._planner.tolerance)
        del self.running[stream]
        self.changes += 1

    def settle(self) -> None:
        """Find how the streams go on that have started, or whose neighbours have started or ended."""
        changed, running, contention = self._changed, self.running, self._contention
        if not changed:
            return
        if len(running) == 1:  # A stream alone needs no footprint, which would take a pass over its rows.
            self._masks_version = -1
            self._run_together(list(running))
        else:
            for stream in changed if self._masks_version == contention.version else running:
                if stream.column.version != contention.version:
                    contention.update([stream.column])
                stream.mask = stream.column.footprint.mask
            self._masks_version = contention.version
            contended, others = contention.contended(stream.column for stream in running), list(running)
            settled: set[Stream] = set()
            for stream in changed:  # The list grows while it is walked.
                if stream in running and stream not in settled:
                    group, others = _connected(stream, others, contended)
                    settled.update(group)
                    self._run_together(group)
        changed.clear()

    def _run_together(self, group: list[Stream]) -> None:
        running, may_divide = self.running, False
        for stream in group:
            if (steady := running[stream]) is not None:
                self._dissolve(steady)
            if stream.motion != "in-step":
                may_divide = True
            if len(group) > 1 and stream.motion != "fair" and stream.parts_left is None:
                stream.approximation = "weighted-flow"
        if may_divide and self._divide(group):
            whole = [stream.column for stream in group if stream.parts_left is None]
            weights = self._contention.weights(whole, [stream.column for stream in group]) if whole else {}
            for stream in group:
                own_weight = weights[stream.column] if stream.parts_left is None else 1.0
                self._solving.put(stream, own_weight * stream.column.job_weight)
            return
        if len(group) > 1:
            group.sort(key=_column_number)
        rates, lasts_s = self._contention.rates([stream.column for stream in group]), inf
        steady = _SteadyGroup(group, rates, self._events.now_s, lasts_s)
        for stream, rate in zip(group, rates):  # noqa: B905 (checking the lengths is slow)
            if stream in self._solving.streams:
                self._solving.take_out(stream)
            running[stream] = steady
            if stream.left <= DONE * stream.size:
                lasts_s = 0.0
            elif stream.left < lasts_s * rate:
                lasts_s = stream.left / rate
        steady.lasts_s = lasts_s
        self._events.at(steady.since_s + lasts_s, partial(self._end_steady, steady))

    def _dissolve(self, steady: _SteadyGroup) -> None:
        """Bring the streams of a group up to now. They need new rates."""
        now_s, since_s = self._events.now_s, steady.since_s
        # At the group's own end the exact duration counts: late in a run the clock is too coarse for it.
        elapsed_s = steady.lasts_s if now_s >= since_s + steady.lasts_s else now_s - since_s
        sent_by_column: dict[Column, float] = {}
        for stream, rate in zip(steady.streams, steady.rates):  # noqa: B905
            self.running[stream] = None
            sent = min(rate * elapsed_s, stream.left)
            stream.left -= sent
            # A fair stream is recorded when it ends or is divided.
            if elapsed_s and stream.motion != "fair":
                sent_by_column[stream.column] = sent_by_column.get(stream.column, 0.0) + sent
        for column, sent in sent_by_column.items():
            if isinstance(column.load, Load):
                self._sent.append(Sent(since_s, now_s, column.load, sent, column))
        self._changed += steady.streams

    def _end_steady(self, steady: _SteadyGroup) -> None:
        if self.running.get(steady.streams[0]) is not steady:
            return
        self._dissolve(steady)
        ended = [stream for stream in steady.streams if stream.left <= DONE * stream.size]
        for stream in ended:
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
        if not self._solving.streams or not (ended := self._solving.run_until(until_s)):
            return False
        self._after_leaving_solver()
        self._end(ended)
        return True

    def _after_leaving_solver(self) -> None:
        # The weights of whole streams depend on their neighbours, and they may need the solver no longer.
        self._changed += (stream for stream in self._solving.streams if stream.parts_left is None)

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
            or (stream.motion == "fair" and not is_alone)
            or (stream.motion == "divisible" and has_rivals)
        ]
        if not dividing and len(whole) == len(group):
            return False
        if len(group) == 1:
            self._contention.update([group[0].column])
        is_crowded = bool(dividing) and has_rivals and self._is_crowded(group)
        for stream in dividing:
            if stream.load.peers <= FEW_PEERS or (stream.motion == "fair" and not is_crowded):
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


def _connected(seed: Stream, streams: list[Stream], contended: int) -> tuple[list[Stream], list[Stream]]:
    """Split some streams into those that are connected to `seed`, which is among them, and the others."""
    group, reach = list[Stream](), seed.mask  # `reach` has the bits of the whole group
    reach_of = {seed.job: reach}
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
            return group, others
        streams = others
