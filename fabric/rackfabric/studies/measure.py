"""The case of a sweep or a plan: run a design's jobs, benches or queue, and keep the figures to compare."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from math import log
from typing import Any

from rackfabric.base.approximations import Approximation, in_order
from rackfabric.base.errors import InputError, NoAnswerError, collected_notes, collecting_notes, located
from rackfabric.base.progress import garbage_collection_paused
from rackfabric.cost.materials import count_parts
from rackfabric.cost.shares import cluster_shares, idle_gpus
from rackfabric.engine.job_band import errors_of_sum
from rackfabric.library.band import Errors, band_factors
from rackfabric.questions.curves import BenchResult, Curve
from rackfabric.questions.expert_curves import ExpertResult
from rackfabric.questions.job_results import JobResult, simulate_jobs, with_healthy_times
from rackfabric.questions.notes import gains_of_bench, gains_of_jobs
from rackfabric.questions.queue import queue_notes
from rackfabric.questions.queue.figures import QueueFigures
from rackfabric.questions.queue.simulate import run_queue
from rackfabric.questions.run import prepare, run_benches
from rackfabric.questions.scenario.source import Scenario
from rackfabric.studies.cases import Outcome, ScenarioSnapshot, failed
from rackfabric.topology.cluster import Cluster
from rackfabric.view.table import Row
from rackfabric.workloads.results import JobErrors

TIMES = ("time_s", "time_low_s", "time_high_s")
QUEUE = "queue"  # the name of a queue, which is its case's only workload
_IDLE_END = "the idle end of the queue"


@dataclass(frozen=True)
class Measurement:
    """What `measure` found. A design that did not run has a `reason`, and at most its `parts`.

    `time_s` is when the last job ends, and `time_errors` are that job's. `workloads` has the figures of each
    job, bench or queue, by its name, and `errors` the errors of its time or, for a model, of a token's time.
    `shares` has each job's share of the cluster, and `idle_gpus` counts the GPUs that are no job's.
    `absent` has the parts that were to fail and do not exist, each with the message that says so.
    `gains` has the notes on why less hardware can be faster, by their mechanisms. `drawn` names what a
    queue drew at random.
    """

    status: str
    reason: str | None = None
    time_s: float | None = None
    time_low_s: float | None = None
    time_high_s: float | None = None
    time_errors: Errors = field(default_factory=dict)
    bottleneck: str | None = None
    part_noun: str = "rack"
    gpus: int | None = None
    idle_gpus: int = 0
    parts: Mapping[str, Any] | None = None
    workloads: Mapping[str, Row] = field(default_factory=dict)
    errors: Mapping[str, Errors] = field(default_factory=dict)
    shares: Mapping[str, float] = field(default_factory=dict)
    approximations: Sequence[Approximation] = ()
    absent: Mapping[str, str] | None = None
    gains: Mapping[str, str] = field(default_factory=dict)
    notes: Sequence[str] = ()
    drawn: Sequence[str] = ()

    @property
    def system(self) -> str:
        return str(self.parts["topology"]) if self.parts else ""

    @property
    def queue(self) -> Row | None:
        """The queue's figures, if one ran. A job that is named like it has no waits."""
        figures = self.workloads.get(QUEUE, {})
        return figures if "wait_p99_s" in figures else None

    @property
    def too_large(self) -> list[str]:
        """The names of the models that do not fit HBM."""
        return [name for name, figures in self.workloads.items() if figures.get("fits") is False]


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
        if scenario.queue:
            cluster, outcome = _run_queue(scenario)
        else:  # Of a run with a plan's `failure`, no row is shown.
            cluster, outcome = _run_jobs_and_benches(scenario, with_healthy=not failure)
    except (InputError, NoAnswerError) as error:
        # A design that is disconnected, or too small for its job, still has a price.
        cluster, outcome = scenario.build_cluster(), failed(error)
    parts = count_parts(cluster)
    return {**outcome, "parts": parts and asdict(parts), "absent": absent, "part_noun": cluster.part_noun}


def _run_queue(scenario: Scenario) -> tuple[Cluster, Outcome]:
    with collecting_notes():
        run = run_queue(scenario)
        notes = [*collected_notes(), *queue_notes(run)]
    figures = QueueFigures(run).overall()
    # How long the last few jobs keep a nearly empty cluster running is luck. Without that idle end, the
    # queue would be shorter and its GPU-hours cheaper.
    errors = time_errors = {_IDLE_END: (log(max(1 - figures["idle_at_end"], 1e-9)), 0.0)}
    if figures["useful_share"] and 0 < (figures["offered_load"] or 0) < 1 and not figures["overloaded"]:
        # The cluster keeps up, so all that follows the last arrival is such luck. And the time that jobs
        # lose comes out of idle time, for nothing, although it could have been sold.
        errors = {
            _IDLE_END: (log(figures["useful_share"] / figures["offered_load"]), 0.0),
            "the time that jobs lose": (0.0, -log(figures["goodput"])),
        }
        notes.append(
            "The jobs leave GPUs idle, so the cost of a useful GPU-hour follows the price and when the last "
            "job ends, not how much jobs are slowed. A lead that rests on that is too close to call."
        )
    return run.cluster, {
        "time_s": figures["time_s"],
        "time_errors": time_errors,
        "gpus": run.cluster.gpus,
        "workloads": {QUEUE: figures | {"software": run.cluster.settings.software}},
        "errors": {QUEUE: errors},
        "approximations": run.approximations,
        "notes": notes,
        "drawn": [name for name, is_so in (("jobs", run.is_mix), ("failures", run.parts_fail)) if is_so],
    }


@garbage_collection_paused()
def _run_jobs_and_benches(scenario: Scenario, with_healthy: bool) -> tuple[Cluster, Outcome]:
    prepared = prepare(scenario)
    cluster, jobs, outcome = prepared.cluster, list[JobResult](), Outcome()
    workloads: dict[str, Row] = {}
    errors: dict[str, JobErrors] = {}
    gains: dict[str, str] = {}
    if prepared.jobs:
        with located(scenario.origin):
            simulated = simulate_jobs(prepared.planner, prepared.placed, prepared.faults, with_gains=False)
            if with_healthy and any("healthy_time_s" in job.figures for job in simulated.results):
                simulated = with_healthy_times(simulated, prepared.jobs, prepared.faults)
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
    return cluster, outcome | {
        **{key: max(start_s + workloads[name][key] for name, start_s in starts_s.items()) for key in TIMES},
        "time_errors": errors_of_sum(
            [(starts_s[last], {}), (workloads[last]["time_s"], errors[last].of_time)]
        ),
        "bottleneck": workloads[last]["bottleneck"],
        "gpus": cluster.gpus,
        "workloads": workloads,
        "gains": gains,
        "notes": [_largest_only(curve) for curve in curves if len(curve.points) > 1],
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
    if "healthy_time_s" in job.figures:  # As in `run`, it goes with the job's `time_s`.
        figures["healthy_time_s"] = job.healthy_time_s
    steps = [step for step in job.steps if step.busbw_bytes_per_s]
    if steps:
        bus_bytes = sum((step.busbw_bytes_per_s or 0) * step.time_s for step in steps)
        figures["busbw_bytes_per_s"] = bus_bytes / sum(step.time_s for step in steps)
    for key in ("algorithm", "sharing"):
        if used := dict.fromkeys(filter(None, (getattr(step, key) for step in job.steps))):
            figures[f"{key}_used"] = ", ".join(used)
    return figures | job.own_figures(figures)


def _largest_only(curve: Curve) -> str:
    key = "tokens" if isinstance(curve.largest, ExpertResult) else "size"
    return f"A bench counts at its largest size. Put `{key}` in [vary] for a row at each size."


def _bench_errors(curve: Curve) -> JobErrors:
    planner = curve.planner
    return _on_hardware(JobErrors(planner.band.errors(curve.largest_point.plan), {}), planner.cluster)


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
