"""Figures that compare predictions with measurements."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter, PercentFormatter

from rackfabric.base.units import format_time
from rackfabric.calibration.acceptance import Acceptance
from rackfabric.calibration.compare import ComparedSweep, Comparison
from rackfabric.calibration.validate import Validation
from rackfabric.present.answer import counted
from rackfabric.present.plots import style

_MOST_SYSTEMS, _MOST_SWEEPS = 12, 6


def accuracy(validation: Validation, title: str) -> Figure:
    """Draw predicted against measured time, and the error at each size."""
    figure, (times, errors) = style.new_figure(title, columns=2, size=(11.4, 5.0))
    points = [point for point in validation.points if point.error is not None]
    systems = np.array([point.system for point in points])
    size_bytes, measured_s, predicted_s = np.array(
        [(point.size_bytes, point.measured_s, point.predicted_s) for point in points]
    ).T
    names = list(validation.scores_by_system)
    groups = (
        {name: systems == name for name in names} if len(names) <= _MOST_SYSTEMS else {"all": systems != ""}
    )
    for number, (name, selected) in enumerate(groups.items()):
        look = {
            **style.line_style(number),
            "linestyle": "",
            "markersize": 3,
            "alpha": 0.6,
            "markeredgewidth": 0,
        }
        times.plot(measured_s[selected], predicted_s[selected], label=style.label(name), **look)
        sized = selected & (size_bytes > 0)
        errors.plot(size_bytes[sized], np.minimum(predicted_s[sized] / measured_s[sized] - 1, 1.5), **look)
    both_s = np.append(measured_s, predicted_s[predicted_s > 0])
    limits_s = np.array([both_s.min() / 1.5, both_s.max() * 1.5])
    times.plot(limits_s, limits_s, color=style.GREY, linewidth=0.8, label="exact")
    times.set(xscale="log", xlim=limits_s, ylim=limits_s, xlabel="measured time")
    times.xaxis.set_major_formatter(FuncFormatter(lambda value, _: format_time(value)))
    times.xaxis.set_minor_formatter(NullFormatter())
    style.log_time_axis(times, "predicted time")
    times.legend(markerscale=2, ncols=2, loc="upper left")
    errors.axhline(0, color=style.GREY, linewidth=0.8)
    if size_bytes.any():
        style.size_axis(errors)
    errors.yaxis.set_major_formatter(PercentFormatter(1))
    errors.set_ylabel("predicted / measured - 1 (cut off at 150%)")
    return figure


def acceptance(sheet: Acceptance, title: str) -> Figure:
    """Draw each test's expected bus bandwidth as a bar, and its least as a mark."""
    figure, (axes,) = style.new_figure(title, size=(9, 1.6 + 0.3 * len(sheet.tests)))
    places = np.arange(len(sheet.tests))
    axes.barh(
        places,
        [t.expected_busbw_bytes_per_s / 1e9 for t in sheet.tests],
        color=style.COLOURS[0],
        label="expected",
    )
    axes.plot(
        [t.least_busbw_bytes_per_s / 1e9 for t in sheet.tests],
        places,
        "D",
        color=style.COLOURS[1],
        label="least",
    )
    axes.set_yticks(places, [f"{t.scale}, {t.collective}" for t in sheet.tests])
    axes.set(xlabel="bus bandwidth (GB/s)")
    axes.invert_yaxis()
    figure.legend(loc="outside right center")
    return figure


def logs(predictions: Mapping[str, Comparison], title: str) -> Figure:
    """Draw each sweep's bus bandwidth and time: points for the log, and a line for each prediction."""
    count = len(next(iter(predictions.values())).sweeps)
    shown = min(count, _MOST_SWEEPS)
    more = f" (the first {shown} of {count} sweeps)" if count > shown else ""
    figure, panels = style.new_figure(title + more, columns=2, rows=shown, size=(11.4, 1.2 + 2.9 * shown))
    for number in range(shown):
        sweeps = {name: comparison.sweeps[number] for name, comparison in predictions.items()}
        _sweep(panels[2 * number], panels[2 * number + 1], sweeps)
    return figure


def _sweep(rates: Axes, times: Axes, predictions: Mapping[str, ComparedSweep]) -> None:
    for number, (name, sweep) in enumerate(predictions.items()):
        points = [point for point in sweep.points if point.size_bytes]
        size_bytes = [point.size_bytes for point in points]
        dashes = "-" if number == len(predictions) - 1 else "--"
        look: dict[str, Any] = {"color": style.COLOURS[number], "linestyle": dashes}
        rates.plot(size_bytes, [p.predicted_busbw_bytes_per_s / 1e9 for p in points], label=name, **look)
        times.plot(size_bytes, [p.predicted_s for p in points], **look)
    ends_s = np.array([(p.low_s, p.high_s) for p in points]).T
    bus_gigabytes = np.array([p.predicted_busbw_bytes_per_s * p.predicted_s / 1e9 for p in points])
    style.error_band(rates, size_bytes, bus_gigabytes / ends_s, look["color"], "error band")
    style.error_band(times, size_bytes, ends_s, look["color"])
    # The last prediction decides which measurements are marked as slow.
    for slow, name, colour, marker, marker_size in (
        (False, "measured", "black", "o", 4),
        (True, "measured, slow", style.COLOURS[3], "X", 6),
    ):
        if selected := [point for point in points if point.falls_short == slow]:
            size_bytes = [point.size_bytes for point in selected]
            busbw = [point.measured_busbw_bytes_per_s / 1e9 for point in selected]
            rates.plot(size_bytes, busbw, marker, color=colour, label=name, markersize=marker_size)
            times.plot(
                size_bytes, [p.measured_s for p in selected], marker, color=colour, markersize=marker_size
            )
    domains = counted(sweep.racks, "domain")
    rates.set_title(
        style.label(f"{sweep.collective}, {sweep.ranks} ranks in {domains} of {sweep.topology}", 70)
    )
    # Count zero as data, so that the margin above the highest point is a share of the whole axis.
    rates.update_datalim([(size_bytes[0], 0)])
    rates.autoscale_view()
    rates.set(ylabel="bus bandwidth (GB/s)", ylim=(0, None))
    rates.legend(loc="best")
    style.size_axis(rates)
    style.size_axis(times)
    style.log_time_axis(times)
