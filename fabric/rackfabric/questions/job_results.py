"""What a run of jobs reports."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field

from rackfabric.collectives.catalog import bus_factor
from rackfabric.engine.planner import Planner
from rackfabric.engine.timeline import JobRun, TaskRun, Timeline
from rackfabric.engine.usage import shared_bottleneck
from rackfabric.jobs.tasks import Collective, Exchange, Work
from rackfabric.questions.bench import NO_BOTTLENECK, BenchResult
from rackfabric.results import Result, Row, flat_row


@dataclass(frozen=True)
class StepResult:
    """One step. For compute, everything from `algorithm` on is None.

    Launch, latency and transfer are the step's times with the fabric to itself, and `delay_s` is what
    other traffic, late ranks and faults during the step added; a repair can make it negative. For listed
    or generated traffic the size is all bytes sent, and there is no bus bandwidth or bound.
    """

    name: str
    kind: str
    start_s: float
    end_s: float
    time_s: float
    algorithm: str | None = None
    sharing: str | None = None
    size_bytes: float | None = None
    algbw_bytes_per_s: float | None = None
    busbw_bytes_per_s: float | None = None
    launch_s: float | None = None
    latency_s: float | None = None
    transfer_s: float | None = None
    delay_s: float | None = None
    bound_s: float | None = None
    bottleneck: str | None = None


@dataclass(frozen=True)
class JobResult:
    """One job. `slowdown` is its time over its time with no other job, under the same faults.

    A job of steps lists them. A training or serving job has its own `figures` instead.
    """

    name: str
    ranks: int
    start_s: float
    end_s: float
    time_s: float
    slowdown: float
    bottleneck: str
    steps: list[StepResult] = field(default_factory=list)
    figures: Mapping[str, float | str | bool] = field(default_factory=dict)


@dataclass(frozen=True)
class RunResult(Result):
    """The jobs of a run, and a scenario's benchmarks by label."""

    jobs: list[JobResult]
    benches: dict[str, list[BenchResult]]

    @property
    def rows(self) -> list[Row]:
        """A row for each job, with a model's figures, and one for each size of each benchmark."""
        rows = []
        for job in self.jobs:
            own = {key: value for key, value in vars(job).items() if key not in ("steps", "figures")}
            rows.append(own | {key: value for key, value in job.figures.items() if key not in own})
        return rows + [{"label": label, **asdict(r)} for label, sweep in self.benches.items() for r in sweep]


def job_result(planner: Planner, timeline: Timeline, run: JobRun, alone_s: float) -> JobResult:
    """Summarize one job of a timeline; `alone_s` is how long it takes without the others."""
    summary = run.summary()
    transfers: dict[Work, list[TaskRun]] = defaultdict(list)
    for task_run in run.tasks:
        if task_run.phases:
            transfers[task_run.task.work].append(task_run)
    # A step's delayed repeats share the slowest one's bottleneck: finding it takes a pass over the run.
    ranked = sorted(transfers, key=lambda work: -sum(task.time_s for task in transfers[work]))
    named = ranked[:1] if summary else ranked
    bottlenecks = {
        work: _bottleneck(timeline, max(transfers[work], key=lambda task: task.time_s)) for work in named
    }
    bounds_s: dict[Work, float] = {}
    return JobResult(
        name=run.job.name,
        ranks=len(run.job.gpus),
        start_s=run.start_s,
        end_s=run.end_s,
        time_s=run.time_s,
        slowdown=run.time_s / alone_s if alone_s else 1.0,
        bottleneck=next(iter(bottlenecks.values()), NO_BOTTLENECK),
        steps=[] if summary else [_step(planner, run, task, bottlenecks, bounds_s) for task in run.tasks],
        figures=flat_row(summary) if summary else {},
    )


def _as_planned(run: TaskRun) -> bool:
    return run.plan is not None and run.time_s <= run.plan.time_s * (1 + 1e-6)


def _bottleneck(timeline: Timeline, run: TaskRun) -> str:
    if run.plan and _as_planned(run):
        return str(run.plan.bottleneck)
    return str(
        shared_bottleneck(
            timeline, max(run.phases, key=lambda phase_run: phase_run.end_s - phase_run.start_s)
        )
    )


def _step(
    planner: Planner, job: JobRun, run: TaskRun, bottlenecks: dict[Work, str], bounds_s: dict[Work, float]
) -> StepResult:
    work, plan, time_s = run.task.work, run.plan, run.time_s
    if plan is None:
        return StepResult(run.task.name, "compute", run.start_s, run.end_s, time_s)
    size_bytes = _bytes_sent(work) if isinstance(work, Exchange) else plan.size_bytes
    algbw = size_bytes / time_s if time_s else 0.0
    if isinstance(work, Collective) and work not in bounds_s:
        groups = job.job.gpus[work.groups]
        bounds_s[work] = size_bytes * planner.bounds.bound_s(
            work.name, groups, relayed=plan.relayed, in_switch=planner.in_switch
        )
    delay_s = time_s - plan.time_s
    return StepResult(
        run.task.name,
        work.name if isinstance(work, Collective) else "traffic",
        run.start_s,
        run.end_s,
        time_s,
        algorithm=plan.algorithm,
        sharing=plan.sharing,
        size_bytes=size_bytes,
        algbw_bytes_per_s=algbw,
        busbw_bytes_per_s=algbw * bus_factor(work.name, work.groups.shape[1])
        if isinstance(work, Collective)
        else None,
        launch_s=plan.launch_s,
        latency_s=plan.latency_s,
        transfer_s=plan.transfer_s,
        delay_s=delay_s if abs(delay_s) > 1e-12 * run.end_s else 0.0,
        bound_s=bounds_s.get(work),
        bottleneck=str(plan.bottleneck or NO_BOTTLENECK)
        if _as_planned(run)
        else bottlenecks.get(work, NO_BOTTLENECK),
    )


def _bytes_sent(work: Exchange) -> float:
    return float(work.pattern.crossing().leaves.sum()) * work.scale_bytes * work.repeat
