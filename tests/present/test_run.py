"""What `run` draws, tabulates and writes. A Helios GPU sends 1,800 GB/s in its rack and 300 GB/s out."""

from pathlib import Path

import numpy as np
import pytest
from matplotlib.patches import StepPatch
from pytest import approx

from present.reading import bars, line, texts, tick_labels, widths

CLUSTER = {"racks": 2, "ideal": True, "rack.gpus": 4, "sharing": "fair"}


@pytest.fixture
def two_jobs(results):
    """Two jobs that share no link. There are 8 x 36 x 2 = 576 scale-up links and 8 x 3 x 2 = 48 NIC links.

    `swap` computes until 10 ms. Then GPUs 0 and 4 exchange 3 GB at 300 GB/s, until 20 ms.
    `fan` starts at 5 ms. GPU 1 sends 1.8 GB to GPU 2 and 5.4 GB to GPU 3. Both flows get 900 GB/s until
    the first ends at 7 ms, and the other sends its last 3.6 GB at 1,800 GB/s, until 9 ms.
    A switch is slow from 12 to 16 ms, while nothing uses it.
    """
    Path("fan.csv").write_text("src,dst,bytes\n0,1,1800000000\n0,2,5400000000\n")
    steps = [
        {"name": "think", "compute": "10 ms"},
        {"name": "trade", "collective": "send-recv", "size": "3 GB"},
    ]
    swap = {"name": "swap", "ranks": [0, 4], "steps": steps}
    fan = {
        "name": "fan",
        "ranks": [1, 2, 3],
        "start": "5 ms",
        "steps": [{"name": "out", "traffic": "fan.csv"}],
    }
    fault = {"degrade": "rack1/switch0=0.5", "at": "12 ms", "repair": "16 ms"}
    return results("run", {"cluster": CLUSTER, "job": [swap, fan], "fault": [fault]})


def test_the_timeline_shows_each_step_the_utilization_and_the_fault(two_jobs):
    gantt, links = two_jobs.figures["timeline"].axes
    assert (links.get_xlabel(), links.get_ylabel()) == ("time (ms)", "payload (% of raw rate)")
    assert gantt.get_xlim() == links.get_xlim() == approx((0, 20))
    jobs = tick_labels(gantt.yaxis)
    boxes = [path.get_extents() for steps in gantt.collections for path in steps.get_paths()]
    assert [(jobs[round(box.intervaly.mean())], box.x0, box.x1) for box in boxes] == [
        ("swap", 0, approx(10)),
        ("swap", approx(10), approx(20)),
        ("fan", approx(5), approx(9)),
    ]
    assert {text.get_text(): text.get_position()[0] for text in gantt.texts} == approx(
        {"think": 5, "trade": 15, "out": 7}
    )

    stairs = {patch.get_label(): patch.get_data() for patch in links.patches if isinstance(patch, StepPatch)}

    def at(label, *times_ms):
        return stairs[label].values[np.searchsorted(stairs[label].edges, times_ms) - 1]

    assert at("scale-up, busiest link", 4, 6, 8, 11) == approx([0, 100, 100, 0])
    assert at("nic, busiest link", 9, 11, 19) == approx([0, 100, 100])
    # `fan` fills 36 links up and the equal of 36 down; `swap` fills 3 NICs of 2 GPUs in both directions.
    assert at("scale-up, mean", 6, 8) == approx([100 * 72 / 576] * 2)
    assert at("nic, mean", 15) == approx([100 * 12 / 48])
    assert line(links, "rack1/switch0 at 50%")[0] == approx([12, 12, 16, 16])


def test_the_links_figure_and_links_csv_show_each_links_share_of_the_whole_run(two_jobs):
    # GPU 1's links are full for 4 ms of 20, GPU 3's for the equal of 3 and GPU 2's for the equal of 1.
    # The scale-up mean is 36 x (20% + 15% + 5%) / 576. Twelve NIC links are full for 10 ms.
    tiers, spread = two_jobs.figures["links"].axes
    assert tick_labels(tiers.yaxis) == ["scale-up\n576 links", "nic\n48 links"]
    assert [widths(bar) for bar in bars(tiers).values()] == [approx([2.5]), approx([12.5])]
    assert [peak.get_xdata()[0] for peak in tiers.lines] == approx([20, 50])
    assert [text.partition(", ")[2] for text in texts(tiers)] == ["20% peak", "50% peak"]
    # 36 links are 6.25% of the scale-up links, and 12 are 25% of the NIC links.
    assert np.interp([3, 9, 15, 20], *line(spread, "scale-up")) == approx([20, 15, 5, 0])
    assert np.interp([22, 28], *line(spread, "nic")) == approx([50, 0])

    def rows(source, target):
        """Return the capacity, bytes and utilization of the links between two nodes."""
        return [
            (row["tier"], *(float(row[key]) for key in ("capacity_bytes_per_s", "bytes", "utilization")))
            for row in two_jobs.csv("links.csv")
            if (row["source"], row["target"]) == (source, target)
        ]

    assert rows("rack0/gpu1", "rack0/switch0") == [approx(("scale-up", 50e9, 7.2e9 / 36, 0.2))] * 3
    assert rows("rack0/switch0", "rack0/gpu1") == [("scale-up", 50e9, 0, 0)] * 3
    assert rows("rack0/gpu0", "plane0/leaf0") == [approx(("nic", 100e9, 1e9, 0.5))]


def test_the_flows_figure_and_ranks_csv_show_when_each_flow_and_rank_finished(two_jobs):
    [axes] = two_jobs.figures["flows"].axes
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("time in transfer (ms)", "flows finished (%)")
    for label, expected_ms in {"fan: 2 flows": [2, 2, 4, 4], "swap: 2 flows": [10] * 4}.items():
        times_ms, finished = line(axes, label)
        assert np.interp([1, 49, 51, 100], finished, times_ms) == approx(expected_ms)
    assert [(r["job"], r["rank"], r["gpu"], float(r["finish_s"])) for r in two_jobs.csv("ranks.csv")] == [
        ("swap", "0", "rack0/gpu0", approx(20e-3)),
        ("swap", "1", "rack1/gpu0", approx(20e-3)),
        ("fan", "0", "rack0/gpu1", approx(9e-3)),
        ("fan", "1", "rack0/gpu2", approx(7e-3)),
        ("fan", "2", "rack0/gpu3", approx(9e-3)),
    ]


def test_the_trace_and_the_tables_give_each_steps_start_and_time(two_jobs):
    events = two_jobs.json("trace.json")["traceEvents"]
    jobs = {event["pid"]: event["args"]["name"] for event in events if event["name"] == "process_name"}
    assert [(jobs[e["pid"]], e["name"], e["cat"], e["ts"], e["dur"]) for e in events if e["ph"] == "X"] == [
        ("swap", "think", "compute", 0, 10_000),
        ("swap", "trade", "communication", 10_000, 10_000),
        ("fan", "out", "communication", 5_000, 4_000),
    ]
    counter = [(e["ts"], e["args"]["busiest link"]) for e in events if e["ph"] == "C" and e["name"] == "nic"]
    latest = [max(sample for sample in counter if sample[0] <= time_us)[1] for time_us in (9e3, 11e3, 21e3)]
    assert latest == approx([0, 1, 0])

    assert two_jobs.columns("Jobs", "job", "ranks", "start", "end", "time", "slowdown") == [
        ["swap", "2", "0 s", "20 ms", "20 ms", "1.000"],
        ["fan", "3", "5 ms", "9 ms", "4 ms", "1.000"],
    ]
    think, trade, out = two_jobs.columns("Steps", "job", "step", "start", "time", "size", "busbw")
    assert think == ["swap", "think", "0 s", "10 ms", "", ""]
    assert trade == ["swap", "trade", "10 ms", "10 ms", "3 GB", "300 GB/s"]
    assert out[:4] == ["fan", "out", "5 ms", "4 ms"]
    assert two_jobs.finding.startswith("Job swap ends last, at 20 ms; its bottleneck is compute")
    assert "rack1/switch0 runs at 50% from 12 ms to 16 ms" in two_jobs.finding


def test_jobs_on_the_same_links_show_their_slowdown(results):
    # Alone they take 10 and 30 ms. They halve the NICs until the first ends at 20 ms; the other ends at 40.
    jobs = [
        {"name": name, "ranks": [0, 4], "steps": [{"collective": "send-recv", "size": size}]}
        for name, size in (("short", "3 GB"), ("long", "9 GB"))
    ]
    found = results("run", {"cluster": CLUSTER, "job": jobs})
    assert found.columns("Jobs", "time", "slowdown") == [["20 ms", "2.000"], ["40 ms", "1.333"]]
    assert "short suffers most from the others: 2.00 times its time alone" in found.finding
