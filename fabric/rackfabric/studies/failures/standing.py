"""A scenario's jobs as tenants that never end, run on the queue's clock through random failures."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil, inf
from typing import NamedTuple

import numpy as np

from rackfabric.base.arrays import Floats
from rackfabric.jobs.allocator import Allocator, GpuSet
from rackfabric.workloads.queue.clock import Clock, Failure
from rackfabric.workloads.queue.tenant import Checkpointing, Tenant, TimeShares

_MOST_RUNS, _MOST_FAILURES = 1_000, 16_000
NEGLIGIBLE = 0.002  # A lead of this share is too small to be worth more runs.


class StandingJob(NamedTuple):
    """Each `group_gpus` of its GPUs must share a rack. It returns to the first of its `homes` with room."""

    gpus: int
    group_gpus: int
    speed: float
    checkpointing: Checkpointing
    homes: tuple[GpuSet, ...] = ()


@dataclass(frozen=True)
class Runs:
    """The `tenants[run][job]` of some runs of `duration_s`."""

    tenants: Sequence[Sequence[Tenant]]
    duration_s: float

    @classmethod
    def of(
        cls,
        allocator: Allocator,
        jobs: Sequence[StandingJob],
        failures: Sequence[Sequence[Failure]],
        duration_s: float,
    ) -> "Runs":
        runs = []
        for of_run in failures:
            tenants = [
                Tenant(n, job.gpus, job.group_gpus, inf, 0.0, inf, job.checkpointing, homes=job.homes)
                for n, job in enumerate(jobs)
            ]
            for tenant, job in zip(tenants, jobs, strict=True):
                tenant.slowdown = tenant.slowdown_alone = 1 / max(job.speed, 1e-9)
            felt = (failure for failure in of_run if failure.gpus & allocator.usable)
            Clock(allocator, "greedy", tenants, felt).run(duration_s)
            runs.append(tenants)
        return cls(runs, duration_s)

    @property
    def weights(self) -> Floats:
        gpus = np.array([tenant.gpus for tenant in self.tenants[0]])
        weights: Floats = gpus / gpus.sum()
        return weights

    def shares(self) -> Floats:
        """Return runs x jobs x the fields of `TimeShares`."""
        times_s = np.array([[tenant.times_s(self.duration_s) for tenant in run] for run in self.tenants])
        shares: Floats = times_s / self.duration_s
        return shares

    def mean_shares(self) -> TimeShares:
        return TimeShares(*(self.weights @ self.shares().mean(axis=0)).tolist())

    def goodputs(self) -> Floats:
        goodputs: Floats = self.shares()[:, :, 0] @ self.weights
        return goodputs

    def goodputs_at(self, job: int, intervals_s: Floats) -> Floats:
        """Return a job's mean goodput at other checkpoint intervals, which would move no stop or restart."""
        own = [run[job] for run in self.tenants]
        _, write_s, _, lag_s = own[0].checkpointing
        interval_s = np.maximum(intervals_s, lag_s)[:, None]
        stopped_s = np.maximum(np.array([span_s for t in own for span_s in t.spans_s]) - lag_s, 0)
        written, rest_s = np.divmod(np.array([tenant.span_s for tenant in own]), interval_s + write_s)
        kept_s = (stopped_s // (interval_s + write_s) * interval_s).sum(axis=1)
        kept_s += (written * interval_s + np.minimum(rest_s, interval_s)).sum(axis=1)
        goodputs: Floats = kept_s / own[0].slowdown / self.duration_s / len(own)
        return goodputs


def runs_for(failures_wanted: float, failures_a_run: float, fewest: int) -> int:
    """Return how many runs meet so many failures in all, within the bounds on their cost."""
    affordable = max(int(_MOST_FAILURES / max(failures_a_run, 1)), 2)
    return min(max(ceil(failures_wanted / max(failures_a_run, 1)), fewest), affordable, _MOST_RUNS)
