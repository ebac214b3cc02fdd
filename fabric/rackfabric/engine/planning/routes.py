"""Route each distinct phase once: on plain routes, and on balanced routes where they might be faster.

Plain routes follow the routing policy and ignore load. Balanced routes leave the busiest link least busy.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from rackfabric.base.arrays import Floats, Ints, ratio
from rackfabric.collectives.schedule import Phase
from rackfabric.collectives.traffic import Pattern
from rackfabric.engine.planning.bounds import BandwidthBounds
from rackfabric.engine.planning.load import Load
from rackfabric.library.timing import Efficiency, Mode, phase_time, software_latency_s
from rackfabric.routing.balance.best import NOTICEABLE, balance
from rackfabric.routing.balance.demand import Demand
from rackfabric.routing.borrowing import JobRoutes, route_job
from rackfabric.routing.loads import Routed, summed_loads
from rackfabric.routing.router import CutError, Router
from rackfabric.topology.cluster import Cluster, Fault
from rackfabric.topology.parts import Parts
from rackfabric.topology.wiring import NIC, SCALE_UP, TIERS, Mesh

_CLEARLY_SLOWER = 1.05
_SLOW_NIC_SHARE = 0.25  # A NIC with this share of its rate or less may cost balancing more than it carries.


@dataclass(frozen=True, eq=False)
class Relays:
    """The GPUs of one job, in ascending order. They may carry each other's traffic."""

    gpus: Ints


class Routes:
    """A cache of routed phases for one set of faults. In each method, `relays=None` lets any GPU relay."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster, settings = cluster, cluster.settings
        self.balances = settings.relay == "balanced"
        self._depends_on_load = self.balances or settings.routing.scale_out == "adaptive"
        self._plain: dict[tuple[Phase, Relays | None], Load | CutError] = {}
        self._borrowed_traffic: dict[Load, Routed] = {}
        self._demands: dict[tuple[Phase, Relays | None, float], Demand] = {}
        self._balanced: dict[Demand, Load] = {}
        self._avoiding_slow_links: dict[Load, Load] = {}
        self._bounds_s: dict[Phase, float] = {}
        self._own_bounds_s: dict[tuple[Phase, Relays], float] = {}

    @cached_property
    def router(self) -> Router:
        return Router(self.cluster)

    @cached_property
    def bounds(self) -> BandwidthBounds:
        return BandwidthBounds(self.cluster)

    def bound_s(self, phase: Phase) -> float:
        """Return the seconds for each byte that a phase takes at least, at the links' raw rates."""
        if phase not in self._bounds_s:
            self._bounds_s[phase] = self.bounds.phase_bound_s(phase)
        return self._bounds_s[phase]

    def own_nics_bound_s(self, phase: Phase, relays: Relays | None) -> float:
        """Return `bound_s` for only the NICs of a job's own GPUs, or 0 if the job might borrow others."""
        if relays is None or self.cluster.faults or self.cluster.wiring.rail.any():
            return 0.0
        if (phase, relays) not in self._own_bounds_s:
            self._own_bounds_s[phase, relays] = self.bounds.nics_bound_s(phase, relays.gpus)
        return self._own_bounds_s[phase, relays]

    def plain(self, phase: Phase, relays: Relays | None = None) -> Load:
        """Return a phase on the routes that ignore load, or raise CutError."""
        found = self._cached_plain(phase, relays)
        if found is None:
            try:
                found = self._route(phase, relays)
            except CutError as error:
                found = error
            self._plain[phase, relays if isinstance(found, CutError) or found.relayed else None] = found
        if isinstance(found, CutError):
            raise found
        return found

    def _cached_plain(self, phase: Phase, relays: Relays | None) -> Load | CutError | None:
        found = self._plain.get((phase, None))
        is_for_any_job = isinstance(found, Load) and not found.relayed
        return found if is_for_any_job else self._plain.get((phase, relays))

    def _route(self, phase: Phase, relays: Relays | None) -> Load:
        patterns = _patterns(phase)
        if relays is None:
            router, each, borrowed = JobRoutes(
                self.router, [summed_loads(self.router, p) for p in patterns], None
            )
        else:
            router, each, borrowed = route_job(self.router, patterns, relays.gpus)
        legs_s = np.array([routed.busiest_s(router.resources) for routed in each])
        load = Load(router, phase, Routed.joined([*each, borrowed] if borrowed else each), legs_s)
        if borrowed:
            load.borrowed, self._borrowed_traffic[load] = True, borrowed
        return load

    def fastest(
        self, phase: Phase, relays: Relays | None, mode: Mode, size_bytes: float, to_beat_s: float
    ) -> Load:
        """Return the routes on which a phase is fastest at one size, counting the latency of relays.

        Balancing is skipped if it could not bring the phase below `to_beat_s`.
        """

        def time_s(load: Load) -> float:
            return phase_time(mode, load, size_bytes).total_s

        def choices(routes: Routes) -> list[Load]:
            return routes._choices(phase, relays, mode, size_bytes, to_beat_s, time_s)

        return min(self._with_and_without_slow_links(choices), key=time_s)

    def for_bandwidth(self, phase: Phase, relays: Relays | None, efficiency: Efficiency) -> Load:
        """Return the routes on which a phase's bytes move fastest."""

        def choices(routes: Routes) -> list[Load]:
            plain = routes.plain(phase, relays)
            return [
                routes._best(phase, relays, efficiency) if routes._might_gain(plain, efficiency) else plain
            ]

        return min(self._with_and_without_slow_links(choices), key=lambda load: load.paced_s(efficiency))

    def _choices(
        self,
        phase: Phase,
        relays: Relays | None,
        mode: Mode,
        size_bytes: float,
        to_beat_s: float,
        time_s: Callable[[Load], float],
    ) -> list[Load]:
        """Return the plain routes, the best ones or both, leaving out any that cannot be the faster."""
        efficiency, software_s = mode.efficiency, software_latency_s(mode, phase)
        raw_bytes = size_bytes / efficiency.scale_up  # A `Demand` takes scale-up's efficiency as 1.
        hop_s = phase.steps.across * self.router.relay_latency_s if mode.counts_wires else 0.0
        if self.balances and self.cluster.faults and phase.steps.across and relays is None and size_bytes:
            # Try balancing first: with a slow NIC the plain routes lose, and they are slow to compute.
            demand = self._demand(phase, relays, efficiency)
            least_s, unaided_s = raw_bytes * demand.bound_s, raw_bytes * demand.unaided_s
            if software_s + least_s < to_beat_s and unaided_s > _CLEARLY_SLOWER * least_s + 2 * hop_s:
                best = self._best(phase, relays, efficiency)
                if time_s(best) <= software_s + unaided_s:
                    return [best]
        plain = self.plain(phase, relays)
        if not size_bytes or not self._might_gain(plain, efficiency):
            return [plain]
        least_s = raw_bytes * self._demand(phase, relays, efficiency).bound_s
        relaying_s = hop_s if self.balances and not plain.relayed else 0.0
        if (
            least_s + relaying_s >= size_bytes * plain.paced_s(efficiency)
            or software_s + least_s >= to_beat_s
        ):
            return [plain]
        return [plain, self._best(phase, relays, efficiency)]

    def _with_and_without_slow_links(self, choices: Callable[["Routes"], list[Load]]) -> list[Load]:
        """Also try the routes that avoid slow links, so that a slow link is never worse than a dead one."""
        loads = choices(self)
        if self._without_slow_links is not None:
            with suppress(CutError):
                others = [load for load in choices(self._without_slow_links) if not load.borrowed]
                for load in others:
                    if load not in self._avoiding_slow_links:
                        on_own_router = Load(self.router, load.phase, load.routed, load.legs_s)
                        on_own_router.balanced, on_own_router.left_if_doubled = True, load.left_if_doubled
                        self._avoiding_slow_links[load] = on_own_router
                loads += [self._avoiding_slow_links[load] for load in others]
        return loads

    def _might_gain(self, plain: Load, efficiency: Efficiency) -> bool:
        """Tell at little cost whether other routes could be faster."""
        if not self._depends_on_load or not len(plain.rows) or not self.bound_s(plain.phase):
            return False
        network = int((plain.network_s / efficiency).argmax())
        if network == 0:
            return plain.relayed or (self.balances and not self._has_one_route_inside)
        return network == 1 and plain.network_s[1] > self.bound_s(plain.phase) * (1 + NOTICEABLE)

    def _demand(self, phase: Phase, relays: Relays | None, efficiency: Efficiency) -> Demand:
        """Return a phase's balancing problem, cached by the ratio of the two networks' efficiencies."""
        key = (phase, relays, round(efficiency.scale_out / efficiency.scale_up, 12))
        if key not in self._demands:
            router = self.router
            if relays is not None:
                plain = self.plain(phase, relays)
                router = plain.router if plain.borrowed else router.relaying_through(relays.gpus)
            self._demands[key] = Demand(router, _patterns(phase), Efficiency(scale_out=key[2]))
        return self._demands[key]

    def _best(self, phase: Phase, relays: Relays | None, efficiency: Efficiency) -> Load:
        """Return a phase on the best routes that can be found, which may be the plain ones."""
        demand = self._demand(phase, relays, efficiency)
        if demand in self._balanced:
            return self._balanced[demand]
        plain = cache(lambda: self.plain(phase, relays).routed)
        borrowed = None if relays is None else self._borrowed_traffic.get(self.plain(phase, relays))
        routed, bound_s = balance(demand, plain() if self._cached_plain(phase, relays) else plain, borrowed)
        if self._cached_plain(phase, relays) and routed is plain():
            load = self.plain(phase, relays)
        else:
            load = Load(demand.router, phase, routed, _legs_s(demand, routed))
            load.balanced, load.borrowed = True, borrowed is not None
            if self.balances and not load.borrowed:
                load.left_if_doubled = {
                    TIERS[SCALE_UP]: demand.bound_if_faster_s(2, 1) / demand.bound_s,
                    TIERS[NIC]: demand.bound_if_faster_s(1, 2) / demand.bound_s,
                }
        load.routing_gap = max(1 - bound_s / demand.time_s(routed), 0.0)
        self._balanced[demand] = load
        return load

    @cached_property
    def _has_one_route_inside(self) -> bool:
        """Whether every domain is on healthy switches, so that balancing cannot help inside it."""
        return not (isinstance(self.cluster.wiring.scale_up, Mesh) or self.cluster.has_damaged_scale_up)

    @cached_property
    def _without_slow_links(self) -> "Routes | None":
        if not self.balances or not len(slow := slow_links(self.cluster, self.bounds)):
            return None
        parts = Parts(self.cluster.wiring, np.zeros(len(slow), np.int64), slow, False, str)
        return Routes(self.cluster.with_faults([Fault("slow links", parts)]))


def slow_links(cluster: Cluster, bounds: BandwidthBounds) -> Ints:
    """Return the degraded links that may be better left unused, under routing policies that see link rates.

    These are very slow NICs, and scale-up links that are slower than their GPU's NICs. Without such scale-up
    links, a pair falls back to scale-out.
    """
    wiring, health, routing = cluster.wiring, cluster.link_health, cluster.settings.routing
    gpu = wiring.bundles.source[wiring.links.bundle[health.rows]]
    links, left, gpu = (x[gpu < cluster.gpus] for x in (health.rows, health.values, gpu))
    is_nic = wiring.link_tier[links] == NIC
    nics: Ints = links[
        is_nic & (left > 0) & (left <= _SLOW_NIC_SHARE) & (routing.scale_out in ("spray", "adaptive"))
    ]
    if routing.scale_up != "topology-aware" or cluster.settings.scale_up.design == "pcie":
        return nics
    is_mesh = isinstance(wiring.scale_up, Mesh)
    rate = wiring.links.rate_bytes_per_s[links] * left if is_mesh else bounds.scale_up[gpu][:, 0]
    is_slow = ~is_nic & (rate > 0) & (rate < bounds.nics_of(gpu)[:, 0])
    whole_gpus = wiring.links_of(wiring.scale_up_bundles(np.unique(gpu[is_slow])).ravel())[0]
    return np.append(nics, links[is_slow] if is_mesh else whole_gpus)


def _patterns(phase: Phase) -> list[Pattern]:
    return [leg.pattern if leg.times == 1 else leg.pattern.scaled(leg.times) for leg in phase.legs]


def _legs_s(demand: Demand, routed: Routed) -> Floats:
    """Estimate `Load.legs_s` for legs that were balanced together: they divide scale-out's time."""
    network_s = routed.busiest_s(demand.router.resources)
    if len(demand.given) == 1:
        return network_s
    legs_s = np.zeros((len(demand.given), len(network_s)))
    legs_s[:, :2] = [demand.network_bounds_s(*demand.at_gpus([pattern])) for pattern in demand.given]
    legs_s[:, 1] *= ratio(network_s[1:2], demand.bounds_s[1:])
    return legs_s
