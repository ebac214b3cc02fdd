"""A chart shows what happened, and its table and hover text give the values of its axes."""

import pytest

from rackfabric import Job, bench, describe, load_cluster, queue, simulate
from rackfabric.view.report.chart_tables import table_of_panel
from rackfabric.view.report.charts import panels_of
from rackfabric.view.scale import scales_of


def rows_of(chart, panel=0):
    return table_of_panel(chart.panels[panel], *scales_of(chart)[panel])[0].rows


def test_a_queues_occupancy_is_read_in_racks_and_time_and_can_be_zoomed(tmp_path):
    (trace := tmp_path / "jobs.csv").write_text("submit_s,gpus,duration_s\n0,4,12.8\n0,4,51.2\n")
    cluster = load_cluster(racks=2, settings={"rack.gpus": 4})
    chart = queue(trace, cluster=cluster, traffic="none").answer.chart("occupancy")
    # 256 spans of 0.2 s, each named by its middle. The short job holds one rack for 64 of them.
    rows = rows_of(chart)
    assert len(rows) == 2 * 256 and {rack for _, _, rack in rows} == {"0", "1"}
    assert [time for held, time, _ in rows if held == "0"][::191] == ["12.9", "51.1"]
    assert panels_of(chart)


def test_a_sample_of_pairs_is_read_in_gpus():
    chart = describe(load_cluster(racks=16), all_plots=True).answer.chart("pairs")
    x, y = scales_of(chart)[0]
    last = len(chart.panels[0].marks[0].values) - 1
    assert int(x.written(last)) // 72 == int(y.written(last)) // 72 == 15


def test_an_algorithms_hover_names_the_size_and_no_more_of_the_axis():
    result = bench(load_cluster(ideal=True), "all-reduce", sizes="1MiB:4MiB", ranks=4, all_plots=True)
    hovers = [
        series["hover"][0]
        for series in panels_of(result.answer.chart("algorithms"))[0]["series"]
        if series.get("hover")
    ]
    assert hovers and all("size: 1 MiB" in text for text in hovers)


def test_a_job_that_retries_for_half_a_minute_leaves_the_others_in_view():
    stopped, other = Job("stopped", ranks="0,4"), Job("other", ranks="1-2")
    first = stopped.collective("send-recv", "3 GB")  # 10 ms on three NICs
    stopped.collective("all-gather", "1 GB", after=[first])
    other.collective("send-recv", "7.2 GB")  # 4 ms at 1.8 TB/s
    cluster = load_cluster(racks=2, settings={"rack.gpus": 4}, ideal=True)
    fault = {"fail": "rack0/gpu0/nic1", "at": "2 ms"}
    result = simulate(cluster, [stopped, other], faults=[fault], all_plots=True)
    assert result.jobs[0].end_s > 30 and "step 'send-recv'" in result.jobs[0].stopped
    chart = result.answer.chart("timeline")
    assert chart.title.endswith("a fault stops 1 job, and the last step ends at 4 ms")
    assert chart.panels[0].x.high == pytest.approx(4)
    assert ["stopped at 30.1 s", "0 s to 4 ms", "stopped"] in rows_of(chart)
