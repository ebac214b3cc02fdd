"""Time one collective over some sizes, as rccl-tests does."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Unpack

import numpy as np

from rackfabric.base import progress
from rackfabric.base.arrays import Ints
from rackfabric.base.errors import RackfabricError, choose
from rackfabric.base.files.schema import Sizes, read_sizes
from rackfabric.base.options.common import BenchOptions
from rackfabric.base.options.declare import takes_options
from rackfabric.collectives.catalog import algorithms_for, bus_factor
from rackfabric.collectives.matrices import Algorithm, algorithm_name
from rackfabric.collectives.names import ALGORITHMS, COLLECTIVES
from rackfabric.engine.planner import Planner
from rackfabric.engine.simulation import run_alone, run_jobs
from rackfabric.engine.timeline import TaskRun, Timeline
from rackfabric.jobs.job import Job
from rackfabric.jobs.placed import place_jobs
from rackfabric.results import Result, ResultList, Row, source_of, with_source
from rackfabric.topology.cluster import Cluster, ClusterRecipe

NO_BOTTLENECK = "none: no data crosses the network"
MOST_RANKS_TIMED_TWICE = 10_000  # Beyond this, timing the other software too would double a long wait.


@dataclass(frozen=True)
class BenchResult(Result):
    """One collective at one size. Size, algbw and busbw mean what they mean in nccl-tests.

    `time_s` is `launch_s + latency_s + transfer_s`, and `limited_by` names the largest of them.
    `bottleneck` is the busiest link. `bound_s` is the least that any algorithm could take at the raw
    link rates, and `fraction_of_bound` is `bound_s / time_s`. Where no time passes, bandwidths are 0.
    `relayed` is true if GPUs carry each other's traffic, and `borrowed` if some of them are not ranks.
    `routing_gap` is the share of the time that better balanced routes might still save. Nine
    measurements in ten should lie between `time_low_s` and `time_high_s`. `software` is "today" or "tuned".
    Only the command gives `other_software_time_s`.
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
    borrowed: bool = False
    routing_gap: float = 0.0
    software: str = ""
    time_low_s: float = 0.0
    time_high_s: float = 0.0
    other_software_time_s: float | None = None

    @property
    def rows(self) -> list[Row]:
        return [asdict(self)]


class BenchResults(ResultList[BenchResult]):
    """A list with a result for each size."""

    @property
    def rows(self) -> list[Row]:
        return list(map(asdict, self))


@takes_options
def bench(
    cluster: Cluster,
    collective: str,
    sizes: Sizes = "1 GB",
    *,
    algorithm: str | Algorithm = "auto",
    **options: Unpack[BenchOptions],
) -> BenchResults:
    """Time one collective, and return a list with a result for each size.

    Parameters
    ----------
    cluster
        A cluster from `load_cluster`.
    collective
        Its name, such as "all-reduce".
    sizes
        One size, as "1 GB" or in bytes; a doubling range, as "1KiB:16GiB"; or a list.
    algorithm
        A name such as "ring"; "auto" for the fastest; or "all" for the results of each, one after another.
        Or your own function. It takes a group, with a count of `ranks` and each rank's rack in `domain`,
        and returns a matrix for each phase: what each rank (row) sends to each, in shares of the size.
    **options
        `ranks`, `sharing` and `tolerance`.

    Examples
    --------
    >>> from rackfabric import load_cluster
    >>> [result] = bench(load_cluster(ideal=True), "all-reduce", "7.2 GB", algorithm="ring")
    >>> round(result.time_s * 1e3, 3)
    7.889
    """
    planner = Planner(cluster, options["sharing"], options["tolerance"])
    found = curves(planner, collective, read_sizes(sizes), [algorithm], options["ranks"], cluster.name)
    return BenchResults(result for curve in found for result in curve.results)


@dataclass(frozen=True)
class Curve:
    """One line on a plot: a sweep, and what it was run with."""

    label: str
    planner: Planner
    gpus: Ints
    algorithm: str | Algorithm
    results: list[BenchResult]


@dataclass(frozen=True, eq=False)
class CurveSource:
    """What the results of one curve remember of it, so that they can be plotted."""

    label: str
    recipe: ClusterRecipe
    sharing: str
    tolerance: float
    algorithm: str | Algorithm


def curves(
    planner: Planner,
    collective: str,
    sizes_bytes: list[float],
    algorithms: Sequence[str | Algorithm],
    ranks: int | None,
    label: str,
) -> list[Curve]:
    """Return a sweep for each algorithm. `all` stands for each one that applies."""
    collective = choose("collective", collective, COLLECTIVES)
    gpus, recipe = planner.cluster.spread_ranks(ranks), ClusterRecipe(planner.cluster)
    chosen: list[str | Algorithm] = []
    for given in algorithms:
        one = given if callable(given) else choose("algorithm", str(given), ("auto", *ALGORITHMS, "all"))
        every = algorithms_for(collective, "auto", in_switch=planner.in_switch) if one == "all" else [one]
        chosen += [algorithm for algorithm in every if algorithm not in chosen]
    found: list[Curve] = []
    for algorithm in chosen:
        name = f"{label}, {algorithm_name(algorithm)}" if len(chosen) > 1 else label
        source = CurveSource(name, recipe, planner.sharing, planner.tolerance, algorithm)
        with progress.stage(1 / (len(chosen) - len(found) + 1)):
            results = sweep_sizes(planner, collective, sizes_bytes, algorithm, gpus)
        found.append(Curve(name, planner, gpus, algorithm, [with_source(r, source) for r in results]))
    return found


def beside_other_software(curve: Curve) -> Curve:
    """Return a curve whose results also have their time under the other software, if it has one."""
    cluster, first = curve.planner.cluster, curve.results[0]
    if cluster.ideal or cluster.settings.rack is None or len(curve.gpus) > MOST_RANKS_TIMED_TWICE:
        return curve
    other = cluster.with_software("tuned" if first.software == "today" else "today")
    planner, sizes_bytes = (
        Planner(other, curve.planner.sharing, curve.planner.tolerance),
        [r.size_bytes for r in curve.results],
    )
    try:
        others = sweep_sizes(planner, first.collective, sizes_bytes, curve.algorithm, curve.gpus)
    except RackfabricError:  # It cannot run there, which is no fault of the run that was asked for.
        return curve
    pairs = zip(curve.results, others, strict=True)
    return replace(
        curve,
        results=[
            with_source(replace(own, other_software_time_s=o.time_s), source_of(own)) for own, o in pairs
        ],
    )


def largest_run(curve: Curve) -> Timeline:
    """Run a curve's largest size in detail, to see what it does to each link and rank."""
    result = max(curve.results, key=lambda result: result.size_bytes)
    job = Job(curve.label, curve.gpus)
    job.collective(result.collective, result.size_bytes, algorithm=curve.algorithm)
    return run_alone(curve.planner, job, detailed=True)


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
    table = gpus[np.array(groups)] if groups else gpus[None, :]
    results = []
    bounds_s: dict[bool, float] = {}
    for run in _runs(planner, collective, sizes_bytes, algorithm, gpus, groups):
        assert run.plan
        if (relayed := run.plan.relayed) not in bounds_s:
            bounds_s[relayed] = planner.bounds.bound_s(
                collective, table, relayed=relayed, in_switch=planner.in_switch
            )
        results.append(_result(planner, collective, table.shape[1], run, bounds_s[relayed]))
    return results


def times_alone_s(
    planner: Planner, collective: str, sizes_bytes: list[float], algorithm: str, gpus: Ints
) -> list[float]:
    """Return only the times of a sweep, without the work of explaining them."""
    return [run.time_s for run in _runs(planner, collective, sizes_bytes, algorithm, gpus, ())]


def _runs(
    planner: Planner,
    collective: str,
    sizes_bytes: list[float],
    algorithm: str | Algorithm,
    gpus: Ints,
    groups: Sequence[Sequence[int]],
) -> Iterator[TaskRun]:
    job = Job("", gpus, groups={"all": [list(group) for group in groups]} if groups else None)
    for size_bytes in [0.0] if collective == "barrier" else sizes_bytes:
        job.collective(collective, size_bytes, algorithm=algorithm, after=[], group="all" if groups else None)
    [placed] = place_jobs(planner.cluster, [job])
    for done, task in enumerate(placed.tasks):
        progress.report("sizes", done, len(placed.tasks))
        # Each size runs on a clock of its own, so that its time does not depend on the other sizes.
        yield from run_jobs(planner, [replace(placed, tasks=[task])]).jobs[0].tasks


def _result(
    planner: Planner, collective: str, ranks: int, run: TaskRun, bound_s_per_byte: float
) -> BenchResult:
    plan = run.plan
    assert plan
    (low, high), bound_s = planner.band.factors(plan), plan.size_bytes * bound_s_per_byte
    per_second = 1 / run.time_s if run.time_s else 0.0
    parts = {"bandwidth": plan.transfer_s, "latency": plan.latency_s, "launch": plan.launch_s}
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
        limited_by=max(parts, key=parts.__getitem__) if run.time_s else "nothing",
        bottleneck=str(plan.bottleneck or NO_BOTTLENECK),
        bound_s=bound_s,
        fraction_of_bound=bound_s * per_second,
        sharing=plan.sharing,
        relayed=plan.relayed,
        estimated=plan.estimated,
        borrowed=plan.borrowed,
        routing_gap=plan.routing_gap,
        software=planner.cluster.settings.software,
        time_low_s=max(low * run.time_s, min(bound_s, run.time_s)),
        time_high_s=high * run.time_s,
    )
