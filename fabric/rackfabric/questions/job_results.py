"""Run jobs together, and each alone for its slowdown. These are the numbers behind `simulate` and `run`."""

from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace

from rackfabric.base import progress
from rackfabric.base.approximations import Approximation
from rackfabric.base.progress import garbage_collection_paused
from rackfabric.collectives.catalog import bus_factor
from rackfabric.collectives.names import COLLECTIVES, EXPERT_EXCHANGES
from rackfabric.cost.shares import Tenancy
from rackfabric.engine.blame import Blame, blame
from rackfabric.engine.job_band import job_errors
from rackfabric.engine.planning.bottleneck import Bottleneck
from rackfabric.engine.planning.plan import Plan
from rackfabric.engine.planning.planner import Planner
from rackfabric.engine.shared_bottleneck import SharedBottlenecks
from rackfabric.engine.simulation import run_jobs
from rackfabric.engine.task_graph import critical_path
from rackfabric.engine.timeline import DrivenOutcome, JobRun, TaskRun, Timeline
from rackfabric.jobs.job import Job
from rackfabric.jobs.placed import place_jobs
from rackfabric.jobs.tasks import Collective, PlacedJob, StoreTransfer, Work
from rackfabric.library.band import band_factors
from rackfabric.questions.curves import NO_BOTTLENECK, BenchResult
from rackfabric.topology.cluster import Fault
from rackfabric.topology.wiring import TIERS
from rackfabric.view.result import Result
from rackfabric.view.table import Row
from rackfabric.workloads.results import JobErrors, ModelResult

# Of a model's transfers, only the longest are searched for a bottleneck that they share with other traffic.
_MOST_MODEL_TRANSFERS_SEARCHED = 4


@dataclass(frozen=True)
class StepResult:
    """One step. For compute, everything from `algorithm` on is None.

    Launch, latency and transfer are the step's times with the fabric to itself, and `delay_s` is what
    other traffic, late ranks and faults during the step added; a repair can make it negative. For listed
    or generated traffic the size is all bytes sent, there is no bus bandwidth, and the bound is that of
    those flows on any routes.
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

    `time_split_s` divides the time along the critical path among compute, HBM, each tier of the network and
    latency. `limited_by` is the largest of "compute", "hbm", "network", "storage" and "latency", and
    `bottleneck` says the same or names the links. `gain_if_doubled_s` estimates the time that each part would
    save at twice its speed. `time_low_s` and `time_high_s` are the ends of its error band, which for a
    model is the one that `train` or `serve` gives.

    Serving at a fixed batch has the `limited_by` of `serve`, which is that of decoding and may be "launch".
    For a job that serves requests, `slowdown` compares a request's mean time. The job's time divides as the
    working time of its GPUs does, and has no band.

    `healthy_time_s` is its time, beside the same jobs, without any fault; or None if there is no fault.

    A job of steps lists them. A training or serving job has its own `figures` instead. `approximations`
    names the shortcuts that the simulation took.

    If a fault `stopped` the job, that says why, and `end_s` says when. Everything else is then about the
    steps that had ended. If none had, as in a service, `limited_by` and `bottleneck` are "unknown".
    """

    name: str
    ranks: int
    start_s: float
    end_s: float
    time_s: float
    slowdown: float
    bottleneck: str
    steps: list[StepResult]
    figures: Mapping[str, float | str | bool]
    limited_by: str
    time_split_s: Mapping[str, float]
    gain_if_doubled_s: Mapping[str, float]
    software: str
    time_low_s: float
    time_high_s: float
    healthy_time_s: float | None
    approximations: list[Approximation]
    stopped: str | None

    def own_figures(self, taken: Container[str]) -> Row:
        """Return a model's figures whose names are not `taken`."""
        return {key: value for key, value in self.figures.items() if key not in taken}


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
            own: Row = {
                key: value for key, value in vars(job).items() if isinstance(value, str | int | float)
            }
            own["approximations"] = " ".join(job.approximations)
            own["healthy_time_s"] = job.healthy_time_s
            own["stopped"] = job.stopped or ""
            rows.append(own | job.own_figures(own))
        return rows + [{"label": label, **r.rows[0]} for label, sweep in self.benches.items() for r in sweep]


@dataclass(frozen=True)
class SimulatedJobs:
    """What an answer is made from. A job's entry in `bottlenecks` is None unless the network limits it.

    `healthy` is the run without the faults, if that was asked for.
    """

    planner: Planner
    timeline: Timeline
    results: list[JobResult]
    bottlenecks: list[Bottleneck | None]
    errors: list[JobErrors]
    healthy: Timeline | None = None

    @property
    def tenancies(self) -> list[Tenancy]:
        tenancies = []
        for run, result in zip(self.timeline.jobs, self.results, strict=True):
            offered = sum(int(result.figures.get(key, 0)) for key in ("gpus", "idle_gpus"))
            tenancies.append(Tenancy(run.job.gpus, run.start_s, run.end_s, max(offered - result.ranks, 0)))
        return tenancies


@garbage_collection_paused()
def simulate_jobs(
    planner: Planner,
    jobs: Sequence[PlacedJob],
    faults: Sequence[Fault],
    detailed: bool = False,
    keeps_going: bool = False,
    with_gains: bool = True,
) -> SimulatedJobs:
    """With `keeps_going`, a job that a fault stops is a result and no error, if another job ends.

    Without `with_gains`, each job's `gain_if_doubled_s` may be empty.
    """
    with progress.stage(0.9):
        timeline = run_jobs(planner, jobs, faults, detailed, keeps_going)
    simulated = SimulatedJobs(planner, timeline, [], [], [])
    shared = SharedBottlenecks(timeline)
    with progress.stage(1):
        for done, together in enumerate(timeline.jobs):
            progress.report("each job alone", done, len(jobs))
            alone_s = together.alone_s or together.compared_s
            if len(jobs) > 1 and together.alone_s is None and (together.tasks or together.job.driver):
                alone_s = run_jobs(planner, [together.job], faults).jobs[0].compared_s
            result, bottleneck, errors = _job_result(planner, shared, together, alone_s, with_gains)
            simulated.results.append(result)
            simulated.bottlenecks.append(bottleneck)
            simulated.errors.append(errors)
    return simulated


def with_healthy_times(
    simulated: SimulatedJobs, jobs: Sequence[Job], faults: Sequence[Fault]
) -> SimulatedJobs:
    """If there are faults, place and run the same jobs without them."""
    damaged = simulated.planner
    if not faults and not damaged.cluster.faults:
        return simulated
    planner = damaged.under(damaged.cluster.without_faults())
    healthy = run_jobs(planner, place_jobs(planner.cluster, jobs, (), planner.sharing))
    results = [
        replace(result, healthy_time_s=run.time_s)
        for result, run in zip(simulated.results, healthy.jobs, strict=True)
    ]
    return replace(simulated, results=results, healthy=healthy)


def _job_result(
    planner: Planner, shared: SharedBottlenecks, run: JobRun, alone_s: float, with_gains: bool = True
) -> tuple[JobResult, Bottleneck | None, JobErrors]:
    """Summarize one job of a timeline; `alone_s` is its `compared_s` without the others."""
    if isinstance(run.result, DrivenOutcome):
        return _service_result(planner, run, run.result.typical, alone_s)
    summary = run.summary()
    transfers: dict[Work, list[TaskRun]] = defaultdict(list)
    for task_run in run.tasks:
        if task_run.phases:
            transfers[task_run.task.work].append(task_run)
    on_path_s: dict[Work, float] = defaultdict(float)
    for task_run in (run.tasks[number] for number in (critical_path(run) if run.job.tasks else ())):
        on_path_s[task_run.task.work] += sum(phase.end_s - phase.start_s for phase in task_run.phases)
    # A step's delayed repeats share the slowest one's bottleneck: finding it takes a pass over the run.
    ranked = sorted(transfers, key=lambda work: -on_path_s[work])
    bottlenecks = {
        work: _bottleneck(shared, max(transfers[work], key=lambda task: task.time_s))
        for work in (ranked[:_MOST_MODEL_TRANSFERS_SEARCHED] if summary else ranked)
    }
    crowded_tier = {work: bottleneck.tier for work, bottleneck in bottlenecks.items()}
    blamed = blame(run, crowded_tier, with_gains) if run.job.tasks else Blame({}, {})
    slowest_tier = max((*TIERS, "storage"), key=lambda tier: blamed.split_s.get(tier, 0.0))
    links = min(bottlenecks.values(), key=lambda bottleneck: bottleneck.tier != slowest_tier, default=None)
    limited_by = getattr(summary, "limited_by", blamed.limited_by)  # A fixed batch's is that of decoding.
    limiting = links if limited_by == blamed.limited_by in ("network", "storage") else None
    bottleneck = str(limiting or limited_by)
    if not blamed.split_s:
        limited_by, bottleneck = ("unknown", "unknown") if run.failure else (limited_by, NO_BOTTLENECK)
    listed = [] if run.job.summarize else run.tasks
    steps = [_step(task, bottlenecks) for task in listed]
    is_model = isinstance(summary, ModelResult)
    errors = summary.errors if is_model else JobErrors(job_errors(run, planner.band), {})
    low, high = band_factors(errors.of_time)
    result = JobResult(
        name=run.job.name,
        ranks=len(run.job.gpus),
        start_s=run.start_s,
        end_s=run.end_s,
        time_s=run.time_s,
        slowdown=run.compared_s / alone_s if alone_s and run.compared_s else 1.0,
        bottleneck=bottleneck,
        steps=steps,
        figures=summary.rows[0] if summary else {},
        limited_by=limited_by,
        time_split_s=blamed.split_s,
        gain_if_doubled_s=blamed.gain_s,
        software=planner.cluster.settings.software,
        time_low_s=low * run.time_s,
        time_high_s=high * run.time_s,
        healthy_time_s=None,
        approximations=run.approximations,
        stopped=str(run.failure) if run.failure else None,
    )
    return result, limiting, errors


def _service_result(
    planner: Planner, run: JobRun, typical: Timeline, alone_s: float
) -> tuple[JobResult, Bottleneck | None, JobErrors]:
    """Summarize a job that serves requests. Its time divides as that of a sample of its work."""
    sample, limiting, _ = _job_result(planner, SharedBottlenecks(typical), typical.jobs[0], 0.0)
    scale, summary = run.time_s / sample.time_s, run.summary()
    result = replace(
        sample,
        name=run.job.name,
        start_s=run.start_s,
        end_s=run.end_s,
        time_s=run.time_s,
        time_low_s=run.time_s,
        time_high_s=run.time_s,
        slowdown=run.compared_s / alone_s,
        steps=[],  # The sample's steps are not the job's.
        figures=summary.rows[0],
        time_split_s={part: time_s * scale for part, time_s in sample.time_split_s.items()},
        gain_if_doubled_s={part: time_s * scale for part, time_s in sample.gain_if_doubled_s.items()},
        approximations=run.approximations,
    )
    return result, limiting, summary.errors


def _bottleneck(shared: SharedBottlenecks, run: TaskRun) -> Bottleneck:
    if run.ran_as_planned and run.plan and run.plan.bottleneck:
        return run.plan.bottleneck
    return shared.of(max(run.phases, key=lambda phase: phase.end_s - phase.start_s))


def _step(run: TaskRun, bottlenecks: dict[Work, Bottleneck]) -> StepResult:
    work, plan, time_s = run.task.work, run.plan, run.time_s
    if plan is None:
        return StepResult(run.task.name, "compute", run.start_s, run.end_s, time_s)
    kind = work.name if isinstance(work, Collective) and work.name not in EXPERT_EXCHANGES else "traffic"
    size_bytes = _bytes_sent(plan) if kind == "traffic" else plan.size_bytes
    algbw = size_bytes / time_s if time_s else 0.0
    collective = work if isinstance(work, Collective) and work.name in COLLECTIVES else None
    delay_s = time_s - plan.time_s
    return StepResult(
        run.task.name,
        kind,
        run.start_s,
        run.end_s,
        time_s,
        algorithm=plan.algorithm,
        sharing=plan.sharing,
        size_bytes=size_bytes,
        algbw_bytes_per_s=algbw,
        busbw_bytes_per_s=algbw * bus_factor(collective.name, collective.groups.shape[1])
        if collective
        else None,
        launch_s=plan.launch_s,
        latency_s=plan.latency_s,
        transfer_s=plan.transfer_s,
        delay_s=delay_s if abs(delay_s) > 1e-12 * run.end_s else 0.0,
        bound_s=None if isinstance(work, StoreTransfer) else plan.bound_s,
        bottleneck=str((plan.bottleneck if run.ran_as_planned else bottlenecks.get(work)) or NO_BOTTLENECK),
    )


def _bytes_sent(plan: Plan) -> float:
    legs = (leg for load in plan.loads for leg in load.phase.legs)
    return sum(float(leg.pattern.crossing().leaves.sum()) for leg in legs) * plan.size_bytes
