import numpy as np
import pytest
from pytest import approx

from rackfabric import InputError, bench, load_cluster
from rackfabric.collectives.catalog import BUILDERS
from rackfabric.collectives.names import COLLECTIVES
from rackfabric.engine.planning.planner import Planner
from rackfabric.jobs.tasks import Collective

SIZES = [1e3, 1e6, 1e8, 1e10]
CLUSTERS = {
    "one rack": lambda: load_cluster("helios", software="tuned", settings={"rack.gpus": 12}),
    "damaged": lambda: load_cluster(
        "helios", 3, software="tuned", settings={"rack.gpus": 8}, fail=["rack1/gpu2/nic*", "rack0/switch3"]
    ),
    "rail-only": lambda: load_cluster(
        "h100", 3, settings={"scale_out.design": "rail-only", "library.algorithms": "all"}
    ),
    "mesh": lambda: load_cluster("mi355x", 2, ideal=True),
}


@pytest.mark.parametrize("collective", COLLECTIVES)
@pytest.mark.parametrize("name", CLUSTERS)
def test_auto_is_the_fastest_algorithm_and_none_beats_the_bound(name, collective):
    cluster = CLUSTERS[name]()
    algorithms = [a for a in BUILDERS[collective] if a != "in-switch" or name == "rail-only"]
    each = {algorithm: bench(cluster, collective, SIZES, algorithm=algorithm) for algorithm in algorithms}
    for k, chosen in enumerate(bench(cluster, collective, SIZES)):
        assert chosen.time_s == approx(min(results[k].time_s for results in each.values()))
        assert chosen.time_s == approx(each[chosen.algorithm][k].time_s)
    for result in (result for results in each.values() for result in results):
        assert result.bound_s <= result.transfer_s * (1 + 1e-9)
        assert result.time_s == approx(result.launch_s + result.latency_s + result.transfer_s)


@pytest.mark.parametrize(
    ("collective", "racks", "bound_s"),
    [
        ("all-reduce", 16, 2 * 1151 / 1152 * 7.2e9 / 2.1e12),  # every link of every GPU full
        ("all-to-all", 16, 15 / 16 * 7.2e9 / 300e9),
        ("all-gather", 1, 71 / 72 * 7.2e9 / 1.8e12),
        ("broadcast", 1, 7.2e9 / 1.8e12),
        ("gather", 1, 71 / 72 * 7.2e9 / 1.8e12),
    ],
)
def test_the_bandwidth_bound(collective, racks, bound_s):
    assert bench(load_cluster(racks=racks), collective, 7.2e9)[0].bound_s == approx(bound_s)


def test_two_gpus_of_a_mesh_are_bound_by_their_one_link():
    assert bench(load_cluster("mi300x"), "all-reduce", 64e9, ranks=2)[0].bound_s == approx(1.0)


def test_slow_hbm_becomes_the_bottleneck():
    # Each GPU reads 1 GB to send it and writes the 1 GB that it gets.
    [result] = bench(load_cluster(settings={"gpu.hbm_rate": "1 TB/s"}, ideal=True), "send-recv", 1e9)
    assert (result.time_s, result.bottleneck.split(":")[0]) == (approx(2e-3), "hbm")


def test_one_dead_nic_among_140_racks_is_named():
    cluster = load_cluster(racks=140, software="tuned", fail=["rack77/gpu5/nic1"], ideal=True)
    [result] = bench(cluster, "all-to-all", 1.4e9, algorithm="direct")
    assert result.time_s == approx(139 / 140 * 1.4e9 * 72 / (215 * 100e9), rel=0.005)  # the rack's other NICs
    assert "rack77" in result.bottleneck
    cluster = load_cluster(
        racks=140, fail=["rack77/gpu5/nic1"], settings={"routing.relay": "needed"}, ideal=True
    )
    [result] = bench(cluster, "all-to-all", 1.4e9, algorithm="direct")
    assert result.time_s == approx(139 / 140 * 1.4e9 / 200e9)
    assert result.bottleneck.startswith("nic: rack77/gpu5")


@pytest.mark.parametrize("racks", [16, 140])
@pytest.mark.parametrize("algorithm", ["auto", "direct"])
def test_too_large_a_fair_run_is_refused_with_its_size_and_the_way_out(racks, algorithm):
    flows = racks * 72 * (racks * 72 - 1)
    with pytest.raises(InputError, match=rf"{flows:,} flows and about [\d,.]+ GB.*--sharing paced"):
        bench(load_cluster(racks=racks), "all-to-all", 1e9, sharing="fair", algorithm=algorithm)


def test_auto_sharing_goes_by_size():
    sharings = [
        bench(load_cluster(racks=n), "all-to-all", 1e9, algorithm="direct")[0].sharing for n in (2, 3)
    ]
    assert sharings == ["fair", "paced"]


@pytest.mark.parametrize("tolerance", [-0.1, 1, np.nan])
def test_a_bad_tolerance_is_refused(tolerance):
    with pytest.raises(InputError, match="tolerance"):
        bench(load_cluster(), "all-to-all", 1e9, tolerance=tolerance)


@pytest.mark.parametrize(
    ("chosen", "lockstep", "sharing"),
    [("auto", True, "paced"), ("auto", False, "fair"), ("fair", True, "fair"), ("paced", False, "paced")],
)
def test_work_in_lockstep_is_paced_unless_the_user_chose_otherwise(chosen, lockstep, sharing):
    gpus = np.arange(4)
    work = Collective("all-to-all", gpus[None, :], 1e9, "direct", lockstep=lockstep)
    assert Planner(load_cluster(), chosen).plan(work, gpus).sharing == sharing


def test_a_model_keeps_a_ring_where_a_direct_collective_would_gain_under_two_per_cent():
    # Beside a pipeline's sends, the direct form's 35 connections a NIC would take nearly all of each link.
    planner, gpus = Planner(load_cluster("mi355x", 36, software="tuned")), np.arange(288)
    alone, in_model = (
        planner.plan(Collective("reduce-scatter", gpus.reshape(36, 8).T, 2.8e9, lockstep=lockstep), gpus)
        for lockstep in (False, True)
    )
    assert in_model.algorithm == "ring" != alone.algorithm
    assert alone.time_s < in_model.time_s < 1.02 * alone.time_s
