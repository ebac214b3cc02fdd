"""Figures of size sweeps."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from rackfabric.base.arrays import Floats
from rackfabric.base.errors import RackfabricError
from rackfabric.base.units import format_rate, format_size, format_time
from rackfabric.collectives.catalog import algorithms_for
from rackfabric.collectives.names import ALGORITHMS
from rackfabric.present.plots import style
from rackfabric.questions.bench import BenchResult, Curve, times_alone_s


def sweep(curves: Sequence[Curve], title: str) -> Figure:
    figure, (left, right) = style.new_figure(title, columns=2)
    _bandwidth(left, curves)
    _latency(right, curves)
    _legend(figure, left)
    return figure


def bandwidth(curves: Sequence[Curve], title: str) -> Figure:
    figure, (axes,) = style.new_figure(title, size=(9, 4.8))
    _bandwidth(axes, curves)
    _legend(figure, axes)
    return figure


def latency(curves: Sequence[Curve], title: str) -> Figure:
    figure, (axes,) = style.new_figure(title, size=(9, 4.8))
    _latency(axes, curves)
    _legend(figure, axes)
    return figure


def _legend(figure: Figure, axes: Axes) -> None:
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center")


def _sized(curve: Curve) -> list[BenchResult]:
    return sorted(
        (result for result in curve.results if result.size_bytes), key=lambda result: result.size_bytes
    )


def _band_s(results: Sequence[BenchResult]) -> Floats:
    """Return the fast and the slow end of each time. One that is 0 has no bandwidth, and is not drawn."""
    ends_s = np.array([(result.time_low_s, result.time_high_s) for result in results]).T
    return np.where(ends_s > 0, ends_s, np.nan)


def _bandwidth(axes: Axes, curves: Sequence[Curve]) -> None:
    ceilings = set()
    for number, curve in enumerate(curves):
        results, look = _sized(curve), style.line_style(number)
        rates = [result.busbw_bytes_per_s / 1e9 for result in results]
        axes.plot([result.size_bytes for result in results], rates, label=style.label(curve.label), **look)
        bus_gigabytes = np.array(rates) * [result.time_s for result in results]
        style.error_band(
            axes, [r.size_bytes for r in results], bus_gigabytes / _band_s(results), look["color"]
        )
        if (
            results[-1].fraction_of_bound
            and (ceiling := round(rates[-1] / results[-1].fraction_of_bound, 1)) not in ceilings
        ):
            axes.axhline(ceiling, color=look["color"], linestyle="--", linewidth=1)
            ceilings.add(ceiling)
    axes.plot([], [], color=style.GREY, linestyle="--", linewidth=1, label="hardware ceiling")
    if any(result.time_high_s > result.time_low_s for result in curves[0].results):
        axes.fill([], [], color=style.GREY, alpha=0.25, linewidth=0, label="error band (9 in 10)")
    style.size_axis(axes)
    axes.set_ylim(0, max([*ceilings, axes.get_ylim()[1] / 1.05]) * 1.05)
    axes.set(title="Bus bandwidth", ylabel="bus bandwidth (GB/s)")


def _latency(axes: Axes, curves: Sequence[Curve]) -> None:
    for number, curve in enumerate(curves):
        _times(axes, results := _sized(curve), curve.label, number)
        style.error_band(
            axes, [r.size_bytes for r in results], _band_s(results), style.line_style(number)["color"]
        )
    _time_axes(axes)
    axes.set_title("Latency")


def _times(axes: Axes, results: Sequence[BenchResult], name: str, number: int) -> None:
    sizes, times_s = [result.size_bytes for result in results], [result.time_s for result in results]
    axes.plot(sizes, times_s, label=style.label(name), **style.line_style(number))


def _time_axes(axes: Axes) -> None:
    style.size_axis(axes)
    if axes.dataLim.y1 > 0:
        style.log_time_axis(axes, "time to complete")
    else:
        axes.set_ylabel("time to complete (s)")


def algorithms(curves: Sequence[Curve], title: str) -> Figure:
    """Draw every algorithm of the first few cases, and mark where the fastest changes."""
    cases = list({(c.planner, c.results[0].collective, len(c.gpus)): c for c in curves}.values())
    rows, columns = 1 + (len(cases) >= 4), min(len(cases), 2)
    figure, panels = style.new_figure(title, columns, rows, size=(3.5 + 4.5 * columns, 1.2 + 3.8 * rows))
    order = list(ALGORITHMS)
    for axes, curve in zip(panels, cases, strict=False):
        sizes, collective = (
            [float(result.size_bytes) for result in _sized(curve)],
            curve.results[0].collective,
        )
        times_s = {}
        for name in algorithms_for(collective, "auto", in_switch=curve.planner.in_switch):
            with suppress(RackfabricError):  # an algorithm that cannot run here has no line
                times_s[name] = np.array(times_alone_s(curve.planner, collective, sizes, name, curve.gpus))
                axes.plot(sizes, times_s[name], label=name, **style.line_style(order.index(name)))
        axes.set_ymargin(0.09)
        _time_axes(axes)
        _mark_crossovers(axes, sizes, times_s, order)
        axes.legend(loc="upper left", bbox_to_anchor=(0, 0.93))
        axes.set_title(
            style.label(f"{collective}, {len(curve.gpus):,} ranks of {curve.planner.cluster.name}", 60)
        )
    return figure


def _mark_crossovers(axes: Axes, sizes: list[float], times_s: dict[str, Floats], order: list[str]) -> None:
    fastest = [min(times_s, key=lambda name: float(f"{times_s[name][k]:.9e}")) for k in range(len(sizes))]
    edges, winners = [sizes[0]], [fastest[0]]
    for k, (before, after) in enumerate(pairwise(fastest)):
        if before != after:
            # Time is close to linear in size, so the lead changes hands where the gap's line meets zero.
            gap = times_s[after][k : k + 2] - times_s[before][k : k + 2]
            edges.append(float(np.interp(0, -gap, sizes[k : k + 2])))
            winners.append(after)
    for number, (name, (start, end)) in enumerate(zip(winners, pairwise([*edges, sizes[-1]]), strict=True)):
        axes.axvspan(start, end, ymin=0.96, color=style.line_style(order.index(name))["color"], linewidth=0)
        if number:
            axes.axvline(start, color=style.GREY, linestyle=":", linewidth=1)
            text = f"{name} from {format_size(float(f'{start:.2g}'))}"
            # The curves are low on the left and high on the right, and the text keeps clear of them.
            y, side = (0.94, "top") if start**3 < sizes[0] * sizes[-1] ** 2 else (0.02, "bottom")
            axes.text(
                start, y, text, transform=axes.get_xaxis_transform(), rotation=90, ha="right", va=side, size=8
            )
    axes.set_xlabel("size; the top band is the fastest algorithm")


def breakdown(curves: Sequence[Curve], title: str) -> Figure:
    """Draw each case's largest size as a bar of launch, latency and transfer."""
    results = [max(curve.results, key=lambda result: result.size_bytes) for curve in curves]
    figure, (axes,) = style.new_figure(title, size=(9.5, 2.2 + 0.36 * len(curves)))
    longest_s = max(result.time_s for result in results)
    unit, scale = style.time_unit(longest_s)
    rows, left = np.arange(len(results)), np.zeros(len(results))
    for part, colour in (
        ("launch", style.GREY),
        ("latency", style.COLOURS[1]),
        ("transfer", style.COLOURS[0]),
    ):
        widths = np.array([getattr(result, f"{part}_s") * scale for result in results])
        axes.barh(rows, widths, 0.62, left, color=colour, label=part)
        left += widths
    axes.plot(
        [result.bound_s * scale for result in results],
        rows,
        "k|",
        markersize=17,
        markeredgewidth=1.5,
        label="bandwidth bound",
    )
    for row, result in zip(rows.tolist(), results, strict=True):
        text = f"  {format_time(result.time_s)}, {format_rate(result.busbw_bytes_per_s)} busbw"
        axes.text(result.time_s * scale, row, text, va="center", size=8.5)
    sizes = {result.size_bytes for result in results}
    names = [
        curve.label if len(sizes) == 1 else f"{curve.label}, {format_size(r.size_bytes)}"
        for curve, r in zip(curves, results, strict=True)
    ]
    axes.set_yticks(rows, [style.label(name) for name in names])
    axes.set(xlim=(0, longest_s * scale * 1.5 or 1), ylim=(len(rows) - 0.4, -0.6))
    axes.set_xlabel(f"time ({unit})" + (f" for {format_size(min(sizes))}" if len(sizes) == 1 else ""))
    axes.grid(axis="y", visible=False)
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=4, borderaxespad=0.2)
    return figure
