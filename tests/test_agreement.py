"""One question, put in two ways, gets one answer. The clusters and the work are seeded and random."""

import numpy as np
import pytest
from pytest import approx

from rackfabric import Job, bench, load_cluster, simulate
from random_clusters import pick

TIMES = ("time_s", "time_low_s", "time_high_s")
SEEDS = pytest.mark.parametrize("seed", range(6))


def small_cluster(rng, **settings):
    topology = pick(rng, "helios", "gb200-nvl72", "h100", "mi300x", "polaris", "l40s")
    settings = {"rack.gpus": 4, "library.software": pick(rng, "today", "tuned")} | settings
    return load_cluster(topology, pick(rng, 2, 3), settings=settings)


def ran(cluster, kind, *given, faults=(), job=None, **options):
    """Return the result of a job that has one step."""
    job = Job(**job or {})
    getattr(job, kind)(*given, **options)
    return simulate(cluster, job, faults, all_plots=False).jobs[0]


def times(result):
    return np.array([getattr(result, key) for key in TIMES])


@SEEDS
def test_a_fault_that_holds_from_the_start_gives_the_bound_of_a_damaged_cluster(seed):
    rng = np.random.default_rng(seed)
    cluster, slow = small_cluster(rng), {"rack1/gpu*/nic*": 0.25}
    work = pick(rng, "all-reduce", "all-to-all", "broadcast"), "8 GB"
    [healthy], [damaged] = (bench(on, *work, all_plots=False) for on in (cluster, cluster.damaged([], slow)))
    job = ran(cluster, "collective", *work, faults=[{"degrade": slow}])
    assert job.steps[0].bound_s == approx(damaged.bound_s) and damaged.bound_s > healthy.bound_s
    assert times(job) == approx(times(damaged)) and job.time_low_s >= damaged.bound_s * (1 - 1e-9)


@SEEDS
def test_experts_traffic_is_the_same_as_a_bench_and_as_a_pattern(seed):
    rng = np.random.default_rng(seed)
    cluster, name = small_cluster(rng), pick(rng, "moe-dispatch", "moe-combine")
    shape = {"tokens": 8192, "hidden": 4096, "top_k": 4, "experts": 48, "bytes_per_value": 1}
    shape["dispatcher"] = pick(rng, "per-gpu", "per-expert", "per-domain", "all-to-all")
    [alone] = bench(cluster, name, all_plots=False, **shape)
    job = ran(cluster, "pattern", name, **shape)
    assert times(job) == approx(times(alone))
    assert job.steps[0].bound_s == approx(alone.bound_s) and job.time_low_s >= alone.bound_s * (1 - 1e-9)


@SEEDS
def test_a_wait_moves_the_band_and_does_not_widen_it(seed):
    rng = np.random.default_rng(seed)
    cluster, work = small_cluster(rng), (pick(rng, "all-reduce", "all-gather"), "1 GB")
    plain = ran(cluster, "collective", *work, algorithm="ring")
    step = plain.steps[0]
    at_s = step.launch_s + step.latency_s + step.transfer_s / 2
    cut = {"fail": "scale-out-links", "repair": "3 s"}
    for waits, wait_s in (
        ({"late": {1: "3 s"}}, 3),
        ({"job": {"late": {1: "3 s"}}}, 3),
        ({"faults": [cut]}, 3),
        ({"faults": [cut | {"at": f"{at_s} s", "reroute_delay": "0 s"}]}, 3 - at_s),
        ({"faults": [cut | {"at": f"{at_s} s", "reroute_delay": "5 s"}]}, 3 - at_s),
    ):
        job = ran(cluster, "collective", *work, algorithm="ring", **waits)
        assert times(job) - wait_s == approx(times(plain))
        assert job.time_split_s["latency"] - wait_s == approx(plain.time_split_s["latency"])
        assert job.gain_if_doubled_s["network"] == approx(plain.gain_if_doubled_s["network"])


@pytest.mark.parametrize("placement", ["packed", "aligned", "scattered", "random"])
@pytest.mark.parametrize("fault", [{"fail": ["rack0/gpu1"]}, {"degrade": {"rack0/gpu1": 0.5}}])
def test_a_job_is_placed_around_the_faults_that_hold_at_its_start(placement, fault):
    cluster, work = load_cluster("h100", 2), ("collective", "all-reduce", "1 GB")
    job = {"ranks": 8, "placement": placement}
    expected = approx(times(ran(cluster.damaged(**fault), *work, job=job)))
    assert times(ran(cluster, *work, job=job, faults=[fault])) == expected
    assert times(ran(cluster, *work, job=job | {"start": "2 s"}, faults=[fault | {"at": "1 s"}])) == expected


def test_a_job_that_needs_a_gpu_that_has_died_is_stopped_and_the_others_go_on():
    jobs = [Job(ranks=4), Job(ranks=4, start="2 s")]
    for job in jobs:
        job.compute("3 s")
    first, second = simulate(load_cluster("h100"), jobs, [{"fail": "rack0/gpu7", "at": "1 s"}]).jobs
    assert first.time_s == 3 and "server0/gpu7 is dead" in second.stopped


@pytest.mark.parametrize("seed", range(16))
def test_a_collective_takes_as_long_as_its_matrix(seed):
    rng = np.random.default_rng(seed)
    # Only a collective copies a rank's own piece, or is moved to other GPUs' rails.
    cluster = small_cluster(rng, **{"library.own_piece_cost": 0, "library.pxn_from_ranks": 0})
    ranks = pick(rng, 4, cluster.gpus, cluster.gpus)
    name, size_bytes = ("all-to-all", "gather", "scatter", "send-recv")[seed % 4], 2 ** rng.uniform(12, 32)
    to_root = np.outer(np.ones(ranks), np.eye(ranks)[0]) / ranks
    shares = {
        "all-to-all": np.full((ranks, ranks), 1 / ranks),
        "gather": to_root,
        "scatter": to_root.T,
        "send-recv": np.roll(np.eye(ranks), 1, axis=1),
    }[name]
    size_bytes, job = ranks * int(size_bytes), {"ranks": ranks}
    expected = approx(ran(cluster, "collective", name, size_bytes, algorithm="direct", job=job).time_s)
    assert ran(cluster, "traffic", shares * size_bytes, job=job).time_s == expected
    assert (
        ran(cluster, "collective", name, size_bytes, algorithm=lambda _: [shares], job=job).time_s == expected
    )
    if name == "gather":
        assert ran(cluster, "pattern", "incast", size=size_bytes // ranks, job=job).time_s == expected


def test_an_ideal_cluster_keeps_the_librarys_routes():
    # With PXN, half of the 8 GB leave by all 8 NICs of 50 GB/s. Before that, 14/16 cross NVLink at 450 GB/s.
    ideal, real = (bench(load_cluster("h100", 2, ideal=on), "scatter", "8 GB")[0] for on in (True, False))
    assert ideal.time_s == approx(max(4 / 400, 7 / 450)) and ideal.time_s < real.time_s


def test_a_fault_that_a_transfer_does_not_cross_leaves_its_time_alone():
    # Relays would move these few bytes sooner, but are not worth their latency, before the fault or after.
    cluster = load_cluster("helios", 3, software="tuned", settings={"rack.gpus": 12})
    work, job = ("scatter", "100 kB"), {"ranks": "0-23"}
    fault = {"degrade": "rack2/gpu0/nic0=0.5", "at": "1 us", "reroute_delay": "0 s"}
    healthy = ran(cluster, "collective", *work, job=job)
    assert ran(cluster, "collective", *work, job=job, faults=[fault]).time_s == approx(healthy.time_s)
