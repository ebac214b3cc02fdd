"""Run jobs together, and each alone for its slowdown."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Unpack

from rackfabric.base import progress
from rackfabric.base.errors import InputError
from rackfabric.base.files.schema import validate
from rackfabric.base.garbage import collection_paused
from rackfabric.base.options.common import EngineOptions
from rackfabric.base.options.declare import takes_options
from rackfabric.engine.planner import Planner
from rackfabric.engine.simulation import run_jobs
from rackfabric.engine.timeline import Timeline
from rackfabric.jobs.job import Job
from rackfabric.jobs.placed import place_jobs
from rackfabric.jobs.tasks import PlacedJob
from rackfabric.questions.job_results import JobResult, RunResult, job_result
from rackfabric.questions.notes import run_notes
from rackfabric.questions.scenario.jobs import build_faults
from rackfabric.questions.scenario.source import Scenario
from rackfabric.questions.scenario.tables import FaultTables
from rackfabric.results import with_source
from rackfabric.topology.cluster import Cluster, ClusterRecipe, Fault


class TimedFault(NamedTuple):
    """A `Fault` without its parts, which would keep the cluster's large arrays alive."""

    name: str
    factor: float
    at_s: float
    repair_s: float


def timed_faults(faults: Sequence[Fault]) -> list[TimedFault]:
    return [TimedFault(fault.name, fault.factor, fault.at_s, fault.repair_s) for fault in faults]


@dataclass(frozen=True)
class RunSource:
    """What a result of jobs remembers, so that it can be plotted. `timeline` may have to run them again."""

    recipe: ClusterRecipe
    timeline: Callable[[], Timeline]
    notes: Sequence[str] = ()
    scenario: Scenario | None = None
    faults: Sequence[TimedFault] = ()


@takes_options
def simulate(
    cluster: Cluster,
    jobs: Job | Iterable[Job],
    faults: Iterable[Mapping[str, Any]] = (),
    **options: Unpack[EngineOptions],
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
        `sharing` and `tolerance`.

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
    results, timeline = job_results(planner, place_jobs(cluster, listed, timed, planner.sharing), timed)
    notes = run_notes(results, timeline, cluster.faults, planner.tolerance)
    return with_source(
        RunResult(results, {}),
        RunSource(ClusterRecipe(cluster), lambda: timeline, notes, faults=timed_faults(timed)),
    )


@collection_paused()
def job_results(
    planner: Planner, jobs: Sequence[PlacedJob], faults: Sequence[Fault], detailed: bool = False
) -> tuple[list[JobResult], Timeline]:
    with progress.stage(0.9):
        timeline = run_jobs(planner, jobs, faults, detailed)
    results: list[JobResult] = []
    with progress.stage(1):
        for together in timeline.jobs:
            progress.report("each job alone", len(results), len(jobs))
            alone = run_jobs(planner, [together.job], faults).jobs[0] if len(jobs) > 1 else together
            results.append(job_result(planner, timeline, together, alone.time_s))
    return results, timeline
