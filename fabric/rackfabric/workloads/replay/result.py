"""What the replay of a recorded job tells."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rackfabric.collectives.traffic import Pairs
from rackfabric.engine.job_band import job_errors
from rackfabric.engine.task_graph import critical_path
from rackfabric.engine.timeline import JobRun
from rackfabric.formats.traces.recording import Recording
from rackfabric.jobs.tasks import Collective, Exchange, Kernels
from rackfabric.library.band import Band, band_factors
from rackfabric.topology.cluster import Cluster
from rackfabric.view.table import Row
from rackfabric.workloads.options import ReplayOptions
from rackfabric.workloads.replay.tasks import HOST, LATE_START, UNEXPLAINED, UNTRACED, ReplayTasks
from rackfabric.workloads.results import WorkloadResult

_NOTABLE_SHARE = 0.25  # of the waiting that the slowest rank causes


@dataclass(frozen=True, kw_only=True)
class ReplayResult(WorkloadResult):
    """A recorded job on a cluster.

    `measured_s` runs from the first kernel of any rank to the last, as the replay does, and is None if the
    trace does not tell. `communication_s` is a rank's predicted time in transfers, without waiting for other
    ranks, and `compute_s` its time in kernels: both are means over the ranks. `transfers` has a row for each
    kind. `warnings` tell what was not understood.

    `waiting_s` is a rank's mean wait at transfers for the `slow_ranks`. The critical path has `host_s` of the
    hosts' work, and three times that are kept from the recording: `late_start_s` by which a rank started
    late, `untraced_wait_s` of waiting for ranks that have no trace, and `unexplained_s`.
    """

    trace: str
    recorded_on: str
    ranks: int
    recorded_ranks: int
    traced_ranks: int
    steps: int
    compute_scale: float
    host_scale: float
    measured_s: float | None
    predicted_s: float
    predicted_low_s: float
    predicted_high_s: float
    communication_s: float
    waiting_s: float
    slow_ranks: tuple[int, ...]
    host_s: float
    late_start_s: float
    untraced_wait_s: float
    unexplained_s: float
    compute_s: float
    transfers: tuple[Row, ...]


def replay_result(
    recording: Recording,
    options: ReplayOptions,
    replayed: ReplayTasks,
    cluster: Cluster,
    warnings: Sequence[str],
    run: JobRun,
) -> ReplayResult:
    traces, gpus = recording.traces, len(run.job.gpus)
    first, repeats = traces[min(traces)], len(run.tasks) // len(replayed.tasks)
    predicted_s, transfers = run.time_s / repeats, _transfer_rows(run, repeats)
    low, high = band_factors(job_errors(run, Band(cluster)))
    kernels_s = sum(
        task.time_s * len(task.task.work.ranks) for task in run.tasks if isinstance(task.task.work, Kernels)
    )
    on_path_s: dict[str, float] = defaultdict(float)
    for number in critical_path(run):
        on_path_s[run.tasks[number].task.name] += run.tasks[number].time_s / repeats
    caused_s = _waits_caused_s(replayed, run)
    least_s = _NOTABLE_SHARE * max(caused_s.values(), default=0.0)
    ends_s = (replayed.late_starts_s[rank] + own.measured_s for rank, own in traces.items() if own.measured_s)
    return ReplayResult(
        trace=recording.origin,
        recorded_on=first.device,
        topology=cluster.name,
        software=cluster.settings.software,
        ranks=gpus,
        recorded_ranks=gpus // options["replicas"],
        traced_ranks=len(traces),
        steps=first.steps,
        compute_scale=options["compute_scale"],
        host_scale=options["host_scale"],
        measured_s=max(ends_s, default=None),
        predicted_s=predicted_s,
        predicted_low_s=low * predicted_s,
        predicted_high_s=high * predicted_s,
        communication_s=float(sum(row["time_s"] for row in transfers)),
        waiting_s=sum(caused_s.values()) / len(traces),
        slow_ranks=tuple(sorted(rank for rank, time_s in caused_s.items() if time_s > least_s)),
        host_s=on_path_s[HOST],
        late_start_s=on_path_s[LATE_START],
        untraced_wait_s=on_path_s[UNTRACED],
        unexplained_s=on_path_s[UNEXPLAINED],
        compute_s=kernels_s / gpus / repeats,
        transfers=transfers,
        approximations=tuple(run.approximations),
        warnings=tuple(warnings),
    )


def _transfer_rows(run: JobRun, repeats: int) -> tuple[Row, ...]:
    """Return the count, size and time of each kind of transfer, as means over the ranks and the repeats."""
    rows: dict[str, Row] = {}
    for task in run.tasks:
        name, work = task.task.name, task.task.work
        if not (task.plan and isinstance(work, Collective | Exchange)):
            continue
        senders, size_bytes = len(np.unique(work.senders)), task.plan.size_bytes
        if isinstance(work, Exchange) and isinstance(work.pattern, Pairs):
            size_bytes = work.pattern.amount.sum() / max(senders, 1)
        share = senders / len(run.job.gpus) / repeats
        row = rows.setdefault(name, {"name": name, "count": 0, "size_bytes": 0, "time_s": 0})
        for key, amount in (("count", 1), ("size_bytes", size_bytes), ("time_s", task.time_s)):
            row[key] += float(share * amount)
    return tuple(rows.values())


def _waits_caused_s(replayed: ReplayTasks, run: JobRun) -> dict[int, float]:
    """Return for each rank how long the others waited in all, at the transfers that it reached last."""
    caused_s: dict[int, float] = defaultdict(float)
    for matched in replayed.matched.values():
        came_s = {
            rank: max((run.tasks[task].end_s for task in before), default=run.start_s)
            for rank, before in matched.arrivals.items()
        }
        if came_s:
            last = max(came_s, key=came_s.__getitem__)
            caused_s[last] += sum(came_s[last] - at_s for at_s in came_s.values())
    return caused_s
