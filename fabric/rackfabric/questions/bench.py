"""Time one collective over some sizes, as rccl-tests does."""

from dataclasses import dataclass

import numpy as np

from rackfabric import progress
from rackfabric.arrays import Ints
from rackfabric.collectives.catalog import ALGORITHMS, COLLECTIVES, algorithms_for, bus_factor
from rackfabric.engine.plan import Plan
from rackfabric.engine.planner import Planner
from rackfabric.engine.simulation import simulate
from rackfabric.engine.timeline import Timeline
from rackfabric.errors import choose
from rackfabric.files.schema import Sizes, read_sizes
from rackfabric.jobs.tasks import Collective, Job, Task
from rackfabric.topology.cluster import Cluster

NO_BOTTLENECK = "none: no data crosses the network"


@dataclass(frozen=True)
class BenchResult:
    """One collective at one size. Size, algbw and busbw mean what they mean in nccl-tests.

    `time_s` is `launch_s + latency_s + transfer_s`, and `limited_by` names the largest of them.
    `bottleneck` is the busiest link. `bound_s` is the least that any algorithm could take at the raw
    link rates, and `fraction_of_bound` is `bound_s / time_s`. Where no time passes, bandwidths are 0.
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


def bench(
    cluster: Cluster,
    collective: str,
    sizes: Sizes = "1 GB",
    *,
    algorithm: str = "auto",
    ranks: int | None = None,
    sharing: str = "auto",
    tolerance: float = 0.0,
) -> list[BenchResult]:
    """Return a result for each size: `"1 GB"`, a range such as `"1KiB:16GiB"`, bytes, or a list.

    `ranks` (default all) are spread evenly over the racks, first GPUs first. With
    `algorithm="all"`, the results of each algorithm that applies follow one another.

    >>> from rackfabric import load_cluster
    >>> [result] = bench(load_cluster(ideal=True), "all-reduce", "7.2 GB", algorithm="ring")
    >>> round(result.time_s * 1e3, 3)
    7.889
    """
    planner = Planner(cluster, sharing, tolerance)
    found = curves(planner, collective, read_sizes(sizes), [algorithm], ranks, "")
    return [result for curve in found for result in curve.results]


@dataclass(frozen=True)
class Curve:
    """One line on a plot: a sweep, and what it was run with."""

    label: str
    planner: Planner
    gpus: Ints
    algorithm: str
    results: list[BenchResult]


def curves(
    planner: Planner,
    collective: str,
    sizes_bytes: list[float],
    algorithms: list[str],
    ranks: int | None,
    label: str,
) -> list[Curve]:
    """Return a sweep for each algorithm. `all` stands for each one that applies."""
    collective = choose("collective", collective, COLLECTIVES)
    gpus = planner.cluster.spread_ranks(ranks)
    names: list[str] = []
    for name in algorithms:
        chosen = choose("algorithm", name, (*ALGORITHMS, "all"))
        names += (
            algorithms_for(collective, "auto", in_switch=planner.in_switch) if chosen == "all" else [chosen]
        )
    return [
        Curve(
            f"{label}, {name}" if len(names) > 1 else label,
            planner,
            gpus,
            name,
            sweep_sizes(planner, collective, sizes_bytes, name, gpus),
        )
        for name in dict.fromkeys(names)
    ]


def largest_run(curve: Curve) -> Timeline:
    """Run a curve's largest size as a job, to see what it does to each link and rank."""
    result = max(curve.results, key=lambda result: result.size_bytes)
    everyone = np.arange(len(curve.gpus))[None, :]
    work = Collective(result.collective, everyone, float(result.size_bytes), result.algorithm)
    return simulate(
        curve.planner, [Job(curve.label, curve.gpus, [Task(result.collective, work)])], detailed=True
    )


def sweep_sizes(
    planner: Planner, collective: str, sizes_bytes: list[float], algorithm: str, gpus: Ints
) -> list[BenchResult]:
    """Return a result for each size on these GPUs. A planner that is used again routes nothing twice."""
    collective = choose("collective", collective, COLLECTIVES)
    everyone = np.arange(len(gpus))[None, :]
    results = []
    bounds_s: dict[bool, float] = {}
    for done, size_bytes in enumerate([0.0] if collective == "barrier" else sizes_bytes):
        progress.report("sizes", done, len(sizes_bytes))
        plan = planner.plan(Collective(collective, everyone, size_bytes, algorithm), gpus)
        if plan.relayed not in bounds_s:
            bounds_s[plan.relayed] = planner.bounds.bound_s(
                collective, gpus[everyone], relayed=plan.relayed, in_switch=planner.in_switch
            )
        results.append(_result(planner.cluster.name, collective, len(gpus), plan, bounds_s[plan.relayed]))
    return results


def _result(topology: str, collective: str, ranks: int, plan: Plan, bound_s_per_byte: float) -> BenchResult:
    per_second = 1 / plan.time_s if plan.time_s else 0.0
    parts = {"bandwidth": plan.transfer_s, "latency": plan.latency_s, "launch": plan.launch_s}
    return BenchResult(
        topology=topology,
        collective=collective,
        algorithm=plan.algorithm,
        variant=plan.variant,
        protocol=plan.mode.protocol,
        ranks=ranks,
        size_bytes=int(plan.size_bytes) if plan.size_bytes.is_integer() else plan.size_bytes,
        time_s=plan.time_s,
        algbw_bytes_per_s=plan.size_bytes * per_second,
        busbw_bytes_per_s=plan.size_bytes * per_second * bus_factor(collective, ranks),
        launch_s=plan.launch_s,
        latency_s=plan.latency_s,
        transfer_s=plan.transfer_s,
        limited_by=max(parts, key=parts.__getitem__) if plan.time_s else "nothing",
        bottleneck=str(plan.bottleneck or NO_BOTTLENECK),
        bound_s=plan.size_bytes * bound_s_per_byte,
        fraction_of_bound=plan.size_bytes * bound_s_per_byte * per_second,
        sharing=plan.sharing,
        relayed=plan.relayed,
        estimated=plan.estimated,
    )
