"""A phase after routing: what it puts on each resource, and how long that takes alone.

Everything is for one byte of the collective's size, since time is linear in size when all flows start
together. So one routing and one solve serve a whole sweep.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from math import prod
from operator import truediv
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from rackfabric.base.approximations import THRESHOLDS
from rackfabric.base.arrays import Bools, Floats, Ints, PatchedArray, distinct, groups_in_order, ratio, slices
from rackfabric.collectives.schedule import Phase
from rackfabric.collectives.traffic import AllPairs, Pairs, ThroughSwitch
from rackfabric.engine.planning.bottleneck import Bottleneck, busiest, hottest
from rackfabric.engine.planning.bounds import most_link_bytes_per_s
from rackfabric.engine.planning.hops import short_hops_s
from rackfabric.engine.planning.packets import PacketEffects, has_packet_effects
from rackfabric.library.timing import Efficiency
from rackfabric.routing.loads import Routed, all_listed, flow_loads, summed_loads
from rackfabric.routing.recorder import Hashes, rehash, uniform
from rackfabric.routing.resources import HBM, NETWORKS, RESOURCE_TIERS
from rackfabric.routing.router import Router
from rackfabric.topology.wiring import NIC

if TYPE_CHECKING:
    from scipy.sparse import csc_array, csr_array

    from rackfabric.solver.resumable import TimeSteps

_LEAST_UNEVENNESS, _MOST_UNEVENNESS = 0.002, 0.02
_TIME_STEPS = 400  # in the time that a stepped phase would take if it were paced
_FLOWS_AT_ONCE = 50_000  # Before equal rows are merged, a striped flow has hundreds of entries.
_PROBES = 3  # With only one, two of a million unequal rows could well have the same hash.


def hashed(values: Floats) -> Hashes:
    """Return the same hash for numbers that differ only by rounding, but for a rare few at a boundary."""
    bits = np.ascontiguousarray(values, np.float64).view(np.uint64)
    return rehash((bits + np.uint64(1 << 10)) >> np.uint64(11), 0)


def probe_values(count: int) -> Floats:
    """Return fixed random numbers from 1 to 2. Only equal rows have equal products with them."""
    return 1 + uniform(rehash(np.arange(count, dtype=np.uint64), 0))


def _equal_rows(flows: int, carried: Callable[[Floats], Floats]) -> tuple[Ints, Ints]:
    """Group the resources that carry the same bytes for random sizes of the flows.

    Return the first of each group, and each one's group. In this order, the solver is a fifth faster.
    """
    hashes = [hashed(carried(sizes)) for sizes in probe_values(_PROBES * flows).reshape(_PROBES, -1)]
    return groups_in_order(np.bitwise_xor.reduce(hashes))


class DistinctRows(NamedTuple):
    """A matrix of resources x flows without its repeated rows. Its row i is `usage[kind[i]]`.

    A flow that is striped over every spine crosses hundreds of resources, of which about ten differ.
    """

    kind: Ints
    usage: "csr_array[np.float64]"


class Usage:
    """One column of the solver: one unit of some work puts `per_unit` on the ascending resources `rows`."""

    def __init__(self, router: Router, rows: Ints, per_unit: Floats) -> None:
        self.router, self.rows, self.per_unit = router, rows, per_unit

    def payload_rates(self, efficiency: Efficiency, capacity: PatchedArray | None = None) -> Floats:
        """Return the useful bytes a second that each of `rows` can carry.

        By default the resources have the capacities for which the routes were made.
        """
        resources = self.router.resources
        rates: Floats = (resources.capacity if capacity is None else capacity).ascending(self.rows)
        for network, part in resources.by_network(self.rows):
            rates[part] *= efficiency[network]
        return rates

    def busy_s(self, efficiency: Efficiency, capacity: PatchedArray | None = None) -> Floats:
        """Return the seconds that one unit keeps each of `rows` busy; inf on a dead one."""
        rates = self.payload_rates(efficiency, capacity)
        with np.errstate(divide="ignore"):
            return np.divide(self.per_unit, rates, out=rates)

    def tiers(self, places: Ints | slice = slice(None)) -> Ints:
        """Return the tier of each of `rows[places]`."""
        return self.router.resources.tier[self.rows[places]]

    def is_between_switches(self, places: Ints | slice = slice(None)) -> Bools:
        tier = self.tiers(places)
        is_between: Bools = (tier > NIC) & (tier < HBM)
        return is_between

    @cached_property
    def flows_per_unit(self) -> Floats:
        """For each of `rows`, the weight with which this column gets the share that its flows would."""
        return self._flows() / self.per_unit

    def _flows(self) -> Floats:
        return np.ones(len(self.rows))

    @cached_property
    def peers(self) -> float:
        """The number of flows that one rank has at once."""
        return 1.0

    def weight(self, place: int, rival_peers: float) -> float:
        """Return the column's weight at its bottleneck `rows[place]`, where rivals have `rival_peers`."""
        return float(self.flows_per_unit[place])


class Load(Usage):
    """One phase on its routes, as a column whose unit is a byte of the collective's size.

    `router` knows the cluster's faults, and which GPUs may relay for the job. `legs_s` is legs x networks:
    the time for which each leg alone keeps the busiest resource of each network busy.
    """

    def __init__(self, router: Router, phase: Phase, routed: Routed, legs_s: Floats) -> None:
        super().__init__(router, routed.rows, routed.amounts)
        self.phase, self.routed, self.legs_s = phase, routed, legs_s
        self.wire_latency_s, self.relayed, self.estimated = routed.latency_s, routed.relayed, routed.estimated
        self.borrowed = False  # whether GPUs outside the job relay
        self.balanced = False  # whether balancing changed the routes
        self.has_many_flows = False  # whether `auto` sharing has found too many to simulate exactly
        self.routing_gap = 0.0  # how much faster the best routes might be, as a share of the time
        # For each tier, the share of the time that would remain if its rate doubled and relays used that.
        self.left_if_doubled: dict[str, float] = {}
        self.network_s = routed.busiest_s(router.resources)
        self._network_s: list[float] = self.network_s.tolist()
        depths = np.array([leg.depth for leg in phase.legs])[:, None]
        self._unpipelined_legs_s: list[list[float]] = (legs_s.reshape(-1, len(NETWORKS)) * depths).tolist()
        self.aggregated_s: dict[Efficiency, float] = {}  # the cache of `classes.aggregated_s`
        self._finish_s: dict[tuple[Efficiency, float], Floats] = {}
        self._bottlenecks: dict[Efficiency, Bottleneck] = {}

    @property
    def has_flows(self) -> bool:
        """Whether each pair can move at a rate of its own. A phase that the library schedules cannot."""
        return not (self.phase.pipelined or self.borrowed or self.balanced)

    @property
    def is_stepped(self) -> bool:
        """Whether its flows move in time steps. Classes would miss the few listed flows that end last."""
        return (
            self.has_many_flows
            and all(isinstance(leg.pattern, Pairs) for leg in self.phase.legs)
            and (self.phase.flows <= THRESHOLDS.stepped_flows or self.peers < THRESHOLDS.stepped_peers)
        )

    def time_steps(
        self, efficiency: Efficiency, size_bytes: float, from_s: float = 0.0
    ) -> "TimeSteps | None":
        from rackfabric.solver.resumable import TimeSteps

        length_s = size_bytes * self.paced_s(efficiency) / _TIME_STEPS
        return TimeSteps(from_s, length_s) if self.is_stepped else None

    @cached_property
    def short_hops_s(self) -> float:
        return short_hops_s(self.router, self.phase, self.routed)

    @cached_property
    def packet_effects(self) -> PacketEffects | None:
        cluster = self.router.cluster
        if cluster.ideal or not (
            self._network_s[1] and has_packet_effects(cluster.topology, cluster.settings)
        ):
            return None
        return PacketEffects(self.router.resources, self.phase, self.routed)

    def paced_s(self, efficiency: Efficiency) -> float:
        """Return the seconds for each byte when everything moves in step."""
        return float(max(map(truediv, self._network_s, efficiency)))

    def unpipelined_s(self, efficiency: Efficiency) -> float:
        """Return the seconds for each byte if each hop waited for all of the hop before."""
        return float(sum(max(map(truediv, leg_s, efficiency)) for leg_s in self._unpipelined_legs_s))

    @cached_property
    def pairs(self) -> Pairs:
        """Every flow, for fair sharing."""
        return Pairs.joined(
            [
                all_listed(leg.pattern).scaled(leg.times)
                for leg in self.phase.legs
                if not isinstance(leg.pattern, ThroughSwitch)
            ]
        )

    @cached_property
    def flow_usage(self) -> DistinctRows:
        """`rows` x flows: the payload bytes that one byte of each flow puts on each resource."""
        return self._usage_of_few() if self.pairs.count <= _FLOWS_AT_ONCE else self._usage_of_many()

    def _usage_of_many(self) -> DistinctRows:
        """Find the equal rows first, from summed loads, so that only one of each is ever written out."""
        from scipy.sparse import hstack

        pairs, router = self.pairs, self.router
        first, kind = _equal_rows(
            pairs.count, lambda sizes: summed_loads(router, replace(pairs, amount=sizes)).at(self.rows)
        )
        kept = np.zeros(router.resources.count, np.bool_)
        kept[self.rows[first]] = True
        parts = [
            flow_loads(router, pairs.source[flows], pairs.target[flows], kept).columns()[self.rows[first]]
            for flows in slices(pairs.count, _FLOWS_AT_ONCE)
        ]
        return DistinctRows(kind, hstack(parts, format="csr"))

    def _usage_of_few(self) -> DistinctRows:
        """Write out every row, and then merge the equal ones. That routes the flows once, not four times."""
        from scipy.sparse import csc_array

        whole = flow_loads(self.router, self.pairs.source, self.pairs.target).columns()
        # A share too small to show in the summed loads has no row, and no effect.
        resources, resource = distinct(whole.indices)
        row, is_known = self.places_of(resources)
        entries = whole.data * is_known[resource], row[resource], whole.indptr
        usage = csc_array(entries, (len(self.rows), whole.shape[1]))
        usage.eliminate_zeros()
        first, kind = _equal_rows(self.pairs.count, lambda sizes: np.asarray(usage @ sizes))
        return DistinctRows(kind, usage[first].tocsr())

    def carried(self, flow_bytes: Floats, places: Ints | slice = slice(None)) -> Floats:
        """Return the payload bytes on `rows[places]` when each flow sends so many."""
        return np.asarray(self.flow_usage.usage @ flow_bytes)[self.flow_usage.kind[places]]

    def probed(self) -> Floats:
        """Return the load for random sizes of the flows. Only resources with the same flows get the same."""
        carried = np.zeros(len(self.rows))
        for pattern in (leg.pattern for leg in self.phase.legs):
            if isinstance(pattern, Pairs):
                probe = summed_loads(self.router, replace(pattern, amount=probe_values(pattern.count)))
            else:
                sends, receives = probe_values(2 * len(pattern.member)).reshape(2, -1)
                sends, receives = sends * (pattern.sends > 0), receives * (pattern.receives > 0)
                probe = summed_loads(self.router, replace(pattern, sends=sends, receives=receives))
            carried += probe.at(self.rows)
        return carried

    def places_of(self, resources: Ints) -> tuple[Ints, Bools]:
        """Return the index of each resource in `rows`, and whether it is in `rows` at all."""
        place = np.minimum(self.rows.searchsorted(resources), len(self.rows) - 1)
        return place, self.rows[place] == resources

    @cached_property
    def _flow_sizes(self) -> tuple[float, float]:
        """The smallest flow and the largest."""
        smallest, largest = np.inf, 0.0
        for leg in self.phase.legs:
            pattern = leg.pattern
            factors = [pattern.amount] if isinstance(pattern, Pairs) else [pattern.sends, pattern.receives]
            if isinstance(pattern, Pairs | AllPairs) and all(factor.any() for factor in factors):
                smallest = min(smallest, leg.times * prod(factor[factor > 0].min() for factor in factors))
                largest = max(largest, leg.times * prod(factor.max() for factor in factors))
        return smallest, largest

    @cached_property
    def has_equal_flows(self) -> bool:
        smallest, largest = self._flow_sizes
        return bool(largest <= smallest * (1 + 1e-13))

    def fair_s(self, efficiency: Efficiency, tolerance: float) -> float:
        """Return the seconds for each byte under max-min sharing."""
        # The slowest max-min rate never falls when a flow ends. So equal flows all end by the time that
        # the busiest link needs, and no solve is needed.
        if self.has_equal_flows:
            return self.paced_s(efficiency)
        return float(self.fair_finish_s(efficiency, tolerance).max())

    def fair_finish_s(self, efficiency: Efficiency, tolerance: float) -> Floats:
        """Return when each flow ends under max-min sharing, for each byte."""
        if (efficiency, tolerance) not in self._finish_s:
            sizes = self.pairs.amount
            if self.has_equal_flows:  # The fastest flows end first, which changes no other flow's rate.
                from rackfabric.solver.batch import solve_equal_sizes

                finish_s = sizes * solve_equal_sizes(*self._problem_alone(efficiency))
            else:
                finish_s = self.flows_end_s(efficiency, tolerance, sizes, np.zeros(len(sizes)))
            self._finish_s[efficiency, tolerance] = finish_s
        return self._finish_s[efficiency, tolerance]

    def flows_end_s(
        self, efficiency: Efficiency, tolerance: float, sizes: Floats, starts_s: Floats
    ) -> Floats:
        """Return when each flow ends under max-min sharing, given its size and its start."""
        from rackfabric.solver.batch import solve
        from rackfabric.solver.resumable import Solver

        usage, capacity = self._problem_alone(efficiency)
        if not (steps := self.time_steps(efficiency, sizes.sum() / self.pairs.amount.sum())):
            return solve(usage, capacity, sizes, starts_s, tolerance)
        solver = Solver(capacity, tolerance)
        solver.add(usage, sizes, starts_s, steps)
        return solver.run_until(np.inf)[0].finish_s

    def fair_progress(self, efficiency: Efficiency, tolerance: float, times_s: Floats) -> list[Floats]:
        """Return what is left of each flow at some ascending times. Sizes and times are for each byte."""
        from rackfabric.solver.resumable import Solver

        if self.has_equal_flows:
            finish_s = self.fair_finish_s(efficiency, tolerance)
            return list(
                self.pairs.amount * np.maximum(1 - ratio(times_s[:, None], finish_s), 0) * (finish_s > 0)
            )
        usage, capacity = self._problem_alone(efficiency)
        solver = Solver(capacity, tolerance)
        flows = solver.add(usage, self.pairs.amount, steps=self.time_steps(efficiency, 1.0))
        lefts: list[Floats] = []
        for time_s in times_s.tolist():
            if solver.run_until(time_s):
                break
            lefts.append(solver.remaining(flows))
        return lefts + [np.zeros(self.pairs.count)] * (len(times_s) - len(lefts))

    def _problem_alone(self, efficiency: Efficiency) -> tuple["csc_array[np.float64]", Floats]:
        """Return the flows' usage of the resources that can fill, and the capacities of these."""
        rates = self.payload_rates(efficiency)
        # HBM holds a third of the entries, and is usually faster than all of a GPU's links together.
        rates[(self.tiers() == HBM) & (rates > most_link_bytes_per_s(self.router.cluster))] = np.inf
        kind, usage = self.flow_usage
        capacity = np.full(usage.shape[0], np.inf)
        np.minimum.at(capacity, kind, rates)
        can_fill = np.flatnonzero(capacity < np.inf)
        return usage[can_fill].tocsc(), capacity[can_fill]

    def tier_s(self, efficiency: Efficiency) -> dict[str, float]:
        """Return the seconds that one byte keeps the busiest resource of each tier busy."""
        busy_s = np.zeros(len(RESOURCE_TIERS))
        np.maximum.at(busy_s, self.tiers(), self.busy_s(efficiency))
        return {tier: time_s for tier, time_s in zip(RESOURCE_TIERS, busy_s.tolist(), strict=True) if time_s}

    @property
    def unevenness(self) -> float:
        """The relative difference in load up to which balanced resources count as one bottleneck."""
        return min(_LEAST_UNEVENNESS + 2 * self.routing_gap, _MOST_UNEVENNESS) if self.balanced else 0.0

    def busiest_tier(self, efficiency: Efficiency) -> str:
        """Return the tier of the bottleneck, without the work of naming it."""
        resources = self.router.resources
        blamed = hottest(resources, self.rows, self.busy_s(efficiency), self.unevenness)[1]
        return RESOURCE_TIERS[int(resources.tier[blamed])]

    def bottleneck(self, efficiency: Efficiency) -> Bottleneck:
        if efficiency not in self._bottlenecks:
            self._bottlenecks[efficiency] = busiest(
                self.router.resources, self.rows, self.busy_s(efficiency), self.unevenness
            )
        return self._bottlenecks[efficiency]

    @property
    def gpus(self) -> Ints:
        """The GPUs that send or receive, in ascending order."""
        return distinct(np.concatenate([leg.pattern.endpoints for leg in self.phase.legs]))[0]

    @cached_property
    def peers(self) -> float:
        return max(self.phase.flows / len(self.gpus), 1.0)

    def weight(self, place: int, rival_peers: float) -> float:
        """Weigh by connections: rings, trees and relays open one on each hop for each library channel.

        A rival with few peers would open several to each too, but is simulated as one flow for each peer. So
        the count is capped at `rival_peers`.
        """
        weight = super().weight(place, rival_peers)
        connections = min(self.router.cluster.settings.library.channels, rival_peers)
        if connections <= self.peers:
            return weight
        if self.phase.pipelined:
            return max(weight, connections / max(leg.times for leg in self.phase.legs))
        return weight * connections / self.peers if self.balanced else weight

    def _flows(self) -> Floats:
        if self.balanced:  # Balancing splits each flow over several routes, and the pieces share its weight.
            sent = sum(leg.pattern.crossing().leaves.sum() * leg.times for leg in self.phase.legs)
            flows_per_byte: float = self.phase.flows / sent
            return self.per_unit * flows_per_byte
        is_counted = all(isinstance(leg.pattern, Pairs | AllPairs) for leg in self.phase.legs)
        if is_counted and self.has_equal_flows and not (self.borrowed or self.estimated):
            return self.per_unit / self._flow_sizes[1]  # This saves routing it again.
        flows = np.zeros(len(self.rows))
        for leg in self.phase.legs:
            flows += summed_loads(self.router, leg.pattern.counted()).at(self.rows)
        return np.where(flows > 0, flows, 1.0)
