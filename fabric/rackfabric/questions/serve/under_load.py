"""The answer of `serve` under a load of requests."""

from typing import NamedTuple

from rackfabric.base.units import format_time
from rackfabric.questions.cluster_summary import summary_of, where
from rackfabric.questions.what_if import headroom
from rackfabric.questions.workload_answers import efficiency_notes, json_data
from rackfabric.topology.cluster import Cluster
from rackfabric.view.answer import Answer, KeyFigure
from rackfabric.view.chart import Axis, Chart, Line, Mark, Panel, Points, Rule, Strip
from rackfabric.view.detail import Detail
from rackfabric.view.style import BLACK, GREY, series_style
from rackfabric.view.table import Table
from rackfabric.view.words import band_in_words, time_unit
from rackfabric.workloads.serving.requests import PERCENTILES, RequestsResult


class _RequestLatency(NamedTuple):
    """One of the two latencies. Its `name` follows the word "time", and its band is that of the mean."""

    name: str
    mean_s: float
    low_s: float
    high_s: float
    percentiles_s: tuple[float, ...]
    p99_low_s: float | None
    p99_high_s: float | None

    @property
    def mean_in_words(self) -> str:
        band = band_in_words(self.low_s, self.high_s)
        return format_time(self.mean_s) + (f" (likely {band})" if band else "")

    @property
    def tail_interval(self) -> str:
        return band_in_words(self.p99_low_s or 0.0, self.p99_high_s or 0.0)


def under_load_answer(result: RequestsResult, cluster: Cluster, detail: Detail) -> Answer:
    title = f"Serving requests to {result.model} on {where(cluster)}"
    first = _RequestLatency(
        "to the first token",
        result.time_to_first_token_s,
        result.time_to_first_token_low_s,
        result.time_to_first_token_high_s,
        result.first_token_percentiles_s,
        result.time_to_first_token_p99_low_s,
        result.time_to_first_token_p99_high_s,
    )
    later = _RequestLatency(
        "for each later token",
        result.time_per_token_s,
        result.time_per_token_low_s,
        result.time_per_token_high_s,
        result.per_token_percentiles_s,
        result.time_per_token_p99_low_s,
        result.time_per_token_p99_high_s,
    )
    finding = _finding(result, first, later)
    latencies = _latency_table([first, later])
    tables = [_summary_table(result), latencies]
    charts = {"latencies": Chart(title, [_latency_panel(first, has_legend=True), _latency_panel(later)])}
    if result.curve:
        tables.append(_tradeoff_table(result))
        charts = {"tradeoff": _tradeoff_chart(result, title), **charts}
    rate_band = _rate_band(result) if result.tokens_per_s_high > result.tokens_per_s_low else ""
    data = json_data(result) | {"curve": [point._asdict() for point in result.curve]}
    del data["input_notes"]  # They are among the answer's notes.
    return Answer(
        title=title,
        finding=finding,
        headline_sentences=len(finding),
        key_figures=[
            KeyFigure("tokens a second", f"{result.tokens_per_s:,.0f}", band=rate_band),
            KeyFigure.of_time("first token, on average", first.mean_s, first.low_s, first.high_s),
            KeyFigure.of_time("each later token", later.mean_s, later.low_s, later.high_s),
        ],
        data=data,
        rows=result.rows,
        tables=tables,
        short_tables=[latencies],
        charts=charts,
        clusters=[summary_of(cluster, detail)],
        warnings=[*result.input_notes, *result.warnings, *efficiency_notes(cluster)],
    )


def _finding(result: RequestsResult, first: _RequestLatency, later: _RequestLatency) -> list[str]:
    layout = f"The best that was found, {result.layout}," if result.curve else f"With {result.layout}, it"
    finding = [
        f"{layout} serves {result.requests_per_s:,.1f} requests and {result.tokens_per_s:,.0f} tokens a "
        "second.",
        f"On average the first token takes {first.mean_in_words}, and each later one {later.mean_in_words}.",
    ]
    if result.overloaded:
        finding.insert(0, "This load never settles: the longer it lasts, the longer requests wait.")
    elif result.curve:
        finding.append(f"Run it with {_flags(result)}.")
    else:
        tail = format_time(first.percentiles_s[99])
        if first.tail_interval:
            tail += f" ({first.tail_interval} by chance)"
        unsettled = "" if result.settled else ", but that has not settled"
        finding.append(f"For 99% of requests the first token comes within {tail}{unsettled}.")
    return finding + headroom(result.software, "a token", later.mean_s, result.other_software_time_s)


def _rate_band(result: RequestsResult) -> str:
    return f"{result.tokens_per_s_low:,.0f} to {result.tokens_per_s_high:,.0f}"


def _flags(result: RequestsResult) -> str:
    """Return the flags with which `rackfabric serve` repeats what a search found."""
    values = {"--tp": result.tp, "--ep": result.ep, "--expert-tp": result.expert_tp}
    if result.pp > 1:
        values["--pp"] = result.pp
    if result.prefill_gpus:
        values["--prefill-gpus"] = result.prefill_gpus
        values["--prefill-tp"] = result.prefill_tp
        values["--prefill-ep"] = result.prefill_ep
    flags = [f"{flag} {value}" for flag, value in values.items() if value]
    return " ".join([*flags, f"--concurrency {round(result.concurrency)}"])


def _summary_table(result: RequestsResult) -> Table:
    if result.prefill_gpus:
        gpus = f"{result.prefill_gpus:,} prefill, {result.decode_gpus:,} decode"
    else:
        gpus = f"{result.decode_gpus:,} prefill and decode"
    lengths = f"{result.input_tokens:,.0f} tokens in and {result.output_tokens:,.0f} out on average"
    rows = [
        ["GPUs", f"{gpus}, {result.idle_gpus:,} idle"],
        ["precision", f"{result.precision.upper()} weights, {result.cache_precision.upper()} cache"],
        ["requests counted", f"{result.requests:,}, with {lengths}"],
        [
            "under way",
            f"{result.concurrency:,.1f} on average; a decoding replica has {result.mean_batch:,.1f}",
        ],
        ["KV cache", f"{result.fullest_cache_share:.0%} full at most"],
        ["tokens/s", f"{result.tokens_per_s:,.0f}; likely {_rate_band(result)}"],
        ["tokens/s a GPU", f"{result.tokens_per_s_per_gpu:,.0f}"],
        ["tokens/s a user", f"{result.tokens_per_s_per_user:,.1f}"],
    ]
    return Table("", ["figure", "value"], rows)


def _latency_table(latencies: list[_RequestLatency]) -> Table:
    rows = [
        [
            latency.name,
            *map(format_time, (latency.mean_s, latency.percentiles_s[50])),
            format_time(latency.percentiles_s[99]),
            latency.tail_interval,
            f"{format_time(latency.low_s)} to {format_time(latency.high_s)}",
        ]
        for latency in latencies
    ]
    return Table("", ["time", "mean", "median", "99th percentile", "by chance", "likely mean"], rows)


def _tradeoff_table(result: RequestsResult) -> Table:
    rows = [
        [
            f"{point.tokens_per_s_per_user:,.1f}",
            f"{point.tokens_per_s_per_gpu:,.0f}",
            format_time(point.time_to_first_token_s),
            f"{point.concurrency:,.0f}",
            point.layout,
        ]
        for point in result.curve
    ]
    columns = ["tokens/s a user", "tokens/s a GPU", "first token", "under way", "layout"]
    return Table("The best found at each speed; idle GPUs count", columns, rows)


def _latency_panel(latency: _RequestLatency, has_legend: bool = False) -> Panel:
    """Show the share of the requests that are within each latency."""
    unit, per_s = time_unit(max(latency.percentiles_s))
    marks: list[Mark] = [
        Line("requests", [time_s * per_s for time_s in latency.percentiles_s], PERCENTILES),
        Rule("mean", latency.mean_s * per_s, is_vertical=True, dash="dash"),
        Strip("the mean's error band", latency.low_s * per_s, latency.high_s * per_s),
    ]
    times, percent = (
        Axis(f"time {latency.name} ({unit})", low=0),
        Axis("requests within it (%)", low=0, high=102),
    )
    return Panel("", times, percent, marks, legend="inside" if has_legend else "none")


def _tradeoff_chart(result: RequestsResult, title: str) -> Chart:
    """Show what each GPU serves against what each user gets, with the best layout at each point."""
    rates = [(point.tokens_per_s_per_user, point.tokens_per_s_per_gpu) for point in result.curve]
    for_users, for_gpus = zip(*rates, strict=True)
    marks: list[Mark] = [Line("", for_users, for_gpus, colour=GREY, width=1)]
    for number, layout in enumerate(dict.fromkeys(point.layout for point in result.curve)):
        own = [pair for pair, point in zip(rates, result.curve, strict=True) if point.layout == layout]
        for_users, for_gpus = zip(*own, strict=True)
        marks.append(Points(layout, for_users, for_gpus, **series_style(number), marker_size=7))
    gpus = result.prefill_gpus + result.decode_gpus + result.idle_gpus
    best = [result.tokens_per_s_per_user], [result.tokens_per_s / gpus]
    marks.append(Points("the best within the limits", *best, colour=BLACK, marker_size=14, is_hollow=True))
    axes = Axis("tokens/s for each user", low=0), Axis("tokens/s for each GPU", low=0)
    return Chart(title, [Panel("", *axes, marks, legend="right")], size_inches=(10.5, 4.8))
