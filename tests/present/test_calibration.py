"""What `validate`, `compare` and `calibrate` draw and tabulate.

Two ideal GPUs exchange data at 1,800 GB/s on Helios, and at 450 GB/s on H100.
"""

from pathlib import Path

import numpy as np
from pytest import approx

from calibration.made_logs import write_log
from present.reading import line, quantity, texts

MEASUREMENTS = """sweep_id,system,domains,ranks,collective,bytes,time_us
a,helios,1,2,send-recv,180000000,125
a,helios,1,2,send-recv,1800000000,2000
b,h100,1,2,send-recv,4500000,2
b,h100,1,2,send-recv,450000000,800
"""


def test_validate_shows_each_prediction_against_its_measurement(results):
    Path("measured.csv").write_text(MEASUREMENTS)
    found = results("validate measured.csv --ideal")
    # The predictions are 100, 1,000, 10 and 1,000 us, so the errors are -20%, -50%, +400% and +25%.
    times, errors = found.figures["accuracy"].axes
    assert (times.get_xlabel(), times.get_ylabel()) == ("measured time", "predicted time")
    assert line(times, "helios") * 1e6 == approx(np.array([[125, 2000], [100, 1000]]))
    assert line(times, "h100") * 1e6 == approx(np.array([[2, 800], [10, 1000]]))
    assert np.array_equal(*line(times, "exact"))
    assert [axis.get_major_formatter()(1e-3) for axis in (times.xaxis, times.yaxis)] == ["1 ms"] * 2
    drawn = {size: error for points in errors.lines[:2] for size, error in points.get_xydata()}
    assert drawn == approx({180e6: -0.2, 1.8e9: -0.5, 4.5e6: 1.5, 450e6: 0.25})  # cut off at 150%
    assert errors.yaxis.get_major_formatter()(0.5) == "50%"

    # At large sizes the sweeps' mean errors are 35% and 25%. Nine tenths of the way between them is 34%.
    headings = ("system", "sweeps", "large: median", "large: p90", "medium: median", "small: median")
    assert sorted(found.columns("Error by size", *headings)) == [
        ["all", "2", "30.0%", "34.0%", "400.0%", "-"],
        ["h100", "1", "25.0%", "25.0%", "400.0%", "-"],
        ["helios", "1", "35.0%", "35.0%", "-", "-"],
    ]
    assert found.table("The worst sweeps")[1:] == [["a", "35.0%", "-", "-"], ["b", "25.0%", "400.0%", "-"]]


def test_compare_shows_a_log_beside_the_prediction_and_marks_the_slow_sizes(results):
    sizes = [180_000_000, 900_000_000, 1_800_000_000]
    write_log(Path("a.log"), "send-recv", 2, 1, [100e-6, 1000e-6, 2000e-6], sizes, gpu="MI455X")
    found = results("compare a.log -t helios --ideal")
    rates, times = found.figures["logs"].axes
    assert rates.get_ylabel() == "bus bandwidth (GB/s)"
    assert line(rates, "predicted") == approx(np.array([sizes, [1800] * 3]))
    assert line(rates, "measured") == approx(np.array([sizes[:1], [1800]]))
    assert line(rates, "measured, slow") == approx(np.array([sizes[1:], [900] * 2]))
    assert [list(drawn.get_ydata()) for drawn in times.lines] == [
        approx([100e-6, 500e-6, 1000e-6]),
        approx([100e-6]),
        approx([1000e-6, 2000e-6]),
    ]
    headings = (
        "size",
        "measured (us)",
        "predicted (us)",
        "error",
        "measured busbw (GB/s)",
        "predicted (GB/s)",
    )
    assert found.columns("send-recv, 2 ranks", *headings, "")[1:] == [
        ["900 MB", "1000.0", "500.0", "-50.0%", "900.00", "1800.00", "slow"],
        ["1.8 GB", "2000.0", "1000.0", "-50.0%", "900.00", "1800.00", "slow"],
    ]
    assert found.columns("Verdict", "sizes", "measured / predicted time", "verdict") == [
        ["large", "2.00", "FALLS SHORT"]
    ]


def test_calibrate_shows_the_prediction_before_and_after_the_fit(results):
    # Links that give half their rate, where the preset has 89%. The preset's fixed costs are about 33 us.
    sizes = 2 ** np.arange(30, 34)
    measured_s, before_s = 33e-6 + sizes / (0.5 * 1.8e12), 33e-6 + sizes / (0.89 * 1.8e12)
    write_log(Path("a.log"), "send-recv", 2, 1, measured_s, sizes, gpu="MI455X")
    found = results("calibrate a.log -t helios")
    rates, times = found.figures["logs"].axes
    assert texts(rates.get_legend()) == ["before", "after", "error band", "measured"]
    for number, (name, times_s) in enumerate({"before": before_s, "after": measured_s}.items()):
        assert line(rates, name)[1] == approx(sizes / times_s / 1e9, rel=0.01)
        assert times.lines[number].get_ydata() == approx(times_s, rel=0.01)
    errors = {stage: quantity(error) for stage, error in found.columns("Error by size", "", "large: median")}
    assert errors == approx({"before": np.mean(1 - before_s / measured_s), "after": 0}, abs=0.005)
    moved = {setting: cells for setting, *cells in found.table("Figures that the logs moved")}
    assert list(map(float, moved["scale_up.efficiency"])) == approx([0.89, 0.5], abs=0.005)
