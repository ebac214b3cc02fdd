"""How long each tenant takes to write a checkpoint and to restart, and how often it writes one."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from rackfabric.base import progress
from rackfabric.engine.planning.planner import Planner
from rackfabric.engine.simulation import run_alone
from rackfabric.jobs.job import Job
from rackfabric.workloads.queue.rates import ResilienceTable
from rackfabric.workloads.queue.tenant import Checkpointing, best_interval_s

_ROUNDS = 30
_SERVICE_LOSS_S = 1.0  # A service has no state to save, and loses only the requests under way.


class Saver(NamedTuple):
    """`copies` is how many tenants like this one run at a time, on average."""

    job: Job | None
    gpus: int
    stops_per_s: float
    copies: float = 1.0


def plan_checkpoints(
    planner: Planner, table: ResilienceTable, savers: Sequence[Saver], longest_s: float
) -> list[tuple[Checkpointing, float]]:
    """Return each tenant's checkpointing, and the interval that would lose it the least.

    With a store, a model's checkpoint is timed on the engine. The others' checkpoints are at random phases,
    and take their share of the store while they last.
    """

    @cache
    @progress.watched_by(None)
    def alone_s(size_bytes: float, gpus: int) -> float:
        job = Job(ranks=gpus, placement="aligned")
        job.checkpoint(size_bytes)
        return run_alone(planner, job).jobs[0].time_s

    store = planner.cluster.settings.storage
    sizes = [getattr(s.job.workload, "checkpoint_bytes", 0.0) if store and s.job else 0.0 for s in savers]
    own_s = np.array([alone_s(size, s.gpus) if size else 0.0 for size, s in zip(sizes, savers, strict=True)])
    at_full_rate_s = np.array(sizes) / (store.rate if store else 1.0)
    copies, stored_s = np.array([saver.copies for saver in savers]), own_s
    for _ in range(_ROUNDS if own_s.any() else 1):
        write_s = np.where(own_s > 0, stored_s, table.checkpoint_write)
        best_s = [best_interval_s(s.stops_per_s, w, longest_s) for s, w in zip(savers, write_s, strict=True)]
        interval_s = np.array([table.checkpoint_interval or best for best in best_s])
        cycle_s = np.maximum(interval_s, write_s) if table.overlaps else interval_s + write_s
        writing = stored_s / cycle_s
        others = writing @ copies - writing * np.minimum(copies, 1)
        stored_s = np.maximum(own_s, at_full_rate_s * (1 + others))

    planned = []
    for number, saver in enumerate(savers):
        restart_s, writes_s = table.restart + float(own_s[number]), float(write_s[number])
        if saver.job and saver.job.workload and saver.job.workload.kind == "serve":
            checkpointing = Checkpointing(_SERVICE_LOSS_S, 0.0, restart_s)
        elif table.overlaps:
            checkpointing = Checkpointing(float(cycle_s[number]), 0.0, restart_s, writes_s)
        else:
            checkpointing = Checkpointing(float(interval_s[number]), writes_s, restart_s)
        planned.append((checkpointing, best_s[number]))
    return planned
