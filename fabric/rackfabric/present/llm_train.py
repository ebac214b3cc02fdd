"""A training step, and a ranking of layouts, as answers."""

from dataclasses import asdict
from typing import Any

from rackfabric.base.options.declare import declared_in, flags_of
from rackfabric.base.units import format_time
from rackfabric.present.answer import Answer, KeyFigure, Table, counted, drawn_by
from rackfabric.present.describe import where
from rackfabric.present.llm import compute_note, gigabytes
from rackfabric.present.traces import Details
from rackfabric.questions.notes import extrapolation_note, stranded_notes
from rackfabric.questions.simulate import RunSource
from rackfabric.results import source_of
from rackfabric.workloads.llm.options import TrainOptions
from rackfabric.workloads.training.result import TrainResult
from rackfabric.workloads.training.search import SearchResult


def step_parts_s(result: TrainResult) -> dict[str, float]:
    """Return the parts of a step under the names that people see, always in one order."""
    return {
        "compute": result.compute_s,
        "compute lost to collectives": result.interference_s,
        "pipeline bubble": result.bubble_s,
        **{f"exposed {kind}-parallel": time_s for kind, time_s in result.exposed_by_parallelism_s.items()},
    }


def _cuts(result: TrainResult) -> str:
    sizes = {"TP": result.tp, "PP": result.pp, "CP": result.cp, "DP": result.dp}
    text = " x ".join(f"{name} {size:,}" for name, size in sizes.items() if size > 1 or name == "DP")
    folded = f", expert TP {result.expert_tp}" * (result.expert_tp not in (0, result.tp))
    return text + f", EP {result.ep}" * (result.ep > 1) + folded


def _options(result: TrainResult) -> str:
    """Return the options with which `train` repeats a result."""
    words = []
    for name, value in result.options.items():
        option = declared_in(TrainOptions)[name][1]
        [flag] = flags_of(name, option)
        if value != option.default:
            words.append(
                flag
                if value is True
                else flag.replace("--", "--no-")
                if value is False
                else f"{flag} {value}"
            )
    if result.idle_gpus:
        words.append(f"--ranks {result.gpus}")
    return " ".join(words)


def _data(result: TrainResult) -> dict[str, Any]:
    return {key: value for key, value in asdict(result).items() if key != "warnings"}


def _key_figures(result: TrainResult) -> list[KeyFigure]:
    step_s = result.step_time_s, result.step_time_low_s, result.step_time_high_s
    return [
        KeyFigure.of_time("time of a step", *step_s),
        KeyFigure.of_rate("tokens a second", result.tokens_per_s, step_s),
        KeyFigure("share of the GPUs' peak (MFU)", f"{result.mfu:.1%}"),
        KeyFigure("memory of the fullest GPU", gigabytes(result.memory_bytes_per_gpu)),
    ]


def _where_time_goes(parts_s: dict[str, float], step_s: float) -> str:
    name, lost_s = max(
        ((name, s) for name, s in parts_s.items() if name != "compute"), key=lambda part: part[1]
    )
    text = f"The GPUs compute for {parts_s['compute'] / step_s:.1%} of the step."
    if not lost_s:
        return text
    name = name.replace("pipeline", "the pipeline") if name.endswith("bubble") else name
    if name.startswith("exposed"):
        name = f"waiting for {name.removeprefix('exposed ')} transfers that no compute hides"
    return f"{text} The largest other part, at {lost_s / step_s:.1%}, is {name}."


def train_answer(result: TrainResult) -> Answer:
    source: RunSource = source_of(result)
    cluster = source.recipe.cluster()
    title = f"Training {result.model} on {where(cluster)}"
    parts_s, details = step_parts_s(result), Details(cluster, source.timeline, title)
    notes = [extrapolation_note(result.model)] if result.extrapolated else []
    notes += stranded_notes(result.model, result.stranded_gpus)
    time_rows = [[name, format_time(s), f"{s / result.step_time_s:.1%}"] for name, s in parts_s.items() if s]
    memory = {**result.memory_by_use_bytes, "total": result.memory_bytes_per_gpu}
    memory_rows = [[use, gigabytes(size), f"{size / result.hbm_bytes:.0%}"] for use, size in memory.items()]
    return Answer(
        title=title,
        finding=(
            f"A step takes {format_time(result.step_time_s)} with {_cuts(result)}: "
            f"{result.tokens_per_s:,.0f} tokens/s at {result.mfu:.1%} MFU. Exposed communication is "
            f"{result.exposed_communication_s / result.step_time_s:.1%} of it, and the bubble "
            f"{result.bubble_fraction:.1%}.{'' if result.fits else ' It does not fit in HBM.'}"
        ),
        reasons=[_where_time_goes(parts_s, result.step_time_s)],
        doubts=[f"MFU, the share of the GPUs' peak that the model uses, counts {result.mfu_convention}."],
        key_figures=_key_figures(result),
        data=_data(result),
        rows=result.rows,
        tables=[
            _summary(result),
            Table("Where the time goes", ["part", "time", "of the step"], time_rows),
            Table(
                f"The fullest GPU, of {gigabytes(result.hbm_bytes)}",
                ["use", "size", "of HBM"],
                memory_rows,
            ),
        ],
        figures={
            "step": drawn_by("llm", "step", parts_s, result, f"{title}: {_cuts(result)}"),
            **details.figures(),
        },
        files=details.files(),
        load_map=details.load_map,
        clusters=[cluster],
        inputs={"model": result.model},
        warnings=[*result.warnings, *notes, *compute_note(cluster)],
    )


def _savings(result: TrainResult) -> str:
    again = [result.recompute_modules.replace(",", ", ")] * bool(result.recompute_modules)
    again += [f"{counted(result.recompute_layers, 'whole layer')} a stage"] * bool(result.recompute_layers)
    offloaded = f"; offload {counted(result.offload_layers, 'layer')} a stage" * bool(result.offload_layers)
    return f"recompute {' and '.join(again) or result.recompute}{offloaded}"


def _summary(result: TrainResult) -> Table:
    active = "" if result.active_parameters == result.parameters else f", {result.active_parameters:,} active"
    rows = [
        ["parameters", f"{result.parameters:,}{active}"],
        ["GPUs", f"{result.gpus:,} in use, {result.idle_gpus:,} idle"],
        ["layout", f"{_cuts(result)}; interleave {result.interleave}, ZeRO {result.zero}"],
        ["precision", result.precision.upper()],
        ["memory saved by", _savings(result)],
        ["a step", f"{result.global_batch:,} sequences of {result.seq_len:,} tokens"],
        ["a replica", f"{counted(result.micro_batches, 'micro-batch')} of {result.micro_batch}"],
        [
            "likely step time",
            f"{format_time(result.step_time_low_s)} to {format_time(result.step_time_high_s)}",
        ],
        ["tokens/s a GPU", f"{result.tokens_per_s_per_gpu:,.0f}"],
        ["MFU", f"{result.mfu:.1%}"],
        ["data moved by", result.data_mover],
    ]
    return Table("", ["figure", "value"], rows)


def search_answer(found: SearchResult) -> Answer:
    best, cluster = found.layouts[0], source_of(found).cluster()
    title = f"The fastest layouts for {best.model} on {where(cluster)}"
    unsettled = (
        f"The search met its limit of work: from rank {found.certain + 1} on, a layout that it did not "
        "simulate may belong in the list. Hold some options to narrow it."
    )
    bars = {
        f"{_cuts(r)}, {r.idle_gpus:,} idle" if r.idle_gpus else _cuts(r): step_parts_s(r)
        for r in found.layouts
    }
    columns = ["rank", "TP", "PP", "CP", "EP", "DP", "micro", "chunks", "recompute", "ZeRO", "idle"]
    return Answer(
        title=title,
        finding=(
            f"The best is {_cuts(best)}, with {counted(best.idle_gpus, 'GPU')} idle: "
            f"{best.tokens_per_s:,.0f} tokens/s, or {best.mfu_with_idle:.1%} MFU of all GPUs. "
            f"Run it with {_options(best)}."
        ),
        key_figures=_key_figures(best),
        data={**_data(best), **vars(found), "layouts": [_data(result) for result in found.layouts]},
        rows=found.rows,
        tables=[
            Table(
                f"{counted(found.considered, 'cut')} considered, {found.simulated:,} simulated; "
                "MFU counts idle GPUs",
                [*columns, "step", "tokens/s", "MFU", "exposed", "bubble", "memory"],
                [_ranked(rank, result) for rank, result in enumerate(found.layouts, 1)],
                spare=["bubble", "exposed", "idle", "memory"],
            )
        ],
        figures={"layouts": drawn_by("llm", "steps", bars, title)},
        clusters=[cluster],
        inputs={"model": best.model},
        warnings=[
            *best.warnings,
            *([unsettled] if found.certain < len(found.layouts) else []),
            *compute_note(cluster),
        ],
    )


def _ranked(rank: int, r: TrainResult) -> list[str]:
    return [
        *map(
            str,
            (
                rank,
                r.tp,
                r.pp,
                r.cp,
                r.ep,
                r.dp,
                r.micro_batch,
                r.interleave,
                r.recompute,
                r.zero,
                r.idle_gpus,
            ),
        ),
        format_time(r.step_time_s),
        f"{r.tokens_per_s:,.0f}",
        *(
            f"{share:.1%}"
            for share in (r.mfu_with_idle, r.exposed_communication_s / r.step_time_s, r.bubble_fraction)
        ),
        gigabytes(r.memory_bytes_per_gpu),
    ]
