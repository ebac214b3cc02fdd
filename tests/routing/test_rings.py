"""Rings that are found in the wiring of an imported graph."""

import networkx as nx
import numpy as np
import pytest
from pytest import approx

from rackfabric import Job, bench, load_cluster, simulate
from rackfabric.routing.rings.direct import direct_rings


def shuffled(graph, seed=0):
    """Return a graph with its nodes in a random order. By default they are GPUs, and links have 50 GB/s."""
    nodes, mixed = list(graph.nodes(data=True)), type(graph)()
    for place in np.random.default_rng(seed).permutation(len(nodes)):
        mixed.add_node(nodes[place][0], **{"kind": "gpu", **nodes[place][1]})
    mixed.add_edges_from((a, b, {"bandwidth": "50 GB/s", **data}) for a, b, data in graph.edges(data=True))
    return mixed


def torus(*sides):
    return nx.grid_graph(sides, periodic=True)


def ring_busbw(graph, collective="all-reduce", seed=0, **faults):
    cluster = load_cluster(shuffled(graph, seed), ideal=True, **faults)
    return bench(cluster, collective, "1 GB", algorithm="ring")[0].busbw_bytes_per_s


def test_a_hybrid_cube_mesh_carries_six_rings():
    # As in a DGX-1: each GPU has six links of 25 GB/s, to four neighbours.
    graph = nx.Graph()
    for links, pairs in ((2, "03 12 23 47 56 67 04 15"), (1, "01 02 13 45 46 57 26 37")):
        graph.add_edges_from(map(tuple, pairs.split()), bandwidth=f"{25 * links} GB/s")
    assert ring_busbw(graph) == approx(150e9)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("sides", [(3, 3), (4, 4), (5, 7), (4, 6), (12, 12)])
def test_a_torus_fills_all_four_links_in_any_order_of_its_nodes(sides, seed):
    assert ring_busbw(torus(*sides), seed=seed) == approx(200e9)


@pytest.mark.parametrize("collective", ["all-gather", "reduce-scatter", "broadcast", "reduce"])
def test_every_ring_collective_uses_the_rings(collective):
    assert ring_busbw(torus(4, 4), collective) == approx(200e9)


def test_auto_reaches_the_bound_on_a_three_dimensional_torus():
    graph = shuffled(torus(4, 4, 4))
    nx.set_edge_attributes(graph, "1 us", "latency")
    assert bench(load_cluster(graph), "all-reduce", "1 GB")[0].fraction_of_bound > 0.9


def test_a_cube_needs_rings_that_share_links():
    assert ring_busbw(nx.hypercube_graph(3)) == approx(150e9)


def test_rings_are_found_again_around_a_dead_link():
    assert ring_busbw(torus(6, 6), fail=["0_0->0_1"]) == approx(150e9)


def test_a_ring_under_switches_finishes_one_leaf_before_the_next():
    graph = nx.Graph(
        [(f"leaf{gpu % 4}", gpu) for gpu in range(32)] + [("spine", f"leaf{n}") for n in range(4)]
    )
    nx.set_node_attributes(graph, {node: "switch" for node in graph if isinstance(node, str)}, "kind")
    assert ring_busbw(graph) == approx(50e9)


def test_one_way_links_are_used_their_own_way_round():
    assert ring_busbw(nx.cycle_graph(7, nx.DiGraph), "reduce-scatter") == approx(50e9)


def test_each_group_has_rings_of_its_own():
    # Each row of a torus is a ring both ways.
    graph = nx.convert_node_labels_to_integers(torus(4, 4), ordering="sorted")
    cluster, job = nx.Graph(), Job()
    cluster.add_nodes_from(range(16), kind="gpu")
    cluster.add_edges_from(graph.edges, bandwidth="50 GB/s")
    job.collective("all-reduce", "1 GB", algorithm="ring", group={"size": 4})
    assert simulate(load_cluster(cluster, ideal=True), [job]).jobs[0].time_s <= 1.5e9 / 100e9 * (1 + 1e-9)


@pytest.mark.parametrize("seed", range(10))
def test_what_is_found_are_whole_rings_on_links_that_exist(seed):
    graph = nx.random_regular_graph(4, 10 + 2 * seed, seed)
    links = nx.to_scipy_sparse_array(graph, nodelist=range(len(graph)))
    links.sort_indices()
    source, target = (ends.astype(np.int64) for ends in links.nonzero())
    rings = direct_rings(len(graph), source, target, np.ones(len(source)))
    assert len(rings) >= 6
    for successor in rings:
        ring = nx.DiGraph(enumerate(successor.tolist()))
        assert nx.is_strongly_connected(ring) and all(graph.has_edge(*hop) for hop in ring.edges)
