"""The case of a sweep or a plan: run one design, and keep the figures that studies compare."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from rackfabric.base.approximations import Approximation, in_order
from rackfabric.base.errors import InputError, NoAnswerError
from rackfabric.cost.materials import count_parts
from rackfabric.questions.curves import BenchResult, Curve
from rackfabric.questions.job_results import JobResult
from rackfabric.questions.run import PreparedScenario, prepare, run_benches
from rackfabric.studies.cases import Outcome, ScenarioSnapshot, failed
from rackfabric.view.table import Row


@dataclass(frozen=True)
class Measurement:
    """What `measure` found. A design that did not run has a `reason`, and at most its `parts`.

    `time_s` is when the last job ends. `workloads` has the figures of each job and bench, by its name.
    `shares` has each job's share of the cluster's cost, which is in proportion to its ranks.
    `absent` has the parts that were to fail and do not exist, each with the message that says so.
    """

    status: str
    reason: str | None = None
    time_s: float | None = None
    bottleneck: str | None = None
    gpus: int | None = None
    parts: Mapping[str, Any] | None = None
    workloads: Mapping[str, Row] = field(default_factory=dict)
    shares: Mapping[str, float] = field(default_factory=dict)
    approximations: Sequence[Approximation] = ()
    absent: Mapping[str, str] | None = None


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
    jobs = prepared.simulate_jobs().results if prepared.jobs else []
    workloads = {job.name: _job_figures(job) for job in jobs}
    curves = run_benches(prepared)
    for curve in curves:
        name = f"{curve.label} bench" if curve.label in workloads else curve.label
        workloads[name] = _bench_figures(curve)
    if jobs:
        ends_s = {job.name: _end_s(job) for job in jobs}
    else:
        ends_s = {name: figures["time_s"] for name, figures in workloads.items()}
    last = max(ends_s, key=ends_s.__getitem__)
    reported: list[JobResult | BenchResult] = [*jobs, *(curve.largest for curve in curves)]
    return {
        "time_s": ends_s[last],
        "bottleneck": workloads[last]["bottleneck"],
        "gpus": prepared.cluster.gpus,
        "workloads": workloads,
        "shares": {job.name: job.ranks / sum(other.ranks for other in jobs) for job in jobs},
        "approximations": in_order(name for result in reported for name in result.approximations),
    }


def _end_s(job: JobResult) -> float:
    """A service counts with a request's mean time, since its own length is set by the arrivals."""
    return job.start_s + float(job.figures["end_to_end_s"]) if "end_to_end_s" in job.figures else job.end_s


def _job_figures(job: JobResult) -> Row:
    figures: Row = {"time_s": job.time_s, "slowdown": job.slowdown, "bottleneck": job.bottleneck}
    figures |= {key: getattr(job, key) for key in ("limited_by", "software", "time_low_s", "time_high_s")}
    if "end_to_end_s" in job.figures:
        figures |= _request_times(job)
    steps = [step for step in job.steps if step.busbw_bytes_per_s]
    if steps:
        bus_bytes = sum((step.busbw_bytes_per_s or 0) * step.time_s for step in steps)
        figures["busbw_bytes_per_s"] = bus_bytes / sum(step.time_s for step in steps)
    for key in ("algorithm", "sharing"):
        if used := dict.fromkeys(filter(None, (getattr(step, key) for step in job.steps))):
            figures[f"{key}_used"] = ", ".join(used)
    return figures | job.own_figures(figures)


def _request_times(job: JobResult) -> Row:
    """Return a request's mean time. Its band is the first token's plus that of all the later tokens."""
    times = {key: float(value) for key, value in job.figures.items() if key.endswith("_s")}
    later_tokens = (times["end_to_end_s"] - times["time_to_first_token_s"]) / times["time_per_token_s"]
    return {
        "time_s": times["end_to_end_s"],
        "time_low_s": times["time_to_first_token_low_s"] + later_tokens * times["time_per_token_low_s"],
        "time_high_s": times["time_to_first_token_high_s"] + later_tokens * times["time_per_token_high_s"],
    }


def _bench_figures(curve: Curve) -> Row:
    result = curve.largest
    return {
        "time_s": result.time_s,
        "bottleneck": result.bottleneck,
        "busbw_bytes_per_s": result.busbw_bytes_per_s,
        "size_bytes": result.size_bytes,
        "algorithm_used": result.algorithm,
        "sharing_used": result.sharing,
        **{key: getattr(result, key) for key in ("software", "time_low_s", "time_high_s")},
    }
