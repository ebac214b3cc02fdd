"""Pinned paths: seeded, uniform and independent from hop to hop; and the estimate that stands in for them."""

import networkx as nx
import numpy as np
import pytest

from rackfabric.base.approximations import THRESHOLDS
from rackfabric.collectives.traffic import AllPairs, Pairs
from rackfabric.routing.balance.demand import Demand
from rackfabric.routing.balance.relaying import with_all_relayed
from rackfabric.routing.loads import all_listed, flow_loads, summed_loads
from rackfabric.routing.router import Router
from rackfabric.topology.cluster import load_cluster
from rackfabric.topology.wiring import NIC, SCALE_UP
from random_clusters import helios

# 128 GPUs on 8-port switches are the textbook fat tree: 8 pods of 4 leaves and 4 spines, and 16 cores.
FAT_TREE = {
    "racks": 32,
    "rack.gpus": 4,
    "scale_out.design": "fat-tree",
    "scale_out.nics_per_gpu": 1,
    "scale_out.switch_ports": 8,
}


def all_to_all(settings, seed=0):
    """Return a cluster, its link loads when every pair sends one byte, and whether they are estimated."""
    cluster = load_cluster(helios(), settings=settings, seed=seed)
    router = Router(cluster)
    routed = summed_loads(router, AllPairs.of(0, np.arange(cluster.gpus), 1.0, 1.0))
    return (
        cluster,
        router.resources.link_bytes(routed.at(np.arange(router.resources.count))),
        routed.estimated,
    )


def assert_poisson(counts, mean):
    """Independent choices scatter by the root of the mean. A polarized hash leaves whole links idle."""
    assert counts.mean() == pytest.approx(mean)
    assert 0.5 < counts.var() / mean < 1.3
    assert np.abs(counts - mean).max() < 5 * mean**0.5


def test_ecmp_reaches_every_link_of_three_tiers_evenly():
    cluster, load, estimated = all_to_all(FAT_TREE | {"routing.scale_out": "ecmp"})
    assert not estimated
    assert_poisson(load[cluster.wiring.link_tier == NIC + 1], 124)  # GPUs beyond the leaf
    assert_poisson(load[cluster.wiring.link_tier == NIC + 2], 112)  # and beyond the pod


def test_hashed_transfers_reach_every_scale_up_link_evenly():
    cluster, load, _ = all_to_all({"routing.scale_up": "hashed"})
    counts = load[cluster.wiring.link_tier == SCALE_UP]
    assert counts.var() == pytest.approx(71 / 36 * 35 / 36, rel=0.1)  # binomial
    assert_poisson(counts.reshape(-1, 36)[:72].sum(axis=0), 72 * 71 / 36)


def test_on_a_graph_the_choice_of_link_tells_nothing_about_the_next_hop():
    # 40 senders -> a -> (two cables) -> hub -> left or right -> 40 receivers; the hub is node 0.
    graph = nx.MultiDiGraph()
    senders, receivers = ([f"{side}{i}" for i in range(40)] for side in "st")
    graph.add_nodes_from(["hub", *senders, *receivers], kind="gpu")
    graph.add_nodes_from(["a", "left", "right"], kind="switch")
    edges = [(s, "a") for s in senders] + [("a", "hub")] * 2 + [("hub", "left"), ("hub", "right")]
    graph.add_edges_from(edges + [(m, t) for m in ("left", "right") for t in receivers], bandwidth="1 GB/s")
    cluster = load_cluster(graph, settings={"routing.scale_up": "hashed"})
    router, gpu = Router(cluster), np.arange(81)
    pairs = all_listed(AllPairs.of(0, gpu, (gpu > 0) & (gpu <= 40), gpu > 40))
    used = flow_loads(router, pairs.source, pairs.target).columns().toarray()[router.resources.first_link :]
    cable, side = (used[cluster.find_parts(name).links] for name in ("a->hub", "hub->*"))
    assert np.abs(cable @ side.T - 400).max() < 80  # a standard deviation is 17


@pytest.mark.parametrize("most_hashed", [THRESHOLDS.hashed_paths, 0])
def test_the_seed_alone_decides_the_collisions(most_hashed, monkeypatch):
    monkeypatch.setattr(THRESHOLDS, "hashed_paths", most_hashed)
    first, again, other = (
        all_to_all(FAT_TREE | {"routing.scale_out": "ecmp"}, seed)[1] for seed in (1, 1, 2)
    )
    assert (first == again).all()
    assert (first != other).any()


@pytest.mark.parametrize(
    "settings",
    [
        FAT_TREE,
        FAT_TREE | {"scale_out.switch_ports": 32, "scale_out.nics_per_gpu": 2, "routing.connections": 2},
        FAT_TREE | {"scale_out.design": "dragonfly", "scale_out.switch_ports": 32},
        FAT_TREE | {"scale_out.design": "dragonfly", "scale_out.switch_ports": 16},
        FAT_TREE | {"scale_out.switch_ports": 20, "scale_out.oversubscription": "16:1"},  # one uplink a leaf
    ],
)
def test_the_estimate_finds_the_busiest_link_as_busy_as_hashing_does(settings, monkeypatch):
    busiest = []
    for most_hashed in (10**9, 0):
        monkeypatch.setattr(THRESHOLDS, "hashed_paths", most_hashed)
        runs = [all_to_all(settings | {"routing.scale_out": "ecmp"}, seed) for seed in range(8)]
        assert all(estimated == (most_hashed == 0) for _, _, estimated in runs)
        busiest.append(np.mean([load[cluster.wiring.link_tier > NIC].max() for cluster, load, _ in runs]))
    assert busiest[1] == pytest.approx(busiest[0], rel=0.03)


def test_relayed_traffic_is_hashed_once_for_each_port_as_direct_traffic_is():
    scale_out = {"design": "fat-tree", "nics_per_gpu": 2, "planes": 1, "tiers": 2}
    settings = {"rack.gpus": 2, "scale_out": scale_out, "routing.scale_out": "ecmp"}
    router = Router(load_cluster("helios", 2, settings=settings))
    routed = with_all_relayed(Demand(router, [Pairs.of(np.array([0]), 2, 1.0)], [1.0] * 4))
    # Each of the rack's two GPUs takes half of the byte, and hashes that onto two paths.
    assert routed.amounts[router.resources.tier[routed.rows] == NIC + 1].min() == pytest.approx(1 / 4)
