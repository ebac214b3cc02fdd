"""Routes on random damaged clusters, against what the public graph says is possible."""

from itertools import pairwise

import networkx as nx
import numpy as np
import pytest

from rackfabric.collectives.traffic import AllPairs, Pairs, ThroughSwitch
from rackfabric.routing import all_pairs, loads
from rackfabric.routing.loads import all_listed, flow_loads, summed_loads
from rackfabric.routing.router import CutError, Router
from rackfabric.topology.cluster import load_cluster
from random_clusters import DESIGNS, helios, random_cluster, random_design
from routing.ways import possible

SEEDS = range(60)


def link_bytes(router, source, target):
    """Return links x flows."""
    columns = flow_loads(router, source, target).columns().toarray()
    return np.array([router.resources.link_bytes(column) for column in columns.T]).T


def net_outflow(wiring, on_links):
    net = np.zeros((wiring.node_count, *on_links.shape[1:]))
    np.add.at(net, wiring.bundles.source[wiring.links.bundle], on_links)
    np.subtract.at(net, wiring.bundles.target[wiring.links.bundle], on_links)
    return net


@pytest.mark.parametrize("seed", SEEDS)
def test_a_pair_is_routed_over_working_links_exactly_if_it_has_a_way(seed):
    cluster, rng = random_cluster(seed), np.random.default_rng(seed)
    router, way, others = Router(cluster), possible(cluster), ~np.eye(cluster.gpus, dtype=bool)
    for source, target in rng.permutation(np.argwhere(~way & others))[:4]:
        with pytest.raises(CutError) as cut:
            flow_loads(router, source[None], target[None])
        assert (cut.value.source[0], cut.value.target[0]) == (source, target)

    source, target = rng.permutation(np.argwhere(way & others))[:200].T
    if len(source):
        on_links = link_bytes(router, source, target)
        assert on_links.min() >= 0
        assert not on_links[cluster.link_health.whole() == 0].any()
        nodes = np.eye(cluster.wiring.node_count)
        assert (
            np.abs(net_outflow(cluster.wiring, on_links) - nodes[:, source] + nodes[:, target]).max() < 1e-9
        )


def _random_groups(rng, among):
    """Return two overlapping groups in which some members only send, and some only receive."""
    members = [rng.permutation(among)[:size] for size in (len(among), rng.integers(1, len(among) + 1))]
    group = np.repeat([0, 1], [len(m) for m in members])
    sends, receives = rng.random((2, len(group))) * (rng.random((2, len(group))) > 0.2)
    return AllPairs.of(group, np.concatenate(members), sends, receives)


@pytest.mark.parametrize("seed", SEEDS)
def test_summed_loads_are_the_sum_of_the_columns_and_are_cut_alike(seed, monkeypatch):
    cluster, rng = random_cluster(seed), np.random.default_rng(seed)
    router, way = Router(cluster), possible(cluster)
    joined = []
    for gpu in rng.permutation(cluster.gpus):
        if way[gpu, joined].all() and way[joined, gpu].all():
            joined.append(gpu)
    for among in (joined, np.arange(cluster.gpus))[: 1 + (len(joined) < cluster.gpus)]:
        pattern = _random_groups(rng, among)
        pairs = all_listed(pattern)
        has_way = way[pairs.source, pairs.target].all()
        columns = flow_loads(router, pairs.source, pairs.target) if has_way else None
        expected = columns.columns() @ pairs.amount if has_way else None
        for form, few, leaves in ((pairs, 0, 0), (pattern, 10**9, 0), (pattern, 0, 10**9), (pattern, 0, 0)):
            monkeypatch.setattr(loads, "FEW_PAIRS", few)
            monkeypatch.setattr(all_pairs, "_FEW_LEAVES", leaves)
            if not has_way:
                with pytest.raises(CutError) as cut:
                    summed_loads(router, form)
                assert not way[cut.value.source, cut.value.target].any()
                continue
            summed = summed_loads(router, form)
            assert np.abs(summed.at(np.arange(len(expected))) - expected).max() < 1e-9
            assert summed.relayed == columns.relayed
            # Where pairs are not listed, the longest way can be out by one relay's hop.
            slack_s = router.relay_latency_s * columns.relayed * (form is pattern)
            longer_s = summed.latency_s - columns.latency_s.max(axis=1)
            assert np.abs(longer_s).max() < slack_s + 1e-15


def _rate(router, source, target):
    """Return the bytes a second at which one transfer alone fills its tightest link."""
    used = link_bytes(router, np.array([source]), np.array([target]))[:, 0]
    rates = router.cluster.wiring.links.rate_bytes_per_s.whole() * router.cluster.link_health.whole()
    return (rates[used > 0] / used[used > 0]).min()


def _max_flow(graph, source, target, hops):
    """Return the maximum flow over paths of at most so many hops."""
    before, after = (
        nx.shortest_path_length(graph, **end) for end in ({"source": source}, {"target": target})
    )
    layered = nx.DiGraph()
    for a, b, rate in graph.edges(data="bytes_per_s"):
        if before.get(a, 99) + 1 + after.get(b, 99) <= hops:
            layered.add_edge(
                a, b, capacity=layered.get_edge_data(a, b, {"capacity": 0})["capacity"] + round(rate)
            )
    return nx.maximum_flow_value(layered, source, target)


@pytest.mark.parametrize("seed", range(12))
def test_routing_by_capacity_reaches_the_maximum_flow(seed):
    rng = np.random.default_rng(seed)
    healthy = random_design(rng, DESIGNS[seed % 2])
    cluster = healthy.damaged(
        ["scale-out-links@1"],
        {"scale-out-links@50%": 0.5, "scale-up-links@1": 0.25} if healthy.racks < healthy.gpus else {},
    )
    router, names, compared = Router(cluster), list(cluster.graph), 0
    for source, target in (rng.permutation(cluster.gpus)[:2] for _ in range(8)):
        inside = cluster.domain[source] == cluster.domain[target]
        ends = names[source], names[target]

        def network(graph, inside=inside, ends=ends):
            # A copy without the other network, and without the other GPUs, which would forward.
            kept = nx.MultiDiGraph()
            kept.add_nodes_from((n, d) for n, d in graph.nodes(data=True) if n in ends or d["kind"] != "gpu")
            edges = graph.subgraph(kept).edges(data=True)
            kept.add_edges_from(edge for edge in edges if (edge[2]["tier"] == "scale-up") == inside)
            return kept

        graph, hops = network(cluster.graph), nx.shortest_path_length(network(healthy.graph), *ends)
        if nx.has_path(graph, *ends) and nx.shortest_path_length(graph, *ends) == hops:
            most = _max_flow(graph, *ends, hops)
            assert _rate(router, source, target) == pytest.approx(most, rel=1e-9)
            order = int(source > target), int(source < target)
            assert _rate(Router(load_cluster(graph)), *order) == pytest.approx(most, rel=1e-9)
            compared += 1
    assert compared


@pytest.mark.parametrize("seed", range(24))
def test_a_clos_at_one_to_one_never_blocks_a_permutation(seed):
    rng = np.random.default_rng(seed)
    cluster = random_design(rng, DESIGNS[seed % 2], **{"scale_out.oversubscription": "1:1"})
    router, gpu = Router(cluster), np.arange(cluster.gpus)
    nics = cluster.settings.scale_out.nics_per_gpu * 100e9
    for target in (
        rng.permutation(gpu),
        np.roll(gpu, cluster.gpus // 2),
        np.roll(gpu, cluster.gpus // 2 + 1),
    ):
        apart = cluster.domain != cluster.domain[target]
        load = _on_links(router, Pairs.of(gpu, target, nics * apart))
        assert (load / cluster.wiring.links.rate_bytes_per_s.whole()).max() == pytest.approx(
            float(apart.any())
        )


def _on_links(router, pattern):
    return router.resources.link_bytes(summed_loads(router, pattern).at(np.arange(router.resources.count)))


def _loaded(cluster, pattern):
    """Return the bytes from node to node, by name."""
    router, wiring = Router(cluster), cluster.wiring
    on_links, found = _on_links(router, pattern), {}
    for link in np.flatnonzero(on_links):
        bundle = wiring.links.bundle[link]
        hop = wiring.node_name(wiring.bundles.source[bundle]), wiring.node_name(wiring.bundles.target[bundle])
        found[hop] = found.get(hop, 0) + on_links[link]
    return found


def _small(racks, fail, **settings):
    small = {"rack.gpus": 4, "scale_up.switches": 2, "scale_out.nics_per_gpu": 1}
    return load_cluster(helios(), racks, settings=small | settings, fail=fail)


def test_a_gpu_off_its_scale_up_network_is_relayed_at_the_far_end():
    cluster = _small(2, ["rack0/gpu1/link*", "rack1/switch1"], **{"scale_out.design": "rail-only"})
    path = ["rack0/gpu1", "plane0/leaf0", "rack1/gpu1", "rack1/switch0", "rack1/gpu3"]
    assert _loaded(cluster, Pairs.of(1, 7, 1.0)) == pytest.approx(dict.fromkeys(pairwise(path), 1))


def test_what_is_left_of_a_mesh_relays_along_its_only_path():
    settings = {"rack.gpus": 4, "scale_up.design": "mesh"}
    fail = ["rack0/gpu0/link[1-2]", "rack0/gpu1/link2", "plane*"]
    path = [f"rack0/gpu{i}" for i in range(4)]
    loaded = _loaded(load_cluster(helios(), settings=settings, fail=fail), Pairs.of(0, 3, 1.0))
    assert loaded == pytest.approx(dict.fromkeys(pairwise(path), 1))


def test_a_gpu_without_nics_sends_through_all_its_neighbours_equally():
    loaded = _loaded(_small(2, ["rack0/gpu0/nic0"]), Pairs.of(0, 4, 3.0))
    assert [loaded[f"rack0/gpu{i}", "plane0/leaf0"] for i in (1, 2, 3)] == pytest.approx([1, 1, 1])


def test_vpods_of_one_rack_meet_over_scale_out():
    loaded = _loaded(_small(1, [], **{"vpods.a": "0-1"}), Pairs.of(0, 2, 1.0))
    assert loaded == {("rack0/gpu0", "plane0/leaf0"): 1, ("plane0/leaf0", "rack0/gpu2"): 1}


def test_in_switch_reduction_uses_only_the_switches_that_every_rank_reaches():
    pattern = ThroughSwitch.of(0, np.arange(2), 2.0, 1.0)
    loaded = _loaded(_small(1, ["rack0/gpu1/link[0-2]"]), pattern)
    gpus = "rack0/gpu0", "rack0/gpu1"
    assert loaded == pytest.approx(
        {(g, "rack0/switch1"): 2 for g in gpus} | {("rack0/switch1", g): 1 for g in gpus}
    )
    with pytest.raises(CutError):
        _loaded(_small(1, ["rack0/gpu1/link[0-2]", "rack0/gpu0/link[3-5]"]), pattern)


def test_relaying_that_is_switched_off_is_offered_as_the_way_out():
    with pytest.raises(CutError) as cut:
        _loaded(_small(2, ["rack0/gpu0/nic0"], **{"routing.relay": "never"}), Pairs.of(0, 4, 1.0))
    assert "routing.relay=needed" in cut.value.advice
