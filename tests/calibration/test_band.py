"""The error band, the acceptance sheet that rests on it, and what calibration carries over."""

from pathlib import Path

import numpy as np
import pytest
from pytest import approx

import rackfabric
from calibration.made_logs import SIZES, simulated_s, write_log
from rackfabric import load_cluster
from rackfabric.calibration.held_out import HeldOutSweep, weighted_scores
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
    assert width(load_cluster(tmp_path / "mine.toml")) == approx(width(load_cluster("h100")) ** 0.5)


@pytest.mark.parametrize(("name", "racks"), [("h100", 4), ("helios", 2)])
def test_compare_judges_by_the_figures_of_the_acceptance_sheet(tmp_path, name, racks):
    for test in rackfabric.acceptance(name, racks).tests:
        assert f"-np {test.ranks} " in test.command
        factor = (test.ranks - 1) / test.ranks * (2 if test.collective == "all-reduce" else 1)
        for share, passed in ((1.01, True), (0.99, False)):
            time_s = test.size_bytes * factor / (share * test.least_busbw_bytes_per_s)
            log = write_log(
                tmp_path / "a.log", test.collective, test.ranks, test.hosts, [time_s], [test.size_bytes]
            )
            assert rackfabric.compare(log, name).passed is passed, test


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
    errors = []
    for sweep in (s for s in sweeps if s.setup.ranks >= 1000):
        large = sweep.size_bytes >= 2**26
        cluster = load_cluster(tmp_path / "mine.toml", sweep.setup.domains)
        results = rackfabric.bench(cluster, sweep.setup.collective, sweep.size_bytes[large].tolist())
        errors.append(np.abs([r.time_s for r in results] / sweep.time_s[large] - 1).mean())
    assert len(errors) == 11 and np.median(errors) <= 0.15
