"""The cluster over time: parts fail and are repaired, routes follow, and the streams under way move."""

from collections.abc import Sequence
from dataclasses import replace
from math import inf

import numpy as np

from rackfabric.base.arrays import Ints
from rackfabric.collectives.schedule import Leg
from rackfabric.collectives.traffic import Pairs
from rackfabric.engine.contention import Contention
from rackfabric.engine.events import EventQueue
from rackfabric.engine.gpus import ComputeUnits, KernelLoad
from rackfabric.engine.late import may_go_ahead
from rackfabric.engine.planning.load import Load
from rackfabric.engine.planning.planner import Planner
from rackfabric.engine.sharing import Sharing
from rackfabric.engine.streams import Stream
from rackfabric.engine.timeline import TrafficRecord
from rackfabric.jobs.tasks import KernelTime
from rackfabric.routing.router import CutError
from rackfabric.topology.cluster import Fault


class Hardware:
    """Runs streams. `actual` is for the faults in force, and `planner` for those that routes have noticed."""

    def __init__(self, events: EventQueue, planner: Planner, faults: Sequence[Fault], detailed: bool) -> None:
        self.faults = list(faults)
        self.sent: list[TrafficRecord] = []
        self.blocked: dict[Stream, CutError] = {}  # streams that the present routes cannot carry
        self.compute_units = ComputeUnits(planner.cluster.settings.gpu.lost_to_collectives)
        self._events, self._detailed = events, detailed
        self._planners: dict[tuple[Fault, ...], Planner] = {(): planner}
        self._waiting: set[Stream] = set()  # for their latency, or for a late rank
        self._follow_faults(*self._faults_now())

    def _faults_now(self) -> tuple[tuple[Fault, ...], tuple[Fault, ...]]:
        """Return the faults that the routes have noticed, and those that are in force."""
        now_s, known = self._events.now_s, []
        for fault in self.faults:
            # A part that was broken from the start has been routed around all along.
            noticed_s = fault.at_s + fault.reroute_delay_s if fault.at_s else 0.0
            if noticed_s <= now_s < fault.repair_s + fault.reroute_delay_s:
                known.append(fault)
        return tuple(known), tuple(fault for fault in self.faults if fault.holds_at(now_s))

    def _planner_for(self, faults: tuple[Fault, ...]) -> Planner:
        if faults not in self._planners:
            base = self._planners[()]
            self._planners[faults] = base.under(base.cluster.with_faults(faults))
        return self._planners[faults]

    def _follow_faults(self, known: tuple[Fault, ...], real: tuple[Fault, ...]) -> None:
        self._followed, self._followed_s = (known, real), self._events.now_s
        self.use(self._planner_for(known), self._planner_for(real))

    def use(self, planner: Planner, actual: Planner) -> None:
        """Take the routes of one planner and the parts of another. No stream may be running."""
        self.planner, self.actual = planner, actual
        self._kernel_loads: dict[tuple[KernelTime, bytes], KernelLoad] = {}
        resources = self.planner.router.resources
        capacity = resources.capacity if planner is actual else resources.capacity_in(actual.cluster)
        self.contention = Contention(capacity, self.planner.sharing, self.planner.tolerance)
        self.sharing = Sharing(self._events, self.planner, self.contention, self.sent, self._detailed)

    def change(self) -> bool:
        """Take in the faults and repairs that are due, and reroute the streams. Tell whether any were due."""
        if (faults := self._faults_now()) == self._followed:
            return False
        streams = list(self.sharing.running)
        for stream in (*(stream for stream in streams if not stream.column.rate_alone), *self.blocked):
            stream.stalled_s += self._events.now_s - max(stream.start_s, self._followed_s)
        for stream in streams:
            self.sharing.remove(stream)
        streams, self.blocked = [*streams, *self.blocked], {}
        self._follow_faults(*faults)
        for stream in streams:
            if stream.is_done:
                self._events.at(self._events.now_s, stream.when_done, stream)
            else:
                self.start(stream)
        return True

    def kernel_load(self, time: KernelTime, gpus: Ints) -> KernelLoad:
        """Return the load of kernels on GPUs in ascending order. A fault slows them with no delay."""
        key = (time, gpus.tobytes())
        if key not in self._kernel_loads:
            self._kernel_loads[key] = KernelLoad(self.actual, time, gpus)
        return self._kernel_loads[key]

    def start_at(self, time_s: float, stream: Stream) -> None:
        self._waiting.add(stream)
        self._events.at(time_s, self._end_wait, stream)

    def _end_wait(self, stream: Stream) -> None:
        if stream in self._waiting:
            self._waiting.remove(stream)
            self.start(stream)

    def start(self, stream: Stream) -> None:
        """Start a stream now, with its load brought up to date with the faults. A cut blocks it."""
        load = stream.load
        if isinstance(load, KernelLoad):
            if load.router is not self.actual.router:
                stream.load = self.kernel_load(load.time, load.gpus)
        elif load.router.resources is not self.planner.router.resources:
            try:
                self._reroute(stream)
            except CutError as error:
                self.blocked[stream] = error
                return
            if stream.late is not None and stream.motion == "in-step":
                ready_s, stream.late = stream.late.last_ready_s, None
                self.start_at(max(ready_s, self._events.now_s), stream)
                return
        self.sharing.add(stream)

    def cancel(self, stream: Stream) -> None:
        if stream in self.sharing.running:
            self.sharing.remove(stream)
        self._waiting.discard(stream)
        self.blocked.pop(stream, None)

    def _reroute(self, stream: Stream) -> None:
        routes, before = self.planner.routes, stream.phase_load
        if stream.mode is None:
            load = routes.for_bandwidth(before.phase, stream.relays, stream.efficiency)
        else:  # As in planning, relays must be worth their latency. Otherwise any fault could save time.
            load = routes.fastest(before.phase, stream.relays, stream.mode, stream.size, inf)
        load.has_many_flows |= before.has_many_flows
        keeps_flows = load.has_flows if stream.late is None else may_go_ahead(self.planner, load)
        if not keeps_flows:
            if stream.motion == "fair" and stream.parts_left is None:
                stream.divide_into_flows(self._events.now_s, self.planner.tolerance)
            load = self._without_flows(stream, load)
        stream.load = load

    def _without_flows(self, stream: Stream, balanced: Load) -> Load:
        """Return the load on which a stream goes on, if its new routes give no flow a rate of its own."""
        routes, before, left_bytes = self.planner.routes, stream.phase_load, stream.parts_left
        if left_bytes is None:
            stream.continue_in_step(stream.left)
        elif stream.aggregated is not None:
            stream.continue_in_step(stream.aggregated.share_left(left_bytes))
        elif (starts_s := stream.starts_s()) is not None:
            # Keep the flows apart on the plain routes, unless waiting for the last rank ends sooner.
            plain = routes.plain(before.phase, stream.relays)
            waits_s = np.maximum(starts_s - self._events.now_s, 0)
            left = float((left_bytes / before.pairs.amount).max())
            if may_go_ahead(self.planner, plain):
                ends_s = plain.flows_end_s(stream.efficiency, self.planner.tolerance, left_bytes, waits_s)
                if ends_s[left_bytes > 0].max() <= waits_s.max() + left * balanced.paced_s(stream.efficiency):
                    return plain
            stream.continue_in_step(left)
        else:
            # What is left of its flows is balanced anew, and goes on as a whole.
            rest = Pairs.of(before.pairs.source, before.pairs.target, left_bytes)
            balanced = routes.for_bandwidth(
                replace(before.phase, legs=(Leg(rest),)), stream.relays, stream.efficiency
            )
            stream.size = 1.0
            stream.continue_in_step(1.0)
        return balanced


def change_times_s(fault: Fault) -> list[float]:
    """Return every time after 0 at which a fault changes a part or a route."""
    times_s = {
        time_s + delay_s
        for time_s in (fault.at_s, fault.repair_s)
        for delay_s in (0.0, fault.reroute_delay_s)
    }
    return [time_s for time_s in times_s if 0 < time_s < inf]
