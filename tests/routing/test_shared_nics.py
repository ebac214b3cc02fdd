"""GPUs that share NICs: by hand, and against the checks that know only the public graph."""

import numpy as np
import pytest
from pytest import approx

from rackfabric import InputError, Job, bench, describe, load_cluster, simulate
from rackfabric.routing.balance import best
from random_clusters import DESIGNS, helios
from routing.least_time import least_time_s

SHARING = "scale_out.gpus_per_nic"
NIC = 100e9


def servers(racks=2, settings=None, **options):
    """Servers of 4 GPUs with 1.8 TB/s of scale-up each, and two NICs of 100 GB/s."""
    shape = {"rack.gpus": 4, "scale_out.nics_per_gpu": 1, SHARING: 2, "routing.relay": "needed"}
    return load_cluster(helios(), racks, settings=shape | (settings or {}), ideal=True, **options)


def sending(cluster, pairs, ranks=None):
    """Return the result of a job in which each pair of ranks moves what a NIC carries in a second."""
    sent_bytes = np.zeros((len(ranks) if ranks else cluster.gpus,) * 2)
    sent_bytes[tuple(zip(*pairs, strict=True))] = NIC
    job = Job("job", ranks)
    job.traffic(sent_bytes)
    return simulate(cluster, [job]).jobs[0]


@pytest.mark.parametrize("policy", ["spray", "adaptive", "even", "ecmp"])
@pytest.mark.parametrize("design", DESIGNS)
def test_one_gpu_gets_the_whole_nic_and_two_get_half_each(design, policy):
    cluster = servers(2, {"scale_out.design": design, "routing.scale_out": policy, "routing.relay": "never"})
    assert sending(cluster, [(1, 4)]).time_s == approx(1)
    assert sending(cluster, [(1, 4), (3, 7)]).time_s == approx(1)
    assert sending(cluster, [(0, 4), (1, 5)]).time_s == approx(2)


def test_balancing_spreads_over_the_two_nics_and_not_over_four():
    cluster = servers(2, {"routing.relay": "balanced"})
    assert sending(cluster, [(1, 5)]).time_s == approx(1 / 2, rel=0.01)
    assert sending(cluster, [(0, 2), (1, 3)], ranks=[0, 1, 4, 5]).time_s == approx(2)


@pytest.mark.parametrize("racks", [2, 40, 1100])
def test_an_exchange_and_its_bound_count_a_nic_once(racks):
    result = bench(servers(racks), "all-to-all", "1 GB", algorithm="direct")[0]
    assert result.time_s == approx(4e9 * (racks - 1) / racks / (2 * NIC))
    assert result.bound_s == approx(result.time_s)


@pytest.mark.parametrize("racks", [4, 300])
def test_a_server_with_one_nic_left_sends_everything_through_it(racks):
    cluster = servers(racks, {"routing.relay": "balanced"}, fail=["rack1/gpu3/nic0"])
    result = bench(cluster, "all-to-all", "1 GB", algorithm="direct")[0]
    assert result.time_s == approx(4e9 * (racks - 1) / racks / NIC, rel=0.01)
    assert result.bound_s == approx(4e9 * (racks - 1) / racks / NIC)


def test_a_nic_has_the_name_of_each_of_its_gpus_and_is_one_part():
    cluster = servers(2, {"rack.populated": [4, 3]})
    for name in ("rack0/gpu0/nic0", "rack0/gpu1/nic0", "rack0/gpu[0-1]/nic0"):
        assert cluster.find_parts(name).names() == ["rack0/gpu[0-1]/nic0"]
    assert cluster.find_parts("rack0/gpu1/nic0").gpus_touched.tolist() == [0, 1]
    assert cluster.find_parts("rack1/gpu*/nic*").names() == ["rack1/gpu[0-1]/nic0", "rack1/gpu2/nic0"]
    slowed = sending(servers(degrade={"rack0/gpu1/nic0": 0.5}), [(0, 4)])
    assert slowed.time_s == approx(2)
    assert "rack0/gpu[0-1]/nic0" in slowed.bottleneck


def test_a_nic_outlives_one_of_its_gpus_but_not_both():
    one_dead = servers(2, {"routing.relay": "never"}, fail=["rack0/gpu0"])
    assert sending(one_dead, [(0, 1)], ranks=[1, 4]).time_s == approx(1)
    assert one_dead.graph.degree("rack0/gpu0") == 0
    assert describe(one_dead).scale_out_bytes_per_s == 4 * NIC
    assert describe(servers(fail=["rack0/gpu[0-1]"])).scale_out_bytes_per_s == 3 * NIC


@pytest.mark.parametrize("design", DESIGNS)
def test_the_network_is_that_of_servers_with_one_gpu_for_each_nic(design):
    settings = {"scale_out.design": design, "scale_out.switch_ports": 16}
    shared, own = (describe(servers(40, settings | more)) for more in ({}, {"rack.gpus": 2, SHARING: 1}))
    assert (shared.gpus, shared.cables["nic"], shared.scale_out_bytes_per_s) == (160, 80, 80 * NIC)
    assert shared.scale_out_switches == own.scale_out_switches
    assert shared.materials.items[:-1] == own.materials.items[:-1]
    assert shared.bisection_bytes_per_s == approx(own.bisection_bytes_per_s)


def test_a_count_that_does_not_divide_the_gpus_is_refused():
    with pytest.raises(InputError, match=r"gpus_per_nic is 3, which does not divide the 4 GPUs.*1, 2, 4\."):
        servers(2, {SHARING: 3})


@pytest.mark.parametrize("searches", [True, False])
def test_the_bulk_relaying_of_large_clusters_reaches_the_program(searches, monkeypatch):
    monkeypatch.setattr(best._Balancer, "_rounds_between_gpus", 0)
    if not searches:
        monkeypatch.setattr(best._Balancer, "_search_with_relays", lambda _: None)
    cluster = servers(3, {"routing.relay": "balanced"}, degrade={"rack2/gpu1/nic0": 0.5})
    pairs = [(0, 4), (1, 9), (1, 5), (6, 8), (7, 11), (10, 3)]
    sent_bytes = np.zeros((12, 12))
    sent_bytes[tuple(zip(*pairs, strict=True))] = NIC
    assert least_time_s(cluster, sent_bytes) == approx(3 / 1.5)  # into rack 2
    assert sending(cluster, pairs).time_s == approx(3 / 1.5, rel=0.02)
