"""Serving beside faults and other jobs, against hand arithmetic and the engine's step-by-step run."""

import sys
from itertools import product

import numpy as np
import pytest
from pytest import approx

from rackfabric import (
    InputError,
    Job,
    NoAnswerError,
    Serving,
    Training,
    load_cluster,
    resilience,
    run,
    serve,
    simulate,
    sweep,
)
from rackfabric.base.approximations import THRESHOLDS
from rackfabric.base.units import format_time
from rackfabric.jobs.placed import place_jobs

LLAMA, MIXTRAL = "llama-3.1-70b", "mixtral-8x7b"
FAT_TREE = {"scale_out.design": "fat-tree", "scale_out.switch_ports": 32}  # two servers on a leaf
SHORT = {"context": 512, "output_tokens": 64}
TIMES = ("time_per_token_s", "time_to_first_token_s", "end_to_end_s", "tokens_per_s")
# One request, whose prefill is over at once and whose decoding takes about half a second.
LONE = {
    "concurrency": 1,
    "requests": 1,
    "warm_up": False,
    "context": 8,
    "output_tokens": 101,
    "request_cost": "0 s",
}


@pytest.fixture(autouse=True)
def without_healthy_times(monkeypatch):
    """No test here reads them, and they would double the time of each that has a fault."""
    monkeypatch.setattr(sys.modules[simulate.__module__], "with_healthy_times", lambda ran, *_: ran)


def chat(ranks, model=LLAMA, start=0, **options):
    return Job("chat", ranks=ranks, start=start, workload=Serving(model, **options))


def sender(ranks, size, start=0):
    job = Job("sender", ranks=ranks, start=start)
    job.collective("all-to-all", size)
    return job


def jobs_of(cluster, *jobs, faults=()):
    return simulate(cluster, jobs, faults, all_plots=False).jobs


def numbers_of(job):
    return {name: value for name, value in job.figures.items() if isinstance(value, float)}


def test_a_job_alone_has_the_figures_of_the_command_and_lasts_while_requests_come():
    cluster, options = load_cluster("h100"), {"tp": 4, "arrival_rate": 10, **SHORT}
    [job] = jobs_of(cluster, chat(8, start="1 h", **options))
    assert job.figures == serve(cluster, LLAMA, all_plots=False, **options).rows[0]
    assert job.time_s == approx(1.5 * job.figures["requests"] / 10, rel=0.1)  # A third are not counted.
    assert (job.slowdown, job.approximations) == (1, ["interpolated-steps"])
    assert sum(job.time_split_s.values()) == approx(job.time_s)


def test_nothing_is_simulated_while_a_job_is_placed(monkeypatch):
    monkeypatch.setattr("rackfabric.engine.simulation.Simulation.run", None)
    for load in ({"arrival_rate": 5, "tp": 8}, {"max_time_per_token": "30 ms"}):
        assert place_jobs(load_cluster("h100"), [chat(8, **load)])[0].tasks == []


def test_a_gpu_at_half_speed_for_200_ms_costs_a_request_100_ms():
    cluster, fault = (
        load_cluster(ideal=True),
        {"degrade": "rack0/gpu0=0.5", "at": "100 ms", "repair": "300 ms"},
    )
    [healthy], [slowed] = (jobs_of(cluster, chat(1, tp=1, **LONE), faults=faults) for faults in ([], [fault]))
    assert healthy.bottleneck == "hbm"
    assert slowed.time_s - healthy.time_s == approx(0.1)
    assert slowed.figures["time_per_token_s"] - healthy.figures["time_per_token_s"] == approx(0.1 / 100)


@pytest.mark.parametrize(
    ("fault", "lost_s"),
    [
        ({"fail": "rack0/gpu0/nic*", "repair": "300 ms", "reroute_delay": "1 s"}, 0.2),
        ({"fail": "plane*/leaf*", "repair": "250 ms"}, 0.15),
    ],
)
def test_steps_stall_on_a_dead_link_until_its_repair(fault, lost_s):
    cluster = load_cluster("h100", 2, ideal=True, software="tuned")
    options = {**LONE, "tp": 16, "output_tokens": 201}
    [healthy], [stalled] = (
        jobs_of(cluster, chat(16, **options), faults=faults) for faults in ([], [{**fault, "at": "100 ms"}])
    )
    # After a repair that the routes have not yet noticed, the steps are on the healthy routes again.
    assert stalled.time_s - healthy.time_s == approx(lost_s, rel=1e-6)


@pytest.mark.parametrize(
    ("part", "software", "message"),
    [
        ("plane*/leaf*", "tuned", "job 'chat' at 100 ms: the fabric is cut"),
        ("rack0/gpu3", "tuned", "server0/gpu3 is dead"),
        ("rack0/gpu3/nic0", "today", "retries for"),
    ],
)
def test_a_fault_that_stops_any_job_stops_a_service(part, software, message):
    cluster, job = load_cluster("h100", 2, software=software), chat(16, tp=16, arrival_rate=1, **SHORT)
    with pytest.raises(NoAnswerError, match=message):
        jobs_of(cluster, job, faults=[{"fail": part, "at": "100 ms"}])


@pytest.mark.parametrize("at_s", [5, 50, 86])  # during the warm-up, after it, and as the arrivals end
@pytest.mark.slow
def test_the_tail_feels_a_short_fault_and_the_median_hardly_does(at_s):
    cluster, options = load_cluster("h100"), {"tp": 8, "arrival_rate": 10, **SHORT}
    fault = {"degrade": "rack0/gpu0=0.2", "at": f"{at_s} s", "repair": f"{at_s + 3} s"}
    healthy, slowed = (
        jobs_of(cluster, chat(8, **options), faults=faults)[0].figures for faults in ([], [fault])
    )
    assert slowed["time_per_token_p99_s"] > 2 * healthy["time_per_token_p99_s"]
    assert slowed["time_per_token_median_s"] == approx(healthy["time_per_token_median_s"], rel=0.05)


def test_two_busy_services_on_one_gpu_halve_each_other():
    options = {"tp": 1, "concurrency": 1, "requests": 20, "request_cost": "0 s", "context": 8}
    jobs = [Job(name, ranks="0-0", workload=Serving(LLAMA, **options)) for name in "ab"]
    for job in jobs_of(load_cluster(ideal=True), *jobs):
        assert job.slowdown == approx(2, rel=0.03) and "standing-load" in job.approximations


def test_services_on_the_same_gpus_share_the_memory():
    jobs = [Job(name, ranks="0-1", workload=Serving(LLAMA, tp=2, **LONE)) for name in "ab"]
    assert [job.figures["fits"] for job in jobs_of(load_cluster("h100"), *jobs)] == [False, False]


@pytest.mark.parametrize("ideal", [True, False])
@pytest.mark.slow
def test_a_service_and_its_neighbour_slow_each_other_as_they_do_step_by_step(ideal):
    # Both jobs cross the thin uplinks between two leaves. The neighbour ends last.
    cluster = load_cluster("h100", 4, ideal=ideal, settings=FAT_TREE | {"scale_out.oversubscription": 8})
    closed = {"concurrency": 8 * 256, "requests": 8 * 256, "warm_up": False, "request_cost": "0 s"}
    by_steps, by_grid = (
        jobs_of(cluster, chat("0-7,16-23", MIXTRAL, tp=2, ep=8, **load), sender("8-15,24-31", "100 GB"))
        for load in (
            {"batch": 256, "tokens": 100, "context": 51},  # the mean context of the requests below
            {**closed, "output_tokens": 101, "context": 1},
        )
    )
    for exact, found in zip(by_steps, by_grid, strict=True):
        assert exact.slowdown > 1.05
        assert found.slowdown == approx(exact.slowdown, rel=0.01)
    assert by_grid[0].time_split_s["leaf-spine"] == approx(by_steps[0].time_split_s["leaf-spine"], rel=0.02)


def test_a_service_and_training_on_the_same_gpus_slow_each_other_as_they_do_step_by_step():
    training = Job("train", ranks="0-7", workload=Training(LLAMA, tp=8, global_batch=2, seq_len=2048))
    closed = {"concurrency": 32, "requests": 32, "warm_up": False, "request_cost": "0 s"}
    by_steps, by_grid = (
        jobs_of(load_cluster(), chat("0-7", tp=8, context=1, **load), training)
        for load in ({"batch": 32, "tokens": 50}, {**closed, "output_tokens": 51})
    )
    for exact, found in zip(by_steps, by_grid, strict=True):
        assert exact.slowdown > 1.2 and found.slowdown == approx(exact.slowdown, rel=0.05)


@pytest.mark.parametrize("seed", range(12))
def test_an_unrelated_job_or_fault_changes_nothing(seed):
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    # With 24 ports or thin uplinks, the groups lie differently under the leaves, and so are unequal.
    fabric = pick({}, {"scale_out.oversubscription": 3}, {"scale_out.switch_ports": 24})
    cluster = load_cluster("h100", 10, settings=FAT_TREE | fabric)
    layout = pick({"tp": 4}, {"tp": 2, "ep": 8}, {"tp": 4, "prefill_gpus": 8}, {"tp": 8, "pp": 2})
    load = pick(
        {"batch": 16, "tokens": 2},
        {"arrival_rate": 40, "requests": 80, "output_tokens": 16},
        {"concurrency": 12, "requests": 60, "output_tokens": 16, "length_spread": pick(0, 0.5)},
    )
    service, at_s = chat("0-31", MIXTRAL, context=256, **layout, **load), float(rng.uniform(0, 0.3))
    [alone] = jobs_of(cluster, service)
    for others, faults in (
        ([sender("48-79", "20 GB", at_s)], []),
        ([sender(pick("0-7", "4-40"), "1 GB", "1 h")], []),
        ([], [{"degrade": pick("rack5/gpu1=0.5", "rack6/gpu*/nic0=0.1"), "at": f"{at_s} s"}]),
        ([], [{"degrade": pick("rack0/gpu1=0.5", "plane0/leaf0/link*=0.1"), "at": "1 h"}]),
    ):
        beside = jobs_of(cluster, service, *others, faults=faults)[0]
        assert (beside.time_s, beside.slowdown) == approx((alone.time_s, 1), rel=1e-9)
        assert numbers_of(beside) == approx(numbers_of(alone), rel=1e-9)


def test_a_neighbour_that_fills_no_shared_link_changes_nothing():
    # The two jobs share the uplinks of both leaves, which have room for all their NICs.
    cluster = load_cluster("h100", 4, settings=FAT_TREE)
    service = chat("0-7,16-23", MIXTRAL, tp=2, ep=8, concurrency=16, requests=64, **SHORT)
    [alone], [beside, _] = jobs_of(cluster, service), jobs_of(cluster, service, sender("8-15,24-31", "20 GB"))
    assert (beside.figures, beside.approximations) == (alone.figures, alone.approximations)


@pytest.mark.parametrize("seed", range(3))
def test_taking_many_decode_steps_as_one_moves_no_time_by_much(seed, monkeypatch):
    options = {
        "tp": 8,
        "concurrency": 1 + 4 * seed,
        "requests": 40,
        "output_tokens": 1000,
        "length_spread": 0.5,
    }
    cluster = load_cluster("h100", seed=seed)
    at_once = serve(cluster, LLAMA, all_plots=False, **options).rows[0]
    monkeypatch.setattr(THRESHOLDS, "serving_run_steps", 1)
    singly = serve(cluster, LLAMA, all_plots=False, **options).rows[0]
    assert [at_once[key] for key in TIMES] == approx([singly[key] for key in TIMES], rel=0.03)


def test_thin_uplinks_of_one_leaf_cost_only_its_group_of_sixteen():
    def served(nodes, **faults):
        return serve(
            load_cluster("h100", nodes, settings=FAT_TREE, **faults), "deepseek-v3", ep=32, all_plots=False
        )

    healthy, slowed = served(64), served(64, degrade={"plane0/leaf0/link*": 0.1})
    # The slowest group's times are reported, and the other 15 keep the healthy ones.
    for rate, time in (("tokens_per_s", "time_per_token_s"), ("prefill_tokens_per_s_per_gpu", "prefill_s")):
        speed = getattr(healthy, time) / getattr(slowed, time)
        assert speed < 0.6 and getattr(slowed, rate) / getattr(healthy, rate) == approx((15 + speed) / 16)
    assert ["slowest group" in result.answer.headline for result in (healthy, slowed)] == [False, True]


def test_groups_that_one_fault_slows_differently_keep_their_own_speeds():
    def rate(gpus, *degraded):
        cluster = load_cluster("h100", 4, degrade=dict.fromkeys(degraded, 0.05))
        return jobs_of(cluster, chat(gpus, tp=16, tokens=1))[0].figures["tokens_per_s"]

    fault = "rack[0-2]/gpu[0-3]/nic0"  # eight NICs of the first group, and four of the second
    assert rate("0-31", fault) == approx(rate("0-15", fault) + rate("16-31", fault))


def test_a_neighbour_on_some_uplinks_slows_only_the_group_below_them():
    # Without PXN, the neighbour has a connection on the uplinks for each pair of its ranks.
    settings = FAT_TREE | {"scale_out.oversubscription": 8, "library.pxn_from_ranks": 0}
    cluster = load_cluster("h100", 8, ideal=True, settings=settings)
    service = chat("0-7,16-23,32-39,48-55", MIXTRAL, tp=2, ep=8, batch=256, context=512, tokens=2)
    healthy, slowed = (
        jobs_of(cluster, service, *others)[0].figures for others in ([], [sender("8-15,24-31", "500 GB")])
    )
    speed = healthy["time_per_token_s"] / slowed["time_per_token_s"]
    assert speed < 0.8 and slowed["tokens_per_s"] / healthy["tokens_per_s"] == approx((1 + speed) / 2)


@pytest.mark.parametrize("is_timed", [False, True])
def test_under_a_load_thin_uplinks_slow_only_the_requests_of_their_group(is_timed):
    fault, load = "plane0/leaf0/link*", {"tp": 8, "ep": 4, "concurrency": 64, "requests": 400, **SHORT}
    healthy = jobs_of(load_cluster("h100", 16, settings=FAT_TREE), chat(128, MIXTRAL, **load))[0].figures
    cluster = load_cluster("h100", 16, settings=FAT_TREE, degrade={} if is_timed else {fault: 0.01})
    faults = [{"degrade": f"{fault}=0.01", "at": "1 us"}] if is_timed else []
    slowed = jobs_of(cluster, chat(128, MIXTRAL, **load), faults=faults)[0].figures
    assert slowed["time_per_token_median_s"] == approx(healthy["time_per_token_median_s"], rel=0.1)
    assert slowed["time_per_token_p99_s"] > 2 * healthy["time_per_token_p99_s"]


@pytest.mark.parametrize("rack", [0, 3])  # a sender, and a receiver
def test_slow_nics_delay_only_the_caches_that_cross_them(rack):
    # A cache is 80 layers x 8 heads x 256 values x 2 bytes x 4,096 tokens, over 8 NICs of 50 GB/s or a tenth.
    def first_tokens_s(**faults):
        cluster = load_cluster("h100", 4, ideal=True, **faults)
        result = serve(
            cluster, LLAMA, tp=8, prefill_racks=2, arrival_rate=1, output_tokens=2, all_plots=False
        )
        return result.first_token_percentiles_s

    healthy, slowed = first_tokens_s(), first_tokens_s(degrade={f"rack{rack}/gpu*/nic0": 0.1})
    cache_s = 80 * 8 * 256 * 2 * 4096 / 400e9
    assert slowed[1] == approx(healthy[1]) and slowed[80] - healthy[80] == approx(9 * cache_s, rel=0.01)


@pytest.mark.slow
def test_a_search_beside_a_fault_serves_the_layout_that_is_best_alone():
    cluster, limits = load_cluster("h100"), {"max_time_per_token": "30 ms", **SHORT}
    fault = {"degrade": "rack0/gpu*=0.2", "at": "500 ms"}
    healthy, slowed = (
        jobs_of(cluster, chat(8, **limits), faults=faults)[0].figures for faults in ([], [fault])
    )
    assert (
        slowed["tp"] == healthy["tp"] and healthy["time_per_token_s"] <= 0.03 < slowed["time_per_token_p99_s"]
    )


LARGE_SEARCHES = [
    ("helios", 8, {"tp": 8, "context": 32768, "max_time_per_token": "8 ms"}),
    ("h100", 72, {"context": 8192, "output_tokens": 128, "max_time_per_token": "20 ms"}),
]


@pytest.mark.parametrize(("system", "racks", "options"), LARGE_SEARCHES)
@pytest.mark.slow
def test_searching_a_part_of_a_large_cluster_moves_no_time_by_much(system, racks, options, monkeypatch):
    cluster = load_cluster(system, racks)
    monkeypatch.setattr(THRESHOLDS, "serving_search_gpus", 288)
    [copies] = jobs_of(cluster, chat(576, **options))
    monkeypatch.setattr(THRESHOLDS, "serving_search_gpus", 576)
    [whole] = jobs_of(cluster, chat(576, **options))
    assert ["replicated" in job.approximations for job in (copies, whole)] == [True, False]
    # The whole search may end at another layout, so only what it maximizes can be compared.
    assert copies.figures["tokens_per_s"] == approx(whole.figures["tokens_per_s"], rel=0.03)
    layout = {key: copies.figures[key] for key in ("tp", "prefill_gpus", "prefill_tp")}
    same = {
        **options,
        **layout,
        "max_time_per_token": None,
        "concurrency": round(copies.figures["concurrency"]),
    }
    [grown] = jobs_of(cluster, chat(576, **same))
    assert [copies.figures[key] for key in TIMES] == approx([grown.figures[key] for key in TIMES], rel=0.03)


@pytest.fixture
def small_parts(monkeypatch):
    """Search only four servers, so that a small cluster serves as copies."""
    monkeypatch.setattr(THRESHOLDS, "serving_search_gpus", 32)


LONG_PROMPTS = {"context": 8192, "output_tokens": 32, "max_time_per_token": "20 ms"}


@pytest.mark.slow
def test_the_rack_that_makes_a_search_use_copies_moves_no_time(small_parts):
    clusters = [load_cluster("h100", count) for count in (4, 5)]
    [whole], [copies] = (jobs_of(cluster, chat(cluster.gpus, **LONG_PROMPTS)) for cluster in clusters)
    assert ["replicated" in job.approximations for job in (whole, copies)] == [False, True]
    for key in TIMES:
        assert copies.figures[key] == approx(whole.figures[key] * (5 / 4 if key == "tokens_per_s" else 1))


@pytest.mark.parametrize("servers", [5, 7])  # Neither makes whole copies.
@pytest.mark.slow
def test_a_slight_fault_moves_the_figures_of_copies_only_slightly(servers, small_parts):
    cluster, service = load_cluster("h100", servers), chat(8 * servers, **LONG_PROMPTS)
    [alone] = jobs_of(cluster, service)
    [timed] = jobs_of(cluster, service, faults=[{"degrade": "rack0/gpu0=0.9999", "at": "1 us"}])
    [lasting] = jobs_of(cluster.damaged(degrade={"rack0/gpu0": 0.9999}), service)
    for slowed in (timed, lasting):
        assert slowed.figures != alone.figures and "replicated" in slowed.approximations
        assert [slowed.figures[key] for key in TIMES] == approx(
            [alone.figures[key] for key in TIMES], rel=0.03
        )


@pytest.mark.slow
def test_copies_on_a_damaged_cluster_keep_to_their_limits(small_parts):
    healthy, damaged = (
        jobs_of(load_cluster("h100", 6, degrade=slow), chat(48, **SHORT, max_time_per_token="15 ms"))[
            0
        ].figures
        for slow in ({}, {"rack5/gpu*": 0.5})
    )
    assert damaged["time_per_token_s"] <= 0.015 and damaged["tokens_per_s"] < 0.95 * healthy["tokens_per_s"]


@pytest.mark.slow
def test_an_unrelated_job_or_fault_changes_nothing_in_copies(small_parts):
    cluster, service = load_cluster("h100", 6), chat("0-39", **LONG_PROMPTS)
    [alone] = jobs_of(cluster, service)
    assert "replicated" in alone.approximations
    for others, faults in (
        ([sender("40-47", "20 GB", 1), Job("late", ranks="0-7", start="1 h", workload=Serving(LLAMA))], []),
        ([], [{"degrade": "rack5/gpu1=0.5", "at": "1 s"}, {"degrade": "rack0/gpu1=0.5", "at": "1 h"}]),
    ):
        beside = jobs_of(cluster, service, *others, faults=faults)[0]
        assert (beside.time_s, beside.slowdown) == approx((alone.time_s, 1), rel=1e-9)
        assert numbers_of(beside) == approx(numbers_of(alone), rel=1e-9)
        assert (beside.approximations, beside.bottleneck) == (alone.approximations, alone.bottleneck)


@pytest.mark.slow
def test_copies_feel_what_happens_outside_the_part_that_was_searched(small_parts):
    cluster, service = load_cluster("h100", 8), chat("0-63", **LONG_PROMPTS)
    [alone] = jobs_of(cluster, service)
    [slowed] = jobs_of(cluster, service, faults=[{"degrade": "rack7/gpu*=0.5", "at": "1 s"}])
    assert slowed.figures["time_per_token_p99_s"] > 1.5 * alone.figures["time_per_token_p99_s"]
    brief = Job("brief", ranks="56-63", start="5 s", workload=Serving(LLAMA, tp=8, **LONE))
    beside = jobs_of(cluster, service, brief)[0]
    assert "standing-load" in beside.approximations and beside.slowdown == approx(1, abs=0.02)


@pytest.mark.parametrize(
    ("options", "nic_speed", "limit"),
    [
        # Seven servers multiply long prompts, though a request spends most of its time in decoding.
        ({"prefill_racks": 7, "context": 16384, "output_tokens": 512, "concurrency": 48}, 1, "compute"),
        # A step of one short prompt waits for the host, but a busy replica takes many prompts in a step.
        ({"prefill_racks": 4, "context": 64, "output_tokens": 2, "concurrency": 2000}, 1, "compute"),
        # At 50 MB/s a NIC, a cache of 168 MB a GPU takes 3.4 s, which is ten times its prefill.
        ({"prefill_racks": 4, "context": 4096, "output_tokens": 8, "concurrency": 16}, 0.001, "network"),
    ],
)
def test_a_service_is_limited_by_what_keeps_its_gpus_busy(options, nic_speed, limit):
    cluster = load_cluster("h100", 8, degrade={"rack*/gpu*/nic0": nic_speed} if nic_speed < 1 else {})
    [job] = jobs_of(cluster, chat(64, tp=8, request_cost="0 s", **options))
    assert job.limited_by == limit


def test_a_stopped_service_has_no_known_bottleneck_and_lists_its_approximations():
    jobs = chat("0-7", tp=8, arrival_rate=10, **SHORT), sender("8-15", "1 GB")
    result = simulate(load_cluster("h100", 2), jobs, [{"fail": "rack0/gpu3", "at": "1 s"}], all_plots=False)
    stopped = result.jobs[0]
    assert stopped.stopped and (stopped.limited_by, stopped.bottleneck) == ("unknown", "unknown")
    assert stopped.approximations == ["interpolated-steps"]


def test_a_service_has_a_timeline_and_its_latencies_are_in_the_finding():
    job = {"name": "chat", "ranks": 8, "serve": {"model": LLAMA, "tp": 8, "arrival_rate": 10, **SHORT}}
    result = run({"job": [job], "cluster": {"topology": "h100"}})
    steps, links = result.answer.charts["timeline"].panels
    assert steps.marks[0].texts == ["serve requests"] and max(links.marks[0].y) > 0
    tail = format_time(result.jobs[0].figures["time_per_token_p99_s"])
    assert "99th percentile" in result.answer.finding[-1] and tail in result.answer.finding[-1]


@pytest.mark.parametrize("setting", [{"repeat": 2}, {"late": {"0": "1 ms"}}])
def test_a_service_is_neither_repeated_nor_late(setting):
    with pytest.raises(InputError, match="has no `repeat` or `late`"):
        jobs_of(load_cluster(), Job(ranks=1, workload=Serving(LLAMA, **LONE), **setting))


def test_a_study_ranks_a_service_by_the_time_of_a_request():
    job = {"serve": {"model": LLAMA, "tp": 8, "arrival_rate": 5, "requests": 50, **SHORT}}
    rows = sweep({"job": [job], "vary": {"topology": ["h100", "b200"]}}, workers=1).rows
    assert [row["time_s"] for row in rows] == [row["end_to_end_s"] for row in rows]
    assert not any("busbw_bytes_per_s" in row for row in rows)  # A service has figures, and no steps.
    for row, end in product(rows, ("low", "high")):  # An answer has 63 tokens after its first.
        expected_s = row[f"time_to_first_token_{end}_s"] + 63 * row[f"time_per_token_{end}_s"]
        assert row[f"time_{end}_s"] == approx(expected_s)
        assert row["time_low_s"] < row["time_s"] < row["time_high_s"]


@pytest.mark.slow
def test_failures_slow_a_service_by_the_time_of_a_request():
    # Requests come too seldom to meet, so the run is as long with a switch down. Their transfers are not.
    load = {"tp": 4, "arrival_rate": 0.01, "requests": 6, "warm_up": False, "output_tokens": 2}
    cluster, job = (
        {"ideal": True, "rack.gpus": 4, "scale_up.switches": 4},
        {"serve": {"model": LLAMA, **load}},
    )
    table = {"trials": 1, "part": [{"name": "rack0/switch*", "down": "1%"}]}
    result = resilience({"cluster": cluster, "job": [job], "resilience": table}, workers=1)
    healthy, damaged = (
        run({"job": [job]}, cluster=cluster | down).jobs[0] for down in ({}, {"fail": "rack0/switch0"})
    )
    slowdown = damaged.figures["end_to_end_s"] / healthy.figures["end_to_end_s"]
    assert damaged.time_s == approx(healthy.time_s, rel=1e-3) and slowdown > 1.01
    assert result.rows[0]["time_s"] == approx(healthy.figures["end_to_end_s"])
    assert result.singles[0]["slowdown"] == approx(slowdown)
