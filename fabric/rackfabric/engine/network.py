"""The fabric over time: streams enter and leave it, parts fail and are repaired, and routes follow."""

from collections.abc import Sequence
from functools import partial
from math import inf

from rackfabric.engine.contention import Contention
from rackfabric.engine.events import Action, EventQueue
from rackfabric.engine.planner import Planner
from rackfabric.engine.pools import Pool, Stream, pooled
from rackfabric.engine.timeline import Sent
from rackfabric.routing.router import CutError
from rackfabric.topology.cluster import Fault


class Network:
    """Carries streams. `planner` holds the routes in use, which lag each fault by its reroute delay."""

    def __init__(self, events: EventQueue, planner: Planner, faults: Sequence[Fault], detailed: bool) -> None:
        self.moved: list[Sent] = []
        self.blocked: dict[Stream, CutError] = {}  # streams that the present routes cannot carry
        self._events, self._faults, self._detailed = events, faults, detailed
        self._planners: dict[tuple[Fault, ...], Planner] = {(): planner}
        self._pools: list[Pool] = []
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
        resources = self.planner.router.resources
        self.contention = Contention(
            resources.capacity if known == real else resources.capacity_in(self.actual.cluster)
        )

    def change(self) -> None:
        """Take in the faults and repairs due now, and move the streams under way to the routes in use."""
        streams = self._drain(list(self._pools)) + list(self.blocked)
        self.blocked = {}
        self._follow_faults()
        self._fill([stream for stream in streams if stream.done or self._routed(stream)])

    def _routed(self, stream: Stream) -> bool:
        try:
            stream.load = self.planner.load(stream.load.phase)
        except CutError as error:
            self.blocked[stream] = error
            return False
        stream.column = self.contention.number((stream.load, stream.efficiency))
        return True

    def send(self, stream: Stream, when_done: Action) -> None:
        """Start a stream now. Those that start at one moment are let in together, for one solve."""
        self._when_done[stream] = when_done
        if not self._entering:
            self._events.at(self._events.now_s, self._let_in)
        self._entering.append(stream)

    def _let_in(self) -> None:
        streams, self._entering = list(filter(self._routed, self._entering)), []
        meet = self.contention.meet
        met = [
            pool
            for pool in self._pools
            if any(meet(stream.column, other.column) for stream in streams for other in pool.streams)
        ]
        self._fill([*self._drain(met), *streams])

    def _drain(self, pools: list[Pool]) -> list[Stream]:
        """Bring pools up to now, dissolve them, and return their streams."""
        for pool in pools:
            pool.settle(self._events.now_s, self.moved, self._detailed)
            self._pools.remove(pool)
        return [stream for pool in pools for stream in pool.streams]

    def _fill(self, streams: list[Stream]) -> None:
        """Let the finished streams go, and pool the rest."""
        now_s, going = self._events.now_s, []
        for stream in streams:
            if stream.done:
                self._events.at(now_s, self._when_done.pop(stream))
            else:
                going.append(stream)
        for together in pooled(going, self.contention):
            pool = Pool(together, self.contention, now_s, self.planner.tolerance)
            self._pools.append(pool)
            self._events.at(pool.next_s, partial(self._arrive, pool))

    def _arrive(self, pool: Pool) -> None:
        if pool in self._pools:
            self._fill(self._drain([pool]))
