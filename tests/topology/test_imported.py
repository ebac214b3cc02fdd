"""Graphs in and out."""

from collections import Counter

import networkx as nx
import pytest

from rackfabric.base import limits
from rackfabric.base.errors import InputError
from rackfabric.topology.cluster import load_cluster
from random_clusters import random_cluster


def line(kind=nx.MultiGraph, **edge):
    graph = kind()
    graph.add_node("hub", kind="Switch")
    graph.add_nodes_from("ba", kind="GPU")
    graph.add_edges_from([("b", "hub"), ("hub", "a")], **{"bandwidth": "400 Gb/s"} | edge)
    return graph


def edges(graph):
    return Counter(
        (a, b, round(d["bytes_per_s"]), round(d["latency_s"] * 1e15)) for a, b, d in graph.edges(data=True)
    )


def test_gpus_are_ranked_in_file_order_and_an_undirected_edge_is_a_duplex_cable():
    graph = load_cluster(line(latency="1 us")).graph
    assert list(graph) == ["b", "a", "hub"]
    assert edges(graph) == {(*ends, 50e9, 1e9): 1 for gpu in "ab" for ends in ((gpu, "hub"), ("hub", gpu))}
    assert set(load_cluster(line(nx.DiGraph)).graph.edges()) == {("b", "hub"), ("hub", "a")}


def test_parallel_edges_add_up_and_fail_by_name_or_one_at_a_time():
    graph = line()
    graph.add_edge("b", "hub", bandwidth="10 GB/s")
    cluster = load_cluster(graph)
    assert cluster.graph.out_degree("b", weight="bytes_per_s") == 60e9
    assert cluster.damaged(["b->hub"]).graph.degree("b") == 0
    left = cluster.damaged(["hub->b@1"]).graph
    assert (
        left.in_degree("b", weight="bytes_per_s")
        == left.out_degree("b", weight="bytes_per_s")
        in (10e9, 50e9)
    )


@pytest.mark.parametrize("seed", range(10))
def test_a_damaged_cluster_comes_back_from_graphml_link_for_link(seed, tmp_path):
    cluster = random_cluster(seed)
    nx.write_graphml(cluster.graph, tmp_path / "out.graphml")
    back = load_cluster(tmp_path / "out.graphml")
    assert back.gpus == cluster.gpus
    assert list(back.graph) == list(cluster.graph)
    assert edges(back.graph) == edges(cluster.graph)


def test_a_graph_can_borrow_the_gpu_of_a_preset(tmp_path):
    nx.write_graphml(line(), tmp_path / "line.graphml")
    (tmp_path / "mine.toml").write_text('extends = "helios"\ngraph = "line.graphml"')
    cluster = load_cluster(tmp_path / "mine.toml")
    assert (cluster.gpus, cluster.settings.gpu.name) == (2, "MI455X")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda g: g.add_node("c"), "node 'c': it has no kind"),
        (lambda g: g.add_node("c", kind="swich"), "Did you mean 'switch'"),
        (lambda g: g.add_edge("a", "b"), "it has no bandwidth"),
        (lambda g: g.add_edge("a", "b", bandwidth=400), "unit"),
        (lambda g: g.add_edge("a", "b", bandwidth="0 GB/s"), "edge from"),
        (lambda g: g.add_edge("a", "b", bandwidth="1 GB/s", latency="-1 us"), "edge from"),
        (lambda g: g.add_edge("a", "a", bandwidth="1 GB/s"), "to itself"),
        (lambda g: g.add_nodes_from([1, "1"], kind="gpu"), "same name"),
        (lambda g: g.remove_nodes_from("ab"), "no GPU"),
        (lambda g: g.clear_edges(), "no edges"),
        (lambda g: g.add_nodes_from(range(limits.MAX_IMPORTED_NODES)), "over the limit"),
    ],
)
def test_a_faulty_graph_is_refused_with_the_place(spoil, message):
    graph = line()
    spoil(graph)
    with pytest.raises(InputError, match=message):
        load_cluster(graph)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("racks", 2),
        ("scale_up.latency", "1 us"),
        ("routing.scale_out", "ecmp"),
        ("routing.relay", "never"),
        ("vpods.a", "0"),
        ("scale_out.tiers", 2),
    ],
)
def test_a_graph_refuses_the_settings_of_generated_wiring(key, value):
    with pytest.raises(InputError, match=f"{key} has no meaning for an imported graph"):
        load_cluster(line(), settings={key: value})


def test_a_graph_too_large_to_hold_is_refused(monkeypatch):
    monkeypatch.setattr(limits, "MAX_EXPORTED_LINKS", 3)
    with pytest.raises(InputError, match="Simulating needs no graph"):
        _ = load_cluster(line()).graph
