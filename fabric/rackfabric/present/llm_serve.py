"""A model's inference as an answer."""

from dataclasses import asdict

from rackfabric.base.units import format_size, format_time
from rackfabric.present.answer import Answer, KeyFigure, Table, counted, drawn_by
from rackfabric.present.describe import where
from rackfabric.present.llm import compute_note, gigabytes
from rackfabric.present.traces import Details
from rackfabric.questions.simulate import RunSource
from rackfabric.results import source_of
from rackfabric.workloads.serving.result import DecodePoint, ServeResult

_LIMITS = {"compute": "compute", "hbm": "HBM", "network": "the network"}


def serve_answer(result: ServeResult) -> Answer:
    source: RunSource = source_of(result)
    cluster = source.recipe.cluster()
    title = f"Serving {result.model} on {where(cluster)}"
    details = Details(cluster, source.timeline, title)
    cuts = f"TP {result.tp}, EP {result.ep}" if result.ep > 1 else f"TP {result.tp}"
    columns = [
        "batch",
        "time per token",
        "tokens/s a user",
        "tokens/s a GPU",
        "compute",
        "HBM",
        "network",
        "launches",
    ]
    first, later = format_time(result.time_to_first_token_s), format_time(result.time_per_token_s)
    launches_lead = result.launch_s > max(result.compute_s, result.hbm_s, result.network_s)
    limit = _LIMITS[result.limited_by]
    why = (
        f"Kernel launches take the most time, and {limit} comes next."
        if launches_lead
        else f"It is limited by {limit}."
    )
    token_s = result.time_per_token_s, result.time_per_token_low_s, result.time_per_token_high_s
    return Answer(
        title=title,
        finding=(
            f"With {cuts} and a batch of {result.batch:,}, the first token takes {first} and each later one "
            f"{later}: {result.tokens_per_s_per_gpu:,.0f} tokens/s a GPU. {why}"
            f"{'' if result.fits else ' It does not fit in HBM.'}"
        ),
        key_figures=[
            KeyFigure.of_time("first token", result.time_to_first_token_s),
            KeyFigure.of_time("each later token", *token_s),
            KeyFigure.of_rate("tokens a second for each GPU", result.tokens_per_s_per_gpu, token_s),
        ],
        data={key: value for key, value in asdict(result).items() if key != "warnings"},
        rows=result.rows,
        tables=[
            _summary(result),
            Table(
                "Decoding, by sequences a replica", [*columns, "limited by"], list(map(_cells, result.curve))
            ),
        ],
        figures={
            "throughput": drawn_by(
                "llm", "throughput", result, f"{title}: {cuts}, context {result.context:,}"
            ),
            **details.figures(),
        },
        files=details.files(),
        load_map=details.load_map,
        clusters=[cluster],
        inputs={"model": result.model},
        warnings=[*result.warnings, *compute_note(cluster)],
    )


def _summary(result: ServeResult) -> Table:
    if result.prefill_gpus:
        gpus = f"{result.prefill_gpus:,} prefill, {result.decode_gpus:,} decode"
        transfer = f"{format_size(result.kv_transfer_bytes)} a prompt, in {format_time(result.kv_transfer_s)}"
    else:
        gpus, transfer = f"{result.decode_gpus:,} prefill and decode in turn", "none without --prefill-racks"
    rows = [
        ["parameters", f"{result.parameters:,} in {result.precision.upper()}"],
        ["GPUs", f"{gpus}, {result.idle_gpus:,} idle; {counted(result.replicas, 'replica')}"],
        [
            "prefill",
            f"{result.context:,} tokens in {format_time(result.prefill_s)}, "
            f"{result.prefill_tokens_per_s_per_gpu:,.0f} tokens/s a GPU",
        ],
        ["cache transfer", transfer],
        ["decode", f"{result.tokens_per_s:,.0f} tokens/s in all"],
        [
            "likely time per token",
            f"{format_time(result.time_per_token_low_s)} to {format_time(result.time_per_token_high_s)}",
        ],
        ["weights a GPU", f"{gigabytes(result.weight_bytes_per_gpu)} of {gigabytes(result.hbm_bytes)}"],
        [
            "KV cache a GPU",
            f"{gigabytes(result.kv_cache_bytes_per_gpu)}; the largest batch is {result.max_batch:,}",
        ],
    ]
    return Table("", ["figure", "value"], rows)


def _cells(point: DecodePoint) -> list[str]:
    return [
        f"{point.batch:,}",
        format_time(point.time_per_token_s),
        f"{point.tokens_per_s_per_user:,.1f}",
        f"{point.tokens_per_s_per_gpu:,.0f}",
        *(
            f"{part_s / point.time_per_token_s:.0%}"
            for part_s in (point.compute_s, point.hbm_s, point.network_s, point.launch_s)
        ),
        _LIMITS[point.limited_by] + ("" if point.fits else " (does not fit)"),
    ]
