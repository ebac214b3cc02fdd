"""The charts of `bench`: bandwidth, latency, every algorithm, and the parts of a time."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import pairwise
from math import ceil
from textwrap import fill

import numpy as np

from rackfabric.base import progress
from rackfabric.base.arrays import Floats
from rackfabric.base.errors import RackfabricError
from rackfabric.base.options import SOFTWARE_NAMES
from rackfabric.base.units import format_rate, format_size, format_time
from rackfabric.collectives.catalog import algorithms_for
from rackfabric.collectives.names import ALGORITHMS
from rackfabric.questions.curves import BenchResult, Curve, time_alone_s
from rackfabric.questions.details.sweep_words import amount, rate_name
from rackfabric.questions.expert_curves import ExpertResult
from rackfabric.view.chart import Area, Axis, Bars, Chart, Label, Line, Mark, Panel, Points, Rule, Strip
from rackfabric.view.style import BLACK, BLUE, GREY, ORANGE, PALE_GREY, SeriesStyle, series_style
from rackfabric.view.words import shortened, time_unit

_ERROR_BAND = "error band (4 in 5)"
_MOST_BANDS = 2  # More would overlap, and hide the curves.
_MOST_TOKEN_TICKS = 8
_MOST_LINEAR_RATIO = 100  # With rates further apart, the small sizes would lie on the zero line.
_LEAST_GAIN, _ROOM_FOR_TEXT = 1.01, 1.4
_ROOM_FOR_STRIP = 2  # times the longest time, at the top of the chart of algorithms


def sweep_charts(curves: Sequence[Curve], subject: str) -> dict[str, Chart | Callable[[], Chart]]:
    """Return the charts for `Detail.build`. Those over sizes need two sizes or more in every curve."""
    is_of_experts = isinstance(curves[0].largest, ExpertResult)
    charts: dict[str, Chart | Callable[[], Chart]] = {}
    if all(len(_by_size(curve)) > 1 for curve in curves):
        bandwidth, latency = _bandwidth_and_latency(curves)
        rate_title, time_title = (f"{subject}: {point(curves)}" for point in (_rate_point, _time_point))
        charts["sweep"] = Chart(time_title if is_of_experts else rate_title, [bandwidth, latency])
        charts["bandwidth"] = Chart(rate_title, [bandwidth], size_inches=(7, 4.2))
        charts["latency"] = Chart(time_title, [latency], size_inches=(7, 4.2))
        if not is_of_experts:
            charts["algorithms"] = partial(_algorithms, curves, subject)
    charts["breakdown"] = _breakdown(curves, subject)
    if not is_of_experts and all(curve.largest.busbw_bytes_per_s for curve in curves):
        charts["rates"] = _rates(curves, subject)
    return charts


def _by_size(curve: Curve) -> list[BenchResult]:
    """Return the results by rising size. A size of 0 has no place on a logarithmic axis."""
    return sorted((r for r in curve.results if r.size_bytes), key=lambda result: result.size_bytes)


def _rate_point(curves: Sequence[Curve]) -> str:
    curve, best = max(
        ((curve, result) for curve in curves for result in curve.results),
        key=lambda pair: (float(f"{pair[1].busbw_bytes_per_s:.4g}"), pair[1].size_bytes),
    )
    point = f"the {rate_name(best)} reaches {format_rate(best.busbw_bytes_per_s)}"
    if len(curves) > 1:
        return f"{point}, with {shortened(curve.label)}"
    half = next(r for r in _by_size(curve) if r.busbw_bytes_per_s >= best.busbw_bytes_per_s / 2)
    return f"{point}, and half of that by {amount(half)}"


def _time_point(curves: Sequence[Curve]) -> str:
    """Say what the smallest and the largest size take. The curves of a scenario may differ in those."""
    ends = []
    for end, name in ((0, "the smallest size"), (-1, "the largest")):
        results = [_by_size(curve)[end] for curve in curves]
        amounts = set(map(amount, results))
        times = _range_in_words([result.time_s for result in results], format_time)
        ends.append(f"{times} at {amounts.pop() if len(amounts) == 1 else name}")
    return ", and ".join(ends)


def _range_in_words(values: Sequence[float], written: Callable[[float], str]) -> str:
    return " to ".join(dict.fromkeys(map(written, (min(values), max(values)))))


def _bandwidth_and_latency(curves: Sequence[Curve]) -> tuple[Panel, Panel]:
    rate_lines, rate_bands, time_lines, time_bands = (list[Mark]() for _ in range(4))
    ceilings: dict[float, Mark] = {}
    for number, curve in enumerate(curves):
        name, results, style = shortened(curve.label), _by_size(curve), series_style(number)
        x = [r.tokens if isinstance(r, ExpertResult) else r.size_bytes for r in results]
        rates = [result.busbw_bytes_per_s / 1e9 for result in results]
        times_s = [result.time_s for result in results]
        rate_lines.append(Line(name, x, rates, **style))
        time_lines.append(Line(name, x, times_s, **style))
        if printed := [r.printed_bytes_per_s / 1e9 for r in results if isinstance(r, ExpertResult)]:
            rate_lines.append(Line("as DeepEP prints it", x, printed, colour=style["colour"], dash="dot"))
        if len(curves) <= _MOST_BANDS and any(r.time_high_s > r.time_low_s for r in results):
            ends_s = np.array([(result.time_low_s, result.time_high_s) for result in results]).T
            ends_s = np.where(ends_s > 0, ends_s, np.nan)  # An end that is 0 is not drawn.
            highest, lowest = np.array(rates) * times_s / ends_s
            band = partial(Area, _ERROR_BAND, x, colour=style["colour"], follows=name)
            rate_bands.append(band(lowest, highest))
            time_bands.append(band(*ends_s, sets_limits=True))
        if results[-1].fraction_of_bound:
            ceiling = round(rates[-1] / results[-1].fraction_of_bound, 1)
            rule = Rule("hardware ceiling", ceiling, colour=style["colour"], dash="dash", follows=name)
            ceilings.setdefault(ceiling, rule)
    every = [result for curve in curves for result in _by_size(curve)]
    all_rates = [result.busbw_bytes_per_s for result in every]
    is_log = 0 < min(all_rates) < max(all_rates) / _MOST_LINEAR_RATIO
    rate_axis = Axis(f"{rate_name(every[0])} (GB/s)", is_log=is_log, low=None if is_log else 0)
    size_axis, time_axis = _size_axis(every), _time_axis(max(result.time_s for result in every))
    return (
        Panel("Bandwidth", size_axis, rate_axis, [*rate_lines, *ceilings.values(), *rate_bands]),
        Panel("Latency", size_axis, time_axis, [*time_lines, *time_bands]),
    )


def _size_axis(results: Sequence[BenchResult]) -> Axis:
    if not (counts := sorted({r.tokens for r in results if isinstance(r, ExpertResult)}, reverse=True)):
        return Axis("size", unit="bytes", is_log=True)
    ticks = {float(count): f"{count:,}" for count in counts[:: ceil(len(counts) / _MOST_TOKEN_TICKS)]}
    return Axis("tokens on each GPU", is_log=True, ticks=ticks)


def _time_axis(longest_s: float) -> Axis:
    return Axis("time to complete", unit="seconds", is_log=longest_s > 0)


def _algorithms(curves: Sequence[Curve], subject: str) -> Chart:
    """Time every algorithm for the first few cases, and mark where the fastest changes."""
    cases = list({(c.planner, c.largest.collective, len(c.gpus)): c for c in curves}.values())
    rows, columns = 2 if len(cases) >= 4 else 1, min(len(cases), 2)
    panels, winners = zip(*map(_algorithms_panel, cases[: rows * columns]), strict=True)
    point = f"the fastest algorithm is {', then '.join(winners[0]) or 'unknown'}"
    if len(panels) > 1:
        changing = sum(len(own) > 1 for own in winners)
        point = f"the fastest algorithm changes with the size in {changing} of {len(panels)} cases"
    size_inches = 3 + 3.8 * columns, 0.9 + 3.8 * rows
    return Chart(f"{subject}: {point}", panels, columns=columns, size_inches=size_inches)


def _algorithms_panel(curve: Curve) -> tuple[Panel, list[str]]:
    """Return the panel, and the algorithms that are fastest in turn as the size grows."""
    planner, collective = curve.planner, curve.largest.collective
    sizes = [float(result.size_bytes) for result in _by_size(curve)]
    times_s, names = {}, algorithms_for(collective, "auto", in_switch=planner.in_switch)
    for done, name in enumerate(names):
        progress.report("algorithms", done, len(names))
        with suppress(RackfabricError):  # An algorithm that cannot run here has no line.
            times_s[name] = np.array([time_alone_s(planner, collective, n, name, curve.gpus) for n in sizes])
    longest_s = max((float(own_s.max()) for own_s in times_s.values()), default=0.0)
    # One line would hide another, as `hierarchical` does `direct` in one domain, so equal ones share a line.
    alike: dict[tuple[float, ...], list[str]] = {}
    for name, own_s in times_s.items():
        alike.setdefault(tuple(map(_rounded, own_s)), []).append(name)
    lines = [
        Line(" = ".join(names), sizes, times_s[names[0]], **_algorithm_style(names[0]))
        for names in alike.values()
    ]
    winners, edges = _crossovers(sizes, times_s) if times_s else ([], [])
    panel = Panel(
        shortened(f"{collective}, {len(curve.gpus):,} ranks of {planner.cluster.name}", 60),
        Axis("size\nthe top strip is the fastest algorithm", unit="bytes", is_log=True),
        replace(_time_axis(longest_s), high=_ROOM_FOR_STRIP * longest_s or None),
        [*lines, *_crossover_marks(sizes, winners, edges)],
    )
    return panel, winners


def _rounded(time_s: float) -> float:
    """Drop the floating-point error, so that algorithms that take equal times tie."""
    return float(f"{time_s:.9e}")


def _algorithm_style(name: str) -> SeriesStyle:
    return series_style(list(ALGORITHMS).index(name))


def _crossovers(sizes: list[float], times_s: Mapping[str, Floats]) -> tuple[list[str], list[float]]:
    """Return the algorithms that are fastest in turn, and the size from which each is."""
    fastest = [min(times_s, key=lambda name: _rounded(times_s[name][k])) for k in range(len(sizes))]
    edges, winners = [sizes[0]], [fastest[0]]
    for k, (before, after) in enumerate(pairwise(fastest)):
        if before != after:
            # Time is close to linear in size, so the two cross where a line through their gaps meets zero.
            gap_s = times_s[after][k : k + 2] - times_s[before][k : k + 2]
            edges.append(float(np.interp(0, -gap_s, sizes[k : k + 2])))
            winners.append(after)
    return winners, edges


def _crossover_marks(sizes: list[float], winners: list[str], edges: list[float]) -> list[Mark]:
    """Return a strip for each range of sizes in which one algorithm is fastest, and rules between them."""
    marks: list[Mark] = [
        Strip("", start, end, colour=_algorithm_style(name)["colour"], opacity=1, height=0.04)
        for name, (start, end) in zip(winners, pairwise([*edges, sizes[-1]]), strict=True)
    ]
    for name, start in zip(winners, edges, strict=True):
        text = f"{name} from {format_size(float(f'{start:.2g}'))}" if start > sizes[0] else name
        # The curves are low on the left and high on the right, and the text keeps clear of them.
        is_left = start**3 < sizes[0] * sizes[-1] ** 2
        marks.append(
            Rule("", start, is_vertical=True, dash="dot", text=text, text_at="top" if is_left else "bottom")
        )
    return marks


def _rates(curves: Sequence[Curve], subject: str) -> Chart:
    """Draw each case's bus bandwidth at its largest size, with what tuned software would add."""
    results, rows = [curve.largest for curve in curves], range(len(curves))
    rates = np.array([result.busbw_bytes_per_s / 1e9 for result in results])
    times_s = np.array([(r.time_s, r.time_high_s, r.time_low_s, _tuned_s(r)) for r in results]).T
    _, lowest, highest, tuned = rates * times_s[0] / times_s
    gains = np.where(tuned > _LEAST_GAIN * rates, tuned - rates, 0.0)
    texts = [
        f" {rate:,.0f}, and {rate + gain:,.0f} tuned" if gain else f" {rate:,.0f}"
        for rate, gain in zip(rates, gains, strict=True)
    ]
    softwares = {result.software for result in results}
    name = SOFTWARE_NAMES[softwares.pop()] if len(softwares) == 1 else "predicted"
    added = "what tuned software would add" if gains.any() else ""
    ends = np.maximum(rates + gains, highest)
    marks: list[Mark] = [
        Bars(name, rows, rates, thickness=0.6, whiskers=(lowest, highest)),
        Bars(added, rows, gains, starts=rates, thickness=0.6, colour=PALE_GREY),
        *(Label(texts[row], ends[row], row) for row in rows),
    ]
    sizes = {format_size(result.size_bytes) for result in results}
    size = sizes.pop() if len(sizes) == 1 else "the largest size"
    x = Axis(
        f"bus bandwidth at {size} (GB/s)\nthe whisker is the {_ERROR_BAND}",
        low=0,
        high=_ROOM_FOR_TEXT * max(*highest, *tuned),
    )
    names = [fill(shortened(curve.label), 26, break_on_hyphens=False) for curve in curves]
    panel = Panel("", x, Axis(categories=names), marks)
    point = f"the bus bandwidth is {_range_in_words(list(rates * 1e9), format_rate)}"
    if gains.any():
        point += f", and tuned software would add {_range_in_words(list(gains / rates), '{:.0%}'.format)}"
    return Chart(f"{subject}: {point}", [panel], size_inches=(6.8, 1.7 + 0.45 * len(curves)))


def _tuned_s(result: BenchResult) -> float:
    return (result.other_software_time_s if result.software == "today" else None) or result.time_s


def _breakdown(curves: Sequence[Curve], subject: str) -> Chart:
    """Draw each case's largest size as a bar of launch, latency and transfer."""
    results, rows = [curve.largest for curve in curves], range(len(curves))
    unit, scale = time_unit(max(result.time_s for result in results))
    launch = [result.launch_s * scale for result in results]
    latency = [result.latency_s * scale for result in results]
    transfer = [result.transfer_s * scale for result in results]
    waits = [(result.launch_s + result.latency_s) * scale for result in results]
    bounds = [result.bound_s * scale for result in results]
    kind = "on the wires" if isinstance(results[0], ExpertResult) else "busbw"
    texts = [f"{format_time(r.time_s)}, {format_rate(r.busbw_bytes_per_s)} {kind}" for r in results]
    marks: list[Mark] = [
        Bars("launch", rows, launch, thickness=0.62, colour=GREY),
        Bars("latency", rows, latency, starts=launch, thickness=0.62, colour=ORANGE, hatch="//"),
        Bars("transfer", rows, transfer, starts=waits, thickness=0.62, colour=BLUE, texts=texts),
        Points("bandwidth bound", bounds, rows, colour=BLACK, marker="line-ns", marker_size=17),
    ]
    x_label, names = f"time ({unit})", [curve.label for curve in curves]
    if len(set(map(amount, results))) == 1:
        x_label += f" for {amount(results[0])}"
    else:
        names = [f"{curve.label}, {amount(curve.largest)}" for curve in curves]
    panel = Panel("", Axis(x_label, low=0), Axis(categories=list(map(shortened, names))), marks)
    times = _range_in_words([result.time_s for result in results], format_time)
    shares = _range_in_words([r.transfer_s / r.time_s if r.time_s else 0.0 for r in results], "{:.0%}".format)
    point = f"it takes {times}, of which {shares} is transfer"
    return Chart(f"{subject}: {point}", [panel], size_inches=(8, 1.6 + 0.36 * len(curves)))
