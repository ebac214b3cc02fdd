"""What a phase asks of the network, GPU by GPU, and the least time that any routes could take for it."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from rackfabric.base.arrays import Floats, Ints, distinct, distinct_pairs, ratio, row_sums, sum_by
from rackfabric.collectives.traffic import AllPairs, Pairs, Pattern, ThroughSwitch
from rackfabric.routing.clos import ClosFabric
from rackfabric.routing.loads import Routed, load_hbm, load_links
from rackfabric.routing.recorder import LoadRecorder, remainder
from rackfabric.routing.resources import NETWORK_OF_TIER
from rackfabric.routing.router import Router
from rackfabric.topology.wiring import Mesh, Stage


class NoPathError(Exception):
    """One method of balancing has no path for some of the traffic. Another may have one."""


class Demand:
    """The traffic of `patterns` at the GPUs that may carry it. Rates are after each network's `efficiency`.

    `gpus` ascend, and are all that may relay in the domains that the traffic touches. `domain` numbers
    those domains from 0. `inside` and `across` are [out, in] x `gpus` of the bytes that stay in a GPU's
    domain and that do not.
    """

    def __init__(
        self,
        router: Router,
        patterns: Sequence[Pattern],
        efficiency: Sequence[float],
    ) -> None:
        self.router, self.efficiency = router, np.array(efficiency, np.float64)
        self.given = patterns
        self.movable = [p for p in patterns if p.count and not isinstance(p, ThroughSwitch)]
        self._fixed = [p for p in patterns if p.count and isinstance(p, ThroughSwitch)]
        self.patterns = [*self.movable, *self._fixed]
        ends = np.concatenate([pattern.endpoints for pattern in self.patterns])
        relays = router.relays_in(distinct(router.domain[ends])[0])
        self.gpus = np.sort(relays[relays >= 0])
        self.domain = distinct(router.domain[self.gpus])[1]
        self.domains = int(self.domain.max()) + 1
        self.inside, self.across = self.at_gpus(self.patterns)

    @property
    def nics(self) -> ClosFabric:
        assert self.router.scale_out, "only traffic between domains uses NICs"
        return self.router.scale_out

    def place_of(self, gpus: Ints) -> Ints:
        return gpus if len(self.gpus) == self.router.cluster.gpus else self.gpus.searchsorted(gpus)

    def at_gpus(self, patterns: Sequence[Pattern]) -> tuple[Floats, Floats]:
        """Return `inside` and `across` for some patterns."""
        total, inside = np.zeros((2, 2, len(self.gpus)))
        for pattern in patterns:
            for sums, (gpus, sent, received) in (
                (total, pattern.crossing()),
                (inside, pattern.staying(self.router.domain)),
            ):
                place = self.place_of(gpus)
                sums[0][place] += sent
                sums[1][place] += received
        return inside, remainder(total, inside)

    def by_domain(self, values: Floats) -> Floats:
        """Sum rows of a value for each GPU to rows of one for each domain."""
        return np.array([sum_by(self.domain, row, self.domains) for row in values])

    def rate(self, resources: Ints) -> Floats:
        """Return the useful bytes a second of some resources."""
        table = self.router.resources
        rates: Floats = table.capacity[resources] * self.efficiency[NETWORK_OF_TIER[table.tier[resources]]]
        return rates

    def busy_s(self, routed: Routed) -> Floats:
        return ratio(routed.amounts, self.rate(routed.rows))

    def time_s(self, routed: Routed) -> float:
        return float((routed.busiest_s(self.router.resources) / self.efficiency).max())

    @cached_property
    def scale_up_rate(self) -> Floats:
        cluster, wiring = self.router.cluster, self.router.cluster.wiring
        if isinstance(wiring.scale_up, Stage) and not cluster.has_damaged_scale_up:
            stage, capacity = wiring.scale_up, self.router.resources.capacity.base
            own = capacity[stage.first_bundle : stage.first_bundle + stage.upper.size].reshape(
                stage.upper.shape
            )
            healthy = wiring.shared(("scale-up rates", cluster.settings.routing), lambda: row_sums(own))
            return healthy[self.gpus] * float(self.efficiency[0])
        bundles = wiring.scale_up_bundles(self.gpus)
        rates = self.router.resources.capacity.ascending(bundles.ravel()).reshape(bundles.shape)
        if isinstance(wiring.scale_up, Mesh):
            rates *= np.isin(wiring.bundles.target[bundles], self.gpus)
        return row_sums(rates) * float(self.efficiency[0])

    @cached_property
    def nic_bundles(self) -> Ints:
        """[out, in] x GPUs x planes."""
        nics = self.router.scale_out
        if nics is None:
            return np.zeros((2, len(self.gpus), 0), np.int64)
        return np.stack([nics.bundles(first, self.gpus) for first in (nics.first_up, nics.first_down)])

    @cached_property
    def whole_nic_rate(self) -> Floats:
        """GPUs x planes. A cable fails or slows in both directions, so one serves for both."""
        return self.rate(self.nic_bundles[0])

    @cached_property
    def nic_rate(self) -> Floats:
        """GPUs x planes of each GPU's part of its NICs, so that a domain's sum counts a shared NIC once."""
        return self.own_part(self.whole_nic_rate)

    @cached_property
    def _sharers(self) -> Ints:
        return self.router.cluster.wiring.nic_sharers(self.gpus, self.domain)

    def own_part(self, of_nics: Floats) -> Floats:
        """Divide each NIC's value equally among the GPUs that share it. The last axes are GPUs x planes."""
        return of_nics if self.router.cluster.wiring.gpus_per_nic == 1 else of_nics / self._sharers[:, None]

    @cached_property
    def across_nics(self) -> Floats:
        """`across`, evened out among the GPUs that share NICs. It is what each asks of its `nic_rate`."""
        wiring = self.router.cluster.wiring
        if wiring.gpus_per_nic == 1:
            return self.across
        together = distinct_pairs(self.domain, wiring.nic_holder(self.gpus))[2]
        return np.array([sum_by(together, row, 0)[together] / self._sharers for row in self.across])

    def network_bounds_s(self, inside: Floats, across: Floats) -> Floats:
        """Return the least time on scale-up for the traffic inside domains, and on NICs for the rest."""
        nics = self.by_domain(row_sums(self.nic_rate)[None, :])
        return np.array([ratio(inside, self.scale_up_rate).max(), ratio(self.by_domain(across), nics).max()])

    @cached_property
    def bounds_s(self) -> Floats:
        return self.network_bounds_s(self.inside, self.across)

    @cached_property
    def bound_s(self) -> float:
        """The least time by the links around each GPU and each domain, and by HBM."""
        return self.bound_if_faster_s(1.0, 1.0)

    def bound_if_faster_s(self, scale_up: float, nics: float) -> float:
        """Return `bound_s` with the rates of scale-up and of the NICs multiplied by these factors."""
        rate = scale_up * self.scale_up_rate + nics * self._all_nics_rate
        at_gpus_s = ratio(self.inside + self.across, rate).max()
        return float(max(*self.bounds_s / (scale_up, nics), at_gpus_s, self._hbm_bound_s))

    @cached_property
    def _all_nics_rate(self) -> Floats:
        return row_sums(self.whole_nic_rate)

    @cached_property
    def _hbm_bound_s(self) -> float:
        if not self.router.cluster.settings.gpu.hbm_rate:
            return 0.0
        moved = (self.inside + self.across).sum(axis=0)
        return float(ratio(moved, self.rate(self.router.resources.first_hbm + self.gpus)).max())

    @property
    def unaided_s(self) -> float:
        """The time that the busiest GPU needs if only its own NICs carry its traffic."""
        return float(ratio(self.across_nics, row_sums(self.nic_rate)).max())

    def uplink_bound_s(self) -> float:
        """Return the least time by the uplinks of each set of domains that have switches to themselves."""
        from scipy.sparse import coo_array
        from scipy.sparse.csgraph import connected_components

        bound_s, level, cluster = 0.0, self.router.scale_out, self.router.cluster
        nodes, side, side_of_gpu = self.gpus, self.domain, self.domain
        while isinstance(level, ClosFabric) and isinstance(level.above, ClosFabric):
            sides = int(side.max()) + 1
            nodes, switch = distinct(level.stage.upper[nodes - level.stage.first_lower].ravel())
            ends = np.repeat(side, level.lanes), sides + switch
            joins = coo_array((np.ones(len(switch)), ends), shape=(sides + len(nodes),) * 2)
            count, joined = connected_components(joins, directed=False)
            if count == 1:
                break
            side, side_of_gpu, level = joined[sides:], joined[side_of_gpu], level.above
            uplinks = self.rate(level.bundles(level.first_up, nodes - level.stage.first_lower)).sum(axis=1)
            side_of, crossing = np.zeros(cluster.gpus, np.int64), np.zeros((2, count))
            side_of[self.gpus] = side_of_gpu
            for pattern in self.movable:
                touched, leaves, enters = pattern.crossing(side_of)
                crossing[:, touched] += leaves, enters
            bound_s = max(bound_s, float(ratio(crossing, sum_by(side, uplinks, count)).max()))
        return bound_s

    def routed(self, movable: Sequence[Pairs | AllPairs]) -> Routed:
        """Return the loads that no routes can change, and those of `movable` on the plain routes."""
        return Routed.of(self.recorded(movable))

    def recorded(self, movable: Sequence[Pairs | AllPairs]) -> LoadRecorder:
        """Return the loads of `routed` in a recorder, to which more can be added."""
        recorder = LoadRecorder(self.router.resources.count)
        for pattern in (*self._fixed, *movable):
            load_links(self.router, pattern, recorder)
        for pattern in self.patterns:
            load_hbm(self.router, pattern, recorder)
        return recorder

    def pairs(self) -> Pairs:
        """Return the movable traffic between indices into `gpus`, one transfer for each pair."""
        pairs = Pairs.joined([part for pattern in self.movable for part in pattern.listed()]).merged()
        return Pairs(self.place_of(pairs.source), self.place_of(pairs.target), pairs.amount)
