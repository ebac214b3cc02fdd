"""What a job's step puts on the links that it may share with other jobs."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from rackfabric.base.arrays import Bools, Floats, Ints, distinct, ratio, sum_by
from rackfabric.engine.planning.load import Load
from rackfabric.engine.timeline import Timeline
from rackfabric.library.timing import Efficiency
from rackfabric.routing.resources import STORAGE, Resources
from rackfabric.topology.cluster import Cluster
from rackfabric.topology.uplinks import uplinks_of
from rackfabric.topology.wiring import NIC, SCALE_UP, Graph, Stage


class JobFootprint(NamedTuple):
    """For the share `duty` of its time, a job alone takes `peak` of each of `links`, with so many `flows`.

    Its ranks have so many `peers` at once. Against a rival with more, the engine counts more of its flows:
    up to `most_flows` times as many, once the rival has a peer for each of the library's channels.
    """

    links: Ints
    peak: Floats
    duty: Floats
    flows: Floats
    peers: float = 1.0
    most_flows: float = 1.0


class SharedLinks:
    """The links that several jobs may cross: those above the NICs, all of a plain graph, and local ones.

    A local link serves a few GPUs of one host: it is a shared NIC's, or joins a PCIe switch to its host.
    `local[tier][:, gpu]` are the bundles of those that serve a GPU. With `by_switch`, each switch's uplinks
    count as one link, so that a footprint can be moved to other GPUs.
    """

    def __init__(self, resources: Resources, by_switch: bool) -> None:
        cluster, wiring = resources.cluster, resources.wiring
        self._resources, self._tier = resources, wiring.bundles.tier
        self.uplinks = Uplinks(cluster, resources) if by_switch else None
        self.local: dict[int, Ints] = {}
        if isinstance(pcie := wiring.scale_up, Stage) and isinstance(pcie.above, Stage):
            self.local[SCALE_UP] = _bundles_at(pcie.above, pcie.upper[:, 0])
        if wiring.scale_out and wiring.gpus_per_nic > 1:
            self.local[NIC] = _bundles_at(wiring.scale_out, wiring.nic_holder(np.arange(cluster.gpus)))
        self._users = {tier: np.bincount(bundles[0]) for tier, bundles in self.local.items()}
        self._always = (self._tier > NIC) | ((self._tier == SCALE_UP) & isinstance(wiring.scale_up, Graph))
        # In a footprint, local links are numbered after the resources and the switches.
        self._first_local = max(resources.count, wiring.node_count)

    def local_tiers(self, gpus: Ints) -> tuple[int, ...]:
        """Return the tiers in which a job has a local link that also serves a GPU outside the job."""
        tiers = []
        for tier, bundles in self.local.items():
            used, own_users = np.unique(bundles[0, gpus], return_counts=True)
            if (own_users < self._users[tier][used]).any():
                tiers.append(tier)
        return tuple(tiers)

    def local_pattern(self, gpus: Ints) -> bytes:
        """Return a key that is equal for placements in which the same ranks have a local link in common."""
        labels = (distinct(bundles[0, gpus])[1] for bundles in self.local.values())
        return b"".join(label.astype(np.int64).tobytes() for label in labels)

    def is_shared(self, local_tiers: tuple[int, ...]) -> Bools:
        """Tell which bundles count as shared for a job with these `local_tiers`."""
        is_shared: Bools = self._always.copy() if local_tiers else self._always
        for tier in local_tiers:
            is_shared[self.local[tier]] = True
        return is_shared

    def places_in(self, rows: Ints, local_tiers: tuple[int, ...]) -> Ints:
        """Return the indices of the shared links among some resources."""
        resources = self._resources
        places = np.flatnonzero((rows < resources.first_hbm) | (rows >= resources.first_link))
        return places[self.is_shared(local_tiers)[resources.bundle_of(rows[places])]]

    def numbered(self, rows: Ints, busy_s: Floats, flows: Floats) -> tuple[Ints, Floats, Floats]:
        """Return some shared resources as the links of a footprint, with their busy times and flows."""
        resources, bundle = self._resources, self._resources.bundle_of(rows)
        is_local = ~self._always[bundle]
        others = rows[~is_local], busy_s[~is_local], flows[~is_local]
        links, others_s, other_flows = self.uplinks.summed(resources, *others) if self.uplinks else others
        local, link = distinct(bundle[is_local])
        carried = sum_by(link, busy_s[is_local] * resources.capacity[rows[is_local]], len(local))
        return (
            np.append(links, self._first_local + local),
            np.append(others_s, ratio(carried, resources.capacity[local])),
            np.append(other_flows, sum_by(link, flows[is_local], len(local))),
        )

    def can_fill(self, links: Ints) -> Bools:
        """Tell which of a footprint's links several jobs could fill."""
        if self.uplinks is None:
            return np.ones(len(links), np.bool_)
        can_fill: Bools = np.isin(links, self.uplinks.switches) | (links >= self._first_local)
        return can_fill

    def _links_at(self, gpus: Ints) -> Ints:
        links = [self._first_local + bundles[:, gpus] for bundles in self.local.values()]
        return np.concatenate([self.uplinks.switches[:, gpus], *links] if self.uplinks else links).ravel()

    def moved(self, footprint: JobFootprint, from_gpus: Ints, to_gpus: Ints) -> JobFootprint:
        """Return a footprint for other GPUs. Each rank takes along its share of its links' traffic."""
        if not (len(footprint.links) and (self.uplinks or self.local)) or np.array_equal(from_gpus, to_gpus):
            return footprint
        before, after = self._links_at(from_gpus), self._links_at(to_gpus)
        place = np.minimum(footprint.links.searchsorted(before), len(footprint.links) - 1)
        has_traffic = footprint.links[place] == before
        place, (links, link) = place[has_traffic], distinct(after[has_traffic])
        ranks = np.bincount(place)[place]
        peak, busy, flows = (
            sum_by(link, column[place] / ranks, len(links))
            for column in (footprint.peak, footprint.peak * footprint.duty, footprint.flows)
        )
        peak = np.minimum(peak, 1.0)
        return footprint._replace(links=links, peak=peak, duty=np.minimum(busy / peak, 1.0), flows=flows)


def _bundles_at(stage: Stage, nodes: Ints) -> Ints:
    """Return a column for each of some lower nodes of a stage: its bundles upward, and then downward."""
    lanes = stage.upper.shape[1]
    up = stage.first_bundle + (nodes - stage.first_lower) * lanes + np.arange(lanes)[:, None]
    return np.concatenate((up, up + stage.upper.size))


def footprint_of(timeline: Timeline, shared: SharedLinks | None, gpus: Ints) -> JobFootprint:
    """Return the footprint of a job on `gpus`: on the `shared` links or, without them, on the store."""
    local_tiers = shared.local_tiers(gpus) if shared else ()
    may_share = not (shared and shared.uplinks) or len(shared.uplinks.switches) or local_tiers
    sent_bytes: dict[tuple[Load, Efficiency], float] = defaultdict(float)
    sending_s: dict[tuple[Load, Efficiency], float] = defaultdict(float)
    for start_s, end_s, load, size, column in timeline.sent if may_share else ():
        whole = size.sum() / load.pairs.amount.sum() if isinstance(size, np.ndarray) else size
        sent_bytes[load, column.efficiency] += whole
        sending_s[load, column.efficiency] += end_s - start_s

    links, columns = [np.zeros(0, np.int64)], [np.zeros((3, 0))]
    longest = 0.0, 1.0, 1.0  # the time, the peers and `most_flows` of the load that is busiest there
    for (load, efficiency), size_bytes in sent_bytes.items():
        if shared:
            places = shared.places_in(load.rows, local_tiers)
        else:
            places = np.flatnonzero(load.router.resources.tier[load.rows] == STORAGE)
        if not len(places) or not sending_s[load, efficiency]:
            continue
        rows, busy_s = load.rows[places], load.busy_s(efficiency)[places] * size_bytes
        fewest, most = (load.weight(int(places[busy_s.argmax()]), peers) for peers in (1.0, np.inf))
        flows, longest = (
            load.per_unit[places] * fewest,
            max(longest, (busy_s.max(), load.peers, most / fewest)),
        )
        if shared:
            rows, busy_s, flows = shared.numbered(rows, busy_s, flows)
        peak = np.minimum(busy_s / sending_s[load, efficiency], 1.0)
        links.append(rows)
        columns.append(np.array([busy_s, busy_s * peak, busy_s * flows]))
    used, link = distinct(np.concatenate(links))
    busy_s, peak_s, flows_s = (sum_by(link, column, len(used)) for column in np.hstack(columns))
    peak = ratio(peak_s, busy_s)
    duty = np.minimum(ratio(busy_s, peak * timeline.end_s), 1.0)
    kept = peak > 0
    if shared:
        kept &= shared.can_fill(used)
    return JobFootprint(used[kept], peak[kept], duty[kept], ratio(flows_s, busy_s)[kept], *longest[1:])


class Uplinks:
    """Each switch's links upward, as one. `switches[level, gpu]` is the first switch above each GPU there.

    Levels that are not oversubscribed are left out, since evenly spread traffic cannot fill their uplinks.
    """

    def __init__(self, cluster: Cluster, resources: Resources) -> None:
        wiring, bundles = cluster.wiring, cluster.wiring.bundles
        up, _, above = uplinks_of(wiring)
        self._is_up = np.zeros(len(bundles.tier), np.bool_)
        self._is_up[up] = True
        self._capacity = sum_by(bundles.source[up], resources.capacity[up], wiring.node_count)
        levels = [above[: cluster.gpus]]
        while (above[levels[-1]] != levels[-1]).all():
            levels.append(above[levels[-1]])
        is_down = ~self._is_up & (bundles.tier >= NIC)
        down = sum_by(bundles.source[is_down], resources.capacity[np.flatnonzero(is_down)], wiring.node_count)
        is_thin = self._capacity < down * (1 - 1e-9)
        thin = [level for level in levels[: max(len(levels) - 1, 1)] if is_thin[level].any()]
        self.switches = np.array(thin, np.int64).reshape(len(thin), cluster.gpus)

    def summed(
        self, resources: Resources, rows: Ints, busy_s: Floats, flows: Floats
    ) -> tuple[Ints, Floats, Floats]:
        """Return the switches of some resources, how long all their uplinks are busy, and their flows."""
        bundle = resources.bundle_of(rows)
        is_up = self._is_up[bundle]
        switches, switch = distinct(resources.wiring.bundles.source[bundle[is_up]])
        carried = sum_by(switch, (busy_s * resources.capacity[rows])[is_up], len(switches))
        return switches, ratio(carried, self._capacity[switches]), sum_by(switch, flows[is_up], len(switches))
