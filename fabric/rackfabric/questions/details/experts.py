"""The words, tables and charts of `bench moe-dispatch` and `bench moe-combine`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import cast

from rackfabric.base.units import format_rate, format_time
from rackfabric.questions.curves import Curve
from rackfabric.questions.details.sweeps import ERROR_BAND
from rackfabric.questions.expert_curves import ExpertResult
from rackfabric.questions.what_if import headroom
from rackfabric.view.answer import Answer, KeyFigure
from rackfabric.view.chart import Area, Axis, Chart, Line, Mark, Panel
from rackfabric.view.style import GREY, series_style
from rackfabric.view.table import Table
from rackfabric.view.words import band_in_words, counted, shortened

_MOST_KEY_FIGURES, _MOST_BANDS, _MOST_TICKS = 4, 2, 8


def _results(curve: Curve) -> list[ExpertResult]:
    return sorted(cast(list[ExpertResult], curve.results), key=lambda result: result.tokens)


def with_expert_words(answer: Answer, found: Sequence[Curve]) -> Answer:
    """Return a benchmark's answer, told in tokens and not in sizes."""
    largest = [_results(curve)[-1] for curve in found]
    first = largest[0]
    shape = (
        f"top {first.top_k:,} of {first.experts:,}, {first.hidden:,} values of {first.bytes_per_value:.3g} B"
    )
    sweeps = [
        _table(f"{curve.label}, {counted(len(curve.gpus), 'rank')}: {shape}", _results(curve))
        for curve in found
    ]
    side_by_side = [_table(shape[0].upper() + shape[1:], largest, [curve.label for curve in found])]
    is_comparison = len(found) > 1
    return replace(
        answer,
        finding=_comparison(found) if is_comparison else _finding(found[0]),
        reasons=[f"{curve.label}: {' '.join(_finding(curve))}" for curve in found] if is_comparison else [],
        key_figures=[
            KeyFigure.of_time(
                f"{curve.label}, {counted(r.tokens, 'token')}", r.time_s, r.time_low_s, r.time_high_s
            )
            for curve, r in zip(found[:_MOST_KEY_FIGURES], largest, strict=False)
        ],
        tables=side_by_side if is_comparison and len(found[0].results) == 1 else sweeps,
        short_tables=side_by_side if is_comparison else None,
    )


def _finding(curve: Curve) -> list[str]:
    result, bottleneck = _results(curve)[-1], curve.largest_point.bottleneck
    takes = f"With the {result.dispatcher} dispatcher, {counted(result.tokens, 'token')} a GPU take"
    takes += f"{'s' if result.tokens == 1 else ''} {format_time(result.time_s)}"
    if bottleneck is None:
        return [f"{takes}; no data crosses the network."]
    parts = curve.planner.cluster.part_label(bottleneck.in_words)
    limit = parts if result.limited_by == "bandwidth" else "the kernels' fixed cost"
    sentences = [
        f"{takes}; the limit is {limit}.",
        f"A GPU's {'NICs' if result.domains > 1 else 'links'} carry {format_rate(result.wire_bytes_per_s)}, "
        f"which DeepEP would print as {format_rate(result.printed_bytes_per_s)}.",
    ]
    if result.time_high_s > result.time_low_s:
        sentences.append(f"Expect {band_in_words(result.time_low_s, result.time_high_s)}.")
        sentences += headroom(result.software, "it", result.time_s, result.other_software_time_s)
    return sentences


def _comparison(found: Sequence[Curve]) -> list[str]:
    times_s = {curve.label: curve.largest.time_s for curve in found}
    fastest, slowest = (format_time(end(times_s.values())) for end in (min, max))
    at = f"At {counted(_results(found[0])[-1].tokens, 'token')} a GPU"
    if fastest == slowest:
        return [f"{at}, all {len(found)} cases take {fastest}."]
    best, worst = (
        " and ".join(label for label, time_s in times_s.items() if format_time(time_s) == time)
        for time in (fastest, slowest)
    )
    return [f"{at}, the shortest time is {fastest}, with {best}.", f"The longest is {slowest}, with {worst}."]


def _table(title: str, results: Sequence[ExpertResult], cases: Sequence[str] = ()) -> Table:
    columns = {"case": list(cases)} if cases else {}
    columns["tokens"] = [f"{r.tokens:,}" for r in results]
    columns["time"] = [format_time(r.time_s) for r in results]
    if any(r.time_high_s > r.time_low_s for r in results):
        columns["likely"] = [band_in_words(r.time_low_s, r.time_high_s) for r in results]
    if all(r.healthy_time_s for r in results):
        columns["healthy"] = [format_time(r.healthy_time_s or 0.0) for r in results]
    columns |= {
        "wire (GB/s)": [f"{r.wire_bytes_per_s / 1e9:,.4g}" for r in results],
        "as DeepEP prints": [f"{r.printed_bytes_per_s / 1e9:,.4g}" for r in results],
        "scale-up (GB/s)": [f"{r.scale_up_bytes_per_s / 1e9:,.4g}" for r in results],
        "dispatcher": [r.dispatcher for r in results],
        "bottleneck": [r.bottleneck if r.limited_by == "bandwidth" else r.limited_by for r in results],
    }
    optional = ["scale-up (GB/s)", "dispatcher", "bottleneck"]
    return Table(title, list(columns), list(zip(*columns.values(), strict=True)), optional)


def expert_charts(found: Sequence[Curve], title: str) -> dict[str, Chart | Callable[[], Chart]]:
    """Return the latency and the bandwidth over the numbers of tokens."""
    times, rates, bands = list[Mark](), list[Mark](), list[Mark]()
    for number, curve in enumerate(found):
        name, results, style = shortened(curve.label), _results(curve), series_style(number)
        tokens = [r.tokens for r in results]
        times.append(Line(name, tokens, [r.time_s for r in results], **style))
        rates.append(Line(name, tokens, [r.wire_bytes_per_s / 1e9 for r in results], **style))
        printed = [r.printed_bytes_per_s / 1e9 for r in results]
        rates.append(Line("", tokens, printed, dash="dash", is_hollow=True, width=1, **style))
        if len(found) <= _MOST_BANDS and all(0 < r.time_low_s < r.time_high_s for r in results):
            low_s, high_s = [r.time_low_s for r in results], [r.time_high_s for r in results]
            bands.append(
                Area(
                    ERROR_BAND, tokens, low_s, high_s, colour=style["colour"], follows=name, sets_limits=True
                )
            )
    rates.append(Line("as DeepEP prints it", [], [], colour=GREY, dash="dash", width=1))
    counts = sorted(set(tokens))
    ticks = {float(count): f"{count:,}" for count in counts[::-1][:: -(-len(counts) // _MOST_TICKS)]}
    x = Axis("tokens on each GPU", is_log=True, ticks=ticks)
    takes_time = all(curve.largest.time_s for curve in found)
    latency = Panel(
        "Latency", x, Axis("time to complete", unit="seconds", is_log=takes_time), [*times, *bands]
    )
    bandwidth = Panel("Bandwidth", x, Axis("rate on a GPU's wires (GB/s)", low=0), rates)
    fastest = min(found, key=lambda curve: _results(curve)[-1].time_s)
    most, who = _results(fastest)[-1], f" with {shortened(fastest.label)}" if len(found) > 1 else ""
    at = f"at {counted(most.tokens, 'token')} a GPU{who}"
    time_title = f"{title}: {format_time(most.time_s)} {at}"
    rate_title = f"{title}: {format_rate(most.wire_bytes_per_s)} on the wire {at}"
    return {
        "sweep": Chart(time_title, [bandwidth, latency]),
        "bandwidth": Chart(rate_title, [bandwidth], size_inches=(9, 4.8)),
        "latency": Chart(time_title, [latency], size_inches=(9, 4.8)),
    }
