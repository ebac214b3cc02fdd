"""An answer on a damaged cluster names the faults first, and gives their cost."""

import pytest
from pytest import approx

from rackfabric import Job, bench, describe, load_cluster, run, simulate
from rackfabric.base.units import format_time
from rackfabric.questions.what_if import headroom

SEND = {"ranks": "0-1", "steps": [{"collective": "send-recv", "size": "3.6 GB"}]}


def test_a_bench_names_its_dead_nic_and_the_healthy_time(cli):
    healthy = ("bench", "all-reduce", "-t", "h100", "--racks", "4", "--size", "1GB")
    damaged = (*healthy, "--fail", "rack2/gpu3/nic0")
    well, ill = (cli(*command, "--format", "json").json for command in (healthy, damaged))
    assert (well["faults"], ill["faults"]) == ([], ["rack2/gpu3/nic0"])
    assert well["results"][0]["healthy_time_s"] is None
    assert ill["results"][0]["healthy_time_s"] == well["results"][0]["time_s"] < ill["results"][0]["time_s"]
    assert "of h100 Fault: rack2/gpu3/nic0 is dead. So the all-reduce takes" in cli(*damaged).prose


def test_a_bench_tells_the_dead_part_and_the_tuned_time_once(cli):
    command = ("bench", "all-to-all", "--racks", "2", "--size", "1GB", "--fail", "rack1/gpu5/nic1")
    [result], prose = cli(*command, "--format", "json").json["results"], cli(*command).prose
    assert "rack1/gpu5/nic1 is dead" in result["bottleneck"]
    assert prose.count("rack1/gpu5/nic1") == prose.count(format_time(result["other_software_time_s"])) == 1


def test_no_unchecked_cause_is_given_where_tuned_software_is_slower():
    assert headroom("today", "a step", 1.0, 2.0) == ["With tuned software a step would take 2 s."]


def test_a_fault_that_helps_a_job_is_put_down_to_its_neighbours_only_if_it_gains_nothing_alone():
    # Both jobs send through one NIC. The fault stops the neighbour, so 1 GB has all 50 GB/s from 2 ms on.
    send = [{"collective": "send-recv", "size": "1 GB"}]
    cluster = {"topology": "h100", "racks": 2, "ideal": True, "scale_out.gpus_per_nic": 2}
    jobs = [{"name": "mine", "ranks": "0,8", "steps": send}, {"ranks": "1,9", "steps": send}]
    scenario = {"cluster": cluster, "job": jobs, "fault": [{"fail": "rack0/gpu1", "at": "2 ms"}]}
    result = run(scenario, all_plots=False)
    assert (result.jobs[0].time_s, result.jobs[0].healthy_time_s) == approx((0.021, 0.040))
    assert "Alone it would gain nothing" in result.answer.headline


def test_a_part_that_fails_often_is_told_briefly_and_all_faults_are_drawn():
    faults = [{"degrade": "rack0/gpu0=0.5", "at": f"{n}00 us", "repair": f"{n}50 us"} for n in range(1, 16)]
    answer = run({"job": [SEND], "fault": faults}, cluster={"ideal": True, "rack.gpus": 2}).answer
    assert "Fault: rack0/gpu0 runs at 50% from 100 us to 150 us and has 14 more faults. So" in answer.headline
    drawn = answer.chart("timeline").panels[1].marks[-1]
    assert drawn.x[::3] == approx([n / 10 for n in range(1, 16)])


def test_half_the_rate_costs_twice_the_time():
    # 3.6 GB at 1.8 TB/s take 2 ms.
    [result] = bench(load_cluster(ideal=True, degrade={"rack0/gpu0": 0.5}), "send-recv", "3.6 GB", ranks=2)
    assert (result.time_s, result.healthy_time_s) == approx((0.004, 0.002))
    assert result.answer.headline.startswith(
        "Fault: rack0/gpu0 runs at 50%. So the send-recv takes 2 times as long as the 2 ms of a healthy"
    )


def test_timed_and_lasting_faults_are_both_left_out_of_the_healthy_time():
    fault = {"degrade": "rack0/gpu0=0.5", "at": "1 ms"}
    result = run({"job": [SEND], "fault": [fault]}, cluster={"ideal": True, "fail": ["rack0/gpu9/link0"]})
    assert (result.jobs[0].time_s, result.jobs[0].healthy_time_s) == approx((0.003, 0.002))
    assert result.answer.json()["faults"] == ["rack0/gpu9/link0", "rack0/gpu0"]
    assert "rack0/gpu0 runs at 50% from 1 ms on. So job " in result.answer.headline
    assert "50.0% longer than the 2 ms" in result.answer.headline


@pytest.mark.parametrize("faults", [{"fail": ["rack0/gpu1"]}, {"degrade": {"rack0/gpu1": 0.7}}])
def test_a_gpu_that_placement_avoided_is_named(faults):
    job = Job("pair", ranks=2, placement="aligned")
    job.collective("send-recv", "3.6 GB")
    result = simulate(load_cluster(ideal=True, **faults), [job])
    assert result.jobs[0].time_s == approx(0.002) == result.jobs[0].healthy_time_s
    assert "Placement avoided rack0/gpu1. So job pair takes as long as" in result.answer.headline


def test_many_faults_are_counted_and_json_has_them_all():
    names = [f"rack0/gpu{number}/link0" for number in range(9)]
    answer = describe(load_cluster(fail=names)).answer
    assert answer.json()["faults"] == names and "rack0/gpu2/link0 is dead; and 6 more." in answer.headline
