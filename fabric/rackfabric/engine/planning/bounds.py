"""Times that no schedule can beat, from the raw rates of the links around each GPU and each domain."""

from functools import cache, partial

import numpy as np

from rackfabric.base.arrays import Bools, Floats, Ints, PatchedArray, distinct, distinct_pairs, ratio, sum_by
from rackfabric.collectives.catalog import MIRRORED
from rackfabric.collectives.schedule import Phase
from rackfabric.topology.cluster import Cluster
from rackfabric.topology.wiring import NIC, SCALE_UP, Mesh

_ROUNDING = 1e-12  # A rate below this share of the healthy rate is a rounding error, and counts as 0.


class BandwidthBounds:
    """Lower bounds on time, from the raw rates of each GPU and each domain. Rates are rows of [out, in]."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._between_domains = cache(partial(_crossing, side_of=cluster.domain))
        self.scale_up, self.nics = self._rates(SCALE_UP), self._rates(NIC)
        healthy = cluster.wiring.shared("NIC rates of domains", lambda: self._by_domain(self.nics.base))
        self._at_domains = PatchedArray(healthy)
        if len(self.nics.rows):
            self._at_domains = PatchedArray(
                healthy, np.arange(len(healthy)), self._by_domain(self.nics.whole())
            )

    def nics_of(self, gpus: Ints) -> Floats:
        """Return the rates of these GPUs' NICs. `self.nics` lists a shared NIC only at its first GPU."""
        return self.nics[self._cluster.wiring.nic_holder(gpus)]

    def _by_domain(self, nics: Floats) -> Floats:
        cluster, wiring = self._cluster, self._cluster.wiring
        if wiring.gpus_per_nic > 1:  # Two vPods may share a NIC, and each can fill it.
            gpus = np.arange(cluster.gpus)
            nics = nics[wiring.nic_holder(gpus)] / wiring.nic_sharers(gpus, cluster.domain)[:, None]
        return np.column_stack([sum_by(cluster.domain, way, 0) for way in nics.T])

    def _rates(self, tier: int) -> PatchedArray:
        wiring, health, gpus = self._cluster.wiring, self._cluster.link_health, self._cluster.gpus
        bundles, links = wiring.bundles, wiring.links

        def add_to_both_ends(sums: Floats, bundle: Ints | slice, rate: Floats) -> None:
            for way, ends in enumerate((bundles.source[bundle], bundles.target[bundle])):
                np.add.at(sums[:, way], ends[ends < gpus], rate[ends < gpus])

        def of_all_links() -> Floats:
            sums = np.zeros((gpus, 2))
            for part, own, link_rate in wiring.bundle_slices():
                if not (in_tier := bundles.tier[part] == tier).any():
                    continue
                if link_rate is None:
                    rate = sum_by(links.bundle[own] - part.start, links.rate_bytes_per_s[own], len(in_tier))
                else:
                    rate = bundles.link_count[part].astype(np.float64) * link_rate
                add_to_both_ends(sums, part, rate * in_tier)
            return sums

        healthy = wiring.shared(("rates", tier), of_all_links)
        damaged = health.rows[wiring.link_tier[health.rows] == tier]
        if not len(damaged):
            return PatchedArray(healthy)
        lost = np.zeros((gpus, 2))
        add_to_both_ends(lost, links.bundle[damaged], links.rate_bytes_per_s[damaged] * (1 - health[damaged]))
        rows = np.flatnonzero(lost[:, 0] + lost[:, 1])
        left = healthy[rows] - lost[rows]
        return PatchedArray(healthy, rows, np.where(left > _ROUNDING * healthy[rows], left, 0.0))

    def phase_bound_s(self, phase: Phase) -> float:
        """Return the seconds for each byte that this phase takes at least, however it is routed."""
        gpus, gpu_bytes = _crossing(phase, None)
        domains, domain_bytes = self._between_domains(phase)
        return max(
            float(ratio(gpu_bytes, self.scale_up[gpus] + self.nics_of(gpus)).max(initial=0)),
            float(ratio(domain_bytes, self._at_domains[domains]).max(initial=0)),
        )

    def nics_bound_s(self, phase: Phase, gpus: Ints) -> float:
        """Return `phase_bound_s` if only the NICs of `gpus` may carry the phase between domains."""
        domains, domain_bytes = self._between_domains(phase)
        own, place = distinct(self._cluster.domain[gpus])
        rates = np.column_stack([sum_by(place, way, 0) for way in self.nics_of(gpus).T])
        return float(ratio(domain_bytes, rates[own.searchsorted(domains)]).max(initial=0))

    def bound_s(self, collective: str, groups: Ints, *, relayed: bool, in_switch: bool) -> float:
        """Return the seconds for each byte that any algorithm needs on these groups of GPUs.

        Only links that lead towards another rank count, unless traffic is `relayed`.
        """
        cluster, ranks = self._cluster, groups.shape[1]
        if ranks == 1 or collective == "barrier":
            return 0.0
        gpu, group = groups.ravel(), np.arange(groups.size) // ranks
        # A cell is the ranks of one group in one domain.
        cell_group, domain, cell = distinct_pairs(group, cluster.domain[gpu])
        local_ranks, domains = np.bincount(cell), np.bincount(cell_group)[cell_group]
        nics = self.nics_of(gpu).T * (relayed or domains[cell] > 1)
        scale_up = self.scale_up[gpu].T if relayed else self._scale_up_among(gpu) * (local_ranks[cell] > 1)
        own = nics + scale_up
        nics = nics / cluster.wiring.nic_sharers(gpu, cell)  # so that sums count a shared NIC once
        gateway = self._at_domains[domain].T if relayed else np.array([sum_by(cell, n, 0) for n in nics])

        is_root = np.arange(groups.size) % ranks == 0
        alone = np.full(groups.size, 1 / ranks)
        bounds = [
            ratio(_must_cross(collective, alone, is_root, ranks), own),
            ratio(
                _must_cross(collective, local_ranks / ranks, np.bincount(cell, is_root) > 0, ranks), gateway
            ),
        ]
        out = cluster.settings.scale_out
        if collective == "all-reduce" and not (out and out.in_switch_reduction and domains.max() > 1):
            # Whatever the order, k parties send 2(k - 1) buffers in all, unless a switch adds for them.
            bounds.append(
                ratio(2 * (domains.astype(np.float64) - 1), sum_by(cell_group, gateway[0], 0)[cell_group])
            )
            if not in_switch:
                bounds.append(ratio(np.array(2.0 * (ranks - 1)), sum_by(group, nics[0] + scale_up[0], 0)))
        return max(float(bound.max()) for bound in bounds)

    def _scale_up_among(self, gpus: Ints) -> Floats:
        """Return [out, in] x GPUs of the scale-up rate. In a mesh, only links among these GPUs count."""
        wiring = self._cluster.wiring
        if not isinstance(wiring.scale_up, Mesh):
            return self.scale_up[gpus].T
        bundles = wiring.scale_up_bundles(gpus)
        links, place = wiring.links_of(bundles.ravel())
        rate = wiring.links.rate_bytes_per_s[links] * self._cluster.link_health[links]
        rate *= np.isin(wiring.bundles.target[bundles.ravel()], gpus)[place]
        return np.tile(sum_by(place // bundles.shape[1], rate, len(gpus)), (2, 1))


def most_link_bytes_per_s(cluster: Cluster) -> float:
    """Return a rate that no GPU's links together can exceed, counting both directions, under any faults."""

    def when_healthy() -> float:
        bounds = BandwidthBounds(cluster.without_faults())
        return sum(float(rates.base.sum(axis=1).max()) for rates in (bounds.scale_up, bounds.nics))

    return cluster.wiring.shared("most link rate of a GPU", when_healthy)


def _crossing(phase: Phase, side_of: Ints | None) -> tuple[Ints, Floats]:
    """Return the GPUs or domains (`side_of`) that a phase touches, and the [out, in] bytes of each."""
    if not phase.legs:
        return np.zeros(0, np.int64), np.zeros((0, 2))
    crossings = [leg.pattern.crossing(side_of) for leg in phase.legs]
    moved = [np.array(own[1:]).T * leg.times for own, leg in zip(crossings, phase.legs, strict=True)]
    if all(np.array_equal(own.sides, crossings[0].sides) for own in crossings[1:]):
        return crossings[0].sides, sum(moved[1:], moved[0])
    sides, place = distinct(np.concatenate([own.sides for own in crossings]))
    return sides, np.column_stack([sum_by(place, way, 0) for way in np.concatenate(moved).T])


def _must_cross(collective: str, inside: Floats, has_root: Bools, ranks: int) -> Floats:
    """Return [out, in] x sets: the share of the size that must leave and enter each set of ranks.

    `inside` is the share of all ranks that each set holds.
    """
    outside, nothing = 1 - inside, np.zeros(len(inside))
    everything = (outside > 0).astype(np.float64)
    moved = {
        "all-reduce": (everything, everything),
        "send-recv": (everything, everything),
        "all-gather": (inside * everything, outside),
        "all-to-all": (inside * outside * ranks,) * 2,
        "broadcast": (everything * has_root, np.where(has_root, nothing, everything)),
        "scatter": (outside * has_root, np.where(has_root, nothing, inside)),
    }[MIRRORED.get(collective, collective)]
    return np.array(moved[::-1] if collective in MIRRORED else moved)
