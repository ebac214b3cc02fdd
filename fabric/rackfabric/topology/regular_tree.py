"""One plane of a leaf-spine fabric as the regular fat tree that htsim takes.

Idle hosts and leaves fill the gaps, so that each real switch keeps its own uplinks.
"""

from math import ceil
from typing import NamedTuple

import numpy as np

from rackfabric.base.arrays import Ints, distinct, expand
from rackfabric.formats.fabrics.htsim import (
    MOST_HOSTS_ON_A_LEAF,
    MOST_PORTS_WITH_CORE_LINKS,
    Tier,
    no_htsim_form,
)
from rackfabric.topology.cluster import Cluster
from rackfabric.topology.wiring import Stage, Wiring


class RegularTree(NamedTuple):
    """`host` is each GPU's host. `notes` tell where the tree differs from the fabric."""

    host: Ints
    tiers: list[Tier]
    notes: list[str]


class _Level(NamedTuple):
    """Hosts under leaves, or leaves in pods. There are `parents` of those, each with these ports."""

    place: Ints  # of each host or leaf, among all the `parents * down` places
    parents: int
    down: int
    up: int
    split: int  # into how many each real one was cut


def regular_tree(cluster: Cluster) -> RegularTree:
    """Return the first plane, or raise NoAnswerError if it is no healthy leaf-spine design."""
    wiring, out, stages = cluster.wiring, cluster.settings.scale_out, _stages(cluster)
    assert out
    holders, holder = distinct(wiring.nic_holder(np.arange(cluster.gpus)))
    switches, leaf = distinct(stages[0].upper[holders, 0])
    # If a leaf must be cut, the hosts that talk most stay together: a rail, or else a rack.
    order = wiring.gpus.numbers[holders] if out.design == "rail-optimized" else holders
    notes, bundle = [], 1
    if len(stages) == 1:
        uplinks = np.bincount(leaf)
    else:
        cables = _cables(wiring, stages[1])[switches - stages[1].first_lower]
        uplinks = cables.sum(axis=1)
        bundle = int(cables.max()) if len(stages) == 2 and not np.ptp(cables) else 1
    leaves = _fitted(leaf, order, int(uplinks.max()), MOST_HOSTS_ON_A_LEAF, counts_uplinks=False)
    if np.ptp(uplinks):
        notes.append(f"Leaves have {uplinks.min()} to {uplinks.max()} uplinks. In htsim all have the most.")
    if leaves.split > 1:
        bundle = 1
        notes.append(
            f"htsim takes at most {MOST_HOSTS_ON_A_LEAF} hosts on a leaf, so each leaf is cut into "
            f"{leaves.split}, with {leaves.up} uplinks each. Traffic between those parts crosses a spine."
        )

    rate, latencies_s = out.port_rate, [stage.latency_s for stage in (*stages, stages[-1])]
    tiers = [Tier(leaves.down, leaves.up, 1, rate, latencies_s[0])]
    if len(stages) < 3:
        tiers.append(Tier(max(leaves.parents, 2) * bundle, 0, bundle, rate, latencies_s[1]))
        return RegularTree(leaves.place[holder], tiers, notes)

    spines = stages[1].upper[switches - stages[1].first_lower]
    pod = distinct(spines[:, 0])[1].repeat(leaves.split)
    to_cores = _cables(wiring, stages[2])[spines - stages[2].first_lower].sum(axis=(1, 2)).max()
    # Each of a leaf's uplinks gets a spine of its own, which keeps the spines small.
    each_up = max(round(to_cores / leaves.up), 1)
    pods = _fitted(pod, np.arange(len(pod)), each_up, MOST_PORTS_WITH_CORE_LINKS, counts_uplinks=True)
    if pods.parents > MOST_PORTS_WITH_CORE_LINKS:
        raise no_htsim_form(f"its cores would need over {MOST_PORTS_WITH_CORE_LINKS} ports. Use fewer GPUs")
    if pods.split > 1:
        notes.append(
            f"htsim takes at most {MOST_PORTS_WITH_CORE_LINKS} ports on a spine under cores, so each pod is "
            f"cut into {pods.split}. Traffic between those parts crosses a core."
        )
    tiers.append(Tier(pods.down, pods.up, 1, rate, latencies_s[1]))
    tiers.append(Tier(max(pods.parents, 2), 0, 1, rate, latencies_s[2]))
    own_leaf, port = np.divmod(leaves.place, leaves.down)
    return RegularTree((pods.place[own_leaf] * leaves.down + port)[holder], tiers, notes)


def _stages(cluster: Cluster) -> list[Stage]:
    out, nics = cluster.settings.scale_out, cluster.wiring.scale_out
    stages = nics.and_above() if nics else []
    is_leaf_spine = stages and stages[-1].above is None and not (cluster.placed or cluster.wiring.rail.any())
    if out is None or not is_leaf_spine or cluster.settings.halls.count > 1:
        raise no_htsim_form("it is no generated leaf-spine design in one hall")
    if cluster.faults:
        raise no_htsim_form("it has faults")
    if out.ports_per_plane > 1:
        raise no_htsim_form("a NIC has several ports in a plane")
    return stages


def _cables(wiring: Wiring, stage: Stage) -> Ints:
    """Return lower switches x lanes of the number of cables."""
    bundles = slice(stage.first_bundle, stage.first_bundle + stage.upper.size)
    return wiring.bundles.link_count[bundles].reshape(stage.upper.shape).astype(np.int64)


def _fitted(parent: Ints, order: Ints, uplinks: int, most_ports: int, counts_uplinks: bool) -> _Level:
    """Give every parent the same downlinks, a multiple of its uplinks. Cut parents up until they fit."""
    children, split = np.bincount(parent), 0
    while True:
        split += 1
        each, up = ceil(children.max() / split), ceil(uplinks / split)
        down = up * ceil(each / up)
        if down + up * counts_uplinks <= most_ports:
            break
    own_parent, nth = expand(children)
    place = np.empty(len(parent), np.int64)
    place[np.lexsort((order, parent))] = (own_parent * split + nth // each) * down + nth % each
    return _Level(place, len(children) * split, down, up, split)
