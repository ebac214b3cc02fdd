"""Servers whose GPUs meet over PCIe: by hand, against the public graph, and against owners' tests."""

import numpy as np
import pytest
from pytest import approx

from rackfabric import InputError, Job, NoAnswerError, bench, describe, load_cluster, simulate
from random_clusters import helios

PCIE = {"scale_up.design": "pcie"}


def server(racks=1, settings=None, **options):
    """8 GPUs of 60 GB/s under two switches, each with 40 GB/s to the host. Each GPU has a NIC of 10 GB/s."""
    shape = PCIE | {"rack.gpus": 8, "scale_up.switches": 2, "routing.relay": "needed"}
    rates = {"scale_up.link_rate": "60 GB/s", "scale_up.host_rate": "40 GB/s"}
    nics = {"scale_out.nics_per_gpu": 1, "scale_out.nic_rate": "10 GB/s"}
    return load_cluster(
        helios(), racks, settings=shape | rates | nics | (settings or {}), ideal=True, **options
    )


def sending(cluster, *pairs, size_bytes=120e9):
    sent_bytes = np.zeros((cluster.gpus, cluster.gpus))
    sent_bytes[tuple(zip(*pairs, strict=True))] = size_bytes
    job = Job("job")
    job.traffic(sent_bytes)
    return simulate(cluster, [job]).jobs[0]


@pytest.mark.parametrize("policy", ["topology-aware", "even", "hashed"])
def test_neighbours_have_their_own_links_and_the_others_share_the_hosts(policy):
    cluster = server(1, {"routing.scale_up": policy})
    assert sending(cluster, (0, 1), (2, 3)).time_s == approx(2)
    assert sending(cluster, (0, 1), (0, 2)).time_s == approx(4)
    assert sending(cluster, (0, 4), (4, 0)).time_s == approx(3)
    assert sending(cluster, (0, 4), (1, 5)).time_s == approx(6)


def test_sixteen_pairs_of_an_exchange_leave_each_switch():
    result = bench(server(), "all-to-all", "8 GB", algorithm="direct")[0]
    assert result.time_s == approx(16 / 40)
    assert "rack0/switch" in result.bottleneck


def test_busy_switches_of_many_servers_are_named():
    pairs = [(8 * rack, 8 * rack + 4) for rack in range(3)]
    assert "switch" in sending(server(6, {"scale_up.host_rate": "5 GB/s"}), *pairs, (24, 25)).bottleneck
    assert "switch" in bench(server(6, {"scale_up.host_rate": "1 GB/s"}), "all-to-all", "8 GB")[0].bottleneck


@pytest.mark.parametrize("part", ["rack0/host0", "rack0/switch1/link0"])
def test_switches_cut_off_from_the_host_meet_over_the_nics(part):
    assert sending(server(fail=[part]), (0, 1)).time_s == approx(2)
    assert sending(server(fail=[part]), (0, 4)).time_s == approx(12)
    with pytest.raises(NoAnswerError):
        sending(server(fail=[part, "plane*"]), (0, 4))


def test_the_host_is_described_and_drawn_but_is_no_switch():
    found = describe(server(3))
    assert (found.scale_up_switches, found.scale_out_switches, found.cables["scale-up"]) == (6, 1, 30)
    assert found.scale_up_bytes_per_s == 24 * 60e9
    assert "each switch 40 GB/s to the host" in found.answer.chart("cluster").panels[0].title


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"scale_up.switches": 3}, "switches is 3, which does not divide the 8 GPUs"),
        ({"scale_up.switches": 1}, "host_rate has no meaning with one PCIe switch"),
        ({"scale_up.links_per_switch": 2}, "links_per_switch has no meaning"),
        ({"scale_up.in_switch_reduction": True}, "cannot reduce"),
        ({"scale_up.design": "switched"}, "host_rate has no meaning"),
    ],
)
def test_a_setting_that_cannot_take_effect_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        server(1, settings)


def test_eight_rtx_pro_6000_move_what_their_owners_report():
    """The figures are those of hardware/pcie-bandwidth.md in github.com/voipmonitor/rtx6kpro."""
    cluster = load_cluster("rtx-pro-6000")
    near, far = (16 / sending(cluster, (0, peer), size_bytes=16e9).time_s for peer in (1, 7))
    all_reduce, all_pairs = (bench(cluster, name, "16 GiB")[0] for name in ("all-reduce", "all-to-all"))
    assert 53 <= round(near) <= 56
    assert 39 <= round(far) <= 51
    assert 38e9 <= all_reduce.busbw_bytes_per_s <= 41e9
    assert 164e9 <= 8 * all_pairs.busbw_bytes_per_s <= 192e9
