"""What flows compete for, and how it maps back to links.

A resource is a bundle of parallel links, a GPU's HBM or, only where a policy pins flows, a single link.
Striped traffic loads the links of a bundle in fixed shares, so the bundle can stand for its tightest link.
"""

from functools import cached_property

import numpy as np

from rackfabric.arrays import Bools, Floats, Ints, offsets, ratio, sum_by
from rackfabric.topology.cluster import Cluster
from rackfabric.topology.wiring import SCALE_UP, TIERS

RESOURCE_TIERS = (*TIERS, "hbm")
HBM = len(TIERS)
NETWORKS = ("scale-up", "scale-out", "hbm")
_NETWORK_OF_TIER = np.array([0, *[1] * (len(TIERS) - 1), 2], np.int8)


class Resources:
    """The resources of a cluster in one state of repair: bundles, then HBM, then perhaps links."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.wiring = wiring = cluster.wiring
        routing = cluster.settings.routing
        self.first_hbm = len(wiring.bundles.source)
        self.first_link = self.first_hbm + cluster.gpus
        self.has_links = routing.scale_up == "hashed" or routing.scale_out == "ecmp"
        self.count = self.first_link + self.has_links * len(wiring.links.bundle)

        # Policies that are blind to a slow link weigh every working link the same.
        by_capacity = np.where(
            wiring.link_tier == SCALE_UP, routing.scale_up == "topology-aware", routing.scale_out == "spray"
        )
        health = cluster.link_health
        link_weight = np.where(by_capacity, wiring.links.rate_bytes_per_s * health, health > 0)
        self.weight = sum_by(wiring.links.bundle, link_weight, self.first_hbm)
        self.link_share = ratio(link_weight, self.weight[wiring.links.bundle])

    @cached_property
    def tier(self) -> Ints:
        parts = [self.wiring.bundles.tier, np.full(self.cluster.gpus, HBM, np.int8)]
        return np.concatenate(parts + [self.wiring.link_tier] * self.has_links)

    @cached_property
    def network(self) -> Ints:
        """Each resource's place in NETWORKS."""
        return _NETWORK_OF_TIER[self.tier]

    @cached_property
    def capacity(self) -> Floats:
        """Raw bytes a second of each resource."""
        return self.capacity_in(self.cluster)

    def capacity_in(self, state: Cluster) -> Floats:
        """Return the capacities when the parts are as in `state` but the routes are still these."""
        rate = self.wiring.links.rate_bytes_per_s * state.link_health
        carries = np.full(len(rate), np.inf)
        np.divide(rate, self.link_share, out=carries, where=self.link_share > 0)
        bundle = np.full(self.first_hbm, np.inf)
        np.minimum.at(bundle, self.wiring.links.bundle, carries)
        bundle[self.weight == 0] = 0
        hbm = (self.cluster.settings.gpu.hbm_rate or 0.0) * state.gpu_health
        return np.concatenate([bundle, hbm] + [rate] * self.has_links)

    def link_bytes(self, resource_bytes: Floats) -> Floats:
        """Expand the bytes on each resource to the bytes on each link."""
        striped = resource_bytes[self.wiring.links.bundle] * self.link_share
        return striped + resource_bytes[self.first_link :] if self.has_links else striped

    def name(self, resource: int) -> str:
        """Return the name of a resource's tightest part."""
        if resource >= self.first_link:
            return self.wiring.link_name(resource - self.first_link)
        if resource >= self.first_hbm:
            return f"{self.wiring.node_name(resource - self.first_hbm)} HBM"
        first, last = np.searchsorted(self.wiring.links.bundle, np.array([resource, resource + 1], np.int32))
        rate = self.wiring.links.rate_bytes_per_s[first:last] * self.cluster.link_health[first:last]
        busy = ratio(self.link_share[first:last], rate)
        # Striped by capacity, all are equally busy, and the slowest is the cause.
        slowest = np.argmin(np.where(busy >= busy.max() * (1 - 1e-9), rate, np.inf))
        return self.wiring.link_name(int(first + slowest))

    def part_count(self, resources: Ints) -> int:
        """Return how many working links, or HBM stacks, these resources hold."""
        bundles = resources[resources < self.first_hbm]
        return int(self.working_links[bundles].sum()) + len(resources) - len(bundles)

    def is_damaged(self, resources: Ints) -> Bools:
        """Tell which resources hold a part that is slow or dead."""
        hurt = self.cluster.link_health < 1
        in_bundle = np.bincount(self.wiring.links.bundle[hurt], minlength=self.first_hbm) > 0
        return np.concatenate([in_bundle, self.cluster.gpu_health < 1] + [hurt] * self.has_links)[resources]

    @cached_property
    def working_links(self) -> Ints:
        return np.bincount(self.wiring.links.bundle[self.link_share > 0], minlength=self.first_hbm)

    @cached_property
    def _working(self) -> tuple[Ints, Ints]:
        return offsets(self.working_links), np.flatnonzero(self.link_share > 0)

    def pick_link(self, bundle: Ints, draw: Floats) -> Ints:
        """Return the resource of one working link in each bundle, chosen by a draw from [0, 1)."""
        first, links = self._working
        return self.first_link + links[first[bundle] + (draw * self.working_links[bundle]).astype(np.int64)]
