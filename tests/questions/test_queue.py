"""`queue`. Sweeps and plans over one are in tests/studies."""

import numpy as np
import pytest
from pytest import approx

import rackfabric
from rackfabric import InputError, queue
from rackfabric.base.approximations import THRESHOLDS
from rackfabric.cost.prices import read_prices
from rackfabric.workloads.queue.mix import MIXES, draw_jobs

# Racks of 4 GPUs with one NIC each, at 100 GB/s. A pair inside a rack has 1,800 GB/s.
SMALL = {"racks": 2, "rack.gpus": 4, "ideal": True, "scale_out.nics_per_gpu": 1}
SEND = {"name": "send", "steps": [{"compute": "8 ms"}, {"collective": "send-recv", "size": "1.8 GB"}]}


@pytest.fixture
def trace(tmp_path):
    def write(*jobs):
        rows = [f"j{number},{at},{gpus},{time}" for number, (at, gpus, time) in enumerate(jobs)]
        (tmp_path / "jobs.csv").write_text("\n".join(["id,submit_s,gpus,duration_s", *rows]))
        return str(tmp_path / "jobs.csv")

    return write


def test_a_job_of_48_waits_while_two_racks_each_have_32_free(cli, trace):
    path = trace((0, 40, 100), (0, 40, 200), (10, 48, 50), (20, 500, 1))
    found = cli("queue", path, "--racks", 2, "--traffic", "none", "--format", "json").json
    assert [(job["id"], job["start_s"], job["end_s"], job["racks"]) for job in found["jobs"]] == [
        ("j0", 0, 100, 1),
        ("j1", 0, 200, 1),
        ("j2", 100, 150, 1),
    ]
    assert (found["utilization"], found["stranded"]) == approx((0.5, 64 * 90 / 144 / 200))
    assert found["never_fit"] == ["j3"] and sum(found["time_shares"].values()) == approx(1)
    assert "1 job can never fit, with 500 GPUs or more: 'j3'" in cli("queue", path, "--racks", 2).prose
    assert queue(path, cluster={"racks": 2}, placement="any", traffic="none").jobs[2]["start_s"] == 10


def test_only_the_first_jobs_that_never_fit_are_named(cli, trace):
    path = trace((0, 8, 100), *[(1, 500, 1)] * 7)
    assert "'j4', 'j5' and 2 more." in cli("queue", path, "--traffic", "none").prose


def test_segments_of_64_use_64_of_72_and_an_overloaded_queue_says_so(trace):
    path = trace(*((at, 128, 100) for at in range(40)))
    result = queue(path, cluster={"racks": 4}, segment=64, traffic="none")
    assert (result.utilization, result.stranded) == approx((64 / 72, 8 / 72), abs=0.01)
    assert result.overloaded and result.answer.headline.startswith("The queue is overloaded")
    calm = queue(path, cluster={"racks": 4}, segment=64, traffic="none", load="50%")
    assert not calm.overloaded and calm.jobs[-1]["submit_s"] == approx(40 * 128 * 100 / 288 / 0.5)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("load", "duration", "overloaded"), [("95%", "7 d", True), ("80%", "1 d", False)])
def test_overload_is_told_from_the_swings_of_a_few_large_jobs(tmp_path, seed, load, duration, overloaded):
    # Segments of 64 can use 88.9% of the GPUs.
    sizes = ["64,130,8330", "256,242,18196", "504,36,29200", "512,346,8255", "1024,207,8994"]
    (path := tmp_path / "mix.csv").write_text("\n".join(["gpus,jobs,mean_duration_s", *sizes]))
    options = {"segment": 64, "load": load, "duration": duration, "traffic": "none"}
    assert queue(path, cluster={"racks": 32, "seed": seed}, **options).overloaded == overloaded


def test_a_useful_gpu_hour_bears_the_idle_gpus(trace):
    full, half = (queue(trace((0, gpus, 3600)), traffic="none") for gpus in (72, 36))
    [row] = rackfabric.sweep({"job": [{"steps": [{"compute": "1 s"}]}]}, workers=1)
    life_h = read_prices().ownership.life / 3600
    assert full.cost_per_gpu_hour == approx(row["ownership_cost"] / life_h / 72)
    assert half.cost_per_gpu_hour == approx(2 * full.cost_per_gpu_hour)


def test_a_split_job_is_stretched_by_the_engine_and_a_template_serves_its_sizes(trace):
    # The second job gets the last GPU of one rack and the first of the next: 8 + 18 ms, against 8 + 1.
    jobs = [SEND | {"ranks": "2-2"}, {"name": "idle", "steps": [{"compute": "1 s"}]}]
    scenario = {"cluster": SMALL, "job": jobs, "queue": {"trace": trace((0, 3, 900), (0, 2, 90))}}
    first, second = queue(scenario, placement="any").jobs
    assert (first["template"], first["slowdown"], second["template"]) == ("idle", 1, "send")
    assert (second["racks"], second["slowdown"], second["end_s"]) == approx((2, 26 / 9, 260))
    assert queue(scenario).slowdown_p99 == 1


def test_better_hardware_than_the_traces_is_named_as_the_cause_of_a_speed_up(trace):
    # Across the racks, 1.8 GB took 18 ms with one NIC, and take 6 ms with three: 14 ms for 26.
    job = {"steps": [{"compute": "8 ms"}, {"collective": "send-recv", "size": "1.8 GB", "ranks": "0,7"}]}
    recorded = SMALL | {"routing.relay": "never"}
    table = {"trace": trace((0, 8, 260)), "recorded_on": recorded}
    result = queue({"cluster": recorded | {"scale_out.nics_per_gpu": 3}, "job": [job], "queue": table})
    assert (
        "Jobs take 46.2% less time than the trace gives, mostly because of placement"
        in result.answer.headline
    )


@pytest.mark.parametrize("exact_up_to", [0, 100])
def test_neighbours_on_one_uplink_slow_each_other_until_one_ends(trace, monkeypatch, exact_up_to):
    # Both jobs have GPUs in rack 1, and send all the time.
    monkeypatch.setattr(THRESHOLDS, "queued_placements", exact_up_to)
    thin = {"scale_out.design": "fat-tree", "scale_out.oversubscription": "7:1", "scale_out.switch_ports": 16}
    steps = [{"collective": "all-to-all", "size": "1 GB"}]
    jobs = trace((0, 20, 100), (0, 20, 1000))
    scenario = {"cluster": SMALL | thin | {"racks": 4, "rack.gpus": 12}, "job": [{"steps": steps}]}
    result = queue(scenario | {"queue": {"trace": jobs, "placement": "any"}})
    short, long = result.jobs
    together = rackfabric.run(scenario | {"job": [{"ranks": r, "steps": steps} for r in ("0-19", "20-39")]})
    assert together.jobs[0].slowdown > 1.3
    assert short["slowdown"] / short["slowdown_alone"] == approx(together.jobs[0].slowdown, rel=0.05)
    assert long["slowdown_alone"] < long["slowdown"] < 1.2 * long["slowdown_alone"]
    assert ("alike-placements" in result.approximations) == (not exact_up_to)


@pytest.mark.parametrize("exact_up_to", [0, 100])
def test_neighbours_on_one_nic_each_get_half_of_it(trace, monkeypatch, exact_up_to):
    # The jobs have GPUs 0-5 and 6-11, and both send all the time through the NIC of GPUs 4-7.
    monkeypatch.setattr(THRESHOLDS, "queued_placements", exact_up_to)
    steps = [{"collective": "send-recv", "size": "1 GB", "ranks": "0,5"}]
    scenario = {"cluster": SMALL | {"racks": 3, "scale_out.gpus_per_nic": 4}, "job": [{"steps": steps}]}
    result = queue(scenario | {"queue": {"trace": trace((0, 6, 100), (0, 6, 300)), "placement": "any"}})
    assert [job["end_s"] for job in result.jobs] == approx([200, 400], rel=1e-3)


def test_neighbours_under_one_pcie_switch_each_get_half_of_its_link_to_the_host(trace):
    # Switches hold 2 GPUs each. Jobs on GPUs 0-2 and 3-5 both cross the link of the switch of GPUs 2 and 3.
    cluster = {"topology": "l40s", "racks": 1, "ideal": True, "scale_up.switches": 4}
    steps = [{"collective": "send-recv", "size": "1 GB", "ranks": "0,2"}]
    table = {"trace": trace((0, 3, 100), (0, 3, 300)), "placement": "any"}
    result = queue({"cluster": cluster, "job": [{"steps": steps}], "queue": table})
    assert [job["end_s"] for job in result.jobs] == approx([200, 400], rel=1e-3)


def test_a_job_that_lies_better_than_aligned_is_explained(trace):
    # Aligned, a pair shares one NIC. On GPUs 1 and 2 it has two, and writes in 50 s what took 100 s.
    jobs = [
        {"ranks": "2-2", "steps": [{"checkpoint": "60 GB"}]},
        {"ranks": "1-1", "steps": [{"compute": "1 s"}]},
    ]
    scenario = {"cluster": SMALL | {"scale_out.gpus_per_nic": 2}, "job": jobs}
    scenario |= {"storage": {"rate": "10 TB/s", "attach": "scale-out"}}
    result = queue(scenario | {"queue": {"trace": trace((0, 1, 100), (0, 2, 100)), "placement": "any"}})
    assert result.time_shares["placement"] == approx(-2 * 50 / (8 * 100), rel=1e-3)
    [why] = [text for text in result.answer.warnings if text.startswith("Placement saves time")]
    assert "50.0% less time where it lies: the sets of NICs that it uses number 2, not 1" in why


def test_a_mix_offers_its_load_in_the_published_shares():
    jobs = draw_jobs(MIXES["kalos"], 2304, 0.9, 30 * 86_400, seed=0)
    work = jobs.gpus * jobs.duration_s
    assert work.sum() == approx(0.9 * 2304 * 30 * 86_400)
    assert (np.mean(jobs.gpus == 1), work[jobs.gpus >= 256].sum() / work.sum()) == approx(
        (0.863, 0.963), abs=0.005
    )
    assert np.median(jobs.duration_s[jobs.gpus == 1]) == approx(124, rel=0.03)


def test_failures_in_a_queue_cost_what_daly_says(trace):
    # Each job of 8 GPUs stops once in 10 h. With checkpoints of 5 min every hour and restarts of 12 min,
    # Daly's expression is 1 / (10 e^0.02 (e^(65 / 600) - 1)).
    part = {"name": "rack*/gpu*", "mtbf": "80 h", "repair": "0 s"}
    table = {"part": [part], "checkpoint_interval": "1 h", "checkpoint_write": "5 min", "restart": "12 min"}
    scenario = {"queue": {"trace": trace(*[(0, 8, 3000 * 3600)] * 8), "traffic": "none"}, "resilience": table}
    result = queue(scenario)
    assert result.goodput == approx(0.8567, abs=0.006) and result.slowdown_p99 == 1
    assert sum(result.time_shares.values()) == approx(1)
    assert queue(scenario, failures="none").goodput == approx(60 / 65, abs=1e-4)


def test_the_wait_for_a_repair_counts_against_goodput(trace):
    # The job needs every GPU. It stops once in 10 h, loses next to nothing, and waits 10 h.
    part = {"name": "rack*/gpu*", "mtbf": "720 h", "repair": "10 h"}
    table = {"part": [part], "checkpoint_write": "0 s", "restart": "0 s"}
    result = queue({"queue": {"trace": trace((0, 72, 2000 * 3600)), "traffic": "none"}, "resilience": table})
    # Each GPU works for 720 h in 730, and they fail whether the job runs or not.
    assert result.goodput == approx((720 / 730) ** 72, abs=0.05)
    assert "in all for GPUs" in result.answer.headline


def test_only_the_jobs_that_fit_and_arrive_in_time_make_the_load(trace):
    # In segments of 64, two racks cannot hold 140 GPUs. The two jobs of 72 are 100 s of the cluster's time.
    path = trace((0, 500, 1), (10, 72, 100), (15, 140, 10**5), (20, 72, 100))
    result = queue(path, cluster={"racks": 2}, segment=64, load="50%", traffic="none")
    assert result.never_fit == ["j0", "j2"] and [job["submit_s"] for job in result.jobs] == [10, 210]
    assert "'j2'; 1 would fit with a smaller `segment`." in result.answer.headline
    path = trace(*((at, 72, 10 if at < 50 else 1000) for at in range(100)))
    result = queue(path, load="50%", duration="400 s", traffic="none")
    assert (len(result.jobs), result.jobs[-1]["submit_s"]) == approx((20, 400))
    with pytest.raises(InputError, match="Lengthen the duration"):
        queue(path, load="50%", duration="1 s", traffic="none")


def test_a_mix_counts_the_jobs_that_never_fit_and_the_rest_make_the_load(tmp_path):
    (path := tmp_path / "mix.csv").write_text("gpus,jobs,mean_duration_s\n8,4,90\n140,1,90\n500,1,90\n")
    result = queue(path, cluster={"racks": 2}, segment=64, load="50%", duration="1 h", traffic="none")
    assert sum(job["gpus"] * job["duration_s"] for job in result.jobs) == approx(72 * 3600)
    assert len(result.never_fit) == approx(len(result.jobs) / 2, abs=2)


@pytest.mark.parametrize("attach", ["front-end", "scale-out"])
def test_jobs_whose_steps_write_to_the_store_share_it(trace, attach):
    # Both write all the time, so each has half the store until the first ends.
    scenario = {"cluster": SMALL, "storage": {"rate": "10 GB/s", "attach": attach}}
    scenario |= {"job": [{"steps": [{"checkpoint": "60 GB"}]}]}
    result = queue(scenario | {"queue": {"trace": trace((0, 4, 100), (0, 4, 300))}})
    assert [job["end_s"] for job in result.jobs] == approx([200, 400], rel=1e-3)


def test_checkpoints_at_a_given_interval_share_the_store_though_nothing_fails(trace):
    def writing_s(jobs):
        scenario = {"storage": {"rate": "10 GB/s"}, "resilience": {"checkpoint_interval": "100 s"}}
        scenario |= {"job": [{"train": {"model": "llama-3.1-70b"}}]}
        result = queue(scenario | {"queue": {"trace": trace(*[(0, 8, 1e5)] * jobs), "failures": "none"}})
        return (result.jobs[0]["end_s"] - 1e5) / 999

    # 70.6e9 parameters of 14 bytes. Eight jobs ask for far more than the store has, so it is always busy.
    assert writing_s(1) == approx(98.8, rel=0.01)
    assert 100 + writing_s(8) == approx(8 * 98.8, rel=0.03)


def test_a_template_that_none_of_its_jobs_can_run_is_refused(trace):
    job = {"train": {"model": "llama-3.1-70b", "tp": 7}}
    with pytest.raises(InputError, match="job0, on 80 GPUs: train: tp is 7"):
        queue({"cluster": {"racks": 2}, "job": [job], "queue": {"trace": trace((0, 80, 100))}})


@pytest.mark.parametrize(
    ("scenario", "message"),
    [
        ({"queue": {"trace": "kalos", "load": 90}}, "such as 90%"),
        ({"queue": {"trace": "kalos", "segment": 73}}, "must lie in one rack"),
        ({"queue": {"trace": "kalos", "policy": "fifo"}}, "unknown policy"),
        ({"queue": {"trace": "kalos", "duration": "9 y"}}, "over the limit of 1,000,000"),
        (
            {"queue": {"trace": "kalos", "duration": "1 h"}, "job": [SEND | {"start": "1 s"}]},
            "Remove `start`",
        ),
        ({"queue": {"trace": "kalos"}, "resilience": {"reapir": "1 h"}}, "unknown key"),
        ({"job": [SEND]}, r"there is no \[queue\]"),
    ],
)
def test_a_slip_is_refused(scenario, message):
    with pytest.raises(InputError, match=message):
        queue(scenario)


def test_checkpoints_without_failures_declare_their_assumed_time(trace):
    # 1,000 s of work has 3 checkpoints, after 300, 600 and 900 s.
    scenario = {"queue": {"trace": trace((0, 4, 1000)), "failures": "none", "traffic": "none"}}
    for given, write_s, notes in (
        ({}, 60, ["checkpoint_write = 1 min"]),
        ({"checkpoint_write": "5 s"}, 5, []),
    ):
        result = queue(scenario | {"resilience": {"checkpoint_interval": "300 s", **given}}, cluster=SMALL)
        assert result.jobs[0]["end_s"] == approx(1000 + 3 * write_s)
        said = [note for note in result.answer.warnings if "resilience" in note]
        assert said == [f"Assumed: {note}. Set your own in [resilience]." for note in notes]
