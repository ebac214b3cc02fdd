"""The charts of `serve`."""

from collections.abc import Sequence
from math import inf

import numpy as np

from rackfabric.base.units import format_time
from rackfabric.view.chart import Axis, Bars, Chart, Label, Line, Mark, Panel, Points, Rule, Strip
from rackfabric.view.style import BLACK, BLUE, GREEN, GREY, ORANGE, PALE_GREY, series_style
from rackfabric.view.words import time_unit
from rackfabric.workloads.results import LIMIT_NAMES
from rackfabric.workloads.serving.deployment import Latency
from rackfabric.workloads.serving.fixed_batch import DecodePoint, ServeResult
from rackfabric.workloads.serving.requests import PERCENTILES, RequestsResult

_LABEL_GAP = 0.05  # of the panel's height. Labels any closer would touch.


def throughput_chart(result: ServeResult, subject: str) -> Chart:
    point = f"at a batch of {result.batch:,}, decoding is limited by {LIMIT_NAMES[result.limited_by]}"
    return Chart(f"{subject}: {point}", [_throughput_panel(result.curve), _shares_panel(result.curve)])


def _throughput_panel(curve: Sequence[DecodePoint]) -> Panel:
    """Show throughput against latency as the batch grows."""
    unit, per_s = time_unit(max(point.time_per_token_s for point in curve))
    times = [point.time_per_token_s * per_s for point in curve]
    rates = [point.tokens_per_s_per_gpu for point in curve]
    marks: list[Mark] = [Line("", times, rates, colour=GREY, width=1)]
    for limit, fits in dict.fromkeys((point.limited_by, point.fits) for point in curve):
        chosen = [n for n, point in enumerate(curve) if (point.limited_by, point.fits) == (limit, fits)]
        points = Points(
            f"limited by {LIMIT_NAMES[limit]}",
            [times[n] for n in chosen],
            [rates[n] for n in chosen],
            **series_style(list(LIMIT_NAMES).index(limit)),
            marker_size=7,
            is_hollow=not fits,
            captions=[f"a batch of {curve[n].batch:,}" for n in chosen],
        )
        marks.append(points)
    labelled_rate = -inf
    for point, time, rate in zip(curve, times, rates, strict=True):
        if abs(rate - labelled_rate) > _LABEL_GAP * max(rates):
            marks.append(Label(f"{point.batch:,}", time, rate, align="right", offset=(-7, 5)))
            labelled_rate = rate
    title = "Throughput against latency, by batch"
    return Panel(
        title if curve[-1].fits else f"{title}; hollow does not fit",
        Axis(f"time per token ({unit})", low=0, high=1.08 * max(times)),
        Axis("tokens/s a GPU", low=0, high=1.1 * max(rates)),
        marks,
        legend="inside",
    )


def _shares_panel(curve: Sequence[DecodePoint]) -> Panel:
    """Show the parts of a token's time at each batch."""
    parts = (
        ("HBM", BLUE, [point.hbm_s for point in curve]),
        ("compute", ORANGE, [point.compute_s for point in curve]),
        ("network", GREEN, [point.network_s for point in curve]),
        ("launches and the host", PALE_GREY, [point.launch_s for point in curve]),
    )
    token_s, below = np.array([point.time_per_token_s for point in curve]), np.zeros(len(curve))
    bars = []
    for name, colour, times_s in parts:
        percent = 100 * np.array(times_s) / token_s
        bars.append(Bars(name, range(len(curve)), percent, starts=below, is_horizontal=False, colour=colour))
        below = below + percent
    return Panel(
        "What a token waits for",
        Axis("batch (sequences a replica)", categories=[f"{point.batch:,}" for point in curve]),
        Axis("share of a token's time (%)", low=0, high=100),
        bars,
        legend="right",
    )


def latencies_chart(result: RequestsResult, subject: str) -> Chart:
    first_s, later_s = result.first_token_percentiles_s, result.per_token_percentiles_s
    panels = [
        _latency_panel("time to the first token", result.first_token, first_s, has_legend=True),
        _latency_panel("time for each later token", result.later_token, later_s),
    ]
    point = f"99% of first tokens come within {format_time(first_s[99])}"
    if result.overloaded:
        point = "this load is too high, so the waits keep growing"
    return Chart(f"{subject}: {point}", panels)


def _latency_panel(
    name: str, latency: Latency, percentiles_s: Sequence[float], has_legend: bool = False
) -> Panel:
    """Show the share of the requests that are within each latency."""
    unit, per_s = time_unit(max(percentiles_s))
    marks: list[Mark] = [
        Line("requests", [time_s * per_s for time_s in percentiles_s], PERCENTILES),
        Rule("mean", latency.time_s * per_s, is_vertical=True, dash="dash"),
        Strip("the mean's error band", latency.low_s * per_s, latency.high_s * per_s),
    ]
    times, percent = (
        Axis(f"{name} ({unit})", low=0),
        Axis("requests within it (%)", low=0, high=102),
    )
    return Panel("", times, percent, marks, legend="inside" if has_legend else "none")


def tradeoff_chart(result: RequestsResult, subject: str) -> Chart:
    """Show what each GPU serves against what each user gets, with the best layout at each point."""
    rates = [(point.tokens_per_s_per_user, point.tokens_per_s_per_gpu) for point in result.curve]
    for_users, for_gpus = zip(*rates, strict=True)
    marks: list[Mark] = [Line("", for_users, for_gpus, colour=GREY, width=1)]
    for number, layout in enumerate(dict.fromkeys(point.layout for point in result.curve)):
        own = [pair for pair, point in zip(rates, result.curve, strict=True) if point.layout == layout]
        for_users, for_gpus = zip(*own, strict=True)
        marks.append(Points(layout, for_users, for_gpus, **series_style(number), marker_size=7))
    gpus = result.prefill_gpus + result.decode_gpus + result.idle_gpus
    best_rate = result.tokens_per_s / gpus
    best = [result.tokens_per_s_per_user], [best_rate]
    marks.append(Points("the best within the limits", *best, colour=BLACK, marker_size=14, is_hollow=True))
    axes = Axis("tokens/s for each user", low=0), Axis("tokens/s for each GPU", low=0)
    title = f"{subject}: the best within the limits serves {best_rate:,.0f} tokens/s a GPU"
    return Chart(title, [Panel("", *axes, marks, legend="right")], size_inches=(10.5, 4.8))
