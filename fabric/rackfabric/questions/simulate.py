"""`simulate`: run jobs together, and say what limits each one."""

from collections.abc import Iterable, Mapping, Sequence
from math import inf
from typing import Any, Unpack

import numpy as np

from rackfabric.base.approximations import in_order
from rackfabric.base.errors import InputError
from rackfabric.base.files.schema import validate
from rackfabric.base.options import EngineOptions, PlotOptions, takes_options
from rackfabric.base.progress import garbage_collection_paused
from rackfabric.base.units import format_rate, format_size, format_time
from rackfabric.collectives.names import EXPERT_EXCHANGES
from rackfabric.engine.planning.bottleneck import Bottleneck
from rackfabric.engine.planning.planner import Planner
from rackfabric.engine.simulation import run_jobs
from rackfabric.jobs.job import Job
from rackfabric.jobs.placed import place_jobs
from rackfabric.jobs.tasks import Collective, PlacedJob
from rackfabric.questions.cluster_summary import Exercised, cluster_charts, summary_of, where
from rackfabric.questions.details.run import RunDetails
from rackfabric.questions.gains import why_faults_help
from rackfabric.questions.job_results import (
    JobResult,
    RunResult,
    SimulatedJobs,
    simulate_jobs,
    with_healthy_times,
)
from rackfabric.questions.notes import jobs_notes
from rackfabric.questions.scenario.jobs import build_faults
from rackfabric.questions.scenario.tables import FaultTables
from rackfabric.questions.what_if import avoided_gpus, cost_of_faults, faults_in_words
from rackfabric.topology.cluster import Cluster
from rackfabric.view.answer import Answer, KeyFigure
from rackfabric.view.detail import Detail
from rackfabric.view.result import with_answer
from rackfabric.view.table import Table
from rackfabric.view.words import band_in_words, counted, shortened
from rackfabric.workloads.results import LIMIT_NAMES

_MOST_STEPS_SHOWN = 60
_LONGEST_NAME = 32
_MOST_JOBS_EXPLAINED, _MOST_KEY_FIGURES = 8, 4
_NOTABLE_SLOWDOWN = 1.0005


class SimulateOptions(EngineOptions, PlotOptions):
    """The keywords of `simulate`."""


@takes_options
def simulate(
    cluster: Cluster,
    jobs: Job | Iterable[Job],
    faults: Iterable[Mapping[str, Any]] = (),
    **options: Unpack[SimulateOptions],
) -> RunResult:
    """Run jobs together on a cluster, and return what `run` returns.

    Parameters
    ----------
    cluster
        A cluster from `load_cluster`.
    jobs
        The jobs. They are left as they are, and can be simulated again.
    faults
        Parts that fail or slow down at set times. Each is a dict with the keys of a scenario's `[[fault]]`:
        `fail`, `degrade`, `at`, `repair` and `reroute_delay`.
    **options
        `sharing`, `tolerance` and `all_plots`.

    Examples
    --------
    >>> from rackfabric import load_cluster
    >>> job = Job("mine", ranks="0-1")
    >>> step = job.collective("send-recv", "3.6 GB")
    >>> slow = {"degrade": "rack0/gpu0=0.5", "at": "1 ms"}
    >>> round(simulate(load_cluster(ideal=True), [job], faults=[slow]).jobs[0].time_s, 9)
    0.003
    """
    planner = Planner(cluster, options["sharing"], options["tolerance"])
    listed = list(jobs) if isinstance(jobs, Iterable) else [jobs]
    if not listed or not all(isinstance(job, Job) for job in listed):
        raise InputError("jobs must be a list of one or more `Job`s. For a scenario's tables, use `run`.")
    given = list(faults) if isinstance(faults, Iterable) and not isinstance(faults, Mapping | str) else faults
    timed = build_faults(validate(FaultTables, {"fault": given or []}, "").fault, cluster)
    placed = place_jobs(cluster, listed, timed, planner.sharing)
    detail = Detail.for_python(options["all_plots"], cluster.gpus)
    simulated = simulate_jobs(planner, placed, timed, detailed=detail.all_plots, keeps_going=True)
    simulated = with_healthy_times(simulated, listed, timed)
    title = f"{counted(len(listed), 'job')} on {where(cluster)}"
    return with_answer(RunResult(simulated.results, {}), jobs_answer(simulated, title, detail))


@garbage_collection_paused()
def jobs_answer(simulated: SimulatedJobs, title: str, detail: Detail) -> Answer:
    jobs, cluster = simulated.results, simulated.planner.cluster
    details = RunDetails(cluster, simulated.timeline, title, detail)
    approximations = in_order(name for job in jobs for name in job.approximations)
    last_to_end = sorted(jobs, key=lambda job: -job.end_s)
    tables = (
        _jobs_table(jobs, cluster),
        _blame_table(last_to_end),
        _steps_table(jobs, cluster),
        _figures_table(jobs),
    )
    return Answer(
        title=title,
        finding=_finding(simulated),
        key_figures=[
            KeyFigure.of_time(f"time of job {_name(job)}", job.time_s, job.time_low_s, job.time_high_s)
            for job in last_to_end[:_MOST_KEY_FIGURES]
            if not job.stopped
        ],
        data={
            "jobs": [vars(job) | {"steps": list(map(vars, job.steps))} for job in jobs],
            "approximations": approximations,
        },
        rows=RunResult(jobs, {}).rows,
        tables=[table for table in tables if table.rows],
        charts=detail.build(details.charts() | cluster_charts(cluster)),
        files=details.files(),
        load_maps=details.load_maps(),
        clusters=[summary_of(cluster, detail, _exercised(simulated).uses)],
        warnings=jobs_notes(simulated, approximations),
        timed_faults=faults_in_words(simulated.timeline.faults),
        cost_of_faults=_cost_of_faults(simulated),
    )


def _name(job: JobResult | PlacedJob) -> str:
    """Return a job's name for a sentence. Tables have it whole."""
    return shortened(job.name, _LONGEST_NAME)


def _exercised(simulated: SimulatedJobs) -> Exercised:
    """A job has `figures` if it runs a workload. A fault can send traffic inside a rack over scale-out."""
    timeline, cluster = simulated.timeline, simulated.planner.cluster
    kernels = any(job.figures for job in simulated.results)
    works = (task.task.work for job in timeline.jobs for task in job.tasks)
    experts = kernels or any(isinstance(work, Collective) and work.name in EXPERT_EXCHANGES for work in works)
    scale_out = cluster.racks > 1 or bool(cluster.faults or timeline.faults or cluster.settings.storage)
    return Exercised(kernels, experts, scale_out)


def _finding(simulated: SimulatedJobs) -> list[str]:
    jobs = simulated.results
    ended = [pair for pair in zip(jobs, simulated.bottlenecks, strict=True) if not pair[0].stopped]
    last, bottleneck = max(ended, key=lambda pair: pair[0].end_s)
    ends = "ends last, at" if len(jobs) > 1 else "ends at"
    limit = simulated.planner.cluster.part_label(_limit_in_words(last, bottleneck))
    sentences = [f"Job {_name(last)} {ends} {format_time(last.end_s)}; {limit}."]
    if stopped := [job for job in jobs if job.stopped]:
        first = min(stopped, key=lambda job: job.end_s)
        more = f", and {counted(len(stopped) - 1, 'more job')} by the end" if len(stopped) > 1 else ""
        sentences.insert(0, f"A fault stops job {_name(first)} at {format_time(first.end_s)}{more}.")
    if (worst := max(jobs, key=lambda job: job.slowdown)).slowdown > _NOTABLE_SLOWDOWN:
        sentences.append(
            f"Job {_name(worst)} suffers most from the others: {worst.slowdown:.2f} times its time alone."
        )
    elif len(jobs) > 1:
        sentences.append("No job slows another.")
    if services := [job for job in jobs if "end_to_end_s" in job.figures]:
        sentences.append(_latencies_in_words(max(services, key=lambda job: job.slowdown)))
    if band := band_in_words(last.time_low_s, last.time_high_s):
        subject = _name(last) if len(sentences) > 1 else "it"
        sentences.append(f"Expect {subject} to take {band}.")
    return sentences


def _latencies_in_words(service: JobResult) -> str:
    first, first_p99, later, later_p99 = (
        format_time(float(service.figures[f"time_{name}_s"]))
        for name in ("to_first_token", "to_first_token_p99", "per_token", "per_token_p99")
    )
    return (
        f"In job {_name(service)}, the first token takes {first} on average and each later one {later}; "
        f"at the 99th percentile, {first_p99} and {later_p99}."
    )


def _limit_in_words(job: JobResult, bottleneck: Bottleneck | None) -> str:
    if not job.time_split_s:
        return "no data crosses the network"
    if bottleneck:
        return f"its bottleneck is {bottleneck.in_words}"
    limit = LIMIT_NAMES.get(job.limited_by, job.limited_by)
    return f"its bottleneck{' in decoding' if 'limited_by' in job.figures else ''} is {limit}"


def _cost_of_faults(simulated: SimulatedJobs) -> str:
    """Return what the faults cost the job that they slow most. A service's time is a request's."""
    if simulated.healthy is None:
        return ""
    runs = simulated.timeline.jobs
    ended = [pair for pair in zip(runs, simulated.healthy.jobs, strict=True) if not pair[0].failure]
    worst, healthy = max(ended, key=lambda pair: pair[0].compared_s / (pair[1].compared_s or inf))
    subject = f"a request of job {_name(worst.job)}" if worst.job.driver else f"job {_name(worst.job)}"
    used = np.concatenate([run.job.gpus for run in runs])
    avoided = avoided_gpus((*simulated.planner.cluster.faults, *simulated.timeline.faults), used)

    def why_faster() -> str:
        damaged, timeline = simulated.planner, simulated.timeline
        if len(runs) > 1:
            alone = run_jobs(damaged, [worst.job], timeline.faults).jobs[0]
            healthy_alone = run_jobs(damaged.under(damaged.cluster.without_faults()), [healthy.job]).jobs[0]
            if alone.compared_s >= (1 - 1e-9) * healthy_alone.compared_s:
                return "Alone it would gain nothing, but with the faults the other jobs are less in its way."
        return why_faults_help(damaged.cluster, timeline)

    return cost_of_faults(subject, worst.compared_s, healthy.compared_s, why_faster, avoided)


def _jobs_table(jobs: Sequence[JobResult], cluster: Cluster) -> Table:
    title = "Jobs"
    if len(jobs) > _MOST_JOBS_EXPLAINED:  # A screen may show only the first rows.
        title = "Jobs, the worst hit first"
        jobs = sorted(jobs, key=lambda job: (not job.stopped, -round(job.slowdown, 3)))
    rows = [
        [
            job.name,
            f"{job.ranks:,}",
            *map(format_time, (job.start_s, job.end_s, job.time_s)),
            f"{job.slowdown:.3f}",
            "stopped by a fault" if job.stopped else cluster.part_label(job.bottleneck),
        ]
        for job in jobs
    ]
    return Table(title, ["job", "ranks", "start", "end", "time", "slowdown", "bottleneck"], rows)


def _blame_table(jobs: Sequence[JobResult]) -> Table:
    """Return the parts of the first few jobs' times. The `jobs` are in order, the last to end first."""
    rows = [
        [
            job.name,
            part,
            format_time(time_s),
            f"{time_s / job.time_s:.1%}",
            f"{job.gain_if_doubled_s[part] / job.time_s:.1%}",
        ]
        for job in jobs[:_MOST_JOBS_EXPLAINED]
        for part, time_s in job.time_split_s.items()
    ]
    cut = f" (the last {_MOST_JOBS_EXPLAINED} jobs to end)" if len(jobs) > _MOST_JOBS_EXPLAINED else ""
    return Table(
        f"The critical path{cut}", ["job", "part", "time", "of the job", "saved at twice the speed"], rows
    )


def _steps_table(jobs: Sequence[JobResult], cluster: Cluster) -> Table:
    shown = max(_MOST_STEPS_SHOWN // len(jobs), 1)
    rows = [
        [
            job.name,
            step.name,
            format_time(step.start_s),
            format_time(step.time_s),
            _delay_in_words(step.delay_s),
            format_size(step.size_bytes) if step.size_bytes else "",
            format_rate(step.busbw_bytes_per_s) if step.busbw_bytes_per_s else "",
            *(text or "" for text in (step.algorithm, step.sharing)),
            cluster.part_label(step.bottleneck or ""),
        ]
        for job in jobs
        for step in job.steps[:shown]
    ]
    is_cut = any(len(job.steps) > shown for job in jobs)
    title = f"Steps (the first {shown} of a job; JSON has them all)" if is_cut else "Steps"
    optional = ["sharing", "bottleneck"]
    columns = ["job", "step", "start", "time", "of it delay", "size", "busbw", "algorithm", *optional]
    return Table(title, columns, rows, optional)


def _delay_in_words(delay_s: float | None) -> str:
    """A step that starts on damaged parts ends early if they are repaired meanwhile."""
    if not delay_s:
        return ""
    return format_time(delay_s) if delay_s > 0 else f"{format_time(-delay_s)} saved by a repair"


def _figures_table(jobs: Sequence[JobResult]) -> Table:
    rows = [
        [job.name, *_figure_in_words(key, value)]
        for job in jobs
        for key, value in job.figures.items()
        if value is not None
    ]
    return Table("Figures", ["job", "figure", "value"], rows)


def _figure_in_words(key: str, value: float | str | bool) -> tuple[str, str]:
    """Return a figure's name without its unit, and its value with it."""
    words = key.replace("_per_s", " a second").replace("_per_gpu", " a GPU").replace("_", " ")
    if isinstance(value, bool | str):
        return words, value if isinstance(value, str) else "yes" if value else "no"
    if key.endswith("_s") and not key.endswith("_per_s"):
        return words.removesuffix(" s"), format_time(value)
    if "_bytes" in key:
        return words.replace(" bytes", ""), format_size(float(f"{value:.4g}"))
    return words, f"{value:,.0f}" if abs(value) >= 1e5 else f"{value:,.6g}"
