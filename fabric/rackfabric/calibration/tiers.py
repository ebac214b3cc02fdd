"""Where each GPU hangs in a cluster's wiring, and how busy a test keeps each tier above it."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from rackfabric.base.arrays import Floats, Ints
from rackfabric.engine.planning.planner import Planner
from rackfabric.jobs.tasks import Collective
from rackfabric.topology.cluster import Cluster
from rackfabric.topology.uplinks import uplinks_of
from rackfabric.topology.wiring import GROUP_GLOBAL, GROUP_LOCAL, SCALE_UP

# The rows of `busy_shares`: a GPU's scale-up links, its NICs, its leaf's uplinks, and its spines' uplinks.
ON_SCALE_UP, ON_NICS, ON_UPLINKS, ON_POD_UPLINKS = range(4)


class Tiers:
    """Planes are wired alike, so a GPU's `leaf` is the one in the first plane, and stands for them all."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster, self.wiring = cluster, cluster.wiring
        self.host_gpus = cluster.settings.rack.host_gpus if cluster.settings.rack else 1
        self.hosts = self.wiring.hosts(self.host_gpus)
        self.holder = self.wiring.nic_holder(np.arange(cluster.gpus))
        nics = self.wiring.scale_out
        self.leaves: Ints = nics.upper if nics else np.zeros((cluster.gpus, 1), np.int64)  # GPUs x planes
        self.leaf = self.leaves[:, 0]
        self._upward, self.uplinks, above = uplinks_of(self.wiring)
        # The first spine above a GPU's leaf stands for its pod. If there is no spine, the leaf does.
        self.pod = above[self.leaf]

    @cached_property
    def has_trays(self) -> bool:
        return len(self.hosts) > self.cluster.racks

    @cached_property
    def has_pods(self) -> bool:
        return len(np.unique(self.pod)) > 1

    def above(self, switches: Ints) -> Ints:
        """Return the switches that the uplinks of some switches lead to."""
        bundles = self.wiring.bundles
        return np.unique(bundles.target[self._upward[np.isin(bundles.source[self._upward], switches)]])

    def likeness(self, gpus: Ints) -> bytes:
        """Return a key that is equal for sets of GPUs that lie alike, and so take equally long."""
        if self.cluster.faults:
            return gpus.tobytes()
        levels = self.cluster.domain[gpus], self.holder[gpus], self.leaf[gpus], self.pod[gpus]
        patterns = [_by_first_use(level) for level in (*levels, self.wiring.rail[gpus])]
        # A ring passes from GPU to GPU in the order of their numbers.
        return np.concatenate([*patterns, np.argsort(gpus), self.uplinks[self.leaf[gpus]]]).tobytes()


def _by_first_use(labels: Ints) -> Ints:
    """Replace each label by the index at which it first occurs."""
    first: dict[int, int] = {}
    return np.array([first.setdefault(label, index) for index, label in enumerate(labels.tolist())])


def busy_shares(
    planner: Planner,
    tiers: Tiers,
    collective: str,
    size_bytes: float,
    gpus: Ints,
    groups: Sequence[Sequence[int]],
) -> Floats:
    """Return 4 x GPUs: the share of a test's transfer for which each tier above each GPU is busy.

    A part that is busy for the share u slows the test once it has less than u of its rate left.
    """
    wiring, resources = tiers.wiring, planner.router.resources
    work = Collective(collective, np.array(groups if len(groups) else [range(len(gpus))]), size_bytes)
    plan = planner.plan(work, gpus, planner.relays_of(gpus))
    busy_s, total_s = np.zeros((3, wiring.node_count)), 0.0
    for load in plan.loads:
        rows, seconds = load.rows, load.busy_s(plan.mode.efficiency)
        total_s += seconds.max(initial=0)
        on_links = (rows < resources.first_hbm) | (rows >= resources.first_link)
        bundle, seconds = resources.bundle_of(rows[on_links]), seconds[on_links]
        tier, ends = (
            wiring.bundles.tier[bundle],
            (wiring.bundles.source[bundle], wiring.bundles.target[bundle]),
        )
        phase_s = np.zeros_like(busy_s)
        row = np.minimum(tier, ON_UPLINKS)
        np.maximum.at(phase_s, (row, np.minimum(*ends)), seconds)
        both = np.isin(tier, (SCALE_UP, GROUP_LOCAL, GROUP_GLOBAL))  # In a mesh a link belongs to both ends.
        np.maximum.at(phase_s, (row[both], np.maximum(*ends)[both]), seconds[both])
        busy_s += phase_s
    has_spines = tiers.pod[gpus] != tiers.leaf[gpus]
    of_tiers = (
        busy_s[ON_SCALE_UP, gpus],
        busy_s[ON_NICS, tiers.holder[gpus]],
        busy_s[ON_UPLINKS, tiers.leaf[gpus]],
        busy_s[ON_UPLINKS, tiers.pod[gpus]] * has_spines,
    )
    shares: Floats = np.array(of_tiers) / (total_s or 1.0)
    return shares
