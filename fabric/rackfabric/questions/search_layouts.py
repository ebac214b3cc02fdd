"""`search_layouts`: rank the training layouts of a language model."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Unpack

import numpy as np

from rackfabric.base.arrays import Ints
from rackfabric.base.options import checked, declared_in, flags_of, pick, takes_options
from rackfabric.base.units import format_time
from rackfabric.engine.planning.planner import Planner
from rackfabric.jobs.placement import gpus_alone
from rackfabric.questions.cluster_summary import summary_of, where
from rackfabric.questions.train import (
    TrainArguments,
    gpus_in_words,
    layout_in_words,
    step_answer,
    step_parts,
    train_step,
)
from rackfabric.questions.what_if import avoided_gpus
from rackfabric.questions.workload_answers import NO_DETAIL, efficiency_notes
from rackfabric.topology.cluster import Cluster, as_cluster
from rackfabric.view.answer import Answer
from rackfabric.view.chart import Axis, Bars, Chart, Label, Mark, Panel
from rackfabric.view.detail import Detail
from rackfabric.view.result import with_answer
from rackfabric.view.table import Table
from rackfabric.view.words import counted, time_unit
from rackfabric.workloads.llm.models import ModelSource, read_model
from rackfabric.workloads.options import PlacementOptions, SearchOptions, TrainOptions
from rackfabric.workloads.results import gigabytes
from rackfabric.workloads.training.layout import TrainSettings, given_layout
from rackfabric.workloads.training.search import SearchResult, rank_layouts
from rackfabric.workloads.training.step import TrainResult


class _SearchArguments(TrainArguments, SearchOptions):
    pass


@takes_options
def search_layouts(cluster: Cluster, model: ModelSource, **options: Unpack[_SearchArguments]) -> SearchResult:
    """Return the training layouts that fit in HBM, ranked by the tokens a second of the whole cluster.

    Any option of the layout that is given stays fixed. Every layout takes the same batch, so idle GPUs count
    against a layout.

    Parameters
    ----------
    cluster
        A cluster from `load_cluster`.
    model
        A shipped name, the path of a Hugging Face config.json, or a dict of a config's keys.
    **options
        Those of `train`, and `top`.

    Examples
    --------
    >>> from rackfabric import load_cluster
    >>> found = search_layouts(load_cluster("helios"), "llama-3.1-70b", pp=1, cp=1, top=2)
    >>> [layout.fits for layout in found.layouts]
    [True, True]
    """
    return search_with_answer(as_cluster(cluster), model, options, NO_DETAIL)


def search_with_answer(
    cluster: Cluster, model: ModelSource, options: Mapping[str, Any], detail: Detail
) -> SearchResult:
    arguments = pick(_SearchArguments, options)
    planner, shape = Planner(cluster, arguments["sharing"], arguments["tolerance"]), read_model(model)
    given, top = checked(TrainOptions, arguments), checked(SearchOptions, arguments)["top"]
    placement = checked(PlacementOptions, arguments)["placement"] or "aligned"

    def place(count: int, group_sizes: Sequence[int]) -> Ints:
        return gpus_alone(cluster, count, placement, group_sizes)

    found = rank_layouts(planner, shape, given, arguments["ranks"], top, place)
    best, avoided = found.layouts[0], []
    if cluster.faults:
        same = {**pick(TrainArguments, arguments), **best.options, "ranks": best.gpus}
        found.layouts[0] = replace(
            best, healthy_time_s=train_step(cluster.without_faults(), shape, same).step_time_s
        )
        avoided = avoided_gpus(
            cluster.faults,
            place(best.gpus, given_layout(checked(TrainOptions, same), shape, best.gpus).group_sizes),
        )
    for layout in found.layouts:
        with_answer(layout, step_answer(layout, cluster, NO_DETAIL, avoided))
    return with_answer(found, _answer(found, cluster, arguments, detail))


def _answer(found: SearchResult, cluster: Cluster, arguments: _SearchArguments, detail: Detail) -> Answer:
    best = found.layouts[0]
    subject = f"{best.model} on {where(cluster)}"
    warnings = list(best.warnings)
    if found.certain < len(found.layouts):
        warnings.append(
            f"The search met its limit of work: from rank {found.certain + 1} on, a layout that it did not "
            "simulate may belong in the list. Hold some options to narrow it."
        )
    return Answer(
        title=f"The fastest layouts for {subject}",
        finding=[
            f"The best is {layout_in_words(best)}{gpus_in_words(best)}: "
            f"{best.tokens_per_s:,.0f} tokens/s at {best.mfu:.1%} MFU.",
            f"Run it with {_flags(best)}.",
        ],
        cost_of_faults=best.answer.cost_of_faults,
        key_figures=best.answer.key_figures,
        data={**vars(found), "layouts": [layout.answer.data for layout in found.layouts]},
        rows=found.rows,
        tables=[_ranking_table(found)],
        charts={
            "layouts": _layouts_chart(found.layouts, f"{subject}: {layout_in_words(best)} is the fastest")
        },
        clusters=[summary_of(cluster, detail)],
        inputs={"model": best.model, **arguments},
        warnings=[*warnings, *efficiency_notes(cluster)],
    )


def _flags(result: TrainResult) -> str:
    """Return the flags with which `rackfabric train` repeats a result."""
    flags = []
    for name, value in result.options.items():
        _, option = declared_in(TrainOptions)[name]
        [flag] = flags_of(name, option)
        is_usual_precision = not result.framework and name.endswith("_precision")
        if value == (getattr(TrainSettings, name) if is_usual_precision else option.default):
            continue
        if isinstance(value, bool):
            flags.append(flag if value else flag.replace("--", "--no-"))
        else:
            flags.append(f"{flag} {value}")
    if result.idle_gpus:
        flags.append(f"--ranks {result.gpus}")
    return " ".join(flags)


def _ranking_table(found: SearchResult) -> Table:
    rows = [
        {
            "rank": rank,
            "TP": result.tp,
            "PP": result.pp,
            "CP": result.cp,
            "EP": result.ep,
            "DP": result.dp,
            "micro": result.micro_batch,
            "chunks": result.interleave,
            "recompute": result.recompute,
            "ZeRO": result.zero,
            "idle": result.idle_gpus,
            "step": format_time(result.step_time_s),
            "tokens/s": f"{result.tokens_per_s:,.0f}",
            "MFU": f"{result.mfu:.1%}",
            "exposed": f"{result.exposed_communication_s / result.step_time_s:.1%}",
            "bubble": f"{result.bubble_fraction:.1%}",
            "memory": gigabytes(result.memory_bytes_per_gpu),
        }
        for rank, result in enumerate(found.layouts, 1)
    ]
    return Table(
        f"{counted(found.considered, 'combination')} considered, {found.simulated:,} simulated",
        list(rows[0]),
        [list(map(str, row.values())) for row in rows],
        optional=["bubble", "exposed", "idle", "memory"],
    )


def _layouts_chart(layouts: Sequence[TrainResult], title: str) -> Chart:
    """Show each layout's step as one bar, divided into the parts of its time."""
    unit, per_s = time_unit(max(layout.step_time_s for layout in layouts))
    ends = np.zeros(len(layouts))
    marks: list[Mark] = []
    for parts in zip(*map(step_parts, layouts), strict=True):
        lengths = per_s * np.array([part.time_s for part in parts])
        if lengths.any():
            marks.append(
                Bars(parts[0].name, range(len(layouts)), lengths, starts=ends, colour=parts[0].colour)
            )
            ends = ends + lengths
    names = []
    for row, layout in enumerate(layouts):
        marks.append(Label(format_time(layout.step_time_s), float(ends[row]), row, offset=(4, 0)))
        idle = f", {layout.idle_gpus:,} idle" if layout.idle_gpus else ""
        names.append(f"{layout_in_words(layout)}{idle}")
    times = Axis(f"step time ({unit})", low=0, high=1.14 * float(ends.max()))
    panel = Panel("", times, Axis(categories=names), marks, legend="right")
    return Chart(title, [panel], size_inches=(10, 2.2 + 0.32 * len(layouts)))
