"""Which GPUs scale-up still joins. Faults can break a domain into islands, which only scale-out joins."""

import numpy as np

from rackfabric.arrays import Floats, Ints, distinct_pairs
from rackfabric.routing.fabric import Fabric
from rackfabric.topology.cluster import Cluster
from rackfabric.topology.wiring import SCALE_UP, Graph


def islands(cluster: Cluster, weight: Floats) -> Ints:
    """Number the GPUs so that two are equal if working scale-up links join them, by way of others or not.

    `weight` is 0 for a dead bundle. An imported graph has no other network, and stays one island.
    """
    bundles, domain = cluster.wiring.bundles, cluster.domain
    if not cluster.faults or isinstance(cluster.wiring.scale_up, Graph):
        return domain
    own = np.flatnonzero((bundles.tier == SCALE_UP) & (bundles.source < cluster.gpus))
    own = own[bundles.link_count[own] > 0]
    gpu, end, works = bundles.source[own], bundles.target[own], weight[own] > 0
    if works.all():
        return domain
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    damaged = np.bincount(domain[gpu], weights=~works, minlength=int(domain.max()) + 1)[domain] > 0
    gpu, end = gpu[works & damaged[gpu]], end[works & damaged[gpu]]
    # vPods share their rack's switches and cables but never relay for each other: each gets its own copy.
    everyone = np.arange(cluster.gpus)
    _, _, node = distinct_pairs(np.append(domain, domain[gpu]), np.append(everyone, end))
    nodes = int(node.max()) + 1
    joins = coo_array((np.ones(len(gpu)), (node[gpu], node[cluster.gpus :])), shape=(nodes, nodes))
    component = connected_components(joins, directed=False)[1][node[everyone]]
    return distinct_pairs(domain, component * damaged)[2]


def hops_apart(fabric: Fabric, island: Ints, source: Ints, target: Ints) -> Floats:
    """Return how many scale-up transfers in a row join each pair of GPUs of one island."""
    from scipy.sparse.csgraph import shortest_path

    hops = np.empty(len(source))
    for number in np.unique(island[source]).tolist():
        gpus, here = np.flatnonzero(island == number), island[source] == number
        joined = fabric.width(np.repeat(gpus, len(gpus)), np.tile(gpus, len(gpus))).reshape(len(gpus), -1)
        table = shortest_path(np.sign(joined), unweighted=True)
        hops[here] = table[np.searchsorted(gpus, source[here]), np.searchsorted(gpus, target[here])]
    return hops
