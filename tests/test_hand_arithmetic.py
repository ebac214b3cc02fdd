"""Answers that a reader can work out by hand. A Helios GPU sends 1.8 TB/s up, 300 GB/s out."""

import networkx as nx
import pytest

from rackfabric.base.errors import InputError, NoAnswerError
from rackfabric.questions.bench import bench
from rackfabric.topology.clos import tier_count
from rackfabric.topology.cluster import load_cluster


def run(collective, size, algorithm="auto", ranks=None, topology="helios", ideal=True, **cluster):
    [result] = bench(
        load_cluster(topology, ideal=ideal, **cluster), collective, size, algorithm=algorithm, ranks=ranks
    )
    return result


@pytest.mark.parametrize(("ranks", "ms"), [(72, 71 / 9), (71, 8 * 70 / 71), (3, 16 / 3), (2, 4), (1, 0)])
def test_ring_all_reduce_in_a_rack_sends_twice_the_buffer_less_its_own_piece(ranks, ms):
    result = run("all-reduce", "7.2 GB", "ring", ranks)
    assert result.time_s == pytest.approx(ms / 1e3)
    assert result.busbw_bytes_per_s == pytest.approx(1.8e12 * (ranks > 1))


@pytest.mark.parametrize(
    ("racks", "nics", "size", "ms"),
    [(1, 3, "7.2 GB", 71 / 18), (2, 3, "1.44 GB", 2.4), (16, 3, "1.44 GB", 4.5), (16, 2, "1.44 GB", 6.75)],
)
def test_all_to_all_between_racks_is_held_by_the_nics(racks, nics, size, ms):
    result = run("all-to-all", size, "direct", racks=racks, settings={"scale_out.nics_per_gpu": nics})
    assert result.time_s == pytest.approx(ms / 1e3)
    assert result.bottleneck.startswith("nic" if racks > 1 else "scale-up")


@pytest.mark.parametrize(("policy", "ms"), [("topology-aware", 1), ("even", 1), ("hashed", 36)])
def test_a_hashed_transfer_gets_one_link_of_36(policy, ms):
    result = run("send-recv", "1.8 GB", ranks=2, settings={"routing.scale_up": policy})
    assert result.time_s == pytest.approx(ms / 1e3)


@pytest.mark.parametrize(
    ("policy", "left", "gb_per_s"),
    [("spray", 1, 300), ("spray", 0.5, 250), ("even", 0.5, 150), ("spray", 0, 200), ("even", 0, 200)],
)
def test_a_transfer_between_racks_gets_what_its_three_nics_give(policy, left, gb_per_s):
    damage = {"degrade": {"rack0/gpu0/nic1": left}, "settings": {"routing.scale_out": policy}}
    assert run("send-recv", "3 GB", ranks=2, racks=2, **damage).time_s == pytest.approx(3 / gb_per_s)


def test_auto_all_reduce_on_16_racks_lies_between_full_links_and_three_phases_in_turn():
    result = run("all-reduce", "7.2 GB", racks=16)
    assert 6.85e-3 < result.time_s < 8.52e-3
    assert result.bound_s == pytest.approx(2 * 1151 / 1152 * 7.2e9 / 2.1e12)


def test_large_transfers_get_the_rates_that_the_preset_is_calibrated_on():
    in_rack = run("send-recv", "64 GB", ranks=2, ideal=False)
    one_nic = run("send-recv", "64 GB", ranks=2, ideal=False, racks=2, settings={"scale_out.nics_per_gpu": 1})
    assert 2 * in_rack.algbw_bytes_per_s == pytest.approx(3.2e12, rel=0.02)
    assert 2 * one_nic.algbw_bytes_per_s == pytest.approx(190e9, rel=0.02)


@pytest.mark.parametrize(
    ("part", "left"),
    [("rack0/gpu5/link7", 35 / 36), ("rack0/switch3", 11 / 12), ("rack0/switch-tray1", 10 / 12)],
)
def test_a_ring_keeps_the_share_of_links_that_its_worst_gpu_has_left(part, left):
    assert run("all-reduce", "7.2 GB", "ring", fail=[part]).busbw_bytes_per_s == pytest.approx(1.8e12 * left)


def test_a_one_way_ring_goes_at_the_pace_of_its_slowest_link_and_names_it():
    graph = nx.cycle_graph("abcd", nx.DiGraph)
    nx.set_node_attributes(graph, "gpu", "kind")
    nx.set_edge_attributes(graph, "100 GB/s", "bandwidth")
    assert run("all-reduce", "1 GB", "ring", topology=graph).time_s == pytest.approx(15e-3)
    halved = run("all-reduce", "1 GB", "ring", topology=graph, degrade={"c->d": 0.5})
    assert halved.time_s == pytest.approx(30e-3)
    assert halved.bottleneck.endswith("c->d")


@pytest.mark.parametrize(("policy", "gb_per_s"), [("topology-aware", 450), ("even", 400)])
def test_unequal_switches_add_up_only_when_split_by_capacity(policy, gb_per_s):
    graph = nx.Graph()
    graph.add_nodes_from(range(8), kind="gpu")
    for switch, gigabits in zip("abcd", (1000, 800, 800, 1000), strict=True):
        graph.add_node(switch, kind="switch")
        graph.add_edges_from(((gpu, switch) for gpu in range(8)), bandwidth=f"{gigabits} Gb/s")
    result = run("all-reduce", "1 GB", "ring", topology=graph, settings={"routing.scale_up": policy})
    assert result.busbw_bytes_per_s == pytest.approx(gb_per_s * 1e9)


@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_rings_in_a_full_mesh_use_the_link_to_every_other_rank(ranks):
    mesh = {"rack.gpus": 8, "scale_up.design": "mesh"}
    result = run("all-reduce", "1 GB", "ring", ranks, settings=mesh)
    assert result.busbw_bytes_per_s == pytest.approx((ranks - 1) * 50e9)


@pytest.mark.parametrize("design", ["rail-optimized", "fat-tree"])
@pytest.mark.parametrize(("gpus", "switches", "tiers"), [(2_048, 96, 2), (65_536, 5_120, 3)])
def test_64_port_switches_fill_two_tiers_at_2048_gpus_and_three_at_65536(design, gpus, switches, tiers):
    # With k ports, two tiers hold k^2/2 on 3k/2 switches, and three hold k^3/4 on 5k^2/4.
    servers = {"rack.gpus": 8, "scale_up.switches": 1, "scale_up.links_per_switch": 1}
    network = {"scale_out.design": design, "scale_out.nics_per_gpu": 1, "scale_out.switch_ports": 64}
    wiring = load_cluster(racks=gpus // 8, settings=servers | network).wiring
    assert sum(len(nodes) for nodes in wiring.nodes if nodes.owner == "plane") == switches
    assert tier_count(wiring.scale_out) == tiers


def test_a_cut_fabric_and_a_dead_gpu_name_the_ranks():
    with pytest.raises(NoAnswerError, match=r"rank 1 \(rack1/gpu0\) cannot reach rank 0 \(rack0/gpu0\)"):
        run("send-recv", "1 GB", ranks=2, racks=2, fail=["rack1/gpu*/nic*"])
    with pytest.raises(NoAnswerError, match="rank 5 cannot run: rack0/gpu5 is dead"):
        run("all-reduce", "1 GB", fail=["rack0/gpu5"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ranks": 73}, "73 ranks do not fit.*or 2 racks"),
        ({"algorithm": "rnig"}, "Did you mean 'ring'"),
        ({"settings": {"scale_out.nic_per_gpu": 2}}, "Did you mean 'nics_per_gpu'"),
        ({"settings": {"scale_out.nic_rate": 800}}, "nic_rate.*unit"),
        ({"size": "-1 GB"}, "size"),
        ({"size": float("nan")}, "size"),
    ],
)
def test_bad_input_is_refused_with_the_way_out(change, message):
    with pytest.raises(InputError, match=message):
        run(**{"collective": "all-reduce", "size": "1 GB"} | change)
