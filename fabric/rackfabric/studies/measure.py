"""Run one design and keep the figures that studies compare."""

from dataclasses import asdict, replace
from typing import Any

from rackfabric.base.approximations import in_order
from rackfabric.base.errors import InputError, NoAnswerError
from rackfabric.cost.materials import count_parts
from rackfabric.questions.curves import BenchResult, Curve
from rackfabric.questions.job_results import JobResult
from rackfabric.questions.run import prepare, run_benches
from rackfabric.questions.scenario.source import Scenario
from rackfabric.studies.cases import Outcome, ScenarioSnapshot, failed


def measure(snapshot: ScenarioSnapshot) -> Outcome:
    """Return `time_s`, the design's `parts`, and the figures of each job and bench in `workloads`.

    `shares` has each job's share of the cluster's cost, which is in proportion to its ranks.
    """
    return measure_scenario(snapshot.scenario_or_raise())


def measure_scenario(scenario: Scenario) -> Outcome:
    try:
        return _outcome(scenario)
    except (InputError, NoAnswerError) as error:
        # A design that is disconnected, or too small for its job, still has a price.
        parts = count_parts(scenario.build_cluster())
        return {**failed(error), "parts": parts and asdict(parts)}


def _outcome(scenario: Scenario) -> Outcome:
    prepared = prepare(scenario)
    jobs = prepared.simulate_jobs().results if prepared.jobs else []
    workloads = {job.name: _job_figures(job) for job in jobs}
    curves = run_benches(prepared)
    for curve in curves:
        name = f"{curve.label} bench" if curve.label in workloads else curve.label
        workloads[name] = _bench_figures(curve)
    if jobs:
        ends_s = {job.name: job.end_s for job in jobs}
    else:
        ends_s = {name: figures["time_s"] for name, figures in workloads.items()}
    last = max(ends_s, key=ends_s.__getitem__)
    parts = count_parts(prepared.cluster)
    reported: list[JobResult | BenchResult] = [*jobs, *(curve.largest for curve in curves)]
    return {
        "time_s": ends_s[last],
        "bottleneck": workloads[last]["bottleneck"],
        "gpus": prepared.cluster.gpus,
        "parts": parts and asdict(parts),
        "workloads": workloads,
        "shares": {job.name: job.ranks / sum(other.ranks for other in jobs) for job in jobs},
        "approximations": in_order(name for result in reported for name in result.approximations),
    }


def _job_figures(job: JobResult) -> dict[str, Any]:
    figures: dict[str, Any] = {"time_s": job.time_s, "slowdown": job.slowdown, "bottleneck": job.bottleneck}
    figures |= {key: getattr(job, key) for key in ("limited_by", "software", "time_low_s", "time_high_s")}
    steps = [step for step in job.steps if step.busbw_bytes_per_s]
    if steps:
        bus_bytes = sum((step.busbw_bytes_per_s or 0) * step.time_s for step in steps)
        figures["busbw_bytes_per_s"] = bus_bytes / sum(step.time_s for step in steps)
    for key in ("algorithm", "sharing"):
        if used := dict.fromkeys(filter(None, (getattr(step, key) for step in job.steps))):
            figures[f"{key}_used"] = ", ".join(used)
    return figures | job.own_figures(figures)


def _bench_figures(curve: Curve) -> dict[str, Any]:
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


def split_by_workload(scenario: Scenario) -> list[Scenario]:
    """Split a scenario into one for each job, with the timed faults, and one for all its benches."""
    jobs, benches, faults = (scenario.entries.get(kind, ()) for kind in ("job", "bench", "fault"))
    # A job keeps the name that its number gave it, although it becomes the only job.
    named = [
        job.with_value(("name",), f"job{number}") if job.written.get("name") is None else job
        for number, job in enumerate(jobs)
    ]
    parts = [replace(scenario, entries={"job": [job], "fault": faults}) for job in named]
    if benches:
        parts.append(replace(scenario, entries={"bench": benches}))
    return parts or [scenario]
