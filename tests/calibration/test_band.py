"""The error band, and what calibration carries over."""

import json
from pathlib import Path

import numpy as np
import pytest
from pytest import approx

import rackfabric
from calibration.made_logs import SIZES, simulated_s, write_log
from rackfabric import load_cluster
from rackfabric.calibration.held_out import HeldOutSweep, weighted_scores, write_band
from rackfabric.calibration.sweeps import MeasuredSweep, Setup
from rackfabric.calibration.table import read_sweeps


def width(cluster, collective="all-reduce", size="1 GiB"):
    [result] = rackfabric.bench(cluster, collective, size)
    assert result.bound_s <= result.time_low_s < result.time_s < result.time_high_s
    return result.time_high_s / result.time_low_s


@pytest.mark.parametrize("collective", ["all-reduce", "all-to-all"])
def test_the_band_is_narrow_in_one_measured_domain_and_wider_elsewhere(collective):
    alone = width(load_cluster("h100"), collective)
    assert alone <= 1.4
    assert width(load_cluster("h100", 32), collective) > alone
    assert width(load_cluster("helios"), collective) > alone


def test_the_slow_end_never_falls_as_large_sizes_grow():
    results = rackfabric.bench(load_cluster("helios", 4), "all-reduce", "64MiB:16GiB")
    assert (np.diff([result.time_high_s for result in results]) > 0).all()


def test_an_ideal_time_has_no_band_and_a_delay_adds_none():
    [ideal] = rackfabric.bench(load_cluster(ideal=True), "all-reduce", "1 GB")
    assert ideal.time_low_s == ideal.time_s == ideal.time_high_s
    cluster, job = load_cluster("h100"), rackfabric.Job("mine")
    job.compute("1 s")
    job.collective("all-reduce", "1 GB")
    [alone], [ran] = rackfabric.bench(cluster, "all-reduce", "1 GB"), rackfabric.simulate(cluster, job).jobs
    assert (ran.time_low_s, ran.time_high_s) == approx((1 + alone.time_low_s, 1 + alone.time_high_s))


def test_publishers_weigh_the_same_however_many_sweeps_they_have():
    sweep = next(
        s
        for s in read_sweeps()
        if s.setup.domains == 1 and s.size_bytes.min() < 2**20 < 2**26 < s.size_bytes.max()
    )
    errors = [("a", 0.1), ("b", 0.2), *[("c", 0.9)] * 10]
    [large, *_] = weighted_scores(
        [HeldOutSweep(sweep, name, sweep.time_s * (1 + error)) for name, error in errors]
    )
    assert (large.publishers, large.median_error, large.median_bias) == approx((3, 0.2, 0.2))


def test_calibrating_narrows_the_band(tmp_path):
    times_s = simulated_s("h100", "all-reduce", 1, 8, {"scale_up.efficiency": 0.7})
    log = write_log(tmp_path / "a.log", "all-reduce", 8, 1, times_s, SIZES)
    rackfabric.calibrate(log, "h100", output=tmp_path / "mine.toml")
    # One set-up that is fitted exactly counts as much as the usual band, so the variance halves.
    assert width(load_cluster(tmp_path / "mine.toml")) == approx(width(load_cluster("h100")) ** 0.71)
    assert width(load_cluster(tmp_path / "mine.toml", 4)) == approx(width(load_cluster("h100", 4)))


@pytest.mark.parametrize(("racks", "most"), [(1, 1.25), (4, 1.6), (32, 2.2)])
def test_the_band_of_large_sends_is_narrow_enough_to_decide_on(racks, most):
    assert width(load_cluster("h100", racks), "all-to-all") <= most


def test_helios_names_the_assumed_figure_that_widens_its_band_most(cli):
    # The efficiency may be 0.6 in place of 0.89, which no other range comes near at this size.
    [helios], [h100] = (
        rackfabric.bench(load_cluster(name), "all-reduce", "8 GB") for name in ("helios", "h100")
    )
    assert (helios.band_widened_by, h100.band_widened_by) == ("scale_up.efficiency", None)
    assert "scale-up efficiency widens" in " ".join(cli("bench", "all-reduce", "--size", "8GB").out.split())


def test_no_one_publisher_and_no_other_transport_widens_infinibands_band(tmp_path):
    def band(*errors):
        held_out = []
        for number, (transport, ratio) in enumerate(errors):
            setup = Setup("h100", 4, 32, "all-to-all", transport=transport)
            sweep = MeasuredSweep("", setup, np.array([2.0**30]), np.array([ratio]))
            held_out.append(HeldOutSweep(sweep, str(number), np.ones(1)))
        write_band(held_out, folder := tmp_path / str(len(list(tmp_path.iterdir()))))
        ends = json.loads((folder / "band.json").read_text())
        return [
            ends[f"{transport}, a few domains, sends, large"] for transport in ("infiniband", "slingshot")
        ]

    usual = [("infiniband", 1.1)] * 5
    [expected, _] = band(*usual)
    assert expected[0] < 1 / 1.1 and 1.1 < expected[1] < 1.2
    assert band(*usual[1:], ("infiniband", 7.5))[0] == expected
    infiniband, slingshot = band(*usual, ("slingshot", 2.0), ("slingshot", 2.0))
    assert infiniband == expected and slingshot[1] > 1.5


@pytest.mark.slow
def test_alps_calibrated_on_16_ranks_predicts_up_to_2048(tmp_path):
    sweeps = [sweep for sweep in read_sweeps() if sweep.setup.system == "gh200" and sweep.setup.ranks >= 16]
    log = write_log(
        tmp_path / "a.log", "all-reduce", 16, 4, sweeps[0].time_s, sweeps[0].size_bytes.astype(int)
    )
    rackfabric.calibrate(log, "gh200", output=tmp_path / "mine.toml")
    errors = [large_error(tmp_path / "mine.toml", sweep) for sweep in sweeps[1:]]
    assert len(errors) == 7 and np.mean(errors) <= 0.15


def large_error(topology, sweep):
    large, cluster = sweep.size_bytes >= 2**26, load_cluster(topology, sweep.setup.domains)
    results = rackfabric.bench(cluster, sweep.setup.collective, sweep.size_bytes[large].tolist())
    return np.abs([r.time_s for r in results] / sweep.time_s[large] - 1).mean()


def test_a_healthy_rccl_log_does_not_fall_short_of_tuned_software(tmp_path):
    times_s = simulated_s("helios", "all-gather", 2, 144, {"library.software": "today"})
    log = write_log(tmp_path / "a.log", "all-gather", 144, 36, times_s, gpu="MI455X")
    assert rackfabric.compare(log).passed
    assert max(abs(point.error) for point in rackfabric.compare(log).points) < 1e-3


@pytest.mark.slow
def test_polaris_calibrated_on_its_smallest_runs_predicts_its_largest(tmp_path):
    sweeps = [sweep for sweep in read_sweeps() if sweep.setup.system == "polaris"]
    logs = [
        write_log(tmp_path / f"{s.name}.log", s.setup.collective, 8, 2, s.time_s, s.size_bytes.astype(int))
        for s in sweeps
        if s.setup.ranks == 8
    ]
    # Start from the network of other machines, so that nothing is known of the large runs.
    usual = load_cluster("a100").topology.figures
    fitted = [
        key for key, figure in load_cluster("polaris").topology.figures.items() if figure.status == "fitted"
    ]
    lines = [f"{key} = {usual[key].value!r}" for key in fitted]
    Path(tmp_path / "new.toml").write_text("\n".join(['extends = "polaris"', *lines]))
    rackfabric.calibrate(logs, tmp_path / "new.toml", output=tmp_path / "mine.toml")
    errors = [large_error(tmp_path / "mine.toml", sweep) for sweep in sweeps if sweep.setup.ranks >= 1000]
    assert len(errors) == 11 and np.median(errors) <= 0.15
