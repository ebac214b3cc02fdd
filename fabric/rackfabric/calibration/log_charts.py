"""The charts of logs against their predictions, for `compare`, `calibrate` and `diagnose`."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from rackfabric.base.arrays import Floats
from rackfabric.base.units import format_size, format_time
from rackfabric.calibration.verdicts import (
    ComparedPoint,
    ComparedSweep,
    collective_in_words,
    hosts_in_words,
    sweep_in_words,
)
from rackfabric.view.chart import Area, Axis, Chart, Line, Mark, Panel, Points, Rule
from rackfabric.view.style import BLACK, BLUE, GREY, RED, Dash, Marker
from rackfabric.view.words import counted, shortened

_MOST_SWEEPS_DRAWN, _MOST_KINDS_DRAWN = 3, 24
_WIDTH_INCHES = 7.0
_STYLES: dict[bool, tuple[str, Marker]] = {False: (BLACK, "circle"), True: (RED, "x")}  # by whether slow


class RatedTest(NamedTuple):
    """A test that reached `share` of some rate. Tests of one `kind` are drawn in one row."""

    kind: str
    hosts: Sequence[str]
    share: float
    is_slow: bool
    pass_mark: float | None = None  # the least share that passes


def comparison_charts(worst_first: Sequence[ComparedSweep]) -> dict[str, Chart]:
    """Return the charts of `compare`. A few sweeps lead with their curves, and many with their verdicts."""
    if not worst_first:
        return {}
    first = worst_first[0]
    if first.verdicts:
        verdict = first.main_verdict
        test = collective_in_words(first.collective, first.ranks, first.groups)
        title = f"At {verdict.band} sizes, {test} reaches {1 / verdict.time_ratio:.0%} of its predicted rate"
    else:
        title = f"The log names no known GPU, so it is only set beside {first.topology}"
    charts = curve_charts({"predicted": worst_first}, title)
    tests = [
        RatedTest(
            f"{collective_in_words(sweep.collective, sweep.ranks, sweep.groups)} on "
            f"{counted(len(sweep.hosts), 'host') if sweep.hosts else counted(sweep.racks, 'domain')}",
            sweep.hosts,
            1 / sweep.main_verdict.time_ratio,
            sweep.falls_short,
            1 / sweep.main_verdict.allowed_ratio,
        )
        for sweep in worst_first
        if sweep.verdicts
    ]
    if not tests:
        return charts
    verdicts = {"verdicts": shares_chart(tests, "sweep", "predicted")}
    return charts | verdicts if len(worst_first) <= _MOST_SWEEPS_DRAWN else verdicts | charts


def shares_chart(tests: Sequence[RatedTest], noun: str, reference: str) -> Chart:
    """Return each test as a point in the row of its kind. Its share is of the `reference` rate."""
    kinds = list(dict.fromkeys(test.kind for test in sorted(tests, key=lambda test: not test.is_slow)))
    row_of = {kind: row for row, kind in enumerate(kinds[:_MOST_KINDS_DRAWN])}
    marks: list[Mark] = [Rule("", 1, is_vertical=True)]
    for is_slow, (colour, marker) in _STYLES.items():
        if own := [test for test in tests if test.is_slow == is_slow and test.kind in row_of]:
            points = Points(
                "slow" if is_slow else "ok",
                [test.share for test in own],
                [row_of[test.kind] for test in own],
                colour=colour,
                marker=marker,
                marker_size=9 if is_slow else 6,
                opacity=0.7,
                captions=[hosts_in_words(test.hosts) for test in own],
            )
            marks.append(points)
    if limits := sorted({(t.pass_mark, row_of[t.kind]) for t in tests if t.pass_mark and t.kind in row_of}):
        shares, rows = zip(*limits, strict=True)
        marks.append(Points("pass mark", shares, rows, colour=BLUE, marker="line-ns", marker_size=16))
    slow = sum(test.is_slow for test in tests)
    title = f"{slow or 'None'} of {counted(len(tests), noun)} {'are' if slow > 1 else 'is'} slow"
    if len(row_of) < len(kinds):
        title += f" ({len(row_of)} of {len(kinds):,} kinds are drawn)"
    x = Axis(f"share of the {reference} rate", unit="share", low=0)
    panel = Panel("", x, Axis(categories=list(row_of)), marks)
    return Chart(title, [panel], size_inches=(_WIDTH_INCHES, 1.6 + 0.35 * len(row_of)))


def curve_charts(predictions: Mapping[str, Sequence[ComparedSweep]], title: str) -> dict[str, Chart]:
    """Return the first few sweeps' bus bandwidth under `title`, and their times, in which small sizes show.

    The `predictions` are of the same logs, by their names in the legend. The last is the one that counts.
    """
    names, by_sweep = list(predictions), list(zip(*predictions.values(), strict=True))
    shown = [dict(zip(names, sweeps, strict=True)) for sweeps in by_sweep[:_MOST_SWEEPS_DRAWN]]
    part = f" ({len(shown)} of {len(by_sweep):,} sweeps are drawn)" if len(shown) < len(by_sweep) else ""
    smallest = _points_of(shown[0][names[-1]])[0]
    times_title = (
        f"At {format_size(smallest.size_bytes)}, {smallest.collective} takes "
        f"{format_time(smallest.measured_s)}, where {format_time(smallest.predicted_s)} is predicted"
    )
    return {
        name: Chart(
            own_title + part,
            [_panel(sweeps, is_rate=name == "logs") for sweeps in shown],
            columns=1,
            size_inches=(_WIDTH_INCHES, 1.3 + 2.6 * len(shown)),
        )
        for name, own_title in (("logs", title), ("times", times_title))
    }


def _points_of(sweep: ComparedSweep) -> list[ComparedPoint]:
    """A logarithmic axis has no room for the size zero."""
    return [point for point in sweep.points if point.size_bytes]


def _panel(predictions: Mapping[str, ComparedSweep], is_rate: bool) -> Panel:
    *_, (last_name, last) = predictions.items()
    points = _points_of(last)
    size_bytes = np.array([point.size_bytes for point in points])
    bus_gbytes = np.array([point.measured_busbw_bytes_per_s * point.measured_s / 1e9 for point in points])

    def drawn(times_s: Sequence[float]) -> Floats:
        return bus_gbytes / times_s if is_rate else np.array(times_s)

    marks: list[Mark] = []
    for name, sweep in predictions.items():
        dash: Dash = "solid" if name == last_name else "dash"
        values = drawn([point.predicted_s for point in _points_of(sweep)])
        # A sweep of one size has no line to show, only its marker.
        marker: Marker | None = "diamond" if len(points) == 1 else None
        colour = BLUE if name == last_name else GREY
        marks.append(Line(name, size_bytes, values, colour=colour, dash=dash, marker=marker))
    low, high = np.sort([drawn([p.low_s for p in points]), drawn([p.high_s for p in points])], axis=0)
    marks.append(Area("error band", size_bytes, low, high, follows=last_name))
    measured = drawn([point.measured_s for point in points])
    for is_slow, (colour, shape) in _STYLES.items():
        if (own := np.array([point.falls_short == is_slow for point in points])).any():
            name, size = ("measured, slow", 8) if is_slow else ("measured", 5)
            marks.append(
                Points(name, size_bytes[own], measured[own], colour=colour, marker=shape, marker_size=size)
            )
    y = Axis("bus bandwidth (GB/s)", low=0) if is_rate else Axis("time", unit="seconds", is_log=True)
    title = shortened(f"{sweep_in_words(last)}, on {hosts_in_words(last.hosts, 24)}", 80)
    return Panel(title, Axis("size", unit="bytes", is_log=True), y, marks)
