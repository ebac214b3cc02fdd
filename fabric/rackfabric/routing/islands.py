"""Which GPUs scale-up still joins. Faults can break a domain into islands, which only scale-out joins."""

import numpy as np

from rackfabric.base.arrays import Floats, Ints, PatchedArray, distinct_pairs
from rackfabric.routing.fabric import Fabric
from rackfabric.topology.cluster import Cluster
from rackfabric.topology.wiring import SCALE_UP, Graph, Stage


def islands(cluster: Cluster, weight: PatchedArray) -> PatchedArray:
    """Return each GPU's island: its connected component over the working scale-up links.

    `weight` is 0 for a dead bundle. An imported graph has no other network, and stays one island.
    """
    wiring, domain = cluster.wiring, cluster.domain
    dead = weight.rows[weight.values == 0]
    dead_ends = wiring.bundles.source[dead[wiring.bundles.tier[dead] == SCALE_UP]]
    if not len(dead_ends) or isinstance(wiring.scale_up, Graph):
        return PatchedArray(domain)
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    broken = np.isin(domain, domain[dead_ends[dead_ends < cluster.gpus]])
    to_host = wiring.scale_up.above if isinstance(wiring.scale_up, Stage) else None
    if isinstance(to_host, Stage):  # A dead link from a PCIe switch to its host ends at no GPU.
        switches, switch = wiring.nodes[1], dead_ends - to_host.first_lower
        broken |= np.isin(
            wiring.gpus.owners, switches.owners[switch[(switch >= 0) & (switch < len(switches))]]
        )
    gpus = np.flatnonzero(broken)
    bundles = wiring.scale_up_bundles(gpus)
    row, lane = np.nonzero(weight[bundles] > 0)
    # vPods share their rack's switches and cables but never relay for each other: each gets its own copy.
    reached = wiring.bundles.target[bundles[row, lane]]
    if isinstance(to_host, Stage):
        switch = reached - to_host.first_lower
        reached = np.where(weight[to_host.first_bundle + switch] > 0, to_host.upper[switch, 0], reached)
    ends = np.append(gpus, reached)
    node = distinct_pairs(np.append(domain[gpus], domain[gpus[row]]), ends)[2]
    nodes = int(node.max()) + 1
    joins = coo_array((np.ones(len(row)), (node[row], node[len(gpus) :])), shape=(nodes, nodes))
    component = connected_components(joins, directed=False)[1][node[: len(gpus)]]

    # The first island of a domain keeps the domain's number, and the others get new ones.
    of_domain, _, island = distinct_pairs(domain[gpus], component)
    is_new = np.diff(of_domain, prepend=-1) == 0
    return PatchedArray(domain, gpus, np.where(is_new, domain.max() + np.cumsum(is_new), of_domain)[island])


def hops_apart(fabric: Fabric, island: PatchedArray, source: Ints, target: Ints) -> Floats:
    """Return how many scale-up transfers in a row join each pair of GPUs of one island."""
    from scipy.sparse.csgraph import shortest_path

    hops = np.empty(len(source))
    for number in np.unique(island[source]).tolist():
        gpus, here = np.flatnonzero(island.whole() == number), island[source] == number
        joined = fabric.width(np.repeat(gpus, len(gpus)), np.tile(gpus, len(gpus))).reshape(len(gpus), -1)
        table = shortest_path(np.sign(joined), unweighted=True)
        hops[here] = table[np.searchsorted(gpus, source[here]), np.searchsorted(gpus, target[here])]
    return hops
