"""What flows and kernels compete for, and how it maps back to links.

Resources are numbered in this order:

- each bundle of parallel links. Striped traffic loads its links in fixed shares, so the bundle stands for the
  link that fills first;
- each GPU's HBM, and then each GPU's time for kernels;
- each rack's loan: the rate at which it lends NICs to a job whose own are dead (see `borrowing.py`);
- the shared store's rate of writing, and of reading;
- each single link, but only where a policy pins flows to links.
"""

from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from rackfabric.base.arrays import SLICE_LENGTH, Bools, Floats, Ints, PatchedArray, distinct, ratio, sum_by
from rackfabric.topology.cluster import Cluster
from rackfabric.topology.policies import SCALE_OUT_POLICIES, SCALE_UP_POLICIES
from rackfabric.topology.wiring import NIC, SCALE_UP, TIERS, Stage

RESOURCE_TIERS = (*TIERS, "hbm", "compute", "storage")
HBM, COMPUTE, STORAGE = range(len(TIERS), len(RESOURCE_TIERS))
NETWORKS = ("scale-up", "scale-out", "hbm", "compute")
NETWORK_OF_TIER = np.array([0, *[1] * (len(TIERS) - 1), 2, 3, 2], np.int8)  # A store is memory, like HBM.


class _HealthyTables(NamedTuple):
    weight: Floats  # of each bundle
    capacity: Floats  # of each resource
    tier: Ints
    network_starts: Ints  # where each run of resources of one network starts, and then where the last ends


class Resources:
    """The resources of a cluster under one set of faults: numbered as above.

    The healthy cluster's tables are built once. A set of faults adds only the rows that it changes.
    """

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.wiring = wiring = cluster.wiring
        routing = cluster.settings.routing
        self.first_hbm = len(wiring.bundles.source)
        self.first_compute = self.first_hbm + cluster.gpus
        self.first_loan = self.first_compute + cluster.gpus  # two for each rack: out, and in
        self.first_store = self.first_loan + 2 * cluster.racks
        self.first_link = self.first_store + 2
        self.has_links = routing.scale_up == "hashed" or routing.scale_out == "ecmp"
        self.count = self.first_link + (len(wiring.links.bundle) if self.has_links else 0)
        self.hbm_bytes_per_s = cluster.settings.gpu.hbm_rate or 1.0  # with no rate, nothing loads HBM

        key = ("resources", routing, self.hbm_bytes_per_s, cluster.settings.storage)
        self._healthy = wiring.shared(key, self._healthy_tables)
        self.tier = self._healthy.tier
        self._damaged = _damaged_bundles(cluster)
        links, place = wiring.links_of(self._damaged)
        weights = sum_by(place, _link_weights(cluster, links), len(self._damaged))
        self.weight = PatchedArray(self._healthy.weight, self._damaged, weights)

    def _healthy_tables(self) -> _HealthyTables:
        links, gpus = self.wiring.links, self.cluster.gpus
        healthy, bundles = self.cluster.without_faults(), self.wiring.bundles
        # A GPU's time is counted in the unit of its HBM, so that kernels and flows share on one scale.
        capacity = np.empty(self.count)
        capacity[self.first_hbm :] = self.hbm_bytes_per_s
        weight = capacity[: self.first_hbm]  # Weights are capacities, unless the policy differs.
        for part, own, rate in self.wiring.bundle_slices():
            if rate is not None and not np.ptp(bundles.tier[part]):
                weights = bundles.link_count[part] * _link_weights(healthy, slice(own.start, own.start + 1))
                capacity[part] = bundles.link_count[part] * rate
            else:
                bundle, link_weight = links.bundle[own] - part.start, _link_weights(healthy, own)
                weights = sum_by(bundle, link_weight, part.stop - part.start)
                share = ratio(link_weight, weights[bundle])
                capacity[part] = _bundle_capacity(bundle, len(weights), links.rate_bytes_per_s[own], share)
            if weight.base is capacity and not np.allclose(weights, capacity[part], rtol=1e-14, atol=0):
                weight = weight.copy()
            weight[part] = weights
        tier = [self.wiring.bundles.tier, np.repeat(np.array([HBM, COMPUTE], np.int8), gpus)]
        out, loans = self.cluster.settings.scale_out, self.first_store - self.first_loan
        capacity[self.first_loan : self.first_store] = out.nic_rate if out else 0.0
        storage = self.cluster.settings.storage
        capacity[self.first_store : self.first_link] = storage.rate if storage else 0.0
        tier += [np.full(loans, NIC, np.int8), np.full(2, STORAGE, np.int8)]
        if self.has_links:
            capacity[self.first_link :] = links.rate_bytes_per_s.whole()
            tier.append(self.wiring.link_tier)
        tiers = np.concatenate(tier)
        starts = np.flatnonzero(tiers[1:] != tiers[:-1]) + 1
        starts = starts[NETWORK_OF_TIER[tiers[starts]] != NETWORK_OF_TIER[tiers[starts - 1]]]
        return _HealthyTables(weight, capacity, tiers, np.concatenate(([0], starts, [self.count])))

    def by_network(self, rows: Ints) -> Iterator[tuple[int, slice]]:
        """Cut ascending resources into slices of bounded size, and yield each with its network."""
        cuts = rows.searchsorted(self._healthy.network_starts.astype(rows.dtype)).tolist()
        for first, end in pairwise(cuts):
            for start in range(first, end, SLICE_LENGTH):
                yield (
                    int(NETWORK_OF_TIER[self.tier[rows[start]]]),
                    slice(start, min(start + SLICE_LENGTH, end)),
                )

    def pcie_links(self, gpus: Ints) -> Ints:
        """Return [up, down] x GPUs of the PCIe links that lead to their NICs; no rows without PCIe."""
        settings, stage = self.cluster.settings, self.wiring.scale_up
        if settings.scale_up.design != "pcie" or not isinstance(stage, Stage):
            return np.zeros((0, len(gpus)), np.int64)
        bundles: Ints = stage.first_bundle + gpus + np.array([[0], [stage.upper.size]])
        return (
            self.first_link + self.wiring.first_link[bundles]
            if settings.routing.scale_up == "hashed"
            else bundles
        )

    def bundle_of(self, resources: Ints) -> Ints:
        """Return the bundle of each of some resources, which must be bundles or single links."""
        bundles, is_link = resources.astype(np.int64), resources >= self.first_link
        bundles[is_link] = self.wiring.links.bundle[resources[is_link] - self.first_link]
        return bundles

    def link_share(self, links: Ints | slice) -> Floats:
        """Return each link's share of the traffic that is striped over its bundle."""
        return ratio(_link_weights(self.cluster, links), self.weight[self.wiring.links.bundle[links]])

    @cached_property
    def capacity(self) -> PatchedArray:
        """Raw bytes a second of each resource."""
        return self.capacity_in(self.cluster)

    def capacity_in(self, state: Cluster) -> PatchedArray:
        """Return the capacities when the parts are as in `state` but the routes are still these."""
        bundles = np.union1d(self._damaged, _damaged_bundles(state))
        links, place = self.wiring.links_of(bundles)
        rate = self.wiring.links.rate_bytes_per_s[links] * state.link_health[links]
        rows = [bundles, self.first_hbm + state.hbm_health.rows]
        values = [
            _bundle_capacity(place, len(bundles), rate, self.link_share(links)),
            self.hbm_bytes_per_s * state.hbm_health.values,
        ]
        if self.has_links:
            rows.append(self.first_link + links)
            values.append(rate)
        return PatchedArray(self._healthy.capacity, np.concatenate(rows), np.concatenate(values))

    def link_bytes(self, resource_bytes: Floats) -> Floats:
        """Expand the bytes on each resource to the bytes on each link."""
        striped: Floats = resource_bytes[self.wiring.links.bundle] * self._every_link_share.whole()
        return striped + resource_bytes[self.first_link :] if self.has_links else striped

    @cached_property
    def _every_link_share(self) -> PatchedArray:
        healthy = self.wiring.shared(
            ("link shares", self.cluster.settings.routing),
            lambda: Resources(self.cluster.without_faults()).link_share(slice(None)),
        )
        links = self.wiring.links_of(self._damaged)[0]
        return PatchedArray(healthy, links, self.link_share(links))

    def name(self, resource: int) -> str:
        """Return the name of a link or a loan, or of a bundle's tightest link."""
        if resource >= self.first_link:
            return self.wiring.link_name(resource - self.first_link)
        if resource >= self.first_store:
            return f"the store's rate of {'reading' if resource > self.first_store else 'writing'}"
        if resource >= self.first_loan:
            return f"the NICs that rack{(resource - self.first_loan) // 2} lends"
        links = self.wiring.links_of(np.array([resource]))[0]
        rate = self.wiring.links.rate_bytes_per_s[links] * self.cluster.link_health[links]
        busy = ratio(self.link_share(links), rate)
        # Striped by capacity, all are equally busy, and the slowest link is the cause.
        slowest = np.argmin(np.where(busy >= busy.max() * (1 - 1e-9), rate, np.inf))
        return self.wiring.link_name(int(links[slowest]))

    def is_damaged(self, resources: Ints) -> Bools:
        """Tell which resources hold a part that is slow or dead."""
        hbm, links = self.cluster.hbm_health.rows, self.cluster.link_health.rows
        return np.isin(
            resources, np.concatenate((self._damaged, self.first_hbm + hbm, self.first_link + links))
        )

    @cached_property
    def working_links(self) -> PatchedArray:
        """The number of links that carry traffic in each bundle."""
        links, place = self.wiring.links_of(self._damaged)
        working = np.bincount(place[self.link_share(links) > 0], minlength=len(self._damaged))
        return PatchedArray(self.wiring.bundles.link_count, self._damaged, working)

    @cached_property
    def _working_first(self) -> PatchedArray:
        """All links in order, except that within a bundle the working ones come first."""
        links, place = self.wiring.links_of(self._damaged)
        in_order = self.wiring.shared("links", lambda: np.arange(len(self.wiring.links.bundle)))
        return PatchedArray(in_order, links, links[np.lexsort((self.link_share(links) == 0, place))])

    def pick_link(self, bundle: Ints, draw: Floats) -> Ints:
        """Return the resource of one working link in each bundle, chosen by a draw from [0, 1)."""
        nth = (draw * self.working_links[bundle]).astype(np.int64)
        link: Ints = self._working_first[self.wiring.first_link[bundle] + nth]
        return self.first_link + link


def _damaged_bundles(cluster: Cluster) -> Ints:
    return distinct(cluster.wiring.links.bundle[cluster.link_health.rows])[0]


def _link_weights(cluster: Cluster, links: Ints | slice) -> Floats:
    """Return the weight that the routing policy of its network gives each link."""
    routing, wiring = cluster.settings.routing, cluster.wiring
    rate, health = wiring.links.rate_bytes_per_s[links], cluster.link_health[links]
    up = SCALE_UP_POLICIES[routing.scale_up](rate, health)
    out = SCALE_OUT_POLICIES[routing.scale_out](rate, health)
    weights: Floats = np.where(wiring.link_tier[links] == SCALE_UP, up, out)
    return weights


def _bundle_capacity(bundle: Ints, bundles: int, rate_bytes_per_s: Floats, share: Floats) -> Floats:
    """Return the rate at which each bundle's first link fills. The arguments have an entry for each link."""
    fills_at = np.full(len(bundle), np.inf)
    np.divide(rate_bytes_per_s, share, out=fills_at, where=share > 0)
    capacity = np.full(bundles, np.inf)
    np.minimum.at(capacity, bundle, fills_at)
    capacity[capacity == np.inf] = 0
    return capacity
