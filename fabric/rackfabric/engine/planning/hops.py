"""The latency that a phase's steps save because they do not all take its longest path between domains."""

import numpy as np

from rackfabric.collectives.schedule import Phase
from rackfabric.collectives.traffic import Pairs, ThroughSwitch
from rackfabric.routing.loads import Routed
from rackfabric.routing.router import Router
from rackfabric.topology.clos import between_halls_s
from rackfabric.topology.cluster import Cluster

_MOST_LAPS = 2  # how often a chunk of a ring or a tree can leave one domain
_ROUNDING_S = 1e-12


def short_hops_s(router: Router, phase: Phase, routed: Routed) -> float:
    """Return what the steps save that stay in a hall, or under a leaf."""
    steps, cluster = phase.steps, router.cluster
    out, nics, longest_s = cluster.settings.scale_out, cluster.wiring.scale_out, float(routed.latency_s[1])
    if out is None or nics is None:
        return 0.0
    saved_s, most_under_a_leaf = 0.0, steps.across
    if steps.in_hall and longest_s > (halls_s := between_halls_s(out, cluster.settings.halls)):
        saved_s, most_under_a_leaf, longest_s = steps.in_hall * halls_s, steps.in_hall, longest_s - halls_s
    # Any step may have a relay at each end, so only the rest of the path can be saved.
    spines_s = longest_s - 2 * nics.latency_s - (2 * router.relay_latency_s if routed.relayed else 0.0)
    if not phase.pipelined or steps.across <= _MOST_LAPS or spines_s <= _ROUNDING_S:
        return saved_s
    over_spines = _MOST_LAPS * _domains_with_long_hops(cluster, phase)
    return saved_s + min(max(steps.across - over_spines, 0), most_under_a_leaf) * spines_s


def _domains_with_long_hops(cluster: Cluster, phase: Phase) -> int:
    """Return the number of domains that send to another domain under another leaf."""
    nics, domain = cluster.wiring.scale_out, cluster.domain
    assert nics
    leaves = nics.upper if cluster.placed else nics.upper[:, :1]  # Generated planes are all cabled alike.
    has_long_hop = np.zeros(cluster.gpus, np.bool_)
    for pattern in (leg.pattern for leg in phase.legs):
        if isinstance(pattern, Pairs):
            for pairs in pattern.listed():
                across = np.flatnonzero(domain[pairs.source] != domain[pairs.target])
                source, target = pairs.source[across], pairs.target[across]
                has_long_hop[domain[source[(leaves[source] != leaves[target]).any(axis=1)]]] = True
        elif not isinstance(pattern, ThroughSwitch):
            crossing = pattern.crossing(domain)
            has_long_hop[crossing.sides[crossing.leaves > 0]] = True
    return int(has_long_hop.sum())
