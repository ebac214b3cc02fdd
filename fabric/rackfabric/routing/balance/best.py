"""Find a phase's best routes, trying the cheap methods first and stopping as soon as a bound is met."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from rackfabric.base.arrays import Floats, Ints, distinct
from rackfabric.collectives.traffic import Pairs
from rackfabric.routing.balance import relaying
from rackfabric.routing.balance.demand import Demand, NoPathError
from rackfabric.routing.balance.paths import Paths, size_above_leaves
from rackfabric.routing.clos import ClosFabric
from rackfabric.routing.loads import Routed, load_links
from rackfabric.routing.recorder import LoadRecorder
from rackfabric.topology.wiring import NIC, TIERS, Mesh

NOTICEABLE = 1e-3  # a smaller gain is not worth leaving the plain routes for
_WORTH_A_SEARCH = 0.01
# A search is limited by counts and not by the clock, so that the same input gives the same routes. Work
# is arcs x targets, about a nanosecond each. `adaptive` routing may do ten times as much.
_MOST_WORK_A_ROUND, _MOST_WORK = 4e6, 1e9
_MOST_ROUNDS = 1_000
_LARGE_GPUS = 4_000  # On a cluster this large, every attempt at balancing takes a noticeable time.


class Balanced(NamedTuple):
    """The best routes found, and a lower bound on the time."""

    routed: Routed
    bound_s: float


def balance(demand: Demand, plain: Routed | Callable[[], Routed], loans: Routed | None = None) -> Balanced:
    """Return the best routes for a phase.

    `plain` are the routes that ignore load, which may be the best. Given as a function, they are found only
    if needed. `loans` are the loads on borrowed NICs, which `plain` includes and no routes can change.
    """
    return _Balancer(demand, plain, loans).run()


class _Balancer:
    def __init__(self, demand: Demand, plain: Routed | Callable[[], Routed], loans: Routed | None) -> None:
        self._demand, self._loans, self._router = demand, loans, demand.router
        self._plain = plain if callable(plain) else lambda: plain
        self._best = None if callable(plain) else plain
        self._best_s = demand.time_s(self._best) if self._best else np.inf
        self._bound_s = max(demand.bound_s, demand.time_s(loans) if loans else 0.0)
        self._adaptive = self._router.policy.scale_out == "adaptive"

    def run(self) -> Balanced:
        demand, policy = self._demand, self._router.policy
        relays, crosses = self._router.cluster.settings.relay == "balanced", bool(demand.across.any())
        # Equal stripes and hashes are baselines that ignore load, so they are not balanced around faults.
        follows_load = policy.scale_out in ("spray", "adaptive") or not crosses
        chooses_paths = relays and follows_load and policy.scale_up == "topology-aware"
        # `relaying` bounds scale-up's loads only on healthy switches. Elsewhere the exact search goes first.
        searches_first = chooses_paths and self._hops > 1 and self._rounds_between_gpus > 0
        relays_in_bulk = relays and crosses and not searches_first
        is_large, has_plain = len(demand.gpus) > _LARGE_GPUS, self._best is not None
        # With damage in most domains nearly all traffic is relayed anyway, so relaying all is quicker.
        damaged_nics = np.count_nonzero(demand.whole_nic_rate < demand.whole_nic_rate.max(initial=0))
        all_first = is_large and damaged_nics > demand.domains / 2
        # Each attempt is made only while the best so far is more than its gap above the bound.
        small_gap = _WORTH_A_SEARCH if is_large else NOTICEABLE
        attempts = (
            (crosses and has_plain, small_gap, self._bound_by_uplinks),
            (relays_in_bulk and follows_load and all_first, small_gap, self._relay_all),
            (relays_in_bulk, NOTICEABLE if not all_first else small_gap, self._relay_overflow),
            (crosses and not has_plain, small_gap, self._bound_by_uplinks),
            (not has_plain, small_gap, self._take_plain),
            (relays_in_bulk and follows_load and not all_first, small_gap, self._relay_all),
            (chooses_paths, _WORTH_A_SEARCH, self._search_with_relays),
            (self._adaptive and crosses, _WORTH_A_SEARCH, self._search_between_leaves),
        )
        for applies, gap, attempt in attempts:
            if applies and self._best_s > self._bound_s * (1 + gap):
                with suppress(NoPathError):
                    attempt()
        assert self._best
        return Balanced(self._best, self._bound_s if follows_load else self._best_s)

    def _offer(self, routed: Routed) -> None:
        """Keep the best mixture of these routes and the best so far."""
        if self._loans and not routed.at(self._loans.rows).any():
            routed = Routed.joined([routed, self._loans])
        self._best = _best_mixture(self._demand, self._best, routed) if self._best else routed
        self._best_s = self._demand.time_s(self._best)

    def _take_plain(self) -> None:
        """Like `_offer`, except that the plain routes win a tie."""
        plain = self._plain()
        self._best = _best_mixture(self._demand, plain, self._best) if self._best else plain
        self._best_s = self._demand.time_s(self._best)

    def _relay_overflow(self) -> None:
        if routed := relaying.with_overflow_relayed(self._demand):
            self._offer(routed)

    def _relay_all(self) -> None:
        self._offer(relaying.with_all_relayed(self._demand))

    def _bound_by_uplinks(self) -> None:
        self._bound_s = max(self._bound_s, self._demand.uplink_bound_s())

    def _rounds(self, arcs: int, targets: int, uses: int) -> int:
        """Return how many rounds a search of this size may take; 0 if it is too large."""
        work = (arcs * max(targets, 16) + 4 * uses) / (10 if self._adaptive else 1)
        return min(int(_MOST_WORK / work), _MOST_ROUNDS) if work <= _MOST_WORK_A_ROUND else 0

    def _search(self, paths: Paths, traffic: Pairs, fixed: Routed, rounds: int, exact: bool) -> Routed:
        """Return the loads of `traffic`. With `exact`, no other paths exist, so the search's bound holds."""
        from rackfabric.routing.balance.search import search  # imports numba

        found = search(self._demand, paths, traffic, fixed, self._best, rounds, self._bound_s)
        if found is None:
            raise NoPathError
        if exact:
            self._bound_s = max(self._bound_s, found.bound_s)
        relays = self._router.cluster.settings.relay == "balanced"
        return Routed(found.rows, found.amounts, self._longest_latency_s(relays), relayed=relays)

    def _longest_latency_s(self, relays: bool) -> Floats:
        """A searched route may take a relay at each end, and on a dragonfly a detour as long as its path."""
        router, nics = self._router, self._router.scale_out
        inside_s, across_s = self._plain().latency_s
        if across_s and nics and self._adaptive and nics.above and not isinstance(nics.above, ClosFabric):
            across_s += across_s - 2 * nics.stage.latency_s
        if not relays:
            return np.array([inside_s, across_s])
        hop_s = router.relay_latency_s
        return np.array([max(inside_s, self._hops * hop_s), across_s and across_s + 2 * hop_s])

    @cached_property
    def _hops(self) -> int:
        """The scale-up hops that a path may make in a domain. On healthy switches a second gains nothing."""
        wiring, resources = self._router.cluster.wiring, self._router.resources
        damaged = (
            self._router.cluster.has_damaged_scale_up
            and resources.is_damaged(wiring.scale_up_bundles(self._demand.gpus)).any()
        )
        return 1 + isinstance(wiring.scale_up, Mesh) + bool(damaged)

    @cached_property
    def _scale_out_size(self) -> tuple[int, int]:
        if not self._demand.across.any():
            return 0, 0
        arcs, uses = size_above_leaves(self._router, self._demand.gpus)
        return arcs + self._demand.nic_bundles.size, uses

    @cached_property
    def _rounds_between_gpus(self) -> int:
        demand, (arcs, uses) = self._demand, self._scale_out_size
        targets = int(np.count_nonzero(demand.inside + demand.across, axis=1).min())
        inside = self._hops * 2 * self._router.cluster.wiring.scale_up_bundles(demand.gpus).size
        # A target is reached by the scale-up arcs of every sender's domain, and then only by its own.
        reaching = inside * (bool(arcs) + 1 / demand.domains)
        return self._rounds(int(arcs + reaching), targets, uses + inside) if demand.movable else 0

    def _search_with_relays(self) -> None:
        """Search between GPUs, which is exact. If that is too large, search between domains."""
        arcs, uses = self._scale_out_size
        if self._rounds_between_gpus:
            self._search_between_gpus(self._hops, self._rounds_between_gpus)
        elif arcs and (rounds := self._rounds(arcs, self._demand.domains, uses)):
            self._search_between_domains(rounds)

    def _search_between_gpus(self, hops: int, rounds: int) -> None:
        demand, paths = self._demand, Paths(self._router)
        sent = arrived = paths.add_nodes(len(demand.gpus))
        if demand.across.any():
            arrived = paths.over_scale_out(demand.gpus, paths.over_scale_up(demand.gpus, sent, hops))
        received = paths.over_scale_up(demand.gpus, arrived, hops)
        pairs, fixed = demand.pairs(), demand.routed([])
        is_local = demand.domain[pairs.source] == demand.domain[pairs.target]
        source = np.where(is_local, arrived[pairs.source], sent[pairs.source])
        traffic = Pairs(source, received[pairs.target], pairs.amount)
        self._offer(Routed.joined([fixed, self._search(paths, traffic, fixed, rounds, exact=True)]))

    def _search_between_domains(self, rounds: int) -> None:
        from scipy.sparse import coo_array

        demand, paths = self._demand, Paths(self._router)
        sent, leaving = paths.add_nodes(demand.domains), paths.add_nodes(len(demand.gpus))
        paths.add_arcs(sent[demand.domain], leaving)
        arrived, received = paths.over_scale_out(demand.gpus, leaving), paths.add_nodes(demand.domains)
        paths.add_arcs(arrived, received[demand.domain])
        between = coo_array(relaying.between_domains(demand, np.zeros((2, len(demand.gpus)))))
        traffic = Pairs(sent[between.row], received[between.col], between.data)
        fixed = demand.routed([pattern.within(self._router.domain) for pattern in demand.movable])
        across = self._search(paths, traffic, fixed, rounds, exact=True)
        carried = demand.own_part(across.at(demand.nic_bundles)).sum(axis=2)
        recorder = LoadRecorder(self._router.resources.count)
        relaying.load_to_and_from_relays(demand, demand.across, carried, recorder)
        self._offer(Routed.joined([fixed, across, Routed.of(recorder)]))

    def _search_between_leaves(self) -> None:
        """Keep the plain choice of NICs, and weigh only the paths above the leaves."""
        demand, router, nics = self._demand, self._router, self._router.scale_out
        settings = router.cluster.settings
        if nics is None or nics.above is None or settings.scale_out is None:
            return
        is_even = settings.scale_out.striping == "even" and settings.halls.count == 1
        if is_even and isinstance(nics.above, ClosFabric) and nics.above.is_healthy:
            return  # On a healthy and even Clos, spraying is already the best.
        arcs, uses = size_above_leaves(router, demand.gpus)
        if not (rounds := self._rounds(arcs, len(np.unique(nics.stage.upper[demand.gpus, 0])), uses)):
            return
        recorder = LoadRecorder(router.resources.count)
        recorder.between_leaves = []
        for pattern in demand.movable:
            load_links(router, pattern, recorder)
        pairs = Pairs.joined([Pairs(t.source, t.target, t.amount) for t in recorder.between_leaves]).merged()
        if not pairs.count:
            return
        plain, paths = self._plain(), Paths(router)
        tier = router.resources.tier[plain.rows]
        below = (tier <= NIC) | (tier >= len(TIERS))
        fixed = replace(plain, rows=plain.rows[below], amounts=plain.amounts[below])
        leaves, leaf = distinct(pairs.endpoints)
        sent = paths.add_nodes(len(leaves))
        received = paths.above_leaves(nics.above, leaves, sent)
        traffic = Pairs(sent[leaf[: pairs.count]], received[leaf[pairs.count :]], pairs.amount)
        exact = router.cluster.settings.relay != "balanced"
        if exact:
            self._bound_s = max(self._bound_s, demand.time_s(fixed))
        self._offer(Routed.joined([fixed, self._search(paths, traffic, fixed, rounds, exact)]))


def _best_mixture(demand: Demand, first: Routed, second: Routed) -> Routed:
    """Return the mixture of two routings whose busiest resource is least busy. Ties go to `first`."""
    rows: Ints = distinct(np.concatenate((first.rows, second.rows)))[0]
    rate = demand.rate(rows)
    first_s, second_s = first.at(rows) / rate, second.at(rows) / rate
    alone_s = min(first_s.max(), second_s.max())
    matters = np.maximum(first_s, second_s) >= np.minimum(first_s, second_s).max()
    start_s, slope_s = first_s[matters], (second_s - first_s)[matters]
    low, high = 0.0, 1.0
    for _ in range(40):  # The time is convex in the share, so the slope at the busiest shows the way.
        share = (low + high) / 2
        low, high = (low, share) if slope_s[np.argmax(start_s + share * slope_s)] > 0 else (share, high)
    if (start_s + share * slope_s).max() < alone_s * (1 - NOTICEABLE):
        return Routed.joined([first.scaled(1 - share), second.scaled(share)])
    return second if second_s.max() < first_s.max() * (1 - NOTICEABLE) else first
