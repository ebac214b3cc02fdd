"""Balanced relaying and adaptive paths: by hand, against a linear program, and by the laws that they keep."""

from contextlib import suppress

import numpy as np
import pytest
from pytest import approx

import rackfabric
from rackfabric import InputError, Job, NoAnswerError, bench, load_cluster, simulate
from rackfabric.collectives.names import COLLECTIVES
from rackfabric.engine.planning.planner import Planner
from rackfabric.engine.simulation import run_alone
from rackfabric.routing.balance import best
from rackfabric.routing.router import Router
from random_clusters import DESIGNS, helios, pick, random_settings, with_random_faults
from routing.least_time import least_time_s

NICS, RELAY = "scale_out.nics_per_gpu", "routing.relay"
TUNED = {"software": "tuned"}
ADAPTIVE = {"routing.scale_out": "adaptive"}


def all_to_all_s(racks=16, algorithm="auto", **options):
    return bench(load_cluster(helios(), racks, **options), "all-to-all", "1 GB", algorithm=algorithm)[
        0
    ].time_s


def run_traffic(cluster, sent_bytes, ranks=None, **options):
    job = Job("job", ranks)
    job.traffic(sent_bytes)
    return simulate(cluster, [job], **options)


def one_flow(ranks, source, target, size_bytes):
    sent_bytes = np.zeros((ranks, ranks))
    sent_bytes[source, target] = size_bytes
    return sent_bytes


def test_dead_nics_of_one_gpu_cost_only_their_share_and_more_never_cost_less():
    times_s = [all_to_all_s(fail=[f"rack0/gpu5/nic{n}" for n in range(dead)]) for dead in range(4)]
    assert times_s == sorted(times_s) and times_s[-1] < 1.03 * times_s[0]


@pytest.mark.parametrize(("racks", "algorithm"), [(2, "direct"), (16, "hierarchical"), (130, "direct")])
def test_a_rack_shares_the_nics_that_it_has_left(racks, algorithm):
    time_s = all_to_all_s(racks, algorithm, fail=["rack1/gpu5/nic1"], ideal=True)
    assert time_s == approx(72 * 1e9 * (racks - 1) / racks / (215 * 100e9), rel=0.004)


def test_a_slow_nic_is_no_worse_than_a_dead_one():
    slow_s = all_to_all_s(settings={NICS: 1}, degrade={"rack0/gpu5/nic0": 0.01})
    assert slow_s <= all_to_all_s(settings={NICS: 1}, fail=["rack0/gpu5/nic0"])


def test_slow_scale_up_is_no_worse_than_dead():
    def time_s(**faults):
        return bench(load_cluster(helios(), ideal=True, **faults), "send-recv", "3 GB", ranks=2)[0].time_s

    assert time_s(degrade={"rack0/gpu0/link*": 0.01}) == approx(3e9 / 300e9)  # over its NICs


def test_killing_the_hot_experts_nics_is_no_gain():
    step = {"pattern": "moe-dispatch", "tokens": 4096, "hidden": 7168, "experts": 288, "top_k": 8, "skew": 1}
    step["dispatcher"] = "per-expert"
    whole, damaged = (
        rackfabric.run({"job": [{"steps": [step]}]}, cluster=TUNED | {"racks": 2, "fail": fail}).jobs[0]
        for fail in ([], ["rack0/gpu27/nic*"])
    )
    assert "rack0/gpu27" in whole.bottleneck
    assert damaged.time_s / whole.time_s == approx((0.89 * 1800 + 0.95 * 300) / (0.89 * 1800), rel=0.01)


@pytest.mark.slow
def test_spines_never_hurt_experts_across_racks():
    train = {"model": "deepseek-v3", "ep": 128, "precision": "fp8", "global_batch": 4608}
    rail_only_s, with_spines_s = (
        rackfabric.run(
            {"job": [{"train": train}]}, cluster=TUNED | {"racks": 16, NICS: 1, "scale_out.design": design}
        )
        .jobs[0]
        .time_s
        for design in ("rail-only", "rail-optimized")
    )
    assert with_spines_s <= 1.001 * rail_only_s  # The way through a spine has more latency.


@pytest.mark.slow
def test_todays_software_says_why_experts_are_faster_without_spines():
    # A group with 8 GPUs in a rack gets all its tokens through their 8 NICs, unless rails force relays.
    train = {"model": "deepseek-v3", "ep": 128, "precision": "fp8", "global_batch": 4608}
    study = {"job": [{"train": train}], "vary": {"scale_out.design": ["rail-only", "rail-optimized"]}}
    rows = rackfabric.sweep(study, cluster={"racks": 16, NICS: 1}, workers=1)
    assert rows[0]["time_s"] < rows[1]["time_s"]
    assert any("rail-only: Rail-only wiring forces" in warning for warning in rows.answer.warnings)


def test_relays_leave_room_for_the_experts_traffic_inside_racks():
    job = Job(
        ranks=1024, placement="packed", workload=rackfabric.Training("deepseek-v3", ep=64, precision="fp8")
    )
    balanced_s, needed_s = (
        simulate(load_cluster(helios(), racks=16, settings={RELAY: relay}), [job]).jobs[0].time_s
        for relay in ("balanced", "needed")
    )
    assert balanced_s < needed_s


@pytest.mark.parametrize("collective", ["all-reduce", "all-gather", "all-to-all"])
@pytest.mark.parametrize("racks", [1, 4])
def test_even_traffic_on_a_healthy_fabric_keeps_its_routes(collective, racks):
    balanced, needed = (
        bench(load_cluster(helios(), racks=racks, settings={RELAY: relay}), collective, "1KiB:1GiB:32")
        for relay in ("balanced", "needed")
    )
    assert [result.time_s for result in balanced] == [result.time_s for result in needed]
    assert not any(result.relayed for result in balanced)


def test_balanced_is_the_default_only_with_a_library_that_has_every_algorithm():
    assert load_cluster("helios", software="tuned").settings.relay == "balanced"
    assert load_cluster("helios").settings.relay == "rails"
    assert load_cluster("h100").settings.relay == "rails"


def test_a_small_transfer_is_not_relayed_where_that_only_adds_latency():
    small, large = bench(load_cluster(helios(), racks=2), "scatter", [1e3, 1e10])
    assert (small.relayed, large.relayed) == (False, True)


@pytest.mark.parametrize(("ranks", "rate"), [("0,72", 300e9), ("0-1,72-73", 600e9), ("0-71,72-143", 2100e9)])
def test_only_the_jobs_own_gpus_relay(ranks, rate):
    count = len(rackfabric.base.units.parse_numbers(ranks, below=144))
    result = run_traffic(
        load_cluster(helios(), racks=2, ideal=True), one_flow(count, 0, count // 2, 1e9), ranks
    )
    assert result.jobs[0].time_s == approx(1e9 / rate, rel=0.006)
    assert not any("outside the job" in note for note in result.answer.warnings)


@pytest.mark.slow
def test_a_gpu_with_no_way_out_borrows_one_nics_rate_and_the_result_says_so():
    results = [
        bench(
            load_cluster(helios(), racks=2, fail=[f"rack0/gpu0/nic{n}" for n in range(dead)], ideal=True),
            "send-recv",
            "3 GB",
            ranks=2,
        )[0]
        for dead in range(4)
    ]
    assert [result.time_s for result in results] == approx([0.01, 0.015, 0.03, 0.03])
    assert [result.borrowed for result in results] == [False, False, False, True]
    result = run_traffic(
        load_cluster(helios(), racks=2, fail=["rack0/gpu0/nic*"]), one_flow(2, 0, 1, 1e9), "0,72"
    )
    assert any("another tenant's hardware" in note for note in result.answer.warnings)


def test_across_rails_that_do_not_meet_a_lone_gpu_borrows_at_its_own_nics_rate():
    cluster = load_cluster(helios(), racks=2, settings={"scale_out.design": "rail-only"}, ideal=True)
    job = Job("job", [0, *range(73, 81)])
    job.collective("scatter", "9 GB")
    assert simulate(cluster, [job]).jobs[0].time_s == approx(8e9 / 300e9)


@pytest.mark.parametrize("sharing", ["fair", "paced"])
def test_a_nic_that_dies_during_a_transfer_is_balanced_around(sharing):
    job = Job()
    job.collective("all-to-all", "6 GB", algorithm="direct")  # 10 ms
    fault = {"fail": "rack0/gpu5/nic1", "at": "4 ms"}
    [result] = simulate(load_cluster(helios(), racks=2, ideal=True), [job], [fault], sharing=sharing).jobs
    assert result.time_s == approx(0.004 + 0.006 * 216 / 215, rel=0.002)


def test_equal_stripes_stay_blind_to_a_slow_nic():
    options = {"settings": {"routing.scale_out": "even"}, "degrade": {"rack0/gpu5/nic0": 0.5}, "ideal": True}
    assert all_to_all_s(2, "direct", **options) == approx(2 * 0.5e9 / 300e9)


@pytest.mark.parametrize("relay", ["balanced", "needed"])
def test_adaptive_paths_take_detours_on_a_dragonfly(relay):
    # Four groups of one switch, with one cable between two. Two detours triple what one pair can send.
    settings = {
        "rack.gpus": 3,
        NICS: 1,
        "scale_out.design": "dragonfly",
        "scale_out.switch_ports": 12,
        RELAY: relay,
    }
    sent_bytes = np.zeros((12, 12))
    sent_bytes[[0, 1, 2], [3, 4, 5]] = 1e9
    minimal_s, adaptive_s = (
        run_traffic(
            load_cluster(helios(), racks=4, settings=settings | {"scale_out.pods": 4} | more, ideal=True),
            sent_bytes,
        )
        .jobs[0]
        .time_s
        for more in ({}, ADAPTIVE)
    )
    assert (minimal_s, adaptive_s) == approx((3e9 / 100e9, 1e9 / 100e9), rel=0.01)


def small_cluster(rng, design, **options):
    """Return a cluster whose scale-up is, as on real hardware, faster between two GPUs than their NICs."""
    while True:
        settings = random_settings(rng, design) | ADAPTIVE | {"gpu.hbm_rate": "1000 TB/s"}
        settings["scale_up.link_rate"] = f"{settings[NICS] * 800 * pick(rng, 1.5, 2, 4)} Gb/s"
        with suppress(InputError):
            cluster = load_cluster(helios(), settings=settings, **options)
            if not cluster.vpods and 4 <= cluster.gpus <= 24:
                return cluster, settings


def random_traffic(rng, ranks):
    sent_bytes, kind = np.zeros((ranks, ranks)), pick(rng, "even", "permutation", "incast", "hot", "sparse")
    if kind in ("even", "hot"):
        sent_bytes[:] = 1
    if kind in ("incast", "hot"):
        sent_bytes[:, rng.integers(ranks)] = 8
    if kind == "permutation":
        order = rng.permutation(ranks)
        sent_bytes[order, np.roll(order, 1)] = 1
    if kind == "sparse":
        sent_bytes = rng.random((ranks, ranks)) ** 4 * (rng.random((ranks, ranks)) < 0.4) + np.eye(ranks, k=1)
    return 1e9 * sent_bytes * (1 - np.eye(ranks))


def oracle_case(seed):
    """Return a damaged cluster, some of its working GPUs, traffic among them, and its least time."""
    rng = np.random.default_rng(seed)
    while True:
        cluster = with_random_faults(small_cluster(rng, DESIGNS[seed % 4], ideal=True)[0], rng)
        gpus = np.flatnonzero(cluster.compute_health.whole())
        gpus = np.sort(rng.permutation(gpus)[: pick(rng, len(gpus), len(gpus), len(gpus) * 2 // 3)])
        if len(gpus) > 1 and not len(Router(cluster).domain.rows):
            sent_bytes = random_traffic(rng, len(gpus))
            if least_s := least_time_s(cluster, sent_bytes, gpus):
                return cluster, gpus, sent_bytes, least_s


@pytest.mark.parametrize("seed", range(48))
def test_balanced_and_adaptive_routes_are_within_two_percent_of_a_linear_program(seed):
    cluster, gpus, sent_bytes, least_s = oracle_case(seed)
    time_s = run_traffic(cluster, sent_bytes, gpus, sharing="paced").jobs[0].time_s
    assert time_s <= 1.02 * least_s
    # The program keeps a rack's traffic on scale-up. The router may send it over NICs where that is damaged.
    if not (cluster.wiring.link_tier[cluster.link_health.rows] == 0).any():
        assert time_s >= least_s * (1 - 1e-6)


@pytest.mark.parametrize("seed", range(16))
def test_the_ways_that_serve_large_clusters_never_beat_the_program_and_come_near_it(seed, monkeypatch):
    monkeypatch.setattr(best._Balancer, "_rounds_between_gpus", 0)
    rng = np.random.default_rng(seed)
    settings = small_cluster(rng, DESIGNS[seed % 4])[1] | {
        "scale_up.design": "switched",
        "scale_up.link_rate": "4 TB/s",
    }
    cluster = load_cluster(
        helios(), settings=settings, fail=["rack0/gpu0/nic0"][: settings[NICS] - 1], ideal=True
    )
    sent_bytes = random_traffic(rng, cluster.gpus)
    ratio = run_traffic(cluster, sent_bytes, sharing="paced").jobs[0].time_s / least_time_s(
        cluster, sent_bytes
    )
    assert 1 - 1e-6 <= ratio <= 1.05


def timed(cluster, work):
    """Return the step of a collective or an incast on every GPU, or None if the fabric is cut."""
    job = Job()
    if work == "incast":
        job.pattern("incast", size="1 GB")
    else:
        job.collective(work, "1 GB")
    with suppress(NoAnswerError):
        [step] = simulate(cluster, [job]).jobs[0].steps
        assert (step.bound_s or 0) <= step.time_s * (1 + 1e-9)
        return step
    return None


def busiest_link(cluster, work):
    job = Job()
    job.pattern("incast", size="1 GB") if work == "incast" else job.collective(work, "1 GB")
    timeline = run_alone(Planner(cluster), job)
    carried = rackfabric.engine.usage.link_bytes(cluster, timeline.sent)
    return cluster.wiring.link_name(int(rackfabric.engine.usage.utilization(cluster, carried, 1.0).argmax()))


WORKS = (*COLLECTIVES[:-1], "incast")


@pytest.mark.parametrize("work", WORKS)
@pytest.mark.parametrize("design", DESIGNS)
def test_a_further_fault_is_never_a_gain(design, work):
    rng = np.random.default_rng([DESIGNS.index(design), WORKS.index(work)])
    cluster = small_cluster(rng, design, ideal=bool(rng.integers(2)))[0]
    step = timed(cluster, work)
    for _ in range(2):
        busiest, other = (
            busiest_link(cluster, work),
            cluster.wiring.link_name(rng.integers(len(cluster.link_health))),
        )
        slowed = cluster.damaged(degrade={busiest: pick(rng, 0.5, 0.01)})
        for damaged in (cluster.damaged([other]), cluster.damaged([busiest]), slowed):
            later = timed(damaged, work)
            assert later is None or later.time_s >= 0.98 * step.time_s
        cluster, step = slowed, later


@pytest.mark.parametrize("work", WORKS)
@pytest.mark.parametrize("racks", [3, 6])
def test_more_nics_more_spines_and_less_oversubscription_are_never_slower(racks, work):
    base = {"rack.gpus": 4, "scale_out.switch_ports": 8, **ADAPTIVE}
    design, ratio = "scale_out.design", "scale_out.oversubscription"
    for better_and_better in (
        [{NICS: nics, design: "fat-tree", ratio: "3:1"} for nics in (1, 2, 3)],
        [{NICS: 1, design: "fat-tree", ratio: thin} for thin in ("7:1", "3:1", "1:1")],
        [{NICS: 1, design: "rail-only"}, {NICS: 1, design: "rail-optimized"}],
        [{NICS: nics, design: "dragonfly"} for nics in (1, 2)],
    ):
        clusters = (load_cluster(helios(), racks, settings=base | more) for more in better_and_better)
        times_s = np.array([timed(cluster, work).time_s for cluster in clusters])
        assert (times_s[1:] <= 1.02 * times_s[:-1]).all(), better_and_better


@pytest.mark.parametrize(("racks", "policy"), [(64, "spray"), (2, "ecmp"), (2, "even")])
def test_relayed_traffic_is_spread_even_where_scale_up_is_full(racks, policy):
    # Each GPU sends 1.8 GB over scale-up, in 1 ms, and relays about 1/72 more.
    cluster = load_cluster(helios(), racks, ideal=True, settings={"routing.scale_out": policy})
    assert rackfabric.bench(cluster, "send-recv", "1.8 GB")[0].time_s == pytest.approx(1e-3, rel=0.05)
