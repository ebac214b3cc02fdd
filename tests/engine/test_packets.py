"""Ultra Ethernet's packet effects, against hand arithmetic and against htsim."""

from math import log, sqrt
from pathlib import Path

import numpy as np
import pytest
from pytest import approx

from rackfabric import InputError, Job, bench, calibrate, load_cluster, simulate, validate

PACKETS = Path(__file__).parents[2] / "benchmarks" / "measured" / "packets"
RATE, PACKET_S, ROUND_TRIP_S = 100e9, 41.5e-9, 4e-6  # of 64 hosts on 8 leaves, with 500 ns a link
UEC = {"scale_out.transport": "uec"}
NEXT_LEAF = [(host, (host + 8) % 64) for host in range(64)]
INCAST = [(host, 0) for host in range(8, 16)]


def time_s(pairs, size_bytes, settings=UEC, **options):
    cluster = load_cluster(PACKETS / "topo" / "h64_o1_800g_500ns.topo", settings=settings, **options)
    flows, job = np.zeros((64, 64)), Job()
    flows[tuple(zip(*pairs, strict=True))] = size_bytes
    job.traffic(flows)
    return simulate(cluster, [job]).jobs[0].time_s


def test_each_switch_stores_one_packet():
    assert time_s([(0, 1)], 1e6) == approx(1e-6 + PACKET_S + 1e6 / RATE)
    assert time_s([(0, 8)], 1e6) == approx(2e-6 + 3 * PACKET_S + 1e6 / RATE)
    assert time_s([(0, 8)], 100) == approx(2e-6 + 4 * 100 / RATE)


@pytest.mark.parametrize(("racks", "has_cores", "switches"), [(8, False, 5), (32, True, 7)])
def test_a_packet_between_halls_is_stored_in_every_tier_of_both(racks, has_cores, switches):
    small = {"rack.gpus": 4, "scale_out.switch_ports": 8, "scale_out.nics_per_gpu": 1, "halls.count": 2}
    small |= {"scale_out.design": "fat-tree", "routing.scale_out": "adaptive", "routing.relay": "needed"}
    job, times_s = Job(ranks=[0, 4 * racks - 1]), []
    job.traffic([[0, 1e4], [0, 0]])
    for has_effects in (False, True):
        cluster = load_cluster(racks=racks, settings=small | {"scale_out.packet_effects": has_effects})
        times_s.append(simulate(cluster, job).jobs[0].time_s)
    assert bool(cluster.wiring.role("core")) == has_cores
    assert times_s[1] - times_s[0] == approx(switches * PACKET_S)


def test_the_unluckiest_sprayed_link_ends_last():
    packets = 1000  # on each of 128 links, and a packet takes one of 8 uplinks
    most = packets + sqrt(2 * log(128) * packets * 7 / 8)
    assert time_s(NEXT_LEAF, packets * 4150) == approx(2e-6 + (most + 3) * PACKET_S)
    adaptive = time_s(NEXT_LEAF, packets * 4150, UEC | {"routing.scale_out": "adaptive"})
    assert adaptive == approx(2e-6 + (packets + 3) * PACKET_S)


@pytest.mark.parametrize(
    ("busy_s", "lost_s"), [(4e-6, 0), (40e-6, 0.14 * (40e-6 - 2 * ROUND_TRIP_S)), (1e-3, 2.25 * ROUND_TRIP_S)]
)
def test_an_incast_that_overflows_its_queue_loses_time(busy_s, lost_s):
    assert time_s(INCAST, busy_s * RATE / 8) == approx(2e-6 + 3 * PACKET_S + busy_s + lost_s)


def test_a_slow_link_gets_an_even_share_of_a_short_transfer():
    # Each uplink gets 1 us of bytes, which takes 4 us at a quarter of the rate.
    assert time_s(NEXT_LEAF, 1e5, degrade={"leaf*->spine0": 0.25}) == approx(2e-6 + 3 * PACKET_S + 4e-6)


def test_times_have_no_cliffs():
    healthy, dead = time_s(NEXT_LEAF, 1e6), time_s(NEXT_LEAF, 1e6, fail=["leaf0->spine0"])
    assert time_s(NEXT_LEAF, 1e6, degrade={"leaf0->spine0": 1 - 1e-6}) == approx(healthy, rel=1e-4)
    assert time_s(NEXT_LEAF, 1e6, degrade={"leaf0->spine0": 1e-6}) == approx(dead, rel=1e-4)
    cluster = load_cluster("helios", 4, settings={"scale_out.oversubscription": "4:1"})
    sizes = np.geomspace(1e3, 1e9, 70).round()
    results = bench(cluster, "all-to-all", sizes=sizes.tolist(), algorithm="direct")
    growth = np.diff(np.log([result.time_s for result in results])) / np.diff(np.log(sizes))
    assert growth.min() >= 0 and growth.max() < 1.2


def test_they_are_left_out_where_they_do_not_belong():
    fluid_s = 2e-6 + 8e6 / RATE
    assert time_s(INCAST, 1e6, ideal=True) == approx(8e6 / RATE)
    assert time_s(INCAST, 1e6, {}) == approx(fluid_s)
    assert time_s(INCAST, 1e6, UEC | {"scale_out.packet_effects": False}) == approx(fluid_s)
    fitted = UEC | {"scale_out.efficiency": {"value": 0.5, "status": "fitted"}}
    assert time_s(INCAST, 1e6, fitted) == approx(2e-6 + 16e6 / RATE)
    assert time_s(INCAST, 1e6, fitted | {"scale_out.packet_effects": True}) > 11e-6 + 16e6 / RATE


@pytest.mark.slow
def test_a_calibration_keeps_the_effects_that_it_was_fitted_with(tmp_path):

    times_us = {2**n: 100 + 2**n / 2e5 for n in range(28, 32)}
    rows = "".join(
        f"{size} {size // 4} float sum -1 {us:.1f} {size / us / 1e3:.2f} {size / us / 1e3:.2f} 0\n"
        for size, us in times_us.items()
    )
    (tmp_path / "a.log").write_text("# size count type redop root time algbw busbw #wrong\n" + rows)
    calibrate(
        tmp_path / "a.log", "helios", collective="send-recv", ranks=2, nodes=2, output=tmp_path / "fit.toml"
    )
    assert load_cluster(tmp_path / "fit.toml").settings.scale_out.packet_effects is True


def table(tmp_path, lines):
    path = tmp_path / "runs.csv"
    path.write_text("\n".join(lines).replace("topo/", f"{PACKETS}/topo/").replace("cm/", f"{PACKETS}/cm/"))
    return path


@pytest.mark.slow
def test_the_runs_of_htsim_are_predicted():
    validation = validate(PACKETS / "runs.csv")
    assert len(validation.points) == 120 and validation.points[0].measured == approx(2.628e-6)
    assert validation.scores[0].median_error < 0.035 and validation.scores[0].p90_error < 0.12


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("a,topo/h32_o1_800g_500ns.topo,cm/ring_h32_16M.cm,magic,1", "line 2.*routing"),
        ("a,topo/h32_o1_800g_500ns.topo,cm/ring_h32_16M.cm,reps,0", "line 2.*above zero"),
        ("a,topo/h32_o1_800g_500ns.topo,cm/none.cm,reps,1", "line 2.*none.cm"),
        ("a,topo/h32_o1_800g_500ns.topo,cm/ring_h64_1M.cm,reps,1", "no rank 32"),
    ],
)
def test_a_bad_run_is_named(tmp_path, row, message):
    with pytest.raises(InputError, match=message):
        validate(table(tmp_path, ["case,topo,cm,routing,last_byte_us", row]))
