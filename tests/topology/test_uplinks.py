import numpy as np
from pytest import approx

from rackfabric import load_cluster, run
from rackfabric.topology.uplinks import uplinks_of


def on_8_port_switches(servers, **scale_out):
    return load_cluster("h100", servers, settings={"scale_out": {"switch_ports": 8, **scale_out}}).wiring


def of_role(wiring, role, values):
    nodes = wiring.role(role)
    return values[nodes.first : nodes.first + len(nodes)]


def test_three_tiers_have_half_their_ports_up_below_the_cores():
    wiring = on_8_port_switches(16, design="fat-tree")
    uplinks = uplinks_of(wiring)
    for role, count, above in (
        ("gpu", 0, "leaf"),
        ("leaf", 4, "spine"),
        ("spine", 4, "core"),
        ("core", 0, "core"),
    ):
        assert set(of_role(wiring, role, uplinks.counts)) == {count}
        assert {wiring.nodes_holding(node).role for node in of_role(wiring, role, uplinks.above)} == {above}
    # 128 GPUs at 1:1 have 128 cables up from the leaves, and 128 from the spines.
    assert wiring.bundles.link_count[uplinks.bundles].sum() == 256


def test_every_switch_of_a_dragonfly_has_all_its_cables_as_uplinks_and_none_above_it():
    # Of 8 ports, 2 take NICs, 4 are local and 2 global. So 40 GPUs make 4 groups of 5 switches. A group has
    # 10 global ports, and so 3 cables to each other group, which leaves one switch with a single one.
    wiring = on_8_port_switches(5, design="dragonfly")
    uplinks = uplinks_of(wiring)
    assert sorted(of_role(wiring, "leaf", uplinks.counts)) == [5] * 4 + [6] * 16
    assert of_role(wiring, "leaf", uplinks.above == np.arange(wiring.node_count)).all()


def test_a_real_fabric_has_uplinks_on_all_its_levels(saved):
    cables = "from,to,rate\na,sw0,400\nb,sw0,400\nsw0,sw1,400\nsw0,sw1,400\nsw1,sw2,400\nsw2,sw3,400\n"
    wiring = load_cluster("h100", fabric=saved(cables)).wiring
    uplinks = uplinks_of(wiring)
    assert uplinks.counts[-4:].tolist() == [2, 1, 1, 0]
    assert [wiring.node_name(node) for node in uplinks.above[-4:]] == ["sw1", "sw2", "sw3", "sw3"]


def test_packets_cost_the_same_on_the_first_and_the_last_switches_of_a_dragonfly():
    scale_out = {"design": "dragonfly", "transport": "uec", "packet_effects": True}
    steps = [{"collective": "all-to-all", "size": "16 MB"}]
    first, last = (
        run(
            {"job": [{"ranks": ranks, "steps": steps}]},
            cluster={"topology": "h100", "racks": 20, "scale_out": scale_out},
            all_plots=False,
        ).jobs[0]
        for ranks in ("0-7,16-23", "136-143,152-159")
    )
    assert first.time_s == approx(last.time_s, rel=1e-9)
