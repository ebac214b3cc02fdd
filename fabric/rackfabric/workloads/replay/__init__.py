"""A recorded job as a workload, and what its replay tells."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import ClassVar, Unpack

import numpy as np

from rackfabric.base.errors import InputError
from rackfabric.base.options import checked, takes_options
from rackfabric.collectives.traffic import Pairs
from rackfabric.engine.blame import critical_path
from rackfabric.engine.job_band import job_errors
from rackfabric.engine.timeline import JobRun
from rackfabric.formats.traces import read_recording
from rackfabric.formats.traces.recording import Node as Node
from rackfabric.formats.traces.recording import RankTrace as RankTrace
from rackfabric.formats.traces.recording import Recording
from rackfabric.formats.traces.recording import Transfer as Transfer
from rackfabric.jobs.job import JobSite
from rackfabric.jobs.tasks import (
    Collective,
    Exchange,
    Kernels,
    PlacedJob,
)
from rackfabric.jobs.tasks import Delay as Delay
from rackfabric.jobs.tasks import KernelTime as KernelTime
from rackfabric.jobs.tasks import Task as Task
from rackfabric.jobs.tasks import Work as Work
from rackfabric.library.band import Band, band_factors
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


@takes_options
class Replay:
    """A recorded job, as the `workload` of a `Job`. It takes the first of the job's GPUs.

    Parameters
    ----------
    trace
        A PyTorch profiler trace or a Chakra trace, gzipped or not, or a folder with one for each rank.
    **options
        Those of `replay`.

    Examples
    --------
    >>> from rackfabric import Job
    >>> job = Job("recorded", workload=Replay("traces/", compute_scale=0.5))  # doctest: +SKIP
    """

    kind: ClassVar[str] = "replay"

    def __init__(self, trace: str | Path | Recording, **options: Unpack[ReplayOptions]) -> None:
        self._options = checked(ReplayOptions, options)
        self._recording = trace if isinstance(trace, Recording) else read_recording(trace)
        in_trace, given = self._recording.ranks, self._options["recorded_ranks"]
        if in_trace and given not in (None, in_trace):
            raise InputError(f"recorded_ranks is {given:,}, and the trace is of {in_trace:,}. Leave it out.")
        self._recorded_ranks = in_trace or given or 0
        self.ranks = self._recorded_ranks * self._options["replicas"]  # 0 if the trace does not tell

    def group_sizes(self, ranks: int) -> Sequence[int]:
        return (self._recorded_ranks or 1,)

    def placed_on(self, site: JobSite) -> PlacedJob:
        replicas = self._options["replicas"]
        ranks = self._recorded_ranks or max(len(site.gpus) // replicas, 1)
        if ranks * replicas > len(site.gpus):
            raise InputError(
                f"the trace takes {ranks * replicas:,} GPUs, and there are {len(site.gpus):,}. Add racks."
            )
        replayed = ReplayTasks(self._recording.traces, ranks, self._options)
        summarize = partial(self._summary, site, ranks, replayed)
        return PlacedJob("", site.gpus[: ranks * replicas], replayed.tasks, summarize=summarize)

    def _summary(self, site: JobSite, ranks: int, replayed: ReplayTasks, run: JobRun) -> ReplayResult:
        traces, gpus = self._recording.traces, len(run.job.gpus)
        rounds = len(run.tasks) // len(replayed.tasks)
        kinds: dict[str, Row] = {}
        compute_s = 0.0
        for task in run.tasks:
            work = task.task.work
            if isinstance(work, Kernels):
                compute_s += task.time_s * len(work.ranks) / gpus / rounds
            elif task.plan and isinstance(work, Collective | Exchange):
                senders = len(np.unique(work.senders))
                share = senders / gpus / rounds
                pairs = work.pattern if isinstance(work, Exchange) else None
                size_bytes = (
                    pairs.amount.sum() / max(senders, 1) if isinstance(pairs, Pairs) else task.plan.size_bytes
                )
                name = task.task.name
                row = kinds.setdefault(name, {"name": name, "count": 0, "size_bytes": 0, "time_s": 0})
                for key, amount in (("count", 1), ("size_bytes", size_bytes), ("time_s", task.time_s)):
                    row[key] += float(share * amount)
        first, communication_s = traces[min(traces)], float(sum(row["time_s"] for row in kinds.values()))
        on_path_s: dict[str, float] = defaultdict(float)
        for number in critical_path(run):
            on_path_s[run.tasks[number].task.name] += run.tasks[number].time_s / rounds
        caused_s = _waits_s(replayed, run)
        ends_s = (
            replayed.late_starts_s[rank] + own.measured_s for rank, own in traces.items() if own.measured_s
        )
        low, high = band_factors(job_errors(run, Band(site.cluster)))
        least_s = _NOTABLE_SHARE * max(caused_s.values(), default=0.0)
        return ReplayResult(
            trace=self._recording.origin,
            recorded_on=first.device,
            topology=site.cluster.name,
            software=site.cluster.settings.software,
            ranks=gpus,
            recorded_ranks=ranks,
            traced_ranks=len(traces),
            steps=first.steps,
            compute_scale=self._options["compute_scale"],
            host_scale=self._options["host_scale"],
            measured_s=max(ends_s, default=None),
            predicted_s=run.time_s / rounds,
            predicted_low_s=low * run.time_s / rounds,
            predicted_high_s=high * run.time_s / rounds,
            communication_s=communication_s,
            waiting_s=sum(caused_s.values()) / len(traces),
            slow_ranks=tuple(sorted(rank for rank, time_s in caused_s.items() if time_s > least_s)),
            host_s=on_path_s[HOST],
            late_start_s=on_path_s[LATE_START],
            untraced_wait_s=on_path_s[UNTRACED],
            unexplained_s=on_path_s[UNEXPLAINED],
            compute_s=compute_s,
            transfers=tuple(kinds.values()),
            approximations=tuple(run.approximations),
            warnings=tuple(self._warnings(ranks, replayed)),
        )

    def _warnings(self, ranks: int, replayed: ReplayTasks) -> list[str]:
        warnings = [f"{count:,} {what}." for what, count in replayed.unread.items()] + replayed.notes
        if not self._recorded_ranks:
            warnings.append(
                f"The trace does not tell its job's size, so {ranks:,} ranks are taken. Give recorded_ranks."
            )
        if (untraced := ranks - len(self._recording.traces)) > 0:
            warnings.append(
                f"{untraced:,} of the {ranks:,} ranks have no trace. Waits for them are taken from the "
                "recording, and cannot be told from a slow network there."
            )
        if self._options["replicas"] > 1 and self._options["join_replicas"]:
            warnings.append(
                "The outermost groups are taken to be data-parallel, and take in all the replicas."
            )
        return warnings


def _waits_s(replayed: ReplayTasks, run: JobRun) -> dict[int, float]:
    """Return how long, in all, the other ranks waited at transfers for each rank, where that came last."""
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
