"""Clusters as graphs: from any networkx graph or a grid such as a torus, and back to networkx."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np

from rackfabric.base import limits
from rackfabric.base.arrays import Bools, Floats, Ints, distinct_pairs
from rackfabric.base.errors import InputError, choose, located
from rackfabric.base.units import parse_rate, parse_time
from rackfabric.formats.fabrics.astra import Dimension
from rackfabric.topology.builder import WiringBuilder
from rackfabric.topology.settings import ScaleUp
from rackfabric.topology.wiring import NIC, SCALE_UP, TIERS, Graph, Wiring

if TYPE_CHECKING:
    import networkx as nx


@dataclass(frozen=True)
class ImportedGraph:
    """Named nodes, GPUs first and in their given order, and directed links between them."""

    names: tuple[str, ...]
    gpus: int
    source: Ints
    target: Ints
    rate_bytes_per_s: Floats
    latency_s: Floats


def import_graph(graph: "nx.Graph[Any]") -> ImportedGraph:
    """Check a graph: nodes have a `kind`, edges a `bandwidth` and perhaps a `latency`."""
    if not hasattr(graph, "is_directed"):
        raise InputError(
            f"a topology is a preset's name, a file or a networkx graph, not {type(graph).__name__}."
        )
    if len(graph) > limits.MAX_IMPORTED_NODES:
        raise InputError(
            f"the graph has {len(graph):,} nodes, over the limit of {limits.MAX_IMPORTED_NODES:,}. "
            "Describe a larger cluster with a preset and scale_out settings."
        )
    by_kind: dict[str, list[Any]] = {"gpu": [], "switch": []}
    for node, data in graph.nodes(data=True):
        with located(f"node {node!r}"):
            kind = _attributes(data, "kind", 'Set it to "gpu" or "switch".')["kind"]
            by_kind[choose("kind", str(kind), by_kind)].append(node)
    if not by_kind["gpu"]:
        raise InputError('the graph has no GPU. Set kind to "gpu" on at least one node.')
    number = {node: i for i, node in enumerate(by_kind["gpu"] + by_kind["switch"])}
    names = tuple("_".join(map(str, node)) if isinstance(node, tuple) else str(node) for node in number)
    if len(set(names)) < len(names):
        raise InputError("two nodes have the same name when written as text. Rename one.")

    rate, time = cache(parse_rate), cache(parse_time)
    links = []
    for a, b, data in graph.edges(data=True):
        with located(f"edge from {a!r} to {b!r}"):
            if a == b:
                raise InputError("a link cannot join a node to itself. Remove it.")
            given = _attributes(data, "bandwidth", 'Give one with its unit, such as "400 Gb/s".')
            figures = rate(str(given["bandwidth"])), time(str(given.get("latency", 0)))
        links.append((number[a], number[b], *figures))
        if not graph.is_directed():
            links.append((number[b], number[a], *figures))
    if not links:
        raise InputError("the graph has no edges. Join its GPUs with edges that have a bandwidth.")
    table = np.array(links)
    source, target = table[:, 0].astype(np.int64), table[:, 1].astype(np.int64)
    return ImportedGraph(names, len(by_kind["gpu"]), source, target, table[:, 2], table[:, 3])


def _attributes(data: Mapping[Any, Any], needed: str, advice: str) -> dict[str, Any]:
    """Return a node's or an edge's attributes, with their names in small letters."""
    given = {str(key).strip().lower(): value for key, value in data.items()}
    if needed not in given:
        raise InputError(f"it has no {needed}. {advice}")
    return given


def wire_graph(graph: ImportedGraph) -> Wiring:
    """Wire a graph as one scale-up domain in which every node forwards."""
    builder = WiringBuilder()
    builder.add_nodes("gpu", "rack", np.array([graph.gpus]))
    builder.add_nodes("switch", "rack", np.array([len(graph.names) - graph.gpus]))
    bundles = builder.add_links(graph.source, graph.target, SCALE_UP, graph.rate_bytes_per_s, graph.latency_s)
    shape = Graph(first_node=0, nodes=len(graph.names), first_bundle=0, bundles=bundles)
    return Wiring(*builder.finish(), shape, None, np.zeros(graph.gpus, np.int64), given_names=graph.names)


def torus(up: ScaleUp) -> ImportedGraph:
    if not up.shape or up.link_rate is None:
        raise InputError("a torus needs scale_up.shape, such as [4, 4, 4], and scale_up.link_rate.")
    shape = "ring" if up.wrap else "line"
    return grid([Dimension(shape, size, up.link_rate, up.latency) for size in up.shape])


def grid(dimensions: Sequence[Dimension]) -> ImportedGraph:
    """Return the graph, with GPUs numbered along the first dimension fastest."""
    gpus = prod(dimension.size for dimension in dimensions)
    nodes = gpus + sum(gpus // own.size for own in dimensions if own.shape == "switch")
    meshed = sum(gpus * own.size for own in dimensions if own.shape == "fullyconnected")
    if not 1 < gpus <= nodes <= limits.MAX_IMPORTED_NODES or meshed > limits.MAX_SITE_CABLES:
        raise InputError(
            f"a network with dimensions takes 2 to {limits.MAX_IMPORTED_NODES:,} GPUs and switches, "
            f"and at most {limits.MAX_SITE_CABLES:,} links. Change its sizes."
        )
    names, links, stride = [f"gpu{number}" for number in range(gpus)], [], 1
    for number, (shape, size, rate, latency_s) in enumerate(dimensions):
        rows = np.arange(gpus).reshape(-1, size, stride).swapaxes(1, 2).reshape(-1, size)
        if shape == "switch":
            ends = rows, np.broadcast_to(len(names) + np.arange(len(rows))[:, None], rows.shape)
            names += [f"switch{number}-{row}" for row in range(len(rows))]
        elif shape == "fullyconnected":
            first, second = np.triu_indices(size, 1)
            ends = rows[:, first], rows[:, second]
        elif shape == "ring" and size > 2:
            ends = rows, np.roll(rows, -1, axis=1)
        else:  # A line. Two GPUs have one link, even as a ring.
            ends = rows[:, :-1], rows[:, 1:]
        for source, target in (ends, ends[::-1]):
            links.append(np.broadcast_arrays(source.ravel(), target.ravel(), rate, latency_s))
        stride *= size
    source, target, rates, latencies_s = map(np.concatenate, zip(*links, strict=True))
    return ImportedGraph(tuple(names), gpus, source, target, rates, latencies_s)


def to_networkx(wiring: Wiring, link_health: Floats, gpu_works: Bools) -> "nx.MultiDiGraph[str]":
    """Return every node, GPUs first and in rank order, and an edge for each working link."""
    import networkx as nx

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

    `ends` are [source, target] x `links`. An end at a NIC is changed in place, from a GPU to the new node.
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
    port_rate = float(wiring.links.rate_bytes_per_s[link].max(initial=0))
    edge = _edge("pcie", port_rate * wiring.ports_per_nic, 0.0)
    gpus, nic = wiring.nic_users(holders)
    for gpu, used in zip(gpus[gpu_works[gpus]].tolist(), nic[gpu_works[gpus]].tolist(), strict=True):
        graph.add_edge(wiring.node_names[gpu], names[used], **edge)
        graph.add_edge(names[used], wiring.node_names[gpu], **edge)
    return names
