"""Run a scenario: its jobs, and its benchmarks."""

from dataclasses import dataclass, replace

from rackfabric.base.errors import InputError
from rackfabric.base.files.where import located
from rackfabric.cost.materials import Bill, bill_for, count_parts
from rackfabric.cost.ownership import token_figures
from rackfabric.cost.prices import Prices, read_prices
from rackfabric.engine.planner import Planner
from rackfabric.engine.simulation import run_jobs
from rackfabric.engine.timeline import Timeline
from rackfabric.jobs.job import Job
from rackfabric.jobs.placed import place_jobs
from rackfabric.jobs.tasks import PlacedJob
from rackfabric.questions.bench import BenchResults, Curve, curves
from rackfabric.questions.job_results import JobResult, RunResult
from rackfabric.questions.notes import run_notes
from rackfabric.questions.scenario.jobs import build_faults, build_jobs
from rackfabric.questions.scenario.source import (
    ClusterChoice,
    Scenario,
    ScenarioSource,
    read_scenario,
    same_software,
)
from rackfabric.questions.simulate import RunSource, job_results, timed_faults
from rackfabric.results import with_source
from rackfabric.topology.cluster import Cluster, ClusterRecipe, Fault


@dataclass(frozen=True)
class Prepared:
    """A scenario with everything checked and built, and nothing simulated."""

    scenario: Scenario
    planner: Planner
    jobs: list[Job]
    placed: list[PlacedJob]
    faults: list[Fault]

    @property
    def cluster(self) -> Cluster:
        return self.planner.cluster

    # STAND-INS
    @property
    def table(self):  # type: ignore[no-untyped-def]
        from types import SimpleNamespace

        return SimpleNamespace(bench=self.scenario.benches)

    # END


def run(scenario: ScenarioSource, *, cluster: ClusterChoice | None = None) -> RunResult:
    """Run a scenario's jobs and benchmarks.

    Parameters
    ----------
    scenario
        A shipped scenario's name, a TOML file, or the same tables as a dict.
    cluster
        A `Cluster` to run it on, or changes to keys of its `[cluster]`, as `{"racks": 4, "ideal": True}`.

    Examples
    --------
    >>> job = {"ranks": "0-1", "steps": [{"collective": "send-recv", "size": "1.8 GB"}]}
    >>> round(run({"job": [job]}, cluster={"ideal": True}).jobs[0].end_s, 9)
    0.001
    """
    source = read_scenario(scenario).with_cluster(cluster)
    if source.study:
        raise InputError(
            f"{source.origin}: this is a study, with a [{next(iter(source.study))}] table. "
            "Use sweep, plan or resilience."
        )
    return run_prepared(prepare(source, cluster if isinstance(cluster, Cluster) else None))[0]


def run_prepared(prepared: Prepared, keep_timeline: bool = False) -> tuple[RunResult, list[Curve]]:
    """Run a scenario. Unless it is to `keep_timeline`, which takes memory, its plots run the jobs again."""
    scenario, cluster = prepared.scenario, prepared.cluster
    jobs, timeline = run_scenario_jobs(prepared, detailed=keep_timeline)
    jobs = _with_cost_of_tokens(prepared, jobs)
    found, recipe = run_benches(prepared), ClusterRecipe(cluster)

    def again() -> Timeline:
        anew = prepare(scenario, recipe.cluster())
        return run_jobs(anew.planner, anew.placed, anew.faults, detailed=True)

    notes = run_notes(jobs, timeline, cluster.faults, prepared.planner.tolerance) if jobs else []
    source = RunSource(
        recipe, (lambda: timeline) if keep_timeline else again, notes, scenario, timed_faults(prepared.faults)
    )
    return with_source(RunResult(jobs, {c.label: BenchResults(c.results) for c in found}), source), found


def scenario_bill(scenario: Scenario, cluster: Cluster) -> tuple[Bill, Prices] | None:
    """Return the cluster's bill, if the scenario names its prices."""
    if (given := scenario.heading.prices) is None:
        return None
    with located(scenario.origin):
        prices, parts = read_prices(given, scenario.files.base), count_parts(cluster)
        if parts is None:
            raise InputError("an imported graph has no bill of materials. Leave out the prices.")
        return bill_for(parts, prices), prices


def _with_cost_of_tokens(prepared: Prepared, jobs: list[JobResult]) -> list[JobResult]:
    if (priced := scenario_bill(prepared.scenario, prepared.cluster)) is None:
        return jobs
    ranks = sum(job.ranks for job in jobs)
    return [
        replace(job, figures={**job.figures, **token_figures(*priced, job.figures, job.ranks / ranks, None)})
        for job in jobs
    ]


def prepare(scenario: Scenario, cluster: Cluster | None = None) -> Prepared:
    """Check and build a scenario. `cluster` is that of its `[cluster]`, if it has been built already."""
    scenario.check()
    with located(scenario.origin):
        if scenario.heading.training_tokens:
            raise InputError("training_tokens is for a study. Use sweep or plan, or remove the key.")
        if software := _same_software_for_benches(scenario):
            scenario, cluster = scenario.with_cluster(software), None
        planner, jobs = _planner(scenario, cluster), build_jobs(scenario)
        faults = build_faults(scenario.faults, planner.cluster)
        placed = place_jobs(planner.cluster, jobs, faults, planner.sharing)
    return Prepared(scenario, planner, jobs, placed, faults)


def _same_software_for_benches(scenario: Scenario) -> dict[str, str]:
    if not any(bench.cluster and "topology" in bench.cluster.written() for bench in scenario.benches):
        return {}
    compared = [scenario.for_bench(bench) for bench in scenario.benches]
    chosen_keys = [key for one in compared for key in one.cluster.settings]
    return same_software([one.topology() for one in compared], chosen_keys)


def _planner(scenario: Scenario, cluster: Cluster | None = None) -> Planner:
    options = scenario.cluster.options
    return Planner(cluster or scenario.build_cluster(), options.sharing, options.tolerance)


def run_scenario_jobs(prepared: Prepared, detailed: bool = False) -> tuple[list[JobResult], Timeline]:
    with located(prepared.scenario.origin):
        return job_results(prepared.planner, prepared.placed, prepared.faults, detailed)


def run_benches(prepared: Prepared) -> list[Curve]:
    found: list[Curve] = []
    scenario = prepared.scenario
    for number, bench in enumerate(scenario.benches):
        with located(scenario.origin), located(f"bench[{number}]"):
            planner = _planner(scenario.for_bench(bench)) if bench.cluster else prepared.planner
            label = bench.collective if bench.label is None else bench.label
            for curve in curves(
                planner, bench.collective, bench.sizes_bytes, bench.algorithm, bench.ranks, label
            ):
                if any(curve.label == other.label for other in found):
                    raise InputError(
                        f"another bench is labelled {curve.label!r} too. Give each its own `label`."
                    )
                found.append(curve)
    return found
