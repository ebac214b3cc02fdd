"""What a timeline put on the links: link by link, tier by tier, and over time."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from rackfabric.base.arrays import Bools, Floats, Ints, distinct, ratio, sum_by
from rackfabric.engine.planning.load import Load, probe_values
from rackfabric.engine.timeline import Timeline, TrafficRecord
from rackfabric.routing.router import Router
from rackfabric.topology.cluster import Cluster
from rackfabric.topology.wiring import TIERS, Wiring

_LINK_SAMPLES = 40_000_000  # links x spans in a chart over time: at worst about a second's work
_FEWEST_SPANS, _MOST_SPANS = 8, 240


def _sizes_during(
    sent: Iterable[TrafficRecord], start_s: float, end_s: float
) -> tuple[dict[Load, float], dict[Load, Floats]]:
    """Return the bytes sent between two times: by each load as one column, and by each flow of a load."""
    columns: dict[Load, float] = defaultdict(float)
    flows: dict[Load, Floats] = {}
    for first_s, last_s, load, size_bytes, _ in sent:
        if last_s < start_s or first_s > end_s:
            continue
        inside = (
            (min(last_s, end_s) - max(first_s, start_s)) / (last_s - first_s) if last_s > first_s else 1.0
        )
        if isinstance(size_bytes, np.ndarray):
            flows[load] = flows.get(load, 0.0) + size_bytes * inside
        else:
            columns[load] += size_bytes * inside
    return columns, flows


def link_bytes(
    cluster: Cluster, sent: Iterable[TrafficRecord], start_s: float = 0.0, end_s: float = np.inf
) -> Floats:
    """Return the payload bytes that each link carried."""
    columns, flows = _sizes_during(sent, start_s, end_s)
    by_routes: dict[Router, list[Load]] = defaultdict(list)
    for load in {**columns, **flows}:
        by_routes[load.router].append(load)
    total = np.zeros(len(cluster.link_health))
    for router, loads in by_routes.items():
        resource_bytes = np.zeros(router.resources.count)
        for load in loads:
            if load in columns:
                resource_bytes[load.rows] += load.per_unit * columns[load]
            if load in flows:
                resource_bytes[load.rows] += load.carried(flows[load])
        total += router.resources.link_bytes(resource_bytes)
    return total


def utilization(cluster: Cluster, carried_bytes: Floats, time_s: float) -> Floats:
    """Return the payload on each link as a share of what its raw rate, less any standing fault, allows."""
    return ratio(
        carried_bytes, cluster.wiring.links.rate_bytes_per_s.whole() * cluster.link_health.whole() * time_s
    )


def span_edges_s(cluster: Cluster, timeline: Timeline, fewest: int, most: int) -> Floats:
    """Return the edges of equal spans of a run. A cluster with more links gets fewer spans."""
    count = min(max(_LINK_SAMPLES // max(len(cluster.link_health), 1), fewest), most)
    return np.linspace(0, timeline.end_s, count + 1)


def sent_during(timeline: Timeline, start_s: float, end_s: float) -> list[TrafficRecord]:
    overlaps = (timeline.sent_s[0] < end_s) & (timeline.sent_s[1] > start_s)
    return [timeline.sent[number] for number in overlaps.nonzero()[0].tolist()]


def utilization_during(cluster: Cluster, timeline: Timeline, start_s: float, end_s: float) -> Floats:
    carried = link_bytes(cluster, sent_during(timeline, start_s, end_s), start_s, end_s)
    return utilization(cluster, carried, end_s - start_s)


@dataclass(frozen=True)
class OverTime:
    """The utilization of each tier that carried anything, between each two of `edges_s`."""

    edges_s: Floats
    mean: dict[str, Floats]
    peak: dict[str, Floats]


@dataclass(frozen=True)
class TierUsage:
    """The utilization of a tier's working links over a whole run.

    `levels` fall from the busiest link's to the idlest's. `shares[i]` of the links have `levels[i]` or more.
    """

    name: str
    links: int
    mean: float
    levels: Floats
    shares: Floats

    @property
    def peak(self) -> float:
        return float(self.levels[0])


class LinkUsage:
    """The utilization of a timeline's links, at a cost that follows its traffic and not the cluster's size.

    Links of one tier that every load keeps equally busy form a class, and one link stands for each class.
    On a regular fabric there are only a few classes. Links that carry nothing are in none.
    """

    def __init__(self, cluster: Cluster, timeline: Timeline) -> None:
        self._cluster, self._timeline, wiring = cluster, timeline, cluster.wiring
        loads, empty = list(dict.fromkeys(sent.load for sent in timeline.sent)), np.zeros(0, np.int32)
        # Single flows differ in their rates. With random sizes, only links with the same flows are equal.
        flows = {s.load: len(s.size_bytes) for s in timeline.sent if isinstance(s.size_bytes, np.ndarray)}
        amounts = {
            own: own.carried(probe_values(flows[own])) if own in flows else own.per_unit for own in loads
        }
        is_split = _split_bundles(cluster, loads)
        # Consecutive bundles are mostly equal under every load, so only the first of each run is looked at.
        starts_run = np.zeros(len(is_split) + 1, np.bool_)
        for load in loads:
            starts_run[_run_edges(load, amounts[load], is_split)] = True
        edges = np.flatnonzero(starts_run)
        entries = {load: _link_entries(load, starts_run, is_split) for load in loads}
        links, link_of_entry = distinct(np.concatenate([empty, *(link for _, link, _ in entries.values())]))
        bundles = wiring.links.bundle[links]
        tiers = wiring.bundles.tier[bundles]
        s_per_byte = ratio(np.ones(1), wiring.links.rate_bytes_per_s[links] * cluster.link_health[links])

        # Links that every load keeps equally busy have the same sum of the loads under arbitrary weights.
        weighted = [
            amounts[load][place] * share * (2 + np.sin(k)) / amounts[load].max()
            for k, (load, (place, _, share)) in enumerate(entries.items())
        ]
        sums = sum_by(link_of_entry, np.concatenate([empty, *weighted]), len(links)) * s_per_byte
        stands_for, whole = np.ones(len(links), np.int64), ~is_split[bundles]
        stands_for[whole] = (
            wiring.first_link[edges[edges.searchsorted(bundles[whole], "right")]] - links[whole]
        )
        stands_for[s_per_byte == 0] = 0  # Dead links are not counted.
        keys = tiers + sums / (2 * sums.max(initial=0) or 1)  # so that the classes are in order of tier
        _, first, class_of_key = np.unique(keys, return_index=True, return_inverse=True)
        self._class_size = sum_by(class_of_key, stands_for.astype(np.float64), len(first))
        self._class_tier = tiers[first]

        class_of_link = np.full(len(links), -1, np.int32)
        class_of_link[first] = np.arange(len(first))
        # For each load: some places in its rows, the class of each, and how long a byte there keeps it busy.
        self._terms: dict[Load, tuple[Ints, Ints, Floats]] = {}
        start = 0
        for load, (place, _, share) in entries.items():
            own, start = link_of_entry[start : start + len(place)], start + len(place)
            kept = (class_of_link[own] >= 0).nonzero()[0]
            self._terms[load] = place[kept], class_of_link[own[kept]], share[kept] * s_per_byte[own[kept]]

    def _busy_s(self, sent: Iterable[TrafficRecord], start_s: float, end_s: float) -> Floats:
        """Return how long a link of each class was busy between two times."""
        columns, flows = _sizes_during(sent, start_s, end_s)
        busy_s = np.zeros(len(self._class_tier))
        for load, size_bytes in columns.items():
            place, classes, s_per_byte = self._terms[load]
            np.add.at(busy_s, classes, load.per_unit[place] * size_bytes * s_per_byte)
        for load, flow_bytes in flows.items():
            place, classes, s_per_byte = self._terms[load]
            np.add.at(busy_s, classes, load.carried(flow_bytes, place) * s_per_byte)
        return busy_s

    def over_time(self) -> OverTime:
        timeline = self._timeline
        edges_s = span_edges_s(self._cluster, timeline, _FEWEST_SPANS, _MOST_SPANS)
        # A span is like the one before, unless a transfer starts, ends or changes its rate within the two.
        changes_s = np.sort(timeline.sent_s.ravel())
        is_new = np.ones(len(edges_s) - 1, np.bool_)
        is_new[1:] = changes_s.searchsorted(edges_s[2:]) > changes_s.searchsorted(edges_s[:-2], "right")
        new_spans = is_new.nonzero()[0]
        starts_s, ends_s = edges_s[new_spans].tolist(), edges_s[new_spans + 1].tolist()
        tiers, first = np.unique(self._class_tier, return_index=True)
        total, peak = np.zeros((2, len(new_spans), len(tiers)))
        for k, (start_s, end_s) in enumerate(zip(starts_s, ends_s, strict=True)):
            if sent := sent_during(timeline, start_s, end_s):
                used = self._busy_s(sent, start_s, end_s) / (end_s - start_s)
                total[k] = np.add.reduceat(used * self._class_size, first)
                peak[k] = np.maximum.reduceat(used, first)
        mean, like = ratio(total, _working_links(self._cluster)[tiers]), is_new.cumsum() - 1
        busy = {TIERS[tiers[k]]: k for k in np.flatnonzero(peak.any(axis=0)).tolist()}
        return OverTime(
            edges_s,
            {name: mean[like, k] for name, k in busy.items()},
            {name: peak[like, k] for name, k in busy.items()},
        )

    def by_tier(self) -> list[TierUsage]:
        """Return the utilization over the whole run, for each tier that has working links."""
        used = self._busy_s(self._timeline.sent, 0.0, np.inf) / (self._timeline.end_s or 1.0)
        found = []
        for tier, links in enumerate(_working_links(self._cluster).tolist()):
            if not links:
                continue
            own = ((self._class_tier == tier) & (self._class_size > 0)).nonzero()[0]
            own = own[(-used[own]).argsort()]
            levels, counts = used[own], self._class_size[own]
            if idle := links - counts.sum():
                levels, counts = np.append(levels, 0.0), np.append(counts, idle)
            mean = float(levels @ counts) / links
            found.append(TierUsage(TIERS[tier], int(links), mean, levels, counts.cumsum() / links))
        return found


def _working_links(cluster: Cluster) -> Floats:
    """Return the number of links in each tier that are not dead."""
    wiring, bundles, health = cluster.wiring, cluster.wiring.bundles, cluster.link_health
    links = wiring.shared(
        "links in each tier", lambda: sum_by(bundles.tier, bundles.link_count.astype(np.float64), 0)
    )
    dead_tiers = bundles.tier[wiring.links.bundle[health.rows[health.values == 0]]]
    return links - sum_by(dead_tiers, np.ones(len(dead_tiers)), len(links))


def _split_bundles(cluster: Cluster, loads: Sequence[Load]) -> Bools:
    """Tell which bundles' links may differ: those with damage, with mixed rates or with pinned flows."""
    bundle = cluster.wiring.links.bundle
    is_split = np.zeros(len(cluster.wiring.bundles.tier), np.bool_)
    new_rate = _first_links_of_new_rates(cluster.wiring)
    is_split[bundle[new_rate[bundle[new_rate] == bundle[new_rate - 1]]]] = True
    for state in {cluster, *(load.router.cluster for load in loads)}:
        is_split[bundle[state.link_health.rows]] = True
    for load in (load for load in loads if load.router.resources.has_links):
        first_link = load.router.resources.first_link
        is_split[bundle[load.rows[load.rows >= first_link] - first_link]] = True
    return is_split


def _rows_below(load: Load, resource: int) -> int:
    # Searching for a Python int would first convert all rows to 64 bits.
    return int(load.rows.searchsorted(load.rows.dtype.type(resource)))


def _run_edges(load: Load, amounts: Floats, is_split: Bools) -> Ints:
    """Return the bundles at which a load's runs start, and those just past their ends.

    A run is consecutive bundles of one tier, width and rate, on which the load puts the same `amounts`.
    """
    wiring, count = load.router.resources.wiring, _rows_below(load, load.router.resources.first_hbm)
    bundles, amounts = load.rows[:count], amounts[:count]
    is_edge = np.ones(count + 1, np.bool_)
    is_new_kind = wiring.shared("bundles unlike the one before", lambda: _starts_new_kind(wiring))
    alone = is_split[bundles]
    is_edge[1:-1] = (bundles[1:] != bundles[:-1] + 1) | (amounts[1:] != amounts[:-1])
    is_edge[1:-1] |= is_new_kind[bundles[1:]] | alone[1:] | alone[:-1]
    return np.concatenate((bundles[is_edge[:-1]], bundles[is_edge[1:]] + 1))


def _starts_new_kind(wiring: Wiring) -> Bools:
    tier, link_count = wiring.bundles.tier, wiring.bundles.link_count
    differs = np.ones(len(tier), np.bool_)
    differs[1:] = (tier[1:] != tier[:-1]) | (link_count[1:] != link_count[:-1])
    differs[wiring.links.bundle[_first_links_of_new_rates(wiring)]] = True
    return differs


def _first_links_of_new_rates(wiring: Wiring) -> Ints:
    starts = wiring.links.rate_bytes_per_s.starts
    return starts[(starts > 0) & (starts < len(wiring.links.bundle))]


def _link_entries(load: Load, starts_run: Bools, is_split: Bools) -> tuple[Ints, Ints, Floats]:
    """Return places in a load's rows, a link for each, and the share of that row's bytes on the link.

    The first link of a run of bundles stands for all its links. A bundle that `is_split` has each link.
    """
    resources, wiring = load.router.resources, load.router.resources.wiring
    bundles = load.rows[: _rows_below(load, resources.first_hbm)]
    places, first_pinned = starts_run[bundles].nonzero()[0], _rows_below(load, resources.first_link)
    whole, split = places[~is_split[bundles[places]]], places[is_split[bundles[places]]]
    entries = whole, wiring.first_link[bundles[whole]], 1 / wiring.bundles.link_count[bundles[whole]]
    if not len(split) and first_pinned == len(load.rows):
        return entries
    pinned = np.arange(first_pinned, len(load.rows))
    links, of_split = wiring.links_of(bundles[split])
    return (
        np.concatenate((entries[0], split[of_split], pinned)),
        np.concatenate((entries[1], links, load.rows[pinned] - resources.first_link)),
        np.concatenate((entries[2], resources.link_share(links), np.ones(len(pinned)))),
    )
