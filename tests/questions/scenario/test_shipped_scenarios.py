"""Each shipped scenario shows what its `finding` says."""

import re

import pytest
from pytest import approx

import rackfabric


def test_only_all_to_all_loses_its_bandwidth_outside_the_rack():
    reduce, exchange, wide_reduce, wide_exchange = (
        results[-1] for results in rackfabric.run("helios-collectives").benches.values()
    )
    assert 3 / 4 < wide_reduce.busbw_bytes_per_s / reduce.busbw_bytes_per_s < 1
    # 15/16 of the bytes cross NICs of 300 GB/s, at 95%. Scale-up is six times as fast.
    assert wide_exchange.busbw_bytes_per_s == approx(300e9 * 0.95 * 16 / 15, rel=0.1)
    assert exchange.busbw_bytes_per_s / wide_exchange.busbw_bytes_per_s == approx(1800 / 300, rel=0.1)
    assert wide_reduce.other_software_time_s < 1.1 * reduce.time_s < wide_reduce.time_s
    assert wide_exchange.other_software_time_s == approx(wide_exchange.time_s, rel=0.1)


def test_what_striping_buys():
    benches = rackfabric.run("topology-aware-dma", all_plots=False).benches
    rates = {label: result.busbw_bytes_per_s for label, [result] in benches.items()}
    assert rates["send-recv, topology-aware"] / rates["send-recv, hashed"] == approx(36, rel=0.03)
    healthy = rates["all-to-all, topology-aware"]
    assert 0.98 < rates["all-to-all, one slow link, topology-aware"] / healthy < 1
    assert rates["all-to-all, one slow link, even"] / healthy == approx(0.5, rel=0.03)


def test_more_connections_win_back_only_part_of_what_ecmp_loses():
    rows = rackfabric.sweep("ecmp-vs-spray", workers=1)
    spray, ecmp = (
        [row["time_s"] for row in rows if row["routing.scale_out"] == p] for p in ("spray", "ecmp")
    )
    # Of thousands of uplinks with one connection each on average, the busiest has five to seven. With 32 on
    # average, it has some four deviations more: 1 + 4 / sqrt(32) times its share.
    assert 5 < ecmp[0] / spray[0] < 7.5 and ecmp == sorted(ecmp, reverse=True)
    assert ecmp[-1] / spray[0] == approx(1 + 4 / 32**0.5, rel=0.15)


def test_a_rack_without_a_switch_tray_runs_at_ten_twelfths():
    steps = rackfabric.run("switch-tray-loss").jobs[0].steps
    assert steps[0].transfer_s / steps[3].transfer_s == approx(10 / 12)
    assert steps[2].delay_s > 2e-3
    assert steps[-1].time_s == approx(steps[0].time_s)


@pytest.mark.slow
def test_one_gpu_sets_the_pace_under_skew():
    even, skewed = rackfabric.run("hot-expert", all_plots=False).jobs
    assert skewed.time_s > 3 * even.time_s
    assert re.fullmatch(r"scale-up: rack1/gpu\d+'s scale-up links", skewed.bottleneck)


def test_training_loses_nearly_all_the_time_that_its_neighbour_runs():
    train, neighbour = rackfabric.run("noisy-neighbour").jobs
    assert train.time_s - train.time_s / train.slowdown == approx(neighbour.time_s, rel=0.1)
    assert neighbour.slowdown < 1.03


def test_the_starters_jobs_do_not_slow_each_other():
    assert [job.slowdown for job in rackfabric.run("starter").jobs] == approx([1, 1], abs=0.001)


def test_on_a_torus_direct_exchange_wins_small_sizes_and_rings_fill_all_four_links():
    benches = rackfabric.run("torus", all_plots=False).benches
    assert benches["all-reduce, direct"][0].time_s == approx(min(own[0].time_s for own in benches.values()))
    rates = {label: results[-1].busbw_bytes_per_s for label, results in benches.items()}
    assert rates["all-reduce, ring"] == approx(4 * 100e9, rel=0.01)
    assert rates["all-reduce, ring"] > 2 * rates["all-reduce, direct"]
