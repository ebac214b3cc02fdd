"""The answer of `serve`, at a fixed batch or under a load of requests."""

from collections.abc import Sequence
from dataclasses import replace

from rackfabric.base.units import format_size, format_time
from rackfabric.questions.cluster_summary import where
from rackfabric.questions.serve.charts import latencies_chart, throughput_chart, tradeoff_chart
from rackfabric.questions.what_if import headroom
from rackfabric.questions.workload_answers import model_answer, time_with_band
from rackfabric.topology.cluster import Cluster
from rackfabric.view.answer import Answer, KeyFigure
from rackfabric.view.detail import Detail
from rackfabric.view.table import Table
from rackfabric.view.words import band_in_words, counted
from rackfabric.workloads.results import LIMIT_NAMES, gigabytes
from rackfabric.workloads.serving.deployment import DeploymentResult
from rackfabric.workloads.serving.fixed_batch import DecodePoint, ServeResult
from rackfabric.workloads.serving.requests import RequestsResult


def serving_answer(result: ServeResult | RequestsResult, cluster: Cluster, detail: Detail) -> Answer:
    subject = f"{result.model} on {where(cluster)}"
    common = model_answer(result, cluster, detail)
    if isinstance(result, ServeResult):
        answer = _at_fixed_batch(common, result, subject)
    else:
        answer = _under_load(common, result, subject)
    other_s = result.other_software_time_s
    finding = [*answer.finding, *headroom(result.software, "a token", result.time_per_token_s, other_s)]
    average = ", on average" if isinstance(result, RequestsResult) else ""
    latencies = [
        KeyFigure.of_time(f"first token{average}", *result.first_token),
        KeyFigure.of_time(f"each later token{average}", *result.later_token),
    ]
    return replace(
        answer,
        finding=finding,
        headline_sentences=len(finding),
        key_figures=[*answer.key_figures, *latencies],
    )


def _summary_table(result: DeploymentResult, own_rows: list[list[str]]) -> Table:
    if result.prefill_gpus:
        gpus = f"{result.prefill_gpus:,} prefill, {result.decode_gpus:,} decode"
    else:
        gpus = f"{result.decode_gpus:,} prefill and decode"
    rows = [
        ["GPUs", f"{gpus}, {result.idle_gpus:,} idle"],
        ["precision", f"{result.precision.upper()} weights, {result.cache_precision.upper()} cache"],
    ]
    return Table("", ["figure", "value"], [*rows, *own_rows])


# At a fixed batch.


def _at_fixed_batch(answer: Answer, result: ServeResult, subject: str) -> Answer:
    later_s = result.later_token
    finding = [
        f"With {result.layout} and a batch of {result.batch:,}, the first token takes "
        f"{format_time(result.time_to_first_token_s)} and each later one {time_with_band(*later_s)}: "
        f"{result.tokens_per_s_per_gpu:,.0f} tokens/s a GPU.",
        f"Decoding is limited by {LIMIT_NAMES[result.limited_by]}.",
    ]
    if not result.fits:
        finding.append("It does not fit in HBM.")
    if result.tokens_per_s > 1.001 * result.replicas * result.batch / result.time_per_token_s:
        finding.append("The times are the slowest group's, and tokens/s counts each group at its own pace.")
    return replace(
        answer,
        title=f"Serving {subject}",
        finding=finding,
        key_figures=[KeyFigure.of_rate("tokens a second for each GPU", result.tokens_per_s_per_gpu, later_s)],
        tables=[_summary_table(result, _fixed_batch_rows(result)), _curve_table(result.curve)],
        charts={"throughput": throughput_chart(result, subject)},
    )


def _fixed_batch_rows(result: ServeResult) -> list[list[str]]:
    transfer = "none, since prefill has no pool of its own"
    if result.prefill_gpus:
        transfer = f"{format_size(result.kv_transfer_bytes)} a prompt, in {format_time(result.kv_transfer_s)}"
    prefill = f"{result.context:,} tokens in {format_time(result.prefill_s)}"
    cache = gigabytes(result.kv_cache_bytes_per_gpu)
    return [
        ["parameters", f"{result.parameters:,}"],
        ["prefill", f"{prefill}, {result.prefill_tokens_per_s_per_gpu:,.0f} tokens/s a GPU"],
        ["cache transfer", transfer],
        ["decode", f"{result.tokens_per_s:,.0f} tokens/s on {counted(result.replicas, 'replica')}"],
        ["weights a GPU", f"{gigabytes(result.weight_bytes_per_gpu)} of {gigabytes(result.hbm_bytes)}"],
        ["KV cache a GPU", f"{cache}; the largest batch is {result.max_batch:,}"],
    ]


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
            "limited by": LIMIT_NAMES[point.limited_by] + ("" if point.fits else " (does not fit)"),
        }
        for point in curve
    ]
    return Table("Decoding, by sequences a replica", list(rows[0]), [list(row.values()) for row in rows])


# Under a load.


def _under_load(answer: Answer, result: RequestsResult, subject: str) -> Answer:
    rate_band = ""
    if result.tokens_per_s_high > result.tokens_per_s_low:
        rate_band = f"{result.tokens_per_s_low:,.0f} to {result.tokens_per_s_high:,.0f}"
    latencies = _latency_table(result)
    tables = [_summary_table(result, _load_rows(result, rate_band)), latencies]
    charts = {"latencies": latencies_chart(result, subject)}
    if result.curve:
        tables.append(_tradeoff_table(result))
        charts = {"tradeoff": tradeoff_chart(result, subject), **charts}
    data = {**answer.data, "curve": [point._asdict() for point in result.curve]}
    del data["input_notes"]  # They are among the answer's notes.
    return replace(
        answer,
        title=f"Serving requests to {subject}",
        finding=_finding_under_load(result),
        key_figures=[KeyFigure("tokens a second", f"{result.tokens_per_s:,.0f}", band=rate_band)],
        data=data,
        tables=tables,
        short_tables=[latencies],
        charts=charts,
        warnings=[*result.input_notes, *answer.warnings],
    )


def _finding_under_load(result: RequestsResult) -> list[str]:
    layout = f"The best that was found, {result.layout}," if result.curve else f"With {result.layout}, it"
    finding = [
        f"{layout} serves {result.requests_per_s:,.1f} requests and {result.tokens_per_s:,.0f} tokens a "
        "second.",
        f"On average the first token takes {time_with_band(*result.first_token)}, and each later one "
        f"{time_with_band(*result.later_token)}.",
    ]
    if result.overloaded:
        return ["This load never settles, so its waits depend on how long it lasts.", *finding]
    if result.curve:
        return [*finding, f"Run it with {_flags(result)}."]
    tail = format_time(result.time_to_first_token_p99_s)
    if interval := _tail_intervals(result)[0]:
        tail += f" ({interval} by chance)"
    unsettled = "" if result.settled else ", but that has not settled"
    return [*finding, f"For 99% of requests the first token comes within {tail}{unsettled}."]


def _tail_intervals(result: RequestsResult) -> list[str]:
    """Return how far chance could move each latency's 99th percentile, or "" where that is not known."""
    ends_s = (
        (result.time_to_first_token_p99_low_s, result.time_to_first_token_p99_high_s),
        (result.time_per_token_p99_low_s, result.time_per_token_p99_high_s),
    )
    return [band_in_words(low_s or 0.0, high_s or 0.0) for low_s, high_s in ends_s]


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


def _load_rows(result: RequestsResult, rate_band: str) -> list[list[str]]:
    lengths = f"{result.input_tokens:,.0f} tokens in and {result.output_tokens:,.0f} out on average"
    batch = f"a decoding replica has {result.mean_batch:,.1f}"
    return [
        ["requests counted", f"{result.requests:,}, with {lengths}"],
        ["under way", f"{result.concurrency:,.1f} on average; {batch}"],
        ["KV cache", f"{result.fullest_cache_share:.0%} full at most"],
        ["tokens/s", f"{result.tokens_per_s:,.0f}" + (f"; likely {rate_band}" if rate_band else "")],
        ["tokens/s a GPU", f"{result.tokens_per_s_per_gpu:,.0f}"],
        ["tokens/s a user", f"{result.tokens_per_s_per_user:,.1f}"],
    ]


def _latency_table(result: RequestsResult) -> Table:
    """The band of each mean is in the finding."""
    first = (
        result.time_to_first_token_s,
        result.time_to_first_token_median_s,
        result.time_to_first_token_p99_s,
    )
    later = result.time_per_token_s, result.time_per_token_median_s, result.time_per_token_p99_s
    rows = [
        ["to the first token", *map(format_time, first)],
        ["for each later token", *map(format_time, later)],
    ]
    columns = ["time", "mean", "median", "99th percentile"]
    if any(intervals := _tail_intervals(result)):
        columns.append("by chance")
        rows = [[*row, interval] for row, interval in zip(rows, intervals, strict=True)]
    return Table("", columns, rows)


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
