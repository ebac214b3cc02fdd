"""Times that no schedule can beat, from the raw rates of the links around each GPU and each domain."""

from functools import cached_property

import numpy as np

from rackfabric.arrays import Bools, Floats, Ints, distinct_pairs, ratio, sum_by
from rackfabric.collectives.schedule import Phase
from rackfabric.topology.cluster import Cluster
from rackfabric.topology.wiring import NIC, SCALE_UP, Mesh


class BandwidthBounds:
    """The capacity into and out of every GPU. Arrays are [out, in] x GPUs."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        wiring = cluster.wiring
        rates = wiring.links.rate_bytes_per_s * cluster.link_health
        self._bundle_rate = sum_by(wiring.links.bundle, rates, len(wiring.bundles.source))
        self.scale_up, self.nics = (self._at_gpus(wiring.bundles.tier == tier) for tier in (SCALE_UP, NIC))

    def _at_gpus(self, counted: Bools) -> Floats:
        bundles, gpus = self._cluster.wiring.bundles, self._cluster.gpus
        ends = (bundles.source[counted], bundles.target[counted])
        return np.array([sum_by(end, self._bundle_rate[counted], gpus)[:gpus] for end in ends])

    @cached_property
    def _at_domains(self) -> Floats:
        return np.array([sum_by(self._cluster.domain, rate, 0) for rate in self.nics])

    def phase_floor_s(self, phase: Phase) -> float:
        """Return the seconds for each byte that this phase takes at least, however it is routed."""
        floor_s = 0.0
        gpu = np.arange(self._cluster.gpus)
        for side, rates in ((gpu, self.scale_up + self.nics), (self._cluster.domain, self._at_domains)):
            moved = np.zeros(rates.shape)
            for leg in phase.legs:
                moved += leg.times * np.array(leg.pattern.crossing(side))
            floor_s = max(floor_s, float(ratio(moved, rates).max()))
        return floor_s

    def bound_s(self, collective: str, groups: Ints, *, relayed: bool, in_switch: bool) -> float:
        """Return the seconds for each byte that any algorithm needs on these groups of GPUs.

        Only links that lead towards another rank count, unless traffic is `relayed`.
        """
        cluster, ranks = self._cluster, groups.shape[1]
        if ranks == 1 or collective == "barrier":
            return 0.0
        gpu, group = groups.ravel(), np.arange(groups.size) // ranks
        cell_group, domain, cell = distinct_pairs(group, cluster.domain[gpu])
        near, domains = np.bincount(cell), np.bincount(cell_group)[cell_group]
        nics = self.nics[:, gpu] * (relayed or domains[cell] > 1)
        own = nics + (self.scale_up if relayed else self._scale_up_among(gpu))[:, gpu] * (
            relayed or near[cell] > 1
        )
        gateway = self._at_domains[:, domain] if relayed else np.array([sum_by(cell, n, 0) for n in nics])

        is_root = np.arange(groups.size) % ranks == 0
        alone = np.full(groups.size, 1 / ranks)
        floors = [
            ratio(_must_cross(collective, alone, is_root, ranks), own),
            ratio(_must_cross(collective, near / ranks, np.bincount(cell, is_root) > 0, ranks), gateway),
        ]
        if collective == "all-reduce":
            # Whatever the order, k parties send 2(k - 1) buffers in all, unless a switch adds for them.
            floors.append(
                ratio(2 * (domains.astype(np.float64) - 1), sum_by(cell_group, gateway[0], 0)[cell_group])
            )
            if not in_switch:
                floors.append(ratio(np.array(2.0 * (ranks - 1)), sum_by(group, own[0], 0)))
        return max(float(floor.max()) for floor in floors)

    def _scale_up_among(self, gpus: Ints) -> Floats:
        wiring = self._cluster.wiring
        if not isinstance(wiring.scale_up, Mesh):
            return self.scale_up
        member = np.zeros(wiring.node_count, np.bool_)
        member[gpus] = True
        return self._at_gpus(member[wiring.bundles.source] & member[wiring.bundles.target])


def _must_cross(collective: str, inside: Floats, has_root: Bools, ranks: int) -> Floats:
    """Return [out, in] x sets of what must leave and enter sets that hold `inside` of the ranks."""
    outside, nothing = 1 - inside, np.zeros(len(inside))
    everything = (outside > 0).astype(np.float64)
    mirrored = {"reduce-scatter": "all-gather", "reduce": "broadcast", "gather": "scatter"}
    moved = {
        "all-reduce": (everything, everything),
        "send-recv": (everything, everything),
        "all-gather": (inside * everything, outside),
        "all-to-all": (inside * outside * ranks,) * 2,
        "broadcast": (everything * has_root, np.where(has_root, nothing, everything)),
        "scatter": (outside * has_root, np.where(has_root, nothing, inside)),
    }[mirrored.get(collective, collective)]
    return np.array(moved[::-1] if collective in mirrored else moved)
