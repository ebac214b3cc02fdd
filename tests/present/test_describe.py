"""What `describe` draws and tabulates. `bench` and `run` draw the same two figures."""

import networkx as nx
import numpy as np
from pytest import approx

from present.reading import texts, title

TWO_RACKS = "describe --racks 2 --set rack.gpus=4"


def test_the_pair_maps_show_latency_in_us_and_bandwidth_in_gb_per_s(results):
    figure = results(f"{TWO_RACKS} --fail rack1/gpu3/nic0").figures["pairs"]
    latency, bandwidth = (axes.images[0] for axes in figure.axes[:2])
    assert [image.colorbar.ax.get_ylabel() for image in (latency, bandwidth)] == ["us", "GB/s, raw"]
    # Between racks: two NICs of 2.2 us, one switch of 0.6 us, and two cables of 10 m at 4.9 ns a metre.
    assert latency.get_array()[0, 1:].tolist() == approx([1.5] * 3 + [5.098] * 4)
    # 36 links of 50 GB/s in a rack, and three NICs of 100 GB/s between racks. The last GPU has two left.
    assert bandwidth.get_array()[0, 1:].tolist() == approx([1800] * 3 + [300] * 3 + [200])
    assert bandwidth.get_clim() == approx((0, 1800))


def test_a_graphs_map_has_a_row_for_each_sender_and_its_drawing_has_its_nodes(results):
    graph = nx.DiGraph()
    graph.add_nodes_from("ab", kind="gpu")
    graph.add_edge("a", "b", bandwidth="400 Gb/s")
    graph.add_edge("b", "a", bandwidth="80 Gb/s")
    nx.write_graphml(graph, "pair.graphml")
    figures = results("describe -t pair.graphml").figures
    axes = figures["pairs"].axes[1]
    rates = axes.images[0].get_array()
    assert (axes.get_ylabel(), rates[0, 1], rates[1, 0]) == ("sending GPU", approx(50), approx(10))
    assert [text for text in texts(figures["cluster"].axes[0]) if text] == ["a", "b"]


def test_the_drawing_shows_the_wiring_and_outlines_what_failed(results):
    figure = results(f"{TWO_RACKS} --fail rack0/switch3 --fail rack1/gpu0/nic0").figures["cluster"]
    rack, plane = figure.axes
    assert texts(rack) == [f"gpu{n}" for n in range(4)] + [f"switch{n}" for n in range(12)]
    assert [len(cables.get_segments()) for cables in rack.collections] == [4 * 12, 12]  # all, and GPU 0's
    assert "Each GPU has 3 x 400 Gb/s to each of 12 switches: 1.8 TB/s" in title(rack)
    assert texts(plane) == [
        "rack\n0",
        "rack\n1",
        "2\nin all",
        "leaf\n0",
        "1\nin all",
    ]  # each row's boxes, then their count
    assert len(plane.collections[0].get_segments()) == 2
    assert "plane 0 of 3" in title(plane)
    assert "Each GPU has 3 x 800 Gb/s; switches have 128 ports" in title(plane)

    def outlined(axes):
        boxes = [box.get_bbox() for box in axes.patches if box.get_linewidth() > 1]
        return [t.get_text() for t in axes.texts if any(box.contains(*t.get_position()) for box in boxes)]

    assert outlined(rack) == ["switch3"]
    assert "rack\n1" in outlined(plane) and "leaf\n0" not in outlined(plane)


def test_a_mesh_is_drawn_with_a_line_for_each_pair(results):
    rack = results("describe -t mi355x").figures["cluster"].axes[0]
    assert texts(rack) == [f"gpu{n}" for n in range(8)]
    pairs = {frozenset(map(tuple, np.round(ends, 6))) for ends in rack.collections[0].get_segments()}
    assert len(pairs) == 8 * 7 / 2
    assert title(rack).endswith("one link of 76.5 GB/s")


def test_the_tables_count_and_price_the_parts(results):
    found = results(f"{TWO_RACKS} --degrade rack0/switch3=0.25")
    rates = {name: cells for name, *cells in found.table("Raw rates")}
    # 8 x 1,800 GB/s, less three quarters of a switch's 4 x 150 GB/s; 8 x 300 GB/s; and 8 x 432 GB.
    assert rates["scale-up, one way"][:2] == ["13.95 TB/s", "1.744 TB/s"]
    assert rates["scale-out, one way"][:2] == ["2.4 TB/s", "300 GB/s"]
    assert rates["scale-out, one way"][2].startswith("4.8 TB/s two-way")
    assert rates["bisection, one way"][0] == "1.2 TB/s"
    assert rates["HBM"][:2] == ["3.46 TB", "432 GB"]
    assert (rates["latency in a rack"][0], rates["latency across racks"][0]) == ("1.5 us", "5.098 us")
    assert dict(found.columns("Parts", "part", "count")) == {
        "GPUs": "8",
        "scale-up switches": f"{2 * 12}",
        "leaf switches": "3",
        "scale-up cables": f"{8 * 36}",
        "nic cables": f"{8 * 3}",
    }
    # At the shipped prices. Each leaf uses 8 of its 128 ports, and a fibre costs $40 and $2 a metre.
    assert found.columns("Bill of materials", "count", "spare ports", "each", "cost", "power") == [
        ["3", "360", "$180,000", "$540,000", "9.6 kW"],  # leaves of 3.2 kW
        ["24", "", "$2,000", "$48,000", "1.08 kW"],  # NICs of 45 W
        ["24", "", "$60", "$1,440", ""],  # fibres
        ["48", "", "$1,000", "$48,000", "720 W"],  # optics of 15 W
        ["", "", "", "$637,440", "11.4 kW"],
        ["8", "", "$73,000", "$584,000", "25.6 kW"],  # GPUs of 3.2 kW
        ["", "", "", "$1.221M", "37 kW"],
    ]
    assert found.columns("Faults", "rate left", "parts", "which") == [["25%", "1", "rack0/switch3"]]
