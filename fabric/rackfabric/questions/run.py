"""Run a scenario: its jobs together, each job alone, and its benchmarks."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import inf
from pathlib import Path
from typing import Any

from rackfabric.engine.planner import Planner
from rackfabric.engine.simulation import simulate
from rackfabric.engine.timeline import Timeline
from rackfabric.errors import InputError
from rackfabric.files.where import located
from rackfabric.jobs.totals import Totals
from rackfabric.questions.bench import Curve, curves
from rackfabric.questions.job_results import JobResult, RunResult, job_result
from rackfabric.scenario.jobs import BuiltJob, build_job
from rackfabric.scenario.placement import place_jobs
from rackfabric.scenario.source import Scenario, build_cluster, cluster_options, merged, read_scenario
from rackfabric.scenario.tables import FaultTable, ScenarioTable
from rackfabric.topology.cluster import Cluster, Fault


@dataclass(frozen=True)
class Prepared:
    """A scenario with everything checked and built, and nothing simulated."""

    scenario: Scenario
    table: ScenarioTable
    planner: Planner
    jobs: list[BuiltJob]
    faults: list[Fault]

    @property
    def cluster(self) -> Cluster:
        return self.planner.cluster


def run(scenario: str | Path | Mapping[str, Any], *, cluster: Mapping[str, Any] | None = None) -> RunResult:
    """Run a shipped scenario's name, a TOML file, or the same tables as a dict.

    `cluster` changes keys of the scenario's `[cluster]`, such as `{"racks": 4, "ideal": True}`.
    Its `topology` may be a networkx graph.

    >>> job = {"ranks": "0-1", "steps": [{"collective": "send-recv", "size": "1.8 GB"}]}
    >>> round(run({"job": [job]}, cluster={"ideal": True}).jobs[0].end_s, 9)
    0.001
    """
    source = read_scenario(scenario).with_cluster(cluster or {})
    for table in source.study:
        raise InputError(
            f"{source.origin}: this is a study, with a [{table}] table. Use sweep, plan or resilience."
        )
    prepared = prepare(source)
    return RunResult(run_jobs(prepared)[0], {curve.label: curve.results for curve in run_benches(prepared)})


def prepare(scenario: Scenario) -> Prepared:
    table = scenario.checked()
    with located(scenario.origin):
        planner = _planner(table.cluster, scenario)
        cluster = planner.cluster
        names = [job.name if job.name is not None else f"job{number}" for number, job in enumerate(table.job)]
        jobs, faults, totals = [], [], Totals()
        for number, (job, gpus) in enumerate(zip(table.job, place_jobs(cluster, table.job), strict=True)):
            with located(f"job[{number}]"):
                if names[number] in names[:number]:
                    raise InputError(f"another job is named {names[number]!r} too. Rename one.")
                jobs.append(
                    build_job(names[number], job, cluster, gpus, scenario.files, planner.sharing, totals)
                )
        for number, fault in enumerate(table.fault):
            with located(f"fault[{number}]"):
                faults += _faults(fault, cluster)
    return Prepared(scenario, table, planner, jobs, faults)


def _planner(cluster: Mapping[str, Any], scenario: Scenario) -> Planner:
    options = cluster_options(cluster)
    return Planner(build_cluster(cluster, scenario.files), options.sharing, options.tolerance)


def _faults(table: FaultTable, cluster: Cluster) -> list[Fault]:
    delay_s = cluster.settings.routing.reroute_delay if table.reroute_delay is None else table.reroute_delay
    return [
        Fault(name, cluster.find_parts(name), share, table.at, table.repair or inf, delay_s)
        for name, share in [*((name, 0.0) for name in table.fail), *table.degrade.items()]
    ]


def run_jobs(prepared: Prepared, detailed: bool = False) -> tuple[list[JobResult], Timeline]:
    """Run the jobs together, and each alone for its slowdown."""
    planner, jobs = prepared.planner, [built.job for built in prepared.jobs]
    with located(prepared.scenario.origin):
        timeline = simulate(planner, jobs, prepared.faults, detailed)
    results = []
    for built, together in zip(prepared.jobs, timeline.jobs, strict=True):
        alone = simulate(planner, [built.job], prepared.faults).jobs[0] if len(jobs) > 1 else together
        results.append(job_result(planner, timeline, built, together, alone.end_s - alone.start_s))
    return results, timeline


def run_benches(prepared: Prepared) -> list[Curve]:
    found: list[Curve] = []
    for number, table in enumerate(prepared.table.bench):
        with located(prepared.scenario.origin), located(f"bench[{number}]"):
            planner = prepared.planner
            if table.cluster:
                planner = _planner(merged(prepared.table.cluster, table.cluster), prepared.scenario)
            sizes_bytes = table.sizes or table.size or [0.0]
            label = table.label if table.label is not None else table.collective
            for curve in curves(planner, table.collective, sizes_bytes, table.algorithm, table.ranks, label):
                if any(curve.label == other.label for other in found):
                    raise InputError(
                        f"another bench is labelled {curve.label!r} too. Give each its own `label`."
                    )
                found.append(curve)
    return found
