"""A cluster's public form: a networkx graph, which GraphML can hold and `load_cluster` reads back."""

from typing import Any

import networkx as nx
import numpy as np

from rackfabric.base import limits
from rackfabric.base.arrays import Bools, Floats, Ints, distinct_pairs
from rackfabric.base.errors import InputError
from rackfabric.topology.wiring import NIC, TIERS, Wiring


def to_networkx(wiring: Wiring, link_health: Floats, gpu_works: Bools) -> "nx.MultiDiGraph[str]":
    """Return every node, GPUs first and in rank order, and an edge for each working link."""
    working = np.flatnonzero(link_health > 0)
    if len(working) > limits.MAX_EXPORTED_LINKS:
        raise InputError(
            f"a graph of {len(working):,} links would take about {len(working) * 600 / 1e9:.0f} GB, and the "
            f"limit is {limits.MAX_EXPORTED_LINKS:,} links. Simulating needs no graph; to look at one, "
            "use fewer racks."
        )
    graph: nx.MultiDiGraph[str] = nx.MultiDiGraph()
    names = list(wiring.node_names)
    for nodes in wiring.nodes:
        kind = "gpu" if nodes.role == "gpu" else "switch"
        for i, owner in enumerate(nodes.owners.tolist()):
            graph.add_node(names[nodes.first + i], kind=kind, role=nodes.role, **{nodes.owner: owner})
    bundles, bundle = wiring.bundles, wiring.links.bundle[working]
    rates = (wiring.links.rate_bytes_per_s.whole() * link_health)[working]
    ends = np.stack((bundles.source[bundle], bundles.target[bundle]))
    if wiring.gpus_per_nic > 1:
        names += _add_shared_nics(graph, wiring, working, ends, gpu_works)
    columns = ends[0], ends[1], bundles.tier[bundle], bundles.latency_s[bundle]
    for source, target, tier, latency_s, rate in zip(*(c.tolist() for c in (*columns, rates)), strict=True):
        graph.add_edge(names[source], names[target], **_edge(TIERS[tier], rate, latency_s))
    return graph


def _edge(tier: str, bytes_per_s: float, latency_s: float) -> dict[str, Any]:
    return {
        "tier": tier,
        "bandwidth": f"{bytes_per_s * 8 / 1e9:.15g} Gb/s",
        "latency": f"{latency_s * 1e9:.15g} ns",
        "bytes_per_s": bytes_per_s,
        "latency_s": latency_s,
    }


def _add_shared_nics(
    graph: "nx.MultiDiGraph[str]", wiring: Wiring, links: Ints, ends: Ints, gpu_works: Bools
) -> list[str]:
    """Make each working NIC a node, which its GPUs reach at its whole rate. Return the new nodes' names.

    `ends` are [source, target] x `links`. Those at a NIC are changed from its holder to the new node.
    """
    end, place = np.nonzero((ends < len(wiring.gpus)) & (wiring.link_tier[links] == NIC))
    link = links[place]
    port = np.maximum(wiring.links.port[link], wiring.links.port[wiring.links.reverse[link]])
    holders, numbers, nic = distinct_pairs(ends[end, place], port // wiring.ports_per_nic)
    ends[end, place] = wiring.node_count + nic
    names = []
    for holder, number in zip(holders.tolist(), numbers.tolist(), strict=True):
        names.append(f"{wiring.nic_users_name(holder)}/nic{number}")
        graph.add_node(names[-1], kind="switch", role="nic", rack=int(wiring.gpus.owners[holder]))
    edge = _edge(
        "pcie", float(wiring.links.rate_bytes_per_s[link].max(initial=0)) * wiring.ports_per_nic, 0.0
    )
    gpus, nic = wiring.nic_users(holders)
    for gpu, used in zip(gpus[gpu_works[gpus]].tolist(), nic[gpu_works[gpus]].tolist(), strict=True):
        graph.add_edge(wiring.node_names[gpu], names[used], **edge)
        graph.add_edge(names[used], wiring.node_names[gpu], **edge)
    return names
