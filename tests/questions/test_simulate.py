"""What a run of jobs charts, tabulates and writes. A Helios GPU has 1,800 GB/s in its rack and 300 out."""

import json

import networkx as nx
import numpy as np
import pytest
from pytest import approx

from questions.reading_answers import cells, file_rows, marks, named, step_values
from rackfabric import Job, load_cluster, simulate
from rackfabric.engine import usage
from rackfabric.engine.planning.planner import Planner
from rackfabric.jobs.placed import place_jobs
from rackfabric.questions.job_results import simulate_jobs
from rackfabric.questions.simulate import jobs_answer
from rackfabric.topology.cluster import Fault
from rackfabric.topology.wiring import TIERS
from rackfabric.view.chart import Area, Bars, Label, Line, Points, Spans
from rackfabric.view.detail import EVERYTHING

CLUSTER = load_cluster(racks=2, ideal=True, settings={"rack.gpus": 4})


def simulated(cluster, jobs, faults=(), sharing="fair"):
    placed = place_jobs(cluster, jobs, faults, sharing)
    return simulate_jobs(Planner(cluster, sharing), placed, faults, detailed=True, keeps_going=True)


@pytest.fixture(scope="module")
def two_jobs():
    """Two jobs that share no link. There are 8 x 36 x 2 = 576 scale-up links and 8 x 3 x 2 = 48 NIC links.

    `swap` computes until 10 ms. Then GPUs 0 and 4 exchange 3 GB at 300 GB/s, until 20 ms.
    `fan` starts at 5 ms. GPU 1 sends 1.8 GB to GPU 2 and 5.4 GB to GPU 3. Both flows get 900 GB/s until
    the first ends at 7 ms, and the other sends its last 3.6 GB at 1,800 GB/s, until 9 ms.
    A switch is slow from 12 to 16 ms, while nothing uses it.
    """
    swap, fan = Job("swap", ranks=[0, 4]), Job("fan", ranks=[1, 2, 3], start="5 ms")
    swap.compute("10 ms", name="think")
    swap.collective("send-recv", "3 GB", name="trade")
    fan.traffic([[0, 1.8e9, 5.4e9], [0, 0, 0], [0, 0, 0]], name="out")
    fault = Fault("rack1/switch0", CLUSTER.find_parts("rack1/switch0"), 0.5, at_s=12e-3, repair_s=16e-3)
    return jobs_answer(simulated(CLUSTER, [swap, fan], [fault]), "two jobs", EVERYTHING)


def test_the_timeline_shows_each_step_the_utilization_and_the_fault(two_jobs):
    steps, links = two_jobs.chart("timeline").panels
    assert (links.x.label, links.y.label) == ("time (ms)", "payload (% of raw rate)")
    assert (steps.x.low, steps.x.high) == (links.x.low, links.x.high) == approx((0, 20))
    assert [
        (spans.name, steps.y.categories[row], text, start, length)
        for spans in marks(steps, Spans)
        for row, text, start, length in zip(spans.rows, spans.texts, spans.starts, spans.lengths, strict=True)
    ] == [
        ("compute", "swap", "think", 0, approx(10)),
        ("send-recv", "swap", "trade", approx(10), approx(10)),
        ("traffic", "fan", "out", approx(5), approx(4)),
    ]

    def peak(tier, *times_ms):
        line = named(links, Line, f"{tier}, busiest link")
        return step_values(line.x, line.y, times_ms)

    def mean(tier, *times_ms):
        [area] = [area for area in marks(links, Area) if area.follows == f"{tier}, busiest link"]
        return step_values(area.x, area.high, times_ms)

    assert peak("scale-up", 4, 6, 8, 11) == approx([0, 100, 100, 0])
    assert peak("nic", 9, 11, 19) == approx([0, 100, 100])
    # `fan` fills 36 links up and the equal of 36 down; `swap` fills 3 NICs of 2 GPUs in both directions.
    assert mean("scale-up", 6, 8) == approx([100 * 72 / 576] * 2)
    assert mean("nic", 15) == approx([100 * 12 / 48])
    assert named(links, Line, "rack1/switch0 at 50%").x == approx([12, 12, 16, 16])


def test_steps_that_overlap_go_into_the_first_row_with_room():
    job = Job(ranks=2)
    first = job.compute("1 ms", name="first")
    job.compute("3 ms", name="long", after=[])
    job.compute("1 ms", name="second", after=[first])
    [spans] = simulate(CLUSTER, job).answer.chart().panels[0].marks
    assert dict(zip(spans.texts, spans.rows, strict=True)) == {"first": 0, "second": 0, "long": 1}


def test_the_links_chart_and_links_csv_show_each_links_share_of_the_whole_run(two_jobs):
    # GPU 1's links are full for 4 ms of 20, GPU 3's for the equal of 3 and GPU 2's for the equal of 1.
    # The scale-up mean is 36 x (20% + 15% + 5%) / 576. Twelve NIC links are full for 10 ms.
    tiers, spread = two_jobs.chart("links").panels
    assert tiers.y.categories == ["scale-up\n576 links", "nic\n48 links"]
    assert named(tiers, Bars, "").lengths == approx([2.5, 12.5])
    assert named(tiers, Points, "busiest link").x == approx([20, 50])
    assert [label.text.partition(", ")[2] for label in marks(tiers, Label)] == ["20% peak", "50% peak"]
    # 36 links are 6.25% of the scale-up links, and 12 are 25% of the NIC links.
    scale_up, nic = marks(spread, Line)
    assert step_values(scale_up.x, scale_up.y, [3, 9, 15, 20]) == approx([20, 15, 5, 0])
    assert step_values(nic.x, nic.y, [22, 28]) == approx([50, 0])

    def rows(source, target):
        return [
            (row["tier"], row["capacity_bytes_per_s"], row["bytes"], row["utilization"])
            for row in file_rows(two_jobs, "links.csv")
            if (row["source"], row["target"]) == (source, target)
        ]

    assert rows("rack0/gpu1", "rack0/switch0") == [approx(("scale-up", 50e9, 7.2e9 / 36, 0.2))] * 3
    assert rows("rack0/switch0", "rack0/gpu1") == [("scale-up", 50e9, 0, 0)] * 3
    assert rows("rack0/gpu0", "plane0/leaf0") == [approx(("nic", 100e9, 1e9, 0.5))]


def unequal_cables():
    graph = nx.MultiGraph()
    graph.add_nodes_from(range(8), kind="gpu")
    for gpu in range(8):
        for rate in ("100 GB/s", "30 GB/s"):
            graph.add_edge(gpu, (gpu + 1) % 8, bandwidth=rate)
    return load_cluster(graph)


def small_racks(routing, **faults):
    settings = {"rack.gpus": 4, "scale_out.switch_ports": 4, "routing": routing}
    return load_cluster(racks=2, settings=settings, **faults)


@pytest.mark.parametrize("sharing", ["fair", "paced"])
@pytest.mark.parametrize(
    ("build", "fails_later"),
    [
        (lambda: small_racks({}), "rack0/gpu1/link4"),
        (lambda: small_racks({}, fail=["rack0/gpu2/link0"], degrade={"rack1/gpu0/nic1": 0.3}), "plane1"),
        (lambda: small_racks({"scale_up": "hashed", "scale_out": "ecmp"}), "rack1/switch2"),
        (unequal_cables, "2->3"),
    ],
)
def test_classes_of_links_give_what_all_the_links_give_one_by_one(build, fails_later, sharing):
    cluster, uneven, even = build(), Job("uneven"), Job("even", start="1 ms")
    uneven.traffic(np.random.default_rng(0).uniform(1e7, 1e8, (8, 8)), repeat=2)
    even.collective("all-reduce", "1 GB", algorithm="ring")
    fault = Fault(fails_later, cluster.find_parts(fails_later), at_s=0.5e-3, repair_s=2e-3)
    timeline = simulated(cluster, [uneven, even], [fault], sharing).timeline
    works, classes = cluster.link_health.whole() > 0, usage.LinkUsage(cluster, timeline)
    in_tier = {name: works & (cluster.wiring.link_tier == number) for number, name in enumerate(TIERS)}

    whole_run = usage.utilization_during(cluster, timeline, 0.0, timeline.end_s)
    for tier in classes.by_tier():
        every_link = np.repeat(tier.levels, np.diff(np.rint(tier.shares * tier.links), prepend=0).astype(int))
        assert every_link == approx(np.sort(whole_run[in_tier[tier.name]])[::-1])
        assert tier.mean == approx(every_link.mean())
    over_time = classes.over_time()
    assert over_time.peak
    for span in range(0, len(over_time.edges_s) - 1, 7):
        used = usage.utilization_during(cluster, timeline, *over_time.edges_s[span : span + 2])
        for name in over_time.peak:
            expected = used[in_tier[name]].mean(), used[in_tier[name]].max()
            assert (over_time.mean[name][span], over_time.peak[name][span]) == approx(expected)


def test_the_flows_chart_and_ranks_csv_show_when_each_flow_and_rank_finished(two_jobs):
    [panel] = two_jobs.chart("flows").panels
    assert (panel.x.label, panel.y.label) == ("time in transfer (ms)", "flows finished (%)")
    fan, swap = named(panel, Line, "fan: 2 flows"), named(panel, Line, "swap: 2 flows")
    assert (list(fan.x), list(fan.y)) == (approx([2, 2, 4]), [0, 50, 100])
    assert (list(swap.x), list(swap.y)) == (approx([10, 10]), [0, 100])
    assert named(panel, Points, "fan: 2 flows").x == approx([2, 4])  # the median and the 99th percentile
    assert [tuple(row.values()) for row in file_rows(two_jobs, "ranks.csv")] == [
        ("swap", 0, "rack0/gpu0", approx(20e-3)),
        ("swap", 1, "rack1/gpu0", approx(20e-3)),
        ("fan", 0, "rack0/gpu1", approx(9e-3)),
        ("fan", 1, "rack0/gpu2", approx(7e-3)),
        ("fan", 2, "rack0/gpu3", approx(9e-3)),
    ]


def test_the_trace_and_the_tables_give_each_steps_start_and_time(two_jobs):
    events = json.loads(two_jobs.files["trace.json"])["traceEvents"]
    jobs = {event["pid"]: event["args"]["name"] for event in events if event["name"] == "process_name"}
    assert [(jobs[e["pid"]], e["name"], e["cat"], e["ts"], e["dur"]) for e in events if e["ph"] == "X"] == [
        ("swap", "think", "compute", 0, 10_000),
        ("swap", "trade", "communication", 10_000, 10_000),
        ("fan", "out", "communication", 5_000, 4_000),
    ]
    counter = [(e["ts"], e["args"]["busiest link"]) for e in events if e["ph"] == "C" and e["name"] == "nic"]
    latest = [max(sample for sample in counter if sample[0] <= time_us)[1] for time_us in (9e3, 11e3, 21e3)]
    assert latest == approx([0, 1, 0])

    assert cells(two_jobs, "Jobs", "job", "ranks", "start", "end", "time", "slowdown") == [
        ["swap", "2", "0 s", "20 ms", "20 ms", "1.000"],
        ["fan", "3", "5 ms", "9 ms", "4 ms", "1.000"],
    ]
    think, trade, out = cells(two_jobs, "Steps", "job", "step", "start", "time", "size", "busbw")
    assert think == ["swap", "think", "0 s", "10 ms", "", ""]
    assert trade == ["swap", "trade", "10 ms", "10 ms", "3 GB", "300 GB/s"]
    assert out[:4] == ["fan", "out", "5 ms", "4 ms"]
    assert two_jobs.finding[0].startswith("Job swap ends last, at 20 ms; its bottleneck is compute")
    assert "rack1/switch0 runs at 50% from 12 ms to 16 ms" in two_jobs.headline


def test_jobs_on_the_same_links_show_their_slowdown():
    # Alone they take 10 and 30 ms. They halve the NICs until the first ends at 20 ms; the other ends at 40.
    short, long = Job("short", ranks=[0, 4]), Job("long", ranks=[0, 4])
    short.collective("send-recv", "3 GB")
    long.collective("send-recv", "9 GB")
    answer = simulate(CLUSTER, [short, long], sharing="fair").answer
    assert cells(answer, "Jobs", "time", "slowdown") == [["20 ms", "2.000"], ["40 ms", "1.333"]]
    assert "Job short suffers most from the others: 2.00 times its time alone." in answer.finding


def test_a_job_that_a_fault_stops_is_not_shown_as_ended():
    hit, spared = Job("hit", ranks=[0, 4]), Job("spared", ranks=[1, 5])
    hit.collective("send-recv", "9 GB")
    spared.collective("send-recv", "3 GB")
    fault = Fault("rack0/gpu0", CLUSTER.find_parts("rack0/gpu0"), at_s=20e-3)
    answer = jobs_answer(simulated(CLUSTER, [hit, spared], [fault]), "two jobs", EVERYTHING)
    assert answer.finding[0] == "A fault stops job hit at 20 ms."
    assert answer.finding[1].startswith("Job spared ends last, at 10 ms")
    assert cells(answer, "Jobs", "end", "bottleneck")[0] == ["20 ms", "stopped by a fault"]
    assert [figure.label for figure in answer.key_figures] == ["time of job spared"]
    assert any(note.startswith("A fault stopped job 'hit'") for note in answer.warnings)


def test_a_job_that_takes_no_time_has_no_bottleneck():
    job = Job("idle", ranks=1)
    job.collective("all-reduce", "1 GB")
    result = simulate(CLUSTER, job)
    assert result.answer.finding == ["Job idle ends at 0 s; no data crosses the network."]
    for name in ("timeline", "links", "flows"):
        result.plot(name)
