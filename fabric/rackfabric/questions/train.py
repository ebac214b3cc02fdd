"""`train`: time one training step of a language model, with the cluster to itself."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Unpack

from rackfabric.base.errors import InputError
from rackfabric.base.options import BenchOptions, PlotOptions, checked, pick, takes_options
from rackfabric.base.units import format_time
from rackfabric.engine.planning.planner import Planner
from rackfabric.engine.simulation import run_alone
from rackfabric.engine.timeline import Timeline
from rackfabric.jobs.job import Job
from rackfabric.jobs.placement import gpus_alone
from rackfabric.questions.cluster_summary import where
from rackfabric.questions.gains import design_notes, plans_of, protocol_notes, why_faults_help
from rackfabric.questions.notes import extrapolation_note, stranded_notes
from rackfabric.questions.what_if import avoided_gpus, cost_of_faults, headroom, with_other_software
from rackfabric.questions.workload_answers import (
    NO_DETAIL,
    model_answer,
    time_with_band,
    wants_timeline,
    with_run_details,
)
from rackfabric.topology.cluster import Cluster, as_cluster
from rackfabric.view.answer import Answer, KeyFigure
from rackfabric.view.chart import Axis, Bars, Chart, Panel
from rackfabric.view.detail import Detail
from rackfabric.view.result import with_answer
from rackfabric.view.style import BLUE, GREEN, GREY, ORANGE, PALE_GREY, PINK, RED, SKY_BLUE, YELLOW
from rackfabric.view.table import Table
from rackfabric.view.words import counted, time_unit
from rackfabric.workloads.llm.models import ModelSource
from rackfabric.workloads.options import PlacementOptions, TrainOptions
from rackfabric.workloads.results import gigabytes
from rackfabric.workloads.training.step import TrainingStep, TrainResult
from rackfabric.workloads.training.workload import Training

_EXPOSED_COLOURS = {"tensor": ORANGE, "context": GREEN, "expert": RED, "pipeline": PINK, "data": YELLOW}


class TrainArguments(TrainOptions, PlacementOptions, BenchOptions):
    pass


class _TrainKeywords(TrainArguments, PlotOptions):
    pass


@takes_options
def train(cluster: Cluster, model: ModelSource, **options: Unpack[_TrainKeywords]) -> TrainResult:
    """Simulate one training step of a language model.

    If none of `tp`, `pp`, `cp` and `ep` is given, a short search finds the fastest layout, which may leave
    GPUs idle. Otherwise those left out are 1. Data parallelism is the GPUs / (tp x pp x cp).

    Parameters
    ----------
    cluster
        A cluster from `load_cluster`.
    model
        A shipped name, the path of a Hugging Face config.json, or a dict of a config's keys.
    **options
        The layout, and `ranks`, `placement`, `sharing`, `tolerance` and `all_plots`.

    Examples
    --------
    >>> from rackfabric import load_cluster
    >>> train(load_cluster("helios"), "llama-3.1-70b", tp=4, pp=2).dp
    9
    """
    cluster = as_cluster(cluster)
    detail = Detail.for_python(options["all_plots"], cluster.gpus)
    return train_with_answer(cluster, model, options, detail, options["all_plots"] is not False)


def train_with_answer(
    cluster: Cluster,
    model: ModelSource,
    options: Mapping[str, Any],
    detail: Detail,
    compares_software: bool = True,
) -> TrainResult:
    arguments = pick(TrainArguments, options)
    step = _placed_step(cluster, model, arguments)
    timeline = _run(step, arguments, detail)
    result: TrainResult = timeline.jobs[0].summary()

    def step_s(other: TrainingStep) -> float:
        return _run(other, arguments).jobs[0].time_s

    if cluster.faults:
        result = replace(
            result, healthy_time_s=step_s(_placed_step(cluster.without_faults(), model, arguments))
        )
    if compares_software:
        other_s = with_other_software(
            cluster, result.gpus, lambda other: step_s(replace(step, cluster=other))
        )
        result = replace(result, other_software_time_s=other_s)
    answer = step_answer(result, cluster, detail, avoided_gpus(cluster.faults, step.gpus), timeline)
    answer = with_run_details(answer, cluster, timeline, detail)
    return with_answer(result, replace(answer, inputs={"model": result.model, **arguments}))


def train_step(cluster: Cluster, model: ModelSource, options: Mapping[str, Any]) -> TrainResult:
    """Return the figures of `train` without an answer. Options that are left out get their defaults."""
    arguments = pick(TrainArguments, options)
    result: TrainResult = _run(_placed_step(cluster, model, arguments), arguments).jobs[0].summary()
    return result


def _placed_step(cluster: Cluster, model: ModelSource, options: TrainArguments) -> TrainingStep:
    training, ranks = Training(model, **pick(TrainOptions, options)), options["ranks"]
    placement = checked(PlacementOptions, options)["placement"]
    if placement and ranks is None:
        raise InputError("placement says which GPUs a number of ranks takes. Give ranks too.")
    sizes = training.group_sizes(len(cluster.spread_ranks(ranks)))
    gpus = gpus_alone(cluster, ranks, placement or "aligned", sizes)
    return replace(training.on(cluster, gpus), offered_gpus=cluster.gpus)


def _run(step: TrainingStep, options: TrainArguments, detail: Detail = NO_DETAIL) -> Timeline:
    planner = Planner(step.cluster, options["sharing"], options["tolerance"])
    return run_alone(planner, Job(step.kind, step.gpus, workload=step), detailed=wants_timeline(detail))


class TimePart(NamedTuple):
    """A part of a step's time, with its `name` for tables and charts, and its `phrase` for a sentence."""

    name: str
    phrase: str
    colour: str
    time_s: float


def step_parts(result: TrainResult) -> list[TimePart]:
    """Return all parts of a step, compute first and always in the same order."""
    lost = "compute lost to collectives"
    parts = [
        TimePart("compute", "compute", BLUE, result.compute_s),
        TimePart(lost, lost, SKY_BLUE, result.interference_s),
        TimePart("pipeline bubble", "the pipeline bubble", PALE_GREY, result.bubble_s),
    ]
    for kind, time_s in result.exposed_by_parallelism_s.items():
        phrase = f"waiting for {kind}-parallel transfers that no compute hides"
        parts.append(TimePart(f"exposed {kind}-parallel", phrase, _EXPOSED_COLOURS[kind], time_s))
    return parts


def layout_in_words(result: TrainResult) -> str:
    """Return the layout as "TP 8 x PP 2 x DP 4, EP 4 (per-domain)"."""
    degrees = {"TP": result.tp, "PP": result.pp, "CP": result.cp, "DP": result.dp}
    text = " x ".join(f"{name} {size:,}" for name, size in degrees.items() if size > 1 or name == "DP")
    if result.ep > 1:
        text += f", EP {result.ep} ({result.dispatcher})"
    if result.expert_tp not in (0, result.tp):
        text += f", expert TP {result.expert_tp}"
    return text


def gpus_in_words(result: TrainResult) -> str:
    """Return " on 64 of 72 GPUs", or nothing if all are in use."""
    return f" on {result.gpus:,} of {result.gpus + result.idle_gpus:,} GPUs" if result.idle_gpus else ""


def step_answer(
    result: TrainResult,
    cluster: Cluster,
    detail: Detail,
    avoided: Sequence[str] = (),
    timeline: Timeline | None = None,
) -> Answer:
    """Return what the figures of a step tell, without the details of its run. `avoided` are faulty GPUs."""
    subject, step_s = f"{result.model} on {where(cluster)}", result.step_time_s
    times_s = step_s, result.step_time_low_s, result.step_time_high_s
    limit = max(step_parts(result), key=lambda part: part.time_s)
    finding = [
        f"A step takes {time_with_band(*times_s)} with {layout_in_words(result)}{gpus_in_words(result)}: "
        f"{result.tokens_per_s:,.0f} tokens/s at {result.mfu:.1%} MFU.",
        f"It is limited by {limit.phrase}: exposed communication is "
        f"{result.exposed_communication_s / step_s:.1%} of it, and the bubble {result.bubble_fraction:.1%}.",
    ]
    if not result.fits:
        finding.append("It does not fit in HBM.")
    finding += headroom(result.software, "a step", step_s, result.other_software_time_s)
    notes = [extrapolation_note(result.model)] if result.extrapolated else []
    notes += stranded_notes(result.model, result.stranded_gpus)
    run = timeline or Timeline([], [])
    notes += (design_notes(cluster, plans_of(run)) | protocol_notes(run)).values()
    (time_table, time_panel), (memory_table, memory_panel) = _time_by_part(result), _memory_by_use(result)
    point = f"{limit.name} takes {limit.time_s / step_s:.0%} of a step with {layout_in_words(result)}"
    answer = model_answer(result, cluster, detail)
    return replace(
        answer,
        title=f"Training {subject}",
        finding=finding,
        cost_of_faults=cost_of_faults(
            "a step", step_s, result.healthy_time_s, lambda: why_faults_help(cluster, run), avoided
        ),
        doubts=[f"MFU, the share of the GPUs' peak that the model uses, counts {result.mfu_convention}."],
        key_figures=[
            KeyFigure.of_time("time of a step", *times_s),
            KeyFigure.of_rate("tokens a second", result.tokens_per_s, times_s),
            KeyFigure("share of the GPUs' peak (MFU)", f"{result.mfu:.1%}"),
            KeyFigure("memory of the fullest GPU", gigabytes(result.memory_bytes_per_gpu)),
        ],
        tables=[_summary_table(result), time_table, memory_table],
        charts={"step": Chart(f"{subject}: {point}", [time_panel, memory_panel], size_inches=(10.5, 3.9))},
        warnings=[*answer.warnings, *notes],
    )


def _memory_savings(result: TrainResult) -> str:
    recomputed = []
    if result.recompute_modules:
        recomputed.append(result.recompute_modules.replace(",", ", "))
    if result.recompute_layers:
        recomputed.append(f"{counted(result.recompute_layers, 'whole layer')} a stage")
    text = f"recompute {' and '.join(recomputed) or result.recompute}"
    if result.offload_layers:
        text += f"; offload {counted(result.offload_layers, 'layer')} a stage"
    return text


def _summary_table(result: TrainResult) -> Table:
    active = "" if result.active_parameters == result.parameters else f"; {result.active_parameters:,} active"
    rows = [
        ["parameters", f"{result.parameters:,}{active}"],
        ["GPUs", f"{result.gpus:,} in use, {result.idle_gpus:,} idle"],
        ["layout", f"{layout_in_words(result)}; interleave {result.interleave}, ZeRO {result.zero}"],
        ["precision", result.precision.upper()],
        ["memory saved by", _memory_savings(result)],
        ["a step", f"{result.global_batch:,} sequences of {result.seq_len:,} tokens"],
        ["a replica", f"{counted(result.micro_batches, 'micro-batch')} of {result.micro_batch}"],
        ["tokens/s a GPU", f"{result.tokens_per_s_per_gpu:,.0f}"],
        ["MFU", f"{result.mfu:.1%}"],
        ["data moved by", result.data_mover],
    ]
    return Table("", ["figure", "value"], rows)


def _time_by_part(result: TrainResult) -> tuple[Table, Panel]:
    names, _, colours, times_s = zip(*(part for part in step_parts(result) if part.time_s), strict=True)
    shares = [f"{time_s / result.step_time_s:.1%}" for time_s in times_s]
    rows = list(map(list, zip(names, map(format_time, times_s), shares, strict=True)))
    unit, per_s = time_unit(result.step_time_s)
    bars = Bars("", range(len(names)), [s * per_s for s in times_s], colour=list(colours), texts=shares)
    title = f"A step of {format_time(result.step_time_s)}"
    panel = Panel(title, Axis(f"time ({unit})"), Axis(categories=list(names)), [bars])
    return Table("Where the time goes", ["part", "time", "of the step"], rows), panel


def _memory_by_use(result: TrainResult) -> tuple[Table, Panel]:
    sizes_bytes = {**result.memory_by_use_bytes, "total": result.memory_bytes_per_gpu}
    rows = [[use, gigabytes(size), f"{size / result.hbm_bytes:.0%}"] for use, size in sizes_bytes.items()]
    table = Table(f"The fullest GPU, of {gigabytes(result.hbm_bytes)}", ["use", "size", "of HBM"], rows)
    sizes_gb = [size / 1e9 for size in (*sizes_bytes.values(), result.hbm_bytes)]
    colours = [SKY_BLUE] * len(result.memory_by_use_bytes) + [BLUE if result.fits else RED, GREY]
    bars = Bars("", range(len(sizes_gb)), sizes_gb, colour=colours, texts=[f"{gb:,.0f}" for gb in sizes_gb])
    title = f"The fullest GPU {'fits' if result.fits else 'does not fit'}"
    return table, Panel(title, Axis("memory (GB)"), Axis(categories=[*sizes_bytes, "HBM"]), [bars])
