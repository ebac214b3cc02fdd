"""A training step, and a ranking of layouts, as answers."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from rackfabric.llm.tables import figures_of
from rackfabric.llm.training.search import SearchResult
from rackfabric.llm.training.step import TrainResult
from rackfabric.present.answer import Answer, Table, counted, drawn_by
from rackfabric.present.describe import where
from rackfabric.present.llm import compute_note, gigabytes
from rackfabric.topology.cluster import Cluster
from rackfabric.units import format_time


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
    return text + f", EP {result.ep}" * (result.ep > 1)


def _options(result: TrainResult) -> str:
    """Return the options with which `train` repeats a result."""
    names = [
        "tp",
        "pp",
        "cp",
        "ep",
        "seq_len",
        "global_batch",
        "micro_batch",
        "interleave",
        "recompute",
        "zero",
    ]
    words = [f"--{name.replace('_', '-')} {getattr(result, name)}" for name in names]
    words += [f"--ranks {result.gpus}"] * (result.idle_gpus > 0)
    words += [f"--precision {result.precision}"] * (result.precision != "bf16")
    return " ".join(words + ["--no-sequence-parallel"] * (not result.sequence_parallel))


def _data(result: TrainResult) -> dict[str, Any]:
    return {key: value for key, value in asdict(result).items() if key != "warnings"}


def train_answer(cluster: Cluster, result: TrainResult, given: Mapping[str, Any]) -> Answer:
    title = f"Training {result.model} on {where(cluster)}"
    parts_s = step_parts_s(result)
    time_rows = [[name, format_time(s), f"{s / result.step_time_s:.1%}"] for name, s in parts_s.items() if s]
    memory = {**result.memory_by_use_bytes, "total": result.memory_bytes_per_gpu}
    memory_rows = [[use, gigabytes(size), f"{size / result.hbm_bytes:.0%}"] for use, size in memory.items()]
    return Answer(
        title=title,
        finding=(
            f"A step takes {format_time(result.step_time_s)} with {_cuts(result)}: "
            f"{result.tokens_per_s:,.0f} tokens/s at {result.mfu:.1%} MFU. Exposed communication is "
            f"{result.exposed_communication_s / result.step_time_s:.1%} of it, and the bubble "
            f"{result.bubble_fraction:.1%}.{' It does not fit in HBM.' * (not result.fits)} "
            f"MFU counts {result.mfu_convention}."
        ),
        data=_data(result),
        rows=[figures_of(result)],
        tables=[
            _summary(result),
            Table("Where the time goes", ["part", "time", "of the step"], time_rows),
            Table(
                f"The fullest GPU, of {gigabytes(result.hbm_bytes)}",
                ["use", "size", "of HBM"],
                memory_rows,
            ),
        ],
        figures={"step": drawn_by("llm", "step", parts_s, result, f"{title}: {_cuts(result)}")},
        clusters=[cluster],
        inputs={"model": result.model, **given},
        warnings=[*result.warnings, *compute_note(cluster)],
    )


def _summary(result: TrainResult) -> Table:
    active = f", {result.active_parameters:,} active" * (result.active_parameters != result.parameters)
    rows = [
        ["parameters", f"{result.parameters:,}{active}"],
        ["GPUs", f"{result.gpus:,} in use, {result.idle_gpus:,} idle"],
        ["layout", f"{_cuts(result)}; interleave {result.interleave}, ZeRO {result.zero}"],
        ["precision", f"{result.precision.upper()}; recompute {result.recompute}"],
        ["a step", f"{result.global_batch:,} sequences of {result.seq_len:,} tokens"],
        ["a replica", f"{counted(result.micro_batches, 'micro-batch')} of {result.micro_batch}"],
        ["tokens/s a GPU", f"{result.tokens_per_s_per_gpu:,.0f}"],
        ["MFU", f"{result.mfu:.1%}"],
        ["data moved by", result.data_mover],
    ]
    return Table("", ["figure", "value"], rows)


def search_answer(cluster: Cluster, found: SearchResult, given: Mapping[str, Any]) -> Answer:
    best = found.layouts[0]
    title = f"The fastest layouts for {best.model} on {where(cluster)}"
    unsettled = (
        f"The search met its limit of work: from rank {found.certain + 1} on, a layout that it did not "
        "simulate may belong in the list. Hold some options to narrow it."
    )
    bars = {
        f"{_cuts(r)}{f', {r.idle_gpus:,} idle' * (r.idle_gpus > 0)}": step_parts_s(r) for r in found.layouts
    }
    columns = ["rank", "TP", "PP", "CP", "EP", "DP", "micro", "chunks", "recompute", "ZeRO", "idle"]
    return Answer(
        title=title,
        finding=(
            f"The best is {_cuts(best)}, with {counted(best.idle_gpus, 'GPU')} idle: "
            f"{best.tokens_per_s:,.0f} tokens/s, or {best.mfu_with_idle:.1%} MFU of all GPUs. "
            f"Run it with {_options(best)}."
        ),
        data={**_data(best), **vars(found), "layouts": [_data(result) for result in found.layouts]},
        rows=[{"rank": rank, **figures_of(result)} for rank, result in enumerate(found.layouts, 1)],
        tables=[
            Table(
                f"{counted(found.considered, 'cut')} considered, {found.simulated:,} simulated; "
                "MFU counts idle GPUs",
                [*columns, "step", "tokens/s", "MFU", "exposed", "bubble", "memory"],
                [_ranked(rank, result) for rank, result in enumerate(found.layouts, 1)],
            )
        ],
        figures={"layouts": drawn_by("llm", "steps", bars, title)},
        clusters=[cluster],
        inputs={"model": best.model, **given},
        warnings=[
            *best.warnings,
            *[unsettled] * (found.certain < len(found.layouts)),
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
