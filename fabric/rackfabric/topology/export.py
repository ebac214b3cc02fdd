"""A cluster's public form: a networkx graph, which GraphML can hold and `load_cluster` reads back."""

import networkx as nx
import numpy as np

from rackfabric import limits
from rackfabric.arrays import Floats
from rackfabric.errors import InputError
from rackfabric.topology.wiring import TIERS, Wiring


def to_networkx(wiring: Wiring, link_health: Floats) -> "nx.MultiDiGraph[str]":
    """Return every node, GPUs first and in rank order, and an edge for each working link."""
    working = np.flatnonzero(link_health > 0)
    if len(working) > limits.MAX_EXPORTED_LINKS:
        raise InputError(
            f"a graph of {len(working):,} links would take about {len(working) * 600 / 1e9:.0f} GB, and the "
            f"limit is {limits.MAX_EXPORTED_LINKS:,} links. Simulating needs no graph; to look at one, "
            "use fewer racks."
        )
    graph: nx.MultiDiGraph[str] = nx.MultiDiGraph()
    names = wiring.node_names
    for nodes in wiring.nodes:
        kind = "gpu" if nodes.role == "gpu" else "switch"
        for i, owner in enumerate(nodes.owners.tolist()):
            graph.add_node(names[nodes.first + i], kind=kind, role=nodes.role, **{nodes.owner: owner})
    bundles, bundle = wiring.bundles, wiring.links.bundle[working]
    rates = (wiring.links.rate_bytes_per_s * link_health)[working]
    columns = bundles.source[bundle], bundles.target[bundle], bundles.tier[bundle], bundles.latency_s[bundle]
    for source, target, tier, latency_s, rate in zip(*(c.tolist() for c in (*columns, rates)), strict=True):
        graph.add_edge(
            names[source],
            names[target],
            tier=TIERS[tier],
            bandwidth=f"{rate * 8 / 1e9:.15g} Gb/s",
            latency=f"{latency_s * 1e9:.15g} ns",
            bytes_per_s=rate,
            latency_s=latency_s,
        )
    return graph
