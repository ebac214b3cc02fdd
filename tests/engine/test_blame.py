"""What a job's time is owed to, and the names of bottlenecks."""

import numpy as np
import pytest
from pytest import approx

import rackfabric
from rackfabric import Job, Serving, Training, bench, load_cluster, simulate

NEEDED = {"routing.relay": "needed"}


def alone(job, racks=2, **options):
    return simulate(load_cluster(racks=racks, **options), [job]).jobs[0]


def overlapped_job():
    job = Job(ranks="0,1,72")
    first = job.compute("4 ms")
    job.collective("send-recv", "1.8 GB", ranks=[0, 1])  # 1 ms
    across = job.collective("send-recv", "3 GB", ranks=[0, 2])  # 10 ms
    beside = job.compute("8 ms", after=first)
    job.compute("1 ms", after=[across, beside])
    return job


def test_time_is_split_along_the_critical_path_and_a_gain_stops_at_the_next_path():
    result = alone(overlapped_job(), ideal=True, settings=NEEDED)
    assert result.time_split_s == approx({"compute": 0.005, "scale-up": 0.001, "nic": 0.010})
    # Twice the NICs would save 5 ms, but the 8 ms of compute beside them then end last.
    assert result.gain_if_doubled_s == approx(
        {"compute": 0.0025, "scale-up": 0.0005, "nic": 0.003, "network": 0.003}
    )
    assert (result.limited_by, result.bottleneck) == ("network", "nic: the NICs of rack0/gpu0 and rack1/gpu0")


def test_small_transfers_are_limited_by_latency():
    job = Job()
    job.collective("all-reduce", "1 kB", repeat=10)
    result = alone(job)
    assert (result.limited_by, result.bottleneck) == ("latency", "latency")


def test_a_training_step_that_is_nearly_all_compute_is_blamed_on_compute():
    result = alone(Job(workload=Training("llama-3.1-70b", tp=8)), racks=1)
    assert (result.limited_by, result.bottleneck) == ("compute", "compute")


def test_decoding_at_a_small_batch_is_limited_by_hbm():
    work = Serving("llama-3.1-70b", tp=1, batch=1, context=128, tokens=32)
    assert alone(Job(workload=work), racks=1).limited_by == "hbm"


@pytest.mark.parametrize("batch", [144, 7200])  # The second is extrapolated.
@pytest.mark.slow
def test_the_parts_add_up_and_a_gain_is_near_what_a_new_run_gives(batch):
    job = Job(workload=Training("deepseek-v3", ep=8, pp=3, global_batch=batch, precision="fp8"))
    slow, fast = (
        simulate(load_cluster("h100", 18, settings={"scale_up.link_rate": rate}), [job]).jobs[0]
        for rate in ("2 GB/s", "4 GB/s")
    )
    assert sum(slow.time_split_s.values()) == approx(slow.time_s)
    assert slow.gain_if_doubled_s["scale-up"] == approx(slow.time_s - fast.time_s, rel=0.1)


def test_a_neighbour_moves_the_blame_to_the_links_that_they_share():
    settings = {"scale_out.design": "fat-tree", "scale_out.oversubscription": "4:1"}
    jobs = [Job("pair", "0,72"), Job("crowd", "1-71,73-143")]
    jobs[0].collective("send-recv", "1 GB")
    jobs[1].collective("send-recv", "100 GB", group=[[n, n + 71] for n in range(71)])
    pair = simulate(load_cluster(racks=2, settings=settings, ideal=True), jobs).jobs[0]
    assert list(pair.time_split_s) == ["leaf-spine"]
    assert pair.bottleneck == "leaf-spine: every leaf's uplinks"


@pytest.mark.parametrize(
    ("collective", "options", "name"),
    [
        ("all-reduce", {}, "scale-up: every GPU's scale-up links"),
        ("all-to-all", {"racks": 4}, "nic: every GPU's NICs"),
        ("gather", {}, "scale-up: rack0/gpu0's scale-up links"),
        (
            "all-to-all",
            {"racks": 4, "fail": ["rack2/gpu5/nic1"]},
            "nic: rack2's NICs (rack2/gpu5/nic1 is dead)",
        ),
        (
            "all-to-all",
            {"racks": 4, "fail": ["rack2/gpu5/nic1"], "settings": NEEDED},
            "nic: rack2/gpu5's NICs (rack2/gpu5/nic1 is dead)",
        ),
        (
            "all-to-all",
            {"degrade": {"rack0/gpu5/link7": 0.5}, "settings": {"routing.scale_up": "even"}},
            "scale-up: rack0/gpu5/link7",
        ),
        (
            "all-to-all",
            {
                "racks": 4,
                "degrade": {"plane1/leaf3/link*": 0.1},
                "settings": NEEDED | {"scale_out.design": "fat-tree"},
            },
            "leaf-spine: plane1/leaf3's uplinks (36 slow, such as plane1/leaf3/link0)",
        ),
        ("send-recv", {"settings": {"gpu.hbm_rate": "1 TB/s"}}, "hbm: every GPU's HBM"),
    ],
)
def test_a_bottleneck_is_named_as_the_widest_whole_that_is_full(collective, options, name):
    [result] = bench(
        load_cluster(ideal=True, software="tuned", **options), collective, "1 GB", algorithm="direct"
    )
    assert result.bottleneck == name


@pytest.mark.parametrize(("channels", "slowdown"), [(64, (64 + 71) / 64), (1, 72)])
@pytest.mark.parametrize("sharing", ["fair", "paced"])
def test_a_ring_beside_an_all_to_all_weighs_as_its_connections(channels, slowdown, sharing):
    ring, exchange = Job(), Job()
    ring.collective("all-reduce", "1 GB", algorithm="ring")
    exchange.collective("all-to-all", "1000 GB", algorithm="direct")
    cluster = load_cluster(settings={"library.channels": channels}, ideal=True)
    assert simulate(cluster, [ring, exchange], sharing=sharing).jobs[0].slowdown == approx(slowdown)


@pytest.mark.slow
def test_paced_is_near_fair_for_uneven_jobs_side_by_side():
    settings = NEEDED | {"scale_out.design": "fat-tree", "scale_out.oversubscription": "4:1"}
    errors = []
    for seed in range(12):
        rng = np.random.default_rng(seed)
        jobs = [Job(ranks=int(rng.integers(16, 65)), placement="random") for _ in range(2)]
        shape = {"tokens": 10_000, "hidden": 7168, "experts": 256, "top_k": 8}
        jobs[0].pattern("moe-dispatch", **shape, skew=rng.random(), dispatcher="per-expert")
        jobs[1].collective(
            *(("all-reduce", "8 GB"), ("all-to-all", "1 GB"))[seed % 2],
            algorithm=("ring", "direct")[seed % 2],
        )
        cluster = load_cluster(racks=2, settings=settings, ideal=True, seed=seed)
        fair, paced = (simulate(cluster, jobs, sharing=sharing).jobs for sharing in ("fair", "paced"))
        errors += [abs(rough.time_s / exact.time_s - 1) for exact, rough in zip(fair, paced, strict=True)]
    assert np.quantile(errors, 0.9) < 0.05 and max(errors) < 0.15


def test_relays_move_to_the_tier_that_is_doubled():
    # 143 GB reach one GPU over its 1,800 GB/s of scale-up and its 300 of NICs.
    step, cluster = {"pattern": "incast", "size": "1 GB"}, {"racks": 2, "ideal": True, "software": "tuned"}
    [job] = rackfabric.run({"cluster": cluster, "job": [{"steps": [step]}]}).jobs
    assert job.bottleneck.split(":")[0] in job.time_split_s
    for tier, rate in (("scale-up", 3900), ("nic", 2400)):
        assert job.time_s - job.gain_if_doubled_s[tier] == pytest.approx(143 / rate, rel=0.01)
