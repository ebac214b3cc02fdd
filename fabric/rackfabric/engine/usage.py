"""What a timeline put on the links: in all, tier by tier, and over time."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from rackfabric.base.arrays import Floats, distinct, ratio, sum_by
from rackfabric.engine.bottleneck import Bottleneck, busiest
from rackfabric.engine.load import Load
from rackfabric.engine.timeline import PhaseRun, Sent, Timeline
from rackfabric.routing.loads import Routed
from rackfabric.routing.recorder import LoadRecorder
from rackfabric.routing.router import Router
from rackfabric.topology.cluster import Cluster
from rackfabric.topology.wiring import TIERS

_LINK_SAMPLES = 40_000_000  # links x moments in a plot over time: about a second's work


def _during(sent: Iterable[Sent], start_s: float, end_s: float) -> dict[Load, Floats]:
    """Return the payload bytes that each load put on its rows between two times."""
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
    carried = {load: load.per_unit * size_bytes for load, size_bytes in columns.items()}
    for load, flow_bytes in flows.items():
        carried[load] = carried.get(load, 0.0) + np.asarray(load.flow_usage @ flow_bytes)
    return carried


def link_bytes(cluster: Cluster, sent: Iterable[Sent], start_s: float = 0.0, end_s: float = np.inf) -> Floats:
    """Return the payload bytes that each link carried."""
    by_routes: dict[Router, list[tuple[Load, Floats]]] = defaultdict(list)
    for load, carried in _during(sent, start_s, end_s).items():
        by_routes[load.router].append((load, carried))
    total = np.zeros(len(cluster.link_health))
    for router, loads in by_routes.items():
        resource_bytes = np.zeros(router.resources.count)
        for load, carried in loads:
            resource_bytes[load.rows] += carried
        total += router.resources.link_bytes(resource_bytes)
    return total


def utilization(cluster: Cluster, carried_bytes: Floats, time_s: float) -> Floats:
    """Return the payload on each link as a share of what its raw rate, less any standing fault, allows."""
    return ratio(
        carried_bytes, cluster.wiring.links.rate_bytes_per_s.whole() * cluster.link_health.whole() * time_s
    )


def shared_bottleneck(timeline: Timeline, phase_run: PhaseRun) -> Bottleneck:
    """Name the busiest of the resources that one phase used, counting everything that ran beside it.

    If parts failed or came back meanwhile, the state in which the phase spent longest counts.
    """
    moves, start_s, end_s = timeline.moves, phase_run.start_s, phase_run.end_s
    beside = np.flatnonzero((moves.end_s >= start_s) & (moves.start_s <= end_s))
    spent_s = np.minimum(moves.end_s[beside], end_s) - np.maximum(moves.start_s[beside], start_s)
    numbers, place = distinct(moves.load[beside])
    is_own = np.array([moves.loads[number].phase is phase_run.load.phase for number in numbers.tolist()])[
        place
    ]
    states, state_of = distinct(moves.state[beside[is_own]])
    state = states[sum_by(state_of, spent_s[is_own], len(states)).argmax()]
    in_state = moves.state[beside] == state
    load = moves.loads[moves.load[beside[is_own & in_state][0]]]

    is_column = in_state & ~np.isnan(moves.size_bytes[beside])
    lasts_s = moves.end_s[beside] - moves.start_s[beside]
    inside = np.where(lasts_s > 0, ratio(spent_s, lasts_s), 1.0)
    sizes = sum_by(place[is_column], (moves.size_bytes[beside] * inside)[is_column], len(numbers))
    others = [
        (moves.loads[n], size) for n, size in zip(numbers.tolist(), sizes.tolist(), strict=True) if size
    ]
    by_flow = _during((timeline.sent[n] for n in beside[in_state & ~is_column].tolist()), start_s, end_s)
    recorder = LoadRecorder(load.router.resources.count)
    for other, other_bytes in (*((other, other.per_unit * size) for other, size in others), *by_flow.items()):
        recorder.add(other.rows, other_bytes)
    carried, capacity = Routed.of(recorder).at(load.rows), moves.capacities[state][load.rows]
    return busiest(
        load.router.resources,
        load.rows,
        np.where(capacity > 0, ratio(carried, capacity), np.inf),
        load.unevenness,
    )


@dataclass(frozen=True)
class OverTime:
    """The utilization of each tier that carried anything, between each two of `edges_s`."""

    edges_s: Floats
    mean: dict[str, Floats]
    peak: dict[str, Floats]


def span_edges_s(cluster: Cluster, timeline: Timeline, fewest: int, most: int) -> Floats:
    """Return the edges of equal spans of a run. A larger cluster gets fewer, since each takes all links."""
    count = int(np.clip(_LINK_SAMPLES // max(len(cluster.link_health), 1), fewest, most))
    return np.linspace(0, timeline.end_s, count + 1)


def utilization_during(cluster: Cluster, timeline: Timeline, start_s: float, end_s: float) -> Floats:
    within = np.flatnonzero((timeline.moves.start_s < end_s) & (timeline.moves.end_s > start_s))
    carried = link_bytes(cluster, (timeline.sent[i] for i in within.tolist()), start_s, end_s)
    return utilization(cluster, carried, end_s - start_s)


def over_time(cluster: Cluster, timeline: Timeline) -> OverTime:
    tier, working = cluster.wiring.link_tier, cluster.link_health.whole() > 0
    edges_s = span_edges_s(cluster, timeline, 8, 240)
    mean, peak = np.zeros((2, len(edges_s) - 1, len(TIERS)))
    links_in_tier = sum_by(tier, working.astype(np.float64), len(TIERS))
    changes_s = np.concatenate((timeline.moves.start_s, timeline.moves.end_s))
    for k, (start_s, end_s) in enumerate(pairwise(edges_s.tolist())):
        if k and not ((changes_s > edges_s[k - 1]) & (changes_s < end_s)).any():  # It is as the span before.
            mean[k], peak[k] = mean[k - 1], peak[k - 1]
            continue
        used = utilization_during(cluster, timeline, start_s, end_s)
        mean[k] = ratio(sum_by(tier, used, len(TIERS)), links_in_tier)
        np.maximum.at(peak[k], tier, used)
    busy = np.flatnonzero(peak.any(axis=0)).tolist()
    return OverTime(edges_s, {TIERS[t]: mean[:, t] for t in busy}, {TIERS[t]: peak[:, t] for t in busy})


@dataclass(frozen=True)
class TierUsage:
    """The utilization of a tier's working links over a whole run.

    `levels` are its distinct values, highest first. `shares[i]` of the links have `levels[i]` or more.
    """

    name: str
    links: int
    mean: float
    levels: Floats
    shares: Floats

    @property
    def peak(self) -> float:
        return float(self.levels[0])


def by_tier(cluster: Cluster, timeline: Timeline) -> list[TierUsage]:
    used = utilization(cluster, link_bytes(cluster, timeline.sent), timeline.end_s)
    working, tiers = cluster.link_health.whole() > 0, []
    for tier, name in enumerate(TIERS):
        if len(own := used[working & (cluster.wiring.link_tier == tier)]):
            levels, counts = np.unique(own, return_counts=True)
            shares = counts[::-1].cumsum() / len(own)
            tiers.append(TierUsage(name, len(own), float(own.mean()), levels[::-1], shares))
    return tiers
