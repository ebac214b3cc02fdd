import numpy as np
from pytest import approx

from rackfabric import describe, load_cluster
from rackfabric.questions.details.pairs import pair_map


def test_one_helios_rack():
    found = describe(load_cluster("helios"))
    assert (found.gpus, found.scale_up_switches, found.cables["scale-up"]) == (72, 12, 2592)
    assert (found.scale_up_bytes_per_s, found.scale_out_bytes_per_s) == approx((129.6e12, 21.6e12))
    assert found.hbm_bytes == approx(31.104e12)
    assert found.bisection_bytes_per_s == approx(36 * 1.8e12)


def test_oversubscription_divides_the_bisection():
    settings = {"scale_out.design": "fat-tree", "scale_out.oversubscription": "4:1"}
    assert describe(load_cluster(racks=4, settings=settings)).bisection_bytes_per_s == approx(2 * 21.6e12 / 4)


def test_latency_adds_up_over_nics_cables_and_switches():
    settings = {
        "nic_latency": "1 us",
        "switch_latency": "0.5 us",
        "nic_cable": "20 m",
        "spine_cable": "40 m",
        "cable_latency_per_metre": "5 ns",
    }
    found = describe(load_cluster(racks=2, settings={"scale_out": settings}))
    assert found.scale_out_latency_s == approx(2 * 1e-6 + 3 * 0.5e-6 + 120 * 5e-9)


def test_the_pair_map_shows_each_network_and_leaves_cut_pairs_empty():
    cluster = load_cluster(racks=2, fail=["rack1/gpu1/nic*"], settings={"routing.relay": "never"})
    _, rate = pair_map(cluster, np.array([0, 1, 72, 73]))
    assert rate[0] == approx([np.nan, 1.8e12, 300e9, np.nan], nan_ok=True)
