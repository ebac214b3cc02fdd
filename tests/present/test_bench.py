"""What `bench` draws and tabulates. A Helios GPU sends 36 x 50 GB/s = 1,800 GB/s within its rack."""

import re

import numpy as np
from pytest import approx

import rackfabric
from present.reading import bars, line, quantity, texts, tick_labels, widths


def test_an_ideal_ring_is_drawn_and_tabulated_at_the_link_rate(results):
    found = results("bench all-reduce --ideal --set rack.gpus=4 --algorithm ring --sizes 1.2GB,12GB")
    # Each of 4 ranks sends 2 x 3/4 of the size: 1.8 GB in 1 ms, and 18 GB in 10 ms.
    sizes, times_s = [1.2e9, 12e9], [1e-3, 10e-3]
    for axes in (found.figures["sweep"].axes[0], *found.figures["bandwidth"].axes):
        assert (axes.get_xlabel(), axes.get_ylabel()) == ("size", "bus bandwidth (GB/s)")
        assert line(axes, "helios") == approx(np.array([sizes, [1800, 1800]]))
        assert axes.xaxis.get_major_formatter()(2**30) == "1 GiB"
    for axes in (found.figures["sweep"].axes[1], *found.figures["latency"].axes):
        assert line(axes, "helios") == approx(np.array([sizes, times_s]))
        assert axes.yaxis.get_major_formatter()(2e-3) == "2 ms"

    headings = ("size", "time (us)", "algbw (GB/s)", "busbw (GB/s)", "of bound", "transfer (us)", "algorithm")
    assert found.columns("helios, 4 ranks", *headings) == [
        ["1.2 GB", "1000.00", "1200.00", "1800.00", "100.0%", "1000.0", "ring"],
        ["12 GB", "10000.00", "1200.00", "1800.00", "100.0%", "10000.0", "ring"],
    ]
    assert found.finding.startswith("12 GB all-reduce takes 10 ms with ring (1.8 TB/s busbw)")
    # The files about links and ranks describe the largest size.
    assert [float(row["finish_s"]) for row in found.csv("ranks.csv")] == approx([10e-3] * 4)


def test_the_breakdown_and_the_table_split_a_time_into_launch_latency_and_transfer(results):
    costs = ["library.launch=300us", "library.scale_up_step=60us", "scale_up.latency=40us"]
    costs += ["library.low_latency_scale_up_step=60us", "library.scale_up_message=0us"]
    found = results(
        "bench send-recv --set rack.gpus=2 --sizes 0.9GB,1.8GB --set scale_up.efficiency=0.5",
        *(f"--set={cost}" for cost in costs),
    )
    # One step of 60 + 40 us, and 1.8 GB at half of 1,800 GB/s: 0.3 + 0.1 + 2 = 2.4 ms, or 750 GB/s.
    [axes] = found.figures["breakdown"].axes
    assert axes.get_xlabel() == "time (ms) for 1.8 GB"
    assert {part: (bar.get_x(), bar.get_width()) for part, [bar] in bars(axes).items()} == {
        "launch": approx((0, 0.3)),
        "latency": approx((0.3, 0.1)),
        "transfer": approx((0.4, 2)),
    }
    assert line(axes, "bandwidth bound")[0] == approx([1])
    assert texts(axes) == ["2.4 ms, 750 GB/s busbw"]
    headings = ("time (us)", "launch (us)", "latency (us)", "transfer (us)", "of bound")
    assert found.columns("helios", *headings)[1] == ["2400.00", "300.0", "100.0", "2000.0", "41.7%"]

    curve, ceiling, _legend_entry = found.figures["bandwidth"].axes[0].lines
    assert curve.get_ydata() == approx([0.9 / 1.4e-3, 750])
    assert ceiling.get_ydata() == approx([1800, 1800])


def test_each_topology_has_its_own_bar_and_row(results):
    found = results("bench send-recv -t h100 -t b200 --ideal --ranks 2 --size 90MB")
    # An H100 sends 450 GB/s and a B200 900 GB/s.
    [axes] = found.figures["breakdown"].axes
    assert (axes.get_xlabel(), tick_labels(axes.yaxis)) == ("time (us) for 90 MB", ["h100", "b200"])
    assert widths(bars(axes)["transfer"]) == approx([200, 100])
    assert found.columns("", "case", "ranks", "time (us)", "busbw (GB/s)") == [
        ["h100", "2", "200.00", "450.00"],
        ["b200", "2", "100.00", "900.00"],
    ]


def test_each_algorithm_has_its_own_line_and_a_crossover_is_marked_where_two_lines_meet(results):
    sizes = [1e3, 1e9]
    [axes] = results("bench all-reduce -t h100 --sizes 1kB,1GB").figures["algorithms"].axes
    cluster = rackfabric.load_cluster("h100")
    times_s = {name: line(axes, name)[1] for name in texts(axes.get_legend())}
    assert {"ring", "tree", "in-switch"} <= set(times_s)
    for name, drawn_s in times_s.items():
        expected = rackfabric.bench(cluster, "all-reduce", sizes, algorithm=name)
        assert drawn_s == approx([result.time_s for result in expected]), name

    first, last = (min(times_s, key=lambda name: times_s[name][end]) for end in (0, 1))
    [note] = axes.texts
    crossover = note.get_position()[0]
    assert np.interp(crossover, sizes, times_s[first]) == approx(np.interp(crossover, sizes, times_s[last]))
    name, size = re.fullmatch("(.*) from (.*)", note.get_text()).groups()
    assert (name, quantity(size)) == (last, approx(crossover, rel=0.05))
