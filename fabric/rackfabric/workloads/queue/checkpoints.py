"""How long each tenant takes to write a checkpoint and to restart, and how often it writes one."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from math import exp
from typing import NamedTuple

import numpy as np

from rackfabric.base import progress
from rackfabric.engine.planning.planner import Planner
from rackfabric.engine.simulation import run_alone
from rackfabric.jobs.job import Job
from rackfabric.workloads.queue.failures import FailingParts, stops_per_s
from rackfabric.workloads.queue.rates import ResilienceTable
from rackfabric.workloads.queue.tenant import Checkpointing, Tenant

_ROUNDS = 30  # of the iteration that finds how the writers share the store
_SERVICE_LOSS_S = 1.0  # A service has no state to save, and loses only the requests under way.


class JobAtRisk(NamedTuple):
    """A job that failures stop. `copies` is how many tenants like it run at a time, on average."""

    job: Job | None
    gpus: int
    stops_per_s: float
    copies: float = 1.0


def give_checkpoints(
    planner: Planner,
    table: ResilienceTable,
    kinds: Sequence[FailingParts],
    tenants: Sequence[Tenant],
    jobs: Sequence[Job | None],
    span_s: float,
) -> None:
    """Set the checkpointing of a queue's tenants, which run `jobs`, and lengthen their limits to fit it."""
    cluster = planner.cluster
    sizes = {tenant.gpus for tenant in tenants}
    stops = {gpus: stops_per_s(kinds, cluster, np.arange(cluster.gpus) < gpus) for gpus in sizes}
    keys = [(job, tenant.gpus) for job, tenant in zip(jobs, tenants, strict=True)]
    copies = defaultdict[tuple[Job | None, int], float](float)
    for key, tenant in zip(keys, tenants, strict=True):
        # A shorter job writes no checkpoint. This is Young's interval for a write of only half a second.
        shortest_s = table.checkpoint_interval or max(stops[tenant.gpus], 1e-30) ** -0.5
        copies[key] += tenant.duration_s / span_s if tenant.duration_s > shortest_s else 0.0
    at_risk = [JobAtRisk(job, gpus, stops[gpus], count) for (job, gpus), count in copies.items()]
    planned = dict(zip(copies, plan_checkpoints(planner, table, at_risk, span_s), strict=True))
    for key, tenant in zip(keys, tenants, strict=True):
        tenant.checkpointing = planned[key][0]
        tenant.limit_s = max(tenant.limit_s, tenant.time_left_s())


def plan_checkpoints(
    planner: Planner, table: ResilienceTable, jobs: Sequence[JobAtRisk], longest_s: float
) -> list[tuple[Checkpointing, float | None]]:
    """Return each job's checkpointing, and the interval that would lose it the least; None for a service.

    With a store, a model's checkpoint is timed on the engine. The others' checkpoints are at random phases,
    and take their share of the store while they last.
    """

    @cache
    @progress.watched_by(None)
    def alone_s(size_bytes: float, gpus: int) -> float:
        job = Job(ranks=gpus, placement="aligned")
        job.checkpoint(size_bytes)
        return run_alone(planner, job).jobs[0].time_s

    store, workloads = planner.cluster.settings.storage, [each.job and each.job.workload for each in jobs]
    sizes = [getattr(workload, "checkpoint_bytes", 0.0) if store else 0.0 for workload in workloads]
    own_s = np.array(
        [alone_s(size, job.gpus) if size else 0.0 for size, job in zip(sizes, jobs, strict=True)]
    )
    at_full_rate_s = np.array(sizes) / (store.rate if store else 1.0)
    copies, stored_s = np.array([job.copies for job in jobs]), own_s
    for _ in range(_ROUNDS if own_s.any() else 1):
        write_s = np.where(own_s > 0, stored_s, table.checkpoint_write)
        best_s = [
            _best_interval_s(job.stops_per_s, time_s, table.overlaps, longest_s)
            for job, time_s in zip(jobs, write_s, strict=True)
        ]
        interval_s = np.array([table.checkpoint_interval or best for best in best_s])
        cycle_s = np.maximum(interval_s, write_s) if table.overlaps else interval_s + write_s
        writing = stored_s / cycle_s
        others = writing @ copies - writing * np.minimum(copies, 1)
        stored_s = np.maximum(own_s, at_full_rate_s * (1 + others))

    planned: list[tuple[Checkpointing, float | None]] = []
    for n, workload in enumerate(workloads):
        restart_s, time_s = table.restart + float(own_s[n]), float(write_s[n])
        if workload and workload.kind == "serve":
            planned.append((Checkpointing(_SERVICE_LOSS_S, 0.0, restart_s), None))
        elif table.overlaps:
            planned.append((Checkpointing(float(cycle_s[n]), 0.0, restart_s, lag_s=time_s), best_s[n]))
        else:
            planned.append((Checkpointing(float(interval_s[n]), time_s, restart_s), best_s[n]))
    return planned


def _best_interval_s(stops_per_s: float, write_s: float, overlaps: bool, duration_s: float) -> float:
    """Return the work between checkpoints that loses the least: the optimum of Daly's exact expression.

    A checkpoint that `overlaps` the work costs it no time, so the next may start as soon as one is whole.
    """
    from scipy.special import lambertw

    if not stops_per_s:
        return duration_s
    best_s, share = write_s, write_s * stops_per_s
    if not overlaps:
        # Near its branch point Lambert's W is imprecise, and Young's first-order form is exact enough.
        best_s = ((2 * share) ** 0.5 if share < 1e-6 else 1 + lambertw(-exp(-1 - share)).real) / stops_per_s
    return float(min(max(best_s, 1.0), duration_s))
