"""Time one collective over some sizes, as rccl-tests does. These are the numbers behind `bench`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from rackfabric.base import progress
from rackfabric.base.approximations import Approximation
from rackfabric.base.arrays import Ints
from rackfabric.base.errors import choose
from rackfabric.collectives.catalog import algorithms_for, bus_factor
from rackfabric.collectives.matrices import Algorithm, algorithm_name
from rackfabric.collectives.names import ALGORITHMS, COLLECTIVES
from rackfabric.engine.planning.bottleneck import Bottleneck
from rackfabric.engine.planning.plan import Plan
from rackfabric.engine.planning.planner import Planner
from rackfabric.engine.simulation import run_jobs
from rackfabric.engine.timeline import TaskRun, Timeline
from rackfabric.jobs.job import Job
from rackfabric.jobs.placed import place_jobs
from rackfabric.jobs.tasks import Collective, PlacedJob
from rackfabric.library.band import widest_figure
from rackfabric.questions.what_if import with_other_software
from rackfabric.view.result import Result
from rackfabric.view.table import Row

NO_BOTTLENECK = "none: no data crosses the network"


@dataclass(frozen=True)
class BenchResult(Result):
    """One collective at one size. Size, algbw and busbw mean what they mean in nccl-tests.

    `time_s` is `launch_s + latency_s + transfer_s`. `limited_by` is "bandwidth" if the transfer takes at
    least half of it, and else the larger of "latency" and "launch".
    `bottleneck` is the busiest link. `bound_s` is the least that any algorithm could take at the raw
    link rates, and `fraction_of_bound` is `bound_s / time_s`. Where no time passes, bandwidths are 0.
    `relayed` is true if GPUs carry each other's traffic, and `borrowed` if some of them are not ranks.
    `routing_gap` is the share of the time that better balanced routes might still save. Four in five
    measurements of healthy clusters should lie between `time_low_s` and `time_high_s`. `band_widened_by` is
    the assumed setting that widens that band most, or None. `software` is "today" or "tuned".
    `other_software_time_s` is the time with the other of the two, or None if that was not simulated.
    `healthy_time_s` is the time without the cluster's faults, or None if it has none.
    `approximations` names the shortcuts that the simulation took.
    """

    topology: str
    collective: str
    algorithm: str
    variant: str
    protocol: str
    ranks: int
    size_bytes: float
    time_s: float
    algbw_bytes_per_s: float
    busbw_bytes_per_s: float
    launch_s: float
    latency_s: float
    transfer_s: float
    limited_by: str
    bottleneck: str
    bound_s: float
    fraction_of_bound: float
    sharing: str
    relayed: bool
    estimated: bool
    borrowed: bool
    routing_gap: float
    software: str
    time_low_s: float
    time_high_s: float
    band_widened_by: str | None
    other_software_time_s: float | None
    healthy_time_s: float | None
    approximations: tuple[Approximation, ...]

    @property
    def rows(self) -> list[Row]:
        return [vars(self) | {"approximations": " ".join(self.approximations)}]


class CurvePoint(NamedTuple):
    """One size of a sweep. The planner keeps the plan of `job`, so running it again routes nothing."""

    result: BenchResult
    bottleneck: Bottleneck | None
    job: PlacedJob
    plan: Plan


@dataclass(frozen=True, eq=False)
class Curve:
    """One line on a chart: a sweep of sizes, and what it was run with."""

    label: str
    planner: Planner
    gpus: Ints
    algorithm: str | Algorithm
    points: Sequence[CurvePoint]

    @cached_property
    def results(self) -> list[BenchResult]:
        return [point.result for point in self.points]

    @cached_property
    def largest_point(self) -> CurvePoint:
        return max(self.points, key=lambda point: point.result.size_bytes)

    @property
    def largest(self) -> BenchResult:
        return self.largest_point.result

    def largest_run(self, detailed: bool = False) -> Timeline:
        """Run the largest size again, to see what it does to each link and rank."""
        return run_jobs(self.planner, [replace(self.largest_point.job, name=self.label)], detailed=detailed)


def curves(
    planner: Planner,
    collective: str,
    sizes_bytes: list[float],
    algorithms: Sequence[str | Algorithm],
    ranks: int | None,
    label: str,
) -> list[Curve]:
    """Return a sweep for each algorithm. `all` stands for each one that applies."""
    collective, gpus = choose("collective", collective, COLLECTIVES), planner.cluster.spread_ranks(ranks)
    chosen: list[str | Algorithm] = []
    for given in algorithms:
        one = given if callable(given) else choose("algorithm", str(given), ("auto", *ALGORITHMS, "all"))
        every = algorithms_for(collective, "auto", in_switch=planner.in_switch) if one == "all" else [one]
        chosen += [algorithm for algorithm in every if algorithm not in chosen]
    found: list[Curve] = []
    for algorithm in chosen:
        name = f"{label}, {algorithm_name(algorithm)}" if len(chosen) > 1 else label
        with progress.stage(1 / (len(chosen) - len(found) + 1)):
            points = _points(planner, collective, sizes_bytes, algorithm, gpus)
        found.append(Curve(name, planner, gpus, algorithm, points))
    return found


def beside_other_software(curve: Curve) -> Curve:
    """Return a curve whose results also have their time with the other software, if the cluster has one."""
    planner = curve.planner
    others_s = with_other_software(
        planner.cluster,
        len(curve.gpus),
        lambda other: _times_with(curve, Planner(other, planner.sharing, planner.tolerance)),
    )
    return _with_times(curve, "other_software_time_s", others_s) if others_s else curve


def beside_healthy(curve: Curve) -> Curve:
    """Return a curve whose results also have their time without the faults, if there are any."""
    cluster = curve.planner.cluster
    if not cluster.faults:
        return curve
    return _with_times(
        curve, "healthy_time_s", _times_with(curve, curve.planner.under(cluster.without_faults()))
    )


def _times_with(curve: Curve, planner: Planner) -> list[float]:
    return [run.time_s for run in run_each(planner, [point.job for point in curve.points])]


def _with_times(curve: Curve, name: str, times_s: Sequence[Any]) -> Curve:
    points = [
        point._replace(result=replace(point.result, **{name: time_s}))
        for point, time_s in zip(curve.points, times_s, strict=True)
    ]
    return replace(curve, points=points)


def sweep_sizes(
    planner: Planner,
    collective: str,
    sizes_bytes: list[float],
    algorithm: str | Algorithm,
    gpus: Ints,
    groups: Sequence[Sequence[int]] = (),
) -> list[BenchResult]:
    """Return a result for each size on these GPUs. A planner that is used again routes nothing twice.

    With `groups` of ranks, all of them run the collective at once.
    """
    return [point.result for point in _points(planner, collective, sizes_bytes, algorithm, gpus, groups)]


def time_alone_s(
    planner: Planner,
    collective: str,
    size_bytes: float,
    algorithm: str,
    gpus: Ints,
    groups: Sequence[Sequence[int]] = (),
) -> float:
    """Return only the time of one size. A collective that has the fabric to itself takes its plan's time."""
    ranks = np.array(groups) if groups else np.arange(len(gpus))[None, :]
    work = Collective(collective, ranks, size_bytes, algorithm)
    return planner.plan(work, gpus, planner.relays_of(gpus)).time_s


def run_each(planner: Planner, jobs: Sequence[PlacedJob]) -> Iterator[TaskRun]:
    """Run each size on a clock of its own, so that its time does not depend on the other sizes."""
    for done, job in enumerate(jobs):
        progress.report("sizes", done, len(jobs))
        yield run_jobs(planner, [job]).jobs[0].tasks[0]


def _points(
    planner: Planner,
    collective: str,
    sizes_bytes: list[float],
    algorithm: str | Algorithm,
    gpus: Ints,
    groups: Sequence[Sequence[int]] = (),
) -> list[CurvePoint]:
    sweep = Job("", gpus, groups={"all": [list(group) for group in groups]} if groups else None)
    for size in [0.0] if collective == "barrier" else sizes_bytes:
        sweep.collective(collective, size, algorithm=algorithm, after=[], group="all" if groups else None)
    [placed] = place_jobs(planner.cluster, [sweep])
    jobs = [replace(placed, tasks=[task]) for task in placed.tasks]
    ranks, points = len(groups[0] if groups else gpus), []
    for job, run in zip(jobs, run_each(planner, jobs), strict=True):
        assert run.plan
        result = result_of(planner, collective, ranks, run)
        points.append(CurvePoint(result, run.plan.bottleneck, job, run.plan))
    return points


def result_of(planner: Planner, collective: str, ranks: int, run: TaskRun) -> BenchResult:
    """Return the result of one size's run."""
    plan = run.plan
    assert plan
    low, high = planner.band.factors(plan)
    per_second = 1 / run.time_s if run.time_s else 0.0
    limit = "latency" if plan.latency_s >= plan.launch_s else "launch"
    if plan.transfer_s >= plan.latency_s + plan.launch_s:  # as in a job, which counts those two together
        limit = "bandwidth"
    return BenchResult(
        topology=planner.cluster.name,
        collective=collective,
        algorithm=plan.algorithm,
        variant=plan.variant,
        protocol=plan.mode.protocol,
        ranks=ranks,
        size_bytes=int(plan.size_bytes) if plan.size_bytes.is_integer() else plan.size_bytes,
        time_s=run.time_s,
        algbw_bytes_per_s=plan.size_bytes * per_second,
        busbw_bytes_per_s=plan.size_bytes * per_second * bus_factor(collective, ranks),
        launch_s=plan.launch_s,
        latency_s=plan.latency_s,
        transfer_s=plan.transfer_s,
        limited_by=limit if run.time_s else "nothing",
        bottleneck=str(plan.bottleneck or NO_BOTTLENECK),
        bound_s=plan.bound_s,
        fraction_of_bound=plan.bound_s * per_second,
        sharing=plan.sharing,
        relayed=plan.relayed,
        estimated=plan.estimated,
        borrowed=plan.borrowed,
        routing_gap=plan.routing_gap,
        software=planner.cluster.settings.software,
        time_low_s=low * run.time_s,
        time_high_s=high * run.time_s,
        band_widened_by=widest_figure(planner.band.errors(plan)),
        other_software_time_s=None,
        healthy_time_s=None,
        approximations=tuple(run.approximations),
    )
