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
