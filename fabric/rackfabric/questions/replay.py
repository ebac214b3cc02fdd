"""`replay`: run a recorded job on a cluster."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Unpack

from rackfabric.base.options import EngineOptions, PlotOptions, pick, takes_options
from rackfabric.base.units import format_numbers, format_size, format_time
from rackfabric.engine.planning.planner import Planner
from rackfabric.engine.simulation import run_alone
from rackfabric.jobs.job import Job
from rackfabric.questions.cluster_summary import summary_of, where
from rackfabric.questions.gains import why_faults_help
from rackfabric.questions.what_if import cost_of_faults
from rackfabric.questions.workload_answers import with_run_details
from rackfabric.topology.cluster import Cluster, as_cluster
from rackfabric.view.answer import Answer, KeyFigure
from rackfabric.view.detail import Detail
from rackfabric.view.result import with_answer
from rackfabric.view.table import Row, Table
from rackfabric.view.words import band_in_words, counted, shortened
from rackfabric.workloads.options import ReplayOptions
from rackfabric.workloads.replay import Replay
from rackfabric.workloads.replay.result import ReplayResult

_NOTABLE_SHARE, _LEAST_SHARE_TOLD = 0.1, 0.01
_TASKS_NOT_DRAWN = ("host", "recv", "unknown")


class _ReplayKeywords(ReplayOptions, EngineOptions, PlotOptions):
    """The keywords of `replay`."""


@takes_options
def replay(cluster: Cluster, trace: str | Path, **options: Unpack[_ReplayKeywords]) -> ReplayResult:
    """Run a recorded job on a cluster. Compute and host gaps are kept, and transfers are simulated.

    Parameters
    ----------
    cluster
        A cluster from `load_cluster`. The job takes its first GPUs.
    trace
        A PyTorch profiler trace or a Chakra trace, gzipped or not, or a folder with one for each rank.
    **options
        `compute_scale`, `host_scale`, `replicas`, `join_replicas`, `recorded_ranks`, `sharing`,
        `tolerance` and `all_plots`.

    Examples
    --------
    >>> from rackfabric import load_cluster
    >>> replay(load_cluster("a100"), "traces/").predicted_s  # doctest: +SKIP
    """
    workload, cluster = Replay(trace, **pick(ReplayOptions, options)), as_cluster(cluster)
    detail = Detail.for_python(options["all_plots"], cluster.gpus)
    return replay_with_answer(cluster, workload, options, detail)


def racks_needed(cluster: Cluster, workload: Replay) -> int | None:
    """Return the racks that the recorded job needs, if the cluster is too small and its size is left open."""
    may_grow = cluster.settings.racks is None and cluster.wiring.scale_out and not cluster.placed
    return -(-workload.ranks // cluster.gpus) if may_grow and workload.ranks > cluster.gpus else None


def replay_with_answer(
    cluster: Cluster, workload: Replay, options: Mapping[str, Any], detail: Detail
) -> ReplayResult:
    engine = pick(EngineOptions, options)
    planner = Planner(cluster, engine["sharing"], engine["tolerance"])
    timeline = run_alone(planner, Job("replay", workload=workload))
    result: ReplayResult = timeline.jobs[0].summary()
    answer = _answer(result, cluster, detail)
    if cluster.faults:
        healthy = planner.under(cluster.without_faults())
        healthy_s = run_alone(healthy, Job("replay", workload=workload)).end_s
        cost = cost_of_faults(
            "the job", result.predicted_s, healthy_s, lambda: why_faults_help(cluster, timeline)
        )
        answer = replace(answer, cost_of_faults=cost, data={**answer.data, "healthy_time_s": healthy_s})
    return with_answer(result, with_run_details(answer, cluster, timeline, detail, _TASKS_NOT_DRAWN))


def _answer(result: ReplayResult, cluster: Cluster, detail: Detail) -> Answer:
    times_s = {
        "measured": result.measured_s,
        "predicted": result.predicted_s,
        "in kernels": result.compute_s,
        "in transfers, without waiting": result.communication_s,
    }
    band_s = result.predicted_low_s, result.predicted_high_s
    key_figures = [
        KeyFigure.of_time(name, time_s, *(band_s if name == "predicted" else ()))
        for name, time_s in times_s.items()
        if time_s
    ]
    others_s = {"waiting for slower ranks": result.waiting_s, "waiting for hosts": result.host_s}
    times_s |= {name: time_s for name, time_s in (others_s | _kept_s(result)).items() if time_s}
    rows = [[name, "-" if time_s is None else format_time(time_s)] for name, time_s in times_s.items()]
    tables = [Table("Times", ["", "time"], rows)]
    if result.transfers:
        columns = ["kind", "count", "size in all", "time"]
        tables.append(Table("A rank's transfers", columns, list(map(_transfer_cells, result.transfers))))
    return Answer(
        title=f"{Path(result.trace).name} on {counted(result.ranks, 'GPU')} in {where(cluster)}",
        finding=_finding(result),
        key_figures=key_figures,
        data=asdict(result),
        rows=result.rows,
        tables=tables,
        clusters=[summary_of(cluster, detail)],
        warnings=result.warnings,
    )


def _transfer_cells(kind: Row) -> list[str]:
    size = format_size(float(f"{kind['size_bytes']:.4g}"))
    return [kind["name"], f"{kind['count']:,.4g}", size, format_time(kind["time_s"])]


def _finding(result: ReplayResult) -> list[str]:
    subject = f"The trace's {counted(result.steps, 'step')}" if result.steps else "The trace"
    times = f"{subject} {'take' if result.steps > 1 else 'takes'} {format_time(result.predicted_s)} here"
    if result.measured_s:
        times += f", and took {format_time(result.measured_s)}"
        if result.recorded_on:
            times += f" on {result.recorded_on}"
    scale = result.compute_scale
    kernels = "as recorded" if scale == 1 else f"at {scale:g} times their recorded time"
    transfers = format_time(result.communication_s)
    finding = [f"{times}.", f"Here, transfers take {transfers}, and kernels are {kernels}."]
    if band := band_in_words(result.predicted_low_s, result.predicted_high_s):
        finding.insert(1, f"Expect {band}.")
    if result.waiting_s > _NOTABLE_SHARE * result.predicted_s:
        noun = "ranks" if len(result.slow_ranks) > 1 else "rank"
        which = f"the slower {noun} {shortened(format_numbers(result.slow_ranks))}"
        if len(result.slow_ranks) >= result.ranks:
            which += ", which take turns to be last"
        finding.append(f"A GPU waits {format_time(result.waiting_s)} on average for {which}.")
    if result.host_s > result.predicted_s / 2:
        finding.append(
            "The hosts' launches set most of the time, so a faster GPU or network gains little. "
            "`host_scale` makes the hosts faster."
        )
    least_s = _LEAST_SHARE_TOLD * result.predicted_s
    if kept := [
        f"{format_time(time_s)} {name}" for name, time_s in _kept_s(result).items() if time_s > least_s
    ]:
        finding.append(f"Kept from the recording, on any cluster: {'; '.join(kept)}.")
    return finding


def _kept_s(result: ReplayResult) -> dict[str, float]:
    return {
        "until the last rank starts": result.late_start_s,
        "waiting for ranks without a trace": result.untraced_wait_s,
        "that the trace does not explain": result.unexplained_s,
    }
