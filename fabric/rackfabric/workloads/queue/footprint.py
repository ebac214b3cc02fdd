"""What a job's step puts on the links that it may share with other jobs."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from rackfabric.base.arrays import Bools, Floats, Ints, distinct, ratio, sum_by
from rackfabric.engine.planning.load import Load
from rackfabric.engine.timeline import Timeline
from rackfabric.library.timing import Efficiency
from rackfabric.routing.resources import HBM, STORAGE, Resources
from rackfabric.topology.cluster import Cluster
from rackfabric.topology.uplinks import uplinks_of
from rackfabric.topology.wiring import NIC, SCALE_UP, Graph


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


def is_shared(cluster: Cluster, tier: Ints) -> Bools:
    """Tell which tiers' links several jobs may cross: those above the NICs, and all of a plain graph."""
    shared: Bools = ((tier > NIC) & (tier < HBM)) | (
        (tier == SCALE_UP) & isinstance(cluster.wiring.scale_up, Graph)
    )
    return shared


def footprint_of(timeline: Timeline, uplinks: "Uplinks | None", of_store: bool = False) -> JobFootprint:
    """Return a job's footprint on the store, on links or, given `uplinks`, on each switch's as a whole."""
    sent_bytes: dict[tuple[Load, Efficiency], float] = defaultdict(float)
    sending_s: dict[tuple[Load, Efficiency], float] = defaultdict(float)
    for start_s, end_s, load, size, column in timeline.sent if not uplinks or len(uplinks.switches) else ():
        whole = size.sum() / load.pairs.amount.sum() if isinstance(size, np.ndarray) else size
        sent_bytes[load, column.efficiency] += whole
        sending_s[load, column.efficiency] += end_s - start_s

    links, columns = [np.zeros(0, np.int64)], [np.zeros((3, 0))]
    longest = 0.0, 1.0, 1.0  # the time, the peers and `most_flows` of the load that is busiest there
    for (load, efficiency), size_bytes in sent_bytes.items():
        resources = load.router.resources
        tier = resources.tier[load.rows]
        places = np.flatnonzero(tier == STORAGE if of_store else is_shared(resources.cluster, tier))
        if not len(places) or not sending_s[load, efficiency]:
            continue
        rows, busy_s = load.rows[places], load.busy_s(efficiency)[places] * size_bytes
        fewest, most = (load.weight(int(places[busy_s.argmax()]), peers) for peers in (1.0, np.inf))
        flows, longest = (
            load.per_unit[places] * fewest,
            max(longest, (busy_s.max(), load.peers, most / fewest)),
        )
        if uplinks:
            rows, busy_s, flows = uplinks.summed(resources, rows, busy_s, flows)
        peak = np.minimum(busy_s / sending_s[load, efficiency], 1.0)
        links.append(rows)
        columns.append(np.array([busy_s, busy_s * peak, busy_s * flows]))
    used, link = distinct(np.concatenate(links))
    busy_s, peak_s, flows_s = (sum_by(link, column, len(used)) for column in np.hstack(columns))
    peak = ratio(peak_s, busy_s)
    duty = np.minimum(ratio(busy_s, peak * timeline.end_s), 1.0)
    kept = peak > 0
    if uplinks:
        kept &= np.isin(used, uplinks.switches)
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

    def moved(self, footprint: JobFootprint, from_gpus: Ints, to_gpus: Ints) -> JobFootprint:
        """Return a footprint for other GPUs. Each rank takes along its share of its switches' traffic."""
        before, after = self.switches[:, from_gpus].ravel(), self.switches[:, to_gpus].ravel()
        place = np.minimum(footprint.links.searchsorted(before), len(footprint.links) - 1)
        has_traffic = footprint.links[place] == before
        place, (switches, switch) = place[has_traffic], distinct(after[has_traffic])
        ranks = np.bincount(place)[place]
        peak, busy, flows = (
            sum_by(switch, column[place] / ranks, len(switches))
            for column in (footprint.peak, footprint.peak * footprint.duty, footprint.flows)
        )
        peak = np.minimum(peak, 1.0)
        return footprint._replace(links=switches, peak=peak, duty=np.minimum(busy / peak, 1.0), flows=flows)
