"""Each shipped scenario shows what its `finding` says."""

import re

from pytest import approx

import rackfabric


def busbw(name):
    return {label: results[-1].busbw_bytes_per_s for label, results in rackfabric.run(name).benches.items()}


def test_only_all_to_all_loses_its_bandwidth_outside_the_rack():
    rates = busbw("helios-collectives")
    assert rates["all-reduce, 16 racks"] > 0.9 * rates["all-reduce, 1 rack"]
    assert rates["all-to-all, 16 racks"] == approx(300e9 * 0.95 * 16 / 15, rel=0.1)


def test_what_striping_buys():
    rates = busbw("topology-aware-dma")
    assert rates["send-recv, topology-aware"] / rates["send-recv, hashed"] == approx(36, rel=0.03)
    healthy = rates["all-to-all, topology-aware"]
    assert 0.98 < rates["all-to-all, one slow link, topology-aware"] / healthy < 1
    assert rates["all-to-all, one slow link, even"] / healthy == approx(0.5, rel=0.03)


def test_more_connections_win_back_only_part_of_what_ecmp_loses():
    rows = rackfabric.sweep("ecmp-vs-spray", workers=1)
    spray, ecmp = (
        [row["time_s"] for row in rows if row["routing.scale_out"] == p] for p in ("spray", "ecmp")
    )
    assert ecmp[0] > 3 * spray[0]
    assert ecmp[0] / 2 > ecmp[-1] > 1.2 * spray[0]


def test_a_rack_without_a_switch_tray_runs_at_ten_twelfths():
    steps = rackfabric.run("switch-tray-loss").jobs[0].steps
    assert steps[0].transfer_s / steps[3].transfer_s == approx(10 / 12)
    assert steps[2].delay_s > 2e-3
    assert steps[-1].time_s == approx(steps[0].time_s)


def test_one_gpu_sets_the_pace_under_skew():
    even, skewed = rackfabric.run("hot-expert").jobs
    assert skewed.time_s > 2.5 * even.time_s
    assert re.fullmatch(r"scale-up: rack1/gpu\d+'s scale-up links", skewed.bottleneck)


def test_training_loses_nearly_all_the_time_that_its_neighbour_runs():
    train, neighbour = rackfabric.run("noisy-neighbour").jobs
    assert train.time_s - train.time_s / train.slowdown == approx(neighbour.time_s, rel=0.1)
    assert neighbour.slowdown < 1.03


def test_on_a_torus_rings_fill_all_four_links():
    rates = busbw("torus")
    assert rates["all-reduce, ring"] == approx(4 * 100e9, rel=0.01)
    assert rates["all-reduce, ring"] > 2 * rates["all-reduce, direct"]
