"""The answer of `serve` at a fixed batch."""

from collections.abc import Sequence
from math import inf

import numpy as np

from rackfabric.base.units import format_size, format_time
from rackfabric.questions.cluster_summary import summary_of, where
from rackfabric.questions.what_if import headroom
from rackfabric.questions.workload_answers import efficiency_notes, json_data
from rackfabric.topology.cluster import Cluster
from rackfabric.view.answer import Answer, KeyFigure
from rackfabric.view.chart import Axis, Bars, Chart, Label, Line, Mark, Panel, Points
from rackfabric.view.detail import Detail
from rackfabric.view.style import BLUE, GREEN, GREY, ORANGE, PALE_GREY, series_style
from rackfabric.view.table import Table
from rackfabric.view.words import band_in_words, counted, time_unit
from rackfabric.workloads.results import gigabytes
from rackfabric.workloads.serving.fixed_batch import DecodePoint, ServeResult

_LIMIT_NAMES = {"hbm": "HBM", "compute": "compute", "network": "the network", "launch": "kernel launches"}
_LABEL_GAP = 0.05  # of the panel's height. Labels any closer would touch.


def fixed_batch_answer(result: ServeResult, cluster: Cluster, detail: Detail) -> Answer:
    title = f"Serving {result.model} on {where(cluster)}"
    layout = f"TP {result.tp}"
    if result.ep > 1:
        layout += f", EP {result.ep} ({result.dispatcher})"
    token_s = result.time_per_token_s, result.time_per_token_low_s, result.time_per_token_high_s
    panels = [_throughput_panel(result), _shares_panel(result.curve)]
    finding = _finding(result, layout)
    return Answer(
        title=title,
        finding=finding,
        headline_sentences=len(finding),
        key_figures=[
            KeyFigure.of_time("first token", result.time_to_first_token_s),
            KeyFigure.of_time("each later token", *token_s),
            KeyFigure.of_rate("tokens a second for each GPU", result.tokens_per_s_per_gpu, token_s),
        ],
        data=json_data(result),
        rows=result.rows,
        tables=[_summary_table(result), _curve_table(result.curve)],
        charts={"throughput": Chart(f"{title}: {layout}, context {result.context:,}", panels)},
        clusters=[summary_of(cluster, detail)],
        warnings=[*result.warnings, *efficiency_notes(cluster)],
    )


def _finding(result: ServeResult, layout: str) -> list[str]:
    first, later = format_time(result.time_to_first_token_s), format_time(result.time_per_token_s)
    if band := band_in_words(result.time_per_token_low_s, result.time_per_token_high_s):
        later += f" (likely {band})"
    unfit = "" if result.fits else ", and does not fit in HBM"
    finding = [
        f"With {layout} and a batch of {result.batch:,}, the first token takes {first} and each later one "
        f"{later}: {result.tokens_per_s_per_gpu:,.0f} tokens/s a GPU.",
        f"Decoding is limited by {_LIMIT_NAMES[result.limited_by]}{unfit}.",
    ]
    if result.tokens_per_s > 1.001 * result.replicas * result.batch / result.time_per_token_s:
        finding.append("The times are the slowest group's, and tokens/s counts each group at its own pace.")
    return finding + headroom(
        result.software, "a token", result.time_per_token_s, result.other_software_time_s
    )


def _summary_table(result: ServeResult) -> Table:
    if result.prefill_gpus:
        gpus = f"{result.prefill_gpus:,} prefill, {result.decode_gpus:,} decode"
        transfer = f"{format_size(result.kv_transfer_bytes)} a prompt, in {format_time(result.kv_transfer_s)}"
    else:
        gpus, transfer = f"{result.decode_gpus:,} prefill and decode in turn", "none without --prefill-racks"
    prefill = f"{result.context:,} tokens in {format_time(result.prefill_s)}"
    band = f"{format_time(result.time_per_token_low_s)} to {format_time(result.time_per_token_high_s)}"
    cache = gigabytes(result.kv_cache_bytes_per_gpu)
    rows = [
        ["parameters", f"{result.parameters:,} in {result.precision.upper()}"],
        ["GPUs", f"{gpus}, {result.idle_gpus:,} idle; {counted(result.replicas, 'replica')}"],
        ["prefill", f"{prefill}, {result.prefill_tokens_per_s_per_gpu:,.0f} tokens/s a GPU"],
        ["cache transfer", transfer],
        ["decode", f"{result.tokens_per_s:,.0f} tokens/s in all"],
        ["likely time per token", band],
        ["weights a GPU", f"{gigabytes(result.weight_bytes_per_gpu)} of {gigabytes(result.hbm_bytes)}"],
        ["KV cache a GPU", f"{cache}; the largest batch is {result.max_batch:,}"],
    ]
    return Table("", ["figure", "value"], rows)


def _curve_table(curve: Sequence[DecodePoint]) -> Table:
    rows = [
        {
            "batch": f"{point.batch:,}",
            "time per token": format_time(point.time_per_token_s),
            "tokens/s a user": f"{point.tokens_per_s_per_user:,.1f}",
            "tokens/s a GPU": f"{point.tokens_per_s_per_gpu:,.0f}",
            "compute": f"{point.compute_s / point.time_per_token_s:.0%}",
            "HBM": f"{point.hbm_s / point.time_per_token_s:.0%}",
            "network": f"{point.network_s / point.time_per_token_s:.0%}",
            "launches": f"{point.launch_s / point.time_per_token_s:.0%}",
            "limited by": _LIMIT_NAMES[point.limited_by] + ("" if point.fits else " (does not fit)"),
        }
        for point in curve
    ]
    return Table("Decoding, by sequences a replica", list(rows[0]), [list(row.values()) for row in rows])


def _throughput_panel(result: ServeResult) -> Panel:
    """Show throughput against latency as the batch grows."""
    curve = result.curve
    unit, per_s = time_unit(max(point.time_per_token_s for point in curve))
    times = [point.time_per_token_s * per_s for point in curve]
    rates = [point.tokens_per_s_per_gpu for point in curve]
    marks: list[Mark] = [Line("", times, rates, colour=GREY, width=1)]
    for limit, fits in dict.fromkeys((point.limited_by, point.fits) for point in curve):
        chosen = [n for n, point in enumerate(curve) if (point.limited_by, point.fits) == (limit, fits)]
        points = Points(
            f"limited by {_LIMIT_NAMES[limit]}",
            [times[n] for n in chosen],
            [rates[n] for n in chosen],
            **series_style(list(_LIMIT_NAMES).index(limit)),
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
        title if result.fits else f"{title}; hollow does not fit",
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
        ("kernel launches", PALE_GREY, [point.launch_s for point in curve]),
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
