"""The links and GPUs over time: streams start and end, parts fail and are repaired, and routes follow."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache, partial
from math import inf

import numpy as np

from rackfabric.base.arrays import Ints
from rackfabric.collectives.schedule import Leg
from rackfabric.collectives.traffic import Pairs
from rackfabric.engine.contention import Contention
from rackfabric.engine.events import Action, EventQueue
from rackfabric.engine.gpus import ComputeUnits, KernelLoad
from rackfabric.engine.late import may_go_ahead
from rackfabric.engine.load import Load
from rackfabric.engine.planner import Planner
from rackfabric.engine.pools import Pool, Stream, pooled
from rackfabric.engine.size_classes import SizeClasses
from rackfabric.engine.timeline import Sent
from rackfabric.jobs.tasks import KernelTime
from rackfabric.library.timing import Efficiency
from rackfabric.routing.router import CutError
from rackfabric.topology.cluster import Fault

_FEW_PEERS = 2  # of a rank. Such traffic has no more flows than links, so it is split into all of them.


class Hardware:
    """Runs streams. `actual` is for the faults in force, and `planner` for those that routes have noticed."""

    def __init__(self, events: EventQueue, planner: Planner, faults: Sequence[Fault], detailed: bool) -> None:
        self.sent: list[Sent] = []
        self.blocked: dict[Stream, CutError] = {}  # streams that the present routes cannot carry
        self._events, self._faults, self._detailed = events, faults, detailed
        self._planners: dict[tuple[Fault, ...], Planner] = {(): planner}
        self.compute_units = ComputeUnits(planner.cluster.settings.gpu.lost_to_collectives)
        self._pool_of: dict[int, Pool] = {}  # by column: streams of one column always share a pool
        self._size_classes = cache(SizeClasses)
        self._entering: list[Stream] = []
        self._when_done: dict[Stream, Action] = {}
        self._follow_faults()

    def change_times_s(self) -> list[float]:
        """Return every time after 0 at which a part or a route changes."""
        times_s = {
            time_s + delay_s
            for fault in self._faults
            for time_s in (fault.at_s, fault.repair_s)
            for delay_s in (0.0, fault.reroute_delay_s)
        }
        return sorted(time_s for time_s in times_s if 0 < time_s < inf)

    def _planner_for(self, faults: tuple[Fault, ...]) -> Planner:
        if faults not in self._planners:
            base = self._planners[()]
            self._planners[faults] = base.under(base.cluster.with_faults(faults))
        return self._planners[faults]

    def _follow_faults(self) -> None:
        now_s = self._events.now_s
        real = tuple(f for f in self._faults if f.at_s <= now_s < f.repair_s)
        # A part that was broken from the start has been routed around all along.
        known = tuple(
            f
            for f in self._faults
            if (f.at_s and f.at_s + f.reroute_delay_s) <= now_s < f.repair_s + f.reroute_delay_s
        )
        self.planner, self.actual = self._planner_for(known), self._planner_for(real)
        self._kernel_loads: dict[tuple[KernelTime, bytes], KernelLoad] = {}
        resources = self.planner.router.resources
        self.contention = Contention(
            resources.capacity if known == real else resources.capacity_in(self.actual.cluster)
        )

    def change(self) -> None:
        """Take in the faults and repairs due now, and move the streams under way to the routes in use."""
        streams = self._dissolve(self._pool_of.values()) + list(self.blocked)
        self.blocked = {}
        self._follow_faults()
        self._pool([stream for stream in streams if stream.done or self._route(stream)])

    def kernel_load(self, time: KernelTime, gpus: Ints) -> KernelLoad:
        """Return the load of kernels on GPUs in ascending order. They feel a fault at once, unlike routes."""
        key = (time, gpus.tobytes())
        if key not in self._kernel_loads:
            self._kernel_loads[key] = KernelLoad(self.actual, time, gpus)
        return self._kernel_loads[key]

    def _route(self, stream: Stream) -> bool:
        """Bring a stream's load up to date with the faults. Return False, and block it, if it is cut."""
        load = stream.load
        if isinstance(load, KernelLoad):
            if load.router is not self.actual.router:
                stream.load = self.kernel_load(load.time, load.gpus)
        elif load.router.resources is not self.planner.router.resources:
            try:
                self._reroute(stream)
            except CutError as error:
                self.blocked[stream] = error
                return False
        stream.column = self.contention.number((stream.load, stream.efficiency))
        return True

    def _reroute(self, stream: Stream) -> None:
        routes, before = self.planner.routes, stream.phase_load
        load = routes.for_bandwidth(before.phase, stream.relays, stream.efficiency)
        if isinstance(before, SizeClasses) and isinstance(stream.left, np.ndarray):
            if load.has_flows and len((classes := self._size_classes(load)).sizes) == len(before.sizes):
                load = classes
            else:
                stream.left = float((before.flow_usage @ stream.left).sum() / before.per_unit.sum())
                stream.finish_s = None
        elif (
            stream.starts_s is not None
            and stream.finish_s is not None
            and not may_go_ahead(self.planner, load)
        ):
            load = self._with_late_ranks(stream, load)
        elif isinstance(stream.left, np.ndarray) and not load.has_flows:
            # What is left of its flows is balanced, and goes on as one.
            rest = replace(
                before.phase, legs=(Leg(Pairs.of(before.pairs.source, before.pairs.target, stream.left)),)
            )
            load = routes.for_bandwidth(rest, stream.relays, stream.efficiency)
            stream.size = stream.left = 1.0
            stream.finish_s = None
        stream.load, stream.in_step = load, stream.in_step or not load.has_flows

    def _with_late_ranks(self, stream: Stream, balanced: Load) -> Load:
        """Keep the flows apart on plain routes, or go on in step from the last to start, as is the sooner."""
        assert stream.starts_s is not None and isinstance(stream.left, np.ndarray)
        now_s, plain = self._events.now_s, self.planner.routes.plain(balanced.phase, stream.relays)
        waits_s = np.maximum(stream.starts_s - now_s, 0)
        left = float((stream.left / stream.phase_load.pairs.amount).max())
        if may_go_ahead(self.planner, plain):
            ends_s = plain.flows_end_s(stream.efficiency, self.planner.tolerance, stream.left, waits_s)
            if ends_s[stream.left > 0].max() <= waits_s.max() + left * balanced.paced_s(stream.efficiency):
                return plain
        stream.left, stream.finish_s, stream.starts_s = left, None, stream.starts_s.max(keepdims=True)
        return balanced

    def start(self, stream: Stream, when_done: Action) -> None:
        """Start a stream now. Those that start at one moment are let in together, for one solve."""
        self._when_done[stream] = when_done
        if not self._entering:
            self._events.at(self._events.now_s, self._let_in)
        self._entering.append(stream)

    def set_efficiency(self, stream: Stream, efficiency: Efficiency) -> None:
        """Change the efficiency of a stream that is about to start, is under way, or has just ended."""
        pool = self._pool_of.get(stream.column)
        if pool is not None and stream in pool.streams:
            streams = self._dissolve([pool])
            stream.efficiency = efficiency
            stream.column = self.contention.number((stream.load, efficiency))
            self._pool(streams)
        stream.efficiency = efficiency

    def _let_in(self) -> None:
        streams, self._entering = list(filter(self._route, self._entering)), []
        if streams:
            neighbours = self.contention.neighbours({s.column for s in streams}, self._pool_of.keys())
            met = sorted(column for columns in neighbours.values() for column in columns)
            self._pool([*self._dissolve(self._pool_of[column] for column in met), *streams])

    def _dissolve(self, pools: Iterable[Pool]) -> list[Stream]:
        """Advance some pools to now, forget them, and return their streams."""
        streams = []
        for pool in dict.fromkeys(pools):
            pool.advance_to(self._events.now_s, self.sent, self._detailed)
            streams += pool.streams
        for stream in streams:
            self._pool_of.pop(stream.column, None)
        return streams

    def _pool(self, streams: list[Stream]) -> None:
        """Let the finished streams go, and pool the rest."""
        now_s, going = self._events.now_s, []
        for stream in streams:
            if stream.done:
                self._events.at(now_s, self._when_done.pop(stream))
            else:
                going.append(stream)
        for together in pooled(going, self.contention):
            if len(together) > 1 and len({stream.job for stream in together} - {None}) > 1:
                self._split_uneven(together)
            pool = Pool(together, self.contention, now_s, self.planner.tolerance)
            for stream in together:
                self._pool_of[stream.column] = pool
            self._events.at(pool.next_s, partial(self._first_ends, pool, together[0].column))

    def _split_uneven(self, streams: list[Stream]) -> None:
        for stream in streams:
            if stream.in_step:
                continue
            stream.in_step, load = True, stream.phase_load
            if load.peers <= _FEW_PEERS:
                sizes = load.pairs.amount
            elif (classes := self._size_classes(load)).is_uneven:
                stream.load, sizes = classes, classes.sizes
            else:
                continue
            stream.left, stream.finish_s = sizes * stream.left, np.full(len(sizes), inf)
            stream.untouched = False

    def _first_ends(self, pool: Pool, column: int) -> None:
        if self._pool_of.get(column) is pool:
            self._pool(self._dissolve([pool]))
