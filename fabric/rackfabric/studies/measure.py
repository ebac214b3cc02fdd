"""The case of a sweep or a plan: run one design, and keep the figures that studies compare."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from rackfabric.base.approximations import Approximation, in_order
from rackfabric.base.errors import InputError, NoAnswerError, located
from rackfabric.base.progress import garbage_collection_paused
from rackfabric.cost.materials import count_parts
from rackfabric.cost.shares import cluster_shares, idle_gpus
from rackfabric.engine.job_band import errors_of_sum, job_errors
from rackfabric.engine.simulation import run_jobs
from rackfabric.library.band import Errors, band_factors
from rackfabric.questions.curves import BenchResult, Curve
from rackfabric.questions.job_results import JobResult, simulate_jobs
from rackfabric.questions.notes import gains_of_bench, gains_of_jobs
from rackfabric.questions.run import PreparedScenario, prepare, run_benches
from rackfabric.studies.cases import Outcome, ScenarioSnapshot, failed
from rackfabric.topology.cluster import Cluster
from rackfabric.view.table import Row
from rackfabric.workloads.results import JobErrors

TIMES = ("time_s", "time_low_s", "time_high_s")


@dataclass(frozen=True)
class Measurement:
    """What `measure` found. A design that did not run has a `reason`, and at most its `parts`.

    `time_s` is when the last job ends, and `time_errors` are that job's. `workloads` has the figures of each
    job and bench, by its name, and `errors` the errors of its time or, for a model, of its time for a token.
    `shares` has each job's share of the cluster, and `idle_gpus` counts the GPUs that are no job's.
    `absent` has the parts that were to fail and do not exist, each with the message that says so.
    `gains` has the notes on why less hardware can be faster, by their mechanisms.
    """

    status: str
    reason: str | None = None
    time_s: float | None = None
    time_low_s: float | None = None
    time_high_s: float | None = None
    time_errors: Errors = field(default_factory=dict)
    bottleneck: str | None = None
    gpus: int | None = None
    idle_gpus: int = 0
    parts: Mapping[str, Any] | None = None
    workloads: Mapping[str, Row] = field(default_factory=dict)
    errors: Mapping[str, Errors] = field(default_factory=dict)
    shares: Mapping[str, float] = field(default_factory=dict)
    approximations: Sequence[Approximation] = ()
    absent: Mapping[str, str] | None = None
    gains: Mapping[str, str] = field(default_factory=dict)

    @property
    def system(self) -> str:
        return str(self.parts["topology"]) if self.parts else ""

    @property
    def too_large(self) -> list[str]:
        """The names of the models that do not fit HBM."""
        return [name for name, figures in self.workloads.items() if figures.get("fits") is False]


@garbage_collection_paused()
def measure(snapshot: ScenarioSnapshot, failure: Sequence[str] = ()) -> Outcome:
    """Return a `Measurement` as JSON, with the parts named in `failure` down."""
    scenario, absent = snapshot.scenario_or_raise(), {}
    if failure:
        cluster = scenario.build_cluster()
        for name in failure:
            try:
                cluster.find_parts(name)
            except InputError as error:
                absent[name] = str(error)
        scenario = scenario.with_cluster({"fail": [name for name in failure if name not in absent]})
    try:
        prepared = prepare(scenario)
        cluster, outcome = prepared.cluster, _run(prepared)
    except (InputError, NoAnswerError) as error:
        # A design that is disconnected, or too small for its job, still has a price.
        cluster, outcome = scenario.build_cluster(), failed(error)
    parts = count_parts(cluster)
    return {**outcome, "parts": parts and asdict(parts), "absent": absent}


def _run(prepared: PreparedScenario) -> Outcome:
    cluster, jobs, outcome = prepared.cluster, list[JobResult](), Outcome()
    workloads: dict[str, Row] = {}
    errors: dict[str, JobErrors] = {}
    gains: dict[str, str] = {}
    if prepared.jobs:
        with located(prepared.scenario.origin):
            simulated = simulate_jobs(prepared.planner, prepared.placed, prepared.faults, with_gains=False)
        jobs, tenancies, gains = simulated.results, simulated.tenancies, gains_of_jobs(simulated)
        for job, of_job in zip(jobs, simulated.errors, strict=True):
            workloads[job.name], errors[job.name] = _job_figures(job, of_job), _on_hardware(of_job, cluster)
        shares = dict(zip(workloads, cluster_shares(tenancies, cluster.gpus), strict=True))
        outcome = {"shares": shares, "idle_gpus": idle_gpus(tenancies, cluster.gpus)}
    curves = run_benches(prepared)
    for curve in curves:
        name = f"{curve.label} bench" if curve.label in workloads else curve.label
        workloads[name], errors[name] = _bench_figures(curve), _bench_errors(curve)
        gains |= gains_of_bench(curve)

    starts_s = {job.name: job.start_s for job in jobs} or dict.fromkeys(workloads, 0.0)
    last = max(starts_s, key=lambda name: starts_s[name] + workloads[name]["time_s"])
    reported: list[JobResult | BenchResult] = [*jobs, *(curve.largest for curve in curves)]
    return outcome | {
        **{key: max(start_s + workloads[name][key] for name, start_s in starts_s.items()) for key in TIMES},
        "time_errors": errors_of_sum(
            [(starts_s[last], {}), (workloads[last]["time_s"], errors[last].of_time)]
        ),
        "bottleneck": workloads[last]["bottleneck"],
        "gpus": cluster.gpus,
        "workloads": workloads,
        "gains": gains,
        "errors": {name: of_each.of_token or of_each.of_time for name, of_each in errors.items()},
        "approximations": in_order(name for result in reported for name in result.approximations),
    }


def _on_hardware(errors: JobErrors, cluster: Cluster) -> JobErrors:
    """Name the GPU in each source, since systems with different GPUs share no error."""
    gpu = cluster.settings.gpu.name
    return JobErrors(
        *({f"{source} on {gpu}": ends for source, ends in each.items() if any(ends)} for each in errors)
    )


def _job_figures(job: JobResult, errors: JobErrors) -> Row:
    figures: Row = {"time_s": job.time_s, "slowdown": job.slowdown, "bottleneck": job.bottleneck}
    figures |= {key: getattr(job, key) for key in ("limited_by", "software", "time_low_s", "time_high_s")}
    if "end_to_end_s" in job.figures:  # A service counts with a request's time: arrivals set its own length.
        factors = 1, *band_factors(errors.of_time)
        figures |= {
            key: f * float(job.figures["end_to_end_s"]) for key, f in zip(TIMES, factors, strict=True)
        }
    steps = [step for step in job.steps if step.busbw_bytes_per_s]
    if steps:
        bus_bytes = sum((step.busbw_bytes_per_s or 0) * step.time_s for step in steps)
        figures["busbw_bytes_per_s"] = bus_bytes / sum(step.time_s for step in steps)
    for key in ("algorithm", "sharing"):
        if used := dict.fromkeys(filter(None, (getattr(step, key) for step in job.steps))):
            figures[f"{key}_used"] = ", ".join(used)
    return figures | job.own_figures(figures)


def _bench_errors(curve: Curve) -> JobErrors:
    """The planner has kept the bench's plan, so this run routes nothing."""
    planner, point = curve.planner, next(point for point in curve.points if point.result is curve.largest)
    [run] = run_jobs(planner, [point.job]).jobs
    bounds_s = {task.work: point.result.bound_s for task in point.job.tasks}
    return _on_hardware(JobErrors(job_errors(run, planner.band, bounds_s), {}), planner.cluster)


def _bench_figures(curve: Curve) -> Row:
    result = curve.largest
    return {
        "time_s": result.time_s,
        "bottleneck": result.bottleneck,
        "busbw_bytes_per_s": result.busbw_bytes_per_s,
        "size_bytes": result.size_bytes,
        "algorithm_used": result.algorithm,
        "sharing_used": result.sharing,
        **{key: getattr(result, key) for key in ("limited_by", "software", "time_low_s", "time_high_s")},
    }
