"""A service under a load of requests as an answer."""

from dataclasses import asdict

from rackfabric.base.units import format_time
from rackfabric.present.answer import Answer, KeyFigure, Table, drawn_by
from rackfabric.present.describe import where
from rackfabric.present.llm import compute_note
from rackfabric.present.traces import Details
from rackfabric.questions.simulate import RunSource
from rackfabric.results import source_of
from rackfabric.workloads.serving.requests import RequestsResult

_LATENCIES = {"time_to_first_token": "to the first token", "time_per_token": "for each later token"}


def requests_answer(result: RequestsResult) -> Answer:
    source: RunSource = source_of(result)
    cluster = source.recipe.cluster()
    title = f"Serving requests to {result.model} on {where(cluster)}"
    details, data = Details(cluster, source.timeline, title), asdict(result)
    del data["warnings"]
    data["curve"] = [point._asdict() for point in result.curve]
    figures = {"latencies": drawn_by("llm", "latencies", result, title), **details.figures()}
    tables = [_summary(result), _latencies(result)]
    if result.curve:
        figures = {"tradeoff": drawn_by("llm", "tradeoff", result, title), **figures}
        tables.append(_curve(result))
    advice = f" Run it with {_options(result)}." if result.curve else ""
    return Answer(
        title=title,
        finding=(
            f"{'The best that was found is' if result.curve else 'The layout is'} {result.layout}. It serves "
            f"{result.requests_per_s:,.1f} requests and {result.tokens_per_s:,.0f} tokens a second. On "
            "average the "
            f"first token takes {format_time(result.time_to_first_token_s)}, and each later one "
            f"{format_time(result.time_per_token_s)}.{advice}"
        ),
        key_figures=[
            KeyFigure(
                "tokens a second",
                f"{result.tokens_per_s:,.0f}",
                f"likely {result.tokens_per_s_low:,.0f} to {result.tokens_per_s_high:,.0f}"
                * (result.tokens_per_s_high > result.tokens_per_s_low),
            ),
            KeyFigure.of_time(
                "first token, on average",
                result.time_to_first_token_s,
                result.time_to_first_token_low_s,
                result.time_to_first_token_high_s,
            ),
            KeyFigure.of_time(
                "each later token",
                result.time_per_token_s,
                result.time_per_token_low_s,
                result.time_per_token_high_s,
            ),
        ],
        short=[_latencies(result)],
        data=data,
        rows=result.rows,
        tables=tables,
        figures=figures,
        files=details.files(),
        load_map=details.load_map,
        clusters=[cluster],
        inputs={"model": result.model},
        warnings=[*result.warnings, *compute_note(cluster)],
    )


def _options(result: RequestsResult) -> str:
    names = [
        "tp",
        "ep",
        "expert_tp",
        *("prefill_gpus", "prefill_tp", "prefill_ep") * bool(result.prefill_gpus),
    ]
    flags = [f"--{name.replace('_', '-')} {value}" for name in names if (value := getattr(result, name))]
    return " ".join([*flags, f"--concurrency {round(result.concurrency)}"])


def _summary(result: RequestsResult) -> Table:
    pools = f"{result.prefill_gpus:,} prefill, {result.decode_gpus:,} decode"
    rows = [
        [
            "GPUs",
            f"{pools if result.prefill_gpus else f'{result.decode_gpus:,} prefill and decode'}, "
            f"{result.idle_gpus:,} idle",
        ],
        ["precision", f"{result.precision.upper()} weights, {result.cache_precision.upper()} cache"],
        [
            "requests counted",
            f"{result.requests:,}, with {result.input_tokens:,.0f} tokens in and "
            f"{result.output_tokens:,.0f} out on average",
        ],
        [
            "under way",
            f"{result.concurrency:,.1f} on average; a decoding replica has {result.mean_batch:,.1f}",
        ],
        ["KV cache", f"{result.fullest_cache_share:.0%} full at most"],
        [
            "tokens/s",
            f"{result.tokens_per_s:,.0f}; likely {result.tokens_per_s_low:,.0f} to "
            f"{result.tokens_per_s_high:,.0f}",
        ],
        ["tokens/s a GPU", f"{result.tokens_per_s_per_gpu:,.0f}"],
        ["tokens/s a user", f"{result.tokens_per_s_per_user:,.1f}"],
    ]
    return Table("", ["figure", "value"], rows)


def _latencies(result: RequestsResult) -> Table:
    rows = []
    for key, name in _LATENCIES.items():
        *times, low, high = (
            format_time(getattr(result, f"{key}{word}_s"))
            for word in ("", "_median", "_p99", "_low", "_high")
        )
        rows.append([name, *times, f"{low} to {high}"])
    return Table("", ["time", "mean", "median", "99th percentile", "likely mean"], rows)


def _curve(result: RequestsResult) -> Table:
    rows = [
        [
            f"{p.tokens_per_s_per_user:,.1f}",
            f"{p.tokens_per_s_per_gpu:,.0f}",
            format_time(p.time_to_first_token_s),
            f"{p.concurrency:,.0f}",
            p.layout,
        ]
        for p in result.curve
    ]
    columns = ["tokens/s a user", "tokens/s a GPU", "first token", "under way", "layout"]
    return Table("The best found at each speed; idle GPUs count", columns, rows)
