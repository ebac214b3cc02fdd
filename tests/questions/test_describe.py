import networkx as nx
import numpy as np
from pytest import approx

from questions.reading_answers import cells, marks
from rackfabric import describe, load_cluster
from rackfabric.questions.details.drawing import pair_map
from rackfabric.view.chart import Box, Label, Wires


def test_one_helios_rack():
    found = describe(load_cluster("helios"))
    assert (found.gpus, found.scale_up_switches, found.cables["scale-up"]) == (72, 12, 2592)
    assert (found.scale_up_bytes_per_s, found.scale_out_bytes_per_s) == approx((129.6e12, 21.6e12))
    assert found.hbm_bytes == approx(31.104e12)
    assert found.bisection_bytes_per_s == approx(36 * 1.8e12)


def test_oversubscription_divides_the_bisection():
    settings = {"scale_out.design": "fat-tree", "scale_out.oversubscription": "4:1"}
    assert describe(load_cluster(racks=4, settings=settings)).bisection_bytes_per_s == approx(2 * 21.6e12 / 4)


def test_latency_adds_up_over_nics_cables_and_switches():
    settings = {
        "nic_latency": "1 us",
        "switch_latency": "0.5 us",
        "nic_cable": "20 m",
        "spine_cable": "40 m",
        "cable_latency_per_metre": "5 ns",
    }
    found = describe(load_cluster(racks=2, settings={"scale_out": settings}))
    assert found.scale_out_latency_s == approx(2 * 1e-6 + 3 * 0.5e-6 + 120 * 5e-9)


def test_the_pair_map_shows_each_network_and_leaves_cut_pairs_empty():
    cluster = load_cluster(racks=2, fail=["rack1/gpu1/nic*"], settings={"routing.relay": "never"})
    _, rate = pair_map(cluster, np.array([0, 1, 72, 73]))
    assert rate[0] == approx([np.nan, 1.8e12, 300e9, np.nan], nan_ok=True)


def two_racks(**faults):
    return describe(load_cluster(racks=2, settings={"rack.gpus": 4}, **faults)).answer


def test_the_pair_maps_show_latency_in_us_and_bandwidth_in_gb_per_s():
    latency, bandwidth = (p.marks[0] for p in two_racks(fail=["rack1/gpu3/nic0"]).chart("pairs").panels)
    assert (latency.unit, bandwidth.unit) == ("us", "GB/s, raw")
    # Between racks: two NICs of 2.2 us, one switch of 0.6 us, and two cables of 10 m at 4.9 ns a metre.
    assert latency.values[0, 1:].tolist() == approx([1.5] * 3 + [5.098] * 4)
    # 36 links of 50 GB/s in a rack, and three NICs of 100 GB/s between racks. The last GPU has two left.
    assert bandwidth.values[0, 1:].tolist() == approx([1800] * 3 + [300] * 3 + [200])


def test_a_graphs_map_has_a_row_for_each_sender_and_its_drawing_has_its_nodes():
    graph = nx.DiGraph()
    graph.add_nodes_from("ab", kind="gpu")
    graph.add_edge("a", "b", bandwidth="400 Gb/s")
    graph.add_edge("b", "a", bandwidth="80 Gb/s")
    answer = describe(load_cluster(graph)).answer
    panel = answer.chart("pairs").panels[1]
    rates = panel.marks[0].values
    assert (panel.y.label, rates[0, 1], rates[1, 0]) == ("sending GPU", approx(50), approx(10))
    assert [box.text for box in marks(answer.chart("cluster").panels[0], Box)] == ["a", "b"]


def test_the_drawing_shows_the_wiring_and_outlines_what_failed():
    rack, plane = two_racks(fail=["rack0/switch3", "rack1/gpu0/nic0"]).chart("cluster").panels
    names = [f"gpu{n}" for n in range(4)] + [f"switch{n}" for n in range(12)]
    assert [box.text for box in marks(rack, Box)] == names
    assert [len(wires.paths) for wires in marks(rack, Wires)] == [4 * 12, 12]  # all, and GPU 0's
    assert "Each GPU has 3 x 400 Gb/s to each of 12 switches: 1.8 TB/s" in rack.title
    assert [box.text for box in marks(plane, Box)] == ["rack\n0", "rack\n1", "leaf\n0"]
    assert [label.text for label in marks(plane, Label)] == ["2\nin all", "1\nin all"]
    assert [len(wires.paths) for wires in marks(plane, Wires)] == [2]
    assert "plane 0 of 3" in plane.title
    assert "Each GPU has 3 x 800 Gb/s; switches have 128 ports" in plane.title
    outlined = [box.text for panel in (rack, plane) for box in marks(panel, Box) if box.is_highlighted]
    assert outlined == ["switch3", "rack\n1"]


def test_a_mesh_is_drawn_with_a_line_for_each_pair():
    rack = describe(load_cluster("mi355x")).answer.chart("cluster").panels[0]
    assert [box.text for box in marks(rack, Box)] == [f"gpu{n}" for n in range(8)]
    [wires] = marks(rack, Wires)
    assert len({frozenset(map(tuple, ends.round(6))) for ends in wires.paths}) == 8 * 7 / 2
    assert rack.title.endswith("one link of 76.5 GB/s")


def test_a_clusters_charts_are_worked_out_once_and_not_shared_with_a_damaged_copy():
    cluster = load_cluster("h100")
    first, second, damaged = (describe(c).answer for c in (cluster, cluster, cluster.damaged("rack0/gpu1")))
    assert first.chart("pairs") is second.chart("pairs") is not damaged.chart("pairs")


def test_the_tables_count_and_price_the_parts():
    answer = two_racks(degrade={"rack0/switch3": 0.25})
    rates = {name: rest for name, *rest in answer.tables[0].rows}
    # 8 x 1,800 GB/s, less three quarters of a switch's 4 x 150 GB/s; 8 x 300 GB/s; and 8 x 432 GB.
    assert rates["scale-up, one way"][:2] == ["13.95 TB/s", "1.744 TB/s"]
    assert rates["scale-out, one way"][:2] == ["2.4 TB/s", "300 GB/s"]
    assert rates["scale-out, one way"][2].startswith("4.8 TB/s two-way")
    assert rates["bisection, one way"][0] == "1.2 TB/s"
    assert rates["HBM"][:2] == ["3.46 TB", "432 GB"]
    assert (rates["latency in a rack"][0], rates["latency across racks"][0]) == ("1.5 us", "5.098 us")
    assert dict(cells(answer, "Parts", "part", "count")) == {
        "GPUs": "8",
        "scale-up switches": f"{2 * 12}",
        "leaf switches": "3",
        "scale-up cables": f"{8 * 36}",
        "nic cables": f"{8 * 3}",
    }
    # At the shipped prices. Each leaf uses 8 of its 128 ports, and a fibre costs $40 and $2 a metre.
    assert cells(answer, "Bill of materials", "count", "spare ports", "each", "cost", "power") == [
        ["3", "360", "$180,000", "$540,000", "9.6 kW"],  # leaves of 3.2 kW
        ["24", "", "$2,000", "$48,000", "1.08 kW"],  # NICs of 45 W
        ["24", "", "$60", "$1,440", ""],  # fibres
        ["48", "", "$1,000", "$48,000", "720 W"],  # optics of 15 W
        ["", "", "", "$637,440", "11.4 kW"],
        ["8", "", "$73,000", "$584,000", "25.6 kW"],  # GPUs of 3.2 kW
        ["", "", "", "$1.221M", "37 kW"],
    ]
    assert cells(answer, "Faults", "rate left", "parts", "which") == [["25%", "1", "rack0/switch3"]]
