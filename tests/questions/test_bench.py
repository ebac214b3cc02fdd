"""What `bench` charts and tabulates. A Helios GPU sends 36 x 50 GB/s = 1,800 GB/s within its rack."""

import numpy as np
import pytest
from pytest import approx

from questions.reading_answers import cells, marks, named, xy
from rackfabric import InputError, bench, load_cluster, run
from rackfabric.base.units import parse_size
from rackfabric.questions.bench import bench_topologies
from rackfabric.view.chart import Bars, Line, Points, Rule, Strip
from rackfabric.view.detail import EVERYTHING, Detail

FOUR_GPUS = {"ideal": True, "settings": {"rack.gpus": 4}}


def command(topologies, cluster, collective, sizes, algorithm="auto", ranks=None, detail=EVERYTHING):
    options = {"ranks": ranks, "sharing": "auto", "tolerance": 0.0}
    return bench_topologies(topologies, cluster, collective, sizes, [algorithm], options, detail)


def two_gpus(launch, step, latency, efficiency):
    costs = {"launch": launch, "scale_up_step": step, "low_latency_scale_up_step": step}
    return {
        "rack.gpus": 2,
        "scale_up": {"latency": latency, "efficiency": efficiency},
        "library": costs | {"scale_up_message": "0us"},
    }


def test_an_ideal_ring_is_drawn_and_tabulated_at_the_link_rate():
    answer = command(["helios"], FOUR_GPUS, "all-reduce", "1.2GB,12GB", "ring")
    # Each of 4 ranks sends 2 x 3/4 of the size: 1.8 GB in 1 ms, and 18 GB in 10 ms.
    sizes, times_s = [1.2e9, 12e9], [1e-3, 10e-3]
    for panel in (answer.chart("sweep").panels[0], *answer.chart("bandwidth").panels):
        assert (panel.x.unit, panel.y.label) == ("bytes", "bus bandwidth (GB/s)")
        assert xy(named(panel, Line, "helios")) == approx(np.array([sizes, [1800, 1800]]))
    for panel in (answer.chart("sweep").panels[1], *answer.chart("latency").panels):
        assert panel.y.unit == "seconds"
        assert xy(named(panel, Line, "helios")) == approx(np.array([sizes, times_s]))

    headings = ("size", "time", "algbw (GB/s)", "busbw (GB/s)", "of bound", "transfer", "algorithm")
    assert cells(answer, "helios, 4 ranks", *headings) == [
        ["1.2 GB", "1 ms", "1,200", "1,800", "100.0%", "1 ms", "ring"],
        ["12 GB", "10 ms", "1,200", "1,800", "100.0%", "10 ms", "ring"],
    ]
    assert answer.finding[0] == "12 GB all-reduce takes 10 ms with ring (1.8 TB/s busbw)."
    # The files about links and ranks describe the largest size.
    assert answer.files["ranks.csv"]["finish_s"] == approx([10e-3] * 4)


def test_the_breakdown_and_the_table_split_a_time_into_launch_latency_and_transfer():
    settings = two_gpus(launch="300us", step="60us", latency="40us", efficiency=0.5)
    answer = bench(load_cluster(settings=settings), "send-recv", "0.9GB,1.8GB").answer
    # One step of 60 + 40 us, and 1.8 GB at half of 1,800 GB/s: 0.3 + 0.1 + 2 = 2.4 ms, or 750 GB/s.
    [panel] = answer.chart("breakdown").panels
    assert panel.x.label == "time (ms) for 1.8 GB"
    assert {bar.name: (*(bar.starts or [0]), *bar.lengths) for bar in marks(panel, Bars)} == {
        "launch": approx((0, 0.3)),
        "latency": approx((0.3, 0.1)),
        "transfer": approx((0.4, 2)),
    }
    assert named(panel, Points, "bandwidth bound").x == approx([1])
    assert named(panel, Bars, "transfer").texts == ["2.4 ms, 750 GB/s busbw"]
    headings = ("time", "launch", "latency", "transfer", "of bound")
    assert cells(answer, "helios", *headings)[1] == ["2.4 ms", "300 us", "100 us", "2 ms", "41.7%"]

    [panel] = answer.chart("bandwidth").panels
    assert named(panel, Line, "helios").y == approx([0.9 / 1.4e-3, 750])
    assert named(panel, Rule, "hardware ceiling").at == approx(1800)


def test_each_topology_has_its_own_bar_and_row():
    answer = command(["h100", "b200"], {"ideal": True}, "send-recv", "90MB", ranks=2, detail=Detail())
    # An H100 sends 450 GB/s and a B200 900 GB/s.
    [panel] = answer.chart("breakdown").panels
    assert (panel.x.label, panel.y.categories) == ("time (us) for 90 MB", ["h100", "b200"])
    assert named(panel, Bars, "transfer").lengths == approx([200, 100])
    assert cells(answer, "", "case", "ranks", "time", "busbw (GB/s)") == [
        ["h100", "2", "200 us", "450"],
        ["b200", "2", "100 us", "900"],
    ]


@pytest.mark.parametrize(
    ("flags", "software"),
    [({}, "today"), ({"software": "tuned"}, "tuned"), ({"settings": {"library.software": "tuned"}}, "tuned")],
)
def test_compared_topologies_get_the_same_software(flags, software):
    answer = command(["helios", "h100"], flags, "send-recv", "1MB", ranks=2, detail=Detail())
    assert [row["software"] for row in answer.rows] == [software] * 2


def test_each_algorithm_has_its_own_line_and_a_crossover_is_marked_where_two_lines_meet():
    sizes, cluster = [1e3, 1e9], load_cluster("h100")
    [panel] = bench(cluster, "all-reduce", sizes).answer.chart("algorithms").panels
    times_s = {line.name: line.y for line in marks(panel, Line)}
    assert {"ring", "tree", "in-switch"} <= set(times_s)
    for name, drawn_s in times_s.items():
        expected = bench(cluster, "all-reduce", sizes, algorithm=name, all_plots=False)
        assert drawn_s == approx([result.time_s for result in expected]), name

    first, last = (min(times_s, key=lambda name: times_s[name][end]) for end in (0, 1))
    opening, rule = marks(panel, Rule)
    assert (opening.at, opening.text) == (1e3, first)
    assert np.interp(rule.at, sizes, times_s[first]) == approx(np.interp(rule.at, sizes, times_s[last]))
    name, size = rule.text.split(" from ")
    assert (name, parse_size(size)) == (last, approx(rule.at, rel=0.05))
    assert [(strip.low, strip.high) for strip in marks(panel, Strip)] == [(1e3, rule.at), (rule.at, 1e9)]


@pytest.mark.parametrize("software", ["today", "tuned"])
@pytest.mark.parametrize("collective", ["all-reduce", "all-to-all"])
def test_the_chart_of_algorithms_has_the_engines_times_on_a_damaged_cluster(collective, software):
    slow = {"rack1/gpu2": 0.5, "rack0/gpu1/nic0": 0.3, "rack0/gpu4/compute": 0.5}
    sizes, cluster = (
        [1e3, 1e9],
        load_cluster("h100", 2, software=software, degrade=slow, fail="rack0/switch1"),
    )
    [panel] = bench(cluster, collective, sizes, ranks=12).answer.chart("algorithms").panels
    assert len(marks(panel, Line)) > 1
    for line in marks(panel, Line):
        simulated = bench(cluster, collective, sizes, ranks=12, algorithm=line.name, all_plots=False)
        assert line.y == approx([result.time_s for result in simulated], rel=1e-12), line.name


def test_algorithms_that_take_the_same_times_share_a_line():
    # Inside one domain, a hierarchical all-to-all has only its direct stage.
    [panel] = (
        bench(load_cluster("helios", ideal=True), "all-to-all", [1e6, 1e9]).answer.chart("algorithms").panels
    )
    assert [line.name for line in marks(panel, Line)] == ["direct = hierarchical"]


def test_each_size_of_a_sweep_charts_its_own_time_and_flows():
    small, large = bench(load_cluster(**FOUR_GPUS), "send-recv", ["5.4 GB", "18 GB"])
    for result, time_ms in ((small, 3), (large, 10)):
        [breakdown], [flows] = (result.answer.chart(name).panels for name in (None, "flows"))
        assert named(breakdown, Bars, "transfer").lengths == approx([time_ms])
        assert named(flows, Points, "helios: 4 flows").x == approx([time_ms] * 2)


def test_python_gives_the_other_softwares_time_as_the_command_does():
    [result] = bench(load_cluster("h100"), "all-reduce", "1 MB")
    [tuned] = bench(load_cluster("h100", software="tuned"), "all-reduce", "1 MB")
    assert (result.other_software_time_s, tuned.other_software_time_s) == (tuned.time_s, result.time_s)
    [row] = command(["h100"], {}, "all-reduce", "1 MB", detail=Detail()).rows
    assert row == {"label": "h100", **result.rows[0]}


def test_without_all_plots_nothing_is_simulated_twice():
    results = bench(load_cluster("h100"), "all-reduce", ["1 MB", "2 MB"], all_plots=False)
    assert [result.other_software_time_s for result in results] == [None, None]
    built = [name for name, chart in results.answer.charts.items() if chart]
    assert built == ["sweep", "bandwidth", "latency", "breakdown", "rates"]
    with pytest.raises(InputError, match="all_plots=True"):
        results.plot("links")
    with pytest.raises(InputError, match="Did you mean 'latency'"):
        results.plot("latncy")


def test_each_charts_title_states_its_own_point_and_only_the_main_one_has_the_authors():
    # A step of 100 us, and then 1.8 GB in 1 ms. So 0.18 GB take 200 us, at half the link's rate.
    cluster = two_gpus(launch="0us", step="100us", latency="0us", efficiency=1)
    sweep = {"collective": "send-recv", "sizes": ["18MB", "0.18GB", "1.8GB"]}
    answer = run({"title": "Mine", "plots": ["rates"], "cluster": cluster, "bench": [sweep]}).answer
    assert answer.title == answer.chart().title == answer.chart("rates").title == "Mine"
    points = {name: chart.title.partition(": ")[2] for name, chart in answer.charts.items()}
    assert points["bandwidth"] == "the bus bandwidth reaches 1.636 TB/s, and half of that by 180 MB"
    assert points["latency"] == "110 us at 18 MB, and 1.1 ms at 1.8 GB"
    assert points["breakdown"] == "it takes 1.1 ms, of which 91% is transfer"
    assert points["algorithms"] == "the fastest algorithm is direct"
    assert points["links"] == "the busiest link, in the scale-up tier, is 90.9% used"
    assert points["flows"] == "the longest flow takes 1 ms"
    assert points["pairs"] == "a transfer between two GPUs gets 1.8 TB/s"


def test_a_comparison_gives_the_healthy_time_of_the_one_case_that_has_a_fault():
    sweep = {"collective": "send-recv", "size": "3.6GB", "ranks": 2}
    slow = sweep | {"label": "slow", "cluster": {"degrade": {"rack0/gpu0": 0.5}}}
    answer = run({"cluster": {"ideal": True}, "bench": [sweep, slow]}, all_plots=False).answer
    assert cells(answer, "", "time", "healthy") == [["2 ms", "-"], ["4 ms", "2 ms"]]


def test_a_bottleneck_above_the_nics_is_told_with_its_tier():
    settings = {"scale_out.design": "fat-tree", "scale_out.oversubscription": "4:1"}
    [result] = bench(load_cluster(racks=4, ideal=True, settings=settings), "all-to-all", all_plots=False)
    assert result.bottleneck == "leaf-spine: every leaf's uplinks"
    assert result.answer.finding[1].endswith("the limit is in the leaf-spine tier: every leaf's uplinks.")
