"""The charts and tables of `validate`, `compare`, `calibrate` and `acceptance`.

Two ideal GPUs exchange data at 1,800 GB/s on Helios, and at 450 GB/s on H100.
"""

import pickle

import numpy as np
import pytest
from pytest import approx

import rackfabric
from calibration.made_logs import write_log
from rackfabric.base.units import format_time

MEASUREMENTS = """sweep_id,system,domains,ranks,collective,bytes,time_us
a,helios,1,2,send-recv,180000000,125
a,helios,1,2,send-recv,1800000000,2000
b,h100,1,2,send-recv,4500000,2
b,h100,1,2,send-recv,450000000,800
"""


def marks_of(panel):
    return {mark.name: mark for mark in panel.marks}


def curve_panels(result):
    return [panel for name in ("logs", "times") for panel in result.answer.chart(name).panels]


def xy(mark):
    return np.array([mark.x, mark.y])


def columns(result, title, *headings):
    """Return some columns of the table whose title starts with `title`."""
    [table] = [table for table in result.answer.tables if table.title.startswith(title)]
    return [[row[table.columns.index(heading)] for heading in headings] for row in table.rows]


@pytest.fixture
def validation(tmp_path):
    (tmp_path / "measured.csv").write_text(MEASUREMENTS)
    return rackfabric.validate(tmp_path / "measured.csv", ideal=True)


def test_validate_shows_each_prediction_against_its_measurement(validation):
    # The predictions are 100, 1,000, 10 and 1,000 us, so the errors are -20%, -50%, +400% and +25%.
    chart = validation.answer.chart("accuracy")
    [panel] = chart.panels
    assert chart.title == "The median error is 30.0% for large, 400.0% for medium sizes"
    assert (panel.x.unit, panel.y.label) == ("bytes", "predicted / measured")
    assert xy(marks_of(panel)["helios"]) == approx(np.array([[180e6, 1.8e9], [0.8, 0.5]]))
    assert xy(marks_of(panel)["h100"]) == approx(np.array([[4.5e6, 450e6], [5, 1.25]]))


def test_validate_tabulates_the_errors(validation):
    # At large sizes the sweeps' mean errors are 35% and 25%. Nine tenths of the way between them is 34%.
    headings = ("system", "sweeps", "large: median", "large: p90", "medium: median", "small: median")
    assert columns(validation, "Error by size", *headings) == [
        ["h100", "1", "25.0%", "25.0%", "400.0%", "-"],
        ["helios", "1", "35.0%", "35.0%", "-", "-"],
        ["all", "2", "30.0%", "34.0%", "400.0%", "-"],
    ]
    assert columns(validation, "The worst sweeps", "sweep", "large", "medium", "small") == [
        ["a", "35.0%", "-", "-"],
        ["b", "25.0%", "400.0%", "-"],
    ]


SIZES = [180_000_000, 900_000_000, 1_800_000_000]


@pytest.fixture
def comparison(tmp_path):
    log = write_log(tmp_path / "a.log", "send-recv", 2, 1, [100e-6, 1000e-6, 2000e-6], SIZES, gpu="MI455X")
    return rackfabric.compare(log, "helios", ideal=True)


def test_compare_shows_a_log_beside_the_prediction_and_marks_the_slow_sizes(comparison):
    assert comparison.answer.chart().title.endswith("reaches 50% of its predicted rate")
    panels = curve_panels(comparison)
    assert [panel.y.label for panel in panels] == ["bus bandwidth (GB/s)", "time"]
    rates, times = map(marks_of, panels)
    assert xy(rates["predicted"]) == approx(np.array([SIZES, [1800] * 3]))
    assert xy(rates["measured"]) == approx(np.array([SIZES[:1], [1800]]))
    assert xy(rates["measured, slow"]) == approx(np.array([SIZES[1:], [900] * 2]))
    assert times["predicted"].y == approx([100e-6, 500e-6, 1000e-6])
    assert times["measured"].y == approx([100e-6])
    assert times["measured, slow"].y == approx([1000e-6, 2000e-6])


def test_compare_tabulates_each_row_and_the_verdict(comparison):
    times, rates = ("measured", "predicted"), ("measured busbw (GB/s)", "predicted (GB/s)")
    assert columns(comparison, "send-recv, 2 ranks", "size", *times, "error", *rates, "")[1:] == [
        ["900 MB", format_time(1e-3), format_time(5e-4), "-50.0%", "900.00", "1800.00", "slow"],
        ["1.8 GB", format_time(2e-3), format_time(1e-3), "-50.0%", "900.00", "1800.00", "slow"],
    ]
    assert columns(comparison, "Verdict", "sizes", "ratio", "verdict") == [["large", "2.00", "SLOW"]]


# Links that give half their rate, where the preset has 89%. The preset's fixed costs are about 33 us.
LARGE_SIZES = 2 ** np.arange(30, 34)
MEASURED_S, BEFORE_S = (33e-6 + LARGE_SIZES / (efficiency * 1.8e12) for efficiency in (0.5, 0.89))


@pytest.fixture(scope="module")
def calibration(tmp_path_factory):
    path = tmp_path_factory.mktemp("logs") / "a.log"
    return rackfabric.calibrate(write_log(path, "send-recv", 2, 1, MEASURED_S, LARGE_SIZES, gpu="MI455X"))


def test_calibrate_shows_the_prediction_before_and_after_the_fit(calibration):
    rates, times = map(marks_of, curve_panels(calibration))
    assert list(rates) == ["before", "after", "error band", "measured"]
    for name, times_s in (("before", BEFORE_S), ("after", MEASURED_S)):
        assert rates[name].y == approx(LARGE_SIZES / times_s / 1e9, rel=0.01)
        assert times[name].y == approx(times_s, rel=0.01)
    # The slow end of the band is the longest time, and so the lowest bandwidth.
    assert (times["error band"].low < MEASURED_S).all() and (times["error band"].high > MEASURED_S).all()
    assert rates["error band"].low == approx(LARGE_SIZES / times["error band"].high / 1e9)

    errors = {
        stage: float(text[:-1]) / 100 for stage, text in columns(calibration, "Error", "", "large: median")
    }
    assert errors == approx({"before": np.mean(1 - BEFORE_S / MEASURED_S), "after": 0}, abs=0.005)
    moved = {key: cells for key, *cells in columns(calibration, "Figures", "setting", "before", "after")}
    assert list(map(float, moved["scale_up.efficiency"])) == approx([0.89, 0.5], abs=0.005)


@pytest.fixture
def sheet():
    return rackfabric.acceptance("h100", 2)


def test_acceptance_shows_each_test_in_gigabytes_a_second(sheet):
    [panel] = sheet.answer.chart("acceptance").panels
    assert panel.y.categories == [test.name for test in sheet.tests]
    marks = marks_of(panel)
    assert marks["expected"].x == approx([test.expected_busbw_bytes_per_s / 1e9 for test in sheet.tests])
    assert marks["least"].lengths == approx([test.least_busbw_bytes_per_s / 1e9 for test in sheet.tests])


@pytest.fixture
def training_runs(tmp_path):
    """Two runs that took twice and a quarter of the time that `train` gives."""
    cluster = rackfabric.load_cluster("h100", 2, settings={"gpu.fused_attention": True})
    time_s = rackfabric.train(cluster, "mixtral-8x7b", ep=8, seq_len=1024, global_batch=16).step_time_s
    rows = [
        f"{name},h100,16,mixtral-8x7b,1024,16,8,{time_s * share!r}" for name, share in (("a", 2), ("b", 0.25))
    ]
    header = "run_id,system,gpus,model,seq_len,global_batch,ep,step_time_s"
    (tmp_path / "runs.csv").write_text("\n".join([header, *rows]))
    return rackfabric.validate(tmp_path / "runs.csv")


def test_validate_shows_the_ratio_for_each_run_of_a_model(training_runs):
    [panel] = training_runs.answer.chart("accuracy").panels
    assert (panel.x.label, panel.y.label) == ("measured step time", "predicted / measured")
    points = marks_of(panel)["h100"]
    assert (points.y, points.captions) == (approx([0.5, 4]), ["a", "b"])
    assert list(panel.y.ticks.values()) == ["0.5", "1", "2", "4"]
    assert "median error is 175.0% in step time (with experts)" in training_runs.answer.finding[0]
    assert columns(training_runs, "The worst", "run", "error") == [["b", "+300%"], ["a", "-50%"]]


@pytest.mark.parametrize("name", ["validation", "comparison", "calibration", "sheet", "training_runs"])
def test_a_pickled_result_keeps_its_numbers_and_plots(name, request):
    result = request.getfixturevalue(name)
    copy = pickle.loads(pickle.dumps(result))
    assert copy == result and copy.answer.json() == result.answer.json()
    assert copy.plot().axes
